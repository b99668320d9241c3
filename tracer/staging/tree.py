"""The traces of a function that runs in stages. They share the stages before each guard on which they differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from cinn.prim.base.errors import CinnError, Location
from cinn.tracer.capture.strategy import Strategy
from cinn.tracer.core.script import MISS
from cinn.tracer.staging.calls import Run, TracedCall
from cinn.tracer.staging.state import Snapshot

Variables = dict[Any, Any]  # those of the script, in one call


@dataclasses.dataclass(eq=False)
class CallStage:
    """Guards, then compiled code, then one call-out or the end of the call."""

    parent: CallStage | None
    strategy: Strategy
    notes: list[Any] = dataclasses.field(default_factory=list)  # the decisions that were made in tracing it
    children: tuple[CallStage, ...] = ()
    place: tuple[str, Location | None] = "", None  # what ends it
    variables: int = 0  # how many the script has by then
    snapshot: Snapshot | None = None  # of the Python state that it is the first to put at risk
    twins: str | None = None  # the variable with the real things that it made for the trace's own containers
    is_last: bool = False
    is_committed: bool = False  # whether by its end the call has done something that must not be done twice
    is_alone: bool = True  # whether no other process takes part in it
    lowered: Any = None  # The compiler shares it for as long as someone holds it.
    traced: TracedCall = dataclasses.field(init=False)
    run: Callable[..., Any] = dataclasses.field(init=False)

    @property
    def path(self) -> list[CallStage]:
        stages = [self]
        while stages[-1].parent is not None:
            stages.append(stages[-1].parent)
        return stages[::-1]


# Goes on with a call after its last whole stage, if any. It is given the error if compiled code has raised one.
Resume = Callable[[tuple[Any, ...], dict[str, Any], CallStage | None, Variables, CinnError | None], Any]


def runner(root: CallStage, resume: Resume) -> Run:
    """Runs stage after stage, each time the first whose guards hold. It gives MISS if those of `root` do not."""
    roots = (root,)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        variables: Variables = {}
        done, choices, failure = None, roots, None
        try:
            while True:
                for stage in choices:
                    result = stage.run(args, kwargs, variables)
                    if result is not MISS:
                        break
                else:
                    break
                if stage.is_last:
                    return result
                done, choices = stage, stage.children  # type: ignore[assignment]
        except CinnError as error:
            if not stage.is_alone:
                raise
            failure = error
        return MISS if done is failure is None else resume(args, kwargs, done, variables, failure)

    return run
