"""The passes from a Graph to a Program, in order."""

from __future__ import annotations

from cinn.lowering.fusion.assemble import assemble
from cinn.lowering.fusion.plan import Plan
from cinn.lowering.fusion.prepare import prepare
from cinn.lowering.program import Program
from cinn.lowering.target import Budget
from cinn.prim.errors import UnsupportedError
from cinn.prim.graph import Graph
from cinn.prim.passes import decompose, simplify


def lower(graph: Graph, budget: Budget) -> Program:
    if not all(isinstance(size, int) for x in graph.inputs for size in x.shape):
        raise UnsupportedError("Symbolic sizes cannot be compiled.", advice="Compile for fixed shapes.")
    graph = simplify(decompose(graph))
    return assemble(Plan(prepare(graph, budget), budget))
