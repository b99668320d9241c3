"""Running sums, products and extremes along an axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.graph import build
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import ELEMENTWISE
from cinn.prim.ops.layout import slice_axis, update_slice, with_size
from cinn.prim.symbolic.sizes import Dim, is_certainly
from cinn.prim.transforms import autodiff

Combine = Callable[[list[Value], list[Value]], Sequence[Value]]


class Cumulative(Primitive):
    """Element `i` combines elements 0 to `i` with the elementwise primitive `op`, which `reduce` would also take."""

    name = "cumulative"

    def infer(self, x: ArrayType, op: str, axis: int) -> ArrayType:
        if x.dtype in dtypes.HALF or x.dtype not in ELEMENTWISE[op].accepts:
            raise DTypeError(f"Cannot accumulate {x} with `{op}`.")
        if not 0 <= axis < len(x.shape):
            raise ShapeError(f"Cannot accumulate {x} along axis {axis}.")
        return x

    def evaluate(self, x: Any, op: str, axis: int) -> Any:
        ufunc: Any = ELEMENTWISE[op].function
        return ufunc.accumulate(x, axis, x.dtype)

    def fold(self, x: Value, op: str, axis: int) -> Value | None:
        return x if x.shape[axis] == 1 or 0 in x.shape else None

    def tangent(self, tangents: Sequence[Value], result: Value, x: Value, op: str, axis: int) -> Tangent:
        if op == "add":
            return cumulative(op, tangents[0], axis)
        # A tree needs no division, so zeros are safe, and it shares out ties as JAX does.
        tree = build(lambda v: associative_scan(lambda a, b: [ELEMENTWISE[op](*a, *b)], [v], axis), [x.type])
        return autodiff.jvp(tree, [x], tangents)[1][0]

    def transpose(self, cotangent: Value, linear: Any, x: Value, op: str, axis: int) -> Sequence[Tangent]:
        return [cumulative(op, cotangent, axis, reverse=True)] if op == "add" else super().transpose()

    def lanes(self, x: Value, op: str, axis: int) -> Sequence[int]:
        return [other for other in range(x.ndim) if other != axis]

    def batch(self, size: Dim, batched: Any, x: Value, op: str, axis: int) -> Value:
        return cumulative(op, x, axis + 1)


CUMULATIVE = Cumulative()


def flipped(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1) if not is_certainly(x.shape[axis], 0) else x


def cumulative(op: str, x: Value, axis: int, reverse: bool = False) -> Value:
    if reverse:
        return flipped(cumulative(op, flipped(x, axis), axis), axis)
    return CUMULATIVE.bind(x, op=op, axis=axis)


def associative_scan(combine: Combine, items: Sequence[Value], axis: int) -> list[Value]:
    """Every prefix of `items` under `combine`, in linear work and logarithmic depth."""
    length = items[0].shape[axis]
    if length < 2:
        return list(items)

    def every(values: Sequence[Value], start: int, count: int, step: int = 2) -> list[Value]:
        return [slice_axis(x, axis, start, count, step) for x in values]

    pairs, rest = length // 2, (length - 1) // 2
    odd = associative_scan(combine, combine(every(items, 0, pairs), every(items, 1, pairs)), axis)
    pieces = [(0, every(items, 0, 1)), (1, odd)]
    if rest:
        pieces.append((2, list(combine(every(odd, 0, rest, 1), every(items, 2, rest)))))
    results = [full(x.shape, 0, x.dtype) for x in items]
    for start, values in pieces:
        results = [
            update_slice(whole, x, with_size((0,) * x.ndim, axis, start), with_size((1,) * x.ndim, axis, 2))
            for whole, x in zip(results, values, strict=True)
        ]
    return results
