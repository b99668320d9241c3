"""Takes out of loops and branches what they need not do. Derivatives must have been taken before."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from cinn.prim.control.bodies import Control, Flags, given, pick, spread
from cinn.prim.control.cond import COND, switch
from cinn.prim.control.loops import LoopPrimitive
from cinn.prim.control.scan import SCAN, scan
from cinn.prim.control.while_loop import WHILE, while_loop
from cinn.prim.core.graph import Graph, build, interpret, rebind
from cinn.prim.core.ir import Node, Value
from cinn.prim.passes.merging import merge_scans


def has_control(graph: Graph) -> bool:
    return any(isinstance(node.primitive, Control) for node in graph.nodes)


def prune(graph: Graph) -> Graph:
    """Drops unused carries, results and inputs at every depth, moves invariant work out of loops, and merges scans."""
    pruned = _pruned(graph)
    merged = merge_scans(pruned)
    return pruned if merged is pruned else _pruned(merged)


def _pruned(graph: Graph) -> Graph:
    pruned = build(lambda *inputs: _Pruner().replay(graph, [True] * len(graph.outputs), inputs), graph.input_types)
    return pruned.in_place_of(graph)


class _Pruner:
    def __init__(self) -> None:
        self._live: dict[tuple[Graph, tuple[bool, ...]], set[Value]] = {}

    def live(self, graph: Graph, wanted: Flags) -> set[Value]:
        """The values that the `wanted` outputs and the effects need."""
        key = graph, tuple(wanted)
        if key not in self._live:
            found = self._live[key] = set(pick(graph.outputs, wanted))
            for node in reversed(graph.nodes):
                used = [y in found for y in node.outputs]
                if any(used) or node.primitive.has_effects(node.params):
                    nested = isinstance(node.primitive, Control)
                    found.update(pick(node.inputs, self._needs(node, used)[0]) if nested else node.inputs)
        return self._live[key]

    def _inputs(self, graph: Graph, wanted: Flags) -> list[bool]:
        live = self.live(graph, wanted)
        return [x in live for x in graph.inputs]

    def _needs(self, node: Node, used: Flags) -> tuple[list[bool], list[bool]]:
        """The inputs that the node needs, and the results that it must compute."""
        params, used = node.params, list(used)
        if node.primitive is COND:
            return [True, *map(any, zip(*(self._inputs(branch, used) for branch in params["branches"])))], used
        count = params["carries"] if isinstance(node.primitive, LoopPrimitive) else 0
        if node.primitive is WHILE:
            used[0] = True
        while True:
            needed = self._inputs(params["body"], used)
            needed[:count] = [a or b for a, b in zip(needed[:count], used)]
            if needed[:count] == used[:count]:
                return needed, used
            used[:count] = needed[:count]

    def replay(self, graph: Graph, wanted: Flags, inputs: Sequence[Any]) -> list[Value]:
        """The `wanted` outputs. An input that they do not need may be None."""
        live = self.live(graph, wanted)

        def rule(node: Node, values: list[Any]) -> Sequence[Any]:
            used = [y in live for y in node.outputs]
            if not any(used) and not node.primitive.has_effects(node.params):
                return [None] * len(used)
            if not isinstance(node.primitive, Control):
                return rebind(node, values)
            needed, used = self._needs(node, used)
            return spread(self._narrowed(node, used, spread(pick(values, needed), needed)), used)

        return pick(interpret(graph, inputs, rule), wanted)

    def _narrowed(self, node: Node, used: Flags, inputs: list[Any]) -> list[Value]:
        params, there = node.params, given(inputs)
        if node.primitive is COND:
            return switch(inputs[0], [partial(self.replay, each, used, inputs[1:]) for each in params["branches"]])
        body = partial(self.replay, params["body"], used)
        if not isinstance(node.primitive, LoopPrimitive):
            operands = pick(inputs, there)
            graph = build(lambda *values: body(spread(values, there)), [x.type for x in operands])
            return node.primitive.bind(*operands, **params | {"body": graph})
        count = params["carries"]
        end = count + params.get("scanned", 0)
        init, xs = pick(inputs[:count], there), pick(inputs[count:end], there[count:])

        def step(state: list[Value], rows: Sequence[Value] = ()) -> list[Value]:
            return body([*spread([*state, *rows], there[:end]), *inputs[end:]])

        if node.primitive is SCAN:
            return scan(step, init, xs, params["length"], params["reverse"])
        return while_loop(step, init, params["max_steps"], hoist=True)
