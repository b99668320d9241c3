"""Changing the shape of an array, and the order and direction of its axes."""

from __future__ import annotations

import math
from typing import Any

from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import layout
from cinn.prim.symbolic.sizes import Dim, divides, is_certainly
from cinn.tracer.core.axes import as_axes, as_axis, as_integer, as_shape
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import Function, Raw, function


def _completed(x: Value, shape: Shape) -> Shape:
    """`shape` with its one negative size worked out."""
    open_ = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size < 0]
    if not open_:
        return shape
    rest: Dim = math.prod(size for axis, size in enumerate(shape) if axis not in open_)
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


def with_rank(x: Value, rank: int) -> Value:
    return layout.reshape(x, (1,) * (rank - x.ndim) + x.shape)


@function("fliplr", view=True)
def fliplr(m: Value) -> Value:
    return flip(m, 1)


@function("flipud", view=True)
def flipud(m: Value) -> Value:
    return flip(m, 0)


@function("rot90", view=True)
def rot90(m: Value, k: int = 1, axes: Any = (0, 1)) -> Value:
    if len(axes) != 2:
        raise ShapeError("`rot90` needs two axes.")
    first, second = as_axes(axes, m.ndim)
    turns = as_integer(k, "The number of turns") % 4
    flipped = flip(m, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


@function("rollaxis", view=True)
def rollaxis(a: Value, axis: int, start: int = 0) -> Value:
    axis, start = as_axis(axis, a.ndim), a.ndim if start == a.ndim else as_axis(start, a.ndim)
    return layout.move_axis(a, axis, start - (axis < start))
