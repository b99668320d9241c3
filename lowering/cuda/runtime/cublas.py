"""Matrix products by cuBLAS, called directly: CuPy's own would copy strided operands and refuse to be captured."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from cinn.lowering.cuda.runtime import device
from cinn.lowering.cuda.runtime.device import Device, DriverError, Owned
from cinn.lowering.library import registry
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import TargetError, UnsupportedError

WORKSPACE_BYTES = 32 * 2**20  # what cuBLAS recommends for Hopper

# The values of cudaDataType_t, cublasComputeType_t, cublasOperation_t, cublasGemmAlgo_t and cublasMath_t.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F = 68, 70  # Unlike CUBLAS_COMPUTE_32F_FAST_TF32, these keep all of the inputs' bits.
_PLAIN, _TRANSPOSED = 0, 1
_DEFAULT_ALGORITHM = -1
_NO_REDUCED_PRECISION_REDUCTION = 16

_ALLOC_FAILED = 3
_STATUSES = {1: "NOT_INITIALIZED", 3: "ALLOC_FAILED", 7: "INVALID_VALUE", 13: "EXECUTION_FAILED", 15: "NOT_SUPPORTED"}

_MATRIX = (c_void_p, c_int, c_int, c_longlong)  # address, data type, leading dimension, stride of the batch
_SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, *[c_int] * 3),
}

# Those of threads that have ended. None is destroyed: that waits for the device, and graphs outlive their thread.
_idle_handles: dict[Device, list[int]] = defaultdict(list)


class Gemm:
    """The calls that multiply arrays of given shapes and strides (in elements), wherever they lie."""

    def __init__(
        self, dtype: DType, shapes: Sequence[Sequence[int]], strides: Sequence[Sequence[int]], accumulate: bool = False
    ) -> None:
        *batch, self._m, self._k = shapes[0]
        self._n = shapes[1][-1]
        self._type, self._itemsize = _DATA_TYPES[dtype.name], dtype.itemsize
        self._compute = _COMPUTE_64F if dtype == dtypes.float64 else _COMPUTE_32F
        self._alpha, self._beta = map(ctypes.c_double if dtype == dtypes.float64 else ctypes.c_float, (1, accumulate))
        self._left, self._right = (_orientation(shapes[side][-1], *strides[side][-2:]) for side in range(2))
        axes = _merged([(size, [steps[axis] for steps in strides]) for axis, size in enumerate(batch) if size > 1])
        # cuBLAS has one batch axis, which gets the longest. The others are loops here.
        *self._loops, (self._count, self._steps) = sorted(axes) or [(1, [0, 0, self._m * self._n])]
        if max(self._m, self._n, self._k, self._count, self._left[1], self._right[1]) >= 2**31:
            raise UnsupportedError("On 'cuda', each size and leading stride of a matrix product must be under 2**31.")

    def enqueue(self, gpu: Device, stream: int, workspace: int, addresses: Sequence[int]) -> None:
        cublas, handle, kind = library(), _handle(gpu, stream), self._type
        _check(cublas.cublasSetStream_v2(handle, stream))
        _check(cublas.cublasSetWorkspace_v2(handle, workspace, WORKSPACE_BYTES))  # Setting a stream resets it.
        for position in itertools.product(*(range(size) for size, _ in self._loops)):
            left, right, result = (
                address + self._itemsize * sum(i * steps[side] for i, (_, steps) in zip(position, self._loops))
                for side, address in enumerate(addresses)
            )
            # cuBLAS reads by columns, and so sees each matrix transposed: it computes right.T @ left.T.
            status = cublas.cublasGemmStridedBatchedEx(
                *(handle, self._right[0], self._left[0], self._n, self._m, self._k, ctypes.addressof(self._alpha)),
                *(right, kind, self._right[1], self._steps[1]),
                *(left, kind, self._left[1], self._steps[0]),
                *(ctypes.addressof(self._beta), result, kind, self._n, self._steps[2]),
                *(self._count, self._compute, _DEFAULT_ALGORITHM),
            )
            _check(status)


@registry.register("matmul", ["cuda"], dtypes.FLOAT)
def matmul(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """The product of CuPy arrays. The executor knows this routine, and prepares its `Gemm` once instead."""
    cupy, arrays = device.cupy(), (*inputs, *outputs)
    strides = [[stride // array.itemsize for stride in array.strides] for array in arrays]
    product, workspace = Gemm(arrays[0].dtype, [x.shape for x in arrays], strides), cupy.cuda.alloc(WORKSPACE_BYTES)
    product.enqueue(device.current(), cupy.cuda.get_current_stream().ptr, workspace.ptr, [x.data.ptr for x in arrays])


def load() -> Any:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except (RuntimeError, OSError) as error:
        problem = f"A matrix product on 'cuda' needs cuBLAS: {str(error).splitlines()[0]}"
        raise TargetError(problem, advice="Install cinn with its cuda12 or cuda13 extra.") from None


@functools.cache
def library() -> Any:
    cublas = load()
    for name, signature in _SIGNATURES.items():
        getattr(cublas, name).argtypes = signature
    return cublas


def prepare(gpu: Device) -> None:
    """Makes this thread's handle, which cannot be done while a stream is being captured."""
    _handle(gpu, 0)


def _handle(gpu: Device, stream: int) -> int:
    if not hasattr(gpu.per_thread, "cublas"):
        idle = _idle_handles[gpu]
        try:
            handle = idle.pop()
        except IndexError:
            handle = _new_handle(stream)
        gpu.per_thread.cublas = Owned(handle, idle.append)
    return gpu.per_thread.cublas.handle


def _new_handle(stream: int) -> int:
    if device.is_capturing(stream):
        problem = "cuBLAS cannot start while a stream is being captured."
        raise UnsupportedError(problem, advice="Call the function once on this thread before the capture.")
    cublas, handle = library(), c_void_p()
    _check(cublas.cublasCreate_v2(ctypes.addressof(handle)))
    _check(cublas.cublasSetMathMode(handle, _NO_REDUCED_PRECISION_REDUCTION))
    return handle.value or 0


def _check(status: int) -> None:
    if status:
        error = MemoryError if status == _ALLOC_FAILED else DriverError
        raise error(f"cuBLAS failed with the status {_STATUSES.get(status, status)}.")


def _orientation(columns: int, row_stride: int, column_stride: int) -> tuple[int, int]:
    """The operation and the leading dimension under which cuBLAS sees a matrix's transpose."""
    return (_PLAIN, row_stride) if column_stride == 1 and row_stride >= columns else (_TRANSPOSED, column_stride)


def _merged(axes: list[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """Joins neighbouring axes, given as a size and each array's stride, wherever all the arrays allow it."""
    merged: list[tuple[int, list[int]]] = []
    for size, strides in axes:
        if merged and merged[-1][1] == [size * stride for stride in strides]:
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged
