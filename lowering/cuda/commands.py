"""A program's steps, ready to be queued on one device. Each reads its addresses from a slice of one shared table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from cinn.lowering import registry
from cinn.lowering.cuda import cublas, device
from cinn.lowering.cuda.codegen import Function
from cinn.lowering.cuda.device import Device, checked
from cinn.lowering.program import LibraryCall, View


class KernelCommand:
    """A launch whose arguments are packed once: the driver reads them straight from `addresses`."""

    def __init__(self, gpu: Device, function: Function, cubin: bytes, addresses: np.ndarray) -> None:
        self.function, self.addresses = function, addresses
        self.handle, self._module = gpu.function(cubin, function.name)
        count = 1 if function.one_argument else len(addresses)
        self._places = addresses.ctypes.data + 8 * np.arange(count, dtype=np.uint64)
        self.arguments = self._places.ctypes.data
        self._launch = device.driver().cuLaunchKernel

    def enqueue(self, stream: Any) -> None:
        blocks, threads = self.function.blocks, self.function.threads
        checked(self._launch(self.handle, blocks, 1, 1, threads, 1, 1, 0, stream, self.arguments, 0))


class ProductCommand:
    """`addresses` holds those of the operands, of the result and of cuBLAS's workspace."""

    def __init__(self, gpu: Device, call: LibraryCall, addresses: np.ndarray) -> None:
        views = (*call.inputs, *call.outputs)
        self._gpu, self.addresses = gpu, addresses
        self._product = cublas.Product(views[0].dtype, [v.shape for v in views], [v.strides for v in views])

    def enqueue(self, stream: Any) -> None:
        *arrays, workspace = self.addresses.tolist()
        self._product.enqueue(self._gpu, int(stream), workspace, arrays)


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


class Command(Protocol):
    addresses: np.ndarray

    def enqueue(self, stream: Any) -> None: ...
