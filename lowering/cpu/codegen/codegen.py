"""From a kernel to an LLVM function that runs a range of its units.

The function is `void @name(ptr %arguments, i64 %first, i64 %last, ptr %scratch)`. `arguments` holds one pointer per
parameter, `first < last`, and any way of cutting `range(units)` into such ranges gives the same bits.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from cinn.lowering.cpu.codegen import accesses
from cinn.lowering.cpu.codegen.by_columns import ByColumns
from cinn.lowering.cpu.codegen.by_rows import ByRows
from cinn.lowering.cpu.codegen.frame import LoopContext
from cinn.lowering.cpu.codegen.statements import write_loop_kernel
from cinn.lowering.cpu.codegen.sweep import lanes_for, work
from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg, i64
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.ir.kernel import Generated, Kernel, generated_name
from cinn.lowering.ir.nodes import Scalar, Scatter, points
from cinn.lowering.ir.statements import LoopKernel
from cinn.lowering.ir.target import Budget
from cinn.prim.symbolic.sizes import Sizes

# These depend on the machine and not on CINN_NUM_THREADS, so that the number of threads never changes a result.
_CORES = os.cpu_count() or 1
BUDGET = Budget(
    byte_cost=6.0,
    launch_cost=4000.0,
    parallel_rows=4 * _CORES,
    split_points=16384,
    row_points=131072,
    parts=min(16 * _CORES, 256),
    max_params=48,
    max_scalars=512,
    short_loop=7,
    cached_bytes=HOST.fast_cache_bytes * 5 // 4,
    loop_units=min(32 * _CORES, 256),
    vector_bytes=lambda: HOST.vector_bytes,
)


@dataclass(frozen=True)
class KernelCode:
    """Unit `u` covers the rows from `u * rows_per_unit`, unless that is 0 or None. `unit_cost` counts cycles."""

    name: str
    definition: str
    preamble: dict[str, str]
    units: int
    rows_per_unit: int | None
    unit_cost: float
    scratch_bytes: int


def generate(kernel: Kernel) -> KernelCode:
    if kernel.code:
        code: KernelCode = kernel.code
        return code
    f = LlvmFunction(f"void @{kernel.name}(ptr %arguments, i64 %first, i64 %last, ptr noalias %scratch) nounwind")
    arguments, first, last = Reg("ptr", "%arguments"), Reg("i64", "%first"), Reg("i64", "%last")
    pointers = [f.let("ptr", f"load ptr, {f.address('ptr', arguments, param.number)}") for param in kernel.params]
    if isinstance(kernel, LoopKernel):
        steps, scratch_bytes = write_loop_kernel(kernel, f, pointers)
        f.do("ret void")
        definition = f"{f.text()}\n\n{steps}"
        return KernelCode(
            kernel.name, definition, f.preamble, kernel.units, None, kernel.cycles / kernel.units, scratch_bytes
        )
    schedule = ByRows(kernel) if kernel.along_rows and kernel.rows else ByColumns(kernel)
    units, rows_per_unit = schedule.units, schedule.rows_per_unit
    if any(isinstance(store, Scatter) and store.collides for store in kernel.stores):  # One thread runs it all.
        first, last, units, rows_per_unit = i64(0), i64(units), 1, None
    schedule.write(LoopContext(f, pointers, accesses.Patterns(kernel)), first, last)
    if any(map(accesses.streams, kernel.stores)):
        f.call("void", "llvm.x86.sse.sfence")
    f.do("ret void")
    cost = _cycles(kernel) / units
    return KernelCode(kernel.name, f.text(), f.preamble, units, rows_per_unit, cost, schedule.scratch.nbytes)


def generalised(kernel: Kernel, sizes: Sizes) -> Generated:
    """The code of a kernel with symbolic sizes, which it loads on entry."""
    own_name = kernel.name
    with sizes.as_parameters() as parameters:
        code = generate(kernel)
    head, entry, body = code.definition.partition("entry:\n")
    f = LlvmFunction("", count=10**6)  # Its registers must be new to the body.
    if parameters:
        values = f.let("ptr", f"load ptr, {f.address('ptr', Reg('ptr', '%arguments'), len(kernel.params))}")
        for number in range(len(parameters)):
            f.do(f"%size{number} = load i64, {f.address('i64', values, number)}")
    definition = "\n".join([head + entry.rstrip(), *f.lines[2:], body])
    name = generated_name(kernel, definition)
    code = replace(code, name=name, definition=definition.replace(own_name, name))
    return Generated(name, tuple(parameters.values()), code)


def _cycles(kernel: Kernel) -> float:
    total, done = 0.0, set[Scalar]()
    for stage in kernel.stages:
        loops = kernel.rows if kernel.along_rows else stage.columns
        lanes = lanes_for(kernel, loops[-1].extent) if loops else 1
        per_vector = 1 + work(stage.roots, done) / 2 + 2 * len(stage.stores)
        per_row = points(stage.columns) * per_vector / lanes + (0 if kernel.along_rows else 20 * len(stage.reductions))
        total += kernel.row_count * per_row
        done.update(stage.reductions)
    return total + 2 * len(kernel.params) * kernel.row_count / lanes_for(kernel, kernel.row_count)
