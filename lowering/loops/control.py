"""Lowers a graph with loops, branches and checkpoints. Fusion sees each of them as one library call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.program import (
    Binding,
    Branch,
    Buffer,
    Instruction,
    Launch,
    LibraryCall,
    Loop,
    LoopNote,
    Pointer,
    Program,
)
from cinn.lowering.ir.statements import For, Let
from cinn.lowering.loops.merging import MERGED_LOOP
from cinn.lowering.loops.repeating import REPEAT
from cinn.lowering.memory import in_place
from cinn.lowering.passes.chains import aliased_chains, is_worth_pinning
from cinn.prim.base.dtypes import int64
from cinn.prim.control.checkpoint import CHECKPOINT
from cinn.prim.control.cond import COND
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.passes.cleanup import has_control

Flat = Callable[[Graph, Collection[int]], Program]


def lower_nested(graph: Graph, pinned: Collection[int], lower_flat: Flat, reasons: Mapping[Any, str]) -> Program:
    """`lower_flat` lowers one graph with some of its outputs pinned, and leaves alone those nested in it."""
    return _Lowering(lower_flat, reasons).program(graph, pinned) if has_control(graph) else lower_flat(graph, pinned)


def _launch(call: LibraryCall) -> Launch:
    kernel, notes, copies = (call.params[name] for name in ("kernel", "notes", "copies"))
    pointers = tuple(view.start for view in (*call.inputs, *call.outputs))
    lines = (it.location for it in kernel.statements if isinstance(it, Let | For) and it.location)
    locations = tuple(dict.fromkeys((*call.locations, *lines)))
    return Launch(kernel, pointers, locations, bool(call.params["carries"]), None, kernel.is_long, notes, copies)


class _Lowering:
    def __init__(self, lower_flat: Flat, reasons: Mapping[Any, str]) -> None:
        self.lower_flat, self.reasons = lower_flat, reasons
        self.kernels: dict[str, Kernel] = {}

    def program(self, graph: Graph, pinned: Collection[int]) -> Program:
        program = self.lower_flat(graph, pinned)
        steps: list[Instruction] = []
        for step in program.instructions:
            if isinstance(step, LibraryCall) and step.op in (REPEAT.name, COND.name):
                steps.append(nested := self._branch(step) if step.op == COND.name else self._loop(step))
                program.refusals += [refusal for body in nested.bodies for refusal in body.refusals]
            elif isinstance(step, LibraryCall) and step.op == MERGED_LOOP.name:
                steps.append(_launch(step))
            elif isinstance(step, LibraryCall) and step.op == CHECKPOINT.name:
                steps += self._inlined(step)
            else:
                steps.append(step)
        for step in steps:
            if isinstance(step, Launch):
                step.kernel = self.kernels.setdefault(step.kernel.text, step.kernel)
        return replace(program, instructions=tuple(steps))

    def _body(self, graph: Graph) -> Program:
        pinned = [number for number, values in aliased_chains(graph).items() if is_worth_pinning(values)]
        return self.program(graph, pinned)

    def _inlined(self, call: LibraryCall) -> list[Instruction]:
        body = self._body(call.params["body"])
        places = dict(zip((*body.inputs, *body.outputs), (view.start for view in (*call.inputs, *call.outputs))))
        return [in_place.renamed(step, places) for step in body.instructions]

    def _loop(self, call: LibraryCall) -> Loop:
        """Fusion has put the first value of each carry where its result will be."""
        params, count = call.params, call.params["carries"]
        length = params["length"]
        body = self._body(params["body"])

        def rows(start: Pointer, row: Buffer, written: bool) -> Binding:
            if params["reverse"]:
                return Binding(Pointer(start.buffer, start.offset + (length - 1) * row.nbytes), written, -row.nbytes)
            return Binding(start, written, row.nbytes)

        inputs, outputs = ([Binding(view.start, False) for view in side] for side in (call.inputs, call.outputs))
        swaps = []
        for number, (old, new) in enumerate(zip(body.inputs[:count], body.outputs)):
            inputs[number] = outputs[number] = Binding(call.outputs[number].start, True)
            if old is not new and new.nbytes:
                outputs[number] = Binding(Pointer(Buffer("internal", new.shape, new.dtype)), True)
                swaps.append(number)
        for number in range(count, count + params["scanned"]):
            inputs[number] = rows(inputs[number].start, body.inputs[number], False)
        for number in range(count, len(outputs)):
            outputs[number] = rows(outputs[number].start, body.outputs[number], True)
        location = next(iter(call.locations), None)
        note = LoopNote(
            "serial, with kernels of its own in each step", self.reasons.get(location, "it is not merged"), location
        )
        bindings = (*inputs, *outputs)
        return Loop(
            (body,), bindings, call.locations, call.ordered, length, params["conditional"], tuple(swaps), (note,)
        )

    def _branch(self, call: LibraryCall) -> Branch:
        """Fusion has put each operand that the branches alias where that result will be."""
        inputs = [Binding(view.start, False) for view in call.inputs]
        outputs = [Binding(view.start, True) for view in call.outputs]
        bodies = []
        for branch in call.params["branches"]:
            aliases = {result: 1 + operand for result, operand in branch.aliases.items()}
            graph = replace(branch, inputs=(Value(ArrayType((), int64)), *branch.inputs), aliases=aliases)
            bodies.append(in_place.shared(self._body(graph), aliases, graph.writes))
        for result, operand in aliases.items():
            inputs[operand] = outputs[result]
        return Branch(tuple(bodies), (*inputs, *outputs), call.locations, call.ordered)
