"""Where a traced call meets the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from cinn._private.programs import choose_target, compiler, executable_of, jit_is_disabled, newly_compiled
from cinn.tracer import eager
from cinn.tracer import table as table  # Entries that a traced function lets out may be called anywhere.
from cinn.tracer.core.frames import current_frame
from cinn.tracer.eager import run_eagerly
from cinn.tracer.staging.calls import TracedCall

_FEW_NODES = 1000  # NumPy runs a graph of this size sooner than it is compiled.


class GraphCompiler:
    """Compiles the graphs of one jitted function, and counts their kernels."""

    def __init__(self, target: str | None, is_rehearsing: bool = False) -> None:
        self._target, self._is_rehearsing = target, is_rehearsing
        self._kernels = 0
        self._growing: WeakSet[Any] = WeakSet()  # the executables that compile more kernels as new sizes come

    @property
    def kernels_compiled(self) -> int:
        self._kernels += sum(map(newly_compiled, self._growing))
        return self._kernels

    def begin(self, traced: TracedCall) -> None:
        traced.depend_on_environment("CINN_TARGET", "CINN_DISABLE_JIT")

    def prepare(self, traced: TracedCall, is_reused: bool) -> tuple[Any, Any]:
        if not is_reused and not traced.on_device and not traced.graph.sizes and len(traced.graph.nodes) < _FEW_NODES:
            return functools.partial(eager.evaluated, traced.graph), None
        target = (
            "cpu" if self._is_rehearsing and not traced.on_device else choose_target(self._target, traced.on_device)
        )
        lowered = compiler(target).lower_weakly(traced.graph, target)
        executable = lowered.compile()
        if traced.graph.sizes:
            self._growing.add(executable)
        self._kernels += newly_compiled(executable)
        return executable, lowered


def staged(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function that needs a trace. Outside one it is traced with its values known, compiled and run."""
    if (frame := current_frame.get()) is not None:
        return frame.trace.outside.handed_over(function(*args, **kwargs))
    if jit_is_disabled():
        return eager.evaluate_call(function, args, kwargs)
    return run_eagerly(
        function, args, kwargs, lambda traced: executable_of(traced.graph, choose_target(None, traced.on_device))
    )


eager.run_on_device = lambda graph: executable_of(graph, "cuda")
