"""Works out which units of each step a strip runs, and which bytes of each private buffer it needs a window for."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from cinn.lowering.ir.program import Buffer
from cinn.lowering.memory.workspace import plan_workspace
from cinn.lowering.strips.footprint import Footprint, hull
from cinn.lowering.strips.members import Divisible, Member


class StripLayout(NamedTuple):
    """Each array has an element for each strip. `ranges` has where the units of each member start and end."""

    strips: int
    ranges: list[tuple[np.ndarray, np.ndarray]]
    spans: dict[Buffer, Footprint]
    cost: float


def lay_out(
    members: Sequence[Member[Any]], private: Container[Buffer], share: Fraction, in_order: bool = False
) -> StripLayout | None:
    """Works backwards from the last step to find what each strip, of that `share`, needs of the earlier ones.

    Strips that run at once cannot use each other's results, so a step whose results outlast the strip must end just
    where its readers do, or there is no layout. If they run `in_order`, such a step only has to keep ahead.
    """
    count = math.ceil(1 / share)
    written = {buffer for member in members for buffer in member.step.writes}
    needs: dict[Buffer, Footprint] = {}
    ranges = []
    for member in reversed(members):
        step = member.step
        wanted = {b: member.known_reach(b).blocks_in(*needs[b]) for b in step.writes if b in needs}
        if all(buffer in private for buffer in step.writes):
            first, last = hull(list(wanted.values()))
        else:
            blocks = share / member.share
            last = np.array([*(min(int(n * blocks), member.blocks) for n in range(1, count)), member.blocks])
            if in_order:
                last = np.maximum.accumulate(np.max([last, *(high for _, high in wanted.values())], axis=0))
            first = np.append(0, last[:-1])
            if in_order:
                first = np.min([first, *(low for b, (low, _) in wanted.items() if b in private)], axis=0)
            elif any((((low < first) | (high > last)) & (low < high)).any() for low, high in wanted.values()):
                return None
        ranges.append((first * member.block, np.minimum(last * member.block, step.units)))
        for buffer in (*step.reads, *step.writes):
            if buffer in written and (buffer in private or buffer in step.reads):
                touched = member.known_reach(buffer).bytes_of(first, last)
                needs[buffer] = hull([needs[buffer], touched]) if buffer in needs else touched
    ranges.reverse()
    runs = (int(np.maximum(last - first, 0).sum()) for first, last in ranges)
    cost = sum(units * member.step.unit_cost for units, member in zip(runs, members))
    return StripLayout(count, ranges, {buffer: span for buffer, span in needs.items() if buffer in private}, cost)


@dataclass
class _Windows:
    reads: list[Buffer]
    writes: list[Buffer]
    overwrites = ordered = False


def place_windows(steps: Sequence[Divisible], sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """The offset of a window of the given size for each buffer, and the bytes that they need, sharing memory."""
    windows = {buffer: Buffer("internal", (size,), np.dtype(np.uint8)) for buffer, size in sizes.items()}
    uses = [_Windows(*([windows[b] for b in side if b in windows] for side in (s.reads, s.writes))) for s in steps]
    plan = plan_workspace(uses)
    return {buffer: plan.offsets[window] for buffer, window in windows.items()}, plan.nbytes


def common_multiple(shares: Sequence[Fraction]) -> Fraction:
    return Fraction(math.lcm(*(s.numerator for s in shares)), math.gcd(*(s.denominator for s in shares)) or 1)
