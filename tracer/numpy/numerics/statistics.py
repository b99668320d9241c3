"""Averages, covariances, and the reductions that skip NaNs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import CinnError, DTypeError, ShapeError
from cinn.prim.composites.arithmetic import clip
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, full_like
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.tracer.core.axes import as_axes
from cinn.tracer.core.promotion import Operand, common_dtype, convert
from cinn.tracer.dispatch.entries import TABLE, function
from cinn.tracer.numpy.basics import reductions
from cinn.tracer.numpy.basics.elementwise import conjugate
from cinn.tracer.numpy.basics.joining import concatenate
from cinn.tracer.numpy.basics.known import require
from cinn.tracer.numpy.basics.products import matmul
from cinn.tracer.numpy.basics.reductions import any_, max_, mean, min_, reduced_axes, sum_
from cinn.tracer.numpy.basics.shapes import at_least, squeeze, transpose
from cinn.tracer.numpy.basics.strides import diagonal_of


class ZeroWeightsError(CinnError, ZeroDivisionError):
    """Weights sum to zero."""


@function("ptp")
def ptp(a: Value, axis: Any = None, out: None = None, keepdims: bool = False) -> Value:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@function("count_nonzero")
def count_nonzero(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return sum_(ne(a, 0), axis, keepdims=keepdims)


def fitted_weights(weights: Value, a: Value, axis: Any) -> Value:
    """Weights of the shape of `a`, or of the axes `axis` in that order, made to broadcast against `a`."""
    if weights.shape == a.shape:
        return weights
    if axis is None:
        raise DTypeError(f"Weights of shape {weights.shape} for {a.type} need an `axis`.")
    axes = as_axes(axis, a.ndim)
    if weights.shape != tuple(a.shape[n] for n in axes):
        raise ShapeError(f"Weights of shape {weights.shape} do not fit axis {axis} of {a.type}.")
    in_order = layout.transpose(weights, sorted(range(len(axes)), key=axes.__getitem__))
    return layout.reshape(in_order, [size if n in axes else 1 for n, size in enumerate(a.shape)])


@function("average")
def average(
    a: Value, axis: Any = None, weights: Value | None = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        total = full((), math.prod(a.shape[n] for n in reduced_axes(a, axis)), result.dtype)
    else:
        dtype = common_dtype(a.dtype, weights.dtype, *[dtypes.float64] * (a.dtype in dtypes.BITS))
        weights = cast(fitted_weights(weights, a, axis), dtype)
        total = sum_(weights, axis, keepdims=keepdims)
        require(ne(total, 0), "The weights sum to zero, so they cannot be normalised.", ZeroWeightsError)
        result = sum_(cast(a, dtype) * weights, axis, keepdims=keepdims) / total
    return (result, layout.broadcast_to(total, result.shape)) if returned else result


def _observation_weights(name: str, weights: Value, count: int) -> Value:
    if weights.shape != (count,):
        raise ShapeError(f"`{name}` of shape {weights.shape} do not fit {count} observations.")
    weights = cast(weights, dtypes.float64)
    require(~(weights < 0), f"`{name}` cannot be negative.")
    return weights


@function("cov", new=True)
def cov(
    m: Value,
    y: Value | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Value | None = None,
    aweights: Value | None = None,
    *,
    dtype: DType | None = None,
) -> Value:
    given = [m] if y is None else [m, y]
    if any(x.ndim > 2 for x in given):
        raise ShapeError("`cov` needs vectors or matrices.")
    if ddof is not None and ddof != int(ddof):
        raise ShapeError("`ddof` must be an integer.")
    dtype = dtype or common_dtype(dtypes.float64, *(x.dtype for x in given))
    turned = [not rowvar and x.ndim == 2 and (n == 0 or x.shape[0] != 1) for n, x in enumerate(given)]
    rows = concatenate(
        [transpose(x) if turn else at_least(2, x) for x, turn in zip(given, turned)], dtype=dtype, casting="unsafe"
    )
    count, ddof = rows.shape[1], int(not bias) if ddof is None else ddof
    weights, lost = None, convert(float(ddof))
    if fweights is not None:
        weights = _observation_weights("fweights", fweights, count)
        if fweights.dtype in dtypes.FLOAT:
            require(eq(weights, e.rint(weights)), "`fweights` must be whole numbers.", DTypeError)
    if aweights is not None:
        analytic = _observation_weights("aweights", aweights, count)
        weights = analytic if weights is None else weights * analytic
        lost = lost * sum_(weights * analytic) / sum_(weights)
    centred = rows - cast(average(rows, 1, weights, keepdims=True), dtype)
    weighted = centred if weights is None else TABLE["multiply"].on_values(centred, weights)  # type: ignore[attr-defined]
    products = matmul(centred, conjugate(transpose(weighted)))
    freedom = (convert(float(count)) if weights is None else sum_(weights)) - lost
    return squeeze(products * cast(1 / e.maximum(freedom, 0), products.dtype))


@function("corrcoef")
def corrcoef(x: Value, y: Value | None = None, rowvar: bool = True, *, dtype: DType | None = None) -> Value:
    return correlations(cov(x, y, rowvar, dtype=dtype))


def correlations(c: Value) -> Value:
    """From a covariance matrix."""
    if not c.ndim:
        return c / c
    spread = e.sqrt(cast(diagonal_of(c), dtypes.real_part(c.dtype)))

    def normalised(part: Value) -> Value:
        ratio = part / layout.reshape(spread, (spread.size, 1)) / spread
        return clip(ratio, full_like(ratio, -1), full_like(ratio, 1))

    return e.complex_(normalised(e.real(c)), normalised(e.imag(c))) if c.dtype in dtypes.COMPLEX else normalised(c)


def without_nan(x: Value, replacement: float) -> Value:
    return select(ne(x, x), replacement, x) if x.dtype in dtypes.INEXACT else x


def _register_replacing(name: str, neutral: int) -> None:
    @function(f"nan{name}")
    def total(
        a: Value,
        axis: Any = None,
        dtype: DType | None = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Value | None = None,
    ) -> Any:
        return TABLE[name].implementation(without_nan(a, neutral), axis, dtype, None, keepdims, initial, where)

    @function(f"nancum{name}")
    def running(a: Value, axis: int | None = None, dtype: DType | None = None, out: None = None) -> Any:
        return TABLE[f"cum{name}"].implementation(without_nan(a, neutral), axis, dtype)


_register_replacing("sum", 0)
_register_replacing("prod", 1)


def _present(a: Value, where: Value | None) -> Value:
    return eq(a, a) if where is None else eq(a, a) & layout.broadcast_to(cast(where, dtypes.bool_), a.shape)


def _register_extreme(name: str, worst: float) -> Callable[..., Value]:
    plain, position = TABLE[name].implementation, TABLE[f"arg{name}"].implementation

    @function(f"nan{name}")
    def extreme(
        a: Value,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Value | None = None,
    ) -> Any:
        if a.dtype not in dtypes.INEXACT:
            return plain(a, axis, None, keepdims, initial, where)
        found = any_(_present(a, where), axis, keepdims=keepdims)
        if initial is not None:
            initial = convert(initial, a.dtype)
            found, initial = found | eq(initial, initial), without_nan(initial, worst)
        return select(found, plain(without_nan(a, worst), axis, None, keepdims, initial, where), math.nan)

    @function(f"nanarg{name}")
    def place(a: Value, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Any:
        if a.dtype in dtypes.INEXACT:
            require(any_(eq(a, a), axis), f"`nanarg{name}` met a slice of NaNs alone.")
        return position(without_nan(a, worst), axis, keepdims=keepdims)

    return extreme


nanmax, nanmin = _register_extreme("max", -math.inf), _register_extreme("min", math.inf)


def _check_inexact(dtype: DType | None) -> None:
    if dtype is not None and dtype not in dtypes.INEXACT:
        raise DTypeError(f"A statistic of floating-point numbers cannot be taken in {dtype}.")


@function("nanmean")
def nanmean(
    a: Value,
    axis: Any = None,
    dtype: DType | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Value | None = None,
) -> Value:
    if a.dtype not in dtypes.INEXACT:
        return mean(a, axis, dtype, None, keepdims, where=where)
    _check_inexact(dtype)
    return mean(a, axis, dtype, None, keepdims, where=_present(a, where))


def _register_spread(name: str, finish: Callable[[Value], Value]) -> None:
    @function(f"nan{name}")
    def spread(
        a: Value,
        axis: Any = None,
        dtype: DType | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Value | None = None,
        mean: Value | None = None,
        correction: float | None = None,
    ) -> Any:
        options = {"mean": mean, "correction": correction}
        if a.dtype not in dtypes.INEXACT:
            return finish(reductions.var(a, axis, dtype, None, ddof, keepdims, where=where, **options))
        _check_inexact(dtype)
        present = _present(a, where)
        result = reductions.var(without_nan(a, 0), axis, dtype, None, ddof, keepdims, where=present, **options)
        enough = cast(sum_(present, axis, keepdims=keepdims), dtypes.float64) > (
            ddof if correction is None else correction
        )
        return finish(select(enough, result, math.nan))


_register_spread("var", lambda x: x)
_register_spread("std", e.sqrt)
