"""The primitives that move elements about by indices known only at run time.

Both take one int64 array of indices for each of the increasing `axes`, all of one shape. That shape, followed by the
other axes, is the shape of what is gathered or scattered.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, IndexingError, ShapeError, UnsupportedError
from cinn.prim.core.ir import ArrayType, Primitive, Shape, Tangent, Value, current_location
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.elementwise import ELEMENTWISE, cast, eq, maximum, minimum, select
from cinn.prim.ops.layout import (
    SLICE,
    TRANSPOSE,
    Axes,
    all_batched,
    broadcast,
    reshape,
    same_dtype,
    shifted,
    slice_,
    transpose,
)
from cinn.prim.ops.literals import instantiate
from cinn.prim.ops.reductions import kept_axes
from cinn.prim.symbolic.sizes import Dim, is_certainly, is_empty


def _picked(x: ArrayType, indices: Sequence[ArrayType], axes: Axes) -> ArrayType:
    if not axes or len(axes) != len(indices) or list(axes) != sorted(set(axes) & set(range(len(x.shape)))):
        raise ShapeError(f"Cannot index axes {axes} of {x} with {len(indices)} arrays.")
    if any(index != ArrayType(indices[0].shape, dtypes.int64) for index in indices):
        raise DTypeError(f"Indices must be int64 arrays of one shape, not {', '.join(map(str, indices))}.")
    return ArrayType((*indices[0].shape, *(x.shape[axis] for axis in kept_axes(len(x.shape), axes))), x.dtype)


def _in_front(x: Any, axes: Axes) -> Any:
    return x.transpose((*axes, *kept_axes(x.ndim, axes)))


class Gather(Primitive):
    """An index out of range is clamped."""

    name = "gather"

    def infer(self, x: ArrayType, *indices: ArrayType, axes: Axes) -> ArrayType:
        result = _picked(x, indices, axes)
        if 0 in x.shape and 0 not in result.shape:
            raise IndexingError(f"Cannot take elements from an empty axis of {x}.")
        return result

    def evaluate(self, x: Any, *indices: Any, axes: Axes) -> Any:
        if 0 in x.shape:
            return np.zeros((*indices[0].shape, *_in_front(x, axes).shape[len(axes) :]), x.dtype)
        return _in_front(x, axes)[tuple(index.clip(0, x.shape[axis] - 1) for index, axis in zip(indices, axes))]

    def fold(self, x: Value, *indices: Value, axes: Axes) -> Value | None:
        """One element or row of a view is taken from the array itself, so that its cotangent is as small."""
        node = x.node
        if node is None or indices[0].shape or is_empty(x.shape):
            return None
        source, params, others = node.inputs[:1], node.params, kept_axes(x.ndim, axes)
        if node.primitive is self and not node.inputs[1].shape:
            rest = kept_axes(source[0].ndim, params["axes"])
            return _by_axis(
                source[0], {**dict(zip(params["axes"], node.inputs[1:])), **{rest[n]: i for n, i in zip(axes, indices)}}
            )
        if node.primitive is TRANSPOSE:
            order = [params["axes"][axis] for axis in others]
            row = _by_axis(source[0], {params["axes"][axis]: index for axis, index in zip(axes, indices)})
            return transpose(row, [sorted(order).index(axis) for axis in order])
        if node.primitive is SLICE:
            starts, steps = params["starts"], params["steps"]
            places = {
                n: _in_window(index, x.shape[n], source[0].shape[n], starts[n], steps[n])
                for n, index in zip(axes, indices)
            }
            return slice_(
                _by_axis(source[0], places), *([items[n] for n in others] for items in (starts, x.shape, steps))
            )
        return None

    def tangent(self, tangents: Sequence[Value], result: Value, x: Value, *indices: Value, axes: Axes) -> Value:
        return gather(tangents[0], indices, axes)

    def transpose(self, cotangent: Value, linear: Any, x: Value, *indices: Value, axes: Axes) -> list[Tangent]:
        clamped = [minimum(maximum(index, 0), x.shape[axis] - 1) for index, axis in zip(indices, axes)]
        # Half precision would stop counting after a few hundred uses of one element.
        wide = x.dtype if is_certainly(indices[0].size, 1) else dtypes.widened(x.dtype)
        total = scatter(full(x.shape, 0, wide), cast(cotangent, wide), clamped, axes, "add")
        return [cast(total, x.dtype), *[None] * len(indices)]

    def batch(self, size: Dim, batched: Sequence[bool], x: Value, *indices: Value, axes: Axes) -> Value:
        each = all_batched(size, batched[1:], indices)
        if batched[0]:
            return gather(x, [iota(each[0].shape), *each], (0, *shifted(axes)))
        return gather(x, each, axes)


def _by_axis(x: Value, indices: Mapping[int, Value]) -> Value:
    return gather(x, [indices[axis] for axis in sorted(indices)], sorted(indices))


def _in_window(index: Value, size: Dim, whole: Dim, start: Dim, step: int) -> Value:
    return index if size == whole and step == 1 else minimum(maximum(index, 0), size - 1) * step + start


class ScatterPrimitive(Primitive):
    """`base` with `updates` written (`op` is None) or combined (add, mul, maximum, minimum, and, or, xor) into it.

    An update with an index out of range is dropped. Of several written to one place, any one may win.
    """

    name = "scatter"

    def infer(self, base: ArrayType, updates: ArrayType, *indices: ArrayType, axes: Axes, op: str | None) -> ArrayType:
        same_dtype(self, base, updates)
        if op and base.dtype not in ELEMENTWISE[op].accepts:
            raise DTypeError(f"Cannot scatter {base.dtype} with `{op}`.")
        if (wanted := _picked(base, indices, axes)) != updates:
            raise ShapeError(f"These indices pick {wanted} from {base}, but the updates are {updates}.")
        return base

    def evaluate(self, base: Any, updates: Any, *indices: Any, axes: Axes, op: str | None) -> Any:
        result = base.copy()
        inside = np.all([(index >= 0) & (index < base.shape[axis]) for index, axis in zip(indices, axes)], axis=0)
        places = tuple(index[inside] for index in indices)
        if op:
            ufunc: Any = ELEMENTWISE[op].function
            ufunc.at(_in_front(result, axes), places, updates[inside])
        else:
            _in_front(result, axes)[places] = updates[inside]
        return result

    def fold(self, base: Value, updates: Value, *indices: Value, axes: Axes, op: str | None) -> Value | None:
        if 0 in updates.shape or 0 in base.shape:
            return base
        inner = updates.made_by(self) if op is None and not indices[0].shape else None
        row = inner.inputs[0].made_by(GATHER) if inner and not inner.inputs[2].shape else None
        if inner and row and row.inputs == (base, *indices) and row.params["axes"] == axes:  # x[i][j] = y
            rest = kept_axes(base.ndim, axes)
            places = dict(zip(axes, indices)) | {rest[n]: i for n, i in zip(inner.params["axes"], inner.inputs[2:])}
            return scatter(
                base, inner.inputs[1], [places[n] for n in sorted(places)], sorted(places), inner.params["op"]
            )
        return None

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Value, Value]:
        base, updates, *indices = inputs
        axes, op = params["axes"], params["op"]
        d_base, d_updates = instantiate(tangents[0], base), instantiate(tangents[1], updates)
        if op is None and tangents[1] is not None and not is_certainly(indices[0].size, 1):
            # The value and its tangent must come from the same winner, so the winners are drawn once.
            indices = winners_only(base.shape, indices, axes)
        result = scatter(base, updates, indices, axes, op)
        if op in (None, "add"):
            return result, scatter(d_base, d_updates, indices, axes, op)
        if op == "mul":
            if tangents[1] is not None:
                problem = "A scattered product has no derivative with respect to its updates."
                raise UnsupportedError(problem, current_location.get())
            return result, d_base * scatter(full_like(base, 1), updates, indices, axes, op)
        kept, taken = eq(base, result), eq(updates, gather(result, indices, axes))
        total = scatter(select(kept, d_base, 0), select(taken, d_updates, 0), indices, axes, "add")
        winners = scatter(cast(kept, dtypes.int32), cast(taken, dtypes.int32), indices, axes, "add")
        return result, total / cast(winners, base.dtype)

    def transpose(
        self, cotangent: Value, linear: Sequence[bool], *inputs: Value, axes: Axes, op: str | None
    ) -> Sequence[Tangent]:
        base, updates, *indices = inputs
        if op not in (None, "add"):
            return super().transpose()
        inside = broadcast(_inside(base, indices, axes), updates.shape, range(indices[0].ndim))
        outside = cotangent if op else scatter(cotangent, full_like(updates, 0), indices, axes)
        return [outside, select(inside, gather(cotangent, indices, axes), 0), *[None] * len(indices)]

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, axes: Axes, op: str | None) -> Value:
        base, updates, *indices = all_batched(size, batched, inputs)
        return scatter(base, updates, [iota(indices[0].shape), *indices], (0, *shifted(axes)), op)


def _inside(base: Value, indices: Sequence[Value], axes: Axes) -> Value:
    inside = full(indices[0].shape, True, dtypes.bool_)
    for index, axis in zip(indices, axes):
        inside = inside & (index >= 0) & (index < base.shape[axis])
    return inside


def winners_only(shape: Shape, indices: Sequence[Value], axes: Axes) -> list[Value]:
    """`indices`, with all but the last of those that name one place put out of range."""
    order = reshape(iota((indices[0].size,)), indices[0].shape)
    places = range(len(axes))
    last = scatter(full(tuple(shape[axis] for axis in axes), -1, dtypes.int64), order, indices, places, "maximum")
    return [select(eq(gather(last, indices, places), order), indices[0], -1), *indices[1:]]


GATHER, SCATTER = Gather(), ScatterPrimitive()


def gather(x: Value, indices: Sequence[Value], axes: Sequence[int]) -> Value:
    return GATHER.bind(x, *indices, axes=tuple(axes))


def scatter(base: Value, updates: Value, indices: Sequence[Value], axes: Sequence[int], op: str | None = None) -> Value:
    return SCATTER.bind(base, updates, *indices, axes=tuple(axes), op=op)
