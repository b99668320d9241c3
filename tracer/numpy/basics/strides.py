"""Views that show an element twice or skip across axes: sliding windows, diagonals and `as_strided`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.indexing import gather
from cinn.prim.routines import convolution
from cinn.prim.symbolic.algebra import dense_strides
from cinn.tracer.core.axes import as_axes, as_axis, as_integer, as_shape
from cinn.tracer.core.operands import is_cupy_array
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.core.views import RealStep
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.basics.creation import asarray
from cinn.tracer.numpy.basics.shapes import moveaxis, ravel


class FunctionMap(NamedTuple):
    """A view given by functions on Values. It is a ViewMap."""

    read: Callable[[Value], Value]
    real: RealStep
    write: Callable[[Value, Value], Value] | None = None

    def strides(self, strides: Any) -> None:
        return None

    def real_steps(self) -> list[RealStep]:
        return [self.real]


def _stride_trick(array: Any, name: str, *arguments: Any) -> Any:
    tricks = importlib.import_module(f"{'cupy' if is_cupy_array(array) else 'numpy'}.lib.stride_tricks")
    return getattr(tricks, name)(array, *arguments)


def view_through(x: Any, read: Callable[[Value], Value], real: RealStep, write: Any = None) -> Tracer:
    """The view that always shows `read` of `x`. Without `write(old, update)` it is read-only."""
    parent = asarray(x)
    view = parent.viewed_at(read(parent.read()), FunctionMap(read, real, write))
    view.readonly |= write is None
    return view


def windows(x: Value, axis: int, width: int) -> Value:
    """`x` with a new last axis, along which it steps through `axis` again: `result[i, ..., j]` is `x[i + j, ...]`."""
    if not width:
        return full((*layout.with_size(x.shape, axis, x.shape[axis] + 1), 0), 0, x.dtype)
    return layout.move_axis(convolution.windows(x, axis, width, 1, 1), axis, -1)


@function("lib.stride_tricks.sliding_window_view")
def sliding_window_view(x: Raw, window_shape: Any, axis: Any = None, *, writeable: bool = False) -> Tracer:
    if writeable:
        raise UnsupportedError("Sliding windows overlap, so `writeable=True` is not supported.")
    widths = as_shape(window_shape)

    def read(value: Value) -> Value:
        given = range(value.ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
        axes = [as_axis(number, value.ndim) for number in given]
        if len(axes) != len(widths):
            raise ShapeError(f"A window of shape {widths} needs {len(widths)} axes to slide along, not {len(axes)}.")
        for number, width in zip(axes, widths):
            if width > value.shape[number]:
                raise ShapeError(f"A window of shape {widths} is larger than the array.")
            value = windows(value, number, width)
        return value

    return view_through(x, read, (_stride_trick, "sliding_window_view", widths, axis))


@function("lib.stride_tricks.as_strided")
def as_strided(x: Raw, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Tracer:
    """The result is read-only, and must lie within a C-contiguous `x`."""
    array = asarray(x)
    flags, itemsize = array.layout_flags(), array.dtype.itemsize
    array.storage.frame.trace.layout_matters = True
    if flags is None or not flags.c_contiguous:
        raise UnsupportedError("`as_strided` needs a C-contiguous array.", advice="Pass np.ascontiguousarray of it.")
    sizes = array.shape if shape is None else as_shape(shape)
    given = [itemsize * step for step in dense_strides(sizes)] if strides is None else as_shape(strides, unknown=True)
    if len(given) != len(sizes):
        raise ShapeError("`as_strided` needs one stride for each axis.")
    steps = [stride // itemsize if size > 1 else 0 for stride, size in zip(given, sizes)]
    last = sum(step * (size - 1) for step, size in zip(steps, sizes))
    if any(stride % itemsize for stride in given) or (all(sizes) and (min([0, *steps]) < 0 or last >= array.size)):
        raise UnsupportedError("`as_strided` may show only whole elements of the array that it is given.")

    def read(value: Value) -> Value:
        places = sum((iota(sizes, axis) * step for axis, step in enumerate(steps)), full(sizes, 0, dtypes.int64))
        return gather(ravel(value), [places], [0])

    return view_through(array, read, (_stride_trick, "as_strided", sizes, tuple(given)))


def diagonal_of(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    if x.ndim < 2:
        raise ShapeError(f"{x.type} has no diagonal: that needs at least two axes.")
    offset = as_integer(offset, "The offset of a diagonal")
    x = moveaxis(x, as_axes((axis1, axis2), x.ndim), (-2, -1))
    *rest, rows, columns = x.shape
    count = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = (offset if offset >= 0 else -offset * columns) if count else 0
    return layout.slice_axis(layout.reshape(x, (*rest, rows * columns)), len(rest), start, count, columns + 1)


@function("diagonal")
def diagonal(a: Raw, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    return view_through(a, lambda value: diagonal_of(value, offset, axis1, axis2), (np.diagonal, offset, axis1, axis2))


@function("linalg.diagonal")
def _last_diagonal(x: Raw, *, offset: int = 0) -> Tracer:
    return diagonal(x, offset, -2, -1)
