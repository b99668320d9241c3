"""`numpy.linalg`. Where a routine fails, NumPy's function raises, and that of `cinn.numpy` gives NaN, as JAX's does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, LinAlgError, ShapeError, UnsupportedError
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.composite import composite, unlocated
from cinn.prim.composites.lengths import length
from cinn.prim.composites.statistics import squared_modulus
from cinn.prim.core.ir import Value
from cinn.prim.ops import checks, layout
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.prim.ops.reductions import kept_axes, reduce
from cinn.prim.routines import linalg
from cinn.prim.routines.factorizations import CHOLESKY, EIG, EIGH, LU, QR, SVD, UPPER_FACTOR, solve_by_lu
from cinn.prim.routines.fourier import scaled
from cinn.prim.routines.linalg import adjoint, as_column, as_row, hermitian_part, identity_like, offsets
from cinn.prim.symbolic.sizes import is_symbolic
from cinn.prim.transforms import autodiff
from cinn.tracer.core.axes import as_axes, as_integer
from cinn.tracer.core.promotion import Operand, convert, inexact, promote
from cinn.tracer.dispatch.entries import function
from cinn.tracer.numpy.basics.elementwise import absolute, isfinite, multiply, power
from cinn.tracer.numpy.basics.products import matmul
from cinn.tracer.numpy.basics.reductions import reduction, with_kept_axes


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class EigResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class QRResult(NamedTuple):
    Q: Any
    R: Any


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


def in_both_styles(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function whose first argument says whether it is `strict`, as NumPy and SciPy are, or like JAX."""

    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        for entry, strict in ((name, True), (f"cinn.{name}", False)):
            styled = functools.partial(implementation, strict)
            styled.__doc__ = implementation.__doc__
            function(entry)(styled)
        return implementation

    return register


def matrices(a: Value, square: bool = True) -> Value:
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise LinAlgError(f"A {'square ' * square}matrix, or a stack of them, is needed here, not {a.type}.")
    if a.dtype in dtypes.HALF:
        raise DTypeError(f"Linear algebra is not defined for {a.dtype}.", advice="Cast to float32.")
    return inexact(a)


def system(a: Value, b: Value, vector: bool) -> tuple[Value, Value]:
    """Square matrices and right-hand sides of one dtype and one batch shape; `b` holds vectors or matrices."""
    if not b.ndim:
        raise ShapeError("A right-hand side cannot be a scalar.")
    a, b = promote(matrices(a), inexact(as_column(b) if vector else b))
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"The right-hand side {b.type} does not fit the matrix {a.type}.")
    batch = layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return layout.broadcast_to(a, (*batch, *a.shape[-2:])), layout.broadcast_to(b, (*batch, *b.shape[-2:]))


def solution(x: Value, vector: bool) -> Value:
    return layout.reshape(x, x.shape[:-1]) if vector else x


def from_triangle(a: Value, lower: bool) -> Value:
    """The Hermitian matrix that has one triangle in common with `a`."""
    inside = offsets(a) < 0 if lower else offsets(a) > 0
    whole = select(inside, a, adjoint(a))
    return select(eq(offsets(a), 0), cast(e.real(a), a.dtype), whole) if a.dtype in dtypes.COMPLEX else whole


def _has_nan(x: Value, rank: int) -> Value:
    return reduce("or", ne(x, x), range(x.ndim - rank, x.ndim))


def _as_precise_as_numpy(strict: bool, x: Value) -> Value:
    """NumPy calls LAPACK in double precision, whatever it is given."""
    return cast(x, np.result_type(x.dtype, np.float64)) if strict else x


@in_both_styles("linalg.solve")
def solve(strict: bool, a: Value, b: Value) -> Value:
    if a.ndim == 2 and b.ndim > 2:  # One factorisation serves all the right-hand sides.
        columns = layout.move_axis(b, -2, 0)
        x = solve(strict, a, layout.reshape(columns, (b.shape[-2], math.prod(columns.shape[1:]))))
        return layout.move_axis(layout.reshape(x, columns.shape), 0, -2)
    vector = b.ndim == 1
    a, b = system(a, b, vector)
    if a.shape[-1] <= linalg.SMALL:
        x, singular = linalg.SOLVE.bind(a, b)
    else:
        a, wide = _as_precise_as_numpy(strict, a), _as_precise_as_numpy(strict, b)
        x, singular = cast(solve_by_lu(a, wide), b.dtype), eq(linalg.diagonal(LU.bind(a)[0]), 0)
    if strict:
        checks.require(~singular, "Singular matrix", LinAlgError)
    return solution(x, vector)


@in_both_styles("linalg.inv")
def inv(strict: bool, a: Value) -> Value:
    return solve(strict, a, identity_like(matrices(a)))


def lower_factor(strict: bool, a: Value) -> Value:
    factor = cast(CHOLESKY.bind(_as_precise_as_numpy(strict, a)), a.dtype)
    if strict:
        checks.require(
            _has_nan(a, 2) | ~_has_nan(linalg.diagonal(factor), 1), "Matrix is not positive definite", LinAlgError
        )
    return select(offsets(a) > 0, 0, factor)


@in_both_styles("linalg.cholesky")
def cholesky(strict: bool, a: Value, *, upper: bool = False, symmetrize_input: bool = True) -> Value:
    a = matrices(a)
    factor = lower_factor(strict, from_triangle(a, not upper) if strict or not symmetrize_input else hermitian_part(a))
    return adjoint(factor) if upper else factor


def _eigh(strict: bool, a: Value, side: str | None, symmetrize: bool, vectors: bool) -> list[Value]:
    if (side := (side or "L").upper()) not in ("L", "U"):
        raise ShapeError(f"`UPLO` must be 'L' or 'U', not {side!r}.")
    a, lower = matrices(a), side == "L"
    whole = from_triangle(a, lower) if strict or not symmetrize else hermitian_part(a)
    return EIGH.bind(whole, lower=lower, vectors=vectors)


@in_both_styles("linalg.eigh")
def eigh(strict: bool, a: Value, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    return EighResult(*_eigh(strict, a, UPLO, symmetrize_input, True))


@in_both_styles("linalg.eigvalsh")
def eigvalsh(strict: bool, a: Value, UPLO: str | None = None, *, symmetrize_input: bool = True) -> Value:
    return _eigh(strict, a, UPLO, symmetrize_input, False)[0]


def _eig(strict: bool, a: Value, vectors: bool) -> list[Value]:
    a = matrices(a)
    if strict and a.dtype not in dtypes.COMPLEX:
        raise UnsupportedError(
            "Whether NumPy's `eig` and `eigvals` of a real matrix are real or complex depends on traced data.",
            advice="Cast the matrix to complex, use cinn.numpy.linalg, or use `eigh` if it is symmetric.",
        )
    if strict:
        checks.require(isfinite(a), "Array must not contain infs or NaNs", LinAlgError)
    return EIG.bind(a, vectors=vectors)


@in_both_styles("linalg.eig")
def eig(strict: bool, a: Value) -> EigResult:
    return EigResult(*_eig(strict, a, True))


@in_both_styles("linalg.eigvals")
def eigvals(strict: bool, a: Value) -> Value:
    return _eig(strict, a, False)[0]


@function("linalg.det")
def det(a: Value) -> Value:
    return linalg.DET.bind(matrices(a))


@function("linalg.slogdet")
def slogdet(a: Value, *, method: str | None = None) -> SlogdetResult:
    return SlogdetResult(*linalg.SLOGDET.bind(matrices(a)))


@function("linalg.qr")
def qr(a: Value, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise UnsupportedError(
            f"The mode {mode!r} of `qr` is not supported.", advice="Use 'reduced', 'complete' or 'r'."
        )
    a = matrices(a, square=False)
    q, r = (None, UPPER_FACTOR.bind(a)) if mode == "r" else QR.bind(a, complete=mode == "complete")
    r = r if a.size else full(r.shape, 0, r.dtype)
    return r if mode == "r" else QRResult(q, r)


@in_both_styles("linalg.svd")
def svd(strict: bool, a: Value, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    a = matrices(a, square=hermitian)
    if hermitian:
        a = from_triangle(a, True) if strict else hermitian_part(a)
    if strict:
        checks.require(eq(a, a), "SVD did not converge", LinAlgError)
    s, *factors = SVD.bind(a, vectors=bool(compute_uv), complete=bool(full_matrices and compute_uv))
    return SVDResult(factors[0], s, factors[1]) if compute_uv else s


@in_both_styles("linalg.svdvals")
def svdvals(strict: bool, x: Value) -> Value:
    return svd(strict, x, compute_uv=False)


def _epsilon(a: Value) -> float:
    return float(np.finfo(inexact(a).dtype).eps)


def _above(s: Value, ratio: Operand) -> Value:
    """Which singular values are more than `ratio` times the largest."""
    if not s.shape[-1]:
        return full(s.shape, False, dtypes.bool_)
    limit = as_column(multiply(reduce("maximum", s, [s.ndim - 1]), ratio))
    return cast(s, limit.dtype) > limit


def _inverted(s: Value, kept: Value) -> Value:
    return select(kept, 1 / select(kept, s, 1), 0)


@in_both_styles("linalg.pinv")
def pinv(
    strict: bool, a: Value, rcond: Operand | None = None, hermitian: bool = False, *, rtol: Operand | None = None
) -> Value:
    a = matrices(a, square=hermitian)
    if rcond is not None and rtol is not None:
        raise ShapeError("`rcond` and `rtol` cannot both be given.")
    usual = 1e-15 if strict else 10 * max(a.shape[-2:]) * _epsilon(a)
    ratio = next(given for given in (rcond, rtol, usual) if given is not None)
    if strict:
        checks.require(eq(a, a), "SVD did not converge", LinAlgError)
    a = (from_triangle(a, True) if strict else hermitian_part(a)) if hermitian else a
    return pseudo_inverse(a, e.stop_gradient(convert(ratio, dtypes.real_part(a.dtype))))


@composite
def pseudo_inverse(a: Value, ratio: Value) -> Value:
    s, u, vh = SVD.bind(a, vectors=True, complete=False)
    return matmul(scaled(adjoint(vh), as_row(_inverted(s, _above(s, ratio)))), adjoint(u))


@pseudo_inverse.tangent
def _(tangents: Any, p: Value, a: Value, ratio: Value) -> Value | None:
    """Golub and Pereyra's formula, which unlike the derivative of the SVD holds where singular values are equal."""
    if (da := tangents[0]) is None:
        return None
    left, right = matmul(matmul(p, adjoint(p)), adjoint(da)), matmul(matmul(adjoint(da), adjoint(p)), p)
    return left - matmul(matmul(left, a), p) + right - matmul(p, matmul(a, right)) - matmul(matmul(p, da), p)


def _fit(a: Value, b: Value, ratio: Value) -> list[Value]:
    """The solution of least squares, and the singular values."""
    return [matmul(pseudo_inverse(a, ratio), b), SVD.bind(a, vectors=False, complete=False)[0]]


@composite
def _tall_fit(a: Value, b: Value, ratio: Value, *, part: int) -> Value:
    """A part of `_fit`. Turning both sides until the matrix is a triangle changes neither, and leaves few rows."""
    size = a.shape[1]
    turned = layout.slice_axis(UPPER_FACTOR.bind(layout.concatenate([a, b], 1)), 0, 0, size)
    return _fit(layout.slice_axis(turned, 1, 0, size), layout.slice_axis(turned, 1, size, b.shape[1]), ratio)[part]


@_tall_fit.tangent
def _(tangents: Any, result: Value, *inputs: Value, part: int) -> Value | None:
    """The triangle has no derivative where the fit is exact or the rank is not full."""
    return autodiff.jvp(unlocated(_fit, [x.type for x in inputs]), inputs, tangents)[1][part]


@in_both_styles("linalg.lstsq")
def lstsq(strict: bool, a: Value, b: Value, rcond: Operand | None = None, *, numpy_resid: bool = False) -> Any:
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise LinAlgError(
            f"`lstsq` needs a matrix, and a vector or matrix with as many rows, not {a.type} and {b.type}."
        )
    vector, (rows, columns) = b.ndim == 1, a.shape
    a, b = promote(matrices(a, square=False), inexact(as_column(b) if vector else b))
    dtype, a, b = a.dtype, _as_precise_as_numpy(strict, a), _as_precise_as_numpy(strict, b)
    ratio = convert(max(rows, columns) * _epsilon(a) if rcond is None else rcond, dtypes.real_part(a.dtype))
    ratio = e.stop_gradient(select(ratio < 0, _epsilon(a), ratio))
    if strict:
        checks.require(eq(a, a), "SVD did not converge", LinAlgError)
    is_tall = not is_symbolic(*a.shape, *b.shape) and rows >= 4 * (columns + b.shape[1]) and columns >= b.shape[1] > 0
    x, s = [_tall_fit(a, b, ratio, part=part) for part in (0, 1)] if is_tall else _fit(a, b, ratio)
    rank = reduce("add", cast(_above(s, ratio), dtypes.int32 if strict else dtypes.int64), [0])
    residuals = reduce("add", squared_modulus(b - matmul(a, x)), [0])
    if (strict or numpy_resid) and rows <= columns:
        residuals = full((0,), 0, residuals.dtype)
    elif strict or numpy_resid:
        problem = (
            "The matrix lacks full rank, so NumPy's `lstsq` gives no residuals, but compiled code has fixed shapes."
        )
        residuals = checks.provided(residuals, eq(rank, columns), problem, UnsupportedError, "Compute them yourself.")
    return (
        cast(solution(x, vector), dtype),
        cast(residuals, dtypes.real_part(dtype)),
        rank,
        cast(s, dtypes.real_part(dtype)),
    )


@in_both_styles("linalg.matrix_rank")
def matrix_rank(
    strict: bool, A: Value, tol: Operand | None = None, hermitian: bool = False, *, rtol: Operand | None = None
) -> Value:
    if A.ndim < 2:
        return cast(reduce("or", ne(A, 0), range(A.ndim)), dtypes.int64)
    if tol is not None and rtol is not None:
        raise ShapeError("`tol` and `rtol` cannot both be given.")
    s = svd(strict, A, compute_uv=False, hermitian=hermitian)
    if tol is None:
        kept = _above(s, max(A.shape[-2:]) * _epsilon(A) if rtol is None else rtol)
    else:
        kept = s > as_column(convert(tol, s.dtype))
    return reduce("add", cast(kept, dtypes.int64), [kept.ndim - 1])


@in_both_styles("linalg.matrix_power")
def matrix_power(strict: bool, a: Value, n: int) -> Value:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"`matrix_power` needs square matrices, not {a.type}.")
    n = as_integer(n, "The exponent")
    result, square = None, inv(strict, a) if n < 0 else a
    for position in range(abs(n).bit_length()):
        square = matmul(square, square) if position else square
        if abs(n) >> position & 1:
            result = square if result is None else matmul(result, square)
    return identity_like(a) if result is None else result


@in_both_styles("linalg.tensorinv")
def tensorinv(strict: bool, a: Value, ind: int = 2) -> Value:
    if ind <= 0:
        raise ShapeError(f"`ind` must be positive, not {ind}.")
    matrix = layout.reshape(a, (math.prod(a.shape[:ind]), math.prod(a.shape[ind:])))
    return layout.reshape(inv(strict, matrix), (*a.shape[ind:], *a.shape[:ind]))


@in_both_styles("linalg.tensorsolve")
def tensorsolve(strict: bool, a: Value, b: Value, axes: Any = None) -> Value:
    last = () if axes is None else as_axes(axes, a.ndim)
    a = layout.transpose(a, (*kept_axes(a.ndim, last), *last))
    shape = a.shape[b.ndim :]
    matrix = layout.reshape(a, (math.prod(a.shape[: b.ndim]), math.prod(shape)))
    return layout.reshape(solve(strict, matrix, layout.reshape(b, (b.size,))), shape)


def _largest(x: Value, axes: tuple[int, ...]) -> Value:
    return reduction("maximum", x, axes, initial=0)


def _vector_norm(x: Value, order: Any, axes: tuple[int, ...]) -> Value:
    if isinstance(order, str):
        raise ShapeError(f"{order!r} is not a norm of vectors.")
    if order is None or order == 2:
        return length(x, axes=tuple(sorted(axes)))
    size = absolute(x)
    if order in (math.inf, -math.inf):
        return _largest(size, axes) if order > 0 else reduce("minimum", size, axes)
    if order == 0:
        return reduce("add", cast(ne(x, 0), size.dtype), axes)
    return power(reduce("add", power(size, float(order)), axes), 1 / float(order))


def _matrix_norm(x: Value, order: Any, axes: tuple[int, ...]) -> Value:
    if order in (None, "fro", "f"):
        return _vector_norm(x, 2, axes)
    x = layout.transpose(x, (*kept_axes(x.ndim, axes), *axes))
    if order in (2, -2, "nuc"):
        sizes = svdvals(False, x)
    elif order in (1, -1, math.inf, -math.inf):
        sizes = reduce("add", absolute(x), [x.ndim - 2 if abs(order) == 1 else x.ndim - 1])
    else:
        raise ShapeError(f"{order!r} is not a norm of matrices.")
    last = (sizes.ndim - 1,)
    return (
        reduce("add", sizes, last)
        if order == "nuc"
        else _largest(sizes, last)
        if order > 0
        else reduce("minimum", sizes, last)
    )


def _norm(measure: Callable[..., Value], x: Value, order: Any, axes: tuple[int, ...], keepdims: bool) -> Value:
    x = inexact(x)
    return with_kept_axes(cast(measure(widen(x), order, axes), dtypes.real_part(x.dtype)), x, axes, keepdims)


@function("linalg.norm")
def norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    axes = as_axes(axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return _norm(_vector_norm, x, ord, axes, keepdims)
    if len(axes) != 2:
        raise ShapeError(f"A norm is taken over one axis or two, not {len(axes)}.")
    return _norm(_matrix_norm, x, ord, axes, keepdims)


@function("linalg.vector_norm")
def vector_norm(x: Value, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Value:
    return _norm(_vector_norm, x, ord, as_axes(axis, x.ndim), keepdims)


@function("linalg.matrix_norm")
def matrix_norm(x: Value, *, keepdims: bool = False, ord: Any = "fro") -> Value:
    return norm(x, ord, (-2, -1), keepdims)


@function("linalg.cond")
def cond(x: Value, p: Any = None) -> Value:
    x = matrices(x, square=p not in (None, 2, -2))
    if 0 in x.shape[-2:]:
        raise LinAlgError("An empty matrix has no condition number.")
    if p in (None, 2, -2):
        s = svdvals(False, x)
        large, small = (reduce(op, s, [s.ndim - 1]) for op in ("maximum", "minimum"))
        ratio = small / large if p == -2 else large / small
    else:
        ratio = matrix_norm(x, ord=p) * matrix_norm(inv(False, x), ord=p)
    return select(ne(ratio, ratio) & ~_has_nan(x, 2), math.inf, ratio)
