"""`x[key]` and `x[key] = v`. Keys that hold arrays go to the table's "getitem" and "setitem"."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, IndexingError, ShapeError, UnsupportedError
from cinn.prim.core.ir import ArrayType, Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.elementwise import maximum, minimum
from cinn.prim.symbolic.sizes import Dim, Size, at_least_zero, by_formula, is_certainly, is_symbolic, least
from cinn.tracer.core.axes import as_integer
from cinn.tracer.core.bailing import OutOfBounds
from cinn.tracer.core.frames import concrete, is_known
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_operand, as_sizes, as_value, is_array, static, wrap
from cinn.tracer.core.promotion import convert, kind_of
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.core.views import IndexMap, RealStep, Strides
from cinn.tracer.dispatch import masks, slices
from cinn.tracer.dispatch.entries import TABLE
from cinn.tracer.dispatch.unifying import unifying


def parse_key(key: Any) -> list[Any]:
    """The key's items, each an int, a slice with known bounds, None, Ellipsis, or a Value of integers or bools."""
    return [_item(item) for item in (key if isinstance(key, tuple) else (key,))]


def _item(item: Any) -> Any:
    if type(item) is int or item is None or item is Ellipsis or (type(item) is Size and item.is_whole):
        return item
    if type(item) is slice:
        parts = (*as_sizes((item.start, item.stop), "A slice"), static(item.step, "A slice"))
        return slice(*[part if part is None else as_integer(part, "A bound of a slice") for part in parts])
    if isinstance(item, np.integer):
        return int(item)
    if isinstance(item, str | float) or type(item) is dict:
        raise IndexingError(f"Only integers, slices, None, ... and arrays can be indices, not {type(item).__name__}.")
    value = as_value(item, dtypes.int64 if isinstance(item, list | range) and not item else None)
    if value.dtype not in dtypes.BITS:
        raise IndexingError(f"An index must hold integers or booleans, not {value.dtype}.")
    if not value.shape and value.dtype != bool and is_known(value, guard=False):
        return int(concrete(value, "An index"))
    return value


def expand_masks(x: Value, items: Sequence[Any]) -> list[Any]:
    """`items`, with each boolean array of rank 1 or more replaced by the positions of its true elements."""
    expanded: list[Any] = []
    for item, axis in zip(items, first_axes(x.ndim, items)):
        if isinstance(item, Value) and item.dtype == bool and item.shape:
            expanded += masks.places(masks.fitted(item, x, axis), "The shape of a boolean selection")
        else:
            expanded.append(item)
    return expanded


def _width(item: Any) -> int:
    if isinstance(item, Value) and item.dtype == bool:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def first_axes(rank: int, items: Sequence[Any]) -> list[int]:
    """For each item, the first axis that it applies to."""
    spare = rank - sum(map(_width, items))
    if spare < 0:
        raise IndexingError(f"Too many indices: the array has {rank} axes, but {rank - spare} were indexed.")
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexingError("An index can hold only one ellipsis.")
    axes, axis = [], 0
    for item in items:
        axes.append(axis)
        axis += spare if item is Ellipsis else _width(item)
    return axes


def slice_window(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, the length and the step of a slice along an axis."""
    if item.start is item.stop is item.step is None:
        return 0, size, 1
    if is_symbolic(size, item.start, item.stop) and (step := 1 if item.step is None else int(item.step)):
        return _symbolic_window(item, size, step)
    try:
        picked = range(*item.indices(size))
    except ValueError:
        raise ShapeError("The step of a slice cannot be zero.") from None
    return (picked.start if picked else 0), len(picked), picked.step


def _symbolic_window(item: slice, size: Dim, step: int) -> tuple[Dim, Dim, int]:
    """As formulas that hold for short axes too. The start of an empty window may lie anywhere."""
    if step < 0:  # The same window of the reversed axis.
        start, stop = (None if bound is None else -1 - bound for bound in (item.start, item.stop))
        first, count, _ = _symbolic_window(slice(start, stop), size, -step)
        return size - 1 - first, count, step
    first = 0 if item.start is None else item.start if item.start >= 0 else at_least_zero(size + item.start)
    rest = at_least_zero(size - first) if item.start is None or item.start >= 0 else least(size, -item.start)
    if item.stop is not None:
        rest = least(rest, at_least_zero(item.stop - first)) if item.stop >= 0 else at_least_zero(rest + item.stop)
    return first, (rest + step - 1) // step, step


def _window(shape: Shape, items: Sequence[Any]) -> tuple[list[Dim], list[Dim], list[int], list[Dim]]:
    """The starts, sizes and steps of a key without arrays, and the shape of the result."""
    starts, sizes, steps = [0] * len(shape), list(shape), [1] * len(shape)
    result: list[Dim] = []
    done = 0
    for item, axis in zip(items, first_axes(len(shape), items)):
        result += shape[done:axis]
        done = axis + _width(item)
        if item is None:
            result.append(1)
        elif type(item) is slice:
            starts[axis], sizes[axis], steps[axis] = slice_window(item, shape[axis])
            result.append(sizes[axis])
        elif item is not Ellipsis:
            if not -shape[axis] <= item < shape[axis]:
                raise OutOfBounds(f"Index {item} is out of bounds for axis {axis} with size {shape[axis]}.")
            starts[axis], sizes[axis] = item + shape[axis] if item < 0 else item, 1
    return starts, sizes, steps, [*result, *shape[done:]]


def basic_get(x: Value, items: Sequence[Any]) -> Value:
    starts, sizes, steps, shape = _window(x.shape, items)
    return layout.reshape(layout.slice_(x, starts, sizes, steps), shape)


def basic_set(x: Value, items: Sequence[Any], update: Value) -> Value:
    starts, sizes, steps, shape = _window(x.shape, items)
    return layout.update_slice(x, layout.reshape(fitted(update, tuple(shape)), sizes), starts, steps)


def fitted(update: Value, shape: Shape) -> Value:
    """Broadcasts as assignment does, which also drops leading axes of size 1."""
    extra = update.ndim - len(shape)
    if extra > 0 and all(is_certainly(size, 1) for size in update.shape[:extra]):
        update = layout.reshape(update, update.shape[extra:])
    return layout.broadcast_to(update, shape)


def _advanced(name: str) -> Any:
    if name not in TABLE:
        raise UnsupportedError("Indexing with arrays is not supported.")
    return TABLE[name].implementation


def _lone_mask(x: Value, items: Sequence[Any]) -> tuple[Value, int] | None:
    """The boolean array and its first axis, if all the other items take whole axes."""
    pairs = zip(items, first_axes(x.ndim, items))
    rest = [(item, axis) for item, axis in pairs if item is not Ellipsis and item != slice(None)]
    if len(rest) == 1 and isinstance(rest[0][0], Value) and rest[0][0].dtype == bool:
        if not rest[0][0].shape and is_known(rest[0][0], guard=False):
            return None
        return masks.fitted(rest[0][0], x, rest[0][1]), rest[0][1]
    return None


def _with_masks(x: Tracer, key: Any) -> tuple[Any, ...]:
    """The key as a tuple, with a mask in place of `np.nonzero` of it if the mask covers whole axes of `x`."""
    keys = key if isinstance(key, tuple) else (key,)
    if masks.Selection not in map(type, keys):
        return keys
    replaced = tuple(masks.without_positions(keys))
    if masks.Selection in map(type, replaced):
        return keys
    items = parse_key(replaced)
    pairs = zip(items, first_axes(x.ndim, items))
    found = ((item, axis) for item, axis in pairs if isinstance(item, Value) and item.dtype == dtypes.bool_)
    return replaced if all(x.shape[axis : axis + mask.ndim] == mask.shape for mask, axis in found) else keys


def _view_then_mask(x: Tracer, items: Sequence[Any]) -> tuple[Tracer, tuple[Any, ...]] | None:
    """Splits a key such as `[mask, 0]`, with one mask that is not known, into a view and a lone mask on that."""
    places = [n for n, item in enumerate(items) if isinstance(item, Value)]
    mask, others = items[places[0]], [item for item in items if not isinstance(item, Value)]
    if len(places) > 1 or mask.dtype != bool or not mask.shape or is_known(mask, guard=False):
        return None
    before, after = items[: places[0]], items[places[0] + 1 :]
    first = first_axes(x.ndim, items)[places[0]]
    axis = first + sum((item is None) - (type(item) is int) for item in before)
    # Integers that a slice parts from the mask make NumPy put the selected axis first.
    advanced = [n for n, item in enumerate(items) if n in places or type(item) is int]
    if all(item is Ellipsis or item == slice(None) for item in others) or (
        axis and advanced[-1] - advanced[0] >= len(advanced)
    ):
        return None
    return x[(*before, *[slice(None)] * mask.ndim, *after)], (*[slice(None)] * axis, wrap(mask))


@located
@unifying
def getitem(x: Tracer, key: Any) -> Any:
    if isinstance(x.weak, PythonScalar):
        raise DTypeError(f"A Python {x.weak.python_type.__name__} cannot be indexed.")
    if slices.is_run_time(key):
        return slices.picked(x, key)
    value, keys = x.read(), _with_masks(x, key)
    if (selection := masks.looked_up(x, keys)) is not None:
        return selection
    items = parse_key(keys)
    # An array of rank 0 picks what an integer does, but like any array in a key it gives a copy.
    copies = any(isinstance(item, np.ndarray) or (isinstance(item, Tracer) and not item.scalar) for item in keys)
    if any(isinstance(item, Value) for item in items):
        if split := _view_then_mask(x, items):
            return getitem(*split)
        if (found := _lone_mask(value, items)) and not is_known(found[0], guard=False):
            return masks.Selection(value, *found)
        result = wrap(_advanced("getitem")(value, expand_masks(value, items)), True, x.permuted or len(items) > 1)
        if (
            (result.shape or any(item is Ellipsis for item in items))
            and not copies
            and not any(isinstance(n, Value) and (n.shape or n.dtype == bool) for n in items)
        ):
            return x.viewed_at(result.read(), _RunTimeMap(items, value.shape))
        return result
    if len(items) == x.ndim and all(type(item) in (int, Size) for item in items):
        return Tracer(basic_get(value, items), scalar=True)
    if copies:
        return wrap(basic_get(value, items), False, x.permuted)
    return x.viewed(_index_map(value.type, *[(n.start, n.stop, n.step) if type(n) is slice else n for n in items]))


@by_formula
@functools.lru_cache(1024)
def _index_map(type_: ArrayType, *items: Any) -> IndexMap:
    """A slice comes as a tuple, which can be hashed."""
    key = [slice(*item) if type(item) is tuple else item for item in items]
    return IndexMap.of(lambda source: basic_get(source, key), type_)


class _RunTimeMap:
    """The view `x[i]`, where `i` is a traced integer. It is a ViewMap."""

    def __init__(self, items: Sequence[Any], shape: Shape) -> None:
        self._items = [Tracer(item) if isinstance(item, Value) else item for item in items]  # So they outlast a stage.
        self._shape = shape

    @property
    def items(self) -> list[Any]:
        return [item.storage.value if type(item) is Tracer else item for item in self._items]

    @property
    def indices(self) -> list[Value]:
        return [item for item in self.items if isinstance(item, Value)]

    def is_for(self, items: Sequence[Any]) -> bool:
        return len(items) == len(self._items) and all(a is b or a == b for a, b in zip(self.items, items))

    def with_indices(self, indices: Iterator[Value]) -> _RunTimeMap:
        return _RunTimeMap([next(indices) if isinstance(item, Value) else item for item in self.items], self._shape)

    def __repr__(self) -> str:
        return repr([item.type if isinstance(item, Value) else item for item in self.items])

    def read(self, parent: Value) -> Value:
        return _advanced("getitem")(parent, self.items)

    def write(self, parent: Value, update: Value) -> Value:
        return _advanced("setitem")(parent, self.items, update)

    def strides(self, strides: Strides) -> Strides | None:
        if is_symbolic(*self._shape):
            return None
        key = [0 if isinstance(item, Value) else item for item in self.items]
        return IndexMap.of(lambda source: basic_get(source, key), ArrayType(self._shape, dtypes.uint8)).strides(strides)

    def real_steps(self) -> list[RealStep]:
        key = list(self.items)
        for number, axis in enumerate(first_axes(len(self._shape), key)):
            if isinstance(index := key[number], Value):  # Without `check_bounds`, it is clamped.
                key[number] = minimum(maximum(convert(index, dtypes.int64), -self._shape[axis]), self._shape[axis] - 1)
        return [(_viewed, tuple(key))]


def _viewed(array: Any, key: tuple[Any, ...]) -> Any:
    """An index that the program has computed comes as an array, which would give a copy."""
    items = [int(item) if is_array(item) else item for item in key]
    return array[tuple(items) if Ellipsis in items else (*items, ...)]


@located
@unifying
def setitem(x: Tracer, key: Any, update: Any) -> None:
    if slices.is_run_time(key):
        slices.assign(x, key, update)
        return
    value, keys = x.read(), _with_masks(x, key)
    if (result := masks.scattered(x, keys, update)) is not None:
        x.write(result)
        return
    items = parse_key(keys)
    if not any(isinstance(item, Value) for item in items):
        x.write(basic_set(value, items, _assigned(update, x)))
        return
    if type(update) is Tracer and update.parent is x and type(update.map) is _RunTimeMap and update.map.is_for(items):
        return  # Python ends `a[i] += b` by assigning the view to itself.
    if split := _view_then_mask(x, items):
        setitem(*split, update)
        return
    if found := _lone_mask(value, items):
        given = update if isinstance(update, masks.Selection) else _assigned(update, x)
        if stores := masks.assigned(value, *found, given):
            x.write(*stores)
            return
    x.write(_advanced("setitem")(value, expand_masks(value, items), _assigned(update, x)))


def _assigned(update: Any, x: Tracer) -> Value:
    if isinstance(update, list | tuple):
        return as_value(update, x.dtype)
    operand = as_operand(update)
    if kind_of(operand) is complex and x.dtype not in dtypes.COMPLEX:
        raise DTypeError(f"A complex number cannot be assigned to an array of {x.dtype}.")
    return convert(operand, x.dtype)
