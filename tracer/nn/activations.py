"""The rest of `cinn.nn`: further activations, encodings, losses and attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites import neural
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.statistics import squared_modulus
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast, eq, select
from cinn.tracer.core.axes import as_axis, as_shape
from cinn.tracer.core.promotion import Operand, convert, inexact, promote
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.nn.neural import log_softmax, softmax, softplus
from cinn.tracer.numpy.basics import reductions
from cinn.tracer.numpy.basics.elementwise import equal
from cinn.tracer.numpy.basics.indexing import integers, take, take_along_axis
from cinn.tracer.numpy.numerics.einsum import contract
from cinn.tracer.scipy.special import logsumexp


def _activation(*names: str) -> Callable[[Callable[[Value], Value]], None]:
    """Registers a formula of one float, which in half precision is rounded once."""

    def register(formula: Callable[[Value], Value]) -> None:
        def activation(x: Value) -> Value:
            return cast(formula(widen(inexact(x))), inexact(x).dtype)

        function(*(f"nn.{name}" for name in names))(activation)

    return register


def _relu6(x: Value) -> Value:
    return select(x >= 6, 6, neural.relu(x))


_activation("relu6")(_relu6)
_activation("tanh")(e.tanh)
_activation("silu", "swish")(lambda x: x * neural.sigmoid(x))
_activation("log_sigmoid")(lambda x: -softplus(-x))
_activation("mish")(lambda x: x * e.tanh(softplus(x)))
_activation("soft_sign")(lambda x: x / (e.abs_(x) + 1))
_activation("hard_sigmoid")(lambda x: _relu6(x + 3) / 6)
_activation("hard_silu", "hard_swish")(lambda x: x * (_relu6(x + 3) / 6))
_activation("hard_tanh")(lambda x: select(x > 1, 1, select(x < -1, -1, x)))
_activation("sparse_plus")(lambda x: select(x <= -1, 0, select(x >= 1, x, (x + 1) * (x + 1) / 4)))
_activation("sparse_sigmoid")(lambda x: 0.5 * e.minimum(e.maximum(x + 1, 0), 2))


@_activation("log1mexp")
def _log1mexp(x: Value) -> Value:
    near = x < math.log(2)
    return select(near, e.log(-e.expm1(-select(near, x, 1))), e.log1p(-e.exp(-select(near, 1, x))))


@function("nn.identity")
def identity(x: Value) -> Value:
    return x


@function("nn.elu")
def elu(x: Value, alpha: Operand = 1.0) -> Value:
    x, alpha = promote(inexact(x), alpha)
    return select(x > 0, x, alpha * e.expm1(select(x > 0, 0, x)))


_activation("selu")(lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772))


@function("nn.celu")
def celu(x: Value, alpha: Operand = 1.0) -> Value:
    x, alpha = promote(inexact(x), alpha)
    return e.maximum(x, 0) + alpha * e.expm1(e.minimum(x, 0) / alpha)


@function("nn.leaky_relu")
def leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    x, slope = promote(x, negative_slope)
    return select(x >= 0, x, slope * x)


@function("nn.squareplus")
def squareplus(x: Value, b: Operand = 4) -> Value:
    x, b = promote(inexact(x), b)
    return (x + e.sqrt(x * x + b)) / 2


@function("nn.glu")
def glu(x: Value, axis: int = -1) -> Value:
    """The first half along `axis`, times the sigmoid of the second."""
    axis, x = as_axis(axis, x.ndim), inexact(x)
    if x.shape[axis] % 2:
        raise ShapeError(f"`glu` needs an axis of even size, but axis {axis} of {x.type} is odd.")
    half = x.shape[axis] // 2
    return layout.slice_axis(x, axis, 0, half) * neural.sigmoid(layout.slice_axis(x, axis, half, half))


@function("nn.logmeanexp")
def logmeanexp(x: Value, axis: Any = None, where: Value | None = None, keepdims: bool = False) -> Value:
    total = logsumexp(x, axis, keepdims=keepdims, where=where)
    count = reductions.sum_(full(x.shape, 1, dtypes.int64), axis, keepdims=keepdims, where=where)
    return total - cast(e.log(cast(count, dtypes.widened(total.dtype))), total.dtype)


@function("nn.standardize")
def standardize(
    x: Value,
    axis: Any = -1,
    mean: Operand | None = None,
    variance: Operand | None = None,
    epsilon: Operand = 1e-5,
    where: Value | None = None,
    *,
    algorithm: str = "fast",
) -> Value:
    """`(x - mean) / sqrt(variance + epsilon)`. Whatever the `algorithm`, the variance is taken in two passes."""
    x = inexact(x)
    centred = e.sub(*promote(x, reductions.mean(x, axis, keepdims=True, where=where) if mean is None else mean))
    if variance is None:
        variance = reductions.mean(centred * centred, axis, keepdims=True, where=where)
    centred, variance, epsilon = promote(centred, variance, epsilon)
    return centred / e.sqrt(variance + epsilon)


@function("nn.one_hot")
def one_hot(x: Value, num_classes: int, *, dtype: DType | None = None, axis: int = -1) -> Value:
    """1 at position `x` along a new axis, and 0 elsewhere. A class out of range gives all zeros."""
    axis = as_axis(axis, x.ndim + 1)
    shape = (*x.shape[:axis], *as_shape([num_classes]), *x.shape[axis:])
    classes = layout.broadcast(x, shape, [n for n in range(len(shape)) if n != axis])
    return cast(equal(classes, iota(shape, axis)), dtype or dtypes.float64)


@function("nn.embedding")
def embedding(ids: Raw, weight: Value, padding_idx: int | None = None) -> Value:
    """The rows of `weight` at `ids`. The row at `padding_idx` reads as zeros, and gets no gradient."""
    if weight.ndim != 2:
        raise ShapeError(f"An embedding's weight must be a matrix, not {weight.type}.")
    if padding_idx is not None:
        if not -weight.shape[0] <= padding_idx < weight.shape[0]:
            raise ShapeError(f"`padding_idx` of {padding_idx} is not a row of {weight.type}.")
        weight = select(eq(iota(weight.shape), padding_idx % weight.shape[0]), 0, weight)
    return take(weight, integers(ids), 0)


@function("nn.cross_entropy")
def cross_entropy(
    logits: Value,
    labels: Value,
    *,
    axis: int = -1,
    label_smoothing: Operand | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    """The cross-entropy of `softmax(logits)` with `labels`: integer classes, or probabilities shaped like `logits`.

    `reduction` is "mean", "sum" or "none". Examples labelled `ignore_index` count for nothing, in the mean too.
    """
    axis, logits = as_axis(axis, logits.ndim), inexact(logits)
    shape, soft = (*logits.shape[:axis], *logits.shape[axis + 1 :]), labels.dtype in dtypes.FLOAT
    if reduction not in ("mean", "sum", "none"):
        raise ShapeError(f"`reduction` must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if labels.shape != (logits.shape if soft else shape):
        raise ShapeError(
            f"Labels for {logits.type} must be floats of that shape, or integers of shape {shape}, not {labels.type}."
        )
    if soft and ignore_index is not None:
        raise DTypeError("`ignore_index` needs integer labels.")
    x = widen(logits)
    counted = full(shape, True, dtypes.bool_) if ignore_index is None else ~equal(labels, ignore_index)
    if soft:
        scores, weights = log_softmax(x, axis), cast(labels, x.dtype)
        losses = -reductions.sum_(weights * select(eq(weights, 0) & eq(scores, -math.inf), 0, scores), axis)
    else:
        classes = layout.reshape(select(counted, integers(labels), 0), layout.with_size(x.shape, axis, 1))
        losses = logsumexp(x, axis) - layout.reshape(take_along_axis(x, classes, axis), shape)
    if label_smoothing is not None:
        share = convert(label_smoothing, x.dtype)
        losses = (1 - share) * losses - select(eq(share, 0), 0, share * reductions.mean(log_softmax(x, axis), axis))
    losses = select(counted, losses, 0)
    if reduction != "none":
        losses = reductions.sum_(losses)
    return cast(losses / cast(reductions.sum_(counted), x.dtype) if reduction == "mean" else losses, logits.dtype)


@function("nn.cosine_similarity")
def cosine_similarity(x: Value, y: Value, *, axis: Any = -1, epsilon: Operand = 1e-8) -> Value:
    """The dot product along `axis` over the two lengths, each of which is taken to be at least `epsilon`."""
    x, y = map(inexact, promote(x, y))
    shape = layout.broadcast_shapes(x.shape, y.shape)
    a, b = (layout.broadcast_to(widen(v), shape) for v in (x, y))
    least = squared_modulus(convert(epsilon, a.dtype))
    first, second = (e.sqrt(e.maximum(reductions.sum_(v * v, axis), least)) for v in (a, b))
    return cast(reductions.sum_(a * b, axis) / first / second, x.dtype)


@function("nn.dot_product_attention")
def dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    scale: Operand | None = None,
    is_causal: bool = False,
) -> Value:
    """Attention on arrays of shape `[batch, position, head, feature]`. Several query heads may share a key head."""
    ranks = {x.ndim for x in (query, key, value)}
    fits = ranks in ({3}, {4}) and key.shape[:-1] == value.shape[:-1] and query.shape[:-3] == key.shape[:-3]
    if not fits or query.shape[-1] != key.shape[-1] or not key.shape[-2] or query.shape[-2] % key.shape[-2]:
        raise ShapeError(f"Cannot attend with {query.type} to the keys {key.type} and values {value.type}.")
    q, k, v = (layout.reshape(x, (1, *x.shape)[-4:]) for x in map(inexact, promote(query, key, value)))
    (batch, targets, heads, depth), (_, sources, groups, _) = q.shape, k.shape
    q = layout.reshape(q, (batch, targets, groups, heads // groups, depth))
    grouped = contract([widen(q), widen(k)], [tuple("btghd"), tuple("bsgd")], tuple("bghts"))
    shape = (batch, heads, targets, sources)
    scores = layout.reshape(grouped, shape) * convert(depth**-0.5 if scale is None else scale, grouped.dtype)
    scores = scores if bias is None else scores + cast(bias, scores.dtype)
    allowed = [cast(mask, dtypes.bool_)] if mask is not None else []
    for condition in allowed + [iota(shape, 2) >= iota(shape, 3)] * bool(is_causal):
        scores = select(condition, scores, -0.7 * float(np.finfo(scores.dtype).max))  # A masked row stays finite.
    weights = layout.reshape(cast(softmax(scores), v.dtype), grouped.shape)
    result = contract([weights, v], [tuple("bghts"), tuple("bsgd")], tuple("btghd"))
    return layout.reshape(result, (*query.shape[:-1], value.shape[-1]))
