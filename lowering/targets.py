"""What a target provides, and the table of targets."""

from __future__ import annotations

import importlib
from typing import Protocol

from cinn.lowering.ir.kernel import Generated, Kernel
from cinn.lowering.ir.program import Program
from cinn.lowering.ir.target import Budget, Executable
from cinn.lowering.report.rows import Survey
from cinn.prim.base.errors import TargetError
from cinn.prim.symbolic.sizes import Sizes


class Target(Protocol):
    name: str
    budget: Budget

    def source(self, program: Program) -> str:
        """The text of the program's kernels. Needs no device."""

    def generalise(self, program: Program, sizes: Sizes) -> dict[Kernel, Generated]:
        """The code of the kernels that depend on symbolic sizes."""

    def compile(self, program: Program) -> Executable:
        """Needs no device until the result is called."""

    def draft(self, program: Program) -> Executable | None:
        """One with the same results that is ready sooner and may run slower, if there is such a thing."""

    def survey(self, program: Program) -> Survey:
        """The steps that the target makes of the program, for `explain` and `profile`."""


# Each module has `target(name, arch)`, and is imported when it is first asked for.
TARGETS = {
    "cpu": "cinn.lowering.cpu.backend",
    "cuda": "cinn.lowering.cuda.backend",
    "cuda-sim": "cinn.lowering.cuda.backend",
}


def find_target(name: str, arch: str | None = None) -> Target:
    if name not in TARGETS:
        raise TargetError(f"There is no target {name!r}.", advice=f"Choose one of {', '.join(map(repr, TARGETS))}.")
    target: Target = importlib.import_module(TARGETS[name]).target(name, arch)
    return target
