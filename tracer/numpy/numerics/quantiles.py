"""Medians and quantiles, by Hyndman and Fan's nine definitions and NumPy's four others."""

from __future__ import annotations

import math
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites.arithmetic import widen
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.reductions import kept_axes, reduce
from cinn.tracer.core.promotion import Operand, convert, inexact, result_type
from cinn.tracer.dispatch.entries import function
from cinn.tracer.numpy.arrays.sorting import argsort, sort
from cinn.tracer.numpy.basics.cumulative import cumsum
from cinn.tracer.numpy.basics.known import require
from cinn.tracer.numpy.basics.reductions import mean, reduced_axes
from cinn.tracer.numpy.numerics.statistics import fitted_weights

# The plotting positions (k - alpha) / (n + 1 - alpha - beta) of the continuous definitions.
_PLOTTING = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDING = {"lower": e.floor, "higher": e.ceil, "nearest": e.rint}


def _position(method: str, count: Value, q: Value) -> tuple[Value, Value | None]:
    """Where the quantile lies among `count` sorted numbers: a whole position, and perhaps the share of the next."""
    if method in _ROUNDING:
        return _ROUNDING[method]((count - 1) * q), None
    if method == "inverted_cdf":
        return e.ceil(count * q - 1), None
    if method == "closest_observation":
        return e.rint(count * q) - 1, None
    if method in _PLOTTING:
        alpha, beta = _PLOTTING[method]
        exact = count * q + (alpha + q * (1 - alpha - beta)) - 1
    elif method in ("linear", "midpoint", "averaged_inverted_cdf"):
        exact = count * q - 1 if method == "averaged_inverted_cdf" else (count - 1) * q
    else:
        raise ShapeError(f"{method!r} is not a method for quantiles.")
    share = exact - e.floor(exact)
    if method in ("midpoint", "averaged_inverted_cdf"):
        whole, between = (0.0, 0.5) if method == "midpoint" else (0.5, 1.0)
        share = select(eq(share, 0), whole, full_like(share, between))
    return e.floor(exact), share


def _as_rows(x: Value, axes: tuple[int, ...]) -> Value:
    """A matrix with one row for each result."""
    kept = kept_axes(x.ndim, axes)
    shape = math.prod(x.shape[n] for n in kept), math.prod(x.shape[n] for n in axes)
    return layout.reshape(layout.transpose(x, (*kept, *axes)), shape)


def _from_rows(rows: Value, positions: Value, count: Value) -> Value:
    """For positions whose last axis runs over the rows, the elements there. Those beyond `count` are the last."""
    places = e.minimum(e.maximum(cast(positions, dtypes.int64), 0), count - 1)
    places = layout.broadcast_to(places, (*positions.shape[:-1], rows.shape[0]))
    return gather(rows, [iota(places.shape, places.ndim - 1), places], [0, 1])


def _count(rows: Value, skip_nan: bool) -> Value:
    if skip_nan and rows.dtype in dtypes.INEXACT:
        return reduce("add", cast(eq(rows, rows), dtypes.int64), [1])
    return full((1,), rows.shape[1], dtypes.int64)


def _shaped(result: Value, rows: Value, count: Value, a: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    """`result`, with NaN for each sorted row that ends in one, in the shape that is left of `a`."""
    if rows.dtype in dtypes.INEXACT and rows.shape[1]:
        last = _from_rows(rows, count, count)
        result = select(ne(last, last), math.nan, result)
    left = [1 if n in axes else size for n, size in enumerate(a.shape) if keepdims or n not in axes]
    return layout.reshape(result, (*result.shape[:-1], *left))


def _register_median(name: str, skip_nan: bool) -> None:
    @function(name)
    def median(
        a: Value, axis: Any = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Value:
        axes = reduced_axes(a, axis)
        unsorted = inexact(_as_rows(a, axes))
        rows, count = sort(unsorted, 1), _count(unsorted, skip_nan)
        if not rows.shape[1]:
            return _shaped(full(rows.shape[:1], math.nan, rows.dtype), rows, count, a, axes, keepdims)
        low, high = (widen(_from_rows(rows, place, count)) for place in ((count - 1) >> 1, count >> 1))
        middle = cast(select(eq(count & 1, 1), low, (low + high) / 2), rows.dtype)
        return _shaped(middle, rows, count, a, axes, keepdims)


def _interpolated(rows: Value, count: Value, q: Value, method: str, weak: bool) -> Value:
    fractions = inexact(q)
    position, share = _position(method, cast(count, fractions.dtype), fractions)
    low = _from_rows(rows, position, count)
    if share is None or (method == "linear" and q.dtype in dtypes.BITS):
        return low
    if rows.dtype == dtypes.bool_:
        raise DTypeError("Quantiles of booleans cannot be interpolated.")
    dtype, high = result_type(rows, 0.0 if weak else share), _from_rows(rows, position + 1, count)
    gap = cast(high - low, dtype)
    # Going from the nearer end gives exactly that end for a share of 0 or 1.
    return select(
        share >= 0.5, cast(high, dtype) - gap * cast(1 - share, dtype), cast(low, dtype) + gap * cast(share, dtype)
    )


def _weighted(rows: Value, weights: Value, q: Value, skip_nan: bool) -> Value:
    weights = cast(weights, dtypes.float64)
    require(~(weights < 0), "The weights of a quantile cannot be negative.")
    weights = select(eq(rows, rows), weights, 0) if skip_nan else weights
    shares = cumsum(gather(weights, [iota(rows.shape), argsort(rows, 1)], [0, 1]), 1)
    total = layout.slice_axis(shares, 1, rows.shape[1] - 1, 1)
    usable = layout.reshape((total > 0) & (total < math.inf), rows.shape[:1]) | eq(_count(rows, skip_nan), 0)
    require(usable, "The weights of a quantile must have a finite sum above 0.")
    shares = cast(shares / total, inexact(q).dtype)
    below = (shares < layout.reshape(inexact(q), (*q.shape, 1))) | eq(shares, 0)
    return reduce("add", cast(below, dtypes.int64), [2])


def _register_quantile(name: str, scale: int, skip_nan: bool) -> None:
    @function(name)
    def quantile(
        a: Value,
        q: Operand,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Value | None = None,
    ) -> Value:
        if a.dtype in dtypes.COMPLEX:
            raise DTypeError(f"`{name}` needs real numbers.")
        fractions, axes = convert(q) if scale == 1 else inexact(q) / scale, reduced_axes(a, axis)
        require((fractions >= 0) & (fractions <= 1), f"`q` must be between 0 and {scale} for `{name}`.")
        if skip_nan and not a.size:  # NumPy leaves out the axes of `q` here.
            return mean(a, axis, keepdims=keepdims)
        column, unsorted = layout.reshape(fractions, (fractions.size, 1)), _as_rows(a, axes)
        rows, count = sort(unsorted, 1), _count(unsorted, skip_nan)
        if weights is None:
            result = _interpolated(rows, count, column, method, not isinstance(q, Value))
        elif method != "inverted_cdf":
            raise ShapeError(f"Only the method 'inverted_cdf' takes weights, not {method!r}.")
        else:
            each = _as_rows(layout.broadcast_to(fitted_weights(weights, a, axis), a.shape), axes)
            result = _from_rows(rows, _weighted(unsorted, each, column, skip_nan), count)
        return _shaped(layout.reshape(result, (*fractions.shape, rows.shape[0])), rows, count, a, axes, keepdims)


for _prefix in ("", "nan"):
    _register_median(f"{_prefix}median", bool(_prefix))
    _register_quantile(f"{_prefix}quantile", 1, bool(_prefix))
    _register_quantile(f"{_prefix}percentile", 100, bool(_prefix))
