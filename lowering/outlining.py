"""Lowers once what a large graph does alike to many separate arrays, as an optimiser does to each of its parameters.

The graph falls into *islands*: sets of nodes that share arrays, and meet the rest only through scalars. An island with
many twins becomes one node that holds its program. After fusion, that program's kernels take the node's place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.program import Instruction, Launch, LibraryCall, Pointer, Program
from cinn.lowering.memory.in_place import renamed
from cinn.prim.base.dtypes import COMPLEX
from cinn.prim.composites.composite import CALL
from cinn.prim.core.graph import Graph, build, rebind
from cinn.prim.core.ir import ArrayType, Node, Primitive, Value, current_location
from cinn.prim.ops.elementwise import Elementwise
from cinn.prim.ops.layout import BROADCAST, RESHAPE
from cinn.prim.ops.literals import FULL
from cinn.prim.ops.reductions import REDUCE

FEWEST_NODES = 2000  # A smaller graph is lowered soon enough as it is.
_FEWEST_TWINS = 4
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


class Outlined(Primitive):
    name = "outlined"
    multiple = takes_dense = True

    def infer(self, *inputs: ArrayType, program: Program) -> list[ArrayType]:
        return [ArrayType(y.shape, y.dtype) for y in program.outputs]


OUTLINED = Outlined()


class _Island(NamedTuple):
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]


def outlined(graph: Graph, lower: Callable[[Graph], Program]) -> Graph:
    if len(graph.nodes) < FEWEST_NODES or graph.sizes:
        return graph
    levels, needed = _levels(graph), set(graph.outputs)
    groups = _islands(graph, levels)
    needed.update(x for node in graph.nodes if not levels[node] % 2 for x in node.inputs)
    for nodes in groups:
        own = set(nodes)
        needed.update(x for node in nodes for x in node.inputs if x.node not in own)
    twins: dict[Any, list[_Island]] = defaultdict(list)
    for nodes in (nodes for nodes in groups if all(map(_is_plain, nodes))):
        key, island = _described(nodes, needed)
        twins[key].append(island)
    replaced: dict[Node, tuple[_Island, Program] | None] = {}
    for islands in (islands for islands in twins.values() if len(islands) >= _FEWEST_TWINS):
        nodes, inputs, outputs = islands[0]
        program = lower(build(Graph(tuple(inputs), tuple(nodes), tuple(outputs)), [x.type for x in inputs]))
        for island in islands if all(type(step) is Launch for step in program.instructions) else ():
            replaced |= dict.fromkeys(island.nodes[:-1]) | {island.nodes[-1]: (island, program)}
    return _rebuilt(graph, levels, replaced) if replaced else graph


def _is_on_scalars(node: Node) -> bool:
    return not any(map(_shape, node.outputs)) and not any(map(_shape, node.inputs))


def _is_plain(node: Node) -> bool:
    primitive = node.primitive
    if primitive is CALL:
        return all(map(_is_plain, node.params["body"].nodes))
    is_fused = isinstance(primitive, Elementwise) or primitive in (FULL, BROADCAST, RESHAPE, REDUCE)
    return is_fused and node.outputs[0].dtype not in COMPLEX and COMPLEX.isdisjoint(map(_dtype, node.inputs))


def _levels(graph: Graph) -> dict[Node, int]:
    """A node's level is above that of each node whose arrays it depends on through a scalar.

    Those on scalars alone have the even levels, and effects keep their order. Work on arrays is put off as far as its
    users allow, so that it stays with them.
    """
    levels: dict[Node, int] = {}
    floor = 0
    for node in graph.nodes:
        is_on_arrays, has_effects = not _is_on_scalars(node), node.primitive.has_effects(node.params)
        level = floor if has_effects else 0
        for x in node.inputs:
            if x.node:
                level = max(level, levels[x.node] if x.shape else levels[x.node] + levels[x.node] % 2)
        levels[node] = level = level | 1 if is_on_arrays else level + level % 2
        floor = level if has_effects else floor
    latest: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        if len(node.outputs) == 1 and node.outputs[0].shape and not node.primitive.has_effects(node.params):
            levels[node] = latest.get(node.outputs[0], levels[node])
        for x in node.inputs:
            latest[x] = min(latest.get(x, levels[node]), levels[node])
    return levels


def _islands(graph: Graph, levels: dict[Node, int]) -> list[list[Node]]:
    leaders: dict[Node, Node] = {}
    holders: dict[tuple[Value, int], Node] = {}

    def leader(node: Node) -> Node:
        while (above := leaders[node]) is not node:
            leaders[node] = leaders[above]
            node = above
        return node

    on_arrays = [node for node in graph.nodes if levels[node] % 2]
    for node in on_arrays:
        leaders[node] = own = node
        for x in (*node.inputs, *node.outputs):
            if x.shape and (other := holders.setdefault((x, levels[node]), node)) is not node:
                leaders[own] = leader(other)
                own = leaders[own]
    groups: dict[Node, list[Node]] = defaultdict(list)
    for node in on_arrays:
        groups[leader(node)].append(node)
    return list(groups.values())


def _described(nodes: list[Node], needed: set[Value]) -> tuple[Any, _Island]:
    """With a key that its twins share."""
    numbers: dict[Value, int] = {}
    inputs, steps = [], []
    for node in nodes:
        for x in node.inputs:
            if x not in numbers:
                numbers[x] = len(numbers)
                inputs.append(x)
        steps.append((node.primitive, node.location, *node.params.values(), *[numbers[x] for x in node.inputs]))
        for y in node.outputs:
            numbers[y] = len(numbers)
    outputs = [y for node in nodes for y in node.outputs if y in needed]
    key = tuple(steps), tuple([x.type for x in inputs]), tuple([numbers[y] for y in outputs])
    return key, _Island(nodes, inputs, outputs)


def _rebuilt(graph: Graph, levels: dict[Node, int], replaced: dict[Node, tuple[_Island, Program] | None]) -> Graph:
    def function(*inputs: Value) -> list[Value]:
        new = dict(zip(graph.inputs, inputs))
        for node in sorted((x for x in graph.nodes if replaced.get(x, True)), key=levels.__getitem__):
            token = current_location.set(node.location)
            if found := replaced.get(node):
                island, program = found
                new.update(zip(island.outputs, OUTLINED.bind(*(new[x] for x in island.inputs), program=program)))
            else:
                new.update(zip(node.outputs, rebind(node, [new[x] for x in node.inputs])))
            current_location.reset(token)
        return [new[y] for y in graph.outputs]

    return build(function, graph.input_types).in_place_of(graph)


def inlined(program: Program) -> Program:
    """With the kernels of each outlined node in its place."""
    if not any(type(step) is LibraryCall and step.op == OUTLINED.name for step in program.instructions):
        return program
    kernels: dict[str, Kernel] = {kernel.text: kernel for kernel in program.kernels}
    steps: list[Instruction] = []
    for step in program.instructions:
        steps += _launches(step, kernels) if type(step) is LibraryCall and step.op == OUTLINED.name else [step]
    return replace(program, instructions=tuple(steps))


def _launches(call: LibraryCall, kernels: dict[str, Kernel]) -> Sequence[Instruction]:
    body = call.params["program"]
    places = {x: Pointer(replace(x)) for x in body.buffers if x.role == "internal"}
    places.update(zip((*body.inputs, *body.outputs), (view.start for view in (*call.inputs, *call.outputs))))
    for launch in body.instructions:
        launch.kernel = kernels.setdefault(launch.kernel.text, launch.kernel)
    return [renamed(launch, places) for launch in body.instructions]
