"""The floating-point operations that have an exact answer, and `hypot`."""

from __future__ import annotations

import math

from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.cpu.math.lanes import Lanes, c_library, mad, rarely, select


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return _extreme(a, b, "maximum", "ogt")


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return _extreme(a, b, "minimum", "olt")


def _extreme(a: Lanes, b: Lanes, intrinsic: str, predicate: str) -> Lanes:
    if not HOST.is_x86:
        return a.intrinsic(intrinsic, b)
    if b.known is not None:
        a, b = b, a
    # This is one x86 instruction, which gives its second operand if either is NaN.
    chosen = select(a.compare(predicate, b), a, b)
    return chosen if a.known is not None and not math.isnan(a.known) else select(a.is_nan(), a, chosen)


def remainder(x: Lanes, y: Lanes) -> Lanes:
    """C's `fmod`, which is exact."""
    a, b = abs(x), abs(y)
    if HOST.has_fma:
        ratio = a / b
        rest = mad(-ratio.intrinsic("trunc"), b, a)
        rest = select(rest < 0, rest + b, rest)  # The ratio was rounded up to an integer.
        hard = (ratio >= 2.0**x.format.fraction) | b.equals(math.inf)
        return rarely(hard, lambda: c_library("fmod", x, y), rest.with_sign_of(x))
    return c_library("fmod", x, y)


def nextafter(x: Lanes, toward: Lanes) -> Lanes:
    bits = x.bits()
    outward = (x < toward) ^ (x < 0)
    moved = select(outward, bits + 1, bits - 1).as_float()
    moved = select(x.equals(0), bits.like(1).as_float().with_sign_of(toward), moved)
    return select(x.compare("one", toward), moved, select(x.is_nan(), x, toward))


def hypot(x: Lanes, y: Lanes) -> Lanes:
    a, b = abs(x), abs(y)
    large = a.at_least(b)
    # A power of two brings the larger operand to where its square neither overflows nor loses bits.
    limit, factor = (2.0**50, 2.0**90) if x.is_single else (2.0**500, 2.0**600)
    huge, small = large > limit, large < 1 / limit
    scale = select(huge, 1 / factor, select(small, factor, x.like(1)))
    undo = select(huge, factor, select(small, 1 / factor, x.like(1)))
    u, v = a * scale, b * scale
    return select(a.equals(math.inf) | b.equals(math.inf), math.inf, mad(u, u, v * v).sqrt() * undo)
