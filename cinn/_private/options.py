"""The options of `jit`: checks them, and finds the arguments of a call that they name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from cinn._private.parameters import from_front, selected
from cinn.prim.base.errors import DTypeError
from cinn.prim.symbolic.sizes import is_usable_name
from cinn.tracer.core.dynamic import Axes
from cinn.tracer.core.experience import Experience
from cinn.tracer.core.locations import user_location
from cinn.tracer.driver import Request

_DEFAULTS: dict[str, Any] = dict.fromkeys(("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"))
_DEFAULTS |= {"target": None, "dynamic_axes": None, "check_bounds": True, "strict": False}


def _dynamic_axes(function: Callable[..., Any], given: Any, static: frozenset[int | str]) -> dict[int | str, Axes]:
    """The names of the dynamic axes of each parameter, by its position and by its name."""
    example = 'Write it as `dynamic_axes={"x": {0: "batch"}}`.'
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(axes, Mapping) for axes in given.values()):
        raise DTypeError("`dynamic_axes` must map parameters to dicts of axes.", user_location(), example)
    found: dict[int | str, Axes] = {}
    for parameter, axes in given.items():
        if type(parameter) not in (int, str) or not all(type(axis) is int for axis in axes):
            raise DTypeError(
                "`dynamic_axes` takes parameters' names or positions, then axes.", user_location(), example
            )
        if wrong := [name for name in axes.values() if not is_usable_name(name)]:
            advice = "Use an ASCII identifier that is no keyword or built-in function."
            raise DTypeError(f"{wrong[0]!r} cannot name a dynamic size.", user_location(), advice)
        named = type(parameter) is str
        try:
            keys = selected(function, None if named else parameter, parameter if named else None, "dynamic")
        except ValueError:
            raise ValueError(f"dynamic_axes has {parameter!r}, which is not a parameter of the function.") from None
        if keys & static or keys & found.keys():
            raise ValueError(
                f"dynamic_axes has {parameter!r}, which is {'static' if keys & static else 'there twice'}."
            )
        found |= {key: dict(axes) for key in keys}
    return found


class Options:
    """`given` has the keyword arguments of `jit`."""

    def __init__(self, function: Callable[..., Any], given: dict[str, Any]) -> None:
        given = _DEFAULTS | given
        self.given, self._function = given, function
        self.target: str | None = given["target"]
        self.check_bounds: bool = given["check_bounds"]
        self.is_strict = bool(given["strict"])
        self._static = selected(function, given["static_argnums"], given["static_argnames"], "static")
        self.donated = selected(function, given["donate_argnums"], given["donate_argnames"], "donate")
        self._dynamic = _dynamic_axes(function, given["dynamic_axes"], self._static)

    def static(self, count: int) -> set[int | str]:
        """The positions and names of the static arguments, in a call with `count` positional ones."""
        return {from_front(key, count) for key in self._static}

    def dynamic(self, count: int) -> dict[int | str, Axes]:
        return {from_front(key, count): axes for key, axes in self._dynamic.items()}

    def request(self, args: tuple[Any, ...], kwargs: dict[str, Any], history: Experience | None) -> Request:
        count = len(args)
        donated = {from_front(key, count) for key in self.donated}
        static, dynamic = self.static(count), self.dynamic(count)
        options: dict[str, Any] = {"check_bounds": self.check_bounds, "is_strict": self.is_strict}
        return Request(self._function, args, kwargs, static, donated, dynamic, history=history, **options)
