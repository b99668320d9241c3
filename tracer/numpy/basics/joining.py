"""Joining arrays and splitting them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites import statistics
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.symbolic.sizes import distinct
from cinn.tracer.core.axes import as_axis, as_integer
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.promotion import Operand, can_cast, convert, promote
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.dispatch.subscripts import slice_window
from cinn.tracer.numpy.basics.shapes import at_least, ravel, squeeze, with_rank


def _joinable(arrays: Sequence[Operand], dtype: DType | None, casting: str) -> list[Value]:
    if not arrays:
        raise ShapeError("At least one array is needed to join.")
    if dtype is None:
        return promote(*arrays)
    for x in arrays:
        if not can_cast(x.dtype, dtype, casting):
            raise DTypeError(f"Cannot cast from {x.dtype} to {dtype} by rule {casting!r}.")
    return [convert(x, dtype) for x in arrays]


@function("concatenate", "concat")
def concatenate(
    arrays: Sequence[Value],
    axis: int | None = 0,
    out: None = None,
    *,
    dtype: DType | None = None,
    casting: str = "same_kind",
) -> Value:
    parts = _joinable(arrays, dtype, casting)
    if axis is None:
        parts, axis = list(map(ravel, parts)), 0
    if len({part.ndim for part in parts}) > 1 or not parts[0].ndim:
        listed = ", ".join(dict.fromkeys(str(part.type) for part in parts))
        raise ShapeError(f"Cannot concatenate {listed}: all must have the same number of axes, at least one.")
    return layout.concatenate(parts, as_axis(axis, parts[0].ndim))


@function("stack")
def stack(
    arrays: Sequence[Value], axis: int = 0, out: None = None, *, dtype: DType | None = None, casting: str = "same_kind"
) -> Value:
    parts = _joinable(arrays, dtype, casting)
    if len(distinct(part.shape for part in parts)) > 1:
        raise ShapeError(f"Cannot stack {', '.join(dict.fromkeys(str(x.type) for x in parts))}: the shapes differ.")
    return statistics.stack(*parts, axis=as_axis(axis, parts[0].ndim + 1))


@function("hstack")
def hstack(tup: Sequence[Value], *, dtype: DType | None = None, casting: str = "same_kind") -> Value:
    parts = [at_least(1, x) for x in tup]
    return concatenate(parts, int(bool(parts) and parts[0].ndim > 1), dtype=dtype, casting=casting)


@function("vstack", "row_stack")
def vstack(tup: Sequence[Value], *, dtype: DType | None = None, casting: str = "same_kind") -> Value:
    return concatenate([at_least(2, x) for x in tup], 0, dtype=dtype, casting=casting)


@function("array_split", view=True)
def array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    axis = as_axis(axis, ary.ndim)
    size, cuts = ary.shape[axis], indices_or_sections
    if not np.ndim(cuts):
        count = as_integer(cuts, "The number of sections")
        if count <= 0:
            raise ShapeError("The number of sections must be greater than 0.")
        cuts = list(itertools.accumulate(size // count + (n < size % count) for n in range(count - 1)))
    bounds = itertools.pairwise([None, *cuts, None])
    return [layout.slice_axis(ary, axis, *slice_window(slice(*pair), size)) for pair in bounds]


@function("split", view=True)
def split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ShapeError(f"Axis {axis} of {ary.type} cannot be split into {indices_or_sections} equal parts.")
    return parts


@function("unstack", view=True)
def unstack(x: Value, *, axis: int = 0) -> tuple[Value, ...]:
    axis = as_axis(axis, x.ndim)
    return tuple(squeeze(layout.slice_axis(x, axis, n, 1), axis) for n in range(x.shape[axis]))


@function("column_stack")
def column_stack(tup: Sequence[Value]) -> Value:
    return concatenate([x if x.ndim > 1 else layout.reshape(x, (x.size, 1)) for x in tup], 1)


@function("dstack")
def dstack(tup: Sequence[Value]) -> Value:
    return concatenate([at_least(3, x) for x in tup], 2)


@function("block", new=True)
def block(arrays: Raw) -> Value:
    def parsed(item: Any, depth: int) -> Any:
        if isinstance(item, tuple):
            raise DTypeError("The blocks of `block` must be arranged in lists, not tuples.")
        if not isinstance(item, list):
            leaves.append((as_value(item), depth))
            return leaves[-1][0]
        if not item:
            raise ShapeError("A list of blocks cannot be empty.")
        return [parsed(inner, depth + 1) for inner in item]

    def joined(item: Any, axis: int) -> Value:
        return concatenate([joined(x, axis + 1) for x in item], axis) if axis else with_rank(item, rank)

    leaves: list[tuple[Value, int]] = []
    tree, depth = parsed(arrays, 0), leaves[0][1]
    if any(other != depth for _, other in leaves):
        raise ShapeError("The lists of `block` must all be nested to the same depth.")
    rank = max(depth, *(x.ndim for x, _ in leaves))
    return joined(tree, -depth)


def _register_split(name: str, rank: int, axis: int) -> None:
    @function(name, view=True)
    def along_fixed_axis(ary: Value, indices_or_sections: Any) -> list[Value]:
        if ary.ndim < rank:
            raise ShapeError(f"`{name}` needs at least {rank} axes, but got {ary.type}.")
        return split(ary, indices_or_sections, min(axis, ary.ndim - 1))


for _split in (("hsplit", 1, 1), ("vsplit", 2, 0), ("dsplit", 3, 2)):
    _register_split(*_split)
