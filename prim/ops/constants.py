"""Makes arrays from numbers, symbolic sizes and NumPy arrays."""

from __future__ import annotations

from typing import Any

from cinn.prim.base.dtypes import DType
from cinn.prim.core.ir import ArrayType, Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.literals import CONSTANT, IOTA, Literal, repeated
from cinn.prim.symbolic.sizes import Size, as_difference


def full(shape: Shape, value: Any, dtype: DType) -> Value:
    if type(value) is not Size:
        return repeated(shape, value, dtype)
    if not value.is_whole:
        return repeated(shape, value.specialise(), dtype)
    # A symbolic size is the last position of a longer `iota`, which kernels know as an index with no load.
    plus, minus = (layout.reshape(layout.slice_(iota((n + 1,)), (n,), (1,)), ()) for n in as_difference(value))
    return layout.broadcast((plus - minus).astype(dtype), tuple(shape), ())


def full_like(like: Value | ArrayType, value: Any) -> Value:
    return full(like.shape, value, like.dtype)


def constant(array: Any, dtype: DType | None = None) -> Value:
    return CONSTANT.bind(value=Literal(array, dtype))


def iota(shape: Shape, axis: int = 0) -> Value:
    return IOTA.bind(shape=tuple(shape), axis=axis)
