"""`explain` and `profile`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from cinn._private.jit import Jitted, jit
from cinn._private.shapes import with_arrays
from cinn.lowering.report.as_html import as_html
from cinn.lowering.report.as_text import as_text
from cinn.lowering.report.findings import Findings
from cinn.lowering.report.rows import in_step
from cinn.lowering.report.widening import widenings
from cinn.prim.base.errors import DTypeError, UnsupportedError
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import user_location


class Report(Findings):
    """It prints as a table, and a notebook shows it as HTML."""

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def explain(f: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Report:
    """How `f`, jitted or not, is compiled for these arguments. Nothing is run, and no device is needed.

    The report has each kernel with its source lines and the bytes that it moves, the peak memory, why neighbours were
    not fused, the arrays that are copied, and where values widen to float64.
    """
    return _report("explain", f, args, kwargs, target)


def profile(f: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Report:
    """As `explain`, with each step's measured time and its share of the machine's copy bandwidth.

    The compiled program runs many times, and so do its callbacks. The arguments are left as they are.
    """
    return _report("profile", f, args, kwargs, target)


def _report(kind: str, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None) -> Report:
    if not callable(f):
        raise DTypeError(f"`{kind}` needs a function, not {type(f).__name__}.", user_location())
    if current_frame.get() is not None:
        raise UnsupportedError(f"`{kind}` cannot be traced.", user_location(), "Call it outside the traced function.")
    while isinstance(f, functools.partial) and isinstance(f.func, Jitted):  # A bound method is one too.
        f, args, kwargs = f.func, (*f.args, *args), {**f.keywords, **kwargs}
    args, kwargs = tuple(map(with_arrays, args)), with_arrays(kwargs)
    lowered = (f if isinstance(f, Jitted) else jit(f)).lower(*args, target=target, **kwargs)
    traced, survey, timed = lowered._traced, lowered.survey(), kind == "profile"
    inputs = traced.inputs(args, kwargs)
    token = in_step.set(not traced.graph.is_local)
    try:
        timing = survey.measure(inputs) if timed else None
    finally:
        in_step.reset(token)
    name = str(getattr(f, "__qualname__", type(f).__name__)).rpartition("<locals>.")[2]
    names, widened = traced.input_names, widenings(lowered.graph_as_run, traced.input_names)
    return Report(
        name, lowered.target_name, lowered.program, names, widened, survey, timing, timed, lowered.size_notes, inputs
    )
