"""What the earlier traces of a function have shown, which decides what the next one leaves open."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

_MOST_KEYS = 100_000


class Experience:
    def __init__(self) -> None:
        self.traces = 0
        self.needs_tracers = False  # as in `Trace`
        self.logs: frozenset[str] = frozenset()  # the lists that have grown, by their descriptions
        self._seen: dict[Hashable, tuple[Any, ...]] = {}
        self._fixed: set[Hashable] = set()

    def varies(self, key: Hashable, value: Any) -> bool:
        """Notes a value. It varies once it is the third, or an integer next to the first."""
        seen = self._seen.get(key, ())
        if value not in seen and len(seen) < 3 and len(self._seen) < _MOST_KEYS:
            seen = self._seen[key] = (*seen, value)
        return len(seen) > 2 or (len(seen) == 2 and type(value) is int and abs(seen[0] - seen[1]) == 1)

    def fix(self, sizes: Iterable[tuple[Hashable, int]]) -> None:
        """Notes keys, with their values, that were of no use as symbols. At 0 or 1, that says nothing of others."""
        self._fixed.update(key if value > 1 else (key, value) for key, value in sizes)

    def is_fixed(self, key: Hashable, value: int) -> bool:
        return key in self._fixed or (key, value) in self._fixed
