"""Gives a program with many results the earlier ones again, once nothing refers to them or to their memory.

CuPy takes 2 µs to make an array, which for an optimiser's hundreds of results is longer than its kernels take. Using
them again also holds a training loop to two sets of addresses, and so to two graphs, whatever else uses the pool.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from cinn.lowering.cuda.runtime import device
from cinn.lowering.ir.program import Buffer

_FEWEST_RESULTS = 16
_FEWEST_REPLAYED_RESULTS = 4
MOST_BYTES = 1 << 30  # that all programs keep together, unless a sixteenth of the device's memory is less

_keeping: weakref.WeakKeyDictionary[Recycler, int] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class _Generation:
    """One array for each result. Whatever shares an array's memory refers to the array, its pointer or its block."""

    def __init__(self, outputs: Sequence[Buffer]) -> None:
        self._outputs, self.addresses = outputs, [0] * len(outputs)
        self._arrays: list[Any] = [None] * len(outputs)
        self._memory: list[Any] = [None] * 2 * len(outputs)
        for number in range(len(outputs)):
            self._renew(number)
        self._unused = self._marks()

    def _marks(self) -> list[list[Any]]:
        """Lists that show each use of an array, and each change to it that would outlast the use."""
        arrays, counts = self._arrays, list(map(sys.getrefcount, self._memory))
        return [
            list(map(sys.getrefcount, arrays)),
            list(map(weakref.getweakrefcount, arrays)),
            [array.shape for array in arrays],
            counts[::2],
            counts[1::2],
        ]

    def is_mostly_unused(self) -> bool:
        counts = map(sys.getrefcount, self._arrays)
        return 2 * list(counts).count(self._unused[0][0]) > len(self._arrays)

    def take(self) -> tuple[Any, ...]:
        """An array that is still in use is left to its users."""
        if (marks := self._marks()) != self._unused:
            for number, (now, unused) in enumerate(zip(zip(*marks), zip(*self._unused))):
                if now != unused:
                    self._renew(number)
        return tuple(self._arrays)

    def _renew(self, number: int) -> None:
        array = device.cupy().ndarray(self._outputs[number].shape, self._outputs[number].dtype)
        # The array is replaced last. If Ctrl-C comes first, the old one stays and is still taken to be in use.
        self._memory[2 * number : 2 * number + 2], self.addresses[number] = (array.data, array.data.mem), array.data.ptr
        self._arrays[number] = array


class Recycler:
    def __init__(self, outputs: Sequence[Buffer], limit: int) -> None:
        self._outputs, self._limit = outputs, limit
        self._generations: list[_Generation] = []  # the latest first
        self._owner: Hashable = None

    def results(self, owner: Hashable) -> tuple[tuple[Any, ...], list[int]]:
        """The arrays and their addresses. Memory is used again only for the same `owner`: a stream and an allocator."""
        generations = self._generations if owner == self._owner else []
        if not generations or not generations[0].is_mostly_unused():
            if len(generations) < 2:
                self._make_room()
                generations = [*generations, _Generation(self._outputs)]
            generations = generations[::-1]
            self._generations, self._owner = generations, owner
        return generations[0].take(), generations[0].addresses

    def _make_room(self) -> None:
        with _lock:
            _keeping.pop(self, None)
            _keeping[self] = kept_bytes(self._outputs)
            while sum(_keeping.values()) > self._limit:
                _forget(next(iter(_keeping)))


def kept_bytes(outputs: Sequence[Buffer]) -> int:
    return 2 * sum(buffer.nbytes for buffer in outputs)


def recycler(outputs: Sequence[Buffer], device_bytes: int, replays: bool) -> Recycler | None:
    """One for these results, unless they are too few to gain or too large to keep."""
    limit, fewest = min(MOST_BYTES, device_bytes // 16), _FEWEST_REPLAYED_RESULTS if replays else _FEWEST_RESULTS
    return Recycler(outputs, limit) if len(outputs) >= fewest and kept_bytes(outputs) <= limit else None


def release() -> bool:
    """Lets the pool have every kept array that is not in use. False if none was kept."""
    with _lock:
        keeping = list(_keeping)
        for each in keeping:
            _forget(each)
    return bool(keeping)


def _forget(each: Recycler) -> None:
    del _keeping[each]
    each._generations = []
