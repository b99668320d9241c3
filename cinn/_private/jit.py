"""`jit`: traces a function once for each kind of call, and from then on runs compiled code in its place."""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import starmap
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

import numpy as np

from cinn._private.compiling import choose_target, compiler, jit_is_disabled, lower_anew
from cinn._private.options import Options
from cinn._private.retracing import RetraceWatch
from cinn._private.shapes import eval_shape, with_arrays
from cinn._private.stages import Lowered, Statics
from cinn.prim.base.errors import DTypeError, UnsupportedError
from cinn.prim.base.locks import Lock
from cinn.prim.core.graph import Graph
from cinn.tracer.calls import Run, TracedCall
from cinn.tracer.core.dynamic import Axes
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.operands import is_cupy_array, static
from cinn.tracer.core.ported import as_jax_passes, is_ported
from cinn.tracer.core.script import MISS
from cinn.tracer.driver import trace_call
from cinn.tracer.eager import run_eagerly

_MOST_SIGNATURES = 256  # of the top-level arguments
_MOST_TRACES = 64  # for one such signature
_tracing = current_frame.get
_counted: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # the kernels of each executable that `cache_info` has seen


class CacheInfo(NamedTuple):
    hits: int
    misses: int  # traces
    kernels_compiled: int  # not counting those that were read from disk


class _Entry(NamedTuple):
    run: Run
    traced: TracedCall
    lowered: Any  # The compiler shares it with other functions for as long as one of them holds it.


def _miss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


class Jitted:
    """A compiled function."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(function):
            raise DTypeError(f"`jit` needs a function, not {type(function).__name__}.", user_location())
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, Options(function, options)
        self._lock = Lock()
        self.clear_cache()

    def clear_cache(self) -> None:
        self._last: Run = _miss
        self._entries: OrderedDict[Any, list[_Entry]] = OrderedDict()
        self._growing: WeakSet[Any] = WeakSet()  # the executables that compile more kernels as new sizes come
        self._watch = RetraceWatch(self._function)
        self._hits = self._misses = self._kernels_compiled = 0

    def cache_info(self) -> CacheInfo:
        self._kernels_compiled += sum(map(_newly_compiled, self._growing))
        return CacheInfo(self._hits, self._misses, self._kernels_compiled)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _tracing() is not None:
            return self._inline(args, kwargs)
        run = self._last
        result = run(args, kwargs)
        if result is MISS:
            return self._dispatch(args, kwargs, [run])
        self._hits += 1
        return result

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = _tracing()
        assert frame is not None
        keys = self._options.static(len(args))
        ported = is_ported(self._function)

        def passed(key: int | str, x: Any) -> Any:
            return static(x, "A static argument") if key in keys else as_jax_passes(x) if ported else x

        args, kwargs = tuple(starmap(passed, enumerate(args))), {name: passed(name, x) for name, x in kwargs.items()}
        with frame.trace.checking_bounds(self._options.check_bounds):
            return followed(self._function)(*args, **kwargs)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: list[Run]) -> Any:
        if jit_is_disabled():
            return self._function(*args, **kwargs)
        signature = self._signature(args, kwargs)
        while True:
            for entry in self._entries.get(signature, ()):
                if entry.run not in tried:
                    tried.append(entry.run)
                    if (result := entry.run(args, kwargs)) is not MISS:
                        self._last = entry.run
                        self._hits += 1
                        return result
            with self._lock:  # Threads that need the same trace wait for one of them to make it.
                if all(entry.run in tried for entry in self._entries.get(signature, ())):
                    entry, executable = self._compile(signature, args, kwargs)
                    break
        try:
            result = entry.run(args, kwargs)
            if result is MISS:  # Code that is not followed has changed something that the trace read.
                result = entry.traced.runner(executable, guarded=False)(args, kwargs)
        finally:
            entry.traced.script.let_go(functools.partial(_expire, ref(self), signature, ref(entry.traced)))
        if result is MISS:
            raise UnsupportedError(
                "An array changed its shape or dtype while the function was traced.", user_location()
            )
        return result

    def _forget(self, signature: Any, traced: TracedCall) -> None:
        """Drops a trace that can serve no more calls. The collector may call this in the middle of another method."""
        self._last = _miss
        if entries := self._entries.get(signature):
            self._entries[signature] = [entry for entry in entries if entry.traced is not traced]
        self._watch.forget(traced)

    def _signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        static, dynamic = self._options.static(len(args)), self._options.dynamic(len(args))
        given: tuple[tuple[int | str, Any], ...] = (*enumerate(args), *kwargs.items())
        return *kwargs, *(_outline(x, key in static, dynamic.get(key)) for key, x in given)

    def _compile(self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Entry, Any]:
        earlier = self._entries.get(signature)
        traced = trace_call(self._options.request(args, kwargs, earlier[0].traced.logs if earlier else frozenset()))
        traced.depend_on_environment("CINN_TARGET", "CINN_DISABLE_JIT")
        target = choose_target(self._options.target, traced)
        lowered = compiler().lower_weakly(traced.graph, target)
        executable = lowered.compile()
        retry = None if self._options.donated else functools.partial(_run_known, self._function, target)
        entry = _Entry(traced.runner(executable, executable.try_call, retry=retry), traced, lowered)
        self._misses += 1
        if traced.graph.sizes:
            self._growing.add(executable)
        self._kernels_compiled += _newly_compiled(executable)
        self._entries[signature] = [entry, *self._entries.pop(signature, ())][:_MOST_TRACES]
        if len(self._entries) > _MOST_SIGNATURES:
            self._entries.popitem(last=False)
        self._last = entry.run
        self._watch.note(traced, args, kwargs, self._options.static(len(args)))
        return entry, executable

    def _trace_types(self, args: tuple[Any, ...], kwargs: dict[str, Any], every_result: bool = False) -> TracedCall:
        """Traces a call in which a `ShapeDtypeStruct` may stand for an array."""
        request = self._options.request(tuple(map(with_arrays, args)), with_arrays(kwargs))
        return trace_call(dataclasses.replace(request, every_result=every_result))

    def lower(self, /, *args: Any, target: str | None = None, arch: str | None = None, **kwargs: Any) -> Lowered:
        """The program for these arguments, which is not run. It needs no device."""
        traced = self._trace_types(args, kwargs)
        target = choose_target(target or self._options.target, traced)
        keys = self._options.static(len(args))
        statics = {key: x for key, x in (*enumerate(args), *kwargs.items()) if key in keys}
        return Lowered(traced, lower_anew(traced.graph, target, arch), Statics(statics, len(args), [*kwargs]))

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return eval_shape(self, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        name = f"{self.__module__}:{getattr(self, '__qualname__', '')}"
        try:
            if pkgutil.resolve_name(name) is self:
                return pkgutil.resolve_name, (name,)
        except (ValueError, ImportError, AttributeError):
            pass
        return Jitted, (self._function, self._options.given)

    def __repr__(self) -> str:
        return f"<cinn.jit of {self._function!r}>"


def _expire(function: ref[Jitted], signature: Any, trace: ref[TracedCall], _: Any) -> None:
    if (jitted := function()) is not None and (traced := trace()) is not None:
        jitted._forget(signature, traced)


def _run_known(function: Callable[..., Any], target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With every value known, errors are raised while the function is traced, where its handlers see them."""
    return run_eagerly(function, args, kwargs, lambda traced: compiler().compile(traced.graph, target))


def _outline(x: Any, is_static: bool, dynamic: Axes | None) -> Any:
    """Narrows the search for a trace; its guards decide."""
    kind = type(x)
    if is_static and kind in (int, float, str):
        return x
    if kind is not np.ndarray and not is_cupy_array(x):
        return kind
    if not dynamic:
        return kind, x.shape, x.dtype
    return (
        kind,
        tuple(None if n in dynamic or n - x.ndim in dynamic else size for n, size in enumerate(x.shape)),
        x.dtype,
    )


def _newly_compiled(executable: Any) -> int:
    """The compiler gives the same executable for the same graph, and its kernels count only the first time."""
    before, _counted[executable] = _counted.get(executable, 0), executable.kernels_compiled
    return int(executable.kernels_compiled - before)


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
    inline: bool = False,
) -> Any:
    """Compiles `fun` for `target`: "cpu", "cuda" or "cuda-sim". By default CINN_TARGET decides, or else the arrays.

    Numbers in static arguments are constants of the program. The memory of donated arguments may be used for results.
    With `dynamic_axes={"x": {0: "batch"}}`, one trace serves every size of axis 0 of the arrays in the argument `x`.
    Without `check_bounds`, an index out of range is clamped instead of raising IndexError.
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
    }
    return (lambda function: Jitted(function, options)) if fun is None else Jitted(fun, options)


def make_graph(fun: Callable[..., Any], static_argnums: int | Iterable[int] | None = None) -> Callable[..., Graph]:
    """A function that gives the Graph of `fun` for its arguments. Its inputs are the arrays, then the numbers used."""
    jitted = fun if isinstance(fun, Jitted) and static_argnums is None else jit(fun, static_argnums=static_argnums)
    return lambda *args, **kwargs: jitted._trace_types(args, kwargs, every_result=True).graph
