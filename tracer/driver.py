"""Traces an outermost call. An attempt that shows its strategy to be wrong is followed by another."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cinn.prim.base.errors import CinnError, ConcretizationError, ShapeError, UnsupportedError
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import ArrayType, Value, current_location
from cinn.prim.symbolic.sizes import structural, traced_sizes
from cinn.tracer import sections as sections  # It fills the table.
from cinn.tracer.capture import guards
from cinn.tracer.capture.logs import LogIsRead
from cinn.tracer.capture.ownership import Role, claim
from cinn.tracer.capture.reader import Reader
from cinn.tracer.capture.results import Epilogue
from cinn.tracer.capture.strategy import Retry, Strategy
from cinn.tracer.core.bailing import Fallback
from cinn.tracer.core.dynamic import Axes, DynamicSizes
from cinn.tracer.core.experience import Experience
from cinn.tracer.core.following import current_follower
from cinn.tracer.core.frames import Trace, current_frame
from cinn.tracer.core.handlers import Handlers
from cinn.tracer.core.locations import current_observer, failing_line, user_location
from cinn.tracer.core.operands import is_cupy_array
from cinn.tracer.core.ported import as_jax_passes, is_ported
from cinn.tracer.core.script import Script
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import methods as methods  # It completes the tracer.
from cinn.tracer.flow import helpers
from cinn.tracer.staging.calls import TracedCall, traced_call
from cinn.tracer.staging.stages import Stages
from cinn.tracer.staging.ways import Known, Unstaged


@dataclasses.dataclass(frozen=True)
class Request:
    """A call to trace. `static`, `donated` and `dynamic` name arguments by their positions and by their names."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    static: Container[int | str] = ()
    donated: Container[int | str] = ()
    dynamic: Mapping[int | str, Axes] = dataclasses.field(default_factory=dict)
    check_bounds: bool = True
    eager: bool = False  # The trace serves this call alone, so it may know every value.
    history: Experience | None = None  # With one, the trace serves many calls, and nothing may be frozen into it.
    is_strict: bool = False
    is_transform: bool = False  # The function is `grad` or the like, which treats the arguments as it should.
    unrolls: str | None = None  # why Python is to run every loop and branch itself
    every_result: bool = False  # Even a result that is an argument, or a view of one, is an output of the graph.


def trace_call(request: Request) -> TracedCall:
    """A trace in one piece. With a `history`, it raises Retry if the function has to run in stages."""
    attempt = first_attempt(request)
    while True:
        try:
            return attempt.trace_whole()
        except (Exception, Retry) as error:
            following = attempt.after(error)
            if following is None:
                raise
            if following.reader.strategy.in_stages:
                raise Retry(following.reader.strategy) from None
            attempt = following


def first_attempt(request: Request, strategy: Strategy | None = None) -> Attempt:
    claim(getattr(inspect.unwrap(request.function), "__module__", None))
    if strategy is None:
        history = request.history or Experience()
        strategy = Strategy(shared=request.eager, logs=history.logs, real_bools=request.eager)
        strategy = dataclasses.replace(strategy, unstaged=dict(history.unstaged), unrolls=history.is_unstaged)
    return Attempt(request, strategy, DynamicSizes(Script(strategy.in_stages)) if request.dynamic else None)


class Attempt:
    """One run of the function on tracers."""

    def __init__(self, request: Request, strategy: Strategy, dynamic: DynamicSizes | None) -> None:
        self.request = request
        script = dynamic.script if dynamic else Script(strategy.in_stages)
        self.trace = trace = Trace(script, request.eager, request.check_bounds, dynamic)
        trace.history, trace.fixed, trace.is_strict = request.history, strategy.fixed, request.is_strict
        trace.clamps = strategy.clamps
        self.reader = Reader(trace, strategy, helpers)
        trace.flow.is_off = request.unrolls or strategy.unrolls
        trace.outside = Unstaged(self.reader) if request.history else Known(self.reader)
        self.donated: list[int] = []  # the numbers of the arrays in donated arguments
        self.may_catch = False

    @contextmanager
    def _tracing(self) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """Gives the arguments, inside the outermost frame."""
        trace = self.trace
        with (
            _holding(current_frame, None),
            _holding(current_location, None),
            _holding(current_follower, self.reader),
            _holding(traced_sizes, trace.dynamic and trace.dynamic.sizes),
            _clear_errors(),
            trace.root,
        ):
            trace.needs_tracers = trace.is_ported = is_ported(self.request.function)
            try:
                arguments = self._read_arguments()
                self.reader.mutables.clear()  # A function reaches the arguments only through variables.
                yield arguments
            finally:
                if self.reader.watcher.tripwire:
                    self.reader.watcher.tripwire.close()
                if trace.history:
                    trace.history.needs_tracers |= trace.needs_tracers
                    trace.history.has_staged |= bool(trace.flow.staged)

    def trace_whole(self) -> TracedCall:
        trace, reader = self.trace, self.reader
        with self._tracing() as (args, kwargs):
            epilogue = Epilogue.of(reader, self._call(args, kwargs), self.request.every_result)
            guards.close(reader, epilogue, reader.arrays)
            trace.outcomes.close(trace.script, trace.names)
            if trace.dynamic and (pinned := trace.dynamic.pinned):
                if trace.dynamic.sizes.has_clamped:
                    raise Retry(reader.strategy, clamps=False)
                raise Retry(reader.strategy, fixed=reader.strategy.fixed | pinned)
            graph, numbers = self._graph(epilogue)
        on_device = {read.value for read in reader.arrays if is_cupy_array(read.array)}
        sources, is_part = (
            [*(read.value for read in reader.arrays), *numbers],
            bool(trace.dynamic and trace.dynamic.chosen),
        )
        traced = traced_call(trace, graph, sources, on_device, epilogue.lines, is_part)
        traced.may_catch, traced.array_count = self.may_catch, len(reader.arrays)
        traced.unstaged = self.unstaged()
        self.close(epilogue.grown)
        return traced

    def run_in_stages(self, stages: Stages) -> Any:
        """Traces the function and runs it, and gives its result."""
        self.trace.outside, stages.top = stages, sys._getframe()
        try:
            with self._tracing() as (args, kwargs):
                result = self._call(args, kwargs, stages.end)
        finally:
            stages.end_replay()
            if stages.finish is not None:
                stages.finish.end()
        if self.trace.dynamic:
            self.trace.dynamic.close()
        self.close(stages.grown)
        return result

    def unstaged(self) -> list[Fallback]:
        why = "Its source cannot be found, or is not that of the code that runs."
        lacking = [Fallback(at, "left to Python in this function", why) for at in self.reader.functions.without_source]
        return [*self.trace.flow.unstaged.values(), *lacking]

    def close(self, grown: set[str]) -> None:
        strategy, dynamic = self.reader.strategy, self.trace.dynamic
        if history := self.request.history:
            history.logs = strategy.logs | grown
            history.unstaged |= strategy.unstaged
            history.fix(strategy.fixed | (dynamic.pinned if dynamic else frozenset()))
        self.trace.release()
        self.reader.release()

    def after(self, error: BaseException) -> Attempt | None:
        """The attempt to make next, or None if `error` is the function's own."""
        strategy, dynamic = self.strategy_after(error), self.trace.dynamic
        script = Script(strategy.in_stages)
        if strategy != self.reader.strategy:
            return Attempt(self.request, strategy, dynamic.again(script) if dynamic and self.request.dynamic else None)
        dynamic = dynamic.after(error, script) if dynamic and isinstance(error, Exception) else None
        return Attempt(self.request, strategy, dynamic) if dynamic else None

    def strategy_after(self, error: BaseException) -> Strategy:
        reader, dynamic = self.reader, self.trace.dynamic
        if any(log.is_read for log in reader.logs) or (reader.logs and not isinstance(error, Retry)):
            return dataclasses.replace(reader.strategy, logs=frozenset())
        if isinstance(error, Retry):
            return error.strategy
        is_refusal = isinstance(error.__cause__ or error, ConcretizationError | UnsupportedError)
        if is_refusal and reader.met_tuple_methods and not reader.strategy.follows_tuples:
            return dataclasses.replace(reader.strategy, follows_tuples=True)
        if dynamic and dynamic.chosen:
            if isinstance(error, ShapeError) and dynamic.sizes.has_clamped and reader.strategy.clamps:
                return dataclasses.replace(reader.strategy, clamps=False)
            return dataclasses.replace(reader.strategy, fixed=reader.strategy.fixed.union(dynamic.chosen))
        return reader.strategy

    def _read_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs, script = self.request.args, self.request.kwargs, self.trace.script
        script.require(f"[*kwargs] == {script.pin(list(kwargs))}" if kwargs else "not kwargs", "the keyword arguments")
        sources = script.unpack("args", len(args), "the number of arguments")
        keyword_sources = {name: script.let(f"kwargs[{name!r}]") for name in kwargs}
        names = parameter_names(self.request.function, len(args))
        return (
            [self._read_argument(n, names[n], arg, sources[n]) for n, arg in enumerate(args)],
            {name: self._read_argument(name, name, arg, keyword_sources[name]) for name, arg in kwargs.items()},
        )

    def _read_argument(self, key: int | str, name: str, arg: Any, source: str) -> Any:
        request, reader, dynamic = self.request, self.reader, self.trace.dynamic
        first = len(reader.arrays)
        if dynamic:
            dynamic.axes = request.dynamic.get(key, {})
        role = Role.CONSTANT if key in request.static else Role.ARGUMENT
        seen = reader.read(arg, source, f"the argument `{name}`", role)
        if dynamic:
            dynamic.axes = {}
        if request.dynamic.get(key) and arg is not None and len(reader.arrays) == first:
            raise ShapeError(f"dynamic_axes names the argument `{name}`, which holds no array.")
        if key in request.donated:
            self.donated += range(first, len(reader.arrays))
        is_private = self.trace.is_ported and not (request.eager or request.is_transform) and key not in request.static
        return as_jax_passes(seen) if is_private else seen

    def _call(self, args: list[Any], kwargs: dict[str, Any], end: Callable[[Any], Any] | None = None) -> Any:
        handlers = Handlers(sys._getframe())
        with _holding(current_observer, handlers):
            try:
                result = self.reader.callable(self.request.function)(*args, **kwargs)
            except Exception as error:
                trace = self.trace
                if trace.outside.is_due:  # What the function has changed so far is real before its caller hears.
                    trace.outside.handed_over(None)
                elif trace.flow.may_raise and not (trace.is_strict or trace.needs_tracers or trace.script.in_stages):
                    problem = f"Tracing raised {error!r}, after a place where the data may raise another error."
                    if not isinstance(error, CinnError | LogIsRead | Retry):
                        raise UnsupportedError(problem, failing_line(error)) from error
                raise
            finally:
                if self.trace.root.open:
                    try:
                        handlers.raise_swallowed()
                    finally:
                        self.reader.watcher.undo_assignments()
            self.may_catch = handlers.may_catch
            if end:
                return end(result)
        self.reader.functions.close()
        return result

    def _graph(self, epilogue: Epilogue) -> tuple[Graph, list[Value]]:
        """The graph, and the Python numbers among its inputs."""
        trace, reads = self.trace, self.reader.arrays
        arrays = [read.value for read in reads]
        graph, numbers = trace.root.scope.close(arrays, epilogue.outputs)
        if any(value not in trace.inputs for value in numbers):
            raise UnsupportedError("A result depends on a value that belongs to an inner function's trace.")
        reusable = [n for n in self.donated if not (reads[n].tracer.storage.written or reads[n].members)]
        aliases = _aliases(graph, reusable, epilogue.result_count)
        numbered = {value: number for number, value in enumerate(arrays)}
        writes = {n: numbered[read.value] for n, read in epilogue.stored.items()}
        if trace.dynamic:
            trace.dynamic.guard()
            trace.dynamic.close()
        return Graph(graph.inputs, graph.nodes, graph.outputs, aliases | writes, frozenset(writes)), numbers


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def _clear_errors() -> Iterator[None]:
    """Gives our errors a location, and brings out our reason where a library that was given a tracer hides it."""
    try:
        yield
    except CinnError as error:
        error.location = error.location or user_location()
        raise
    except (ValueError, TypeError) as error:
        if isinstance(error.__cause__, ConcretizationError):
            raise error.__cause__ from None
        if "JAX" in str(error) and f"{Tracer.__module__}.Tracer" in str(error):
            problem = "One of JAX's functions was given a value that cinn is tracing."
            raise UnsupportedError(
                problem, failing_line(error), "Compile a program on JAX with cinn.jax.jit."
            ) from error
        raise


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [f"args[{number}]" for number in range(count)]
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [*names[:count], *(f"args[{number}]" for number in range(len(names), count))]


@structural
def _aliases(graph: Graph, donated: Sequence[int], count: int) -> dict[int, int]:
    """Pairs each of the first `count` outputs with a donated input of its type, in order."""
    free: dict[ArrayType, list[int]] = {}
    for number in reversed(donated):
        free.setdefault(graph.inputs[number].type, []).append(number)
    return {
        number: free[y.type].pop() for number, y in enumerate(graph.outputs[:count]) if y.shape and free.get(y.type)
    }
