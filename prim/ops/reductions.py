"""The primitives that combine elements: reductions and the matrix product."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from functools import reduce as fold_left
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import ELEMENTWISE, add, cast, eq, gate
from cinn.prim.ops.layout import (
    BROADCAST,
    TRANSPOSE,
    Axes,
    all_batched,
    broadcast,
    move_axis,
    pad,
    reshape,
    same_dtype,
    shifted,
    slice_axis,
    transpose,
)
from cinn.prim.symbolic.sizes import Dim


def identity(op: str, dtype: DType) -> np.generic:
    """The number that the elementwise primitive `op` leaves every other number alone with."""
    if op == "and":
        return ~dtype.type(0)
    least, greatest = dtypes.limits(dtype)
    return dtype.type({"mul": 1, "maximum": least, "minimum": greatest}.get(op, 0))


def kept_axes(rank: int, axes: Sequence[int]) -> Axes:
    return tuple(axis for axis in range(rank) if axis not in axes)


class Reduce(Primitive):
    """Combines over the increasing `axes`, which it drops. Half precision accumulates in float32.

    `op` is add, mul, maximum, minimum, and, or, or xor.
    """

    name = "reduce"

    def infer(self, x: ArrayType, op: str, axes: Axes) -> ArrayType:
        if x.dtype not in ELEMENTWISE[op].accepts:
            raise DTypeError(f"Cannot reduce {x} with `{op}`.")
        if list(axes) != sorted(set(axes) & set(range(len(x.shape)))):
            raise ShapeError(f"Cannot reduce {x} over axes {axes}.")
        if op in ("maximum", "minimum") and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"The {op} of {x} over an axis of size 0 is not defined.")
        return ArrayType(tuple(x.shape[axis] for axis in kept_axes(len(x.shape), axes)), x.dtype)

    def evaluate(self, x: Any, op: str, axes: Axes) -> Any:
        wide = dtypes.widened(x.dtype)
        ufunc: Any = ELEMENTWISE[op].function
        return ufunc.reduce(x.astype(wide, copy=False), axes, dtype=wide).astype(x.dtype, copy=False)

    def fold(self, x: Value, op: str, axes: Axes) -> Value | None:
        shape = self.infer(x.type, op, axes).shape
        if any(x.shape[axis] == 0 for axis in axes):
            return full(shape, identity(op, x.dtype), x.dtype)
        if not axes:
            return x
        spread = x.made_by(BROADCAST)
        if spread is None or x.dtype not in dtypes.INTEGER:
            return None
        # Along a repeated axis every result is the same, as with the counts of a mask that selects whole rows.
        own, kept = spread.params["axes"], kept_axes(x.ndim, axes)
        needed = sorted({*own, *axes})
        if len(needed) == x.ndim:
            return None
        narrow = broadcast(spread.inputs[0], tuple(x.shape[axis] for axis in needed), [*map(needed.index, own)])
        result = reduce(op, narrow, [needed.index(axis) for axis in axes])
        return broadcast(result, shape, [kept.index(axis) for axis in needed if axis in kept])

    def tangent(self, tangents: Sequence[Value], result: Value, x: Value, op: str, axes: Axes) -> Value:
        (t,) = tangents
        if op == "add":
            return reduce("add", t, axes)
        if op == "mul":
            return _product_tangent(t, x, axes)
        # A product with zero would let an infinite derivative reach the other elements as NaN.
        winners, wide = eq(x, broadcast(result, x.shape, kept_axes(x.ndim, axes))), dtypes.widened(x.dtype)
        total = reduce("add", gate(winners, cast(t, wide), 0), axes)
        return cast(total / reduce("add", cast(winners, wide), axes), x.dtype)

    def transpose(self, cotangent: Value, linear: Any, x: Value, op: str, axes: Axes) -> Sequence[Tangent]:
        return [broadcast(cotangent, x.shape, kept_axes(x.ndim, axes))] if op == "add" else super().transpose()

    def batch(self, size: Dim, batched: Any, x: Value, op: str, axes: Axes) -> Value:
        return reduce(op, x, shifted(axes))


def _product_tangent(t: Value, x: Value, axes: Axes) -> Value:
    """Multiplies halves together, with the product rule at each level, so that zeros need no special case."""
    kept = kept_axes(x.ndim, axes)
    shape = tuple(x.shape[axis] for axis in kept)
    count: Dim = math.prod(x.shape[axis] for axis in axes)
    t, x = (reshape(transpose(v, (*axes, *kept)), (count, *shape)) for v in (t, x))
    while count > 1:
        widths = [(0, count % 2), *[(0, 0)] * len(shape)]
        count = (count + 1) // 2
        t0, t1 = (slice_axis(pad(t, widths, 0), 0, start, count) for start in (0, count))
        x0, x1 = (slice_axis(pad(x, widths, 1), 0, start, count) for start in (0, count))
        t, x = t0 * x1 + x0 * t1, x0 * x1
    return reshape(t, shape)


class ArgReduce(Primitive):
    """The int64 position along `axis` of the first NaN, or else of the first maximum or minimum (`op`)."""

    name = "arg_reduce"

    def infer(self, x: ArrayType, op: str, axis: int) -> ArrayType:
        return ArrayType(REDUCE.infer(x, op, (axis,)).shape, dtypes.int64)

    def evaluate(self, x: Any, op: str, axis: int) -> Any:
        x = x.astype(dtypes.widened(x.dtype), copy=False)
        return (x.argmax(axis) if op == "maximum" else x.argmin(axis)).astype(np.int64)

    def batch(self, size: Dim, batched: Any, x: Value, op: str, axis: int) -> Value:
        return arg_reduce(op, x, axis + 1)


class Matmul(Primitive):
    """`[*batch, m, k]` times `[*batch, k, n]`. Half precision accumulates in float32."""

    name = "matmul"

    def infer(self, a: ArrayType, b: ArrayType) -> ArrayType:
        same_dtype(self, a, b)
        if a.dtype not in dtypes.NUMBER:
            raise DTypeError(f"`matmul` is not defined for {a.dtype}.")
        if len(a.shape) < 2 or len(b.shape) < 2 or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
            raise ShapeError(f"Cannot multiply the matrices {a} and {b}.")
        return ArrayType((*a.shape[:-1], b.shape[-1]), a.dtype)

    def evaluate(self, a: Any, b: Any) -> Any:
        wide = dtypes.widened(a.dtype)
        return np.matmul(a.astype(wide, copy=False), b.astype(wide, copy=False)).astype(a.dtype, copy=False)

    def fold(self, a: Value, b: Value) -> Value | None:
        shape = (*a.shape[:-1], b.shape[-1])
        if a.shape[-1] == 0:
            return full(shape, 0, a.dtype)
        # Against one shared matrix a batch is just more rows, and the gradient needs no sum over the batch.
        if (shared := _shared_matrix(b)) is not None:
            return reshape(matmul(reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), shared), shape)
        if b.shape[-1] == 1 and _shared_matrix(a) is not None:
            return matrix_transpose(matmul(matrix_transpose(b), _transposed_broadcast(a)))
        return None

    def tangent(self, tangents: Sequence[Tangent], result: Value, a: Value, b: Value) -> Value:
        da, db = tangents
        terms = ([] if da is None else [matmul(da, b)]) + ([] if db is None else [matmul(a, db)])
        return fold_left(add, terms)

    def transpose(self, cotangent: Value, linear: Sequence[bool], a: Value, b: Value) -> Sequence[Tangent]:
        if all(linear):
            return super().transpose()
        if linear[0]:
            return [_product_for(a, cotangent, matrix_transpose(b)), None]
        return [None, _product_for(b, matrix_transpose(a), cotangent)]

    def batch(self, size: Dim, batched: Sequence[bool], a: Value, b: Value) -> Value:
        if batched[1]:
            return matmul(*all_batched(size, batched, (a, b)))
        rows = reshape(move_axis(a, 0, -3), (*b.shape[:-2], size * a.shape[-2], a.shape[-1]))
        return move_axis(reshape(matmul(rows, b), (*b.shape[:-2], size, a.shape[-2], b.shape[-1])), -3, 0)


def _product_for(operand: Value, a: Value, b: Value) -> Value:
    """`a @ b` as the cotangent of `operand`. If that is a transpose, so is this, and the two then cancel."""
    node = operand.made_by(TRANSPOSE)
    if node and node.params["axes"][-2] == operand.ndim - 1:
        return matrix_transpose(matmul(matrix_transpose(b), matrix_transpose(a)))
    return matmul(a, b)


def _shared_matrix(x: Value) -> Value | None:
    """The one matrix that fills the batch `x`, if it is known to be one."""
    node = x.made_by(BROADCAST)
    if node and x.ndim > 2 and all(axis >= x.ndim - 2 for axis in node.params["axes"]):
        return broadcast(node.inputs[0], x.shape[-2:], [axis - x.ndim + 2 for axis in node.params["axes"]])
    return None


def _transposed_broadcast(x: Value) -> Value:
    shared = _shared_matrix(x)
    assert shared is not None
    return broadcast(matrix_transpose(shared), (*x.shape[:-2], x.shape[-1], x.shape[-2]), (x.ndim - 2, x.ndim - 1))


REDUCE, ARG_REDUCE, MATMUL = Reduce(), ArgReduce(), Matmul()


def reduce(op: str, x: Value, axes: Iterable[int], keepdims: bool = False) -> Value:
    axes = tuple(sorted(axes))
    result = REDUCE.bind(x, op=op, axes=axes)
    return reshape(result, [1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keepdims else result


def arg_reduce(op: str, x: Value, axis: int) -> Value:
    return ARG_REDUCE.bind(x, op=op, axis=axis)


def matmul(a: Value, b: Value) -> Value:
    return MATMUL.bind(a, b)


def matrix_transpose(x: Value) -> Value:
    return move_axis(x, -1, -2)


BROADCAST.adjoint = partial(reduce, "add")
