"""The derivatives of the elementwise primitives that are written with composites."""

from cinn.prim.composites.arithmetic import integer_power, one_minus_square, rsqrt
from cinn.prim.composites.gamma import digamma
from cinn.prim.ops import elementwise as e

e.cbrt.partials = (lambda t, x, y: t * (integer_power(y, exponent=-2) / 3),)
e.atanh.partials = (lambda t, x, y: t / one_minus_square(x),)
e.lgamma.partials = (lambda t, x, y: t * digamma(x),)

# Where `rsqrt` is infinite so is its derivative. That of `1 / sqrt(x)` would be NaN.
e.asin.partials = (lambda t, x, y: t * rsqrt(one_minus_square(x)),)
e.acos.partials = (lambda t, x, y: t * -rsqrt(one_minus_square(x)),)
e.acosh.partials = (lambda t, x, y: t * (rsqrt(x - 1) * rsqrt(x + 1)),)
