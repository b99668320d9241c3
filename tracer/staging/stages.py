"""What ends a stage: a call-out, a look at a value, the end of the function, or the hand-over to plain Python."""

from __future__ import annotations

import builtins
import functools
import gc
import sys
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base.bits import bits_differ
from cinn.prim.base.errors import CinnError, Location, UnsupportedError
from cinn.prim.core.ir import ArrayType, Value, current_location
from cinn.prim.symbolic.sizes import traced_sizes
from cinn.tracer.capture.results import Epilogue
from cinn.tracer.capture.strategy import Abandoned, unstage
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import active_frame, current_frame
from cinn.tracer.core.interfaces import Buffered, is_opaque
from cinn.tracer.core.locations import current_observer, user_location
from cinn.tracer.core.operands import host_array
from cinn.tracer.core.scalars import identical
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import masks
from cinn.tracer.dispatch.facts import facts_of
from cinn.tracer.dispatch.fallback import refuse_derivative
from cinn.tracer.dispatch.opaque import settle
from cinn.tracer.staging import state
from cinn.tracer.staging.cutting import Cutter, Spoiled
from cinn.tracer.staging.finishing import Finish
from cinn.tracer.staging.handover import Handover
from cinn.tracer.staging.returns import Raised, Returns

MOST_STAGES = 128  # in one call


class Stages(Cutter):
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

    def call(self, call: CallOut) -> Any:
        script, is_whole = self.script, self._is_whole()
        handover = self._handover(is_whole)
        arguments, result = handover.arguments(call), script.variable()
        handover.lines.append(f"given = {arguments}")
        has_arrays, given = handover.has_arrays and not call.only_reads, list(handover.arrays)
        for x, _ in given if has_arrays and not self._is_replay else ():
            x.storage.check_is_certain()
        may_call_back = handover.has_objects or (call.effect is Effect.ACT and _may_hold_code(call.function))
        may_call_back &= call.package != "text" or handover.has_objects
        twins = handover.twins if not call.only_reads else []
        if is_whole and (call.effect >= Effect.READ or handover.has_objects or handover.has_opaques):
            self._flush(handover)
        if may_call_back:
            self._snapshot(handover)
        caller = _caller(user_location(), call)
        if (modes := np.geterr()) != self._modes:  # The function is inside `np.errstate`.
            caller = np.errstate(**modes)(caller)
        lines = [f"try: {result} = {script.pin(caller)}(*given)"]
        lines += [f"except BaseException as error: {result} = {script.pin(Raised)}(error)"]
        if self.progress.steps is not None:
            clock = script.pin(time.perf_counter)
            lines = [f"start = {clock}()", *lines, f"s['seconds'] = {clock}() - start"]
        unchanged = self._compared(lines, twins, handover) if may_call_back or twins else None
        changes = self._changes(lines, given) if has_arrays and given and not is_whole else None
        is_effect = call.effect in (Effect.DRAW, Effect.ACT) or handover.has_objects
        is_effect |= (has_arrays and is_whole) or (handover.has_opaques and not call.only_reads)
        # After an effect Python may have to finish the call, and it would take a doubtful reshape for a copy.
        for x in self.ledger.live().values() if is_effect and not self._is_replay else ():
            x.storage.check_is_certain()
        renews = call.effect is Effect.ACT or has_arrays or may_call_back
        if self.trace.flow.has_draws and (call.effect is Effect.DRAW or handover.has_opaques):
            renews = True
            if not is_whole:
                why = "It draws random numbers, and so does Python inside the same transform."
                unstage(self.reader.strategy, self.trace.flow.staged, why)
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

    def end(self, result: Any) -> Any:
        """Runs the last stage, for a function that has given `result`."""
        if self.finish is None:
            self.handed_over(None)
        if self.finish is not None:
            return self.finish.result(result)
        self._count = 0
        self._check_may_go_on()
        epilogue, stage = Epilogue.of(self.reader, result, False, self.ledger.saved.get), self._stage
        if self._is_replay:
            self._diverge()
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
        # An earlier trace of this call may have freed the variables of what is garbage in this one.
        self.ledger.find_arrays(self.value_of)
        gc.collect()
        tracers = list(self.ledger.live().values())
        selections = [holder for x in tracers if x.storage.holder and (holder := x.storage.holder()) is not None]
        handover = Handover(self.reader, self.ledger.free_to_give, True, self._on_host)
        things = [handover.expression(x) for x in tracers]
        things += [f"{self.script.pin(masks.selected)}(*{handover.expression(x.parts())})" for x in selections]
        others = [x for reference in self.trace.flow.stand_ins if (x := reference()) is not None and x.is_open]
        things += [handover.items(x) if issubclass(type(x), Buffered) else handover.expression(x) for x in others]
        variable = self.script.variable()
        handover.lines.append(f"{variable} = [{', '.join(things)}]")
        self._cut(handover, CallOut("", None), [], True, True)
        self.finish, self.is_due, self.trace.root.open = Finish(self.reader), False, False
        current_frame.set(None)
        traced_sizes.set(None)
        current_observer.set(None)
        for stand_in, real in zip([*tracers, *selections, *others], self.value_of(variable)):
            if issubclass(type(stand_in), Buffered):
                stand_in.original[:], real = real, stand_in.original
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


def _differences(arrays: Sequence[Any], before: Sequence[Any]) -> list[Any]:
    """For each array that has changed, that array and the places."""
    found = [bits_differ(host_array(new), host_array(old)) for new, old in zip(arrays, before)]
    return [(array, places) if places.any() else None for array, places in zip(arrays, found)]
