"""Finds only those elements of a long sort that are read: the few at one end, or those at a few ranks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from cinn.lowering.library.ordering import RANKS
from cinn.lowering.passes.early_gathers import users_of
from cinn.lowering.passes.routine_forms import identity_of, padded_to
from cinn.lowering.passes.routine_loops import sort_key
from cinn.prim.base import dtypes
from cinn.prim.control.bodies import contains
from cinn.prim.core.graph import Graph, ancestors, map_subgraphs, rewrite
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant, iota
from cinn.prim.ops.elementwise import select
from cinn.prim.ops.indexing import GATHER
from cinn.prim.ops.layout import SLICE
from cinn.prim.ops.literals import uniform_value
from cinn.prim.ops.reductions import reduce
from cinn.prim.passes.simplify import simplify
from cinn.prim.routines.cumulative import flipped
from cinn.prim.routines.ordering import (
    ARGSORT,
    LEAST_PARTITIONED,
    PARTITION,
    SORT,
    TOP_K,
    along_last,
    argsort,
    sort,
    top_k,
)
from cinn.prim.symbolic.sizes import is_symbolic, typical

FEWEST_FILTERED = 2**12, 2**18  # For the CPU and a GPU: with fewer elements, the extra steps cost more than they save.
_SHORTEST_FILTERED = 2**11  # A kernel on the CPU scans a shorter row sooner.
_MOST_RANKS = 16  # of a row
_MOST_INSERTED = 32  # With more elements than this, one end of a partition is found sooner by making it.


def with_partial_sorts(graph: Graph, on_gpu: bool) -> Graph:
    """A GPU has no routine for a partition, so there that is a sort."""
    if not any(contains(node, lambda x: x.primitive in (PARTITION, TOP_K) or _is_long_sort(x)) for node in graph.nodes):
        return graph
    users, new = users_of(graph), dict[Value, Value]()
    readers: dict[Node, Any] = {node: users[node.outputs[0]] for node in graph.nodes if _is_long_sort(node)}
    readers = {node: each for node, each in readers.items() if None not in each}
    ends = {node: end for node, each in readers.items() if (end := _end(node, each))}
    ranked = {node: each for node, each in readers.items() if node not in ends and not on_gpu and _are_few(node, each)}

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        new.update(zip(node.inputs, inputs))
        if node in ends:
            results = [_from_an_end(inputs[0], _gives_positions(node), *ends[node], on_gpu)]
        elif node.primitive is TOP_K:
            results = [_top_k(inputs[0], node.params["k"], on_gpu)]
        elif node in ranked:
            results = [_at_ranks(inputs[0], [_places(reader, new) for reader in ranked[node]])]
        elif node.primitive is PARTITION and on_gpu:
            results = [(argsort if node.params["positions"] else sort)(inputs[0])]
        else:
            params = map_subgraphs(node.params, lambda inner: with_partial_sorts(inner, on_gpu))
            results = node.primitive.listed(node.primitive.bind(*inputs, **params))
        new.update(zip(node.outputs, results))
        return results

    ordered = (x for node in graph.nodes for x in (*_indexing(node, ranked.get(node, ())), node))
    return simplify(rewrite(dataclasses.replace(graph, nodes=tuple(dict.fromkeys(ordered))), rule))


def _is_long_sort(node: Node) -> bool:
    if node.primitive not in (SORT, ARGSORT, PARTITION) or (node.primitive is ARGSORT and len(node.inputs) > 1):
        return False
    return typical(node.inputs[0].shape[-1]) >= LEAST_PARTITIONED and node.inputs[0].dtype in dtypes.REAL


def _gives_positions(node: Node) -> bool:
    return node.primitive is ARGSORT or node.params.get("positions", False)


def _columns(reader: Node) -> range | None:
    """The places of a row that a node reads, if they are known."""
    if reader.primitive is not SLICE:
        return None
    first, step, count = reader.params["starts"][-1], reader.params["steps"][-1], reader.outputs[0].shape[-1]
    return None if is_symbolic(first, count) or not count else range(first, first + step * count, step)


def _end(node: Node, readers: Sequence[Node]) -> tuple[bool, int] | None:
    """Whether all that is read lies at the upper end or else at the lower one, and within how many elements of it."""
    length, places = node.inputs[0].shape[-1], list(map(_columns, readers))
    if is_symbolic(length) or not places or not all(places):
        return None
    limits = [limit for each in filter(None, places) for limit in (each[0], each[-1])]
    count, is_upper = min((length - min(limits), True), (max(limits) + 1, False))
    has_other_way = node.primitive is PARTITION or (node.primitive is SORT and _are_few(node, readers))
    return (is_upper, count) if count <= min(length // 16, _MOST_INSERTED if has_other_way else length) else None


def _from_an_end(x: Value, gives_positions: bool, is_upper: bool, count: int, on_gpu: bool) -> Value:
    """The rest of each row is left as zeros, which nothing reads."""
    last, length = x.ndim - 1, x.shape[-1]
    order = _top_k(flipped(x, last) if is_upper else ~sort_key(x), count, on_gpu)
    order = length - 1 - flipped(order, last) if is_upper else order
    widths = (length - count, 0) if is_upper else (0, length - count)
    return layout.pad(order if gives_positions else along_last(x, order), [*[(0, 0)] * last, widths])


def _indexing(node: Node, readers: Sequence[Node]) -> list[Node]:
    """The later nodes that compute the readers' indices."""
    return ancestors([x for reader in readers for x in reader.inputs[1:]], node.serial)[0] if readers else []


def _are_few(node: Node, readers: Sequence[Node]) -> bool:
    (y,), count = node.outputs, 0.0
    for reader in readers if node.primitive is SORT else ():
        if places := _columns(reader):
            count += len(places)
        elif reader.primitive is GATHER and reader.params["axes"][-1] == y.ndim - 1 and reader.inputs[-1].node:
            count += typical(reader.inputs[-1].size) * typical(y.shape[-1]) / typical(y.size)
        else:
            return False
    return 0 < count <= _MOST_RANKS and not any(
        x is node or x.primitive.has_effects(x.params) for x in _indexing(node, readers)
    )


def _places(reader: Node, new: Mapping[Value, Value]) -> Value:
    places = (
        constant(list(_columns(reader) or ()), dtypes.int64) if reader.primitive is SLICE else new[reader.inputs[-1]]
    )
    return layout.reshape(places, (places.size,))


def _at_ranks(x: Value, places: Sequence[Value]) -> Value:
    """One row in which a mask has put NaN in place of most elements is first cut down to the others."""
    choice = layout.before_reshapes(x).made_by(select)
    filling = uniform_value(choice.inputs[2]) if choice and math.prod(x.shape[:-1]) == 1 else None
    if choice and filling is not None and filling != filling:
        mask, x = (layout.reshape(part, x.shape) for part in choice.inputs[:2])
        return RANKS.bind(x, layout.concatenate(places, 0), mask)
    return RANKS.bind(x, layout.concatenate(places, 0))


def _is_worth_filtering(x: Value, k: int, on_gpu: bool) -> bool:
    length = x.shape[-1]
    is_long = not is_symbolic(length, k) and length >= 64 * k
    return (
        is_long
        and x.dtype in dtypes.REAL
        and typical(x.size) >= FEWEST_FILTERED[on_gpu]
        and (on_gpu or length >= _SHORTEST_FILTERED)
    )


def _filtered_top_k(x: Value, k: int) -> Value:
    """The k greatest lie in the k groups with the greatest maxima, so one pass leaves only two short rows to sort."""
    *rows, length = x.shape
    size = 1 << math.isqrt(length // k).bit_length() - 1
    padded = padded_to(x, x.ndim - 1, size, "maximum")
    maxima = reduce("maximum", layout.reshape(padded, (*rows, padded.shape[-1] // size, size)), [x.ndim])
    groups = sort(top_k(maxima, k))  # In the order of the row, so that of equal elements the first still wins.
    shape = (*rows, k, size)
    places = layout.reshape(
        layout.broadcast(groups, shape, range(x.ndim)) * size + iota(shape, x.ndim), (*rows, k * size)
    )
    candidates = select(
        places < length, along_last(x, places), layout.broadcast_to(identity_of("maximum", x), places.shape)
    )
    return along_last(places, top_k(candidates, k))


def _top_k(x: Value, k: int, on_gpu: bool) -> Value:
    return _filtered_top_k(x, k) if k and _is_worth_filtering(x, k, on_gpu) else top_k(x, k)
