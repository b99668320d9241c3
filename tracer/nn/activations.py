"""The activations of `cinn.nn`."""

from __future__ import annotations

import math
from collections.abc import Callable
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
from cinn.tracer.core.axes import as_axis
from cinn.tracer.core.promotion import Operand, inexact, promote, result_type
from cinn.tracer.dispatch.entries import function
from cinn.tracer.numpy.basics.reductions import reduced_axes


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
