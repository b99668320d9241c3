"""Moves a gather of a few elements before the arithmetic that would compute them all."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

from cinn.prim.control.bodies import contains
from cinn.prim.core.graph import Graph, map_subgraphs, rewrite
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.elementwise import Elementwise
from cinn.prim.ops.indexing import GATHER, gather
from cinn.prim.ops.literals import refilled
from cinn.prim.passes.simplify import simplify
from cinn.prim.symbolic.sizes import typical

Users = Mapping[Value, list[Node | None]]  # None stands for the graph's caller.
_LARGE = 1 << 12  # elements, below which nothing is gained
_MOST_MOVED = 64  # nodes that one gather is moved past


def users_of(graph: Graph) -> Users:
    users: dict[Value, list[Node | None]] = defaultdict(list, {y: [None] for y in graph.outputs})
    for node in graph.nodes:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
    return users


def with_early_gathers(graph: Graph) -> Graph:
    if not any(contains(node, _is_sparse) for node in graph.nodes):
        return graph
    users, new = users_of(graph), dict[Value, Value]()

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        new.update(zip(node.inputs, inputs))
        if not _is_sparse(node):
            return node.primitive.listed(node.primitive.bind(*inputs, **map_subgraphs(node.params, with_early_gathers)))
        moved = _private(node, users)

        @functools.cache
        def picked(x: Value) -> Value:
            if x.node is not None and x.node in moved:
                return x.node.primitive.bind(*map(picked, x.node.inputs), **x.node.params)
            same = refilled(new[x], node.outputs[0].shape)
            return gather(new[x], inputs[1:], node.params["axes"]) if same is None else same

        return [picked(node.inputs[0])]

    return simplify(rewrite(graph, rule))


def _is_sparse(node: Node | None) -> bool:
    """Whether it gathers a small part of a large array that is computed element by element."""
    if node is None or node.primitive is not GATHER or (source := node.inputs[0].node) is None:
        return False
    is_large = typical(node.inputs[0].size) >= max(_LARGE, 4 * typical(node.outputs[0].size))
    return isinstance(source.primitive, Elementwise) and is_large


def _private(node: Node, users: Users) -> set[Node]:
    """The arithmetic before a gather that nothing needs whole, or all of it if repeating it costs next to nothing."""
    is_slight = node.inputs[1].ndim and typical(node.inputs[0].size) >= 128 * typical(node.outputs[0].size)
    moved: set[Node] = set()
    pending = {node.inputs[0].node} - {None}
    while pending and len(moved) < _MOST_MOVED:
        pending.remove(last := max(pending, key=attrgetter("serial")))
        assert last is not None
        if isinstance(last.primitive, Elementwise):
            (y,) = last.outputs
            if is_slight or all(x in moved or (x and _is_sparse(x) and y not in x.inputs[1:]) for x in users[y]):
                moved.add(last)
                pending |= {x.node for x in last.inputs if x.node}
    return moved
