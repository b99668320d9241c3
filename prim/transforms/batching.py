"""Mapping a graph over a leading axis."""

from __future__ import annotations

from collections.abc import Sequence

from cinn.prim.core.graph import Graph, build, interpret, rebind
from cinn.prim.core.ir import ArrayType, Node, Value
from cinn.prim.ops.layout import all_batched
from cinn.prim.symbolic.sizes import Dim


def batch(graph: Graph, size: Dim, inputs: Sequence[Value]) -> list[Value]:
    """Applies `graph` across axis 0 of those inputs that have one axis more than it takes.

    An output has that extra axis only if it depends on them; see `batched_flags`.
    """

    def rule(node: Node, values: list[Value]) -> list[Value]:
        flags = batched_flags(node.inputs, values)
        if not any(flags):
            return rebind(node, values)
        return node.primitive.listed(node.primitive.batch(size, flags, *values, **node.params))

    return interpret(graph, inputs, rule)


def batched_flags(originals: Sequence[Value], values: Sequence[Value]) -> list[bool]:
    return [value.ndim > original.ndim for original, value in zip(originals, values, strict=True)]


def batched_graph(graph: Graph, size: Dim, flags: Sequence[bool]) -> Graph:
    """The graph that takes a leading axis on the inputs that `flags` marks, and gives one on every output."""

    def mapped(*inputs: Value) -> list[Value]:
        outputs = batch(graph, size, inputs)
        return all_batched(size, batched_flags(graph.outputs, outputs), outputs)

    pairs = zip(graph.input_types, flags, strict=True)
    return build(mapped, [ArrayType((size, *x.shape), x.dtype) if flag else x for x, flag in pairs])
