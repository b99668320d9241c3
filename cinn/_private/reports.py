"""`explain` and `profile`."""

from __future__ import annotations

import functools
import math
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from cinn._private.jit import Jitted, jit
from cinn._private.programs import choose_target, lower_anew
from cinn.lowering.ir.program import LoopNote
from cinn.lowering.layouts import large_inputs, layouts_of, reading_in_place, stretches
from cinn.lowering.report.as_html import as_html, overview_as_html
from cinn.lowering.report.as_text import as_text, overview_as_text
from cinn.lowering.report.findings import Findings, InPython, Section, python_section
from cinn.lowering.report.rows import in_step
from cinn.lowering.report.widening import widenings
from cinn.prim.base.errors import CinnError, DTypeError, UnsupportedError
from cinn.prim.core.graph import Graph
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import user_location
from cinn.tracer.running import as_trouble, may_be_ours
from cinn.tracer.staging.cutting import StageRun


class Report(Findings):
    """It prints as a table, and a notebook shows it as HTML."""

    in_python: Sequence[InPython] = ()

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


class StagedReport:
    """For a function that runs in part as Python: the places `in_python`, and a Report for each of the `stages`."""

    def __init__(
        self, name: str, stages: list[tuple[Report, int]], in_python: list[InPython], trouble: CinnError | None
    ) -> None:
        """Each stage comes with how often it runs. With `trouble`, the whole function runs as Python."""
        self.stages, self.in_python = [report for report, _ in stages], in_python
        self.bytes_moved = sum(report.bytes_moved * runs for report, runs in stages)
        self.peak_bytes = max((report.peak_bytes for report in self.stages), default=0)
        self.loops = [note for report in self.stages for note in report.loops]
        self.copies = [copy for report in self.stages for copy in report.copies]
        counts = (len(stages), "compiled stage"), (len(in_python), "place")
        stage_count, place_count = (f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)
        self.heading, self._section = f"{name}: {stage_count}, and {place_count} in Python", python_section(in_python)
        if trouble:
            self.in_python = [InPython(trouble.problem, trouble.location, 1, math.nan, 1.0)]
            self.heading = f"{name} runs as plain Python"
            self._section = Section("Because", [(f"{trouble.problem} {trouble.advice or ''}", trouble.location)])

    def __repr__(self) -> str:
        return "\n\n".join([overview_as_text(self.heading, [self._section]), *map(as_text, self.stages)])

    def _repr_html_(self) -> str:
        return "\n".join([overview_as_html(self.heading, [self._section]), *map(as_html, self.stages)])


def explain(f: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Any:
    """How `f`, jitted or not, is compiled for these arguments. No device is needed.

    The report has each kernel with its source lines and the bytes that it moves, the peak memory, why neighbours were
    not fused, the arrays that are copied, and where values widen to float64. Nothing is run, unless a part of `f`
    runs as Python: then `f` is run once, on copies of its arrays, and the report lists those places too.
    """
    return _report("explain", f, args, kwargs, target)


def profile(f: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Any:
    """As `explain`, with each step's measured time and its share of the machine's copy bandwidth.

    The compiled program runs many times, and so do its callbacks. The arguments are left as they are.
    """
    return _report("profile", f, args, kwargs, target)


def _report(kind: str, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None) -> Any:
    if not callable(f):
        raise DTypeError(f"`{kind}` needs a function, not {type(f).__name__}.", user_location())
    if current_frame.get() is not None:
        raise UnsupportedError(f"`{kind}` cannot be traced.", user_location(), "Call it outside the traced function.")
    of_jax = getattr(sys.modules.get("cinn.jax._jit"), "JaxJitted", Jitted)  # JAX may not be loaded.
    while isinstance(f, functools.partial) and isinstance(f.func, Jitted | of_jax):  # A bound method is one too.
        f, args, kwargs = f.func, (*f.args, *args), {**f.keywords, **kwargs}
    if isinstance(f, types.MethodType) and isinstance(f.__func__, of_jax):
        f, args = f.__func__, (f.__self__, *args)
    name = str(getattr(f, "__qualname__", type(f).__name__)).rpartition("<locals>.")[2]
    if isinstance(f, of_jax) and not isinstance(f, Jitted):
        call, chosen, leaves = f.rehearse(args, kwargs, target)
        inputs = call.inputs(leaves, chosen == "cuda") if kind == "profile" else []
        return _of_graph(name, call.graph, chosen, call.input_names, inputs, kind == "profile")
    jitted = f if isinstance(f, Jitted) else jit(f)
    try:
        steps = jitted._rehearse(args, kwargs)
        if kind == "profile" and steps[0].traced.script.in_stages:  # The first call of a routine is often its slowest.
            steps = jitted._rehearse(args, kwargs)
    except Exception as error:
        trouble = as_trouble(error)
        if trouble is None or not may_be_ours(error) or isinstance(error, DTypeError) or not jitted._may_run_plainly:
            raise
        return StagedReport(name, [], [], trouble)
    target = target or jitted._options.target
    if not steps[0].traced.script.in_stages:
        return _of_one(name, steps[0], target, kind == "profile")
    computing = [step for step in steps if not step.traced.is_empty] or steps
    computing[0].traced.unstaged = steps[0].traced.unstaged
    alike: dict[Any, list[StageRun]] = {}
    for step in (step for step in steps if not step.traced.is_empty):
        alike.setdefault((step.traced.graph.key, step.location), []).append(step)
    reports = [
        (
            _of_one(f"Stage {number}{f' ({len(each)} times)' * (len(each) > 1)}", each[0], target, kind == "profile"),
            each,
        )
        for number, each in enumerate(alike.values(), 1)
    ]
    compiled = sum(
        len(each) * report.seconds if report.seconds else sum(step.whole_seconds - step.seconds for step in each)
        for report, each in reports
    )
    return StagedReport(name, [(report, len(each)) for report, each in reports], _places(steps[:-1], compiled), None)


def _places(steps: list[StageRun], compiled_seconds: float) -> list[InPython]:
    total = compiled_seconds + sum(step.seconds for step in steps)
    places: dict[tuple[str, Any], list[float]] = {}
    for step in steps:
        places.setdefault((step.name, step.location), []).append(step.seconds)
    return [InPython(name, at, len(each), sum(each), sum(each) / (total or 1)) for (name, at), each in places.items()]


def _of_one(name: str, step: StageRun, target: str | None, timed: bool) -> Report:
    traced = step.traced
    report = _of_graph(
        name, traced.graph, choose_target(target, traced.on_device), traced.input_names, step.inputs, timed
    )
    report.loops = [*report.loops, *(LoopNote(x.how, x.why, x.location) for x in traced.unstaged)]
    return report


def _of_graph(name: str, graph: Graph, target: str, names: Sequence[str], inputs: list[Any], timed: bool) -> Report:
    if layouts := layouts_of(graph, large_inputs(graph), inputs, target != "cpu"):
        graph, inputs = reading_in_place(graph, layouts), stretches(layouts, inputs)
    lowered = lower_anew(graph, target)
    survey, token = lowered.survey(), in_step.set(not graph.is_local)
    try:
        timing = survey.measure(inputs) if timed else None
    finally:
        in_step.reset(token)
    widened = widenings(lowered.graph_as_run, names)
    return Report(name, target, lowered.program, names, widened, survey, timing, timed, lowered.size_notes, inputs)
