"""The loop of a fixed length, which reads a row of each scanned array and writes a row of each stacked result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base.errors import ShapeError
from cinn.prim.control.bodies import Flags, closed, negated, pick, split, spread, unrecorded
from cinn.prim.control.loops import LoopPrimitive, hoisted, settled_batched, settled_linear
from cinn.prim.control.reversed_scan import ReversedScan
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, ancestors
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.constants import full
from cinn.prim.ops.layout import BROADCAST, all_batched, broadcast, move_axis
from cinn.prim.ops.literals import refilled
from cinn.prim.symbolic.sizes import Dim, is_certainly
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.autodiff import Cotangents
from cinn.prim.transforms.batching import batch, batched_flags

Step = Callable[[list[Value], list[Value]], Sequence[Value]]


class Scan(LoopPrimitive):
    """Gives the last carries, and then each other output of `body`, stacked. With `reverse`, rows go last to first."""

    name = "scan"

    def infer(
        self, *inputs: ArrayType, body: Graph, length: Dim, reverse: bool, carries: int, scanned: int
    ) -> list[ArrayType]:
        takes, gives = body.input_types, body.output_types
        takes[carries : carries + scanned] = [_stacked(length, x) for x in takes[carries : carries + scanned]]
        if list(inputs) != takes or gives[:carries] != takes[:carries]:
            raise ShapeError(f"A loop whose body takes {body.inputs} and gives {body.outputs} cannot take {inputs}.")
        return [*gives[:carries], *(_stacked(length, y) for y in gives[carries:])]

    def evaluate(self, *arrays: Any, body: Graph, length: int, reverse: bool, carries: int, scanned: int) -> list[Any]:
        state, xs, invariants = parts(arrays, carries, scanned)
        stacks = [np.empty((length, *y.shape), y.dtype) for y in body.outputs[carries:]]
        for row in reversed(range(length)) if reverse else range(length):
            results = evaluate(body, *state, *(x[row, ...] for x in xs), *invariants)
            state = results[:carries]
            for stack, result in zip(stacks, results[carries:]):
                stack[row] = result
        return [*state, *stacks]

    def fold(self, *inputs: Value, body: Graph, length: Dim, carries: int, **_: Any) -> list[Value] | None:
        if length != 0:
            return None
        return [*inputs[:carries], *(full((0, *y.shape), 0, y.dtype) for y in body.outputs[carries:])]

    def partial_eval(self, inputs: Sequence[Value], linear: Flags, params: dict[str, Any]) -> tuple[list[Value], Flags]:
        body, count, scanned = params["body"], params["carries"], params["scanned"]
        linear, linear_out = settled_linear(body, count, linear)
        halves = split(body, linear, linear_out, [number >= count for number in range(len(inputs))])
        init, xs, invariants = parts(inputs, count, scanned)
        carried, moving, _ = parts(linear, count, scanned)

        def forward(state: list[Value], rows: list[Value]) -> list[Value]:
            return halves.known(*spread(state, negated(carried)), *spread(rows, negated(moving)), *invariants)

        def along(state: list[Value], rows: list[Value]) -> list[Value]:
            return halves.linear(*spread(state, carried), *rows[:scanned], *invariants, *rows[scanned:])

        order = params["length"], params["reverse"]
        known = scan(forward, pick(init, negated(carried)), pick(xs, negated(moving)), *order)
        with unrecorded():
            results = scan(along, pick(init, carried), [*xs, *known[linear_out.count(False) :]], *order)
        return spread(results, linear_out, known), linear_out

    def pull(self, cotangents: Cotangents, linear: Flags, wanted: Flags, *inputs: Value, **params: Any) -> Cotangents:
        flags = settled_linear(params["body"], params["carries"], linear)[0]
        if not all(flags[: params["carries"]]):  # A carry that is not linear, such as a counter, cannot run backwards.
            seeds = [Value(x.type) if flag else None for x, flag in zip(inputs, linear)]
            with unrecorded():
                outputs, _ = self.partial_eval([x if s is None else s for x, s in zip(inputs, seeds)], linear, params)
            return autodiff.masked_pullback(seeds, outputs, wanted)(cotangents)
        return ReversedScan(cotangents, flags, wanted, inputs, params).run(scan)

    def batch(self, size: Dim, batched: Flags, *inputs: Value, **params: Any) -> list[Value]:
        body, count, scanned = params["body"], params["carries"], params["scanned"]
        flags, results = settled_batched(body, count, size, batched)
        init, xs, invariants = parts(inputs, count, scanned)

        def step(state: list[Value], rows: list[Value]) -> list[Value]:
            outputs = batch(body, size, [*state, *rows, *invariants])
            return widened(size, results, body.outputs, outputs)

        xs = [move_axis(x, 0, 1) if flag else x for x, flag in zip(xs, batched[count:])]
        init = widened(size, flags[:count], body.inputs[:count], init)
        outputs = scan(step, init, xs, params["length"], params["reverse"])
        return [move_axis(y, 1, 0) if number >= count and results[number] else y for number, y in enumerate(outputs)]


def _only_row(x: Value) -> Value | None:
    """The row that `x` is known to repeat."""
    node = x.made_by(BROADCAST)
    if node and 0 not in node.params["axes"]:
        return broadcast(node.inputs[0], x.shape[1:], [axis - 1 for axis in node.params["axes"]])
    return refilled(x, x.shape[1:])


def _stacked(length: Dim, row: ArrayType) -> ArrayType:
    return ArrayType((length, *row.shape), row.dtype)


def parts(items: Sequence[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return list(items[:first]), list(items[first : first + second]), list(items[first + second :])


def widened(size: Dim, wanted: Flags, originals: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    """`values`, with a batch axis added to those that are `wanted` to have one, and still have their old rank."""
    ready = [has or not flag for has, flag in zip(batched_flags(originals, values), wanted, strict=True)]
    return all_batched(size, ready, values)


SCAN = Scan()


def scan(step: Step, init: Sequence[Value], xs: Sequence[Value], length: Dim, reverse: bool = False) -> list[Value]:
    """Loops `step(carries, rows)`, which may capture values, and gives the new carries and then the rows to stack.

    Invariant work is done before the loop, and what merely passes through the loop goes round it.
    """
    varies = [_only_row(x) is None for x in xs]
    alike, xs = pick(xs, negated(varies)), pick(xs, varies)
    count, scanned = len(init), len(xs)
    types = [*(x.type for x in init), *(ArrayType(x.shape[1:], x.dtype) for x in xs)]
    body, captured = closed(lambda *v: step(list(v[:count]), spread(v[count:], varies, map(_only_row, alike))), types)
    if is_certainly(length, 0):
        return SCAN.bind(*init, *xs, *captured, body=body, length=0, reverse=reverse, carries=count, scanned=scanned)
    changes = [x is not y for x, y in zip(body.inputs[:count], body.outputs)]
    constant = spread(pick(init, negated(changes)), negated(changes))
    body, captured = hoisted(body, [*constant, *[None] * scanned, *captured])
    state, rows, invariants = parts(body.inputs, sum(changes), scanned)
    stacks = dict(zip(rows, xs))
    fresh = [y for y in dict.fromkeys(body.outputs[count:]) if y not in stacks]
    outputs = (*pick(body.outputs, changes), *fresh)
    nodes, used = ancestors(outputs, nodes=[node for node in body.nodes if node.primitive.has_effects(node.params)])
    read, needed = ([x in reached for x in group] for reached in [set(used)] for group in (rows, invariants))
    results = SCAN.bind(
        *pick(init, changes),
        *pick(xs, read),
        *pick(captured, needed),
        body=Graph((*state, *pick(rows, read), *pick(invariants, needed)), tuple(nodes), outputs),
        length=length,
        reverse=reverse,
        carries=len(state),
        scanned=sum(read),
    )
    stacks.update(zip(fresh, results[len(state) :]))
    return [*spread(results, changes, pick(init, negated(changes))), *(stacks[y] for y in body.outputs[count:])]


def one_by_one(size: Dim, batched: Flags, inputs: Sequence[Value], apply: Callable[..., Any]) -> list[Value]:
    """A batching rule for anything: a loop over the batch."""
    shared = pick(inputs, negated(batched))
    return scan(lambda _, rows: apply(*spread(rows, batched, shared)), [], pick(inputs, batched), size)
