"""Convolution, as a matrix product with the image's patches.

An image is `[batch, *space, group, channel]` and weights are `[group, *window, channel in, channel out]`. There is no
padding here: that is done to the image first. The two primitives are each other's transposes, and both expand to views,
products and sums just before a program is lowered.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.composite import unlocated
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import ArrayType, Primitive, Shape, Tangent, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import add, cast
from cinn.prim.ops.layout import Axes, all_batched, broadcast, move_axis, reshape, slice_axis, transpose
from cinn.prim.ops.reductions import matmul, matrix_transpose, reduce
from cinn.prim.routines.cumulative import flipped
from cinn.prim.symbolic.sizes import Dim, by_formula, is_symbolic

_MOST_UNROLLED = 49  # Terms of a sum that is cheaper written out than as a matrix product.


def window_count(size: Dim, window: int, stride: int, dilation: int) -> Dim:
    return max((size - (window - 1) * dilation - 1) // stride + 1, 0)


def windows(x: Value, axis: int, window: int, stride: int, dilation: int) -> Value:
    """`x` with `axis` replaced by two: element `[k, i]` of them is `x[k * dilation + i * stride]`.

    Copies of the axis, laid end to end and cut into slightly longer rows, are each shifted against the last. All the
    steps are views, and the index algebra reduces them to that one expression.
    """
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    row = size + dilation
    copies = -(-window * row // size)
    repeated = broadcast(x, (*before, copies, size, *after), [n + (n >= axis) for n in range(x.ndim)])
    line = slice_axis(reshape(repeated, (*before, copies * size, *after)), axis, 0, window * row)
    rows = reshape(line, (*before, window, row, *after))
    return slice_axis(rows, axis + 1, 0, window_count(size, window, stride, dilation), stride)


def spaced(x: Value, edges: Sequence[tuple[Dim, Dim]], steps: Sequence[int], fill: Value | complex = 0) -> Value:
    """`x` with its elements `steps` apart and `(before, after)` more on each axis. A negative edge cuts some off."""
    reach = [
        size if step == 1 else (size - 1) * step + 1 if size else 0 for size, step in zip(x.shape, steps, strict=True)
    ]
    shape = [low + size + high for size, (low, high) in zip(reach, edges, strict=True)]
    if any(size < 0 for size in shape):
        raise ShapeError(f"The padding {list(edges)} cuts off more than all of {x.type}.")
    whole = tuple(max(low, 0) + size + max(high, 0) for size, (low, high) in zip(reach, edges))
    border = layout.broadcast_to(fill, whole) if isinstance(fill, Value) else full(whole, fill, x.dtype)
    padded = layout.update_slice(border, x, [max(low, 0) for low, _ in edges], steps)
    return layout.slice_(padded, [max(-low, 0) for low, _ in edges], shape)


@dataclass(frozen=True)
class ConvolutionShape:
    """`planar` says that in memory the channels come before the space, which decides how the patches are laid out."""

    image: ArrayType
    window: Shape
    outputs: int  # channels, in each group
    strides: Axes
    dilations: Axes
    planar: bool

    @property
    def places(self) -> Shape:
        return tuple(map(window_count, self.image.shape[1:-2], self.window, self.strides, self.dilations))

    @property
    def weights(self) -> ArrayType:
        *_, groups, channels = self.image.shape
        return ArrayType((groups, *self.window, channels, self.outputs), self.image.dtype)

    @property
    def result(self) -> ArrayType:
        return ArrayType((self.image.shape[0], *self.places, self.image.shape[-2], self.outputs), self.image.dtype)

    def __str__(self) -> str:
        return f"strides {self.strides}, dilations {self.dilations}"


def _patches(x: Value, geometry: ConvolutionShape) -> Value:
    """`[batch, *places, group, *window, channel]`."""
    rank = len(geometry.window)
    for number, sizes in enumerate(zip(geometry.window, geometry.strides, geometry.dilations)):
        x = windows(x, 1 + 2 * number, *sizes)
    return transpose(x, (0, *range(2, 2 * rank + 1, 2), x.ndim - 2, *range(1, 2 * rank, 2), x.ndim - 1))


def _as_matrices(x: Value, geometry: ConvolutionShape) -> Value:
    """`[batch, group, channel and window, place]` if planar, and else `[group, place, window and channel]`."""
    patches, rank = _patches(x, geometry), len(geometry.window)
    batch, *_, groups, channels = x.shape
    places, depth, window = prod(geometry.places), prod(geometry.window) * channels, range(rank + 2, 2 * rank + 2)
    if geometry.planar:
        ordered = transpose(patches, (0, rank + 1, patches.ndim - 1, *window, *range(1, rank + 1)))
        return reshape(ordered, (batch, groups, depth, places))
    return reshape(move_axis(patches, rank + 1, 0), (groups, batch * places, depth))


def _channels_first(x: Value) -> Value:
    return transpose(x, (0, x.ndim - 2, x.ndim - 1, *range(1, x.ndim - 2)))


def _channels_last(x: Value) -> Value:
    return transpose(x, (0, *range(3, x.ndim), 1, 2))


def _is_stencil(geometry: ConvolutionShape) -> bool:
    return geometry.outputs == 1 and prod(geometry.window) * geometry.image.shape[-1] <= _MOST_UNROLLED


def _taps(x: Value, geometry: ConvolutionShape) -> list[Value]:
    """What each weight of a stencil is multiplied by, in the order of the weights and laid out as in memory."""
    shape, steps = geometry.result.shape, (1, *geometry.strides, 1, 1)
    taps = []
    for *offsets, channel in itertools.product(*map(range, geometry.weights.shape[1:-1])):
        starts = (0, *(offset * dilation for offset, dilation in zip(offsets, geometry.dilations)), 0, channel)
        taps.append(layout.slice_(widen(x), starts, shape, steps))
    return list(map(_channels_first, taps)) if geometry.planar else taps


def _forward(x: Value, w: Value, geometry: ConvolutionShape) -> Value:
    (batch, *places, groups, outputs), depth = geometry.result.shape, prod(w.shape[1:-1])
    if _is_stencil(geometry):
        taps, columns = _taps(x, geometry), widen(reshape(w, (groups, depth)))
        axis = 1 if geometry.planar else x.ndim - 2
        factors = (reshape(slice_axis(columns, 1, number, 1), (groups,)) for number in range(depth))
        total = functools.reduce(add, (tap * broadcast(f, tap.shape, [axis]) for tap, f in zip(taps, factors)))
        return cast(_channels_last(total) if geometry.planar else total, x.dtype)
    if outputs == 1:  # A product would store the patches, only to read each once.
        patches = _patches(widen(x), geometry)
        weights = broadcast(reshape(widen(w), w.shape[:-1]), patches.shape, range(len(places) + 1, patches.ndim))
        total = reduce("add", patches * weights, range(len(places) + 2, patches.ndim))
        return cast(reshape(total, geometry.result.shape), x.dtype)
    patches = _as_matrices(x, geometry)
    if geometry.planar:
        rows = reshape(transpose(w, (0, w.ndim - 1, w.ndim - 2, *range(1, w.ndim - 2))), (groups, outputs, depth))
        y = matmul(broadcast(rows, (batch, *rows.shape), (1, 2, 3)), patches)
        return _channels_last(reshape(y, (batch, groups, outputs, *places)))
    y = matmul(patches, reshape(w, (groups, depth, outputs)))
    return move_axis(reshape(y, (groups, batch, *places, outputs)), 0, -2)


def _to_weights(x: Value, y: Value, geometry: ConvolutionShape) -> Value:
    (batch, *places, groups, outputs), shape = y.shape, geometry.weights.shape
    if _is_stencil(geometry):
        y, axis = (_channels_first(y), 1) if geometry.planar else (y, y.ndim - 2)
        sums = [reduce("add", tap * widen(y), set(range(y.ndim)) - {axis}) for tap in _taps(x, geometry)]
        return cast(reshape(layout.concatenate([reshape(total, (groups, 1)) for total in sums], 1), shape), x.dtype)
    if outputs == 1:
        patches = _patches(widen(x), geometry)
        terms = patches * broadcast(reshape(widen(y), y.shape[:-1]), patches.shape, range(y.ndim - 1))
        return cast(reshape(reduce("add", terms, range(y.ndim - 2)), shape), x.dtype)
    patches = matrix_transpose(_as_matrices(x, geometry))
    if geometry.planar:
        rows = reshape(_channels_first(y), (batch, groups, outputs, prod(places)))
        w = reshape(reduce("add", matmul(rows, patches), [0]), (groups, outputs, x.shape[-1], *geometry.window))
        return transpose(w, (0, *range(3, w.ndim), 2, 1))
    return reshape(matmul(patches, reshape(move_axis(y, -2, 0), (groups, batch * prod(places), outputs))), shape)


def _to_image(y: Value, w: Value, geometry: ConvolutionShape) -> Value:
    """The transpose with respect to the image: the mirrored weights, run over the spread-out result."""
    edges = []
    for size, places, window, stride, dilation in zip(
        geometry.image.shape[1:-2], geometry.places, geometry.window, geometry.strides, geometry.dilations
    ):
        edges.append(((window - 1) * dilation, size - (places - 1) * stride - 1))
    for axis in range(1, w.ndim - 2):
        w = flipped(w, axis)
    ones = (1,) * len(edges)
    return spaced_convolution(
        y, matrix_transpose(w), ones, edges, geometry.strides, geometry.dilations, geometry.planar
    )


def spaced_convolution(
    x: Value, w: Value, strides: Axes, edges: Sequence[tuple[Dim, Dim]], steps: Axes, dilations: Axes, planar: bool
) -> Value:
    """`convolve` of a `padded_image`, without the products with the zeros between its elements.

    Every `step`th place of a result meets the same weights, so each phase is a few channels of a plain convolution.
    """
    is_depthwise = w.shape[0] != 1 and w.shape[-1] == 1
    axes = [n for n, step in enumerate(steps) if step > 1 and strides[n] == dilations[n] == 1]
    if not axes or is_depthwise or is_symbolic(*x.shape[1:], *w.shape) or 0 in (*x.shape[1:], *w.shape):
        return convolve(padded_image(x, edges, steps, planar), w, strides, dilations, planar)
    n, outputs = axes[0], w.shape[-1]
    step, (low, high), size, window = steps[n], edges[n], x.shape[n + 1], w.shape[n + 1]
    length, skipped = low + (size - 1) * step + high + 2 - window, step - 1 - low % step
    if length <= 0:
        return convolve(padded_image(x, edges, steps, planar), w, strides, dilations, planar)
    count, (taps, longer), phases = -(-(length + skipped) // step), divmod(window, step), list[Value]()
    whole = layout.pad(w, [(0, step - longer if axis == n + 1 else 0) for axis in range(w.ndim)])
    whole = move_axis(reshape(whole, (*w.shape[: n + 1], taps + 1, step, *w.shape[n + 2 :])), n + 2, -2)
    for first, number, used in ((0, longer, taps + 1), (longer, step - longer, taps)):
        if number and used:
            own = flipped(slice_axis(slice_axis(whole, n + 1, 0, used), w.ndim - 1, first, number), w.ndim - 1)
            own = reshape(own, (*own.shape[:-2], number * outputs))
            around = [*edges[:n], (low // step, count + used - 1 - size - low // step), *edges[n + 1 :]]
            y = spaced_convolution(x, own, strides, around, (*steps[:n], 1, *steps[n + 1 :]), dilations, planar)
            phases.insert(0, reshape(y, (*y.shape[:-1], number, outputs)))
        elif number:
            phases.insert(0, full(layout.with_size(phases[0].shape, x.ndim - 1, number), 0, x.dtype))
    y = move_axis(layout.concatenate(phases, x.ndim - 1), x.ndim - 1, n + 2)
    return slice_axis(reshape(y, (*y.shape[: n + 1], count * step, *y.shape[n + 3 :])), n + 1, skipped, length)


def padded_image(x: Value, edges: Sequence[tuple[Dim, Dim]], steps: Axes, planar: bool) -> Value:
    """`spaced` along the space of an image. If the result is stored, its layout is still that of the image."""
    if planar:
        return _channels_last(spaced(_channels_first(x), [*[(0, 0)] * 3, *edges], (1, 1, 1, *steps)))
    return spaced(x, [(0, 0), *edges, (0, 0), (0, 0)], (1, *steps, 1, 1))


class Convolution(Primitive):
    """From the image and the weights to the result; or, with `weights`, from the image and a result to weights."""

    def __init__(self, name: str, weights: bool) -> None:
        self.name, self.gives_weights = name, weights

    def _types(self, geometry: ConvolutionShape) -> tuple[ArrayType, ArrayType]:
        """Of the second input, and of the output."""
        return (geometry.result, geometry.weights) if self.gives_weights else (geometry.weights, geometry.result)

    def infer(self, x: ArrayType, other: ArrayType, geometry: ConvolutionShape) -> ArrayType:
        taken, given = self._types(geometry)
        if (x, other) != (geometry.image, taken) or x.dtype not in dtypes.NUMBER:
            raise ShapeError(f"`{self}` needs numbers of the types {geometry.image} and {taken}, not {x} and {other}.")
        return given

    def fold(self, x: Value, other: Value, geometry: ConvolutionShape) -> Value | None:
        shape, dtype = self._types(geometry)[1]
        return full(shape, 0, dtype) if 0 in (*x.shape, *other.shape, *shape) else None

    def expansion(self, params: dict[str, Any]) -> Graph:
        return _expanded(self, params["geometry"])

    def evaluate(self, *arrays: Any, geometry: ConvolutionShape) -> Any:
        return evaluate(_expanded(self, geometry), *arrays)[0]

    def tangent(
        self, tangents: Sequence[Tangent], result: Value, x: Value, other: Value, geometry: ConvolutionShape
    ) -> Value:
        pairs = [pair for pair in ((tangents[0], other), (x, tangents[1])) if None not in pair]
        return functools.reduce(add, (self.bind(*pair, geometry=geometry) for pair in pairs))

    def transpose(
        self, cotangent: Value, linear: Any, x: Value, other: Value, geometry: ConvolutionShape
    ) -> Sequence[Tangent]:
        if all(linear):
            return super().transpose()
        if linear[0]:
            return [_to_image(*((other, cotangent) if self.gives_weights else (cotangent, other)), geometry), None]
        return [None, (CONV if self.gives_weights else CONV_WEIGHTS).bind(x, cotangent, geometry=geometry)]

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, geometry: ConvolutionShape) -> Value:
        """The batch joins the images' own, or else makes more groups."""
        x, other = inputs
        if not batched[1] and not self.gives_weights:
            x = _merged(x, 0)
            return reshape(
                self.bind(x, other, geometry=replace(geometry, image=x.type)), (size, *geometry.result.shape)
            )
        x, other = all_batched(size, batched, inputs)
        group_axis = x.ndim - 3
        x, other = _merged(x, group_axis), _merged(other, group_axis if self.gives_weights else 0)
        result = self.bind(x, other, geometry=replace(geometry, image=x.type))
        axis, shape = 0 if self.gives_weights else group_axis, self._types(geometry)[1].shape
        return move_axis(reshape(result, (*shape[:axis], size, *shape[axis:])), axis, 0)


def _merged(x: Value, axis: int) -> Value:
    """`x` with its leading axis made the outer part of `axis` of the others."""
    shape = x.shape[1:]
    return reshape(move_axis(x, 0, axis), layout.with_size(shape, axis, x.shape[0] * shape[axis]))


@by_formula
@functools.lru_cache(256)
def _expanded(primitive: Convolution, geometry: ConvolutionShape) -> Graph:
    rule = _to_weights if primitive.gives_weights else _forward
    return unlocated(lambda x, other: [rule(x, other, geometry)], [geometry.image, primitive._types(geometry)[0]])


CONV, CONV_WEIGHTS = Convolution("conv", weights=False), Convolution("conv_weights", weights=True)


def convolve(x: Value, w: Value, strides: Axes, dilations: Axes, planar: bool) -> Value:
    """A correlation, as in neural networks: the weights are not mirrored."""
    return CONV.bind(x, w, geometry=ConvolutionShape(x.type, w.shape[1:-2], w.shape[-1], strides, dilations, planar))
