"""Passes from a graph to a simpler graph with the same results."""

from __future__ import annotations

from typing import Any

from cinn.prim.composites.composite import CALL
from cinn.prim.core.graph import Graph, interpret, map_subgraphs, rebind, rewrite, subgraphs
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.elementwise import add, and_, eq, gate, mul, ne, or_, select, xor
from cinn.prim.symbolic.sizes import by_formula

_COMMUTATIVE = {add, mul, and_, or_, xor, eq, ne}


def decompose(graph: Graph) -> Graph:
    """Replaces every composite by primitives. Their own derivatives are lost, so differentiate first."""

    def rule(node: Node, inputs: list[Value]) -> list[Value]:
        if (expansion := node.primitive.expansion(node.params)) is not None:
            return interpret(expansion, inputs, rule)
        if node.primitive is gate:
            return [select.bind(*inputs)]
        if subgraphs(node):
            return node.primitive.listed(node.primitive.bind(*inputs, **map_subgraphs(node.params, decompose)))
        return rebind(node, inputs)

    return rewrite(graph, rule)


@by_formula
def simplify(graph: Graph) -> Graph:
    """Folds, merges equal nodes and drops unused ones. Neither bits nor derivatives change."""
    made: dict[Any, list[Value]] = {}
    canonical: dict[Value, Value] = {}

    def merged(node: Node) -> list[Value]:
        operands = [canonical.get(x, x) for x in node.inputs]
        if node.primitive in _COMMUTATIVE:
            operands.sort(key=lambda x: x.serial)
        return made.setdefault((node.primitive, *operands, *node.params.items()), list(node.outputs))

    def rule(node: Node, inputs: list[Value]) -> list[Value]:
        primitive, params = node.primitive, node.params
        if primitive is not CALL and subgraphs(node):
            params = map_subgraphs(params, simplify)
        results = primitive.listed(primitive.bind(*inputs, **params))
        for result in results:
            if result.node and result not in canonical and not primitive.has_effects(params):
                canonical.update(zip(result.node.outputs, merged(result.node)))
        return [canonical.get(result, result) for result in results]

    return rewrite(graph, rule)
