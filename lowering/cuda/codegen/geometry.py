"""The shape of a launch, and the facts about devices that schedules aim at.

They are constants, not queries, so that a program gives the same bits on every device and in the simulator.
"""

from __future__ import annotations

from typing import NamedTuple

WARP = 32
THREADS = 256
MULTIPROCESSORS = 132  # An H100 has this many.
RESIDENT_THREADS = MULTIPROCESSORS * 1024  # enough to hide the latency of memory
LOADED_WORDS = 32  # registers that a thread fills from memory before it waits for any of them
UNROLLED_SCALARS = 4096  # Beyond this much code, unrolling only slows the compiler.


class Geometry(NamedTuple):
    """`tile_bytes` is the shared memory that the kernel has to itself.

    A multiprocessor should have the registers for `resident` blocks at once; with 0 the assembler decides.
    Each `unit_blocks` blocks do the next `unit_rows` rows and no others, unless that is 0.
    """

    schedule: str
    blocks: int
    threads: int
    tile_bytes: int = 0
    unit_rows: int = 0
    unit_blocks: int = 1
    resident: int = 0


class Choice(NamedTuple):
    """Launch choices that leave the result's bits alone. None leaves one to the schedule."""

    threads: int | None = None
    steps: int | None = None


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def power_of_two_above(x: int) -> int:
    return 1 << (x - 1).bit_length()
