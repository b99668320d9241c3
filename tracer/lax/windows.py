"""Convolutions and reductions over sliding windows, as in `jax.lax`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.control.bodies import closed
from cinn.prim.core.ir import ArrayType, Shape, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast, ne, select
from cinn.prim.ops.layout import Axes
from cinn.prim.ops.reductions import kept_axes, reduce
from cinn.prim.routines.convolution import convolve, padded_image, spaced, window_count
from cinn.prim.routines.cumulative import flipped
from cinn.prim.transforms.batching import batch
from cinn.tracer.core.axes import as_axes, as_integer, as_shape
from cinn.tracer.core.following import followed
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import result_type
from cinn.tracer.dispatch.entries import Function, Raw, function

Edges = list[tuple[int, int]]
_MOST_TERMS = 8  # A longer window is made by doubling.


class ConvDimensionNumbers(NamedTuple):
    """For the image and the result, the batch, channel and spatial axes; for the weights, out, in and spatial."""

    lhs_spec: Sequence[int]
    rhs_spec: Sequence[int]
    out_spec: Sequence[int]


@function("lax.conv_dimension_numbers")
def conv_dimension_numbers(lhs_shape: Any, rhs_shape: Any, dimension_numbers: Any) -> ConvDimensionNumbers:
    rank = len(lhs_shape)
    specs: list[Any] = [range(rank)] * 3 if dimension_numbers is None else list(dimension_numbers)
    if len(specs) == 3 and all(isinstance(spec, str) for spec in specs):
        space = [letter for letter in specs[1] if letter not in "OI"]
        specs = [
            [spec.find(letter) for letter in (*head, *space)] * (len(spec) == rank)
            for spec, head in zip(specs, ("NC", "OI", "NC"))
        ]
    if rank < 2 or len(rhs_shape) != rank or [sorted(spec) for spec in specs] != [list(range(rank))] * 3:
        raise ShapeError(
            f"The dimension numbers {dimension_numbers} do not fit the shapes {lhs_shape} and {rhs_shape}."
        )
    return ConvDimensionNumbers(*map(tuple, specs))


def _per_axis(given: Any, rank: int, what: str) -> Axes:
    numbers = (1,) * rank if given is None else as_shape(given)
    if len(numbers) != rank or 0 in numbers:
        raise ShapeError(f"{what} must be {rank} positive integers, not {given}.")
    return numbers


def _edges(padding: Any, sizes: Shape, window: Shape, strides: Axes, dilations: Axes) -> Edges:
    if not isinstance(padding, str):
        if len(padding) != len(sizes) or any(not hasattr(pair, "__len__") or len(pair) != 2 for pair in padding):
            raise ShapeError(f"The padding must be a string or {len(sizes)} pairs, not {padding}.")
        return [(as_integer(low, "Padding"), as_integer(high, "Padding")) for low, high in padding]
    if (kind := padding.upper()) not in ("SAME", "SAME_LOWER", "VALID"):
        raise ShapeError(f"The padding must be 'SAME', 'SAME_LOWER' or 'VALID', not {padding!r}.")
    edges = []
    for size, length, stride, dilation in zip(sizes, window, strides, dilations):
        total = 0 if kind == "VALID" else max((-(-size // stride) - 1) * stride + (length - 1) * dilation + 1 - size, 0)
        low = (total + (kind == "SAME_LOWER")) // 2
        edges.append((low, total - low))
    return edges


@function("lax.conv_general_dilated")
def conv_general_dilated(
    lhs: Value,
    rhs: Value,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any = None,
    rhs_dilation: Any = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: DType | None = None,
) -> Value:
    """Correlates the images `lhs` with the weights `rhs`. By default the layouts are NCHW and OIHW."""
    specs = conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    dtype, rank = preferred_element_type or result_type(lhs, rhs), lhs.ndim - 2
    x = layout.transpose(cast(lhs, dtype), (specs.lhs_spec[0], *specs.lhs_spec[2:], specs.lhs_spec[1]))
    w = layout.transpose(cast(rhs, dtype), (*specs.rhs_spec[2:], specs.rhs_spec[1], specs.rhs_spec[0]))
    (images, *space, channels), (*window, inputs, outputs) = x.shape, w.shape
    counts = _per_axis((feature_group_count, batch_group_count), 2, "The counts of groups")
    groups = max(counts)
    if min(counts) > 1 or channels != inputs * counts[0] or outputs % groups or images % counts[1] or 0 in window:
        raise ShapeError(
            f"Cannot convolve {lhs.type} with {rhs.type} in {counts[0]} groups of channels and {counts[1]} of images."
        )
    if counts[1] > 1:
        x = layout.move_axis(layout.reshape(x, (groups, images // groups, *space, channels)), 0, -2)
    else:
        x = layout.reshape(x, (images, *space, groups, inputs))
    w = layout.move_axis(layout.reshape(w, (*window, inputs, groups, outputs // groups)), -2, 0)
    strides, steps = _per_axis(window_strides, rank, "The strides"), _per_axis(lhs_dilation, rank, "`lhs_dilation`")
    dilations = _per_axis(rhs_dilation, rank, "`rhs_dilation`")
    if isinstance(padding, str) and max(steps, default=1) > 1:
        raise ShapeError("With `lhs_dilation` the padding must be given as pairs.", advice="Or use conv_transpose.")
    planar = specs.lhs_spec[1] != lhs.ndim - 1
    x = padded_image(x, _edges(padding, tuple(space), tuple(window), strides, dilations), steps, planar)
    y = convolve(x, w, strides, dilations, planar)
    order = (specs.out_spec[0], *specs.out_spec[2:], specs.out_spec[1])
    return layout.transpose(
        layout.reshape(y, (*y.shape[:-2], outputs)), [order.index(axis) for axis in range(lhs.ndim)]
    )


@function("lax.conv")
def conv(
    lhs: Value,
    rhs: Value,
    window_strides: Any,
    padding: str,
    precision: Any = None,
    preferred_element_type: DType | None = None,
) -> Value:
    return conv_general_dilated(lhs, rhs, window_strides, padding, preferred_element_type=preferred_element_type)


@function("lax.conv_with_general_padding")
def _conv_with_general_padding(
    lhs: Value, rhs: Value, window_strides: Any, padding: Any, lhs_dilation: Any, rhs_dilation: Any
) -> Value:
    return conv_general_dilated(lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation)


@function("lax.conv_transpose")
def conv_transpose(
    lhs: Value,
    rhs: Value,
    strides: Any,
    padding: Any,
    rhs_dilation: Any = None,
    dimension_numbers: Any = None,
    transpose_kernel: bool = False,
    precision: Any = None,
    preferred_element_type: DType | None = None,
) -> Value:
    """A convolution that spreads its input out by `strides`. By default the layouts are NHWC and HWIO."""
    rank = lhs.ndim - 2
    channels_last = (0, rank + 1, *range(1, rank + 1))
    usual = channels_last, (rank + 1, rank, *range(rank)), channels_last
    specs = conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers or usual)
    strides, dilations = _per_axis(strides, rank, "The strides"), _per_axis(rhs_dilation, rank, "`rhs_dilation`")
    if isinstance(padding, str):
        if padding not in ("SAME", "VALID"):
            raise ShapeError(f"The padding must be 'SAME' or 'VALID', not {padding!r}.")
        same, padding = padding == "SAME", []
        for axis, stride, dilation in zip(specs.rhs_spec[2:], strides, dilations):
            reach = (rhs.shape[axis] - 1) * dilation + 1
            total = reach + stride - 2 + (0 if same else max(reach - stride, 0))
            low = (total + 1) // 2 if same and stride < reach else reach - 1
            padding.append((low, total - low))
    if transpose_kernel:
        rhs = functools.reduce(flipped, specs.rhs_spec[2:], rhs)
        specs = specs._replace(rhs_spec=(specs.rhs_spec[1], specs.rhs_spec[0], *specs.rhs_spec[2:]))
    return conv_general_dilated(
        lhs, rhs, None, padding, strides, dilations, specs, preferred_element_type=preferred_element_type
    )


def _first_maximum(a: Value, b: Value) -> Value:
    """Of equal elements the first takes the whole derivative, as in JAX's pooling."""
    return select((a >= b) | ne(a, a), a, b)


def _first_minimum(a: Value, b: Value) -> Value:
    return select((a <= b) | ne(a, a), a, b)


_KNOWN = {"max": _first_maximum, "maximum": _first_maximum, "min": _first_minimum, "minimum": _first_minimum}
_KNOWN |= {"add": e.add, "mul": e.mul, "multiply": e.mul}  # type: ignore[dict-item]


def _combiner(computation: Any, x: Value) -> tuple[Callable[[Value, Value], Value], DType]:
    """The function on Values, and the dtype that it works in."""
    call = followed(computation)
    known = _KNOWN.get(call.__name__) if isinstance(call, Function) else None
    if known and x.dtype in dtypes.REAL:
        return known, dtypes.widened(x.dtype)

    def on_scalars(a: Value, b: Value) -> list[Value]:
        result = as_value(call(wrap(a), wrap(b)))
        if result.type != a.type:
            raise DTypeError(f"The function given to a reduction of {x.type} must give {a.type}, not {result.type}.")
        return [result]

    graph, captured = closed(on_scalars, [ArrayType((), x.dtype)] * 2)

    def combine(a: Value, b: Value) -> Value:
        (flat,) = batch(graph, a.size, [*(layout.reshape(v, (a.size,)) for v in (a, b)), *captured])
        return layout.reshape(layout.broadcast_to(flat, (a.size,)), a.shape)

    return combine, x.dtype


def _along(
    combine: Callable[[Value, Value], Value], x: Value, axis: int, window: int, stride: int, dilation: int
) -> Value:
    count = window_count(x.shape[axis], window, stride, dilation)
    if window <= _MOST_TERMS:
        return functools.reduce(
            combine, (layout.slice_axis(x, axis, k * dilation, count, stride) for k in range(window))
        )
    # Half as many steps over neighbouring pairs cover the window, apart from an odd last element.
    thinning = math.gcd(stride, 2 * dilation)
    pairs = _along(combine, x, axis, 2, thinning, dilation)
    result = _along(combine, pairs, axis, window // 2, stride // thinning, 2 * dilation // thinning)
    result = layout.slice_axis(result, axis, 0, count)
    return combine(result, layout.slice_axis(x, axis, (window - 1) * dilation, count, stride)) if window % 2 else result


@function("lax.reduce_window")
def reduce_window(
    operand: Raw,
    init_value: Raw,
    computation: Raw,
    window_dimensions: Any,
    window_strides: Any = None,
    padding: Any = "VALID",
    base_dilation: Any = None,
    window_dilation: Any = None,
) -> Value:
    """Combines each window with the associative `computation`, whose identity `init_value` also fills the padding."""
    x, start = _with_identity(operand, init_value, "reduce_window")
    names = "The window", "The strides", "`base_dilation`", "`window_dilation`"
    given = window_dimensions, window_strides, base_dilation, window_dilation
    window, strides, steps, dilations = (_per_axis(numbers, x.ndim, name) for numbers, name in zip(given, names))
    combine, dtype = _combiner(computation, x)
    y = spaced(cast(x, dtype), _edges(padding, x.shape, window, strides, dilations), steps, cast(start, dtype))
    shape = tuple(map(window_count, y.shape, window, strides, dilations))
    if 0 in shape:
        return full(shape, 0, x.dtype)
    for axis in reversed(range(x.ndim)):
        y = _along(combine, y, axis, window[axis], strides[axis], dilations[axis])
    return cast(combine(y, layout.broadcast_to(cast(start, dtype), shape)), x.dtype)


def _with_identity(operand: Any, init_value: Any, name: str) -> tuple[Value, Value]:
    if isinstance(init_value, list | tuple | dict):
        raise UnsupportedError(f"`{name}` of several arrays at once is not supported.")
    x = as_value(operand)
    start = as_value(init_value, x.dtype)
    if start.shape:
        raise ShapeError(f"The initial value of `{name}` must be a scalar, not {start.type}.")
    return x, start


@function("lax.reduce")
def _reduce(operands: Raw, init_values: Raw, computation: Raw, dimensions: Any) -> Value:
    """Combines over `dimensions` with the associative `computation`, starting from `init_values`."""
    x, start = _with_identity(operands, init_values, "reduce")
    axes, (combine, dtype) = as_axes(dimensions, x.ndim), _combiner(computation, x)
    shape = tuple(x.shape[axis] for axis in kept_axes(x.ndim, axes))
    y, start = cast(x, dtype), layout.broadcast_to(cast(start, dtype), shape)
    if 0 in x.shape:
        return cast(start, x.dtype)
    if op := {_first_maximum: "maximum", _first_minimum: "minimum", e.add: "add", e.mul: "mul"}.get(combine):
        y = reduce(op, y, axes)
    for axis in () if op else sorted(axes, reverse=True):
        y = _along(combine, y, axis, x.shape[axis], x.shape[axis], 1)
    return cast(combine(layout.reshape(y, shape), start), x.dtype)


@function("lax.conv_general_dilated_patches")
def conv_general_dilated_patches(
    lhs: Value,
    filter_shape: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any = None,
    rhs_dilation: Any = None,
    dimension_numbers: Any = None,
    precision: Any = None,
    preferred_element_type: DType | None = None,
) -> Value:
    """What each window of a convolution would see, along the axis of channels: for each channel, its whole window."""
    window = as_shape(filter_shape)
    specs = conv_dimension_numbers(lhs.shape, (1, 1, *window), dimension_numbers)
    channels, count = lhs.shape[specs.lhs_spec[1]], math.prod(window)
    picks = cast(e.eq(iota((channels, count, count), 1), iota((channels, count, count), 2)), lhs.dtype)
    order = [specs.rhs_spec.index(axis) for axis in range(lhs.ndim)]
    weights = layout.transpose(layout.reshape(picks, (channels * count, 1, *window)), order)
    options = lhs_dilation, rhs_dilation, specs, channels
    return conv_general_dilated(
        lhs, weights, window_strides, padding, *options, preferred_element_type=preferred_element_type
    )
