"""Guards, by content, what the user's own code reads where it is not followed, as in a method of an enum."""

from __future__ import annotations

import collections
import contextlib
import enum
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from cinn.tracer.capture.objects import ABSENT, attribute_names, attribute_of, can_proxy
from cinn.tracer.capture.ownership import is_users, is_users_function
from cinn.tracer.capture.tripwire import Tripwire
from cinn.tracer.core.frames import Trace, refuse
from cinn.tracer.core.scalars import equality, identical
from cinn.tracer.syntax.sources import nested_codes

_DEPTH = 6
_SIMPLE = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype, enum.Enum)
_CONTAINERS = (list, tuple, set, frozenset, bytearray, collections.deque)
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__"}


class _Same:
    """Equal only to another that holds the very same object."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing


def _state(thing: Any, snapshot: bool = False, depth: int = _DEPTH, seen: set[int] | None = None) -> Any:
    """What `thing` holds, in a form for `identical`. A `snapshot` does not change with it."""
    if isinstance(thing, _SIMPLE):
        return thing
    if type(thing) is np.ndarray:
        return thing.copy() if snapshot else thing
    seen = set() if seen is None else seen
    is_open = isinstance(thing, (dict, *_CONTAINERS)) or can_proxy(type(thing))
    if not is_open or not depth or (id(thing) in seen and not isinstance(thing, tuple)):
        return _Same(thing)
    seen.add(id(thing))
    items = thing.items() if isinstance(thing, dict) else thing if isinstance(thing, _CONTAINERS) else ()
    attributes = ((name, getattr(thing, name, None)) for name in attribute_names(thing))
    return [type(thing), *(_state(part, snapshot, depth - 1, seen) for part in (*items, *attributes))]


def _holds(thing: Any, snapshot: Any) -> bool:
    return identical(_state(thing), snapshot)


class Watcher:
    def __init__(self, trace: Trace) -> None:
        self.script, self.tripwire = trace.script, Tripwire() if trace.history else None
        self._codes: list[types.CodeType] = []
        self._functions: set[types.FunctionType] = set()
        self._classes: dict[type, dict[str, Any]] = {}  # with the snapshot of each attribute that is data
        self._members: dict[type, dict[str, Any]] = {}  # what each class, or a base of one, held at first

    def content(self, source: str, thing: Any, about: str) -> None:
        self._require(source, _state(thing, True), about)

    def _require(self, source: str, snapshot: Any, about: str) -> None:
        pin = self.script.pin
        if isinstance(snapshot, _Same):
            self.script.require(f"{source} is {pin(snapshot.thing)}", about)
        elif isinstance(snapshot, list):
            self.script.require(f"{pin(_holds)}({source}, {pin(snapshot)})", about)
        else:
            self.script.require(equality(source, snapshot, pin), about)

    def _code_of(self, thing: Any) -> None:
        self.function(thing)
        self.whole_class(thing if isinstance(thing, type) else type(thing))

    def whole_class(self, cls: type) -> None:
        """For a class that the traced code holds as it is, so that its methods and attributes are not followed."""
        if cls in self._classes or not is_users(cls.__module__):
            return
        data = self._classes[cls] = {}
        for case in cls if issubclass(cls, enum.Enum) else ():
            if not isinstance(case.value, _SIMPLE):
                self.content(f"{self.script.pin(case)}.value", case.value, f"`{case}`")
        for base in reversed(cls.__mro__):
            if not is_users(base.__module__):
                continue
            for name, member in self._members.setdefault(base, dict(vars(base))).items():
                self.function(member.fget if isinstance(member, property) else getattr(member, "__func__", member))
                if not name.startswith("__") and not name.endswith("_") and not issubclass(cls, enum.Enum):
                    if not hasattr(type(member), "__get__") or type(member) is types.FunctionType:
                        data[name] = _state(member, True)
                    self.whole_class(member if isinstance(member, type) else type(member))

    def function(self, function: Any) -> None:
        if type(function) is not types.FunctionType or function in self._functions:
            return
        self._functions.add(function)
        space = function.__globals__
        if type(space) is not dict or not is_users_function(function):
            return
        self._codes.append(function.__code__)
        found = {}
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                found[f"{self.script.pin(cell)}.cell_contents"] = cell.cell_contents
        for slot in ("__defaults__", "__kwdefaults__"):
            found |= {f"{self.script.pin(function)}.{slot}": getattr(function, slot)} if getattr(function, slot) else {}
        names = sorted({name for code in nested_codes(function.__code__) for name in code.co_names})
        spaces = [space, *(vars(x) for x in found.values() if _is_users_module(x))]
        for each in spaces:
            for name in filter(each.__contains__, names):
                item = found[f"{self.script.pin(each)}[{name!r}]"] = each[name]
                if _is_users_module(item) and all(vars(item) is not other for other in spaces):
                    spaces.append(vars(item))
        if self.tripwire:
            self.tripwire.watch(function.__code__, names, found.values())
        for source, item in found.items():
            self.content(source, item, f"something that `{function.__qualname__}` reads")
            self._code_of(item)

    def undo_assignments(self) -> None:
        """Refuses an assignment to a class, which may have left a tracer there."""
        assigned = []
        for cls, before in self._members.items():
            for name in [name for name in {*before, *vars(cls)} if not name.endswith("__")]:
                if vars(cls).get(name, ABSENT) is not before.get(name, ABSENT):
                    assigned.append(f"{cls.__name__}.{name}")
                    type.__setattr__(cls, name, before[name]) if name in before else type.__delattr__(cls, name)
        if assigned:
            refuse_assignment(min(assigned))

    def close(self, followed: Iterable[types.CodeType]) -> None:
        """Guards those attributes of the classes that some code names."""
        codes = [code for top in (*followed, *self._codes) for code in nested_codes(top)] if self._classes else []
        names = {name for code in codes for name in code.co_names}
        for cls, data in self._classes.items():
            for name, snapshot in data.items():
                if name in names or not names.isdisjoint(_ANY_ATTRIBUTE):
                    self._require(attribute_of(self.script.pin(cls), name), snapshot, f"`{cls.__name__}.{name}`")


def _is_users_module(thing: Any) -> bool:
    return type(thing) is types.ModuleType and is_users(thing.__name__, getattr(thing, "__file__", None))


def refuse_assignment(name: str) -> None:
    problem = f"The traced function assigns to `{name}`, which a compiled call would not do again."
    refuse(problem, "Return the value, or keep it in an attribute of an argument.")
