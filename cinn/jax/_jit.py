"""`cinn.jax.jit`: JAX traces a function once for each kind of call, and cinn compiles and runs its jaxpr."""

from __future__ import annotations

import functools
import operator
import os
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax._src import config, core

from cinn._private.parameters import from_front, selected
from cinn._private.programs import (
    CacheInfo,
    choose_target,
    compiler,
    jit_is_disabled,
    lower_anew,
    newly_compiled,
    pickled_by_name,
)
from cinn.jax._arrays import Placement, placement_of
from cinn.jax._calls import JaxCall
from cinn.prim.base.errors import DTypeError
from cinn.prim.base.garbage import collector_paused
from cinn.tracer.core.locations import user_location

_MOST_KINDS = 2048  # of calls that one function keeps compiled, as in JAX
_aval = operator.attrgetter("aval")
_flatten = jax.tree_util.default_registry.flatten


@functools.cache
def _only_placement() -> Placement | None:
    """In a process with one device, no argument needs to be asked where it is."""
    devices = jax.devices()
    return Placement(devices[0], False) if len(devices) == 1 and devices[0].platform == "cpu" else None


class JaxJitted:
    """A compiled function on JAX's arrays."""

    def __init__(self, function: Callable[..., Any], target: str | None, options: dict[str, Any]) -> None:
        self._traceable = jax.jit(function, **options)
        functools.update_wrapper(self, function, updated=())
        self._function, self._target, self._options = function, target, options
        self._static = selected(function, options["static_argnums"], options["static_argnames"], "static")
        self._runs: dict[Hashable, tuple[Callable[[list[Any]], Any], Any]] = {}  # each with the program that it holds
        self._hits = self._misses = self._kernels = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not core.trace_state_clean() or config.disable_jit.value:
            return self._traceable(*args, **kwargs)
        leaves, key = self._kind(args, kwargs)
        try:
            found = self._runs.get(key)
        except TypeError:  # JAX says which static argument has no hash.
            self._traceable.trace(*args, **kwargs)
            raise
        if found is None:
            return self._first_call(key, leaves, args, kwargs)
        self._hits += 1
        return found[0](leaves)

    def _kind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """The leaves of the arguments that are not static, and all that decides which program serves them."""
        statics: tuple[Any, ...] = ()
        if self._static:
            keys = {from_front(key, len(args)) for key in self._static}
            statics = tuple((key, type(x), x) for key, x in (*enumerate(args), *sorted(kwargs.items())) if key in keys)
            args = tuple(x for number, x in enumerate(args) if number not in keys)
            kwargs = {name: x for name, x in kwargs.items() if name not in keys}
        leaves, tree = _flatten((args, kwargs))
        try:
            avals = tuple(map(_aval, leaves))
        except AttributeError:
            avals = tuple(map(_type_of, leaves))
        placement = _only_placement() or placement_of(leaves)
        environment = os.environ.get("CINN_TARGET"), os.environ.get("CINN_DISABLE_JIT")
        return leaves, (placement, tree, avals, statics, config.trace_context(), environment)

    def _first_call(self, key: Any, leaves: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if jit_is_disabled() or any(isinstance(x, jax.core.Tracer) for x in leaves):
            return self._function(*args, **kwargs)
        traced = self._traceable.trace(*args, **kwargs)
        self._misses += 1
        with collector_paused():
            call = JaxCall(traced, key[0])
            target = choose_target(self._target, call.placement.on_gpu)
            lowered = compiler(target).lower_weakly(call.graph, target)
            executable = lowered.compile()
        self._kernels += newly_compiled(executable)
        run = call.runner(executable, lowered.target_name)
        if len(self._runs) >= _MOST_KINDS:
            self._runs.pop(next(iter(self._runs)), None)
        self._runs[key] = run, lowered
        return run(leaves)

    def rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None) -> tuple[JaxCall, Any, Any]:
        """For a person to read: the call, its program and the leaves of its arguments. Nothing is run."""
        leaves, key = self._kind(args, kwargs)
        call = JaxCall(self._traceable.trace(*args, **kwargs), key[0])
        return call, choose_target(target or self._target, call.placement.on_gpu), leaves

    def lower(self, /, *args: Any, target: str | None = None, arch: str | None = None, **kwargs: Any) -> JaxLowered:
        """The program for these arguments, of which any array may be a `jax.ShapeDtypeStruct`. It needs no device."""
        call, target, _ = self.rehearse(args, kwargs, target)
        return JaxLowered(call, lower_anew(call.graph, target, arch))

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._traceable.trace(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._traceable.eval_shape(*args, **kwargs)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._hits, self._misses, self._kernels)

    def clear_cache(self) -> None:
        self._runs.clear()
        self._traceable.clear_cache()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return pickled_by_name(self) or (JaxJitted, (self._function, self._target, self._options))

    def __repr__(self) -> str:
        return f"<cinn.jax.jit of {self._function!r}>"


def _type_of(x: Any) -> Any:
    """What JAX cannot take stands for itself by its class, until tracing refuses it with JAX's own words."""
    try:
        return core.shaped_abstractify(x)
    except TypeError:
        return type(x)


class JaxLowered:
    """A program before it is compiled: `.as_text()`, `.to_dot()`, `.source`, `.kernels`, `.instructions` and more."""

    def __init__(self, call: JaxCall, lowered: Any) -> None:
        self._call, self._lowered = call, lowered

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowered, name)

    def __dir__(self) -> list[str]:
        return dir(self._lowered)

    def compile(self) -> Callable[..., Any]:
        """As in JAX, it takes the arguments that are not static, with the types that were lowered."""
        call, run = self._call, self._call.runner(self._lowered.compile(), self._lowered.target_name)

        def compiled(*args: Any, **kwargs: Any) -> Any:
            leaves, tree = _flatten((args, kwargs))
            found = [(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in map(_type_of, leaves)]
            if tree != call.argument_tree or found != [(x.shape, x.dtype) for x in call.argument_avals]:
                expected = call.argument_tree.unflatten([x.str_short() for x in call.argument_avals])
                raise DTypeError(f"This function was compiled for the arguments {expected}.", user_location())
            return run(leaves)

        return compiled
