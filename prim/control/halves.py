"""Cuts a graph into the half that needs no tangent and the half that is linear, and chooses what passes between."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cinn.prim.base import dtypes
from cinn.prim.composites.composite import CALL, Label
from cinn.prim.control import ranges
from cinn.prim.control.bodies import FREE, Around, Control, Flags, dependents, negated, pick, unrecorded
from cinn.prim.core.graph import Graph, ancestors, build, interpret, rebind
from cinn.prim.core.ir import ArrayType, Node, Value
from cinn.prim.symbolic.sizes import is_symbolic
from cinn.prim.transforms.cotangents import is_large, rough_bytes

_CHEAP = {"add", "sub", "mul", "neg", "abs", "maximum", "minimum", "select", "cast", "eq", "ne", "lt", "le", "gather"}
_CHEAP |= {"and", "or", "not", "real", "imag", "complex", "slice", "concatenate", "stop_gradient", "gate"}
_FEW = 16  # elements. Registers hold so many, and computing them again is quicker than a trip through memory.
_CHEAP_IF_FEW = {"div", "sqrt", "rint", "floor", "reduce"}


class Halves(NamedTuple):
    """`known` gives the outputs that are not linear, then the residuals. `linear` takes those after the inputs.

    Both take all the inputs of the whole, and may be given None for those that they do not use. After the residuals,
    `linear` takes what stands in for each of the `lasting` arrays.
    """

    known: Graph
    linear: Graph
    residuals: list[ArrayType]


# For some reads, by the node and the number of its input, a new input of the linear half that has the same elements.
Lasting = Mapping[tuple[Node, int], Value]


def untangled(graph: Graph, linear: Flags, around: Around | None = None, outer: Sequence[Value | None] = ()) -> Graph:
    """The same function, with each loop or branch that mixes primal and linear work cut into one for each.

    `outer` has values whose bounds the first inputs share.
    """

    def rule(node: Node, pairs: list[tuple[Value, bool]]) -> list[tuple[Value, bool]]:
        inputs, flags = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if any(flags) and isinstance(node.primitive, Control):
            return list(zip(*node.primitive.partial_eval(inputs, flags, node.params, around)))
        return [(output, any(flags)) for output in rebind(node, inputs)]

    def replay(*inputs: Value) -> list[Value]:
        ranges.inherit(inputs, outer)
        return [y for y, _ in interpret(graph, list(zip(inputs, linear)), rule)]

    has_control = any(isinstance(node.primitive, Control) for node in graph.nodes)
    return build(replay, graph.input_types) if has_control else graph


def split(
    graph: Graph,
    linear_in: Flags,
    linear_out: Flags,
    at_hand: Flags,
    lasting: Lasting | None = None,
    only_known: bool = False,
) -> Halves:
    """Cuts an `untangled` graph in two. The linear half can read the inputs `at_hand` for free."""
    stand_ins = tuple(dict.fromkeys((lasting or {}).values()))
    later = _redirected(graph, lasting or {})
    free = {*pick(graph.inputs, at_hand), *stand_ins}
    linear = {later[x] for x in dependents(graph, linear_in)}
    results = [later[y] for y in pick(graph.outputs, linear_out)]
    stored = {} if only_known else _residuals(results, linear, free - linear)
    originals = {new: old for old, new in later.items()}
    effects = [
        n for n in graph.nodes if n.primitive.has_effects(n.params) and linear.isdisjoint(map(later.get, n.inputs))
    ]
    outputs = (*pick(graph.outputs, negated(linear_out)), *(originals[x] for x in stored))
    return Halves(
        Graph(graph.inputs, tuple(ancestors(outputs, nodes=effects)[0]), outputs),
        Graph((*graph.inputs, *stored, *stand_ins), tuple(ancestors(results, stop=stored)[0]), tuple(results)),
        [value.type for value in stored],
    )


def _redirected(graph: Graph, lasting: Lasting) -> dict[Value, Value]:
    """Each value as the linear half would compute it."""
    later = {x: x for x in graph.inputs}
    for node in graph.nodes:
        copy = node
        if lasting:
            inputs = tuple(lasting.get((node, number), later[x]) for number, x in enumerate(node.inputs))
            copy = Node(node.primitive, inputs, node.params, [y.type for y in node.outputs])
            copy.location = node.location
        later.update(zip(node.outputs, copy.outputs))
    return later


def _residuals(results: Sequence[Value], linear: set[Value], available: set[Value]) -> dict[Value, None]:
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
    available = available | stored.keys()
    for node in ancestors(stored)[0]:
        if _is_cheap(node) and available.issuperset(node.inputs):
            available.update(node.outputs)
            stored.pop(node.outputs[0], None)
    return stored


def _is_cheap(node: Node) -> bool:
    if node.primitive in FREE or node.primitive.name in _CHEAP:
        return True
    if all(not is_symbolic(*x.shape) and x.size <= _FEW for x in (*node.inputs, *node.outputs)):
        if node.primitive is CALL and type(node.params["label"]) is Label:
            return all(map(_is_cheap, node.params["body"].nodes))
        if node.primitive.name in _CHEAP_IF_FEW:
            return True
    is_plain = not isinstance(node.primitive, Control) and not node.primitive.has_effects(node.params)
    is_index = len(node.outputs) == 1 and all(
        not x.shape and x.dtype in dtypes.SIGNED for x in (*node.inputs, *node.outputs)
    )
    return is_plain and is_index and not node.primitive.needs_valid_inputs and node.primitive.is_local


def with_reads_kept(
    graph: Graph, linear_in: Flags, halves: Halves, around: Around, outer: Sequence[Value | None]
) -> Graph | None:
    """The graph in which inner loops and branches keep just what they read of a large residual, if that is less.

    Without this, a branch that reads one element of a carry would cost a copy of it in each step.
    """
    count = len(halves.residuals)
    stored = halves.known.outputs[len(halves.known.outputs) - count :]
    inner = halves.linear.inputs[len(graph.inputs) :]
    costly = {x for x, twin in zip(stored, inner) if is_large(x) and _is_only_passed_on(twin, halves.linear)}
    if not costly:
        return None
    changed = False

    def rule(node: Node, pairs: list[tuple[Value, bool]]) -> list[tuple[Value, bool]]:
        nonlocal changed
        inputs, flags = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        scarce = tuple(x in costly for x in node.inputs)
        if any(flags) and any(scarce) and isinstance(node.primitive, Control):
            with unrecorded():
                results, linear = node.primitive.partial_eval(
                    inputs, flags, node.params, around._replace(scarce=scarce)
                )
            if _taken_bytes(pick(results, linear), inputs) < sum(map(rough_bytes, pick(inputs, scarce))):
                changed = True
                return list(zip(results, linear))
        return [(output, any(flags)) for output in rebind(node, inputs)]

    def replay(*inputs: Value) -> list[Value]:
        ranges.inherit(inputs, outer)
        return [y for y, _ in interpret(graph, list(zip(inputs, linear_in)), rule)]

    result = build(replay, graph.input_types)
    return result if changed else None


def _is_only_passed_on(x: Value, graph: Graph) -> bool:
    uses = [(node, number) for node in graph.nodes for number, given in enumerate(node.inputs) if given is x]
    return all(isinstance(node.primitive, Control) and node.primitive.readers(n, node.params) for node, n in uses)


def _taken_bytes(results: Sequence[Value], old: Sequence[Value]) -> int:
    """The size of what the nodes that make the `results` take from others of their kind."""
    taken = {x for y in results if y.node and y not in old for x in y.node.inputs}.difference(old)
    return sum(rough_bytes(x) for x in taken if x.node and isinstance(x.node.primitive, Control))
