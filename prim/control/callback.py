"""The primitive that hands arrays to a Python function while the program runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cinn.prim.control.bodies import Flags, contains
from cinn.prim.control.scan import one_by_one
from cinn.prim.evaluator import looking_ahead
from cinn.prim.graph import Graph
from cinn.prim.ir import ArrayType, Dim, Primitive, Value


class Callback(Primitive):
    """Calls `function` with a NumPy copy of each input. Under `vmap` it is called once for each lane."""

    name = "callback"
    multiple = True

    def infer(self, *inputs: ArrayType, function: Callable[..., Any]) -> list[ArrayType]:
        return []

    def evaluate(self, *arrays: Any, function: Callable[..., Any]) -> list[Any]:
        if not looking_ahead.get():
            function(*(np.array(array)[()] for array in arrays))
        return []

    def has_effects(self, params: dict[str, Any]) -> bool:
        return True

    def batch(self, size: Dim, batched: Flags, *inputs: Value, function: Callable[..., Any]) -> list[Value]:
        return one_by_one(size, batched, inputs, partial(self.bind, function=function))


CALLBACK = Callback()


def has_callback(graph: Graph) -> bool:
    return graph.has_effects and any(contains(node, lambda n: n.primitive is CALLBACK) for node in graph.nodes)
