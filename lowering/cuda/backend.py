"""The targets "cuda" and "cuda-sim", which share their source and their budget."""

from __future__ import annotations

import re
from dataclasses import dataclass

from cinn.lowering.cuda.codegen import codegen
from cinn.lowering.cuda.codegen.geometry import MULTIPROCESSORS, RESIDENT_THREADS
from cinn.lowering.cuda.compile import nvrtc
from cinn.lowering.cuda.runtime import nccl as nccl  # It registers the transfers between ranks.
from cinn.lowering.cuda.runtime.executor import DeviceProgram
from cinn.lowering.cuda.schedule import steps
from cinn.lowering.cuda.simulated import SimulatedProgram
from cinn.lowering.cuda.survey import CudaSurvey
from cinn.lowering.ir.kernel import Generated, Kernel
from cinn.lowering.ir.program import Program
from cinn.lowering.ir.target import Budget, Executable
from cinn.lowering.report.rows import Survey
from cinn.prim.base.errors import TargetError
from cinn.prim.symbolic.sizes import Sizes

# An H100 adds about 10 float32 numbers in the time in which it moves a byte, and moves 6 MB during a launch.
BUDGET = Budget(
    byte_cost=10.0,
    launch_cost=6e7,
    parallel_rows=256,
    split_points=4096,
    row_points=16384,
    cached_row_points=65536,  # One such row for each multiprocessor takes two thirds of the L2 cache.
    parts=6 * MULTIPROCESSORS,  # All blocks of a persistent grid should be resident at once.
    max_params=256,
    alignment=16,
    max_scalars=2048,
    on_gpu=True,
    step_points=64,  # One thread does this much in about the time of a launch.
    parallel_step_points=4096,
    thread_cycles=1000,
    loop_units=RESIDENT_THREADS,
)


@dataclass(frozen=True)
class CudaTarget:
    """Without an `arch`, code is compiled for the current device, or where there is none for an H100."""

    name: str
    arch: str | None
    budget: Budget = BUDGET

    def source(self, program: Program) -> str:
        return codegen.source(steps.functions(steps.plan(program)))

    def generalise(self, program: Program, sizes: Sizes) -> dict[Kernel, Generated]:
        return {kernel: codegen.generalised(kernel, sizes) for kernel in program.kernels if kernel.is_symbolic}

    def compile(self, program: Program) -> Executable:
        if self.name == "cuda-sim":
            return SimulatedProgram(program, self.arch or nvrtc.DEFAULT_ARCH)
        return DeviceProgram(program, self.arch)

    def draft(self, program: Program) -> None:
        return None

    def survey(self, program: Program) -> Survey:
        return CudaSurvey(program, simulated=self.name == "cuda-sim")


def target(name: str, arch: str | None = None) -> CudaTarget:
    if arch is not None and not (isinstance(arch, str) and re.fullmatch(r"sm_\d+[a-z]?", arch)):
        raise TargetError(f"{arch!r} is not a CUDA architecture.", advice="Name one such as 'sm_80' or 'sm_90'.")
    return CudaTarget(name, arch)
