"""Composites: named nodes that stand for a graph of primitives, and may have a derivative of their own."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cinn.prim.base.errors import ShapeError
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Keyed, Tangent, Value, current_location
from cinn.prim.ops.literals import instantiate
from cinn.prim.symbolic.sizes import Dim, by_formula
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.batching import batch, batched_graph


class Label(NamedTuple):
    """How a call prints."""

    name: str
    params: tuple[tuple[str, Any], ...] = ()


class Derivative(Keyed):
    """A call's own JVP, traced on demand because it often holds the same call again.

    `trace(present)` gives a graph from the inputs, then the tangents that `present` flags, to the results, then
    their tangents.
    """

    key = "derivative"  # It does not change the value, so `Graph.key` ignores it.

    def __init__(self, trace: Callable[[tuple[bool, ...]], Graph]) -> None:
        self.graph = functools.cache(trace)


class CallPrimitive(autodiff.Nesting):
    """Runs `body`. Without a `derivative` of its own, a transform simply goes through the body."""

    name = "call"
    multiple = True

    def infer(self, *inputs: ArrayType, label: Label, body: Graph, derivative: Any) -> list[ArrayType]:
        if list(inputs) != body.input_types:
            raise ShapeError(f"`{label.name}` was traced for {body.inputs}, not for {inputs}.")
        return body.output_types

    def evaluate(self, *arrays: Any, label: Label, body: Graph, derivative: Any) -> list[Any]:
        return evaluate(body, *arrays)

    def expansion(self, params: dict[str, Any]) -> Any:
        return params["body"]

    def has_effects(self, params: dict[str, Any]) -> bool:
        return bool(params["body"].has_effects)

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        if params["derivative"] is None:
            return autodiff.jvp(params["body"], inputs, tangents)
        rule = params["derivative"].graph(tuple(t is not None for t in tangents))
        results = rule(*inputs, *(t for t in tangents if t is not None))
        return results[: len(results) // 2], results[len(results) // 2 :]

    def pull(self, pull: autodiff.Pull, *inputs: Value, **params: Any) -> autodiff.Cotangents:
        return autodiff.pull_through(params["body"], inputs, pull)

    def batch(
        self, size: Dim, batched: Sequence[bool], *inputs: Value, label: Label, body: Graph, derivative: Any
    ) -> list[Value]:
        if derivative is None:
            return batch(body, size, inputs)

        def trace(present: tuple[bool, ...]) -> Graph:
            flags = [*batched, *(flag for flag, there in zip(batched, present) if there)]
            return batched_graph(derivative.graph(present), size, flags)

        return call(label, batched_graph(body, size, batched), inputs, Derivative(trace))


CALL = CallPrimitive()


def call(label: Label, body: Graph, inputs: Sequence[Value], derivative: Derivative | None = None) -> list[Value]:
    return CALL.bind(*inputs, label=label, body=body, derivative=derivative)


class Composite:
    """Decorates a decomposition rule: a function from Values, and hashable keyword params, to one Value."""

    def __init__(self, decomposition: Callable[..., Value]) -> None:
        self.decomposition = decomposition
        self.name = decomposition.__name__.strip("_")
        self.rule: Callable[..., Tangent] | None = None
        self._instance = functools.lru_cache(256)(self._trace)
        self.__doc__ = decomposition.__doc__
        self.bodies: weakref.WeakSet[Graph] = weakref.WeakSet()  # A call with one of these bodies is its own.

    @by_formula
    def __call__(self, *inputs: Value, **params: Any) -> Value:
        # The text of the params tells apart numbers that are equal but not the same, such as 0.0 and -0.0.
        label, body, derivative = self._instance(tuple(x.type for x in inputs), tuple(params.items()), repr(params))
        return call(label, body, inputs, derivative)[0]

    def tangent(self, rule: Callable[..., Tangent]) -> Callable[..., Tangent]:
        """Decorates the composite's own derivative, `rule(tangents, result, *inputs, **params)`."""
        self.rule = rule
        return rule

    def _trace(
        self, types: tuple[ArrayType, ...], items: tuple[tuple[str, Any], ...], _: str
    ) -> tuple[Label, Graph, Derivative | None]:
        params, rule = dict(items), self.rule

        def jvp_graph(present: tuple[bool, ...]) -> Graph:
            def both(*values: Value) -> list[Value]:
                assert rule is not None
                inputs, given = values[: len(types)], iter(values[len(types) :])
                result = self(*inputs, **params)
                tangent = rule([next(given) if there else None for there in present], result, *inputs, **params)
                return [result, instantiate(tangent, result)]

            return unlocated(both, [*types, *(type_ for type_, there in zip(types, present) if there)])

        body = unlocated(lambda *inputs: [self.decomposition(*inputs, **params)], types)
        self.bodies.add(body)
        return Label(self.name, items), body, Derivative(jvp_graph) if rule else None


def unlocated(function: Callable[..., Sequence[Value]], types: Sequence[ArrayType]) -> Graph:
    """A graph that many lines share; its nodes take the location of whichever call expands it."""
    token = current_location.set(None)
    try:
        return build(function, types)
    finally:
        current_location.reset(token)


composite = Composite
