"""Puts the planned steps in order and makes a Program of them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from cinn.lowering.fusion.build import build_launch
from cinn.lowering.fusion.nests import Nest, Planned, Unfused
from cinn.lowering.fusion.plan import Plan
from cinn.lowering.fusion.terms import Strided
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.kernel_text import without_literals
from cinn.lowering.ir.nodes import Const
from cinn.lowering.ir.program import Buffer, Launch, LibraryCall, Pointer, Program, View
from cinn.lowering.passes.complex_pairs import OnPairs, complex_views
from cinn.lowering.passes.stores import may_fail
from cinn.prim.core.ir import Value
from cinn.prim.ops.literals import Literal
from cinn.prim.symbolic.algebra import dense_strides

_MOST_VARIANTS = 3  # Kernels that may differ only in their numbers before those become arguments.


def assemble(plan: Plan) -> Program:
    order = _in_order(plan.steps)
    launches: dict[Planned, Launch] = {step: build_launch(step, plan, {}) for step in order if isinstance(step, Nest)}
    launches |= _generalised(launches, plan)
    kernels: dict[str, Kernel] = {}
    for launch in launches.values():
        launch.kernel = kernels.setdefault(launch.kernel.text, launch.kernel)
    instructions = [_library_call(step, plan) if isinstance(step, Unfused) else launches[step] for step in order]
    return Program(plan.inputs, plan.outputs, tuple(instructions), plan.refusals[::-1])


def _generalised(launches: Mapping[Any, Launch], plan: Plan) -> dict[Any, Launch]:
    """Builds anew the kernels that differ only in their numbers, as the steps of a Python loop often do."""
    if len({launch.kernel.text for launch in launches.values()}) <= _MOST_VARIANTS:
        return {}
    families: dict[str, list[Nest]] = defaultdict(list)
    for nest, launch in launches.items():
        families[without_literals(launch.kernel.text)].append(nest)
    rebuilt = {}
    for family in families.values():
        if len({launches[nest].kernel.text for nest in family}) <= _MOST_VARIANTS:
            continue
        numbers = [[Literal(x.value) for x in launches[nest].kernel.scalars if isinstance(x, Const)] for nest in family]
        varying = [len(set(column)) > 1 for column in zip(*numbers)]
        for nest, own in zip(family, numbers):
            rebuilt[nest] = build_launch(nest, plan, _tables(list(compress(own, varying))))
    return rebuilt


def _tables(numbers: Sequence[Literal]) -> dict[Literal, tuple[Buffer, int]]:
    """A place for each number, in one constant array per dtype."""
    places: dict[Literal, tuple[Buffer, int]] = {}
    for dtype in {number.array.dtype for number in numbers}:
        own = [number for number in numbers if number.array.dtype == dtype]
        table = Buffer("constant", (len(own),), dtype, np.array([number.array for number in own]))
        places |= {number: (table, position) for position, number in enumerate(own)}
    return places


def _in_order(steps: Sequence[Planned]) -> list[Planned]:
    """A valid order, as near as can be to that of the user's program."""
    number = {step: -count for count, step in enumerate(steps)}
    waiting = {step: {producer.find() for producer in step.producers} - {step} for step in steps}
    consumers: dict[Planned, list[Planned]] = defaultdict(list)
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


def _library_call(call: Unfused, plan: Plan) -> LibraryCall:
    def view(value: Value, place: Strided) -> View:
        start = Pointer(plan.buffers[place.root], place.offset * value.dtype.itemsize)
        return View(start, value.dtype, value.shape, place.strides)

    node = call.node
    inputs = tuple(map(view, node.inputs, call.inputs))
    outputs = tuple(
        View(Pointer(buffer), y.dtype, y.shape, dense_strides(y.shape)) for y, buffer in zip(node.outputs, call.outputs)
    )
    if isinstance(node.primitive, OnPairs):
        original = node.primitive.original
        inputs, outputs = complex_views(inputs, original.inputs), complex_views(outputs, original.outputs)
    locations = (node.location,) if node.location else ()
    return LibraryCall(node.primitive.name, node.params, inputs, outputs, locations, may_fail(node))
