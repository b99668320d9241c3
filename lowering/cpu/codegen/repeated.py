"""Writes the loop of a `Repeated` kernel."""

from __future__ import annotations

from cinn.lowering.cpu.codegen import accesses
from cinn.lowering.cpu.codegen.frame import LoopContext
from cinn.lowering.cpu.llvm.emit import Reg
from cinn.lowering.ir.nodes import Load
from cinn.lowering.loops.tiny_loops import Repeated


def write_repeated(kernel: Repeated, frame: LoopContext) -> None:
    f, first = frame.f, [frame.value(load) for load, _ in kernel.carries]

    def run() -> list[Reg]:
        with f.loop(0, kernel.steps, 1, first) as loop:
            step = frame.inside({})
            step.memo = {}
            step.values = {load: value for (load, _), value in zip(kernel.carries, loop.values)}
            step.pointers = [
                f.address("i8", pointer, f.binary("mul", loop.index, stride)) if stride else pointer
                for pointer, stride in zip(frame.pointers, kernel.strides)
            ]
            for access in kernel.accesses:
                if isinstance(access, Load):
                    step.value(access)
                else:
                    accesses.stores(step, [access])
            loop.next = [step.value(store.value) for _, store in kernel.carries]
            loop.goes_on = loop.next[0] if kernel.conditional else None
        return loop.values

    last = f.when(first[0], run, first) if kernel.conditional else run()
    for (_, store), value in zip(kernel.carries, last):
        accesses.write(f, store.param.dtype, accesses.address_of(frame, store.param, store.index), value)
