"""The normalisations, encodings, losses and attention of `cinn.nn`."""

from __future__ import annotations

import math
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
from cinn.tracer.core.axes import as_axis, as_integer, as_shape
from cinn.tracer.core.promotion import Operand, convert, inexact, promote, result_type
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.nn.activations import log_softmax, softmax
from cinn.tracer.numpy.basics import reductions
from cinn.tracer.numpy.basics.elementwise import add, equal, multiply
from cinn.tracer.numpy.basics.indexing import integers, take, take_along_axis
from cinn.tracer.numpy.basics.reductions import reduced_axes
from cinn.tracer.numpy.numerics.einsum import contract
from cinn.tracer.scipy.special import logsumexp


def _standardized(x: Value, axes: tuple[int, ...], epsilon: Operand, centre: bool) -> Value:
    wide = widen(inexact(x))
    if getattr(epsilon, "shape", ()):
        raise ShapeError(f"`epsilon` must be a scalar, not {epsilon.type}.")
    return neural.standardize(wide, convert(epsilon, wide.dtype), axes=axes, centre=centre)


def _scaled(y: Value, x: Value, scale: Operand | None, bias: Operand | None) -> Value:
    dtype = result_type(inexact(x), *(term for term in (scale, bias) if term is not None))
    y = y if scale is None else multiply(y, scale)
    return cast(y if bias is None else add(y, bias), dtype)


@function("nn.layer_norm")
def layer_norm(
    x: Value, scale: Operand | None = None, bias: Operand | None = None, *, axis: Any = -1, epsilon: Operand = 1e-5
) -> Value:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with the mean and the variance taken along `axis`."""
    return _scaled(_standardized(x, reduced_axes(x, axis), epsilon, True), x, scale, bias)


@function("nn.rms_norm")
def rms_norm(x: Value, scale: Operand | None = None, *, axis: Any = -1, epsilon: Operand = 1e-5) -> Value:
    """`x / sqrt(mean(x**2) + epsilon) * scale`, with the mean taken along `axis`."""
    return _scaled(_standardized(x, reduced_axes(x, axis), epsilon, False), x, scale, None)


@function("nn.group_norm")
def group_norm(
    x: Value,
    num_groups: int,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    channel_axis: int = 1,
    epsilon: Operand = 1e-5,
) -> Value:
    """Normalises each sample (axis 0) over each group of its channels. `scale` and `bias` have one per channel."""
    axis, groups = as_axis(channel_axis, x.ndim), as_integer(num_groups, "`num_groups`")
    channels = x.shape[axis]
    if axis == 0 or groups <= 0 or channels % groups:
        raise ShapeError(f"Axis {channel_axis} of {x.type} cannot be split into {groups} groups of channels.")
    if any(term is not None and term.size != channels for term in (scale, bias)):
        raise ShapeError(f"The scale and the bias of `group_norm` must have {channels} elements, one for each channel.")
    grouped = layout.reshape(x, (*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :]))
    y = _standardized(grouped, tuple(n for n in range(1, grouped.ndim) if n != axis), epsilon, True)
    along = (channels, *[1] * (x.ndim - axis - 1))
    scale, bias = (None if term is None else layout.reshape(term, along) for term in (scale, bias))
    return _scaled(layout.reshape(y, x.shape), x, scale, bias)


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
