"""Arithmetic, comparisons, logic and the elementary functions."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites import arithmetic
from cinn.prim.composites.arithmetic import integer_power, widen
from cinn.prim.composites.lengths import square_of_length
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.checks import require
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.prim.ops.literals import uniform_value
from cinn.tracer.core.promotion import Operand, convert, inexact, kind_of, promote, result_type
from cinn.tracer.core.scalars import PythonScalar, Weak, computed
from cinn.tracer.dispatch.entries import TABLE, Raw, function, ufunc

# Larger powers by products would be more than 4 ulp off.
_LONGEST_PRODUCT = 8
_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."

_SAME_AS_PRIMITIVE = {
    **{"subtract": e.sub, "divide true_divide": e.div, "negative": e.neg, "fmod": e.rem, "fabs": e.abs_},
    **{"bitwise_and": e.and_, "bitwise_or": e.or_, "bitwise_xor": e.xor, "invert bitwise_not bitwise_invert": e.not_},
    **{"left_shift bitwise_left_shift": e.shl, "right_shift bitwise_right_shift": e.shr},
    **{"arcsin asin": e.asin, "arccos acos": e.acos, "arctan atan": e.atan, "arctan2 atan2": e.atan2},
    **{"arcsinh asinh": e.asinh, "arccosh acosh": e.acosh, "arctanh atanh": e.atanh},
    **{p.name: p for p in (e.sqrt, e.cbrt, e.exp, e.exp2, e.expm1, e.log, e.log2, e.log10, e.log1p)},
    **{p.name: p for p in (e.sin, e.cos, e.tan, e.sinh, e.cosh, e.tanh, e.copysign, e.nextafter)},
}
for _names, _primitive in _SAME_AS_PRIMITIVE.items():
    ufunc(*_names.split())(_primitive.bind)


def _by_parts(primitive: e.Elementwise, x: Value) -> Value:
    return e.complex_(primitive(e.real(x)), primitive(e.imag(x))) if x.dtype in dtypes.COMPLEX else primitive(x)


@ufunc("add")
def add(x: Value, y: Value) -> Value:
    return (e.or_ if x.dtype == dtypes.bool_ else e.add).bind(x, y)


@ufunc("multiply")
def multiply(x: Value, y: Value) -> Value:
    if x is y and (smooth := square_of_length(x)) is not None:
        return smooth
    return (e.and_ if x.dtype == dtypes.bool_ else e.mul).bind(x, y)


@ufunc("positive")
def positive(x: Value) -> Value:
    return x


@ufunc("absolute", "abs")
def absolute(x: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return e.hypot(e.real(x), e.imag(x))
    return x if x.dtype == dtypes.bool_ or x.dtype in dtypes.UNSIGNED else e.abs_(x)


@ufunc("conjugate", "conj")
def conjugate(x: Value) -> Value:
    return e.complex_(e.real(x), -e.imag(x)) if x.dtype in dtypes.COMPLEX else x


def _part_of_number(number: Operand, name: str) -> Operand:
    """The parts of a Python number are Python numbers."""
    if isinstance(number, PythonScalar):
        return computed(operator.attrgetter(name), [number])
    if isinstance(number, Weak):
        return Weak((real if name == "real" else imag)(number.value))
    return getattr(number, name)


@function("real", view=True)
def real(val: Operand) -> Any:
    if not isinstance(val, Value):
        return _part_of_number(val, "real")
    return e.real(val) if val.dtype in dtypes.COMPLEX else val


@function("imag", view=True)
def imag(val: Operand) -> Any:
    if not isinstance(val, Value):
        return _part_of_number(val, "imag")
    return e.imag(val) if val.dtype in dtypes.COMPLEX else full_like(val, 0)


@function("angle")
def angle(z: Value, deg: bool = False) -> Value:
    parts = (e.imag(z), e.real(z)) if z.dtype in dtypes.COMPLEX else (0, z)
    radians: Value = TABLE["arctan2"].on_values(*parts)  # type: ignore[attr-defined]
    return radians * (180 / math.pi) if deg else radians


@ufunc("sign")
def sign(x: Value) -> Value:
    if x.dtype not in dtypes.COMPLEX:
        return arithmetic.sign(x)
    modulus = absolute(x)
    divisor = select(eq(modulus, 0), 1, modulus)
    parts = e.real(x), e.imag(x)
    infinite = [eq(e.abs_(part), math.inf) for part in parts]
    alone = infinite[0] ^ infinite[1]  # One infinite part decides the direction.
    limits = [select(flag, e.copysign(1, part), 0) for flag, part in zip(infinite, parts)]
    return e.complex_(*(select(alone, limit, part / divisor) for limit, part in zip(limits, parts)))


@ufunc("square")
def square(x: Value) -> Value:
    smooth = square_of_length(x)
    return integer_power(x, exponent=2) if smooth is None else smooth


@ufunc("reciprocal")
def reciprocal(x: Value) -> Value:
    if x.dtype in dtypes.INTEGER:  # NumPy divides floats, which shows at 0.
        return cast(1 / cast(x, dtypes.float64), x.dtype)
    return integer_power(x, exponent=-1) if x.dtype in dtypes.COMPLEX else 1 / x


def _with_known_exponent(x: Operand, y: Operand) -> tuple[Operand, Operand]:
    """An eager trace loses nothing by knowing a small exponent, and its derivatives stay finite at 0."""
    small = isinstance(y, PythonScalar) and y.trace.eager and y.number in range(_LONGEST_PRODUCT + 1)
    return x, y.number if small else y


@ufunc("power", "pow", prepare=_with_known_exponent)
def power(x: Value, y: Value) -> Value:
    exponent = uniform_value(y)
    if exponent is None and x.dtype in dtypes.SIGNED:
        require(y >= 0, _NEGATIVE_POWER)
    if exponent is None or (x.dtype in dtypes.COMPLEX and exponent.imag):
        return e.pow_(x, y)
    if x.dtype in dtypes.INTEGER:
        if exponent < 0:
            raise ShapeError(_NEGATIVE_POWER)
        return integer_power(x, exponent=int(exponent))
    number = float(exponent.real)
    if number == 2 and (smooth := square_of_length(x)) is not None:
        return smooth
    if number.is_integer() and -_LONGEST_PRODUCT // 2 <= number <= _LONGEST_PRODUCT:
        return integer_power(x, exponent=int(number))
    return e.sqrt(x) if number == 0.5 else e.pow_(x, y)


ufunc("float_power")(power)
floor_divide = ufunc("floor_divide")(arithmetic.floor_divide)
remainder = ufunc("remainder", "mod")(arithmetic.remainder)
ufunc("divmod")(lambda x, y: (arithmetic.floor_divide(x, y), arithmetic.remainder(x, y)))
ufunc("hypot")(arithmetic.hypot)
ufunc("logaddexp")(arithmetic.log_add_exp)
ufunc("logaddexp2")(lambda x, y: arithmetic.log_add_exp(x, y, base=2))
ufunc("signbit")(arithmetic.signbit)
ufunc("deg2rad", "radians")(lambda x: widen(x) * (math.pi / 180))
ufunc("rad2deg", "degrees")(lambda x: widen(x) * (180 / math.pi))

for _primitive in (e.floor, e.ceil, e.trunc, e.rint):
    ufunc(_primitive.name)(lambda x, rounding=_primitive: _by_parts(rounding, x) if x.dtype in dtypes.INEXACT else x)


@function("round", "around")
def round_(a: Value, decimals: int = 0, out: None = None) -> Value:
    if a.dtype in dtypes.COMPLEX:
        return e.complex_(round_(e.real(a), decimals), round_(e.imag(a), decimals))
    if a.dtype in dtypes.INTEGER:
        return a if decimals >= 0 else cast(round_(cast(a, dtypes.float64), decimals), a.dtype)
    if a.dtype == dtypes.bool_:
        return cast(a, dtypes.float16)
    scale = 10.0 ** abs(decimals)
    return e.rint(a * scale) / scale if decimals >= 0 else e.rint(a / scale) * scale


@ufunc("maximum")
def maximum(x: Value, y: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return select(ne(x, x) | (greater_equal(x, y) & eq(y, y)), x, y)
    return x | y if x.dtype == dtypes.bool_ else e.maximum(x, y)


@ufunc("minimum")
def minimum(x: Value, y: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return select(ne(x, x) | (less_equal(x, y) & eq(y, y)), x, y)
    return x & y if x.dtype == dtypes.bool_ else e.minimum(x, y)


@function("clip", "ndarray.clip")
def clip(
    a: Value,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
    out: None = None,
    *,
    min: Operand | None = None,
    max: Operand | None = None,
) -> Value:
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ShapeError("`clip` takes `a_min` and `a_max`, or `min` and `max`, but not both.")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if a.dtype in dtypes.INTEGER:  # A Python int beyond the dtype's range is no bound at all.
        least, greatest = dtypes.limits(a.dtype)
        low = None if type(low) is int and low <= least else low
        high = None if type(high) is int and high >= greatest else high
        if isinstance(low, PythonScalar) and low.python_type is int:
            low = computed(builtins.max, [low, least])
        if isinstance(high, PythonScalar) and high.python_type is int:
            high = computed(builtins.min, [high, greatest])
    a = cast(a, result_type(a, *(bound for bound in (low, high) if bound is not None)))
    if low is None or high is None or a.dtype not in dtypes.REAL:
        raised = a if low is None else maximum(a, low)
        return raised if high is None else minimum(raised, high)
    return arithmetic.clip(*promote(a, low, high))


@function("where", new=True)
def where(
    condition: Value,
    x: Operand | None = None,
    y: Operand | None = None,
    *,
    size: int | None = None,
    fill_value: Raw = None,
) -> Any:
    if x is None and y is None:
        return TABLE["nonzero"].implementation(condition, size=size, fill_value=fill_value)
    if size is not None or fill_value is not None:
        raise ShapeError("`size` and `fill_value` are for `where` with one argument.")
    if x is None or y is None:
        raise ShapeError("`where` needs both `x` and `y`, or neither.")
    return select(cast(condition, dtypes.bool_), *promote(x, y))


def _words_beyond(number: int) -> int:
    """0 for an int64 and 1 for a larger uint64. Ints that are neither give -1 or 2."""
    return -1 if number < -(2**63) else 0 if number < 2**63 else 1 if number < 2**64 else 2


def _comparable(x: Operand, y: Operand) -> tuple[Operand, Operand]:
    """An integer array can be compared with any Python int, even one that its dtype cannot hold."""
    for array, number in ((x, y), (y, x)):
        if isinstance(array, Value) and array.dtype in dtypes.INTEGER and kind_of(number) is int:
            if isinstance(number, PythonScalar):
                beyond = computed(_words_beyond, [number]).specialise()
                number = number.to((dtypes.int64, dtypes.uint64)[beyond]) if beyond in (0, 1) else beyond * 2**64
            least, greatest = dtypes.limits(array.dtype)
            if isinstance(number, Weak | Value):
                number = convert(number)
            elif not least <= number <= greatest:
                array, number = full_like(cast(array, dtypes.int8), 0), 1 if number > 0 else -1
            return (array, number) if isinstance(x, Value) else (number, array)
    return x, y


def _comparison(name: str, compare: Callable[[Value, Value], Value], on_parts: Any = None) -> Callable[..., Any]:
    def rule(x: Value, y: Value) -> Value:
        if x.dtype != y.dtype:  # int64 against uint64, which no dtype holds both of
            signed = x if x.dtype == dtypes.int64 else y
            below = bool(getattr(np, name)(*((-1, 0) if signed is x else (0, -1))))
            return select(signed < 0, below, compare(cast(x, dtypes.uint64), cast(y, dtypes.uint64)))
        if x.dtype in dtypes.COMPLEX and on_parts:
            by_real_parts = on_parts(e.real(x), e.real(y)) & eq(x, x) & eq(y, y)
            return select(eq(e.real(x), e.real(y)), compare(e.imag(x), e.imag(y)), by_real_parts)
        return compare(x, y)

    return ufunc(name, prepare=_comparable)(rule)


equal, not_equal = _comparison("equal", eq), _comparison("not_equal", ne)
less, less_equal = _comparison("less", e.lt, e.lt), _comparison("less_equal", e.le, e.lt)
greater = _comparison("greater", Value.__gt__, Value.__gt__)
greater_equal = _comparison("greater_equal", Value.__ge__, Value.__gt__)
ufunc("fmax")(lambda x, y: select(greater(x, y) | ne(y, y), x, y))
ufunc("fmin")(lambda x, y: select(less(x, y) | ne(y, y), x, y))


def _truths(*operands: Operand) -> list[Value]:
    return [cast(convert(x), dtypes.bool_) for x in operands]


for _name, _primitive in {"and": e.and_, "or": e.or_, "xor": e.xor, "not": e.not_}.items():
    ufunc(f"logical_{_name}", prepare=_truths)(_primitive.bind)


@ufunc("isnan")
def isnan(x: Value) -> Value:
    return ne(x, x)


@ufunc("isinf")
def isinf(x: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return isinf(e.real(x)) | isinf(e.imag(x))
    return eq(e.abs_(x), math.inf) if x.dtype in dtypes.FLOAT else full_like(eq(x, x), False)


@ufunc("isfinite")
def isfinite(x: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return isfinite(e.real(x)) & isfinite(e.imag(x))
    return e.abs_(x) < math.inf if x.dtype in dtypes.FLOAT else full_like(eq(x, x), True)


def floats(*operands: Operand) -> list[Value]:
    """Real floats of one shape, in at least single precision."""
    values = [widen(inexact(x)) for x in promote(*operands)]
    if values[0].dtype in dtypes.COMPLEX:
        raise DTypeError("This special function is not defined for complex numbers.")
    return [layout.broadcast_to(x, layout.broadcast_shapes(*(y.shape for y in values))) for x in values]
