"""Tries to compile a statement, again if one of its lists must first become arrays, and notes why if it cannot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cinn.tracer.capture.current import active_reader
from cinn.tracer.core.bailing import Fallback, Statement
from cinn.tracer.core.frames import active_frame
from cinn.tracer.flow.lists import GrownList
from cinn.tracer.flow.regions import Mismatch, NeedsBuffer, Region, Unstageable

T = TypeVar("T")
UNKNOWN_STEPS = 1 << 12  # a guess, for the lists that such a loop fills
_MOST_LISTS, _MOST_FAILURES = 32, 3


class Declined(Exception):
    """The statement could be compiled, but Python had better run it, or at least its first `steps`."""

    def __init__(self, steps: int) -> None:
        self.steps = steps


class Unsettled(Unstageable):
    """The types that a loop carries change. They may have settled after a step."""


class _Again(Exception):
    pass


def attempted(statement: Statement, roots: Sequence[Any], work: Callable[[Region], T], steps: int = 1) -> T:
    """What `work` gives. Unless it returns, all is as it was."""
    lists: list[GrownList] = []
    region = Region(statement, roots, steps)
    _check_may_try(region)
    try:
        for _ in range(_MOST_LISTS):
            region = Region(statement, roots, steps)
            try:
                with region:
                    result = work(region)
            except _Again:
                region.discard()
            except NeedsBuffer as need:
                region.discard()
                need.count *= steps
                if region.parent and region.parent.journal.has(need.real):
                    raise
                lists.append(grown := _buffered(need, region))
                grown.take_over(region)
            else:
                break
        else:
            region.refuse("It changes too many lists.")
    except BaseException as error:
        region.discard()
        for grown in lists:
            grown.give_back(region)
        if isinstance(error, Mismatch):
            raise Unsettled.of(statement, str(error)) from None
        raise
    region.keep()
    for grown in lists:
        grown.settle(region)
    return result


def _buffered(need: NeedsBuffer, region: Region) -> GrownList:
    if not region.journal.has(need.real):
        raise Mismatch("It assigns to a list of its own at an index that is known only at run time.")
    return GrownList(need, region)


def _check_may_try(region: Region) -> None:
    flow, statement = region.trace.flow, region.statement
    if why := flow.is_off or active_reader().strategy.unstaged.get(statement):
        region.refuse(why)
    if region.trace.outside.is_due:
        region.refuse("Python is about to take over the call.")
    if not region.parent and flow.failures[statement] >= _MOST_FAILURES and statement in flow.unstaged:
        region.refuse(flow.unstaged[statement].why)


def note_fallback(statement: Statement, error: Unstageable, how: str) -> None:
    flow = active_frame().trace.flow
    flow.failures[statement] += not active_frame().region
    flow.unstaged[statement] = Fallback(statement.location, how, error.why)


def make_room(region: Region, appended: Counter[Any], is_bound: bool) -> None:
    """For the lists that the statement appends to. If its counts are no true bound, a run may find a list too short."""
    is_short = False
    for grown, count in appended.items():
        if not region.is_outer(grown.storages[0]):
            continue
        region.trace.flow.may_bail |= not is_bound
        if region.parent and region.parent.is_outer(grown.storages[0]):
            assert region.parent.running is not None
            region.parent.running.appended[grown] += count
        elif grown.reserve(grown.most + count):
            is_short = True
        else:
            region.trace.flow.may_bail |= grown.most + count > grown.rows
    if is_short:
        raise _Again
    for grown, count in appended.items():
        grown.most += count * (not region.parent or not region.parent.is_outer(grown.storages[0]))
