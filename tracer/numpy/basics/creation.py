"""Making arrays, converting them, and asking about their types."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ConcretizationError, DTypeError, ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import constants, layout
from cinn.prim.ops.elementwise import cast
from cinn.prim.symbolic.sizes import at_least_zero, is_symbolic
from cinn.tracer.core import promotion
from cinn.tracer.core.axes import as_shape
from cinn.tracer.core.following import follower
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.interfaces import Deferred, StandIn
from cinn.tracer.core.operands import as_operand, as_value, has_tracer, is_traced_scalar, wrap
from cinn.tracer.core.promotion import Operand, can_cast, convert
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import Raw, function, store_result, writable
from cinn.tracer.dispatch.methods import weakened


def in_order(value: Value, order: str | None, like: Any = None) -> Tracer:
    """A new array that lies in memory as `order` says, where "K" and "A" follow `like`."""
    if order not in (None, "C", "F", "K", "A"):
        raise ShapeError(f"`order` must be 'C', 'F', 'A' or 'K', not {order!r}.")
    tracer = Tracer(value)
    if value.ndim > 1 and order != "C":
        tracer.permuted = order == "F" or (type(like) is Tracer and like.permuted)
        if order == "F":
            tracer.storage.strides = tuple(math.prod(value.shape[:axis]) for axis in range(value.ndim))
    return tracer


@function("array", new=True)
def array(
    object: Raw, dtype: DType | None = None, *, copy: bool | None = True, order: str | None = "K", ndmin: int = 0
) -> Tracer:
    x = object.as_tracer() if issubclass(type(object), Deferred) else object
    if issubclass(type(x), StandIn) and hasattr(type(x), "__array__"):  # It may give an array that the object keeps.
        x = x.__array__()
    if type(x) is Tracer and not x.scalar and not copy and (dtype is None or dtype == x.dtype) and x.ndim >= ndmin:
        layout_ = x.layout_flags() if order in ("C", "F") else None
        if order not in ("C", "F") or (layout_ and layout_[order]):
            return x
        result = in_order(x.read(), order)
        result.storage.depend_on_layout_of(x.storage)
        if layout_ is None:
            result.storage.may_alias(x.storage)
        return result
    if copy is False:
        raise ShapeError("The array cannot be made without a copy.")
    value = as_value(x, dtype)
    result = in_order(layout.reshape(value, (1,) * (ndmin - value.ndim) + value.shape), order, x)
    foreign = not copy and not isinstance(x, Tracer | Value | list | tuple | int | float)
    if foreign and follower().is_from_outside(x) and _shows_its_memory(x, dtype):
        result.stand_for_foreign_memory()
    return result


def _shows_its_memory(x: Any, dtype: DType | None) -> bool:
    real = not issubclass(type(x), StandIn)
    return real and np.may_share_memory(np.asarray(x, dtype), np.asarray(x))


@function("asarray", "asanyarray", new=True)
def asarray(a: Raw, dtype: DType | None = None, order: str | None = None, *, copy: bool | None = None) -> Tracer:
    return array(a, dtype, copy=copy, order=order)


@function("ascontiguousarray", new=True)
def ascontiguousarray(a: Raw, dtype: DType | None = None) -> Tracer:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@function("asfortranarray", new=True)
def asfortranarray(a: Raw, dtype: DType | None = None) -> Tracer:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@function("copy", new=True)
def copy(a: Raw, order: str = "K") -> Tracer:
    return array(a, order=order)


@function("ndarray.copy")
def _copy_method(a: Raw, order: str = "C") -> Any:
    return wrap(a.read()) if is_traced_scalar(a) else array(a, order=order)


@function("ndarray.astype")
def _astype_method(x: Raw, dtype: DType, order: str = "K", casting: str = "unsafe", copy: bool = True) -> Any:
    if not can_cast(x.dtype, dtype, casting):
        raise DTypeError(f"Cannot cast from {x.dtype} to {dtype} by rule {casting!r}.")
    if is_traced_scalar(x):
        return cast(x.read(), dtype)
    return array(x, dtype, copy=copy or None, order=order)


@function("astype")
def astype(x: Raw, dtype: DType, *, copy: bool = True) -> Any:
    return _astype_method(x if type(x) is Tracer else wrap(as_value(x)), dtype, copy=copy)


@function("full", new=True)
def full(shape: Any, fill_value: Operand, dtype: DType | None = None, order: str = "C") -> Tracer:
    return in_order(layout.broadcast_to(convert(fill_value, dtype), as_shape(shape)), order)


@function("full_like", new=True)
def full_like(
    a: Raw, fill_value: Operand, dtype: DType | None = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Tracer:
    like = as_value(a)
    value = convert(fill_value, like.dtype if dtype is None else dtype)
    return in_order(layout.broadcast_to(value, like.shape if shape is None else as_shape(shape)), order, a)


def _filled_with(name: str, number: int) -> None:
    @function(name, new=True)
    def filled(shape: Any, dtype: DType | None = None, order: str = "C") -> Tracer:
        return full(shape, number, dtypes.float64 if dtype is None else dtype, order)

    @function(f"{name}_like", new=True)
    def like(a: Raw, dtype: DType | None = None, order: str = "K", subok: bool = True, shape: Any = None) -> Tracer:
        return full_like(a, number, dtype, order, subok, shape)


for _name, _number in (("zeros", 0), ("ones", 1), ("empty", 0)):
    _filled_with(_name, _number)


@function("arange", new=True)
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: DType | None = None) -> Value:
    if stop is None:
        start, stop = 0, start
    bounds = [0 if start is None else start, stop, 1 if step is None else step]
    if is_symbolic(*bounds[:2]) and all(isinstance(bound, int) for bound in bounds) and (pace := int(bounds[2])):
        count = (at_least_zero(bounds[1] - bounds[0] if pace > 0 else bounds[0] - bounds[1]) - 1) // abs(pace) + 1
        return convert(constants.iota((count,)) * pace + bounds[0], dtype)
    if not all(type(bound) is int for bound in bounds) or not bounds[2] or dtype not in {None, *dtypes.INTEGER}:
        return as_value(np.arange(*bounds, dtype=dtype))
    positions = constants.iota((len(range(*bounds)),)) * bounds[2]
    return convert(positions + bounds[0] if bounds[0] else positions, dtype)


@function("shape")
def shape(a: Value) -> Any:
    return a.shape


@function("ndim")
def ndim(a: Value) -> int:
    return a.ndim


@function("size")
def size(a: Value, axis: int | None = None) -> Any:
    return a.size if axis is None else a.shape[axis]


@function("isscalar")
def isscalar(element: Raw) -> bool:
    return element.scalar if type(element) is Tracer else np.isscalar(element)


@function("iscomplexobj")
def iscomplexobj(x: Value) -> bool:
    return x.dtype in dtypes.COMPLEX


@function("isrealobj")
def isrealobj(x: Value) -> bool:
    return x.dtype not in dtypes.COMPLEX


@function("result_type")
def result_type(*arrays_and_dtypes: Raw) -> DType:
    kinds = [
        promotion.kind_of(as_operand(x)) if has_tracer(x) or type(x) in (int, float, complex) else np.result_type(x)
        for x in arrays_and_dtypes
    ]
    return promotion.common_dtype(*kinds)


@function("ndarray.item")
def _item(a: Raw, *position: Any) -> Any:
    if position:
        return weakened(a.reshape(-1)[position[0]] if len(position) == 1 else a[position])
    if a.size != 1:
        raise ShapeError(f"Only an array of one element can be made a Python number, not {a!r}.")
    return weakened(a)


@function("ndarray.tolist")
def _tolist(a: Raw) -> Any:
    a = a.as_tracer() if issubclass(type(a), Deferred) else a
    if is_symbolic(*a.shape) and active_frame().trace.history and active_frame().has_other_way:
        raise ConcretizationError("The length of this list changes from call to call.")
    return [_tolist(row) for row in a] if a.ndim else weakened(a)


@function("ndarray.fill")
def _fill(a: Raw, value: Raw) -> None:
    a[...] = value


@function("copyto")
def copyto(dst: Raw, src: Operand, casting: str = "same_kind", where: Value | None = None) -> None:
    value = src if isinstance(src, Value) else convert(src, promotion.result_type(writable(dst).read(), src))
    store_result("copyto", dst, value, casting, None if where is None else cast(where, dtypes.bool_))


@function("ndarray.itemsize")
def _itemsize(a: Value) -> int:
    return a.dtype.itemsize


@function("ndarray.nbytes")
def _nbytes(a: Value) -> Any:
    return a.size * a.dtype.itemsize


@function("ndarray.block_until_ready", "ndarray.get")
def _itself(a: Raw) -> Any:
    return a
