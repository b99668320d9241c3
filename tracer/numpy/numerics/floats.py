"""The less common elementwise functions: the parts of floats, divisors, bits, and tests of closeness."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ConcretizationError, DTypeError, ShapeError
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.composite import composite
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.elementwise import bitcast, cast, eq, ne, select
from cinn.prim.ops.reductions import reduce
from cinn.tracer.core.axes import as_integer
from cinn.tracer.core.frames import concrete, is_known
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import Operand, inexact, promote, result_type
from cinn.tracer.dispatch.entries import Raw, function, ufunc
from cinn.tracer.dispatch.methods import weakened
from cinn.tracer.numpy.basics.creation import asarray
from cinn.tracer.numpy.basics.elementwise import (
    absolute,
    add,
    equal,
    imag,
    isfinite,
    isinf,
    isnan,
    less_equal,
    multiply,
)
from cinn.tracer.numpy.basics.indexing import flat_or_along
from cinn.tracer.numpy.basics.known import require
from cinn.tracer.numpy.basics.reductions import all_


@function("fix")
def fix(x: Value, out: None = None) -> Value:
    return x if x.dtype in dtypes.BITS else e.trunc(x)


@ufunc("modf")
def modf(x: Value) -> tuple[Value, Value]:
    whole = e.trunc(x)
    fraction = select(isinf(x), 0, x - whole)
    return select(eq(fraction, 0), e.stop_gradient(e.copysign(0, x)) + _vanishing(fraction), fraction), whole


def _vanishing(x: Value) -> Value:
    """For an `x` of zero: -0.0, which leaves the sign of any zero alone, with the derivative of `x`."""
    return -(e.stop_gradient(x) - x)


@ufunc("heaviside")
def heaviside(x1: Value, x2: Value) -> Value:
    return select(eq(x1, 0), x2, select(ne(x1, x1), e.stop_gradient(x1), cast(x1 > 0, x1.dtype)))


def _power_of_two(exponent: Value, dtype: dtypes.DType) -> Value:
    """2**exponent in float32 or float64, for an exponent that gives a normal number."""
    info = np.finfo(dtype)
    biased = cast(exponent, np.dtype(f"i{dtype.itemsize}")) + (info.maxexp - 1)
    return bitcast(biased << info.nmant, dtype)


@ufunc("frexp")
def frexp(x: Value) -> tuple[Value, Value]:
    x = widen(x)
    info = np.finfo(x.dtype)
    subnormal = e.abs_(x) < info.smallest_normal
    bits = bitcast(e.stop_gradient(e.abs_(select(subnormal, x * 2.0**info.nmant, x))), np.dtype(f"i{x.dtype.itemsize}"))
    exponent = cast(bits >> info.nmant, dtypes.int32) - (info.maxexp - 2) - cast(subnormal, dtypes.int32) * info.nmant
    exponent = select(isfinite(x) & ne(x, 0), exponent, 0)
    return _scaled(x, -exponent), exponent


@ufunc("ldexp")
def ldexp(x1: Value, x2: Value) -> Value:
    return _scaled(widen(x1), x2)


def _scaled(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent` in three steps, of which only the last can round to a subnormal number that is not zero."""
    info = np.finfo(x.dtype)
    least, greatest = info.minexp, info.maxexp - 1
    down = least + info.nmant + 1
    for _ in range(2):
        step = select(exponent > greatest, greatest, select(exponent < least, down, full_like(exponent, 0)))
        x, exponent = x * _power_of_two(step, x.dtype), exponent - step
    return x * _power_of_two(e.minimum(e.maximum(exponent, least), greatest), x.dtype)


@ufunc("spacing")
def spacing(x: Value) -> Value:
    x = e.stop_gradient(x)
    # NumPy's float16 always steps upwards; its other floats step away from zero.
    towards = full_like(x, math.inf) if x.dtype == dtypes.float16 else select(x < 0, -math.inf, full_like(x, math.inf))
    return select(isinf(x), math.nan, e.nextafter(x, towards) - x)


@composite
def _euclid(a: Value, b: Value) -> Value:
    """Of unsigned numbers. Taking the nearer remainder shrinks them by 1 + √2 a step, so the steps can be counted."""
    steps = math.ceil(8 * a.dtype.itemsize / math.log2(1 + math.sqrt(2))) + 2
    earlier = []
    for number in range(steps):
        earlier += [(a, b)] * (number in (8, 14, 24))
        rest = e.rem(a, b)
        a, b = select(eq(b, 0), a, b), e.minimum(rest, b - rest)
    for found, rest in reversed(earlier):  # A kernel skips the later steps if they change nothing.
        a = select(eq(rest, 0), found, a)
    return a


def _magnitude(x: Value) -> Value:
    return cast(absolute(x), np.dtype(f"u{x.dtype.itemsize}"))


@ufunc("gcd")
def gcd(x1: Value, x2: Value) -> Value:
    return _euclid(_magnitude(x1), _magnitude(x2))


@ufunc("lcm")
def lcm(x1: Value, x2: Value) -> Value:
    a, b = _magnitude(x1), _magnitude(x2)
    return e.quot(a, _euclid(a, b)) * b


@ufunc("bitwise_count")
def bitwise_count(x: Value) -> Value:
    return e.popcount(absolute(x))


@function("sinc")
def sinc(x: Value) -> Value:
    x = inexact(x) if x.dtype in dtypes.BITS else x
    angle = widen(x) * math.pi
    # Near 0 the quotient's derivatives cancel, and the series is exact to rounding.
    near = absolute(angle) < 0.1
    square = select(near, angle, 0) * select(near, angle, 0)
    series = functools.reduce(
        lambda rest, n: 1 - square * (1 / (n * (n + 1))) * rest, (10, 8, 6, 4, 2), full_like(square, 1)
    )
    return cast(select(near, series, e.sin(angle) / select(near, 1, angle)), x.dtype)


@function("nan_to_num")
def nan_to_num(
    x: Raw, copy: bool = True, nan: Value | None = None, posinf: Value | None = None, neginf: Value | None = None
) -> Any:
    def replaced(y: Value) -> Value:
        largest = dtypes.finfo(y.dtype).max
        for found, given, default in (
            (isnan(y), nan, 0),
            (eq(y, math.inf), posinf, largest),
            (eq(y, -math.inf), neginf, -largest),
        ):
            y = select(found, full((), default, y.dtype) if given is None else cast(given, y.dtype), y)
        return y

    value = as_value(x)
    if value.dtype in dtypes.COMPLEX:
        value = e.complex_(replaced(e.real(value)), replaced(e.imag(value)))
    elif value.dtype in dtypes.FLOAT:
        value = replaced(value)
    if copy:
        return value
    array = asarray(x)
    array.write(value, e.ne(value, array.read()))
    return array if array.ndim else value


@function("real_if_close")
def real_if_close(a: Raw, tol: float = 100) -> Any:
    array = asarray(a)
    if array.dtype not in dtypes.COMPLEX:
        return array
    limit = tol * float(np.finfo(array.dtype).eps) if tol > 1 else tol
    close = all_(e.abs_(e.imag(array.read())) < limit)
    if not is_known(close):
        problem = "The dtype of the result of `real_if_close` depends on traced data."
        raise ConcretizationError(problem, advice="Take `.real` if the imaginary part is known to be negligible.")
    return array.real if concrete(close, "") else array


@function("asarray_chkfinite", new=True)
def asarray_chkfinite(a: Raw, dtype: dtypes.DType | None = None, order: str | None = None) -> Any:
    array = asarray(a, dtype, order)
    require(isfinite(array.read()), "The array must not contain infinities or NaNs.")
    return array


@function("iscomplex")
def iscomplex(x: Value) -> Value:
    return ne(imag(x), 0)


@function("isreal")
def isreal(x: Value) -> Value:
    return eq(imag(x), 0)


def _register_infinity_test(name: str, infinity: float) -> None:
    @function(name)
    def is_infinity(x: Value, out: None = None) -> Value:
        if x.dtype in dtypes.COMPLEX:
            raise DTypeError(f"`{name}` is not defined for complex numbers.")
        return eq(x, infinity) if x.dtype in dtypes.FLOAT else full(x.shape, False, dtypes.bool_)


_register_infinity_test("isposinf", math.inf)
_register_infinity_test("isneginf", -math.inf)


@function("isclose")
def isclose(a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False) -> Value:
    if isinstance(b, Value):
        b = cast(b, result_type(b, 1.0))
    x, y = promote(a, b, 1.0)[:2]
    size = absolute(b if isinstance(b, Value) else y)
    close = (less_equal(absolute(x - y), add(atol, multiply(rtol, size))) & isfinite(y)) | eq(x, y)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def _all_as_bool(x: Value) -> Any:
    """These functions give Python's bool."""
    return weakened(wrap(all_(x)))


@function("allclose")
def allclose(a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False) -> Any:
    return _all_as_bool(isclose(a, b, rtol, atol, equal_nan))


@function("array_equal")
def array_equal(a1: Value, a2: Value, equal_nan: bool = False) -> Any:
    if a1.shape != a2.shape:
        return False
    return _all_as_bool(equal(a1, a2) | (isnan(a1) & isnan(a2)) if equal_nan else equal(a1, a2))


@function("array_equiv")
def array_equiv(a1: Value, a2: Value) -> Any:
    if any(1 not in pair and pair[0] != pair[1] for pair in zip(a1.shape[::-1], a2.shape[::-1])):
        return False
    return _all_as_bool(equal(a1, a2))


def _bit_places(shape: tuple[Any, ...], bitorder: str) -> Value:
    if bitorder not in ("big", "little"):
        raise ShapeError("`bitorder` must be 'big' or 'little'.")
    places = cast(iota(shape, len(shape) - 1), dtypes.uint8)
    return 7 - places if bitorder == "big" else places


@function("packbits")
def packbits(a: Value, axis: int | None = None, bitorder: str = "big") -> Value:
    if a.dtype not in dtypes.BITS:
        raise DTypeError(f"`packbits` needs integers or booleans, not {a.dtype}.")
    x, axis = flat_or_along(a if a.ndim else layout.reshape(a, (1,)), axis)
    bits = layout.move_axis(cast(ne(x, 0), dtypes.uint8), axis, -1)
    bits = layout.pad(bits, [*[(0, 0)] * (x.ndim - 1), (0, -bits.shape[-1] % 8)])
    octets = layout.reshape(bits, (*bits.shape[:-1], bits.shape[-1] // 8, 8))
    return layout.move_axis(reduce("or", octets << _bit_places(octets.shape, bitorder), [x.ndim]), -1, axis)


@function("unpackbits")
def unpackbits(a: Value, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Value:
    if a.dtype != dtypes.uint8:
        raise DTypeError(f"`unpackbits` needs uint8, not {a.dtype}.")
    x, axis = flat_or_along(a if a.ndim else layout.reshape(a, (1,)), axis)
    x = layout.move_axis(x, axis, -1)
    shape, total = (*x.shape, 8), 8 * x.shape[-1]
    bits = (layout.broadcast(x, shape, range(x.ndim)) >> _bit_places(shape, bitorder)) & 1
    count = total if count is None else as_integer(count, "`count`")
    if (count := count + total * (count < 0)) < 0:
        raise ShapeError("`unpackbits` cannot drop more bits than there are.")
    bits = layout.pad(
        layout.reshape(bits, (*x.shape[:-1], total)), [*[(0, 0)] * (x.ndim - 1), (0, max(count - total, 0))]
    )
    return layout.move_axis(layout.slice_axis(bits, x.ndim - 1, 0, count), -1, axis)
