"""`x[mask]` for a mask that is not known. The selection keeps the full shape, so its length is never needed."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import IndexingError, Location
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.checks import require
from cinn.prim.ops.constants import constant, full, iota
from cinn.prim.ops.elementwise import maximum, minimum, select
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.literals import IOTA
from cinn.prim.ops.reductions import reduce
from cinn.prim.symbolic.sizes import Dim, is_certainly
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import active_frame, concrete, is_known, is_steady
from cinn.tracer.core.interfaces import Deferred, Interceptor
from cinn.tracer.core.locations import located, user_location
from cinn.tracer.core.operands import as_operand, as_value, wrap
from cinn.tracer.core.promotion import convert
from cinn.tracer.core.scalars import Weak
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import TABLE, Function, Ufunc

WAY_OUT = (
    "Here a selection by a traced mask can be used elementwise, assigned through the same mask, and reduced, as by "
    "sum, mean, max or median. For anything else keep the full shape, with np.where or `where=`."
)
_REDUCTIONS = {"sum", "prod", "mean", "var", "std", "any", "all", "min", "max", "amin", "amax"}
ELEMENTWISE = {"where", "clip", "astype", "round", "around", "copy", "real", "imag", "ndarray.astype", "ndarray.copy"}
ELEMENTWISE |= {"sinc", "fix", "angle", "isclose", "isposinf", "isneginf", "zeros_like", "ones_like", "full_like"}
# `handler(name, *args, **kwargs)` for the other functions that can take a selection; see numpy/selections.py.
HANDLERS: dict[str, Callable[..., Any]] = {}


def fitted(mask: Value, x: Value, axis: int) -> Value:
    """The mask, in the shape of the axes that it indexes. As in NumPy, an empty axis of it fits any."""
    shape = x.shape[axis : axis + mask.ndim]
    if shape == mask.shape:
        return layout.reshape(mask, shape)  # Symbolic sizes may be equal in this call only.
    if len(shape) != mask.ndim or any(not is_certainly(n, 0) and n != size for n, size in zip(mask.shape, shape)):
        raise IndexingError(f"A boolean index of shape {mask.shape} does not fit {x.type} from axis {axis}.")
    return full(shape, False, mask.dtype)


def _is_density(name: str) -> bool:
    """Whether this is a function of a distribution of one variable."""
    return name.startswith("cinn.scipy.stats.") and name.split(".")[3] not in ("multivariate_normal", "dirichlet")


def is_alike(a: Value, b: Value) -> bool:
    """Whether two arrays are computed in the same way from the same values, as in `y[x > 0] = x[x > 0]`."""
    pending, seen = [(a, b)], set()
    while pending:
        pair = a, b = pending.pop()
        if a is b or pair in seen:
            continue
        if not a.node or not b.node or a.node.primitive is not b.node.primitive or a.node.params != b.node.params:
            return False
        if len(a.node.inputs) != len(b.node.inputs) or a.node.outputs.index(a) != b.node.outputs.index(b):
            return False
        seen.add(pair)
        pending += zip(a.node.inputs, b.node.inputs)
    return True


class Selection(Deferred, Interceptor):
    """The elements of `full` where `mask`, which covers the axes from `axis` on, is true."""

    __array_priority__ = 2000

    def __init__(self, full: Value, mask: Value, axis: int) -> None:
        self._full, self._mask, self.axis = Tracer(full), Tracer(mask), axis  # As tracers, they outlast a stage.
        self._full.storage.holder = weakref.ref(self)
        self.frame, self.location = active_frame(), user_location()
        self.viewed = False  # whether it shares memory with another, so that it cannot be updated in place
        self._tracer: Tracer | None = None  # Once `as_tracer` has made this, it takes the place of `full` and `mask`.

    @property
    def full(self) -> Value:
        return self._full.storage.value

    @full.setter
    def full(self, value: Value) -> None:
        self._full.storage.value = value

    @property
    def mask(self) -> Value:
        return self._mask.storage.value

    @property
    def dtype(self) -> dtypes.DType:
        return self.full.dtype

    @property
    def ndim(self) -> int:
        return self.full.ndim - self.mask.ndim + 1

    @property
    def shape(self) -> Any:
        """A length that is unknown while tracing is a traced number."""
        if self.opaque:
            return self._shape_with(self.count())
        return self.as_tracer().shape

    def _shape_with(self, length: Any) -> tuple[Any, ...]:
        return (*self.full.shape[: self.axis], length, *self.full.shape[self.axis + self.mask.ndim :])

    def view(self, full: Value, mask: Value, axis: int) -> Selection:
        """Another selection of the same elements."""
        view = Selection(full, mask, axis)
        self.viewed = view.viewed = True
        return view

    def __repr__(self) -> str:
        return f"Traced<a selection from {self.full.type}>"

    def count(self) -> Tracer:
        """How many elements of the mask are true, as a traced Python int."""
        return Tracer.of_weak(Weak(reduce("add", convert(self.mask, dtypes.int64), range(self.mask.ndim))))

    @property
    def width(self) -> Dim:
        """How many elements each true one selects."""
        return math.prod(self.full.shape[: self.axis] + self.full.shape[self.axis + self.mask.ndim :])

    def spread_mask(self) -> Value:
        return layout.broadcast(self.mask, self.full.shape, range(self.axis, self.axis + self.mask.ndim))

    def guarded(self) -> Value:
        """`full` with ones outside the mask, where its own values could raise, or give NaN to a derivative."""
        return select(self.spread_mask(), self.full, 1)

    def matches(self, mask: Value, axis: int, shape: Shape) -> bool:
        return self._tracer is None and (axis, shape) == (self.axis, self.full.shape) and is_alike(mask, self.mask)

    def trailing_axis(self, axis: Any) -> int | None:
        """The number in `full` of an axis that comes after the one of unknown length, and otherwise None."""
        if type(axis) is int and -self.ndim <= axis < self.ndim and axis % self.ndim > self.axis:
            return axis % self.ndim + self.mask.ndim - 1
        return None

    @property
    def opaque(self) -> bool:
        """Whether it can never be made real."""
        return self._tracer is None and not is_known(self.mask)

    @located
    def __getitem__(self, key: Any) -> Any:
        """One element or row, or a view that keeps the axis of unknown length whole."""
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        basic = all(item is None or item is Ellipsis or type(item) in (int, slice) for item in rest)
        narrows = type(first) is Selection and not rest and first.dtype == dtypes.bool_ and not self.axis
        if narrows and self.opaque and first.matches(self.mask, 0, self.mask.shape):
            return Selection(self.full, self.mask & first.full, 0)
        whole = type(first) is slice and first == slice(None)
        if whole and len(rest) == 1 and not basic and not self.axis and self.opaque and type(rest[0]) is not Selection:
            columns = as_value(rest[0])
            if columns.dtype in dtypes.INTEGER or is_known(columns):  # They pick a copy.
                return Selection(wrap(self.full)[(first,) * self.mask.ndim + (wrap(columns),)].read(), self.mask, 0)
        if basic and not self.axis and self.opaque:
            if whole:
                return self.view(wrap(self.full)[(first,) * self.mask.ndim + tuple(rest)].read(), self.mask, 0)
            integer = type(first) is int or (type(first) is Tracer and not first.ndim and first.dtype in dtypes.SIGNED)
            if integer and self.mask.size:
                return self._element(first, rest)
        return self.as_tracer()[key]

    def _element(self, place: Any, rest: Sequence[Any]) -> Any:
        counts = wrap(self.mask).ravel().cumsum()
        place = counts[-1] * (place < 0) + place
        require(
            ((place >= 0) & (place < counts[-1])).read(), "An index is out of bounds for a selection.", IndexingError
        )
        rows = layout.reshape(self.full, (self.mask.size, *self.full.shape[self.mask.ndim :]))
        result = wrap(gather(rows, [(counts <= place).sum().read()], [0]))[tuple(rest)]
        result.readonly = True  # In NumPy a row would be a view of the selection.
        self.viewed |= bool(result.ndim)
        return result

    def as_tracer(self) -> Tracer:
        """The selection as a real array, which needs the mask's value."""
        if self._tracer is None:
            mask = self.mask if self.mask.ndim else layout.reshape(self.mask, (1,))
            need = f"The shape of a boolean selection (made at {self.location})"
            self._tracer = self._picked(places(mask, need, self.location))
        return self._tracer

    @located
    def _picked(self, indices: list[Value]) -> Tracer:
        full = self.full
        if (counter := full.made_by(IOTA)) and self.mask.shape == full.shape:
            return Tracer(indices[counter.params["axis"]], frame=self.frame)
        if not self.mask.ndim:  # It selects from a new axis of length 1.
            full = layout.reshape(full, (*full.shape[: self.axis], 1, *full.shape[self.axis :]))
        picked = gather(full, indices, range(self.axis, self.axis + len(indices)))
        return Tracer(layout.move_axis(picked, 0, self.axis), frame=self.frame)

    def parts(self) -> tuple[Any, ...]:
        """What `selected` makes the real array from."""
        return (self._full, self._mask, self.axis) if self._tracer is None else (self._tracer, None, 0)

    def intercept(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Does what can be done at the full shape; gives NotImplemented for the rest."""
        if self._tracer is not None:
            return NotImplemented
        if function.name in HANDLERS:
            return HANDLERS[function.name](function.name, *args, **kwargs)
        if function.name in _REDUCTIONS and args[0] is self:
            return self._reduced(function, args[1:], kwargs)
        elementwise = isinstance(function, Ufunc) or function.name in ELEMENTWISE or _is_density(function.name)
        if not elementwise or {"out", "where"} & set(kwargs) or (function.name == "where" and len(args) == 1):
            return NotImplemented
        if (widest := max((x for x in args if type(x) is Selection), key=lambda x: x.ndim)).ndim > self.ndim:
            return widest.intercept(function, args, kwargs)
        spread = []
        for x in args:
            if isinstance(x, Selection):
                if not x.matches(self.mask, self.axis - (self.ndim - x.ndim), x.full.shape):
                    return NotImplemented
                x = wrap(x.guarded())
            elif _is_array_like(x) and not _clear_of_mask(convert(as_operand(x)), self.full, self.mask, self.axis):
                return NotImplemented
            spread.append(x)
        result = function(*spread, **kwargs)
        if isinstance(result, tuple):
            return tuple(Selection(part.read(), self.mask, self.axis) for part in result)
        if result.ndim != self.full.ndim or result.shape[self.axis : self.axis + self.mask.ndim] != self.mask.shape:
            return NotImplemented
        return Selection(result.read(), self.mask, self.axis)

    def _reduced(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        options = dict(kwargs)
        axis = args[0] if args else options.pop("axis", None)
        if (inner := self.trailing_axis(axis)) is not None and len(args) <= 1 and not {"out", "where"} & set(options):
            return Selection(function(wrap(self.guarded()), inner, **options).read(), self.mask, self.axis)
        if len(args) > 1 or set(options) - {"dtype", "ddof", "initial", "keepdims"}:
            return NotImplemented
        if options.pop("keepdims", False):
            result = self._reduced(function, [axis], options)
            kept = (1,) * self.ndim if axis is None else self._shape_with(1)
            return result if result is NotImplemented else result.reshape(kept)
        if axis is not None:
            if type(axis) is not int or axis not in (self.axis, self.axis - self.ndim):
                return NotImplemented
            axis = tuple(range(self.axis, self.axis + self.mask.ndim))
        mask = self.spread_mask()
        if function.name.removeprefix("a") in ("min", "max") and "initial" not in options:
            options["initial"] = wrap(convert(dtypes.limits(self.dtype)[function.name.endswith("min")], self.dtype))
            problem = f"The `{function.name}` of an empty selection is not defined."
            require(reduce("or", self.mask, range(self.mask.ndim)), problem)
        return function(wrap(self.full), axis, where=wrap(mask), **options)


def selected(full: Any, mask: Any, axis: int) -> Any:
    return full if mask is None else full[(*[slice(None)] * axis, mask)]


def _nonzero(mask: Any) -> Any:
    return mask.nonzero()


def places(mask: Value, need: str, location: Location | None = None) -> list[Value]:
    """The positions of the true elements along each axis. How many there are is a symbolic size, unless it is known."""
    trace = active_frame().trace
    if is_steady([mask], "a mask") or trace.is_strict or not trace.outside.can_have(mask):
        return [constant(index, dtypes.int64) for index in concrete(mask, need, WAY_OUT).nonzero()]
    call = CallOut(
        "the positions in a mask", _nonzero, (Tracer(mask),), {}, Effect.PURE, "numpy", True, True, location=location
    )
    return [index.read() for index in trace.outside.call(call)]


def positions(mask: Value) -> tuple[Selection, ...]:
    """`np.nonzero(mask)`."""
    return tuple(Selection(iota(mask.shape, axis), mask, 0) for axis in range(mask.ndim))


def without_positions(items: Sequence[Any]) -> list[Any]:
    """The items of a key, with the mask itself for each run that is `np.nonzero(mask)`."""

    def is_position(x: Any, first: Selection, axis: int) -> bool:
        node = x.full.made_by(IOTA) if type(x) is Selection and x.matches(first.mask, 0, first.mask.shape) else None
        return node is not None and node.params["axis"] == axis

    result = list(items)
    for start, first in enumerate(result):
        if type(first) is Selection:
            run = result[start : start + first.mask.ndim]
            if len(run) == first.mask.ndim and all(is_position(x, first, axis) for axis, x in enumerate(run)):
                result[start : start + len(run)] = [wrap(first.mask)]
    return result


def _are_selected_indices(x: Tracer, items: Sequence[Any]) -> bool:
    """Whether the items are vectors of integers that one mask has selected."""
    first = items[0] if items else None
    if type(first) is not Selection or first.ndim != 1 or not x.size or not first.opaque:
        return False
    alike = (type(item) is Selection and item.matches(first.mask, 0, first.mask.shape) for item in items)
    return all(alike) and all(item.dtype in dtypes.INTEGER for item in items)


def looked_up(x: Tracer, items: Sequence[Any]) -> Selection | None:
    """`x[items]` for such indices, and otherwise None."""
    if not _are_selected_indices(x, items):
        return None
    mask = items[0].mask
    return Selection(x[tuple(wrap(select(mask, item.full, 0)) for item in items)].read(), mask, 0)


def scattered(x: Tracer, items: Sequence[Any], update: Any) -> Value | None:
    """`x` after `x[items] = update` for such indices, and otherwise None."""
    if not _are_selected_indices(x, items) or len(items) > x.ndim:
        return None
    mask, trailing = items[0].mask, x.ndim - len(items)
    if type(update) is Selection:
        if update.ndim != 1 + trailing or not update.matches(mask, 0, update.full.shape):
            return None
        update = wrap(update.full)
    elif as_value(update).ndim > trailing:
        return None
    return TABLE["at.set"].implementation(x.read(), out_of_range_elsewhere(x, items), as_operand(update), mode="drop")


def out_of_range_elsewhere(x: Tracer, items: Sequence[Selection]) -> tuple[Any, ...]:
    """Selected indices into `x` at their full length. Those that are not selected lie outside `x`."""
    key = []
    for item, size in zip(items, x.shape):
        index = convert(item.full, dtypes.int64)
        if active_frame().trace.check_bounds:
            inside = (index >= -size) & (index < size)
            require(~item.mask | inside, "A selected index is out of bounds.", IndexingError)
        index = minimum(maximum(select(index < 0, index + size, index), 0), size - 1)
        key.append(wrap(select(item.mask, index, size)))
    return tuple(key)


def _is_array_like(x: Any) -> bool:
    return isinstance(x, list | tuple | Tracer | np.ndarray)


def _clear_of_mask(x: Value, full: Value, mask: Value, axis: int) -> bool:
    """Whether `x` broadcasts against the selection without reaching its axis of unknown length."""
    trailing = full.ndim - axis - mask.ndim
    return x.ndim <= trailing or (x.ndim == trailing + 1 and x.shape[0] == 1)


def assigned(x: Value, mask: Value, axis: int, update: Value | Selection) -> tuple[Value, Value] | None:
    """What `x[mask] = update` stores and where, at the shape of `x`, or None if that needs the mask's value."""
    if isinstance(update, Selection):
        if not update.matches(mask, axis, x.shape):
            return None
        update = convert(update.full, x.dtype)
    elif not _clear_of_mask(update, x, mask, axis):
        return None
    return layout.broadcast_to(update, x.shape), layout.broadcast(mask, x.shape, range(axis, axis + mask.ndim))
