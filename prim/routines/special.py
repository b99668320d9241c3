"""SciPy's special functions that have no kernel of ours, and the derivatives of those that have them in closed form."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base.dtypes import COMPLEX, DType, float64
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.composites.bessel import first_order_over_x
from cinn.prim.composites.gamma import digamma, log_beta
from cinn.prim.composites.normal import polynomial
from cinn.prim.core.ir import ArrayType, Operand, Primitive, Tangent, Value, current_location
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import cast, eq, select
from cinn.prim.ops.layout import all_batched, broadcast_to
from cinn.prim.symbolic.sizes import Dim


def scipy_ufunc(name: str) -> Any:
    """SciPy's ufunc with this `__name__`, or None. Some, like the one behind `zeta`, are not public."""
    import scipy.special

    return getattr(scipy.special._ufuncs if name.startswith("_") else scipy.special, name, None)


class Special(Primitive):
    """The ufunc `function` on arrays of one shape, which have the dtypes of one of its loops."""

    name = "special"
    multiple = True

    def infer(self, *inputs: ArrayType, function: str, dtypes: tuple[DType, ...]) -> list[ArrayType]:
        if any(x.shape != inputs[0].shape for x in inputs):
            raise ShapeError(f"`{function}` needs one shape, but got {', '.join(map(str, inputs))}.")
        return [ArrayType(inputs[0].shape, dtype) for dtype in dtypes]

    def evaluate(self, *arrays: Any, function: str, dtypes: tuple[DType, ...]) -> list[Any]:
        results = scipy_ufunc(function)(*arrays)
        return [y.astype(dtype, copy=False) for y, dtype in zip(results if len(dtypes) > 1 else [results], dtypes)]

    def tangent(self, tangents: Sequence[Tangent], results: Any, *inputs: Value, function: str, dtypes: Any) -> Any:
        slopes = _SLOPES.get(function, ())
        if any(x.dtype in COMPLEX for x in inputs) and function not in _HOLOMORPHIC:
            slopes = ()
        terms = []
        for number, t in enumerate(tangents):
            slope = slopes[number] if slopes else None
            if t is not None and slope is None:
                problem = f"`scipy.special.{function}` has no derivative with respect to its argument {number}."
                raise UnsupportedError(problem, current_location.get(), "Apply cinn.lax.stop_gradient to it.")
            if t is not None and slope is not None:
                terms.append(cast(t, results[0].dtype) * slope(*(cast(x, results[0].dtype) for x in inputs), *results))
        return [sum(terms[1:], terms[0])]

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, **params: Any) -> Any:
        return self.bind(*all_batched(size, batched, inputs), **params)


SPECIAL = Special()


def special(function: str, *operands: Operand) -> Value:
    """A function whose arguments and result share the shape and dtype of the last operand."""
    like = operands[-1]
    assert isinstance(like, Value)
    inputs = [broadcast_to(x, like.shape) if isinstance(x, Value) else full_like(like, x) for x in operands]
    return SPECIAL.bind(*inputs, function=function, dtypes=(like.dtype,))[0]


def _power_log(exponent: Value, x: Value) -> Value:
    return exponent * e.log(select(eq(exponent, 0), 1, x))


def _gamma_density(a: Value, x: Value, _: Value) -> Value:
    return e.exp(_power_log(a - 1, x) - x - e.lgamma(a))


def log_gamma_tail(a: Value, x: Value) -> tuple[Value, Value]:
    """The logarithm of the gamma distribution's smaller tail, and the slope of `gammainc` in `a` over that tail.

    The derivative has no closed form. The logarithm is very smooth, so a central difference of order 8 finds it.
    """
    lower = special("gammainc", e.stop_gradient(a), e.stop_gradient(x)) < 0.5
    steepness = e.minimum(e.abs_(e.log(x) - e.log(a)), 1e3)  # A long step down a steep tail would underflow.
    step = e.stop_gradient(e.minimum(e.minimum(a, e.sqrt(a)) * 2.0**-6, 0.25 / steepness))

    def logarithm(at: Value) -> Value:
        return e.log(e.maximum(select(lower, special("gammainc", at, x), special("gammaincc", at, x)), 1e-320))

    weights = enumerate((4 / 5, -1 / 5, 4 / 105, -1 / 280), 1)
    slope = (
        functools.reduce(e.add, (w * (logarithm(a + k * step) - logarithm(a - k * step)) for k, w in weights)) / step
    )
    return logarithm(a), select(lower, slope, -slope)


def _gamma_shape_slope(a: Value, x: Value, _: Value) -> Value:
    log_tail, slope = log_gamma_tail(cast(a, float64), cast(x, float64))
    return cast(slope * e.exp(log_tail), x.dtype)


def _beta_density(a: Value, b: Value, x: Value, _: Value) -> Value:
    return e.exp(_power_log(a - 1, x) + _power_log(b - 1, 1 - x) - log_beta(a, b))


def _lower_expn(n: Value, x: Value, _: Value) -> Value:
    return -select(eq(n, 0), e.exp(-x) * (1 + x) / (x * x), special("expn", e.maximum(n - 1, 0), x))


def _spence_slope(x: Value, _: Value) -> Value:
    """`log(x) / (1 - x)`, by its series where that is close to 0 / 0."""
    near = e.abs_(1 - x) < 2.0**-8
    series = polynomial(select(near, 1 - x, 0), [-1 / k for k in range(9, 0, -1)])
    return select(near, series, e.log(x) / select(near, 1, 1 - x))


_ERF_SCALE = 2 / math.sqrt(math.pi)
_HOLOMORPHIC = {"erf", "erfc", "erfi", "dawsn", "exp1", "expi", "wofz"}
# For each argument, its partial derivative as a function of the arguments and the result, or None.
_SLOPES: dict[str, Sequence[Callable[..., Value] | None]] = {
    "gamma": [lambda x, y: y * digamma(x)],
    "rgamma": [lambda x, y: -y * digamma(x)],
    "loggamma": [lambda x, y: digamma(x)],
    "beta": [lambda a, b, y: y * (digamma(a) - digamma(a + b)), lambda a, b, y: y * (digamma(b) - digamma(a + b))],
    "poch": [lambda z, m, y: y * (digamma(z + m) - digamma(z)), lambda z, m, y: y * digamma(z + m)],
    "binom": [
        lambda n, k, y: y * (digamma(n + 1) - digamma(n - k + 1)),
        lambda n, k, y: y * (digamma(n - k + 1) - digamma(k + 1)),
    ],
    "gammainc": [_gamma_shape_slope, _gamma_density],
    "gammaincc": [lambda a, x, y: -_gamma_shape_slope(a, x, y), lambda a, x, y: -_gamma_density(a, x, y)],
    "betainc": [None, None, _beta_density],
    "_zeta": [None, lambda s, q, y: -s * special("_zeta", s + 1, q)],
    "exp1": [lambda x, y: -e.exp(-x) / x],
    "expi": [lambda x, y: e.exp(x) / x],
    "expn": [None, _lower_expn],
    "erf": [lambda x, y: _ERF_SCALE * e.exp(-x * x)],
    "erfc": [lambda x, y: -_ERF_SCALE * e.exp(-x * x)],
    "erfi": [lambda x, y: _ERF_SCALE * e.exp(x * x)],
    "dawsn": [lambda x, y: 1 - 2 * x * y],
    "wofz": [lambda z, y: 1j * _ERF_SCALE - 2 * z * y],
    "spence": [_spence_slope],
    "j0": [lambda x, y: -special("j1", x)],
    "j1": [lambda x, y: special("j0", x) - first_order_over_x(y, x, -1, full_like(x, 1))],
    "y0": [lambda x, y: -special("y1", x)],
    "y1": [lambda x, y: special("y0", x) - y / x],
    "k0": [lambda x, y: -special("k1", x)],
    "k1": [lambda x, y: -special("k0", x) - y / x],
    "k0e": [lambda x, y: y - special("k1e", x)],
    "k1e": [lambda x, y: y - special("k0e", x) - y / x],
    "jv": [None, lambda v, x, y: 0.5 * (special("jv", v - 1, x) - special("jv", v + 1, x))],
    "yv": [None, lambda v, x, y: 0.5 * (special("yv", v - 1, x) - special("yv", v + 1, x))],
    "iv": [None, lambda v, x, y: 0.5 * (special("iv", v - 1, x) + special("iv", v + 1, x))],
    "kv": [None, lambda v, x, y: -0.5 * (special("kv", v - 1, x) + special("kv", v + 1, x))],
    "hyp1f1": [None, None, lambda a, b, x, y: a / b * special("hyp1f1", a + 1, b + 1, x)],
    "hyp2f1": [None, None, None, lambda a, b, c, x, y: a * b / c * special("hyp2f1", a + 1, b + 1, c + 1, x)],
}
