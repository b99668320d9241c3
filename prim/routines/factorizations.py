"""The primitives that factorise stacks of matrices. As in `linalg`, a failure gives NaN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.composites.composite import composite
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value, current_location
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import cast, eq, select
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.layout import slice_axis
from cinn.prim.ops.reductions import arg_reduce, matmul, reduce
from cinn.prim.routines.fourier import conjugate, scaled
from cinn.prim.routines.linalg import (
    SMALL,
    OnMatrices,
    adjoint,
    as_column,
    as_row,
    copied,
    diagonal,
    divide_on_right,
    each_matrix,
    identity_like,
    offsets,
    residual,
    solve,
    solve_triangular,
)


def _real(z: Value) -> Value:
    return cast(z, dtypes.real_part(z.dtype))


def _stack_of(a: ArrayType, *shape: int, real: bool = False) -> ArrayType:
    return ArrayType((*a.shape[:-2], *shape), dtypes.real_part(a.dtype) if real else a.dtype)


def _reciprocal_gaps(w: Value) -> Value:
    """`1 / (w[j] - w[i])`, and 0 on the diagonal."""
    gaps = as_row(w) - as_column(w)
    on_diagonal = eq(offsets(gaps), 0)
    return select(on_diagonal, 0, 1 / select(on_diagonal, 1, gaps))


def _refuse(problem: str, advice: str) -> UnsupportedError:
    return UnsupportedError(problem, current_location.get(), advice)


class Cholesky(OnMatrices):
    """The lower factor of a Hermitian matrix. Its tangent must be Hermitian too."""

    name = "cholesky"

    def infer(self, a: ArrayType) -> ArrayType:
        self.check(a)
        return a

    def evaluate(self, a: Any, xp: Any = np, out: Any = None) -> Any:
        if xp is not np or a.shape[-1] <= SMALL:
            return each_matrix(lambda a: [xp.linalg.cholesky(a)], self.types_of(a), a, xp=xp)[0]
        from scipy.linalg.lapack import get_lapack_funcs

        factors, potrf = copied(a, out), get_lapack_funcs("potrf", dtype=a.dtype)
        for index in np.ndindex(a.shape[:-2]):
            upper, failed = potrf(factors[index].T, overwrite_a=True)
            factors[index] = np.nan if failed else upper.T
        return factors

    def tangent(self, tangents: Sequence[Value], factor: Value, a: Value) -> Value:
        inner = solve_triangular(factor, divide_on_right(tangents[0], adjoint(factor), False), True)
        return matmul(factor, select(offsets(a) < 0, inner, select(eq(offsets(a), 0), inner * 0.5, 0)))


class Eigh(OnMatrices):
    """The increasing eigenvalues of a Hermitian matrix, of which it reads the `lower` or the upper triangle.

    With `vectors`, the eigenvectors follow. The tangent must be Hermitian.
    """

    name = "eigh"
    multiple = True

    def infer(self, a: ArrayType, lower: bool, vectors: bool) -> list[ArrayType]:
        self.check(a)
        return [_stack_of(a, a.shape[-1], real=True), *[a] * vectors]

    def evaluate(self, a: Any, lower: bool, vectors: bool, xp: Any = np) -> list[Any]:
        def routine(a: Any) -> Sequence[Any]:
            side: Any = "L" if lower else "U"
            return xp.linalg.eigh(a, side) if vectors else [xp.linalg.eigvalsh(a, side)]

        return each_matrix(routine, self.types_of(a, lower=lower, vectors=vectors), a, xp=xp)

    def jvp(self, tangents: Sequence[Any], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        w, v = self.bind(*inputs, lower=params["lower"], vectors=True)
        moved = matmul(tangents[0], v)
        dw = _real(reduce("add", conjugate(v) * moved, [v.ndim - 2]))
        if not params["vectors"]:
            return [w], [dw]
        return [w, v], [dw, matmul(v, scaled(matmul(adjoint(v), moved), _reciprocal_gaps(w)))]


class Eig(OnMatrices):
    """The complex eigenvalues of any square matrix, and with `vectors` its right eigenvectors."""

    name = "eig"
    multiple = True

    def infer(self, a: ArrayType, vectors: bool) -> list[ArrayType]:
        self.check(a)
        a = ArrayType(a.shape, np.result_type(a.dtype, np.complex64))
        return [_stack_of(a, a.shape[-1]), *[a] * vectors]

    def evaluate(self, a: Any, vectors: bool, xp: Any = np) -> list[Any]:
        types = self.types_of(a, vectors=vectors)
        results = each_matrix(lambda a: xp.linalg.eig(a) if vectors else [xp.linalg.eigvals(a)], types, a, xp=xp)
        return [result.astype(types[0].dtype) for result in results]

    def jvp(self, tangents: Sequence[Any], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        w, v = self.bind(*inputs, vectors=True)
        inner = solve(v, matmul(cast(tangents[0], v.dtype), v))
        if not params["vectors"]:
            return [w], [diagonal(inner)]
        # LAPACK gives each vector length 1, and makes its largest element real.
        dv = matmul(v, inner * _reciprocal_gaps(w))
        rows = [v.ndim - 2]
        size = e.hypot(e.real(v), e.imag(v))
        largest = eq(iota(v.shape, v.ndim - 2), as_row(arg_reduce("maximum", size, v.ndim - 2)))
        stretch = e.real(reduce("add", conjugate(v) * dv, rows, True))
        turn = e.imag(reduce("add", select(largest, dv / select(largest, v, 1), 0), rows, True))
        return [w, v], [diagonal(inner), dv - v * e.complex_(stretch, turn)]


class Qr(OnMatrices):
    """An orthonormal and an upper triangular factor. The first is square if they are `complete`."""

    name = "qr"
    multiple = True
    square = False

    def infer(self, a: ArrayType, complete: bool) -> list[ArrayType]:
        self.check(a)
        rows, columns = a.shape[-2:]
        inner = rows if complete else min(rows, columns)
        return [_stack_of(a, rows, inner), _stack_of(a, inner, columns)]

    def evaluate(self, a: Any, complete: bool, xp: Any = np) -> list[Any]:
        return list(xp.linalg.qr(a, "complete" if complete else "reduced"))

    def tangent(self, tangents: Sequence[Value], results: Any, a: Value, complete: bool) -> list[Value]:
        (q, r), (da,), (rows, columns), last = results, tangents, a.shape[-2:], a.ndim - 1
        if complete and rows > columns:
            raise _refuse("The complete QR factors of a tall matrix have no derivative.", "Use mode='reduced'.")
        size = min(rows, columns)
        square = slice_axis(r, last, 0, size)
        over_r = divide_on_right(slice_axis(da, last, 0, size), square, False)
        inner = matmul(adjoint(q), over_r)
        below = select(offsets(inner) < 0, inner, 0)
        rotation = below - adjoint(below)
        if a.dtype in dtypes.COMPLEX:  # The diagonal of `r` stays real.
            rotation = rotation + select(eq(offsets(inner), 0), e.complex_(0, e.imag(inner)), 0)
        if rows < columns:
            return [matmul(q, rotation), matmul(adjoint(q), da) - matmul(rotation, r)]
        return [matmul(q, rotation - inner) + over_r, matmul(inner - rotation, r)]


class UpperFactor(OnMatrices):
    """The second of the reduced QR factors, in half the time that both take."""

    name = "qr_upper"
    square = False

    def infer(self, a: ArrayType) -> ArrayType:
        return QR.infer(a, complete=False)[1]

    def evaluate(self, a: Any, xp: Any = np) -> Any:
        return xp.linalg.qr(a, "r")

    def jvp(self, tangents: Sequence[Any], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        (_, r), (_, dr) = QR.jvp(tangents, inputs, {"complete": False})
        return r, dr


class Svd(OnMatrices):
    """The decreasing singular values, then with `vectors` the factors on their left and right, square if `complete`."""

    name = "svd"
    multiple = True
    square = False

    def infer(self, a: ArrayType, vectors: bool, complete: bool) -> list[ArrayType]:
        self.check(a)
        (rows, columns), size = a.shape[-2:], min(a.shape[-2:])
        factors = [_stack_of(a, rows, rows if complete else size), _stack_of(a, columns if complete else size, columns)]
        return [_stack_of(a, size, real=True), *factors * vectors]

    def evaluate(self, a: Any, vectors: bool, complete: bool, xp: Any = np) -> list[Any]:
        def routine(a: Any) -> Sequence[Any]:
            if not xp.isfinite(a).all():  # LAPACK may never come back from an infinity.
                raise np.linalg.LinAlgError
            if not vectors:
                return [xp.linalg.svd(a, compute_uv=False)]
            u, s, vh = xp.linalg.svd(a, full_matrices=complete)
            return s, u, vh

        return each_matrix(routine, self.types_of(a, vectors=vectors, complete=complete), a, xp=xp)

    def jvp(self, tangents: Sequence[Any], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        (a,), (da,) = inputs, tangents
        rows, columns = a.shape[-2:]
        if params["vectors"] and params["complete"] and rows != columns:
            raise _refuse(
                "The full singular vectors of a matrix that is not square have no derivative.",
                "Pass full_matrices=False.",
            )
        s, u, vh = self.bind(a, vectors=True, complete=False)
        v = adjoint(vh)
        moved = matmul(da, v)
        ds = _real(reduce("add", conjugate(u) * moved, [a.ndim - 2]))
        if not params["vectors"]:
            return [s], [ds]
        inner, gaps = matmul(adjoint(u), moved), _reciprocal_gaps(s * s)
        inverse = as_row(select(eq(s, 0), 0, 1 / select(eq(s, 0), 1, s)))
        right, left = scaled(inner, as_row(s)), scaled(inner, as_column(s))
        turn = scaled(right + adjoint(right), gaps)
        if a.dtype in dtypes.COMPLEX:  # The phase that the two vectors of a pair share goes to the left one.
            turn = turn + select(eq(offsets(inner), 0), e.complex_(0, e.imag(inner) * inverse), 0)
        du, dv = matmul(u, turn), matmul(v, scaled(left + adjoint(left), gaps))
        if rows > columns:
            du = du + scaled(moved - matmul(u, inner), inverse)
        if rows < columns:
            dv = dv + scaled(matmul(adjoint(da), u) - matmul(v, adjoint(inner)), inverse)
        return [s, u, vh], [ds, du, adjoint(dv)]


def permuted_rows(a: Value, order: Value) -> Value:
    return gather(a, [*(iota(order.shape, axis) for axis in range(a.ndim - 2)), order], range(a.ndim - 1))


def order_of_swaps(pivots: Any, rows: int) -> Any:
    """The order in which LAPACK's row swaps, a NumPy array, leave the rows."""
    order = np.tile(np.arange(rows), (*pivots.shape[:-1], 1))
    for index in np.ndindex(pivots.shape[:-1]):
        row = order[index].tolist()
        for first, second in enumerate(pivots[index].tolist()):
            if 0 <= second < rows:
                row[first], row[second] = row[second], row[first]
        order[index] = row
    return order


class Lu(OnMatrices):
    """Both triangular factors in one matrix, and the int32 row that was swapped into each place in turn."""

    name = "lu"
    multiple = True
    square = False

    def infer(self, a: ArrayType) -> list[ArrayType]:
        self.check(a)
        return [a, ArrayType((*a.shape[:-2], min(a.shape[-2:])), dtypes.int32)]

    def evaluate(self, a: Any) -> list[Any]:
        from scipy.linalg.lapack import get_lapack_funcs

        factors, pivots = (np.empty(*type_) for type_ in self.types_of(a))
        getrf = get_lapack_funcs("getrf", dtype=a.dtype)
        for index in np.ndindex(a.shape[:-2]):
            factors[index], pivots[index], _ = getrf(a[index])
        return [factors, pivots]

    def tangent(self, tangents: Sequence[Value], results: Any, a: Value) -> list[Tangent]:
        if a.shape[-1] != a.shape[-2]:
            raise _refuse("The LU factors of a matrix that is not square have no derivative.", "Use QR factors.")
        factors, pivots = results
        da = permuted_rows(tangents[0], ROW_ORDER.bind(pivots, rows=a.shape[-2]))
        inner = divide_on_right(solve_triangular(factors, da, True, True), factors, False)
        below = offsets(a) < 0
        d_lower = matmul(select(below, factors, identity_like(a)), select(below, inner, 0))
        return [d_lower + matmul(select(below, 0, inner), select(below, 0, factors)), None]


class RowOrder(Primitive):
    """The int64 order in which the pivots of `lu` leave the rows."""

    name = "row_order"

    def infer(self, pivots: ArrayType, rows: int) -> ArrayType:
        return ArrayType((*pivots.shape[:-1], rows), dtypes.int64)

    def evaluate(self, pivots: Any, rows: int) -> Any:
        return order_of_swaps(pivots, rows)

    def batch(self, size: Any, batched: Any, pivots: Value, rows: int) -> Value:
        return self.bind(pivots, rows=rows)


UPPER_FACTOR = UpperFactor()
CHOLESKY, EIGH, EIG, QR, SVD, LU, ROW_ORDER = Cholesky(), Eigh(), Eig(), Qr(), Svd(), Lu(), RowOrder()


@composite
def solve_by_lu(a: Value, b: Value) -> Value:
    """As `solve`, in steps, so that a solution and its derivatives come to share one factorisation."""
    factors, pivots = LU.bind(a)
    halfway = solve_triangular(factors, permuted_rows(b, ROW_ORDER.bind(pivots, rows=a.shape[-1])), True, True)
    return solve_triangular(factors, halfway, False)


@solve_by_lu.tangent
def _(tangents: Sequence[Tangent], x: Value, a: Value, b: Value) -> Value:
    return solve_by_lu(a, residual(tangents[0], tangents[1], x))
