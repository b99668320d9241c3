"""Rewrites library calls that a GPU's own routines do badly, mostly or wholly into kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinn.lowering.library.factoring import GETRF
from cinn.prim.core.graph import Graph, build, map_subgraphs, rewrite, subgraphs
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import ELEMENTWISE, eq, select
from cinn.prim.ops.layout import broadcast, move_axis, pad, reshape, slice_axis
from cinn.prim.ops.reductions import identity, matrix_transpose, reduce
from cinn.prim.passes.simplify import decompose, simplify
from cinn.prim.routines.cumulative import CUMULATIVE
from cinn.prim.routines.factorizations import LU, solve_by_lu
from cinn.prim.routines.linalg import SOLVE, diagonal
from cinn.prim.symbolic.sizes import Dim

_BLOCK = 8  # Each element of a scan combines at most this many neighbours, which are in the cache.


def fit_routines(graph: Graph) -> Graph:
    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node.primitive is SOLVE:
            return fit_routines(decompose(build(_solve, [x.type for x in inputs])))(*inputs)
        if node.primitive is LU:
            return _lu(*inputs)
        if node.primitive is CUMULATIVE:
            return [_scan_along(inputs[0], **node.params)]
        return node.primitive.listed(node.primitive.bind(*inputs, **map_subgraphs(node.params, fit_routines)))

    return simplify(decompose(rewrite(graph, rule))) if _has_any(graph) else graph


def _has_any(graph: Graph) -> bool:
    return any(n.primitive in (SOLVE, LU, CUMULATIVE) or any(map(_has_any, subgraphs(n))) for n in graph.nodes)


def _lu(a: Value) -> list[Value]:
    factors, pivots = GETRF.bind(matrix_transpose(a))
    return [matrix_transpose(factors), pivots - 1]


def _solve(a: Value, b: Value) -> list[Value]:
    """Kernels find the singular matrices, so the host need not wait to hear of them."""
    singular = reduce("or", eq(diagonal(LU.bind(a)[0]), 0), [a.ndim - 2])
    return [select(broadcast(singular, b.shape, range(singular.ndim)), math.nan, solve_by_lu(a, b)), singular]


def _scan_along(x: Value, op: str, axis: int) -> Value:
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    return reshape(_scan(reshape(x, (outer, x.shape[axis], inner)), op), x.shape)


def _scan(x: Value, op: str) -> Value:
    """Along axis 1 of three. It scans within blocks and over the blocks' totals, which reads `x` twice in all."""
    outer, length, inner = x.shape
    if length <= _BLOCK:
        return _short_scan(x, 1, op)
    padded = padded_to(x, 1, _BLOCK, op)
    count = padded.shape[1] // _BLOCK
    blocks = reshape(padded, (outer, count, _BLOCK, inner))
    totals = _scan(reduce(op, slice_axis(blocks, 1, 0, count - 1), [2]), op)
    before = pad(totals, [(0, 0), (1, 0), (0, 0)], identity_of(op, x))
    scanned = ELEMENTWISE[op](broadcast(before, blocks.shape, (0, 1, 3)), _short_scan(blocks, 2, op))
    return slice_axis(reshape(scanned, padded.shape), 1, 0, length)


def _short_scan(x: Value, axis: int, op: str) -> Value:
    """Each element reduces the whole axis, with the identity in place of those after it."""
    shape = (*x.shape, x.shape[axis])
    terms = broadcast(move_axis(x, axis, -1), shape, [n for n in range(x.ndim + 1) if n != axis])
    is_earlier = iota(shape, x.ndim) <= iota(shape, axis)
    return reduce(op, select(is_earlier, terms, full(shape, identity(op, x.dtype), x.dtype)), [x.ndim])


def padded_to(x: Value, axis: int, multiple: int, op: str) -> Value:
    excess: Dim = -x.shape[axis] % multiple
    return pad(x, [(0, excess if n == axis else 0) for n in range(x.ndim)], identity_of(op, x))


def identity_of(op: str, like: Value) -> Value:
    return full((), identity(op, like.dtype), like.dtype)
