"""Stacking, tiling, rolling, and adding and removing elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant, full, iota
from cinn.prim.ops.elementwise import cast, ne, select
from cinn.prim.ops.indexing import gather
from cinn.tracer.core.axes import as_axes, as_axis, as_integer, as_shape
from cinn.tracer.core.operands import as_value
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.basics.creation import asarray
from cinn.tracer.numpy.basics.cumulative import cumsum
from cinn.tracer.numpy.basics.elementwise import remainder
from cinn.tracer.numpy.basics.indexing import flat_or_along
from cinn.tracer.numpy.basics.known import deciding_shape, if_constant
from cinn.tracer.numpy.basics.reductions import any_
from cinn.tracer.numpy.basics.shapes import at_least, concatenate, flip, ravel, split, swapaxes, vstack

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


function("row_stack")(vstack)


@function("column_stack")
def column_stack(tup: Sequence[Value]) -> Value:
    return concatenate([x if x.ndim > 1 else layout.reshape(x, (x.size, 1)) for x in tup], 1)


@function("dstack")
def dstack(tup: Sequence[Value]) -> Value:
    return concatenate([at_least(3, x) for x in tup], 2)


def _with_rank(x: Value, rank: int) -> Value:
    return layout.reshape(x, (1,) * (rank - x.ndim) + x.shape)


@function("block", new=True)
def block(arrays: Raw) -> Value:
    def parsed(item: Any, depth: int) -> Any:
        if isinstance(item, tuple):
            raise DTypeError("The blocks of `block` must be arranged in lists, not tuples.")
        if not isinstance(item, list):
            leaves.append((as_value(item), depth))
            return leaves[-1][0]
        if not item:
            raise ShapeError("A list of blocks cannot be empty.")
        return [parsed(inner, depth + 1) for inner in item]

    def joined(item: Any, axis: int) -> Value:
        return concatenate([joined(x, axis + 1) for x in item], axis) if axis else _with_rank(item, rank)

    leaves: list[tuple[Value, int]] = []
    tree, depth = parsed(arrays, 0), leaves[0][1]
    if any(other != depth for _, other in leaves):
        raise ShapeError("The lists of `block` must all be nested to the same depth.")
    rank = max(depth, *(x.ndim for x, _ in leaves))
    return joined(tree, -depth)


def _register_split(name: str, rank: int, axis: int) -> None:
    @function(name, view=True)
    def along_fixed_axis(ary: Value, indices_or_sections: Any) -> list[Value]:
        if ary.ndim < rank:
            raise ShapeError(f"`{name}` needs at least {rank} axes, but got {ary.type}.")
        return split(ary, indices_or_sections, min(axis, ary.ndim - 1))


for _split in (("hsplit", 1, 1), ("vsplit", 2, 0), ("dsplit", 3, 2)):
    _register_split(*_split)


@function("tile", new=True)
def tile(A: Value, reps: Any) -> Value:
    counts = as_shape(reps)
    x = _with_rank(A, len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape))
    copies = layout.broadcast(x, [size for pair in pairs for size in pair], range(1, 2 * x.ndim, 2))  # type: ignore[arg-type]
    return layout.reshape(copies, [count * size for count, size in pairs])


@function("repeat", new=True)
def repeat(a: Value, repeats: Value, axis: int | None = None, *, total_repeat_length: int | None = None) -> Value:
    """With `total_repeat_length` the counts may be traced; the result is cut, or filled with the last element."""
    x, axis = flat_or_along(a if a.ndim else ravel(a), axis)
    size = x.shape[axis]
    if repeats.dtype not in dtypes.BITS and repeats.size:
        raise DTypeError(f"The counts of `repeat` must be integers, not {repeats.dtype}.")
    if repeats.ndim > 1 or repeats.size not in (1, size):
        raise ShapeError(f"Counts of shape {repeats.shape} do not fit axis {axis} of {x.type}.")
    if total_repeat_length is not None:
        from cinn.tracer.numpy.arrays.searching import searchsorted  # It needs this module.

        ends = cumsum(layout.broadcast_to(cast(repeats, dtypes.int64), (size,)))
        return picked(x, searchsorted(ends, iota(as_shape(total_repeat_length)), "right"), axis)
    counts = deciding_shape(repeats, "repeat", "Give cinn.numpy.repeat a `total_repeat_length`.").astype(int)
    if (counts < 0).any():
        raise ShapeError("The counts of `repeat` cannot be negative.")
    if counts.size != 1:
        return reordered(x, np.repeat(np.arange(size), counts), axis)
    shape = (*x.shape[: axis + 1], counts.item(), *x.shape[axis + 1 :])
    copies = layout.broadcast(x, shape, [n for n in range(len(shape)) if n != axis + 1])
    return layout.reshape(copies, layout.with_size(x.shape, axis, size * counts.item()))


@function("resize", new=True)
def resize(a: Value, new_shape: Any) -> Value:
    shape = as_shape(new_shape)
    if not a.size:
        return full(shape, 0, a.dtype)
    count = math.prod(shape)
    return layout.reshape(layout.slice_(tile(ravel(a), -(-count // a.size)), [0], [count]), shape)


@function("append")
def append(arr: Value, values: Value, axis: int | None = None) -> Value:
    return concatenate([arr, values], axis)


@function("delete")
def delete(arr: Value, obj: Raw, axis: int | None = None) -> Value:
    x, axis = flat_or_along(arr, axis)
    size = x.shape[axis]
    return reordered(x, np.delete(np.arange(size), _places(obj, "delete")), axis)


def _places(obj: Any, name: str) -> Any:
    if isinstance(obj, slice):
        return slice(*(None if n is None else _places(n, name) for n in (obj.start, obj.stop, obj.step)))
    places = deciding_shape(as_value(obj), name, "Give it positions that do not depend on array arguments.")
    return places.astype(int) if not places.size else places if places.ndim else places.item()


@function("insert")
def insert(arr: Value, obj: Raw, values: Raw, axis: int | None = None) -> Value:
    x, axis = flat_or_along(arr, axis)
    size, places, new = x.shape[axis], _places(obj, "insert"), as_value(values, x.dtype)
    count = np.insert(np.zeros(size, bool), places, True).sum()
    if count == 1:  # At one place, any number of elements can go in.
        new = _with_rank(new, x.ndim)
        new = layout.move_axis(new, 0, axis) if isinstance(places, int) else new
        count = new.shape[axis]
    new = layout.broadcast_to(new, layout.with_size(x.shape, axis, int(count)))
    order = np.insert(np.arange(size), places, np.arange(size, size + count))
    return reordered(layout.concatenate([x, new], axis), order, axis)


@function("trim_zeros")
def trim_zeros(filt: Raw, trim: str = "fb", axis: Any = None) -> Any:
    array = asarray(filt)
    x, trim = array.read(), trim.lower()
    if trim not in ("f", "b", "fb", "bf"):
        raise ShapeError(f"`trim` must be 'f', 'b' or 'fb', not {trim!r}.")
    key = [slice(None)] * x.ndim
    for n in as_axes(axis, x.ndim):
        others = [other for other in range(x.ndim) if other != n]
        (used,) = deciding_shape(any_(ne(x, 0), others), "trim_zeros").nonzero()
        key[n] = (
            slice(used[0] if "f" in trim else None, used[-1] + 1 if "b" in trim else None) if used.size else slice(0)
        )
    return array[tuple(key)] if x.ndim else array


@function("fliplr", view=True)
def fliplr(m: Value) -> Value:
    return flip(m, 1)


@function("flipud", view=True)
def flipud(m: Value) -> Value:
    return flip(m, 0)


@function("rot90", view=True)
def rot90(m: Value, k: int = 1, axes: Any = (0, 1)) -> Value:
    if len(axes) != 2:
        raise ShapeError("`rot90` needs two axes.")
    first, second = as_axes(axes, m.ndim)
    turns = as_integer(k, "The number of turns") % 4
    flipped = flip(m, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


@function("rollaxis", view=True)
def rollaxis(a: Value, axis: int, start: int = 0) -> Value:
    axis, start = as_axis(axis, a.ndim), a.ndim if start == a.ndim else as_axis(start, a.ndim)
    return layout.move_axis(a, axis, start - (axis < start))


@function("roll", new=True)
def roll(a: Value, shift: Value, axis: Any = None) -> Value:
    if axis is None:
        return layout.reshape(roll(ravel(a), shift, 0), a.shape)
    if shift.ndim > 1 or np.ndim(axis) > 1:
        raise ShapeError("The shifts and the axes of `roll` must be numbers or flat sequences.")
    axes = [as_axis(n, a.ndim) for n in np.atleast_1d(axis)]
    (count,) = layout.broadcast_shapes(shift.shape, (len(axes),))
    shifts = layout.broadcast_to(cast(shift, dtypes.int64), (count,))
    known = if_constant(shifts)
    for number, n in zip(range(count), itertools.cycle(axes)):
        if not (size := a.shape[n]):
            continue
        if known is None:
            places = iota((size,)) - remainder(layout.slice_axis(shifts, 0, number, 1), size)
            a = picked(a, select(places < 0, places + size, places), n)
        elif moved := int(known[number]) % size:
            parts = layout.slice_axis(a, n, size - moved, moved), layout.slice_axis(a, n, 0, size - moved)
            a = layout.concatenate(parts, n)
    return a
