"""What a target provides, and the table of targets."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from cinn.lowering.ir.kernel import Generated, Kernel
from cinn.lowering.ir.program import Program
from cinn.prim.base.errors import TargetError

if TYPE_CHECKING:
    from cinn.lowering.report.rows import Survey


@dataclass(frozen=True)
class Budget:
    """What fusion needs to know about a target. Costs count float32 additions."""

    byte_cost: float  # of moving one byte to or from memory
    launch_cost: float  # of one more kernel
    parallel_rows: int  # rows that keep the machine busy; a reduction with fewer is split
    split_points: int  # the fewest points worth a part of a split reduction
    row_points: int  # the longest row that may stay on chip between stages
    parts: int  # the most parts that a column accumulator is dealt out to
    max_params: int
    max_scalars: int
    cached_row_points: int = 0  # the longest row that may stay in a cache between stages, if that is longer
    short_loop: int = 4  # the longest loop of an elementwise kernel that may be unrolled
    alignment: int = 1  # the bytes that a kernel's pointers are a multiple of, beyond their dtype's needs
    gpu_routines: bool = False  # whether library calls go to a GPU's routines, and are rewritten to suit them


class Executable(Protocol):
    """A compiled program."""

    @property
    def binary(self) -> bytes:
        """Object code for the CPU, a cubin for CUDA."""

    @property
    def kernels_compiled(self) -> int:
        """How many kernels were compiled for it, and not found in a cache."""

    @property
    def try_call(self) -> Callable[..., tuple[Any, ...] | None]:
        """The fast way in: as calling it, but gives None unless every argument can be used just as it is."""

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        """Runs on arrays of the inputs' shapes and dtypes, in any layout. NumPy results of rank 0 are scalars."""


class Target(Protocol):
    name: str
    budget: Budget

    def source(self, program: Program) -> str:
        """The text of the program's kernels. Needs no device."""

    def generalise(self, program: Program, sizes: Mapping[str, Any]) -> tuple[Program, dict[Kernel, Generated]]:
        """A program with symbolic sizes as it will run, and the code of those kernels that depend on them."""

    def compile(self, program: Program) -> Executable:
        """Needs no device until the result is called."""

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
