"""The core of `cinn.nn`: the commonest activations, and the normalisations."""

from __future__ import annotations

import math
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError
from cinn.prim.composites import arithmetic, neural
from cinn.prim.composites.arithmetic import widen
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import cast, select
from cinn.tracer.core import pytrees
from cinn.tracer.core.axes import as_axis, as_integer
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import Operand, convert, inexact, result_type
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.basics.elementwise import add, multiply
from cinn.tracer.numpy.basics.reductions import reduced_axes


@function("lax.stop_gradient")
def stop_gradient(x: Raw) -> Any:
    """The arrays of a tree, as constants to every derivative."""

    def stopped(leaf: Any) -> Any:
        value = as_value(leaf)
        return leaf if value.dtype not in dtypes.INEXACT else wrap(e.stop_gradient(value))

    return pytrees.tree_map(stopped, x)


@function("nn.relu")
def relu(x: Value) -> Value:
    """`max(x, 0)`, with slope 0 at 0."""
    return neural.relu(cast(x, result_type(x, 0)))


@function("nn.sigmoid")
def sigmoid(x: Value) -> Value:
    """`1 / (1 + exp(-x))`."""
    return neural.sigmoid(inexact(x))


@function("nn.softplus")
def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`."""
    x = inexact(x)
    return arithmetic.log_add_exp(x, full_like(x, 0))


@function("nn.gelu")
def gelu(x: Value, approximate: bool = True) -> Value:
    """`x` times the normal distribution function of `x`, or by default its approximation by tanh."""
    return neural.gelu(inexact(x), approximate=bool(approximate))


@function("nn.softmax")
def softmax(x: Value, axis: Any = -1, where: Value | None = None) -> Value:
    """`exp(x) / sum(exp(x))` along `axis`. Elements outside `where` are left out and give 0."""
    x = inexact(x)
    if where is None:
        return neural.softmax(x, axes=reduced_axes(x, axis))
    mask = cast(where, dtypes.bool_)
    return select(mask, softmax(select(mask, x, -math.inf), axis), 0)


@function("nn.log_softmax")
def log_softmax(x: Value, axis: Any = -1, where: Value | None = None) -> Value:
    """The logarithm of `softmax`, which keeps its precision where that is tiny."""
    x = inexact(x)
    if where is None:
        return neural.log_softmax(x, axes=reduced_axes(x, axis))
    mask = cast(where, dtypes.bool_)
    return select(mask, log_softmax(select(mask, x, -math.inf), axis), -math.inf)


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
