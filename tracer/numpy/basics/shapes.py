"""Changing shapes, and joining, splitting and padding arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.composites import statistics
from cinn.prim.core.ir import Dim, Shape, Value
from cinn.prim.ops import layout
from cinn.prim.symbolic.algebra import product
from cinn.prim.symbolic.sizes import divides, is_certainly
from cinn.tracer.core.axes import as_axes, as_axis, as_integer, as_shape
from cinn.tracer.core.promotion import Operand, can_cast, convert, promote
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import Function, Raw, function
from cinn.tracer.dispatch.subscripts import slice_window


def _completed(x: Value, shape: Shape) -> Shape:
    """`shape` with its one negative size worked out."""
    open_ = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size < 0]
    if not open_:
        return shape
    rest: Dim = product(size for axis, size in enumerate(shape) if axis not in open_)
    total = x.size
    if len(open_) > 1 or not divides(rest, total):
        raise ShapeError(f"Cannot reshape {x.type} to shape {shape}.")
    return layout.with_size(shape, open_[0], total // rest)


def reshape(a: Value, shape: Any, order: str = "C") -> Value:
    sizes = _completed(a, as_shape(shape, unknown=True))
    if order == "F":
        return transpose(layout.reshape(transpose(a), sizes[::-1]))
    if order != "C" and a.ndim > 1:
        raise UnsupportedError(f"Reshaping in order {order!r}, which depends on the memory layout, is not supported.")
    return layout.reshape(a, sizes)


_reshaped_view = Function("reshape", reshape, view=True)


@function("reshape", new=True)
def _reshape(a: Raw, shape: Raw, order: str = "C", *, copy: bool | None = None) -> Any:
    result = _reshaped_view.apply((a, shape, _as_in_memory(a, order)[1] if order == "A" else order), {})
    if copy is False and type(a) is Tracer and result.storage is not a.storage:
        raise ShapeError(f"{a!r} cannot be given the shape {result.shape} without a copy.")
    return result.read() if copy else result


@function("ndarray.reshape", new=True)
def _reshape_method(a: Raw, *shape: Raw, order: str = "C", copy: bool | None = None) -> Any:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


def ravel(a: Value, order: str = "C") -> Value:
    return reshape(a, (a.size,), order)


_ravelled_view = Function("ravel", ravel, view="contiguous")


def _as_in_memory(a: Any, order: str) -> tuple[Any, str]:
    """`a`, transposed so that an order that follows the memory is C's, if its layout is known."""
    if order not in ("A", "K") or type(a) is not Tracer or (strides := a.element_strides()) is None or 0 in strides:
        return a, order
    a.storage.frame.trace.layout_matters = True
    if order == "A":
        return a, "F" if a.layout_flags().fnc else "C"
    return a.transpose(sorted(range(a.ndim), key=lambda axis: -abs(strides[axis]))), "C"


@function("ravel", new=True)
def _ravel(a: Raw, order: str = "C") -> Any:
    return _ravelled_view.apply(_as_in_memory(a, order), {})


@function("ndarray.flatten", new=True)
def _flatten(a: Raw, order: str = "C") -> Any:
    return _ravel(a, order).read()


@function("transpose", "permute_dims", "ndarray.T", view=True)
def transpose(a: Value, axes: Any = None) -> Value:
    return layout.transpose(a, range(a.ndim)[::-1] if axes is None else as_axes(axes, a.ndim))


@function("ndarray.transpose", view=True)
def _transpose_method(a: Value, *axes: Any) -> Value:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@function("swapaxes", view=True)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    first, second = as_axis(axis1, a.ndim), as_axis(axis2, a.ndim)
    return layout.transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@function("matrix_transpose", "linalg.matrix_transpose", "ndarray.mT", view=True)
def matrix_transpose(x: Value) -> Value:
    return swapaxes(x, -1, -2)


@function("moveaxis", view=True)
def moveaxis(a: Value, source: Any, destination: Any) -> Value:
    sources, destinations = as_axes(source, a.ndim), as_axes(destination, a.ndim)
    if len(sources) != len(destinations):
        raise ShapeError("`moveaxis` needs as many destinations as sources.")
    moved, others = dict(zip(destinations, sources)), (axis for axis in range(a.ndim) if axis not in sources)
    return layout.transpose(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@function("squeeze", view=True)
def squeeze(a: Value, axis: Any = None) -> Value:
    axes = [n for n, size in enumerate(a.shape) if size == 1] if axis is None else as_axes(axis, a.ndim)
    if any(a.shape[n] != 1 for n in axes):
        raise ShapeError(f"Cannot squeeze axis {axis} out of {a.type}: its size is not 1.")
    return layout.reshape(a, [size for n, size in enumerate(a.shape) if n not in axes])


@function("expand_dims", view=True)
def expand_dims(a: Value, axis: Any = 0) -> Value:
    rank = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    axes, sizes = as_axes(axis, rank), iter(a.shape)
    return layout.reshape(a, [1 if n in axes else next(sizes) for n in range(rank)])


@function("broadcast_to", view=True)
def broadcast_to(array: Value, shape: Any) -> Value:
    return layout.broadcast_to(array, as_shape(shape))


@function("broadcast_arrays", view=True)
def broadcast_arrays(*args: Value) -> tuple[Value, ...]:
    shape = layout.broadcast_shapes(*(x.shape for x in args))
    return tuple(layout.broadcast_to(x, shape) for x in args)


def at_least(rank: int, x: Value) -> Value:
    if x.ndim >= rank:
        return x
    return layout.reshape(x, (1,) * (min(rank, 2) - x.ndim) + x.shape + (1,) * (rank == 3))


def _register_at_least(rank: int) -> None:
    @function(f"atleast_{rank}d", view=True)
    def atleast(*arys: Value) -> Any:
        return at_least(rank, arys[0]) if len(arys) == 1 else tuple(at_least(rank, x) for x in arys)


for _rank in (1, 2, 3):
    _register_at_least(_rank)


@function("flip", view=True)
def flip(m: Value, axis: Any = None) -> Value:
    axes = as_axes(axis, m.ndim)
    starts = [size - 1 if n in axes and not is_certainly(size, 0) else 0 for n, size in enumerate(m.shape)]
    return layout.slice_(m, starts, m.shape, [-1 if n in axes else 1 for n in range(m.ndim)])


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
    if len({part.shape for part in parts}) > 1:
        raise ShapeError(f"Cannot stack {', '.join(dict.fromkeys(str(x.type) for x in parts))}: the shapes differ.")
    return statistics.stack(*parts, axis=as_axis(axis, parts[0].ndim + 1))


@function("hstack")
def hstack(tup: Sequence[Value], *, dtype: DType | None = None, casting: str = "same_kind") -> Value:
    parts = [at_least(1, x) for x in tup]
    return concatenate(parts, int(bool(parts) and parts[0].ndim > 1), dtype=dtype, casting=casting)


@function("vstack")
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
