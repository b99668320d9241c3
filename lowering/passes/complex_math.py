"""Complex arithmetic on pairs of real arrays. The formulas avoid needless overflow, and respect branch cuts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.core.ir import Operand, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import abs_, copysign, eq, ne, select


class Pair(NamedTuple):
    re: Value
    im: Value


def _chosen(condition: Value, x: tuple[Operand, Operand], y: Pair) -> Pair:
    return Pair(select(condition, x[0], y.re), select(condition, x[1], y.im))


def _scaled(z: Pair, factor: Operand) -> Pair:
    return Pair(z.re * factor, z.im * factor)


def _swapped(z: Pair) -> Pair:
    """The mirror image in the diagonal, which takes each odd circular function to its hyperbolic twin."""
    return Pair(z.im, z.re)


def _times(x: Value, small: Value) -> Value:
    """A product that is zero if `small` is, even if `x` has overflowed."""
    return select(eq(small, 0), small * copysign(1, x), x * small)


def multiply(x: Pair, y: Pair) -> Pair:
    return Pair(x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re)


def divide(x: Pair, y: Pair) -> Pair:
    """Smith's method, as NumPy has it."""
    flat = abs_(y.re) >= abs_(y.im)
    large, small = _chosen(flat, y, _swapped(y))
    a, b = _chosen(flat, x, _swapped(x))
    ratio = select(eq(small, 0), small * copysign(1, large), small / large)
    zero = eq(large, 0) & eq(small, 0)
    size = select(zero, 0, large + small * ratio)
    cross = select(flat, b - a * ratio, a * ratio - b)
    return Pair(select(zero, x.re, a + b * ratio) / size, select(zero, x.im, cross) / size)


def square_root(z: Pair) -> Pair:
    limits = np.finfo(z.re.dtype)
    size = e.maximum(abs_(z.re), abs_(z.im))
    huge, tiny = size > float(limits.max) / 4, size < float(limits.tiny) * 4
    a, b = _chosen(huge, _scaled(z, 0.25), _chosen(tiny, _scaled(z, 2.0**60), z))
    root = e.sqrt((abs_(a) + e.hypot(a, b)) * 0.5)
    root = select(huge, root * 2, select(tiny, root * 2.0**-30, root))
    other = select(eq(root, 0), 0, abs_(z.im) / (2 * root))
    root, other = _chosen(eq(abs_(z.im), math.inf), (math.inf, math.inf), Pair(root, other))
    real, imaginary = _chosen(z.re < 0, (other, root), Pair(root, other))
    return Pair(real, copysign(imaginary, z.im))


def _is_infinite(x: Value) -> Value:
    return eq(abs_(x), math.inf)


def _is_nan(x: Value) -> Value:
    return ne(x, x)


def _about_to_overflow(exponent: Value, log_base: float = 1) -> Value:
    """Past this a power overflows, though its product with a sine or cosine may not."""
    return exponent > (math.log(float(np.finfo(exponent.dtype).max)) - 1) / log_base


def exponential(z: Pair, power: e.Elementwise = e.exp, log_base: float = 1) -> Pair:
    split, angle = _about_to_overflow(z.re, log_base), z.im * log_base
    first = power(select(split, z.re * 0.5, z.re))
    second = select(split, first, 1)
    result = Pair(first * e.cos(angle) * second, _times(second, _times(first, e.sin(angle))))
    return _chosen(_is_infinite(z.re) & _is_nan(result.re), (first, first * 0), result)


def exponential_minus_one(z: Pair) -> Pair:
    half = e.sin(z.im * 0.5)
    return Pair(e.expm1(z.re) * e.cos(z.im) - 2 * half * half, e.exp(z.re) * e.sin(z.im))


def logarithm(z: Pair) -> Pair:
    large, small = e.maximum(abs_(z.re), abs_(z.im)), e.minimum(abs_(z.re), abs_(z.im))
    near_one = 0.5 * e.log1p(e.fma(small, small, (large - 1) * (large + 1)))
    huge = large > float(np.finfo(z.re.dtype).max) / 2
    far = e.log(e.hypot(*_chosen(huge, _scaled(z, 0.5), z)))
    far = select(huge, far + math.log(2), far)
    return Pair(select((large > 0.5) & (large < 2), near_one, far), e.atan2(z.im, z.re))


def logarithm_of_one_plus(z: Pair) -> Pair:
    far = logarithm(Pair(1 + z.re, z.im))
    near = 0.5 * e.log1p(z.re * (2 + z.re) + z.im * z.im)
    return Pair(select((abs_(z.re) < 0.5) & (abs_(z.im) < 0.5), near, far.re), far.im)


def _product_with_infinities(x: Pair, y: Pair) -> Pair:
    """C's product, in which a number with an infinite part is infinite even if the other is NaN."""

    def direction(z: Pair) -> Pair:
        infinite = _is_infinite(z.re) | _is_infinite(z.im)
        units = (copysign(e.cast(_is_infinite(part), part.dtype), part) for part in z)
        return Pair(*(select(infinite, unit, select(_is_nan(part), 0, part)) for unit, part in zip(units, z)))

    plain = multiply(x, y)
    lost = _is_nan(plain.re) & _is_nan(plain.im) & reduce(e.or_, map(_is_infinite, (*x, *y)))
    return _chosen(lost, _scaled(multiply(direction(x), direction(y)), math.inf), plain)


def _whole_power(x: Pair, exponent: Value) -> Pair:
    """By squaring, for an exponent of fewer than 8 bits."""
    one = Pair(full_like(exponent, 1), full_like(exponent, 0))
    count, result, square = e.cast(abs_(exponent), dtypes.int32), one, x
    for bit in (1 << position for position in range(7)):
        first = eq(count & (bit - 1), 0) & (exponent > 0) & (exponent < 4)  # NumPy starts the others from 1 + 0j.
        result = _chosen(ne(count & bit, 0), _chosen(first, square, multiply(result, square)), result)
        square = multiply(square, square)
    return _chosen(exponent < 0, divide(one, result), result)


def power(x: Pair, y: Pair) -> Pair:
    """As in NumPy, small whole powers are products, so that `1j ** 2` is exactly -1."""
    whole = eq(y.im, 0) & eq(y.re, e.rint(y.re)) & (abs_(y.re) < 100)
    general = exponential(_product_with_infinities(y, logarithm(x)))
    result = _chosen(whole, _whole_power(x, select(whole, y.re, 0)), general)
    result = _chosen(eq(x.re, 0) & eq(x.im, 0), (math.nan, math.nan), result)
    result = _chosen(eq(x.re, 0) & eq(x.im, 0) & (y.re > 0), (0, 0), result)
    return _chosen(eq(y.re, 0) & eq(y.im, 0), (1, 0), result)


def _hyperbolic(x: Value, of_sinh: Value, of_cosh: Value) -> Pair:
    """`sinh(x) * of_sinh` and `cosh(x) * of_cosh`, each of which is zero if a factor is."""
    split = _about_to_overflow(abs_(x))
    root = select(split, e.exp(abs_(x) * 0.5), 1)
    sine, cosine = select(split, copysign(root, x) * 0.5, e.sinh(x)), select(split, root * 0.5, e.cosh(x))
    odd = select(eq(x, 0), _times(of_sinh, x), _times(root, _times(sine, of_sinh)))
    return Pair(odd, _times(root, _times(cosine, of_cosh)))


def _still_infinite(z: Pair, result: Pair) -> Pair:
    """An infinite modulus stays so at an angle that is not a number."""
    return Pair(select(_is_infinite(z.re) & _is_nan(result.re), math.inf, result.re), result.im)


def hyperbolic_sine(z: Pair) -> Pair:
    return _still_infinite(z, _hyperbolic(z.re, e.cos(z.im), e.sin(z.im)))


def hyperbolic_cosine(z: Pair) -> Pair:
    return _still_infinite(z, _swapped(_hyperbolic(z.re, e.sin(z.im), e.cos(z.im))))


def hyperbolic_tangent(z: Pair) -> Pair:
    """Kahan's form, which has no difference of large numbers."""
    tangent, sine = e.tan(z.im), e.sinh(z.re)
    secant2 = 1 + tangent * tangent
    size = 1 + secant2 * sine * sine
    real = select(eq(z.re, 0), z.re, secant2 * e.sqrt(1 + sine * sine) * sine / size)
    near = Pair(real, select(eq(z.im, 0), z.im, tangent / size))
    far = copysign(1, z.re), select(_is_nan(tangent), copysign(0, z.im), 4 * tangent / secant2 * e.exp(-2 * abs_(z.re)))
    saturated = (abs_(z.re) > (10 if z.re.dtype.itemsize == 4 else 20)) & ~_is_nan(tangent)
    return _chosen(saturated | _is_infinite(z.re), far, near)


def _is_huge(z: Pair) -> Value:
    """Whether 1 is lost beside it."""
    limit = 4 / float(np.finfo(z.re.dtype).eps)
    return (abs_(z.re) > limit) | (abs_(z.im) > limit)


def _log_of_twice(z: Pair) -> Value:
    """Of the modulus. Far from 0 it is the size of the imaginary part of `arcsin` and `arccos`."""
    return e.log(e.hypot(*_scaled(z, 0.5))) + math.log(4)


def _roots_around(z: Pair) -> tuple[Pair, Pair]:
    return square_root(Pair(1 - z.re, -z.im)), square_root(Pair(1 + z.re, z.im))


def arc_sine(z: Pair) -> Pair:
    low, high = _roots_around(z)
    real = select(eq(z.re, 0), z.re, e.atan2(z.re, low.re * high.re - low.im * high.im))
    near = Pair(real, e.asinh(low.re * high.im - low.im * high.re))
    return _chosen(_is_huge(z), (e.atan2(z.re, abs_(z.im)), copysign(_log_of_twice(z), z.im)), near)


def arc_cosine(z: Pair) -> Pair:
    low, high = _roots_around(z)
    real = select(eq(z.re, 0), math.pi / 2, 2 * e.atan2(low.re, high.re))
    near = Pair(real, e.asinh(high.re * low.im - high.im * low.re))
    return _chosen(_is_huge(z), (e.atan2(abs_(z.im), z.re), copysign(_log_of_twice(z), -z.im)), near)


def area_cosine(z: Pair) -> Pair:
    angle = arc_cosine(z)
    return Pair(abs_(angle.im), copysign(angle.re, z.im))


def area_tangent(z: Pair) -> Pair:
    a, b = abs_(z.re), z.im
    distance = e.hypot(1 - a, b)
    # Close to the pole the square of the distance would underflow.
    real = select(distance < 1e-9, 0.5 * (math.log(2) - e.log(distance)), 0.25 * e.log1p(4 * (a / distance) / distance))
    real = select(eq(a, 0) | _is_infinite(distance), 0, real)
    angle = select(_is_huge(z) & ~_is_nan(b), copysign(math.pi, b), e.atan2(b, 0.5 * ((1 - a) * (1 + a) - b * b)))
    return Pair(copysign(real, z.re), 0.5 * select(_is_nan(a) & ~_is_infinite(b), a, angle))


# By the name of the elementwise primitive.
RULES: dict[str, Callable[..., Pair]] = {
    "add": lambda x, y: Pair(x.re + y.re, x.im + y.im),
    "sub": lambda x, y: Pair(x.re - y.re, x.im - y.im),
    "neg": lambda z: Pair(-z.re, -z.im),
    "stop_gradient": lambda z: z,
    "mul": multiply,
    "div": divide,
    "pow": power,
    "sqrt": square_root,
    "exp": exponential,
    "exp2": lambda z: exponential(z, e.exp2, math.log(2)),
    "expm1": exponential_minus_one,
    "log": logarithm,
    "log2": lambda z: _scaled(logarithm(z), 1 / math.log(2)),
    "log10": lambda z: _scaled(logarithm(z), 1 / math.log(10)),
    "log1p": logarithm_of_one_plus,
    "sinh": hyperbolic_sine,
    "cosh": hyperbolic_cosine,
    "tanh": hyperbolic_tangent,
    "sin": lambda z: _swapped(hyperbolic_sine(_swapped(z))),
    "cos": lambda z: hyperbolic_cosine(Pair(-z.im, z.re)),
    "tan": lambda z: _swapped(hyperbolic_tangent(_swapped(z))),
    "asin": arc_sine,
    "acos": arc_cosine,
    "atan": lambda z: _swapped(area_tangent(_swapped(z))),
    "asinh": lambda z: _swapped(arc_sine(_swapped(z))),
    "acosh": area_cosine,
    "atanh": area_tangent,
}
