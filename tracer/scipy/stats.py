"""The distributions of `cinn.scipy.stats`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

from cinn.prim.base.errors import ShapeError
from cinn.prim.composites import arithmetic, gamma, normal
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.elementwise import lgamma, ne, select
from cinn.prim.ops.reductions import matrix_transpose, reduce
from cinn.prim.routines.linalg import diagonal, solve_triangular
from cinn.tracer.core.promotion import Operand, inexact, promote
from cinn.tracer.dispatch.entries import function
from cinn.tracer.numpy.basics.elementwise import floats
from cinn.tracer.numpy.basics.reductions import sum_
from cinn.tracer.numpy.numerics import linalg
from cinn.tracer.scipy.special import times_log

Formula = Callable[..., Value]


def _register(name: str, kind: str, parameters: list[inspect.Parameter], logarithm: Formula) -> None:
    """Makes the entries `log{kind}` and `{kind}`. `logarithm` takes floats of one shape. NaN gives NaN."""
    signature = inspect.Signature(parameters)
    for method, finish in ((f"log{kind}", lambda y: y), (kind, e.exp)):

        def entry(*args: Any, _finish: Formula = finish, **kwargs: Any) -> Value:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            x, *rest = floats(*bound.args)
            return _finish(select(ne(x, x), math.nan, logarithm(x, *rest)))

        entry.__signature__ = signature  # type: ignore[attr-defined]
        function(f"cinn.scipy.stats.{name}.{method}")(entry)


def _parameters(first: str, formula: Formula, **defaults: int) -> list[inspect.Parameter]:
    names, empty = [first, *list(inspect.signature(formula).parameters)[1:], *defaults], inspect.Parameter.empty
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [inspect.Parameter(name, kind, default=defaults.get(name, empty), annotation="Operand") for name in names]


def _continuous(formula: Formula) -> Formula:
    """Decorates the logarithm of a density with `loc` 0 and `scale` 1."""

    def logarithm(x: Value, *rest: Value) -> Value:
        *shapes, loc, scale = rest
        standard = formula((x - loc) / scale, *shapes)
        return _unless(e.eq(standard, -math.inf), standard - e.log(scale))

    _register(formula.__name__.strip("_"), "pdf", _parameters("x", formula, loc=0, scale=1), logarithm)
    return formula


def _discrete(formula: Formula) -> Formula:
    """Decorates the logarithm of a probability with `loc` 0."""
    parameters = _parameters("k", formula, loc=0)
    _register(formula.__name__.strip("_"), "pmf", parameters, lambda k, *rest: formula(k - rest[-1], *rest[:-1]))
    return formula


def _unless(outside: Value, logarithm: Value) -> Value:
    return select(outside, -math.inf, logarithm)


def _x_log(x: Value, y: Value) -> Value:
    return times_log(x, y, plus_one=False)


def _x_log_complement(x: Value, y: Value) -> Value:
    return times_log(x, -y, plus_one=True)


def _log_choose(n: Value, k: Value) -> Value:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


@_continuous
def _beta(z: Value, a: Value, b: Value) -> Value:
    inside = _x_log(a - 1, z) + _x_log_complement(b - 1, z) - gamma.log_beta(a, b)
    return select((a <= 0) | (b <= 0), math.nan, _unless((z < 0) | (z > 1), inside))


@_continuous
def _cauchy(z: Value) -> Value:
    return -e.log1p(z * z) - math.log(math.pi)


@_continuous
def _chi2(z: Value, df: Value) -> Value:
    return _gamma(z / 2, df / 2) - math.log(2)


@_continuous
def _expon(z: Value) -> Value:
    return _unless(z < 0, -z)


@_continuous
def _gamma(z: Value, a: Value) -> Value:
    safe = select(z < 0, 1, z)  # No NaN from outside the support may reach a derivative.
    return _unless(z < 0, _x_log(a - 1, safe) - safe - lgamma(a))


@_continuous
def _laplace(z: Value) -> Value:
    return -e.abs_(z) - math.log(2)


@_continuous
def _logistic(z: Value) -> Value:
    return -2 * arithmetic.log_add_exp(z / 2, -z / 2)


@_continuous
def _pareto(z: Value, b: Value) -> Value:
    return _unless(z < 1, e.log(b) - (b + 1) * e.log(z))


@_continuous
def _t(z: Value, df: Value) -> Value:
    half = (df + 1) / 2
    return lgamma(half) - lgamma(df / 2) - e.log(df * math.pi) / 2 - half * e.log1p(z * z / df)


def _uniform(x: Value, loc: Value, scale: Value) -> Value:
    """The ends are compared as they are given, since a quotient could round past them."""
    return _unless((x < loc) | (x > loc + scale), -e.log(scale))


_register("uniform", "pdf", _parameters("x", lambda x: x, loc=0, scale=1), _uniform)


@_discrete
def _bernoulli(k: Value, p: Value) -> Value:
    return _unless((k < 0) | (k > 1), _x_log(k, p) + _x_log_complement(1 - k, p))


@_discrete
def _binom(k: Value, n: Value, p: Value) -> Value:
    return _unless((k < 0) | (k > n), _log_choose(n, k) + _x_log(k, p) + _x_log_complement(n - k, p))


@_discrete
def _geom(k: Value, p: Value) -> Value:
    return _unless(k <= 0, _x_log_complement(k - 1, p) + e.log(p))


@_discrete
def _nbinom(k: Value, n: Value, p: Value) -> Value:
    return _unless(k < 0, _log_choose(k + n - 1, k) + _x_log(n, p) + _x_log_complement(k, p))


@_discrete
def _poisson(k: Value, mu: Value) -> Value:
    return _unless((k < 0) | ne(e.rint(k), k), _x_log(k, mu) - lgamma(k + 1) - mu)


@function("cinn.scipy.stats.dirichlet.logpdf")
def dirichlet_logpdf(x: Value, alpha: Value) -> Value:
    """The components lie along axis 0 of `x`, which may leave the last one out."""
    if alpha.ndim != 1 or not x.ndim or x.shape[0] not in (alpha.size, alpha.size - 1):
        raise ShapeError(f"The points {x.type} do not fit the concentrations {alpha.type}.")
    x, alpha = (floats(y)[0] for y in promote(x, alpha))
    if x.shape[0] < alpha.size:
        x = layout.concatenate([x, 1 - reduce("add", x, [0], keepdims=True)], 0)
    constant = lgamma(reduce("add", alpha, [0])) - reduce("add", lgamma(alpha), [0])
    inside = reduce("add", _x_log(layout.broadcast(alpha - 1, x.shape, [0]), x), [0]) + constant
    on_simplex = reduce("and", x > 0, [0]) & (e.abs_(reduce("add", x, [0]) - 1) < 1e-6)
    return _unless(~on_simplex, inside)


@function("cinn.scipy.stats.dirichlet.pdf")
def dirichlet_pdf(x: Value, alpha: Value) -> Value:
    return e.exp(dirichlet_logpdf(x, alpha))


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
