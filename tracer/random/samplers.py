"""`cinn.random`. For the same key, each function draws the numbers that JAX's does. A key is an array of two uint32."""

from __future__ import annotations

import math
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.composites import arithmetic, threefry
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.normal import erfinv
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast, eq, select
from cinn.prim.ops.reductions import arg_reduce, kept_axes, matrix_transpose
from cinn.prim.routines import ordering
from cinn.prim.routines.linalg import as_column, as_row, diagonal
from cinn.tracer.core.axes import as_axis, as_shape
from cinn.tracer.core.frames import concrete
from cinn.tracer.core.promotion import Operand, as_dtype, convert, inexact, promote
from cinn.tracer.dispatch.entries import TABLE, function
from cinn.tracer.dispatch.subscripts import basic_get
from cinn.tracer.numpy.basics.cumulative import cumsum
from cinn.tracer.numpy.basics.elementwise import greater, sign
from cinn.tracer.numpy.basics.indexing import take
from cinn.tracer.numpy.basics.products import matmul
from cinn.tracer.numpy.numerics import linalg


def checked(key: Value) -> Value:
    if key.type != ((2,), dtypes.uint32):
        advice = "Make one with cinn.random.key, and use cinn.vmap for an array of keys."
        raise DTypeError(f"A random key must be uint32[2], not {key.type}.", advice=advice)
    return key


def float_dtype(dtype: DType | None) -> DType:
    if dtype is not None and dtype not in dtypes.FLOAT:
        raise ShapeError(f"`dtype` must be a float dtype, not {dtype}.")
    return dtype or dtypes.float64


def sample_shape(shape: Any, *parameters: Shape) -> Shape:
    """`shape`, to which the shapes of the parameters must broadcast, or if it is None, their common shape."""
    if shape is None:
        return layout.broadcast_shapes(*parameters)
    sizes = as_shape(shape)
    if layout.broadcast_shapes(sizes, *parameters) != sizes:
        raise ShapeError(f"Parameters of shapes {' and '.join(map(str, parameters))} do not fit the shape {sizes}.")
    return sizes


def _default_stream(impl: Any) -> None:
    if impl not in (None, "threefry2x32"):
        raise UnsupportedError(f"The generator {impl!r} is not supported.", advice="The only one is 'threefry2x32'.")


@function("random.key", "random.PRNGKey", new=True)
def make_key(seed: Value, *, impl: str | None = None) -> Value:
    _default_stream(impl)
    if seed.shape or seed.dtype not in dtypes.INTEGER:
        raise DTypeError(f"A seed must be an integer scalar, not {seed.type}.")
    high = cast(seed >> 32, dtypes.uint32) if seed.dtype.itemsize == 8 else full((), 0, dtypes.uint32)
    return threefry.as_keys(high, cast(seed, dtypes.uint32))


@function("random.wrap_key_data", new=True)
def wrap_key_data(key_bits_array: Value, *, impl: str | None = None) -> Value:
    _default_stream(impl)
    return key_data(key_bits_array)


@function("random.clone", new=True)
def clone(key: Value) -> Value:
    return key_data(key)


@function("random.key_data", new=True)
def key_data(keys: Value) -> Value:
    if keys.shape[-1:] != (2,) or keys.dtype != dtypes.uint32:
        raise DTypeError(f"Random keys must be uint32 with a last axis of 2, not {keys.type}.")
    return keys


@function("random.split", new=True)
def split(key: Value, num: Any = 2) -> Value:
    return threefry.random_split(checked(key), sizes=as_shape(num))


def subkeys(key: Value, count: int = 2) -> list[Value]:
    keys = split(key, count)
    return [basic_get(keys, [number]) for number in range(count)]


@function("random.fold_in", new=True)
def fold_in(key: Value, data: Value) -> Value:
    if data.shape:
        raise DTypeError(f"`fold_in` takes a scalar, not {data.type}.")
    return threefry.random_fold_in(checked(key), cast(data, dtypes.uint32))


@function("random.bits")
def bits(key: Value, shape: Any = (), dtype: DType | None = None) -> Value:
    if dtype is not None and dtype not in dtypes.UNSIGNED:
        raise ShapeError(f"`dtype` must be an unsigned integer dtype, not {dtype}.")
    return threefry.random_bits(checked(key), sizes=as_shape(shape), dtype=dtype or dtypes.uint64)


def _unit(key: Value, shape: Shape, dtype: DType) -> Value:
    """Random bits as the fraction of a number in [1, 2), less 1."""
    fraction, unsigned = int(dtypes.finfo(dtype).nmant), as_dtype(f"u{dtype.itemsize}")
    drawn = bits(key, shape, unsigned if fraction >= 8 else dtypes.uint8)
    ones = e.bitcast(full((), 1, dtype), unsigned)
    return e.bitcast(cast(drawn, unsigned) >> 8 * drawn.dtype.itemsize - fraction | ones, dtype) - 1


@function("random.uniform")
def uniform(
    key: Value, shape: Any = (), dtype: DType | None = None, minval: Operand = 0.0, maxval: Operand = 1.0
) -> Value:
    dtype = float_dtype(dtype)
    low, high = convert(minval, dtype), convert(maxval, dtype)
    unit = _unit(key, sample_shape(shape, low.shape, high.shape), dtype)
    if type(minval) in (int, float) and type(maxval) in (int, float) and (minval, maxval) == (0, 1):
        return unit
    return e.maximum(low, unit * (high - low) + low)


def _above_minus_one(key: Value, shape: Any, dtype: DType) -> Value:
    return uniform(key, shape, dtype, float(dtypes.finfo(dtype).epsneg) - 1)


def _normal_from(unit: Value) -> Value:
    return cast(erfinv(widen(unit)), unit.dtype) * math.sqrt(2)


@function("random.normal")
def normal(key: Value, shape: Any = (), dtype: DType | None = None) -> Value:
    if dtype is not None and dtype in dtypes.COMPLEX:
        return e.complex_(*(normal(part, shape, dtypes.real_part(dtype)) / math.sqrt(2) for part in subkeys(key)))
    return _normal_from(_above_minus_one(key, shape, float_dtype(dtype)))


@function("random.truncated_normal")
def truncated_normal(
    key: Value, lower: Operand, upper: Operand, shape: Any = None, dtype: DType | None = None
) -> Value:
    dtype = float_dtype(dtype)
    bounds = convert(lower, dtype), convert(upper, dtype)
    drawn = _normal_from(uniform(key, shape, dtype, *(e.erf(bound / math.sqrt(2)) for bound in bounds)))
    inside = (e.nextafter(e.stop_gradient(bound), way) for bound, way in zip(bounds, (math.inf, -math.inf)))
    return arithmetic.clip(drawn, *inside)


@function("random.multivariate_normal")
def multivariate_normal(
    key: Value, mean: Value, cov: Value, shape: Any = None, dtype: DType | None = None, method: str = "cholesky"
) -> Value:
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ShapeError(f"The covariance {cov.type} does not fit the mean {mean.type}.")
    mean, cov = map(inexact, promote(mean, cov))
    if method == "cholesky":
        factor = linalg.cholesky(False, cov)
    elif method in ("svd", "eigh"):
        sizes, vectors = linalg.eigh(False, cov) if method == "eigh" else linalg.svd(False, cov)[1::-1]
        factor = vectors * as_row(e.sqrt(sizes))
    else:
        raise ShapeError(f"`method` must be 'cholesky', 'svd' or 'eigh', not {method!r}.")
    drawn = normal(key, (*sample_shape(shape, mean.shape[:-1], cov.shape[:-2]), mean.shape[-1]), dtype)
    return e.add(*promote(mean, layout.reshape(matmul(factor, as_column(drawn)), drawn.shape)))


@function("random.orthogonal")
def orthogonal(key: Value, n: int, shape: Any = (), dtype: DType | None = None, m: int | None = None) -> Value:
    """`n` by `m` matrices, spread evenly over those whose rows or columns are orthonormal."""
    n, m = as_shape([n, n if m is None else m])
    q, r = linalg.qr(normal(key, (*as_shape(shape), max(n, m), min(n, m)), dtype))
    result = q * as_row(sign(diagonal(r)))
    return matrix_transpose(result) if n < m else result


def _low_precision(mode: str | None) -> bool:
    if mode not in (None, "low", "high"):
        raise UnsupportedError(f"The mode {mode!r} is not supported.", advice="Use 'low' or 'high'.")
    return mode != "high"


def _two_draws(key: Value, shape: Shape, dtype: DType) -> tuple[Value, Value]:
    """A uniform draw, and another that fills the gap above it."""
    both = _unit(key, (2, *shape), dtype)
    return basic_get(both, [0]), basic_get(both, [1]) * float(dtypes.finfo(dtype).eps)


@function("random.bernoulli")
def bernoulli(key: Value, p: Operand = 0.5, shape: Any = None, mode: str = "low") -> Value:
    p = convert(p)
    if p.dtype not in dtypes.FLOAT:
        raise DTypeError(f"A probability must be a float, not {p.dtype}.")
    sizes = sample_shape(shape, p.shape)
    if _low_precision(mode):
        return _unit(key, sizes, p.dtype) < p
    coarse, fine = _two_draws(key, sizes, p.dtype)
    return fine < p - coarse


@function("random.rademacher")
def rademacher(key: Value, shape: Any = (), dtype: DType | None = None) -> Value:
    return cast(2 * cast(bernoulli(key, 0.5, shape), dtypes.int8) - 1, dtype or dtypes.int64)


def _clipped(x: Value, least: int, greatest: int, dtype: DType) -> Value:
    low, high = dtypes.limits(x.dtype)
    return cast(e.minimum(e.maximum(x, max(low, least)), min(high, greatest)), dtype)


@function("random.randint")
def randint(key: Value, shape: Any, minval: Value, maxval: Value, dtype: DType | None = None) -> Value:
    dtype = dtype or dtypes.int64
    if dtype not in dtypes.INTEGER:
        raise DTypeError(f"`randint` needs an integer dtype, not {dtype}.")
    low, high = (x if x.dtype in dtypes.INTEGER else cast(x, dtypes.int64) for x in (minval, maxval))
    least, greatest = dtypes.limits(dtype)
    if dtype.itemsize < 4:
        bounds = _clipped(low, least, greatest, dtypes.int32), _clipped(high, least, greatest + 1, dtypes.int32)
        return cast(randint(key, shape, *bounds, dtypes.int32), dtype)
    sizes, unsigned = sample_shape(shape, low.shape, high.shape), as_dtype(f"u{dtype.itemsize}")
    beyond = greater(high, greatest)
    low, high = (_clipped(x, least, greatest, dtype) for x in (low, high))
    span = select(high > low, cast(high - low, unsigned) + cast(beyond, unsigned), 1)

    def reduced(x: Value) -> Value:
        return select(eq(span, 0), x, e.rem(x, span))  # A span of 0 is the whole range.

    # Two words make a number of twice the width, whose remainder is nearly unbiased.
    upper, lower = (reduced(bits(part, sizes, unsigned)) for part in subkeys(key))
    root = reduced(full(span.shape, 1 << 4 * dtype.itemsize, unsigned))
    return low + cast(reduced(upper * reduced(root * root) + lower), dtype)


def _positive(key: Value, shape: Any, dtype: DType | None) -> Value:
    return uniform(key, shape, dtype, float(dtypes.finfo(float_dtype(dtype)).tiny))


@function("random.gumbel")
def gumbel(key: Value, shape: Any = (), dtype: DType | None = None, mode: str | None = None) -> Value:
    if _low_precision(mode):
        return -e.log(-e.log(_positive(key, shape, dtype)))
    coarse, fine = _two_draws(key, as_shape(shape), float_dtype(dtype))
    return -e.log(-e.log1p(-select(coarse >= 0.5, coarse, coarse + fine + float(dtypes.finfo(fine.dtype).tiny))))


@function("random.categorical")
def categorical(
    key: Value, logits: Value, axis: int = -1, shape: Any = None, replace: bool = True, mode: str | None = None
) -> Value:
    axis, logits = as_axis(axis, logits.ndim), inexact(logits)
    batch = tuple(logits.shape[n] for n in kept_axes(logits.ndim, [axis]))
    sizes = sample_shape(shape, batch)
    extra = len(sizes) - len(batch)
    if replace:
        whole = (*sizes[: extra + axis], logits.shape[axis], *sizes[extra + axis :])
        return arg_reduce("maximum", gumbel(key, whole, logits.dtype, mode) + logits, extra + axis)
    scores = layout.move_axis(logits + gumbel(key, logits.shape, logits.dtype, mode), axis, -1)
    best = ordering.top_k(widen(scores), math.prod(sizes[:extra]))
    return cast(layout.reshape(layout.move_axis(best, -1, 0), sizes), dtypes.int32)


def _shuffled(key: Value, x: Value, axis: int) -> Value:
    """Sorts by random words, as many times as it takes to make a lasting tie unlikely."""
    for _ in range(math.ceil(3 * math.log(max(x.size, 1)) / math.log(2**32 - 1))):
        key, own = subkeys(key)
        order = ordering.argsort(layout.move_axis(bits(own, x.shape, dtypes.uint32), axis, -1))
        x = layout.move_axis(ordering.along_last(layout.move_axis(x, axis, -1), order), -1, axis)
    return x


def _population(x: Value, name: str) -> Value:
    if x.ndim:
        return x
    if x.dtype not in dtypes.INTEGER:
        raise DTypeError(f"`{name}` needs an integer or an array with an axis, not {x.type}.")
    return iota(as_shape(int(concrete(x, f"The size of `{name}`"))))


@function("random.permutation", new=True)
def permutation(key: Value, x: Value, axis: int = 0, independent: bool = False) -> Value:
    x = _population(x, "permutation")
    axis = as_axis(axis, x.ndim)
    if independent or x.ndim == 1:
        return _shuffled(checked(key), x, axis)
    return take(x, _shuffled(checked(key), iota((x.shape[axis],)), 0), axis, mode="clip")


@function("random.choice")
def choice(
    key: Value,
    a: Value,
    shape: Any = (),
    replace: bool = True,
    p: Value | None = None,
    axis: int = 0,
    mode: str | None = None,
) -> Value:
    a, sizes = _population(a, "choice"), as_shape(shape)
    axis, count = as_axis(axis, a.ndim), math.prod(sizes)
    size = a.shape[axis]
    if (count and not size) or (count > size and not replace):
        raise ShapeError(f"Cannot draw {count} of {size} elements{'' if replace else ' without replacement'}.")
    if p is not None and p.shape != (size,):
        raise ShapeError(f"`p` must have one probability for each of the {size} elements, but is {p.type}.")
    if p is None and replace:
        picks = randint(key, sizes, convert(0), convert(size))
    elif p is None:
        picks = layout.slice_axis(_shuffled(key, iota((size,)), 0), 0, 0, count)
    elif replace:
        totals = cumsum(inexact(p))
        picks = TABLE["searchsorted"].implementation(
            totals, basic_get(totals, [-1]) * (1 - _unit(key, sizes, totals.dtype))
        )
    else:
        picks = ordering.top_k(widen(gumbel(key, p.shape, inexact(p).dtype, mode) + e.log(inexact(p))), count)
    return take(a, layout.reshape(picks, sizes), axis, mode="clip")


@function("random.exponential")
def exponential(key: Value, shape: Any = (), dtype: DType | None = None) -> Value:
    return -e.log1p(-uniform(key, shape, dtype))


@function("random.laplace")
def laplace(key: Value, shape: Any = (), dtype: DType | None = None) -> Value:
    unit = _above_minus_one(key, shape, float_dtype(dtype))
    return arithmetic.sign(unit) * e.log1p(-e.abs_(unit))


@function("random.logistic")
def logistic(key: Value, shape: Any = (), dtype: DType | None = None) -> Value:
    unit = _positive(key, shape, dtype)
    return e.log(unit) - e.log1p(-unit)


@function("random.cauchy")
def cauchy(key: Value, shape: Any = (), dtype: DType | None = None) -> Value:
    return e.tan(math.pi * (uniform(key, shape, dtype, float(dtypes.finfo(float_dtype(dtype)).eps)) - 0.5))


def parameter(x: Operand, shape: Any, dtype: DType | None) -> Value:
    """A distribution's parameter, at the shape and dtype of the sample."""
    value = convert(x, float_dtype(dtype))
    return layout.broadcast_to(value, sample_shape(shape, value.shape))


@function("random.lognormal")
def lognormal(key: Value, sigma: Operand = 1.0, shape: Any = None, dtype: DType | None = None) -> Value:
    sigma = parameter(sigma, shape, dtype)
    return e.exp(normal(key, sigma.shape, dtype) * sigma)


@function("random.pareto")
def pareto(key: Value, b: Operand, shape: Any = None, dtype: DType | None = None) -> Value:
    b = parameter(b, shape, dtype)
    return e.exp(exponential(key, b.shape, dtype) / b)


@function("random.rayleigh")
def rayleigh(key: Value, scale: Operand, shape: Any = None, dtype: DType | None = None) -> Value:
    scale = parameter(scale, shape, dtype)
    return scale * e.sqrt(-2 * e.log(uniform(key, scale.shape, dtype)))


@function("random.geometric")
def geometric(key: Value, p: Operand, shape: Any = None, dtype: DType | None = None) -> Value:
    p = parameter(p, shape, inexact(p).dtype)
    unit = uniform(key, p.shape, p.dtype)
    return cast(e.floor(e.log(select(eq(unit, 0), 1, unit)) / e.log1p(-p)) + 1, dtype or dtypes.int64)
