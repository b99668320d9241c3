"""The primitives that solve linear systems, and determinants. They work on stacks of matrices, and never raise.

Where a routine fails, its results for that matrix are NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, LinAlgError, ShapeError
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full_like, iota
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.layout import all_batched, broadcast_to, concatenate, move_axis, reshape, same_dtype, slice_axis
from cinn.prim.ops.reductions import matmul, matrix_transpose, reduce
from cinn.prim.routines.fourier import conjugate
from cinn.prim.symbolic.sizes import Dim

# Up to this size NumPy's loop over a stack is quickest. Larger matrices go to SciPy, which computes in single precision
# too, and whose BLAS has threads of its own that fight with NumPy's if the two take turns.
SMALL = 32
LAPACK = dtypes.INEXACT - dtypes.HALF


def adjoint(a: Value) -> Value:
    return conjugate(matrix_transpose(a))


def offsets(a: Value | ArrayType) -> Value:
    """How far each element lies above the diagonal, at the shape of one matrix."""
    return iota(a.shape[-2:], 1) - iota(a.shape[-2:], 0)


def identity_like(a: Value | ArrayType) -> Value:
    return broadcast_to(e.cast(e.eq(offsets(a), 0), a.dtype), a.shape)


def diagonal(a: Value) -> Value:
    places = iota((min(a.shape[-2:]),))
    return move_axis(gather(a, [places, places], (a.ndim - 2, a.ndim - 1)), 0, -1)


def hermitian_part(a: Value) -> Value:
    return (a + adjoint(a)) * 0.5


def as_row(v: Value) -> Value:
    return reshape(v, (*v.shape[:-1], 1, v.shape[-1]))


def as_column(v: Value) -> Value:
    return reshape(v, (*v.shape, 1))


def copied(x: Any, out: Any) -> Any:
    """A copy for a routine to overwrite, which is made in `out` if there is one."""
    out = np.empty(x.shape, x.dtype) if out is None else out
    out[...] = x
    return out


def each_matrix(routine: Callable[..., Sequence[Any]], types: Sequence[ArrayType], *stacks: Any, xp: Any) -> list[Any]:
    """Runs a routine on whole stacks, or if it raises, on one matrix after another, to find those that fail."""
    try:
        return list(routine(*stacks))
    except np.linalg.LinAlgError:
        results = [xp.full(shape, True if dtype == dtypes.bool_ else np.nan, dtype) for shape, dtype in types]
    for index in np.ndindex(stacks[0].shape[:-2]):
        try:
            parts = routine(*(stack[index] for stack in stacks))
        except np.linalg.LinAlgError:
            continue
        for result, part in zip(results, parts, strict=True):
            result[index] = part
    return results


class OnMatrices(Primitive):
    """A primitive that treats the leading axes of its inputs as a batch.

    Where `evaluate` takes `xp`, that may be CuPy in place of NumPy.
    """

    square = True

    def check(self, a: ArrayType, *others: ArrayType) -> None:
        same_dtype(self, a, *others)
        if len(a.shape) < 2 or (self.square and a.shape[-1] != a.shape[-2]):
            raise LinAlgError(f"`{self}` needs {'square ' * self.square}matrices, not {a}.")
        if a.dtype not in LAPACK:
            raise DTypeError(f"`{self}` is not defined for {a.dtype}.")
        if any(b.shape[:-1] != a.shape[:-1] for b in others):
            raise ShapeError(f"The right-hand side {others[0]} does not fit the matrix {a}.")

    def types_of(self, *arrays: Any, **params: Any) -> list[ArrayType]:
        return self.listed(self.infer(*(ArrayType(x.shape, x.dtype) for x in arrays), **params))

    def fold(self, a: Value, *others: Value, **params: Any) -> Any:
        if all(0 not in x.shape for x in (a, *others)):
            return None
        results = list(map(self.of_nothing, self.listed(self.infer(a.type, *(x.type for x in others), **params))))
        return results if self.multiple else results[0]

    def lanes(self, a: Value, *others: Value, **params: Any) -> Sequence[int]:
        return range(a.ndim - 2)

    def of_nothing(self, type_: ArrayType) -> Value:
        """A result for an empty input."""
        return identity_like(type_) if len(type_.shape) > 1 and type_.dtype in LAPACK else full_like(type_, 0)

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, **params: Any) -> Any:
        if batched[0]:
            return self.bind(*all_batched(size, batched, inputs), **params)
        a, b = inputs  # Against one matrix, a batch of right-hand sides is just more columns.
        columns = move_axis(b, 0, -2)
        x, *rest = self.listed(self.bind(a, reshape(columns, (*a.shape[:-1], size * b.shape[-1])), **params))
        x = move_axis(reshape(x, columns.shape), -2, 0)
        return [x, *rest] if self.multiple else x


def residual(da: Tangent, db: Tangent, x: Value) -> Value:
    """The right-hand side whose solution is the tangent of `x`."""
    if da is None:
        assert db is not None
        return db
    return -matmul(da, x) if db is None else db - matmul(da, x)


class Solve(OnMatrices):
    """The `x` for which `a @ x` is `b`, and for each matrix whether it is singular."""

    name = "solve"
    multiple = True

    def infer(self, a: ArrayType, b: ArrayType) -> list[ArrayType]:
        self.check(a, b)
        return [b, ArrayType(a.shape[:-2], dtypes.bool_)]

    def evaluate(self, a: Any, b: Any) -> list[Any]:
        def routine(a: Any, b: Any) -> tuple[Any, Any]:
            return np.linalg.solve(a, b), np.zeros(a.shape[:-2], bool)

        return each_matrix(routine, self.types_of(a, b), a, b, xp=np)

    def tangent(self, tangents: Sequence[Tangent], results: Any, a: Value, b: Value) -> list[Tangent]:
        return [solve(a, residual(tangents[0], tangents[1], results[0])), None]

    def transpose(self, cotangents: Any, linear: Sequence[bool], a: Value, b: Value) -> Sequence[Tangent]:
        return super().transpose() if linear[0] else [None, solve(matrix_transpose(a), cotangents[0])]


class SolveTriangular(OnMatrices):
    """As `solve`, reading only the `lower` or the upper triangle of `a`, and with `unit` not even its diagonal."""

    name = "solve_triangular"

    def infer(self, a: ArrayType, b: ArrayType, lower: bool, unit: bool) -> ArrayType:
        self.check(a, b)
        return b

    def evaluate(self, a: Any, b: Any, lower: bool, unit: bool, out: Any = None) -> Any:
        from scipy.linalg.blas import get_blas_funcs

        size = a.shape[-1]
        x = copied(b, out)
        if a.size > size**3 and size <= SMALL:  # Many small matrices: one step for each row, and not for each matrix.
            for row in range(size) if lower else reversed(range(size)):
                done = slice(row) if lower else slice(row + 1, size)
                x[..., row, :] -= np.einsum("...j,...jk->...k", a[..., row, done], x[..., done, :])
                x[..., row, :] /= 1 if unit else a[..., row, row, None]
            return x
        trsm = get_blas_funcs("trsm", dtype=a.dtype)
        for index in np.ndindex(a.shape[:-2]):  # BLAS has Fortran's order, so it solves the transposed system.
            x[index] = trsm(1, a[index].T, x[index].T, side=1, lower=not lower, diag=unit, overwrite_b=True).T
        return x

    def tangent(self, tangents: Sequence[Tangent], x: Value, a: Value, b: Value, lower: bool, unit: bool) -> Value:
        da, db = tangents
        if da is not None:
            da = e.select(offsets(a) <= -unit if lower else offsets(a) >= int(unit), da, 0)
        return solve_triangular(a, residual(da, db, x), lower, unit)

    def transpose(
        self, cotangent: Value, linear: Any, a: Value, b: Value, lower: bool, unit: bool
    ) -> Sequence[Tangent]:
        if linear[0]:
            return super().transpose()
        return [None, solve_triangular(matrix_transpose(a), cotangent, not lower, unit)]


def _total(a: Value) -> Value:
    return reduce("add", a, (a.ndim - 2, a.ndim - 1))


class LogDeterminant(OnMatrices):
    """The sign of the determinant, and the logarithm of its modulus."""

    name = "slogdet"
    multiple = True

    def infer(self, a: ArrayType) -> list[ArrayType]:
        self.check(a)
        return [ArrayType(a.shape[:-2], dtype) for dtype in (a.dtype, dtypes.real_part(a.dtype))]

    def evaluate(self, a: Any, xp: Any = np) -> list[Any]:
        return list(xp.linalg.slogdet(a))

    def fold(self, a: Value, *_: Value, **__: Any) -> Any:
        sign, logarithm = self.infer(a.type)
        return [full_like(sign, 1), full_like(logarithm, 0)] if 0 in a.shape else None

    def tangent(self, tangents: Sequence[Value], results: Any, a: Value) -> list[Tangent]:
        slope = _total(matrix_transpose(inverse(a)) * tangents[0])
        if a.dtype not in dtypes.COMPLEX:
            return [None, slope]
        return [results[0] * e.complex_(0, e.imag(slope)), e.real(slope)]


class Determinant(OnMatrices):
    name = "det"

    def infer(self, a: ArrayType) -> ArrayType:
        self.check(a)
        return ArrayType(a.shape[:-2], a.dtype)

    def evaluate(self, a: Any, xp: Any = np) -> Any:
        return xp.linalg.det(a)

    def of_nothing(self, type_: ArrayType) -> Value:
        return full_like(type_, 1)

    def tangent(self, tangents: Sequence[Value], result: Value, a: Value) -> Value:
        return _total(_cofactors(a) * tangents[0])


class Cofactors(OnMatrices):
    """The gradient of the determinant, which a singular matrix has too."""

    name = "cofactors"

    def infer(self, a: ArrayType) -> ArrayType:
        self.check(a)
        return a

    def evaluate(self, a: Any, xp: Any = np) -> Any:
        determinant = xp.linalg.det(a)
        (inverted,) = each_matrix(lambda a: [xp.linalg.inv(a)], self.types_of(a), a, xp=xp)
        result = determinant[..., None, None] * inverted.swapaxes(-1, -2)
        if (singular := determinant == 0).any():
            result[singular] = _cofactors_by_svd(xp, a[singular])
        return result

    def tangent(self, tangents: Sequence[Value], result: Value, a: Value) -> Value:
        inverted, (da,) = matrix_transpose(inverse(a)), tangents
        growth = reshape(_total(inverted * da), (*a.shape[:-2], 1, 1))
        return growth * result - matmul(matmul(result, matrix_transpose(da)), inverted)


def _cofactors_by_svd(xp: Any, a: Any) -> Any:
    """Each singular value is replaced by the product of the others."""
    u, s, vh = xp.linalg.svd(a)
    others = xp.where(xp.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return (xp.linalg.det(u) * xp.linalg.det(vh))[..., None, None] * ((u * others[..., None, :]) @ vh).conj()


def _cofactors(a: Value) -> Value:
    """Up to 3 by 3 they are short polynomials, which fuse, and have every derivative at a singular matrix too."""
    size = a.shape[-1]
    if size > 3:
        return COFACTORS.bind(a)
    if size == 1:
        return full_like(a, 1)

    def moved(down: int, across: int) -> Value:
        result = a
        for axis, step in ((a.ndim - 2, down), (a.ndim - 1, across)):
            parts = [slice_axis(result, axis, step, size - step), slice_axis(result, axis, 0, step)]
            result = concatenate(parts, axis)
        return result

    if size == 2:
        return e.select(e.eq(offsets(a), 0), moved(1, 1), -moved(1, 1))
    return moved(1, 1) * moved(2, 2) - moved(1, 2) * moved(2, 1)


SOLVE, SOLVE_TRIANGULAR = Solve(), SolveTriangular()
SLOGDET, DET, COFACTORS = LogDeterminant(), Determinant(), Cofactors()


def solve(a: Value, b: Value) -> Value:
    return SOLVE.bind(a, b)[0]


def inverse(a: Value) -> Value:
    return solve(a, identity_like(a))


def solve_triangular(a: Value, b: Value, lower: bool, unit: bool = False) -> Value:
    return SOLVE_TRIANGULAR.bind(a, b, lower=lower, unit=unit)


def divide_on_right(b: Value, a: Value, lower: bool, unit: bool = False) -> Value:
    """`b` times the inverse of the triangular `a`."""
    return matrix_transpose(solve_triangular(matrix_transpose(a), matrix_transpose(b), not lower, unit))
