"""Runs a chain of steps strip by strip, so that what one step writes is still in cache when the next reads it.

A strip is a range of units of each step. A step that feeds only the chain runs whichever units its readers need, so
neighbouring strips may both compute a halo; what it writes lives in the thread's scratch. Units give the same bits
however they are split, so strips change no result.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cinn.lowering.cpu.host import HOST
from cinn.lowering.cpu.work import Call, Chunk, Footprint, Private, Step, aligned, cost, hull
from cinn.lowering.memory import plan_workspace
from cinn.lowering.program import Buffer

MAX_RECOMPUTED = 0.15  # of the chain's work
_MAX_BLOCKS = 4096
_STRIP_COST = 20_000  # cycles; a strip makes several calls, so it should not be much smaller
_WINDOW_GAP = 1280  # Windows of equal size would otherwise start at the same place in a page, and share cache sets.


class Reach:
    """Where in one buffer each block of a step's units may go, widened so that neither end ever moves backwards."""

    def __init__(self, footprints: Sequence[Footprint], nbytes: int) -> None:
        low, high = (np.minimum(np.maximum(ends, 0), nbytes) for ends in hull(footprints))
        self.low, self.high = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)
        self.is_narrow = int((self.high - self.low).max()) * 3 <= nbytes

    def bytes_of(self, first: np.ndarray, last: np.ndarray) -> Footprint:
        return self.low[np.minimum(first, len(self.low) - 1)], self.high[np.maximum(last, 1) - 1]

    def blocks_in(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.searchsorted(self.high, low, "right"), np.searchsorted(self.low, high, "left")


class Member:
    """A step as strips see it: in blocks of units, few enough that each can be given its own bounds."""

    def __init__(self, original: Step, reaches: dict[object, Reach | None]) -> None:
        """`reaches` is a memo that members share, since a long program launches the same few kernels again."""
        self.step = original.by_rows or original
        self.block = 1 << ((self.step.units - 1) // _MAX_BLOCKS).bit_length()
        self.blocks, self.share = -(-self.step.units // self.block), self.step.share * self.block
        self._reaches = reaches

    def reach(self, buffer: Buffer) -> Reach | None:
        places = [(n, pointer.offset) for n, pointer in enumerate(self.step.arguments) if pointer.buffer is buffer]
        key = self.step.footprint, buffer.nbytes, *places
        if key not in self._reaches:
            known = [(ends[0] + at, ends[1] + at) for n, at in places if (ends := self.step.footprint(n, self.block))]
            self._reaches[key] = Reach(known, buffer.nbytes) if len(known) == len(places) else None
        return self._reaches[key]

    def known_reach(self, buffer: Buffer) -> Reach:
        reach = self.reach(buffer)
        assert reach is not None
        return reach


class _Windows(NamedTuple):
    reads: list[Buffer]
    writes: list[Buffer]


@dataclass(eq=False)
class Strips:
    """Work whose units are strips. `ranges[i]` holds each strip's first and last unit of `steps[i]`.

    A private buffer has only a window in scratch; `origins` holds, for each strip, where its byte 0 would be.
    """

    steps: list[Step]
    ranges: list[tuple[list[int], list[int]]]
    origins: dict[Buffer, list[int]]
    scratch_offsets: list[int]
    scratch_bytes: int
    units: int
    unit_cost: float

    @cached_property
    def reads(self) -> list[Buffer]:
        written = {buffer for step in self.steps for buffer in step.writes}
        return [buffer for step in self.steps for buffer in step.reads if buffer not in written]

    @cached_property
    def writes(self) -> list[Buffer]:
        return [buffer for step in self.steps for buffer in step.writes if buffer not in self.origins]

    def chunks(self, first: int, last: int, least: int) -> Iterator[Chunk]:
        origins = self.origins
        for strip in range(first, last):
            calls = []
            for step, (firsts, lasts), scratch_offset in zip(self.steps, self.ranges, self.scratch_offsets):
                arguments = tuple(
                    Private(origins[at.buffer][strip] + at.offset) if at.buffer in origins else at
                    for at in step.arguments
                )
                calls.append(Call(step.function, arguments, firsts[strip], lasts[strip], scratch_offset))
            yield Chunk(calls, self)


def cut(members: Sequence[Member], private: Container[Buffer], threads: int) -> Strips | None:
    """The members as strips, or None if no size of strip both fits the cache and recomputes little.

    Each buffer that passes between members must have one writer, and a known reach on both sides.
    """
    steps = [member.step for member in members]
    if sum(step.scratch_bytes for step in steps) > HOST.l2_bytes * 5 // 8:
        return None
    read = {buffer for step in steps for buffer in step.reads}
    passed = [buffer for step in steps for buffer in step.writes if buffer in read]
    live_bytes = _windows(steps, {buffer: buffer.nbytes for buffer in passed})[1]
    total = sum(map(cost, steps))
    wanted = 1 / Fraction(max(live_bytes / (HOST.l2_bytes / 5), min(16 * threads, total / _STRIP_COST), 2))

    # A step whose results outlast the strip must run each unit exactly once, so strips must end where its units do.
    exact = [member for member in members if not all(buffer in private for buffer in member.step.writes)]
    quanta = (
        _common_multiple([member.step.share * math.lcm(member.step.grain, member.block) for member in members]),
        _common_multiple([member.share for member in members]),
        _common_multiple([member.share for member in exact]),
    )
    quantum = next((quantum for quantum in quanta if quantum <= wanted * 3 / 2), quanta[-1])
    multiple = max(1, round(wanted / quantum))
    best = None
    while math.ceil(1 / (multiple * quantum)) >= max(2, 3 * threads - 2):  # Taller strips recompute less.
        strips = _lay_out(members, exact, private, multiple * quantum)
        if strips is None or strips.scratch_bytes > HOST.l2_bytes * (3 / 5 if best else 5 / 4):
            break
        if cost(strips) <= total * (1 + MAX_RECOMPUTED):
            best = strips
        if cost(strips) <= total * (1 + MAX_RECOMPUTED / 3):
            break
        multiple += -(-multiple // 2)
    return best


def _lay_out(
    members: Sequence[Member], exact: Container[Member], private: Container[Buffer], share: Fraction
) -> Strips | None:
    """Works backwards from the last step to find what each strip needs of the earlier ones."""
    count = math.ceil(1 / share)
    written = {buffer for member in members for buffer in member.step.writes}
    needs: dict[Buffer, Footprint] = {}
    ranges = []
    for member in reversed(members):
        step = member.step
        wanted = [member.known_reach(buffer).blocks_in(*needs[buffer]) for buffer in step.writes if buffer in needs]
        if member in exact:
            ends = np.minimum(np.arange(count + 1) * int(share / member.share), member.blocks)
            first, last = ends[:-1], np.append(ends[1:-1], member.blocks)
            if any((((low < first) | (high > last)) & (low < high)).any() for low, high in wanted):
                return None
        else:
            first, last = hull(wanted)
        ranges.append((first * member.block, np.minimum(last * member.block, step.units)))
        for buffer in (*step.reads, *step.writes):
            if buffer in written and (buffer in private or buffer in step.reads):
                touched = member.known_reach(buffer).bytes_of(first, last)
                needs[buffer] = hull([needs[buffer], touched]) if buffer in needs else touched
    ranges.reverse()

    steps = [member.step for member in members]
    starts = {buffer: low & -64 for buffer, (low, _) in needs.items() if buffer in private}  # keeps alignment
    sizes = {buffer: max(int((needs[buffer][1] - start).max()), 0) + _WINDOW_GAP for buffer, start in starts.items()}
    offsets, scratch_bytes = _windows(steps, sizes)
    scratch_offsets = []
    for step in steps:
        scratch_offsets.append(scratch_bytes)
        scratch_bytes += aligned(max(step.scratch_bytes, 1))
    total = sum(int(np.maximum(last - first, 0).sum()) * step.unit_cost for step, (first, last) in zip(steps, ranges))
    origins = {buffer: (offsets[buffer] - start).tolist() for buffer, start in starts.items()}
    listed = [(first.tolist(), last.tolist()) for first, last in ranges]
    return Strips(steps, listed, origins, scratch_offsets, scratch_bytes, count, total / count)


def _windows(steps: Sequence[Step], sizes: dict[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Places a window of the given size for each buffer, reusing memory after its last reader."""
    windows = {buffer: Buffer("internal", (size,), np.dtype(np.uint8)) for buffer, size in sizes.items()}
    uses = [_Windows(*([windows[b] for b in side if b in windows] for side in (s.reads, s.writes))) for s in steps]
    plan = plan_workspace(uses)
    return {buffer: plan.offsets[window] for buffer, window in windows.items()}, plan.nbytes


def _common_multiple(shares: Sequence[Fraction]) -> Fraction:
    return Fraction(math.lcm(*(s.numerator for s in shares)), math.gcd(*(s.denominator for s in shares)) or 1)
