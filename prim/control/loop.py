"""The one loop, and its rules. `scan`, `fori_loop` and `while_loop` all make it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.control.bodies import (
    Around,
    Flags,
    given,
    joint_graph,
    paired,
    tangent_flags,
    unpaired,
    unrecorded,
)
from cinn.prim.control.growing import GROWING
from cinn.prim.control.loop_batching import batched_loop
from cinn.prim.control.reversed_loop import ReversedLoop
from cinn.prim.control.stepping import Stepping, Steps
from cinn.prim.control.tape import Tape
from cinn.prim.core.ir import Tangent, Value
from cinn.prim.ops.literals import instantiate
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.autodiff import Cotangents, Pull


class LoopPrimitive(Stepping):
    def _entangled(
        self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]
    ) -> tuple[list[Value], Flags, dict[str, Any], Flags]:
        """The inputs of the joint loop, which of them are tangents, its params, and which results have a tangent."""
        count, present = params["carries"], given(tangents)
        while True:
            joint, results = joint_graph(params["body"], present, present[:count], entangled=True)
            if results[:count] == present[:count]:
                break
            present[:count] = results[:count]
        filled = [instantiate(t, x) if flag else None for t, x, flag in zip(tangents, inputs, present)]
        scanned = params["scanned"] + sum(present[count : count + params["scanned"]])
        changed = {"body": joint, "carries": count + sum(present[:count]), "scanned": scanned}
        return paired(inputs, filled), tangent_flags(present), params | changed, results

    def joint(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        both, _, params, results = self._entangled(tangents, inputs, params)
        return unpaired(self.bind(*both, **params), results)

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        both, linear, params, results = self._entangled(tangents, inputs, params)
        return unpaired(self.partial_eval(both, linear, params)[0], results)

    def partial_eval(
        self, inputs: Sequence[Value], linear: Flags, params: dict[str, Any], around: Around | None = None
    ) -> tuple[list[Value], Flags]:
        if linear[-1] or (params["exits"] and self.flow(linear, params)[0]):
            return super().partial_eval(inputs, linear, params)
        tape = Tape(self, inputs, linear, params, around)
        return tape.remade() if tape.is_better_remade else tape.kept(), tape.linear_out

    def pull(self, pull: Pull, *inputs: Value, **params: Any) -> Cotangents:
        carried = self.flow(pull.linear, params)[: params["carries"]]
        if pull.linear[-1] or (params["exits"] and carried[0]):
            self.transpose()
        if all(carried):
            return ReversedLoop(
                self, pull._replace(linear=[*carried, *pull.linear[len(carried) :]]), inputs, params
            ).run()
        # A carry that is not linear cannot run backwards, so the tape is made now.
        seeds = [Value(x.type) if flag else None for x, flag in zip(inputs, pull.linear)]
        with unrecorded():
            tape = Tape(self, [x if s is None else s for x, s in zip(inputs, seeds)], pull.linear, params, None)

        def backward(inner: Pull) -> Cotangents:
            with unrecorded():
                outputs = tape.in_pieces(tape.piece) if tape.piece else tape.kept()
            return autodiff.masked_pullback(seeds, outputs, inner.wanted)(inner.cotangents, inner.so_far)

        return GROWING.around(pull, backward) if tape.grows else backward(pull)

    def batch(self, size: Dim, batched: Flags, *inputs: Value, **params: Any) -> list[Value]:
        return batched_loop(self, size, batched, inputs, params)


LOOP = LoopPrimitive()
loop, one_by_one = LOOP.run, LOOP.one_by_one


def scan(
    step: Callable[[list[Value], list[Value]], Sequence[Value]],
    init: Sequence[Value],
    xs: Sequence[Value],
    length: Dim,
    reverse: bool = False,
) -> list[Value]:
    """Loops `step(carries, rows)` over all the rows."""
    return loop(lambda _, state, rows: step(state, rows), init, xs, Steps(length, reverse=reverse))


def while_loop(step: Callable[[list[Value]], Sequence[Value]], init: Sequence[Value], most: int | None) -> list[Value]:
    """Loops `step(carries)` while the first carry is true, but at `most` so many times."""
    return loop(lambda _, state, __: step(state), init, [], Steps(most, exits=True))
