"""What a program does on the CPU, for reports: its steps after strips are formed, and the time of each."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from cinn.lowering.cpu.executable import CpuExecutable, conform
from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.runtime.table import Table
from cinn.lowering.cpu.schedule.strips import Strips
from cinn.lowering.cpu.schedule.work import NativeStep
from cinn.lowering.ir.program import Buffer, Launch, Pointer, Program
from cinn.lowering.ir.traffic import Traffic
from cinn.lowering.library.threads import thread_count
from cinn.lowering.memory.workspace import Body, Placed
from cinn.lowering.report.rows import Row, Sample, Timing, best, instruction_row, joint_row, nested_row, repeatedly
from cinn.prim.base.dtypes import int64

COPIED_BYTES = 128 << 20  # With its copy, more than most processors' caches hold.


class CpuSurvey:
    """It compiles the program, since strips depend on how the compiled kernels divide their rows."""

    def __init__(self, program: Program) -> None:
        self._executable = CpuExecutable(program)
        self.rows, self.workspace_bytes = _rows(self._executable.work), self._executable.arena_bytes

    def measure(self, arrays: Sequence[Any]) -> Timing:
        program, watch = self._executable.program, _Stopwatch(self._executable)
        ready = list(map(conform, arrays, program.inputs, range(len(arrays))))

        def fresh() -> list[np.ndarray]:
            return [x.copy() if buffer in program.donated else x for x, buffer in zip(ready, program.inputs)]

        self._executable(*fresh())
        # By turns, so that both kinds of call meet the same load on the machine.
        calls, samples = zip(*repeatedly(lambda: (_seconds(self._executable.try_call, *fresh()), watch.run(fresh()))))
        call_seconds, sample = min(calls), best(samples)
        overhead = f"about {sample.seconds[None] * 1e9:.0f} ns"
        note = f"Steps were timed one after another, which adds {overhead} to each run. Each time is the best seen."
        return Timing(sample, call_seconds, copy_bytes_per_second(thread_count()), note)


def _rows(work: Sequence[Any]) -> list[Row]:
    return list(map(_row, work))


def _row(step: Any) -> Row:
    if isinstance(step, Placed):
        return nested_row(step, _rows)
    if isinstance(step, Strips):
        return _strips_row(step)
    if not isinstance(step, NativeStep):
        return instruction_row(step, step)
    assert step.origin is not None
    row = instruction_row(step.origin, step)
    if isinstance(step.origin, Launch):
        return row
    # A deep product is two steps, with partial products between them that the instruction knows nothing of.
    uses = [(pointer.buffer, written) for pointer, written in zip(step.arguments, step.written)]
    moved = {
        use: row.traffic.get(use, use[0].nbytes) for use in uses if use in row.traffic or use[0].role == "internal"
    }
    return replace(row, traffic=moved)


def _strips_row(strips: Strips) -> Row:
    """An array that several members read is read once, and one that a member wrote is still in the cache."""
    members = _rows(strips.steps)
    moved: Traffic = {}
    made: set[Buffer] = set()
    for member in members:
        for (buffer, written), count in member.traffic.items():
            if buffer not in strips.origins and (written or buffer not in made):
                moved[buffer, written] = min(moved.get((buffer, written), 0) + count, buffer.nbytes)
        made.update(member.writes)
    apart = sum(sum(member.traffic.values()) for member in members)
    return joint_row("strips", members, moved, strips, apart - sum(moved.values()))


class _Stopwatch:
    """The executable's own code, in a table with a stamp after each step. Stamps run natively, also inside loops."""

    def __init__(self, executable: CpuExecutable) -> None:
        self._library = _stamp_library()
        self._clock = _words(time.CLOCK_MONOTONIC_RAW, 0)
        self._accounts: dict[Any, Buffer] = {}
        body = Body(executable.program, executable.work)
        # The first stamp starts the clock, and the second, which follows no step, shows what a stamp costs.
        steps = [self._stamp("start"), self._stamp(None), *self._stamped(body).steps]
        waves = [[step] for step in steps]
        self._call = Table(body.program, waves, body.plan.offsets, body.plan.nbytes, thread_count()).builtin()

    def _stamp(self, after: Any) -> NativeStep:
        account = self._accounts[after] = _words(0, 0)
        arguments = Pointer(self._clock), Pointer(account)
        stamp = self._library["stamp"]
        return NativeStep(
            function=stamp,
            code=self._library,
            arguments=arguments,
            written=(True, True),
            units=1,
            unit_cost=1.0,
            scratch_bytes=0,
            footprint=lambda *_: None,
            share=Fraction(1),
        )

    def _stamped(self, body: Body) -> Body:
        steps = []
        for step in body.steps:
            twin = step
            if isinstance(step, Placed):
                twin = copy.copy(step)
                twin.bodies = list(map(self._stamped, step.bodies))
            steps += [twin, self._stamp(step)]
        stamped = copy.copy(body)
        stamped.steps, stamped.plan = steps, replace(body.plan, waves=[range(n, n + 1) for n in range(len(steps))])
        return stamped

    def run(self, arrays: Sequence[np.ndarray]) -> Sample:
        accounts: dict[Any, Any] = {step: buffer.data for step, buffer in self._accounts.items()}
        for words in accounts.values():
            words[:] = 0
        results = self._call(*arrays)
        assert results is not None
        seconds: dict[Any, float] = {}
        for step, words in accounts.items():  # A loop was given its slot for a time after the steps of its body were.
            inner = (x for body in step.bodies for x in body.steps) if isinstance(step, Placed) else ()
            seconds[step] = int(words[0]) / 1e9 + sum(seconds[x] for x in inner)
        return Sample(seconds, {step: int(words[1]) for step, words in accounts.items()})


def _words(*values: int) -> Buffer:
    return Buffer("constant", (len(values),), int64, np.array(values, int64))


def _stamp_library() -> native.Library:
    (binary,) = native.cached_object_codes([Path(__file__).with_name("stamp.ll").read_text()])
    return native.Library(binary, ["stamp"])


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


@functools.lru_cache(4)
def copy_bytes_per_second(threads: int) -> float:
    """Bytes read and written, at the best of a few tries."""
    source, target = np.ones((2, threads, COPIED_BYTES // threads), np.uint8)
    with ThreadPoolExecutor(threads) as pool:
        return 2 * source.nbytes / min(_seconds(lambda: list(pool.map(np.copyto, target, source))) for _ in range(5))
