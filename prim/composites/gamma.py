"""The derivatives and the differences of the logarithm of the gamma function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.composites.arithmetic import integer_power, widen
from cinn.prim.composites.composite import composite
from cinn.prim.composites.normal import polynomial
from cinn.prim.core.ir import Tangent, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.elementwise import cast, eq, select

# Bernoulli's numbers, by their index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}


def _series(x: Value, weight: Callable[[int], float]) -> Value:
    """The sum over even `k` of `bernoulli(k) * weight(k) / x**(k - 2)`."""
    indices = list(_BERNOULLI)[: 4 if x.dtype == dtypes.float32 else None]
    return polynomial(1 / (x * x), [_BERNOULLI[k] * weight(k) for k in reversed(indices)])


def _shift(x: Value) -> int:
    """How far up an argument must move for those series to converge."""
    return 5 if x.dtype == dtypes.float32 else 10


def _cotangent(x: Value) -> Value:
    """Of pi times `x`."""
    rest = x - e.rint(x)
    return e.copysign(1, rest) * e.sin(math.pi * (0.5 - e.abs_(rest))) / e.sin(math.pi * e.abs_(rest))


@composite
def digamma(x: Value) -> Value:
    wide = widen(x)
    z = select(wide < 0, 1 - wide, wide)
    far = z + _shift(z)
    result = e.log(far) - 0.5 / far - _series(far, lambda k: 1 / k) / (far * far)
    for step in reversed(range(_shift(z))):
        result = result - 1 / (z + step if step else z)
    reflected = select(eq(wide, e.floor(wide)), math.nan, result - math.pi * _cotangent(wide))
    return cast(select(wide < 0, reflected, result), x.dtype)


@digamma.tangent
def _(tangents: Sequence[Value], result: Value, x: Value) -> Value:
    return tangents[0] * polygamma(x, n=1)


@composite
def polygamma(x: Value, *, n: int) -> Value:
    """The `n`th derivative of digamma, from the first on, by Euler and Maclaurin's formula."""
    wide = widen(x)
    z, shift = select(wide < 0, 1 - wide, wide), _shift(wide) + n
    far = z + shift
    tail = _series(far, lambda k: math.factorial(k + n - 1) / math.factorial(k) / math.factorial(n)) / (far * far)
    total = integer_power(1 / far, exponent=n) * (1 / n + 0.5 / far + tail)
    for step in reversed(range(shift)):
        total = total + integer_power(1 / (z + step), exponent=n + 1)
    result = total * float((-1) ** (n + 1) * math.factorial(n))
    slope = np.polynomial.Polynomial([0, 1])  # Each derivative of a cotangent is a polynomial in it.
    for _ in range(n):
        slope = slope.deriv() * [-math.pi, 0, -math.pi]
    reflected = (-1) ** n * result - math.pi * polynomial(_cotangent(wide), slope.coef[::-1].tolist())
    reflected = select(eq(wide, e.floor(wide)), (-1) ** (n + 1) * math.inf, reflected)
    return cast(select(wide < 0, reflected, result), x.dtype)


@polygamma.tangent
def _(tangents: Sequence[Value], result: Value, x: Value, *, n: int) -> Value:
    return tangents[0] * polygamma(x, n=n + 1)


def _stirling_rest(x: Value) -> Value:
    return _series(x, lambda k: 1 / (k * (k - 1))) / x


@composite
def log_beta(a: Value, b: Value) -> Value:
    """Where an argument is large, the difference of two logarithms of gamma is taken inside Stirling's series."""
    small, large = e.minimum(a, b), e.maximum(a, b)
    pole = ((a <= 0) & eq(a, e.floor(a))) | ((b <= 0) & eq(b, e.floor(b)))
    # The pole of the sum can take it away.
    cancels = pole & (large > 0) & eq(large, e.floor(large)) & (a + b <= 0) & (small > -math.inf)
    small = select(cancels, 1 - (a + b), small)
    small, large, total = e.minimum(small, large), e.maximum(small, large), small + large
    rest = _stirling_rest(large) - _stirling_rest(total)
    difference = small - (large - 0.5) * e.log1p(small / large) - small * e.log(total) + rest
    apart = (large >= 10) & (total >= 10) & (large < math.inf)
    result = e.lgamma(small) + select(apart, difference, e.lgamma(large) - e.lgamma(total))
    result = select(eq(large, math.inf), e.lgamma(small) - small * large, result)
    return select(pole & ~cancels, math.inf, result)


@log_beta.tangent
def _(tangents: Sequence[Tangent], result: Value, a: Value, b: Value) -> Value:
    terms = [t * (digamma(x) - digamma(a + b)) for t, x in zip(tangents, (a, b)) if t is not None]
    return sum(terms[1:], terms[0])
