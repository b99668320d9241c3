"""Runs a loop in step with the one whose stacked results it reads, so that those need not be stored.

A user's derivative rule is cut into a primal loop and a linear one, and in forward mode this joins them again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cinn.prim.control.bodies import Control
from cinn.prim.control.loop import LOOP, loop
from cinn.prim.control.stepping import parts, steps_of
from cinn.prim.core.graph import Graph, ancestors, build, map_subgraphs, rebind, rewrite
from cinn.prim.core.ir import Node, Value, current_location


def merge_loops(graph: Graph) -> Graph:
    """The graph itself if there is nothing to merge at any depth."""
    while (order := _with_pairs(graph)) is not None:
        graph = _replayed(graph, order)
    nested = {n: map_subgraphs(n.params, merge_loops) for n in graph.nodes if isinstance(n.primitive, Control)}
    if all(params == node.params for node, params in nested.items()):
        return graph

    def rule(node: Node, inputs: list[Value]) -> list[Value]:
        return node.primitive.bind(*inputs, **nested[node]) if node in nested else rebind(node, inputs)

    return rewrite(graph, rule)


def _with_pairs(graph: Graph) -> list[Node | tuple[Node, Node]] | None:
    """The nodes in a valid order in which some loops are paired, or None if none can be."""
    partners: dict[Node, tuple[list[Node], Node]] = {}
    taken: set[Node] = set()
    for second in graph.nodes:
        if second.primitive is not LOOP or LOOP.has_effects(second.params):
            continue
        init, xs, invariants = _operands(second, second.inputs)
        sources = [x.node for x in xs if x.node and _is_stack(x) and _in_step(x.node, second)]
        if not sources or (first := max(sources, key=lambda node: node.serial)) in taken:
            continue
        others = [*init, *invariants, *(x for x in xs if not (x.node is first and _is_stack(x)))]
        early = [node for node in ancestors(others, first.serial)[0] if node.serial >= first.serial]
        if not any(node is first or node in taken or node.primitive.has_effects(node.params) for node in early):
            partners[first] = early, second
            taken.update([first, second], (node for node in early if node.primitive is LOOP))
    if not partners:
        return None
    order: list[Node | tuple[Node, Node]] = []
    placed: set[Node] = set()
    for node in graph.nodes:
        if node in partners:
            early, second = partners[node]
            order += [*(each for each in early if each not in placed), (node, second)]
            placed.update(early, [second])
        elif node not in placed:
            order.append(node)
    return order


def _is_stack(x: Value) -> bool:
    node = x.made_by(LOOP)
    return node is not None and node.outputs.index(x) >= node.params["carries"]


def _in_step(first: Node, second: Node) -> bool:
    a, b = (steps_of(node.inputs, node.params) for node in (first, second))
    return a.count is b.count and (a.length, a.reverse) == (b.length, b.reverse) and not a.exits and not b.exits


def _operands(node: Node, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    return parts(inputs, node.params)[:3]


def _replayed(graph: Graph, order: Sequence[Node | tuple[Node, Node]]) -> Graph:
    def replay(*inputs: Value) -> list[Value]:
        env = dict(zip(graph.inputs, inputs))
        for item in order:
            node = item if isinstance(item, Node) else item[0]
            token = current_location.set(node.location)
            try:
                if isinstance(item, Node):
                    env.update(zip(node.outputs, rebind(node, [env[x] for x in node.inputs])))
                else:
                    env.update(_together(*item, env))
            finally:
                current_location.reset(token)
        return [env[y] for y in graph.outputs]

    return build(replay, graph.input_types).in_place_of(graph)


def _together(first: Node, second: Node, env: Mapping[Value, Value]) -> Iterator[tuple[Value, Value]]:
    """Each result of the two loops, and what takes its place."""
    (init, xs, invariants), (more, later_xs, later_invariants) = (_operands(n, n.inputs) for n in (first, second))
    count, outer = len(init), list(dict.fromkeys(x for x in (*xs, *later_xs) if x.node is not first))

    def step(index: Value, state: list[Value], given: list[Value]) -> list[Value]:
        rows = dict(zip(outer, given))
        early = first.params["body"](*state[:count], *(rows[x] for x in xs), *(env[x] for x in invariants), index)
        rows.update(zip(first.outputs, early))
        late = second.params["body"](
            *state[count:], *(rows[x] for x in later_xs), *(env[x] for x in later_invariants), index
        )
        return [*early[:count], *late[: len(more)], *early[count:], *late[len(more) :]]

    steps = steps_of([env[first.inputs[-1]]], first.params)
    steps = steps._replace(any_order=steps.any_order and second.params["any_order"])
    results = loop(step, [env[x] for x in (*init, *more)], [env[x] for x in outer], steps)
    olds = (*first.outputs[:count], *second.outputs[: len(more)], *first.outputs[count:], *second.outputs[len(more) :])
    return zip(olds, results, strict=True)
