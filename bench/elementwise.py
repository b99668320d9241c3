"""Runs one of the CPU target's elementwise operations over arrays, with nothing else of the compiler around it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from cinn.lowering.cpu.codegen import arithmetic
from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg, vector
from cinn.prim.base.dtypes import DType, bool_

MOST_LANES = 32


def loop_source(op: str, operands: Sequence[DType | np.generic], result: DType, lanes: int) -> str:
    """A module with `run(count, out, *arrays)`. An operand is an array's dtype, or a literal."""
    pointers = [Reg("ptr", f"%array{number}") for number, x in enumerate(operands) if isinstance(x, np.dtype)]
    f = LlvmFunction(f"void @run({', '.join(['i64 %count', 'ptr %out', *map(str, pointers)])}) nounwind")
    with f.loop(0, Reg("i64", "%count"), lanes) as loop:
        values = []
        for operand in operands:
            if not isinstance(operand, np.dtype):
                values.append(arithmetic.constant(operand, lanes))
                continue
            element = arithmetic.memory_type(operand)
            type_ = vector(element, lanes)
            value = f.let(type_, f"load {type_}, {f.address(element, pointers.pop(0), loop.index)}, align 1")
            values.append(f.compare("icmp ne", value, 0) if operand == bool_ else value)
        dtypes = [x if isinstance(x, np.dtype) else x.dtype for x in operands]
        value = arithmetic.apply(f, op, values, dtypes, result)
        if result == bool_:
            value = f.convert("zext", value, vector("i8", lanes))
        f.do(f"store {value}, {f.address(arithmetic.memory_type(result), Reg('ptr', '%out'), loop.index)}, align 1")
    f.do("ret void")
    return native.module_text(f.preamble, [f.text()])


def compile_loop(
    op: str, operands: Sequence[DType | np.generic], result: DType, lanes: int
) -> Callable[..., np.ndarray]:
    """The operation as a function of non-empty 1-D arrays, one for each operand that is not a literal."""
    library = native.build(loop_source(op, operands, result, lanes), ["run"])

    def run(*arrays: np.ndarray) -> np.ndarray:
        count = len(arrays[0])
        padded = count + -count % MOST_LANES
        out = np.empty(padded, result)
        inputs = [np.ascontiguousarray(array) if count == padded else np.resize(array, padded) for array in arrays]
        entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(arrays)))(library["run"])
        entry(padded, out.ctypes.data, *(array.ctypes.data for array in inputs))
        return out[:count]

    return run
