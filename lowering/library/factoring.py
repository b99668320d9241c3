"""LU factors of a stack of matrices on a GPU, with no wait for the device. `routine_forms.py` makes these calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.lowering.library import registry
from cinn.prim.base import dtypes
from cinn.prim.core.ir import ArrayType, Primitive
from cinn.prim.routines.factorizations import LU
from cinn.prim.routines.linalg import LAPACK

# cuBLAS gives each matrix one block of threads, so a few large ones go to cuSOLVER, one after another.
_LARGEST_BATCHED, _MANY = 256, 32


class Getrf(Primitive):
    """As LAPACK's routine: the factors of matrices that are stored by columns, and pivots that count from 1."""

    name = "getrf"
    multiple = takes_dense = True

    def infer(self, a: ArrayType) -> list[ArrayType]:
        return [a, ArrayType((*a.shape[:-2], min(a.shape[-2:])), dtypes.int32)]


GETRF = Getrf()


@registry.register(GETRF.name, ["cuda-sim"], LAPACK)
def _on_host(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    factors, pivots = LU.evaluate(inputs[0].swapaxes(-1, -2))
    outputs[0][...], outputs[1][...] = factors.swapaxes(-1, -2), pivots + 1


@registry.register(GETRF.name, ["cuda"], LAPACK)
def _on_gpu(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    import cupy
    from cupy_backends.cuda import libs

    (a,), (factors, pivots) = inputs, outputs
    factors.data.copy_from_device_async(a.data, a.nbytes)
    columns, rows = a.shape[-2:]
    count, getrf = a.size // (rows * columns), {"f": "s", "d": "d", "F": "c", "D": "z"}[a.dtype.char] + "getrf"
    matrices, swaps = (x.data.ptr + np.arange(count, dtype=np.int64) * (x.nbytes // count) for x in (factors, pivots))
    statuses = cupy.cuda.alloc(4 * count)  # A singular matrix has factors too, so nothing reads these.
    if rows == columns and count > 1 and (rows <= _LARGEST_BATCHED or count >= _MANY):
        handle, listed = cupy.cuda.device.get_cublas_handle(), cupy.asarray(matrices)
        getattr(libs.cublas, f"{getrf}Batched")(
            handle, rows, listed.data.ptr, rows, pivots.data.ptr, statuses.ptr, count
        )
        return
    handle = cupy.cuda.device.get_cusolver_handle()
    length = getattr(libs.cusolver, f"{getrf}_bufferSize")(handle, rows, columns, factors.data.ptr, rows)
    workspace = cupy.cuda.alloc(length * a.itemsize)
    for matrix, order in zip(matrices.tolist(), swaps.tolist()):
        getattr(libs.cusolver, getrf)(handle, rows, columns, matrix, rows, workspace.ptr, order, statuses.ptr)
