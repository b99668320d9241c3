"""Writes the loop of a `Repeated` kernel. One thread runs it, which for a few numbers beats a launch for each step."""

from __future__ import annotations

from cinn.lowering.cuda.codegen.geometry import Geometry
from cinn.lowering.cuda.codegen.operations import value_type
from cinn.lowering.cuda.codegen.scope import CodeBlock, pointer
from cinn.lowering.ir.nodes import Load
from cinn.lowering.loops.tiny_loops import Repeated


def schedule(kernel: Repeated, scope: CodeBlock) -> Geometry:
    writer, names = scope.writer, []
    for load, _ in kernel.carries:
        names.append(writer.fresh("carry"))
        writer.line(f"{value_type(load.dtype)} {names[-1]} = {scope.read(load)};")
    goes_on = f" && {names[0]}" if kernel.conditional else ""
    with writer.block(f"for (Index step = 0; step < {writer.index(kernel.steps)}{goes_on}; ++step)"):
        step = scope.child({})
        for (load, _), name in zip(kernel.carries, names):  # Carries may change places, so each is read first.
            step.values[load] = writer.fresh("v")
            writer.line(f"const {value_type(load.dtype)} {step.values[load]} = {name};")
        for access in kernel.accesses:
            step.compute([access] if isinstance(access, Load) else access.operands)
            if not isinstance(access, Load):
                step.write(access)
        for (_, store), name in zip(kernel.carries, names):
            step.compute([store.value])
            writer.line(f"{name} = {step.values[store.value]};")
        for param, stride in zip(kernel.params, kernel.strides):
            if stride:
                writer.line(f"{pointer(param)} += {stride // param.dtype.itemsize};")
    for (_, store), name in zip(kernel.carries, names):
        writer.line(f"{scope.element(store.param, store.index)} = {name};")
    return Geometry("serial loop", 1, 1)
