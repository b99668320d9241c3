"""What the rules of control flow do to the graphs that it holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from cinn.prim.composites.composite import Label
from cinn.prim.core.graph import Graph, Scope, ancestors, build, interpret, map_subgraphs, rebind, subgraphs
from cinn.prim.core.ir import ArrayType, Node, Tangent, Value, current_effects
from cinn.prim.ops.layout import BROADCAST, RESHAPE, TRANSPOSE
from cinn.prim.ops.literals import CONSTANT, FULL, IOTA, instantiate
from cinn.prim.transforms import autodiff

T = TypeVar("T")
Flags = Sequence[bool]

# A kernel that reads one of these does no more work than if it read the result from memory.
FREE = {FULL, IOTA, CONSTANT, BROADCAST, RESHAPE, TRANSPOSE}
_CHEAP = {"add", "sub", "mul", "neg", "abs", "maximum", "minimum", "select", "cast", "eq", "ne", "lt", "le"}
_CHEAP |= {"and", "or", "not", "real", "imag", "complex", "slice", "concatenate", "stop_gradient", "gate"}


class Control(autodiff.Nesting):
    """A primitive that runs the graphs among its params."""

    multiple = True

    def has_effects(self, params: dict[str, Any]) -> bool:
        return any(graph.has_effects for graph in params.get("branches") or [params["body"]])

    def partial_eval(self, inputs: Sequence[Value], linear: Flags, params: dict[str, Any]) -> tuple[list[Value], Flags]:
        """The results, and which are linear. The others come from nodes that read none of the `linear` inputs."""
        results = self.bind(*inputs, **params)
        return results, [True] * len(results)


class UsersRule(Label):
    """Marks a call with a user's derivative, whose rule may also give other results than the function does."""


class UsersPullback(UsersRule):
    """Marks a call of a `custom_vjp`."""


def pick(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return list(compress(items, flags))


def negated(flags: Iterable[bool]) -> list[bool]:
    return [not flag for flag in flags]


def spread(items: Iterable[Any], flags: Flags, others: Iterable[Any] | None = None) -> list[Any]:
    """The reverse of `pick`: `items` where the flags are set, and elsewhere `others`, or None."""
    chosen, rest = iter(items), iter([None] * len(flags) if others is None else others)
    return [next(chosen if flag else rest) for flag in flags]


def given(items: Iterable[Any]) -> list[bool]:
    return [item is not None for item in items]


def closed(function: Callable[..., Sequence[Value]], types: Iterable[ArrayType] = ()) -> tuple[Graph, list[Value]]:
    """The graph of a function on Values, and the values that it captured, which are the graph's last inputs."""
    with Scope() as scope:
        inputs = [Value(type_) for type_ in types]
        outputs = function(*inputs)
    return scope.close(inputs, outputs)


def contains(node: Node, test: Callable[[Node], bool]) -> bool:
    """Whether the node, or one nested in it, passes the test."""
    return test(node) or any(contains(inner, test) for graph in subgraphs(node) for inner in graph.nodes)


def has_rule(node: Node) -> bool:
    return contains(node, lambda inner: isinstance(inner.params.get("label"), UsersRule))


def has_pullback(node: Node) -> bool:
    """Whether it holds a user's backward function. That need not be linear, so uses of it must not be merged."""
    return contains(node, lambda n: n.primitive.name == "transposed" or type(n.params.get("label")) is UsersPullback)


def is_harmless(node: Node) -> bool:
    """Whether the node may run where the program would not run it: on any input it ends, and raises nothing."""
    risky = contains(node, lambda inner: inner.primitive.needs_valid_inputs)
    return not risky and not node.primitive.has_effects(node.params)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Nodes made here run only if their results are used, even if they have effects."""
    token = current_effects.set(None)
    try:
        yield
    finally:
        current_effects.reset(token)


def quiet(graph: Graph) -> Graph:
    """The graph without its effects, for running it a second time."""

    def rule(node: Node, inputs: list[Value]) -> list[Value]:
        return node.primitive.listed(node.primitive.bind(*inputs, **map_subgraphs(node.params, quiet)))

    def replay(*inputs: Value) -> list[Value]:
        with unrecorded():
            return interpret(graph, inputs, rule)

    return build(replay, graph.input_types) if graph.has_effects else graph


# A joint graph takes each input followed by its tangent, if it has one, and gives its outputs likewise.


def paired(values: Iterable[T], tangents: Iterable[T | None]) -> list[T]:
    return [item for pair in zip(values, tangents, strict=True) for item in pair if item is not None]


def unpaired(items: Iterable[Value], present: Flags) -> tuple[list[Value], list[Tangent]]:
    rest = iter(items)
    pairs = [(next(rest), next(rest) if flag else None) for flag in present]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def tangent_flags(present: Flags) -> list[bool]:
    """Which of the paired items are tangents."""
    return paired([False] * len(present), [flag or None for flag in present])


def joint_graph(graph: Graph, present: Flags, forced: Flags = ()) -> tuple[Graph, list[bool]]:
    """The joint graph, and which outputs have a tangent. The first outputs have one wherever `forced` says so."""
    found: list[bool] = []

    def both(*inputs: Value) -> list[Value]:
        outputs, tangents = autodiff.jvp(graph, *unpaired(inputs, present))
        for number in pick(range(len(forced)), forced):
            tangents[number] = instantiate(tangents[number], outputs[number])
        found.extend(given(tangents))
        return paired(outputs, tangents)

    types = graph.input_types
    return build(both, paired(types, spread(pick(types, present), present))), found


def dependents(graph: Graph, flags: Flags) -> set[Value]:
    """The flagged inputs, and all that is computed from them."""
    found = set(pick(graph.inputs, flags))
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def dependent_outputs(graph: Graph, flags: Flags) -> list[bool]:
    found = dependents(graph, flags)
    return [y in found for y in graph.outputs]


class Halves(NamedTuple):
    """`known` gives the outputs that are not linear, then the residuals. `linear` takes those after the inputs.

    Both take all the inputs of the whole, and may be given None for those that they do not use.
    """

    known: Graph
    linear: Graph
    residuals: list[ArrayType]


def split(graph: Graph, linear_in: Flags, linear_out: Flags, at_hand: Flags) -> Halves:
    """Cuts a graph in two. The linear half can read the inputs `at_hand` for free, so they are no residuals."""
    linear, results = dependents(graph, linear_in), pick(graph.outputs, linear_out)
    available = set(pick(graph.inputs, at_hand)) - linear
    stored: dict[Value, None] = {}
    stack, seen = list(results), set()
    while stack:
        value = stack.pop()
        if value not in seen:
            seen.add(value)
            if value.node and (value in linear or value.node.primitive in FREE):
                stack += value.node.inputs
            elif value not in linear and value not in available:
                stored[value] = None
    # What is cheap to compute again from values that are kept anyway is not kept.
    available.update(stored)
    for node in graph.nodes:
        if (node.primitive in FREE or node.primitive.name in _CHEAP) and available.issuperset(node.inputs):
            available.update(node.outputs)
            stored.pop(node.outputs[0], None)
    effects = [n for n in graph.nodes if n.primitive.has_effects(n.params) and linear.isdisjoint(n.inputs)]
    outputs = (*pick(graph.outputs, negated(linear_out)), *stored)
    return Halves(
        Graph(graph.inputs, tuple(ancestors(outputs, nodes=effects)[0]), outputs),
        Graph((*graph.inputs, *stored), tuple(ancestors(results, stop=stored)[0]), tuple(results)),
        [value.type for value in stored],
    )


def untangled(graph: Graph, linear: Flags) -> Graph:
    """The same function, with each loop or branch that mixes primal and linear work cut into one for each."""

    def rule(node: Node, pairs: list[tuple[Value, bool]]) -> list[tuple[Value, bool]]:
        inputs, flags = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if any(flags) and isinstance(node.primitive, Control):
            return list(zip(*node.primitive.partial_eval(inputs, flags, node.params)))
        return [(output, any(flags)) for output in rebind(node, inputs)]

    if not any(isinstance(node.primitive, Control) for node in graph.nodes):
        return graph
    return build(lambda *xs: [y for y, _ in interpret(graph, list(zip(xs, linear)), rule)], graph.input_types)
