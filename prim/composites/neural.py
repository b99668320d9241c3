"""Activations and normalisations. Their derivatives reuse the result, which saves exponentials and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.composite import composite
from cinn.prim.composites.statistics import mean, spread
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.elementwise import cast, gate, select
from cinn.prim.ops.layout import Axes
from cinn.prim.ops.reductions import reduce
from cinn.prim.symbolic.sizes import is_empty


@composite
def relu(x: Value) -> Value:
    return e.maximum(x, 0)


@relu.tangent
def _(tangents: Sequence[Value], result: Value, x: Value) -> Value:
    return gate(result > 0, tangents[0], 0)  # The backward pass then needs only the result, and not `x`.


@composite
def sigmoid(x: Value) -> Value:
    wide = widen(x)
    small = e.exp(-e.abs_(wide))  # It cannot overflow, so the lower tail keeps its subnormals.
    return cast(select(wide < 0, small, 1) / (1 + small), x.dtype)


@sigmoid.tangent
def _(tangents: Sequence[Value], result: Value, x: Value) -> Value:
    return tangents[0] * (result * (1 - result))


@composite
def gelu(x: Value, *, approximate: bool) -> Value:
    wide = widen(x)
    if not approximate:
        return cast(0.5 * wide * e.erfc(wide * -math.sqrt(0.5)), x.dtype)
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
    return cast(wide * sigmoid(wide * (scale + scale * 0.044715 * (wide * wide))), x.dtype)


def _total(x: Value, axes: Axes) -> Value:
    return spread(reduce("add", x, axes), x, axes)


def _average(x: Value, axes: Axes) -> Value:
    return spread(mean(x, axes=axes), x, axes)


def _below_peak(x: Value, axes: Axes) -> Value:
    wide = widen(x)
    return wide if is_empty(x.shape) else wide - spread(reduce("maximum", wide, axes), x, axes)


@composite
def softmax(x: Value, *, axes: Axes) -> Value:
    weights = e.exp(_below_peak(x, axes))
    return cast(weights * (1 / _total(weights, axes)), x.dtype)


@softmax.tangent
def _(tangents: Sequence[Value], result: Value, x: Value, *, axes: Axes) -> Value:
    return result * (tangents[0] - _total(result * tangents[0], axes))


@composite
def log_softmax(x: Value, *, axes: Axes) -> Value:
    shifted = _below_peak(x, axes)
    return cast(shifted - e.log(_total(e.exp(shifted), axes)), x.dtype)


@log_softmax.tangent
def _(tangents: Sequence[Value], result: Value, x: Value, *, axes: Axes) -> Value:
    return tangents[0] - _total(softmax(x, axes=axes) * tangents[0], axes)


def _centred_and_scale(x: Value, epsilon: Value, axes: Axes, centre: bool) -> tuple[Value, Value]:
    centred = x - _average(x, axes) if centre else x
    return centred, spread(1 / e.sqrt(mean(centred * centred, axes=axes) + epsilon), x, axes)


@composite
def standardize(x: Value, epsilon: Value, *, axes: Axes, centre: bool) -> Value:
    """`x`, less its mean if `centre`, over its root mean square. `epsilon` is a scalar of the dtype of `x`."""
    centred, scale = _centred_and_scale(x, epsilon, axes, centre)
    return centred * scale


@standardize.tangent
def _(tangents: Sequence[Value | None], result: Value, x: Value, epsilon: Value, *, axes: Axes, centre: bool) -> Value:
    # The two means do not depend on each other, and nor do those of the transpose, so each pair takes one sweep.
    (t, d_epsilon), (_, scale) = tangents, _centred_and_scale(x, epsilon, axes, centre)
    terms = [] if d_epsilon is None else [d_epsilon * (-0.5 * scale * scale * result)]
    if t is not None:
        scaled = t * scale
        moved = scaled - result * _average(scaled * result, axes)
        terms.append(moved - _average(scaled, axes) if centre else moved)
    return sum(terms[1:], terms[0])
