"""What the tracer's core asks of the objects that later layers define.

Test for these with `issubclass(type(x), ...)`. `isinstance` would ask a stand-in for its `__class__`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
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


class Remade:
    """A stand-in whose real thing the script makes from parts."""

    __slots__ = ()

    def recipe(self) -> tuple[Callable[..., Any], Sequence[Any]]:
        """A function and its arguments, which may be traced."""
        raise NotImplementedError


class Varying:
    """One of several things of different types. Only a run can tell which."""

    __slots__ = ()

    def apply(self, function: Callable[[Any], Any], *others: Any) -> Any:
        """`function` of whichever it is. It may change the `others`."""
        raise NotImplementedError

    def as_index(self) -> Any:
        """One traced integer if all of the things are integers, and otherwise the thing."""
        raise NotImplementedError


def as_indices(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(as_indices, key))
    if type(key) is slice:
        return slice(*as_indices((key.start, key.stop, key.step)))
    return key.as_index() if issubclass(type(key), Varying) else key


def over_choices(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a call if one of its arguments is a Varying, and otherwise NotImplemented."""
    choice = next((x for x in (*args, *kwargs.values()) if issubclass(type(x), Varying) and not is_opaque(x)), None)
    if choice is None:
        return NotImplemented

    def call(thing: Any) -> Any:
        named = {name: thing if x is choice else x for name, x in kwargs.items()}
        return function(*(thing if x is choice else x for x in args), **named)

    return choice.apply(call, args, kwargs)


def taking_choices(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = over_choices(call, args, kwargs)
        return function(*args, **kwargs) if result is NotImplemented else result

    return call


class Buffered:
    """A list whose items are in arrays, since only a run can tell their number. It is the one item of `original`."""

    __slots__ = ()
    original: list[Any]
    is_only_appended_to: bool

    def length(self) -> Any:
        raise NotImplementedError

    def parts(self) -> tuple[list[Any], Callable[..., list[Any]], Sequence[Any]]:
        """Its first items if they are as they were, and a function with its arguments that makes the others."""
        raise NotImplementedError
