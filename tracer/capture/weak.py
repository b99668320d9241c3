"""Weak references. What they lead to passes through the reader, as if they were strong."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from cinn.tracer.core.interfaces import StandIn


def referent(proxy: Any) -> Any:
    """The object behind a `weakref.proxy`, which hands out that object's own bound methods."""
    return proxy.__getattribute__.__self__


class Reference(StandIn):
    """Stands for a `weakref.ref`. `read()` gives what the trace sees of its object."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return weakref.ref

    def __call__(self) -> Any:
        return self._read()

    def __eq__(self, other: Any) -> Any:
        return self() == other() if isinstance(other, weakref.ref) else NotImplemented

    def __hash__(self) -> int:
        return hash(self())
