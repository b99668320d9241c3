"""Tiling, repeating, rolling, and adding and removing elements."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast, ne, select
from cinn.tracer.core.axes import as_axes, as_axis, as_shape
from cinn.tracer.core.operands import as_value
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.arrays.searching import searchsorted
from cinn.tracer.numpy.basics.creation import asarray
from cinn.tracer.numpy.basics.cumulative import cumsum
from cinn.tracer.numpy.basics.elementwise import remainder
from cinn.tracer.numpy.basics.indexing import flat_or_along, picked, reordered
from cinn.tracer.numpy.basics.joining import concatenate
from cinn.tracer.numpy.basics.known import deciding_shape, if_constant
from cinn.tracer.numpy.basics.reductions import any_
from cinn.tracer.numpy.basics.shapes import ravel, with_rank


@function("tile", new=True)
def tile(A: Value, reps: Any) -> Value:
    counts = as_shape(reps)
    x = with_rank(A, len(counts))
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
        new = with_rank(new, x.ndim)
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
