"""Results in the memory of inputs: those that the caller has given up, and those that the function writes to."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cinn.lowering.ir.program import Donation, LibraryCall, Program
from cinn.lowering.ir.target import Executable
from cinn.lowering.memory.in_place import is_plain, shared
from cinn.prim.base.bits import bits_differ
from cinn.prim.base.dlpack import is_writable
from cinn.prim.core.graph import Graph

_WORTH_REUSING = 1 << 14  # Bytes below which a fresh array costs less than the checks that reuse needs.


def donate(program: Program, graph: Graph, backed_up: Container[int]) -> Program:
    """The program of `graph`, with the outputs that are in the memory of inputs turned into `donations`."""
    pinned = set(program.inputs).intersection(program.outputs)
    aliases = {
        output: input_
        for output, input_ in graph.aliases.items()
        if output in graph.writes or program.outputs[output].nbytes >= _WORTH_REUSING
    }
    # Only these cannot fail, and a call that fails must leave its arguments alone.
    safe = [is_plain(step) or (type(step) is LibraryCall and step.op == "matmul") for step in program.instructions]
    last_risk = max((number for number, flag in enumerate(safe) if not flag), default=-1)
    program = shared(program, aliases, graph.writes, last_risk + 1)
    donations = {
        output: Donation(input_, output in graph.writes, program.inputs[input_] in pinned, output in backed_up)
        for output, input_ in sorted(graph.aliases.items())
        if program.outputs[output] is program.inputs[input_]
    }
    outputs = tuple(y for number, y in enumerate(program.outputs) if number not in donations)
    return replace(program, outputs=outputs, donations=donations)


def store_back(array: Any, donation: Donation, before: Any, after: Any) -> None:
    """Brings an array up to date from the copy that a program has updated. `before` is what that copy began as."""
    if not donation.is_partial:
        array[...] = after
    else:  # Another thread or process may have written to the other elements meanwhile.
        np.copyto(array, after, where=bits_differ(before, after))


def with_donations(executable: Executable, program: Program) -> Any:
    """The executable of `program`, made to give every result of the graph and to take donors of any layout."""
    if risked := [donation.input for donation in program.donations.values() if donation.is_backed_up]:
        executable = _BackingUp(executable, risked)
    return _Donating(executable, program.donations) if program.donations else executable


class _BackingUp:
    """Puts back what a call that fails has changed in some of its arrays."""

    def __init__(self, inner: Any, numbers: Sequence[int]) -> None:
        self._inner, self._numbers = inner, numbers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def try_call(self, *arrays: Any) -> Any:
        are_fit = all(number < len(arrays) and _is_writable(arrays[number]) for number in self._numbers)
        return self._guarded(self._inner.try_call, arrays) if are_fit else None

    def __call__(self, *arrays: Any) -> Any:
        return self._guarded(self._inner, arrays)

    def _guarded(self, call: Any, arrays: Sequence[Any]) -> Any:
        backups = [(arrays[number], _dense_copy(arrays[number])) for number in self._numbers]
        try:
            return call(*arrays)
        except BaseException:
            for array, backup in backups:
                array[...] = backup
            raise


class _Donating:
    """A donor that kernels cannot write to is copied."""

    def __init__(self, inner: Executable, donations: Mapping[int, Donation]) -> None:
        self._inner, self._donations = inner, donations
        self.try_call = inner.try_call if inner.handles_donors else self._try_call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def _try_call(self, *arrays: Any) -> tuple[Any, ...] | None:
        results = None if self._unfit(arrays) else self._inner.try_call(*arrays)
        return None if results is None else self._completed(results, arrays)

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        ready, given = list(arrays), list(arrays)
        unfit = [donation for donation in self._unfit(arrays) if donation.input < len(arrays)]
        for number, *_ in unfit:
            ready[number] = _dense_copy(arrays[number])
        before = {
            number: _dense_copy(ready[number]) for number, is_write, is_partial, _ in unfit if is_write and is_partial
        }
        results = self._inner(*ready)
        for donation in unfit:
            number = donation.input
            if donation.is_write:
                store_back(arrays[number], donation, before.get(number), ready[number])
            else:
                given[number] = ready[number]
        return self._completed(results, given)

    def _completed(self, results: Sequence[Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
        donations = self._donations
        if self._inner.handles_donors:
            results = [y for n, y in enumerate(results) if n not in donations]
        fresh = iter(results)
        numbers = range(len(results) + len(donations))
        return tuple([arrays[donations[n].input] if n in donations else next(fresh) for n in numbers])

    def _unfit(self, arrays: Sequence[Any]) -> list[Donation]:
        """The donors that kernels cannot write as they are, or that may share memory with another argument."""
        owners = [_owner(x) for x in arrays]
        private = None not in owners and len(set(owners)) == len(owners)
        unfit = []
        for donation in self._donations.values():
            x = arrays[donation.input] if donation.input < len(arrays) else None
            if not _is_writable(x) or not (private or _is_alone(donation.input, arrays, owners)):
                unfit.append(donation)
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
