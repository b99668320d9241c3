"""Composites that join or reduce arrays. Reductions take increasing `axes` and drop them."""

from __future__ import annotations

import math

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.composite import composite
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast, imag, maximum, real
from cinn.prim.ops.layout import Axes
from cinn.prim.ops.reductions import kept_axes, reduce
from cinn.prim.symbolic.sizes import Dim


@composite
def stack(*parts: Value, axis: int) -> Value:
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return layout.concatenate([layout.reshape(part, shape) for part in parts], axis)


def size_value(size: Dim, dtype: DType) -> Value:
    """A size as a number to compute with."""
    return full((), size, dtype)


def count_of(x: Value, axes: Axes, dtype: DType) -> Value:
    return size_value(math.prod(x.shape[axis] for axis in axes), dtype)


def spread(reduced: Value, like: Value, axes: Axes) -> Value:
    """The result of a reduction of `like` over `axes`, at the shape of `like`."""
    return layout.broadcast(reduced, like.shape, kept_axes(like.ndim, axes))


def squared_modulus(x: Value) -> Value:
    return real(x) * real(x) + imag(x) * imag(x) if x.dtype in dtypes.COMPLEX else x * x


@composite
def mean(x: Value, *, axes: Axes) -> Value:
    total = reduce("add", widen(x), axes)
    return cast(total / count_of(x, axes, total.dtype), x.dtype)


@composite
def var(x: Value, *, axes: Axes, ddof: float = 0) -> Value:
    """In two passes: the mean of the squares less the square of the mean would cancel."""
    wide = widen(x)
    total = reduce("add", squared_modulus(wide - spread(mean(wide, axes=axes), x, axes)), axes)
    return cast(total / maximum(count_of(x, axes, total.dtype) - ddof, 0), dtypes.real_part(x.dtype))
