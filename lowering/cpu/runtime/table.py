"""Writes the table that the native runtime interprets. `records` describes its parts."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from cinn.lowering.cpu.runtime import records
from cinn.lowering.cpu.runtime.records import NULL, Address, Opcode, Operation, SlotOffset
from cinn.lowering.cpu.runtime.runtime import runtime
from cinn.lowering.cpu.schedule.work import LONGEST_CHUNK, Chunk, InScratch, Work, aligned, cost, deal
from cinn.lowering.ir.program import Buffer, LibraryCall, Loop, Pointer, Program, View
from cinn.lowering.library import registry
from cinn.lowering.memory.workspace import Placed
from cinn.lowering.passes.checks import RAISE_FAULT
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.ops.checks import Complaint

STACK_ARENA_BYTES = 16 << 10
RECYCLED_BYTES = 16 << 10  # Below this, NumPy's own allocator is quicker than switching to ours.
_MANY_RESULTS = 8  # For so many, our allocator saves more than it costs to install.
GIL_COST = 50_000  # cycles; taking the GIL back from a busy thread costs far more than a shorter program
_UNHEEDING_COST = 10_000_000  # cycles for which a loop may ignore Ctrl-C
_GUESSED_STEPS = 1000  # of a loop that may end at any step

_SCRATCH_SLOT, _NULL_SLOT, _ARENA_SLOT = -1, 0, 1
_ENTRY_WORDS = len(records.TableHead._fields)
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
        self._pointer_lists: dict[int, Address] = {}
        self._tasks: dict[Work, int] = {}
        self._callbacks: list[Callable[[int, object], None]] = [
            lambda slots, owners: None
        ]  # It lets Python see signals.
        self._lends_memory = False
        self.threads, self._scratch_bytes = 1, 8

        commands = self._program(program, waves, offsets, threads)
        scratch_bytes = aligned(self._scratch_bytes)
        self.arena_bytes = aligned(workspace_bytes) + self.threads * scratch_bytes
        on_stack = self.arena_bytes <= STACK_ARENA_BYTES and not self._lends_memory
        is_large = len(program.outputs) >= _MANY_RESULTS or any(x.nbytes >= RECYCLED_BYTES for x in program.outputs)
        self.recycles = not on_stack or is_large
        results = program.results
        donors = {program.inputs[number]: 1 + number for number, *_ in program.donations.values()}
        self._words[:_ENTRY_WORDS] = records.TableHead(
            inputs=self._array([self._spec(x.shape, x.dtype, donors.get(x, 0)) for x in program.inputs]),
            input_count=len(program.inputs),
            outputs=self._array([self._spec(y.shape, y.dtype, donors.get(y, 0)) for y in results]),
            output_count=len(results),
            arena=NULL if on_stack else self._put(*self._spec((self.arena_bytes,), dtypes.uint8)),
            stack_bytes=self.arena_bytes if on_stack else 0,
            scratch_offset=aligned(workspace_bytes),
            scratch_bytes=scratch_bytes,
            commands=commands,
            handler=_address_of(runtime().handler if self.recycles else None),
            releases_gil=sum(_cycles(work) for wave in waves for work in wave) > GIL_COST,
            lends_memory=self._lends_memory,
            has_donors=bool(donors),
        )

    def builtin(self) -> Callable[..., tuple[Any, ...] | None]:
        """The native function that checks its arguments and runs the program."""
        table = np.empty(len(self._words), np.int64)
        base = table.ctypes.data
        table[:] = [base + word if type(word) is _Local else word for word in self._words]
        callbacks = self._callbacks
        return runtime().builtin(table, lambda number, slots, owners: callbacks[number](slots, owners), self._keep)

    def _put(self, *words: int) -> Address:
        """Appends the words, and gives their address. With none, that is the end of what was put last."""
        start = _Local(8 * len(self._words))
        self._words += words
        return Address(start)

    def _array(self, items: Iterable[tuple[int, ...]]) -> Address:
        return self._put(*[word for record in items for word in record])

    def _spec(self, shape: tuple[int, ...], dtype: DType, donor: int = 0) -> records.Spec:
        dtype = canonical(dtype)
        self._keep.append(dtype)
        return records.Spec(
            dtype=_address_of(dtype),
            rank=len(shape),
            shape=self._put(*shape),
            numpy_type=_address_of(None if shape else dtype.type),
            python_type=_address_of(None if shape else _PYTHON_TYPES.get(dtype)),
            nbytes=min(prod(shape) * dtype.itemsize, 2**63 - 1),  # NumPy refuses to make a larger array.
            donor=donor,
        )

    def _program(self, program: Program, waves: Sequence[Wave], offsets: Mapping[Buffer, int], threads: int) -> Address:
        self._places |= {buffer: (_ARENA_SLOT, offset) for buffer, offset in offsets.items()}
        self._places |= {buffer: (slot, 0) for slot, buffer in enumerate((*program.inputs, *program.results), 2)}
        commands = [command for wave in waves for command in self._commands(wave, threads)]
        return self._array([*commands, Operation(opcode=Opcode.STOP, operand=0)])

    def _nested(self, step: Placed, threads: int) -> records.Bodies:
        places = self._array(map(self._place, (step.arguments[-1], *step.arguments[:-1])))
        bodies = []
        for body in step.bodies:
            waves = [body.steps[wave.start : wave.stop] for wave in body.plan.waves]
            bodies.append(self._program(body.program, waves, body.plan.offsets, threads))
        head, loop = records.Bodies(places=places, length=len(step.arguments), commands=self._put(*bodies)), step.nested
        if not isinstance(loop, Loop):
            return head
        if loop.conditional or _cycles(step) > _UNHEEDING_COST:
            head = head._replace(step_cycles=min(int(_step_cycles(step)), 2**40))
        inputs = loop.bodies[0].inputs
        moves = (records.Move(slot=slot, stride=at.stride) for slot, at in enumerate(loop.bindings, 2) if at.stride)
        swaps = (records.Swap(before=2 + n, after=2 + len(inputs) + n, nbytes=inputs[n].nbytes) for n in loop.swaps)
        return head._replace(
            most_steps=2**63 - 1 if loop.length is None else min(loop.length, 2**63 - 1),
            conditional=loop.conditional,
            moves=self._array(moves),
            moves_end=self._put(),
            swaps=self._array(swaps),
            swaps_end=self._put(),
        )

    def _commands(self, wave: Wave, threads: int) -> Iterator[Operation]:
        if native := [work for work in wave if not isinstance(work, LibraryCall | Placed)]:
            self._scratch_bytes = max(self._scratch_bytes, *(work.scratch_bytes for work in native))
            yield Operation(
                opcode=Opcode.REGION, operand=self._put(*self._region(deal(native, threads), _is_long(native)))
            )
        for call in wave:
            if isinstance(call, LibraryCall):
                if call.op == RAISE_FAULT.name:  # Python need not hear of a check that has passed.
                    fault, site = (self._place(view.start) for view in call.inputs)
                    yield Operation(opcode=Opcode.SKIP_IF_ZERO, operand=self._put(*fault))
                    self._callbacks.append(partial(_raise_fault, call.params["complaints"], fault, site))
                else:
                    self._lends_memory = True
                    self._callbacks.append(_Callback(call, self._place))
                yield Operation(opcode=Opcode.CALLBACK, operand=len(self._callbacks) - 1)
            elif isinstance(call, Placed):
                opcode = Opcode.LOOP if isinstance(call.nested, Loop) else Opcode.BRANCH
                yield Operation(opcode=opcode, operand=self._put(*self._nested(call, threads)))

    def _region(self, shares: list[list[Chunk]], listens: bool) -> records.ParallelRegion:
        self.threads = max(self.threads, len(shares))
        cursors, count = [], 0
        for share in shares:
            cursors.append((count + len(share)) << 32 | count)
            count += len(share)
        batches = self._array(self._batch(chunk, listens) for share in shares for chunk in share)
        return records.ParallelRegion(batches=batches, length=count, threads=len(shares), cursors=self._put(*cursors))

    def _batch(self, chunk: Chunk, listens: bool) -> records.Batch:
        start = self._array(
            records.Invocation(
                function=Address(call.function),
                places=self._pointers(call.arguments),
                length=len(call.arguments),
                first=call.first,
                last=call.last,
                scratch_offset=call.scratch_offset,
            )
            for call in chunk.calls
        )
        task = self._tasks.setdefault(chunk.task, len(self._tasks) + 1)
        return records.Batch(start=start, end=self._put(), task=task, listens=listens)

    def _pointers(self, arguments: tuple[Pointer | InScratch, ...]) -> Address:
        if id(arguments) not in self._pointer_lists:
            self._keep.append(arguments)
            self._pointer_lists[id(arguments)] = self._array(map(self._place, arguments))
        return self._pointer_lists[id(arguments)]

    def _place(self, pointer: Pointer | InScratch) -> SlotOffset:
        if isinstance(pointer, InScratch):
            return SlotOffset(slot=_SCRATCH_SLOT, offset=pointer.offset)
        buffer = pointer.buffer
        if buffer not in self._places:
            assert buffer.data is not None, "only a constant has no place in the plan"
            data = np.require(buffer.data, buffer.dtype, ["C", "A"])
            self._keep.append(data)
            self._places[buffer] = _NULL_SLOT, data.ctypes.data
        slot, offset = self._places[buffer]
        return SlotOffset(slot=slot, offset=offset + pointer.offset)


def _address_of(thing: object) -> Address:
    return NULL if thing is None else Address(id(thing))


def _is_long(wave: Sequence[Work]) -> bool:
    """A region that stores to an argument is not among them, since that must be left whole or untouched."""
    is_safe = not any(buffer.role == "input" for work in wave for buffer in work.writes)
    return is_safe and (sum(map(cost, wave)) > LONGEST_CHUNK or any(work.ordered for work in wave))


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

    def __init__(self, call: LibraryCall, place: Callable[[Pointer], SlotOffset]) -> None:
        self.routine = registry.find(call.op, "cpu", (call.inputs or call.outputs)[0].dtype)
        self.params = call.params
        self.inputs = [_viewer(view, place(Pointer(view.start.buffer))) for view in call.inputs]
        self.outputs = [_viewer(view, place(Pointer(view.start.buffer))) for view in call.outputs]

    def __call__(self, slots: int, owners: object) -> None:
        inputs = [array(slots, owners) for array in self.inputs]
        for array in inputs:
            array.setflags(write=False)
        self.routine(inputs, [array(slots, owners) for array in self.outputs], **self.params)


def _raise_fault(complaints: Sequence[Complaint], fault: SlotOffset, site: SlotOffset, slots: int, _: object) -> None:
    code, number = (ctypes.c_uint64.from_address(_resolved(place, slots)).value for place in (fault, site))
    raise complaints[number].about(code)


def _resolved(place: SlotOffset, slots: int) -> int:
    return ctypes.c_int64.from_address(slots + 8 * place.slot).value + place.offset


def _viewer(view: View, place: SlotOffset) -> Callable[[int, object], np.ndarray]:
    shape, dtype, offset, block = view.shape, view.dtype, view.start.offset, ctypes.c_char * view.start.buffer.nbytes
    strides = tuple(stride * dtype.itemsize for stride in view.strides)

    def array(slots: int, owners: object) -> np.ndarray:
        memory: Any = block.from_address(_resolved(place, slots))
        memory.owners = owners, view
        return np.ndarray(shape, dtype, memory, offset, strides)

    return array if prod(shape) else lambda slots, owners: np.empty(shape, dtype)
