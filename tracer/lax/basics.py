"""The elementwise and structural functions of `cinn.lax`. Unlike JAX's, they promote and broadcast as NumPy's do."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites import arithmetic, bitwise, gamma, neural, normal
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.bessel import bessel_i
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.routines.convolution import spaced
from cinn.prim.routines.cumulative import flipped
from cinn.prim.routines.special import special
from cinn.tracer.core import pytrees
from cinn.tracer.core.axes import as_axes, as_axis, as_integer, as_shape
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import Operand, convert, inexact, promote
from cinn.tracer.dispatch.entries import TABLE, Raw, function
from cinn.tracer.dispatch.subscripts import basic_get
from cinn.tracer.numpy.basics import elementwise, reductions, shapes
from cinn.tracer.numpy.basics.elementwise import floats

_AS_IN_NUMPY = {
    **{name: name for name in ("abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "cbrt")},
    **{name: name for name in ("ceil", "conj", "cos", "cosh", "exp", "exp2", "expm1", "floor", "log", "log1p")},
    **{name: name for name in ("nextafter", "pow", "reciprocal", "sign", "sin", "sinh", "sqrt", "square", "tan")},
    **{name: name for name in ("tanh", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor")},
    **{"sub": "subtract", "mul": "multiply", "neg": "negative", "max": "maximum", "min": "minimum", "rem": "fmod"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"is_finite": "isfinite", "shift_left": "left_shift"},
}
for _ours, _theirs in _AS_IN_NUMPY.items():
    TABLE[f"lax.{_ours}"] = TABLE[_theirs]


def _of_floats(name: str, formula: Callable[..., Value]) -> None:
    names = {"igamma": "ax", "igammac": "ax", "betainc": "abx", "zeta": "xq"}.get(name, "x")
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(letter, kind, annotation="Operand") for letter in names])

    @function(f"lax.{name}")
    def of_floats(*args: Operand, **kwargs: Operand) -> Value:
        operands = signature.bind(*args, **kwargs).args
        return cast(formula(*floats(*operands)), inexact(promote(*operands)[0]).dtype)

    of_floats.__signature__ = signature  # type: ignore[attr-defined]


_OF_FLOATS: dict[str, Callable[..., Value]] = {
    **{"erf": e.erf, "erfc": e.erfc, "erf_inv": normal.erfinv, "lgamma": e.lgamma, "digamma": gamma.digamma},
    **{"logistic": neural.sigmoid},
    **{f"bessel_i{order}e": functools.partial(bessel_i, order=order, scaled=True) for order in (0, 1)},
    **{ours: functools.partial(special, theirs) for ours, theirs in (("igamma", "gammainc"), ("igammac", "gammaincc"))},
    **{ours: functools.partial(special, theirs) for ours, theirs in (("betainc", "betainc"), ("zeta", "_zeta"))},
}
for _name, _formula in _OF_FLOATS.items():
    _of_floats(_name, _formula)


@function("lax.real")
def _real(x: Raw) -> Any:
    return TABLE["real"](x).copy()


@function("lax.imag")
def _imag(x: Raw) -> Any:
    return TABLE["imag"](x).copy()


@function("lax.rsqrt")
def _rsqrt(x: Value) -> Value:
    return cast(arithmetic.rsqrt(widen(inexact(x))), inexact(x).dtype)


@function("lax.div")
def div(x: Operand, y: Operand) -> Value:
    """Integers divide towards zero."""
    x, y = promote(x, y)
    return e.quot(x, y) if x.dtype in dtypes.INTEGER else x / y


@function("lax.integer_pow")
def integer_pow(x: Value, y: int) -> Value:
    if x.dtype in dtypes.INTEGER and y < 0:
        raise DTypeError("Integers to negative integer powers are not allowed.")
    return arithmetic.integer_power(x, exponent=as_integer(y, "The exponent"))


class Precision(enum.Enum):
    """Accepted and ignored: products always have the full precision of their dtype."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


class RoundingMethod(enum.IntEnum):
    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


@function("lax.round")
def round_(x: Value, rounding_method: int = RoundingMethod.AWAY_FROM_ZERO) -> Value:
    is_even = RoundingMethod(rounding_method) == RoundingMethod.TO_NEAREST_EVEN
    return e.rint(x) if is_even else arithmetic.round_away(x)


@function("lax.clamp")
def clamp(min: Operand, x: Operand, max: Operand) -> Value:
    """As `clip`, but with slope 0 at a bound."""
    low, x, high = promote(min, x, max)
    frozen = e.stop_gradient(e.minimum(e.maximum(x, low), high))
    return select((x > low) & (x < high), x, select((x < low) & (low < high), low, select(x > high, high, frozen)))


@function("lax.complex")
def complex_(x: Operand, y: Operand) -> Value:
    return e.complex_(*promote(x, y))


@function("lax.shift_right_logical")
def shift_right_logical(x: Operand, y: Operand) -> Value:
    x, y = promote(x, y)
    return bitwise.shift_right(x, y, keeps_sign=False)


@function("lax.shift_right_arithmetic")
def shift_right_arithmetic(x: Operand, y: Operand) -> Value:
    x, y = promote(x, y)
    return bitwise.shift_right(x, y, keeps_sign=True)


@function("lax.population_count")
def population_count(x: Value) -> Value:
    return e.popcount(x)


@function("lax.clz")
def clz(x: Value) -> Value:
    return bitwise.leading_zeros(x)


@function("lax.convert_element_type")
def convert_element_type(operand: Value, new_dtype: DType) -> Value:
    return cast(operand, new_dtype)


@function("lax.bitcast_convert_type")
def bitcast_convert_type(operand: Value, new_dtype: DType) -> Value:
    """Between sizes, the narrower type has a last axis that holds the parts, least significant first."""
    return bitwise.reinterpret(operand, new_dtype)


@function("lax.select")
def _select(pred: Value, on_true: Operand, on_false: Operand) -> Value:
    return elementwise.where(pred, on_true, on_false)


@function("lax.select_n")
def select_n(which: Value, *cases: Operand) -> Value:
    if not cases or which.dtype not in dtypes.BITS:
        raise DTypeError("`select_n` needs a bool or an integer, and at least one case.")
    result, *rest = promote(*cases)
    for number, case in enumerate(rest, 1):
        result = select(cast(which, dtypes.int64) >= number, case, result)
    return layout.broadcast_to(result, layout.broadcast_shapes(which.shape, result.shape))


@function("lax.full", new=True)
def _full(shape: Any, fill_value: Operand, dtype: DType | None = None) -> Value:
    return layout.broadcast_to(convert(fill_value, dtype), as_shape(shape))


@function("lax.full_like", new=True)
def _full_like(x: Value, fill_value: Operand, dtype: DType | None = None, shape: Any = None) -> Value:
    return _full(x.shape if shape is None else shape, fill_value, dtype or x.dtype)


@function("lax.broadcasted_iota", new=True)
def broadcasted_iota(dtype: DType, shape: Any, dimension: int) -> Value:
    return cast(iota(as_shape(shape), as_axis(dimension, len(as_shape(shape)))), dtype)


@function("lax.iota", new=True)
def _iota(dtype: DType, size: int) -> Value:
    return broadcasted_iota(dtype, (size,), 0)


@function("lax.broadcast_shapes")
def _broadcast_shapes(*shapes: Any) -> Any:
    return layout.broadcast_shapes(*map(as_shape, shapes))


@function("lax.broadcast", new=True)
def _broadcast(operand: Value, sizes: Any) -> Value:
    return layout.broadcast_to(operand, (*as_shape(sizes), *operand.shape))


@function("lax.broadcast_to_rank", new=True)
def broadcast_to_rank(x: Value, rank: int) -> Value:
    return _broadcast(x, (1,) * (rank - x.ndim))


@function("lax.broadcast_in_dim", new=True)
def broadcast_in_dim(operand: Value, shape: Any, broadcast_dimensions: Any) -> Value:
    sizes = as_shape(shape)
    axes = as_axes(broadcast_dimensions, len(sizes))
    if len(axes) != operand.ndim:
        raise ShapeError(f"{operand.type} needs {operand.ndim} broadcast dimensions, not {broadcast_dimensions}.")
    own = dict(zip(axes, operand.shape))
    ordered = layout.transpose(operand, sorted(range(operand.ndim), key=axes.__getitem__))
    return layout.broadcast_to(layout.reshape(ordered, [own.get(axis, 1) for axis in range(len(sizes))]), sizes)


@function("lax.reshape", new=True)
def _reshape(operand: Value, new_sizes: Any, dimensions: Any = None) -> Value:
    return layout.reshape(layout.transpose(operand, as_axes(dimensions, operand.ndim)), as_shape(new_sizes))


@function("lax.collapse", new=True)
def collapse(operand: Value, start_dimension: int, stop_dimension: int | None = None) -> Value:
    start, stop, _ = slice(start_dimension, stop_dimension).indices(operand.ndim)
    return layout.reshape(
        operand, (*operand.shape[:start], math.prod(operand.shape[start:stop]), *operand.shape[stop:])
    )


@function("lax.transpose", new=True)
def _transpose(operand: Value, permutation: Any) -> Value:
    return shapes.transpose(operand, permutation)


@function("lax.squeeze", new=True)
def _squeeze(array: Value, dimensions: Any) -> Value:
    return shapes.squeeze(array, dimensions)


@function("lax.expand_dims", new=True)
def _expand_dims(array: Value, dimensions: Any) -> Value:
    return shapes.expand_dims(array, tuple(dimensions))


@function("lax.rev", new=True)
def rev(operand: Value, dimensions: Any) -> Value:
    return functools.reduce(flipped, as_axes(dimensions, operand.ndim), operand)


@function("lax.concatenate", new=True)
def _concatenate(operands: Sequence[Value], dimension: int) -> Value:
    if not operands:
        raise ShapeError("`concatenate` needs at least one array.")
    return layout.concatenate(promote(*operands), as_axis(dimension, operands[0].ndim))


@function("lax.split", new=True)
def _split(operand: Value, sizes: Any, axis: int = 0) -> list[Value]:
    axis, lengths = as_axis(axis, operand.ndim), as_shape(sizes)
    if sum(lengths) != operand.shape[axis]:
        raise ShapeError(f"The sizes {lengths} do not add up to axis {axis} of {operand.type}.")
    return [layout.slice_axis(operand, axis, *pair) for pair in zip(itertools.accumulate(lengths, initial=0), lengths)]


@function("lax.pad", new=True)
def _pad(operand: Value, padding_value: Operand, padding_config: Any) -> Value:
    """Each axis has `(before, after, between)` copies of `padding_value`. A negative edge cuts elements off."""
    config = [as_shape(triple, unknown=True) for triple in padding_config]
    if len(config) != operand.ndim or any(len(triple) != 3 or triple[2] < 0 for triple in config):
        raise ShapeError(f"{operand.type} needs (before, after, between) for each axis, not {padding_config}.")
    edges, steps = [(low, high) for low, high, _ in config], [between + 1 for *_, between in config]
    return spaced(operand, edges, steps, convert(padding_value, operand.dtype))


@function("lax.slice", new=True)
def _slice(operand: Value, start_indices: Any, limit_indices: Any, strides: Any = None) -> Value:
    starts, stops = as_shape(start_indices), as_shape(limit_indices)
    steps = (1,) * operand.ndim if strides is None else as_shape(strides)
    fits = all(start <= stop <= size for start, stop, size in zip(starts, stops, operand.shape))
    if not fits or {len(starts), len(stops), len(steps)} != {operand.ndim}:
        raise ShapeError(f"Cannot slice {operand.type} from {starts} to {stops}.")
    return basic_get(operand, list(map(slice, starts, stops, steps)))


@function("lax.slice_in_dim", new=True)
def slice_in_dim(
    operand: Value, start_index: int | None, limit_index: int | None, stride: int = 1, axis: int = 0
) -> Value:
    axis, ones = as_axis(axis, operand.ndim), (1,) * operand.ndim
    size = operand.shape[axis]
    start, stop = (n + size if n < 0 else n for n in (start_index or 0, size if limit_index is None else limit_index))
    starts, stops = layout.with_size((0,) * operand.ndim, axis, start), layout.with_size(operand.shape, axis, stop)
    return _slice(operand, starts, stops, layout.with_size(ones, axis, stride))


@function("lax.index_in_dim", new=True)
def index_in_dim(operand: Value, index: int, axis: int = 0, keepdims: bool = True) -> Value:
    leading = [slice(None)] * as_axis(axis, operand.ndim)
    return basic_get(operand, [*leading, as_integer(index, "An index"), *[None] * bool(keepdims)])


def _reducing(name: str, op: str) -> None:
    @function(f"lax.reduce_{name}")
    def reducing(operand: Value, axes: Any) -> Value:
        return reductions.reduction(op, operand, tuple(axes))


for _name, _op in {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}.items():
    _reducing(_name, _op)
for _name in ("and", "or", "xor"):
    _reducing(_name, _name)


@function("lax.stop_gradient")
def stop_gradient(x: Raw) -> Any:
    """The arrays of a tree, as constants to every derivative."""

    def stopped(leaf: Any) -> Any:
        value = as_value(leaf)
        return leaf if value.dtype not in dtypes.INEXACT else wrap(e.stop_gradient(value))

    return pytrees.tree_map(stopped, x)
