"""Multiplies half-precision matrices in float32, between kernels that convert them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod

from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Param, Stage, Store
from cinn.lowering.ir.program import Buffer, Instruction, Launch, LibraryCall, Nested, Pointer, Program, View
from cinn.lowering.ir.scalars import Builder
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.symbolic.algebra import Symbol, dense_strides, flatten, linear


def widen_products(program: Program) -> Program:
    return replace(program, instructions=tuple(new for old in program.instructions for new in _widened(old)))


def _widened(call: Instruction) -> Iterator[Instruction]:
    if isinstance(call, Nested):
        call = replace(call, bodies=tuple(map(widen_products, call.bodies)))
    if not (isinstance(call, LibraryCall) and call.op == "matmul" and call.outputs[0].dtype in dtypes.HALF):
        yield call
        return
    inputs = []
    for view in call.inputs:
        # The copy keeps the order of the axes in memory, and has one element for each broadcast axis.
        axes = [axis for axis, size in enumerate(view.shape) if size > 1 and view.strides[axis]]
        axes.sort(key=lambda axis: -view.strides[axis])
        shape = tuple(view.shape[axis] for axis in axes)
        wide = Pointer(Buffer("internal", shape, dtypes.float32))
        kernel = _conversion(view.dtype, dtypes.float32, shape, tuple(view.strides[axis] for axis in axes))
        yield Launch(kernel, (view.start, wide), call.locations)
        packed = dict(zip(axes, dense_strides(shape)))
        strides = tuple(packed.get(axis, stride) for axis, stride in enumerate(view.strides))
        inputs.append(View(wide, dtypes.float32, view.shape, strides))
    (result,) = call.outputs
    wide = Pointer(Buffer("internal", result.shape, dtypes.float32))
    yield replace(call, inputs=tuple(inputs), outputs=(result._replace(start=wide, dtype=dtypes.float32),))
    kernel = _conversion(dtypes.float32, result.dtype, result.shape, dense_strides(result.shape))
    yield Launch(kernel, (wide, result.start), call.locations)


@lru_cache(maxsize=256)
def _conversion(source: DType, target: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Kernel:
    if strides == dense_strides(shape):
        shape, strides = (prod(shape),), (1,)
    rows = tuple(Symbol(f"r{axis}", size) for axis, size in enumerate(shape))
    params = Param(0, source), Param(1, target, written=True)
    builder = Builder()
    value = builder.cast(builder.load(params[0], linear(zip(rows, strides))), target)
    stage = Stage((), (), (Store(params[1], flatten(rows, shape), value),))
    return Kernel(params, rows, (stage,), along_rows=True, label="cast")
