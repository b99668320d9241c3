"""Addresses as offsets from a few bases, which are all that changes from call to call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Place:
    """`offset` bytes from the base of that number. Without a base, the offset is the whole word."""

    base: int | None
    offset: int = 0

    def __add__(self, offset: int) -> Place:
        return Place(self.base, self.offset + offset)

    def within(self, bases: Sequence[Place]) -> Place:
        """This place, where each of its own bases is a place in turn."""
        return self if self.base is None else bases[self.base] + self.offset


class AddressTable:
    """The words that some commands take. `rows` has those of each command, and `bind` fills them in."""

    def __init__(self, places: Sequence[Sequence[Place]]) -> None:
        every = [place for row in places for place in row]
        self._bases = np.array([-1 if place.base is None else place.base for place in every], np.intp)
        self._offsets = np.array([place.offset for place in every], np.int64)
        self._words = np.zeros_like(self._offsets)
        self._bound: Sequence[int] | None = None
        self.rows = np.split(self._words, np.cumsum([len(row) for row in places], dtype=int))[:-1]

    def bind(self, bases: Sequence[int]) -> None:
        """`bases` must not change afterwards."""
        if bases != self._bound:
            self._bound = None  # It stays unknown if this is interrupted.
            np.add(np.array([*bases, 0], np.int64)[self._bases], self._offsets, out=self._words)
            self._bound = bases
