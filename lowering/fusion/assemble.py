"""Puts the planned steps in order and makes a Program of them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence

from cinn.lowering.fusion.build import build_launch
from cinn.lowering.fusion.nests import Call, Nest, Step
from cinn.lowering.fusion.plan import Plan
from cinn.lowering.fusion.terms import Strided
from cinn.lowering.kernel import Kernel
from cinn.lowering.program import Instruction, LibraryCall, Pointer, Program, View
from cinn.prim.algebra import dense_strides
from cinn.prim.ir import Value


def assemble(plan: Plan) -> Program:
    kernels: dict[str, Kernel] = {}
    instructions: list[Instruction] = []
    for step in _in_order(plan.steps):
        if isinstance(step, Nest):
            launch = build_launch(step, plan.loops, plan.buffers, plan.budget)
            launch.kernel = kernels.setdefault(launch.kernel.text, launch.kernel)
            instructions.append(launch)
        elif isinstance(step, Call):
            instructions.append(_library_call(step, plan))
    return Program(plan.inputs, plan.outputs, tuple(instructions), plan.refusals[::-1])


def _in_order(steps: Sequence[Step]) -> list[Step]:
    """A valid order, as near as can be to that of the user's program."""
    number = {step: -count for count, step in enumerate(steps)}
    waiting = {step: {producer.find() for producer in step.producers} - {step} for step in steps}
    consumers: dict[Step, list[Step]] = defaultdict(list)
    for step, producers in waiting.items():
        for producer in producers:
            consumers[producer].append(step)
    ready = [(step.position, number[step], step) for step in steps if not waiting[step]]
    heapq.heapify(ready)
    order = []
    while ready:
        order.append(step := heapq.heappop(ready)[2])
        for consumer in consumers[step]:
            waiting[consumer].remove(step)
            if not waiting[consumer]:
                heapq.heappush(ready, (consumer.position, number[consumer], consumer))
    if len(order) != len(steps):
        raise AssertionError("fusion made a cycle")
    return order


def _library_call(call: Call, plan: Plan) -> LibraryCall:
    def view(value: Value, place: Strided) -> View:
        start = Pointer(plan.buffers[place.root], place.offset * value.dtype.itemsize)
        return View(start, value.dtype, value.shape, place.strides)

    node = call.node
    inputs = tuple(map(view, node.inputs, call.inputs))
    outputs = tuple(view(y, Strided(y, 0, dense_strides(y.shape))) for y in node.outputs)
    locations = (node.location,) if node.location else ()
    ordered = node.primitive.has_effects(node.params)
    return LibraryCall(node.primitive.name, node.params, inputs, outputs, locations, ordered)
