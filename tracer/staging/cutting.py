"""Traces a call in stages, and runs each as soon as it ends, so that the trace is also the call.

A call that meets a new case is traced again from the top. The stages that it has already run are then *replayed*:
nothing is run for them, and each decision is taken from the notes of the trace that made them.
"""

from __future__ import annotations

import dataclasses
import sys
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from cinn.prim.base.errors import CinnError, Location, UnsupportedError
from cinn.prim.core.graph import Graph, is_local
from cinn.prim.core.ir import Node, Value, current_location
from cinn.prim.ops.checks import CHECK
from cinn.prim.symbolic.sizes import traced_sizes
from cinn.tracer.capture import guards
from cinn.tracer.capture.reader import Reader
from cinn.tracer.capture.results import Maker
from cinn.tracer.capture.strategy import Abandoned
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import active_frame, current_frame, refuse, runs_once
from cinn.tracer.core.locations import current_observer, user_location
from cinn.tracer.core.operands import is_cupy_array
from cinn.tracer.core.script import MISS
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.staging import state
from cinn.tracer.staging.calls import TracedCall, traced_call
from cinn.tracer.staging.finishing import Finish
from cinn.tracer.staging.handover import Handover
from cinn.tracer.staging.ledger import Ledger, Saving
from cinn.tracer.staging.tree import CallStage, Variables
from cinn.tracer.staging.ways import Unstaged, needed

T = TypeVar("T")


class Backend(Protocol):
    """Compiles the stages. `jit` provides it."""

    def prepare(self, traced: TracedCall, is_reused: bool) -> tuple[Any, Any]:
        """The executable of a graph, and something to hold for as long as that is needed."""

    def begin(self, traced: TracedCall) -> None:
        """May add guards to the first stage."""


class Spoiled(Abandoned):
    """The trace cannot go on because of this call's `error`. Other calls may be free of it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class StageRun(NamedTuple):
    """A stage as one call ran it, for a report."""

    traced: TracedCall
    inputs: list[Any]
    name: str  # of its call-out
    location: Location | None
    seconds: float  # that the call-out took
    whole_seconds: float


@dataclasses.dataclass
class Progress:
    """A call that is under way."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    done: CallStage | None = None
    variables: Variables = dataclasses.field(default_factory=dict)
    is_ending: bool = False  # whether Python is to take over as soon as it can, since the trace cannot be kept
    is_outdated: bool = False  # whether it has shown how to make better traces than those that are kept
    trouble: CinnError | None = None  # why no trace of this function can be kept
    steps: list[StageRun] | None = None  # With these, the call is a rehearsal, which leaves its arguments as they are.


class Cutter(Unstaged):
    def __init__(self, reader: Reader, host: Backend, progress: Progress) -> None:
        super().__init__(reader)
        self.host, self.progress, self.ledger = host, progress, Ledger(reader)
        self.finish: Finish | None = None
        self.first: CallStage | None = None  # of those that this trace has added
        self.is_reusable = not progress.is_ending
        self.grown: set[str] = set()
        self.top: types.FrameType = sys._getframe()  # from which the function is called
        self._to_replay = progress.done.path if progress.done else []
        self._abandoned: BaseException | None = None
        self._handling, self._modes = sys.exc_info()[1], np.geterr()
        self._snapped: set[state.Slot] = set()
        self._present: list[tuple[CallStage, Sequence[Any]]] = []  # the real state, while it is put back for a replay
        self._twins: list[tuple[Any, Any]] | None = None
        self._copied: set[str] = set()
        for stage in self._to_replay:
            if stage.snapshot:
                script, (slots, variable) = stage.traced.script, stage.snapshot
                first = script.evaluate(variable, progress.variables)
                self._present.append((stage, state.exchange(script, slots, first, progress.variables)))
        self._stage, self._count = self._next_stage(None), 0

    def _next_stage(self, parent: CallStage | None) -> CallStage:
        self._is_replay = bool(self._to_replay)
        self.is_due = self.progress.is_ending and not self._is_replay
        stage = self._to_replay.pop(0) if self._is_replay else CallStage(parent, self.reader.strategy)
        self._notes = iter(stage.notes)
        return stage

    def end_replay(self) -> None:
        for stage, items in self._present:
            assert stage.snapshot is not None
            state.exchange(stage.traced.script, stage.snapshot.slots, items, self.progress.variables)
        self._present = []

    def decide(self, decision: Callable[[], T]) -> T:
        if not self._is_replay:
            self._stage.notes.append(decision())
            return self._stage.notes[-1]
        if (note := next(self._notes, MISS)) is MISS:
            self._diverge()
        return note

    def _diverge(self) -> None:
        problem = "The function took another path when it was traced again, after a part of this call had run."
        self._abandon(UnsupportedError(problem, user_location(), "Let it depend only on what it reads."))

    def _abandon(self, error: BaseException) -> None:
        self._abandoned = self._abandoned or (error if isinstance(error, Abandoned) else Abandoned(error))
        raise self._abandoned

    def value_of(self, source: str) -> Any:
        """That of a variable, or None if it has been deleted."""
        try:
            return self.script.evaluate(source, self.progress.variables)
        except KeyError:
            return None

    def fetch(self, expression: str) -> tuple[str, Any]:
        """A new variable of this stage, and its value."""
        variable = self.script.let(expression, anew=True)
        if not self._is_replay:
            self.progress.variables[self.script.variables] = self.script.evaluate(expression, self.progress.variables)
        return variable, self.value_of(variable)

    def _give_up(self) -> None:
        self.is_reusable, self.progress.is_ending, self.is_due = False, True, True

    def _on_host(self, value: Value, expression: str) -> str:
        """What has been made from the host's arrays alone is on the host, as it would be without us."""
        if self._is_replay or not self.reader.on_device:
            return expression
        if self._on_device(needed(self.trace, [value])[1]):
            return expression
        return f"{self.script.pin(_on_host)}({expression})"

    def _on_device(self, sources: list[Value]) -> set[Value]:
        """Those of the trace's inputs that are CuPy's arrays."""
        if not self.reader.on_device:
            return set()
        reads = self.reader.arrays
        arrays = {x.value: self.value_of(x.source) if x.is_from_call else x.array for x in reads}
        arrays |= {x: self.value_of(self.ledger.saved[x]) for x in sources if x in self.ledger.saved}
        return {x for x in sources if is_cupy_array(arrays.get(x))}

    def _effects(self, is_whole: bool) -> list[Node]:
        """The checks and callbacks that come before this place, which leave their scopes unless they have results."""
        frame: Any = active_frame()
        found: list[Node] = []
        while frame is not None:
            if runs_once(frame):
                due = [node for node in frame.scope.effects if is_whole or all(map(self.can_have, node.inputs))]
                run = {node for node in due if is_whole or not node.outputs}
                frame.scope.effects[:] = [node for node in frame.scope.effects if node not in run]
                found += due
            frame = frame.parent
        return found

    def _cut(self, builder: Handover, call: CallOut, tail: list[str], renews: bool, is_effect: bool) -> None:
        """Ends the present stage with these lines, runs it, and begins the next."""
        script, ledger, stage, is_whole = self.script, self.ledger, self._stage, builder.is_whole
        place, effects = (call.name, call.location or user_location()), self._effects(is_whole)
        is_flush = call.effect >= Effect.READ or builder.has_opaques or builder.has_arrays
        is_dirty = is_flush and any(read.is_changed for read in self.reader.arrays)
        renews = is_whole and bool(renews or is_dirty or builder.outputs or builder.arrays or effects)
        if renews:
            builder.store_arrays()
        exposed = [(x, script.variable()) for x, _ in builder.arrays] if is_whole else []
        builder.lines += [f"{variable} = {name}" for (_, variable), (_, name) in zip(exposed, builder.arrays)]
        live, savings = self.decide(lambda: self._savings(builder, effects, renews, exposed))
        if self._is_replay:
            if stage.place != place or next(self._notes, MISS) is not MISS:
                self._diverge()
            ledger.keep_only(live)
            script.variables = stage.variables
            if self.trace.dynamic:
                self.trace.dynamic.guard()
            script.split()
        else:
            stage.place, stage.variables = place, script.variables
            self._close(builder, effects)
            stage.is_committed |= is_effect
        builder.written, builder.stored = [], {}
        self.trace.flow.showing.clear()
        ledger.renew(savings, exposed, builder.taken) if renews else ledger.note_saved(savings)
        ledger.forget_the_dead(renews)
        doomed, ledger.doomed = ledger.doomed, []
        if not self._is_replay:
            stage.traced.epilogue += [*(f"s.pop({variable[2:-1]}, None)" for variable in doomed), *tail]
            self._run(stage, call.name, builder.has_arrays)
        self._stage, self._count = self._next_stage(stage), self._count + 1
        if not self._is_replay:
            self.end_replay()

    def _savings(
        self, builder: Handover, effects: list[Node], renews: bool, exposed: list[tuple[Tracer, str]]
    ) -> tuple[list[int], list[Saving]]:
        if renews:
            groups = self.ledger.worth_saving([x.storage for x, _ in exposed])
        else:
            groups = (
                self.ledger.worth_saving([], needed(self.trace, builder.outputs, effects)[0]) if builder.outputs else {}
            )
        savings = [(numbers, self.script.variable()) for numbers in groups.values()]
        for value, (_, variable) in zip(groups, savings):
            builder.lines.append(f"{variable} = {self._on_host(value, builder.shared_output(value))}")
        return list(self.ledger.live()), savings

    def _close(self, builder: Maker, effects: list[Node]) -> None:
        """Makes the present stage's graph and guards."""
        trace, reader, stage = self.trace, self.reader, self._stage
        nodes, sources = needed(trace, builder.outputs, effects)
        sources += [read.value for read in builder.written if read.value not in sources]
        is_inner = active_frame() is not trace.root
        self.ledger.find_arrays(self.value_of)
        try:
            if any(x not in trace.inputs for x in sources):
                refuse("A value from before a call of Python is needed after that call may have changed its source.")
            if is_inner and not all(map(is_local, nodes)):
                refuse(f"Python needs the result of a collective inside `{active_frame().kind}`.")
            is_pending = not builder.written and any(read.is_changed for read in reader.arrays)
            used = set(sources)
            guards.close(reader, builder, [read for read in reader.arrays if is_pending or read.value in used])
        except (CinnError, Abandoned) as error:
            self._abandon(error)
        if trace.dynamic:
            trace.dynamic.guard()
        writes = {number: sources.index(read.value) for number, read in builder.stored.items()}
        graph = Graph(tuple(sources), tuple(nodes), tuple(builder.outputs), writes, frozenset(writes))
        stage.traced = traced_call(trace, graph, sources, self._on_device(sources), builder.lines, is_part=True)
        stage.traced.script = self.script.split()
        stage.is_alone = stage.traced.graph.is_local and (stage.parent is None or stage.parent.is_alone)
        has_effects = any(node.primitive is not CHECK for node in effects)
        stage.is_committed |= bool(builder.written or has_effects or not stage.is_alone)
        stage.is_committed |= stage.parent is not None and stage.parent.is_committed

    def _run(self, stage: CallStage, name: str, has_arrays: bool = False) -> Any:
        progress, traced = self.progress, stage.traced
        if stage.parent is None:
            self.host.begin(traced)
        if progress.steps is not None and (has_arrays or traced.graph.writes):
            self._protect_arrays(traced)
        tokens = current_frame.set(None), current_location.set(None), traced_sizes.set(None), current_observer.set(None)
        try:
            executable, stage.lowered = (None, None) if traced.is_empty else self.host.prepare(traced, self.is_reusable)
            stage.run = traced.runner(executable, getattr(executable, "try_call", None))
            inputs = [] if progress.steps is None else traced.inputs(progress.args, progress.kwargs, progress.variables)
            start = time.perf_counter()
            result = stage.run(progress.args, progress.kwargs, progress.variables)
            if result is MISS:  # Code that is not followed has changed something that the trace read.
                result = traced.runner(executable, guarded=False)(progress.args, progress.kwargs, progress.variables)
            if result is MISS:
                refuse("An array changed its shape or dtype while the function was traced.")
            if progress.steps is not None:
                seconds = progress.variables.pop("seconds", 0.0)
                progress.steps.append(
                    StageRun(traced, inputs, name, stage.place[1], seconds, time.perf_counter() - start)
                )
        except CinnError as error:
            if not stage.is_alone or self.trace.needs_tracers or progress.is_ending:
                self._give_up()
                raise
            self._abandon(Spoiled(error))
        finally:
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]
        progress.done, self.first = stage, self.first or stage
        if stage is not self.first and stage.parent is not None:
            stage.parent.children = (stage,)
        return result

    def _protect_arrays(self, traced: TracedCall) -> None:
        reads = [x for x in self.reader.arrays if not (x.is_from_call or x.tracer.scalar or x.source in self._copied)]
        self._copied.update(read.source for read in reads)
        for read in reads:
            traced.script.replace(read.source, f"{read.source}.copy()")


def _on_host(array: Any) -> Any:
    return array.get()[()] if is_cupy_array(array) else array
