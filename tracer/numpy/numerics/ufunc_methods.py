"""`reduce`, `reduceat` and `outer` of the ufuncs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, IndexingError, ShapeError, UnsupportedError
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant, full
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.ops.indexing import scatter
from cinn.prim.ops.reductions import identity, kept_axes
from cinn.tracer.core.axes import as_axis
from cinn.tracer.core.frames import concrete
from cinn.tracer.core.operands import wrap
from cinn.tracer.core.promotion import Operand, common_dtype, convert
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.basics.indexing import reordered
from cinn.tracer.numpy.basics.joining import stack, unstack
from cinn.tracer.numpy.basics.reductions import reduced_axes, reduction, with_kept_axes
from cinn.tracer.numpy.numerics.statistics import nanmax, nanmin

_PRIMITIVES = {
    **{"add": "add", "multiply": "mul", "maximum": "maximum", "minimum": "minimum"},
    **{f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in ("and", "or", "xor")},
}
_SKIPPING_NAN = {"fmax": nanmax, "fmin": nanmin}
_OUTER_KEEPS_NUMBERS_WEAK = np.add.outer(np.int8(0), 1).dtype == np.int8  # It does from NumPy 2.6.
# Those without a primitive whose operands may be regrouped.
_ASSOCIATIVE = {"logaddexp", "logaddexp2", "hypot", "gcd"}
_LONGEST_UNROLLED = 256


def _in_loop_dtype(ufunc: np.ufunc, a: Value, dtype: DType | None) -> Value:
    """`a` in the dtype that NumPy reduces it in. Raises as NumPy does for a ufunc that cannot reduce it."""
    asked = [dtypes.float16 if dtypes.is_bfloat16(given) else given for given in (a.dtype, dtype or a.dtype)]
    try:
        found = ufunc.reduce(np.ones(1, asked[0]), dtype=dtype and asked[1], keepdims=True).dtype
    except TypeError as error:
        raise DTypeError(f"`{ufunc.__name__}` cannot reduce {a.type}: {error}") from None
    return cast(a, (dtype or a.dtype) if found == asked[1] else found)


def _in_pairs(entry: Any, x: Value) -> Value:
    """Reduces the first axis in as many steps as its size has bits."""
    while (size := x.shape[0]) > 1:
        half = size // 2
        pairs = entry.on_values(layout.slice_axis(x, 0, 0, half), layout.slice_axis(x, 0, half, half))
        x = layout.concatenate([pairs, layout.slice_axis(x, 0, size - 1, size % 2)], 0)
    return layout.reshape(x, x.shape[1:])


@function("ufunc.reduce")
def reduce(
    entry: Raw,
    array: Value,
    axis: Any = 0,
    dtype: DType | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Value | None = None,
) -> Value:
    ufunc = entry.ufunc
    name, x = ufunc.__name__, _in_loop_dtype(ufunc, array, dtype)
    if name in _PRIMITIVES:
        return reduction(_PRIMITIVES[name], x, axis, keepdims, initial, where)
    if name in _SKIPPING_NAN:
        return _SKIPPING_NAN[name](x, axis, None, keepdims, initial, where)
    axes = reduced_axes(x, axis)
    if len(axes) > 1 and name not in _ASSOCIATIVE:
        raise ShapeError(f"`{name}` depends on the order, so it can reduce only one axis.")
    kept = kept_axes(x.ndim, axes)
    shape: Shape = (math.prod(x.shape[n] for n in axes), *(x.shape[n] for n in kept))
    start = ufunc.identity if initial is None else initial
    if start is None and (where is not None or not shape[0]):
        raise ShapeError(f"`{name}` has no identity, so this reduction needs `initial`.")

    def in_front(y: Value) -> Value:
        return layout.reshape(layout.transpose(layout.broadcast_to(y, x.shape), (*axes, *kept)), shape)

    first = [] if start is None else [layout.broadcast_to(convert(start, x.dtype), (1, *shape[1:]))]
    if name in _ASSOCIATIVE:
        present = x if where is None else select(where, x, ufunc.identity)
        return with_kept_axes(_in_pairs(entry, layout.concatenate([*first, in_front(present)], 0)), x, axes, keepdims)
    if shape[0] > _LONGEST_UNROLLED:
        problem = f"`{name}.reduce` goes element by element, which is supported up to {_LONGEST_UNROLLED} elements."
        raise UnsupportedError(problem, advice="Use cinn.lax.scan.")
    result, *rest = unstack(layout.concatenate([*first, in_front(x)], 0))
    for item, chosen in zip(rest, [None] * len(rest) if where is None else unstack(in_front(where))):
        combined = entry.on_values(result, item)
        result = combined if chosen is None else select(chosen, combined, result)
    return with_kept_axes(result, x, axes, keepdims)


@function("ufunc.reduceat")
def reduceat(
    entry: Raw, array: Value, indices: Value, axis: int = 0, dtype: DType | None = None, out: None = None
) -> Value:
    x, axis = _in_loop_dtype(entry.ufunc, array, dtype), as_axis(axis, array.ndim)
    if indices.ndim != 1 or (indices.dtype not in dtypes.INTEGER and indices.size):
        raise DTypeError(f"The indices of `reduceat` must be a vector of integers, not {indices.type}.")
    starts = concrete(indices, "`reduceat`", "For traced segments use np.add.at or cinn.ops.segment_sum.").astype(int)
    size = x.shape[axis]
    if ((starts < 0) | (starts >= size)).any():
        raise IndexingError(f"An index of `reduceat` is out of bounds for axis {axis} of {x.type}.")
    lengths = np.maximum(np.diff(starts, append=size), 1)[: len(starts)]
    op = _PRIMITIVES.get(entry.ufunc.__name__)
    if starts.size and (op is None or x.dtype == dtypes.bool_ or len(starts) <= 8):
        segments = (layout.slice_axis(x, axis, int(start), int(length)) for start, length in zip(starts, lengths))
        return stack([reduce(entry, segment, axis, x.dtype) for segment in segments], axis)
    owners = np.repeat(np.arange(len(starts)), lengths)
    sources = np.arange(len(owners)) + (starts - np.cumsum(lengths) + lengths)[owners]
    # A scatter adds one term at a time, so it needs more digits to be as accurate as NumPy's pairwise sum.
    wide = common_dtype(x.dtype, dtypes.float64) if op == "add" and x.dtype in dtypes.INEXACT else x.dtype
    base = full(layout.with_size(x.shape, axis, len(starts)), identity(op or "add", wide), wide)
    members = cast(layout.move_axis(reordered(x, sources, axis), axis, 0), wide)
    return cast(scatter(base, members, [constant(owners, dtypes.int64)], [axis], op), x.dtype)


@function("ufunc.outer")
def outer(entry: Raw, A: Operand, B: Operand, **kwargs: Raw) -> Any:
    if entry.ufunc.nin != 2:
        raise ShapeError(f"`outer` needs a ufunc with two inputs, which `{entry.name}` is not.")
    if not _OUTER_KEEPS_NUMBERS_WEAK:
        A, B = convert(A), convert(B)
    if isinstance(A, Value) and isinstance(B, Value):
        A = layout.reshape(A, A.shape + (1,) * B.ndim)
    return entry(wrap(A), wrap(B), **kwargs)
