"""The reductions, products and views that work on a slice of run-time length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.checks import require
from cinn.prim.ops.constants import full
from cinn.prim.ops.reductions import identity
from cinn.tracer.control.custom import derivatives_ahead
from cinn.tracer.core.axes import as_axes
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import formulas
from cinn.tracer.dispatch.entries import TABLE
from cinn.tracer.dispatch.formulas import Extent, Formula, Point, number
from cinn.tracer.dispatch.slices import HANDLERS, RunTimeSlice, made, mapped

Handler = Callable[..., Any]
_FOLDS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "any": "or", "all": "and"}
_FOLDS |= {"amax": "maximum", "amin": "minimum"}


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def add(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return add


def _over(x: RunTimeSlice, axis: Any, keepdims: bool, total: Callable[[Formula], Value]) -> Any:
    """`total` of the elements along `axis`, at each point of the other axes."""
    whole, axes = x.formula, sorted(range(x.ndim) if axis is None else as_axes(axis, x.ndim))
    rest = [n for n in range(x.ndim) if n not in axes]

    def one(point: Point) -> Value:
        def element(items: Point, known: formulas.Known) -> Value:
            by_axis = dict(zip((*rest, *axes), (*point, *items)))
            return whole.at([by_axis[n] for n in range(x.ndim)], known)

        return total(Formula(tuple(x.lengths[n] for n in axes), x.dtype, element))

    lengths = [x.lengths[n] for n in rest]
    array = formulas.stacked(lengths, one)
    result = made(formulas.kept(lengths, array)) if Extent in map(type, lengths) else wrap(array)
    return result[tuple(None if n in axes else slice(None) for n in range(x.ndim))] if keepdims else result


def _fold(x: Formula, op: str, dtype: dtypes.DType, term: Callable[[Value], Value] = lambda value: value) -> Value:
    """A float32 sum is kept in float64, since its length may be anything."""
    wide = dtypes.float64 if op == "add" and dtype in dtypes.FLOAT else dtypes.widened(dtype)

    def step(point: Point, state: list[Value]) -> list[Value]:
        return [e.ELEMENTWISE[op](state[0], e.cast(term(x.at(point, {})), wide))]

    return e.cast(formulas.folded(x.lengths, [full((), identity(op, wide), wide)], step, any_order=True)[0], dtype)


def _count(x: Formula) -> Value:
    return functools.reduce(e.mul, map(number, x.lengths))


def _extreme(x: Formula, op: str) -> Value:
    require(_count(x) > 0, f"The {op} of an empty slice is not defined.")
    peak = _fold(x, op, x.dtype, e.stop_gradient)
    if x.dtype not in dtypes.FLOAT or not derivatives_ahead():
        return peak
    # Ties share the derivative evenly, through terms whose values are 0.
    ties = _fold(x, "add", x.dtype, lambda value: e.eq(value, peak))
    is_finite = e.abs_(peak) < float("inf")
    shift = _fold(x, "add", x.dtype, lambda value: e.select(e.eq(value, peak) & is_finite, value - peak, 0))
    return peak + shift / e.maximum(ties, 1)


def _reduction(name: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    op, options = _FOLDS[name], {} if dtype is None else {"dtype": dtype}
    result = as_value(TABLE[name](Tracer(full((1,), 0, a.dtype)), **options)).dtype
    if op in ("maximum", "minimum"):
        return _over(a, axis, keepdims, lambda x: _extreme(x, op))
    return _over(a, axis, keepdims, lambda x: _fold(x, op, result, lambda value: e.cast(value, result)))


HANDLERS.update({name: functools.partial(_reduction, name) for name in _FOLDS})


@_handles("mean")
def _mean(a: RunTimeSlice, axis: Any = None, *, keepdims: bool = False) -> Any:
    dtype = a.dtype if a.dtype in dtypes.INEXACT else dtypes.float64
    wide = dtypes.widened(dtype)
    return _over(a, axis, keepdims, lambda x: e.cast(_fold(x, "add", wide) / e.cast(_count(x), wide), dtype))


def _squares(a: Any) -> Any:
    return mapped(lambda x: (x * x.conj()).real, a if a.dtype in dtypes.INEXACT else a.astype(float))


@_handles("var")
def _var(a: RunTimeSlice, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _squares(TABLE["subtract"](a, _mean(a, axis, keepdims=True))).mean(axis, keepdims=keepdims)


@_handles("std")
def _std(a: RunTimeSlice, axis: Any = None, *, keepdims: bool = False) -> Any:
    return TABLE["sqrt"](_var(a, axis, keepdims=keepdims))


@_handles("linalg.norm")
def _norm(x: RunTimeSlice, ord: None = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None:
        return NotImplemented
    total = _squares(x).sum(axis, keepdims=keepdims)
    return TABLE["where"](total == 0, 0, TABLE["sqrt"](TABLE["where"](total == 0, 1, total)))


def _place_of(op: str, a: RunTimeSlice, axis: Any = None, *, keepdims: bool = False) -> Any:
    def first(x: Formula) -> Value:
        def step(point: Point, state: list[Value]) -> list[Value]:
            (best, place, count), value = state, e.cast(x.at(point, {}), wide)
            is_better = (best < value if op == "maximum" else value < best) | (e.ne(value, value) & e.eq(best, best))
            return [e.select(is_better, value, best), e.select(is_better, count, place), count + 1]

        require(_count(x) > 0, f"The arg{op[:3]} of an empty slice is not defined.")
        wide = dtypes.uint8 if x.dtype == dtypes.bool_ else dtypes.widened(x.dtype)
        return formulas.folded(x.lengths, [full((), identity(op, wide), wide), number(0), number(0)], step)[1]

    return _over(a, axis, keepdims, first)


HANDLERS.update(argmax=functools.partial(_place_of, "maximum"), argmin=functools.partial(_place_of, "minimum"))


@_handles("dot", "matmul", "linalg.matmul")
def _product(a: Any, b: Any) -> Any:
    a, b = RunTimeSlice.of(a), RunTimeSlice.of(b)
    if not {a.ndim, b.ndim} <= {1, 2}:
        return NotImplemented
    inner = formulas.agreed(a.lengths[-1], b.lengths[0], "The axes that a product sums over")
    left, right, rank = a.formula, b.formula, a.ndim

    def term(point: Point, known: formulas.Known) -> Value:
        return as_value(
            TABLE["multiply"](Tracer(left.at(point[:rank], known)), Tracer(right.at(point[rank - 1 :], known)))
        )

    terms = formulas.derived((*a.lengths[:-1], inner, *b.lengths[1:]), term, left, right)
    op = "or" if terms.dtype == dtypes.bool_ else "add"
    return _over(RunTimeSlice.of_formula(terms), rank - 1, False, lambda x: _fold(x, op, terms.dtype))


@_handles("inner")
def _inner(a: Any, b: Any) -> Any:
    return _product(a, _transposed(RunTimeSlice.of(b)))


@_handles("vdot")
def _vdot(a: Any, b: Any) -> Any:
    return (
        _product(TABLE["conjugate"](a), b)
        if RunTimeSlice.of(a).ndim == RunTimeSlice.of(b).ndim == 1
        else NotImplemented
    )


@_handles("outer")
def _outer(a: Any, b: Any) -> Any:
    a, b = (x if type(x) is RunTimeSlice else TABLE["ravel"](x) for x in (a, b))
    return a[:, None] * b if a.ndim == b.ndim == 1 else NotImplemented


@_handles("transpose", "ndarray.T", "ndarray.transpose")
def _transposed(a: RunTimeSlice, axes: Sequence[int] | None = None) -> RunTimeSlice:
    order = list(range(a.ndim))[::-1] if axes is None else [axis % a.ndim for axis in axes]
    if sorted(order) != list(range(a.ndim)):
        raise ShapeError(f"{axes} is not a permutation of {a.ndim} axes.")
    return a.viewed(
        [a.lengths[axis] for axis in order], lambda point: tuple(point[order.index(n)] for n in range(a.ndim))
    )


@_handles("flip")
def _flip(m: RunTimeSlice, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else as_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if n in axes else 1) for n in range(m.ndim))]


@_handles("asarray")
def _as_array(a: Any, dtype: Any = None) -> Any:
    return a if dtype is None or dtype == a.dtype else a.astype(dtype)


HANDLERS.update(shape=lambda a: a.shape, ndim=lambda a: a.ndim, size=lambda a: a.size)
