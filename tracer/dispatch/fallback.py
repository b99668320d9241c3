"""What becomes of a call that cannot be compiled: a constant, a call-out, a node of the graph, or an error."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from cinn.prim.base.bits import bits_differ
from cinn.prim.base.errors import ConcretizationError
from cinn.prim.symbolic.sizes import Size
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import (
    Frame,
    can_have,
    carries_derivative,
    concrete,
    current_frame,
    escaped,
    is_steady,
    refuse,
    runs_once,
)
from cinn.tracer.core.interfaces import is_opaque
from cinn.tracer.core.locations import current_observer, noted, user_location
from cinn.tracer.core.operands import FOR_A_DERIVATIVE, as_value, wrap
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.arguments import Contents, substituted
from cinn.tracer.dispatch.facts import NEED_ARRAYS, NUMERIC, SINKS, facts_of, real_of
from cinn.tracer.dispatch.late_text import call_with_text, opened

Copies = list[tuple[Tracer, np.ndarray, np.ndarray]]  # a tracer, the array that stood for it, and what that held

# The sizes of their results depend on the data, and they write to no argument.
RAGGED = {
    *("nonzero", "flatnonzero", "argwhere", "extract", "compress", "trim_zeros", "unique", "unique_all", "repeat"),
    *("unique_counts", "unique_inverse", "unique_values", "union1d", "intersect1d", "setdiff1d", "setxor1d", "delete"),
}
_SHOWING = {"print", "pprint", "write", "flush", "debug", "info", "warning", "warn", "error", "critical", "log"}
_OTHER_WAYS = {
    "scipy.linalg": "cinn.scipy.linalg and np.linalg have derivatives of the common factorisations and solvers.",
    "scipy.sparse": "A product with a sparse matrix has a derivative, and so has cinn.scipy.sparse.linalg.cg.",
    "scipy.interpolate": "np.interp and np.polynomial have derivatives.",
    "scipy.optimize": "cinn.lax.custom_root differentiates a solver's result.",
    "scipy.integrate": "np.trapezoid has a derivative, and so has a solver that is written with NumPy.",
    "numba": "The `py_func` of a Numba function is traced like any other function.",
    "pandas": "`.to_numpy()` gives an array to compute with.",
    "xarray": "`.values` gives an array to compute with.",
    "jax": "Compile a program on JAX with cinn.jax.jit, and take its derivatives with JAX's own transforms.",
}


def call_out(call: CallOut, folds: bool = True) -> Any:
    """The result of `call` as the trace sees it. With `folds`, a pure call on known values is made only now."""
    frame = current_frame.get()
    if frame is None:
        function, args, kwargs = substituted((call.function, call.args, dict(call.kwargs)), _outside_a_trace)
        return function(*args, **kwargs)
    trace = frame.trace
    given = Contents(call.args, dict(call.kwargs))
    values = [x.read() for x in given.tracers]
    receiver = [call.function] if is_opaque(call.function) else []
    if trace.differentiated and (
        any(map(carries_derivative, values)) or any(facts_of(x).is_tainted for x in (*given.opaques, *receiver))
    ):
        call = dataclasses.replace(call, is_differentiated=True)
    elif folds and _is_constant(call, given, frame):
        result, copies = on_known_values(call)
        if trace.is_strict or _are_values(result, call.package):
            return adopted(result, copies, call)
    if frame.region:
        return _in_region(call, given, frame)
    is_at_hand = all(map(can_have, values))
    if given.tracers and (call.is_differentiated or not is_at_hand) and _may_take_tracers(call, given, frame):
        try:
            function, args, kwargs = substituted((call.function, call.args, dict(call.kwargs)), _as_it_is)
            return function(*args, **kwargs)
        except ConcretizationError:
            if not is_at_hand:
                raise
    if trace.is_strict:
        _refuse_strictly(call)
    if not is_at_hand or (not runs_once(frame) and not _is_repeatable(call)):
        return _in_graph(call, frame)
    result = trace.outside.call(call)
    if call.is_differentiated and _loses_derivative(call, result):
        refuse_derivative(call)
    return trace.outside.handed_over(result)


def _outside_a_trace(x: Any) -> Any:
    if type(x) is Tracer:
        raise escaped()
    return real_of(x) if is_opaque(x) else x.value


def _as_it_is(x: Any) -> Any:
    return real_of(x) if is_opaque(x) else x


def _is_constant(call: CallOut, given: Contents, frame: Frame) -> bool:
    """Whether to make the call now, and guard what it is given."""
    trace = frame.trace
    if call.effect is not Effect.PURE or given.opaques:
        return False
    if trace.history and not trace.is_strict and (given.has_sizes or (given.has_code and frame is trace.root)):
        return False
    return is_steady([x.read() for x in given.tracers], call.name)


def _are_values(result: Any, package: str) -> bool:
    """Whether one result can serve every call, which a mutable object of a library's cannot."""
    if isinstance(result, tuple | list):
        return all(_are_values(item, package) for item in result)
    if isinstance(result, np.ndarray):
        return type(result) is np.ndarray and result.dtype.kind in "biufc"
    return package != "scipy" or result is None or np.isscalar(result)


def _may_take_tracers(call: CallOut, given: Contents, frame: Frame) -> bool:
    """Another library's function may work through NumPy's protocols. What an object holds would go stale."""
    if call.package in NEED_ARRAYS or call.package in sys.stdlib_module_names or not is_opaque(call.function):
        return False
    facts = facts_of(call.function)
    return frame.trace.eager or (not given.opaques and facts.source is None and facts.owner is None)


def _is_repeatable(call: CallOut) -> bool:
    return call.effect in (Effect.PURE, Effect.READ) or (call.effect is Effect.ACT and call.package in NUMERIC)


def _only_shows(call: CallOut) -> bool:
    return call.package in SINKS and call.name.strip("`").rpartition(".")[2] in _SHOWING


def _in_region(call: CallOut, given: Contents, frame: Frame) -> Any:
    """Inside a compiled loop or branch of Python's. What is refused here leaves that statement to Python."""
    trace = frame.trace
    if call.effect is Effect.DRAW and (drawn := frame.region.draw(call)) is not NotImplemented:
        return drawn
    if given.tracers and _may_take_tracers(call, given, frame) and call.effect is Effect.PURE:
        function, args, kwargs = substituted((call.function, call.args, dict(call.kwargs)), _as_it_is)
        return function(*args, **kwargs)
    if trace.is_strict:
        _refuse_strictly(call)
    if (
        _only_shows(call)
        and frame.region.is_long
        and not given.has_code
        and call.name.strip("`").rpartition(".")[2] != "write"
    ):
        trace.flow.showing.update(frame.region.statements)
        parts = opened((call.function, call.args, dict(call.kwargs)))
        shown = dataclasses.replace(call, function=call_with_text, args=parts, kwargs={})
        return trace.outside.call_in_graph(shown, gives_result=False)
    is_plain = call.effect is Effect.PURE and not (call.is_ragged or given.opaques or given.has_code)
    if not is_plain or trace.differentiated or not frame.region.is_long or call.package == "text":
        refuse(f"{call.name[0].upper()}{call.name[1:]} runs as Python.")
    trace.flow.may_bail = frame.region.calls_python = True
    current_observer.get().may_catch = True  # type: ignore[union-attr]  # Its results may change their shapes.
    return trace.outside.call_in_graph(call, gives_result=True)


def _in_graph(call: CallOut, frame: Frame) -> Any:
    """For a body that is traced once and runs many times, or on values that no call can hand to Python."""
    while frame.runs_once and frame.parent is not None:
        frame = frame.parent
    if _only_shows(call):
        return frame.trace.outside.call_in_graph(call, gives_result=False)
    if call.effect is Effect.DRAW:
        problem = f"Random numbers from {call.name} would be drawn once for all of `{frame.kind}`."
        refuse(problem, "Draw them outside and pass them in, or use cinn.random with a key.")
    is_in_rule = frame.kind.startswith("custom")
    if call.is_differentiated and not is_in_rule:
        refuse_derivative(call)
    if not is_in_rule and not _is_repeatable(call):
        problem = f"{call.name} runs as Python, which it cannot do in the function given to `{frame.kind}`."
        refuse(problem, "Call it outside, or through cinn.pure_callback or cinn.debug.callback.")
    return frame.trace.outside.call_in_graph(call, gives_result=True)


def _refuse_strictly(call: CallOut) -> NoReturn:
    if call.is_ragged:
        problem = f"The shape of the result of {call.name} depends on traced data, so it would run as Python."
        advice = "Keep the full shape and use a mask with np.where, or leave out `strict=True`."
        raise noted(ConcretizationError(problem, user_location(), advice))
    advice = _OTHER_WAYS["jax"] if call.package.startswith("jax") else "Call it outside, or leave out `strict=True`."
    refuse(f"{call.name[0].upper()}{call.name[1:]} cannot be compiled, and would run as Python.", advice)


def _loses_derivative(call: CallOut, result: Any) -> bool:
    """It does if it gives inexact numbers, or may have put them into an object."""
    if is_opaque(result):
        return issubclass(facts_of(result).cls, np.ndarray | np.generic | float | complex)
    is_method = not is_opaque(call.function) or facts_of(call.function).owner is not None
    return result is None and call.effect is Effect.ACT and is_method and call.package not in SINKS


def refuse_derivative(call: CallOut) -> NoReturn:
    origins = [facts_of(x) for x in Contents(call.function, call.args).opaques]
    name = next((facts.name for facts in origins if facts.is_tainted and facts.is_result), call.name)
    homes = [name.strip("`"), call.package, *(facts.cls.__module__ for facts in origins)]
    ways = [way for home, way in _OTHER_WAYS.items() if any(each.startswith(home) for each in homes)]
    refuse(
        f"A derivative would have to pass through {name}, which runs as Python.",
        " ".join([FOR_A_DERIVATIVE, *ways[:1]]),
    )


def on_known_values(call: CallOut) -> tuple[Any, Copies]:
    """Makes the call now, on copies of the arrays."""
    copies: dict[int, tuple[Tracer, np.ndarray, np.ndarray]] = {}

    def known(x: Any) -> Any:
        if type(x) is not Tracer:
            return x.specialise() if type(x) is Size else real_of(x)
        array = concrete(x.read(), "")
        if x.scalar:
            return array.item() if x.weak else array[()]
        return copies.setdefault(id(x), (x, array.copy(), array))[1]

    function, args, kwargs = substituted((call.function, call.args, dict(call.kwargs)), known)
    return function(*args, **kwargs), list(copies.values())


def adopted(result: Any, copies: Copies, call: CallOut, other: Callable[[Any], Any] = lambda x: x) -> Any:
    """Brings what `on_known_values` gave into the trace, with the writes. `other` takes what is no array."""
    for x, copy, array in copies:
        if copy.tobytes() != array.tobytes():
            if call.is_differentiated:
                refuse_derivative(call)
            x.write(as_value(copy), as_value(bits_differ(copy, array)))
    return _adopted(result, copies, call.is_differentiated, other)


def _adopted(result: Any, copies: Sequence[Any], is_tainted: bool, other: Callable[[Any], Any]) -> Any:
    if type(result) in (tuple, list) or (isinstance(result, tuple) and hasattr(result, "_fields")):
        items = [_adopted(item, copies, is_tainted, other) for item in result]
        if all(a is b for a, b in zip(items, result)):
            return result
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    if type(result) is not np.ndarray or result.dtype.kind not in ("biu" if is_tainted else "biufc"):
        return other(result)
    tracer = wrap(result)
    if isinstance(result.base, memoryview | bytearray) and result.flags.writeable:
        tracer.stand_for_foreign_memory()
    for x, copy, _ in copies:
        if result is copy:
            return x
        if np.may_share_memory(result, copy):
            tracer.storage.may_alias(x.storage)
    return tracer


def untraceable(name: str, theirs: Callable[..., Any], effect: Effect = Effect.PURE) -> Callable[..., Any]:
    """Stands for a function of NumPy's, SciPy's or Python's that is not in the table."""
    package = "scipy" if name.startswith("scipy.") else "numpy"

    def call(*args: Any, **kwargs: Any) -> Any:
        ragged = name in RAGGED
        return call_out(CallOut(f"`{name}`", theirs, args, kwargs, effect, package, ragged, ragged))

    call.__name__ = call.__qualname__ = name.rpartition(".")[2]
    call.theirs = theirs  # type: ignore[attr-defined]
    return call
