"""Finds the line of the user's program that is running."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, Protocol, TypeVar

import numpy as np

from cinn.prim.base.errors import CinnError, ConcretizationError, Location, UnsupportedError
from cinn.prim.core.ir import Node, current_effects, current_location

F = TypeVar("F", bound=Callable[..., Any])

_HOME = os.path.dirname(sys.modules["cinn"].__file__ or "")
_ROOTS = [_HOME, *(os.path.join(_HOME, part) for part in ("prim", "tracer", "lowering"))]
_ROOTS += [os.path.join(os.path.dirname(_HOME), part) for part in ("prim", "tracer", "lowering")]
_OURS = ("<cinn ", *(os.path.join(path, "") for root in _ROOTS for path in (root, os.path.realpath(root))))
_PASSED_OVER = (
    *_OURS,
    *(os.path.join(os.path.dirname(np.__path__[0]), name, "") for name in ("numpy", "scipy", "optree", "cupy", "jax")),
    "<frozen ",
)


@functools.lru_cache(4096)
def is_passed_over(file: str) -> bool:
    return file.startswith(_PASSED_OVER) or os.path.dirname(file) == os.path.dirname(functools.__file__)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


_shared_location = functools.lru_cache(4096)(Location)


def user_location() -> Location | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_passed_over(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and _shared_location(frame.f_code.co_filename, frame.f_lineno)


def failing_line(error: BaseException) -> Location | None:
    """The user's last line on the way to an exception."""
    places = [Location(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((place for place in reversed(places) if not is_passed_over(place.file)), None)


class Observer(Protocol):
    """Hears of what a `try` statement in the traced code could be misled by."""

    def refused(self, error: CinnError) -> None: ...
    def recorded(self, effects: list[Node], start: int) -> None: ...


current_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def noted(error: CinnError) -> CinnError:
    """`error`, which is about to be raised. If it is a refusal, the traced code cannot make it go away."""
    if isinstance(error, ConcretizationError | UnsupportedError) and (observer := current_observer.get()):
        observer.refused(error)
    return error


def located(function: F) -> F:
    """Gives the nodes that `function` makes, and the errors of ours that it raises, the line of its caller."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        location = user_location()
        token = current_location.set(location)
        effects = current_effects.get()
        count = len(effects or ())
        try:
            result = function(*args, **kwargs)
            if effects and len(effects) > count and (observer := current_observer.get()):
                observer.recorded(effects, count)
            return result
        except CinnError as error:
            noted(error).location = error.location or location
            raise
        finally:
            current_location.reset(token)

    return call  # type: ignore[return-value]
