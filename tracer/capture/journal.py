"""Finds out what a function that is traced inside another has changed in containers, objects and closure variables.

Python tells nobody when a list grows, so the journal notes what each thing in the function's reach holds, and compares.
"""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

from cinn.tracer.capture import objects
from cinn.tracer.capture.functions import EMPTY, Globals, held_by
from cinn.tracer.capture.logs import Log
from cinn.tracer.core.following import Change
from cinn.tracer.core.interfaces import Varying, is_opaque
from cinn.tracer.core.locations import is_ours
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.syntax.sources import nested_codes

_INERT = {type(None), bool, int, float, complex, str, bytes, range, slice, type}
_CONTAINERS = (list, dict, set, collections.deque, bytearray)
_Part = tuple[Any, str]  # a thing, and what a message calls it


class Holder:
    """A variable, an attribute, or an item of a list or a dict. One that is not there holds EMPTY."""

    def __init__(self, thing: Any, key: Any = None, about: str = "a variable") -> None:
        self.thing, self.key, self.about = thing, key, about

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Holder) and other.thing is self.thing and other.key == self.key

    def __hash__(self) -> int:
        return hash((id(self.thing), self.key))

    def get(self) -> Any:
        thing, key = self.thing, self.key
        if type(thing) is CellType:
            return held_by(thing)
        if _is_proxy(thing):
            return EMPTY if (item := objects.stored(thing, key)) is objects.ABSENT else item
        return dict.get(thing, key, EMPTY) if isinstance(thing, dict) else thing[key]

    def set(self, item: Any) -> None:
        if type(self.thing) is CellType:
            _restore(self.thing, [item])
            return
        items = objects.held(self.thing) if _is_proxy(self.thing) else self.thing
        if item is EMPTY:
            items.pop(self.key, None)
        else:
            items[self.key] = item


class Journal:
    def __init__(self, journals: list[Journal]) -> None:
        """While it is open it is among the `journals`, which hear of each thing that the trace reads from outside."""
        self._journals = journals
        self._before: dict[int, tuple[Any, str, list[Any]]] = {}
        journals.append(self)

    def close(self) -> None:
        self._journals.remove(self)

    def note(self, roots: Iterable[_Part]) -> None:
        for thing, about in _reach(roots, True):
            if id(thing) not in self._before and (state := _state(thing)) is not None:
                self._before[id(thing)] = thing, about, state

    @property
    def has_iterators(self) -> bool:
        return any(_is_iterator(thing) for thing, _, _ in self._before.values())

    def changes(self) -> list[Change]:
        found = []
        for thing, about, before in self._before.values():
            now = _state(thing)
            if now is not None and not _is_same(thing, before, now):
                what = _changed_attributes(thing, before, now) if _is_proxy(thing) else about
                found.append(Change(thing, what, functools.partial(_restore, thing, before)))
        return found

    def has(self, thing: Any) -> bool:
        return id(thing) in self._before

    def places(self, thing: Any) -> list[Holder] | None:
        """Those that have changed in one of the things, or None if it is no matter of places, as when a list grows."""
        (_, about, before), now = self._before[id(thing)], _state(thing) or []
        if type(thing) is CellType:
            return [Holder(thing, None, about)]
        if type(thing) is list and len(before) == len(now):
            return [Holder(thing, n, f"an item of {about}") for n, item in enumerate(now) if item is not before[n]]
        if not _is_proxy(thing) and not (isinstance(thing, dict) and all(map(operator.is_, _as_dict(before), thing))):
            return None
        old, new = _as_dict(before), _as_dict(now)
        keys = (key for key in old | new if old.get(key, EMPTY) is not new.get(key, EMPTY))
        return [Holder(thing, key, f"`{key}` of {about}") for key in keys]

    def earlier(self, thing: Any) -> tuple[str, list[Any]]:
        """What a message calls one of the things, and what it held when it was noted."""
        return self._before[id(thing)][1:]

    def reachable(self, root: Any, through_code: bool) -> list[Any]:
        """What `root` leads to, now or when it was noted. Tracers are among them."""
        earlier = {key: state for key, (_, _, state) in self._before.items()}
        return [thing for thing, _ in _reach([(root, "")], through_code, earlier, tracers=True)]


def _is_proxy(thing: Any) -> bool:
    return issubclass(type(thing), objects.Proxy)


def _is_iterator(thing: Any) -> bool:
    return (
        hasattr(type(thing), "__next__")
        and not (_is_proxy(thing) or is_opaque(thing))
        and not objects.can_proxy(type(thing))
    )


def _reach(
    roots: Iterable[_Part], through_code: bool, earlier: dict[int, list[Any]] | None = None, tracers: bool = False
) -> Iterator[_Part]:
    inert = _INERT if tracers else _INERT | {Tracer}
    seen: dict[int, Any] = {}
    stack = list(roots)
    while stack:
        thing, about = stack.pop()
        if type(thing) in inert or id(thing) in seen or is_opaque(thing):
            continue
        seen[id(thing)] = thing
        yield thing, about
        items = [*_items(thing), *(earlier.get(id(thing), ()) if earlier else ())]
        if not inert.issuperset(map(type, items)):
            stack += zip(items, itertools.repeat(about))
        if through_code:
            stack += _behind_code(thing, about)


def _items(thing: Any) -> Iterable[Any]:
    kind = type(thing)
    if issubclass(kind, dict):
        return () if kind is Globals else dict.values(thing)
    if issubclass(kind, (*_CONTAINERS, tuple, frozenset)):
        return thing
    if kind is CellType:
        return [held_by(thing)]
    if kind is Log:
        return [thing.added]
    if issubclass(kind, objects.Proxy):
        return [*objects.held(thing).values(), *objects.state_of(thing).fetched.values()]
    if kind is Tracer or kind is FunctionType:
        return ()
    if issubclass(kind, Varying):
        return [option for _, option in thing.options]
    if _is_iterator(thing):
        return filter(_is_iterator, gc.get_referents(thing))
    return [vars(thing)] if kind.__dictoffset__ and objects.can_proxy(kind) else ()


def _behind_code(thing: Any, about: str) -> Iterator[_Part]:
    """What calling `thing` may reach. The user's own functions from outside reach it only through their copies."""
    kind = type(thing)
    if kind is MethodType:
        yield from ((thing.__self__, "an object"), (thing.__func__, about))
    elif issubclass(kind, functools.partial):
        yield from ((part, "an argument") for part in (thing.func, *thing.args, *thing.keywords.values()))
    elif kind is FunctionType and type(space := thing.__globals__) is Globals:
        code = thing.__code__
        yield from ((cell, f"the variable `{name}`") for name, cell in zip(code.co_freevars, thing.__closure__ or ()))
        yield from ((x, "a default argument") for x in (thing.__defaults__, thing.__kwdefaults__))
        yield vars(thing), f"an attribute of `{thing.__name__}`"
        names = {name for inner in nested_codes(code) for name in inner.co_names}
        yield from ((space.seen[name], f"the global `{name}`") for name in sorted(names & space.seen.keys()))
    elif kind is FunctionType and (is_ours(thing.__code__.co_filename) or hasattr(thing, "__wrapped__")):
        # Our wrappers change their own variables and lists, which hold the user's functions and arguments.
        for item in map(held_by, thing.__closure__ or ()):
            parts = item.values() if type(item) is dict else item if type(item) is list else [item]
            yield from ((part, "an argument") for part in parts)
    elif kind is BuiltinMethodType and type(thing.__self__) in _CONTAINERS:
        yield thing.__self__, about
    elif kind.__module__.startswith("cinn.") and kind.__dictoffset__ and not _is_proxy(thing):
        yield from ((part, about) for part in object.__getattribute__(thing, "__dict__").values() if _is_code(part))
    elif not _is_proxy(thing) and objects.can_proxy(kind):
        yield from ((part, about) for part in vars(kind).values() if _is_code(part))


def _is_code(thing: Any) -> bool:
    return type(thing) in (FunctionType, MethodType, functools.partial)


def _state(thing: Any) -> list[Any] | None:
    """What a thing that can change holds now."""
    kind = type(thing)
    if issubclass(kind, dict):
        return None if kind is Globals else [*thing, *dict.values(thing)]
    if issubclass(kind, _CONTAINERS):
        return list(thing)
    if kind is CellType:
        return [held_by(thing)]
    if issubclass(kind, objects.Proxy):
        assigned = objects.changes(thing)
        return [*assigned, *assigned.values()]
    if _is_iterator(thing):
        frame = getattr(thing, "gi_frame", None)
        position = operator.length_hint(thing), frame and frame.f_lasti, repr(thing) if kind is itertools.count else ""
        return [position, *gc.get_referents(thing)]
    return None


def _is_same(thing: Any, before: Sequence[Any], now: Sequence[Any]) -> bool:
    if _is_iterator(thing):
        return before[0] == now[0] and _is_same(None, before[1:], now[1:])
    return len(before) == len(now) and all(map(operator.is_, before, now))


def _as_dict(state: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(state, state[len(state) // 2 :]))


def _changed_attributes(proxy: Any, before: Sequence[Any], now: Sequence[Any]) -> str | None:
    """None if all that has happened is that a cached property was computed."""
    old, new, cls = _as_dict(before), _as_dict(now), objects.class_of(proxy)
    for name in (*old, *new):
        is_cached = isinstance(getattr(cls, name, None), functools.cached_property)
        if old.get(name, EMPTY) is not new.get(name, EMPTY) and not is_cached:
            return f"the attribute `{name}` of an object"
    return None


def _restore(thing: Any, state: list[Any]) -> None:
    """An iterator cannot be put back."""
    if type(thing) is CellType:
        thing.cell_contents = state[0]
        if state[0] is EMPTY:
            del thing.cell_contents
    elif _is_proxy(thing):
        attributes = objects.state_of(thing).fetched | _as_dict(state)
        objects.refill(objects.held(thing), {name: x for name, x in attributes.items() if x is not objects.ABSENT})
    elif not _is_iterator(thing):
        objects.refill(thing, _as_dict(state) if isinstance(thing, dict) else state)
