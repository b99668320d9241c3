"""Stops a trace before code of the user's that is not followed can have an effect, which it would have only once."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from typing import Any

from cinn.tracer.capture import outsiders
from cinn.tracer.capture.objects import can_proxy
from cinn.tracer.capture.ownership import is_users, is_users_function
from cinn.tracer.core.frames import current_frame, refuse
from cinn.tracer.core.operands import is_array

_NAMES = {"random", "rvs", "print", "open", "input", "load", "loadtxt", "save", "savetxt"}
_DATA = (type(None), int, float, complex, str, bytes, range, slice, list, tuple, dict, set, frozenset, type)


def restore_profiler(profiler: Any) -> None:
    """Puts back what `sys.getprofile` gave, which for `cProfile` is no function."""
    sys.setprofile(profiler if callable(profiler) else None)
    if profiler is not None and not callable(profiler):
        profiler.enable()


class Tripwire:
    def __init__(self) -> None:
        self._codes: set[types.CodeType] = set()
        self._before: list[Any] = []

    def watch(self, code: types.CodeType, names: Iterable[str], things: Iterable[Any]) -> None:
        """For a function that uses these names, and these things from its globals, closure and defaults."""
        if _NAMES.isdisjoint(names) and not any(map(_is_outside, things)):
            return
        self._codes.add(code)
        if not self._before:
            self._before.append(sys.getprofile())
            sys.setprofile(self._hear)

    def _hear(self, frame: types.FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code in self._codes and type(frame.f_globals) is dict and current_frame.get():
            refuse(f"`{frame.f_code.co_qualname}` cannot be followed, and may use what must be read on each call.")

    def close(self) -> None:
        if self._before:
            restore_profiler(self._before.pop())


def _is_outside(thing: Any) -> bool:
    if isinstance(thing, types.ModuleType):
        return not is_users(thing.__name__, getattr(thing, "__file__", None)) and not outsiders.is_pure(thing.__name__)
    if isinstance(thing, _DATA) or is_array(thing) or can_proxy(type(thing)) or outsiders.is_value(thing):
        return False
    if type(thing) is types.FunctionType and is_users_function(thing):
        return False
    home = str(getattr(thing, "__module__", None) or type(thing).__module__)
    return not outsiders.is_pure(home) or not callable(thing)
