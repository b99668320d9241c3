"""Membership, and the set routines, whose results have a shape only for known values or with JAX's `size`."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast, eq, ne
from cinn.prim.ops.indexing import scatter
from cinn.prim.symbolic.sizes import typical
from cinn.tracer.core.promotion import promote
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.arrays.searching import element, filled, searchsorted, true_places
from cinn.tracer.numpy.arrays.sorting import argsort, lexsort, sort
from cinn.tracer.numpy.basics.cumulative import cumsum
from cinn.tracer.numpy.basics.elementwise import equal
from cinn.tracer.numpy.basics.indexing import flat_or_along, picked
from cinn.tracer.numpy.basics.joining import concatenate, unstack
from cinn.tracer.numpy.basics.reductions import any_
from cinn.tracer.numpy.basics.shapes import ravel

# With more candidates than this, sorting them and searching is faster than comparing with each.
_MOST_COMPARED = 32
_WIDEST_MARKED = 2**20


@function("isin", new=True)
def isin(
    element: Value,
    test_elements: Value,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
    method: str = "auto",
) -> Value:
    """`assume_unique`, `kind` and JAX's `method` are hints that do not change the result."""
    found = _among(element, ravel(test_elements))
    return ~found if invert else found


def _among(x: Value, candidates: Value) -> Value:
    if candidates.size <= _MOST_COMPARED:
        matches = (equal(x, element(candidates, n)) for n in range(candidates.size))
        return functools.reduce(e.or_, matches, full(x.shape, False, dtypes.bool_))
    table = sort(e.stop_gradient(candidates))
    found, span = equal(x, picked(table, searchsorted(table, x), 0)), min(typical(x.size) // 4, _WIDEST_MARKED)
    if span < table.size or np.result_type(x.dtype, table.dtype).kind not in "iu":
        return found

    def offset(y: Value) -> Value:
        """How far above the least candidate, or `span` for all that is further or below."""
        distance = cast(cast(y, dtypes.int64) - cast(element(table, 0), dtypes.int64), dtypes.uint64)
        return cast(e.minimum(distance, span), dtypes.int64)

    # Integers that lie close together are looked up, and then the kernel skips the search.
    marks = scatter(full((span + 1,), False, dtypes.bool_), full(table.shape, True, dtypes.bool_), [offset(table)], [0])
    return e.select(element(marks, span), found, picked(marks, offset(x), 0))


def _first_of_each(rows: Value, equal_nan: bool) -> Value:
    """For sorted rows, whether each differs from the one before."""
    if not (count := rows.shape[0]):
        return full((0,), True, dtypes.bool_)
    earlier, later = (layout.slice_axis(rows, 0, start, count - 1) for start in (0, 1))
    differ = ne(earlier, later) & (eq(earlier, earlier) | eq(later, later)) if equal_nan else ne(earlier, later)
    return layout.pad(any_(differ, 1), [(1, 0)], True)


class UniqueAllResult(NamedTuple):
    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any


class UniqueCountsResult(NamedTuple):
    values: Any
    counts: Any


class UniqueInverseResult(NamedTuple):
    values: Any
    inverse_indices: Any


def _unique(name: str, a: Value, axis: int | None, equal_nan: bool, size: int | None, fill: Any) -> UniqueAllResult:
    x, n = flat_or_along(a, axis)
    front, count = layout.move_axis(e.stop_gradient(x), n, 0), x.shape[n]
    rows = layout.reshape(front, (count, int(np.prod(front.shape[1:]))))
    order = lexsort(unstack(rows, axis=1)[::-1]) if rows.shape[1] else iota((count,))
    # A sort is several times faster than finding its order, which the values and the counts do not need.
    ordered = sort(x) if x.ndim == 1 else picked(x, order, n)
    rows = layout.reshape(layout.move_axis(e.stop_gradient(ordered), n, 0), rows.shape)
    first = _first_of_each(rows, equal_nan and x.ndim == 1)
    starts, real = true_places(first, size, name)
    groups = cumsum(cast(first, dtypes.int64)) - 1
    inverse = scatter(full((count,), 0, dtypes.int64), groups, [order], [0])
    counts = scatter(full(starts.shape, 0, dtypes.int64), full((count,), 1, dtypes.int64), [groups], [0], "add")
    if size and not count:  # There is no element for the padding to repeat.
        if fill is None:
            raise ShapeError(f"`{name}` of an empty array needs a `fill_value` to reach its `size`.")
        ordered, order = full(layout.with_size(x.shape, n, 1), 0, x.dtype), iota((1,))
    indices = picked(order, starts, 0)
    values = filled(picked(ordered, starts, n), real, fill, n)
    return UniqueAllResult(values, indices, layout.reshape(inverse, a.shape) if axis is None else inverse, counts)


@function("unique")
def unique(
    ar: Value,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
    size: int | None = None,
    fill_value: Raw = None,
) -> Any:
    values, *others = _unique("unique", ar, axis, equal_nan, size, fill_value)
    wanted = [other for other, flag in zip(others, (return_index, return_inverse, return_counts)) if flag]
    return (values, *wanted) if wanted else values


def _register_unique(name: str, kind: Any) -> None:
    @function(name, new=True)
    def some_results(x: Value, *, size: int | None = None, fill_value: Raw = None) -> Any:
        found = _unique(name, x, None, False, size, fill_value)
        return kind(*(getattr(found, field) for field in kind._fields)) if kind else found.values


_register_unique("unique_all", UniqueAllResult)
_register_unique("unique_counts", UniqueCountsResult)
_register_unique("unique_inverse", UniqueInverseResult)
_register_unique("unique_values", None)


def _distinct(x: Value) -> tuple[Value, Value, Value]:
    """The elements in order, where they came from, and whether each is the first of its value."""
    values, order = sort(ravel(x)), argsort(e.stop_gradient(ravel(x)))
    return values, order, _first_of_each(layout.reshape(values, (x.size, 1)), True)


def _kept(name: str, values: Value, keep: Value, size: int | None, fill: Any) -> Value:
    places, real = true_places(keep, size, name)
    result = picked(values, places, 0)
    return (
        result
        if real is None or not result.size
        else filled(result, real, element(result, 0) if fill is None else fill)
    )


@function("union1d")
def union1d(ar1: Value, ar2: Value, *, size: int | None = None, fill_value: Raw = None) -> Value:
    values, _, first = _distinct(concatenate([ar1, ar2], None))
    return _kept("union1d", values, first, size, fill_value)


@function("setdiff1d")
def setdiff1d(
    ar1: Value, ar2: Value, assume_unique: bool = False, *, size: int | None = None, fill_value: Raw = None
) -> Value:
    values, _, first = (ravel(ar1), None, full((ar1.size,), True, dtypes.bool_)) if assume_unique else _distinct(ar1)
    return _kept(
        "setdiff1d", values, first & ~_among(values, ravel(ar2)), size, 0 if fill_value is None else fill_value
    )


@function("setxor1d")
def setxor1d(
    ar1: Value, ar2: Value, assume_unique: bool = False, *, size: int | None = None, fill_value: Raw = None
) -> Value:
    (a, _, first_a), (b, _, first_b) = map(_distinct, promote(ar1, ar2))
    values, order, _ = _distinct(concatenate([a, b]))
    keep = picked(concatenate([first_a & ~_among(a, b), first_b & ~_among(b, a)]), order, 0)
    return _kept("setxor1d", values, keep, size, fill_value)


@function("intersect1d")
def intersect1d(
    ar1: Value,
    ar2: Value,
    assume_unique: bool = False,
    return_indices: bool = False,
    *,
    size: int | None = None,
    fill_value: Raw = None,
) -> Any:
    (a, order_a, first), (b, order_b, _) = map(_distinct, promote(ar1, ar2))
    keep = first & _among(a, b)
    values = _kept("intersect1d", a, keep, size, fill_value)
    if not return_indices:
        return values
    places, _ = true_places(keep, size, "intersect1d")
    return values, picked(order_a, places, 0), picked(order_b, searchsorted(b, picked(a, places, 0)), 0)
