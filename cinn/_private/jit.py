"""`jit`: traces a function once for each kind of call, and from then on runs compiled code in its place."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from cinn._private.compiling import choose_target, compiler, jit_is_disabled, lower_anew
from cinn._private.retracing import RetraceWatch
from cinn._private.shapes import eval_shape, with_arrays
from cinn.prim.base.errors import DTypeError, UnsupportedError
from cinn.prim.base.locks import Lock
from cinn.prim.core.graph import Graph
from cinn.prim.symbolic.sizes import is_usable_name
from cinn.tracer.calls import Run, TracedCall, run_once
from cinn.tracer.core.dynamic import Axes
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.operands import is_cupy_array, static
from cinn.tracer.core.script import MISS

_MOST_SIGNATURES = 256  # of the top-level arguments
_MOST_TRACES = 64  # for one such signature
_tracing = current_frame.get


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


def _selected(function: Callable[..., Any], numbers: Any, names: Any, what: str) -> frozenset[int | str]:
    """The positions and names of the chosen parameters, so that they are found however they are passed."""
    numbers = list(numbers) if isinstance(numbers, Iterable) else [] if numbers is None else [numbers]
    names = [names] if isinstance(names, str) else list(names or ())
    if not all(type(number) is int for number in numbers) or not all(type(name) is str for name in names):
        raise DTypeError(f"{what}_argnums must be integers, and {what}_argnames strings.", user_location())
    try:
        parameters = list(inspect.signature(function).parameters.values()) if numbers or names else []
    except (TypeError, ValueError):
        return frozenset([*numbers, *names])
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    kinds = {p.kind for p in parameters}
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        if wrong := [number for number in numbers if not -len(positional) <= number < len(positional)]:
            raise ValueError(
                f"{what}_argnums has {wrong[0]}, but the function has {len(positional)} positional parameters."
            )
        numbers = [number % len(positional) for number in numbers]
    if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := set(names) - {p.name for p in parameters}):
        raise ValueError(f"{what}_argnames has {unknown.pop()!r}, which is not a parameter of the function.")
    pairs = [pair for pair in enumerate(positional) if pair[0] in numbers or pair[1] in names]
    return frozenset([*numbers, *names, *(key for pair in pairs for key in pair)])


def _dynamic_axes(function: Callable[..., Any], given: Any, static: frozenset[int | str]) -> dict[int | str, Axes]:
    """The names of the dynamic axes of each parameter, by its position and by its name."""
    example = 'Write it as `dynamic_axes={"x": {0: "batch"}}`.'
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(axes, Mapping) for axes in given.values()):
        raise DTypeError("`dynamic_axes` must map parameters to dicts of axes.", user_location(), example)
    found: dict[int | str, Axes] = {}
    for parameter, axes in given.items():
        if type(parameter) not in (int, str) or not all(type(axis) is int for axis in axes):
            raise DTypeError(
                "`dynamic_axes` takes parameters' names or positions, then axes.", user_location(), example
            )
        if wrong := [name for name in axes.values() if not is_usable_name(name)]:
            advice = "Use an ASCII identifier that is no keyword or built-in function."
            raise DTypeError(f"{wrong[0]!r} cannot name a dynamic size.", user_location(), advice)
        named = type(parameter) is str
        try:
            keys = _selected(function, None if named else parameter, parameter if named else None, "dynamic")
        except ValueError:
            raise ValueError(f"dynamic_axes has {parameter!r}, which is not a parameter of the function.") from None
        if keys & static or keys & found.keys():
            raise ValueError(
                f"dynamic_axes has {parameter!r}, which is {'static' if keys & static else 'there twice'}."
            )
        found |= {key: dict(axes) for key in keys}
    return found


def _from_front(key: int | str, count: int) -> int | str:
    return key + count if isinstance(key, int) and key < 0 else key


def _at(keys: frozenset[int | str], count: int) -> set[int | str]:
    return {_from_front(key, count) for key in keys}


class Jitted:
    """A compiled function."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(function):
            raise DTypeError(f"`jit` needs a function, not {type(function).__name__}.", user_location())
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._static = _selected(function, options["static_argnums"], options["static_argnames"], "static")
        self._donated = _selected(function, options["donate_argnums"], options["donate_argnames"], "donate")
        self._lock = Lock()
        self._dynamic = _dynamic_axes(function, options["dynamic_axes"], self._static)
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
        keys = _at(self._static, len(args))
        args = tuple(static(x, "A static argument") if n in keys else x for n, x in enumerate(args))
        kwargs = {name: static(x, "A static argument") if name in keys else x for name, x in kwargs.items()}
        with frame.trace.checking_bounds(self._options["check_bounds"]):
            return frame.trace.reader.callable(self._function)(*args, **kwargs)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: list[Run]) -> Any:
        if jit_is_disabled():
            return self._function(*args, **kwargs)
        dynamic = self._dynamic_at(len(args))
        given: tuple[tuple[int | str, Any], ...] = (*enumerate(args), *kwargs.items())
        signature = (*kwargs, *(_outline(x, key in self._static, dynamic.get(key)) for key, x in given))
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
        result = entry.run(args, kwargs)
        if result is MISS:  # Code that is not followed has changed something that the trace read.
            result = entry.traced.runner(executable, guarded=False)(args, kwargs)
        if result is MISS:
            raise UnsupportedError(
                "An array changed its shape or dtype while the function was traced.", user_location()
            )
        return result

    def _compile(self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Entry, Any]:
        earlier = self._entries.get(signature)
        traced = self._trace(args, kwargs, earlier[0].traced.logs if earlier else frozenset())
        traced.depend_on_environment("CINN_TARGET", "CINN_DISABLE_JIT")
        target = choose_target(self._options["target"], traced)
        lowered = compiler().lend(traced.graph, target)
        executable = lowered.compile()
        retry = None if self._donated else functools.partial(_run_known, self._function, target)
        entry = _Entry(traced.runner(executable, executable.try_call, retry=retry), traced, lowered)
        self._misses += 1
        if traced.graph.sizes:
            self._growing.add(executable)
        self._kernels_compiled += _newly_compiled(executable)
        self._entries[signature] = [entry, *self._entries.pop(signature, ())][:_MOST_TRACES]
        if len(self._entries) > _MOST_SIGNATURES:
            self._entries.popitem(last=False)
        self._last = entry.run
        self._watch.note(traced, args, kwargs, _at(self._static, len(args)))
        return entry, executable

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], logs: frozenset[str] = frozenset()) -> TracedCall:
        static_keys, donated = _at(self._static, len(args)), _at(self._donated, len(args))
        options = {"check_bounds": self._options["check_bounds"], "dynamic": self._dynamic_at(len(args))}
        return TracedCall(self._function, args, kwargs, static_keys, donated, logs=logs, **options)

    def _dynamic_at(self, count: int) -> dict[int | str, Axes]:
        return {_from_front(key, count): axes for key, axes in self._dynamic.items()}

    def lower(self, /, *args: Any, target: str | None = None, arch: str | None = None, **kwargs: Any) -> Lowered:
        """The program for these arguments, which is not run. It needs no device."""
        traced = self._trace(tuple(map(with_arrays, args)), with_arrays(kwargs))
        target = choose_target(target or self._options["target"], traced)
        keys = _at(self._static, len(args))
        statics = {key: x for key, x in (*enumerate(args), *kwargs.items()) if key in keys}
        return Lowered(traced, lower_anew(traced.graph, target, arch), _Statics(statics, len(args), [*kwargs]))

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
        return Jitted, (self._function, self._options)

    def __repr__(self) -> str:
        return f"<cinn.jit of {self._function!r}>"


def _run_known(function: Callable[..., Any], target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With every value known, errors are raised while the function is traced, where its handlers see them."""
    return run_once(function, args, kwargs, lambda traced: compiler().compile(traced.graph, target))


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
    counted, executable.counted_by_jit = getattr(executable, "counted_by_jit", 0), executable.kernels_compiled
    return int(executable.counted_by_jit - counted)


class _Method(functools.partial[Any]):
    """A jitted function, bound to an instance."""

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return eval_shape(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)


class _Statics(NamedTuple):
    """The static arguments of a call that was lowered, by position or name, and the form of that call."""

    given: dict[int | str, Any]
    positions: int
    names: list[str]

    def restored(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call with those that it leaves out, as JAX's compiled functions do."""
        if len(args) + sum(isinstance(key, int) for key in self.given) == self.positions:
            rest = iter(args)
            args = tuple(self.given[n] if n in self.given else next(rest) for n in range(self.positions))
        present = (name for name in self.names if name in kwargs or name in self.given)
        return args, {name: self.given.get(name) for name in present} | kwargs


class Lowered:
    """A program before it is compiled: `.as_text()`, `.to_dot()`, `.source`, `.kernels`, `.instructions` and more."""

    def __init__(self, traced: TracedCall, lowered: Any, statics: _Statics) -> None:
        self._traced, self._lowered, self._statics = traced, lowered, statics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowered, name)

    def __dir__(self) -> list[str]:
        return dir(self._lowered)

    def compile(self) -> Compiled:
        return Compiled(self._traced, self._lowered.compile(), self._statics)


class Compiled:
    """Takes the arguments that were given to `lower`, or others of the same kind. Static ones may be left out."""

    def __init__(self, traced: TracedCall, executable: Any, statics: _Statics) -> None:
        self._traced, self._executable, self._statics = traced, executable, statics
        self._run = traced.runner(executable)

    @property
    def binary(self) -> bytes:
        return self._executable.binary

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._statics.given:
            args, kwargs = self._statics.restored(args, kwargs)
        result = self._run(args, kwargs)
        if result is MISS:
            problem = f"This call differs from the one that was compiled, in {self._traced.difference(args, kwargs)}."
            raise DTypeError(problem, user_location())
        return result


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
    return lambda *args, **kwargs: jitted._trace(tuple(map(with_arrays, args)), with_arrays(kwargs)).graph
