"""Every pass from a Graph to the Program that a target runs, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from cinn.lowering import library as library  # It fills the registry.
from cinn.lowering.fusion.assemble import assemble
from cinn.lowering.fusion.plan import Plan
from cinn.lowering.fusion.prepare import prepare
from cinn.lowering.ir.program import Program
from cinn.lowering.ir.target import Budget
from cinn.lowering.loops.control import lower_nested
from cinn.lowering.loops.control_forms import fit_control
from cinn.lowering.loops.repeating import as_repeats
from cinn.lowering.memory.donation import donate
from cinn.lowering.outlining import inlined, outlined
from cinn.lowering.passes.chains import with_aliases
from cinn.lowering.passes.checks import gather_checks, with_plain_checks
from cinn.lowering.passes.complex_pairs import as_pairs, with_types_of
from cinn.lowering.passes.dry_runs import with_dry_runs
from cinn.lowering.passes.early_gathers import with_early_gathers
from cinn.lowering.passes.half_products import widen_products
from cinn.lowering.passes.partial_sorts import with_partial_sorts
from cinn.lowering.passes.routine_forms import fit_routines
from cinn.lowering.passes.routine_loops import with_routine_loops
from cinn.lowering.passes.stores import plan_stores
from cinn.prim.control.growing import has_capacities, with_rows
from cinn.prim.core.graph import Graph
from cinn.prim.passes.cleanup import has_control, prune
from cinn.prim.passes.simplify import decompose, simplify

observers: list[Callable[[Program], None]] = []  # Each sees the result of every pass. The tests add the verifier.


def lower(graph: Graph, budget: Budget) -> Program:
    return fit_to_sizes(lower_for_any_sizes(graph, budget), budget)


def lower_for_any_sizes(traced: Graph, budget: Budget) -> Program:
    """The passes that also work on symbolic sizes."""
    graph = simplify(decompose(outlined(traced, partial(lower_for_any_sizes, budget=budget))))
    if has_control(graph):
        graph = simplify(with_dry_runs(prune(graph)))
        graph = with_rows(graph, graph.rows) if has_capacities(graph) else graph
    graph = with_early_gathers(with_partial_sorts(graph, budget.on_gpu))
    graph = with_routine_loops(graph, budget.on_gpu)
    if budget.on_gpu:  # Its forms have small routines of their own.
        graph = with_routine_loops(fit_routines(graph), True)
    reasons: dict[Any, str] = {}
    real = fit_control(as_pairs(with_plain_checks(graph)), budget, reasons)
    real = with_aliases(as_repeats(gather_checks(real), budget), bool(real.writes), 0 if real.writes else None)
    real, pinned, backed_up = plan_stores(real)

    program = _observed(inlined(lower_nested(real, pinned, partial(_fused, budget), reasons)))
    program = _observed(with_types_of(graph, program))
    program = _observed(donate(program, traced, backed_up))
    return program if budget.on_gpu else _observed(widen_products(program))


def fit_to_sizes(program: Program, budget: Budget) -> Program:
    """The passes that need real sizes. The CPU forms its strips later, as it shares the work out among threads."""
    if budget.on_gpu:
        from cinn.lowering.cuda.schedule.numbers import with_numbers_stored
        from cinn.lowering.cuda.schedule.strips import in_strips

        program = _observed(in_strips(program))
        program = _observed(with_numbers_stored(program))
    return program


def _fused(budget: Budget, graph: Graph, pinned: Collection[int]) -> Program:
    """Kernels and library calls for one graph. A loop or a branch in it is a library call so far."""
    return _observed(assemble(Plan(prepare(graph, budget, pinned), budget, pinned)))


def _observed(program: Program) -> Program:
    for observe in observers:
        observe(program)
    return program
