"""Text that is made from traced values. It is made by a call-out, and so is an opaque object in the trace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from cinn.tracer.core import pytrees
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import can_have, current_frame, is_known
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.arguments import Contents
from cinn.tracer.dispatch.fallback import call_out
from cinn.tracer.dispatch.late_text import LateText, has_text

_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"": lambda x: x, "s": str, "r": repr, "a": ascii}


def _is_late(*things: Any) -> bool:
    """Whether their text is left to a call-out. In the body of a loop, a tracer shows as its type."""
    frame, given = current_frame.get(), Contents(*things)
    if frame is None:
        return bool(given.opaques)
    values = [x.read() for x in given.tracers]
    if frame.region:
        return bool(given.opaques) or has_text(things) or not all(is_known(x, guard=False) for x in values)
    if not frame.trace.script.in_stages and not given.opaques and all(map(is_known, values)):
        return False
    return bool(values or given.opaques or given.has_sizes) and all(map(can_have, values))


def made(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_late(args, kwargs):
        return function(*args, **kwargs)
    if (frame := current_frame.get()) and frame.region:
        return LateText(function, *pytrees.tree_map(_as_it_is_now, (args, kwargs)))
    return call_out(CallOut("the making of text", function, args, kwargs, Effect.PURE, "text", True), folds=False)


def _as_it_is_now(x: Any) -> Any:
    return x.private_copy() if type(x) is Tracer else x


def field(value: Any, conversion: str, spec: Any) -> Any:
    """A part of an f-string: its text, or what that will be made from."""
    return (value, conversion, spec) if _is_late(value, spec) else _joined((value, conversion, spec))


def joined(*parts: Any) -> Any:
    return made(_joined, *parts)


def _joined(*parts: Any) -> str:
    return "".join(format(_CONVERSIONS[x[1]](x[0]), x[2]) if type(x) is tuple else x for x in parts)


def percent(left: Any, right: Any) -> Any:
    return made(operator.mod, left, right) if type(left) is str else left % right


def method(owner: Any, name: str) -> Any:
    if type(owner) is not str:
        return getattr(owner, name)
    if name == "join":
        return lambda items: made(owner.join, list(items) if hasattr(type(items), "gi_frame") else items)
    return functools.partial(made, getattr(owner, name))
