"""The compiler that all jitted functions share on a target. It loads nothing of the tracer."""

from __future__ import annotations

import functools
import os
import pkgutil
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from cinn.lowering.compiler import Compiler, LoweredGraph
    from cinn.lowering.ir.target import Executable
    from cinn.prim.core.graph import Graph

_counted: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # the kernels of each executable that have been counted


class CacheInfo(NamedTuple):
    hits: int
    misses: int  # traces
    kernels_compiled: int  # not counting those that were read from disk


@functools.cache
def compiler(target: str) -> Compiler:
    if target == "cpu":
        from cinn.lowering.cpu.runtime.runtime import load_meanwhile

        load_meanwhile()
    from cinn.lowering.compiler import Compiler

    return Compiler()


def executable_of(graph: Graph, target: str) -> Executable:
    return compiler(target).compile(graph, target)


def lower_anew(graph: Graph, target: str, arch: str | None = None) -> LoweredGraph:
    """For a person to read: a shared program has the source lines of the first function with that structure."""
    from cinn.lowering.compiler import LoweredGraph
    from cinn.lowering.targets import find_target

    return LoweredGraph(graph, find_target(target, arch))


def choose_target(target: str | None, on_device: Any) -> str:
    return target or os.environ.get("CINN_TARGET") or ("cuda" if on_device else "cpu")


def newly_compiled(executable: Any) -> int:
    """The compiler gives the same executable for the same graph, and its kernels count only the first time."""
    before, _counted[executable] = _counted.get(executable, 0), executable.kernels_compiled
    return int(executable.kernels_compiled - before)


def jit_is_disabled() -> bool:
    return os.environ.get("CINN_DISABLE_JIT", "").lower() not in ("", "0", "false")


def pickled_by_name(function: Any) -> Any:
    """What `__reduce__` gives for a jitted function that its module holds under its own name, and else None."""
    name = f"{function.__module__}:{getattr(function, '__qualname__', '')}"
    try:
        return (pkgutil.resolve_name, (name,)) if pkgutil.resolve_name(name) is function else None
    except (ValueError, ImportError, AttributeError):
        return None
