"""Notices that a jitted function keeps being traced again, and says why, once."""

from __future__ import annotations

import warnings
from collections import Counter, deque
from typing import Any

from cinn.tracer.core.locations import user_location
from cinn.tracer.driver import parameter_names
from cinn.tracer.staging.calls import TracedCall

RETRACES = 7  # for one and the same reason
_COMPARED = 4

_ARRAY = "the shape, dtype or kind of "
_ADVICE = {
    "the value of ": (
        "Python needs this number while tracing, for a shape, a `range` or an `if`. Use np.where, cinn.lax.cond or "
        "cinn.lax.fori_loop there, or give it fewer distinct values."
    ),
    "the content of ": (
        "Python needs this array's values while tracing. Use it only in array operations, or keep it unchanged."
    ),
    "the length of ": "Each length is compiled anew. Stack the items into one array of a fixed shape.",
    "the type of ": "Convert it to one type before the call.",
    "the number of arguments": "Each number is compiled anew. Stack them into one array of a fixed shape.",
    "the keyword arguments": "Pass the same keywords, in the same order.",
    "the memory layout of ": "Apply np.ascontiguousarray to it before the call.",
}
_FOR_SHAPES = "Each shape is compiled anew. Pad it to one of a few sizes, or name the axes that vary in `dynamic_axes`."
_FOR_STATIC = "It is static, so each value is compiled anew. If it is a number, take it out of `static_argnums`."
_FOR_FUNCTIONS = "Define the function once, outside the loop, and pass what varies to it as an argument."
_FOR_ARGUMENTS = (
    "Anything but arrays and numbers is part of the program. Keep it the same, or leave it out of the call."
)
_FOR_THE_REST = "It is a constant of the program. Pass it as an argument, or keep it the same."


class RetraceWatch:
    def __init__(self, function: Any) -> None:
        self._function = function
        self._latest: deque[TracedCall] = deque(maxlen=_COMPARED)
        self._reasons: Counter[str] = Counter()
        self._warned = False
        self._expired: str | None = None

    def forget(self, traced: TracedCall) -> None:
        """For a trace whose guard on a function or an object can never hold again, which is then why it misses."""
        if traced in list(self._latest):
            self._latest = deque((each for each in list(self._latest) if each is not traced), _COMPARED)
            self._expired = traced.script.expired

    def note(self, traced: TracedCall, args: tuple[Any, ...], kwargs: dict[str, Any], static: set[int | str]) -> None:
        """Takes each new trace, with the arguments that it was made for."""
        if self._warned:
            return
        # The trace that came closest to serving the call does not blame a flag that merely alternates.
        misses = [(earlier, earlier.difference(args, kwargs)) for earlier in self._latest]
        before, reason = max(misses, key=lambda miss: miss[0].guards_before(miss[1]), default=(None, "nothing"))
        if self._expired:
            before, reason, self._expired = traced, self._expired, None
        self._latest.appendleft(traced)
        if before is None or reason == "nothing" or reason.startswith("the variable CINN_"):
            return
        self._reasons[reason] += 1
        if self._reasons[reason] < RETRACES:
            return
        self._warned = True
        self._latest.clear()
        if reason.startswith(_ARRAY):
            change, advice = _of_array(reason.removeprefix(_ARRAY), before, traced)
        else:
            change, advice = f"{reason} keeps changing", self._advice(reason, args, kwargs, static)
        name = getattr(self._function, "__name__", type(self._function).__name__)
        message = f"`{name}` has been traced and compiled {self._reasons.total() + 1} times, because {change}. {advice}"
        warnings.warn_explicit(message, UserWarning, *(user_location() or (__file__, 0)))

    def _advice(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any], static: set[int | str]) -> str:
        names = [*parameter_names(self._function, len(args)), *kwargs]
        for key, name, value in zip([*range(len(args)), *kwargs], names, [*args, *kwargs.values()]):
            if reason.startswith((f"the argument `{name}`", f"the argument `{name}[", f"the argument `{name}.")):
                return _FOR_FUNCTIONS if callable(value) else _FOR_STATIC if key in static else _FOR_ARGUMENTS
        return next((advice for start, advice in _ADVICE.items() if reason.startswith(start)), _FOR_THE_REST)


def _of_array(name: str, before: TracedCall, after: TracedCall) -> tuple[str, str]:
    old, new = (dict(zip(traced.input_names, traced.graph.input_types)).get(name) for traced in (before, after))
    if old is None or new is None or old == new:
        return f"the kind of {name} keeps changing", "Pass it as the same kind of array each time."
    if old.shape != new.shape:
        return f"the shape of {name} keeps changing, lately from {old.shape} to {new.shape}", _FOR_SHAPES
    return f"the dtype of {name} keeps changing, lately from {old.dtype} to {new.dtype}", _ADVICE["the type of "]
