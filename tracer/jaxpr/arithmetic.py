"""The rules of JAX's elementwise primitives. Where XLA and NumPy differ, they do as XLA does."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import COMPLEX, DType
from cinn.prim.composites import arithmetic, bitwise, gamma, neural, normal
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.bessel import bessel_i
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.prim.ops.literals import uniform_value
from cinn.prim.ops.reductions import reduce
from cinn.prim.routines.fourier import conjugate, scaled
from cinn.prim.routines.special import special
from cinn.tracer.jaxpr.table import Equation, rule


def _is_before(x: Value, y: Value) -> Value:
    """Complex numbers are ordered by their real parts, and then by the others."""
    if x.dtype not in COMPLEX:
        return x < y
    return select(eq(e.real(x), e.real(y)), e.imag(x) < e.imag(y), e.real(x) < e.real(y))


def maximum(x: Value, y: Value) -> Value:
    return e.maximum(x, y) if x.dtype in dtypes.REAL else select(_is_before(y, x), x, y)


def minimum(x: Value, y: Value) -> Value:
    return e.minimum(x, y) if x.dtype in dtypes.REAL else select(_is_before(x, y), x, y)


def _abs(x: Value) -> Value:
    return e.hypot(e.real(x), e.imag(x)) if x.dtype in COMPLEX else e.abs_(x)


def _sign(x: Value) -> Value:
    if x.dtype in COMPLEX:
        return select(eq(x, 0), x, scaled(x, 1 / _abs(x)))
    return select(eq(x, 0), x, arithmetic.sign(x))


def _div(x: Value, y: Value) -> Value:
    return select(eq(y, 0), ~full((), 0, x.dtype), e.quot(x, y)) if x.dtype in dtypes.INTEGER else x / y


def _rem(x: Value, y: Value) -> Value:
    return select(eq(y, 0), x, e.rem(x, y)) if x.dtype in dtypes.INTEGER else e.rem(x, y)


def _total_order(x: Value) -> Value:
    """Integers that are ordered as the floats' bits are, from the negative NaNs to the positive ones."""
    if x.dtype not in dtypes.FLOAT:
        return x
    bits = e.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))
    return select(bits < 0, bits ^ int(np.iinfo(bits.dtype).max), bits)


def _zeta(x: Value, q: Value) -> Value:
    shape = layout.broadcast_shapes(x.shape, q.shape)
    return special("_zeta", x, layout.broadcast_to(q, shape))


def _polygamma(order: Value, x: Value) -> Value:
    x, known = layout.broadcast_to(x, layout.broadcast_shapes(order.shape, x.shape)), uniform_value(order)
    if known is not None and known >= 0 and known == int(known):
        return gamma.polygamma(x, n=int(known)) if known else gamma.digamma(x)
    signed = select(eq(e.rem(order, 2), 0), -e.exp(e.lgamma(order + 1)), e.exp(e.lgamma(order + 1)))
    is_whole = (order >= 0) & eq(e.floor(order), order)
    return select(is_whole, select(eq(order, 0), gamma.digamma(x), signed * _zeta(order + 1, x)), math.nan)


def converted(x: Value, dtype: DType) -> Value:
    """A float that does not fit an integer dtype saturates, and NaN becomes 0."""
    if dtype not in dtypes.INTEGER or x.dtype not in dtypes.INEXACT:
        return cast(x, dtype)
    x, (least, greatest) = widen(cast(x, dtypes.real_part(x.dtype))), dtypes.limits(dtype)
    is_high = x >= float(greatest + 1)
    inside = cast(select(is_high | ne(x, x), 0, e.maximum(x, float(least))), dtype)
    return select(is_high, greatest, inside)


_SAME_NAME = "add sub neg and or xor not floor ceil sqrt cbrt exp exp2 expm1 log log2 log1p nextafter real imag complex"
_SAME_NAME += " sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc lgamma fma"
_PLAIN: dict[str, Callable[..., Value]] = {
    **{name: e.ELEMENTWISE[name] for name in _SAME_NAME.split()},
    "abs": _abs,
    "add_any": lambda x, y: x | y if x.dtype == dtypes.bool_ else x + y,
    "atan2": e.atan2,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "clz": bitwise.leading_zeros,
    "conj": conjugate,
    "div": _div,
    "eq_to": lambda x, y: eq(_total_order(x), _total_order(y)),
    "fmuladd": lambda x, y, z: x * y + z,
    "ge": operator.ge,
    "gt": operator.gt,
    "is_finite": lambda x: e.abs_(x) < math.inf,
    "le": operator.le,
    "le_to": lambda x, y: _total_order(x) <= _total_order(y),
    "lt": operator.lt,
    "lt_to": lambda x, y: _total_order(x) < _total_order(y),
    "max": maximum,
    "min": minimum,
    "mulhi": bitwise.high_product,
    "population_count": e.popcount,
    "pow": lambda x, y: e.pow_(x, cast(y, x.dtype)),
    "rem": _rem,
    "shift_left": e.shl,
    "shift_right_arithmetic": functools.partial(bitwise.shift_right, keeps_sign=True),
    "shift_right_logical": functools.partial(bitwise.shift_right, keeps_sign=False),
    "sign": _sign,
    "square": lambda x: x * x,
}
_FORMULAS: dict[str, Callable[..., Value]] = {  # Half precision is widened for these.
    "bessel_i0e": functools.partial(bessel_i, order=0, scaled=True),
    "bessel_i1e": functools.partial(bessel_i, order=1, scaled=True),
    "digamma": gamma.digamma,
    "erf_inv": normal.erfinv,
    "logistic": lambda x: 1 / (1 + e.exp(-x)) if x.dtype in COMPLEX else neural.sigmoid(x),
    "polygamma": _polygamma,
    "rsqrt": arithmetic.rsqrt,
    "zeta": _zeta,
}


@rule(*_PLAIN)
def _plain(q: Equation, *inputs: Value) -> Value:
    return cast(_PLAIN[q.eqn.primitive.name](*inputs), q.dtype)


@rule(*_FORMULAS)
def _formula(q: Equation, *inputs: Value) -> Value:
    return cast(_FORMULAS[q.eqn.primitive.name](*map(widen, inputs)), q.dtype)


@rule("mul")
def _mul(q: Equation, x: Value, y: Value) -> Value:
    return x & y if q.dtype == dtypes.bool_ else cast(x, q.dtype) * cast(y, q.dtype)


@rule("eq", "ne")
def _compare(q: Equation, x: Value, y: Value) -> Value:
    """Two random keys are equal if all their words are."""
    compare, op = (eq, "and") if q.eqn.primitive.name == "eq" else (ne, "or")
    each = compare(x, y)
    return reduce(op, each, [each.ndim - 1]) if each.ndim > len(q.shape) else each


@rule("integer_pow")
def _integer_pow(q: Equation, x: Value) -> Value:
    return arithmetic.integer_power(x, exponent=q.params["y"])


@rule("round")
def _round(q: Equation, x: Value) -> Value:
    return e.rint(x) if q.params["rounding_method"] else arithmetic.round_away(x)


@rule("convert_element_type")
def _convert(q: Equation, x: Value) -> Value:
    return converted(x, q.dtype)


@rule("bitcast_convert_type")
def _bitcast(q: Equation, x: Value) -> Value:
    return x if x.dtype == q.dtype else bitwise.reinterpret(x, q.dtype)


@rule("reduce_precision")
def _reduce_precision(q: Equation, x: Value) -> Value:
    return bitwise.with_fewer_bits(x, q.params["exponent_bits"], q.params["mantissa_bits"])


@rule("select_n", moves_elements=True)
def _select_n(q: Equation, which: Value, *cases: Value) -> Value:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = select(which if which.dtype == dtypes.bool_ else which >= number, case, result)
    return result
