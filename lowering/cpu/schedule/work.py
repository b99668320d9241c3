"""Native work, and how the work of a parallel region is cut into chunks and dealt out to threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from cinn.lowering.ir.program import Buffer, Pointer
from cinn.lowering.strips.members import Divisible

# In cycles: the least work that pays for calling on another thread, and for claiming a chunk.
THREAD_COST = 12_000
CHUNK_COST = 6_000
LONGEST_CHUNK = 100_000_000  # Ctrl-C is heard between chunks.
MOST_CHUNKS = 4096  # Work that no memory could hold must still be planned quickly, so that its allocation can fail.


class InScratch(NamedTuple):
    """The address `offset` bytes into the running thread's scratch."""

    offset: int


class NativeCall(NamedTuple):
    """`function(arguments, first, last, scratch + scratch_offset)`, or nothing unless `first < last`."""

    function: int
    arguments: tuple[Pointer | InScratch, ...]
    first: int
    last: int
    scratch_offset: int = 0


class Chunk(NamedTuple):
    """What a thread claims at once. Chunks of one `task` may pass data to each other through a thread's scratch."""

    calls: list[NativeCall]
    task: Work


class Work(Protocol):
    """Units that may run in any order or all at once."""

    @property
    def units(self) -> int: ...

    @property
    def unit_cost(self) -> float: ...

    @property
    def scratch_bytes(self) -> int: ...

    @property
    def reads(self) -> list[Buffer]: ...

    @property
    def writes(self) -> list[Buffer]: ...

    @property
    def ordered(self) -> bool: ...

    def chunks(self, first: int, last: int, least: int) -> Iterator[Chunk]:
        """Cuts up a range of units. Chunks of under `least` units are not worth having."""


@dataclass(eq=False, kw_only=True)
class NativeStep(Divisible):
    """The work of one native function. `code` owns whatever `function` needs to stay loaded."""

    function: int
    code: object
    scratch_bytes: int

    def chunks(self, first: int, last: int, least: int) -> Iterator[Chunk]:
        # Chunks shrink towards the end, which is where other threads help out.
        most = max(int(LONGEST_CHUNK / max(self.unit_cost, 1e-3)), (last - first) // MOST_CHUNKS, 1)
        least = max(min(least, most), self.grain)
        while first < last:
            size = max(min((last - first) // 3, most), least)
            end = last if last - first < size + least else first + size
            yield Chunk([NativeCall(self.function, self.arguments, first, end)], self)
            first = end


def cost(work: Work) -> float:
    return work.units * work.unit_cost


def deal(wave: Sequence[Work], threads: int) -> list[list[Chunk]]:
    """Each thread's share of independent pieces of work. There are only as many shares as the work pays for."""
    total = sum(map(cost, wave))
    threads = min(threads, int(total // THREAD_COST), sum(work.units for work in wave))
    if threads <= 1:
        return [[chunk for work in wave for chunk in work.chunks(0, work.units, work.units)]]
    chunk_cost = max(CHUNK_COST, total / threads / 48)
    shares: list[list[Chunk]] = [[] for _ in range(threads)]
    loads = [0.0] * threads
    for work in sorted(wave, key=cost, reverse=True):
        count = max(1, min(threads, work.units, int(cost(work) // CHUNK_COST)))
        # Thread t gets the t-th part of everything large, and so finds in its cache what it wrote in the last region.
        takers = sorted(sorted(range(threads), key=loads.__getitem__)[:count])
        least = math.ceil(chunk_cost / max(work.unit_cost, 1e-3))
        for part, thread in enumerate(takers):
            first, last = work.units * part // count, work.units * (part + 1) // count
            shares[thread] += work.chunks(first, last, least)
            loads[thread] += (last - first) * work.unit_cost
    return shares


def aligned(size: int) -> int:
    """`size` rounded up to whole cache lines."""
    return -(-size // 64) * 64
