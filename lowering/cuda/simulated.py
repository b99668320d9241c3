"""Runs a program's CUDA source in the simulator, on NumPy arrays."""

from __future__ import annotations

import contextvars
import ctypes
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np

from cinn.lowering.cuda.compile import binaries
from cinn.lowering.cuda.schedule import arguments, numbers, steps
from cinn.lowering.cuda.schedule.nested import run_nested
from cinn.lowering.cuda.schedule.steps import Grid
from cinn.lowering.cuda.simulator.simulator import GlobalArray
from cinn.lowering.ir.program import Buffer, Program, View
from cinn.lowering.ir.statements import LoopKernel
from cinn.lowering.library import registry
from cinn.lowering.memory.donation import store_back
from cinn.lowering.memory.workspace import Placed
from cinn.prim.base import dtypes

# Between arrays, so that a small overrun of one does not land in the next.
_GAP = 64


class SimulatedProgram:
    handles_donors = False

    def __init__(self, program: Program, arch: str) -> None:
        self._program, self._arch = program, arch
        self._steps = steps.plan(program)
        self._routines = steps.routines(self._steps, "cuda-sim")
        self._functions = steps.functions(self._steps)
        self._edited = binaries.exchange_source(self._functions)
        self._modules, self.kernels_compiled = binaries.simulated(self._functions, self._edited)

    @cached_property
    def binary(self) -> bytes:
        return binaries.joint_cubin(self._functions, self._arch, self._edited)

    def try_call(self, *arrays: Any) -> tuple[Any, ...] | None:
        usable = all(type(x) is np.ndarray or isinstance(x, np.generic) for x in arrays)
        return self(*arrays) if usable and arguments.match(self._program.inputs, arrays) else None

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        given = [np.asarray(array) for array in arrays]
        arguments.check(self._program.inputs, given)
        memory = _Memory({buffer: _allocate(buffer, array) for buffer, array in zip(self._program.inputs, given)})
        memory.slots = numbers.slots(self._program)

        def held(buffer: Buffer) -> np.ndarray:
            return memory[buffer].view(buffer.dtype).reshape(buffer.shape)

        donors = {donation: held(self._program.inputs[donation.input]) for donation in self._program.donations.values()}
        before = {donation: array.copy() for donation, array in donors.items() if donation.is_partial}
        self._run(self._steps, memory)
        for donation, after in donors.items():
            store_back(given[donation.input], donation, before.get(donation), after)
        results = map(held, self._program.outputs)
        return tuple(result if result.ndim else result[()] for result in results)

    def _run(self, sequence: Sequence[steps.Step], memory: _Memory) -> None:
        last_use = {buffer: step for step in sequence for buffer in (*step.reads, *step.writes)}
        for step in sequence:
            if isinstance(step, Grid):
                self._launch(step, memory)
            elif isinstance(step, Placed):
                self._nested(step, memory)
            else:
                inputs, outputs = ([_view(memory, view) for view in views] for views in (step.inputs, step.outputs))
                self._routines[step](inputs, outputs, **step.params)
            for buffer in {*step.reads, *step.writes}:
                if buffer.role == "internal" and last_use[buffer] is step:
                    memory.pop(buffer, None)

    def _nested(self, step: Placed, memory: _Memory) -> None:
        def run(number: int, addresses: Sequence[int]) -> None:
            body = step.bodies[number]
            buffers = (*body.program.inputs, *body.program.outputs)
            self._run(body.steps, _Memory({b: _bytes_at(at, b.nbytes) for b, at in zip(buffers, addresses)}))

        def read(address: int, dtype: np.dtype[Any]) -> int:
            return int(_bytes_at(address, dtype.itemsize).view(dtype)[0])

        starts = [memory[start.buffer].ctypes.data + start.offset for start, _, _ in step.nested.bindings]
        run_nested(step.nested, starts, run, read, ctypes.memmove)

    def _launch(self, grid: Grid, memory: _Memory) -> None:
        element_sizes = {} if grid.launches else {b: min(b.dtype.itemsize, 4) for b, _ in grid.arguments}
        for launch in grid.launches:
            for param, (buffer, _) in zip(launch.kernel.params, launch.arguments):
                element_sizes[buffer] = min(param.dtype.itemsize, element_sizes.get(buffer, 8))
        written = set(grid.writes)
        spans = [GlobalArray(memory[b].ctypes.data, b.nbytes, size, b in written) for b, size in element_sizes.items()]
        spans = _outermost(spans)
        function, block = grid.function, numbers.Block(memory.slots)
        for buffer, cell in zip(memory.slots, block.cells):
            cell[()] = memory[buffer].view(buffer.dtype)[0]
        starts = (memory.slots.get(buffer, memory[buffer].ctypes.data) + offset for buffer, offset in grid.arguments)
        words = np.array([*starts, *grid.integers], np.uint64)
        places = function.arguments(words, block.address)
        module = self._modules[function.name]
        run = partial(module.launch, function.name, function.blocks, function.threads, places.ctypes.data, spans)
        stop = next((launch.kernel.stop for launch in grid.launches if isinstance(launch.kernel, LoopKernel)), None)
        if stop is None:
            run()
        else:
            _interruptibly(run, _bytes_at(int(words[stop.number]), 4))


def _interruptibly(launch: Callable[[], None], stop: np.ndarray) -> None:
    """As on a device, the host waits beside the kernel, and at Ctrl-C sets the word that the kernel polls."""
    with ThreadPoolExecutor(1) as helper:
        try:
            helper.submit(contextvars.copy_context().run, launch).result()
        except BaseException:
            stop[:] = 1
            raise


class _Memory(dict[Buffer, np.ndarray]):
    """The bytes of each buffer, allocated when they are first needed. `slots` has those that go by value."""

    slots: Mapping[Buffer, int] = MappingProxyType({})

    def __missing__(self, buffer: Buffer) -> np.ndarray:
        return self.setdefault(buffer, _allocate(buffer, buffer.data))


def _allocate(buffer: Buffer, content: np.ndarray | None) -> np.ndarray:
    """Without content it is poisoned, with NaNs or unlikely integers, so that an unwritten element shows."""
    padded = np.full(buffer.nbytes + 2 * _GAP, 0xFF if buffer.dtype in dtypes.INEXACT else 0xA5, np.uint8)
    start = -padded.ctypes.data % _GAP
    data = padded[start : start + buffer.nbytes]
    if content is not None:
        data.view(buffer.dtype).reshape(buffer.shape)[...] = content
    return data


def _outermost(spans: Sequence[GlobalArray]) -> list[GlobalArray]:
    """Leaves out a span that is read as a part of another, as a loop's row is of an array that its body also reads."""
    kept: list[GlobalArray] = []
    for span in sorted(spans, key=lambda span: -span.size):
        if span.writable or not any(0 <= span.start - other.start <= other.size - span.size for other in kept):
            kept.append(span)
    return [span for span in spans if any(span is other for other in kept)]


def _bytes_at(address: int, nbytes: int) -> np.ndarray:
    memory: Any = (ctypes.c_char * nbytes).from_address(address)
    return np.frombuffer(memory, np.uint8)


def _view(memory: _Memory, view: View) -> np.ndarray:
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    strides = [stride * view.dtype.itemsize for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, memory[view.start.buffer].data, view.start.offset, strides)


@registry.register("matmul", ["cuda-sim"], dtypes.FLOAT)
def _matmul(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], accumulate: bool = False) -> None:
    """Stands in for cuBLAS, which also accumulates half precision in float32."""
    x, y = (array.astype(dtypes.widened(array.dtype), copy=False) for array in inputs)
    with np.errstate(all="ignore"):
        outputs[0][...] = outputs[0] + x @ y if accumulate else x @ y
