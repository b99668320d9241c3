"""Finds where a program turns narrow floats into float64, which doubles their bytes and halves their vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cinn.prim.base import dtypes
from cinn.prim.base.errors import Location
from cinn.prim.composites.composite import CallPrimitive
from cinn.prim.core.graph import Graph, subgraphs
from cinn.prim.core.ir import ArrayType, Node, Value
from cinn.prim.ops.elementwise import CAST

_WIDE = dtypes.Family({dtypes.float64, dtypes.complex128})
_NARROW = dtypes.INEXACT - _WIDE


class Widening(NamedTuple):
    """`cause` is the wide operand that the value then meets, if there is one."""

    source: ArrayType
    target: str
    location: Location | None
    cause: str | None


def widenings(graph: Graph, input_names: Sequence[str]) -> list[Widening]:
    return list(dict.fromkeys(_widenings(graph, input_names)))


def _widenings(graph: Graph, input_names: Sequence[str]) -> Iterator[Widening]:
    causes = {x: name for x, name in zip(graph.inputs, input_names) if x.dtype in _WIDE}
    on_the_way: dict[Value, Node] = {}  # widened values, with the cast that made them
    casts: dict[Node, str | None] = {}
    for node in graph.nodes:
        # What a composite does inside, for the sake of accuracy, is not the user's to change.
        for inner in () if isinstance(node.primitive, CallPrimitive) else subgraphs(node):
            yield from _widenings(inner, ["a value that enters the loop or branch"] * len(inner.inputs))
        wide = [x for x in node.inputs if x.dtype in _WIDE]
        here = [x for x in wide if x in on_the_way and on_the_way[x].location == node.location]
        cause = next((causes[x] for x in wide if x not in here), None)
        for x in here:
            casts[on_the_way[x]] = casts[on_the_way[x]] or cause
        for y in (y for y in node.outputs if y.dtype in _WIDE):
            if node.primitive is CAST and node.inputs[0].dtype in _NARROW:
                on_the_way[y], casts[node] = node, None
                causes[y] = f"what was widened{_at(node)}"
            elif here and len(node.inputs) == 1:
                on_the_way[y], causes[y] = on_the_way[here[0]], causes[here[0]]
            elif node.primitive is CAST and not wide:
                causes[y] = f"values of {node.inputs[0].dtype}"
            else:
                causes[y] = cause or (causes[here[0]] if here else f"a value made{_at(node)}")
    for cast, cause in casts.items():
        yield Widening(cast.inputs[0].type, cast.outputs[0].dtype.name, cast.location, cause)


def _at(node: Node) -> str:
    return f" at {node.location}" if node.location else " earlier"
