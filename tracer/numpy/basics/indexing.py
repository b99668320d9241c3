"""Reading and writing through arrays of indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, IndexingError, ShapeError
from cinn.prim.composites.arithmetic import remainder
from cinn.prim.control.ranges import value_range
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import checks, layout
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import constant, full, iota
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.ops.indexing import gather, scatter, winners_only
from cinn.prim.ops.literals import uniform_value
from cinn.prim.ops.reductions import reduce
from cinn.prim.routines import ordering
from cinn.prim.symbolic.sizes import Dim, is_empty, is_symbolic, structural
from cinn.tracer.core.axes import as_axis
from cinn.tracer.core.frames import active_frame, concrete, is_known
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.promotion import Operand, convert
from cinn.tracer.dispatch.entries import Raw, function, writable
from cinn.tracer.dispatch.subscripts import first_axes, fitted, slice_window

# What becomes of an index out of range. "fill" leaves it alone: a write drops it, and a read gives a fill value.
_MODES = {None: "raise", "raise": "raise", "clip": "clip", "promise_in_bounds": "clip", "wrap": "wrap"}
_MODES |= {"fill": "fill", "drop": "fill", "fill_or_drop": "fill"}


def as_mode(mode: Any) -> str:
    if mode not in _MODES:
        raise ShapeError(
            f"There is no indexing mode {mode!r}.", advice="Use 'raise', 'clip', 'wrap', 'fill' or 'drop'."
        )
    return _MODES[mode]


def _range_of(index: Value, size: Dim) -> tuple[int, int]:
    low, high = value_range(index)
    if not (type(size) is int and 0 <= low <= high < size) and is_known(index, guard=False):
        array = concrete(index, "An index")
        return int(array.min()), int(array.max())
    return low, high


@structural
def _is_axis_of(size: Dim, shape: Shape) -> bool:
    """If so, there is no index to be out of bounds whenever `size` is 0."""
    return size in shape


def positions(index: Value, size: Dim, axis: int, mode: str = "raise", from_end: bool = True, uses: Dim = 1) -> Value:
    """`index` as int64 positions along an axis. With `from_end`, a negative index counts back from `size`.

    `uses` is its size once it is broadcast with the other indices. Where that is 0, none is out of bounds.
    """
    if index.dtype not in dtypes.BITS:
        raise IndexingError(f"An index must hold integers, not {index.dtype}.")
    index = cast(index, dtypes.int64)
    if is_empty(index.shape):
        return index
    if mode != "fill" and not _is_axis_of(size, index.shape) and size == 0 and 0 not in index.shape:
        raise IndexingError(f"Any index is out of bounds for axis {axis} with size 0.")
    low, high = _range_of(index, size)
    outside = high >= size or low < (-size if from_end else 0)
    if outside and mode == "wrap":
        return remainder(index, full(index.shape, size, dtypes.int64))
    if outside and mode == "raise":
        if active_frame().trace.check_bounds:
            # Even a known index is left to run time, since it may lie in a branch that is not taken.
            fault = select((index < -size) | (index >= size), e.bitcast(index, dtypes.uint64), 0)
            if is_symbolic(uses) and not _is_axis_of(uses, (index.size,)):
                fault = select(full(fault.shape, uses, dtypes.int64) > 0, fault, 0)
            problem = f"Index {{}} is out of bounds for axis {axis} with size {{size}}."
            if active_frame() is active_frame().trace.root and is_known(index, guard=False):
                raise IndexingError(problem.format(high if high >= size else low, size=size))
            checks.check(fault, problem, size=size)
        else:
            mode = "clip"
    if low < 0 and from_end:
        index = select(index < 0, index + size, index)
    return e.minimum(e.maximum(index, 0), size - 1) if outside and mode == "clip" else index


class Places:
    """The elements of an array that a key names. The key holds an integer array, or a bool of rank 0."""

    def __init__(self, shape: Shape, items: Sequence[Any], mode: str = "raise", from_end: bool = True) -> None:
        self.mode, self.array_shape = mode, shape
        self.windows = [(0, size, 1) for size in shape]
        arrays: dict[int, Value] = {}
        shapes: list[Shape] = []
        rest: list[Dim] = []  # The result's axes that do not come from arrays.
        advanced: list[tuple[int, int]] = []  # Each item that counts as an array: its number, and the axes before it.
        done = 0
        for number, (item, axis) in enumerate(zip(items, first_axes(len(shape), items))):
            rest += shape[done:axis]
            done = axis
            if item is None:
                rest.append(1)
            elif type(item) is slice:
                self.windows[axis], done = slice_window(item, shape[axis]), axis + 1
                rest.append(self.windows[axis][1])
            elif item is not Ellipsis:
                advanced.append((number, len(rest)))
                item = item if isinstance(item, Value) else _as_index(item)
                if item.dtype == dtypes.bool_:
                    shapes.append((int(concrete(item, "The shape of a boolean selection")),))
                else:
                    arrays[axis], done = item, axis + 1
                    shapes.append(item.shape)
        self.rest = (*rest, *shape[done:])
        try:
            self.index_shape = layout.broadcast_shapes(*shapes)
        except ShapeError:
            listed = " and ".join(map(str, shapes))
            raise IndexingError(f"Index arrays of shapes {listed} cannot be broadcast together.") from None
        adjacent = advanced[-1][0] - advanced[0][0] < len(advanced)
        self.at = advanced[0][1] if adjacent else 0
        self.shape = (*self.rest[: self.at], *self.index_shape, *self.rest[self.at :])
        self.axes = tuple(arrays)
        if is_empty(self.index_shape):
            self.given = [full(self.index_shape, 0, dtypes.int64)] * len(arrays)
        else:
            uses = math.prod(self.index_shape)
            self.given = [positions(index, shape[axis], axis, mode, from_end, uses) for axis, index in arrays.items()]
        self.indices = [layout.broadcast_to(index, self.index_shape) for index in self.given]
        self.others = [axis for axis in range(len(shape)) if axis not in arrays]
        self.picked_shape = (*self.index_shape, *(self.windows[axis][1] for axis in self.others))

    @property
    def _order(self) -> list[int]:
        """The axes of the result, as axes of an array that has those of the indices in front."""
        count = len(self.index_shape)
        return [*range(count, count + self.at), *range(count), *range(count + self.at, len(self.shape))]

    def _inside(self) -> Value:
        tests = [(index >= 0) & (index < self.array_shape[axis]) for index, axis in zip(self.indices, self.axes)]
        return functools.reduce(e.and_, tests, full(self.index_shape, True, dtypes.bool_))

    def read(self, x: Value, fill: Operand | None = None) -> Value:
        if is_empty(self.shape):
            return full(self.shape, 0, x.dtype)
        filler = convert(_usual_fill(x.dtype) if fill is None else fill, x.dtype) if self.mode == "fill" else None
        if filler is not None and 0 in x.shape:
            return layout.broadcast_to(filler, self.shape)
        starts, sizes, steps = zip(*self.windows) if x.ndim else ((), (), ())
        picked = layout.slice_(x, starts, sizes, steps)
        picked = gather(picked, self.indices, self.axes) if self.axes else picked
        picked = layout.reshape(picked, (*self.index_shape, *self.rest))
        if filler is not None:
            inside = layout.broadcast(self._inside(), picked.shape, range(len(self.index_shape)))
            picked = select(inside, picked, filler)
        return layout.transpose(picked, self._order)

    @structural
    def write(self, x: Value, update: Value, op: str | None = None, distinct: bool = False) -> Value:
        """`x` with `update` written or combined into it. Of several writes to one element the last wins."""
        update, order = fitted(update, self.shape), self._order
        if is_empty(self.shape) or is_empty(x.shape):
            return x
        repeats = op is None and not distinct and uniform_value(update) is None
        indices = self._last_of_each() if repeats else self.indices
        update = layout.reshape(layout.transpose(update, sorted(order, key=order.__getitem__)), self.picked_shape)
        # A window becomes one more array of indices, so that the rest of the array is not touched.
        cut = [axis for axis in self.others if self.windows[axis] != (0, x.shape[axis], 1)]
        count = len(self.index_shape)
        moved = [count + self.others.index(axis) for axis in sorted(self.others, key=lambda axis: axis not in cut)]
        update = layout.transpose(update, (*range(count), *moved))
        shape = update.shape[: count + len(cut)]
        by_axis = {axis: layout.broadcast(index, shape, range(count)) for axis, index in zip(self.axes, indices)}
        for number, axis in enumerate(cut, count):
            by_axis[axis] = iota(shape, number) * self.windows[axis][2] + self.windows[axis][0]
        if not by_axis:
            update = layout.reshape(update, x.shape)
            return e.ELEMENTWISE[op](x, update) if op else update
        return scatter(x, update, [by_axis[axis] for axis in sorted(by_axis)], sorted(by_axis), op)

    @functools.cached_property
    def distinct(self) -> bool:
        """Whether it is certain that no element is named twice."""
        count = math.prod(self.index_shape)
        if count <= 1 or any(x.shape == (count,) and x.made_by(ordering.ARGSORT) for x in self.given):
            return True
        known = [concrete(x, "An index").ravel() for x in self.indices if is_known(x, guard=False)]
        return bool(known) and not _overwritten(known).any()

    def _last_of_each(self) -> list[Value]:
        """The indices, with each that a later one repeats put out of range."""
        if self.distinct:
            return self.indices
        first, *others = self.indices
        extents, count = [self.array_shape[axis] for axis in self.axes], first.size
        # An eager trace knows every index, but a constant made of them would be compiled anew each time.
        if not active_frame().trace.eager and all(is_known(x, guard=False) for x in self.indices):
            lost = constant(_overwritten([concrete(x, "An index").ravel() for x in self.indices]))
        elif count * count <= max(4 * math.prod(extents), 1024):  # Comparing all pairs beats a table of the places.
            square = (count, count)
            same = iota(square, 0) < iota(square, 1)
            for flat in (layout.reshape(x, (count,)) for x in self.indices):
                same = same & e.eq(layout.broadcast(flat, square, [0]), layout.broadcast(flat, square, [1]))
            lost = reduce("or", same, [1])
        else:
            return winners_only(self.array_shape, self.indices, self.axes)
        return [select(layout.reshape(lost, first.shape), -1, first), *others]


def _as_index(number: int) -> Value:
    if is_symbolic(number):
        return full((), number, dtypes.int64)
    if not -(2**63) <= number < 2**63:
        raise IndexingError(f"Index {number} is out of bounds.")
    return full((), number, dtypes.int64)


def _overwritten(indices: Sequence[np.ndarray]) -> np.ndarray:
    order = np.lexsort(indices)
    lost = np.zeros(len(order), bool)
    lost[order[:-1]] = np.all([index[order[:-1]] == index[order[1:]] for index in indices], axis=0)
    return lost


def _usual_fill(dtype: DType) -> Any:
    if dtype in dtypes.INEXACT:
        return math.nan
    least, greatest = dtypes.limits(dtype)
    return least if dtype in dtypes.SIGNED else greatest


@function("getitem")
def getitem(x: Value, items: Raw) -> Value:
    return Places(x.shape, items).read(x)


@function("setitem")
def setitem(x: Value, items: Raw, update: Value) -> Value:
    return Places(x.shape, items).write(x, update)


def integers(indices: Any) -> Value:
    """An argument that holds indices. Bools count as 0 and 1, and an empty list holds integers."""
    value = as_value(indices, dtypes.int64 if isinstance(indices, list | tuple) and not indices else None)
    if value.dtype not in dtypes.BITS:
        raise DTypeError(f"Indices must be integers, not {value.dtype}.")
    return cast(value, dtypes.int64) if value.dtype == dtypes.bool_ else value


def flat_or_along(a: Value, axis: int | None) -> tuple[Value, int]:
    """What a function works on whose `axis=None` means the flattened array."""
    if axis is None or not a.ndim:
        return layout.reshape(a, (a.size,)), as_axis(axis or 0, 1)
    return a, as_axis(axis, a.ndim)


@function("take", "cinn.take")
def take(
    a: Value,
    indices: Raw,
    axis: int | None = None,
    out: None = None,
    mode: str | None = "raise",
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: Operand | None = None,
) -> Value:
    a, axis = flat_or_along(a, axis)
    items = [*[slice(None)] * axis, integers(indices)]
    return Places(a.shape, items, as_mode(mode), from_end=mode != "clip").read(a, fill_value)


def _along_axis(a: Value, indices: Value, axis: int, mode: str | None) -> Places:
    if indices.dtype not in dtypes.INTEGER:
        raise IndexingError(f"Indices must be integers, not {indices.dtype}.")
    if indices.ndim != a.ndim:
        raise ShapeError(f"The indices {indices.type} and the array {a.type} must have the same number of axes.")
    grid = [iota(layout.with_size((1,) * a.ndim, n, size), n) for n, size in enumerate(a.shape)]
    return Places(a.shape, [*grid[:axis], indices, *grid[axis + 1 :]], as_mode(mode))


@function("take_along_axis", "cinn.take_along_axis")
def take_along_axis(
    arr: Value, indices: Value, axis: int | None = -1, mode: str | None = None, fill_value: Operand | None = None
) -> Value:
    arr, axis = flat_or_along(arr, axis)
    return _along_axis(arr, indices, axis, mode).read(arr, fill_value)


@function("put_along_axis")
def put_along_axis(
    arr: Raw, indices: Value, values: Operand, axis: int | None, *, inplace: bool = True, mode: str | None = None
) -> Value | None:
    whole = as_value(arr)
    x, axis = flat_or_along(whole, axis)
    result = _along_axis(x, indices, axis, mode).write(x, convert(values, x.dtype))
    return _stored(arr, layout.reshape(result, whole.shape), inplace)


@function("put")
def put(a: Raw, ind: Raw, v: Raw, mode: str | None = "raise", *, inplace: bool = True) -> Value | None:
    whole = as_value(a)
    x, index, values = (layout.reshape(y, (y.size,)) for y in (whole, integers(ind), as_value(v, whole.dtype)))
    if values.size:
        if values.size not in (1, index.size):
            values = take(values, iota(index.shape), mode="wrap")
        x = Places(x.shape, [index], as_mode(mode), from_end=mode != "clip").write(x, values)
    return _stored(a, layout.reshape(x, whole.shape), inplace)


def _stored(target: Any, result: Value, inplace: bool) -> Value | None:
    if not inplace:
        return result
    writable(target).write(result)
    return None


@function("debug.require")
def require(condition: Value, message: str) -> None:
    """Raises ValueError with `message` when the program runs, unless `condition` holds everywhere."""
    checks.require(cast(condition, dtypes.bool_), str(message))


# Up to this many runs of consecutive indices are read as slices, whose loads are contiguous.
_MOST_RUNS = 8


def picked(x: Value, positions: Value, axis: int) -> Value:
    """`np.take` for int64 positions that are known to be in range and not negative."""
    order = [*range(positions.ndim, positions.ndim + axis), *range(positions.ndim)]
    result = gather(x, [positions], [axis])
    return layout.transpose(result, [*order, *range(len(order), result.ndim)])


def reordered(x: Value, positions: np.ndarray, axis: int) -> Value:
    """`picked` for a vector of positions that is known while tracing."""
    breaks = np.flatnonzero(np.diff(positions) != 1) + 1
    if len(breaks) >= _MOST_RUNS:
        return picked(x, constant(positions, dtypes.int64), axis)
    runs = np.split(positions, breaks)
    return layout.concatenate([layout.slice_axis(x, axis, int(run[:1].sum()), len(run)) for run in runs], axis)
