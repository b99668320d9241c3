"""A program on one device: gives each call its memory, and queues its work on streams or as graphs.

All work is ordered after what the caller's stream already holds, and before whatever it is given later. So outputs and
the workspace can come from CuPy's pool on each call, and the workspace can go back at once.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.lowering.cache.source_override import EditedFile
from cinn.lowering.cuda.codegen.codegen import CudaFunction
from cinn.lowering.cuda.compile import binaries, nvrtc
from cinn.lowering.cuda.runtime import cublas, device, recycling, tuning
from cinn.lowering.cuda.runtime.command_list import CommandList, Resources
from cinn.lowering.cuda.runtime.commands import Command, KernelCommand, TransferCommand
from cinn.lowering.cuda.runtime.device import Device, checked
from cinn.lowering.cuda.runtime.replay import Replay
from cinn.lowering.cuda.runtime.staging import History, HostRegion, Staging
from cinn.lowering.cuda.schedule import numbers, streams
from cinn.lowering.cuda.schedule.steps import Grid, Step
from cinn.lowering.ir.program import LibraryCall, Program
from cinn.lowering.library import registry
from cinn.lowering.memory.workspace import Body

# The code and memory of calls that went into the caller's own graphs, which may be launched at any later time.
_captured: list[Any] = []
_CALLS_BETWEEN_REVIEWS = 8  # of what is staged, while anything is


class Code(NamedTuple):
    """A program as it was compiled, for `arch`."""

    program: Program
    steps: Sequence[Step]
    routines: Mapping[LibraryCall, registry.Routine]
    functions: Sequence[CudaFunction]
    edited: EditedFile | None
    arch: str
    cubins: Mapping[str, bytes]


class Given(NamedTuple):
    """The arguments, the address of each, and the scalars that go by value, each with the number of its slot."""

    arrays: Sequence[Any]
    bases: list[int]
    numbers: list[tuple[int, Any]]


class LoadedProgram:
    """The first call uses streams, the second tunes, and later ones replay graphs."""

    def __init__(self, code: Code, gpu: Device) -> None:
        device.require_driver_for("NVRTC", nvrtc.major_version())
        program, self._gpu = code.program, gpu
        self._cupy, self._cuda = device.cupy(), device.driver()
        self._outputs = [(buffer.shape, buffer.dtype) for buffer in program.outputs]
        constants = [buffer for each in program.programs for buffer in each.buffers if buffer.role == "constant"]
        self._constants = [device.upload(np.asarray(buffer.data, buffer.dtype)) for buffer in constants]
        self._home: int | None = None  # the stream of the constants, for as long as no other has used them
        if constants:  # A later call may use them on another stream.
            self._home = self._cupy.cuda.get_current_stream().ptr
            self._cupy.cuda.get_current_stream().synchronize()

        body, multiplies = Body(program, code.steps), cublas.matmul in code.routines.values()
        self._plan_bytes = body.plan.nbytes
        self._workspace_bytes = self._plan_bytes + cublas.WORKSPACE_BYTES * multiplies
        cubins = code.cubins if gpu.arch == code.arch else binaries.cubins(code.functions, gpu.arch, code.edited).code
        addresses = {buffer: array.data.ptr for buffer, array in zip(constants, self._constants)}
        block = numbers.Block(numbers.slots(program))
        self._cells, self._resources = block.cells, Resources(gpu, cubins, code.routines, addresses, block)
        self._list = CommandList(body, self._resources)
        self._commands = self._list.commands

        edited = code.edited.names if code.edited else ()
        grids = {number: step for number, step in enumerate(code.steps) if isinstance(step, Grid)}
        self._untuned = {
            n: grid for n, grid in grids.items() if grid.function.name not in edited and tuning.choices(grid)
        }
        transfers = {n for n, command in enumerate(self._commands) if isinstance(command, TransferCommand)}
        self._assignment = streams.assign(body.plan.after, set(range(len(code.steps))) - grids.keys(), transfers)
        self._events = {step: gpu.event() for waits in self._assignment.waits for step in waits}
        self._boundary = gpu.event() if any(self._assignment.streams) else None
        # Transfers between ranks overlap with kernels only on streams.
        self._replays = not transfers and sum(filter(None, self._list.sizes)) > 1
        self._recycler = recycling.recycler(program.outputs, gpu.memory_bytes, self._replays)
        self._history, self._staging = History(_regions(program)), Staging({})
        self._calls = self._misses = 0
        self._is_serial = False
        self._lock = threading.RLock()
        self.running_on: int | None = None

    def serialised(self) -> list[Command]:
        self._untuned, self._replays, self._boundary, self._is_serial = {}, False, None, True
        return self._commands

    def run_in_capture(self, call: Given, stream: int) -> tuple[Any, ...]:
        cuda = self._cupy.cuda
        kept, allocate = [self, *call.arrays], cuda.get_allocator()
        _captured.append(kept)

        def allocate_for_good(nbytes: int) -> Any:
            kept.append(block := allocate(nbytes))
            return block

        with cuda.using_allocator(allocate_for_good):
            return self.run(call, stream, capturing=True)

    def run(self, call: Given, stream: int, capturing: bool = False) -> tuple[Any, ...]:
        if self._home is not None and stream != self._home:  # The pool knows only of work on the allocating stream.
            weakref.finalize(self, self._gpu.retire, self._constants.clear).atexit = False
            self._home = None
        with self._lock:  # The table, the events and the graphs are shared, but only while the work is being queued.
            try:
                workspace, results, addresses = self._allocate(stream, capturing)
            except MemoryError:
                if not recycling.release():
                    raise
                workspace, results, addresses = self._allocate(stream, capturing)
            start = workspace.ptr if workspace is not None else 0
            for slot, number in call.numbers:
                self._cells[slot][()] = number
            try:
                self.running_on = threading.get_ident()
                self._enqueue([*call.bases, *addresses, start, start + self._plan_bytes], stream, capturing)
            finally:
                self.running_on = None
            self._calls += 1
        return results

    def _allocate(self, stream: int, capturing: bool) -> tuple[Any, tuple[Any, ...], Sequence[int]]:
        """The workspace, the results and their addresses. In this order, no result splits the last workspace."""
        cupy, nbytes = self._cupy, self._workspace_bytes + self._staging.nbytes
        workspace = cupy.cuda.alloc(nbytes) if nbytes else None
        if self._recycler and self._calls and not capturing:
            return workspace, *self._recycler.results((stream, threading.get_ident(), cupy.cuda.get_allocator()))
        results = tuple([cupy.ndarray(shape, dtype) for shape, dtype in self._outputs])
        return workspace, results, [result.data.ptr for result in results]

    def _enqueue(self, bases: list[int], handle: int, capturing: bool) -> None:
        # Inside a capture of the caller's own, nothing may wait for the device or launch a graph. A side stream that
        # joined the capture would stay in it after this call, when the thread may need it for other work.
        stream, repeated = self._cuda.CUstream(handle), self._calls and not capturing
        self._resources.graphs = not (capturing or self._is_serial)
        if repeated and self._untuned:
            self._enqueue_tuning(bases, stream)
        elif repeated and self._replays:
            self._replay(bases, stream)
        elif self._boundary and not capturing:
            self._enqueue_on_streams(bases, stream, self._boundary.handle)
        else:
            self._list.enqueue(bases, stream)

    def _enqueue_tuning(self, bases: list[int], stream: Any) -> None:
        self._list.table.bind(bases)
        for number, command in enumerate(self._commands):
            if isinstance(command, KernelCommand) and (grid := self._untuned.pop(number, None)):
                self._commands[number] = tuning.tuned(self._gpu, grid, command, stream)
            self._commands[number].enqueue(stream)

    def _replay(self, bases: list[int], stream: Any) -> None:
        staging, block = self._staging, bases[-2] + self._workspace_bytes
        if staging.regions:
            self._list.replay(staging.copy_in(bases, block, stream), stream)
            staging.copy_out(bases, block, stream)
        else:
            self._list.replay(bases, stream)
        self._history.calls.append(bases)
        replays = [part for part in self._list.parts if isinstance(part, Replay)]
        misses = sum([replay.costly_misses for replay in replays])
        if misses != self._misses or (staging.regions and not self._calls % _CALLS_BETWEEN_REVIEWS):
            self._misses = misses
            self._staging = self._history.staging(set().union(*(replay.costly for replay in replays)))

    def _enqueue_on_streams(self, bases: list[int], caller: Any, boundary: Any) -> None:
        self._list.table.bind(bases)
        cuda, assignment = self._cuda, self._assignment
        sides = self._gpu.side_streams(max(assignment.streams))
        lanes = [caller, *sides]

        def join() -> None:
            for side in sides:
                checked(cuda.cuEventRecord(boundary, side))
                checked(cuda.cuStreamWaitEvent(caller, boundary, 0))

        checked(cuda.cuEventRecord(boundary, caller))
        try:
            for side in sides:
                checked(cuda.cuStreamWaitEvent(side, boundary, 0))
            for number, (command, lane, waits) in enumerate(zip(self._commands, *assignment)):
                for step in waits:
                    checked(cuda.cuStreamWaitEvent(lanes[lane], self._events[step].handle, 0))
                command.enqueue(lanes[lane])
                if number in self._events:
                    checked(cuda.cuEventRecord(self._events[number].handle, lanes[lane]))
            join()
        except BaseException:  # Ctrl-C may come in the join too, and no side stream may outlive the workspace.
            join()
            raise


def _regions(program: Program) -> dict[int, HostRegion]:
    """The inputs and outputs that could be staged, by the numbers of their bases."""
    fixed = {*program.donated, *numbers.slots(program)}
    buffers = enumerate((*program.inputs, *program.outputs))
    return {n: HostRegion(b.nbytes, n >= len(program.inputs)) for n, b in buffers if b not in fixed}
