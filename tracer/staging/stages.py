"""Traces a call in stages, and runs each as soon as it ends, so that the trace is also the call.

A call that meets a new case is traced again from the top. The stages that it has already run are then *replayed*:
nothing is run for them, and each decision is taken from the notes of the trace that made them.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import sys
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from cinn.prim.base.bits import bits_differ
from cinn.prim.base.errors import CinnError, Location, UnsupportedError
from cinn.prim.core.graph import Graph, is_local
from cinn.prim.core.ir import ArrayType, Node, Value, current_location
from cinn.prim.ops.checks import CHECK
from cinn.prim.symbolic.sizes import traced_sizes
from cinn.tracer.capture import guards
from cinn.tracer.capture.reader import Reader
from cinn.tracer.capture.results import Epilogue, Maker
from cinn.tracer.capture.strategy import Abandoned
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import active_frame, current_frame, refuse, runs_once
from cinn.tracer.core.interfaces import is_opaque
from cinn.tracer.core.locations import current_observer, user_location
from cinn.tracer.core.operands import host_array, is_cupy_array
from cinn.tracer.core.scalars import identical
from cinn.tracer.core.script import MISS
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import masks
from cinn.tracer.dispatch.facts import facts_of
from cinn.tracer.dispatch.fallback import refuse_derivative
from cinn.tracer.dispatch.opaque import settle
from cinn.tracer.staging import state
from cinn.tracer.staging.calls import TracedCall, traced_call
from cinn.tracer.staging.finishing import Finish
from cinn.tracer.staging.handover import Handover
from cinn.tracer.staging.ledger import Ledger, Saving
from cinn.tracer.staging.returns import Raised, Returns
from cinn.tracer.staging.tree import CallStage, Variables
from cinn.tracer.staging.ways import Unstaged, needed

T = TypeVar("T")
MOST_STAGES = 128  # in one call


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
    trouble: CinnError | None = None  # why no trace of this function can be kept
    steps: list[StageRun] | None = None  # With these, the call is a rehearsal, which leaves its arguments as they are.


class Stages(Unstaged):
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
        self._handling = sys.exc_info()[1]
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
            return self._stage.notes[-1]  # type: ignore[no-any-return]
        if (note := next(self._notes, MISS)) is MISS:
            self._diverge()
        return note  # type: ignore[no-any-return]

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

    def look(self, value: Value, need: str) -> np.ndarray:
        handover = self._handover(self._is_whole())
        variable = self.ledger.saved.get(value)
        if variable is None:
            variable = self.script.variable()
            handover.lines.append(f"{variable} = {handover.new_output(value)}")
            self._cut(handover, CallOut(need, None, effect=Effect.READ, only_reads=True), [], False, False)
            self.ledger.doomed.append(variable)
        array = self.decide(lambda: np.array(host_array(self.value_of(variable)))).view()
        pin, array.flags.writeable = self.script.pin, False
        if array.dtype == bool and not array.shape:
            self.script.require(variable if array else f"not {variable}", f"the outcome of {need}")
        else:
            self.script.require(f"{pin(identical)}({pin(host_array)}({variable}), {pin(array)})", f"what {need} needs")
        self.trace.known[value] = array
        return array

    def _is_whole(self) -> bool:
        """Whether nothing of ours is under way, so that the trace holds only what the function can reach."""
        return active_frame() is self.trace.root and current_location.get() is None

    def _handover(self, is_whole: bool) -> Handover:
        self._check_may_go_on()
        return Handover(self.reader, self.ledger.free_to_give, is_whole, self._on_host)

    def _check_may_go_on(self) -> None:
        """No effect may come from an attempt that is being left, through `finally` or the end of a `with`."""
        error = self._abandoned or sys.exc_info()[1]
        is_ours = isinstance(error, Abandoned) or (isinstance(error, Exception) and not self.progress.is_ending)
        if error is not self._handling and is_ours:
            assert error is not None
            self._abandon(error if isinstance(error, Abandoned | CinnError) else Spoiled(error))
        if self._count >= MOST_STAGES and not self.progress.is_ending and not self.trace.needs_tracers:
            problem = f"The function goes between compiled code and Python more than {MOST_STAGES} times in one call."
            self._abandon(UnsupportedError(problem, user_location(), "Apply cinn.jit to the body of its loop."))
        try:
            current_observer.get().raise_swallowed()  # type: ignore[union-attr]
            self.reader.functions.close()
            self.reader.watcher.undo_assignments()
        except CinnError as refusal:
            self._abandon(refusal)

    def _on_host(self, value: Value, expression: str) -> str:
        """What has been made from the host's arrays alone is on the host, as it would be without us."""
        if self._is_replay or not self.reader.on_device:
            return expression
        sources = needed(self.trace, [value])[1]
        if any(
            is_cupy_array(self.value_of(self.trace.inputs[x].expression)) for x in sources if x in self.trace.inputs
        ):
            return expression
        return f"{self.script.pin(_on_host)}({expression})"

    def call(self, call: CallOut) -> Any:
        script, is_whole = self.script, self._is_whole()
        handover = self._handover(is_whole)
        arguments, result = handover.arguments(call), script.variable()
        handover.lines.append(f"given = {arguments}")
        has_arrays, given = handover.has_arrays and not call.only_reads, list(handover.arrays)
        may_call_back = handover.has_objects or (call.effect is Effect.ACT and _may_hold_code(call.function))
        may_call_back &= call.package != "text" or handover.has_objects
        twins = handover.twins if not call.only_reads else []
        if is_whole and (call.effect >= Effect.READ or handover.has_objects or handover.has_opaques):
            self._flush(handover)
        if may_call_back:
            self._snapshot(handover)
        lines = [f"try: {result} = {script.pin(_caller(user_location(), call))}(*given)"]
        lines += [f"except BaseException as error: {result} = {script.pin(Raised)}(error)"]
        if self.progress.steps is not None:
            clock = script.pin(time.perf_counter)
            lines = [f"start = {clock}()", *lines, f"s['seconds'] = {clock}() - start"]
        unchanged = self._compared(lines, twins, handover) if may_call_back or twins else None
        changes = self._changes(lines, given) if has_arrays and given and not is_whole else None
        is_effect = call.effect in (Effect.DRAW, Effect.ACT) or handover.has_objects
        is_effect |= (has_arrays and is_whole) or (handover.has_opaques and not call.only_reads)
        renews = call.effect is Effect.ACT or has_arrays or may_call_back
        if self.trace.dynamic:
            for x, _ in given:
                self.trace.dynamic.meet(x.shape)
        made = handover.twins
        self._cut(handover, call, lines, renews, is_effect)
        if unchanged:
            self._require_unchanged(unchanged, call, made)
        if not self._is_replay and type(raised := self.value_of(result)) is Raised:
            self._raise(raised.error)
        if changes:
            self._write_changes(changes, given, call)
        return Returns(self, call, is_whole).enter(result)

    def _flush(self, handover: Handover) -> None:
        start = len(handover.lines)
        if self.progress.steps is not None:  # A rehearsal changes nothing.
            return
        handover.flush()
        self.grown |= handover.grown
        if len(handover.lines) > start:
            self._snapshot(handover)
            self._stage.is_committed = True

    def _snapshot(self, handover: Handover) -> None:
        variable, slots = self.script.variable(), [x for x in state.slots_of(self.reader) if x not in self._snapped]
        if slots and not self._is_replay:
            self._stage.snapshot = state.Snapshot(slots, variable)
            handover.lines.insert(0, f"{variable} = {state.held(self.script, slots)}")
        self._snapped.update(slots)

    def _compared(self, lines: list[str], twins: list[tuple[Any, str]], handover: Handover) -> str:
        """Adds to the lines of a call-out those that find out whether it has changed Python state."""
        script, variable, kept = self.script, self.script.variable(), self.script.variable()
        slots = [*state.slots_of(self.reader), *(state.slot(script, name, like) for like, name in twins)]
        now = state.held(script, slots)
        lines[:] = [f"before = {now}", *lines, f"{variable} = {script.pin(state.is_same)}(before, {now})"]
        lines.append(f"{kept} = None if {variable} else ({''.join(f'{name}, ' for _, name in handover.twins)})")
        self._stage.twins = kept
        return variable

    def _require_unchanged(self, variable: str, call: CallOut, made: list[tuple[Any, str]]) -> None:
        self.script.require(variable, f"what {call.name} changes")
        if self._is_replay or self.value_of(variable):
            return
        assert self._stage.parent is not None and self._stage.parent.twins is not None
        self._twins = list(zip((thing for thing, _ in made), self.value_of(self._stage.parent.twins)))
        problem = f"{call.name} changes a container, an object or a variable that the function also uses."
        self.progress.trouble = UnsupportedError(problem, user_location())
        if self.progress.steps is not None or not self._is_whole() or self.trace.needs_tracers:
            raise self.progress.trouble
        self._give_up()

    def _give_up(self) -> None:
        self.is_reusable, self.progress.is_ending, self.is_due = False, True, True

    def _raise(self, error: BaseException) -> None:
        """A handler might read anything in it, so from here the function runs as Python."""
        is_free = self.progress.done is not None and not self.progress.done.is_committed
        if is_free and not self.trace.needs_tracers and not self.progress.is_ending and isinstance(error, Exception):
            self._abandon(Spoiled(error))
        self._give_up()
        self.handed_over(None)
        raise error

    def _changes(self, lines: list[str], given: list[tuple[Tracer, str]]) -> str:
        """The same for a call-out that writes to the copies of arrays that it is given."""
        variable, listed = self.script.variable(), "".join(f"{name}, " for _, name in given)
        lines.insert(0, f"copies = [x.copy() for x in ({listed})]")
        lines.append(f"{variable} = {self.script.pin(_differences)}(({listed}), copies)")
        return variable

    def _write_changes(self, variable: str, given: list[tuple[Tracer, str]], call: CallOut) -> None:
        self.ledger.doomed.append(variable)
        flags = self.decide(lambda: [pair is not None for pair in self.value_of(variable)])
        self.script.require(f"[pair is not None for pair in {variable}] == {flags}", f"what {call.name} writes to")
        for number, (x, _) in enumerate(given):
            if flags[number]:
                if call.is_differentiated:
                    refuse_derivative(call)
                parts = (self.fetch(f"{variable}[{number}][{part}]")[0] for part in (0, 1))
                types_ = ArrayType(x.shape, x.dtype), ArrayType(x.shape, np.dtype(bool))
                x.write(*(self.ledger.add_saved(type_, part, call.name) for type_, part in zip(types_, parts)))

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
        place, effects = (call.name, user_location()), self._effects(is_whole)
        is_flush = call.effect >= Effect.READ or builder.has_opaques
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
            builder.lines.append(f"{variable} = {self._on_host(value, builder.new_output(value))}")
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
        on_device = {read.value for read in reader.arrays if is_cupy_array(read.array)}
        saved = (x for x in sources if reader.on_device and x in self.ledger.saved)
        on_device |= {x for x in saved if is_cupy_array(self.value_of(self.ledger.saved[x]))}
        stage.traced = traced_call(trace, graph, sources, on_device, builder.lines, is_part=True)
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

    def end(self, result: Any) -> Any:
        """Runs the last stage, for a function that has given `result`."""
        if self.finish is None:
            self.handed_over(None)
        if self.finish is not None:
            return self.finish.result(result)
        if self._is_replay:
            self._diverge()
        self._count = 0
        self._check_may_go_on()
        epilogue, stage = Epilogue.of(self.reader, result, False, self.ledger.saved.get), self._stage
        self.grown |= epilogue.grown
        stage.is_last = True
        self._close(epilogue, self._effects(is_whole=True))
        if self.progress.steps is not None:
            stage.traced.epilogue = []
            self._protect_arrays(stage.traced)
        return self._run(stage, "")

    def handed_over(self, result: Any) -> Any:
        if self.finish is not None or not self.is_due or not self._is_whole() or self.trace.needs_tracers:
            return result
        if self.progress.steps is not None:
            return result
        tracers = list(self.ledger.live().values())
        selections = [holder for x in tracers if x.storage.holder and (holder := x.storage.holder()) is not None]
        handover = Handover(self.reader, self.ledger.free_to_give, True, self._on_host)
        things = [handover.expression(x) for x in tracers]
        things += [f"{self.script.pin(masks.selected)}(*{handover.expression(x.parts())})" for x in selections]
        variable = self.script.variable()
        handover.lines.append(f"{variable} = [{', '.join(things)}]")
        self._cut(handover, CallOut("", None), [], True, True)
        self.finish, self.is_due, self.trace.root.open = Finish(self.reader), False, False
        current_frame.set(None)
        traced_sizes.set(None)
        current_observer.set(None)
        for stand_in, real in zip([*tracers, *selections], self.value_of(variable)):
            settle(stand_in, real)
        self.finish.begin(self._twins, self.top)
        return self.finish.real(result)


def _may_hold_code(function: Any) -> bool:
    """Whether an object is called, which may have been given one of the user's functions earlier."""
    if not is_opaque(function):
        return True
    facts = facts_of(function)
    return (facts.owner is not None or facts.source is not None) and facts.package not in ("numba", "_io", "numpy")


@functools.lru_cache(1024)
def _caller_at(location: Location | None, name: str, module: str) -> Callable[..., Any]:
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    if location is not None:
        code = code.replace(co_filename=location.file, co_firstlineno=location.line, co_name=name, co_qualname=name)
    return types.FunctionType(code, {"__name__": module, "__builtins__": builtins})


def _caller(location: Location | None, call: CallOut) -> Callable[..., Any]:
    """Calls a function from the user's line, as tracebacks, warnings and logs then show."""
    frame = sys._getframe()
    while frame.f_back is not None and location and frame.f_code.co_filename != location.file:
        frame = frame.f_back
    name = frame.f_code.co_name if call.package == "logging" else "<compiled>"
    return _caller_at(location, name, dict.get(frame.f_globals, "__name__", ""))


def _on_host(array: Any) -> Any:
    return array.get()[()] if is_cupy_array(array) else array


def _differences(arrays: Sequence[Any], before: Sequence[Any]) -> list[Any]:
    """For each array that has changed, that array and the places."""
    found = [bits_differ(host_array(new), host_array(old)) for new, old in zip(arrays, before)]
    return [(array, places) if places.any() else None for array, places in zip(arrays, found)]
