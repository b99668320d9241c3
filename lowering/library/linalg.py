"""Linear algebra, by LAPACK and cuSOLVER."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from cinn.lowering.library.routines import on_gpu, on_host
from cinn.prim import dtypes
from cinn.prim.factorizations import CHOLESKY, EIG, EIGH, LU, QR, ROW_ORDER, SVD, order_of_swaps
from cinn.prim.ir import Primitive
from cinn.prim.linalg import COFACTORS, DET, LAPACK, SLOGDET, SOLVE, SOLVE_TRIANGULAR


def _as_numpy_does(primitive: Primitive) -> None:
    on_host(primitive, LAPACK)

    @on_gpu(primitive, LAPACK)
    def routine(cupy: Any, *arrays: Any, **params: Any) -> Any:
        import cupyx

        with cupyx.errstate(linalg="raise"):  # Otherwise a failure gives numbers that look like a result.
            return primitive.evaluate(*arrays, **params, xp=cupy)


for _primitive in (SOLVE, SLOGDET, DET, COFACTORS, CHOLESKY, EIGH, EIG, QR, SVD):
    _as_numpy_does(_primitive)
on_host(SOLVE_TRIANGULAR, LAPACK)
on_host(LU, LAPACK)
on_host(ROW_ORDER, [dtypes.int32])


@on_gpu(SOLVE_TRIANGULAR, LAPACK)
def solve_triangular(cupy: Any, a: Any, b: Any, lower: bool, unit: bool) -> Any:
    from cupyx.scipy.linalg import solve_triangular

    return solve_triangular(a, b, lower=lower, unit_diagonal=unit, check_finite=False)


@on_gpu(LU, LAPACK)
def lu(cupy: Any, a: Any) -> Any:
    from cupyx.scipy.linalg import lu_factor

    factors, pivots = (cupy.empty(*type_) for type_ in LU.types_of(a))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A singular matrix has factors too.
        for index in np.ndindex(a.shape[:-2]):
            factors[index], pivots[index] = lu_factor(a[index], check_finite=False)
    return factors, pivots


@on_gpu(ROW_ORDER, [dtypes.int32])
def row_order(cupy: Any, pivots: Any, rows: int) -> Any:
    return cupy.asarray(order_of_swaps(pivots.get(), rows))
