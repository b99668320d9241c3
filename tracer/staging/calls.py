"""A traced call: a Graph, and the script that runs it in place of the function."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from cinn.prim.base.errors import CinnError, UnsupportedError
from cinn.prim.core.graph import Graph, is_local
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.symbolic.sizes import Size
from cinn.prim.transforms.specialise import detached
from cinn.tracer.core.bailing import Fallback, ListOverflow, RaiseReached
from cinn.tracer.core.frames import Input, Trace
from cinn.tracer.core.operands import is_cupy_array
from cinn.tracer.core.script import Script

Run = Callable[..., Any]  # of `args` and `kwargs`, and for a stage of its variables too


@dataclasses.dataclass(eq=False)
class TracedCall:
    """A whole call, or one stage of it."""

    graph: Graph
    script: Script
    input_names: list[str]  # for messages
    input_expressions: str  # of the script, with commas between
    fast_expressions: str  # the same for `try_call`, which takes Python's numbers as they are
    devices: list[bool]  # whether each input is CuPy's
    epilogue: list[str]  # the lines that write back and build the result from `out`
    may_catch: bool = False  # whether the function might catch an error that its compiled code raises
    may_bail: bool = False  # whether it has compiled loops or branches, which may meet a case for Python
    raises: bool = False  # whether it raises the user's own exceptions itself
    unstaged: Sequence[Fallback] = ()
    array_count: int = 0  # of the inputs, which come before the Python numbers, in a trace that has no stages
    has_chosen_sizes: bool = False  # whether it has symbolic sizes that the user did not name

    @property
    def is_empty(self) -> bool:
        """Whether it is a stage with nothing to compute."""
        return self.script.in_stages and not self.graph.nodes and not self.graph.outputs

    @property
    def on_device(self) -> bool:
        return any(self.devices)

    def depend_on_environment(self, *names: str) -> None:
        """Makes a call miss once one of these variables changes."""
        # `os.environ.get` would cost more than all the rest of a small call.
        data, pin = os.environ._data, self.script.pin  # type: ignore[attr-defined]
        for name in names:
            key = os.environ.encodekey(name)
            self.script.require(f"{pin(data.get)}({key!r}) == {data.get(key)!r}", f"the variable {name}")

    def runner(
        self,
        call: Callable[..., Any] | None,
        try_call: Callable[..., Any] | None = None,
        guarded: bool = True,
        retry: Callable[..., Any] | None = None,
    ) -> Run:
        """`run(args, kwargs)`: does what the function would, with `call` as the graph, or gives MISS.

        `retry(args, kwargs, error)` takes over a call whose graph has raised an error that is not the last word.
        """
        if call is None:
            return self.script.function(self.epilogue or ["pass"], guarded)
        pin = self.script.pin
        checked = pin(functools.partial(_checked_call, call, self.graph.input_types, self.devices))
        late = [f"if not ({condition}): return MISS" for condition, _ in self.script.late_guards if guarded]
        lines = ["try:", *(f" {line}" for line in late), "except Exception: return MISS"] if late else []
        lines += [f"out = {checked}({self.input_expressions})", "if out is None: return MISS"]
        if try_call is not None:
            lines = [
                f"out = {pin(try_call)}({self.fast_expressions})",
                "if out is None:",
                *(f" {line}" for line in lines),
            ]
        retry = retry if all(map(is_local, self.graph.nodes)) else None  # One rank cannot repeat a collective alone.
        if self.raises or (retry and (self.may_catch or self.may_bail)):
            lines = ["try:", *(f" {line}" for line in lines), f"except {pin(CinnError)} as error: out = error"]
            after = functools.partial(_after_error, retry, self.may_catch, self.may_bail)
            lines.append(f"if isinstance(out, Exception): return {pin(after)}(args, kwargs, out)")
        return self.script.function([*lines, *self.epilogue], guarded)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], *variables: Any) -> list[Any]:
        """The arrays that the graph would be given."""
        return self.script.function([f"return [{self.input_expressions}]"], False)(args, kwargs, *variables)

    def difference(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """What keeps this trace from serving another call."""
        if about := self.script.explainer()(args, kwargs, *[{}] * self.script.in_stages):
            return about
        inputs = [] if self.script.in_stages else self.inputs(args, kwargs)
        for name, x, type_, device in zip(self.input_names, inputs, self.graph.input_types, self.devices):
            if not _fits(x, type_, device):
                return f"the shape, dtype or kind of {name}"
        return "nothing"

    def guards_before(self, difference: str) -> int:
        """How many guards held in a call that had this `difference`."""
        return self.script.guards_before(difference)


def traced_call(
    trace: Trace, graph: Graph, sources: list[Value], on_device: Container[Value], lines: list[str], is_part: bool
) -> TracedCall:
    """`sources` are the trace's inputs that the graph takes. One that `is_part` of a trace is copied out of it."""
    inputs, names = [trace.inputs[x] for x in sources], [trace.names[x] for x in sources]
    graph, hidden = detached(graph, trace.aliases) if is_part else (graph, [])
    for name in hidden:
        assert trace.dynamic is not None
        inputs.append(Input(f"{trace.script.pin(np.empty)}(({trace.dynamic.variable_of(name)}, 0), bool)", None))
        names.append(f"the size `{name}`")
    return TracedCall(
        graph,
        trace.script,
        input_names=names,
        input_expressions=", ".join(x.expression for x in inputs),
        fast_expressions=", ".join(x.as_number or x.expression for x in inputs),
        devices=[x in on_device for x in sources] + [False] * len(hidden),
        epilogue=lines,
        may_bail=bool(trace.flow.staged) and not trace.flow.is_off,
        raises=trace.flow.may_raise and (trace.needs_tracers or not trace.script.in_stages),
        has_chosen_sizes=bool(trace.dynamic and trace.dynamic.chosen),
    )


def _after_error(retry: Any, may_catch: bool, may_bail: bool, args: Any, kwargs: Any, error: CinnError) -> Any:
    if retry and (may_catch or (may_bail and type(error) in (UnsupportedError, ListOverflow))):
        return retry(args, kwargs, error)
    raise error.exception() if isinstance(error, RaiseReached) else error


def _fits(x: Any, type_: ArrayType, device: bool) -> bool:
    if not (is_cupy_array(x) if device else type(x) is np.ndarray) or x.ndim != len(type_.shape):
        return False
    if any(type(wanted) is not Size and size != wanted for size, wanted in zip(x.shape, type_.shape)):
        return False  # The script has guarded the symbolic sizes.
    return bool(x.dtype == type_.dtype or (not x.dtype.isnative and x.dtype.newbyteorder() == type_.dtype))


def _checked_call(call: Callable[..., Any], types: list[ArrayType], devices: list[bool], *arrays: Any) -> Any:
    return call(*arrays) if all(map(_fits, arrays, types, devices)) else None
