"""Decides how a program's writes reach its caller's arrays, so that only the elements which are written are stored.

A chain of small updates is done in the caller's array. Updates that repeat, or that a check needs the result of, are
made in a copy, and then the final values are stored. Either way, all that may fail runs before the first store.

A loop or a branch works in the caller's array too. If the call may fail after that has begun, the array is backed up.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cinn.lowering.passes.chains import UPDATES, aliased_chains, is_worth_pinning
from cinn.prim.control.bodies import Control, contains
from cinn.prim.core.graph import Graph, ancestors
from cinn.prim.core.ir import Node, Value, current_location
from cinn.prim.ops.indexing import SCATTER, gather, scatter
from cinn.prim.ops.layout import SLICE, UPDATE_SLICE, reshape, slice_, update_slice
from cinn.prim.ops.masked import MASKED_UPDATE
from cinn.prim.symbolic.sizes import is_symbolic, structural

_MOST_MARKED = 1 << 26  # elements of an array whose windows are compared by marking them

Stores = dict[Node, list[Value]]  # Updates whose places are stored to. A masked one has all the masks of its window.


def may_fail(node: Node) -> bool:
    def fails(inner: Node) -> bool:
        return inner.primitive.has_effects(inner.params) or inner.primitive.needs_valid_inputs

    return contains(node, fails)


def plan_stores(graph: Graph) -> tuple[Graph, set[int], set[int]]:
    """The graph in the order to run it in, the outputs whose chains are pinned, and those of them to back up.

    The others are stored whole.
    """
    if not graph.aliases:
        return graph, set(), set()
    failing = [node for node in graph.nodes if may_fail(node)]
    needed_first = set(ancestors((), nodes=failing)[0])
    outputs, pinned, backed_up = list(graph.outputs), set(), set()
    for number, values in aliased_chains(graph).items():
        updates = [x.node for x in values if x.node]
        must_wait = not needed_first.isdisjoint(updates)
        if loops := [node for node in updates if node.primitive not in UPDATES]:
            if number in graph.writes:
                pinned.add(number)
                backed_up |= {number} if must_wait or any(map(_may_be_interrupted, loops)) else set()
            continue
        if number not in graph.writes:
            pinned |= {number} if not must_wait and is_worth_pinning(values) else set()
            continue
        is_much = len(updates) > 1 and 2 * sum(node.inputs[1].size for node in updates) >= values[0].size
        if must_wait or is_much:
            if (stores := _distinct(updates)) is None:
                continue
            if must_wait or 2 * len(stores) <= len(updates):
                outputs[number] = _final_values_stored(values[0], outputs[number], stores)
        pinned.add(number)
    nodes = ancestors(outputs, nodes=[node for node in graph.nodes if node.primitive.has_effects(node.params)])[0]
    graph = replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))
    chains = aliased_chains(graph)
    stored = (x for number in pinned - backed_up for x in chains[number][1:])
    return _reordered(graph, stored), pinned, backed_up


def _may_be_interrupted(node: Node) -> bool:
    """Whether Ctrl-C may end it with later steps done before earlier ones."""
    return contains(node, lambda inner: "kernel" in inner.params and inner.params["kernel"].is_long)


def _reordered(graph: Graph, stored: Iterable[Value]) -> Graph:
    """With what may fail in front, and with it the loops that do not need the `stored` values."""
    late = set(stored)
    for node in graph.nodes:
        if not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    controls = (node for node in graph.nodes if isinstance(node.primitive, Control) and late.isdisjoint(node.outputs))
    early = set(ancestors((), nodes=[*filter(may_fail, graph.nodes), *controls])[0])
    return replace(graph, nodes=tuple(sorted(graph.nodes, key=lambda node: node not in early)))


def _distinct(updates: Sequence[Node]) -> Stores | None:
    """The updates without those that store to no new place, or None if together they store to the whole array."""
    stores: Stores = {}
    firsts: dict[Any, Node] = {}
    for node in updates:
        masks = stores.setdefault(_first_of_its_place(node, firsts), [])
        masks += node.inputs[2:] if node.primitive is MASKED_UPDATE else ()
    windows = [node for node in stores if node.primitive is not SCATTER]
    size = updates[0].inputs[0].size
    numbers = (n for node in windows for n in (*node.inputs[0].shape, *node.inputs[1].shape, *node.params["starts"]))
    if is_symbolic(size, *numbers) or size > _MOST_MARKED:
        return stores
    marked = np.zeros(size, bool)
    for node in sorted(windows, key=lambda node: (node.primitive is MASKED_UPDATE, -node.inputs[1].size)):
        marks = SLICE.evaluate(marked.reshape(node.inputs[0].shape), shape=node.inputs[1].shape, **node.params)
        if marks.all():
            del stores[node]
        elif node.primitive is UPDATE_SLICE:
            marks[...] = True
    return None if marked.all() else stores


@structural
def _first_of_its_place(node: Node, firsts: dict[Any, Node]) -> Node:
    base, update, *rest = node.inputs
    place = (node.params["axes"], *rest) if node.primitive is SCATTER else tuple(node.params.values())
    return firsts.setdefault((node.primitive, base.shape, update.shape, place), node)


def _final_values_stored(array: Value, final: Value, stores: Stores) -> Value:
    for node, masks in stores.items():
        token = current_location.set(node.location)
        base, source = (reshape(x, node.inputs[0].shape) for x in (array, final))
        if node.primitive is SCATTER:
            indices, axes = node.inputs[2:], node.params["axes"]
            array = scatter(base, gather(source, indices, axes), indices, axes)
        else:
            values = slice_(source, shape=node.inputs[1].shape, **node.params)
            while len(masks) > 1:  # In pairs, so that the chain of dependent steps is short.
                masks = [a | b for a, b in zip(masks[::2], masks[1::2])] + masks[len(masks) // 2 * 2 :]
            if masks:
                array = MASKED_UPDATE.bind(base, values, masks[0], **node.params)
            else:
                array = update_slice(base, values, **node.params)
        current_location.reset(token)
    return reshape(array, final.shape)
