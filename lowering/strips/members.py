"""The steps that strips are made of, and where in its buffers each part of such a step may go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, Self, TypeVar

import numpy as np

from cinn.lowering.ir.program import Buffer, Instruction, Pointer
from cinn.lowering.strips.footprint import Footprint, hull

_MAX_BLOCKS = 4096


@dataclass(eq=False, kw_only=True)
class Divisible:
    """A step that can run any range of its units.

    `footprint(n, block)` bounds the bytes that each `block` units touch through argument `n`: from where, and up to
    where, counted from that pointer. It gives None if there is no telling.
    """

    arguments: tuple[Pointer, ...]
    written: tuple[bool, ...]
    units: int
    unit_cost: float
    footprint: Callable[[int, int], Footprint | None]
    share: Fraction  # of the whole, that each unit but perhaps the last one is
    overwrites: bool = False
    grain: int = 1  # a call on fewer units than this is inefficient
    by_rows: Self | None = None  # the same work and the same bits, in units that suit strips better
    origin: Instruction | None = None  # what it does all or part of
    ordered: bool = False

    @property
    def reads(self) -> list[Buffer]:
        return [pointer.buffer for pointer, written in zip(self.arguments, self.written) if not written]

    @property
    def writes(self) -> list[Buffer]:
        return [pointer.buffer for pointer, written in zip(self.arguments, self.written) if written]


D = TypeVar("D", bound=Divisible)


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


class Member(Generic[D]):
    """A step as strips see it: in blocks of units, few enough that each can be given its own bounds."""

    def __init__(self, original: D, reaches: dict[object, Reach | None]) -> None:
        """`reaches` is a memo that members share, since a long program launches the same few kernels again."""
        self.step: D = original.by_rows or original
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
