"""Text that a compiled loop or branch makes from traced values. It can be printed, logged or raised, and no more."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from cinn.tracer.core.frames import refuse


class LateText:
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.recipe = function, args, kwargs

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str

    def __add__(self, other: Any) -> LateText:
        return LateText(operator.add, (self, other), {})

    def __radd__(self, other: Any) -> LateText:
        return LateText(operator.add, (other, self), {})

    def _refuse(self, *_: Any) -> NoReturn:
        refuse("Text that is made from traced values is used for more than printing, logging or an error.")

    __str__ = __repr__ = __format__ = __eq__ = __hash__ = __bool__ = __len__ = __iter__ = _refuse
    __getattr__ = __getitem__ = __contains__ = _refuse


class _Recipe(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _mapped(x: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if type(x) is kind:
        return change(x)
    if type(x) is dict:
        return {key: _mapped(item, kind, change) for key, item in x.items()}
    return type(x)(_mapped(item, kind, change) for item in x) if type(x) in (tuple, list) else x


def opened(x: Any) -> Any:
    """With the parts of each text in its place, so that the tracers among them can be found."""
    return _mapped(x, LateText, lambda text: _Recipe(*opened(text.recipe)))


def has_text(x: Any) -> bool:
    found: list[Any] = []
    _mapped(x, LateText, found.append)
    return bool(found)


def call_with_text(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For real arguments that were `opened`."""
    args, kwargs = _mapped((args, kwargs), _Recipe, lambda recipe: call_with_text(*recipe))
    return function(*args, **kwargs)
