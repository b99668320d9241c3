"""Traces an outermost call: to a Graph, and to the script that runs that graph in place of the function."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from cinn.prim.base.errors import CinnError, ConcretizationError, ShapeError, UnsupportedError
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, is_local
from cinn.prim.core.ir import ArrayType, current_location
from cinn.prim.symbolic.sizes import Size, structural, traced_sizes
from cinn.tracer import table as table  # It fills the table.
from cinn.tracer.capture import objects
from cinn.tracer.capture.callees import facts
from cinn.tracer.capture.draws import has_drawn, hidden_state
from cinn.tracer.capture.logs import LogIsRead
from cinn.tracer.capture.overlaps import overlaps_itself, placement, spans_for
from cinn.tracer.capture.ownership import Role, claim
from cinn.tracer.capture.plans import Plan
from cinn.tracer.capture.reader import Reader
from cinn.tracer.capture.results import Epilogue, can_write, overlapping, written_first
from cinn.tracer.core.dynamic import Axes, DynamicSizes
from cinn.tracer.core.frames import Trace, current_frame, refuse
from cinn.tracer.core.handlers import Handlers
from cinn.tracer.core.locations import current_observer, failing_line, user_location
from cinn.tracer.core.operands import is_array, is_cupy_array, plain_array
from cinn.tracer.core.script import MISS
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import methods as methods  # It completes the tracer.

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_PARAMETERS = ("args", "kwargs")

# Compiles and runs a graph on CuPy's arrays, which the evaluator cannot take. The package `cinn` provides it.
run_on_device: Callable[[Graph], Callable[..., Any]] | None = None


class _NeedsPlan(Exception):
    """The function has to be traced again, by another plan."""

    def __init__(self, reader: Reader, **changes: Any) -> None:
        self.plan = dataclasses.replace(reader.plan, **changes)


def _next_plan(error: Exception, reader: Reader) -> Plan:
    if any(log.is_read for log in reader.logs) or (reader.logs and not isinstance(error, _NeedsPlan)):
        return dataclasses.replace(reader.plan, logs=frozenset())
    if isinstance(error, _NeedsPlan):
        return error.plan
    if isinstance(error.__cause__ or error, ConcretizationError | UnsupportedError) and reader.met_tuple_methods:
        return dataclasses.replace(reader.plan, follows_tuples=True)
    return reader.plan


class TracedCall:
    """A call, traced. `static` holds the positions and names of the arguments whose numbers are not inputs."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        static: Container[int | str] = (),
        donated: Container[int | str] = (),
        once: bool = False,
        check_bounds: bool = True,
        dynamic: Mapping[int | str, Axes] | None = None,
        logs: frozenset[str] = frozenset(),
    ) -> None:
        claim(getattr(inspect.unwrap(function), "__module__", None))
        outer = current_frame.set(None), current_location.set(None)
        try:
            trace, plan = Trace(once, check_bounds), Plan(shared=once, logs=logs, real_bools=once)
            trace.dynamic = DynamicSizes(trace.script) if dynamic else None
            while True:
                sizes = trace.dynamic
                token = traced_sizes.set(sizes.sizes if sizes else None)
                try:
                    self._trace(function, args, kwargs, static, donated, dynamic or {}, trace, plan)
                    break
                except Exception as error:
                    wanted, trace = _next_plan(error, trace.reader), Trace(once, check_bounds)
                    if wanted != plan:
                        trace.dynamic, plan = sizes and sizes.again(trace.script), wanted
                    elif sizes and (attempt := sizes.after(error, trace.script)):
                        trace.dynamic = attempt
                    else:
                        raise
                finally:
                    traced_sizes.reset(token)
        except CinnError as error:
            error.location = error.location or user_location()
            raise
        except (ValueError, TypeError) as error:  # A library that fails to convert a tracer may hide our reason.
            if isinstance(error.__cause__, ConcretizationError):
                raise error.__cause__ from None
            if "JAX" in str(error) and f"{Tracer.__module__}.Tracer" in str(error):
                problem = "One of JAX's functions was given a value that cinn is tracing."
                raise UnsupportedError(
                    problem, failing_line(error), "Import it from cinn, and not from jax."
                ) from error
            raise
        finally:
            current_location.reset(outer[1])
            current_frame.reset(outer[0])

    def _trace(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        static: Container[int | str],
        donated: Container[int | str],
        dynamic: Mapping[int | str, Axes],
        trace: Trace,
        plan: Plan,
    ) -> None:
        script = self._script = trace.script
        reader = trace.reader = Reader(trace, plan)
        script.require(f"[*kwargs] == {script.pin(list(kwargs))}" if kwargs else "not kwargs", "the keyword arguments")
        sources = [
            *script.unpack("args", len(args), "the number of arguments"),
            *(script.let(f"kwargs[{name!r}]") for name in kwargs),
        ]
        names = [*parameter_names(function, len(args)), *kwargs]
        given: list[Any] = []
        reusable: list[int] = []
        randomness = None if trace.once else hidden_state()
        with trace.root:
            for key, name, arg, source in zip([*range(len(args)), *kwargs], names, [*args, *kwargs.values()], sources):
                first = len(reader.arrays)
                if trace.dynamic:
                    trace.dynamic.axes = dynamic.get(key, {})
                given.append(
                    reader.read(
                        arg, source, f"the argument `{name}`", Role.CONSTANT if key in static else Role.ARGUMENT
                    )
                )
                reusable += range(first, len(reader.arrays)) if key in donated else ()
                if trace.dynamic:
                    trace.dynamic.axes = {}
                    if dynamic.get(key) and arg is not None and len(reader.arrays) == first:
                        raise ShapeError(f"dynamic_axes names the argument `{name}`, which holds no array.")
            try:
                result = self._call(
                    reader.callable(function), given[: len(args)], dict(zip(kwargs, given[len(args) :]))
                )
            finally:
                reader.watcher.undo_assignments()
            reader.functions.close()
            epilogue = Epilogue(reader, result)
        if any(log.is_read for log in reader.logs):
            raise LogIsRead
        self.logs = plan.logs | epilogue.grown  # for the next trace, which a growing list would make necessary
        codes = [code for space in reader.functions.spaces.values() for code in space.codes]
        if reader.has_traced_bools and not plan.real_bools and any(facts(code).compares_to_bools for code in codes):
            raise _NeedsPlan(reader, real_bools=True)
        reader.watcher.close(codes)
        if any(facts(code).compares_identities for code in codes if code.co_filename != "<string>"):
            _guard_identities(reader)
        _guard_changes(reader, epilogue)
        trace.outcomes.close(script, trace.names)
        arrays = [read.value for read in reader.arrays]
        graph, scalars = trace.root.scope.close(arrays, epilogue.outputs)
        if any(value not in trace.inputs for value in scalars):
            raise UnsupportedError("A result depends on a value that belongs to an inner function's trace.")
        reusable = [n for n in reusable if not (reader.arrays[n].tracer.storage.written or reader.arrays[n].members)]
        aliases = _aliases(graph, reusable, epilogue.result_count)
        # An argument that is written back may as well be computed where it is.
        written = enumerate(epilogue.written, epilogue.result_count)
        aliases |= {n: arrays.index(read.value) for n, read in written if read.members is None}
        if trace.dynamic:
            trace.dynamic.close()
        self.graph = Graph(graph.inputs, graph.nodes, graph.outputs, aliases)
        self.on_device = reader.on_device
        self._devices = [is_cupy_array(read.array) for read in reader.arrays] + [False] * len(scalars)
        if randomness and has_drawn(randomness):
            # It is not refused, since another thread may have drawn.
            script.require("False", "a random number that a library draws")
        self._inputs = ", ".join(trace.inputs[value].expression for value in (*arrays, *scalars))
        self._epilogue, self.array_count = epilogue.lines, len(arrays)
        self.input_names = [trace.names[value] for value in (*arrays, *scalars)]
        trace.release()

    def _call(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        handlers = Handlers(sys._getframe())
        token = current_observer.set(handlers)
        try:
            return function(*args, **kwargs)
        finally:
            current_observer.reset(token)
            self._may_catch = handlers.may_catch
            handlers.raise_swallowed()

    def depend_on_environment(self, *names: str) -> None:
        """Makes a call miss once one of these variables changes."""
        # `os.environ.get` would cost more than all the rest of a small call.
        data, pin = os.environ._data, self._script.pin  # type: ignore[attr-defined]
        for name in names:
            key = os.environ.encodekey(name)
            self._script.require(f"{pin(data.get)}({key!r}) == {data.get(key)!r}", f"the variable {name}")

    def runner(
        self,
        call: Callable[..., Any],
        try_call: Callable[..., Any] | None = None,
        guarded: bool = True,
        retry: Run | None = None,
    ) -> Run:
        """`run(args, kwargs)`: does what the function would, with `call` as the graph, or gives MISS.

        `retry` takes over a call in which the graph raises an error that the function might have caught.
        """
        pin = self._script.pin
        checked = pin(functools.partial(_checked_call, call, self.graph.input_types, self._devices))
        lines = [f"out = {checked}({self._inputs})", "if out is None: return MISS"]
        if try_call is not None:
            lines = [f"out = {pin(try_call)}({self._inputs})", "if out is None:", *(f" {line}" for line in lines)]
        # One rank cannot repeat a collective alone.
        if retry and self._may_catch and all(map(is_local, self.graph.nodes)):
            lines = ["try:", *(f" {line}" for line in lines), f"except {pin(CinnError)}: out = None"]
            lines.append(f"if out is None: return {pin(retry)}(args, kwargs)")
        return self._script.function(_PARAMETERS, [*lines, *self._epilogue], guarded)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The arrays that the graph would be given."""
        return self._script.function(_PARAMETERS, [f"return [{self._inputs}]"], False)(args, kwargs)

    def difference(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """What keeps this trace from serving another call."""
        if about := self._script.explainer(_PARAMETERS)(args, kwargs):
            return about
        inputs = self.inputs(args, kwargs)
        for name, x, type_, device in zip(self.input_names, inputs, self.graph.input_types, self._devices):
            if not _fits(x, type_, device):
                return f"the shape, dtype or kind of {name}"
        return "nothing"

    def guards_before(self, difference: str) -> int:
        """How many guards held in a call that had this `difference`."""
        return self._script.guards_before(difference)


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [f"args[{number}]" for number in range(count)]
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [*names[:count], *(f"args[{number}]" for number in range(len(names), count))]


def _guard_changes(reader: Reader, epilogue: Epilogue) -> None:
    """A change to one thing must not be a change to another that the trace took to be separate."""
    script = reader.script
    placed = {placement(array) for read in reader.arrays for array, _, _ in read.members or ()}
    if placed != reader.plan.spans.keys():  # Only its members vouch for the memory of a span.
        refuse("The function writes to arrays that overlap in memory, and makes views of them anew on each run.")
    if epilogue.written:
        reads, count = written_first(reader.arrays), len(epilogue.written)
        for read in reads[:count]:
            if overlaps_itself(read.array):
                refuse(f"The function writes to {read.about}, whose elements overlap in memory.", "Pass a copy.")
        if pair := overlapping([read.array for read in reads], count):
            first, second = (reads[number] for number in pair)
            if first.array is second.array and not reader.shared:
                raise _NeedsPlan(reader, shared=True)
            spans = (
                {} if reader.trace.dynamic else spans_for([read.array for read in reads], [first.array, second.array])
            )
            if spans and first.members is second.members is None and spans.keys().isdisjoint(reader.plan.spans):
                raise _NeedsPlan(reader, spans={**reader.plan.spans, **spans})
            raise UnsupportedError(
                f"The function writes to {first.about}, which overlaps {second.about} in memory.",
                advice="Pass the array that holds both and take the views inside the function, or pass a copy.",
            )
        listed = "".join(f"{read.source}, " for read in reads)
        script.require(f"{script.pin(can_write)}(({listed}), {count})", "the memory of an array that is written to")
    if epilogue.changed:
        reals = _containers_and_objects(reader)
        others = [source for source in reals if source not in epilogue.changed]
        if not _apart([reals[source] for source in epilogue.changed], [reals[source] for source in others]):
            raise _NeedsPlan(reader, shared=True, logs=frozenset())
        groups = (f"[{', '.join(group)}]" for group in (epilogue.changed, others))
        script.require(f"{script.pin(_apart)}({', '.join(groups)})", "which arguments are the same object")
    for read in (read for read in reader.arrays if read.tracer.storage.reinterpreted):
        if not read.array.dtype.isnative:
            refuse(f"The function views the bytes of {read.about}, which are not in this machine's order.")
        script.require(f"{read.source}.dtype.isnative", f"the byte order of {read.about}")
    if reader.trace.layout_matters:
        for read in reader.arrays:
            script.require(f"{read.source}.strides == {read.array.strides}", f"the memory layout of {read.about}")


def _containers_and_objects(reader: Reader) -> dict[str, Any]:
    reals = {read.source: read.real for read in reader.containers} | {log.source: log.real for log in reader.logs}
    return reals | {state.source: state.real for state in map(objects.state_of, reader.proxies)}  # type: ignore[attr-defined, return-value]


def _guard_identities(reader: Reader) -> None:
    """For code that uses `is`: things are the same in the trace exactly if they are the same in the call."""
    arrays = {read.source: read.array for read in reader.arrays if not read.tracer.scalar}
    for reals in (arrays, _containers_and_objects(reader)):
        if not _apart(list(reals.values()), []):
            if not reader.shared:
                raise _NeedsPlan(reader, shared=True)
        elif len(reals) > 1:
            listed = ", ".join(f"id({source})" for source in reals)
            reader.script.require(f"len({{{listed}}}) == {len(reals)}", "which arguments are the same object")


def _apart(changed: list[Any], others: list[Any]) -> bool:
    identities = set(map(id, changed))
    return len(identities) == len(changed) and identities.isdisjoint(map(id, others))


@structural
def _aliases(graph: Graph, donated: Sequence[int], count: int) -> dict[int, int]:
    """Pairs each of the first `count` outputs with a donated input of its type, in order."""
    free: dict[ArrayType, list[int]] = {}
    for number in reversed(donated):
        free.setdefault(graph.inputs[number].type, []).append(number)
    return {
        number: free[y.type].pop() for number, y in enumerate(graph.outputs[:count]) if y.shape and free.get(y.type)
    }


def _fits(x: Any, type_: ArrayType, device: bool) -> bool:
    if not (is_cupy_array(x) if device else type(x) is np.ndarray) or x.ndim != len(type_.shape):
        return False
    if any(type(wanted) is not Size and size != wanted for size, wanted in zip(x.shape, type_.shape)):
        return False  # The script has guarded the symbolic sizes.
    return bool(x.dtype == type_.dtype or (not x.dtype.isnative and x.dtype.newbyteorder() == type_.dtype))


def _checked_call(call: Callable[..., Any], types: list[ArrayType], devices: list[bool], *arrays: Any) -> Any:
    return call(*arrays) if all(map(_fits, arrays, types, devices)) else None


def run_once(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    prepare: Callable[[TracedCall], Callable[..., Any]],
) -> Any:
    """Traces a call with every value known, and runs its graph by what `prepare` gives."""
    traced = TracedCall(function, args, kwargs, once=True)
    result = traced.runner(prepare(traced), guarded=False)(args, kwargs)
    if result is MISS:
        raise UnsupportedError("An array changed its shape or dtype while the function was traced.", user_location())
    return result


def evaluate_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls one of our own functions outside any trace, with NumPy doing the work."""

    def prepare(traced: TracedCall) -> Callable[..., Any]:
        if traced.on_device and run_on_device:
            return run_on_device(traced.graph)
        return functools.partial(_evaluated, traced.graph)

    return run_once(function, args, kwargs, prepare)


def _evaluated(graph: Graph, *arrays: Any) -> tuple[Any, ...]:
    native = [np.asarray(plain_array(x) if is_array(x) else x, y.dtype) for x, y in zip(arrays, graph.inputs)]
    return tuple(np.array(y, order="C")[()] for y in evaluate(graph, *native))
