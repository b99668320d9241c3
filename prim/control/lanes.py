"""The lanes of a `vmap`: operations across those of one that has a name, and work that only some of them do."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from cinn.prim.base import dtypes
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.control.bodies import Flags, has_pullback, is_harmless, negated, pick, spread, widened
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value, current_location
from cinn.prim.ops.elementwise import cast, select, stop_gradient
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.layout import all_batched, broadcast, move_axis
from cinn.prim.ops.reductions import arg_reduce, reduce
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms.batching import batch, batched_flags


def out_of_step() -> NoReturn:
    raise UnsupportedError(
        "The lanes of a `vmap` cannot exchange values in a loop or a branch that they do not go through together.",
        current_location.get(),
        "Call the collective outside it, or use np.where.",
    )


class Across(Primitive):
    """The `x` of all `count` lanes, stacked or else summed.

    `lane` is the lane's number. Only the `vmap` that is meant maps it, which is how that one tells its own nodes.
    """

    name = "across"

    def infer(self, x: ArrayType, lane: ArrayType, count: Dim, stacked: bool) -> ArrayType:
        return ArrayType((count, *x.shape), x.dtype) if stacked else x

    def expansion(self, params: dict[str, Any]) -> Any:
        out_of_step()  # It is still here only if `vmap` ran the lanes one at a time, where they cannot exchange values.

    def evaluate(self, *arrays: Any, **params: Any) -> Any:
        out_of_step()

    def tangent(self, tangents: Any, result: Value, x: Value, lane: Value, **params: Any) -> Tangent:
        return self.bind(tangents[0], lane, **params)

    def transpose(
        self, cotangent: Value, linear: Any, x: Value, lane: Value, count: Dim, stacked: bool
    ) -> list[Tangent]:
        total = self.bind(cotangent, lane, count=count, stacked=False)
        return [gather(total, [lane], [0]) if stacked else total, None]

    def batch(self, size: Dim, batched: Sequence[bool], x: Value, lane: Value, count: Dim, stacked: bool) -> Value:
        if not batched[1]:
            result = self.bind(x, lane, count=count, stacked=stacked)
            return move_axis(result, 1, 0) if stacked else result
        (x,) = all_batched(size, batched, [x])
        return x if stacked else reduce("add", x, [0])


ACROSS = Across()


def by_lane(taken: Value, x: Value, y: Value) -> Value:
    return select(broadcast(taken, x.shape, [0]), x, y)


def where_taken(
    graph: Graph,
    taken: Value,
    batched: Flags,
    operands: Sequence[Value],
    if_any: Callable[[Callable[[], list[Value]]], list[Value]] = operator.call,
) -> list[Value]:
    """The graph across a batch. Lanes that are not `taken` raise nothing, and add nothing to a derivative.

    Unless some lane is certainly taken, `if_any` must run what it is given only in that case.
    """
    size = taken.shape[0]

    def mapped(inputs: Sequence[Value]) -> list[Value]:
        outputs = batch(graph, size, inputs)
        return all_batched(size, batched_flags(graph.outputs, outputs), outputs)

    used = {x for node in graph.nodes for x in node.inputs}
    if any(map(has_pullback, graph.nodes)):  # Each lane has a backward pass of its own, even for what they share.
        wanted = [flag or x.dtype in dtypes.INEXACT for x, flag in zip(graph.inputs, batched)]
        operands, batched = widened(size, wanted, graph.inputs, operands), wanted
    shared = [x for x in pick(graph.inputs, negated(batched)) if x in used and x.dtype in dtypes.INEXACT]
    if all(map(is_harmless, graph.nodes)) and all(x.ndim < 2 for x in shared):
        masked = [x in used and x.dtype in dtypes.INEXACT for x in graph.inputs]
        each = all_batched(size, [flag or not mask for flag, mask in zip(batched, masked)], operands)
        return mapped([by_lane(taken, x, stop_gradient(x)) if mask else x for x, mask in zip(each, masked)])

    # The other lanes repeat the work of one that is taken, and shared matrices stay shared.
    def borrowing() -> list[Value]:
        lender = arg_reduce("maximum", cast(taken, dtypes.uint8), 0)
        lent = [stop_gradient(gather(x, [lender], [0])) for x in pick(operands, batched)]
        lanes = map(partial(by_lane, taken), pick(operands, batched), all_batched(size, [False] * len(lent), lent))
        return mapped(spread(lanes, batched, pick(operands, negated(batched))))

    return if_any(borrowing)
