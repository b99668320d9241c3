"""From a lowered program to one native call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from cinn.lowering.cpu.codegen import kernel_cache
from cinn.lowering.cpu.codegen.codegen import KernelCode
from cinn.lowering.cpu.codegen.kernel_cache import CompiledKernel
from cinn.lowering.cpu.fourier import plan as fourier
from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.matmul import plan as matmul
from cinn.lowering.cpu.runtime.runtime import runtime
from cinn.lowering.cpu.runtime.table import Table, canonical
from cinn.lowering.cpu.schedule.strips import in_strips
from cinn.lowering.cpu.schedule.work import NativeStep
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.program import Buffer, Launch, Nested, Program
from cinn.lowering.library.threads import thread_count
from cinn.lowering.memory.workspace import Placed, plan_workspace
from cinn.lowering.strips.footprint import Footprint, footprint
from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError


class CpuExecutable:
    """A compiled program. `work` is what it runs, and `arena_bytes` the memory that a call needs besides outputs."""

    handles_donors = True

    def __init__(self, program: Program, has_strips: bool = True) -> None:
        threads = thread_count()
        self.program, self._inputs = program, program.inputs
        compiled, self.kernels_compiled = kernel_cache.compile_kernels(program.kernels, threads)
        self._compiled = list(compiled.values())
        self.work = _work(compiled, threads, program) if has_strips else list(_steps(program, compiled, threads))
        plan = plan_workspace(self.work)
        waves = [self.work[wave.start : wave.stop] for wave in plan.waves]
        table = Table(program, waves, plan.offsets, plan.nbytes, threads)
        self.arena_bytes, self.threads = table.arena_bytes, table.threads
        self.try_call: Callable[..., tuple[Any, ...] | None] = table.builtin()
        if table.recycles:
            weakref.finalize(self, runtime().release_spare_blocks).atexit = False

    @cached_property
    def binary(self) -> bytes:
        """The object code of the program's kernels."""
        return native.object_code(kernel_cache.source(compiled.code for compiled in self._compiled))

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        results = self.try_call(*arrays)
        if results is None:
            if len(arrays) != len(self._inputs):
                raise DTypeError(f"The program takes {len(self._inputs)} arrays, not {len(arrays)}.")
            results = self.try_call(*map(conform, arrays, self._inputs, range(len(arrays))))
            assert results is not None
        return results


def conform(value: Any, buffer: Buffer, number: int) -> np.ndarray:
    """An argument as the native entry takes it, copied only if its layout demands that."""
    array = np.asarray(value)
    if array.shape != buffer.shape:
        raise ShapeError(f"Input {number} has shape {array.shape}, but the program was compiled for {buffer.shape}.")
    if array.dtype != buffer.dtype and array.dtype.newbyteorder("=") != buffer.dtype:
        raise DTypeError(f"Input {number} has dtype {array.dtype}, but the program was compiled for {buffer.dtype}.")
    dtype = canonical(buffer.dtype)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative and array.size:
        return array.view(dtype)
    return np.array(array, dtype, order="C").view(dtype)


def _work(compiled: Mapping[Kernel, CompiledKernel], threads: int, program: Program) -> list[Any]:
    return in_strips(list(_steps(program, compiled, threads)), threads)


def _steps(program: Program, compiled: Mapping[Kernel, CompiledKernel], threads: int) -> Iterator[Any]:
    footprints = {kernel: cache(partial(_footprint, kernel, compiled[kernel])) for kernel in program.kernels}
    for instruction in program.instructions:
        if isinstance(instruction, Launch):
            kernel = instruction.kernel
            code, library = _code(kernel, compiled[kernel]), compiled[kernel].library
            yield NativeStep(
                function=library[code.name],
                code=library,
                arguments=instruction.arguments,
                written=tuple(param.written for param in kernel.params),
                units=code.units,
                unit_cost=code.unit_cost,
                scratch_bytes=code.scratch_bytes,
                footprint=footprints[kernel],
                share=Fraction(code.rows_per_unit or 1, kernel.row_count),
                overwrites=instruction.overwrites,
                origin=instruction,
                ordered=instruction.ordered,
            )
        elif isinstance(instruction, Nested):
            yield Placed(instruction, partial(_work, compiled, threads))
        elif instruction.op == "matmul" and instruction.outputs[0].dtype in (dtypes.float32, dtypes.float64):
            yield from matmul.steps(instruction, threads)
        elif instruction.op == "fft" and (passes := fourier.steps(instruction)):
            yield from passes
        else:
            yield instruction


def _code(kernel: Kernel, compiled: CompiledKernel) -> KernelCode:
    """Kernels that take sizes share their function, but not the number of their units."""
    return kernel.code or compiled.code


def _footprint(kernel: Kernel, compiled: CompiledKernel, argument: int, block: int) -> Footprint | None:
    code = _code(kernel, compiled)
    rows_per_unit = code.rows_per_unit
    if not rows_per_unit or compiled.edited:  # An edited kernel may touch anything.
        return None
    assert code.units == -(-kernel.row_count // rows_per_unit)
    return footprint(kernel, rows_per_unit * block, kernel.params[argument])
