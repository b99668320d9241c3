"""Deals a program's steps out to a few streams, so that independent ones may run at once."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

MAX_STREAMS = 4
COMMUNICATION = MAX_STREAMS  # One more stream, so that no kernel queues up behind a wait for other ranks.


class Assignment(NamedTuple):
    """Each step's stream, where 0 is the caller's, and the steps on other streams that it must first wait for."""

    streams: list[int]
    waits: list[list[int]]


def assign(after: Sequence[set[int]], on_caller: Container[int], transfers: Container[int] = ()) -> Assignment:
    """`after` says what each step depends on. The steps in `on_caller` stay on the caller's stream."""
    plan = Assignment([], [])
    last = [-1] * (MAX_STREAMS + 1)
    awaited = [[-1] * len(last) for _ in last]  # the latest step of each stream that each stream has waited for
    for number, earlier in enumerate(after):
        # Following a dependency on its own stream needs no event. Failing that, take the stream idle for longest.
        continued = [stream for stream, step in enumerate(last[:MAX_STREAMS]) if step in earlier]
        stream = 0 if number in on_caller else continued[0] if continued else last.index(min(last[:MAX_STREAMS]))
        stream = COMMUNICATION if number in transfers else stream
        waits = []
        for step in sorted(earlier, reverse=True):
            other = plan.streams[step]
            if other != stream and step > awaited[stream][other]:
                awaited[stream][other] = step
                waits.append(step)
        last[stream] = number
        plan.streams.append(stream)
        plan.waits.append(waits)
    return plan
