"""Runs graphs with NumPy: the source of values known while tracing, and the oracle of the tests."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from cinn.prim.core.graph import Graph, ancestors, interpret
from cinn.prim.core.ir import Node, Value

# Whether the tracer is computing a value that it needs. Callbacks then stay silent, as the program runs them later.
looking_ahead = ContextVar("looking_ahead", default=False)
# A function of a node, its inputs and its results that gives the results to go on with.
on_results: ContextVar[Callable[..., list[Any]] | None] = ContextVar("on_results", default=None)


def _run(node: Node, arrays: Sequence[Any]) -> list[Any]:
    results = node.primitive.listed(node.primitive.evaluate(*arrays, **node.params))
    results = [np.asarray(result) if isinstance(result, np.generic) else result for result in results]
    return observer(node, arrays, results) if (observer := on_results.get()) else results


def evaluate(graph: Graph, *arrays: Any) -> list[Any]:
    """The graph's outputs. They may be read-only, or share memory with `arrays`."""
    with np.errstate(all="ignore"):
        return interpret(graph, [np.asarray(x) if np.isscalar(x) else x for x in arrays], _run)


def unknown_inputs(value: Value, known: MutableMapping[Value, Any]) -> list[Value]:
    """The inputs that `value` needs and `known` lacks."""
    return [source for source in ancestors([value], stop=known)[1] if source not in known]


def evaluate_value(value: Value, known: MutableMapping[Value, Any]) -> Any:
    """The array of a value with no `unknown_inputs`. All that is computed on the way is added to `known`."""
    token = looking_ahead.set(True)
    try:
        with np.errstate(all="ignore"):
            for node in ancestors([value], stop=known)[0]:
                known.update(zip(node.outputs, _run(node, [known[x] for x in node.inputs])))
    finally:
        looking_ahead.reset(token)
    return known[value]
