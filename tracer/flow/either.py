"""A value whose type depends on the way that a run has taken: a number of two dtypes, or None, or no value at all."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cinn.prim.base import dtypes
from cinn.prim.ops.elementwise import select
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.interfaces import Deferred, Remade, Varying
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.promotion import common_dtype
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.flow import numbers


class _Unset:
    def __repr__(self) -> str:
        return "<no value>"


UNSET: Any = _Unset()


class Either(Varying, Deferred, Remade):
    """Exactly one of the `options` has a flag that holds. `choices` gives it its operators."""

    __array_priority__ = 2500

    def __init__(self, options: Sequence[tuple[Tracer, Any]]) -> None:
        self.options = options
        flow = active_frame().trace.flow
        flow.has_choices = True
        flow.has_options |= any(thing is None for _, thing in options)
        flow.stand_ins.append(weakref.ref(self))

    @property
    def is_open(self) -> bool:
        return self.options[0][0].storage.frame.open

    def resolved(self) -> Any:
        """The thing itself, for which Python has to see the flags."""
        return next((thing for flag, thing in self.options[:-1] if flag), self.options[-1][1])

    def _widened(self, allowed: Any, is_weak: bool) -> Any:
        things = [thing for _, thing in self.options]
        if not all(numbers.is_scalar(x) and numbers.kind_of(x).dtype in allowed for x in things):
            return self.resolved()
        dtype = dtypes.int64 if is_weak else common_dtype(*(numbers.kind_of(x).dtype for x in things))
        value = as_value(things[-1], dtype)
        for flag, thing in self.options[:-1]:
            value = select(flag.read(), as_value(thing, dtype), value)
        return numbers.traced(value, is_weak)

    def as_tracer(self) -> Any:
        return self._widened(dtypes.ALL, False)

    def as_index(self) -> Any:
        return self._widened(dtypes.INTEGER, True)

    def recipe(self) -> tuple[Callable[..., Any], Sequence[Any]]:
        return _chosen, list(self.options)

    def __repr__(self) -> str:
        return f"Traced<{' or '.join(repr(thing) for _, thing in self.options)}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _chosen(*options: tuple[bool, Any]) -> Any:
    """No flag holds in a run that has left before the value was made, and in which nothing reads it."""
    return next((thing for flag, thing in options if flag), None)
