"""Finds the line of the user's program that is running."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from cinn.prim.errors import CinnError, Location
from cinn.prim.ir import current_location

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
def _passed_over(file: str) -> bool:
    return file.startswith(_PASSED_OVER) or os.path.dirname(file) == os.path.dirname(functools.__file__)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def user_location() -> Location | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _passed_over(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Location(frame.f_code.co_filename, frame.f_lineno)


def failing_line(error: BaseException) -> Location | None:
    """The user's last line on the way to an exception."""
    places = [Location(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((place for place in reversed(places) if not _passed_over(place.file)), None)


def located(function: F) -> F:
    """Gives the nodes that `function` makes, and the errors of ours that it raises, the line of its caller."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        location = user_location()
        token = current_location.set(location)
        try:
            return function(*args, **kwargs)
        except CinnError as error:
            error.location = error.location or location
            raise
        finally:
            current_location.reset(token)

    return call  # type: ignore[return-value]
