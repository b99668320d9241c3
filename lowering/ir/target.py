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
    on_gpu: bool = False
    burst_work: int = 1 << 26  # the most that one launch of a tiny loop does; between launches it can be interrupted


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
