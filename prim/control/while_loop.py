"""The loop that runs for as long as its first carry is true."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.control.bodies import Flags, closed, negated, pick, quiet, split, spread, unrecorded
from cinn.prim.control.callback import has_callback
from cinn.prim.control.cond import cond
from cinn.prim.control.loops import LoopPrimitive, hoisted, settled_batched, settled_linear
from cinn.prim.control.scan import one_by_one, scan, widened
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Tangent, Value, current_location
from cinn.prim.ops.elementwise import select
from cinn.prim.ops.layout import all_batched
from cinn.prim.ops.reductions import reduce
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.batching import batch


class While(LoopPrimitive):
    """After `max_steps`, unless that is None, it stops even though its first carry is still true."""

    name = "while"
    needs_valid_inputs = True

    def infer(self, *inputs: ArrayType, body: Graph, carries: int, max_steps: int | None) -> list[ArrayType]:
        state = list(inputs[:carries])
        if list(inputs) != body.input_types or state != body.output_types or state[0] != ArrayType((), dtypes.bool_):
            raise ShapeError(f"A loop whose body takes {body.inputs} and gives {body.outputs} cannot take {inputs}.")
        return state

    def evaluate(self, *arrays: Any, body: Graph, carries: int, max_steps: int | None) -> list[Any]:
        state, steps = list(arrays[:carries]), 0
        while state[0] and steps != max_steps:
            state, steps = evaluate(body, *state, *arrays[carries:]), steps + 1
        return state

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        if params["max_steps"] is None:
            return super().jvp(tangents, inputs, params)
        # Invariant work leaves the loop, and must add nothing to a gradient if no step runs.
        count = params["carries"]
        masked = [None if t is None else select(inputs[0], t, 0) for t in tangents[count:]]
        graph = build(partial(_as_scan, **params), [x.type for x in inputs])
        return autodiff.jvp(graph, inputs, [*tangents[:count], *masked])

    def partial_eval(self, inputs: Sequence[Value], linear: Flags, params: dict[str, Any]) -> tuple[list[Value], Flags]:
        """There is nowhere to keep residuals, so the linear loop does the primal work again."""
        body, count = params["body"], params["carries"]
        flags, carried = settled_linear(body, count, linear)
        if carried[0]:
            return super().partial_eval(inputs, linear, params)
        primal = split(body, flags, carried, [True] * len(inputs)).known

        def step(state: list[Value]) -> list[Value]:
            return primal(*spread(state, negated(carried)), *inputs[count:])[: len(state)]

        known = while_loop(step, pick(inputs, negated(carried)), params["max_steps"])
        with unrecorded():
            joint = self.bind(*inputs, **params | {"body": quiet(body)})
        return spread(pick(joint, carried), carried, known), carried

    def pull(self, cotangents: Any, linear: Flags, wanted: Flags, *inputs: Value, **params: Any) -> autodiff.Cotangents:
        if params["max_steps"] is None:
            raise UnsupportedError(
                "Reverse mode cannot go through a loop whose number of steps has no bound.",
                current_location.get(),
                "Give while_loop a `max_steps`, or use scan, or fori_loop with fixed limits.",
            )
        graph = build(partial(_as_scan, **params), [x.type for x in inputs])
        return autodiff.pull_through(graph, inputs, linear, wanted, cotangents)

    def batch(self, size: Dim, batched: Flags, *inputs: Value, **params: Any) -> list[Value]:
        body, count, limit = params["body"], params["carries"], params["max_steps"]
        _, carried = settled_batched(body, count, size, batched)
        init, invariants = inputs[:count], inputs[count:]
        if not carried[0]:

            def together(state: list[Value]) -> list[Value]:
                return widened(size, carried, body.outputs, batch(body, size, [*state, *invariants]))

            return while_loop(together, widened(size, carried, body.outputs, init), limit)
        if has_callback(body):
            return one_by_one(size, batched, inputs, partial(self.bind, **params))
        lane = build(lambda *xs: cond(xs[0], partial(body, *xs), lambda: xs[:count]), body.input_types)

        def with_any(state: list[Value]) -> list[Value]:
            return [reduce("or", state[0], [0]), *state]

        def until_all_end(state: list[Value]) -> list[Value]:
            return with_any(widened(size, [True] * count, body.outputs, batch(lane, size, [*state[1:], *invariants])))

        return while_loop(until_all_end, with_any(all_batched(size, batched, init)), limit)[1:]


def _as_scan(*inputs: Value, body: Graph, carries: int, max_steps: int) -> list[Value]:
    """The same loop with a fixed length: the steps after the last do nothing."""
    body, invariants = hoisted(body, [*[None] * carries, *inputs[carries:]])

    def step(state: list[Value], _: list[Value]) -> list[Value]:
        return cond(state[0], partial(body, *state, *invariants), lambda: state)

    return scan(step, inputs[:carries], [], max_steps)


WHILE = While()


def while_loop(
    step: Callable[[list[Value]], Sequence[Value]], init: Sequence[Value], max_steps: int | None, hoist: bool = False
) -> list[Value]:
    """Loops `step(carries)`, which may capture values. Only what will not be differentiated may `hoist`."""
    body, captured = closed(lambda *state: step(list(state)), [x.type for x in init])
    changes = [True, *(x is not y for x, y in zip(body.inputs[1 : len(init)], body.outputs[1:]))]
    constant = pick(init, negated(changes))
    if hoist:
        rest, captured = hoisted(body, [*spread(constant, negated(changes)), *captured])
    else:
        inputs = (*pick(body.inputs, changes), *pick(body.inputs, negated(changes)), *body.inputs[len(init) :])
        rest, captured = Graph(inputs, body.nodes, body.outputs), [*constant, *captured]
    body = Graph(rest.inputs, rest.nodes, tuple(pick(rest.outputs, changes)))
    results = WHILE.bind(*pick(init, changes), *captured, body=body, carries=sum(changes), max_steps=max_steps)
    return spread(results, changes, constant)
