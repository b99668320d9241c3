"""The commands of a program, or of the body of a loop or branch, and the table of addresses that they share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.lowering import memory, registry
from cinn.lowering.cuda import cublas, device
from cinn.lowering.cuda.commands import Command, KernelCommand, ProductCommand, RoutineCommand, TransferCommand
from cinn.lowering.cuda.device import Device
from cinn.lowering.cuda.nested import run_nested
from cinn.lowering.cuda.steps import Grid, Step
from cinn.lowering.program import Buffer, LibraryCall, Pointer
from cinn.prim.dtypes import DType
from cinn.prim.transfers import TRANSFER


class Resources(NamedTuple):
    """What a program has on one device. `constants` has the address of each."""

    gpu: Device
    cubins: Mapping[str, bytes]
    routines: Mapping[LibraryCall, registry.Routine]
    constants: Mapping[Buffer, int]


class CommandList:
    """Each address is an offset from a base: that of an input, an output, the workspace or cuBLAS's workspace."""

    def __init__(self, body: memory.Body, resources: Resources) -> None:
        program, offsets = body.program, body.plan.offsets
        bases = {buffer: number for number, buffer in enumerate((*program.inputs, *program.outputs), 1)}
        workspace = len(program.inputs) + len(program.outputs) + 1

        def place(pointer: Pointer) -> tuple[int, int]:
            buffer, offset = pointer
            if buffer.role == "constant":
                return 0, resources.constants[buffer] + offset
            return bases.get(buffer, workspace), offsets.get(buffer, 0) + offset

        places = []
        for step in body.steps:
            called = isinstance(step, LibraryCall)
            pointers = [view.start for view in (*step.inputs, *step.outputs)] if called else step.arguments
            for_cublas = resources.routines[step] is cublas.matmul if called else not isinstance(step, Grid)
            places.append([*map(place, pointers), *[(workspace + 1, 0)] * for_cublas])
        self._which_base = np.array([base for pairs in places for base, _ in pairs], np.intp)
        self._offsets = np.array([offset for pairs in places for _, offset in pairs], np.uint64)
        self._table = np.zeros_like(self._offsets)
        tables = np.split(self._table, np.cumsum([len(pairs) for pairs in places], dtype=int))
        self.commands = [_command(step, table, resources) for step, table in zip(body.steps, tables)]

    def bind(self, bases: Sequence[int]) -> None:
        np.add(np.array([0, *bases], np.uint64)[self._which_base], self._offsets, out=self._table)


def _command(step: Step, table: np.ndarray, resources: Resources) -> Command:
    if isinstance(step, Grid):
        return KernelCommand(resources.gpu, step.function, resources.cubins[step.function.name], table)
    if isinstance(step, memory.Placed):
        return NestedCommand(step, table, resources)
    if resources.routines[step] is cublas.matmul:
        return ProductCommand(resources.gpu, step, table)
    command = TransferCommand if step.op == TRANSFER.name else RoutineCommand
    return command(resources.gpu, step, resources.routines[step], table)


class NestedCommand:
    """A loop or a branch, on CuPy's current stream. `addresses` ends with its workspace and that of cuBLAS."""

    def __init__(self, step: memory.Placed, addresses: np.ndarray, resources: Resources) -> None:
        self._nested, self._gpu, self.addresses = step.nested, resources.gpu, addresses
        self.bodies = [CommandList(body, resources) for body in step.bodies]

    def enqueue(self, stream: Any) -> None:
        *starts, workspace, for_cublas = self.addresses.tolist()

        def run(number: int, addresses: Sequence[int]) -> None:
            body = self.bodies[number]
            body.bind([*addresses, workspace, for_cublas])  # A launch takes a copy of its arguments.
            for command in body.commands:
                command.enqueue(stream)

        run_nested(self._nested, starts, run, self._read, self._copy)

    def _pointer(self, address: int, nbytes: int) -> Any:
        cuda = device.cupy().cuda
        return cuda.MemoryPointer(cuda.UnownedMemory(address, nbytes, None, self._gpu.number), 0)

    def _read(self, address: int, dtype: DType) -> int:
        return int(device.cupy().ndarray((), dtype, self._pointer(address, dtype.itemsize)).get())

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        self._pointer(target, nbytes).copy_from_device_async(self._pointer(source, nbytes), nbytes)
