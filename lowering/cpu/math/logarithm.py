"""Logarithms and the inverse hyperbolic functions. Each splits its argument as `m * 2**e`, with `m` near 1."""

from __future__ import annotations

import math

from cinn.lowering.cpu.math import coefficients as c
from cinn.lowering.cpu.math import x86
from cinn.lowering.cpu.math.lanes import Lanes, exact_product, exact_sum, mad, outlined, polynomial, residual, select

_LN2 = math.log(2)


def log(x: Lanes) -> Lanes:
    if x86.has_avx512():
        e, m, index = _split_for_table(x)
        r = mad(m, x86.lookup(c.LOG_INVERSE[x.element], index), -1)
        base = mad(e, _LN2, x86.lookup(c.LOG_TABLE[x.element], index))
        return mad(r, polynomial(r, [1, *c.LOG_STEP[x.element]]), base)
    e, f = _split(x)
    return mad(e, _LN2, mad(*_beyond_linear(f), f))


def _split_for_table(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """`e`, `m` in [1, 2), and the nearest of the table's centres. These include 1 and 2, for results near zero."""
    m = x86.mantissa(x)
    steps = len(c.LOG_TABLE[x.element]) - 1
    return x86.exponent(x), m, mad(m, steps, x.format.magic - steps).bits()


def _split(x: Lanes) -> tuple[Lanes, Lanes]:
    """`e`, and `m - 1` for `m` between 1/√2 and √2. Where the logarithm is not finite, `e` is that logarithm."""
    form = x.format
    subnormal = x < form.tiny
    root = form.encoded(math.sqrt(0.5))
    shifted = select(subnormal, x * 2.0**form.fraction, x).bits() - root
    m = ((shifted & (1 << form.fraction) - 1) + root).as_float()
    top = shifted if x.is_single else (shifted >> 32).convert("trunc", "i32")  # Most hosts convert only 32 bits fast.
    e = top.binary("ashr", form.fraction % 32).convert("sitofp", x.element)
    offset = select(subnormal, select(x < 0, math.nan, select(x > 0, -form.fraction, x.like(-math.inf))), 0)
    return select(x < math.inf, e + offset, x), m - 1


def _beyond_linear(f: Lanes) -> tuple[Lanes, Lanes]:
    """Two factors of `log(1 + f) - f`."""
    if f.is_single:
        return f * f, polynomial(f, c.LOG["float"])
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s), and 2s = f - sf.
    z = s * s
    return s, mad(z, polynomial(z, c.LOG["double"]), -f)


def _in_other_base(f: Lanes, whole: Lanes, rest: Lanes, log_e: tuple[float, float]) -> Lanes:
    """`whole + rest + log(1 + f) * log_e`, with so little error that powers of the base give integers."""
    a, b = _beyond_linear(f)
    product, error = exact_product(f, log_e[0])
    return whole + (product + mad(a * b, log_e[0], mad(f, log_e[1], error) + rest))


@outlined
def log2(x: Lanes) -> Lanes:
    e, f = _split(x)
    return _in_other_base(f, e, e.like(-0.0), c.LOG2_E[x.element])


@outlined
def log10(x: Lanes) -> Lanes:
    e, f = _split(x)
    high, low = c.LOG10_2[x.element]
    return _in_other_base(f, e * high, e * low, c.LOG10_E[x.element])


def log1p(x: Lanes) -> Lanes:
    u = x + 1
    lost = (x - (u - 1)) / u
    return (log(u) + select(lost < 1, lost, 1)).with_sign_of(x)  # At -1 and at infinity, `lost` is NaN.


def log_to_double(x: Lanes) -> Lanes:
    """The logarithm of a float32, as a float64 with ten more good bits."""
    e, f = (part.widened() for part in _split(x))
    s = f / (f + 2)
    return mad(s, polynomial(s * s, [2, *c.LOG_FOR_SINGLE["double"]]), e * _LN2)


def extended_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """The logarithm as an unevaluated sum, with the extra bits that `pow` needs. For float32 it takes AVX-512."""
    ln2_high, ln2_low = c.LN2[x.element]
    if x.is_single:
        e, m, index = _split_for_table(x)
        inverse, high, low = (x86.lookup(table["float"], index) for table in (c.POW_INVERSE, c.POW_HIGH, c.POW_LOW))
        r = mad(m, inverse, -1)
        total, error = exact_sum(mad(e, ln2_high, high), r)
        return exact_sum(total, mad(r * r, polynomial(r, c.POW_STEP["float"]), mad(e, ln2_low, low) + error))
    # log(1 + f) = 2s + 2s³/3 + ..., for s = f / (2 + f). The first two terms need two words each.
    e, f = _split(x)
    divisor, divisor_low = exact_sum(2, f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = mad(-s, divisor_low, residual(s, divisor, f)) * inverse
    z, z_low = exact_product(s, s)
    cube, cube_low = exact_product(z, s)
    thirds, thirds_low = c.TWO_THIRDS["double"]
    cubic, cubic_low = exact_product(cube, thirds)
    small = mad(mad(z_low, s, cube_low), thirds, mad(cube, thirds_low, cubic_low))
    small = mad(s_low + s_low, mad(z, z, z) + 1, small)
    small = mad(cube * z, polynomial(z, c.LOG_EXTENDED["double"]), mad(e, ln2_low, small))
    total, first_error = exact_sum(e * ln2_high, s + s)
    total, second_error = exact_sum(total, cubic)
    return exact_sum(total, small + (first_error + second_error))


def _log_of_double(huge: Lanes, a: Lanes, less_one: Lanes) -> Lanes:
    """`log(2 * a)` where `huge` holds, since the square of `a` may have overflowed, and else `log1p(less_one)`."""
    return log1p(select(huge, a, less_one)) + select(huge, _LN2, a.like(0))


@outlined
def asinh(x: Lanes) -> Lanes:
    a = abs(x)
    return _log_of_double(a > 2.0**60, a, mad(a, a / (mad(a, a, 1).sqrt() + 1), a)).with_sign_of(x)


@outlined
def acosh(x: Lanes) -> Lanes:
    t = x - 1
    return select(x < 1, math.nan, _log_of_double(x > 2.0**60, x, t + mad(t, t, t + t).sqrt()))


@outlined
def atanh(x: Lanes) -> Lanes:
    a = abs(x)
    twice = a + a
    return select(a > 1, math.nan, log1p(mad(twice, a / (1 - a), twice)) * 0.5).with_sign_of(x)
