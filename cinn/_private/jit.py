"""`jit`: traces a function once for each kind of call, and from then on runs compiled code in its place."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from cinn._private.compiling import GraphCompiler
from cinn._private.dispatching import Dispatcher
from cinn._private.options import Options
from cinn._private.programs import choose_target, lower_anew, pickled_by_name
from cinn._private.shapes import eval_shape, with_arrays
from cinn._private.stages import Lowered, LoweredStages, Statics
from cinn.prim.base.errors import DTypeError
from cinn.prim.core.graph import Graph
from cinn.tracer.capture.strategy import Retry
from cinn.tracer.core.experience import Experience
from cinn.tracer.core.locations import user_location
from cinn.tracer.driver import Request, trace_call
from cinn.tracer.running import Uncaptured, run_in_stages
from cinn.tracer.staging.cutting import Progress, StageRun


class Jitted(Dispatcher):
    """A compiled function."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(function):
            raise DTypeError(f"`jit` needs a function, not {type(function).__name__}.", user_location())
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, Options(function, options), function)

    def _typed(self, args: tuple[Any, ...], kwargs: dict[str, Any], history: Experience | None) -> Request:
        """For a call in which a `ShapeDtypeStruct` may stand for an array."""
        return self._options.request(tuple(map(with_arrays, args)), with_arrays(kwargs), history)

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[StageRun]:
        """The stages of a call. If there are several they are run, call-outs included, but on copies of the arrays."""
        request = self._typed(args, kwargs, Experience())
        args, kwargs = request.args, dict(request.kwargs)
        try:
            traced = trace_call(request)
        except Retry as retry:
            strategy = retry.strategy
        else:
            return [StageRun(traced, traced.inputs(args, kwargs), "", None, 0.0, 0.0)]
        finally:
            self._history.needs_tracers |= bool(request.history and request.history.needs_tracers)
        progress = Progress(args, kwargs, steps=[])
        try:
            run_in_stages(request, strategy, GraphCompiler(self._options.target, is_rehearsing=True), progress)
        except Uncaptured as uncaptured:
            raise uncaptured.error from uncaptured.error.__cause__
        return progress.steps or []

    def lower(self, /, *args: Any, target: str | None = None, arch: str | None = None, **kwargs: Any) -> Any:
        """The program for these arguments. It needs no device, and runs nothing unless the function has call-outs."""
        steps, target = self._rehearse(args, kwargs), target or self._options.target
        parts = [
            lower_anew(x.traced.graph, choose_target(target, x.traced.on_device), arch)
            for x in steps
            if not x.traced.is_empty
        ]
        if steps[0].traced.script.in_stages:
            return LoweredStages(parts, Jitted(self._function, self._options.given | {"target": target}))
        keys = self._options.static(len(args))
        statics = {key: x for key, x in (*enumerate(args), *kwargs.items()) if key in keys}
        return Lowered(steps[0].traced, parts[0], Statics(statics, len(args), [*kwargs]))

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return eval_shape(self, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        return pickled_by_name(self) or (Jitted, (self._function, self._options.given))

    def __repr__(self) -> str:
        return f"<cinn.jit of {self._function!r}>"


class _Method(functools.partial[Any]):
    """A jitted function, bound to an instance."""

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return eval_shape(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)


def jit(
    fun: Callable[..., Any] | None = None,
    *,
    target: str | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    dynamic_axes: Any = None,
    check_bounds: bool = True,
    strict: bool = False,
    inline: bool = False,
) -> Any:
    """Compiles `fun` for `target`: "cpu", "cuda" or "cuda-sim". By default CINN_TARGET decides, or else the arrays.

    Numbers in static arguments are constants of the program. The memory of donated arguments may be used for results.
    With `dynamic_axes={"x": {0: "batch"}}`, one trace serves every size of axis 0 of the arrays in the argument `x`.
    Without `check_bounds`, an index out of range is clamped instead of raising IndexError.
    With `strict`, a call raises where any part of `fun` would run as Python.
    `inline` is JAX's, and changes nothing: a call inside another trace is always inlined.
    """
    options = {
        "target": target,
        "static_argnums": static_argnums,
        "static_argnames": static_argnames,
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
        "dynamic_axes": dynamic_axes,
        "check_bounds": check_bounds,
        "strict": strict,
    }
    return (lambda function: Jitted(function, options)) if fun is None else Jitted(fun, options)


def make_graph(fun: Callable[..., Any], static_argnums: int | Iterable[int] | None = None) -> Callable[..., Graph]:
    """A function that gives the Graph of `fun` for its arguments. Its inputs are the arrays, then the numbers used."""
    jitted = fun if isinstance(fun, Jitted) and static_argnums is None else jit(fun, static_argnums=static_argnums)

    def graph_of(*args: Any, **kwargs: Any) -> Graph:
        return trace_call(dataclasses.replace(jitted._typed(args, kwargs, None), every_result=True)).graph

    return graph_of
