"""Makes the checks of a short loop or a branch before it writes to a large array, which then needs no backup."""

from __future__ import annotations

from collections.abc import Sequence

from cinn.lowering.passes.chains import UPDATES, aliased_chains, with_aliases
from cinn.prim.control.bodies import FREE, Control, has_callback, quiet
from cinn.prim.core.graph import Graph, map_subgraphs, rebind, rewrite, subgraphs
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.indexing import GATHER
from cinn.prim.passes.cleanup import prune
from cinn.prim.symbolic.sizes import typical

_LARGE = 1 << 16  # elements
_GUESSED_STEPS = 1000


def with_dry_runs(graph: Graph) -> Graph:
    """Each such node is there twice: once for its checks alone, and once without them."""
    sizes = [typical(graph.outputs[number].size) for number in graph.writes]
    if max(sizes, default=0) < _LARGE or has_callback(graph) or not graph.is_local:
        return graph
    graph = with_aliases(graph, repeated=True)
    chains = (values for number, values in aliased_chains(graph).items() if number in graph.writes)
    chosen = {
        x.node
        for values in chains
        for x in values
        if x.node and x.node.primitive.has_effects(x.node.params) and 4 * _work(x.node) < typical(x.size)
    }

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        results = rebind(node, inputs)
        return node.primitive.bind(*inputs, **map_subgraphs(node.params, quiet)) if node in chosen else results

    return prune(rewrite(graph, rule)) if chosen else graph


def _work(node: Node) -> int:
    if isinstance(node.primitive, Control):
        length = node.params.get("length", 1)
        inner = (max(map(_work, graph.nodes), default=0) for graph in subgraphs(node))
        return max(inner) * (_GUESSED_STEPS if length is None else int(typical(length)))
    if node.primitive in FREE:
        return 0
    values = (
        node.inputs[1:2] if node.primitive in UPDATES else node.outputs if node.primitive is GATHER else node.inputs
    )
    return int(max((typical(x.size) for x in values), default=0))
