"""Writes several steps of an elementwise loop on large arrays as one, so that they fuse and pass over memory once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cinn.prim.control.loop import loop
from cinn.prim.control.stepping import Steps, parts, steps_of
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import Elementwise, quot
from cinn.prim.ops.indexing import GATHER, gather
from cinn.prim.ops.layout import BROADCAST, RESHAPE
from cinn.prim.ops.literals import CONSTANT, FULL, IOTA
from cinn.prim.symbolic.sizes import is_symbolic

_MOST_STEPS, _MOST_NODES = 16, 256  # in one kernel


def _is_pointwise(node: Node) -> bool:
    is_number = node.primitive in (GATHER, RESHAPE) and not node.outputs[0].shape
    return is_number or isinstance(node.primitive, Elementwise) or node.primitive in (FULL, IOTA, CONSTANT, BROADCAST)


def group_size(inputs: Sequence[Value], params: dict[str, Any]) -> int:
    """How many steps should become one."""
    body, steps = params["body"], steps_of(inputs, params)
    is_plain = (
        not (steps.exits or steps.reverse or is_symbolic(steps.length)) and len(body.outputs) == params["carries"]
    )
    carried = set(body.inputs[: params["carries"]])
    for node in body.nodes:
        if not _is_pointwise(node) or (node.primitive is GATHER and node.inputs[0] in carried):
            return 1
        carried.update(node.outputs if not carried.isdisjoint(node.inputs) else ())
    size = min(_MOST_STEPS, _MOST_NODES // max(len(body.nodes), 1), steps.length or _MOST_STEPS)
    return max(size, 1) if is_plain else 1


def in_groups(inputs: Sequence[Value], params: dict[str, Any], size: int) -> list[Value]:
    """The loop's results, from one over groups of `size` steps and another over the steps that are left."""
    body, steps = params["body"], steps_of(inputs, params)
    state, xs, invariants, _ = parts(inputs, params)

    def stepping(first: Value, count: int) -> Any:
        def step(number: Value, now: list[Value], _: list[Value]) -> list[Value]:
            for index in (first + number * count + offset for offset in range(count)):
                now = body(*now, *(gather(x, [index], [0]) for x in xs), *invariants, index)
            return now

        return step

    total = steps.most()
    groups, zero = quot(total, size), full_like(total, 0)
    if steps.is_fixed and steps.length is not None:
        state = loop(stepping(zero, size), state, [], Steps(steps.length // size))
        left = steps.length % size
        return list(stepping(total - left, left)(zero, state, []))
    state = loop(stepping(zero, size), state, [], Steps(None, groups))
    return loop(stepping(groups * size, 1), state, [], Steps(size - 1, total - groups * size))
