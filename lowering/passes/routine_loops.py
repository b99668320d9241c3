"""Replaces library calls by generated code wherever the call through Python would cost more than the work."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cinn.lowering.passes import small_matrices
from cinn.prim.base import dtypes
from cinn.prim.control.bodies import contains
from cinn.prim.control.cond import cond
from cinn.prim.control.loop import loop, scan, while_loop
from cinn.prim.control.stepping import Steps
from cinn.prim.core.graph import Graph, map_subgraphs, rewrite
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.layout import broadcast, move_axis, reshape
from cinn.prim.ops.literals import unset
from cinn.prim.ops.reductions import identity, reduce
from cinn.prim.passes.simplify import decompose, simplify
from cinn.prim.routines.cumulative import CUMULATIVE
from cinn.prim.routines.factorizations import CHOLESKY, LU, ROW_ORDER
from cinn.prim.routines.linalg import DET, SLOGDET, SOLVE, SOLVE_TRIANGULAR
from cinn.prim.routines.ordering import ARGSORT, SORT, TOP_K
from cinn.prim.symbolic.sizes import is_certainly, is_symbolic, typical

_ON_MATRICES: dict[Any, Callable[..., list[Value]]] = {
    CHOLESKY: small_matrices.cholesky,
    LU: small_matrices.lu,
    SOLVE_TRIANGULAR: small_matrices.solve_triangular,
    SOLVE: small_matrices.solve,
    SLOGDET: small_matrices.slogdet,
    DET: small_matrices.det,
}
_REPLACED = {*_ON_MATRICES, ROW_ORDER, CUMULATIVE, SORT, ARGSORT, TOP_K}
# The first of each pair is for the CPU, and the second for a GPU, where one thread has a whole matrix or row.
_LARGEST_MATRIX = 40, 12
_MOST_SOLVED = 100_000, 2000  # products of one solve
_MOST_COMPARISONS = 20_000, 1 << 22  # of all the rows that are ranked, unless they are very short
_LONGEST_RANKED, _ALWAYS_RANKED = 256, 16
_MOST_INSERTED = 32  # of the greatest elements that a loop keeps in order
_LONGEST_ON_ONE_THREAD, _MANY_COLUMNS = 64, 1024  # for a cumulative operation on a GPU


def with_routine_loops(graph: Graph, on_gpu: bool) -> Graph:
    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node.primitive in _REPLACED and (results := _generated(node, inputs, on_gpu)) is not None:
            return results
        params = map_subgraphs(node.params, lambda inner: with_routine_loops(inner, on_gpu))
        return node.primitive.listed(node.primitive.bind(*inputs, **params))

    has_any = any(contains(node, lambda inner: inner.primitive in _REPLACED) for node in graph.nodes)
    return simplify(decompose(rewrite(graph, rule))) if has_any else graph


def _generated(node: Node, inputs: list[Value], on_gpu: bool) -> list[Value] | None:
    primitive, params, x = node.primitive, node.params, inputs[0]
    if primitive is CUMULATIVE:
        return _cumulative(x, params["op"], params["axis"], on_gpu)
    if primitive is ROW_ORDER:
        return _each(partial(small_matrices.row_order, **params), inputs, 1)
    rank = 2 if primitive in _ON_MATRICES else 1
    if any(y.dtype in dtypes.COMPLEX or is_symbolic(*y.shape[-rank:]) for y in inputs):
        return None
    if primitive in _ON_MATRICES:
        size = max(x.shape[-2:])
        if size > _LARGEST_MATRIX[on_gpu] or size * size * inputs[-1].shape[-1] > _MOST_SOLVED[on_gpu]:
            return None
        wide = [e.cast(y, dtypes.float64) for y in inputs]  # as in NumPy
        results = _each(partial(_ON_MATRICES[primitive], **params), wide, 2)
        return [e.cast(y, like.dtype) for y, like in zip(results, node.outputs)]
    length = x.shape[-1]
    is_few = typical(x.size) * length <= _MOST_COMPARISONS[on_gpu] and length <= _LONGEST_RANKED
    is_short = primitive is TOP_K and not is_symbolic(params["k"]) and params["k"] <= _MOST_INSERTED
    if is_short and not on_gpu and length > max(_ALWAYS_RANKED, 4 * params["k"]):
        return _each(partial(_greatest, k=params["k"]), [sort_key(x)], 1)
    if not is_few and length > _ALWAYS_RANKED:
        return None
    return [_ranked(inputs, primitive is SORT, params.get("k"))]


def _each(routine: Callable[..., list[Value]], inputs: Sequence[Value], rank: int) -> list[Value]:
    """`routine` on the last `rank` axes."""
    batch = inputs[0].shape[: inputs[0].ndim - rank]
    if not batch:
        return routine(*inputs)
    count = math.prod(batch)
    flat = [reshape(x, (count, *x.shape[len(batch) :])) for x in inputs]
    return [reshape(y, (*batch, *y.shape[1:])) for y in scan(lambda _, rows: routine(*rows), [], flat, count)]


def _cumulative(x: Value, op: str, axis: int, on_gpu: bool) -> list[Value] | None:
    """In NumPy's order, so with its bits."""
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if on_gpu and typical(length) > _LONGEST_ON_ONE_THREAD and typical(inner) < _MANY_COLUMNS:
        return None
    is_sum = op == "add" and x.dtype in dtypes.INEXACT
    first = -x.dtype.type(0) if is_sum else identity(op, x.dtype)

    def along(rows: Value) -> list[Value]:
        def step(index: Value, state: list[Value], row: list[Value]) -> list[Value]:
            total = e.ELEMENTWISE[op](state[0], row[0])
            if op == "mul" and x.dtype in dtypes.COMPLEX:  # A product with 1 would turn an infinity into a NaN.
                total = e.select(broadcast(e.eq(index, 0), total.shape, ()), row[0], total)
            return [total, total]

        return loop(step, [full(rows.shape[1:], first, x.dtype)], [rows], Steps(length))[1:]

    if is_certainly(inner, 1):
        return [reshape(_each(along, [reshape(x, x.shape[: axis + 1])], 1)[0], x.shape)]
    if on_gpu and typical(inner) < _MANY_COLUMNS:
        return [move_axis(_each(along, [move_axis(x, axis, -1)], 1)[0], -1, axis)]
    return [reshape(_each(along, [reshape(x, (*x.shape[: axis + 1], inner))], 2)[0], x.shape)]


def sort_key(x: Value) -> Value:
    """Integers in the order in which NumPy sorts: both zeros are equal, and every NaN is greater than the rest."""
    if x.dtype not in dtypes.FLOAT:
        return e.cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x
    whole = dtypes.int64 if x.dtype == dtypes.float64 else dtypes.int32
    size = e.bitcast(e.abs_(x), whole)
    return e.select(e.ne(x, x), dtypes.limits(whole)[1], e.select(x < 0, -size, size))


def _ranked(keys: Sequence[Value], gives_values: bool, k: int | None) -> Value:
    """Each element counts those that come before it, which needs no branch. With `k`, the greatest come first."""
    x = keys[0]
    shape, rows = (*x.shape, x.shape[-1]), range(x.ndim - 1)
    is_before = iota(shape, x.ndim) < iota(shape, x.ndim - 1)
    for key in map(sort_key, reversed(keys)):
        own, other = (broadcast(key, shape, (*rows, axis)) for axis in (x.ndim - 1, x.ndim))
        is_before = (other < own if k is None else own < other) | (e.eq(own, other) & is_before)
    counter = dtypes.int64 if x.dtype.itemsize == 8 else dtypes.int32
    ranks = e.cast(reduce("add", e.cast(is_before, counter), [x.ndim]), dtypes.int64)
    values = x if gives_values else iota(x.shape, x.ndim - 1)
    result = unset(values.type._replace(shape=x.shape if k is None else (*x.shape[:-1], k)))
    return scatter(result, values, [*(iota(x.shape, axis) for axis in rows), ranks], range(x.ndim))


def _greatest(keys: Value, k: int) -> list[Value]:
    """One pass, in which an element that beats the last of the best so far moves up to its place among them."""

    def visit(index: Value, state: list[Value], row: list[Value]) -> list[Value]:
        def is_beaten(best: Value, place: Value) -> Value:
            return (place > 0) & (gather(best, [place - 1], [0]) < row[0])

        def shift(now: list[Value]) -> list[Value]:
            _, place, *lists = now
            lists = [scatter(x, gather(x, [place - 1], [0]), [place], [0]) for x in lists]
            return [is_beaten(lists[0], place - 1), place - 1, *lists]

        def insert() -> list[Value]:
            last = e.minimum(index, k - 1)
            _, place, *lists = while_loop(shift, [is_beaten(state[0], last), last, *state], k)
            return [scatter(x, new, [place], [0]) for x, new in zip(lists, (row[0], index))]

        return cond((index < k) | (gather(state[0], [full_like(index, k - 1)], [0]) < row[0]), insert, lambda: state)

    return loop(visit, [full((k,), 0, keys.dtype), full((k,), 0, dtypes.int64)], [keys], Steps(keys.shape[0]))[1:]
