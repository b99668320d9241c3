"""The relatives of the error function, and the normal distribution. They take float32 or float64."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinn.prim.base import dtypes
from cinn.prim.composites.composite import composite
from cinn.prim.composites.special_coefficients import INVERSE_ERF, SCALED_ERFC
from cinn.prim.core.ir import Operand, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import eq, select

ROOT_HALF, ROOT_PI = math.sqrt(0.5), math.sqrt(math.pi)


def polynomial(t: Value, coefficients: Sequence[Operand]) -> Value:
    """From the highest power down."""
    result = full_like(t, 0) + coefficients[0]
    for coefficient in coefficients[1:]:
        result = e.fma(result, t, coefficient)
    return result


def _inverse_ratio(w: Value, reach: float) -> Value:
    """`erfinv(x) / x`, where `w` is `-log(1 - x * x)`, and is either infinite or below `reach`."""
    pieces = [piece for piece in INVERSE_ERF[w.dtype.itemsize] if piece[0] < reach]
    length = max(len(piece[3]) for piece in pieces)
    rows = [(middle, scale, *[0.0] * (length - len(terms)), *terms) for _, middle, scale, terms in pieces]
    chosen = [full_like(w, number) for number in rows[0]]
    for piece, row in zip(pieces[1:], rows[1:]):
        beyond = w >= piece[0]
        chosen = [select(beyond, number, earlier) for number, earlier in zip(row, chosen)]
    middle, scale, *terms = chosen
    t = (select(w >= pieces[1][0], e.sqrt(w), w) - middle) * scale
    return select(eq(w, math.inf), w, polynomial(t, terms))


@composite
def erfinv(x: Value) -> Value:
    return x * _inverse_ratio(-e.log((1 - x) * (1 + x)), 16 if x.dtype == dtypes.float32 else 37)


@erfinv.tangent
def _(tangents: Sequence[Value], y: Value, x: Value) -> Value:
    return tangents[0] * (ROOT_PI / 2 * e.exp(y * y))


@composite
def erfcinv(x: Value) -> Value:
    return (1 - x) * _inverse_ratio(-e.log(x * (2 - x)), math.inf)


@erfcinv.tangent
def _(tangents: Sequence[Value], y: Value, x: Value) -> Value:
    return tangents[0] * (-ROOT_PI / 2 * e.exp(y * y))


def _exp_of_square(x: Value, factor: float) -> Value:
    """`exp(factor * x * x)` for a power of two, without the error that rounding the square would bring."""
    square = x * x
    lost = select(square < 1e4, e.fma(x, x, -square), 0)
    return e.exp(factor * square) * (1 + factor * lost)


def _erfcx_of_positive(x: Value) -> Value:
    return 0.5 * polynomial(select(x > 1e30, 1, (x - 4) / (x + 4)), SCALED_ERFC[x.dtype.itemsize]) / (0.5 + x)


@composite
def erfcx(x: Value) -> Value:
    tail = _erfcx_of_positive(e.abs_(x))
    return select(x < 0, 2 * _exp_of_square(x, 1) - tail, tail)


@erfcx.tangent
def _(tangents: Sequence[Value], y: Value, x: Value) -> Value:
    # Far out the two terms of the plain formula cancel, so its asymptotic series takes over.
    far = x > (8 if x.dtype == dtypes.float32 else 25)
    step = -0.5 / (select(far, x, 1) * select(far, x, 1))
    series = polynomial(step, [float(math.prod(range(1, 2 * n + 2, 2))) for n in range(7, -1, -1)])
    return tangents[0] * select(far, 2 / ROOT_PI * step * series, 2 * x * y - 2 / ROOT_PI)


def _upper_tail(x: Value) -> Value:
    """The probability of exceeding `abs(x)`."""
    return 0.5 * _erfcx_of_positive(e.abs_(x) * ROOT_HALF) * _exp_of_square(x, -0.5)


@composite
def ndtr(x: Value) -> Value:
    tail = _upper_tail(x)
    return select(eq(x, 0), 0.5, select(x < 0, tail, 1 - tail))


@ndtr.tangent
def _(tangents: Sequence[Value], y: Value, x: Value) -> Value:
    return tangents[0] * (ROOT_HALF / ROOT_PI * e.exp(-0.5 * x * x))


@composite
def log_ndtr(x: Value) -> Value:
    left = e.log(0.5 * _erfcx_of_positive(e.abs_(x) * ROOT_HALF)) - 0.5 * x * x
    return select(x < 0, left, e.log1p(-_upper_tail(x)))


@log_ndtr.tangent
def _(tangents: Sequence[Value], y: Value, x: Value) -> Value:
    left = 2 / erfcx(select(x < 0, x, 0) * -ROOT_HALF)
    right = e.exp(select(x < 0, 0, -0.5 * x * x - y))
    return tangents[0] * (ROOT_HALF / ROOT_PI * select(x < 0, left, right))


def ndtri(p: Value) -> Value:
    return erfcinv(2 * p) * -math.sqrt(2) + 0.0


@composite
def logit(p: Value) -> Value:
    """Near a half, the plain quotient is close to 1, and its logarithm would keep few digits."""
    middle = (p > 0.3) & (p < 0.7)
    return select(middle, e.log1p((2 * p - 1) / (1 - p)), e.log(p / (1 - p)))


@logit.tangent
def _(tangents: Sequence[Value], y: Value, p: Value) -> Value:
    return tangents[0] / (p * (1 - p))
