"""Powers and cube roots of floats."""

from __future__ import annotations

import math

from cinn.lowering.cpu.math import x86
from cinn.lowering.cpu.math.exponential import exp, exp_to_single, precise_exp
from cinn.lowering.cpu.math.lanes import Lanes, call_outlined, exact_product, mad, outlined, rarely, select
from cinn.lowering.cpu.math.logarithm import extended_log, log, log_to_double


def power(x: Lanes, y: Lanes) -> Lanes:
    """C's `pow`."""
    if x.is_single and x86.has_avx512():
        size = _positive_power(abs(x), y)
    else:
        size = call_outlined("pow", _through_double if x.is_single else _positive_power, abs(x), y)
    unusual = x.compare("ule", 0) | x.equals(math.inf) | abs(y).compare("uge", math.inf)
    return rarely(unusual, lambda: call_outlined("pow.special", _special_cases, x, y, size, cold=True), size)


def _positive_power(x: Lanes, y: Lanes) -> Lanes:
    high, low = extended_log(x)
    if not x.is_single:  # This changes no result, and keeps the product finite.
        y = y.at_least(-(2.0**80)).at_most(2.0**80)
    product, error = exact_product(y, high)
    return precise_exp(product, mad(y, low, error))


def _through_double(x: Lanes, y: Lanes) -> Lanes:
    return exp_to_single(log_to_double(x) * y.widened())


def _special_cases(x: Lanes, y: Lanes, size: Lanes) -> Lanes:
    """`size` is `abs(x)**y`, if both are finite and `x` is not zero."""
    a = abs(x)
    extreme = a.equals(0) | a.equals(math.inf) | abs(y).equals(math.inf)
    limit = select(a.equals(1), 1, select((a > 1) ^ (y > 0), 0, x.like(math.inf)))
    size = select(extreme, limit, size)
    whole = y.intrinsic("trunc").equals(y)
    half = y * 0.5
    result = select(whole & half.intrinsic("trunc").compare("one", half), size.with_sign_of(x), size)
    undefined = x.compare("uno", y) | (x < 0) & ~(whole | extreme)
    return select(x.equals(1) | y.equals(0), 1, select(undefined, math.nan, result))


@outlined
def cbrt(x: Lanes) -> Lanes:
    a = abs(x)
    guess = exp(log(a) * (1 / 3))
    root = mad(a / (guess * guess) - guess, 1 / 3, guess)  # One step of Newton's method.
    return select((a > 0) & (a < math.inf), root.with_sign_of(x), x)
