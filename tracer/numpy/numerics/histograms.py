"""Counting into bins."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ConcretizationError, DTypeError, ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast, eq, select
from cinn.prim.ops.indexing import scatter
from cinn.tracer.core.axes import as_integer, as_shape
from cinn.tracer.core.frames import is_known
from cinn.tracer.core.operands import as_operand, as_value, is_array, static
from cinn.tracer.core.promotion import can_cast, common_dtype, convert, promote, result_type
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.arrays.searching import element, searchsorted
from cinn.tracer.numpy.basics.elementwise import greater_equal, isfinite, less_equal
from cinn.tracer.numpy.basics.indexing import picked
from cinn.tracer.numpy.basics.joining import unstack
from cinn.tracer.numpy.basics.known import deciding_shape, require
from cinn.tracer.numpy.basics.ranges import along, linspace
from cinn.tracer.numpy.basics.reductions import max_, min_, sum_
from cinn.tracer.numpy.basics.shapes import at_least, transpose
from cinn.tracer.numpy.numerics.calculus import diff, part


def _counted(places: Value, count: int, weights: Value | None, dtype: DType) -> Value:
    """The number or the weight of the elements in each bin. A place out of range is in none."""
    if weights is not None and weights.shape != places.shape:
        raise ShapeError(f"Weights of shape {weights.shape} do not fit data of shape {places.shape}.")
    amounts = full(places.shape, 1, dtype) if weights is None else cast(weights, dtype)
    return scatter(full((count,), 0, dtype), amounts, [places], [0], "add")


@function("bincount")
def bincount(x: Value, weights: Value | None = None, minlength: int = 0, *, length: int | None = None) -> Value:
    """For traced `x` the length is `minlength`, and a value that does not fit raises.

    With JAX's `length`, larger values are dropped and negative ones count as 0.
    """
    if x.ndim != 1:
        raise ShapeError(f"`bincount` needs a vector, not {x.type}.")
    if x.dtype not in dtypes.BITS and x.size:
        raise DTypeError(f"`bincount` needs integers, not {x.dtype}.")
    if weights is not None and not can_cast(weights.dtype, dtypes.float64, "safe"):
        raise DTypeError(f"The weights of `bincount` must be real, not {weights.dtype}.")
    places, (count,) = cast(x, dtypes.int64), as_shape(minlength if length is None else length)
    if length is not None:
        places = e.maximum(places, 0)
    elif count and not is_known(places, guard=False):
        problem = f"`bincount` of traced values has the length `minlength`, so they must be from 0 to {count - 1}."
        require((places >= 0) & (places < count), problem)
    elif x.size:
        known = deciding_shape(places, "bincount", "Give it a `minlength` that is greater than every value.")
        if known.min() < 0:
            raise ShapeError("`bincount` cannot count negative values.")
        count = max(count, int(known.max()) + 1)
    return _counted(places, count, weights, dtypes.int64 if weights is None else dtypes.float64)


class _Bins(NamedTuple):
    edges: Value
    even: bool

    @property
    def number(self) -> int:
        return self.edges.size - 1

    def places(self, x: Value) -> Value:
        """The bin of each element, or -1. The last bin includes its upper edge."""
        x, edges = map(e.stop_gradient, promote(x, self.edges))
        low, high = element(edges, 0), element(edges, -1)
        inside = (x >= low) & (x <= high)
        if not self.even or self.number <= 8:
            return select(inside, searchsorted(part(edges, 0, 1, -1), x, "right"), -1)
        # Rounding can put the guess one bin off, and the edges themselves decide.
        offset = cast(select(inside, x, low), dtypes.float64) - cast(low, dtypes.float64)
        scale = self.number / (cast(high, dtypes.float64) - cast(low, dtypes.float64))
        guess = e.minimum(cast(offset * scale, dtypes.int64), self.number - 1)
        above = (x >= picked(edges, guess + 1, 0)) & (guess < self.number - 1)
        return select(inside, guess - cast(x < picked(edges, guess, 0), dtypes.int64) + cast(above, dtypes.int64), -1)


def _bins(x: Value, bins: Any, limits: Any, least_dtype: tuple[Value, ...]) -> _Bins:
    if isinstance(bins, str):
        problem = f"The number of bins that {bins!r} chooses depends on traced data."
        raise ConcretizationError(problem, advice="Give the number of bins, or their edges.")
    if x.dtype in dtypes.COMPLEX:
        raise DTypeError("A histogram needs real numbers.")
    if (edges := as_value(bins)).ndim:
        if edges.ndim > 1 or not edges.size:
            raise ShapeError(f"The edges of bins must be a vector, not {edges.type}.")
        require(greater_equal(part(edges, 0, 1, None), part(edges, 0, None, -1)), "The edges of bins must increase.")
        return _Bins(edges, False)
    if (count := as_integer(static(bins, "The number of bins"), "The number of bins")) < 1:
        raise ShapeError("The number of bins must be positive.")
    low, high = map(as_operand, limits) if limits is not None else (min_(x), max_(x)) if x.size else (0, 1)
    dtype = result_type(low, high, *least_dtype, 0.0)
    low, high = (convert(bound, result_type(low, high, 0.0)) for bound in (low, high))
    require(
        isfinite(low) & isfinite(high) & less_equal(low, high), "The range of a histogram must be finite and in order."
    )
    margin = cast(eq(low, high), low.dtype) * 0.5
    return _Bins(linspace(low - margin, high + margin, count + 1, dtype=dtype), True)


def _data(a: Value) -> Value:
    return cast(a, dtypes.uint8) if a.dtype == dtypes.bool_ else a


@function("histogram_bin_edges")
def histogram_bin_edges(a: Value, bins: Raw = 10, range: Raw = None, weights: Value | None = None) -> Value:
    return _bins(_data(a), bins, range, (_data(a),)).edges


@function("histogram")
def histogram(
    a: Value, bins: Raw = 10, range: Raw = None, density: bool | None = None, weights: Value | None = None
) -> tuple[Value, Value]:
    found = _bins(_data(a), bins, range, (_data(a),))
    dtype = dtypes.int64 if weights is None else weights.dtype
    wide = common_dtype(dtype, dtypes.float64) if dtype in dtypes.INEXACT else dtypes.int64
    counts = cast(_counted(found.places(_data(a)), found.number, weights, wide), dtype)
    if density:
        counts = cast(counts, common_dtype(dtype, dtypes.float64))
        counts = counts / cast(diff(found.edges), counts.dtype) / sum_(counts)
    return counts, found.edges


def _is_sequence(bins: Any) -> bool:
    return isinstance(bins, list | tuple) or getattr(bins, "ndim", 0) > 0


def _histogram_of_columns(
    columns: list[Value], bins: Any, limits: Any, density: bool | None, weights: Value | None
) -> tuple[Value, list[Value]]:
    rank = len(columns)
    each = list(bins) if _is_sequence(bins) else [bins] * rank
    limits = [None] * rank if limits is None else list(limits)
    if len(each) != rank or len(limits) != rank:
        raise ShapeError(f"A histogram in {rank} dimensions needs bins and a range for each.")
    found = [_bins(x, count, bounds, ()) for x, count, bounds in zip(columns, each, limits)]
    flat = full(columns[0].shape, 0, dtypes.int64)
    for x, axis in zip(columns, found):
        places = axis.places(x)
        flat = select((places < 0) | (flat < 0), -1, flat * axis.number + places)
    shape = [axis.number for axis in found]
    counts = layout.reshape(_counted(flat, math.prod(shape), weights, dtypes.float64), shape)
    if density:
        total = sum_(counts)
        for number, axis in enumerate(found):
            counts = counts / along(cast(diff(axis.edges), dtypes.float64), number, rank)
        counts = counts / total
    return counts, [axis.edges for axis in found]


@function("histogramdd")
def histogramdd(
    sample: Raw, bins: Raw = 10, range: Raw = None, density: bool | None = None, weights: Value | None = None
) -> tuple[Value, list[Value]]:
    points = as_value(sample)
    if points.ndim > 2:
        raise ShapeError(f"`histogramdd` needs a matrix of points, not {points.type}.")
    by_point = points.ndim == 2 and (is_array(sample) or type(sample) is Tracer)
    columns = unstack(transpose(points) if by_point else at_least(2, points))
    return _histogram_of_columns(list(map(_data, columns)), bins, range, density, weights)


@function("histogram2d")
def histogram2d(
    x: Value, y: Value, bins: Raw = 10, range: Raw = None, density: bool | None = None, weights: Value | None = None
) -> tuple[Value, ...]:
    if x.ndim != 1 or x.shape != y.shape:
        raise ShapeError(f"`histogram2d` needs two vectors of one length, not {x.type} and {y.type}.")
    if _is_sequence(bins) and len(bins) > 2:
        bins = [bins, bins]
    counts, edges = _histogram_of_columns(list(map(_data, promote(x, y))), bins, range, density, weights)
    return counts, *edges
