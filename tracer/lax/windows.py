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
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import cast
from cinn.prim.ops.layout import Axes
from cinn.prim.ops.reductions import reduce
from cinn.prim.routines.cumulative import Combine, flipped
from cinn.prim.routines.general_convolution import general_convolution
from cinn.prim.routines.sliding import Sliding, first_maximum, first_minimum, on_elements, reduce_axes, reduce_windows
from cinn.tracer.core.axes import as_axes, as_integer, as_shape
from cinn.tracer.core.following import followed
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import result_type
from cinn.tracer.dispatch.entries import Function, Raw, function

Edges = list[tuple[int, int]]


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
    counts = _per_axis((feature_group_count, batch_group_count), 2, "The counts of groups")
    strides, steps = _per_axis(window_strides, rank, "The strides"), _per_axis(lhs_dilation, rank, "`lhs_dilation`")
    dilations = _per_axis(rhs_dilation, rank, "`rhs_dilation`")
    if isinstance(padding, str) and max(steps, default=1) > 1:
        raise ShapeError("With `lhs_dilation` the padding must be given as pairs.", advice="Or use conv_transpose.")
    space, window = (tuple(x.shape[axis] for axis in spec[2:]) for x, spec in zip((lhs, rhs), specs))
    sliding = Sliding(window, strides, _edges(padding, space, window, strides, dilations), steps, dilations)
    return general_convolution(cast(lhs, dtype), cast(rhs, dtype), specs, sliding, *counts)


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


_KNOWN: dict[str, Callable[[Value, Value], Value]] = {"add": e.add, "mul": e.mul, "multiply": e.mul}
_KNOWN |= {"max": first_maximum, "maximum": first_maximum, "min": first_minimum, "minimum": first_minimum}
_REDUCTIONS = {first_maximum: "maximum", first_minimum: "minimum", e.add: "add", e.mul: "mul"}


def _combiner(computation: Any, x: Value) -> tuple[Combine, DType, str | None]:
    """The function on Values, the dtype that it works in, and its name if `reduce` has it."""
    call = followed(computation)
    known = _KNOWN.get(call.__name__) if isinstance(call, Function) else None
    if known and x.dtype in dtypes.REAL:
        return lambda a, b: [known(a[0], b[0])], dtypes.widened(x.dtype), _REDUCTIONS[known]

    def on_scalars(a: Value, b: Value) -> list[Value]:
        result = as_value(call(wrap(a), wrap(b)))
        if result.type != a.type:
            raise DTypeError(f"The function given to a reduction of {x.type} must give {a.type}, not {result.type}.")
        return [result]

    return on_elements(*closed(on_scalars, [ArrayType((), x.dtype)] * 2)), x.dtype, None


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
    combine, dtype, _ = _combiner(computation, x)
    sliding = Sliding(window, strides, _edges(padding, x.shape, window, strides, dilations), steps, dilations)
    return cast(reduce_windows(combine, [cast(x, dtype)], [cast(start, dtype)], sliding)[0], x.dtype)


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
    axes, (combine, dtype, op) = as_axes(dimensions, x.ndim), _combiner(computation, x)
    y = cast(x, dtype)
    if op and 0 not in x.shape:
        y, axes = reduce(op, y, axes), ()
    return cast(reduce_axes(combine, [y], [cast(start, dtype)], axes)[0], x.dtype)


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
