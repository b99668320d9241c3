"""Looking at values while a compiled function runs, as in `jax.debug`."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

from cinn._private.nans import find_nan
from cinn.prim.base.errors import DTypeError
from cinn.tracer.capture import callbacks as _traced
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import user_location

__all__ = ["callback", "find_nan", "print"]


def callback(callback: Callable[..., Any], /, *args: Any, ordered: bool = False, **kwargs: Any) -> None:
    """Calls `callback` with NumPy arrays in place of the traced ones. Calls always come in the program's order."""
    if not callable(callback):
        raise DTypeError(f"A function is needed here, not {type(callback).__name__}.", user_location())
    if current_frame.get() is None:
        callback(*args, **kwargs)
    else:
        _traced.callback(callback, args, kwargs)


def print(fmt: str, /, *args: Any, ordered: bool = False, **kwargs: Any) -> None:
    """Prints `fmt.format(*args, **kwargs)`, with the values that the arguments have when the program runs."""
    if not isinstance(fmt, str):
        advice = 'Write cinn.debug.print("{}", x).'
        raise DTypeError(f"`debug.print` needs a format string, not {type(fmt).__name__}.", user_location(), advice)
    callback(_print, fmt, *args, **kwargs)


def _print(fmt: str, /, *args: Any, **kwargs: Any) -> None:
    builtins.print(fmt.format(*args, **kwargs))


def __dir__() -> list[str]:
    return __all__
