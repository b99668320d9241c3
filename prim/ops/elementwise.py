"""The elementwise primitives. Their inputs have one shape and, apart from `select`'s condition, one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import ALL, BITS, COMPLEX, FLOAT, INEXACT, INTEGER, NUMBER, REAL, DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import OPERATORS, ArrayType, Operand, Primitive, Tangent, Value
from cinn.prim.ops.constants import full, full_like
from cinn.prim.ops.layout import BROADCAST, all_batched, broadcast_shapes, broadcast_to, same_dtype
from cinn.prim.ops.literals import FULL, instantiate, refilled, uniform_value
from cinn.prim.symbolic.sizes import Dim, structural

Rule = Callable[..., Any]
ELEMENTWISE: dict[str, Elementwise] = {}


class Elementwise(Primitive):
    """`partials` has a rule `(tangent, *inputs, result)` for each input, or None where the derivative is zero.
    The partials that are written with composites are in `composites.partials`.

    `transposes` has a rule `(cotangent, *inputs)` for each input in which the primitive is linear.
    `shortcut(*inputs)` may give a simpler value with the same bits.
    """

    def __init__(
        self,
        name: str,
        function: Rule,
        accepts: dtypes.Family,
        *partials: Rule | None,
        gives: Callable[[DType], DType] | None = None,
        transposes: Sequence[Rule | None] = (),
        shortcut: Rule | None = None,
    ) -> None:
        self.name, self.function, self.accepts, self.partials = name, function, accepts, partials
        self.gives, self.transposes, self.shortcut = gives, transposes, shortcut
        ELEMENTWISE[name] = self

    def __call__(self, *operands: Operand) -> Value:
        """Applies the primitive. Python scalars take the Values' dtype, and shapes broadcast as in NumPy."""
        return self.bind(*_aligned(operands))

    def infer(self, *inputs: ArrayType) -> ArrayType:
        first = inputs[0]
        if inputs.count(first) < len(inputs):
            same_dtype(self, *inputs)
            raise ShapeError(f"`{self}` needs one shape, but got {', '.join(map(str, inputs))}.")
        if first.dtype not in self.accepts:
            raise DTypeError(f"`{self}` is not defined for {first.dtype}.")
        return ArrayType(first.shape, self.gives(first.dtype)) if self.gives else first

    def evaluate(self, *arrays: Any) -> Any:
        dtype = arrays[0].dtype
        if dtype in dtypes.HALF and self.name != "nextafter":
            arrays = tuple(array.astype(np.float32) for array in arrays)
        return self.function(*arrays).astype(self.gives(dtype) if self.gives else dtype, copy=False)

    def fold(self, *inputs: Value, **params: Any) -> Value | None:
        shape = inputs[0].shape
        varying = [x for x in inputs if x.node is None or x.node.primitive is not FULL]
        if not varying:
            numbers = [uniform_value(x) for x in inputs]
            with np.errstate(all="ignore"):
                result = self.evaluate(*(np.array([number]) for number in numbers), **params)
            return full(shape, result[0], result.dtype)
        if self.shortcut and (simpler := self.shortcut(*inputs, **params)) is not None:
            return simpler
        # Working before a broadcast is cheaper, and so is the transpose, which then sums first.
        if not varying[0].made_by(BROADCAST):
            return None
        sources = [node for x in varying if (node := x.made_by(BROADCAST))]
        if len(sources) == len(varying) and all(node.params == sources[0].params for node in sources):
            small = sources[0].inputs[0].shape
            operands: list[Any] = [
                node.inputs[0] if (node := x.made_by(BROADCAST)) else refilled(x, small) for x in inputs
            ]
            return BROADCAST.bind(self.bind(*operands, **params), **sources[0].params)
        return None

    def tangent(self, tangents: Sequence[Tangent], result: Value, *inputs: Value) -> Tangent:
        if not self.partials:
            return super().tangent()
        terms = [rule(t, *inputs, result) for rule, t in zip(self.partials, tangents) if rule and t is not None]
        return reduce(add, terms) if terms else None

    def transpose(self, cotangent: Value, linear: Sequence[bool], *inputs: Value) -> Sequence[Tangent]:
        rules = [rule if flag else None for rule, flag in zip(self.transposes, linear)]
        if sum(map(bool, rules)) != sum(linear) or (self.name == "mul" and all(linear)):
            return super().transpose()
        return [rule(cotangent, *inputs) if rule else None for rule in rules]

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, **params: Any) -> Value:
        return self.bind(*all_batched(size, batched, inputs), **params)


@structural
def _aligned(operands: Sequence[Operand]) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)]
    shape, dtype = values[0].shape, values[0].dtype
    if any(x.shape != shape for x in values):
        shape = broadcast_shapes(*(x.shape for x in values))
    return [broadcast_to(x, shape) if isinstance(x, Value) else full(shape, x, dtype) for x in operands]


class Select(Elementwise):
    def __call__(self, *operands: Operand) -> Value:
        """`select(condition, x, y)`, where `x` or `y` is a Value."""
        condition, choices = operands[0], _aligned(operands[1:])
        assert isinstance(condition, Value)
        return self.bind(*_aligned([condition, *choices]))

    def infer(self, *inputs: ArrayType) -> ArrayType:
        if inputs[0] != ArrayType(inputs[1].shape, dtypes.bool_):
            raise DTypeError(f"`select` between arrays of type {inputs[1]} cannot take the condition {inputs[0]}.")
        return super().infer(*inputs[1:])

    def evaluate(self, *arrays: Any) -> Any:
        return np.where(*arrays)

    def tangent(self, tangents: Sequence[Tangent], result: Value, *inputs: Value) -> Value:
        return self(inputs[0], instantiate(tangents[1], result), instantiate(tangents[2], result))


class Convert(Elementwise):
    """A primitive whose param `dtype` is the dtype of its result."""

    def infer(self, x: ArrayType, dtype: DType) -> ArrayType:  # type: ignore[override]
        resized = self.name == "bitcast" and (dtype.itemsize != x.dtype.itemsize or dtype not in REAL)
        if resized or dtype not in ALL or x.dtype not in self.accepts or (dtype in COMPLEX) != (x.dtype in COMPLEX):
            raise DTypeError(f"Cannot {self} {x.dtype} to {dtype}.")
        return ArrayType(x.shape, dtype)

    def evaluate(self, x: Any, dtype: DType) -> Any:
        return self.function(x, dtype)

    def tangent(self, tangents: Sequence[Any], result: Value, x: Value, dtype: DType) -> Tangent:  # type: ignore[override]
        return cast(tangents[0], dtype) if self.name == "cast" and dtype in INEXACT else None

    def transpose(self, cotangent: Value, linear: Any, x: Value, dtype: DType) -> list[Tangent]:  # type: ignore[override]
        return [cast(cotangent, x.dtype)]


def _is(x: Value, number: float) -> bool:
    """Whether `x` is known to be `number` everywhere, the sign of a float's zero included."""
    found = uniform_value(x)
    if found is None or x.dtype in COMPLEX or found != number:
        return False
    return x.dtype not in FLOAT or math.copysign(1, found) == math.copysign(1, number)


def _plus_nothing(x: Value, y: Value) -> Value | None:
    return x if _is(y, -0.0) else y if _is(x, -0.0) else None


def _times_one(x: Value, y: Value) -> Value | None:
    return x if _is(y, 1) else y if _is(x, 1) else None


def _over_power_of_two(x: Value, y: Value) -> Value | None:
    divisor = uniform_value(y)
    if divisor is None or x.dtype not in FLOAT:
        return None
    mantissa, exponent = math.frexp(float(divisor))
    reach = 14 if x.dtype == dtypes.float16 else 126  # The reciprocal must be exact in this dtype.
    return x * (1 / float(divisor)) if abs(mantissa) == 0.5 and abs(exponent) < reach else None


def _undone(x: Value, primitive: Elementwise) -> Value | None:
    node = x.made_by(primitive)
    return node.inputs[0] if node else None


def _decided(condition: Value, x: Value, y: Value) -> Value | None:
    known = uniform_value(condition)
    return x if x is y or known else None if known is None else y


def _quot(x: Any, y: Any) -> Any:
    return np.floor_divide(x - np.fmod(x, y), y)


def _pow(x: Any, y: Any) -> Any:
    if x.dtype not in dtypes.SIGNED:
        return np.power(x, y)
    return np.where((y < 0) & (x != 1) & (x != -1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _complex(x: Any, y: Any) -> Any:
    result = x.astype(np.result_type(x.dtype, np.complex64))
    result.imag = y
    return result


def _fma(x: Any, y: Any, z: Any) -> Any:
    """Rounds twice, but the first time to more bits."""
    wide = np.float64 if x.dtype == np.float32 else np.longdouble
    return x.astype(wide) * y + z


def _special(name: str) -> Rule:
    def function(x: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return function


def _share(t: Value, x: Value, other: Value, result: Value) -> Value:
    """The part of `x` in the tangent of a maximum or minimum: ties share equally."""
    return gate(eq(x, result), t, 0) * select(eq(other, result), 0.5, full_like(x, 1))


def _nonzero(x: Value) -> Value:
    return select(eq(x, 0), 1, x)


def _base_slope(t: Value, x: Value, y: Value, _: Value) -> Value:
    """`x ** 0` is constant, also at zero, where the formula would give zero times infinity."""
    lower = y - 1 if uniform_value(y) else select(eq(x, 0) & eq(y, 0), 1, y - 1)
    return t * (y * pow_(x, lower))


def _lgamma(x: Any) -> Any:
    return _special("gammaln")(np.where(x == -np.inf, -x, x))  # As in C, both infinities give +inf.


def _same(t: Value, *_: Value) -> Value:
    return t


def _negated(t: Value, *_: Value) -> Value:
    return -t


def _bool(_: DType) -> DType:
    return dtypes.bool_


E = Elementwise
_TIES = (_share, lambda t, x, y, z: _share(t, y, x, z))
_ERF_SCALE = 2 / math.sqrt(math.pi)

# fmt: off
add: E = E("add", np.add, NUMBER, _same, _same, transposes=(_same, _same), shortcut=_plus_nothing)
sub: E = E("sub", np.subtract, NUMBER, _same, _negated, transposes=(_same, _negated),
           shortcut=lambda x, y: x if _is(y, 0) else None)
mul: E = E("mul", np.multiply, NUMBER, lambda t, x, y, z: t * y, lambda t, x, y, z: x * t,
           transposes=(lambda c, x, y: c * y, lambda c, x, y: x * c), shortcut=_times_one)
div: E = E("div", np.divide, INEXACT, lambda t, x, y, z: t / y, lambda t, x, y, z: -(t / y) * z,
           transposes=(lambda c, x, y: c / y, None), shortcut=_over_power_of_two)
neg: E = E("neg", np.negative, NUMBER, _negated, transposes=(_negated,), shortcut=lambda x: _undone(x, neg))
# These two truncate, as in C. For integers, a zero divisor gives 0.
quot: E = E("quot", _quot, INTEGER)
rem: E = E("rem", np.fmod, REAL, _same, lambda t, x, y, z: t * -trunc(x / y))
abs_: E = E("abs", np.abs, REAL, lambda t, x, y: select(x >= 0, t, -t))
maximum: E = E("maximum", np.maximum, REAL, *_TIES)
minimum: E = E("minimum", np.minimum, REAL, *_TIES)
# For integers, a negative exponent gives 0 unless the base is 1 or -1.
pow_: E = E("pow", _pow, NUMBER, _base_slope,
            lambda t, x, y, z: t * (log(_nonzero(x)) * z))
atan2: E = E("atan2", np.arctan2, FLOAT, lambda t, x, y, z: t * (y / (x * x + y * y)),
             lambda t, x, y, z: t * (-x / (x * x + y * y)))
hypot: E = E("hypot", np.hypot, FLOAT, lambda t, x, y, z: t * (x / _nonzero(z)),
             lambda t, x, y, z: t * (y / _nonzero(z)))
copysign: E = E("copysign", np.copysign, FLOAT,
                lambda t, x, y, z: t * (select(x >= 0, 1, full_like(x, -1)) * copysign(1, y)), None)
nextafter: E = E("nextafter", np.nextafter, FLOAT)
fma: E = E("fma", _fma, FLOAT, lambda t, x, y, z, w: t * y, lambda t, x, y, z, w: x * t, _same)

and_: E = E("and", np.bitwise_and, BITS)
or_: E = E("or", np.bitwise_or, BITS)
xor: E = E("xor", np.bitwise_xor, BITS)
not_: E = E("not", np.invert, BITS, shortcut=lambda x: _undone(x, not_))
shl: E = E("shl", np.left_shift, INTEGER)
shr: E = E("shr", np.right_shift, INTEGER)
popcount: E = E("popcount", lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")), INTEGER)

eq: E = E("eq", np.equal, ALL, None, None, gives=_bool)
ne: E = E("ne", np.not_equal, ALL, None, None, gives=_bool)
lt: E = E("lt", np.less, ALL - COMPLEX, None, None, gives=_bool)
le: E = E("le", np.less_equal, ALL - COMPLEX, None, None, gives=_bool)
select: E = Select("select", np.where, ALL, shortcut=_decided,
                   transposes=(None, lambda c, p, x, y: select(p, c, 0), lambda c, p, x, y: select(p, 0, c)))
# The `select` of a maximum's rule. Reverse mode tracks what it discards only as far as that costs next to nothing.
gate: E = Select("gate", np.where, ALL, shortcut=_decided,
                 transposes=(None, lambda c, p, x, y: gate(p, c, 0), lambda c, p, x, y: gate(p, 0, c)))

floor: E = E("floor", np.floor, FLOAT, None)
ceil: E = E("ceil", np.ceil, FLOAT, None)
trunc: E = E("trunc", np.trunc, FLOAT, None)
rint: E = E("rint", np.rint, FLOAT, None)
stop_gradient: E = E("stop_gradient", lambda x: x, ALL, None)

sqrt: E = E("sqrt", np.sqrt, INEXACT, lambda t, x, y: t * (0.5 / y))
cbrt: E = E("cbrt", np.cbrt, FLOAT)
exp: E = E("exp", np.exp, INEXACT, lambda t, x, y: t * y)
exp2: E = E("exp2", np.exp2, INEXACT, lambda t, x, y: t * (math.log(2) * y))
expm1: E = E("expm1", np.expm1, INEXACT, lambda t, x, y: t * (y + 1))
log: E = E("log", np.log, INEXACT, lambda t, x, y: t / x)
log2: E = E("log2", np.log2, INEXACT, lambda t, x, y: t / (x * math.log(2)))
log10: E = E("log10", np.log10, INEXACT, lambda t, x, y: t / (x * math.log(10)))
log1p: E = E("log1p", np.log1p, INEXACT, lambda t, x, y: t / (x + 1))
sin: E = E("sin", np.sin, INEXACT, lambda t, x, y: t * cos(x))
cos: E = E("cos", np.cos, INEXACT, lambda t, x, y: t * -sin(x))
tan: E = E("tan", np.tan, INEXACT, lambda t, x, y: t * (1 + y * y))
asin: E = E("asin", np.arcsin, INEXACT)
acos: E = E("acos", np.arccos, INEXACT)
atan: E = E("atan", np.arctan, INEXACT, lambda t, x, y: t / (1 + x * x))
sinh: E = E("sinh", np.sinh, INEXACT, lambda t, x, y: t * cosh(x))
cosh: E = E("cosh", np.cosh, INEXACT, lambda t, x, y: t * sinh(x))
tanh: E = E("tanh", np.tanh, INEXACT, lambda t, x, y: t * (1 - y * y))
asinh: E = E("asinh", np.arcsinh, INEXACT, lambda t, x, y: t / sqrt(x * x + 1))
acosh: E = E("acosh", np.arccosh, INEXACT)
atanh: E = E("atanh", np.arctanh, INEXACT)
erf: E = E("erf", _special("erf"), FLOAT, lambda t, x, y: t * (_ERF_SCALE * exp(-(x * x))))
erfc: E = E("erfc", _special("erfc"), FLOAT, lambda t, x, y: t * (-_ERF_SCALE * exp(-(x * x))))
lgamma: E = E("lgamma", _lgamma, FLOAT)

# As in JAX, transposing does not conjugate.
real: E = E("real", np.real, COMPLEX, lambda t, x, y: real(t), gives=dtypes.real_part,
            transposes=(lambda c, x: complex_(c, 0),))
imag: E = E("imag", np.imag, COMPLEX, lambda t, x, y: imag(t), gives=dtypes.real_part,
            transposes=(lambda c, x: complex_(0, -c),))
complex_: E = E("complex", _complex, FLOAT - dtypes.HALF, lambda t, *_: complex_(t, 0), lambda t, *_: complex_(0, t),
                gives=lambda dtype: np.result_type(dtype, np.complex64),
                transposes=(lambda c, *_: real(c), lambda c, *_: -imag(c)))

CAST = Convert("cast", lambda x, dtype: x.astype(dtype), ALL,
               shortcut=lambda x, dtype: x if x.dtype == dtype else None)
BITCAST = Convert("bitcast", lambda x, dtype: x.view(dtype), REAL)
# fmt: on
del ELEMENTWISE["gate"]  # No kernel has it: `decompose` makes it a `select`.


def cast(x: Value, dtype: DType) -> Value:
    """Converts as `astype` does. A complex number loses its imaginary part, unless it becomes a bool."""
    if x.dtype in COMPLEX and dtype not in COMPLEX:
        return ne(x, 0) if dtype == dtypes.bool_ else cast(real(x), dtype)
    if dtype in COMPLEX and x.dtype not in COMPLEX:
        return complex_(cast(x, dtypes.real_part(dtype)), 0)
    return x if x.dtype == dtype else CAST.bind(x, dtype=dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else BITCAST.bind(x, dtype=dtype)


OPERATORS.update(ELEMENTWISE, astype=cast)
