"""What the earlier traces of a function have shown, which decides what the next one leaves open."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from cinn.prim.base.errors import UnsupportedError
from cinn.tracer.core.bailing import ListOverflow, Statement

_MOST_KEYS = 100_000
_LIST_GROWTH = 8


class Experience:
    def __init__(self) -> None:
        self.traces = 0
        self.has_staged = False  # whether any has compiled one of Python's loops or branches
        self.needs_tracers = False  # as in `Trace`
        self.logs: frozenset[str] = frozenset()  # the lists that have grown, by their descriptions
        self.unstaged: dict[Statement, str] = {}  # the loops and branches to leave to Python, with the reasons
        self.is_unstaged: str | None = None  # why all of them are
        self.list_rows = 0  # that the buffer of a list must have
        self._seen: dict[Hashable, tuple[Any, ...]] = {}
        self._fixed: set[Hashable] = set()

    def learn_from(self, error: BaseException) -> bool:
        """For an error of compiled code. Says whether a new trace will do better."""
        if isinstance(error, ListOverflow):
            self.list_rows = max(self.list_rows, _LIST_GROWTH * error.rows)
            return True
        if type(error) is UnsupportedError and self.has_staged and not self.is_unstaged:
            self.is_unstaged = f"Compiled, a call met a case for Python: {error.problem} ({error.location})"
            return True
        return False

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
