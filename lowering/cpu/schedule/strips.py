"""Strips on the CPU, sized so that what one step writes is still in cache when the next reads it.

Windows live in the thread's scratch. Units give the same bits however they are split, so strips change no result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.cpu.schedule.work import Chunk, InScratch, NativeCall, NativeStep, aligned, cost
from cinn.lowering.ir.program import Buffer
from cinn.lowering.strips.chains import Chain, fuse_chains
from cinn.lowering.strips.layout import StripLayout, common_multiple, lay_out, place_windows

MAX_RECOMPUTED = 0.15  # of the chain's work
_STRIP_COST = 20_000  # cycles; a strip makes several calls, so it should not be much smaller
_WINDOW_GAP = 1280  # Windows of equal size would otherwise start at the same place in a page, and share cache sets.


@dataclass(eq=False)
class Strips:
    """Work whose units are strips. `ranges[i]` holds each strip's first and last unit of `steps[i]`.

    A private buffer has only a window in scratch; `origins` holds, for each strip, where its byte 0 would be.
    """

    steps: list[NativeStep]
    ranges: list[tuple[list[int], list[int]]]
    origins: dict[Buffer, list[int]]
    scratch_offsets: list[int]
    scratch_bytes: int
    units: int
    unit_cost: float
    overwrites = ordered = False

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
                    InScratch(origins[at.buffer][strip] + at.offset) if at.buffer in origins else at
                    for at in step.arguments
                )
                calls.append(NativeCall(step.function, arguments, firsts[strip], lasts[strip], scratch_offset))
            yield Chunk(calls, self)


def in_strips(steps: Sequence[Any], threads: int) -> list[Any]:
    """The same work in a valid order, with strips in place of the chains that gain from them."""
    # A step that writes a buffer this large pushes much else out of the cache.
    return fuse_chains(steps, HOST.l2_bytes // 4, partial(cut, threads=threads))


def cut(chain: Chain, threads: int) -> Strips | None:
    """The chain as strips, or None if no size of strip both fits the cache and recomputes little.

    Each buffer that passes between members must have one writer, and a known reach on both sides.
    """
    members, private, _ = chain
    steps = [member.step for member in members]
    if sum(step.scratch_bytes for step in steps) > HOST.l2_bytes * 5 // 8:
        return None
    read = {buffer for step in steps for buffer in step.reads}
    passed = [buffer for step in steps for buffer in step.writes if buffer in read]
    live_bytes = place_windows(steps, {buffer: buffer.nbytes for buffer in passed})[1]
    total = sum(map(cost, steps))
    wanted = 1 / Fraction(max(live_bytes / (HOST.l2_bytes / 5), min(16 * threads, total / _STRIP_COST), 2))

    # A step whose results outlast the strip must run each unit exactly once, so strips must end where its units do.
    exact = [member for member in members if not all(buffer in private for buffer in member.step.writes)]
    quanta = (
        common_multiple([member.step.share * math.lcm(member.step.grain, member.block) for member in members]),
        common_multiple([member.share for member in members]),
        common_multiple([member.share for member in exact]),
    )
    quantum = next((quantum for quantum in quanta if quantum <= wanted * 3 / 2), quanta[-1])
    multiple = max(1, round(wanted / quantum))
    best = None
    while math.ceil(1 / (multiple * quantum)) >= max(2, 3 * threads - 2):  # Taller strips recompute less.
        layout = lay_out(members, private, multiple * quantum)
        strips = layout and _in_scratch(steps, layout)
        if strips is None or strips.scratch_bytes > HOST.l2_bytes * (3 / 5 if best else 5 / 4):
            break
        if cost(strips) <= total * (1 + MAX_RECOMPUTED):
            best = strips
        if cost(strips) <= total * (1 + MAX_RECOMPUTED / 3):
            break
        multiple += -(-multiple // 2)
    return best


def _in_scratch(steps: list[NativeStep], layout: StripLayout) -> Strips:
    starts = {buffer: low & -64 for buffer, (low, _) in layout.spans.items()}  # keeps alignment
    sizes = {buffer: max(int((layout.spans[buffer][1] - at).max()), 0) + _WINDOW_GAP for buffer, at in starts.items()}
    offsets, scratch_bytes = place_windows(steps, sizes)
    scratch_offsets = []
    for step in steps:
        scratch_offsets.append(scratch_bytes)
        scratch_bytes += aligned(max(step.scratch_bytes, 1))
    origins = {buffer: (offsets[buffer] - start).tolist() for buffer, start in starts.items()}
    ranges = [(first.tolist(), last.tolist()) for first, last in layout.ranges]
    return Strips(steps, ranges, origins, scratch_offsets, scratch_bytes, layout.strips, layout.cost / layout.strips)
