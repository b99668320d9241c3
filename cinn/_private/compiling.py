"""Where a traced call meets the compiler."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from cinn.tracer import eager
from cinn.tracer import table as table  # Entries that a traced function lets out may be called anywhere.
from cinn.tracer.core.frames import current_frame
from cinn.tracer.eager import run_eagerly
from cinn.tracer.staging.calls import TracedCall

if TYPE_CHECKING:
    from cinn.lowering.compiler import Compiler, LoweredGraph
    from cinn.prim.core.graph import Graph

_FEW_NODES = 1000  # NumPy runs a graph of this size sooner than it is compiled.
_counted: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # the kernels of each executable that have been counted


@functools.cache
def compiler() -> Compiler:
    """The one that `jit` and the transforms share."""
    from cinn.lowering.compiler import Compiler

    return Compiler()


def lower_anew(graph: Graph, target: str, arch: str | None = None) -> LoweredGraph:
    """For a person to read: a shared program has the source lines of the first function with that structure."""
    from cinn.lowering.compiler import LoweredGraph
    from cinn.lowering.targets import find_target

    return LoweredGraph(graph, find_target(target, arch))


def choose_target(target: str | None, traced: TracedCall) -> str:
    return target or os.environ.get("CINN_TARGET") or ("cuda" if traced.on_device else "cpu")


class GraphCompiler:
    """Compiles the graphs of one jitted function, and counts their kernels."""

    def __init__(self, target: str | None, is_rehearsing: bool = False) -> None:
        self._target, self._is_rehearsing = target, is_rehearsing
        self._kernels = 0
        self._growing: WeakSet[Any] = WeakSet()  # the executables that compile more kernels as new sizes come

    @property
    def kernels_compiled(self) -> int:
        self._kernels += sum(map(_newly_compiled, self._growing))
        return self._kernels

    def begin(self, traced: TracedCall) -> None:
        traced.depend_on_environment("CINN_TARGET", "CINN_DISABLE_JIT")

    def prepare(self, traced: TracedCall, is_reused: bool) -> tuple[Any, Any]:
        if not is_reused and not traced.on_device and not traced.graph.sizes and len(traced.graph.nodes) < _FEW_NODES:
            return functools.partial(eager.evaluated, traced.graph), None
        target = "cpu" if self._is_rehearsing and not traced.on_device else choose_target(self._target, traced)
        lowered = compiler().lower_weakly(traced.graph, target)
        executable = lowered.compile()
        if traced.graph.sizes:
            self._growing.add(executable)
        self._kernels += _newly_compiled(executable)
        return executable, lowered


def _newly_compiled(executable: Any) -> int:
    """The compiler gives the same executable for the same graph, and its kernels count only the first time."""
    before, _counted[executable] = _counted.get(executable, 0), executable.kernels_compiled
    return int(executable.kernels_compiled - before)


def jit_is_disabled() -> bool:
    return os.environ.get("CINN_DISABLE_JIT", "").lower() not in ("", "0", "false")


def staged(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function that needs a trace. Outside one it is traced with its values known, compiled and run."""
    if (frame := current_frame.get()) is not None:
        return frame.trace.outside.handed_over(function(*args, **kwargs))
    if jit_is_disabled():
        return eager.evaluate_call(function, args, kwargs)
    return run_eagerly(
        function, args, kwargs, lambda traced: compiler().compile(traced.graph, choose_target(None, traced))
    )


eager.run_on_device = lambda graph: compiler().compile(graph, "cuda")
