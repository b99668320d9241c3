"""What a loop is, and how one is made. `loop.py` adds its rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError
from cinn.prim.control import ranges
from cinn.prim.control.bodies import (
    FREE,
    Control,
    Flags,
    closed,
    dependent_outputs,
    has_pullback,
    is_harmless,
    negated,
    pick,
    spread,
)
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, ancestors, interpret, rebind
from cinn.prim.core.ir import ArrayType, Node, Value, current_location
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import add, maximum, minimum, mul, sub
from cinn.prim.ops.layout import BROADCAST, TRANSPOSE, broadcast
from cinn.prim.ops.literals import refilled, uniform_value
from cinn.prim.symbolic.facts import MOST_STEPS
from cinn.prim.symbolic.sizes import Capacity, Dim, is_certainly, is_symbolic

Step = Callable[[Value, list[Value], list[Value]], Sequence[Value]]  # of the index, the carries and the rows
INDEX = ArrayType((), dtypes.int64)


class Steps(NamedTuple):
    """A loop runs the lesser of `length` and `count` steps. Either may be None, and only `length` is in its type."""

    length: Dim | None = None
    count: Value | None = None  # type: ignore[assignment]
    reverse: bool = False  # The index counts down to 0.
    exits: bool = False  # The loop also ends as soon as its first carry is false.
    any_order: bool = False  # A float carry that is only added to may be summed in any grouping.

    @property
    def is_fixed(self) -> bool:
        return self.count is None and not self.exits and self.length is not None

    def most(self) -> Value:
        """How many steps it runs unless it exits."""
        is_plain = self.length is not None and type(self.length) is not Capacity
        bound = full((), self.length if is_plain else MOST_STEPS, dtypes.int64)
        return bound if self.count is None else maximum(minimum(self.count, bound), 0)


class Parts(NamedTuple):
    """Anything that a loop has one of for each input. The `last` is its count, and for its body the index."""

    carries: list[Any]
    rows: list[Any]
    invariants: list[Any]
    last: Any


def parts(items: Sequence[Any], params: dict[str, Any]) -> Parts:
    count, end = params["carries"], params["carries"] + params["scanned"]
    return Parts(list(items[:count]), list(items[count:end]), list(items[end:-1]), items[-1])


def steps_of(inputs: Sequence[Any], params: dict[str, Any]) -> Steps:
    count = None if uniform_value(inputs[-1]) == MOST_STEPS else inputs[-1]
    return Steps(params["length"], count, params["reverse"], params["exits"], params["any_order"])


class Stepping(Control):
    """Takes the carries, the scanned arrays, the invariant values and the count.

    `body` takes the carries, a row of each scanned array, the invariant values and the index. The loop gives the last
    carries, and each other output of `body` stacked to `length` rows. Rows that no step reaches may hold anything.
    """

    name = "loop"

    def infer(self, *inputs: ArrayType, **params: Any) -> list[ArrayType]:
        body, length, count = params["body"], params["length"], params["carries"]
        state, rows, invariants, index = parts(body.input_types, params)
        gives = body.output_types
        fits = list(inputs) == [*state, *(stacked(length, x) for x in rows), *invariants, INDEX] and index == INDEX
        fits &= gives[:count] == state and (length is not None or len(gives) == count)
        if not fits or (params["exits"] and (params["reverse"] or state[0] != ArrayType((), dtypes.bool_))):
            raise ShapeError(f"A loop whose body takes {body.inputs} and gives {body.outputs} cannot take {inputs}.")
        return [*state, *(stacked(length, y) for y in gives[count:])]

    def evaluate(self, *arrays: Any, **params: Any) -> list[Any]:
        body, length, carries = params["body"], params["length"], params["carries"]
        state, xs, invariants, count = parts(arrays, params)
        stacks = [np.zeros((length, *y.shape), y.dtype) for y in body.outputs[carries:]]
        steps = range(int(count) if length is None else min(int(count), length))
        for index in reversed(steps) if params["reverse"] else steps:
            if params["exits"] and not state[0]:
                break
            results = evaluate(body, *state, *(x[index, ...] for x in xs), *invariants, np.int64(index))
            state = results[:carries]
            for stack, result in zip(stacks, results[carries:]):
                stack[index] = result
        return [*state, *stacks]

    def fold(self, *inputs: Value, body: Graph, length: Dim, carries: int, **_: Any) -> list[Value] | None:
        if length != 0:
            return None
        return [*inputs[:carries], *(full((0, *y.shape), 0, y.dtype) for y in body.outputs[carries:])]

    def may_not_end(self, params: dict[str, Any]) -> bool:
        return params["length"] is None

    def flow(self, flags: Flags, params: dict[str, Any]) -> list[bool]:
        inputs, outputs = settled(flags, params["carries"], lambda each: dependent_outputs(params["body"], each))
        return [True] * len(outputs) if inputs[-1] or (params["exits"] and inputs[0]) else outputs

    def readers(self, number: int, params: dict[str, Any]) -> list[tuple[Graph, Value]]:
        body = params["body"]
        is_invariant = params["carries"] + params["scanned"] <= number < len(body.inputs) - 1
        return [(body, body.inputs[number])] if is_invariant else []

    def run(self, step: Step, init: Sequence[Value], xs: Sequence[Value], steps: Steps) -> list[Value]:
        """Loops `step`, which may capture values, and gives the new carries and then the rows to stack.

        Invariant work is done before the loop, and what merely passes through the loop goes round it.
        """
        steps = _tightened(steps)
        varies = [_only_row(x) is None for x in xs]
        alike, xs = pick(xs, negated(varies)), pick(xs, varies)
        count, scanned = len(init), len(xs)

        def traced(index: Value, *values: Value) -> Sequence[Value]:
            ranges.declare(index, ranges.of_index(steps.length))
            return step(index, list(values[:count]), spread(values[count:], varies, map(_only_row, alike)))

        types = [INDEX, *(x.type for x in init), *(ArrayType(x.shape[1:], x.dtype) for x in xs)]
        body, captured = closed(traced, types)
        changes = [x is not y for x, y in zip(body.inputs[1 : 1 + count], body.outputs)]
        changes[: steps.exits] = [True] * steps.exits
        constant = spread(pick(init, negated(changes)), negated(changes))
        known = [None, *constant, *[None] * scanned, *captured]
        body, captured = _hoisted(body, known, {} if steps.reverse else _counters(body, init, known), steps.length)
        index, *state = body.inputs[: 1 + sum(changes)]
        rows, invariants = body.inputs[1 + len(state) :][:scanned], body.inputs[1 + len(state) + scanned :]
        stacks = dict(zip(rows, xs))
        fresh = [y for y in dict.fromkeys(body.outputs[count:]) if y not in stacks]
        outputs = (*pick(body.outputs, changes), *fresh)
        nodes, used = ancestors(outputs, nodes=[node for node in body.nodes if node.primitive.has_effects(node.params)])
        read, needed = ([x in reached for x in group] for reached in [set(used)] for group in (rows, invariants))
        results = self.bind(
            *pick(init, changes),
            *pick(xs, read),
            *pick(captured, needed),
            full((), MOST_STEPS, dtypes.int64) if steps.count is None else steps.count,
            body=Graph((*state, *pick(rows, read), *pick(invariants, needed), index), tuple(nodes), outputs),
            carries=len(state),
            scanned=sum(read),
            length=steps.length,
            reverse=steps.reverse,
            exits=steps.exits,
            any_order=steps.any_order,
        )
        stacks.update(zip(fresh, results[len(state) :]))
        return [*spread(results, changes, pick(init, negated(changes))), *(stacks[y] for y in body.outputs[count:])]

    def one_by_one(self, size: Dim, batched: Flags, inputs: Sequence[Value], apply: Callable[..., Any]) -> list[Value]:
        """A batching rule for anything: a loop over the batch."""
        shared = pick(inputs, negated(batched))
        return self.run(
            lambda _, __, rows: apply(*spread(rows, batched, shared)), [], pick(inputs, batched), Steps(size)
        )


def settled(flags: Flags, count: int, step: Callable[[Flags], Flags]) -> tuple[list[bool], list[bool]]:
    """Spreads a property of the inputs through the `count` carries: the flags of the inputs and of the outputs."""
    flags = list(flags)
    while True:
        results = list(step([*flags[:-1], False]))
        results[:count] = [before or after for before, after in zip(flags[:count], results)]
        if results[:count] == flags[:count]:
            return flags, results
        flags[:count] = results[:count]


def stacked(length: Any, row: ArrayType) -> ArrayType:
    return ArrayType((length, *row.shape), row.dtype)


def _tightened(steps: Steps) -> Steps:
    """Without a count that is known to be the length."""
    count = None if steps.count is None else uniform_value(steps.count)
    is_plain = steps.length is not None and not is_symbolic(steps.length) and type(steps.length) is not Capacity
    return steps._replace(count=None) if count is not None and is_plain and count >= steps.length else steps


def _only_row(x: Value) -> Value | None:
    """The row that `x` is known to repeat."""
    node = x.made_by(BROADCAST)
    if node and 0 not in node.params["axes"]:
        return broadcast(node.inputs[0], x.shape[1:], [axis - 1 for axis in node.params["axes"]])
    return refilled(x, x.shape[1:])


def _counters(body: Graph, init: Sequence[Value], known: Sequence[Value | None]) -> dict[Value, tuple[Value, Value]]:
    """The first value and the stride of each integer carry that grows evenly, and so follows from the index."""
    outside, found = dict(zip(body.inputs, known)), {}
    for before, after, first in zip(body.inputs[1:], body.outputs, init):
        node = after.made_by(add) or after.made_by(sub)
        if node and before.type == INDEX and node.inputs[0] is before:
            stride = refilled(node.inputs[1], ()) if node.inputs[1].node else outside[node.inputs[1]]
            if stride is not None:
                found[before] = first, stride if node.primitive is add else -stride
    return found


def _hoisted(
    body: Graph, inputs: Sequence[Value | None], counters: dict[Value, tuple[Value, Value]], length: Dim | None
) -> tuple[Graph, list[Value]]:
    """Computes now what needs only the `inputs` that are given. The rest takes the others, then what it captured."""
    outside = {x: value for x, value in zip(body.inputs, inputs, strict=True) if value is not None}
    location = current_location.get()
    try:
        for node in () if is_certainly(length, 0) else body.nodes:
            if all(x in outside for x in node.inputs) and is_harmless(node) and not has_pullback(node):
                current_location.set(node.location or location)
                outside.update(zip(node.outputs, rebind(node, [outside[x] for x in node.inputs])))
    finally:
        current_location.set(location)

    def rest(*varying: Value) -> list[Value]:
        others, index = iter(varying), varying[0]
        ranges.declare(index, ranges.of_index(length))
        env = {x: next(others) if value is None else value for x, value in zip(body.inputs, inputs)}
        counted = {x: first + index * stride for x, (first, stride) in counters.items()}

        def rule(node: Node, values: list[Value]) -> list[Value]:
            if _stays(node) or not node.outputs or node.outputs[0] not in outside:
                return rebind(node, values)
            return [outside[y] for y in node.outputs]

        outputs = interpret(body, list((env | counted).values()), rule)
        for number, x in enumerate(body.inputs[1:]):
            if x in counters:  # It is still carried, but only for its last value.
                outputs[number] = env[x] + counters[x][1]
        return outputs

    return closed(rest, [x.type for x, value in zip(body.inputs, inputs) if value is None])


def _stays(node: Node) -> bool:
    """A broadcast would be stored at its full size, and an index that moved out would no longer show its terms.

    A transpose is worth storing, since it is then read in order.
    """
    if node.primitive in (add, sub, mul):
        return node.outputs[0].type == INDEX
    return node.primitive in FREE and node.primitive is not TRANSPOSE
