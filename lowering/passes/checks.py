"""Gathers a graph's checks into one status, which a single library call looks at when all else is done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from cinn.lowering.library import registry
from cinn.prim.base import dtypes
from cinn.prim.control.bodies import contains, may_not_end
from cinn.prim.control.callback import CALLBACK, PURE_CALLBACK
from cinn.prim.control.cond import COND, switch
from cinn.prim.control.loop import LOOP, loop
from cinn.prim.control.stepping import parts, steps_of
from cinn.prim.core.graph import Graph, build, interpret, map_subgraphs, rebind, rewrite, subgraphs
from cinn.prim.core.ir import ArrayType, Node, Primitive, Value
from cinn.prim.ops.checks import CHECK, PROVIDED, Complaint
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import eq, ne, select
from cinn.prim.ops.reductions import reduce


class Status(NamedTuple):
    """Two uint64 scalars: a fault, or 0, and the number of the complaint about it."""

    fault: Value
    site: Value


class RaiseFault(Primitive):
    """Raises if its Status has a fault. The CPU's executor tests that natively."""

    name = "report"
    multiple = True

    def infer(self, fault: ArrayType, site: ArrayType, complaints: tuple[Complaint, ...]) -> list[ArrayType]:
        return []

    def has_effects(self, params: dict[str, Any]) -> bool:
        return True


RAISE_FAULT = RaiseFault()


@registry.register(RAISE_FAULT.name, ["cuda", "cuda-sim"], [dtypes.uint64])
def _report(inputs: Sequence[Any], outputs: Sequence[Any], complaints: tuple[Complaint, ...]) -> None:
    if fault := inputs[0].item():  # On a GPU this is the one wait.
        raise complaints[inputs[1].item()].about(fault)


def with_plain_checks(graph: Graph) -> Graph:
    """Each `provided` that is still used becomes a check."""

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node.primitive is PROVIDED:
            CHECK.bind(inputs[1], **node.params)
            return inputs[:1]
        return node.primitive.listed(node.primitive.bind(*inputs, **map_subgraphs(node.params, with_plain_checks)))

    is_needed = any(contains(node, lambda inner: inner.primitive is PROVIDED) for node in graph.nodes)
    return rewrite(graph, rule) if is_needed else graph


def has_checks(graph: Graph) -> bool:
    return any(node.primitive is CHECK or any(map(has_checks, subgraphs(node))) for node in graph.nodes)


def gather_checks(graph: Graph) -> Graph:
    """The graph with its checks replaced by one `report`, which tells of the first that failed."""
    if not has_checks(graph):
        return graph
    sites: dict[Complaint, int] = {}

    def reporting(*inputs: Value) -> list[Value]:
        outputs, status = _with_status(graph, inputs, sites, [])
        RAISE_FAULT.bind(*status, complaints=tuple(sites))
        return outputs

    return build(reporting, graph.input_types).in_place_of(graph)


def _with_status(
    graph: Graph, inputs: Sequence[Value], sites: dict[Complaint, int], statuses: list[Status]
) -> tuple[list[Value], Status]:
    """Applies the graph after checks that gave the `statuses`."""
    checked: set[Value] = set()

    def rule(node: Node, values: list[Value]) -> Sequence[Value]:
        if node.primitive is CHECK:
            (fault,) = values
            if fault not in checked:
                checked.add(fault)
                complaint = node.params["complaint"]
                site = sites.setdefault(replace(complaint, location=complaint.location or node.location), len(sites))
                statuses.append(Status(_worst(fault), full((), site, dtypes.uint64)))
            return []
        # Python must not see what follows a fault.
        if contains(node, lambda inner: inner.primitive.name in (CALLBACK.name, PURE_CALLBACK.name)):
            if statuses:
                RAISE_FAULT.bind(*_first(statuses), complaints=tuple(sites))
                statuses.clear()
            return node.primitive.listed(node.primitive.bind(*values, **map_subgraphs(node.params, gather_checks)))
        may_hang = statuses and contains(node, may_not_end)
        if may_hang or any(map(has_checks, subgraphs(node))):
            results = _threaded(node, values, sites, _first(statuses))
            statuses[:] = [Status(*results[-2:])]
            return results[:-2]
        return rebind(node, values)

    outputs = interpret(graph, inputs, rule)
    return outputs, _first(statuses)


def _threaded(node: Node, inputs: list[Value], sites: dict[Complaint, int], status: Status) -> list[Value]:
    """The results of a loop, a branch or a checkpoint, and then the status after it.

    A fault ends a loop that has no fixed length.
    """

    def run(graph: Graph, values: Sequence[Value], before: Sequence[Value]) -> list[Value]:
        outputs, after = _with_status(graph, values, sites, [Status(*before)])
        return [*outputs, *after]

    params = node.params
    if node.primitive is COND:
        return switch(inputs[0], [partial(run, branch, inputs[1:], status) for branch in params["branches"]])
    if not subgraphs(node):  # A kernel takes the fault as its last input.
        return [*rebind(node, [*inputs[:-1], status.fault]), *status]
    if node.primitive is not LOOP:
        body = build(lambda *xs: run(params["body"], xs[:-2], xs[-2:]), [x.type for x in (*inputs, *status)])
        return node.primitive.bind(*inputs, *status, **params | {"body": body})
    init, xs, invariants, _ = parts(inputs, params)
    steps, count = steps_of(inputs, params), len(init)
    can_end = not steps.is_fixed and not steps.reverse
    extra = int(can_end and not steps.exits)
    if steps.count is not None:
        steps = steps._replace(count=select(eq(status.fault, 0), steps.count, 0))

    def unless_failed(state: list[Value]) -> list[Value]:
        is_fine = eq(state[count], 0)
        return [is_fine, *state] if extra else [state[0] & is_fine, *state[1:]] if can_end else state

    def step(index: Value, state: list[Value], rows: list[Value]) -> list[Value]:
        outputs = run(params["body"], [*state[extra:-2], *rows, *invariants, index], state[-2:])
        return unless_failed([*outputs[:count], *outputs[-2:], *outputs[count:-2]])

    results = loop(step, unless_failed([*init, *status]), xs, steps._replace(exits=can_end))[extra:]
    return [*results[:count], *results[count + 2 :], *results[count : count + 2]]


def _worst(fault: Value) -> Value:
    return full((), 0, dtypes.uint64) if 0 in fault.shape else reduce("maximum", fault, range(fault.ndim))


def _first(statuses: list[Status]) -> Status:
    """The first that has a fault. Taking them in pairs keeps the chain of dependent steps short."""
    if not statuses:
        return Status(*[full((), 0, dtypes.uint64)] * 2)
    while len(statuses) > 1:
        pairs = list(zip(statuses[::2], statuses[1::2]))
        merged = [Status(*(select(ne(a.fault, 0), x, y) for x, y in zip(a, b))) for a, b in pairs]
        statuses = merged + statuses[2 * len(pairs) :]
    return statuses[0]
