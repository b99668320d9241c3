"""The choices that differ between attempts at one trace."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NoReturn

from cinn.tracer.capture import overlaps
from cinn.tracer.core.bailing import Statement


@dataclasses.dataclass(frozen=True)
class Strategy:
    """What earlier attempts at a trace have shown to be needed. Each of these has a cost, and so is off at first."""

    # An array or container that is reached by two routes is one thing in the trace too. That matters only if it is
    # changed or compared with `is`, and takes a guard that would otherwise make needless retraces.
    shared: bool = False
    # The methods of named tuples are followed. That takes a subclass, whose trees differ from those made outside.
    follows_tuples: bool = False
    # Arrays that overlap, and of which one is written to, are views of a span. They are found by their placements.
    spans: Mapping[Any, overlaps.Span] = dataclasses.field(default_factory=dict)
    # These lists, by their descriptions, are taken to be only appended to. If that is wrong, it costs an attempt.
    logs: frozenset[str] = frozenset()
    # A comparison of Python numbers gives a real bool, for code that tests with `is True`. Its outcome is guarded.
    real_bools: bool = False
    # Numbers, by their ids, that the code tests for with `is`. An argument that is one of them is not traced.
    sentinels: frozenset[int] = frozenset()
    # The call runs as compiled stages with Python between them.
    in_stages: bool = False
    # These sizes, by their keys and values, stay plain ints although they keep changing.
    fixed: frozenset[tuple[Hashable, int]] = frozenset()
    # A slice of such a size has one formula for its length. Without this it guards that it fits, and is simpler.
    clamps: bool = True
    # These loops and branches are left to Python, each with the reason.
    unstaged: Mapping[Statement, str] = dataclasses.field(default_factory=dict)
    # All of them are, for this reason.
    unrolls: str | None = None


class Abandoned(BaseException):
    """This attempt at a trace cannot go on. The user's `except Exception` is not meant for that."""


class Retry(Abandoned):
    """The function has to be traced again, with these changes to the strategy."""

    def __init__(self, strategy: Strategy, **changes: Any) -> None:
        self.strategy = dataclasses.replace(strategy, **changes)


def unstage(strategy: Strategy, statements: Iterable[Statement], why: str) -> NoReturn:
    raise Retry(strategy, unstaged={**dict.fromkeys(statements, why), **strategy.unstaged})
