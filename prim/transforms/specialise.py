"""Puts values in the place of symbolic sizes, in graphs and in whatever else holds them."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.core.graph import Graph, build, interpret
from cinn.prim.core.ir import ArrayType, Node, Value
from cinn.prim.ops.constants import full
from cinn.prim.symbolic.formulas import evaluate, names
from cinn.prim.symbolic.sizes import Size, Sizes, is_empty

_PLAIN = {int, str, bool, float, type(None)}


class Substitution:
    """Copies a thing with each Size evaluated. What holds none is not copied, and what was shared stays shared."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._copies: dict[int, tuple[Any, Any]] = {}

    def __call__(self, thing: Any) -> Any:
        if type(thing) in _PLAIN:
            return thing
        if id(thing) not in self._copies:
            self._copies[id(thing)] = thing, self.copy(thing)
        return self._copies[id(thing)][1]

    def copy(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is Size:
            return self._size(thing)
        if kind is Graph:
            return self._nested(thing)
        if kind is dict:
            return dict(zip(thing, items)) if (items := self._changed(list(thing.values()))) else thing
        if isinstance(thing, tuple | list | frozenset):
            items = self._changed(list(thing))
            return thing if not items else kind(*items) if hasattr(kind, "_fields") else kind(items)
        if kind is slice:
            return slice(*self((thing.start, thing.stop, thing.step)))
        if dataclasses.is_dataclass(kind):
            names = [field.name for field in dataclasses.fields(thing) if field.init]
            items = self._changed([getattr(thing, name) for name in names])
            return dataclasses.replace(thing, **dict(zip(names, items))) if items else thing
        return thing

    def _changed(self, items: list[Any]) -> list[Any] | None:
        copies = list(map(self, items))
        return None if all(map(operator.is_, copies, items)) else copies

    def _size(self, size: Size) -> Any:
        result = evaluate(size.formula, self.values)
        # Axes of 0 and 1 are special to most of lowering, which should not have to ask.
        return int(result) if type(result) is Size and result.is_whole and 0 <= result <= 1 else result

    def _nested(self, graph: Graph) -> Graph:
        """A composite with an empty result has nothing to do. Softmax would ask for the peak of nothing."""
        types = self(graph.output_types)
        if graph.has_effects or not all(is_empty(y.shape) for y in types):
            return self.graph(graph)
        return build(lambda *_: [full(y.shape, 0, y.dtype) for y in types], self(graph.input_types))

    def graph(self, graph: Graph) -> Graph:
        def rule(node: Node, inputs: list[Value]) -> list[Value]:
            results = node.primitive.listed(node.primitive.bind(*inputs, **self(node.params)))
            if any(y.type != self(old.type) for y, old in zip(results, node.outputs)):
                raise AssertionError(f"`{node.primitive}` gives {results} for {self.values}, unlike {node.outputs}")
            return results

        result = build(lambda *inputs: interpret(graph, inputs, rule), self(graph.input_types))
        return result.in_place_of(graph)


def specialise(graph: Graph, values: Mapping[str, Any]) -> Graph:
    """The graph for these values of its sizes. Every shape rule runs again, so what they rule out raises."""
    return Substitution(values).graph(graph)


class _Detachment(Substitution):
    """Copies nodes as they are, but for their sizes, which get a `Sizes` of their own with no conditions."""

    def __init__(self) -> None:
        super().__init__({})
        self.sizes = Sizes()

    def _size(self, size: Size) -> Any:
        self.sizes.values |= {name: size.sizes.values[name] for name in sorted(names(size.formula))}
        return Size(self.sizes, size.formula, size.value)

    def _nested(self, graph: Graph) -> Graph:
        return self.graph(graph)

    def graph(self, graph: Graph, aliases: Mapping[Value, Value] | None = None) -> Graph:
        copies = {x: Value(self(x.type)) for x in graph.inputs}

        def copy_of(x: Value) -> Value:
            while x not in copies:
                x = (aliases or {})[x]
            return copies[x]

        nodes = []
        for old in graph.nodes:
            types = [self(y.type) for y in old.outputs]
            nodes.append(new := Node(old.primitive, tuple(map(copy_of, old.inputs)), self(old.params), types))
            new.location = old.location
            copies |= {y: copy for y, copy in zip(old.outputs, new.outputs) if y not in copies}
        inputs, outputs = tuple(map(copy_of, graph.inputs)), tuple(map(copy_of, graph.outputs))
        return Graph(inputs, tuple(nodes), outputs).in_place_of(graph)


def detached(graph: Graph, aliases: Mapping[Value, Value]) -> tuple[Graph, list[str]]:
    """A part of a trace as a graph of its own, in which each of the `aliases` is replaced by what it stands for.

    A call finds its sizes in the shapes of its inputs. For each symbol that none of them shows, the graph has one more
    input, of no elements. The list has those symbols.
    """
    detachment = _Detachment()
    graph, sizes = detachment.graph(graph, aliases), detachment.sizes
    shown = {size.text for x in graph.inputs for size in x.shape if type(size) is Size}
    hidden = [name for name in sizes.values if name not in shown]
    rulers = [Value(ArrayType((sizes.add(name, sizes.values[name]), 0), dtypes.bool_)) for name in hidden]
    sizes.close()
    return Graph((*graph.inputs, *rulers), graph.nodes, graph.outputs).in_place_of(graph), hidden
