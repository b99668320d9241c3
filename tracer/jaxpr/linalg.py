"""The rules of JAX's linear algebra and Fourier transforms. As in JAX, a factorisation that fails gives NaN."""

from __future__ import annotations

import contextlib
import importlib
import math
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.control.callback import PURE_CALLBACK
from cinn.prim.core.ir import Value, current_location
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.ops.reductions import matrix_transpose
from cinn.prim.routines import linalg
from cinn.prim.routines.factorizations import CHOLESKY, EIG, EIGH, LU, QR, ROW_ORDER, SVD
from cinn.prim.routines.fourier import conjugate, fourier, scaled
from cinn.tracer.jaxpr.borrowed import borrowed
from cinn.tracer.jaxpr.table import Equation, rule


@rule("fft")
def _fft(q: Equation, x: Value) -> Value:
    kind, lengths = f"{q.params['fft_type'].name.lower()}n", tuple(map(int, q.params["fft_lengths"]))
    if 0 in (*x.shape, *q.shape):
        return full(q.shape, 0, q.dtype)
    y = fourier(kind, cast(x, q.dtype) if "r" not in kind else x, range(x.ndim - len(lengths), x.ndim), lengths[-1])
    return scaled(y, 1 / math.prod(lengths)) if kind.startswith("i") else y


@rule("cholesky")
def _cholesky(q: Equation, a: Value) -> Value:
    """JAX's own reads the lower triangle alone."""
    return CHOLESKY.bind(select(linalg.offsets(a) <= 0, a, linalg.adjoint(a)))


@rule("triangular_solve")
def _triangular_solve(q: Equation, a: Value, b: Value) -> Value:
    lower, unit = q.params["lower"] != q.params["transpose_a"], q.params["unit_diagonal"]
    a = conjugate(a) if q.params["conjugate_a"] else a
    a = matrix_transpose(a) if q.params["transpose_a"] else a
    dtype = dtypes.widened(b.dtype)
    a, b = cast(a, dtype), cast(b, dtype)
    x = (
        linalg.solve_triangular(a, b, lower, unit)
        if q.params["left_side"]
        else linalg.divide_on_right(b, a, lower, unit)
    )
    return cast(x, q.dtype)


@rule("lu")
def _lu(q: Equation, a: Value) -> list[Value]:
    factors, pivots = LU.bind(a)
    return [factors, pivots, cast(ROW_ORDER.bind(pivots, rows=a.shape[-2]), dtypes.int32)]


@rule("lu_pivots_to_permutation")
def _row_order(q: Equation, pivots: Value) -> Value:
    return cast(ROW_ORDER.bind(pivots, rows=q.shape[-1]), q.dtype)


@rule("qr")
def _qr(q: Equation, a: Value) -> list[Value]:
    return borrowed(q, a) if q.params["pivoting"] else list(QR.bind(a, complete=q.params["full_matrices"]))


def _subset(q: Equation, x: Value, axis: int) -> Value:
    limits = q.params["subset_by_index"]
    return x if limits is None else layout.slice_axis(x, x.ndim + axis, limits[0], limits[1] - limits[0])


@rule("eigh")
def _eigh(q: Equation, a: Value) -> list[Value]:
    values, vectors = EIGH.bind(a, lower=q.params["lower"], vectors=True)
    return [_subset(q, vectors, -1), _subset(q, values, -1)]


@rule("svd")
def _svd(q: Equation, a: Value) -> list[Value]:
    vectors = q.params["compute_uv"]
    results = SVD.bind(a, vectors=vectors, complete=vectors and q.params["full_matrices"])
    return [y if y.type == type_ else _subset(q, y, axis) for y, type_, axis in zip(results, q.types, (-1, -1, -2))]


@rule("eig")
def _eig(q: Equation, a: Value) -> list[Value]:
    if q.params["compute_left_eigenvectors"]:
        return _by_lapack(q, a)
    return list(EIG.bind(a, vectors=q.params["compute_right_eigenvectors"]))


@rule("geqrf", "geqp3", "householder_product", "hessenberg", "tridiagonal", "schur", "tridiagonal_solve")
def _by_lapack(q: Equation, *inputs: Value) -> list[Value]:
    name, types, params = q.eqn.primitive.name, tuple(q.types), q.params
    if params.get("sort_eig_vals"):
        raise UnsupportedError("JAX's primitive `schur` cannot sort its eigenvalues.", current_location.get())
    if params.get("perturb_singular"):
        return borrowed(q, *inputs)
    routine = getattr(importlib.import_module("cinn.tracer.jaxpr.lapack"), name)
    batch = max(inputs, key=lambda x: x.ndim).shape[:-2]

    def function(*stacks: Any) -> list[Any]:
        results = [np.full(shape, np.nan if dtype in dtypes.INEXACT else 0, dtype) for shape, dtype in types]
        for index in np.ndindex(batch) if any(y.size for y in results) else ():
            with contextlib.suppress(ValueError):  # SciPy raises one for a NaN, and when it does not converge.
                for result, part in zip(results, routine(*(x[index] for x in stacks), **params)):
                    result[index] = part
        return results

    return list(PURE_CALLBACK.bind(*inputs, function=function, results=types, vmap_method="sequential"))
