"""The circular functions and their inverses."""

from __future__ import annotations

import math

from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.cpu.math import coefficients as c
from cinn.lowering.cpu.math.lanes import Lanes, c_library, mad, odd_polynomial, outlined, polynomial, rarely, select


def sin(x: Lanes) -> Lanes:
    return _unless_huge("sin", x, _in_quadrant(*_reduce(x)))


def cos(x: Lanes) -> Lanes:
    quadrant, r = _reduce(x)
    return _unless_huge("cos", x, _in_quadrant(quadrant + 1, r))


@outlined
def tan(x: Lanes) -> Lanes:
    quadrant, r = _reduce(x)
    tangent = odd_polynomial(r, r * r, c.TAN[x.element])
    return _unless_huge("tan", x, select((quadrant & 1).equals(0), tangent, -1 / tangent))


def _reduce(x: Lanes) -> tuple[Lanes, Lanes]:
    """For `x = n * π/2 + r`: an integer with the low bits of `n`, and `r`."""
    rounded = mad(x, 2 / math.pi, x.format.magic)
    r, n = x, rounded - x.format.magic
    widen = x.is_single and not HOST.has_fma
    if widen:
        r, n = r.widened(), n.widened()
    # Without FMA, the parts of π/2 must be so short that their products with `n` are exact.
    for part in c.HALF_PI[x.element] if HOST.has_fma else c.HALF_PI_SHORT["double"][: 3 if widen else 4]:
        r = mad(n, -part, r)
    return rounded.bits(), r.narrowed() if widen else r


def _in_quadrant(quadrant: Lanes, r: Lanes) -> Lanes:
    z = r * r
    sine = r * polynomial(z, [1, *c.SIN[r.element]])  # A product keeps the sign of zero, which a sum would lose.
    cosine = polynomial(z, [1, *c.COS[r.element]])
    sign = quadrant << quadrant.width - 2 & 1 << quadrant.width - 1
    return (select((quadrant & 1).equals(0), sine, cosine).bits() ^ sign).as_float()


def _unless_huge(name: str, x: Lanes, result: Lanes) -> Lanes:
    """Leaves to the C library the arguments for which our parts of π/2 have too few bits."""
    limit = 2.0**17 if x.is_single else 2.0**40 if HOST.has_fma else 2.0**20
    return rarely(abs(x) > limit, lambda: c_library(name, x), result)


def _asin_of_folded(x: Lanes) -> tuple[Lanes, Lanes]:
    """Where `abs(x)` is at most 1/2, and there its arcsine; elsewhere, half its arccosine."""
    a = abs(x)
    small = a <= 0.5
    z = select(small, a * a, mad(a, -0.5, 0.5))
    return small, odd_polynomial(select(small, a, z.sqrt()), z, c.ASIN[x.element])


@outlined
def asin(x: Lanes) -> Lanes:
    small, angle = _asin_of_folded(x)
    return select(small, angle, mad(angle, -2, math.pi / 2)).with_sign_of(x)


@outlined
def acos(x: Lanes) -> Lanes:
    small, angle = _asin_of_folded(x)
    twice = angle + angle
    return select(small, math.pi / 2 - angle.with_sign_of(x), select(x < 0, math.pi - twice, twice))


def _first_quadrant(steep: Lanes, ratio: Lanes) -> Lanes:
    angle = odd_polynomial(ratio, ratio * ratio, c.ATAN[ratio.element])
    return select(steep, math.pi / 2 - angle, angle)


@outlined
def atan(x: Lanes) -> Lanes:
    a = abs(x)
    steep = a > 1
    return _first_quadrant(steep, select(steep, 1 / a, a)).with_sign_of(x)


@outlined
def atan2(y: Lanes, x: Lanes) -> Lanes:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = select(steep, run, rise) / select(steep, rise, run)
    ratio = select(rise.equals(run), select(run > 0, 1, run), ratio)  # Two zeros, or two infinities.
    angle = _first_quadrant(steep, ratio)
    return select(x.bits() < 0, math.pi - angle, angle).with_sign_of(y)
