"""Sorting. Every sort is stable, and puts NaN last."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites.arithmetic import widen
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.ops.reductions import arg_reduce
from cinn.prim.routines import ordering
from cinn.prim.routines.cumulative import flipped
from cinn.prim.symbolic.sizes import typical
from cinn.tracer.core.axes import as_axis, as_integer
from cinn.tracer.core.operands import as_value, as_values
from cinn.tracer.dispatch.entries import Raw, function, writable
from cinn.tracer.numpy.basics.indexing import flat_or_along


def _along(a: Value, axis: int | None, by_rows: Callable[[Value], Value]) -> Value:
    a, axis = flat_or_along(a, axis)
    return layout.move_axis(by_rows(widen(layout.move_axis(a, axis, -1))), -1, axis)


def _descending_order(x: Value) -> Value:
    last = x.ndim - 1
    return x.shape[last] - 1 - flipped(ordering.argsort(flipped(x, last)), last)


@function("sort", new=True)
def sort(
    a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None, descending: bool = False
) -> Value:
    if axis is not None:
        as_axis(axis, a.ndim)
    return cast(
        _along(a, axis, lambda x: flipped(ordering.sort(x), x.ndim - 1) if descending else ordering.sort(x)), a.dtype
    )


@function("argsort", new=True)
def argsort(
    a: Value,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
    dtype: DType | None = None,
) -> Value:
    return cast(_along(a, axis, _descending_order if descending else ordering.argsort), dtype or dtypes.int64)


@function("ndarray.sort")
def _sort_in_place(a: Raw, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
    writable(a).write(sort(as_value(a), as_integer(axis, "An axis")))


@function("sort_complex")
def sort_complex(a: Value) -> Value:
    narrow = a.dtype == dtypes.complex64 or (a.dtype in dtypes.INTEGER and a.dtype.itemsize <= 2)
    return cast(sort(a), dtypes.complex64 if narrow else dtypes.complex128)


def _order_of(keys: Sequence[Value], axis: int) -> Value:
    """The order along `axis`, which comes last in the result. The first key matters most."""
    if not keys or any(key.shape != keys[0].shape for key in keys):
        raise ShapeError(f"Sorting needs keys of one shape, not [{', '.join(str(key.type) for key in keys)}].")
    return ordering.argsort(*(widen(layout.move_axis(key, as_axis(axis, key.ndim), -1)) for key in keys))


@function("lexsort", new=True)
def lexsort(keys: Raw, axis: int = -1) -> Value:
    return layout.move_axis(_order_of(as_values(keys)[::-1], axis), -1, axis)


def _check_kth(a: Value, kth: Any, axis: int | None) -> None:
    a, axis = flat_or_along(a, axis)
    places = np.asarray(kth)
    if places.dtype.kind not in "iu":
        raise DTypeError(f"`kth` must hold integers, not {places.dtype}.")
    if a.size and ((places < -a.shape[axis]) | (places >= a.shape[axis])).any():
        raise ShapeError(f"`kth` of {kth} is out of bounds for an axis of size {a.shape[axis]}.")


@function("partition", new=True)
def partition(a: Value, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Value:
    """As in NumPy, the order within the parts is left open."""
    _check_kth(a, kth, axis)
    return cast(_along(a, axis, functools.partial(_partitioned, kth, False)), a.dtype)


@function("argpartition", new=True)
def argpartition(a: Value, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Value:
    _check_kth(a, kth, axis)
    return _along(a, axis, functools.partial(_partitioned, kth, True))


def _partitioned(kth: Any, positions: bool, x: Value) -> Value:
    if typical(x.shape[-1]) < ordering.LEAST_PARTITIONED or 0 in x.shape or not np.size(kth):
        return ordering.argsort(x) if positions else ordering.sort(x)
    places = constant(np.ravel(kth), dtypes.int64)
    return ordering.PARTITION.bind(x, select(places < 0, places + x.shape[-1], places), positions=positions)


@function("ndarray.partition")
def _partition_in_place(a: Raw, kth: Any, axis: int = -1, kind: str = "introselect") -> None:
    writable(a).write(partition(as_value(a), kth, as_integer(axis, "An axis")))


@function("lax.top_k")
def top_k(operand: Value, k: int, *, axis: int = -1) -> tuple[Value, Value]:
    """The `k` greatest elements from the greatest down, and their int32 positions. Of equal ones the first wins."""
    if operand.dtype in dtypes.COMPLEX:
        raise DTypeError("`top_k` is not defined for complex numbers.")
    axis = as_axis(axis, operand.ndim)
    x = layout.move_axis(operand, axis, -1)
    order = ordering.top_k(widen(x), as_integer(k, "`k`"))
    return layout.move_axis(ordering.along_last(x, order), -1, axis), layout.move_axis(
        cast(order, dtypes.int32), -1, axis
    )


@function("lax.sort")
def lax_sort(operand: Raw, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    """Sorts an array, or a sequence of them by its first `num_keys`."""
    if not isinstance(operand, list | tuple):
        return sort(as_value(operand), dimension)
    arrays = as_values(operand)
    if not 1 <= num_keys <= len(arrays) or any(x.shape != arrays[0].shape for x in arrays):
        raise ShapeError(f"Cannot sort [{', '.join(str(x.type) for x in arrays)}] by the first {num_keys}.")
    order = _order_of(arrays[:num_keys], dimension)
    rows = (ordering.along_last(layout.move_axis(x, dimension, -1), order) for x in arrays)
    return tuple(layout.move_axis(x, -1, dimension) for x in rows)


@function("lax.sort_key_val")
def sort_key_val(keys: Value, values: Value, dimension: int = -1, is_stable: bool = True) -> Any:
    return lax_sort((keys, values), dimension)


def _position(name: str, op: str) -> None:
    @function(name)
    def position(operand: Value, axis: int, index_dtype: DType) -> Value:
        x = cast(operand, dtypes.uint8) if operand.dtype == dtypes.bool_ else operand
        return cast(arg_reduce(op, x, as_axis(axis, x.ndim)), index_dtype)


_position("lax.argmax", "maximum")
_position("lax.argmin", "minimum")
