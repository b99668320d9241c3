"""Identity, diagonal and triangular matrices, traces, and the products of vectors."""

from __future__ import annotations

from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ShapeError
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import cast, eq, select
from cinn.tracer.core.axes import as_axis, as_integer, as_shape
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.promotion import promote
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.basics.creation import in_order
from cinn.tracer.numpy.basics.elementwise import conjugate, multiply
from cinn.tracer.numpy.basics.joining import stack, unstack
from cinn.tracer.numpy.basics.products import matmul, outer
from cinn.tracer.numpy.basics.reductions import reduction, sum_
from cinn.tracer.numpy.basics.shapes import expand_dims, moveaxis, ravel, squeeze
from cinn.tracer.numpy.basics.strides import diagonal, diagonal_of


def offsets(shape: Shape) -> Value:
    """For each element, the number of its diagonal in the last two axes: 0 is the main one, and 1 is above it."""
    return iota(shape, len(shape) - 1) - iota(shape, len(shape) - 2)


def _number(k: Any) -> int:
    return as_integer(k, "The number of a diagonal")


@function("eye", new=True)
def eye(N: int, M: int | None = None, k: int = 0, dtype: DType | None = None, order: str = "C") -> Tracer:
    on_diagonal = eq(offsets(as_shape((N, N if M is None else M))), _number(k))
    return in_order(cast(on_diagonal, dtype or dtypes.float64), order)


@function("identity", new=True)
def identity(n: int, dtype: DType | None = None) -> Tracer:
    return eye(n, dtype=dtype)


@function("tri", new=True)
def tri(N: int, M: int | None = None, k: int = 0, dtype: DType | None = None) -> Value:
    return cast(offsets(as_shape((N, N if M is None else M))) <= _number(k), dtype or dtypes.float64)


def _triangle_shape(m: Value) -> Shape:
    if not m.ndim:
        raise ShapeError("A scalar has no triangle.")
    return m.shape[-2:] if m.ndim > 1 else m.shape * 2


@function("tril", new=True)
def tril(m: Value, k: int = 0) -> Value:
    return select(offsets(_triangle_shape(m)) <= _number(k), m, 0)


@function("triu", new=True)
def triu(m: Value, k: int = 0) -> Value:
    return select(offsets(_triangle_shape(m)) >= _number(k), m, 0)


@function("diagflat", new=True)
def diagflat(v: Value, k: int = 0) -> Value:
    k = _number(k)
    line = layout.pad(ravel(v), [(max(k, 0), max(-k, 0))])
    return select(eq(offsets(line.shape * 2), k), line, 0)


@function("diag", new=True)
def diag(v: Raw, k: int = 0) -> Any:
    value = as_value(v)
    if value.ndim not in (1, 2):
        raise ShapeError(f"`diag` needs a vector or a matrix, not {value.type}.")
    return diagflat(value, k) if value.ndim == 1 else diagonal(v, k)


def _register_indices_from(name: str) -> None:
    @function(f"{name}_indices_from", new=True)
    def indices_from(arr: Value, *args: Any, **kwargs: Any) -> Any:
        return getattr(np, f"{name}_indices_from")(np.broadcast_to(False, arr.shape), *args, **kwargs)


for _name in ("tril", "triu", "diag"):
    _register_indices_from(_name)


@function("trace")
def trace(
    a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DType | None = None, out: None = None
) -> Value:
    return sum_(diagonal_of(a, offset, axis1, axis2), -1, dtype)


@function("linalg.trace")
def _last_trace(x: Value, *, offset: int = 0, dtype: DType | None = None) -> Value:
    return trace(x, offset, -2, -1, dtype)


@function("kron")
def kron(a: Value, b: Value) -> Value:
    rank = max(a.ndim, b.ndim)
    outer_sizes, inner_sizes = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    left = layout.reshape(a, [n for size in outer_sizes for n in (size, 1)])
    right = layout.reshape(b, [n for size in inner_sizes for n in (1, size)])
    return layout.reshape(multiply(left, right), [m * n for m, n in zip(outer_sizes, inner_sizes)])


@function("linalg.outer")
def _vector_outer(x1: Value, x2: Value) -> Value:
    if x1.ndim != 1 or x2.ndim != 1:
        raise ShapeError(f"`linalg.outer` needs two vectors, not {x1.type} and {x2.type}.")
    return outer(x1, x2)


def _conjugated(x: Value) -> Value:
    return conjugate(x) if x.dtype in dtypes.COMPLEX else x


@function("vecdot", "linalg.vecdot")
def vecdot(x1: Value, x2: Value, out: None = None, *, axis: int = -1, dtype: DType | None = None) -> Value:
    a, b = (moveaxis(x, axis, -1) for x in (promote(x1, x2) if dtype is None else (cast(x1, dtype), cast(x2, dtype))))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"The vectors of {x1.type} and {x2.type} along axis {axis} differ in length.")
    wide = dtypes.widened(a.dtype)
    return cast(reduction("add", multiply(_conjugated(cast(a, wide)), cast(b, wide)), -1), a.dtype)


def _check_ranks(name: str, matrix: Value, vector: Value) -> None:
    if matrix.ndim < 2 or vector.ndim < 1:
        raise ShapeError(f"`{name}` needs matrices and vectors, not {matrix.type} and {vector.type}.")


@function("matvec")
def matvec(x1: Value, x2: Value, out: None = None, *, dtype: DType | None = None) -> Value:
    _check_ranks("matvec", x1, x2)
    return squeeze(matmul(x1, expand_dims(x2, -1), dtype=dtype), -1)


@function("vecmat")
def vecmat(x1: Value, x2: Value, out: None = None, *, dtype: DType | None = None) -> Value:
    _check_ranks("vecmat", x2, x1)
    return squeeze(matmul(expand_dims(_conjugated(x1), -2), x2, dtype=dtype), -2)


@function("cross", new=True)
def cross(a: Value, b: Value, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Value:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promote(moveaxis(a, axisa, -1), moveaxis(b, axisb, -1))
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ShapeError("A cross product needs vectors of 2 or 3 components.")
    u, v = unstack(a, axis=-1), unstack(b, axis=-1)

    def component(i: int, j: int) -> Value:
        # A missing component is left out, since 0 times an infinity is not 0.
        plus = u[i] * v[j] if i < len(u) and j < len(v) else None
        minus = u[j] * v[i] if j < len(u) and i < len(v) else None
        return -minus if plus is None else plus if minus is None else plus - minus  # type: ignore[operator]

    if len(u) == len(v) == 2:
        return component(0, 1)
    return stack([component(1, 2), component(2, 0), component(0, 1)], axisc)


@function("linalg.cross", new=True)
def _cross_3d(x1: Value, x2: Value, *, axis: int = -1) -> Value:
    if any(x.shape[as_axis(axis, x.ndim)] != 3 for x in (x1, x2)):
        raise ShapeError("`linalg.cross` needs vectors of 3 components.")
    return cross(x1, x2, axis=axis)
