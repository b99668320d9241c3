"""Slices whose limits are a loop's variable or data, such as `a[i, :j]` and `values[first:last]`, inside a body."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ConcretizationError, DTypeError, IndexingError, ShapeError, UnsupportedError
from cinn.prim.control.indices import difference
from cinn.prim.control.ranges import value_range
from cinn.prim.control.stepping import INDEX
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.checks import check, require
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import bitcast, cast, eq, maximum, minimum, quot, select
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.literals import uniform_value
from cinn.prim.symbolic.sizes import is_empty, is_symbolic
from cinn.tracer.core.frames import active_frame, can_have, check_can_change, is_known, refuse, runs_once
from cinn.tracer.core.interfaces import Deferred, Interceptor, Remade
from cinn.tracer.core.locations import located, noted, user_location
from cinn.tracer.core.operands import as_operand, as_sizes, as_value, static, wrap
from cinn.tracer.core.promotion import can_cast, convert
from cinn.tracer.core.scalars import Weak
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.core.views import RealStep, Strides
from cinn.tracer.dispatch import formulas
from cinn.tracer.dispatch.entries import Function, Ufunc
from cinn.tracer.dispatch.formulas import Extent, Formula, Known, Length, Point, number
from cinn.tracer.dispatch.masks import ELEMENTWISE, is_alike

WAY_OUT = (
    "Such a slice can be indexed, assigned, used elementwise, reduced, and multiplied as a vector or a matrix. "
    "For anything else give it a fixed length, as lax.dynamic_slice does."
)
# `handler(*args, **kwargs)` for the other functions that can take such a slice; see numpy/numerics/over_slices.py.
HANDLERS: dict[str, Callable[..., Any]] = {}
_NEAR = 2**24  # A limit that is known to lie in a range no wider than this comes from a loop.

Origin = Callable[[Point], Point]


def is_run_time(key: Any) -> bool:
    """Whether a key has such a slice as an index, or a slice whose limits nothing can look at."""
    for item in key if type(key) is tuple else (key,):
        if type(item) is RunTimeSlice:
            return True
        limits = [x for x in (item.start, item.stop) if type(x) is Tracer] if type(item) is slice else []
        if limits and not all(is_known(x.read()) for x in limits):
            frame = active_frame()
            if not runs_once(frame) or frame.trace.is_strict:
                return True
    return False


class _Source:
    """What a slice and its views share: an array, or until something writes to it a formula."""

    def __init__(self, content: Tracer | Formula) -> None:
        self.content, self.frame = content, active_frame()
        self.is_own = isinstance(content, Formula)  # whether no tracer has this memory

    def as_array(self) -> Tracer:
        if isinstance(self.content, Formula):
            check_can_change(self.frame, "an array")
            if active_frame().region is not self.frame.region:
                refuse("A loop or a branch writes to an array whose length is known only at run time.")
            self.content = Tracer(formulas.computed(self.content))
        return self.content


class RunTimeSlice(Deferred, Interceptor, Remade):
    """An array with a length that only a run can tell. `origin` gives the index in `source` of each of its elements."""

    __array_priority__ = 2000
    if_empty: dtypes.DType | None = None  # for an array of a list's items: NumPy then makes a vector of this dtype

    def __init__(self, source: _Source, lengths: Sequence[Length], origin: Origin = tuple) -> None:
        self.source, self.lengths, self.origin, self.location = source, tuple(lengths), origin, user_location()

    @staticmethod
    def of(x: Any) -> RunTimeSlice:
        if type(x) is RunTimeSlice:
            return x
        array = x if type(x) is Tracer else Tracer(as_value(x))
        return RunTimeSlice(_Source(array), array.shape)

    @staticmethod
    def of_formula(formula: Formula) -> RunTimeSlice:
        return RunTimeSlice(_Source(formula), formula.lengths)

    @property
    def formula(self) -> Formula:
        """Its present elements."""
        content, origin = self.source.content, self.origin
        if isinstance(content, Formula):
            return Formula(
                self.lengths, content.dtype, lambda point, known: content.at(origin(point), known), content.reads
            )
        return formulas.reading(content.read(), self.lengths, lambda point, _: origin(point))

    @property
    def dtype(self) -> dtypes.DType:
        return self.source.content.dtype

    @property
    def ndim(self) -> int:
        return len(self.lengths)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(Tracer.of_weak(Weak(n.value)) if isinstance(n, Extent) else n for n in self.lengths)

    @property
    def size(self) -> Any:
        return functools.reduce(operator.mul, self.shape)

    def __repr__(self) -> str:
        return f"Traced<a slice of {self.dtype} with a run-time length>"

    def viewed(self, lengths: Sequence[Length], origin: Origin) -> RunTimeSlice:
        return RunTimeSlice(self.source, lengths, lambda point: self.origin(origin(point)))

    @located
    def as_tracer(self) -> Tracer:
        """Only a slice such as `x[i : i + 3]` has a shape, and then only if it does not reach past the end."""
        extents = [n for n in self.lengths if isinstance(n, Extent)]
        if any(n.usual is None for n in extents) and self.source.is_own and all(can_have(n.value) for n in extents):
            return _cut(formulas.computed(self.formula), self.shape, self.if_empty)
        if any(n.usual is None for n in extents):
            problem = (
                f"This needs the length of a slice (made at {self.location}) whose limits are known only at run time."
            )
            raise noted(ConcretizationError(problem, user_location(), WAY_OUT))
        for n in extents:
            require(
                eq(n.value, number(n.usual)), "A slice reaches past the end of its array.", UnsupportedError, WAY_OUT
            )
        shape = [n.usual or 0 if isinstance(n, Extent) else n for n in self.lengths]
        return _fixed(RunTimeSlice(self.source, shape, self.origin))

    def recipe(self) -> tuple[Callable[..., Any], Sequence[Any]]:
        if not self.source.is_own:
            refuse("A slice whose limits are computed cannot be returned as a view.", "Use .copy().")
        content = self.source.content
        array = content.read() if type(content) is Tracer and self.origin is tuple else formulas.computed(self.formula)
        return _real_cut, [Tracer(array), self.shape, self.if_empty]

    @located
    def __getitem__(self, key: Any) -> Any:
        return picked(self, key)

    @located
    def __setitem__(self, key: Any, update: Any) -> None:
        assign(self, key, update)

    @located
    def updated(self, function: Function, other: Any) -> RunTimeSlice:
        """`self op= other`."""

        def combined(old: Value, value: Any) -> Value:
            new = as_value(function(Tracer(old), value))
            if not can_cast(new.dtype, old.dtype, "same_kind"):
                raise DTypeError(
                    f"Cannot cast the result of `{function.name}` from {new.dtype} to {old.dtype} by rule 'same_kind'."
                )
            return new

        _store(self.source, self.lengths, lambda point, _: self.origin(point), other, combined)
        return self

    def intercept(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function.name in HANDLERS:
            try:
                inspect.signature(handler := HANDLERS[function.name]).bind(*args, **kwargs)
            except TypeError:
                return NotImplemented
            return handler(*args, **kwargs)
        is_elementwise = isinstance(function, Ufunc) or function.name in ELEMENTWISE
        if not is_elementwise or {"out", "where"} & set(kwargs) or (function.name == "where" and len(args) == 1):
            return NotImplemented
        return mapped(functools.partial(function, **kwargs), *args)


def leading_rows(rows: Value, count: Tracer, if_empty: dtypes.DType | None) -> Any:
    """A new array of the first `count` of them. A call in stages gives it a shape at once."""
    if active_frame().trace.script.in_stages and can_have(count.read()):
        return _cut(rows, [count], if_empty)
    made = RunTimeSlice(_Source(Tracer(rows)), [Extent(count.read(), rows.shape[0], False), *rows.shape[1:]])
    made.source.is_own, made.if_empty = True, if_empty
    return made


def _cut(array: Value, lengths: Sequence[Any], if_empty: dtypes.DType | None) -> Tracer:
    shape = as_sizes(list(lengths))
    if if_empty is not None and (array.ndim > 1 or array.dtype != if_empty) and shape[0] == 0:
        return Tracer(full((0,), 0, if_empty))
    return Tracer(layout.slice_(array, [0] * array.ndim, [*shape, *array.shape[len(shape) :]], [1] * array.ndim))


def _real_cut(array: Any, shape: Sequence[int], if_empty: dtypes.DType | None) -> Any:
    part = array[tuple(map(slice, shape))]
    return part.copy() if shape[0] or if_empty is None else part.reshape(0).astype(if_empty)


def _has_axes(x: Any) -> bool:
    return isinstance(x, list | tuple) or bool(getattr(x, "ndim", 0) and not isinstance(x, type))


def mapped(function: Callable[..., Any], *args: Any) -> Any:
    """`function` of each element, for arguments that broadcast."""
    given = {n: RunTimeSlice.of(x).formula for n, x in enumerate(args) if _has_axes(x)}
    lengths = formulas.common_lengths(list(given.values()))
    spread = {n: formulas.broadcast(x, lengths) for n, x in given.items()}
    others = [x.private_copy() if type(x) is Tracer else x for x in args]

    def element(point: Point, known: Known) -> Value:
        return as_value(
            function(*(Tracer(spread[n].at(point, known)) if n in spread else x for n, x in enumerate(others)))
        )

    return made(formulas.derived(lengths, element, *spread.values()))


def made(formula: Formula) -> Any:
    """A new array with these elements."""
    return wrap(formulas.computed(formula)) if formula.is_fixed else RunTimeSlice.of_formula(formula)


# Keys.


def _surely(test: Callable[[Any, Any], bool], a: Any, b: Any) -> bool:
    return not is_symbolic(a, b) and test(a, b)


def _least(length: Length) -> Any:
    return value_range(length.value)[0] if isinstance(length, Extent) else length


def _integer(x: Any, what: str) -> Value:
    value = as_value(x)
    if value.shape or value.dtype not in dtypes.INTEGER:
        raise IndexingError(f"{what} must be an integer here, not {value.type}.")
    return cast(value, dtypes.int64)


def _limit(given: Value, length: Length, floor: int) -> Value:
    """As Python reads a limit: from the end if it is negative, and then clamped to start at `floor`."""
    (low, high), size = value_range(given), number(length)
    if not _surely(operator.ge, low, 0):
        from_end = given + size if _surely(operator.le, -_least(length) + floor, low) else maximum(given + size, floor)
        given = from_end if _surely(operator.lt, high, 0) else select(given < 0, from_end, given)
    return given if _surely(operator.le, high, _least(length) + floor) else minimum(given, size + floor)


def _window(item: slice, length: Length) -> tuple[Value, int, Length]:
    """The start, the step and the length."""
    step = 1 if item.step is None else operator.index(static(item.step, "The step of a slice"))
    if not step:
        raise ShapeError("The step of a slice cannot be zero.")
    if item.start is item.stop is None and abs(step) == 1:
        return number(0) if step > 0 else number(length) - 1, step, length
    given = [None if x is None else _integer(x, "A limit of a slice") for x in (item.start, item.stop)]
    ends = (number(0), number(length)) if step > 0 else (number(length) - 1, number(-1))
    start, stop = (end if x is None else _limit(x, length, -(step < 0)) for x, end in zip(given, ends))
    if (gap := difference(stop, start)) is not None:
        return start, step, len(range(0, gap, step))
    distance = start - stop if step < 0 else stop if uniform_value(start) == 0 else stop - start
    distance = distance if _surely(operator.ge, value_range(distance)[0], 0) else maximum(distance, 0)
    widths = [value_range(x) for x in given if x is not None]
    is_near = all(_surely(operator.le, high - low, _NEAR) for low, high in widths) and getattr(length, "is_near", True)
    gap = difference(given[1], given[0]) if given[0] is not None and given[1] is not None else None
    usual = None if gap is None else len(range(0, gap, step))
    bound = length.bound if isinstance(length, Extent) else length
    count = distance if abs(step) == 1 else quot(distance + (abs(step) - 1), abs(step))
    return start, step, Extent(count, bound, is_near, usual)


def _position(index: Value, length: Length, axis: int) -> Value:
    (low, high), size = value_range(index), number(length)
    is_inside = _surely(operator.lt, high, _least(length)) and _surely(operator.ge, low, -_least(length))
    if not is_inside and active_frame().trace.check_bounds:
        outside = (index < -size) | (index >= size)
        if isinstance(length, Extent):
            require(~outside, f"An index is out of bounds for axis {axis} of a slice.", IndexingError)
        else:
            fault = select(outside, bitcast(index, dtypes.uint64), 0)
            check(fault, f"Index {{}} is out of bounds for axis {axis} with size {{size}}.", size=length)
    index = index if _surely(operator.ge, low, 0) else select(index < 0, index + size, index)
    return index if is_inside or active_frame().trace.check_bounds else minimum(maximum(index, 0), size - 1)


def _items(x: RunTimeSlice, key: Any) -> list[Any]:
    """With a slice for each axis that the key leaves out."""
    items = list(key) if type(key) is tuple else [key]
    spare = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0:
        raise IndexingError(f"Too many indices: the array has {x.ndim} axes, but {x.ndim - spare} were indexed.")
    at = next((n for n, item in enumerate(items) if item is Ellipsis), len(items))
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


def _view(x: RunTimeSlice, items: Sequence[Any]) -> RunTimeSlice:
    lengths: list[Length] = []
    axes: list[tuple[Value, int, int | None]] = []  # for each of those of `x`: a start, a step, and the view's axis
    for item in items:
        if item is None:
            lengths.append(1)
        elif type(item) is slice:
            start, step, length = _window(item, x.lengths[len(axes)])
            axes.append((start, step, len(lengths)))
            lengths.append(length)
        else:
            axes.append((_position(_integer(item, "An index"), x.lengths[len(axes)], len(axes)), 0, None))

    def along(start: Value, step: int, index: Value) -> Value:
        scaled = index if step == 1 else index * step
        return scaled if uniform_value(start) == 0 else scaled + start

    return x.viewed(
        lengths, lambda point: tuple(at if axis is None else along(at, step, point[axis]) for at, step, axis in axes)
    )


def _through_arrays(
    x: RunTimeSlice, items: Sequence[Any]
) -> tuple[tuple[Length, ...], Callable[[Point, Known], Point], list[Formula]]:
    """For a key with arrays of integers: the result's lengths, each element's index in `x`, and those arrays."""
    places = [n for n, item in enumerate(items) if item is not None and type(item) is not slice]
    if places[-1] - places[0] >= len(places) or any(item is None for item in items):
        raise UnsupportedError(
            "Arrays of indices beside a slice of run-time length must be next to each other.", advice=WAY_OUT
        )
    arrays = [RunTimeSlice.of(items[n]).formula for n in places]
    if any(each.dtype not in dtypes.INTEGER for each in arrays):
        raise UnsupportedError("Only integers can index a slice of run-time length.", advice="Use np.where.")
    common, first = formulas.common_lengths(arrays), places[0]
    arrays = [formulas.broadcast(each, common) for each in arrays]
    rest = _view(x, [slice(None) if n in places else item for n, item in enumerate(items)])

    def origin(point: Point, known: Known) -> Point:
        own = point[first : first + len(common)]
        found = (_position(cast(each.at(own, known), dtypes.int64), x.lengths[n], n) for n, each in zip(places, arrays))
        return rest.origin((*point[:first], *found, *point[first + len(common) :]))

    return (*rest.lengths[:first], *common, *rest.lengths[places[-1] + 1 :]), origin, arrays


def picked(array: Any, key: Any) -> Any:
    x = RunTimeSlice.of(array)
    items = _items(x, key)
    if not any(map(_has_axes, items)):
        view = _view(x, items)
        return view if not view.formula.is_fixed else _fixed(view)
    lengths, origin, arrays = _through_arrays(x, items)
    content = x.source.content
    if isinstance(content, Formula):
        return made(
            formulas.derived(lengths, lambda point, known: content.at(origin(point, known), known), content, *arrays)
        )
    return made(formulas.reading(content.read(), lengths, origin, *arrays))


class _Window:
    """A view of a fixed shape that starts where only a run can tell. It is a ViewMap."""

    def __init__(self, indices: Sequence[Value]) -> None:
        self.indices = indices

    def with_indices(self, indices: Iterator[Value]) -> _Window:
        return _Window([next(indices) for _ in self.indices])

    def __repr__(self) -> str:
        return repr([index.type for index in self.indices])

    def read(self, parent: Value) -> Value:
        return gather(parent, self.indices, range(parent.ndim))

    def write(self, parent: Value, update: Value) -> Value:
        return scatter(parent, update, self.indices, range(parent.ndim))

    def strides(self, strides: Strides) -> None:
        return None

    def real_steps(self) -> list[RealStep]:
        raise UnsupportedError("A slice whose limits are computed cannot be returned as a view.", advice="Use .copy().")


def _fixed(x: RunTimeSlice) -> Tracer:
    if not x.lengths:
        return wrap(x.formula.at((), {}))
    shape: Any = x.lengths
    found = x.origin(tuple(iota(shape, axis) for axis in range(len(shape))))
    window, array = _Window([layout.broadcast_to(index, shape) for index in found]), x.source.as_array()
    return array.viewed_at(window.read(array.read()), window)


# Writes.


def assign(array: Any, key: Any, update: Any) -> None:
    x = RunTimeSlice.of(array)
    items = _items(x, key)
    if any(map(_has_axes, items)):
        lengths, origin, arrays = _through_arrays(x, items)
        _store(x.source, lengths, origin, update, None, *arrays)
    elif (view := _view(x, items)).formula.is_fixed and view.lengths:
        _fixed(view)[...] = update
    elif not _is_same_view(view, update):  # Python ends `a[:j] += b` by assigning the view to itself.
        _store(x.source, view.lengths, lambda point, _: view.origin(point), update)


def _is_same_view(x: RunTimeSlice, other: Any) -> bool:
    if type(other) is not RunTimeSlice or other.source.content is not x.source.content or other.ndim != x.ndim:
        return False
    point = tuple(Value(INDEX) for _ in x.lengths)
    return all(map(formulas.is_equal, x.lengths, other.lengths)) and all(
        map(is_alike, x.origin(point), other.origin(point))
    )


def _store(
    source: _Source,
    lengths: Sequence[Length],
    origin: Callable[[Point, Known], Point],
    update: Any,
    combine: Callable[[Value, Any], Value] | None = None,
    *indices: Formula,
) -> None:
    """What the update reads of the same array is copied first, as in NumPy."""
    given = formulas.broadcast(RunTimeSlice.of(update).formula, lengths) if _has_axes(update) else None
    array = source.as_array()
    whole, reads = array.read(), frozenset().union(*(x.reads for x in (given, *indices) if x))
    shared = [x for x in reads if x.array is not None and formulas.base_of(x.array) is formulas.base_of(whole)]
    shared.sort(key=lambda x: x.serial)
    copies = {x: formulas.kept(x.lengths, formulas.computed(x)) for x in shared}

    def step(point: Point, state: list[Value]) -> list[Value]:
        known: Known = dict(copies)
        place, axes = origin(point, known), range(whole.ndim)
        value = Tracer(given.at(point, known)) if given else update
        new = combine(gather(state[0], place, axes), value) if combine else as_operand(value)
        return [scatter(state[0], convert(new, whole.dtype), place, axes)]

    if not is_empty(whole.shape):
        array.write(formulas.folded(lengths, [whole], step)[0])
