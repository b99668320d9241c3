"""Convolution with any order of axes, groups and padding, in terms of the primitive."""

from __future__ import annotations

from collections.abc import Sequence

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError
from cinn.prim.composites.composite import unlocated
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.literals import instantiate
from cinn.prim.routines.convolution import spaced_convolution, window_count
from cinn.prim.routines.sliding import Sliding
from cinn.prim.transforms import autodiff


def general_convolution(
    lhs: Value, rhs: Value, specs: Sequence[Sequence[int]], sliding: Sliding, channel_groups: int, image_groups: int
) -> Value:
    """`specs` has the axes of the images, the weights and the result: batch or out, channel or in, and then space."""
    of_images, of_weights, of_result = specs
    x = layout.transpose(lhs, (of_images[0], *of_images[2:], of_images[1]))
    w = layout.transpose(rhs, (*of_weights[2:], of_weights[1], of_weights[0]))
    (images, *space, channels), (*window, inputs, outputs) = x.shape, w.shape
    fewer, groups = sorted((channel_groups, image_groups))
    if fewer > 1 or channels != inputs * channel_groups or outputs % groups or images % image_groups or 0 in window:
        counts = f"{channel_groups} groups of channels and {image_groups} of images"
        raise ShapeError(f"Cannot convolve {lhs.type} with {rhs.type} in {counts}.")
    if image_groups > 1:
        x = layout.move_axis(layout.reshape(x, (groups, images // groups, *space, channels)), 0, -2)
    else:
        x = layout.reshape(x, (images, *space, groups, inputs))
    w = layout.move_axis(layout.reshape(w, (*window, inputs, groups, outputs // groups)), -2, 0)
    if of_images[0] < of_images[1] or x.dtype not in dtypes.INEXACT:
        y = spaced_convolution(x, w, *sliding[1:], planar=of_images[1] != lhs.ndim - 1)
    else:
        y = _as_gradient_of_weights(x, w, sliding, planar=of_images[0] != lhs.ndim - 1)
    order = (of_result[0], *of_result[2:], of_result[1])
    y = layout.reshape(y, (*y.shape[:-2], outputs))
    return layout.transpose(y, [order.index(axis) for axis in range(lhs.ndim)])


def _as_gradient_of_weights(x: Value, w: Value, sliding: Sliding, planar: bool) -> Value:
    """JAX writes that gradient as a convolution with batch and channels swapped. Here they are swapped back."""
    last, (window, strides, edges, steps, dilations) = x.ndim - 1, sliding
    if 0 in (*x.shape, *w.shape):
        return spaced_convolution(x, w, *sliding[1:], planar=planar)
    sizes = [low + (size - 1) * step + 1 + high for size, step, (low, high) in zip(x.shape[1:-2], steps, edges)]
    places = tuple(map(window_count, sizes, window, strides, dilations))
    if 0 in places:
        return spaced_convolution(x, w, *sliding[1:], planar=planar)
    spans = zip(sizes, places, strides, window, dilations)
    unused = [size - 1 - (count - 1) * stride - (taps - 1) * dilation for size, count, stride, taps, dilation in spans]
    edges = [(low, high - rest) for (low, high), rest in zip(edges, unused)]
    swapped = (last - 1, *range(1, last - 1), 0, last)
    image = layout.transpose(x, (last, *range(1, last), 0))
    inputs = [image, full((x.shape[-2], *places, x.shape[0], w.shape[-1]), 0, x.dtype)]
    forward = unlocated(
        lambda x, w: [spaced_convolution(x, w, dilations, edges, steps, strides, planar)], [y.type for y in inputs]
    )
    gradient = autodiff.vjp(forward, inputs, [False, True])[1]([layout.transpose(w, swapped)])[-1]
    return layout.transpose(instantiate(gradient, inputs[1]), swapped)
