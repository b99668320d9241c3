"""Renames buffers, so that loops, branches and donated arguments are updated where they are instead of being copied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Load, Param, Reduced, Stage, Store, walk
from cinn.lowering.ir.program import Buffer, Instruction, Launch, LibraryCall, Pointer, Program, View
from cinn.lowering.ir.scalars import Builder
from cinn.lowering.ir.traffic import instruction_bytes
from cinn.lowering.memory.workspace import dependencies
from cinn.prim.symbolic.algebra import Index, Symbol, flatten


def copy(source: Pointer, target: Buffer) -> list[Instruction]:
    """What fills `target` from memory of its own size."""
    size = min(target.dtype.itemsize, 8)
    return [Launch(_copying(size, target.nbytes // size), (source, Pointer(target)))] if target.nbytes else []


@lru_cache(maxsize=256)
def _copying(itemsize: int, count: int) -> Kernel:
    dtype, rows = np.dtype(f"u{itemsize}"), (Symbol("r0", count),) if count > 1 else ()
    source, target = Param(0, dtype), Param(1, dtype, written=True)
    index = flatten(rows, [count] * len(rows))
    stage = Stage((), (), (Store(target, index, Builder().load(source, index)),))
    return Kernel((source, target), rows, (stage,), along_rows=True, label="copy")


def copied(step: Instruction) -> Buffer | None:
    """The buffer that the step copies, if all that it does is to fill another of the same size from it."""
    if not isinstance(step, Launch) or len(step.arguments) != 2 or len(step.kernel.stores) != 1:
        return None
    (store,), load = step.kernel.stores, step.kernel.stores[0].value
    if type(store) is not Store or not isinstance(load, Load) or load.operands or load.index != store.index:
        return None
    source, target = step.arguments[load.param.number], step.arguments[store.param.number]
    whole = source.buffer.nbytes == target.buffer.nbytes == instruction_bytes(step) / 2
    return source.buffer if whole and source.offset == target.offset else None


def renamed(step: Instruction, places: Mapping[Buffer, Pointer]) -> Instruction:
    def moved(old: Pointer) -> Pointer:
        new = places.get(old.buffer)
        return old if new is None else Pointer(new.buffer, new.offset + old.offset)

    def views(old: Sequence[View]) -> tuple[View, ...]:
        return tuple(view._replace(start=moved(view.start)) for view in old)

    if isinstance(step, Launch):
        return replace(step, arguments=tuple(map(moved, step.arguments)))
    if isinstance(step, LibraryCall):
        return replace(step, inputs=views(step.inputs), outputs=views(step.outputs))
    return replace(step, bindings=tuple(binding._replace(start=moved(binding.start)) for binding in step.bindings))


def without_last_copies(steps: Sequence[Instruction], copies: set[Instruction]) -> list[Instruction]:
    """Drops each of the `copies` that is the last use of an internal buffer, whose writers then fill the target."""
    last_use = {buffer: step for step in steps for buffer in (*step.reads, *step.writes)}
    places: dict[Buffer, Pointer] = {}
    dropped = set()
    for step in reversed(steps):
        source = copied(step) if step in copies else None
        if source and source.role == "internal" and last_use[source] is step:
            (target,) = step.writes
            places[source] = places.get(target, Pointer(target))
            dropped.add(step)
    return [renamed(step, places) for step in steps if step not in dropped]


class Uses:
    """The numbers of the steps that read and write each buffer."""

    def __init__(self, steps: Sequence[Instruction]) -> None:
        self.steps = steps
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        for number, step in enumerate(steps):
            for users, buffers in ((self.readers, step.reads), (self.writers, step.writes)):
                for buffer in dict.fromkeys(buffers):
                    users[buffer].append(number)

    def first_copy(self, old: Buffer, new: Buffer) -> list[int]:
        """The step, if there is one, that starts `new` as a copy of `old`. It has no work left once they are one."""
        return [number for number in self.writers[new][:1] if copied(self.steps[number]) is old]

    def can_share(self, old: Buffer, new: Buffer, pointwise: bool = False) -> bool:
        """Whether `new` may be in the memory of `old`: all reads of that come before the first real write.

        With `pointwise`, the kernel that makes this write may also read each element just before it replaces it.
        """
        writes = self.writers[new][len(self.first_copy(old, new)) :]
        first, last = writes[0] if writes else len(self.steps), max(self.readers[old], default=-1)
        return last < first or (pointwise and last == first and _reads_first(self.steps[first], old, new))


def _place(launch: Launch, access: Load | Store) -> tuple[Buffer, Index, int]:
    buffer, offset = launch.arguments[access.param.number]
    return buffer, access.index * access.param.dtype.itemsize + offset, access.param.dtype.itemsize


def _reads_first(step: Instruction, old: Buffer, new: Buffer) -> bool:
    """Whether each point of a kernel reads `old` only where it writes `new`, and before it does so."""
    assert isinstance(step, Launch)
    stages = step.kernel.stages
    writes = [(n, s) for n, stage in enumerate(stages) for s in stage.stores if _place(step, s)[0] is new]
    if any(type(store) is not Store for _, store in writes):
        return False
    early: set[Any] = set()
    for number, store in writes:
        later = set(walk(root for stage in stages[number + 1 :] for root in stage.roots))
        place = (old, *_place(step, store)[1:])
        # A load that the value needs only through a reduction may be made again, after the store, for another one.
        direct = walk([store.value], opaque=Reduced)
        loads = (x for x in direct if isinstance(x, Load) and not x.operands and x not in later)
        early.update(load for load in loads if _place(step, load) == place)
    return all(x in early for x in step.kernel.scalars if isinstance(x, Load) and _place(step, x)[0] is old)


def redirected(steps: Sequence[Instruction], places: Mapping[Buffer, Pointer]) -> tuple[Instruction, ...]:
    """The steps, renamed to places that already hold a value. Kernels that write there are marked as overwriting."""
    moved, shared = tuple(renamed(step, places) for step in steps), {start.buffer for start in places.values()}
    for step in moved:
        if isinstance(step, Launch) and not shared.isdisjoint(step.writes):
            step.overwrites = True
    return moved


def sharing_copies(program: Program, pairs: Mapping[Buffer, Buffer]) -> Program:
    """Puts each output of the `pairs` that starts as a copy of its input in that input's memory, where it can."""
    uses = Uses(program.instructions)
    wanted = {old: new for old, new in pairs.items() if uses.first_copy(old, new)}
    # Most are in a good order already, and are done together so that the time stays linear.
    easy = {old: new for old, new in wanted.items() if uses.can_share(old, new)}
    dropped = {uses.writers[new][0] for new in easy.values()}
    program = _shared(program, [step for number, step in enumerate(uses.steps) if number not in dropped], easy)
    for old, new in wanted.items():
        if old not in easy:
            program = sharing(program, old, new) or program
    return program


def _shared(program: Program, steps: Sequence[Instruction], pairs: Mapping[Buffer, Buffer]) -> Program:
    moved = redirected(steps, {old: Pointer(new) for old, new in pairs.items()})
    return replace(program, inputs=tuple(pairs.get(buffer, buffer) for buffer in program.inputs), instructions=moved)


def sharing(program: Program, source: Buffer, target: Buffer) -> Program | None:
    """The program with its output `target` in the memory of its input `source`, or None if it needs both at once.

    The steps that read `source`, and those that they wait for, move ahead of the first write.
    """
    dropped = Uses(program.instructions).first_copy(source, target)
    steps = [step for number, step in enumerate(program.instructions) if number not in dropped]
    uses, after = Uses(steps), dependencies(steps)
    early, writers = set(uses.readers[source]), uses.writers[target]
    for number in reversed(range(len(steps))):
        if number in early:
            early |= after[number]
    if not early.isdisjoint(writers):
        return None
    first = writers[0] if writers else len(steps)
    order = sorted(range(len(steps)), key=lambda number: number >= first and number not in early)
    return _shared(program, [steps[number] for number in order], {source: target})


def sharing_by_copy(program: Program, source: Buffer, target: Buffer) -> Program:
    """As `sharing`, for a program that does need both: the result is made elsewhere, and then copied."""
    spare = Buffer("internal", target.shape, target.dtype)
    steps = [renamed(step, {target: Pointer(spare), source: Pointer(target)}) for step in program.instructions]
    inputs = tuple(target if buffer is source else buffer for buffer in program.inputs)
    return replace(program, inputs=inputs, instructions=(*steps, *copy(Pointer(spare), target)))
