"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout, reductions
from cinn.prim.ops.elementwise import cast, ne
from cinn.tracer.core.axes import as_axes, as_integer
from cinn.tracer.core.promotion import common_dtype, promote
from cinn.tracer.dispatch.entries import function
from cinn.tracer.numpy.basics.elementwise import conjugate, multiply
from cinn.tracer.numpy.basics.shapes import ravel


def _matrices(a: Value, b: Value) -> Value:
    if a.dtype == dtypes.bool_:
        return ne(reductions.matmul(cast(a, dtypes.float32), cast(b, dtypes.float32)), 0)
    return reductions.matmul(a, b)


def _at_least(dtype: DType, a: Value, b: Value) -> tuple[Value, Value]:
    common = common_dtype(dtype, a.dtype, b.dtype)
    return cast(a, common), cast(b, common)


@function("matmul", "linalg.matmul")
def matmul(
    x1: Value, x2: Value, out: None = None, *, dtype: DType | None = None, preferred_element_type: DType | None = None
) -> Value:
    if preferred_element_type is not None:
        return cast(matmul(*_at_least(preferred_element_type, x1, x2), dtype=dtype), preferred_element_type)
    if not x1.ndim or not x2.ndim or x1.shape[-1] != x2.shape[max(x2.ndim - 2, 0)]:
        raise ShapeError(f"Cannot multiply the matrices {x1.type} and {x2.type}.")
    a, b = promote(x1, x2) if dtype is None else (cast(x1, dtype), cast(x2, dtype))
    a = a if a.ndim > 1 else layout.reshape(a, (1, *a.shape))
    b = b if b.ndim > 1 else layout.reshape(b, (*b.shape, 1))
    batch = layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = _matrices(*(layout.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)))
    return layout.reshape(result, (*batch, *x1.shape[-2:-1], *(x2.shape[-1:] if x2.ndim > 1 else ())))


@function("tensordot", "linalg.tensordot", new=True)
def tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    if not isinstance(axes, tuple | list):
        count = as_integer(axes, "`axes`")
        axes = range(-count, 0), range(count)
    summed_a, summed_b = as_axes(axes[0], a.ndim), as_axes(axes[1], b.ndim)
    if [a.shape[axis] for axis in summed_a] != [b.shape[axis] for axis in summed_b]:
        raise ShapeError(f"Cannot contract axes {summed_a} of {a.type} with axes {summed_b} of {b.type}.")
    a, b = promote(a, b)
    kept_a, kept_b = reductions.kept_axes(a.ndim, summed_a), reductions.kept_axes(b.ndim, summed_b)
    rows, columns = [a.shape[axis] for axis in kept_a], [b.shape[axis] for axis in kept_b]
    inner = math.prod(a.shape[axis] for axis in summed_a)
    left = layout.reshape(layout.transpose(a, (*kept_a, *summed_a)), (math.prod(rows), inner))
    right = layout.reshape(layout.transpose(b, (*summed_b, *kept_b)), (inner, math.prod(columns)))
    return layout.reshape(_matrices(left, right), (*rows, *columns))


@function("dot")
def dot(a: Value, b: Value, out: None = None, *, preferred_element_type: DType | None = None) -> Value:
    if preferred_element_type is not None:
        return cast(dot(*_at_least(preferred_element_type, a, b)), preferred_element_type)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else multiply(a, b)


@function("inner")
def inner(a: Value, b: Value) -> Value:
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else multiply(a, b)


@function("vdot")
def vdot(a: Value, b: Value) -> Value:
    return dot(ravel(conjugate(a) if a.dtype in dtypes.COMPLEX else a), ravel(b))


@function("outer")
def outer(a: Value, b: Value, out: None = None) -> Value:
    return multiply(layout.reshape(a, (a.size, 1)), ravel(b))
