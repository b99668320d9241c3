"""Calls that are traced for one use, with every value known."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cinn.prim.base.errors import CinnError, UnsupportedError
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.operands import is_array, plain_array
from cinn.tracer.core.script import MISS
from cinn.tracer.driver import Request, trace_call
from cinn.tracer.staging.calls import TracedCall

# Compiles and runs a graph on CuPy's arrays, which the evaluator cannot take. The package `cinn` provides it.
run_on_device: Callable[[Graph], Callable[..., Any]] | None = None


def run_eagerly(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    prepare: Callable[[TracedCall], Callable[..., Any]],
    unrolls: str | None = None,
) -> Any:
    """Traces a call with every value known, and runs its graph by what `prepare` gives."""
    traced = trace_call(Request(function, args, kwargs, eager=True, unrolls=unrolls))

    def again(args: tuple[Any, ...], kwargs: dict[str, Any], error: CinnError) -> Any:
        return run_eagerly(function, args, kwargs, prepare, error.problem)

    result = traced.runner(prepare(traced), guarded=False, retry=again if traced.may_bail else None)(args, kwargs)
    if result is MISS:
        raise UnsupportedError("An array changed its shape or dtype while the function was traced.", user_location())
    return result


def evaluate_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls one of our own functions outside any trace, with NumPy doing the work."""

    def prepare(traced: TracedCall) -> Callable[..., Any]:
        if traced.on_device and run_on_device:
            return run_on_device(traced.graph)
        return functools.partial(evaluated, traced.graph)

    return run_eagerly(function, args, kwargs, prepare)


def evaluated(graph: Graph, *arrays: Any) -> tuple[Any, ...]:
    native = [np.asarray(plain_array(x) if is_array(x) else x, y.dtype) for x, y in zip(arrays, graph.inputs)]
    return tuple(np.array(y, order="C")[()] for y in evaluate(graph, *native))
