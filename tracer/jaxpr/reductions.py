"""The rules of JAX's reductions, products, convolutions, pooling, running totals and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.composites.arithmetic import log_add_exp, widen
from cinn.prim.control.bodies import closed
from cinn.prim.core.graph import build
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast
from cinn.prim.ops.literals import instantiate
from cinn.prim.ops.reductions import arg_reduce, identity, kept_axes, matmul, reduce
from cinn.prim.routines import ordering
from cinn.prim.routines.cumulative import Combine, associative_scan, cumulative, flipped
from cinn.prim.routines.general_convolution import general_convolution
from cinn.prim.routines.sliding import Sliding, first_maximum, first_minimum, on_elements, reduce_axes, reduce_windows
from cinn.prim.transforms import autodiff
from cinn.tracer.jaxpr import arithmetic
from cinn.tracer.jaxpr.table import Equation, rule

_OPS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "and": "and", "or": "or", "xor": "xor"}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_EXTREMES = {"maximum": arithmetic.maximum, "minimum": arithmetic.minimum}


def _op(q: Equation, x: Value) -> str:
    """The operation that the primitive's name ends in."""
    op = next(op for ending, op in _OPS.items() if q.eqn.primitive.name.endswith(("_" + ending, "cum" + ending)))
    return _ON_BOOLS.get(op, op) if x.dtype == dtypes.bool_ else op


def _of_one(function: Callable[[Value, Value], Value]) -> Combine:
    return lambda a, b: [function(a[0], b[0])]


def _identity(op: str, x: Value) -> Value:
    return full((), identity(op, dtypes.real_part(x.dtype)), x.dtype)


def _users(q: Equation, starts: Sequence[Value]) -> Combine:
    """The function that the equation holds."""
    jaxpr, constants = q.params["jaxpr"], q.params.get("consts", ())
    types = [ArrayType((), x.dtype) for x in starts] * 2
    return on_elements(*closed(lambda *scalars: q.reading.run(jaxpr, scalars, constants), types))


@rule(*(f"reduce_{name}" for name in _OPS))
def _reduce(q: Equation, x: Value) -> Any:
    op, axes = _op(q, x), tuple(sorted(map(int, q.params["axes"])))
    if x.dtype not in e.ELEMENTWISE[op].accepts:
        return reduce_axes(_of_one(_EXTREMES[op]), [x], [_identity(op, x)], axes)
    return reduce(op, x, axes)


@rule("reduce")
def _general_reduce(q: Equation, *inputs: Value) -> list[Value]:
    xs, starts = inputs[: len(q.types)], inputs[len(q.types) :]
    return reduce_axes(_users(q, starts), xs, starts, tuple(map(int, q.params["dimensions"])))


@rule("argmax", "argmin")
def _arg_reduce(q: Equation, x: Value) -> Value:
    op = "maximum" if q.eqn.primitive.name == "argmax" else "minimum"
    return cast(arg_reduce(op, cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x, q.params["axes"][0]), q.dtype)


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(q: Equation, x: Value) -> Value:
    axis, reverse = q.params["axis"], q.params["reverse"]
    op = None if q.eqn.primitive.name == "cumlogsumexp" else _op(q, x)
    if op and x.dtype in e.ELEMENTWISE[op].accepts:
        return cast(cumulative(op, widen(x), axis, reverse), x.dtype)
    (y,) = associative_scan(_of_one(_EXTREMES[op] if op else log_add_exp), [flipped(x, axis) if reverse else x], axis)
    return flipped(y, axis) if reverse else y


@rule("dot_general")
def _dot_general(q: Equation, a: Value, b: Value) -> Value:
    (a_summed, b_summed), (a_batch, b_batch) = (
        [list(map(int, x)) for x in pair] for pair in q.params["dimension_numbers"]
    )
    a_free, b_free = kept_axes(a.ndim, (*a_batch, *a_summed)), kept_axes(b.ndim, (*b_batch, *b_summed))
    dtype = _working_dtype(q, a, b)

    def matrices(x: Value, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Value:
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns)]
        x = layout.transpose(cast(x, dtype), (*batch, *rows, *columns))
        return layout.reshape(x, (*x.shape[: len(batch)], *sizes))

    product = matmul(matrices(a, a_batch, a_free, a_summed), matrices(b, b_batch, b_summed, b_free))
    return arithmetic.converted(layout.reshape(product, q.shape), q.dtype)


def _working_dtype(q: Equation, *operands: Value) -> dtypes.DType:
    """That of the result, unless an operand is wider."""
    dtype = max([q.dtype, *(x.dtype for x in operands)], key=lambda x: (x in dtypes.INEXACT, x.itemsize))
    return np.dtype(np.int32) if dtype == dtypes.bool_ else dtype


def _sliding(q: Equation, window: Sequence[int], steps: str, dilations: str) -> Sliding:
    def numbers(name: str) -> tuple[int, ...]:
        return tuple(map(int, q.params.get(name) or [1] * len(window)))

    edges = [(int(low), int(high)) for low, high in q.params["padding"]]
    return Sliding(tuple(map(int, window)), numbers("window_strides"), edges, numbers(steps), numbers(dilations))


@rule("conv_general_dilated")
def _convolution(q: Equation, x: Value, w: Value) -> Value:
    if 0 in (*q.shape, *x.shape, *w.shape):
        return full(q.shape, 0, q.dtype)
    specs, dtype = [tuple(map(int, spec)) for spec in q.params["dimension_numbers"]], _working_dtype(q, x, w)
    sliding = _sliding(q, [w.shape[axis] for axis in specs[1][2:]], "lhs_dilation", "rhs_dilation")
    groups = q.params["feature_group_count"], q.params["batch_group_count"]
    return cast(general_convolution(cast(x, dtype), cast(w, dtype), specs, sliding, *groups), q.dtype)


def _pooling(q: Equation) -> Sliding:
    return _sliding(q, q.params["window_dimensions"], "base_dilation", "window_dilation")


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(q: Equation, x: Value) -> Value:
    op, x = _op(q, x), widen(x)
    combine = _of_one(_EXTREMES.get(op) or e.ELEMENTWISE[op])
    return cast(reduce_windows(combine, [x], [_identity(op, x)], _pooling(q))[0], q.dtype)


@rule("reduce_window")
def _general_pool(q: Equation, *inputs: Value) -> list[Value]:
    xs, starts = inputs[: len(q.types)], inputs[len(q.types) :]
    return reduce_windows(_users(q, starts), xs, starts, _pooling(q))


@rule("select_and_gather_add", "select_and_scatter_add")
def _pooling_derivative(q: Equation, given: Value, x: Value) -> Value:
    """The tangent of the greatest or least element of each window, and the transpose of that."""
    op, choose = ("maximum", first_maximum) if q.params["select_prim"].name == "ge" else ("minimum", first_minimum)
    pool = build(lambda x: reduce_windows(_of_one(choose), [x], [_identity(op, x)], _pooling(q)), [x.type])
    if q.eqn.primitive.name == "select_and_gather_add":
        return instantiate(autodiff.jvp(pool, [x], [given])[1][0], q.types[0])
    return instantiate(autodiff.vjp(pool, [x], [True])[1]([given])[0], x)


@rule("sort")
def _sort(q: Equation, *inputs: Value) -> list[Value]:
    axis, last = q.params["dimension"], inputs[0].ndim - 1
    rows = [layout.move_axis(x, axis, last) for x in inputs]
    if len(rows) == 1:
        results = [cast(ordering.sort(widen(rows[0])), q.dtype)]
    else:
        order = ordering.argsort(*map(widen, rows[: q.params["num_keys"]]))
        results = [ordering.along_last(x, order) for x in rows]
    return [layout.move_axis(y, last, axis) for y in results]


@rule("top_k", "approx_top_k")
def _top_k(q: Equation, x: Value) -> list[Value]:
    """The approximate one is exact here, as it is on XLA's CPU."""
    axis = q.params["axis" if "axis" in q.params else "reduction_dimension"] % x.ndim
    rows = layout.move_axis(x, axis, x.ndim - 1)
    positions = ordering.top_k(widen(rows if q.params.get("is_max_k", True) else -rows), q.shape[axis])
    results = ordering.along_last(rows, positions), cast(positions, q.types[1].dtype)
    return [layout.move_axis(y, x.ndim - 1, axis) for y in results]
