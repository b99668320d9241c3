"""`scipy.linalg`. SciPy's own functions raise where they fail, and those of `cinn.scipy.linalg` give NaN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import LinAlgError, ShapeError, UnsupportedError
from cinn.prim.control.loop import while_loop
from cinn.prim.core.ir import Value
from cinn.prim.ops import checks, layout
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.prim.ops.reductions import matmul, matrix_transpose, reduce
from cinn.prim.routines import linalg as primitives
from cinn.prim.routines.factorizations import LU, ROW_ORDER, permuted_rows
from cinn.prim.routines.fourier import conjugate, scaled
from cinn.prim.routines.linalg import adjoint, as_row, identity_like, offsets
from cinn.prim.routines.ordering import argsort
from cinn.tracer.core.operands import as_value, static
from cinn.tracer.core.promotion import promote
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.basics.elementwise import absolute, isfinite
from cinn.tracer.numpy.numerics import linalg
from cinn.tracer.numpy.numerics.linalg import from_triangle, in_both_styles, matrices, solution, system

_TRANSPOSITIONS = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}
_MOST_SQUARINGS = 64


def _entry(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `in_both_styles`. These functions of SciPy's compute in float32 what that holds exactly."""

    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(implementation)
        def with_scipys_dtypes(strict: bool, *args: Any, **kwargs: Any) -> Any:
            def widened(x: Any) -> Any:
                return cast(x, dtypes.float32) if strict and isinstance(x, Value) and x.dtype.itemsize < 4 else x

            return implementation(strict, *map(widened, args), **{key: widened(x) for key, x in kwargs.items()})

        in_both_styles(f"scipy.linalg.{name}")(with_scipys_dtypes)
        return implementation

    return register


def _finite(wanted: bool, *arrays: Value) -> None:
    for x in arrays if wanted else ():
        checks.require(isfinite(x), "array must not contain infs or NaNs")


def _transposed(a: Value, trans: Any) -> tuple[Value, bool]:
    if trans not in _TRANSPOSITIONS:
        raise ShapeError(f"`trans` must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}.")
    kind = _TRANSPOSITIONS[trans]
    return (a, False) if kind == "N" else (matrix_transpose(conjugate(a) if kind == "C" else a), True)


def _holds_vectors(strict: bool, a: Value, b: Value) -> bool:
    return b.ndim == 1 or (not strict and b.ndim == a.ndim - 1 and b.shape[-1] == a.shape[-1])


@_entry("solve_triangular")
def solve_triangular(
    strict: bool,
    a: Value,
    b: Value,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Value:
    vector = _holds_vectors(strict, a, b)
    _finite(strict and check_finite, a, b)
    a, b = system(a, b, vector)
    if strict and not unit_diagonal:
        checks.require(ne(primitives.diagonal(a), 0), "Singular matrix", LinAlgError)
    a, flipped = _transposed(a, trans)
    return solution(primitives.solve_triangular(a, b, bool(lower) != flipped, bool(unit_diagonal)), vector)


@function("lax.linalg.triangular_solve")
def triangular_solve(
    a: Value,
    b: Value,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Value:
    turned = not left_side and b.ndim == a.ndim
    a, b = conjugate(a) if conjugate_a else a, matrix_transpose(b) if turned else b
    x = solve_triangular(False, a, b, int(bool(transpose_a) == bool(left_side)), lower, unit_diagonal)
    return matrix_transpose(x) if turned else x


@function("lax.linalg.cholesky")
def _lax_cholesky(x: Value, *, symmetrize_input: bool = True) -> Value:
    return linalg.cholesky(False, x, symmetrize_input=symmetrize_input)


@_entry("cholesky")
def cholesky(
    strict: bool, a: Value, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Value:
    _finite(strict and check_finite, a)
    a = matrices(a)
    factor = linalg.lower_factor(strict, from_triangle(a, bool(lower)))
    return factor if lower else adjoint(factor)


@_entry("cho_factor")
def cho_factor(
    strict: bool, a: Value, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return cholesky(strict, a, lower, check_finite=check_finite), lower


@_entry("cho_solve")
def cho_solve(strict: bool, c_and_lower: Raw, b: Value, overwrite_b: bool = False, check_finite: bool = True) -> Value:
    factor, lower = as_value(c_and_lower[0]), bool(static(c_and_lower[1], "`lower`"))
    vector = _holds_vectors(strict, factor, b)
    _finite(strict and check_finite, factor, b)
    factor, b = system(factor if lower else adjoint(factor), b, vector)
    return solution(
        primitives.solve_triangular(adjoint(factor), primitives.solve_triangular(factor, b, True), False), vector
    )


@in_both_styles("scipy.linalg.solve")
def solve(
    strict: bool,
    a: Value,
    b: Value,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Value:
    _finite(strict and check_finite, a, b)
    a = matrix_transpose(matrices(a)) if transposed else matrices(a)
    lower = bool(lower) != bool(transposed)
    if assume_a in ("pos", "positive definite"):
        return cho_solve(False, (cholesky(strict, a, lower, check_finite=False), lower), b)
    if strict and assume_a in ("her", "hermitian"):
        a = from_triangle(a, lower)
    elif strict and assume_a in ("sym", "symmetric"):
        a = select(offsets(a) < 0 if lower else offsets(a) > 0, a, matrix_transpose(a))
    elif assume_a not in (None, "gen", "general", "sym", "her"):
        raise UnsupportedError(f"`assume_a={assume_a!r}` of `solve` is not supported.")
    return linalg.solve(strict, a, b)


@_entry("inv")
def inv(strict: bool, a: Value, overwrite_a: bool = False, check_finite: bool = True) -> Value:
    _finite(strict and check_finite, a)
    return linalg.inv(strict, a)


@_entry("det")
def det(strict: bool, a: Value, overwrite_a: bool = False, check_finite: bool = True) -> Value:
    _finite(strict and check_finite, a)
    result = linalg.det(a)
    return promote(result, full((), 0, dtypes.float64))[0] if strict else result


@_entry("lu_factor")
def lu_factor(strict: bool, a: Value, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Value, ...]:
    _finite(strict and check_finite, a)
    return tuple(LU.bind(matrices(a, square=False)))


@_entry("lu_solve")
def lu_solve(
    strict: bool, lu_and_piv: Raw, b: Value, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Value:
    factors, pivots = map(as_value, lu_and_piv)
    vector = _holds_vectors(strict, factors, b)
    _finite(strict and check_finite, b)
    factors, b = system(factors, b, vector)
    order = layout.broadcast_to(ROW_ORDER.bind(cast(pivots, dtypes.int32), rows=b.shape[-2]), b.shape[:-1])
    factors, flipped = _transposed(factors, trans)
    halfway = primitives.solve_triangular(factors, b if flipped else permuted_rows(b, order), True, not flipped)
    x = primitives.solve_triangular(factors, halfway, False, flipped)
    return solution(permuted_rows(x, argsort(order)) if flipped else x, vector)


@_entry("lu")
def lu(strict: bool, a: Value, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    factors, pivots = lu_factor(strict, a, check_finite=check_finite)
    rows, size = a.shape[-2], pivots.shape[-1]
    lower, upper = (layout.slice_axis(factors, axis, 0, size) for axis in (a.ndim - 1, a.ndim - 2))
    lower, upper = select(offsets(lower) < 0, lower, identity_like(lower)), select(offsets(upper) < 0, 0, upper)
    order = ROW_ORDER.bind(pivots, rows=rows)
    if permute_l:
        return permuted_rows(lower, argsort(order)), upper
    return cast(eq(iota((rows, rows)), as_row(order)), dtypes.real_part(lower.dtype)), lower, upper


@_entry("eigh")
def eigh(
    strict: bool,
    a: Value,
    b: Value | None = None,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    *,
    check_finite: bool = True,
) -> Any:
    if b is not None:
        raise UnsupportedError("The generalised eigenvalue problem is not supported.")
    if strict and not eigvals_only:
        problem = "SciPy's `eigh` is not supported, since its eigenvectors have other signs than NumPy's."
        raise UnsupportedError(problem, advice="Use np.linalg.eigh.")
    _finite(strict and check_finite, a)
    side = "L" if lower else "U"
    return linalg.eigvalsh(strict, a, side) if eigvals_only else tuple(linalg.eigh(strict, a, side))


@_entry("eigvalsh")
def eigvalsh(strict: bool, a: Value, b: Value | None = None, *, lower: bool = True, check_finite: bool = True) -> Any:
    return eigh(strict, a, b, lower, True, check_finite=check_finite)


@in_both_styles("scipy.linalg.norm")
def norm(
    strict: bool, a: Value, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Value:
    _finite(strict and check_finite, a)
    if strict and a.ndim == 1 and ord in (None, 2) and axis is None and not keepdims and a.dtype in dtypes.INEXACT:
        # SciPy calls BLAS here, whose squares neither overflow nor underflow. Scaling by a power of two is exact.
        size = absolute(a)
        peak, reach = e.stop_gradient(linalg.norm(size, math.inf)), dtypes.finfo(size.dtype).maxexp
        small = select(peak < 2.0 ** (-reach * 3 // 8), 2.0 ** (reach * 3 // 4), full((), 1, size.dtype))
        scale = select(peak > 2.0 ** (reach // 4), 2.0 ** (-reach * 5 // 8), small)
        return linalg.norm(scaled(a, scale)) / scale
    return linalg.norm(a, ord, axis, keepdims)


@_entry("pinv")
def pinv(strict: bool, a: Value, *, rtol: float | None = None, check_finite: bool = True) -> Any:
    _finite(strict and check_finite, a)
    a = matrices(a, square=False)
    return linalg.pinv(False, a, max(a.shape[-2:]) * float(dtypes.finfo(a.dtype).eps) if rtol is None else rtol)


@_entry("svd")
def svd(
    strict: bool,
    a: Value,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
) -> Any:
    _finite(strict and check_finite, a)
    result = linalg.svd(False, a, full_matrices, compute_uv)
    return tuple(result) if compute_uv else result


@_entry("qr")
def qr(
    strict: bool,
    a: Value,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> Any:
    if pivoting:
        raise UnsupportedError("`qr` with pivoting is not supported.")
    if mode not in ("full", "economic", "r"):
        raise UnsupportedError(f"The mode {mode!r} of `qr` is not supported.")
    _finite(strict and check_finite, a)
    q, r = linalg.qr(a, "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


@function("scipy.linalg.block_diag", new=True)
def block_diag(*arrs: Value) -> Value:
    if any(x.ndim > 2 for x in arrs):
        raise UnsupportedError("`block_diag` of stacks of matrices is not supported.")
    blocks = [layout.reshape(x, (1, 1, *x.shape)[-2:]) for x in promote(*arrs or [full((0,), 0, dtypes.float64)])]
    width, start, bands = sum(x.shape[1] for x in blocks), 0, []
    for x in blocks:
        bands.append(layout.pad(x, [(0, 0), (start, width - start - x.shape[1])]))
        start += x.shape[1]
    return layout.concatenate(bands, 0)


@in_both_styles("scipy.linalg.expm")
def expm(strict: bool, A: Value, *, upper_triangular: bool = False, max_squarings: int = _MOST_SQUARINGS) -> Value:
    """Padé's approximant of degree 13 at `A / 2**k`, squared `k` times, where `k` is at most `max_squarings`."""
    a = matrices(A)
    size = linalg.matrix_norm(e.stop_gradient(a), ord=1, keepdims=True)
    count = e.maximum(e.ceil(e.log2(size / 5.37)), 0)  # Higham's bound for this degree in double precision.
    if strict:
        problem = f"`expm` of a matrix whose norm is over {5.37 * 2**max_squarings:.1e} is not supported."
        checks.require(~(count > max_squarings), problem, UnsupportedError)
    a = scaled(a, select(count > max_squarings, math.nan, e.exp2(-count)))
    weights = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
    a2 = matmul(a, a)
    a4 = matmul(a2, a2)
    powers = [identity_like(a), a2, a4, matmul(a4, a2)]

    def series(terms: list[float]) -> Value:
        low, high = ([x * w for x, w in zip(*pair)] for pair in ((powers, terms[:4]), (powers[1:], terms[4:])))
        return sum(low, matmul(powers[3], sum(high[1:], high[0])))

    even, odd = series(weights[::2]), matmul(a, series(weights[1::2]))
    result = primitives.solve(even - odd, even + odd)

    def squared(state: list[Value]) -> list[Value]:
        _, left, x = state
        wanted = select(left > 0, x, 0)  # A square that is not used must not overflow into the derivative.
        return [_any(left > 1), left - 1, select(left > 0, matmul(wanted, wanted), x)]

    count = select(count > max_squarings, 0, count)
    return while_loop(squared, [_any(count > 0), count, result], max_squarings)[2]


def _any(flags: Value) -> Value:
    return reduce("or", flags, range(flags.ndim))
