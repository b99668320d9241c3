"""Cuts a long graph with symbolic sizes where it repeats itself, as a model does at each layer.

Each new size is planned instruction by instruction, which can take longer than the call. Equal pieces share that work.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.core.graph import Graph, ancestors
from cinn.prim.core.ir import Node, Value
from cinn.prim.symbolic.sizes import Size
from cinn.prim.transforms.specialise import detached

_SHORTEST_PIECE = 64  # nodes
_FEWEST_REPEATS = 4
_PERIODS_TRIED = 8


class Piece(NamedTuple):
    graph: Graph
    inputs: list[Value]  # of the whole graph, or results of earlier pieces
    hidden: list[str]  # the symbols that its further inputs show
    outputs: list[Value]


def pieces_of(graph: Graph) -> list[Piece]:
    """There are none unless the graph repeats itself, and its writes and their order survive the cuts."""
    nodes = [node for node in graph.nodes if node.inputs or node.primitive.multiple]
    cuts = _cuts(nodes)
    if not cuts or not graph.is_local or len(set(graph.outputs)) < len(graph.outputs):
        return []
    parts = [nodes[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(nodes)]) if start < stop]
    made_in = {y: number for number, part in enumerate(parts) for node in part for y in node.outputs}
    used_in: dict[Value, set[int]] = {}
    for number, part in enumerate(parts):
        for x in (x for node in part for x in node.inputs):
            used_in.setdefault(x, set()).add(number)
    writes = {graph.outputs[number]: graph.inputs[graph.aliases[number]] for number in graph.writes}
    if any(y not in made_in for y in graph.outputs) or any(used_in.get(x) != {made_in[y]} for y, x in writes.items()):
        return []
    first_write = min((made_in[y] for y in writes), default=len(parts))
    if any(node.primitive.has_effects(node.params) for part in parts[first_write + 1 :] for node in part):
        return []  # A call that fails must leave its arguments alone.
    pieces, results = [], set(graph.outputs)
    for number, part in enumerate(parts):
        outputs = [y for node in part for y in node.outputs if y in results or max(used_in.get(y, [0])) > number]
        given = (x for node in part for x in node.inputs)
        inputs = list(dict.fromkeys(x for x in given if made_in.get(x, number) < number or x.node is None))
        aliases = {n: inputs.index(writes[y]) for n, y in enumerate(outputs) if y in writes}
        with_constants = tuple(ancestors(outputs, stop=set(inputs), nodes=part)[0])
        own, hidden = detached(Graph(tuple(inputs), with_constants, tuple(outputs), aliases, frozenset(aliases)), {})
        pieces.append(Piece(own, inputs, hidden, outputs))
    return pieces


def _cuts(nodes: list[Node]) -> list[int]:
    """The places at which the longest repetition begins anew, where the least passes from one round to the next."""
    looks = [(node.primitive.name, *(str(y.type) for y in node.outputs)) for node in nodes]
    places: dict[Any, list[int]] = {}
    for number, look in enumerate(looks):
        places.setdefault(look, []).append(number)
    gaps = (Counter(b - a for a, b in itertools.pairwise(each)) for each in places.values())
    spans = {gap: gap * count for each in gaps for gap, count in each.items() if gap >= _SHORTEST_PIECE}
    runs = [(*_longest_run(looks, gap), gap) for gap in sorted(spans, key=spans.__getitem__)[-_PERIODS_TRIED:]]
    if not runs:
        return []
    length, start, period = max(runs)
    repeats, slack = divmod(length + period, period)
    if repeats < _FEWEST_REPEATS:
        return []
    last_use = {x: number for number, node in enumerate(nodes) for x in node.inputs}
    changes = [0] * (len(nodes) + 1)
    for number, node in enumerate(nodes):
        for y in filter(last_use.__contains__, node.outputs):
            size = math.prod(n.value if type(n) is Size else n for n in y.shape)
            changes[number + 1] += size
            changes[last_use[y] + 1] -= size
    crossing = list(itertools.accumulate(changes))
    shift = min(range(slack + 1), key=lambda shift: crossing[start + period + shift])
    return [start + shift + period * number for number in range(repeats + 1)]


def _longest_run(looks: list[Any], period: int) -> tuple[int, int]:
    """How many in a row look like the one a period later, and where those begin."""
    best, place = (0, 0), 0
    for is_same, run in itertools.groupby(a == b for a, b in zip(looks, looks[period:])):
        size = len(list(run))
        best, place = (size, place) if is_same and size > best[0] else best, place + size
    return best


class PiecewiseExecutable:
    """Runs the pieces one after another. `compile` gives the executable of a graph."""

    handles_donors = True

    def __init__(self, graph: Graph, pieces: list[Piece], compile: Callable[[Graph], Any]) -> None:
        self._graph = graph
        self._executables: dict[str, Any] = {}
        for piece in pieces:
            if piece.graph.key not in self._executables:
                self._executables[piece.graph.key] = compile(piece.graph)
        last_piece = {x: number for number, piece in enumerate(pieces) for x in piece.inputs if x not in graph.outputs}
        self._steps = [
            (piece, self._executables[piece.graph.key], [x for x in piece.inputs if last_piece.get(x) == number])
            for number, piece in enumerate(pieces)
        ]
        shapes = ((x, axis, size) for x in graph.inputs for axis, size in enumerate(x.shape) if type(size) is Size)
        self._places = {size.text: (x, axis) for x, axis, size in shapes}

    @property
    def kernels_compiled(self) -> int:
        return sum(executable.kernels_compiled for executable in self._executables.values())

    @property
    def binary(self) -> bytes:
        return b"".join(executable.binary for executable in self._executables.values())

    def try_call(self, *arrays: Any) -> None:
        """No piece can tell whether an array that it writes to overlaps one of another's, so the caller must."""

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        held = dict(zip(self._graph.inputs, arrays, strict=True))
        sizes = {name: held[x].shape[axis] for name, (x, axis) in self._places.items()}
        for piece, executable, spent in self._steps:
            rulers = (np.empty((sizes[name], 0), bool) for name in piece.hidden)
            held.update(zip(piece.outputs, executable(*(np.asarray(held[x]) for x in piece.inputs), *rulers)))
            for x in spent:
                del held[x]
        return tuple(held[y] for y in self._graph.outputs)
