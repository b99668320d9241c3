"""The in-place analysis: which values are updates of another, and so can share its memory.

A *chain* leads from a value through updates, each of the one before. A loop updates its carries, and a branch those
operands that some case passes on. Fusion gives a chain one buffer, and copies only where an old value is still needed.
A chain from a graph's input to the output that aliases it can be *pinned*: its buffer is then that of the input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cinn.prim.control.cond import COND
from cinn.prim.core.graph import Graph, map_subgraphs, rewrite
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.indexing import SCATTER
from cinn.prim.ops.layout import UPDATE_SLICE, before_reshapes
from cinn.prim.ops.masked import MASKED_UPDATE
from cinn.prim.passes.cleanup import has_control

SMALL = 4096  # Points below which the order of memory accesses does not matter.
MOST_SELECTED = 3  # updates in a row that their readers may select from, with none of them stored
UPDATES = (UPDATE_SLICE, MASKED_UPDATE, SCATTER)
_WORTH_SHARING = 1024  # Bytes below which a branch may as well copy a value that it leaves alone.


def updated_input(node: Node, result: int) -> int | None:
    """The number of the input that this result is an update of."""
    if node.primitive in UPDATES:
        return 0
    if "carries" in node.params:
        return result if result < node.params["carries"] else None
    if node.primitive is COND and result in (aliases := node.params["branches"][0].aliases):
        return int(1 + aliases[result])
    return None


def chain(value: Value) -> list[Value]:
    """The values from the start of the chain to this one, without the reshapes between them."""
    found = [before_reshapes(value)]
    while (node := found[-1].node) and (number := updated_input(node, node.outputs.index(found[-1]))) is not None:
        found.append(before_reshapes(node.inputs[number]))
    return found[::-1]


def aliased_chains(graph: Graph) -> dict[int, list[Value]]:
    """By the output's number, the chains that lead to an output from the input that it aliases."""
    chains = {output: chain(graph.outputs[output]) for output in graph.aliases}
    return {output: values for output, values in chains.items() if values[0] is graph.inputs[graph.aliases[output]]}


def is_patch(node: Node, depth: int) -> bool:
    """Whether an update is better done in place than by one pass over the whole array. It is the `depth`th in a row."""
    if node.primitive is not UPDATE_SLICE:
        return True
    base, update = node.inputs
    return bool((base.size > SMALL or depth > MOST_SELECTED) and 2 * update.size <= base.size)


def is_worth_pinning(values: Sequence[Value]) -> bool:
    return all(x.node is None or is_patch(x.node, len(values) - 1) for x in values)


def with_aliases(graph: Graph, repeated: bool = False, least_bytes: int | None = None) -> Graph:
    """The graph with `aliases` for its loops' bodies, and for its branches where they are `repeated` by a loop.

    A graph that writes to its inputs counts as such, for arrays of any size, so that a branch stores only its updates.
    """

    def rule(node: Node, inputs: list[Value]) -> list[Value]:
        is_loop = "carries" in node.params and "body" in node.params
        params = map_subgraphs(node.params, lambda inner: with_aliases(inner, repeated or is_loop, least_bytes))
        if is_loop:
            params["body"] = replace(params["body"], aliases={number: number for number in range(params["carries"])})
        elif node.primitive is COND and repeated:
            aliases = _passed_on(params["branches"], _WORTH_SHARING if least_bytes is None else least_bytes)
            params["branches"] = tuple(
                replace(branch, aliases=aliases, writes=frozenset(aliases)) for branch in params["branches"]
            )
        return node.primitive.listed(node.primitive.bind(*inputs, **params))

    return rewrite(graph, rule) if has_control(graph) else graph


def _passed_on(branches: Sequence[Graph], least_bytes: int) -> Mapping[int, int]:
    """For the large results that have one, an input that some branch gives there, unchanged or updated."""
    pairs: dict[int, int] = {}
    for result, y in enumerate(branches[0].outputs):
        for branch in branches if y.size * y.dtype.itemsize >= least_bytes else ():
            start = chain(branch.outputs[result])[0]
            if not start.node and start.type == y.type and branch.inputs.index(start) not in pairs.values():
                pairs.setdefault(result, branch.inputs.index(start))
    return pairs
