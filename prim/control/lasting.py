"""Finds the reads of a loop's carry whose elements no later write changes.

Reverse mode takes those from the carry's last value, so a table that is filled in once needs no tape.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.control.bodies import Control, Flags
from cinn.prim.control.indices import Context, InContext, Indices
from cinn.prim.control.stepping import INDEX, Stepping, parts
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.elementwise import CAST
from cinn.prim.ops.indexing import GATHER, SCATTER
from cinn.prim.ops.layout import SLICE, UPDATE_SLICE
from cinn.prim.symbolic.facts import MOST_STEPS, Elements, Unknown
from cinn.prim.symbolic.sizes import Capacity
from cinn.prim.transforms.cotangents import is_large

_MOST_PAIRS = 2000  # of a read and a write, for one carry


class _Unclear(Exception):
    """The array is used in a way that has no simple places."""


def lasting_reads(body: Graph, inputs: Sequence[Value], linear: Flags, params: dict[str, Any]) -> dict[int, list[Any]]:
    """By the carry's number, each such read as its node and the number of that node's input."""
    found = {}
    for number, x in enumerate(body.inputs[: params["carries"]]):
        if not linear[number] and is_large(x):
            try:
                if reads := _Places().lasting(body, inputs, params, number):
                    found[number] = reads
            except _Unclear:
                continue
    return found


class _Places(Indices):
    def lasting(self, body: Graph, inputs: Sequence[Value], params: dict[str, Any], carry: int) -> list[Any]:
        scope, index = self._entered(body, inputs, params, Context())
        start, links = self._writes(body.outputs[carry], scope)
        if start is not body.inputs[carry] or not links:
            raise _Unclear
        others, other = self.in_another_step((place for _, places in links for place in places), index)
        is_later = (index - other if params["reverse"] else other - index) - 1
        versions = {value: number for number, value in enumerate([start, *(value for value, _ in links)])}
        found, budget = list[Any](), _MOST_PAIRS
        for node in body.nodes:
            for number, x in enumerate(node.inputs):
                if x in versions and (reads := self._reads_or_none(node, number, scope)):
                    same_step = [place for _, places in links[versions[x] :] for place in places]
                    if (budget := budget - len(reads) * len(others)) < 0:
                        return found
                    unchanged = all(read.misses(place) for read in reads for place in same_step)
                    if unchanged and all(read.misses(place, is_later) for read in reads for place in others):
                        found.append((node, number))
        return found

    def _entered(
        self, body: Graph, inputs: Sequence[Value], params: dict[str, Any], outer: Context
    ) -> tuple[Context, Unknown]:
        scope = Context()
        for x, value in zip(parts(body.inputs, params).invariants, parts(inputs, params).invariants):
            if x.type == INDEX:
                scope.bound[x] = self.index(InContext(value, outer))
        length = params["length"]
        bound = MOST_STEPS if length is None or type(length) is Capacity else self.size(length)
        index, facts = self.counter(bound, self.index(InContext(inputs[-1], outer)))
        scope.bound[body.inputs[-1]], scope.facts = index, (*outer.facts, *facts)
        return scope, index

    def _inside(self, node: Node, graph: Graph, outer: Context) -> Context:
        if isinstance(node.primitive, Stepping):
            return self._entered(graph, node.inputs, node.params, outer)[0]
        scope, branches = Context(outer.facts), node.params.get("branches", ())
        scope.bound = {x: InContext(value, outer) for x, value in zip(graph.inputs[::-1], node.inputs[::-1])}
        if len(set(branches)) == 2 and (test := node.inputs[0].made_by(CAST)) and test.inputs[0].dtype == dtypes.bool_:
            scope.facts += self.facts(InContext(test.inputs[0], outer), graph is branches[1])
        return scope

    def _writes(self, value: Value, scope: Context) -> tuple[Value, list[tuple[Value, list[Elements]]]]:
        """The input that `value` is an update of, and each version on the way with the places that differ in it."""
        links = []
        while node := value.node:
            if node.primitive is SCATTER:
                before, places = node.inputs[0], [self._picked(node, node.inputs[2:], scope)]
            elif node.primitive is UPDATE_SLICE:
                before, places = node.inputs[0], [self._window(node, node.inputs[1], scope)]
            elif isinstance(node.primitive, Control):
                before, places = self._nested_writes(node, node.outputs.index(value), scope)
            else:
                raise _Unclear
            links.append((value, places))
            value = before
        return value, links[::-1]

    def _nested_writes(self, node: Node, result: int, scope: Context) -> tuple[Value, list[Elements]]:
        starts, places = set(), []
        for graph in node.params.get("branches") or [node.params["body"]]:
            start, links = self._writes(graph.outputs[result], self._inside(node, graph, scope))
            starts.add(graph.inputs.index(start) + len(node.inputs) - len(graph.inputs))
            places += [place for _, own in links for place in own]
        if len(starts) > 1 or (
            isinstance(node.primitive, Stepping) and (starts != {result} or result >= node.params["carries"])
        ):
            raise _Unclear
        return node.inputs[starts.pop()], places

    def _reads_or_none(self, node: Node, number: int, scope: Context) -> list[Elements] | None:
        try:
            return list(self._reads(node, number, scope))
        except _Unclear:
            return None

    def _reads(self, node: Node, number: int, scope: Context) -> Iterator[Elements]:
        if node.primitive is GATHER and number == 0:
            yield self._picked(node, node.inputs[1:], scope)
        elif node.primitive is SLICE:
            yield self._window(node, node.outputs[0], scope)
        elif isinstance(node.primitive, Control) and (readers := node.primitive.readers(number, node.params)):
            for graph, x in readers:
                inner = self._inside(node, graph, scope)
                if x in graph.outputs:
                    raise _Unclear
                for user in graph.nodes:
                    for position in (n for n, given in enumerate(user.inputs) if given is x):
                        yield from self._reads(user, position, inner)
        else:
            raise _Unclear

    def _picked(self, node: Node, indices: Sequence[Value], scope: Context) -> Elements:
        shape, given = node.inputs[0].shape, {}
        for axis, x in zip(node.params["axes"], indices):
            given[axis] = self.index(InContext(x, scope))
            if node.primitive is GATHER:
                given[axis] = self.extreme(
                    "minimum", self.extreme("maximum", given[axis], 0), self.size(shape[axis]) - 1
                )
        return Elements(
            tuple(given[n] if n in given else self.anywhere(size) for n, size in enumerate(shape)), scope.facts
        )

    def _window(self, node: Node, window: Value, scope: Context) -> Elements:
        axes = zip(node.params["starts"], node.params["steps"], window.shape)
        return Elements(tuple(self.size(start) + self.anywhere(size) * step for start, step, size in axes), scope.facts)
