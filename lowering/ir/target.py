"""What the passes know about a target, and what a target makes of a program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Budget:
    """What the passes need to know about a target. Costs count float32 additions."""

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
    cached_bytes: int = 0  # A kernel whose arrays are larger than this stores large results past the cache.
    on_gpu: bool = False
    # A loop is one kernel unless its steps have more work than these, which is then shared out step by step.
    step_points: int = 256  # of an operation on arrays
    parallel_step_points: int = 1 << 16  # the same, where the steps themselves are shared out
    thread_cycles: int = 50_000  # of an inner loop with independent steps
    loop_units: int = 64  # the most that a loop's steps are shared out among
    vector_bytes: Callable[[], int] = int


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

    @property
    def handles_donors(self) -> bool:
        """Whether it checks the inputs that it updates in place, and gives them in their places among the results."""

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        """Runs on arrays of the inputs' shapes and dtypes, in any layout. NumPy results of rank 0 are scalars."""
