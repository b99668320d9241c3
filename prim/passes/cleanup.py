"""Takes out of loops and branches what they need not do. Derivatives must have been taken before."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from cinn.prim.control.bodies import Control, Flags, given, pick, spread
from cinn.prim.control.cond import COND, switch
from cinn.prim.control.loop import LOOP, loop
from cinn.prim.control.stepping import parts, steps_of
from cinn.prim.core.graph import Graph, build, interpret, rebind
from cinn.prim.core.ir import Node, Value
from cinn.prim.passes.merging import merge_loops


def has_control(graph: Graph) -> bool:
    return any(isinstance(node.primitive, Control) for node in graph.nodes)


def prune(graph: Graph) -> Graph:
    """Drops unused carries, results and inputs at every depth, moves invariant work out of loops, and merges loops."""
    pruned = _pruned(graph)
    merged = merge_loops(pruned)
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
        count = params["carries"] if node.primitive is LOOP else 0
        if params.get("exits"):
            used[0] = True
        while True:
            needed = self._inputs(params["body"], used)
            needed[:count] = [a or b for a, b in zip(needed[:count], used)]
            if needed[:count] == used[:count]:
                return [*needed[:-1], True] if node.primitive is LOOP else needed, used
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
        if node.primitive is not LOOP:
            operands = pick(inputs, there)
            graph = build(lambda *values: body(spread(values, there)), [x.type for x in operands])
            return node.primitive.bind(*operands, **params | {"body": graph})
        init, xs, invariants, _ = parts(inputs, params)
        carried, scanned, _, _ = parts(there, params)

        def step(index: Value, state: list[Value], rows: list[Value]) -> list[Value]:
            return body([*spread(state, carried), *spread(rows, scanned), *invariants, index])

        return loop(step, pick(init, carried), pick(xs, scanned), steps_of(inputs, params))
