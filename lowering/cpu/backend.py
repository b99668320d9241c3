"""The `cpu` target."""

from __future__ import annotations

from cinn.lowering.cpu.codegen import kernel_cache
from cinn.lowering.cpu.codegen.codegen import BUDGET, generalised, generate
from cinn.lowering.cpu.executable import CpuExecutable
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.cpu.survey import CpuSurvey
from cinn.lowering.ir.kernel import Generated, Kernel
from cinn.lowering.ir.program import Program
from cinn.lowering.report.rows import Survey
from cinn.prim.base.errors import TargetError
from cinn.prim.symbolic.sizes import Sizes

_MOST_DRAFT_BYTES = 64 << 20  # Beyond this, strips save too much memory to go without.


class CpuTarget:
    name = "cpu"
    budget = BUDGET

    def source(self, program: Program) -> str:
        return kernel_cache.source(map(generate, program.kernels))

    def generalise(self, program: Program, sizes: Sizes) -> dict[Kernel, Generated]:
        return {kernel: generalised(kernel, sizes) for kernel in program.kernels if kernel.is_symbolic}

    def compile(self, program: Program) -> CpuExecutable:
        return CpuExecutable(program)

    def draft(self, program: Program) -> CpuExecutable | None:
        stored = sum(x.nbytes for each in program.programs for x in each.buffers if x.role == "internal")
        return CpuExecutable(program, has_strips=False) if stored < _MOST_DRAFT_BYTES else None

    def survey(self, program: Program) -> Survey:
        return CpuSurvey(program)


_TARGET = CpuTarget()


def target(name: str, arch: str | None) -> CpuTarget:
    if arch not in (None, HOST.cpu):
        problem = f"The {name} target compiles only for this machine's processor ({HOST.cpu}), not for {arch!r}."
        raise TargetError(problem, advice="Leave `arch` out.")
    return _TARGET
