"""What a program does on a GPU, for reports: its launches, and the time of each between two events."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from cinn.lowering.cuda.runtime import cublas, device
from cinn.lowering.cuda.runtime.command_list import NestedCommand
from cinn.lowering.cuda.runtime.commands import Command
from cinn.lowering.cuda.runtime.device import Device, Owned, checked
from cinn.lowering.cuda.runtime.executor import DeviceProgram, as_array, dense_copy, on_device
from cinn.lowering.cuda.schedule import steps
from cinn.lowering.cuda.schedule.steps import Grid, Step, UserGrid
from cinn.lowering.ir.program import LibraryCall, Program
from cinn.lowering.ir.traffic import Traffic
from cinn.lowering.memory import workspace
from cinn.lowering.report.rows import Row, Sample, Timing, best, instruction_row, joint_row, nested_row, repeatedly

COPIED_BYTES = 256 << 20  # Several times the largest L2 cache.
_MOST_PENDING = 1024
_NOTE = "Steps were timed between events, which adds a few microseconds to each run. Each time is the best seen."


class CudaSurvey:
    """Only `measure` needs a device or a compiler."""

    def __init__(self, program: Program, simulated: bool) -> None:
        self._program, self._simulated = program, simulated
        planned = steps.plan(program)
        calls = (step for each in program.programs for step in each.instructions if isinstance(step, LibraryCall))
        multiplies = any(call.op == "matmul" for call in calls)
        self.rows = _rows(planned)
        self.workspace_bytes = workspace.plan_workspace(planned).nbytes + cublas.WORKSPACE_BYTES * multiplies

    def measure(self, arrays: Sequence[Any]) -> Timing | None:
        if self._simulated:
            return None
        cupy, program = device.cupy(), self._program
        given = [as_array(cupy, array) for array in arrays]
        with cupy.cuda.Device(*[x.data.device_id for x in given if isinstance(x, cupy.ndarray)][:1]):
            gpu = device.current()
            gpu.enter()
            executable, watch = DeviceProgram(program, None), _Stopwatch(gpu)
            self.rows = _rows(executable.steps)  # Times are recorded under this executable's own steps.
            ready = [on_device(cupy, array, buffer) for array, buffer in zip(given, program.inputs)]

            def call() -> Sample:
                fresh = [dense_copy(cupy, x) if b in program.donated else x for x, b in zip(ready, program.inputs)]
                watch.time(None, lambda: executable.run(gpu, fresh))
                return watch.take()

            for _ in range(3):  # These load the code, tune it, and record a graph.
                call()
            call_seconds = min(sample.seconds[None] for sample in repeatedly(call))
            _attach(watch, executable.steps, executable.serial_commands(gpu))
            return Timing(best(repeatedly(call)), call_seconds, copy_bytes_per_second(gpu), _NOTE)


def _rows(planned: Sequence[Step]) -> list[Row]:
    return list(map(_row, planned))


def _row(step: Step) -> Row:
    if isinstance(step, workspace.Placed):
        return nested_row(step, _rows)
    if not isinstance(step, Grid):
        return instruction_row(step, step)
    if isinstance(step, UserGrid):
        return replace(instruction_row(step.call, step), kind="kernel", name=step.function.name)
    members = [instruction_row(launch, step) for launch in step.launches]
    if len(members) == 1:
        return members[0]
    moved: Traffic = {}
    for use, count in (item for member in members for item in member.traffic.items()):
        moved[use] = moved.get(use, 0) + count
    return joint_row("side by side", members, moved, step)


class _Stopwatch:
    """Adds up the time of work on the current stream, by key. It waits for the device as seldom as it can."""

    def __init__(self, gpu: Device) -> None:
        self._gpu, self._cuda = gpu, device.driver()
        self._stream = self._cuda.CUstream(device.cupy().cuda.get_current_stream().ptr)
        self._idle: list[Owned] = []
        self._pending: list[tuple[Any, Owned, Owned]] = []
        self._seconds: dict[Any, float] = defaultdict(float)
        self._runs: Counter[Any] = Counter()

    def time(self, key: Any, enqueue: Callable[[], object]) -> None:
        start, end = (self._idle.pop() if self._idle else self._gpu.event(timed=True) for _ in range(2))
        checked(self._cuda.cuEventRecord(start.handle, self._stream))
        enqueue()
        checked(self._cuda.cuEventRecord(end.handle, self._stream))
        self._pending.append((key, start, end))
        if len(self._pending) >= _MOST_PENDING:
            self._collect()

    def take(self) -> Sample:
        """All that was timed since the last time."""
        self._collect()
        sample = Sample(self._seconds, self._runs)
        self._seconds, self._runs = defaultdict(float), Counter()
        return sample

    def _collect(self) -> None:
        if self._pending:
            checked(self._cuda.cuEventSynchronize(self._pending[-1][2].handle))
        for key, start, end in self._pending:
            self._seconds[key] += checked(self._cuda.cuEventElapsedTime(start.handle, end.handle)) / 1000
            self._runs[key] += 1
            self._idle += start, end
        self._pending.clear()


class _Timed:
    def __init__(self, watch: _Stopwatch, step: Step, command: Command) -> None:
        self._watch, self._step, self._command, self.addresses = watch, step, command, command.addresses

    def enqueue(self, stream: Any) -> None:
        self._watch.time(self._step, lambda: self._command.enqueue(stream))


def _attach(watch: _Stopwatch, planned: Iterable[Step], commands: list[Command]) -> None:
    for number, (step, command) in enumerate(zip(planned, commands)):
        if isinstance(step, workspace.Placed) and isinstance(command, NestedCommand):
            for body, inner in zip(step.bodies, command.bodies):
                _attach(watch, body.steps, inner.commands)
        commands[number] = _Timed(watch, step, command)


@functools.lru_cache(16)
def copy_bytes_per_second(gpu: Device) -> float:
    """Bytes read and written, at the best of a few tries."""
    source, target = (device.cupy().cuda.alloc(COPIED_BYTES) for _ in range(2))
    watch = _Stopwatch(gpu)
    for attempt in range(5):
        watch.time(attempt, lambda: target.copy_from_device_async(source, COPIED_BYTES))
    return 2 * COPIED_BYTES / min(watch.take().seconds.values())
