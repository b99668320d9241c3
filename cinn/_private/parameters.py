"""Finds the parameters that options such as `static_argnums` name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from cinn.prim.base.errors import DTypeError
from cinn.tracer.core.locations import user_location


def selected(function: Callable[..., Any], numbers: Any, names: Any, what: str) -> frozenset[int | str]:
    """The positions and names of the chosen parameters, so that they are found however they are passed."""
    numbers = list(numbers) if isinstance(numbers, Iterable) else [] if numbers is None else [numbers]
    names = [names] if isinstance(names, str) else list(names or ())
    if not all(type(number) is int for number in numbers) or not all(type(name) is str for name in names):
        raise DTypeError(f"{what}_argnums must be integers, and {what}_argnames strings.", user_location())
    try:
        parameters = list(inspect.signature(function).parameters.values()) if numbers or names else []
    except (TypeError, ValueError):
        return frozenset([*numbers, *names])
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    kinds = {p.kind for p in parameters}
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        if wrong := [number for number in numbers if not -len(positional) <= number < len(positional)]:
            raise ValueError(
                f"{what}_argnums has {wrong[0]}, but the function has {len(positional)} positional parameters."
            )
        numbers = [number % len(positional) for number in numbers]
    if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := set(names) - {p.name for p in parameters}):
        raise ValueError(f"{what}_argnames has {unknown.pop()!r}, which is not a parameter of the function.")
    pairs = [pair for pair in enumerate(positional) if pair[0] in numbers or pair[1] in names]
    return frozenset([*numbers, *names, *(key for pair in pairs for key in pair)])


def from_front(key: int | str, count: int) -> int | str:
    return key + count if isinstance(key, int) and key < 0 else key
