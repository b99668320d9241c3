"""Gives the loops that launch kernels at every step the plain form that the targets' runtimes run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cinn.lowering.ir.target import Budget
from cinn.prim.control.bodies import Control
from cinn.prim.control.loop import LOOP
from cinn.prim.control.stepping import parts, stacked, steps_of
from cinn.prim.core.graph import Graph, build, map_subgraphs, rewrite
from cinn.prim.core.ir import ArrayType, Node, Value
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.layout import pad, reshape, slice_axis
from cinn.prim.ops.literals import unset
from cinn.prim.passes.cleanup import has_control


class Repeat(Control):
    """A loop with no index and no count. If `conditional`, it runs only while its first carry is true."""

    name = "repeat"

    def infer(self, *inputs: ArrayType, body: Graph, carries: int, length: Any, **_: Any) -> list[ArrayType]:
        return [*body.output_types[:carries], *(stacked(length, y) for y in body.output_types[carries:])]


REPEAT = Repeat()


def as_repeats(graph: Graph, budget: Budget) -> Graph:
    wide: dict[Value, Value] = {}  # for a stacked result, the same with its rows padded

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        params = map_subgraphs(node.params, lambda inner: as_repeats(inner, budget))
        if node.primitive is LOOP:
            return _repeated(inputs, params, budget, wide)
        return node.primitive.listed(node.primitive.bind(*inputs, **params))

    return rewrite(graph, rule) if has_control(graph) else graph


def _repeated(inputs: list[Value], params: dict[str, Any], budget: Budget, wide: dict[Value, Value]) -> list[Value]:
    """The index and the test of the count become carries, and each row starts at an address that kernels can take."""
    body, steps, count = params["body"], steps_of(inputs, params), params["carries"]
    init, xs, invariants, _ = parts(inputs, params)
    row_types, stack_types = parts(body.input_types, params).rows, body.output_types[count:]
    is_counted, total = steps.count is not None or steps.length is None, steps.most()
    has_index = is_counted or any(
        body.inputs[-1] in each for each in (body.outputs, *(node.inputs for node in body.nodes))
    )
    by_index = is_counted and steps.reverse  # The runtime cannot start at a row that only a run can tell.

    def excess(row: ArrayType) -> int:
        return -Value(row).size % max(budget.alignment // row.dtype.itemsize, 1)

    def padded(x: Value, row: ArrayType) -> Value:
        outer = x.shape[: x.ndim - len(row.shape)]
        return (
            pad(reshape(x, (*outer, Value(row).size)), [*[(0, 0)] * len(outer), (0, excess(row))]) if excess(row) else x
        )

    def trimmed(x: Value, row: ArrayType) -> Value:
        return reshape(slice_axis(x, x.ndim - 1, 0, Value(row).size), (*x.shape[:-1], *row.shape)) if excess(row) else x

    def within(index: Value, total: Value, state: Sequence[Value]) -> Value:
        test = index >= 0 if steps.reverse else index < total
        return test & state[0] if steps.exits else test

    first = total - 1 if steps.reverse else full_like(total, 0)
    stacks = [unset(stacked(steps.length, row)) for row in stack_types] if by_index else []
    own = [*[within(first, total, init)] * is_counted, *init, *stacks, *[first] * has_index]
    scanned = [] if by_index else [wide[x] if x in wide else padded(x, row) for x, row in zip(xs, row_types)]
    shared = [*invariants, *xs * by_index, *[total] * (is_counted and not steps.reverse)]

    def step(*values: Value) -> list[Value]:
        state, rows, fixed = (
            values[is_counted : len(own)],
            values[len(own) :][: len(scanned)],
            values[len(own) + len(scanned) :],
        )
        index = state[-1] if has_index else full_like(first, 0)
        given = (
            [gather(x, [index], [0]) for x in fixed[len(invariants) :]]
            if by_index
            else list(map(trimmed, rows, row_types))
        )
        outputs = body(*state[:count], *given, *fixed[: len(invariants)], index)
        following = index - 1 if steps.reverse else index + 1
        filled = [
            scatter(stack, y, [index], [0]) for stack, y in zip(state[count : count + len(stacks)], outputs[count:])
        ]
        test = [within(following, fixed[-1] if fixed else index, outputs)] if is_counted else []
        return [
            *test,
            *outputs[:count],
            *filled,
            *[following] * has_index,
            *([] if by_index else map(padded, outputs[count:], stack_types)),
        ]

    types = [*(x.type for x in own), *(ArrayType(x.shape[1:], x.dtype) for x in scanned), *(x.type for x in shared)]
    results = REPEAT.bind(
        *own,
        *scanned,
        *shared,
        body=build(step, types),
        carries=len(own),
        scanned=len(scanned),
        length=steps.length,
        reverse=steps.reverse and not by_index,
        conditional=is_counted or steps.exits,
    )
    rows = list(map(trimmed, results[len(own) :], stack_types))
    wide.update(zip(rows, results[len(own) :]))
    return [*results[is_counted : is_counted + count + len(stacks)], *rows]
