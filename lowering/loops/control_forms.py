"""Rewrites loops and branches into the forms that run best on a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cinn.lowering.fusion.costs import operation_cost
from cinn.lowering.fusion.plan import is_library_call
from cinn.lowering.ir.target import Budget
from cinn.lowering.loops.merging import merged_loop
from cinn.lowering.loops.unrolling import group_size, in_groups
from cinn.prim.control.bodies import FREE
from cinn.prim.control.cond import COND
from cinn.prim.control.loop import LOOP
from cinn.prim.control.stepping import parts, steps_of
from cinn.prim.core.graph import Graph, interpret, map_subgraphs, rebind, rewrite
from cinn.prim.core.ir import Node, Value, current_location
from cinn.prim.ops.checks import CHECK
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import eq, select
from cinn.prim.ops.layout import reshape
from cinn.prim.ops.reductions import ARG_REDUCE, MATMUL, REDUCE
from cinn.prim.passes.cleanup import has_control
from cinn.prim.symbolic.sizes import is_certainly


def fit_control(graph: Graph, budget: Budget, reasons: dict[Any, str]) -> Graph:
    """Turns loops into kernels, those of one step into their bodies, and cheap branches into selects.

    `reasons` gets, by its place in the user's code, why each other loop launches kernels at every step.
    """

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        is_once = (
            node.primitive is LOOP and steps_of(inputs, node.params).is_fixed and is_certainly(node.params["length"], 1)
        )
        if node.primitive is LOOP and not is_once:
            if not isinstance(merged := merged_loop(inputs, node.params, budget), str):
                return merged
            reasons[current_location.get()] = merged
            if (size := group_size(inputs, node.params)) > 1:
                return in_groups(inputs, node.params, size)
        params = map_subgraphs(node.params, lambda inner: fit_control(inner, budget, reasons))
        if node.primitive is COND and sum(map(_speculative_cost, params["branches"])) <= budget.launch_cost / 8:
            return _as_select(inputs[0], params["branches"], inputs[1:])
        return _one_step(inputs, params) if is_once else node.primitive.listed(node.primitive.bind(*inputs, **params))

    return rewrite(graph, rule) if has_control(graph) else graph


def _speculative_cost(branch: Graph) -> float:
    """The work of running a branch that is not taken; infinite if that is more than the work of kernels."""
    cost = sum(y.size for y in branch.outputs)
    for node in branch.nodes:
        if node.primitive is MATMUL:
            cost += node.inputs[0].size * node.outputs[0].shape[-1]
        elif node.primitive in (REDUCE, ARG_REDUCE, CHECK):
            cost += node.inputs[0].size
        elif is_library_call(node):
            return float("inf")
        elif node.primitive not in FREE:
            cost += node.outputs[0].size * operation_cost(node.primitive.name)
    return cost


def _as_select(index: Value, branches: Sequence[Graph], operands: Sequence[Value]) -> list[Value]:
    chosen: list[Value] = []
    for number, branch in enumerate(branches):
        taken = eq(index, number)

        def rule(node: Node, inputs: list[Value], taken: Value = taken) -> list[Value]:
            return rebind(node, [select(taken, inputs[0], 0)] if node.primitive is CHECK else inputs)

        outputs = interpret(branch, operands, rule)
        chosen = [select(taken, new, old) for new, old in zip(outputs, chosen)] if number else outputs
    return chosen


def _one_step(inputs: list[Value], params: dict[str, Any]) -> list[Value]:
    init, xs, invariants, count = parts(inputs, params)
    outputs = params["body"](*init, *(reshape(x, x.shape[1:]) for x in xs), *invariants, full_like(count, 0))
    return [*outputs[: len(init)], *(reshape(y, (1, *y.shape)) for y in outputs[len(init) :])]
