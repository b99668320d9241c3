"""Which instructions may run at once, and where the internal buffers live."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cinn.lowering.ir.program import Buffer, Nested, Pointer, Program
from cinn.prim.base.dtypes import uint8

ALIGNMENT = 256


class Step(Protocol):
    """An instruction, or several that a target runs as one."""

    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]: ...

    @property
    def overwrites(self) -> bool:
        """Whether it changes what earlier steps wrote, and does not just fill another part of the buffer."""

    @property
    def ordered(self) -> bool:
        """Whether it has effects or may fail, and keeps its order among such steps."""


def dependencies(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the numbers of the earlier steps that it must wait for."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    last_ordered: list[int] = []
    loops: list[int] = []  # and branches, which Ctrl-C may end
    after = []
    for number, step in enumerate(steps):
        reads, writes = step.reads, step.writes
        earlier = {writer for buffer in reads for writer in writers[buffer]}
        for buffer in writes:
            if readers[buffer] or step.overwrites:
                earlier.update(readers.pop(buffer), writers.pop(buffer, ()))
        if any(buffer.role == "input" for buffer in writes):  # A call that fails leaves its arguments alone.
            earlier.update(last_ordered, loops)
        if isinstance(step, Nested | Placed):
            loops.append(number)
        if step.ordered:
            earlier.update(last_ordered)
            last_ordered = [number]
        for buffer in reads:
            readers[buffer].append(number)
        for buffer in writes:
            writers[buffer].append(number)
        after.append(earlier)
    return after


def waves(steps: Sequence[Step]) -> list[range]:
    """The steps' numbers, cut into consecutive runs whose members do not depend on each other."""
    starts = [0] if steps else []
    for number, earlier in enumerate(dependencies(steps)):
        if max(earlier, default=-1) >= starts[-1]:
            starts.append(number)
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(steps)])]


@dataclass
class Workspace:
    """One block of `nbytes` that holds the internal buffers at `offsets`.

    `after` is `dependencies`, plus the waits that sharing memory adds. None of those is within a wave, so steps may
    run wave by wave, or in any order that respects `after`.
    """

    nbytes: int
    offsets: dict[Buffer, int]
    after: list[set[int]]
    waves: list[range]


@dataclass
class _Hole:
    start: int
    stop: int
    last_users: dict[int, int]  # Each step that used some of it last, and where that part ends.


def plan_workspace(steps: Sequence[Step], elsewhere: Container[Buffer] = ()) -> Workspace:
    """Places each internal buffer, apart from those kept `elsewhere`, reusing memory after its last reader."""
    users: dict[Buffer, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        for buffer in dict.fromkeys((*step.writes, *step.reads)):
            if buffer.role == "internal" and buffer not in elsewhere:
                users[buffer].append(number)
    born: dict[int, list[Buffer]] = defaultdict(list)
    dying: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, numbers in users.items():
        born[numbers[0]].append(buffer)
        dying[numbers[-1]].append(buffer)

    plan = Workspace(0, {}, dependencies(steps), waves(steps))
    holes: list[_Hole] = []
    for wave in plan.waves:
        for buffer in sorted((b for number in wave for b in born[number]), key=_padded, reverse=True):
            plan.offsets[buffer], waits = _take(plan, holes, _padded(buffer))
            for number in users[buffer] if waits else ():
                if buffer in steps[number].writes:
                    plan.after[number] |= waits
        for buffer in (b for number in wave for b in dying[number]):
            stop = plan.offsets[buffer] + _padded(buffer)
            _release(holes, _Hole(plan.offsets[buffer], stop, dict.fromkeys(users[buffer], stop)))
    return plan


def _padded(buffer: Buffer) -> int:
    return -(-max(buffer.nbytes, 1) // ALIGNMENT) * ALIGNMENT


def _take(plan: Workspace, holes: list[_Hole], nbytes: int) -> tuple[int, set[int]]:
    """The tightest hole that fits, or else the end of the workspace, and the steps that used that memory last."""
    fitting = [hole for hole in holes if hole.stop - hole.start >= nbytes]
    if fitting:
        hole = min(fitting, key=lambda hole: hole.stop - hole.start)
    elif holes and holes[-1].stop == plan.nbytes:
        hole = holes[-1]
    else:
        holes.append(hole := _Hole(plan.nbytes, plan.nbytes, {}))
    start = hole.start
    hole.start += nbytes
    plan.nbytes = max(plan.nbytes, hole.start)
    if hole.start >= hole.stop:
        holes.remove(hole)
    waits = set(hole.last_users)
    # The rest of the block drops the users of the part taken. Otherwise each step would wait for all earlier ones.
    hole.last_users = {step: stop for step, stop in hole.last_users.items() if stop > hole.start}
    return start, waits


def _release(holes: list[_Hole], hole: _Hole) -> None:
    at = bisect.bisect(holes, hole.start, key=lambda other: other.start)
    holes.insert(at, hole)
    for left in (at, at - 1):
        if 0 <= left < len(holes) - 1 and holes[left].stop == holes[left + 1].start:
            first, second = holes[left], holes.pop(left + 1)
            holes[left] = _Hole(first.start, second.stop, first.last_users | second.last_users)


class Body:
    """A program as a target's `steps`, and the plan of their workspace."""

    def __init__(self, program: Program, steps: Sequence[Any]) -> None:
        self.program, self.steps, self.plan = program, steps, plan_workspace(steps)


class Placed:
    """A loop or a branch as a step. The workspace of its bodies is a buffer of the program around it."""

    overwrites = True

    def __init__(self, nested: Nested, steps_of: Callable[[Program], Sequence[Any]]) -> None:
        self.nested, self.ordered = nested, nested.ordered
        self.bodies = [Body(program, steps_of(program)) for program in nested.bodies]
        self.workspace = Buffer("internal", (max(body.plan.nbytes for body in self.bodies),), uint8)
        self.arguments = [*(binding.start for binding in nested.bindings), Pointer(self.workspace)]
        self.reads, self.writes = nested.reads, [*nested.writes, self.workspace]


def _placed(program: Program) -> list[Step]:
    return [Placed(step, _placed) if isinstance(step, Nested) else step for step in program.instructions]


def peak_bytes(program: Program) -> int:
    """The memory that one call needs besides its inputs and constants."""
    return plan_workspace(_placed(program)).nbytes + sum(buffer.nbytes for buffer in program.outputs)
