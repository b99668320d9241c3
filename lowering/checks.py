"""Gathers a graph's checks into one status, which a single library call looks at when all else is done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cinn.lowering import registry
from cinn.prim import dtypes
from cinn.prim.checks import CHECK, PROVIDED, Complaint
from cinn.prim.constants import full
from cinn.prim.elementwise import ne, select
from cinn.prim.graph import Graph, build, interpret, map_subgraphs, rebind, subgraphs
from cinn.prim.ir import ArrayType, Node, Primitive, Value
from cinn.prim.reductions import reduce


class Status(NamedTuple):
    """Two uint64 scalars: a fault, or 0, and the number of the complaint about it."""

    fault: Value
    site: Value


class Report(Primitive):
    """Raises if its Status has a fault. The CPU's executor calls its routine only then."""

    name = "report"
    multiple = True

    def infer(self, fault: ArrayType, site: ArrayType, complaints: tuple[Complaint, ...]) -> list[ArrayType]:
        return []

    def has_effects(self, params: dict[str, Any]) -> bool:
        return True


REPORT = Report()


@registry.register(REPORT.name, ["cpu", "cuda", "cuda-sim"], [dtypes.uint64])
def _report(inputs: Sequence[Any], outputs: Sequence[Any], complaints: tuple[Complaint, ...]) -> None:
    if fault := inputs[0].item():  # On a GPU this is the one wait.
        raise complaints[inputs[1].item()].about(fault)


def has_checks(graph: Graph) -> bool:
    return any(node.primitive in (CHECK, PROVIDED) or any(map(has_checks, subgraphs(node))) for node in graph.nodes)


def gather_checks(graph: Graph) -> Graph:
    """The graph with its checks replaced by one `report`, which tells of the first that failed."""
    if not has_checks(graph):
        return graph
    sites: dict[Complaint, int] = {}

    def reporting(*inputs: Value) -> list[Value]:
        outputs, status = _with_status(graph, inputs, sites)
        REPORT.bind(*status, complaints=tuple(sites))
        return outputs

    return replace(build(reporting, graph.input_types), aliases=graph.aliases)


def _with_status(graph: Graph, inputs: Sequence[Value], sites: dict[Complaint, int]) -> tuple[list[Value], Status]:
    statuses: list[Status] = []
    checked: set[Value] = set()

    def rule(node: Node, values: list[Value]) -> Sequence[Value]:
        if node.primitive in (CHECK, PROVIDED):
            *passed, fault = values
            if fault not in checked:
                checked.add(fault)
                complaint = node.params["complaint"]
                site = sites.setdefault(replace(complaint, location=complaint.location or node.location), len(sites))
                statuses.append(Status(_worst(fault), full((), site, dtypes.uint64)))
            return passed
        if any(map(has_checks, subgraphs(node))):
            return node.primitive.listed(node.primitive.bind(*values, **map_subgraphs(node.params, gather_checks)))
        return rebind(node, values)

    outputs = interpret(graph, inputs, rule)
    return outputs, _first(statuses)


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
