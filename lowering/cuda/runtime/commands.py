"""A program's steps, ready to be queued on one device. Each reads its addresses from a slice of one shared table."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np

from cinn.lowering.cuda.codegen.codegen import CudaFunction
from cinn.lowering.cuda.runtime import cublas, device
from cinn.lowering.cuda.runtime.device import Device, checked
from cinn.lowering.cuda.schedule.numbers import Block
from cinn.lowering.ir.program import LibraryCall, View
from cinn.lowering.library import registry


class Command(Protocol):
    addresses: np.ndarray

    def enqueue(self, stream: Any) -> None: ...


class Replayable:
    """A command that only queues work on the stream that it is given, and so can be a node of a graph."""

    addresses: np.ndarray

    def enqueue(self, stream: Any) -> None:
        raise NotImplementedError

    def at(self, addresses: np.ndarray) -> Self:
        """The same command, reading another table."""
        moved = copy.copy(self)
        moved.addresses = addresses
        return moved


class KernelCommand(Replayable):
    """A launch whose arguments are packed once: the driver reads them straight from `addresses` and `numbers`."""

    def __init__(
        self, gpu: Device, function: CudaFunction, cubin: bytes, addresses: np.ndarray, numbers: Block
    ) -> None:
        self.function, self.addresses, self.numbers = function, addresses, numbers
        self.handle, self._module = gpu.function(cubin, function.name)
        self._launch = device.driver().cuLaunchKernel
        self._pack()

    def at(self, addresses: np.ndarray) -> Self:
        moved = super().at(addresses)
        moved._pack()
        return moved

    def _pack(self) -> None:
        self._places = self.function.arguments(self.addresses, self.numbers.address)
        self.arguments = self._places.ctypes.data

    def enqueue(self, stream: Any) -> None:
        blocks, threads = self.function.blocks, self.function.threads
        checked(self._launch(self.handle, blocks, 1, 1, threads, 1, 1, 0, stream, self.arguments, 0))


class ProductCommand(Replayable):
    """`addresses` holds those of the operands, of the result and of cuBLAS's workspace."""

    def __init__(self, gpu: Device, call: LibraryCall, addresses: np.ndarray) -> None:
        views = (*call.inputs, *call.outputs)
        self._gpu, self.addresses = gpu, addresses
        shapes, strides = [view.shape for view in views], [view.strides for view in views]
        self._product = cublas.Gemm(views[0].dtype, shapes, strides, call.params.get("accumulate", False))

    def enqueue(self, stream: Any) -> None:
        *arrays, workspace = self.addresses.tolist()
        self._product.enqueue(self._gpu, int(stream), workspace, arrays)


class CopyCommand(Replayable):
    """`addresses` holds those of the target and of the source."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes

    def enqueue(self, stream: Any) -> None:
        target, source = self.addresses.tolist()
        device.copy_bytes(target, source, self._nbytes, stream)


class RoutineCommand:
    """A routine on CuPy arrays. It runs on CuPy's current stream, and may wait for it, so it is never replayed."""

    def __init__(self, gpu: Device, call: LibraryCall, routine: registry.Routine, addresses: np.ndarray) -> None:
        self._gpu, self._call, self._routine, self.addresses = gpu, call, routine, addresses

    def enqueue(self, stream: Any) -> None:
        call = self._call
        arrays = [self._array(*pair) for pair in zip((*call.inputs, *call.outputs), self.addresses.tolist())]
        self._routine(arrays[: len(call.inputs)], arrays[len(call.inputs) :], **call.params)

    def _array(self, view: View, address: int) -> Any:
        cupy, (buffer, offset) = device.cupy(), view.start
        if 0 in view.shape:
            return cupy.empty(view.shape, view.dtype)
        memory = cupy.cuda.UnownedMemory(address - offset, buffer.nbytes, None, self._gpu.number)
        strides: Sequence[int] = tuple(stride * view.dtype.itemsize for stride in view.strides)
        return cupy.ndarray(view.shape, view.dtype, cupy.cuda.MemoryPointer(memory, offset), strides)


class TransferCommand(RoutineCommand):
    """A transfer between ranks, which goes on the stream that it is given."""

    def enqueue(self, stream: Any) -> None:
        call = self._call
        x, result = map(self._array, (*call.inputs, *call.outputs), self.addresses.tolist())
        self._routine([x], [result], **call.params, stream=int(stream))
