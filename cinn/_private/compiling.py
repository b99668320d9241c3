"""Where a traced call meets the compiler."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cinn.tracer import eager
from cinn.tracer import table as table  # Entries that a traced function lets out may be called anywhere.
from cinn.tracer.calls import TracedCall
from cinn.tracer.core.frames import current_frame
from cinn.tracer.eager import run_eagerly

if TYPE_CHECKING:
    from cinn.lowering.compiler import Compiler, LoweredGraph
    from cinn.prim.core.graph import Graph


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


def jit_is_disabled() -> bool:
    return os.environ.get("CINN_DISABLE_JIT", "").lower() not in ("", "0", "false")


def staged(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function that needs a trace. Outside one it is traced with its values known, compiled and run."""
    if current_frame.get() is not None:
        return function(*args, **kwargs)
    if jit_is_disabled():
        return eager.evaluate_call(function, args, kwargs)
    return run_eagerly(
        function, args, kwargs, lambda traced: compiler().compile(traced.graph, choose_target(None, traced))
    )


eager.run_on_device = lambda graph: compiler().compile(graph, "cuda")
