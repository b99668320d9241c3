"""Puts a result that is computed whole in the memory of the input that it replaces, where that changes no value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Load, Param, Reduced, Stage, Store, walk
from cinn.lowering.ir.program import Buffer, Instruction, Launch, LibraryCall, Pointer, Program, View
from cinn.lowering.ir.scalars import Builder
from cinn.lowering.ir.statements import LoopKernel
from cinn.lowering.ir.traffic import instruction_bytes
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


def is_plain(step: Instruction) -> bool:
    """Whether it launches a kernel that visits each point once, and always finishes."""
    return isinstance(step, Launch) and not isinstance(step.kernel, LoopKernel)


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

    def can_share(self, old: Buffer, new: Buffer) -> bool:
        """Whether `new` may be in the memory of `old`: all reads of that come before the first real write.

        The kernel that makes this write may also read each element just before it replaces it.
        """
        writes = self.writers[new][len(self.first_copy(old, new)) :]
        first, last = writes[0] if writes else len(self.steps), max(self.readers[old], default=-1)
        return last < first or (last == first and _reads_first(self.steps[first], old, new))


def _place(launch: Launch, access: Load | Store) -> tuple[Buffer, Index, int]:
    buffer, offset = launch.arguments[access.param.number]
    return buffer, access.index * access.param.dtype.itemsize + offset, access.param.dtype.itemsize


def _reads_first(step: Instruction, old: Buffer, new: Buffer) -> bool:
    """Whether each point of a kernel reads `old` only where it writes `new`, and before it does so."""
    assert isinstance(step, Launch) and is_plain(step)
    stages = step.kernel.stages
    writes = [(n, s) for n, stage in enumerate(stages) for s in stage.stores if _place(step, s)[0] is new]
    if any(type(store) is not Store for _, store in writes):
        return False
    if any(stage.columns for stage in stages) and not all(stages[number].columns for number, _ in writes):
        return False  # On a GPU, every thread of a row loads what only one of them stores.
    early: set[Any] = set()
    for number, store in writes:
        later = set(walk(root for stage in stages[number + 1 :] for root in stage.roots))
        place = (old, *_place(step, store)[1:])
        # A load that the value needs only through a reduction may be made again, after the store, for another one.
        direct = walk([store.value], opaque=Reduced)
        loads = (x for x in direct if isinstance(x, Load) and not x.operands and x not in later)
        early.update(load for load in loads if _place(step, load) == place)
    return all(x in early for x in step.kernel.scalars if isinstance(x, Load) and _place(step, x)[0] is old)


def shared(program: Program, aliases: Mapping[int, int], required: Container[int], first: int = 0) -> Program:
    """The program with outputs in the memory of the inputs that they alias, and not written before the step `first`.

    One that is `required` and cannot be computed there is computed elsewhere, and copied at the end.
    """
    steps, outputs = program.instructions, list(program.outputs)
    uses = Uses(steps if aliases else ())
    places: dict[Buffer, Pointer] = {}
    dropped: set[int] = set()
    copies: list[Instruction] = []
    for output, input_ in aliases.items():
        new, old = outputs[output], program.inputs[input_]
        if new is old:
            continue
        if all(n >= first and is_plain(steps[n]) for n in uses.writers[new]) and uses.can_share(old, new):
            places[new] = Pointer(old)
            dropped.update(uses.first_copy(old, new))
        elif output in required:
            places[new] = Pointer(Buffer("internal", new.shape, new.dtype))
            copies += copy(places[new], old)
        else:
            continue
        outputs[output] = old
    moved = (*(renamed(step, places) for number, step in enumerate(steps) if number not in dropped), *copies)
    updated = set(program.inputs).intersection(outputs)
    for step in moved if places else ():
        if isinstance(step, Launch) and not updated.isdisjoint(step.writes):
            step.overwrites = True
    return replace(program, outputs=tuple(outputs), instructions=moved)
