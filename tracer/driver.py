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
from cinn.tracer.calls import TracedCall
from cinn.tracer.capture import guards
from cinn.tracer.capture.draws import has_drawn, hidden_state
from cinn.tracer.capture.ownership import Role, claim
from cinn.tracer.capture.reader import Reader
from cinn.tracer.capture.results import Epilogue
from cinn.tracer.capture.strategy import Retry, Strategy
from cinn.tracer.core.dynamic import Axes, DynamicSizes
from cinn.tracer.core.following import current_follower
from cinn.tracer.core.frames import Trace, current_frame
from cinn.tracer.core.handlers import Handlers
from cinn.tracer.core.locations import current_observer, failing_line, user_location
from cinn.tracer.core.operands import is_cupy_array
from cinn.tracer.core.ported import as_jax_passes, is_ported
from cinn.tracer.core.script import Script
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import methods as methods  # It completes the tracer.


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
    logs: frozenset[str] = frozenset()  # as in `Strategy`
    every_result: bool = False  # Even a result that is an argument, or a view of one, is an output of the graph.


def trace_call(request: Request) -> TracedCall:
    claim(getattr(inspect.unwrap(request.function), "__module__", None))
    strategy = Strategy(shared=request.eager, logs=request.logs, real_bools=request.eager)
    attempt = _Attempt(request, strategy, DynamicSizes(Script()) if request.dynamic else None)
    with _holding(current_frame, None), _holding(current_location, None), _clear_errors():
        while True:
            try:
                return attempt.run()
            except Exception as error:
                if (following := attempt.after(error)) is None:
                    raise
                attempt = following


class _Attempt:
    """One run of the function on tracers."""

    def __init__(self, request: Request, strategy: Strategy, dynamic: DynamicSizes | None) -> None:
        self.request = request
        self.trace = Trace(request.eager, request.check_bounds, dynamic)
        self.reader = Reader(self.trace, strategy)
        self.donated: list[int] = []  # the numbers of the arrays in donated arguments
        self.may_catch = False

    def run(self) -> TracedCall:
        trace, reader = self.trace, self.reader
        randomness = None if trace.eager else hidden_state()
        with _holding(current_follower, reader), _holding(traced_sizes, trace.dynamic and trace.dynamic.sizes):
            with trace.root:
                trace.is_ported = is_ported(self.request.function)
                args, kwargs = self._read_arguments()
                reader.mutables.clear()  # A function reaches the arguments only through variables.
                epilogue = Epilogue.of(reader, self._call(args, kwargs), self.request.every_result)
            guards.close(reader, epilogue)
            trace.outcomes.close(trace.script, trace.names)
            graph, numbers = self._graph(epilogue)
        if randomness and has_drawn(randomness):  # This is not refused, since another thread may have drawn.
            trace.script.require("False", "a random number that a library draws")
        inputs = [*(read.value for read in reader.arrays), *numbers]
        traced = TracedCall(
            graph,
            trace.script,
            input_names=[trace.names[value] for value in inputs],
            input_expressions=", ".join(trace.inputs[value].expression for value in inputs),
            fast_expressions=", ".join(trace.inputs[x].as_number or trace.inputs[x].expression for x in inputs),
            array_count=len(reader.arrays),
            devices=[is_cupy_array(read.array) for read in reader.arrays] + [False] * len(numbers),
            epilogue=epilogue.lines,
            may_catch=self.may_catch,
            logs=reader.strategy.logs | epilogue.grown,
        )
        trace.release()
        reader.release()
        return traced

    def after(self, error: Exception) -> _Attempt | None:
        """The attempt to make next, or None if `error` is the function's own."""
        strategy, dynamic = self._strategy_after(error), self.trace.dynamic
        if strategy != self.reader.strategy:
            return _Attempt(self.request, strategy, dynamic and dynamic.again(Script()))
        dynamic = dynamic and dynamic.after(error, Script())
        return _Attempt(self.request, strategy, dynamic) if dynamic else None

    def _strategy_after(self, error: Exception) -> Strategy:
        reader = self.reader
        if any(log.is_read for log in reader.logs) or (reader.logs and not isinstance(error, Retry)):
            return dataclasses.replace(reader.strategy, logs=frozenset())
        if isinstance(error, Retry):
            return error.strategy
        if isinstance(error.__cause__ or error, ConcretizationError | UnsupportedError) and reader.met_tuple_methods:
            return dataclasses.replace(reader.strategy, follows_tuples=True)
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
        is_private = self.trace.is_ported and not request.eager and key not in request.static
        return as_jax_passes(seen) if is_private else seen

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        handlers = Handlers(sys._getframe())
        try:
            function = self.reader.callable(self.request.function)
            with _holding(current_observer, handlers):
                result = function(*args, **kwargs)
        finally:
            try:
                handlers.raise_swallowed()
            finally:
                self.reader.watcher.undo_assignments()
        self.may_catch = handlers.may_catch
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
        writes = {n: numbered[read.value] for n, read in enumerate(epilogue.written, epilogue.result_count)}
        if trace.dynamic:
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
            raise UnsupportedError(problem, failing_line(error), "Import it from cinn, and not from jax.") from error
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
