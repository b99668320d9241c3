"""Computes a result in the memory of an input that the caller has given up, where that changes no value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cinn.lowering.in_place import copied, renamed
from cinn.lowering.kernel import Load, Store, walk
from cinn.lowering.program import Buffer, Instruction, Launch, LibraryCall, Pointer, Program
from cinn.lowering.target import Executable
from cinn.prim.algebra import Index

_WORTH_REUSING = 1 << 14  # Bytes below which a fresh array costs less than the checks that reuse needs.


def donate(program: Program, aliases: Mapping[int, int]) -> tuple[Program, dict[int, int]]:
    """The program with some outputs replaced by writes to inputs, and those of the `aliases` that this honours."""
    steps = program.instructions
    # Only these cannot fail, and a call that fails must leave its arguments alone.
    safe = [isinstance(step, Launch) or (isinstance(step, LibraryCall) and step.op == "matmul") for step in steps]
    last_risk = max((number for number, flag in enumerate(safe) if not flag), default=-1)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for number, step in enumerate(steps if aliases else ()):
        for users, buffers in ((readers, step.reads), (writers, step.writes)):
            for buffer in dict.fromkeys(buffers):
                users[buffer].append(number)

    honoured, dropped = {}, set()
    for output, input_ in aliases.items():
        new, old = program.outputs[output], program.inputs[input_]
        writes = writers[new]
        if new.nbytes < _WORTH_REUSING or writes[0] <= last_risk:
            continue
        if not all(isinstance(steps[number], Launch) for number in writes):
            continue
        copy = writes[:1] if copied(steps[writes[0]]) is old else []
        first = next(iter(writes[len(copy) :]), len(steps))
        if all(number < first or (number == first and _reads_first(steps[first], old, new)) for number in readers[old]):
            honoured[output] = input_
            dropped.update(copy)
    if not honoured:
        return program, {}
    moves = {program.outputs[output]: Pointer(program.inputs[input_]) for output, input_ in honoured.items()}
    donated = frozenset(start.buffer for start in moves.values())
    kept = tuple(renamed(step, moves) for number, step in enumerate(steps) if number not in dropped)
    for step in kept:
        if isinstance(step, Launch) and not donated.isdisjoint(step.writes):
            step.overwrites = True
    outputs = tuple(y for y in program.outputs if y not in moves)
    return replace(program, outputs=outputs, instructions=kept, donated=donated), honoured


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
        loads = (x for x in walk([store.value]) if isinstance(x, Load) and not x.operands and x not in later)
        early.update(load for load in loads if _place(step, load) == place)
    return all(x in early for x in step.kernel.scalars if isinstance(x, Load) and _place(step, x)[0] is old)


class Donating:
    """Runs a program that `donate` has changed as if it had not been. A donor that is not fit for it is copied."""

    def __init__(self, inner: Executable, honoured: Mapping[int, int]) -> None:
        self._inner, self._honoured = inner, sorted(honoured.items())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def try_call(self, *arrays: Any) -> tuple[Any, ...] | None:
        results = None if self._unfit(arrays) else self._inner.try_call(*arrays)
        return None if results is None else self._completed(results, arrays)

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        ready = list(arrays)
        for number in self._unfit(arrays):
            if number < len(ready):
                x = ready[number]
                on_device = hasattr(x, "__cuda_array_interface__")
                ready[number] = x.copy() if on_device else np.array(x, np.asarray(x).dtype.newbyteorder("="), order="C")
        return self._completed(self._inner(*ready), ready)

    def _completed(self, results: Sequence[Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
        every = list(results)
        for output, input_ in self._honoured:
            every.insert(output, arrays[input_])
        return tuple(every)

    def _unfit(self, arrays: Sequence[Any]) -> list[int]:
        """The donors that kernels cannot write as they are, or that may share memory with another argument."""
        owners = [_owner(x) for x in arrays]
        private = None not in owners and len(set(owners)) == len(owners)
        unfit = []
        for _, number in self._honoured:
            x = arrays[number] if number < len(arrays) else None
            if not _is_writable(x) or not (private or _is_alone(number, arrays, owners)):
                unfit.append(number)
        return unfit


def _owner(x: Any) -> int | None:
    """An identity for the allocation behind an array, if there is any telling."""
    if hasattr(x, "__cuda_array_interface__"):
        return id(x.data.mem) if type(x.data.mem).__name__ == "PooledMemory" else None
    base = getattr(x, "base", None)
    if base is None:
        return id(x) if not isinstance(x, np.ndarray) or x.flags.owndata else None
    return id(base) if isinstance(base, np.ndarray) and base.flags.owndata else None


def _is_writable(x: Any) -> bool:
    if type(x) is np.ndarray:
        return bool(x.flags.carray and x.dtype.isnative)
    return hasattr(x, "__cuda_array_interface__") and x.flags.c_contiguous and x.data.ptr % 16 == 0


def _is_alone(number: int, arrays: Sequence[Any], owners: Sequence[int | None]) -> bool:
    x, owner = arrays[number], owners[number]
    suspects = (y for n, y in enumerate(arrays) if n != number and (None in (owner, owners[n]) or owner == owners[n]))
    return not any(isinstance(y, np.ndarray | type(x)) and _may_overlap(x, y) for y in suspects)


def _may_overlap(x: Any, y: Any) -> bool:
    return isinstance(x, np.ndarray) == isinstance(y, np.ndarray) and bool(np.may_share_memory(x, y))
