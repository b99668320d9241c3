"""Runs a graph whose tapes have lengths that only a run can tell, and compiles it anew when one is too short."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cinn.prim.base.errors import UnsupportedError
from cinn.prim.control.bodies import contains, has_callback
from cinn.prim.control.callback import CALLBACK
from cinn.prim.control.growing import GROWING, TapeOverflow
from cinn.prim.core.graph import Graph, ancestors, is_local, map_subgraphs
from cinn.prim.core.ir import Node
from cinn.prim.ops.checks import CHECK


class GrowingExecutable:
    """A call that finds a tape too short has stored nothing, and is repeated. `compile` gives a graph's executable.

    Callbacks and collectives must not be repeated, so a graph that has some first runs without them.
    """

    def __init__(self, graph: Graph, first: Any, compile: Callable[[Graph], Any]) -> None:
        self._graph, self._inner, self._compile = graph, first, compile
        self._rehearsal = _rehearsal(graph) if has_callback(graph) or not graph.is_local else None
        self._rehearse = self._rehearsal and compile(self._rehearsal)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def try_call(self, *arrays: Any) -> Any:
        try:
            return None if self._rehearse else self._inner.try_call(*arrays)
        except TapeOverflow as overflow:
            self._grow(overflow)
            return None

    def __call__(self, *arrays: Any) -> Any:
        while True:
            try:
                if self._rehearse:
                    self._rehearse(*arrays)
                return self._inner(*arrays)
            except TapeOverflow as overflow:
                self._grow(overflow)

    def _grow(self, overflow: TapeOverflow) -> None:
        self._graph = replace(self._graph, rows=overflow.grown(self._graph.rows))
        self._inner = self._compile(self._graph)
        if self._rehearsal:
            self._rehearse = self._compile(replace(self._rehearsal, rows=self._graph.rows))


def _rehearsal(graph: Graph) -> Graph:
    """Just what it takes to fill the tapes."""
    growing = [node for node in graph.nodes if contains(node, lambda inner: inner.primitive is GROWING)]
    outputs = tuple(y for node in growing for y in node.outputs)
    needed = set(ancestors(outputs)[0])
    if not all(map(is_local, needed)):
        problem = (
            "Reverse mode cannot go through a loop with no bound on its steps after a collective, or with one in it."
        )
        raise UnsupportedError(
            problem, growing[0].location, "Give while_loop a `max_steps`, or fori_loop fixed limits."
        )
    known = {*graph.inputs, *(y for node in needed for y in node.outputs)}
    checks = {node for node in graph.nodes if node.primitive is CHECK and known.issuperset(node.inputs)}
    return _silent(Graph(graph.inputs, tuple(node for node in graph.nodes if node in needed | checks), outputs))


def _silent(graph: Graph) -> Graph:
    """The same nodes without the callbacks. Its sizes may be closed, so no rule is run."""
    if not has_callback(graph):
        return graph
    copies, nodes = {x: x for x in graph.inputs}, []
    for old in (node for node in graph.nodes if node.primitive is not CALLBACK):
        params = map_subgraphs(old.params, _silent)
        nodes.append(
            new := Node(old.primitive, tuple(copies[x] for x in old.inputs), params, [y.type for y in old.outputs])
        )
        new.location = old.location
        copies.update(zip(old.outputs, new.outputs))
    return Graph(graph.inputs, tuple(nodes), tuple(copies[y] for y in graph.outputs))
