"""Euclidean lengths, and their squares, with the derivatives that they have at the origin."""

from __future__ import annotations

from collections.abc import Sequence

from cinn.prim.base import dtypes
from cinn.prim.composites import arithmetic
from cinn.prim.composites.composite import CALL, composite
from cinn.prim.composites.statistics import squared_modulus
from cinn.prim.core.ir import Tangent, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.layout import Axes
from cinn.prim.ops.reductions import reduce


@composite
def length(x: Value, *, axes: Axes) -> Value:
    """At the origin its slope is 0, and its second derivative is NaN."""
    return e.sqrt(reduce("add", squared_modulus(x), axes))


@length.tangent
def _(tangents: Sequence[Value], result: Value, x: Value, *, axes: Axes) -> Value:
    (t,) = tangents
    products = e.real(t) * e.real(x) + e.imag(t) * e.imag(x) if x.dtype in dtypes.COMPLEX else t * x
    return reduce("add", products, axes) * _reciprocal_or_zero(result)


@composite
def _reciprocal_or_zero(x: Value) -> Value:
    return e.select(e.eq(x, 0), 0, 1 / x)


@_reciprocal_or_zero.tangent
def _(tangents: Sequence[Value], result: Value, x: Value) -> Value:
    """It stays infinite at 0. A slope of 0 there would give `(length / 2) ** 2` a second derivative of 0."""
    return tangents[0] * -((1 / x) * (1 / x))


@composite
def _square_of_root(root: Value, squares: Value) -> Value:
    return root * root


@_square_of_root.tangent
def _(tangents: Sequence[Tangent], result: Value, root: Value, squares: Value) -> Tangent:
    return tangents[1]


def square_of_length(x: Value) -> Value | None:
    """`x * x` with the derivatives of a sum of squares, if `x` is a length or a modulus, and otherwise None."""
    node = x.node
    if node is None or x.dtype not in (dtypes.float32, dtypes.float64):
        return None
    body = node.params["body"] if node.primitive is CALL else None
    if body in length.bodies:
        axes = dict(node.params["label"].params)["axes"]
        return _square_of_root(x, reduce("add", squared_modulus(node.inputs[0]), axes))
    if node.primitive is e.hypot or body in arithmetic.hypot.bodies:
        a, b = node.inputs
        return _square_of_root(x, a * a + b * b)
    return None
