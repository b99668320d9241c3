"""Passes arrays whose addresses keep changing through fixed places, so that a graph need not change with them.

Each batch of a data set has an address of its own, and one copy costs less than capturing cuBLAS again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cinn.lowering.cuda.runtime import device
from cinn.lowering.memory.workspace import ALIGNMENT

MOST_BYTES = 64 << 20
_REMEMBERED_CALLS = 16
_FEW_ADDRESSES = 3  # Graphs can be kept for every mix of cycles this short.


class HostRegion(NamedTuple):
    """The memory at a base, which is either only read or wholly written."""

    nbytes: int
    written: bool


class Staging:
    """A place for each region, by the number of its base, in a block of `nbytes`."""

    def __init__(self, regions: Mapping[int, HostRegion]) -> None:
        self.regions, self.nbytes = regions, 0
        self._offsets: dict[int, int] = {}
        for base, region in regions.items():
            self._offsets[base] = self.nbytes
            self.nbytes += -(-region.nbytes // ALIGNMENT) * ALIGNMENT

    def copy_in(self, bases: Sequence[int], block: int, stream: Any) -> list[int]:
        """Gives the bases with those places in them."""
        staged = list(bases)
        for base, (nbytes, written) in self.regions.items():
            staged[base] = block + self._offsets[base]
            if not written:
                device.copy_bytes(staged[base], bases[base], nbytes, stream)
        return staged

    def copy_out(self, bases: Sequence[int], block: int, stream: Any) -> None:
        for base, (nbytes, written) in self.regions.items():
            if written:
                device.copy_bytes(bases[base], block + self._offsets[base], nbytes, stream)


class History:
    """The bases of the latest calls, which tell which of the `regions` are worth staging."""

    def __init__(self, regions: Mapping[int, HostRegion]) -> None:
        self._regions = regions
        self.calls: deque[Sequence[int]] = deque(maxlen=_REMEMBERED_CALLS)

    def staging(self, costly: Iterable[int]) -> Staging:
        moving = [b for b in costly if b in self._regions and len({bases[b] for bases in self.calls}) > _FEW_ADDRESSES]
        chosen, room = {}, MOST_BYTES
        for base in sorted(moving, key=lambda base: (self._regions[base].nbytes, base)):
            if (room := room - self._regions[base].nbytes) >= 0:
                chosen[base] = self._regions[base]
        return Staging(chosen)
