"""The state of a trace: its stack of frames, its inputs, and the values that are known while it runs."""

from __future__ import annotations

import heapq
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from cinn.prim.base import dtypes, limits
from cinn.prim.base.errors import CinnError, ConcretizationError, UnsupportedError
from cinn.prim.core.evaluator import evaluate_value, unknown_inputs
from cinn.prim.core.graph import Scope, is_local
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.elementwise import stop_gradient
from cinn.prim.symbolic.formulas import names
from cinn.prim.symbolic.sizes import Dim, Size, is_symbolic, traced_sizes
from cinn.prim.transforms import autodiff
from cinn.tracer.core.bailing import Flow
from cinn.tracer.core.callouts import Surroundings
from cinn.tracer.core.dynamic import DynamicSizes
from cinn.tracer.core.experience import Experience
from cinn.tracer.core.locations import noted, user_location
from cinn.tracer.core.outcomes import Outcomes, is_worth_guarding
from cinn.tracer.core.script import Script

if TYPE_CHECKING:
    from cinn.tracer.core.tracer import Storage, Tracer

current_frame: ContextVar[Frame | None] = ContextVar("frame", default=None)

_WAY_OUT = "Use np.where, cinn.lax.cond or cinn.lax.while_loop, or compute the value before this function is called."


class Input(NamedTuple):
    """An input of the outermost graph."""

    expression: str  # of the script
    specialise: Callable[[], Any] | None  # guards its value and gives it; None if the trace may not depend on it
    held: Any = None  # its value in this call, if the script has it on the host and the trace may depend on it
    as_number: str | None = None  # the script's name for it as a Python number, if that has its dtype


class Trace:
    """What all the frames of one outermost call share. An `eager` trace serves one call, and knows its inputs."""

    def __init__(self, script: Script, eager: bool, check_bounds: bool, dynamic: DynamicSizes | None) -> None:
        self.script, self.eager, self.check_bounds, self.dynamic = script, eager, check_bounds, dynamic
        self.outside = Surroundings()
        self.history: Experience | None = None  # Only the traces of a function that `jit` calls have one.
        self.fixed: frozenset[tuple[Hashable, int]] = frozenset()  # the sizes that may not become symbols
        self.clamps = True  # as in `Sizes`, for the symbols that nobody asked for
        self.tracers: dict[int, weakref.ref[Tracer]] | None = {} if script.in_stages else None  # by their numbers
        self.versions: set[Value] = set()  # in stages: what the caller's arrays have held since they were last stored
        self.is_strict = False  # whether a call-out is refused
        self.has_opaques = False
        self.needs_tracers = False  # whether the function would not run on real arrays, as one with `x.at` would not
        self._visits: Counter[Hashable] = Counter()
        self.inputs: dict[Value, Input] = {}
        self.names: dict[Value, str] = {}  # of inputs, for messages
        self.aliases: dict[Value, Value] = {}  # an inner frame's input, and the outer value that it always equals
        self.known: dict[Value, Any] = {}
        self.obstacles: tuple[dict[Value, Value | None], ...] = ({}, {})  # without new guards, and with them
        self.differentiated: set[Value] = set()
        self.autodiff: Any = autodiff  # Checks against JAX put theirs in its place.
        self.derivatives = 0  # how many have been begun
        self.outcomes = Outcomes()
        self.flow = Flow()
        self.layout_matters = False
        self.is_ported = False  # whether the outermost function is ported from JAX
        self.operations = 0
        self.root = Frame("jit", self)

    def count_operation(self) -> None:
        self.operations += 1
        if self.operations > limits.MOST_OPERATIONS:
            raise limits.too_many_operations(user_location())

    def visit(self, *place: Hashable) -> Hashable:
        """A key for this visit to a place, which the same visit has in the function's other traces too."""
        self._visits[place] += 1
        return *place, self._visits[place]

    def varies(self, key: Hashable, value: Any) -> bool:
        history = self.history
        return history is not None and self.outside.decide(lambda: history.varies(key, value))

    def length(self, key: Hashable, value: int, variable: str, is_ragged: bool = False) -> Dim:
        """A symbol for the script's `variable` if that keeps changing, and otherwise `value`, which is not guarded."""
        history = self.history

        def is_symbol() -> bool:
            assert history is not None
            is_free = value >= 0 and (key, value) not in self.fixed and not history.is_fixed(key, value)
            is_met = value > 1 and self.dynamic is not None and self.dynamic.like(value) is not None
            return is_free and (is_ragged or history.varies(key, value) or (is_met and self.script.in_stages))

        if history is None or not self.outside.decide(is_symbol):
            return value
        if self.dynamic is None:
            self.dynamic = DynamicSizes(self.script, clamps=self.clamps)
            traced_sizes.set(self.dynamic.sizes)
        dynamic = self.dynamic
        dynamic.sizes.before_pin = self._keep_free
        like = self.outside.decide(lambda: dynamic.like(value))
        return dynamic.symbol(key, value, self.script.let(variable), like)

    def _keep_free(self, size: Size) -> None:
        """An operation that needs the value of a symbol that nobody asked for is better left to NumPy."""
        frame, dynamic = current_frame.get(), self.dynamic
        if frame and frame.has_other_way and dynamic and not names(size.formula) & dynamic.named:
            raise UnsupportedError(f"This needs the value of a length that keeps changing, {size.text}.")

    def release(self) -> None:
        """Lets go of the caller's arrays at once; the trace itself has cycles, and waits for the collector."""
        self.inputs.clear()
        self.known.clear()

    @contextmanager
    def with_options(self, check_bounds: bool, is_strict: bool) -> Iterator[None]:
        """For an inner `jit`, which can turn the checks off and strictness on, but neither back again."""
        before = self.check_bounds, self.is_strict
        self.check_bounds, self.is_strict = self.check_bounds and check_bounds, self.is_strict or is_strict
        try:
            yield
        finally:
            self.check_bounds, self.is_strict = before

    def add_input(self, type_: ArrayType, name: str, *source: Any) -> Value:
        """`source` has the fields of an Input."""
        value = Value(type_)
        self.inputs[value], self.names[value] = Input(*source), name
        return value


class Frame:
    """The tracing of one function: `with Frame(...) as frame`. `kind` names the transform in messages.

    A block of one of Python's own loops or branches has a `region`, and so has every frame inside it.
    """

    def __init__(self, kind: str, trace: Trace, writes_outside: bool = False, region: Any = None) -> None:
        self.kind, self.trace, self.writes_outside = kind, trace, writes_outside
        self.region, self.runs_once = region, writes_outside and region is None
        self.scope = Scope()
        self.overwritten: dict[Storage, Value] = {}  # outer arrays that it wrote to, and what they held before
        self.open = False
        self.has_other_way = False  # whether NumPy can take over the operation that is being traced
        self._modes: frozenset[str] = frozenset()

    def __enter__(self) -> Frame:
        self.parent = current_frame.get()
        self.region = self.region or (self.parent and self.parent.region)
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        if self.depth > limits.MOST_NESTING:
            raise limits.too_deep(self.kind, user_location())
        self.scope.__enter__()
        if self.trace.dynamic:  # The function that is traced is the user's, whichever rule of ours called for it.
            self._modes, self.trace.dynamic.sizes.modes = self.trace.dynamic.sizes.modes, frozenset()
        self._token, self.open = current_frame.set(self), True
        return self

    def __exit__(self, *_: object) -> None:
        self.open = False
        if self.trace.dynamic:
            self.trace.dynamic.sizes.modes = self._modes
        current_frame.reset(self._token)
        self.scope.__exit__()


def escaped(kind: str = "jit") -> CinnError:
    return CinnError(
        f"A traced value has escaped from the `{kind}` that made it, or from its thread.",
        user_location(),
        "Return it from the traced function instead of storing it elsewhere.",
    )


def active_frame() -> Frame:
    frame = current_frame.get()
    if frame is None:
        raise escaped()
    return frame


def refuse(problem: str, advice: str | None = None) -> NoReturn:
    raise noted(UnsupportedError(problem, user_location(), advice))


def runs_once(frame: Frame | None) -> bool:
    """Whether each call runs the frame's code exactly once, which is not so in a loop, a branch or `vmap`."""
    while frame is not None and frame.runs_once:
        frame = frame.parent
    return frame is None or frame.parent is None


def check_can_change(owner: Frame, what: str) -> None:
    """Refuses a change to something of `owner`'s from a function that may run many times or not at all."""
    frame = current_frame.get()
    while frame is not None and frame is not owner and owner.open:
        if not frame.writes_outside:
            refuse_change(frame, f"writes to {what}")
        frame = frame.parent


class ChangesOutside(UnsupportedError):
    """A function that may run many times, or not at all, has changed something that outlives it."""


def refuse_change(frame: Frame, deed: str) -> NoReturn:
    problem = f"The function given to `{frame.kind}` {deed} from outside it."
    advice = "Change a copy and return it; in a loop, make it a part of the carry."
    raise noted(ChangesOutside(problem, user_location(), advice))


def _obstacle(value: Value, trace: Trace, guard: bool = True) -> Value | None:
    """An input that `value` needs and whose array cannot be had.

    Answers are remembered and the newest values are visited first, so asking at each step of a loop stays linear.
    """
    answers = trace.obstacles[guard or trace.eager]
    pending, seen = [(-value.serial, value)], {value}
    while pending:
        x = heapq.heappop(pending)[1]
        if x in trace.known or answers.get(x, x) is None:
            continue
        found = answers.get(x)
        if found is None and x.node is None and x not in trace.aliases:
            found = None if x in trace.inputs and trace.inputs[x].specialise and (guard or trace.eager) else x
        elif x.node and not trace.eager and not is_local(x.node):  # No guard could watch what other ranks hold.
            found = x
        if trace.dynamic and not guard and is_symbolic(*x.shape):  # To know it would fix the size.
            found = x
        if found is not None and found not in trace.known:
            answers[value] = found
            return found
        for source in x.node.inputs if x.node else [trace.aliases[x]] if x in trace.aliases else ():
            if source not in seen:
                seen.add(source)
                heapq.heappush(pending, (-source.serial, source))
    answers[value] = None
    return None


def is_known(value: Value, guard: bool = True) -> bool:
    """Whether `concrete` can give the array; without `guard`, whether it can do so with no new cause for retracing."""
    return _obstacle(value, active_frame().trace, guard) is None


def concrete(value: Value, need: str, advice: str = _WAY_OUT) -> np.ndarray:
    """The read-only array of `value`. `need` names what needs it, as the subject of a sentence."""
    trace = active_frame().trace
    if (source := _obstacle(value, trace)) is not None:
        if can_look_at(value):
            return trace.outside.look(value, need)
        cause = trace.names.get(source, "a value known only at run time")
        problem = f"{need} needs the value of {value.type}, which depends on {cause}."
        raise noted(ConcretizationError(problem, user_location(), advice))
    small = _needs_guard(value) and is_worth_guarding(value, trace.aliases, trace.known)
    outcome = trace.outcomes.add(value, trace.inputs, trace.aliases) if small else None
    array = np.asarray(_evaluated(value, trace) if outcome is None else outcome).view()
    array.flags.writeable = False
    return array


def decided(value: Value, need: str) -> np.ndarray:
    """`concrete` for a truth value or a count. Where that is cheap, it is guarded and its inputs are not."""
    trace = active_frame().trace
    if trace.script.in_stages and not is_known(value, guard=False) and can_cut_for(value):
        return trace.outside.look(value, need)
    outcome = trace.outcomes.add(value, trace.inputs, trace.aliases) if _needs_guard(value) else None
    return concrete(value, need) if outcome is None else outcome


def can_have(value: Value) -> bool:
    """Whether a call-out can be given the array of `value`."""
    frame = active_frame()
    return is_known(value) or (not frame.trace.is_strict and not frame.region and frame.trace.outside.can_have(value))


def can_look_at(value: Value) -> bool:
    return not active_frame().has_other_way and can_have(value)


def can_cut_for(value: Value) -> bool:
    """Whether a stage can end here, to give Python this value."""
    return not active_frame().region and can_look_at(value)


def is_steady(values: Sequence[Value], use: str) -> bool:
    """Whether the trace should depend on these values. It stops doing so once that may be the cause of new traces."""
    trace = active_frame().trace
    if not all(map(is_known, values)):
        return False
    if trace.history is None or trace.is_strict or all(is_known(value, guard=False) for value in values):
        return True
    return not trace.varies(trace.visit(use, user_location()), str(trace.history.traces))


def _needs_guard(value: Value) -> bool:
    trace = active_frame().trace
    return not trace.dynamic and not trace.script.in_stages and not is_known(value, guard=False) and is_known(value)


def _evaluated(value: Value, trace: Trace) -> Any:
    for source in unknown_inputs(value, trace.known):
        if source in trace.aliases:
            trace.known[source] = _evaluated(trace.aliases[source], trace)
        elif source not in trace.known and (specialise := trace.inputs[source].specialise):
            trace.known[source] = specialise()
    return evaluate_value(value, trace.known)


def carries_derivative(value: Value) -> bool:
    """Whether treating `value` as a constant would lose a part of a derivative that is being taken."""
    trace = active_frame().trace
    stack, seen = [value] if trace.differentiated else [], set()
    while stack:
        value = stack.pop()
        if value in seen or value.dtype not in dtypes.INEXACT or value.made_by(stop_gradient):
            continue
        if value in trace.differentiated:
            return True
        seen.add(value)
        if value in trace.aliases:
            stack.append(trace.aliases[value])
        elif value.node:
            stack.extend(sorted(value.node.inputs, key=lambda x: -x.serial))
    return False
