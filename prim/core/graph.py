"""Graphs: how they are cut out of the values made so far, replayed, printed and compared."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from cinn.prim.base import limits
from cinn.prim.core.ir import ArrayType, Keyed, Node, Value, current_effects, current_location, next_serial
from cinn.prim.symbolic.sizes import Sizes, by_formula, sizes_in, structural

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Graph(Keyed):
    """A function from arrays to arrays, in SSA form.

    `aliases` maps the number of an output to the number of an input whose memory it may take over. The outputs in
    `writes` must do so. If such an output is a chain of updates of its input, only those updates may be stored.
    `rows` has the number to compile with for each `Capacity`, where a run has found the first guess too small.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    aliases: Mapping[int, int] = field(default_factory=dict)
    writes: frozenset[int] = frozenset()
    rows: Mapping[int, int] = field(default_factory=dict)

    def in_place_of(self, original: Graph) -> Graph:
        """This graph, with the `aliases`, `writes` and `rows` of one that it was made from."""
        return Graph(self.inputs, self.nodes, self.outputs, original.aliases, original.writes, original.rows)

    @property
    def input_types(self) -> list[ArrayType]:
        return [value.type for value in self.inputs]

    @property
    def output_types(self) -> list[ArrayType]:
        return [value.type for value in self.outputs]

    @cached_property
    def sizes(self) -> Sizes | None:
        """The symbolic sizes of its inputs, with the conditions under which it was traced."""
        return sizes_in(value.shape for value in self.inputs)

    @cached_property
    def has_effects(self) -> bool:
        return any(node.primitive.has_effects(node.params) for node in self.nodes)

    @cached_property
    def is_local(self) -> bool:
        return all(map(is_local, self.nodes))

    @cached_property
    def key(self) -> str:
        """A digest of the structure: graphs with one key compute the same results. Locations are left out."""
        numbers = {value: number for number, value in enumerate(self.inputs)}
        number_of = numbers.__getitem__
        parts: list[Any] = [
            _identity(tuple(self.input_types)),
            sorted(self.aliases.items()),
            sorted(self.writes),
            *self.rows.items(),
        ]
        for node in self.nodes:
            parts.append(node.primitive.name)
            parts += map(number_of, node.inputs)
            if node.params:
                parts.append([(name, _identity(param)) for name, param in sorted(node.params.items())])
            for value in node.outputs:
                numbers[value] = len(numbers)
        parts.append("outputs")
        parts.append([numbers[value] for value in self.outputs])
        parts += self.sizes.conditions if self.sizes else ()
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def __call__(self, *inputs: Value) -> list[Value]:
        """Applies the graph's nodes anew to other values."""
        return interpret(self, inputs, rebind)

    def __str__(self) -> str:
        return "\n".join(_lines(self, {}))

    __repr__ = __str__


def _identity(param: Any) -> Any:
    if type(param) is int:
        return param
    if isinstance(param, tuple):
        return [_identity(item) for item in param]
    if isinstance(param, Keyed):
        return _identity(param.key)
    if isinstance(param, np.dtype):  # Its `repr` is slow.
        return param.kind + str(param.itemsize)
    return id(param) if callable(param) else param


def _lines(graph: Graph, names: dict[Value, str]) -> Iterator[str]:
    def declare(values: Sequence[Value]) -> str:
        for value in values:
            names.setdefault(value, f"v{len(names)}")
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    yield f"graph({declare(graph.inputs)}):"
    for node in graph.nodes:
        name, params = node.primitive.name, node.params
        if "label" in params:  # A composite prints as itself, without its decomposition.
            name, params = params["label"].name, dict(params["label"].params)
        nested = {key: _graphs(param) for key, param in params.items()}
        arguments = [names[value] for value in node.inputs]
        arguments += [f"{key}={param}" for key, param in params.items() if not nested[key] and key != "shape"]
        results = f"{declare(node.outputs)} = " if node.outputs else ""
        yield f"  {results}{name}({', '.join(arguments)})" + (f"  # {node.location}" if node.location else "")
        for key, graphs in nested.items():
            for inner in graphs:
                head, *rest = _lines(inner, names)
                yield from (f"    {line}" for line in (f"{key} = {head}", *rest))
    yield f"  return {', '.join(names[value] for value in graph.outputs)}"


def _graphs(param: Any) -> list[Graph]:
    return [item for item in (param if isinstance(param, tuple) else (param,)) if isinstance(item, Graph)]


def subgraphs(node: Node) -> list[Graph]:
    if not node.primitive.multiple:  # Only those hold graphs.
        return []
    return [graph for param in node.params.values() for graph in _graphs(param)]


def is_local(node: Node) -> bool:
    """Whether the node's results depend on its inputs alone, and not on other processes."""
    return not node.primitive.multiple or (node.primitive.is_local and all(g.is_local for g in subgraphs(node)))


def ancestors(
    values: Iterable[Value], since: int = -1, stop: Container[Value] = (), nodes: Iterable[Node] = ()
) -> tuple[list[Node], list[Value]]:
    """The nodes that `values` and `nodes` need, in order, and the values at which the search stopped.

    It stops at inputs, at `stop`, and at what was made before the serial number `since`, constants apart.
    """
    found = set(nodes)
    frontier: set[Value] = set()
    stack = [*values, *(value for node in found for value in node.inputs)]
    while stack:
        value = stack.pop()
        node = value.node
        if node is None or value in stop or (node.serial < since and not _is_constant(node)):
            frontier.add(value)
        elif node not in found:
            found.add(node)
            stack.extend(node.inputs)
    by_age = attrgetter("serial")
    return sorted(found, key=by_age), sorted(frontier, key=by_age)


def _is_constant(node: Node) -> bool:
    return not node.inputs and not node.primitive.multiple and not node.primitive.has_effects(node.params)


class Scope:
    """The region in which one graph is built: `with Scope() as scope: ...`, then `scope.close(inputs, outputs)`."""

    def __init__(self) -> None:
        self.start = next_serial()
        self.effects: list[Node] = []

    def __enter__(self) -> Scope:
        self._token = current_effects.set(self.effects)
        return self

    def __exit__(self, *_: object) -> None:
        current_effects.reset(self._token)

    def close(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Graph, list[Value]]:
        """The graph, and the values from outside that it captured, which are its inputs after `inputs`."""
        given = set(inputs)
        nodes, frontier = ancestors(outputs, self.start, given, self.effects)
        if len(nodes) > limits.MOST_NODES:
            raise limits.too_many_nodes(nodes[limits.MOST_NODES].location)
        captured = [value for value in frontier if value not in given]
        graph = Graph((*inputs, *captured), tuple(nodes), tuple(outputs))
        if any(value.node for value in graph.inputs):
            graph = build(graph, graph.input_types)
        return graph, captured


def build(function: Callable[..., Sequence[Value]], types: Iterable[ArrayType]) -> Graph:
    """The graph of a function on Values that captures none."""
    with Scope() as scope:
        inputs = [Value(type_) for type_ in types]
        outputs = function(*inputs)
    graph, captured = scope.close(inputs, outputs)
    if captured:
        raise AssertionError(f"{function} uses {captured}, which it was not given")
    return graph


@by_formula
def interpret(graph: Graph, inputs: Sequence[T], rule: Callable[[Node, list[T]], Sequence[T]]) -> list[T]:
    """Runs `rule` on each node in order. Nodes that it makes take the location of the node that it was given."""
    env: dict[Value, T] = dict(zip(graph.inputs, inputs, strict=True))
    outer = current_location.get()
    try:
        for node in graph.nodes:
            current_location.set(node.location or outer)
            env.update(zip(node.outputs, rule(node, [env[value] for value in node.inputs]), strict=True))
    finally:
        current_location.set(outer)
    return [env[value] for value in graph.outputs]


def rebind(node: Node, inputs: Sequence[Value]) -> list[Value]:
    return node.primitive.listed(node.primitive.bind(*inputs, **node.params))


def rewrite(graph: Graph, rule: Callable[[Node, list[Value]], Sequence[Value]]) -> Graph:
    """A graph of the same type, in which `rule` has replaced each node. Unused nodes are dropped."""
    return build(lambda *inputs: interpret(graph, inputs, rule), graph.input_types).in_place_of(graph)


def map_subgraphs(params: dict[str, Any], transform: Callable[[Graph], Graph]) -> dict[str, Any]:
    """`params` with each nested graph transformed."""

    def visit(param: Any) -> Any:
        if isinstance(param, Graph):
            return transform(param)
        return tuple(map(transform, param)) if _graphs(param) else param

    return {name: visit(param) for name, param in params.items()}


@structural
def verify(graph: Graph) -> None:
    """Raises AssertionError unless every value is defined once, before its uses, with the type its primitive gives."""
    defined = set(graph.inputs)
    if len(defined) != len(graph.inputs):
        raise AssertionError("an input is listed twice")
    for node in graph.nodes:
        primitive = node.primitive
        if not defined.issuperset(node.inputs) or not defined.isdisjoint(node.outputs):
            raise AssertionError(f"`{primitive}` is out of order, or uses a value from outside the graph")
        types = primitive.listed(primitive.infer(*(value.type for value in node.inputs), **node.params))
        if types != [value.type for value in node.outputs]:
            raise AssertionError(f"`{primitive}` gives {types}, not {node.outputs}")
        defined.update(node.outputs)
        for inner in subgraphs(node):
            verify(inner)
    if not defined.issuperset(graph.outputs):
        raise AssertionError("an output is not defined")
    for output, input_ in graph.aliases.items():
        if graph.outputs[output].type != graph.inputs[input_].type:
            raise AssertionError(f"output {output} cannot take the place of input {input_}")
