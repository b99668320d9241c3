"""What the two loops share. A body takes the carries, a row of each scanned array, and then the invariant values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.control.bodies import (
    FREE,
    Control,
    Flags,
    closed,
    dependent_outputs,
    given,
    has_pullback,
    is_harmless,
    joint_graph,
    paired,
    tangent_flags,
    unpaired,
)
from cinn.prim.core.graph import Graph, build, interpret, rebind
from cinn.prim.core.ir import ArrayType, Node, Tangent, Value, current_location
from cinn.prim.ops.layout import TRANSPOSE
from cinn.prim.ops.literals import instantiate
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms.batching import batch, batched_flags


class LoopPrimitive(Control):
    """Its param `carries` counts the carries, and `scanned`, if it has that, the scanned arrays."""

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        count, present = params["carries"], given(tangents)
        while True:
            joint, results = joint_graph(params["body"], present, present[:count])
            if results[:count] == present[:count]:
                break
            present[:count] = results[:count]
        filled = [instantiate(t, x) if flag else None for t, x, flag in zip(tangents, inputs, present)]
        changed = {"body": joint, "carries": count + sum(present[:count])}
        if "scanned" in params:
            changed["scanned"] = params["scanned"] + sum(present[count : count + params["scanned"]])
        outputs, _ = self.partial_eval(paired(inputs, filled), tangent_flags(present), params | changed)
        return unpaired(outputs, results)


def settled(flags: Flags, count: int, step: Callable[[Flags], Flags]) -> tuple[list[bool], list[bool]]:
    """Spreads a property of the inputs through the `count` carries: the flags of the inputs and of the outputs."""
    flags = list(flags)
    while True:
        results = list(step(flags))
        results[:count] = [before or after for before, after in zip(flags[:count], results)]
        if results[:count] == flags[:count]:
            return flags, results
        flags[:count] = results[:count]


def settled_linear(body: Graph, count: int, linear: Flags) -> tuple[list[bool], list[bool]]:
    return settled(linear, count, lambda flags: dependent_outputs(body, flags))


def settled_batched(body: Graph, count: int, size: Dim, batched: Flags) -> tuple[list[bool], list[bool]]:
    def step(flags: Flags) -> list[bool]:
        types = [ArrayType((size, *x.shape), x.dtype) if flag else x for x, flag in zip(body.input_types, flags)]
        return batched_flags(body.outputs, build(lambda *inputs: batch(body, size, inputs), types).outputs)

    return settled(batched, count, step)


def hoisted(body: Graph, inputs: Sequence[Value | None]) -> tuple[Graph, list[Value]]:
    """Computes now what needs only the `inputs` that are given. The rest takes the others, then what it captured."""
    outside = {x: value for x, value in zip(body.inputs, inputs, strict=True) if value is not None}
    location = current_location.get()
    try:
        for node in body.nodes:
            if all(x in outside for x in node.inputs) and is_harmless(node) and not has_pullback(node):
                current_location.set(node.location or location)
                outside.update(zip(node.outputs, rebind(node, [outside[x] for x in node.inputs])))
    finally:
        current_location.set(location)

    def rule(node: Node, values: list[Value]) -> list[Value]:
        # A broadcast would be stored at its full size. A transpose is worth storing: it is then read in order.
        stays = node.primitive in FREE and node.primitive is not TRANSPOSE
        if stays or not node.outputs or node.outputs[0] not in outside:
            return rebind(node, values)
        return [outside[y] for y in node.outputs]

    def rest(*varying: Value) -> list[Value]:
        others = iter(varying)
        return interpret(body, [next(others) if value is None else value for value in inputs], rule)

    return closed(rest, [x.type for x, value in zip(body.inputs, inputs) if value is None])
