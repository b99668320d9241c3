"""Differences, integrals, interpolation and convolution of sampled functions."""

from __future__ import annotations

import functools
import math
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.composite import composite
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.reductions import reduce
from cinn.tracer.core.axes import as_axes, as_axis, as_integer
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.promotion import Operand, can_cast, convert, inexact, promote, result_type
from cinn.tracer.dispatch.entries import TABLE, Raw, function
from cinn.tracer.dispatch.subscripts import slice_window
from cinn.tracer.numpy.arrays.searching import element, searchsorted
from cinn.tracer.numpy.arrays.sorting import argsort
from cinn.tracer.numpy.basics.cumulative import cumsum
from cinn.tracer.numpy.basics.elementwise import (
    absolute,
    add,
    conjugate,
    floor_divide,
    isfinite,
    isinf,
    less,
    multiply,
    remainder,
)
from cinn.tracer.numpy.basics.joining import concatenate
from cinn.tracer.numpy.basics.known import require
from cinn.tracer.numpy.basics.ranges import along
from cinn.tracer.numpy.basics.reductions import sum_
from cinn.tracer.numpy.basics.shapes import at_least, flip, ravel
from cinn.tracer.numpy.basics.strides import windows

divide, subtract = (TABLE[name].on_values for name in ("divide", "subtract"))  # type: ignore[attr-defined]

# A filter up to this long is a sum of shifted copies, which fuses with what is around it.
_LONGEST_UNROLLED = 32
# From a table up to this long, selecting is faster than gathering.
_LONGEST_SELECTED = 8


def part(x: Value, axis: int, start: int | None, stop: int | None) -> Value:
    return layout.slice_axis(x, axis, *slice_window(slice(start, stop), x.shape[axis]))


@function("diff")
def diff(a: Raw, n: int = 1, axis: int = -1, prepend: Value | None = None, append: Value | None = None) -> Any:
    if (n := as_integer(n, "The order of `diff`")) < 0:
        raise ShapeError(f"The order of `diff` cannot be negative, but is {n}.")
    if not n:
        return a
    x = as_value(a)
    axis = as_axis(axis, x.ndim)
    layer = layout.with_size(x.shape, axis, 1)
    x = concatenate(
        [y if y.ndim else layout.broadcast_to(y, layer) for y in (prepend, x, append) if y is not None], axis
    )
    for _ in range(n):
        x = (ne if x.dtype == dtypes.bool_ else e.sub)(part(x, axis, 1, None), part(x, axis, None, -1))
    return x


@function("ediff1d")
def ediff1d(ary: Value, to_end: Value | None = None, to_begin: Value | None = None) -> Value:
    x = ravel(ary)
    parts = [y for y in (to_begin, subtract(part(x, 0, 1, None), part(x, 0, None, -1)), to_end) if y is not None]
    return concatenate(parts, None, dtype=x.dtype)


def _even_slopes(f: Value, axis: int, step: Operand, order: int) -> list[Value]:
    def at(position: int) -> Value:
        return layout.slice_axis(f, axis, position % f.shape[axis], 1)

    step = convert(step, result_type(f, step))
    inner = divide(part(f, axis, 2, None) - part(f, axis, None, -2), 2 * step)
    if order == 1:
        return [divide(at(1) - at(0), step), inner, divide(at(-1) - at(-2), step)]
    first = _weighted([weight / step for weight in (-1.5, 2.0, -0.5)], [at(0), at(1), at(2)])
    return [first, inner, _weighted([weight / step for weight in (0.5, -2.0, 1.5)], [at(-3), at(-2), at(-1)])]


def _weighted(weights: list[Value], samples: list[Value]) -> Value:
    return functools.reduce(add, map(multiply, weights, samples))


def _uneven_slopes(f: Value, axis: int, places: Value, order: int) -> list[Value]:
    """The slopes of the parabolas through each three neighbours."""
    gaps = along(diff(inexact(places)), axis, f.ndim)
    samples = [part(f, axis, None, -2), part(f, axis, 1, -1), part(f, axis, 2, None)]
    left, right = part(gaps, axis, None, -1), part(gaps, axis, 1, None)
    span = left + right
    inner = _weighted([-right / (left * span), (right - left) / (left * right), left / (right * span)], samples)
    if order == 1:
        first = last = divide(diff(f, axis=axis), gaps)
    else:
        first = _weighted([-(left + span) / (left * span), span / (left * right), -left / (right * span)], samples)
        last = _weighted([right / (left * span), -span / (left * right), (right + span) / (right * span)], samples)
    return [part(first, axis, None, 1), inner, part(last, axis, -1, None)]


@function("gradient")
def gradient(f: Value, *varargs: Operand, axis: Any = None, edge_order: int = 1) -> Any:
    axes = as_axes(axis, f.ndim)
    spacings: list[Any] = list(varargs or [1.0])
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise DTypeError(f"`gradient` along {len(axes)} axes cannot take {len(varargs)} spacings.")
    if edge_order not in (1, 2):
        raise ShapeError("The `edge_order` of `gradient` must be 1 or 2.")
    if f.dtype == dtypes.bool_:
        raise DTypeError("Booleans have no gradient.")
    f, results = inexact(f), []
    for n, spacing in zip(axes, spacings):
        if f.shape[n] <= edge_order:
            raise ShapeError(f"`gradient` needs at least {edge_order + 1} elements along axis {n} of {f.type}.")
        if getattr(spacing, "shape", ()) not in ((), (f.shape[n],)):
            raise ShapeError(f"Coordinates of shape {spacing.shape} do not fit axis {n} of {f.type}.")
        slopes = (_uneven_slopes if getattr(spacing, "ndim", 0) else _even_slopes)(f, n, spacing, edge_order)
        results.append(layout.concatenate([cast(piece, f.dtype) for piece in slopes], n))
    return results[0] if len(results) == 1 else tuple(results)


def _trapezoids(y: Value, x: Value | None, dx: Operand, axis: int) -> Value:
    if x is not None:
        dx = along(diff(x), as_axis(axis, y.ndim), y.ndim) if x.ndim == 1 else diff(x, axis=axis)
    n = as_axis(axis, y.ndim)
    return divide(multiply(dx, add(part(y, n, 1, None), part(y, n, None, -1))), 2.0)


@function("trapezoid", "scipy.integrate.trapezoid")
def trapezoid(y: Value, x: Value | None = None, dx: Operand = 1.0, axis: int = -1) -> Value:
    return sum_(_trapezoids(y, x, dx, axis), axis)


@function("scipy.integrate.cumulative_trapezoid")
def cumulative_trapezoid(
    y: Value, x: Value | None = None, dx: Operand = 1.0, axis: int = -1, initial: Any = None
) -> Value:
    if initial not in (None, 0):
        raise ShapeError("The `initial` of `cumulative_trapezoid` must be None or 0.")
    axis = as_axis(axis, y.ndim)
    totals = cumsum(_trapezoids(y, x, dx, axis), axis)
    return layout.pad(totals, layout.with_size(((0, 0),) * y.ndim, axis, (int(initial is not None), 0)))


def _looked_up(table: Value, places: Value) -> Value:
    if table.size > _LONGEST_SELECTED:
        return gather(table, [places], [0])
    result = layout.broadcast_to(element(table, 0), places.shape)
    for n in range(1, table.size):
        result = select(places >= n, element(table, n), result)
    return result


@composite
def _interpolated(x: Value, xp: Value, fp: Value) -> Value:
    """The line from the last point that is not beyond `x` to the next. The first and the last line go on outside."""
    if xp.size == 1:
        return layout.broadcast_to(layout.reshape(fp, ()), x.shape)
    gaps = diff(xp)
    slopes = diff(fp) / select(eq(gaps, 0), 1, gaps)  # A gap of zero is never used, but its derivative would be NaN.
    # Where the line from the left point would be NaN, NumPy draws it from the right one, and so gets a constant.
    left, right = part(fp, 0, None, -1), part(fp, 0, 1, None)
    slopes = select(isinf(left) & (isfinite(right) | eq(left, right)), 0, slopes)
    segment = searchsorted(part(xp, 0, 1, None), x, "right")
    anchor = e.maximum(segment, cast(eq(element(xp, 0), -math.inf) & ne(x, -math.inf), dtypes.int64))
    point, base = _looked_up(xp, anchor), _looked_up(fp, anchor)
    line = _looked_up(slopes, segment) * (x - point) + base
    return select(ne(line, line) & eq(x, point), base, line)


@function("interp", "cinn.interp")
def interp(x: Value, xp: Value, fp: Value, left: Raw = None, right: Raw = None, period: Value | None = None) -> Value:
    """As in JAX, `left` and `right` may be "extrapolate"."""
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(f"`interp` needs two vectors of one length that is not 0, not {xp.type} and {fp.type}.")
    if not can_cast(x.dtype, dtypes.float64, "safe") or xp.dtype in dtypes.COMPLEX:
        raise DTypeError("The coordinates of `interp` must be real.")
    if fp.dtype in dtypes.COMPLEX:
        ends = [None if end is None else as_value(end, dtypes.complex128) for end in (left, right)]
        halves = [[None if y is None else of(y) for y in (fp, *ends)] for of in (e.real, e.imag)]
        return e.complex_(*(TABLE["interp"].implementation(x, xp, *half, period) for half in halves))
    x, xp, fp = (cast(y, dtypes.float64) for y in (x, xp, fp))
    if period is not None:
        period = e.abs_(cast(period, dtypes.float64))
        require(ne(period, 0), "The period of `interp` cannot be 0.")
        x, xp, left, right = remainder(x, period), remainder(xp, period), None, None
        order = argsort(xp)
        xp, fp = gather(xp, [order], [0]), gather(fp, [order], [0])
        xp = layout.concatenate([part(xp, 0, -1, None) - period, xp, part(xp, 0, None, 1) + period], 0)
        fp = layout.concatenate([part(fp, 0, -1, None), fp, part(fp, 0, None, 1)], 0)
    result = _interpolated(x, xp, fp)
    for given, position, beyond in ((left, 0, Value.__lt__), (right, -1, Value.__gt__)):
        if not (isinstance(given, str) and given == "extrapolate"):
            bound, last = element(xp, position), element(fp, position)
            result = select(beyond(x, bound), last if given is None else as_value(given, dtypes.float64), result)
    return result


def _sliding_dot(a: Value, v: Value, mode: str) -> Value:
    """The products of `v` with each window of `a`, which is at least as long."""
    width = v.size
    margins = {"valid": (0, 0), "same": (width // 2, (width - 1) // 2), "full": (width - 1, width - 1)}
    if mode not in margins:
        raise ShapeError(f"The mode must be 'valid', 'same' or 'full', not {mode!r}.")
    dtype = a.dtype
    a, v = (cast(y, dtypes.int64) if dtype == dtypes.bool_ else widen(y) for y in (a, v))
    padded = layout.pad(a, [margins[mode]])
    # Zero times an infinite weight would make a NaN where NumPy has no term at all.
    inside = layout.pad(full(a.shape, True, dtypes.bool_), [margins[mode]])
    if width > _LONGEST_UNROLLED:
        products = select(windows(inside, 0, width), windows(padded, 0, width) * v, 0)
        return cast(reduce("add", products, [1]), dtype)
    count = padded.size - width + 1
    terms = [
        select(layout.slice_axis(inside, 0, n, count), layout.slice_axis(padded, 0, n, count) * part(v, 0, n, n + 1), 0)
        for n in range(width)
    ]
    return cast(functools.reduce(e.add, terms), dtype)


def _signals(name: str, a: Value, v: Value) -> list[Value]:
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ShapeError(f"`{name}` needs two vectors that are not empty, not {a.type} and {v.type}.")
    return promote(a, v)


@function("convolve")
def convolve(a: Value, v: Value, mode: str = "full") -> Value:
    longer, shorter = sorted(_signals("convolve", at_least(1, a), at_least(1, v)), key=lambda y: -y.size)
    return _sliding_dot(longer, flip(shorter), mode)


@function("correlate")
def correlate(a: Value, v: Value, mode: str = "valid") -> Value:
    a, v = _signals("correlate", a, v)
    v = conjugate(v) if v.dtype in dtypes.COMPLEX else v
    return _sliding_dot(a, v, mode) if a.size >= v.size else flip(_sliding_dot(v, a, mode))


@function("unwrap")
def unwrap(p: Value, discont: Operand | None = None, axis: int = -1, *, period: Operand = 2 * math.pi) -> Value:
    axis = as_axis(axis, p.ndim)
    dtype = result_type(p, period)
    jumps, span = cast(diff(p, axis=axis), dtype), convert(period, dtype)
    half = floor_divide(span, 2) if dtype in dtypes.INTEGER else span / 2
    wrapped = remainder(jumps + half, span) - half
    ambiguous = eq(wrapped, -half) & (jumps > 0)
    wrapped = select(ambiguous & eq(half + half, span), half, wrapped)
    small = less(absolute(jumps), divide(span, 2) if discont is None else discont)
    corrections = cumsum(select(small, 0, wrapped - jumps), axis, dtype)
    p = cast(p, dtype)
    return layout.concatenate([part(p, axis, None, 1), part(p, axis, 1, None) + corrections], axis)
