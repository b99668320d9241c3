"""Modules that import cinn under JAX's names. Their code means what it would in JAX."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from cinn.tracer.core import pytrees
from cinn.tracer.core.following import follower
from cinn.tracer.core.frames import active_frame, current_frame
from cinn.tracer.core.locations import is_passed_over
from cinn.tracer.core.tracer import Tracer


def _binds_jax(names: Mapping[str, Any]) -> bool:
    pairs = (("jax", "cinn"), ("jnp", "cinn.numpy"))
    return any(name in names and names[name] is sys.modules.get(module, pairs) for name, module in pairs)


def is_ported(function: Any) -> bool:
    """Whether a function, or the one that it wraps, is of such a module."""
    while hasattr(function := inspect.unwrap(function), "func") and not inspect.isfunction(function):  # a partial
        function = function.func
    if not inspect.isroutine(function) and not isinstance(function, type):
        function = type(function).__call__
    names = getattr(function, "__globals__", {})
    return _binds_jax((current_frame.get() and follower().real_globals(names)) or names)


def runs_ported_code(frame: FrameType) -> bool:
    return _binds_jax(follower().real_globals(frame.f_globals) or frame.f_globals)


def is_called_by_ported_code() -> bool:
    """For a transform. Until one of the user's functions has begun in the trace, the one that is traced counts too."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_passed_over(frame.f_code.co_filename):
        frame = frame.f_back
    is_outermost = follower().real_globals(frame.f_globals) is None
    return runs_ported_code(frame) or (is_outermost and active_frame().trace.is_ported)


def as_jax_passes(tree: Any, copies: bool = True) -> Any:
    """The tree made anew with its dicts in sorted order, and with `copies` of its arrays."""
    leaves, structure = pytrees.flatten(tree, lambda node: type(node) is dict)
    for number, leaf in enumerate(leaves):
        if type(leaf) is dict:
            leaves[number] = {key: as_jax_passes(leaf[key], copies) for key in _sorted(leaf)}
        elif type(leaf) is Tracer and copies:
            leaves[number] = leaf.private_copy()
    return pytrees.unflatten(structure, leaves)


def _sorted(items: dict[Any, Any]) -> list[Any]:
    """The keys in the order of a tree's leaves, which also sorts keys of several types."""
    return list(pytrees.flatten(dict.fromkeys(items, 0))[1].entries())
