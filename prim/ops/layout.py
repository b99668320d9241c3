"""The primitives that move elements about by indices known at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import ArrayType, Linear, Primitive, Shape, Tangent, Value, current_location
from cinn.prim.ops.literals import instantiate, refilled, repeated
from cinn.prim.symbolic.sizes import Dim, agree, is_symbolic, structural

T = TypeVar("T")
Axes = tuple[int, ...]


class Broadcast(Linear):
    """Axis `i` of the input becomes axis `axes[i]` of the result, with its size unchanged. `axes` is increasing."""

    name = "broadcast"
    adjoint: Callable[[Value, Sequence[int]], Value]  # The sum over axes, which `reductions` defines.

    def infer(self, x: ArrayType, shape: Shape, axes: Axes) -> ArrayType:
        if x.shape != tuple(shape[axis] for axis in axes) or list(axes) != sorted(set(axes)):
            raise ShapeError(f"Cannot broadcast {x} to axes {axes} of shape {shape}.")
        return ArrayType(shape, x.dtype)

    def evaluate(self, x: Any, shape: Shape, axes: Axes) -> Any:
        return np.broadcast_to(x.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)]), shape)

    def fold(self, x: Value, shape: Shape, axes: Axes) -> Value | None:
        if inner := x.made_by(self):
            return self.bind(inner.inputs[0], shape=shape, axes=tuple(axes[axis] for axis in inner.params["axes"]))
        return x if x.shape == shape else refilled(x, shape)

    def transpose(self, cotangent: Value, linear: Any, x: Value, shape: Shape, axes: Axes) -> list[Tangent]:
        return [self.adjoint(cotangent, [axis for axis in range(len(shape)) if axis not in axes])]

    def batch(self, size: Dim, batched: Any, x: Value, shape: Shape, axes: Axes) -> Value:
        return self.bind(x, shape=(size, *shape), axes=(0, *shifted(axes)))


class Reshape(Linear):
    name = "reshape"

    def infer(self, x: ArrayType, shape: Shape) -> ArrayType:
        if not agree(math.prod(x.shape), math.prod(shape)) or any(type(size) is int and size < 0 for size in shape):
            raise ShapeError(f"Cannot reshape {x} to shape {shape}.")
        return ArrayType(shape, x.dtype)

    def evaluate(self, x: Any, shape: Shape) -> Any:
        return x.reshape(shape)

    def fold(self, x: Value, shape: Shape) -> Value | None:
        if x.shape == shape:
            return x
        if inner := x.made_by(self):
            return self.bind(inner.inputs[0], shape=shape)
        return refilled(x, shape)

    def transpose(self, cotangent: Value, linear: Any, x: Value, shape: Shape) -> list[Tangent]:
        return [reshape(cotangent, x.shape)]

    def batch(self, size: Dim, batched: Any, x: Value, shape: Shape) -> Value:
        return reshape(x, (size, *shape))


class Transpose(Linear):
    name = "transpose"

    def infer(self, x: ArrayType, axes: Axes) -> ArrayType:
        if sorted(axes) != list(range(len(x.shape))):
            raise ShapeError(f"{axes} is not a permutation of the axes of {x}.")
        return ArrayType(tuple(x.shape[axis] for axis in axes), x.dtype)

    def evaluate(self, x: Any, axes: Axes) -> Any:
        return x.transpose(axes)

    def fold(self, x: Value, axes: Axes) -> Value | None:
        if axes == tuple(range(x.ndim)):
            return x
        if inner := x.made_by(self):
            return transpose(inner.inputs[0], [inner.params["axes"][axis] for axis in axes])
        return refilled(x, tuple(x.shape[axis] for axis in axes))

    def transpose(self, cotangent: Value, linear: Any, x: Value, axes: Axes) -> list[Tangent]:
        return [transpose(cotangent, [axes.index(axis) for axis in range(x.ndim)])]

    def batch(self, size: Dim, batched: Any, x: Value, axes: Axes) -> Value:
        return transpose(x, (0, *shifted(axes)))


def _check_window(x: ArrayType, starts: Shape, steps: Axes, shape: Shape) -> None:
    fits = len(starts) == len(steps) == len(shape) == len(x.shape) and 0 not in steps
    for extent, start, step, size in zip(x.shape, starts, steps, shape):
        if all(isinstance(n, int) for n in (extent, start, size)) and not is_symbolic(extent, start, size) and size:
            fits &= size > 0 and 0 <= start < extent and 0 <= start + (size - 1) * step < extent
    if not fits:
        raise ShapeError(f"A window of shape {shape}, from {starts} in steps of {steps}, does not fit in {x}.")


def key_of(starts: Shape, steps: Axes, shape: Shape) -> tuple[Any, ...]:
    """NumPy's key for a window."""
    stops = [start + size * step for start, step, size in zip(starts, steps, shape)]
    slices = (slice(start, stop if stop >= 0 else None, step) for start, stop, step in zip(starts, stops, steps))
    return (*(window if size else slice(0) for window, size in zip(slices, shape)), ...)


class Slice(Linear):
    """The window of `shape` whose element `i` is `x[starts + i * steps]`. A step may be negative."""

    name = "slice"

    def infer(self, x: ArrayType, starts: Shape, steps: Axes, shape: Shape) -> ArrayType:
        _check_window(x, starts, steps, shape)
        return ArrayType(shape, x.dtype)

    def evaluate(self, x: Any, starts: Shape, steps: Axes, shape: Shape) -> Any:
        return x[key_of(starts, steps, shape)]

    def fold(self, x: Value, starts: Shape, steps: Axes, shape: Shape) -> Value | None:
        if shape == x.shape and set(steps) <= {1}:
            return x
        if inner := x.made_by(self):
            base = list(zip(inner.params["starts"], inner.params["steps"]))
            starts = tuple(first + start * pace for (first, pace), start in zip(base, starts))
            return slice_(inner.inputs[0], starts, shape, [step * pace for (_, pace), step in zip(base, steps)])
        write = x.made_by(UPDATE_SLICE)
        if write and write.inputs[1].shape == shape and write.params == {"starts": starts, "steps": steps}:
            return write.inputs[1]
        return refilled(x, shape)

    def transpose(
        self, cotangent: Value, linear: Any, x: Value, starts: Shape, steps: Axes, shape: Shape
    ) -> list[Tangent]:
        return [update_slice(instantiate(None, x), cotangent, starts, steps)]

    def batch(self, size: Dim, batched: Any, x: Value, starts: Shape, steps: Axes, shape: Shape) -> Value:
        return slice_(x, (0, *starts), (size, *shape), (1, *steps))


class UpdateSlice(Primitive):
    """`base` with a window, as in `slice`, replaced by `update`. Padding is an update of a `full` array."""

    name = "update_slice"

    def infer(self, base: ArrayType, update: ArrayType, starts: Shape, steps: Axes) -> ArrayType:
        same_dtype(self, base, update)
        _check_window(base, starts, steps, update.shape)
        return base

    def evaluate(self, base: Any, update: Any, starts: Shape, steps: Axes) -> Any:
        result = base.copy()
        result[key_of(starts, steps, update.shape)] = update
        return result

    def fold(self, base: Value, update: Value, starts: Shape, steps: Axes) -> Value | None:
        if update.shape == base.shape and set(steps) <= {1}:
            return update
        return base if 0 in update.shape else None

    def tangent(self, tangents: Sequence[Tangent], result: Value, *inputs: Value, **params: Any) -> Value:
        return self.bind(*map(instantiate, tangents, inputs), **params)

    def transpose(
        self, cotangent: Value, linear: Sequence[bool], base: Value, update: Value, starts: Shape, steps: Axes
    ) -> list[Tangent]:
        inside = slice_(cotangent, starts, update.shape, steps)  # It is read first, so that the rest stays in place.
        return [update_slice(cotangent, instantiate(None, update), starts, steps) if linear[0] else None, inside]

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, starts: Shape, steps: Axes) -> Value:
        base, update = all_batched(size, batched, inputs)
        return update_slice(base, update, (0, *starts), (1, *steps))


class Concatenate(Primitive):
    name = "concatenate"

    def infer(self, *parts: ArrayType, axis: int) -> ArrayType:
        same_dtype(self, *parts)
        if len({(len(part.shape), with_size(part.shape, axis, 0)) for part in parts}) != 1:
            listed = ", ".join(map(str, dict.fromkeys(parts)))
            raise ShapeError(f"Cannot concatenate {listed} along axis {axis}: the other axes must agree.")
        return ArrayType(with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype)

    def evaluate(self, *parts: Any, axis: int) -> Any:
        return np.concatenate(parts, axis)

    def fold(self, *parts: Value, axis: int) -> Value | None:
        kept = [part for part in parts if part.shape[axis] != 0] or [parts[0]]
        if len(kept) == 1:
            return kept[0]
        return concatenate(kept, axis) if len(kept) < len(parts) else None

    def tangent(self, tangents: Sequence[Tangent], result: Value, *parts: Value, axis: int) -> Value:
        return concatenate(list(map(instantiate, tangents, parts)), axis)

    def transpose(self, cotangent: Value, linear: Any, *parts: Value, axis: int) -> list[Tangent]:
        sizes = [part.shape[axis] for part in parts]
        return [slice_axis(cotangent, axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]

    def batch(self, size: Dim, batched: Sequence[bool], *parts: Value, axis: int) -> Value:
        return concatenate(all_batched(size, batched, parts), axis + 1)


BROADCAST, RESHAPE, TRANSPOSE = Broadcast(), Reshape(), Transpose()
SLICE, UPDATE_SLICE, CONCATENATE = Slice(), UpdateSlice(), Concatenate()


def same_dtype(primitive: Primitive, *inputs: ArrayType) -> None:
    if any(x.dtype != inputs[0].dtype for x in inputs):
        raise DTypeError(f"`{primitive}` needs one dtype, but got {', '.join(map(str, dict.fromkeys(inputs)))}.")


def shifted(axes: Sequence[int]) -> Axes:
    """The same axes once a batch axis is in front."""
    return tuple(axis + 1 for axis in axes)


def with_size(shape: Sequence[T], axis: int, size: T) -> tuple[T, ...]:
    """A shape, or anything else with an item for each axis, with one item replaced."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def all_batched(size: Dim, batched: Sequence[bool], inputs: Sequence[Value]) -> list[Value]:
    """`inputs`, with a batch axis added to those that lack one."""
    return [x if flag else broadcast(x, (size, *x.shape), range(1, x.ndim + 1)) for x, flag in zip(inputs, batched)]


def broadcast(x: Value, shape: Shape, axes: Sequence[int]) -> Value:
    return BROADCAST.bind(x, shape=tuple(shape), axes=tuple(axes))


@structural
def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that NumPy would broadcast to. A symbolic size matches only itself and 1."""
    rank = max(map(len, shapes), default=0)
    sizes = [{shape[axis] for shape in shapes if len(shape) >= -axis} - {1} for axis in range(-rank, 0)]
    if any(len(found) > 1 for found in sizes):
        raise ShapeError(
            f"Shapes {' and '.join(map(str, shapes))} cannot be broadcast together.", current_location.get()
        )
    return tuple(found.pop() if found else 1 for found in sizes)


@structural
def broadcast_to(x: Value, shape: Shape) -> Value:
    """Broadcasts as NumPy does."""
    if x.shape == shape:
        return x
    extra = len(shape) - x.ndim
    if extra < 0 or any(size not in (1, wanted) for size, wanted in zip(x.shape, shape[extra:])):
        raise ShapeError(f"Cannot broadcast {x.type} to shape {tuple(shape)}.", current_location.get())
    axes = [axis for axis, size in enumerate(x.shape, extra) if size != 1]
    return broadcast(reshape(x, tuple(shape[axis] for axis in axes)), shape, axes)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    return RESHAPE.bind(x, shape=tuple(shape))


def before_reshapes(x: Value) -> Value:
    """The value that has the same elements in the same order, and is no reshape."""
    while node := x.made_by(RESHAPE):
        x = node.inputs[0]
    return x


def transpose(x: Value, axes: Sequence[int]) -> Value:
    return TRANSPOSE.bind(x, axes=tuple(axes))


def move_axis(x: Value, source: int, destination: int) -> Value:
    axes = list(range(x.ndim))
    axes.insert(destination % x.ndim, axes.pop(source))
    return transpose(x, axes)


def slice_(x: Value, starts: Sequence[Dim], shape: Sequence[Dim], steps: Sequence[int] | None = None) -> Value:
    return SLICE.bind(x, starts=tuple(starts), steps=_steps(steps, shape), shape=tuple(shape))


def slice_axis(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    starts, steps = with_size((0,) * x.ndim, axis, start), with_size((1,) * x.ndim, axis, step)
    return slice_(x, starts, with_size(x.shape, axis, size), steps)


def update_slice(base: Value, update: Value, starts: Sequence[Dim], steps: Sequence[int] | None = None) -> Value:
    return UPDATE_SLICE.bind(base, update, starts=tuple(starts), steps=_steps(steps, update.shape))


@structural
def _steps(steps: Sequence[int] | None, shape: Sequence[Dim]) -> Axes:
    """A step means nothing along an axis of one element; making it 1 lets equal windows compare equal."""
    return tuple(1 if steps is None or size in (0, 1) else steps[axis] for axis, size in enumerate(shape))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    return CONCATENATE.bind(*parts, axis=axis)


def pad(x: Value, widths: Sequence[tuple[Dim, Dim]], fill: Value | complex = 0) -> Value:
    """`x` with `(before, after)` copies of the scalar `fill` along each axis."""
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))
    border = broadcast_to(fill, shape) if isinstance(fill, Value) else repeated(shape, fill, x.dtype)
    return update_slice(border, x, [before for before, _ in widths])
