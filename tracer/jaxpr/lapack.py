"""The rarer factorisations that JAX takes from LAPACK, each for one NumPy matrix, in the form that JAX gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import get_lapack_funcs


def _routine(real: str, complex_: str, a: np.ndarray) -> Any:
    return get_lapack_funcs(complex_ if a.dtype.kind == "c" else real, dtype=a.dtype)


def geqrf(a: np.ndarray, **_: Any) -> Sequence[Any]:
    return get_lapack_funcs("geqrf", dtype=a.dtype)(a)[:2]


def geqp3(a: np.ndarray, fixed: np.ndarray, **_: Any) -> Sequence[Any]:
    if fixed.any():
        raise NotImplementedError("`geqp3` with columns that are fixed beforehand is not supported.")
    return get_lapack_funcs("geqp3", dtype=a.dtype)(a)[:3]


def householder_product(a: np.ndarray, taus: np.ndarray, **_: Any) -> Sequence[Any]:
    return _routine("orgqr", "ungqr", a)(a, taus)[:1] if taus.size else [np.eye(*a.shape)]


def hessenberg(a: np.ndarray, **_: Any) -> Sequence[Any]:
    return get_lapack_funcs("gehrd", dtype=a.dtype)(a)[:2] if len(a) > 1 else [a, np.zeros(0)]


def tridiagonal(a: np.ndarray, lower: bool, **_: Any) -> Sequence[Any]:
    return _routine("sytrd", "hetrd", a)(a, lower=lower)[:4] if len(a) > 1 else [a, a[0].real, [], []]


def schur(a: np.ndarray, compute_schur_vectors: bool, **_: Any) -> Sequence[Any]:
    return scipy.linalg.schur(a)[: 1 + compute_schur_vectors]


def eig(a: np.ndarray, compute_right_eigenvectors: bool, **_: Any) -> Sequence[Any]:
    """With the left eigenvectors."""
    return scipy.linalg.eig(a, left=True, right=compute_right_eigenvectors)


def tridiagonal_solve(below: Any, diagonal: Any, above: Any, b: np.ndarray, **_: Any) -> Sequence[Any]:
    bands = np.stack([np.roll(above, 1), diagonal, np.roll(below, -1)])
    bands[0, 0] = bands[2, -1] = 0
    return [scipy.linalg.solve_banded((1, 1), bands, b)]
