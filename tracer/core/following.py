"""Lets any layer call the user's functions in a trace, with no need to know how `capture` follows them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from cinn.tracer.core.frames import active_frame


class Change(NamedTuple):
    thing: Any
    about: str | None  # for a message; None if the change is one that a program cannot see
    undo: Callable[[], None]


class Changes(Protocol):
    """`capture.journal.Journal` provides this."""

    @property
    def has_iterators(self) -> bool: ...

    def changes(self) -> list[Change]: ...

    def reachable(self, root: Any, through_code: bool) -> list[Any]: ...

    def close(self) -> None: ...


class Follower(Protocol):
    """`capture.reader.Reader` provides this."""

    helpers: Any  # the module `flow.helpers`

    def callable(self, function: Any) -> Any:
        """The version of `function` to call in the trace."""

    def journal(self, *roots: Any) -> Changes:
        """Begins to watch the Python state that a call with these functions and arguments can reach."""

    def real_globals(self, names: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The module's own, if these are the globals of a function that is followed."""

    def adopt(self, tree: Any) -> Any:
        """A tree that has just been built, with stand-ins for the instances of the user's classes in it."""

    def is_from_outside(self, thing: Any) -> bool:
        """Whether the trace has read this very object from outside."""

    def note_identities(self) -> None:
        """Notes that the trace depends on which of the things from outside are one and the same."""

    def needs_real_bool(self) -> bool:
        """Notes that a comparison of Python numbers is being traced, and says whether it must give a real bool."""


current_follower: ContextVar[Follower] = ContextVar("follower")  # The driver sets it for each attempt at a trace.


def follower() -> Follower:
    active_frame()
    return current_follower.get()


def followed(function: Any) -> Any:
    """The version of `function` to call in the trace, whose reads from outside are guarded."""
    return follower().callable(function)
