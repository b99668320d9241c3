"""Evenly spaced numbers, grids and windows."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.tracer.core.axes import as_integer, as_shape
from cinn.tracer.core.operands import as_operand, static, wrap
from cinn.tracer.core.promotion import Operand, convert, promote, result_type
from cinn.tracer.dispatch.entries import TABLE, Raw, function
from cinn.tracer.numpy.basics.creation import arange
from cinn.tracer.numpy.basics.elementwise import power, sign
from cinn.tracer.numpy.basics.joining import concatenate, stack
from cinn.tracer.numpy.basics.known import require
from cinn.tracer.numpy.basics.shapes import broadcast_arrays, moveaxis


def along(x: Value, axis: int, rank: int) -> Value:
    """The vector `x` as the axis `axis` of an array whose other sizes are 1."""
    return layout.reshape(x, layout.with_size((1,) * rank, axis, x.size))


def _ends(start: Operand, stop: Operand, dtype: DType) -> tuple[Value, ...]:
    return broadcast_arrays(convert(start, dtype), convert(stop, dtype))


@function("linspace", new=True)
def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DType | None = None,
    axis: int = 0,
) -> Any:
    count = as_integer(num, "The number of samples")
    if count < 0:
        raise ShapeError(f"The number of samples, {count}, must not be negative.")
    first, last = _ends(start, stop, result_type(start, stop, 0.0))
    positions, intervals = along(iota((count,)), 0, first.ndim + 1), count - bool(endpoint)
    span, samples = last - first, cast(positions, first.dtype)
    if intervals > 0:
        step = span / intervals
        vanishes = eq(step, 0)  # It may have underflowed, so NumPy then divides the positions instead.
        samples = samples / select(vanishes, intervals, full_like(step, 1)) * select(vanishes, span, step) + first
    else:
        step, samples = full((), np.nan, dtypes.float64), samples * span + first
    if endpoint and count > 1:
        samples = select(eq(positions, intervals), last, samples)
    if dtype is not None:
        samples = cast(e.floor(samples) if dtype in dtypes.INTEGER else samples, dtype)
    samples = moveaxis(samples, 0, axis)
    return (samples, wrap(step)) if retstep else samples


@function("logspace", new=True)
def logspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    base: Operand = 10.0,
    dtype: DType | None = None,
    axis: int = 0,
) -> Value:
    if getattr(base, "ndim", 0):
        start, stop, base = broadcast_arrays(convert(start), convert(stop), base)
    samples = moveaxis(power(base, linspace(start, stop, num, endpoint)), 0, axis)
    return convert(samples, dtype)


@function("geomspace", new=True)
def geomspace(
    start: Value, stop: Value, num: int = 50, endpoint: bool = True, dtype: DType | None = None, axis: int = 0
) -> Value:
    first, last = _ends(start, stop, result_type(start, stop, full((), 0, dtype or dtypes.float64), 0.0))
    require(ne(first, 0) & ne(last, 0), "A geometric sequence cannot include zero.")
    direction = sign(first)
    first, last = first / direction, last / direction
    samples = logspace(e.log10(first), e.log10(last), num, endpoint)
    positions = iota(samples.shape)
    samples = select(eq(positions, 0), first, select(eq(positions, num - 1), last, samples) if endpoint else samples)
    return convert(moveaxis(samples * direction, 0, axis), dtype)


@function("meshgrid", new=True)
def meshgrid(*xi: Raw, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ShapeError("`indexing` must be 'xy' or 'ij'.")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [TABLE["reshape"](x, layout.with_size((1,) * len(xi), axis, -1)) for x, axis in zip(xi, axes)]
    grids = grids if sparse else TABLE["broadcast_arrays"](*grids)
    return tuple(grid.read() if copy else grid for grid in grids)


def _grid(vectors: list[Value], sparse: bool) -> Any:
    grids = tuple(along(vector, axis, len(vectors)) for axis, vector in enumerate(vectors))
    return grids if sparse else stack(broadcast_arrays(*grids))


@function("indices", new=True)
def indices(dimensions: Any, dtype: DType = dtypes.int64, sparse: bool = False) -> Any:
    shape: Shape = as_shape(dimensions)
    if not shape and not sparse:
        return full((0,), 0, dtype)
    return _grid([cast(iota((size,)), dtype) for size in shape], sparse)


def _spaced(item: slice) -> Value:
    """The numbers that a slice stands for in `np.r_` and the grids; an imaginary step is their count."""
    step = static(item.step, "The step of a range")
    if isinstance(step, complex | np.complexfloating):
        start = 0 if item.start is None else item.start
        return linspace(as_operand(start), as_operand(item.stop), int(abs(complex(step))))
    return arange(*static((item.start, item.stop, step), "The length of a range"))


def _register_grid(name: str, sparse: bool) -> None:
    @function(name, new=True)
    def grid(key: Raw) -> Any:
        if isinstance(key, slice):
            return _spaced(key)
        return _grid(promote(*map(_spaced, key)), sparse)


_register_grid("mgrid", False)
_register_grid("ogrid", True)


def _register_joiner(name: str, defaults: tuple[int, int, int]) -> None:
    @function(name, new=True)
    def joined(key: Raw) -> Value:
        items, (axis, rank, place) = list(key) if isinstance(key, tuple) else [key], defaults
        if items and isinstance(items[0], str):
            if items[0] in ("r", "c"):
                raise UnsupportedError(f"`np.{name}[{items[0]!r}, ...]` makes an `np.matrix`, which is not supported.")
            given = [int(number) for number in items.pop(0).split(",")]
            axis, rank, place = *given, *defaults[len(given) :]
        operands = [_spaced(item) if isinstance(item, slice) else as_operand(item) for item in items]
        parts = []
        for x in promote(*operands):
            extra = max(rank - x.ndim, 0)
            before = place + extra + 1 if place < 0 else place
            parts.append(layout.reshape(x, (1,) * min(before, extra) + x.shape + (1,) * (extra - max(before, 0))))
        return concatenate(parts, axis)


_register_joiner("r_", (0, 1, -1))
_register_joiner("c_", (-1, 2, 0))


@function("vander", new=True)
def vander(x: Value, N: int | None = None, increasing: bool = False) -> Value:
    if x.ndim != 1:
        raise ShapeError(f"`vander` needs a vector, not {x.type}.")
    (count,) = as_shape(x.size if N is None else N)
    x = cast(x, result_type(x, full((), 0, dtypes.int64)))
    columns = [full(x.shape, 1, x.dtype)]
    while len(columns) < count:
        columns.append(columns[-1] * x)
    return layout.slice_axis(stack(columns if increasing else columns[::-1], 1), 1, 0, count)


def _register_constant(name: str) -> None:
    @function(name, new=True)
    def made_by_numpy(*args: Any, **kwargs: Any) -> Any:
        return getattr(np, name)(*args, **kwargs)

    made_by_numpy.__signature__ = inspect.signature(getattr(np, name))  # type: ignore[attr-defined]


# These take sizes alone, so NumPy computes them once, while tracing.
for _name in ("bartlett", "blackman", "hamming", "hanning", "kaiser", "tril_indices", "triu_indices", "diag_indices"):
    _register_constant(_name)
