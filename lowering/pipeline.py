"""The passes from a Graph to a Program, in order."""

from __future__ import annotations

from cinn.lowering import library as library  # It fills the registry.
from cinn.lowering.fusion.assemble import assemble
from cinn.lowering.fusion.plan import Plan
from cinn.lowering.fusion.prepare import prepare
from cinn.lowering.ir.program import Program
from cinn.lowering.ir.target import Budget
from cinn.lowering.loops.control import lower_nested
from cinn.lowering.loops.control_forms import fit_control
from cinn.lowering.passes.checks import gather_checks
from cinn.lowering.passes.complex_pairs import as_pairs, with_types_of
from cinn.lowering.passes.routine_forms import fit_routines
from cinn.prim.core.graph import Graph
from cinn.prim.passes.cleanup import has_control, prune
from cinn.prim.passes.simplify import decompose, simplify


def lower(graph: Graph, budget: Budget) -> Program:
    graph = simplify(decompose(graph))
    if has_control(graph):
        graph = simplify(prune(graph))
    if budget.gpu_routines:
        graph = fit_routines(graph)
    real = fit_control(as_pairs(gather_checks(graph)), budget)
    return with_types_of(graph, lower_nested(real, lambda flat: assemble(Plan(prepare(flat, budget), budget))))
