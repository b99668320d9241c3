"""`lax.gather` and the `lax.scatter` family, which describe windows by XLA's dimension numbers."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.reductions import kept_axes
from cinn.tracer.core.axes import as_axes, as_shape
from cinn.tracer.core.promotion import Operand
from cinn.tracer.dispatch.entries import function
from cinn.tracer.dispatch.subscripts import basic_get
from cinn.tracer.numpy.basics.indexing import Places, as_mode
from cinn.tracer.numpy.basics.updates import updated


class GatherDimensionNumbers(NamedTuple):
    offset_dims: Sequence[int]
    collapsed_slice_dims: Sequence[int]
    start_index_map: Sequence[int]
    operand_batching_dims: Sequence[int] = ()
    start_indices_batching_dims: Sequence[int] = ()


class ScatterDimensionNumbers(NamedTuple):
    update_window_dims: Sequence[int]
    inserted_window_dims: Sequence[int]
    scatter_dims_to_operand_dims: Sequence[int]
    operand_batching_dims: Sequence[int] = ()
    scatter_indices_batching_dims: Sequence[int] = ()


class GatherScatterMode(enum.StrEnum):
    CLIP = "clip"
    FILL_OR_DROP = "fill"
    PROMISE_IN_BOUNDS = "promise_in_bounds"


def _indices(x: Value, starts: Value, numbers: Any, sizes: Shape, mode: str) -> list[Value]:
    """For each axis of `x`, the positions in all the windows. With "fill", a window that sticks out is all outside."""
    offsets, collapsed, mapped, batched, partners = numbers
    if not starts.ndim or starts.dtype not in dtypes.INTEGER or starts.shape[-1] != len(mapped):
        raise DTypeError(f"The indices must be integers with a last axis of size {len(mapped)}, not {starts.type}.")
    kept = kept_axes(x.ndim, as_axes((*collapsed, *batched), x.ndim))
    offsets, mapped = as_axes(offsets, starts.ndim - 1 + len(offsets)), as_axes(mapped, x.ndim)
    fits = len(sizes) == x.ndim and all(size <= whole for size, whole in zip(sizes, x.shape))
    if not fits or len(kept) != len(offsets) or [x.shape[n] for n in batched] != [starts.shape[n] for n in partners]:
        raise ShapeError(f"{numbers} with windows of shape {sizes} does not fit {x.type} and indices {starts.type}.")
    outer = kept_axes(starts.ndim - 1 + len(offsets), offsets)
    extents = dict(zip(outer, starts.shape)) | {place: sizes[axis] for place, axis in zip(offsets, kept)}
    shape = tuple(extents[place] for place in range(len(extents)))
    places = dict(zip(kept, offsets)) | {axis: outer[partner] for axis, partner in zip(batched, partners)}
    indices = [iota(shape, places[axis]) if axis in places else full(shape, 0, dtypes.int64) for axis in range(x.ndim)]
    for number, axis in enumerate(mapped):
        start, last = e.cast(basic_get(starts, [..., number]), dtypes.int64), x.shape[axis] - sizes[axis]
        moved = e.minimum(e.maximum(start, 0), last)
        start = e.select(e.eq(start, moved), start, x.shape[axis]) if mode == "fill" else moved
        indices[axis] = indices[axis] + layout.broadcast(start, shape, outer)
    return indices


@function("lax.gather")
def gather(
    operand: Value,
    start_indices: Value,
    dimension_numbers: Any,
    slice_sizes: Any,
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: str | None = None,
    fill_value: Operand | None = None,
) -> Value:
    """The windows of `slice_sizes` at `start_indices`. By default one that sticks out is moved inside."""
    mode = as_mode(mode or "clip")
    indices = _indices(operand, start_indices, dimension_numbers, as_shape(slice_sizes), mode)
    return Places(operand.shape, indices, mode).read(operand, fill_value)


def _scatter(name: str, ufunc_name: str | None) -> None:
    @function(f"lax.{name}")
    def scatter(
        operand: Value,
        scatter_indices: Value,
        updates: Value,
        dimension_numbers: Any,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: str | None = None,
    ) -> Value:
        """`operand` with windows of `updates` at `scatter_indices`. By default one that sticks out is dropped."""
        offsets, inserted, _, batched, _ = dimension_numbers
        window = dict(zip(kept_axes(operand.ndim, (*inserted, *batched)), as_axes(offsets, updates.ndim)))
        sizes = tuple(updates.shape[window[axis]] if axis in window else 1 for axis in range(operand.ndim))
        mode = as_mode(mode or "drop")
        indices = _indices(operand, scatter_indices, dimension_numbers, sizes, mode)
        if updates.type != (indices[0].shape, operand.dtype):
            raise ShapeError(f"The updates must be {operand.dtype} of shape {indices[0].shape}, not {updates.type}.")
        return updated(operand, tuple(indices), ufunc_name, updates, mode, bool(unique_indices))


_scatter("scatter", None)
for _name, _ufunc in {"add": "add", "sub": "subtract", "mul": "multiply", "min": "minimum", "max": "maximum"}.items():
    _scatter(f"scatter_{_name}", _ufunc)
