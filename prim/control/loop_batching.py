"""A loop under `vmap`: its lanes step together, or each runs a loop of its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from cinn.prim.composites.composite import CALL
from cinn.prim.control.bodies import FREE, Control, Flags, contains, dependents, has_callback, widened
from cinn.prim.control.lanes import ACROSS, by_lane, out_of_step, where_taken
from cinn.prim.control.stepping import Stepping, parts, settled, steps_of
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Node, Value
from cinn.prim.ops.checks import CHECK, PROVIDED
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import Elementwise
from cinn.prim.ops.indexing import GATHER, SCATTER
from cinn.prim.ops.layout import CONCATENATE, SLICE, UPDATE_SLICE, all_batched, broadcast, move_axis
from cinn.prim.ops.reductions import ARG_REDUCE, MATMUL, REDUCE, reduce
from cinn.prim.symbolic.sizes import Dim, is_certainly
from cinn.prim.transforms.batching import batch, batched_flags
from cinn.prim.transforms.cotangents import is_large


def batched_loop(
    loop: Stepping, size: Dim, batched: Flags, inputs: Sequence[Value], params: dict[str, Any]
) -> list[Value]:
    body, count = params["body"], params["carries"]

    def step(flags: Flags) -> list[bool]:
        types = [ArrayType((size, *x.shape), x.dtype) if flag else x for x, flag in zip(body.input_types, flags)]
        return batched_flags(body.outputs, build(lambda *values: batch(body, size, values), types).outputs)

    # Lanes that go different ways would each pay for whole arrays, and for the longest of them.
    if all(map(_is_narrow, body.nodes)) and _diverges(loop, batched, params):
        return loop.one_by_one(size, batched, inputs, partial(loop.bind, **params))
    flags, results = settled(batched, count, step)
    is_ragged = flags[-1] or (params["exits"] and flags[0])
    if is_ragged and any(contains(node, lambda inner: inner.primitive is ACROSS) for node in body.nodes):
        out_of_step()
    if is_ragged and (has_callback(body) or is_certainly(size, 0)):
        return loop.one_by_one(size, batched, inputs, partial(loop.bind, **params))
    if is_ragged:
        flags[:count], results = [True] * count, [True] * len(results)
    init, xs, invariants, _ = parts(inputs, params)
    init = widened(size, flags[:count], body.inputs[:count], init)
    xs = [move_axis(x, 0, 1) if flag else x for x, flag in zip(xs, batched[count:])]

    def together(index: Value, state: list[Value], rows: list[Value]) -> list[Value]:
        return widened(size, results, body.outputs, batch(body, size, [*state, *rows, *invariants, index]))

    if is_ragged:
        outputs = _until_all_end(loop, size, flags, [*init, *xs, *invariants, inputs[-1]], params)
    else:
        outputs = loop.run(together, init, xs, steps_of(inputs, params))
    return [move_axis(y, 1, 0) if number >= count and results[number] else y for number, y in enumerate(outputs)]


def _until_all_end(loop: Stepping, size: Dim, flags: Flags, inputs: list[Value], params: dict[str, Any]) -> list[Value]:
    init, xs, invariants, count = parts(inputs, params)
    steps, (counts,) = steps_of(inputs, params), all_batched(size, flags[-1:], [count])

    def active(index: Value, state: Sequence[Value]) -> Value:
        within = broadcast(index, (size,), ()) < counts
        return within & state[0] if steps.exits else within

    def with_verdict(index: Value, state: Sequence[Value]) -> list[Value]:
        return [reduce("or", active(index, state), [0]), *state] if steps.exits else list(state)

    def step(index: Value, state: list[Value], rows: list[Value]) -> list[Value]:
        state = state[steps.exits :]
        taken = active(index, state)
        outputs = where_taken(params["body"], taken, [*flags[:-1], False], [*state, *rows, *invariants, index])
        return [*with_verdict(index + 1, list(map(partial(by_lane, taken), outputs, state))), *outputs[len(state) :]]

    longest = reduce("maximum", count, [0]) if flags[-1] else steps.count
    results = loop.run(step, with_verdict(full((), 0, count.dtype), init), xs, steps._replace(count=longest))
    return results[steps.exits :]


def _is_narrow(node: Node) -> bool:
    """Whether it works on a few numbers at a time, with no library call."""
    primitive = node.primitive
    if isinstance(primitive, Control) or primitive is CALL:
        graphs: Sequence[Graph] = node.params.get("branches") or [node.params["body"]]
        return all(_is_narrow(inner) for graph in graphs for inner in graph.nodes)
    if primitive in (SCATTER, UPDATE_SLICE):
        return not is_large(node.inputs[1])
    if primitive in (GATHER, SLICE):
        return not is_large(node.outputs[0])
    is_known = isinstance(primitive, Elementwise) or primitive in (
        CONCATENATE,
        REDUCE,
        ARG_REDUCE,
        MATMUL,
        CHECK,
        PROVIDED,
    )
    return primitive in FREE or (is_known and not any(map(is_large, (*node.inputs, *node.outputs))))


def _diverges(primitive: Control, flags: Flags, params: dict[str, Any]) -> bool:
    """Whether the flagged inputs decide a count, an exit or a branch, at any depth."""
    if isinstance(primitive, Stepping):
        flags = [
            *(a or b for a, b in zip(flags[: params["carries"]], primitive.flow(flags, params))),
            *flags[params["carries"] :],
        ]
        if flags[-1] or (params["exits"] and flags[0]):
            return True
    elif "branches" in params:
        if flags[0]:
            return True
        flags = flags[1:]
    for graph in params.get("branches") or [params["body"]]:
        found = dependents(graph, flags)
        for node in graph.nodes:
            if isinstance(node.primitive, Control) and _diverges(
                node.primitive, [x in found for x in node.inputs], node.params
            ):
                return True
    return False
