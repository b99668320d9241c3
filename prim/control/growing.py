"""Tapes whose length only a run can tell.

Such a tape has a `Capacity` as its length. A program is compiled with a guess for each, and a run that finds one too
small raises `TapeOverflow` before it has stored anything, and is repeated with more.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import CinnError
from cinn.prim.control.checkpoint import Checkpoint
from cinn.prim.control.stepping import Stepping
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, build, interpret, subgraphs
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.checks import CHECK, Complaint
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.symbolic.sizes import Capacity, roughly
from cinn.prim.transforms.cotangents import rough_bytes
from cinn.prim.transforms.specialise import Substitution

Rows = Mapping[int, int]  # for each Capacity, as a plain int

_FIRST_BYTES, _FEWEST_ROWS, _MOST_FIRST_ROWS = 32 << 20, 2, 256
_GROWTH = 8  # for a loop that cannot tell how many more steps it would have taken


class TapeOverflow(CinnError):
    capacity: int
    rows: int  # that the next run should have

    def grown(self, rows: Rows) -> dict[int, int]:
        return {**rows, self.capacity: self.rows}


@dataclass(frozen=True)
class _Overflow(Complaint):
    capacity: int = 0

    def about(self, fault: int) -> CinnError:
        error = TapeOverflow(self.message, self.location)
        error.capacity, error.rows = (
            self.capacity,
            max(2 * self.size, fault + fault // 4),
        )  # Few compilations are needed.
        return error


class Growing(Checkpoint):
    """Runs `body`. No array with a Capacity leaves it, under any transform."""

    name = "growing"
    is_apart_backwards = False

    def evaluate(self, *arrays: Any, body: Graph, apart: bool) -> list[Any]:
        rows: Rows = {}
        while True:
            try:
                return evaluate(with_rows(body, rows), *arrays)
            except TapeOverflow as overflow:
                rows = overflow.grown(rows)


GROWING = Growing()


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in subgraphs(node) if node.primitive.multiple else ():
            yield from _nodes(inner)


def has_capacities(graph: Graph) -> bool:
    return any(type(node.params.get("length")) is Capacity for node in _nodes(graph))


def first_rows(graph: Graph) -> dict[int, int]:
    """A guess for each Capacity, which takes little memory."""
    largest = {int(n): 1 for node in _nodes(graph) if type(n := node.params.get("length")) is Capacity}
    for y in (y for node in _nodes(graph) for y in node.outputs):
        for size in (size for size in y.shape if type(size) is Capacity):
            largest[int(size)] = max(largest.get(int(size), 1), rough_bytes(y) // roughly(size))
    return {key: min(max(_FIRST_BYTES // row, _FEWEST_ROWS), _MOST_FIRST_ROWS) for key, row in largest.items()}


class _WithRows(Substitution):
    def __init__(self, rows: Rows) -> None:
        super().__init__({})
        self.rows = rows

    def copy(self, thing: Any) -> Any:
        return self.rows[int(thing)] if type(thing) is Capacity else super().copy(thing)

    def _size(self, size: Any) -> Any:
        return size

    def _nested(self, graph: Graph) -> Graph:
        return self.graph(graph)

    def graph(self, graph: Graph) -> Graph:
        def rule(node: Node, inputs: list[Value]) -> list[Value]:
            results = node.primitive.listed(node.primitive.bind(*inputs, **self(node.params)))
            if isinstance(node.primitive, Stepping) and type(capacity := node.params["length"]) is Capacity:
                rows, count = self.rows[int(capacity)], inputs[-1]
                wanted = select(count > rows, count, 0)
                if node.params["exits"]:
                    wanted = select(results[0] & (count > rows), full_like(count, _GROWTH * rows), 0)
                complaint = _Overflow(
                    TapeOverflow, "A tape is too short.", node.location, size=rows, capacity=int(capacity)
                )
                CHECK.bind(cast(wanted, dtypes.uint64), complaint=complaint)
            return results

        result = build(lambda *inputs: interpret(graph, inputs, rule), self(graph.input_types))
        return replace(result.in_place_of(graph), rows={})


def with_rows(graph: Graph, rows: Rows) -> Graph:
    """The graph with a number or else a guess for each Capacity, and a check after each loop that may need more."""
    return _WithRows({**first_rows(graph), **rows}).graph(graph)
