"""What the tracer's core asks of the objects that later layers define.

Test for these with `issubclass(type(x), ...)`. `isinstance` would ask a stand-in for its `__class__`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar


class Deferred:
    """An array that becomes a tracer only when something needs it to, such as `x[mask]` or `x.flat`."""

    __slots__ = ()

    def as_tracer(self) -> Any:
        raise NotImplementedError


class Interceptor:
    """An argument that may answer a call of one of the table's functions itself."""

    __slots__ = ()

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of the call, or NotImplemented to let it go on."""
        raise NotImplementedError


class Opaque:
    """What the trace sees of an object that it cannot look into. `dispatch.opaque` makes each use of it a call-out."""

    __slots__ = ()


def is_opaque(thing: Any) -> bool:
    return issubclass(type(thing), Opaque)


class StandIn:
    """What the trace sees in place of one of the user's objects."""

    __slots__ = ()
    stands_for_node: ClassVar[bool] = False  # Whether that object is a node of a tree, and not a leaf.

    def snapshot(self) -> Any:
        """A real object with what the trace now sees in it, for walking as a tree."""
        raise NotImplementedError
