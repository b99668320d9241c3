"""Elementwise composites."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinn.prim.base import dtypes
from cinn.prim.composites.composite import composite
from cinn.prim.core.ir import Tangent, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import cast, eq, maximum, minimum, ne, select
from cinn.prim.ops.literals import instantiate, uniform_value


def widen(x: Value) -> Value:
    """`x` in the dtype that arithmetic on it is done in, so that a formula of several steps rounds once."""
    return cast(x, dtypes.widened(x.dtype))


@composite
def clip(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)  # As in NumPy, `high` wins when the bounds cross.


def _by_squaring(x: Value, exponent: int) -> Value:
    result, square = None, x
    for position in range(exponent.bit_length()):
        square = square * square if position else square
        if exponent >> position & 1:
            result = square if result is None else result * square
    return full_like(x, 1) if result is None else result


@composite
def integer_power(x: Value, *, exponent: int) -> Value:
    wide, count = widen(x), abs(exponent)
    if exponent >= 0:
        return cast(_by_squaring(wide, count), x.dtype)
    if x.dtype in dtypes.COMPLEX:
        return select(eq(x, 0), complex(math.nan, math.nan), 1 / _by_squaring(x, count))
    if count == 1:
        return cast(1 / wide, x.dtype)
    # The positive power leaves the normal range before its reciprocal does. This scaling keeps it there, and is exact.
    scale = select(e.abs_(wide) > 1, 2.0**-64, full_like(wide, 2.0**64))
    return cast(scale / (_by_squaring(wide, count // 2) * scale * _by_squaring(wide, count - count // 2)), x.dtype)


@integer_power.tangent
def _(tangents: Sequence[Value], result: Value, x: Value, *, exponent: int) -> Tangent:
    return tangents[0] * (exponent * integer_power(x, exponent=exponent - 1)) if exponent else None


@composite
def rsqrt(x: Value) -> Value:
    return 1 / e.sqrt(x)


@rsqrt.tangent
def _(tangents: Sequence[Value], result: Value, x: Value) -> Value:
    return tangents[0] * (-0.5 * result / x)


@composite
def one_minus_square(x: Value) -> Value:
    """The factors do not cancel near 1, as the square would. Their derivatives cancel near 0, so it has its own."""
    return (1 - x) * (1 + x)


@one_minus_square.tangent
def _(tangents: Sequence[Value], result: Value, x: Value) -> Value:
    return tangents[0] * (-2 * x)


@composite
def hypot(x: Value, y: Value) -> Value:
    """At the origin it has JAX's slope of a half, where the primitive, which serves as the complex modulus, has 0."""
    return e.hypot(x, y)


@hypot.tangent
def _(tangents: Sequence[Tangent], result: Value, x: Value, y: Value) -> Value:
    origin = eq(result, 0)
    terms = [t * select(origin, 0.5, v / select(origin, 1, result)) for t, v in zip(tangents, (x, y)) if t is not None]
    return sum(terms[1:], terms[0])


def round_away(x: Value) -> Value:
    """To the nearest integer, and from a half away from zero."""
    whole = e.trunc(x)
    return select(e.abs_(x - whole) >= 0.5, whole + e.copysign(1, e.stop_gradient(x)), whole)


def signbit(x: Value) -> Value:
    return e.copysign(1, e.stop_gradient(x)) < 0


def _differ_in_sign(rest: Value, divisor: Value) -> Value:
    """Whether a truncating division rounded up."""
    return ne(rest, 0) & ne(rest < 0, divisor < 0)


def _shift_of(divisor: Value) -> int | None:
    """The logarithm of an integer that is known to be a power of two."""
    number = uniform_value(divisor) if divisor.dtype in dtypes.INTEGER else None
    return None if number is None or number <= 0 or int(number).bit_count() > 1 else int(number).bit_length() - 1


def remainder(x: Value, y: Value) -> Value:
    shift = _shift_of(y)
    return _remainder(x, y) if shift is None else x & ((1 << shift) - 1)


def floor_divide(x: Value, y: Value) -> Value:
    shift = _shift_of(y)
    return _floor_divide(x, y) if shift is None else x >> shift


@composite
def _remainder(x: Value, y: Value) -> Value:
    """It has the sign of the divisor."""
    rest = e.rem(x, y)
    if x.dtype in dtypes.UNSIGNED:
        return rest
    result = select(_differ_in_sign(rest, y), rest + y, rest)
    return result if x.dtype in dtypes.SIGNED else select(eq(rest, 0), e.copysign(0, y), result)


@_remainder.tangent
def _(tangents: Sequence[Tangent], result: Value, x: Value, y: Value) -> Tangent:
    return tangents[0] if tangents[1] is None else instantiate(tangents[0], x) - tangents[1] * _floor_divide(x, y)


@composite
def _floor_divide(x: Value, y: Value) -> Value:
    if x.dtype in dtypes.UNSIGNED:
        return e.quot(x, y)
    if x.dtype in dtypes.SIGNED:
        quotient = e.quot(x, y)
        return quotient - cast(_differ_in_sign(x - quotient * y, y) & ne(y, 0), x.dtype)
    # Python's method: the exact remainder comes off first, so that 1.0 // 0.1 is 9.
    a, b = (widen(e.stop_gradient(operand)) for operand in (x, y))
    rest = e.rem(a, b)
    quotient = (a - rest) / b - cast(_differ_in_sign(rest, b), a.dtype)
    whole = e.floor(quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return cast(select(eq(b, 0), a / b, select(eq(quotient, 0), e.copysign(0, a / b), whole)), x.dtype)


@composite
def sign(x: Value) -> Value:
    x = e.stop_gradient(x)
    result = select(x > 0, 1, full_like(x, 0))
    if x.dtype not in dtypes.UNSIGNED:
        result = select(x < 0, -1, result)
    return select(ne(x, x), x, result) if x.dtype in dtypes.FLOAT else result


@composite
def log_add_exp(x: Value, y: Value, *, base: float = math.e) -> Value:
    a, b = widen(x), widen(y)
    gap = -e.abs_(a - b)
    rest = e.log1p(e.exp(gap)) if base == math.e else e.log1p(e.exp2(gap)) * (1 / math.log(2))
    return cast(select(ne(gap, gap), a + b, maximum(a, b) + rest), x.dtype)  # Equal infinities have no gap.


@log_add_exp.tangent
def _(tangents: Sequence[Tangent], result: Value, x: Value, y: Value, *, base: float = math.e) -> Tangent:
    def finite(v: Value) -> Value:
        return select(eq(v, math.inf), 0, v)

    power = e.exp if base == math.e else e.exp2
    terms = [t * power(finite(v) - finite(result)) for t, v in zip(tangents, (x, y)) if t is not None]
    return sum(terms[1:], terms[0])
