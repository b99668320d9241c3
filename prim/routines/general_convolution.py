"""Convolution with any order of axes, groups and padding, in terms of the primitive."""

from __future__ import annotations

from collections.abc import Sequence

from cinn.prim.base.errors import ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.routines.convolution import convolve, padded_image
from cinn.prim.routines.sliding import Sliding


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
    planar = of_images[1] != lhs.ndim - 1
    y = convolve(padded_image(x, sliding.edges, sliding.steps, planar), w, sliding.strides, sliding.dilations, planar)
    order = (of_result[0], *of_result[2:], of_result[1])
    y = layout.reshape(y, (*y.shape[:-2], outputs))
    return layout.transpose(y, [order.index(axis) for axis in range(lhs.ndim)])
