"""Lowers a graph with loops, branches and checkpoints. Fusion sees each of them as one library call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from math import prod

from cinn.lowering.fusion.nests import SMALL
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.program import Binding, Branch, Buffer, Instruction, Launch, LibraryCall, Loop, Pointer, Program
from cinn.lowering.memory import in_place
from cinn.prim.base.dtypes import int64
from cinn.prim.control.checkpoint import CHECKPOINT
from cinn.prim.control.cond import COND
from cinn.prim.control.loops import LoopPrimitive
from cinn.prim.control.scan import SCAN
from cinn.prim.control.while_loop import WHILE
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.indexing import SCATTER
from cinn.prim.ops.layout import RESHAPE, UPDATE_SLICE
from cinn.prim.passes.cleanup import has_control

_WORTH_SHARING = 1024  # Bytes below which a branch may as well copy a value that it leaves alone.


def lower_nested(graph: Graph, lower_flat: Callable[[Graph], Program]) -> Program:
    """`lower_flat` lowers one graph, and leaves alone those nested in it."""
    return _Lowering(lower_flat).program(graph, False) if has_control(graph) else lower_flat(graph)


class _Lowering:
    def __init__(self, lower_flat: Callable[[Graph], Program]) -> None:
        self.lower_flat = lower_flat
        self.kernels: dict[str, Kernel] = {}

    def program(self, graph: Graph, repeated: bool) -> Program:
        """A `repeated` graph is inside a loop."""
        stored = _patches(graph) if repeated else []
        program = self.lower_flat(replace(graph, outputs=(*graph.outputs, *stored)))
        for buffer in program.outputs[len(graph.outputs) :]:
            buffer.role = "internal"
        steps: list[Instruction] = []
        copies: set[Instruction] = set()
        for step in program.instructions:
            if isinstance(step, LibraryCall) and step.op in (SCAN.name, WHILE.name, COND.name):
                *before, nested = self._branch(step, repeated) if step.op == COND.name else self._loop(step)
                assert isinstance(nested, Loop | Branch)
                copies.update(before)
                steps += [*before, nested]
                program.refusals += [refusal for body in nested.bodies for refusal in body.refusals]
            elif isinstance(step, LibraryCall) and step.op == CHECKPOINT.name:
                steps += self._inlined(step, repeated)
            else:
                steps.append(step)
        steps = in_place.without_last_copies(steps, copies)
        for step in steps:
            if isinstance(step, Launch):
                step.kernel = self.kernels.setdefault(step.kernel.text, step.kernel)
        return replace(program, outputs=program.outputs[: len(graph.outputs)], instructions=tuple(steps))

    def _inlined(self, call: LibraryCall, repeated: bool) -> list[Instruction]:
        body = self.program(call.params["body"], repeated)
        places = dict(zip((*body.inputs, *body.outputs), (view.start for view in (*call.inputs, *call.outputs))))
        return [in_place.renamed(step, places) for step in body.instructions]

    def _loop(self, call: LibraryCall) -> Iterator[Instruction]:
        """The copies that give the carries their first values, and then the loop."""
        params, count = call.params, call.params["carries"]
        length = params["length"] if call.op == SCAN.name else params["max_steps"]
        body = self.program(params["body"], True)
        body = in_place.sharing_copies(body, dict(zip(body.inputs[:count], body.outputs)))

        def rows(start: Pointer, row: Buffer, written: bool) -> Binding:
            if params["reverse"]:
                return Binding(Pointer(start.buffer, start.offset + (length - 1) * row.nbytes), written, -row.nbytes)
            return Binding(start, written, row.nbytes)

        inputs, outputs = ([Binding(view.start, False) for view in side] for side in (call.inputs, call.outputs))
        swaps = []
        for number, (old, new) in enumerate(zip(body.inputs[:count], body.outputs)):
            result = call.outputs[number].start
            yield from in_place.copy(call.inputs[number].start, result.buffer)
            inputs[number] = outputs[number] = Binding(result, True)
            if old is not new and new.nbytes:
                outputs[number] = Binding(Pointer(Buffer("internal", new.shape, new.dtype)), True)
                swaps.append(number)
        for number in range(count, count + params.get("scanned", 0)):
            inputs[number] = rows(inputs[number].start, body.inputs[number], False)
        for number in range(count, len(outputs)):
            outputs[number] = rows(outputs[number].start, body.outputs[number], True)
        conditional = call.op == WHILE.name
        yield Loop((body,), (*inputs, *outputs), call.locations, call.ordered, length, conditional, tuple(swaps))

    def _branch(self, call: LibraryCall, repeated: bool) -> Iterator[Instruction]:
        """The copies that prepare the results which branches update in place, and then the branch."""
        graphs = [replace(g, inputs=(Value(ArrayType((), int64)), *g.inputs)) for g in call.params["branches"]]
        pairs = _updated(graphs) if repeated else {}
        inputs = [Binding(view.start, False) for view in call.inputs]
        outputs = [Binding(view.start, True) for view in call.outputs]
        for result, operand in pairs.items():
            yield from in_place.copy(inputs[operand].start, outputs[result].start.buffer)
            inputs[operand] = outputs[result]
        bodies = tuple(self._in_place(graph, pairs, repeated) for graph in graphs)
        yield Branch(bodies, (*inputs, *outputs), call.locations, call.ordered)

    def _in_place(self, graph: Graph, pairs: dict[int, int], repeated: bool) -> Program:
        """A branch's program, in which each result of `pairs` is in the memory of its operand."""
        changes = [n not in pairs or y is not graph.inputs[pairs[n]] for n, y in enumerate(graph.outputs)]
        body = self.program(replace(graph, outputs=tuple(compress(graph.outputs, changes))), repeated)
        made = iter(body.outputs)
        outputs = tuple(next(made) if flag else Buffer("output", *y.type) for y, flag in zip(graph.outputs, changes))
        body = replace(body, outputs=outputs)
        for result, operand in pairs.items():
            old, new = body.inputs[operand], outputs[result]
            body = in_place.sharing(body, old, new) or in_place.sharing_by_copy(body, old, new)
        return body


def _origin(value: Value) -> Value:
    """The array that `value` is made from by changing only some of its elements."""
    while node := value.node:
        if node.primitive in (SCATTER, UPDATE_SLICE, RESHAPE):
            value = node.inputs[0]
        elif isinstance(node.primitive, LoopPrimitive) and node.outputs.index(value) < node.params["carries"]:
            value = node.inputs[node.outputs.index(value)]
        elif node.primitive is COND and (operand := _passed(node.params["branches"], node.outputs.index(value))):
            value = node.inputs[1 + operand[0]]
        else:
            break
    return value


def _passed(branches: Sequence[Graph], result: int) -> list[int]:
    """The inputs that some branch gives as this result, unchanged or updated."""
    origins = ((graph, _origin(graph.outputs[result])) for graph in branches)
    return [g.inputs.index(x) for g, x in origins if not x.node and x.type == g.outputs[result].type]


def _updated(branches: Sequence[Graph]) -> dict[int, int]:
    """For the large results that have one, the number of the input whose memory they should take."""
    pairs: dict[int, int] = {}
    for result, y in enumerate(branches[0].outputs):
        operands = _passed(branches, result) if prod(y.shape) * y.dtype.itemsize >= _WORTH_SHARING else []
        if free := [operand for operand in operands if operand not in pairs.values()]:
            pairs[result] = free[0]
    return pairs


def _patches(graph: Graph) -> list[Value]:
    """The small updates of large arrays, and their indices, that are computed from the array itself.

    Left to fusion, each would be computed by the kernel that writes it, which then needs a copy of the array to read.
    """
    small = [
        node
        for node in graph.nodes
        if node.primitive in (SCATTER, UPDATE_SLICE)
        and node.inputs[0].size > max(4 * node.inputs[1].size, SMALL if node.primitive is UPDATE_SLICE else 64)
    ]
    bases = {_origin(node.inputs[0]) for node in small}
    tainted = set(bases)
    for node in graph.nodes if bases else ():
        if not tainted.isdisjoint(node.inputs):
            tainted.update(node.outputs)
    operands = dict.fromkeys(x for node in small for x in node.inputs[1:])
    tainted.difference_update(graph.outputs)
    return [x for x in operands if x.node and x in tainted]
