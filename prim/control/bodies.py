"""What the rules of control flow do to the graphs that it holds."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from cinn.prim.composites.composite import Label
from cinn.prim.core.graph import Graph, Scope, build, interpret, map_subgraphs, subgraphs
from cinn.prim.core.ir import ArrayType, Node, Tangent, Value, current_effects
from cinn.prim.ops.layout import BROADCAST, RESHAPE, TRANSPOSE, all_batched
from cinn.prim.ops.literals import CONSTANT, FULL, IOTA, instantiate
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.batching import batched_flags

T = TypeVar("T")
Flags = Sequence[bool]

# A kernel that reads one of these does no more work than if it read the result from memory.
FREE = {FULL, IOTA, CONSTANT, BROADCAST, RESHAPE, TRANSPOSE}
_flows: weakref.WeakKeyDictionary[Graph, dict[tuple[bool, ...], list[bool]]] = weakref.WeakKeyDictionary()


class Around(NamedTuple):
    """What a partial evaluation is told by the loops around it."""

    repeats: int = 1  # about how many times they run it
    scarce: tuple[bool, ...] = ()  # the inputs that they would have to copy in each step, if the linear half took them
    has_tape: bool = True  # Without one, only the primal half will be used.


class Control(autodiff.Nesting):
    """A primitive that runs the graphs among its params."""

    multiple = True

    def has_effects(self, params: dict[str, Any]) -> bool:
        return any(graph.has_effects for graph in params.get("branches") or [params["body"]])

    def may_not_end(self, params: dict[str, Any]) -> bool:
        """Whether, on inputs that the program would not have given it, it may run for ever."""
        return False

    def flow(self, flags: Flags, params: dict[str, Any]) -> list[bool]:
        """Which results depend on the flagged inputs."""
        return [any(flags)] * len(params["body"].outputs)

    def readers(self, number: int, params: dict[str, Any]) -> list[tuple[Graph, Value]]:
        """Each graph that is given this input whole and unchanged, and its own name for it."""
        return []

    def partial_eval(
        self, inputs: Sequence[Value], linear: Flags, params: dict[str, Any], around: Around | None = None
    ) -> tuple[list[Value], Flags]:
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


def has_callback(graph: Graph) -> bool:
    return graph.has_effects and any(contains(node, lambda n: n.primitive.name == "callback") for node in graph.nodes)


def may_not_end(node: Node) -> bool:
    return isinstance(node.primitive, Control) and node.primitive.may_not_end(node.params)


def is_harmless(node: Node) -> bool:
    """Whether the node may run where the program would not run it: on any input it ends, and raises nothing."""
    risky = contains(node, lambda inner: inner.primitive.needs_valid_inputs or may_not_end(inner))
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


def joint_graph(graph: Graph, present: Flags, forced: Flags = (), entangled: bool = False) -> tuple[Graph, list[bool]]:
    """The joint graph, and which outputs have a tangent. The first outputs have one wherever `forced` says so.

    If it is `entangled`, its loops and branches compute values and tangents together.
    """
    found: list[bool] = []

    def both(*inputs: Value) -> list[Value]:
        outputs, tangents = autodiff.jvp(graph, *unpaired(inputs, present), entangled)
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
            if isinstance(node.primitive, Control):
                found.update(pick(node.outputs, node.primitive.flow([x in found for x in node.inputs], node.params)))
            else:
                found.update(node.outputs)
    return found


def dependent_outputs(graph: Graph, flags: Flags) -> list[bool]:
    known = _flows.setdefault(graph, {})  # Nested loops would ask again at each round of each one around them.
    if (key := tuple(flags)) not in known:
        found = dependents(graph, flags)
        known[key] = [y in found for y in graph.outputs]
    return list(known[key])


def widened(size: Dim, wanted: Flags, originals: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    """`values`, with a batch axis added to those that are `wanted` to have one, and still have their old rank."""
    ready = [has or not flag for has, flag in zip(batched_flags(originals, values), wanted, strict=True)]
    return all_batched(size, ready, values)
