"""The reader of the trace that is running."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from cinn.tracer.core.following import follower

if TYPE_CHECKING:
    from cinn.tracer.capture.reader import Reader


def active_reader() -> Reader:
    return cast("Reader", follower())
