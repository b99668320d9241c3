"""Call-outs: calls of code that cannot be compiled, and which therefore run as Python at their place."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from cinn.prim.base.errors import Location
from cinn.prim.core.ir import Value

T = TypeVar("T")


class Effect(enum.IntEnum):
    """What a call-out may do. Each may raise, and all but READ may write to the arrays that they are given."""

    PURE = 0  # Its result depends on its arguments alone.
    DRAW = 1  # It also advances a random generator.
    READ = 2  # It may look at anything, and changes nothing.
    ACT = 3  # It may do anything.


@dataclasses.dataclass(frozen=True)
class CallOut:
    name: str  # for people
    function: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    effect: Effect = Effect.ACT
    package: str = ""  # of the code that runs
    only_reads: bool = False  # It does not write to its arrays.
    is_ragged: bool = False  # The sizes of its results are known to depend on the data.
    is_differentiated: bool = False  # A derivative reaches its arguments, so its results must not pass for constants.
    location: Location | None = None  # for a report, if it is not the line that is running


class Surroundings:
    """How a trace reaches what lies outside compiled code. `tracer.staging` has the ways."""

    is_due = False  # whether the rest of this call should run as plain Python

    def call(self, call: CallOut) -> Any:
        """What the trace sees of the result. `can_have` holds for each array among the arguments."""
        raise NotImplementedError

    def call_in_graph(self, call: CallOut, gives_result: bool) -> Any:
        """The same as a node of the graph, for a body that runs many times."""
        raise NotImplementedError

    def can_have(self, value: Value) -> bool:
        """Whether this call can hand the array of `value` to Python."""
        return False

    def look(self, value: Value, need: str) -> np.ndarray:
        """That array. The rest of the trace holds for the calls in which it has these elements."""
        raise NotImplementedError

    def constant(self, opaque: Any) -> Any:
        """The real object. The rest of the trace holds for the calls in which it is this one, or this text."""
        raise NotImplementedError

    def decide(self, decision: Callable[[], T]) -> T:
        """`decision()`, or what that gave when this part of the function was first traced."""
        return decision()

    def handed_over(self, result: Any) -> Any:
        """For an operation's result on its way to the user's code. If `is_due`, Python may take over the call here."""
        return result
