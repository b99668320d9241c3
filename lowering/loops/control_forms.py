"""Rewrites loops and branches into the forms that run best on a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cinn.lowering.fusion.costs import operation_cost
from cinn.lowering.fusion.plan import is_library_call
from cinn.lowering.ir.target import Budget
from cinn.prim.control.bodies import FREE
from cinn.prim.control.cond import COND
from cinn.prim.control.scan import SCAN
from cinn.prim.core.graph import Graph, build, map_subgraphs, rewrite
from cinn.prim.core.ir import ArrayType, Node, Value
from cinn.prim.ops.elementwise import eq, select
from cinn.prim.ops.layout import pad, reshape, slice_axis
from cinn.prim.ops.reductions import ARG_REDUCE, MATMUL, REDUCE
from cinn.prim.passes.cleanup import has_control


def fit_control(graph: Graph, budget: Budget) -> Graph:
    """Turns cheap branches into selects and one-step loops into their bodies, and aligns the rows of scans."""
    wide: dict[Value, Value] = {}  # for a stacked result, the same with its rows padded

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        params = map_subgraphs(node.params, lambda inner: fit_control(inner, budget))
        if node.primitive is COND and sum(map(_speculative_cost, params["branches"])) <= budget.launch_cost / 8:
            return _as_select(inputs[0], [branch(*inputs[1:]) for branch in params["branches"]])
        if node.primitive is SCAN:
            return _one_step(inputs, params) if params["length"] == 1 else _aligned(inputs, params, budget, wide)
        return node.primitive.listed(node.primitive.bind(*inputs, **params))

    return rewrite(graph, rule) if has_control(graph) else graph


def _speculative_cost(branch: Graph) -> float:
    """The work of running a branch that is not taken; infinite if that is more than the work of kernels."""
    cost = sum(y.size for y in branch.outputs)
    for node in branch.nodes:
        if node.primitive is MATMUL:
            cost += node.inputs[0].size * node.outputs[0].shape[-1]
        elif node.primitive in (REDUCE, ARG_REDUCE):
            cost += node.inputs[0].size
        elif is_library_call(node):
            return float("inf")
        elif node.primitive not in FREE:
            cost += node.outputs[0].size * operation_cost(node.primitive.name)
    return cost


def _as_select(index: Value, results: list[list[Value]]) -> list[Value]:
    chosen = results[0]
    for number, outputs in enumerate(results[1:], 1):
        chosen = [select(eq(index, number), new, old) for new, old in zip(outputs, chosen)]
    return chosen


def _one_step(inputs: list[Value], params: dict[str, Any]) -> list[Value]:
    count, body = params["carries"], params["body"]
    outputs = body(*(reshape(x, like.shape) for x, like in zip(inputs, body.inputs)))
    return [*outputs[:count], *(reshape(y, (1, *y.shape)) for y in outputs[count:])]


def _aligned(inputs: list[Value], params: dict[str, Any], budget: Budget, wide: dict[Value, Value]) -> list[Value]:
    """The scan with its rows padded, so that each starts at an address that kernels can take."""
    count, body = params["carries"], params["body"]
    scanned = range(count, count + params["scanned"])

    def excess(row: Value) -> int:
        return -row.size % max(budget.alignment // row.dtype.itemsize, 1)

    def padded(x: Value, row: Value) -> Value:
        outer = x.shape[: x.ndim - row.ndim]
        return pad(reshape(x, (*outer, row.size)), [*[(0, 0)] * len(outer), (0, excess(row))]) if excess(row) else x

    def trimmed(x: Value, row: Value) -> Value:
        return reshape(slice_axis(x, x.ndim - 1, 0, row.size), (*x.shape[:-1], *row.shape)) if excess(row) else x

    def step(*values: Value) -> list[Value]:
        outputs = body(*(trimmed(x, row) if n in scanned else x for n, (x, row) in enumerate(zip(values, body.inputs))))
        return [*outputs[:count], *(padded(y, y) for y in outputs[count:])]

    if not any(map(excess, (*body.inputs[count : scanned.stop], *body.outputs[count:]))):
        return SCAN.bind(*inputs, **params)
    operands, types = list(inputs), body.input_types
    for n in scanned:
        operands[n] = wide[inputs[n]] if inputs[n] in wide else padded(inputs[n], body.inputs[n])
        types[n] = ArrayType(operands[n].shape[1:], types[n].dtype)
    results = SCAN.bind(*operands, **params | {"body": build(step, types)})
    stacks = list(map(trimmed, results[count:], body.outputs[count:]))
    wide.update(zip(stacks, results[count:]))
    return [*results[:count], *stacks]
