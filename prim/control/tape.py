"""Splits a loop into a primal one and a linear one, and decides what the first keeps for the second.

The *tape* holds each step's residuals. Where it would be too large, or its length is not known, the linear loop keeps
the primal carries instead, and its transpose makes the tape anew, in pieces.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.control import ranges
from cinn.prim.control.bodies import Around, Flags, dependent_outputs, negated, pick, quiet, spread, unrecorded
from cinn.prim.control.halves import Halves, split, untangled, with_reads_kept
from cinn.prim.control.lasting import lasting_reads
from cinn.prim.control.stepping import INDEX, Stepping, Steps, parts, settled, steps_of
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import Value
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import eq, minimum, quot, select
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.layout import reshape, slice_axis
from cinn.prim.symbolic.sizes import Capacity, Dim, is_symbolic, roughly
from cinn.prim.transforms.cotangents import rough_bytes

BUDGET = 512 << 20  # bytes of one tape
_LONGEST_PIECE = 1024  # steps, of a loop whose length is not known
_SMALL_STATE = 1024  # bytes that cost nothing to keep


class Tape:
    """One loop, with the inputs that are `linear`. `around` is None for an outermost one."""

    def __init__(
        self, loop: Stepping, inputs: Sequence[Value], linear: Flags, params: dict[str, Any], around: Around | None
    ) -> None:
        self.loop, self.inputs, self.params, self.around = loop, inputs, params, around
        self.count, self.steps = params["carries"], steps_of(inputs, params)
        self.linear, self.linear_out = settled(
            linear, self.count, lambda flags: dependent_outputs(params["body"], flags)
        )
        self.carried, self.moving, _, _ = parts(self.linear, params)
        index = Value(INDEX)
        ranges.declare(index, ranges.of_index(self.steps.length))
        self._outer = [*[None] * (self.count + params["scanned"]), *parts(inputs, params).invariants, index]
        if around is None or around.has_tape:
            self.halves, self._lasting = self._split()
            self.step_bytes = sum(map(rough_bytes, self.halves.residuals))
            self.state_bytes = sum(map(rough_bytes, pick(inputs, negated(self.carried))))

    @property
    def rough_length(self) -> int:
        return roughly(Capacity(0) if self.steps.length is None else self.steps.length)

    def _split(self) -> tuple[Halves, list[int]]:
        around = self.around or Around()
        inner = Around(around.repeats * self.rough_length)
        scarce = around.scarce or [False] * len(self.inputs)
        at_hand = [number >= self.count and not flag for number, flag in enumerate(scarce)]

        def cut(body: Graph) -> tuple[Halves, list[int]]:
            reads = lasting_reads(body, self.inputs, self.linear, self.params)
            finals = {number: Value(body.inputs[number].type) for number in reads}
            lasting = {read: finals[number] for number, own in reads.items() for read in own}
            return split(body, self.linear, self.linear_out, at_hand, lasting), list(reads)

        body = untangled(self.params["body"], self.linear, inner, self._outer)
        found = cut(body)
        thinner = with_reads_kept(body, self.linear, found[0], inner, self._outer)
        return found if thinner is None else cut(thinner)

    # Choosing.

    @property
    def grows(self) -> bool:
        """Whether the tape has a length that only a run can tell."""
        own = self.steps.length is None and bool(self.halves.residuals)
        return own or any(type(size) is Capacity for x in self.halves.residuals for size in x.shape)

    @property
    def piece(self) -> int | None:
        """The steps between checkpoints, or None if one tape is better."""
        length, step, state = self.steps.length, self.step_bytes, self.state_bytes
        if not step or self.steps.exits or type(length) is Capacity:
            return None
        if length is None:
            is_worthwhile = state <= max(64 * step, _SMALL_STATE)
            return max(min(BUDGET // 2 // step, _LONGEST_PIECE), 1) if is_worthwhile else None
        count = self.rough_length
        size = max(math.isqrt(count * state // step), 1)
        is_worthwhile = count * step > BUDGET and 2 * (size * step + count // size * state) < count * step
        return size if is_worthwhile else None

    @property
    def is_better_remade(self) -> bool:
        around = self.around
        if around and not around.has_tape:
            return True
        if not self.step_bytes or type(self.steps.length) is Capacity or (around and any(around.scarce)):
            return False
        total = self.rough_length * self.step_bytes
        if around is None:
            return self.grows or total > BUDGET
        is_costly = self.steps.length is None or around.repeats * total > BUDGET
        return is_costly and self.state_bytes <= max(total // 4, _SMALL_STATE)

    # The two loops.

    def _primal(self, known: Graph, steps: Steps) -> tuple[list[Value], Steps]:
        """The results of the primal loop, and the steps that it took."""
        init, xs, invariants, _ = parts(self.inputs, self.params)
        init = pick(init, negated(self.carried))

        def step(index: Value, state: list[Value], rows: list[Value]) -> list[Value]:
            given = [*spread(state, negated(self.carried)), *spread(rows, negated(self.moving))]
            outputs = known(*given, *invariants, index)
            return [*outputs[: len(init)], *[index + 1] * steps.exits, *outputs[len(init) :]]

        start = [*init, *[full((), 0, dtypes.int64)] * steps.exits]
        results = self.loop.run(step, start, pick(xs, negated(self.moving)), steps)
        return (results, steps._replace(count=results.pop(len(init)), exits=False)) if steps.exits else (results, steps)

    def kept(self) -> list[Value]:
        """The results, from a primal loop that makes the tape and a linear loop that reads it."""
        init, xs, invariants, _ = parts(self.inputs, self.params)
        steps = self.steps
        if steps.length is None and self.halves.residuals:
            steps = steps._replace(length=Capacity(int(self.params["body"].key[:7], 16)))
        known, steps = self._primal(self.halves.known, steps)
        primal = spread(known, negated(self.linear_out))
        finals = [primal[number] for number in self._lasting]

        def along(index: Value, state: list[Value], rows: list[Value]) -> list[Value]:
            given = [*spread(state, self.carried), *rows[: len(xs)], *invariants, index]
            return self.halves.linear(*given, *rows[len(xs) :], *finals)

        with unrecorded():
            tape = known[self.linear_out.count(False) :]
            results = self.loop.run(along, pick(init, self.carried), [*xs, *tape], steps)
        return spread(results, self.linear_out, known)

    def remade(self) -> list[Value]:
        """The results, from a primal loop that keeps nothing and a linear loop that does the primal work again."""
        known, steps = self._primal(self._bare_body(), self.steps)
        init, xs, invariants, _ = parts(self.inputs, self.params)
        body = quiet(self.params["body"])
        with unrecorded():
            results = self.loop.run(lambda index, state, rows: body(*state, *rows, *invariants, index), init, xs, steps)
        return spread(pick(results, self.linear_out), self.linear_out, known)

    def _bare_body(self) -> Graph:
        body = untangled(self.params["body"], self.linear, Around(has_tape=False), self._outer)
        return split(body, self.linear, self.linear_out, [True] * len(self.inputs), only_known=True).known

    def in_pieces(self, size: int) -> list[Value]:
        """The linear results, from a loop over pieces that each start from a checkpoint. The others are None."""
        init, xs, invariants, _ = parts(self.inputs, self.params)
        steps, total, body = self.steps, self.steps.most(), self.params["body"]
        pieces, is_even = quot(total + (size - 1), size), _is_multiple(steps, size)
        length = Capacity(int(body.key[7:14], 16)) if steps.length is None else (steps.length + size - 1) // size
        outer = steps._replace(length=length, count=None if steps.is_fixed else pieces)

        def piece(graph: Graph, number: Value, state: list[Value], flags: Flags, count: Value | None) -> list[Value]:
            def step(offset: Value, values: list[Value], _: list[Value]) -> list[Value]:
                index = number * size + offset
                outputs = graph(*spread(values, flags), *(gather(x, [index], [0]) for x in xs), *invariants, index)
                return outputs if graph is body else outputs[: len(values)]

            return self.loop.run(step, state, [], steps._replace(length=size, count=count))

        def advance(number: Value, state: list[Value], _: list[Value]) -> list[Value]:
            is_last = eq(number, 0 if steps.reverse else pieces - 1)  # Nothing starts from its end.
            count = select(is_last, 0, minimum(total - number * size, size))
            return [*piece(bare, number, state, negated(self.carried), count), *state]

        def along(number: Value, state: list[Value], start: list[Value]) -> list[Value]:
            count = None if is_even else minimum(total - number * size, size)
            outputs = piece(body, number, spread(state, self.carried, start), [True] * self.count, count)
            return pick(outputs, self.linear_out)

        bare, first = quiet(self._bare_body()), pick(init, negated(self.carried))
        starts = self.loop.run(advance, first, [], outer)[len(first) :]
        results = self.loop.run(along, pick(init, self.carried), starts, outer)
        count = sum(self.carried)
        return spread([*results[:count], *(_joined(y, steps.length) for y in results[count:])], self.linear_out)


def _is_multiple(steps: Steps, size: int) -> bool:
    return steps.is_fixed and not is_symbolic(steps.length) and not steps.length % size  # type: ignore[operator]


def _joined(pieces: Value, length: Any) -> Value:
    rows: Dim = pieces.shape[0] * pieces.shape[1]
    return slice_axis(reshape(pieces, (rows, *pieces.shape[2:])), 0, 0, length)
