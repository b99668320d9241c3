"""Guards, by content, the state behind code that cannot be followed and so reads real arrays."""

from __future__ import annotations

import array
import contextlib
import copy
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from cinn.tracer.capture.objects import attribute_of
from cinn.tracer.capture.ownership import is_users, is_users_function
from cinn.tracer.scalars import equality
from cinn.tracer.script import Script


def _snapshot(thing: Any) -> Any:
    if type(thing) in (list, tuple):
        return type(thing)(map(_snapshot, thing))
    if type(thing) is dict:
        return {key: _snapshot(item) for key, item in thing.items()}
    return copy.copy(thing) if isinstance(thing, np.ndarray | set) else thing


class Watcher:
    def __init__(self, script: Script) -> None:
        self.script = script
        self._seen: set[Any] = set()

    def _content(self, source: str, thing: Any, about: str) -> None:
        self.script.require(equality(source, _snapshot(thing), self.script.pin), about)

    def library_object(self, thing: Any, source: str, about: str) -> None:
        """Such as a data frame, a sparse matrix, an interpolator or a vectorised function."""
        if isinstance(thing, type | types.FunctionType | types.ModuleType):
            return
        if hasattr(type(thing), "__array__") or isinstance(thing, array.array | memoryview):
            self._content(self.script.let(f"{self.script.pin(np.asarray)}({source})"), np.asarray(thing), about)
        elif isinstance(thing, Mapping):
            self._content(self.script.let(f"dict({source})"), dict(thing), about)
        elif type(thing).__module__.partition(".")[0] in ("numpy", "scipy", "sklearn"):
            for name, item in list(getattr(thing, "__dict__", {}).items()):
                if not name.startswith("__") and (isinstance(item, np.ndarray) or type(item) in (int, float)):
                    self._content(attribute_of(source, name), item, about)
                self._function(item)

    def methods(self, cls: type) -> None:
        """For a class whose methods may run as they are."""
        for base in cls.__mro__:
            if base not in self._seen and is_users(base.__module__):
                self._seen.add(base)
                for member in list(vars(base).values()):
                    self._function(member.fget if isinstance(member, property) else getattr(member, "__func__", member))

    def _function(self, function: Any) -> None:
        if type(function) is not types.FunctionType or function in self._seen:
            return
        self._seen.add(function)
        space, codes = function.__globals__, [function.__code__]
        if type(space) is not dict or not is_users_function(function):
            return
        found = {}
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                found[f"{self.script.pin(cell)}.cell_contents"] = cell.cell_contents
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            found |= {f"{self.script.pin(space)}[{name!r}]": space[name] for name in code.co_names if name in space}
        for source, item in found.items():
            self._content(source, item, f"something that `{function.__qualname__}` reads")
            self._function(item)
