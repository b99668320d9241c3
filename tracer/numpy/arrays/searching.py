"""Searching sorted arrays, partitions, and the positions of nonzero elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites.composite import composite
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant, full, iota
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.prim.ops.indexing import scatter
from cinn.prim.symbolic.sizes import is_symbolic, typical
from cinn.tracer.core.axes import as_shape
from cinn.tracer.core.frames import can_look_at, is_known
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.promotion import promote
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.dispatch.masks import places as true_positions
from cinn.tracer.dispatch.masks import positions
from cinn.tracer.numpy.basics.cumulative import cumsum
from cinn.tracer.numpy.basics.elementwise import greater_equal
from cinn.tracer.numpy.basics.indexing import flat_or_along, picked, reordered
from cinn.tracer.numpy.basics.joining import stack
from cinn.tracer.numpy.basics.known import deciding_shape, require
from cinn.tracer.numpy.basics.reductions import all_, sum_
from cinn.tracer.numpy.basics.shapes import at_least, flip, ravel

# Comparing with every element of a table this short is cheaper than the gathers of a binary search.
_LONGEST_SCANNED = 12
_SHORTEST_BUCKETED = 32
_FEW_SEARCHED = 64  # Searching for one position takes as long as placing this many.
_GIVE_A_SIZE = "Keep the full shape and use a mask with np.where, or give the function in cinn.numpy a `size`."


def element(x: Value, position: int) -> Value:
    return layout.reshape(layout.slice_axis(x, 0, position % x.size, 1), ())


def _sorts_before(x: Value, y: Value) -> Value:
    """The order of `np.sort` for integers and complex numbers. Those with a NaN come last."""
    if x.dtype not in dtypes.COMPLEX:
        return x < y
    ranks = [
        2 * cast(ne(e.real(z), e.real(z)), dtypes.int8) + cast(ne(e.imag(z), e.imag(z)), dtypes.int8) for z in (x, y)
    ]
    by_parts = (e.real(x) < e.real(y)) | (~(e.real(y) < e.real(x)) & (e.imag(x) < e.imag(y)))
    return select(eq(*ranks), by_parts, ranks[0] < ranks[1])


@function("searchsorted")
def searchsorted(a: Value, v: Value, side: str = "left", sorter: Value | None = None, *, method: str = "scan") -> Value:
    """JAX's `method` is a hint that does not change the result."""
    if a.ndim != 1:
        raise ShapeError(f"`searchsorted` needs a vector to search, not {a.type}.")
    if side not in ("left", "right"):
        raise ShapeError(f"`side` must be 'left' or 'right', not {side!r}.")
    if sorter is not None:
        if sorter.dtype not in dtypes.INTEGER or sorter.shape != a.shape:
            raise ShapeError(f"{sorter.type} is not an order of the elements of {a.type}.")
        sorter = cast(sorter, dtypes.int64)
        require((sorter >= 0) & (sorter < a.size), "A position in `sorter` is out of range.")
        a = picked(a, sorter, 0)
    return _insertion_points(*map(e.stop_gradient, promote(a, v)), side=side)


@composite
def _insertion_points(a: Value, v: Value, *, side: str) -> Value:
    missing = ne(v, v)

    def passes(entry: Value) -> Value:
        if a.dtype not in dtypes.FLOAT:
            return _sorts_before(entry, v) if side == "left" else ~_sorts_before(v, entry)
        return ~(v <= entry) & eq(entry, entry) if side == "left" else (entry <= v) | missing

    found, left = full(v.shape, 0, dtypes.int64), a.size
    if left <= _LONGEST_SCANNED:
        return sum((cast(passes(element(a, n)), dtypes.int64) for n in range(left)), found)
    while left:  # The answer is between `found` and `found + left`.
        step = (left + 1) // 2
        entry = element(a, step - 1) if left == a.size else picked(a, found + (step - 1), 0)
        found, left = select(passes(entry), found + step, found), left // 2
    buckets = min(8 * a.size, typical(v.size) // 8)
    if a.dtype not in dtypes.REAL or a.size < _SHORTEST_BUCKETED or buckets < 2 * a.size:
        return found
    first = _first_in_bucket(a, v, buckets)
    return select(first >= 0, e.minimum(first + cast(passes(picked(a, first, 0)), first.dtype), a.size), found)


def _first_in_bucket(a: Value, v: Value, count: int) -> Value:
    """The range of the table is cut evenly. Gives where each value's bucket begins, or -1 if that has several entries.

    A kernel searches only for the vectors that have such a value.
    """
    a, v = cast(a, dtypes.float64), cast(v, dtypes.float64)
    low, scale = element(a, 0), count / (element(a, -1) - element(a, 0))

    def bucket(x: Value) -> Value:
        """It never decreases as `x` grows, however it rounds. NaN is in the last."""
        place = (x - low) * scale
        return cast(cast(select(place < count, select(place > 0, place, 0), count), dtypes.int32), dtypes.int64)

    sizes = scatter(full((count + 1,), 0, dtypes.int64), full(a.shape, 1, dtypes.int64), [bucket(a)], [0], "add")
    is_simple = (sizes <= 1) & (scale > 0) & (scale < np.inf)
    return picked(select(is_simple, cumsum(sizes) - sizes, -1), bucket(v), 0)


@function("digitize")
def digitize(x: Value, bins: Value, right: bool = False) -> Value:
    if x.dtype in dtypes.COMPLEX:
        raise DTypeError("`digitize` needs real numbers.")
    if bins.ndim != 1:
        raise ShapeError(f"The bins of `digitize` must be a vector, not {bins.type}.")
    side = "left" if right else "right"
    if bins.size < 2:
        return searchsorted(bins, x, side)
    earlier, later = (layout.slice_axis(bins, 0, start, bins.size - 1) for start in (0, 1))
    rising = all_(greater_equal(later, earlier))
    require(rising | all_(greater_equal(earlier, later)), "The bins of `digitize` must increase or decrease.")
    places = searchsorted(select(rising, bins, flip(bins)), x, side)
    return select(rising, places, bins.size - places)


def true_places(mask: Value, size: int | None, name: str) -> tuple[Value, Value | None]:
    """The flat positions of the true elements, and, with a `size`, which of that many positions are real."""
    if size is None:
        if can_look_at(mask):
            return true_positions(ravel(mask), f"`{name}`")[0], None
        return constant(np.flatnonzero(deciding_shape(mask, name, _GIVE_A_SIZE)), dtypes.int64), None
    shape, flat = as_shape(size), ravel(mask)
    counts, real = cumsum(cast(flat, dtypes.int64)), iota(shape) < sum_(flat)
    if not is_symbolic(flat.size, *shape) and 0 < _FEW_SEARCHED * shape[0] <= flat.size:
        return select(real, searchsorted(counts, iota(shape), "right"), 0), real
    return scatter(full(shape, 0, dtypes.int64), iota(flat.shape), [select(flat, counts - 1, -1)], [0]), real


def filled(x: Value, real: Value | None, fill: Any, axis: int = 0) -> Value:
    """`x` with `fill` wherever along `axis` the vector `real` is false."""
    if real is None or fill is None:
        return x
    return select(layout.broadcast(real, x.shape, [axis]), x, as_value(fill, x.dtype))


def unravelled(flat: Value, shape: tuple[int, ...]) -> tuple[Value, ...]:
    found = []
    for size in shape[:0:-1]:
        found.append(e.rem(flat, size))
        flat = e.quot(flat, size)
    return (flat, *found[::-1])[: len(shape)]


def _nonzero(name: str, a: Value, size: int | None, fill_value: Any) -> tuple[Value, ...]:
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * a.ndim
    if len(fills) != a.ndim:
        raise ShapeError(f"`fill_value` must be a number, or a tuple with one for each axis of {a.type}.")
    flat, real = true_places(ne(a, 0), size, name)
    return tuple(filled(places, real, fill) for places, fill in zip(unravelled(flat, a.shape), fills))


def _lazy_nonzero(name: str, a: Value, size: int | None, fill_value: Any) -> tuple[Any, ...]:
    """Positions that are not known are selections, which can still index an array or be counted."""
    if not a.ndim:
        raise ShapeError("`nonzero` needs an array with at least one axis.")
    if size is None and not is_known(a):
        return positions(cast(a, dtypes.bool_))
    return _nonzero(name, a, size, fill_value)


@function("nonzero")
def nonzero(a: Value, *, size: int | None = None, fill_value: Raw = None) -> tuple[Any, ...]:
    return _lazy_nonzero("nonzero", a, size, fill_value)


@function("flatnonzero")
def flatnonzero(a: Value, *, size: int | None = None, fill_value: Raw = None) -> Any:
    return _lazy_nonzero("flatnonzero", ravel(a), size, fill_value)[0]


@function("argwhere")
def argwhere(a: Value, *, size: int | None = None, fill_value: Raw = None) -> Value:
    return layout.slice_axis(stack(_nonzero("argwhere", at_least(1, a), size, fill_value), 1), 1, 0, a.ndim)


@function("compress")
def compress(
    condition: Value,
    a: Value,
    axis: int | None = None,
    out: None = None,
    *,
    size: int | None = None,
    fill_value: Raw = 0,
) -> Value:
    if condition.ndim != 1:
        raise ShapeError(f"The condition of `compress` must be a vector, not {condition.type}.")
    x, axis = flat_or_along(a, axis)
    length = x.shape[axis]
    if size is None:
        places = np.arange(length).compress(deciding_shape(ne(condition, 0), "compress", _GIVE_A_SIZE))
        return reordered(x, places, axis)
    if condition.size > length:
        raise ShapeError(f"The condition {condition.type} is longer than axis {axis} of {x.type}.")
    flat, real = true_places(ne(condition, 0), size, "compress")
    return filled(picked(x, flat, axis), real, fill_value, axis)


@function("ndarray.compress")
def _compress_method(a: Value, condition: Value, axis: int | None = None, out: None = None) -> Value:
    return compress(condition, a, axis)


@function("extract")
def extract(condition: Value, arr: Value, *, size: int | None = None, fill_value: Raw = 0) -> Value:
    return compress(ravel(condition), arr, size=size, fill_value=fill_value)
