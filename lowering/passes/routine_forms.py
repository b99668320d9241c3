"""Rewrites library calls that a GPU's own routines do badly, mostly or wholly into kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinn.lowering.library.factoring import GETRF
from cinn.prim.base import dtypes
from cinn.prim.core.graph import Graph, build, map_subgraphs, rewrite, subgraphs
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import ELEMENTWISE, eq, select
from cinn.prim.ops.layout import broadcast, broadcast_to, move_axis, pad, reshape, slice_axis
from cinn.prim.ops.reductions import identity, matrix_transpose, reduce
from cinn.prim.passes.simplify import decompose, simplify
from cinn.prim.routines.cumulative import CUMULATIVE
from cinn.prim.routines.factorizations import LU, solve_by_lu
from cinn.prim.routines.linalg import SOLVE, diagonal
from cinn.prim.routines.ordering import TOP_K, along_last, sort, top_k
from cinn.prim.symbolic.sizes import Dim, is_symbolic, typical

FEWEST_FILTERED = 2**18  # Sorting fewer elements takes less time than starting three sorts.
_BLOCK = 8  # Each element of a scan combines at most this many neighbours, which are in the cache.


def fit_routines(graph: Graph) -> Graph:
    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node.primitive is SOLVE:
            return fit_routines(decompose(build(_solve, [x.type for x in inputs])))(*inputs)
        if node.primitive is LU:
            return _lu(*inputs)
        if node.primitive is TOP_K and _is_worth_filtering(inputs[0], **node.params):
            return [_filtered_top_k(inputs[0], **node.params)]
        if node.primitive is CUMULATIVE:
            return [_scan_along(inputs[0], **node.params)]
        return node.primitive.listed(node.primitive.bind(*inputs, **map_subgraphs(node.params, fit_routines)))

    return simplify(decompose(rewrite(graph, rule))) if _has_any(graph) else graph


def _has_any(graph: Graph) -> bool:
    return any(n.primitive in (SOLVE, LU, TOP_K, CUMULATIVE) or any(map(_has_any, subgraphs(n))) for n in graph.nodes)


def _lu(a: Value) -> list[Value]:
    factors, pivots = GETRF.bind(matrix_transpose(a))
    return [matrix_transpose(factors), pivots - 1]


def _solve(a: Value, b: Value) -> list[Value]:
    """Kernels find the singular matrices, so the host need not wait to hear of them."""
    singular = reduce("or", eq(diagonal(LU.bind(a)[0]), 0), [a.ndim - 2])
    return [select(broadcast(singular, b.shape, range(singular.ndim)), math.nan, solve_by_lu(a, b)), singular]


def _is_worth_filtering(x: Value, k: int) -> bool:
    length = x.shape[-1]
    is_long = not is_symbolic(length, k) and length >= 64 * k
    return is_long and x.dtype in dtypes.REAL and typical(x.size) >= FEWEST_FILTERED


def _filtered_top_k(x: Value, k: int) -> Value:
    """The k greatest lie in the k groups with the greatest maxima, so one pass leaves only two short rows to sort."""
    *rows, length = x.shape
    size = 1 << math.isqrt(length // k).bit_length() - 1
    padded = _padded(x, x.ndim - 1, size, "maximum")
    maxima = reduce("maximum", reshape(padded, (*rows, padded.shape[-1] // size, size)), [x.ndim])
    groups = sort(top_k(maxima, k))  # In the order of the row, so that of equal elements the first still wins.
    shape = (*rows, k, size)
    places = reshape(broadcast(groups, shape, range(x.ndim)) * size + iota(shape, x.ndim), (*rows, k * size))
    candidates = select(places < length, along_last(x, places), broadcast_to(_identity("maximum", x), places.shape))
    return along_last(places, top_k(candidates, k))


def _scan_along(x: Value, op: str, axis: int) -> Value:
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    return reshape(_scan(reshape(x, (outer, x.shape[axis], inner)), op), x.shape)


def _scan(x: Value, op: str) -> Value:
    """Along axis 1 of three. It scans within blocks and over the blocks' totals, which reads `x` twice in all."""
    outer, length, inner = x.shape
    if length <= _BLOCK:
        return _short_scan(x, 1, op)
    padded = _padded(x, 1, _BLOCK, op)
    count = padded.shape[1] // _BLOCK
    blocks = reshape(padded, (outer, count, _BLOCK, inner))
    totals = _scan(reduce(op, slice_axis(blocks, 1, 0, count - 1), [2]), op)
    before = pad(totals, [(0, 0), (1, 0), (0, 0)], _identity(op, x))
    scanned = ELEMENTWISE[op](broadcast(before, blocks.shape, (0, 1, 3)), _short_scan(blocks, 2, op))
    return slice_axis(reshape(scanned, padded.shape), 1, 0, length)


def _short_scan(x: Value, axis: int, op: str) -> Value:
    """Each element reduces the whole axis, with the identity in place of those after it."""
    shape = (*x.shape, x.shape[axis])
    terms = broadcast(move_axis(x, axis, -1), shape, [n for n in range(x.ndim + 1) if n != axis])
    is_earlier = iota(shape, x.ndim) <= iota(shape, axis)
    return reduce(op, select(is_earlier, terms, full(shape, identity(op, x.dtype), x.dtype)), [x.ndim])


def _padded(x: Value, axis: int, multiple: int, op: str) -> Value:
    excess: Dim = -x.shape[axis] % multiple
    return pad(x, [(0, excess if n == axis else 0) for n in range(x.ndim)], _identity(op, x))


def _identity(op: str, like: Value) -> Value:
    return full((), identity(op, like.dtype), like.dtype)
