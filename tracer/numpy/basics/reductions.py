"""Sums, extremes, means and variances."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.composites import statistics
from cinn.prim.composites.arithmetic import widen
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import ELEMENTWISE, cast, eq, ne, select
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.reductions import arg_reduce, identity, reduce
from cinn.prim.symbolic.sizes import is_certainly, is_symbolic
from cinn.tracer.core.axes import as_axes, as_axis
from cinn.tracer.core.promotion import Operand, convert, inexact, promote
from cinn.tracer.dispatch.entries import function

_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}


def reduced_axes(a: Value, axis: Any) -> tuple[int, ...]:
    if not a.ndim and axis in (0, -1):
        return ()
    return tuple(sorted(as_axes(axis, a.ndim)))


def with_kept_axes(result: Value, a: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    return layout.reshape(result, [1 if n in axes else size for n, size in enumerate(a.shape)]) if keepdims else result


def _mask(where: Value, a: Value) -> Value:
    return layout.broadcast_to(cast(where, dtypes.bool_), a.shape)


def _from_zero(total: Value, a: Value) -> Value:
    """A sum starts from 0.0 and is never -0.0. One with a single term compiles to that term, so it needs this."""
    may_have_one_term = is_symbolic(a.size) or total.size == a.size
    return total + 0 if a.dtype in dtypes.INEXACT and may_have_one_term else total


def _complex_ranks(op: str, z: Value, axis: int) -> Value:
    """Reals that have their first extreme where `z` has: it is ordered by its real parts, and then by the others."""
    best = eq(e.real(z), statistics.spread(reduce(op, e.real(z), [axis]), z, (axis,)))
    least, greatest = dtypes.limits(e.real(z).dtype)
    worst = greatest if op == "minimum" else least
    inside = (e.maximum if op == "maximum" else e.minimum)(e.imag(z), math.copysign(dtypes.finfo(z.dtype).max, worst))
    return select(ne(z, z), math.nan, select(best, inside, worst))


def _complex_extreme(op: str, z: Value, axes: tuple[int, ...]) -> Value:
    for axis in reversed(axes):
        found = arg_reduce(op, _complex_ranks(op, z, axis), axis)
        others = [iota(found.shape, n) for n in range(found.ndim)]
        z = gather(z, [*others[:axis], found, *others[axis:]], range(z.ndim))
    return z


def reduction(
    op: str, a: Value, axis: Any, keepdims: bool = False, initial: Operand | None = None, where: Value | None = None
) -> Value:
    """Reduces with the elementwise primitive `op`, in the dtype of `a`."""
    axes = reduced_axes(a, axis)
    # An extreme of nothing must raise even if its result is unused, so a symbolic size is tested now.
    asks = op in ("maximum", "minimum")
    empty = any(a.shape[n] == 0 if asks else is_certainly(a.shape[n], 0) for n in axes)
    if op in ("maximum", "minimum"):
        if a.dtype in dtypes.COMPLEX:
            if initial is not None or where is not None:
                raise UnsupportedError(f"The {op} of complex numbers with `initial` or `where` is not supported.")
            return with_kept_axes(_complex_extreme(op, a, axes), a, axes, keepdims)
        if initial is None and (empty or where is not None):
            raise ShapeError(
                f"The {op} of {a.type} needs `initial` {'over an axis of size 0' if empty else 'with `where`'}."
            )
    op = _ON_BOOLS.get(op, op) if a.dtype == dtypes.bool_ else op
    neutral = identity(op, a.dtype)
    if empty:
        result = full(tuple(size for n, size in enumerate(a.shape) if n not in axes), neutral, a.dtype)
    else:
        result = reduce(op, a if where is None else select(_mask(where, a), a, full((), neutral, a.dtype)), axes)
    if op == "add":
        result = _from_zero(result, a)
    if initial is not None:
        result = ELEMENTWISE[op](convert(initial, a.dtype), result)
    return with_kept_axes(result, a, axes, keepdims)


def accumulator_dtype(dtype: DType) -> DType:
    """Sums and products of small integers are taken in 64 bits."""
    return dtypes.uint64 if dtype in dtypes.UNSIGNED else dtypes.int64 if dtype in dtypes.BITS else dtype


def _accumulating(op: str, *names: str) -> Callable[..., Value]:
    @function(*names)
    def total(
        a: Value,
        axis: Any = None,
        dtype: DType | None = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Value | None = None,
    ) -> Value:
        a = cast(a, accumulator_dtype(a.dtype) if dtype is None else dtype)
        return reduction(op, a, axis, keepdims, initial, where)

    return total


def _extreme(op: str, *names: str) -> Callable[..., Value]:
    @function(*names)
    def extreme(
        a: Value,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Value | None = None,
    ) -> Value:
        return reduction(op, a, axis, keepdims, initial, where)

    return extreme


def _logical(op: str, name: str) -> Callable[..., Value]:
    @function(name)
    def test(
        a: Value, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Value | None = None
    ) -> Value:
        return reduction(op, cast(a, dtypes.bool_), axis, keepdims, None, where)

    return test


def _position(op: str, name: str) -> Callable[..., Value]:
    @function(name)
    def position(a: Value, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Value:
        x = cast(a, dtypes.uint8) if a.dtype == dtypes.bool_ else a
        x, along = (layout.reshape(x, (a.size,)), 0) if axis is None or not a.ndim else (x, as_axis(axis, a.ndim))
        if x.shape[along] == 0:
            raise ShapeError(f"`{name}` of {a.type} is not defined over an axis of size 0.")
        result = arg_reduce(op, _complex_ranks(op, x, along) if x.dtype in dtypes.COMPLEX else x, along)
        return with_kept_axes(result, a, reduced_axes(a, axis), keepdims)

    return position


sum_, prod = _accumulating("add", "sum"), _accumulating("mul", "prod")
max_, min_ = _extreme("maximum", "max", "amax"), _extreme("minimum", "min", "amin")
any_, all_ = _logical("or", "any"), _logical("and", "all")
argmax, argmin = _position("maximum", "argmax"), _position("minimum", "argmin")


def _count(where: Value, a: Value, axes: tuple[int, ...], dtype: DType) -> Value:
    return cast(reduce("add", cast(_mask(where, a), dtypes.int64), axes), dtype)


@function("mean")
def mean(
    a: Value,
    axis: Any = None,
    dtype: DType | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Value | None = None,
) -> Value:
    axes = reduced_axes(a, axis)
    x = inexact(a if dtype is None else cast(a, dtype))
    if where is None:
        result = _from_zero(statistics.mean(x, axes=axes), x)
    else:
        total = reduction("add", widen(x), axes, where=where)
        result = total / _count(where, a, axes, total.dtype)
    return with_kept_axes(cast(result, x.dtype if dtype is None else dtype), a, axes, keepdims)


mean_ = mean  # for where a parameter hides that name


def _spread_measure(name: str, finish: Callable[[Value], Value]) -> Callable[..., Value]:
    @function(name)
    def measure(
        a: Value,
        axis: Any = None,
        dtype: DType | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Value | None = None,
        mean: Value | None = None,
        correction: float | None = None,
    ) -> Value:
        if correction is not None and ddof:
            raise ShapeError("`ddof` and `correction` cannot both be given.")
        ddof = float(ddof if correction is None else correction)
        axes = reduced_axes(a, axis)
        x = inexact(a if dtype is None or a.dtype in dtypes.COMPLEX else cast(a, dtype))
        if where is None and mean is None:
            result = statistics.var(widen(x), axes=axes, ddof=ddof)
        else:
            where = full((), True, dtypes.bool_) if where is None else where
            x, centre = (x, mean_(widen(x), axes, keepdims=True, where=where)) if mean is None else promote(x, mean)
            centred = select(_mask(where, a), widen(x) - widen(centre), 0)
            total = reduce("add", statistics.squared_modulus(centred), axes)
            result = total / e.maximum(_count(where, a, axes, total.dtype) - ddof, 0)
        result = cast(finish(result), dtypes.real_part(x.dtype) if dtype is None else dtype)
        return with_kept_axes(result, a, axes, keepdims)

    return measure


var, std = _spread_measure("var", lambda x: x), _spread_measure("std", e.sqrt)
