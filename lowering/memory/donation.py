"""Computes a result in the memory of an input that the caller has given up, where that changes no value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cinn.lowering.ir.program import Launch, LibraryCall, Pointer, Program
from cinn.lowering.ir.target import Executable
from cinn.lowering.memory.in_place import Uses, redirected
from cinn.prim.base.dlpack import is_writable

_WORTH_REUSING = 1 << 14  # Bytes below which a fresh array costs less than the checks that reuse needs.


def donate(program: Program, aliases: Mapping[int, int]) -> Program:
    """The program with some outputs replaced by writes to inputs, for those of the `aliases` where that is safe."""
    steps = program.instructions
    # Only these cannot fail, and a call that fails must leave its arguments alone.
    safe = [isinstance(step, Launch) or (isinstance(step, LibraryCall) and step.op == "matmul") for step in steps]
    last_risk = max((number for number, flag in enumerate(safe) if not flag), default=-1)
    uses, honoured, dropped = Uses(steps if aliases else ()), {}, set()
    for output, input_ in aliases.items():
        new, old = program.outputs[output], program.inputs[input_]
        writes = uses.writers[new]
        if new.nbytes < _WORTH_REUSING or writes[0] <= last_risk:
            continue
        if all(isinstance(steps[n], Launch) for n in writes) and uses.can_share(old, new, pointwise=True):
            honoured[output] = input_
            dropped.update(uses.first_copy(old, new))
    if not honoured:
        return program
    moves = {program.outputs[output]: Pointer(program.inputs[input_]) for output, input_ in honoured.items()}
    kept = redirected([step for number, step in enumerate(steps) if number not in dropped], moves)
    outputs = tuple(y for y in program.outputs if y not in moves)
    return replace(program, outputs=outputs, instructions=kept, donations=honoured)


def with_donations(executable: Executable, program: Program) -> Any:
    """The executable of `program`, made to give every result of the graph."""
    return _Donating(executable, program.donations) if program.donations else executable


class _Donating:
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
                ready[number] = _dense_copy(ready[number])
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


def _dense_copy(x: Any) -> Any:
    if not hasattr(x, "__cuda_array_interface__"):
        return np.array(x, np.asarray(x).dtype.newbyteorder("="), order="C")
    import cupy

    copy = cupy.empty(x.shape, x.dtype)
    copy[...] = x  # Unlike `x.copy()`, this compiles no kernel for an array that is dense already.
    return copy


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
    return hasattr(x, "__cuda_array_interface__") and x.flags.c_contiguous and x.data.ptr % 16 == 0 and is_writable(x)


def _is_alone(number: int, arrays: Sequence[Any], owners: Sequence[int | None]) -> bool:
    x, owner = arrays[number], owners[number]
    suspects = (y for n, y in enumerate(arrays) if n != number and (None in (owner, owners[n]) or owner == owners[n]))
    return not any(isinstance(y, np.ndarray | type(x)) and _may_overlap(x, y) for y in suspects)


def _may_overlap(x: Any, y: Any) -> bool:
    return isinstance(x, np.ndarray) == isinstance(y, np.ndarray) and bool(np.may_share_memory(x, y))
