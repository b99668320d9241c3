"""The error functions and the logarithm of the gamma function."""

from __future__ import annotations

import math

from cinn.lowering.cpu.math import coefficients as c
from cinn.lowering.cpu.math import x86
from cinn.lowering.cpu.math.exponential import precise_exp, split_exp
from cinn.lowering.cpu.math.lanes import (
    Lanes,
    c_library,
    call_outlined,
    exact_product,
    mad,
    outlined,
    polynomial,
    rarely,
    residual,
    select,
)
from cinn.lowering.cpu.math.logarithm import log


def erf(x: Lanes) -> Lanes:
    if not x.is_single:
        return call_outlined("erf", _erf, x)
    if not x86.has_avx512():
        return _erf_from_eight_pieces(x) if x86.has_avx2() else _erf(x)
    a = abs(x).at_most(31 / 8)  # A quartic around each multiple of 1/8.
    index = (a + x.format.magic / 8).bits()
    coefficients = [x86.lookup(column, index) for column in c.ERF_PIECES["float"]]
    return polynomial(x86.beyond_eighths(a), coefficients).with_sign_of(x)


def _erf_from_eight_pieces(x: Lanes) -> Lanes:
    step = c.ERF_AVX2_STEP["float"]
    a = abs(x).at_most(7.49 * step)
    rounded = mad(a, 1 / step, x.format.magic)
    coefficients = [x86.lookup_in_eight(column, rounded.bits()) for column in c.ERF_AVX2_PIECES["float"]]
    return polynomial(mad(rounded - x.format.magic, -step, a), coefficients).at_most(1).with_sign_of(x)


def _erf(x: Lanes) -> Lanes:
    a = abs(x).at_most(4 if x.is_single else 6)
    small = mad(a, polynomial(a * a, c.ERF_SMALL[x.element]), a)
    power, rest = split_exp(polynomial(a - 1, c.ERF_LARGE[x.element]))
    return select(a < 1, small, 1 - mad(power, rest, power)).with_sign_of(x)


@outlined
def erfc(x: Lanes) -> Lanes:
    """For positive `a`, erfc is `e**-a² * (1 + p) / (1 + 2a)`, where `p` is small and smooth in `a / (a + pivot)`."""
    a = abs(x).at_most(10.5 if x.is_single else 27.5)
    u = a / (a + c.ERFC_PIVOT[x.element])
    p = u * polynomial(mad(u, 2, -1), c.ERFC[x.element])
    divisor = mad(a, 2, 1)
    inverse = x86.rough_inverse(divisor) if x.is_single and x86.has_avx512() else 1 / divisor
    ratio = mad(p, inverse, inverse)
    ratio = mad(residual(ratio, a + a, 1 - ratio) + p, inverse, ratio)  # One step of Newton's method.
    tail = precise_exp(*exact_product(a, -a), factor=ratio)
    return select(x < 0, 2 - tail, tail)


@outlined
def lgamma(x: Lanes) -> Lanes:
    """Below 8, the recurrence leads to one of the roots 1 and 2; above, Stirling's series holds."""
    near = x.at_most(8)
    n = (near + x.format.magic) - x.format.magic
    t = near - n
    at_one = t * (t - 1) * polynomial(t, c.LGAMMA_ONE[x.element])
    at_root = select(n < 2, at_one, t * polynomial(t, c.LGAMMA_TWO[x.element]))
    product = select(n > 2, x - 1, 1)
    for step in range(2, 7):
        product = select(n > step + 1, product * (near - step), product)
    large, small = x >= 8, n < 1
    logarithm = log(select(large | small, x, product))
    inverse = 1 / x
    series = mad(inverse, polynomial(inverse * inverse, c.STIRLING[x.element]), math.log(2 * math.pi / math.e) / 2)
    result = select(large, mad(x - 0.5, logarithm - 1, series), at_root + select(small, -logarithm, logarithm))
    # The reflection formula cancels badly near each of the negative roots.
    return rarely(x < 0, lambda: c_library("lgamma", x), result)
