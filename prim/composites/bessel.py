"""The modified Bessel functions of the first kind, of orders 0 and 1. They take float32 or float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest

from cinn.prim.composites.arithmetic import sign
from cinn.prim.composites.composite import composite
from cinn.prim.composites.normal import polynomial
from cinn.prim.composites.special_coefficients import BESSEL_I
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import eq, select


@composite
def bessel_i(x: Value, *, order: int, scaled: bool) -> Value:
    """If `scaled`, times `exp(-abs(x))`."""
    size = e.abs_(x)
    far = size > 8
    pairs = list(zip_longest(*(terms[::-1] for terms in BESSEL_I[x.dtype.itemsize][order]), fillvalue=0.0))
    t = select(far, 16 / size - 1, (1.5 * size - 2) / (size + 2))
    result = polynomial(t, [select(far, high, full_like(x, low)) for low, high in reversed(pairs)]) / e.sqrt(1 + size)
    if order:
        result = result * select(eq(size, math.inf), e.copysign(1, x), x / (1 + size))
    if scaled:
        return result if order else select(eq(x, 0), 1, result)
    root = e.exp(0.5 * size)  # The whole exponential overflows before the result does.
    return root * result * root if order else select(eq(x, 0), 1, root * result * root)


@bessel_i.tangent
def _(tangents: Sequence[Value], y: Value, x: Value, *, order: int, scaled: bool) -> Value:
    slope = bessel_i(x, order=1 - order, scaled=scaled)
    if order:
        slope = slope - first_order_over_x(y, x, 1, e.exp(-sign(x) * x) if scaled else full_like(x, 1))
    return tangents[0] * (slope - sign(x) * y if scaled else slope)


def first_order_over_x(y: Value, x: Value, kind: int, factor: Value) -> Value:
    """`y / x`, where `y` is `factor` times I1, or J1 if `kind` is -1. Near 0 a series keeps its derivatives right."""
    near = e.abs_(x) < 0.1
    small = select(near, x, 0)
    terms = [0.5 / (math.factorial(k) * math.factorial(k + 1)) for k in range(5, -1, -1)]
    return select(near, factor * polynomial(small * small * (kind / 4), terms), y / select(near, 1, x))
