"""Writes the table that the native runtime interprets. The structures are declared in entry.ll and executor.ll."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from cinn.lowering.cpu.runtime.runtime import runtime
from cinn.lowering.cpu.schedule.work import Chunk, Private, Work, aligned, cost, deal
from cinn.lowering.ir.program import Buffer, LibraryCall, Loop, Pointer, Program, View
from cinn.lowering.library import registry
from cinn.lowering.memory.workspace import Placed
from cinn.lowering.passes.checks import REPORT
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType

STACK_ARENA_BYTES = 16 << 10
RECYCLED_BYTES = 16 << 10  # Below this, NumPy's own allocator is quicker than switching to ours.
GIL_COST = 50_000  # cycles; taking the GIL back from a busy thread costs far more than a shorter program
_UNHEEDING_COST = 10_000_000  # cycles for which a loop may ignore Ctrl-C
_GUESSED_STEPS = 1000  # of a loop that may end at any step

_STOP, _REGION, _CALLBACK, _LOOP, _BRANCH = range(5)
_SKIP_IF_ZERO = -1
_SCRATCH_SLOT, _NULL_SLOT, _ARENA_SLOT = -1, 0, 1
_ENTRY_WORDS = 12
_PYTHON_TYPES = {dtypes.float64: float, dtypes.int64: int, dtypes.bool_: bool}


Wave = Sequence[Work | LibraryCall | Placed]


class _Local(int):
    """An address within the table, as a byte offset until the table has its place in memory."""


class Table:
    """A program in the runtime's terms. The arena holds the workspace, and then each thread's scratch."""

    def __init__(
        self,
        program: Program,
        waves: Sequence[Wave],
        offsets: Mapping[Buffer, int],
        workspace_bytes: int,
        threads: int,
    ) -> None:
        self._words: list[int] = [0] * _ENTRY_WORDS
        self._keep: list[object] = [waves]
        self._places: dict[Buffer, tuple[int, int]] = {}
        self._pointer_lists: dict[int, int] = {}
        self._tasks: dict[Work, int] = {}
        self._callbacks: list[Callable[[int, object], None]] = []
        self.threads, self._scratch_bytes = 1, 8

        commands = self._program(program, waves, offsets, threads)
        scratch_bytes = aligned(self._scratch_bytes)
        self.arena_bytes = aligned(workspace_bytes) + self.threads * scratch_bytes
        on_stack = self.arena_bytes <= STACK_ARENA_BYTES and not self._callbacks
        self.recycles = not on_stack or any(buffer.nbytes >= RECYCLED_BYTES for buffer in program.outputs)
        self._words[:_ENTRY_WORDS] = (
            *self._specs(program.inputs),
            *self._specs(program.outputs),
            0 if on_stack else self._put(*self._spec((self.arena_bytes,), dtypes.uint8)),
            self.arena_bytes if on_stack else 0,
            aligned(workspace_bytes),
            scratch_bytes,
            commands,
            id(runtime().handler) if self.recycles else 0,
            sum(_cycles(work) for wave in waves for work in wave) > GIL_COST,
            bool(self._callbacks),
        )

    def builtin(self) -> Callable[..., tuple[Any, ...] | None]:
        """The native function that checks its arguments and runs the program."""
        table = np.empty(len(self._words), np.int64)
        base = table.ctypes.data
        table[:] = [base + word if type(word) is _Local else word for word in self._words]
        callbacks = self._callbacks
        return runtime().builtin(table, lambda number, slots, owners: callbacks[number](slots, owners), self._keep)

    def _put(self, *words: int) -> _Local:
        start = _Local(8 * len(self._words))
        self._words += words
        return start

    def _specs(self, buffers: Sequence[Buffer]) -> tuple[int, int]:
        return self._put(*[word for buffer in buffers for word in self._spec(buffer.shape, buffer.dtype)]), len(buffers)

    def _spec(self, shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
        dtype = canonical(dtype)
        self._keep.append(dtype)
        scalar_types = (None, None) if shape else (dtype.type, _PYTHON_TYPES.get(dtype))
        return id(dtype), len(shape), self._put(*shape), *(0 if kind is None else id(kind) for kind in scalar_types)

    def _program(self, program: Program, waves: Sequence[Wave], offsets: Mapping[Buffer, int], threads: int) -> int:
        self._places |= {buffer: (_ARENA_SLOT, offset) for buffer, offset in offsets.items()}
        self._places |= {buffer: (slot, 0) for slot, buffer in enumerate((*program.inputs, *program.outputs), 2)}
        return self._put(*[word for wave in waves for word in self._commands(wave, threads)], _STOP, 0)

    def _nested(self, step: Placed, threads: int) -> int:
        pointers = self._put(*[word for at in (step.arguments[-1], *step.arguments[:-1]) for word in self._place(at)])
        bodies = []
        for body in step.bodies:
            waves = [body.steps[wave.start : wave.stop] for wave in body.plan.waves]
            bodies.append(self._program(body.program, waves, body.plan.offsets, threads))
        head, loop = (pointers, len(step.arguments), self._put(*bodies)), step.nested
        if not isinstance(loop, Loop):
            return self._put(*head, *[0] * 8)
        inputs = loop.bodies[0].inputs
        moves = [word for slot, at in enumerate(loop.bindings, 2) if at.stride for word in (slot, at.stride)]
        swaps = [word for n in loop.swaps for word in (2 + n, 2 + len(inputs) + n, inputs[n].nbytes)]
        signals = 0, 0
        if loop.conditional or _cycles(step) > _UNHEEDING_COST:
            signals = min(int(_step_cycles(step)), 2**40), len(self._callbacks)
            self._callbacks.append(lambda slots, owners: None)
        length = 2**63 - 1 if loop.length is None else min(loop.length, 2**63 - 1)
        lists = self._put(*moves), self._put(), self._put(*swaps), self._put()
        return self._put(*head, length, loop.conditional, *lists, *signals)

    def _commands(self, wave: Wave, threads: int) -> list[int]:
        commands = []
        if native := [work for work in wave if not isinstance(work, LibraryCall | Placed)]:
            self._scratch_bytes = max(self._scratch_bytes, *(work.scratch_bytes for work in native))
            commands += [_REGION, self._region(deal(native, threads))]
        for call in wave:
            if isinstance(call, LibraryCall):
                if call.op == REPORT.name:  # Python need not hear of a check that has passed.
                    commands += [_SKIP_IF_ZERO, self._put(*self._place(call.inputs[0].start))]
                commands += [_CALLBACK, len(self._callbacks)]
                self._callbacks.append(_Callback(call, self._place))
            elif isinstance(call, Placed):
                commands += [_LOOP if isinstance(call.nested, Loop) else _BRANCH, self._nested(call, threads)]
        return commands

    def _region(self, shares: list[list[Chunk]]) -> int:
        self.threads = max(self.threads, len(shares))
        cursors, count = [], 0
        for share in shares:
            cursors.append((count + len(share)) << 32 | count)
            count += len(share)
        chunks = [word for share in shares for chunk in share for word in self._chunk(chunk)]
        return self._put(self._put(*chunks), count, len(shares), self._put(*cursors))

    def _chunk(self, chunk: Chunk) -> tuple[int, int, int]:
        words: list[int] = []
        for function, arguments, first, last, scratch_offset in chunk.calls:
            words += function, self._pointers(arguments), len(arguments), first, last, scratch_offset
        return self._put(*words), self._put(), self._tasks.setdefault(chunk.task, len(self._tasks) + 1)

    def _pointers(self, arguments: tuple[Pointer | Private, ...]) -> int:
        if id(arguments) not in self._pointer_lists:
            self._keep.append(arguments)
            self._pointer_lists[id(arguments)] = self._put(*[word for at in arguments for word in self._place(at)])
        return self._pointer_lists[id(arguments)]

    def _place(self, pointer: Pointer | Private) -> tuple[int, int]:
        """A slot, and an offset from the address in it."""
        if isinstance(pointer, Private):
            return _SCRATCH_SLOT, pointer.offset
        buffer = pointer.buffer
        if buffer not in self._places:
            assert buffer.data is not None, "only a constant has no place in the plan"
            data = np.require(buffer.data, buffer.dtype, ["C", "A"])
            self._keep.append(data)
            self._places[buffer] = _NULL_SLOT, data.ctypes.data
        slot, offset = self._places[buffer]
        return slot, offset + pointer.offset


def _cycles(work: Work | LibraryCall | Placed) -> float:
    if not isinstance(work, Placed):
        return 0 if isinstance(work, LibraryCall) else cost(work)
    loop = work.nested
    steps = 1 if not isinstance(loop, Loop) else _GUESSED_STEPS if loop.conditional else loop.length
    return (steps or 0) * _step_cycles(work)


def _step_cycles(work: Placed) -> float:
    return 20 + max(sum(30 + _cycles(step) for step in body.steps) for body in work.bodies)


def canonical(dtype: DType) -> DType:
    """The one object that arrays of this dtype ordinarily share, which the native guard compares by address."""
    return dtypes.bfloat16 if dtypes.is_bfloat16(dtype) else _CANONICAL[dtype]


_CANONICAL = {dtype: dtype for dtype in dtypes.ALL.others}


class _Callback:
    """Runs a routine of the registry on NumPy views of a call's memory."""

    def __init__(self, call: LibraryCall, place: Callable[[Pointer], tuple[int, int]]) -> None:
        self.routine = registry.find(call.op, "cpu", (call.inputs or call.outputs)[0].dtype)
        self.params = call.params
        self.inputs = [(view, *place(Pointer(view.start.buffer))) for view in call.inputs]
        self.outputs = [(view, *place(Pointer(view.start.buffer))) for view in call.outputs]

    def __call__(self, slots: int, owners: object) -> None:
        inputs = [_array(*operand, slots, owners) for operand in self.inputs]
        for array in inputs:
            array.flags.writeable = False
        self.routine(inputs, [_array(*operand, slots, owners) for operand in self.outputs], **self.params)


def _array(view: View, slot: int, offset: int, slots: int, owners: object) -> np.ndarray:
    if not prod(view.shape):
        return np.empty(view.shape, view.dtype)
    address = ctypes.c_int64.from_address(slots + 8 * slot).value + offset
    memory: Any = (ctypes.c_char * view.start.buffer.nbytes).from_address(address)
    memory.owners = owners, view
    strides = [stride * view.dtype.itemsize for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, memory, view.start.offset, strides)
