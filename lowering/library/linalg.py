"""Linear algebra, by LAPACK and cuSOLVER."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.lowering.library import registry
from cinn.lowering.library.routines import HOSTS, fill, on_gpu
from cinn.lowering.library.threads import by_rows
from cinn.prim.core.ir import Primitive
from cinn.prim.routines.factorizations import CHOLESKY, EIG, EIGH, LU, QR, SVD, UPPER_FACTOR
from cinn.prim.routines.linalg import COFACTORS, DET, LAPACK, SLOGDET, SMALL, SOLVE, SOLVE_TRIANGULAR

_PER_THREAD = 1 << 14  # elements
_MOST_THREADS = 8  # OpenBLAS has room for only so many callers at once.


def _by_cupy(primitive: Primitive, cupy: Any, *arrays: Any, **params: Any) -> Any:
    import cupyx

    with cupyx.errstate(linalg="raise"):  # Otherwise a failure gives numbers that look like a result.
        return primitive.evaluate(*arrays, **params, xp=cupy)


def _on_host(primitive: Primitive, inputs: Sequence[Any], outputs: Sequence[Any], **params: Any) -> None:
    """LAPACK has threads of its own for a large matrix, and ours share a stack of small ones."""

    def work(*arrays: Any) -> None:
        given, results = arrays[: len(inputs)], arrays[len(inputs) :]
        in_place = {"out": results[0]} if primitive in (CHOLESKY, SOLVE_TRIANGULAR) else {}
        fill(results, primitive.listed(primitive.evaluate(*given, **params, **in_place)))

    size = inputs[0].size
    grain = max(_PER_THREAD, size // _MOST_THREADS) if max(inputs[0].shape[-2:]) <= SMALL else size
    with np.errstate(all="ignore"):
        by_rows(work, [*inputs, *outputs], grain, rank=2)


_primitive: Primitive
for _primitive in (SLOGDET, DET, COFACTORS, CHOLESKY, QR, UPPER_FACTOR, SVD):
    on_gpu(_primitive, LAPACK)(functools.partial(_by_cupy, _primitive))
for _primitive in (SLOGDET, DET, COFACTORS, CHOLESKY, QR, UPPER_FACTOR, SVD, SOLVE, EIGH, EIG, SOLVE_TRIANGULAR, LU):
    registry.register(_primitive.name, HOSTS, LAPACK)(functools.partial(_on_host, _primitive))


@on_gpu(EIGH, LAPACK)
def eigh(cupy: Any, a: Any, lower: bool, vectors: bool) -> Any:
    """cuSOLVER may answer a NaN with an error of its own, which would end the call for the whole stack."""
    finite = cupy.isfinite(cupy.tril(a) if lower else cupy.triu(a)).all((-2, -1), keepdims=True)
    w, *v = _by_cupy(EIGH, cupy, cupy.where(finite, a, 0), lower=lower, vectors=vectors)
    return [cupy.where(finite[..., 0], w, np.nan), *(cupy.where(finite, each, np.nan) for each in v)]


@on_gpu(EIG, LAPACK)
def eig(cupy: Any, a: Any, vectors: bool) -> Any:
    """Unlike NumPy, CuPy does not look for NaNs first, and of a stack it reports only the last matrix's failure."""
    results = [cupy.full(shape, np.nan, dtype) for shape, dtype in EIG.types_of(a, vectors=vectors)]
    for index in np.ndindex(a.shape[:-2]):
        if cupy.isfinite(a[index]).all():
            for result, part in zip(results, _by_cupy(EIG, cupy, a[index], vectors=vectors), strict=True):
                result[index] = part
    return results


@on_gpu(SOLVE_TRIANGULAR, LAPACK)
def solve_triangular(cupy: Any, a: Any, b: Any, lower: bool, unit: bool) -> Any:
    from cupyx.scipy.linalg import solve_triangular

    return solve_triangular(a, b, lower=lower, unit_diagonal=unit, check_finite=False)
