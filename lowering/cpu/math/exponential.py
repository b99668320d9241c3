"""Exponentials and the hyperbolic functions.

Each splits its argument as `n * ln 2 + r`, takes `e**r` from a polynomial, and scales by `2**n`. With AVX-512, `n` is
a multiple of 1/32 (1/16 for float64) whose fraction selects from a table, which leaves a much shorter polynomial.
"""

from __future__ import annotations

import math

from cinn.lowering.cpu.math import coefficients as c
from cinn.lowering.cpu.math import x86
from cinn.lowering.cpu.math.lanes import Lanes, exact_sum, mad, odd_polynomial, outlined, polynomial, select

_LN2 = math.log(2)


def exp(x: Lanes) -> Lanes:
    x, keep = _bounded(x, _LN2)
    rounded, n = _round(x, 1 / _LN2)
    high, low = c.LN2[x.element]
    return _rebuild(rounded, n, mad(n, -low, mad(n, -high, x)), keep)


def exp2(x: Lanes) -> Lanes:
    x, keep = _bounded(x, 1)
    rounded, n = _round(x, 1)
    return _rebuild(rounded, n, (x - n) * _LN2, keep)


def precise_exp(x: Lanes, tail: Lanes | None = None, factor: Lanes | None = None, shift: int = 0) -> Lanes:
    """`e**(x + tail) * factor * 2**shift`, where `tail` is below the last place of `x` and `factor` at most 1.

    Without a factor, the error before the last rounding is so small that a result which can be exact is exact.
    """
    x, keep = _bounded(x, _LN2)
    rounded, n = _round(x, 1 / _LN2)
    high, low = c.LN2[x.element]
    head = mad(n, -high, x)
    if x86.has_avx512():
        index = rounded.bits()
        error = x86.lookup(c.EXP_TABLE_ERROR[x.element], index)
        r = head + mad(n, -low, error + tail if tail else error)
        entry = x86.lookup(c.EXP_TABLE[x.element], index)
        entry = entry * factor if factor else entry
        power = mad(entry * r, polynomial(r, c.EXP_STEP_PRECISE[x.element]), entry)
        return x86.scale(power, n + shift if shift else n, keep)
    # Where `x` was clamped, the tail may be anything.
    rest = mad(n, -low, tail.at_least(-0.001).at_most(0.001)) if tail else n * -low
    r = head + rest
    leading, error = exact_sum(1, head)
    power = leading + mad(r * r, polynomial(r, c.EXP[x.element]), rest + error)
    return _scale(power * factor if factor else power, rounded + shift if shift else rounded, keep)


def _bounded(x: Lanes, unit: float) -> tuple[Lanes, Lanes]:
    """`x`, clamped if need be, and where the result is not zero. The result doubles when `x` grows by `unit`."""
    least = -(x.format.bias + x.format.fraction + 0.01) * unit
    keep = x.compare("uge", least)
    if x86.has_avx512():  # A polynomial of even degree stays positive however far out, so scaling overflows rightly.
        return x, keep
    return x.at_least(least).at_most((x.format.bias + 3) * unit), keep


def _round(x: Lanes, factor: float) -> tuple[Lanes, Lanes]:
    """Rounds `x * factor` to `n`. Gives a float whose low bits say what `n` is, and `n`."""
    form = x.format
    magic = form.magic / len(c.EXP_TABLE[x.element]) if x86.has_avx512() else form.magic + 2 * form.bias
    rounded = x + magic if factor == 1 else mad(x, factor, magic)
    return rounded, rounded - magic


def _rebuild(rounded: Lanes, n: Lanes, r: Lanes, keep: Lanes) -> Lanes:
    if x86.has_avx512():
        entry = x86.lookup(c.EXP_TABLE[r.element], rounded.bits())
        return x86.scale(mad(entry * r, polynomial(r, c.EXP_STEP[r.element]), entry), n, keep)
    return _scale(polynomial(r, [1, 1, *c.EXP[r.element]]), rounded, keep)


def _scale(x: Lanes, rounded: Lanes, keep: Lanes) -> Lanes:
    """`x * 2**n`, in two steps since `2**n` itself may be out of range. A zero factor avoids a slow underflow."""
    both = rounded.bits()
    half = both >> 1
    first, second = ((part << x.format.fraction).as_float() for part in (half, both - half))
    return x * first * select(keep, second, 0)


def split_exp(x: Lanes, shift: int = 0) -> tuple[Lanes, Lanes]:
    """`2**(n + shift)` and `e**r - 1`, for an `x` that keeps the first a normal number."""
    magic = x.format.magic + x.format.bias + shift
    rounded = mad(x, 1 / _LN2, magic)
    n = rounded - magic
    high, low = c.LN2[x.element]
    r = mad(n, -low, mad(n, -high, x))
    return (rounded.bits() << x.format.fraction).as_float(), mad(r * r, polynomial(r, c.EXP[x.element]), r)


def exp_to_single(x: Lanes) -> Lanes:
    """The exponential of a float64, as a float32."""
    x = x.at_least(-110).at_most(90)
    magic = x.format.magic + x.format.bias
    rounded = mad(x, 1 / _LN2, magic)
    power = polynomial(mad(rounded - magic, -_LN2, x), [1, 1, *c.EXP_FOR_SINGLE["double"]])
    return (power * (rounded.bits() << x.format.fraction).as_float()).narrowed()


def expm1(x: Lanes) -> Lanes:
    # Half the result is computed, since 2**n overflows a little before the result does.
    power, rest = split_exp(x.at_least(-40).at_most((x.format.bias + 1.25) * _LN2), shift=-1)
    half = mad(power, rest, power - 0.5)
    return select(abs(x) < 2.0**-60, x, half + half)


def tanh(x: Lanes) -> Lanes:
    if x.is_single and x86.has_avx512():
        # A quartic on each of 32 intervals. Five bits around a float's binary point name them, so they widen outwards.
        stretch = c.TANH_STRETCH["float"]
        a = abs(x).at_most(14.5 / stretch)
        index = mad(a, stretch, 17 / 16).bits() >> 20
        coefficients = [x86.lookup(column, index) for column in c.TANH_PIECES["float"]]
        return polynomial(a - x86.lookup(c.TANH_ORIGINS["float"], index), coefficients).with_sign_of(x)
    # With `a = n * ln 2 / 2 + r` and `q = r / tanh(r)`, `e**(2 * a)` is `2**n * (q + r) / (q - r)`. The series of `q`
    # is short, and one division serves both. The tangent flattens faster than the error of `r` grows.
    a, magic = abs(x).at_most(20), x.format.magic + x.format.bias - 1
    rounded = mad(a, 2 / _LN2, magic)
    r = mad(rounded - magic, -_LN2 / 2, a)
    q, half = polynomial(r * r, [1, *c.COTH[x.element]]), (rounded.bits() << x.format.fraction).as_float() - 0.5
    total = q + r
    return (mad(half, total, r) / mad(half, total, q)).with_sign_of(x)


@outlined
def sinh(x: Lanes) -> Lanes:
    a = abs(x)
    half = precise_exp(a, shift=-1)
    return select(a < 1, odd_polynomial(a, a * a, c.SINH[x.element]), half - 0.25 / half).with_sign_of(x)


@outlined
def cosh(x: Lanes) -> Lanes:
    half = precise_exp(abs(x), shift=-1)
    return half + 0.25 / half
