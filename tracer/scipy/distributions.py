"""`cinn.scipy.stats`."""

from __future__ import annotations

import math
from collections.abc import Callable

from cinn.prim.base.errors import ShapeError
from cinn.prim.composites import normal
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.reductions import matrix_transpose
from cinn.prim.routines.linalg import diagonal, solve_triangular
from cinn.tracer.core.promotion import Operand, inexact, promote
from cinn.tracer.dispatch.entries import function
from cinn.tracer.numpy.basics.reductions import sum_
from cinn.tracer.numpy.numerics import linalg
from cinn.tracer.scipy.special import floats

_HALF_LOG_TAU = math.log(math.tau) / 2


def _of_normal(name: str, formula: Callable[[Value, Value], Value]) -> None:
    @function(f"cinn.scipy.stats.norm.{name}")
    def of_normal(x: Operand, loc: Operand = 0, scale: Operand = 1) -> Value:
        x, loc, scale = floats(x, loc, scale)
        return formula((x - loc) / scale, scale)


def _log_density(z: Value, scale: Value) -> Value:
    return -0.5 * z * z - _HALF_LOG_TAU - e.log(e.abs_(scale))


_of_normal("logpdf", _log_density)
_of_normal("pdf", lambda z, scale: e.exp(_log_density(z, scale)))
_of_normal("cdf", lambda z, _: normal.ndtr(z))
_of_normal("logcdf", lambda z, _: normal.log_ndtr(z))
_of_normal("sf", lambda z, _: normal.ndtr(-z))
_of_normal("logsf", lambda z, _: normal.log_ndtr(-z))


@function("cinn.scipy.stats.norm.ppf")
def ppf(q: Operand, loc: Operand = 0, scale: Operand = 1) -> Value:
    q, loc, scale = floats(q, loc, scale)
    return normal.ndtri(q) * scale + loc


@function("cinn.scipy.stats.multivariate_normal.logpdf")
def joint_logpdf(x: Value, mean: Value, cov: Value) -> Value:
    x, mean, cov = map(inexact, promote(x, mean, cov))
    if not cov.ndim:
        each = _log_density((x - mean) / e.sqrt(cov), e.sqrt(cov))
        return sum_(each, -1) if mean.ndim else each
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ShapeError(f"The covariance {cov.type} does not fit the mean {mean.type}.")
    factor, centred = linalg.cholesky(False, cov), x - mean
    if factor.ndim == 2 and centred.ndim == 2:  # One solve serves all the points.
        z = matrix_transpose(solve_triangular(factor, matrix_transpose(centred), True))
    else:
        columns = solve_triangular(*linalg.system(factor, centred, vector=True), True)
        z = layout.reshape(columns, columns.shape[:-1])
    return sum_(-0.5 * z * z - _HALF_LOG_TAU, -1) - sum_(e.log(diagonal(factor)), -1)


@function("cinn.scipy.stats.multivariate_normal.pdf")
def joint_pdf(x: Value, mean: Value, cov: Value) -> Value:
    return e.exp(joint_logpdf(x, mean, cov))
