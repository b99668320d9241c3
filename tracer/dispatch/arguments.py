"""Looks through the arguments of a call-out."""

from __future__ import annotations

import collections
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from cinn.prim.symbolic.sizes import Size
from cinn.tracer.core.interfaces import Deferred, StandIn, is_opaque
from cinn.tracer.core.tracer import Tracer

_PLAIN = {type(None), bool, int, float, complex, str, bytes}


class Contents:
    """The `tracers` and `opaques` in some arguments, and whether they have sizes, or the user's own code or objects."""

    def __init__(self, *things: Any) -> None:
        self.tracers: list[Tracer] = []
        self.opaques: list[Any] = []
        self.has_sizes = self.has_code = False
        pending, seen = list(things[::-1]), set()
        while pending:
            x = pending.pop()
            kind = type(x)
            if kind in _PLAIN or id(x) in seen:
                continue
            seen.add(id(x))
            if kind is Tracer:
                self.tracers.append(x)
            elif is_opaque(x):
                self.opaques.append(x)
            elif issubclass(kind, Deferred):
                self.tracers.append(x.as_tracer())
            elif issubclass(kind, tuple | list | set | frozenset | collections.deque):
                pending += list(x)[::-1]
            elif issubclass(kind, dict):
                pending += list(dict.values(x))[::-1]
            elif kind is slice:
                pending += x.step, x.stop, x.start
            else:
                self.has_sizes |= kind is Size
                self.has_code |= kind in (FunctionType, MethodType) or issubclass(kind, StandIn)


def substituted(x: Any, replace: Callable[[Any], Any]) -> Any:
    """`x` with each tracer, size and opaque object in it replaced. A container with none of them stays itself."""
    kind = type(x)
    if kind is Tracer or kind is Size or is_opaque(x):
        return replace(x)
    if issubclass(kind, Deferred):
        return replace(x.as_tracer())
    if kind is slice:
        return slice(*substituted((x.start, x.stop, x.step), replace))
    if not issubclass(kind, list | tuple) and kind is not dict:
        return x
    old = list(x.values() if kind is dict else x)
    new = [item if type(item) in _PLAIN else substituted(item, replace) for item in old]
    if all(a is b for a, b in zip(old, new)):
        return x
    return dict(zip(x, new)) if kind is dict else tuple.__new__(x.__class__, new) if isinstance(x, tuple) else new
