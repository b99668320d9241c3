"""Updates at indices: `x.at[key]`, `ufunc.at`, dynamic slices and reductions over segments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.elementwise import cast
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.literals import uniform_value
from cinn.prim.ops.reductions import identity, kept_axes
from cinn.prim.symbolic.sizes import Dim
from cinn.tracer.core.axes import as_axis, as_integer, as_shape
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import concrete
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import Operand, can_cast, convert, result_type
from cinn.tracer.dispatch import masks
from cinn.tracer.dispatch.entries import TABLE, Raw, function, writable
from cinn.tracer.dispatch.subscripts import basic_get, basic_set, expand_masks, fitted, parse_key
from cinn.tracer.numpy.basics.indexing import Places, as_mode, integers

# The primitive that a scatter combines with, by the name of the ufunc: for numbers, and for bools.
_COMBINERS = {
    **{"add": ("add", "or"), "multiply": ("mul", "and"), "maximum": ("maximum", "or"), "minimum": ("minimum", "and")},
    **{f"bitwise_{name}": (name, name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": (None, name) for name in ("and", "or", "xor")},
}


def combiner(ufunc_name: str, dtype: DType) -> str | None:
    for_numbers, for_bools = _COMBINERS.get(ufunc_name, (None, None))
    return for_bools if dtype == dtypes.bool_ else for_numbers


def _has_arrays(items: Sequence[Any], mode: str) -> bool:
    """Whether the key needs `Places`, as a plain int also does when it may be out of range."""
    return any(isinstance(item, Value) or (type(item) is int and mode != "raise") for item in items)


def _leading_mask(x: Value, items: Sequence[Any], update: Value) -> Value | None:
    """A key that is one mask, at the shape of `x`, if `update` is the same for all that it selects."""
    mask = items[0] if len(items) == 1 else None
    if isinstance(mask, Value) and mask.dtype == bool and 0 < mask.ndim <= x.ndim - update.ndim:
        return layout.broadcast(masks.fitted(mask, x, 0), x.shape, range(mask.ndim))
    return None


def updated(
    x: Value,
    key: Any,
    name: str | None,
    update: Value,
    mode: str = "raise",
    distinct: bool = False,
    from_end: bool = True,
) -> Value:
    """`x` with the ufunc `name` applied at `key`, once for each time that an element is named; None assigns."""

    def apply(old: Value) -> Value:
        new = fitted(update, old.shape)
        return new if name is None else cast(TABLE[name].on_values(old, new), x.dtype)  # type: ignore[attr-defined]

    items = parse_key(key)
    if not _has_arrays(items, mode):
        return basic_set(x, items, apply(basic_get(x, items)))
    if (mask := _leading_mask(x, items, update)) is not None:
        return e.select(mask, apply(x), x)
    places = Places(x.shape, expand_masks(x, items), mode, from_end)
    if name is None:
        return places.write(x, update, distinct=distinct)
    if update.dtype == x.dtype and name in ("add", "subtract") and x.dtype != dtypes.bool_:
        return places.write(x, update if name == "add" else -update, "add")
    if distinct or places.distinct:
        return places.write(x, apply(places.read(x)), distinct=True)
    if update.dtype == x.dtype and (op := combiner(name, x.dtype)):
        return places.write(x, update, op)
    raise UnsupportedError(f"`{name}.at` on {x.dtype} with {update.dtype} is not supported at indices that may repeat.")


@function("ufunc.at")
def _ufunc_at(ufunc: Raw, a: Raw, indices: Raw, b: Operand | None = None) -> None:
    selected = isinstance(indices, tuple) and masks.Selection in map(type, indices)
    if selected and masks.HANDLERS["ufunc.at"]("ufunc.at", ufunc, a, indices, b) is not NotImplemented:
        return
    combine_at(ufunc, a, indices, b, "raise")


def combine_at(ufunc: Any, a: Any, indices: Any, b: Operand | None, mode: str) -> None:
    target = writable(a)
    x, name = target.read(), ufunc.ufunc.__name__
    if (b is None) != (ufunc.ufunc.nin == 1):
        raise ShapeError(f"`{name}.at` takes {ufunc.ufunc.nin - 1} operands after the indices.")
    if b is None:
        target.write(_applied(x, indices, ufunc.on_values, "raise", once=False))
        return
    dtype = result_type(x, b)
    narrows = dtype in dtypes.INEXACT and name in ("add", "subtract") and can_cast(dtype, x.dtype, "same_kind")
    wraps = {dtype, x.dtype} <= dtypes.INTEGER and name in ("add", "subtract", "multiply")
    update = convert(b, x.dtype if narrows or wraps else dtype)
    if (mask := _leading_mask(x, parse_key(indices), update)) is not None:
        target.write(updated(x, ..., ufunc.name, update), mask)
    else:
        target.write(updated(x, indices, ufunc.name, update, mode))


def _applied(x: Value, key: Any, apply: Callable[[Value], Value], mode: str, once: bool) -> Value:
    items = parse_key(key)
    if not _has_arrays(items, mode):
        return basic_set(x, items, cast(apply(basic_get(x, items)), x.dtype))
    places = Places(x.shape, expand_masks(x, items), mode)
    if not (once or places.distinct):
        raise UnsupportedError("A function of one argument cannot be applied at indices that may repeat.")
    return places.write(x, cast(apply(places.read(x)), x.dtype), distinct=True)


@function("at.get", new=True)
def _get(
    x: Value,
    key: Raw,
    *,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: str | None = None,
    fill_value: Operand | None = None,
    wrap_negative_indices: bool = True,
) -> Value:
    items, mode = parse_key(key), as_mode("fill" if mode is None and fill_value is not None else mode)
    if not _has_arrays(items, mode):
        return basic_get(x, items)
    return Places(x.shape, expand_masks(x, items), mode, wrap_negative_indices).read(x, fill_value)


@function("at.apply", new=True)
def _apply(
    x: Value, key: Raw, func: Raw, *, indices_are_sorted: bool = False, unique_indices: bool = False, mode: Any = None
) -> Value:
    call = followed(func)
    return _applied(x, key, lambda old: as_value(call(wrap(old))), as_mode(mode), unique_indices)


def _method(method: str, name: str | None) -> None:
    @function(f"at.{method}", new=True)
    def update(
        x: Value,
        key: Raw,
        values: Operand,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: str | None = None,
        wrap_negative_indices: bool = True,
    ) -> Value:
        options = as_mode(mode), bool(unique_indices), bool(wrap_negative_indices)
        dtype = result_type(x, values)
        if name is None or can_cast(dtype, x.dtype, "same_kind"):
            dtype = x.dtype
        wide, given = cast(x, dtype), convert(values, dtype)
        if name in ("divide", "power"):  # Repeats multiply the divisors or the exponents, as in JAX.
            factors = updated(full_like(wide, 1), key, "multiply", given, *options)
            return TABLE[name].on_values(wide, factors)  # type: ignore[attr-defined]
        return cast(updated(wide, key, name, given, *options), x.dtype)


_METHODS = {"set": None, "mul": "multiply", "min": "minimum", "max": "maximum"}
_METHODS |= {name: name for name in ("add", "subtract", "multiply", "divide", "power")}
for _pair in _METHODS.items():
    _method(*_pair)


class At:
    """`at(x)[key].set(values)` gives a copy of `x` that differs at `key`.

    The other methods are get, add, subtract, multiply, divide, power, min, max and apply.
    """

    def __init__(self, x: Any) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> _AtKey:
        return _AtKey(self._x, key)


class _AtKey:
    def __init__(self, x: Any, key: Any) -> None:
        self._operands = x, key

    def __getattr__(self, name: str) -> Any:
        if f"at.{name}" not in TABLE:
            raise AttributeError(f"`.at[...]` has no method {name!r}.")
        return functools.partial(TABLE[f"at.{name}"], *self._operands)


@function("ndarray.at")
def _at(x: Raw) -> At:
    return At(x)


def _window(
    x: Value, starts: Sequence[Value], sizes: Sequence[Dim], from_end: Any
) -> tuple[list[Dim], list[int], list[Value]]:
    """Where a window lies once it is moved inside `x`: known starts, the axes with unknown ones, and their indices."""
    if not len(starts) == len(sizes) == x.ndim or any(size > whole for size, whole in zip(sizes, x.shape)):
        raise ShapeError(f"A window of shape {tuple(sizes)} with {len(starts)} start indices does not fit in {x.type}.")
    if any(start.shape or start.dtype not in dtypes.INTEGER for start in starts):
        raise DTypeError(f"Start indices must be integer scalars, not {', '.join(str(s.type) for s in starts)}.")
    wraps = from_end if isinstance(from_end, Sequence) else [from_end] * x.ndim
    fixed, moving = [0] * x.ndim, {}
    for axis, (start, size, whole) in enumerate(zip(starts, sizes, x.shape)):
        if size != whole:
            start = cast(e.minimum(start, 2**62) if start.dtype == dtypes.uint64 else start, dtypes.int64)
            start = e.select(start < 0, start + whole, start) if wraps[axis] else start
            start = e.minimum(e.maximum(start, 0), whole - size)
            if (known := uniform_value(start)) is not None:
                fixed[axis] = int(known)
            else:
                moving[axis] = start
    shape = tuple(sizes[axis] for axis in moving)
    return fixed, list(moving), [iota(shape, n) + start for n, start in enumerate(moving.values())]


def _start_list(start_indices: Any) -> list[Value]:
    if isinstance(start_indices, list | tuple):
        return [as_value(start) for start in start_indices]
    starts = as_value(start_indices)
    if starts.ndim != 1:
        raise ShapeError(f"Start indices must be a sequence of scalars or a vector, not {starts.type}.")
    return [basic_get(starts, [n]) for n in range(starts.shape[0])]


@function("lax.dynamic_slice", new=True)
def dynamic_slice(operand: Value, start_indices: Raw, slice_sizes: Any, *, allow_negative_indices: Any = True) -> Value:
    """The window of `slice_sizes` at `start_indices`, which are moved as far as it takes to make it fit."""
    sizes = as_shape(slice_sizes)
    fixed, axes, indices = _window(operand, _start_list(start_indices), sizes, allow_negative_indices)
    x = layout.slice_(operand, fixed, [operand.shape[n] if n in axes else size for n, size in enumerate(sizes)])
    if not axes:
        return x
    order = [*axes, *kept_axes(x.ndim, axes)]
    return layout.transpose(gather(x, indices, axes), [order.index(axis) for axis in range(x.ndim)])


@function("lax.dynamic_update_slice", new=True)
def dynamic_update_slice(
    operand: Value, update: Operand, start_indices: Raw, *, allow_negative_indices: Any = True
) -> Value:
    """`operand` with `update` written at `start_indices`, which are moved as far as it takes to make it fit."""
    if isinstance(update, Value) and update.dtype != operand.dtype:
        raise DTypeError(f"The update {update.type} must have the dtype of the array {operand.type}.")
    update = convert(update, operand.dtype)
    fixed, moving, indices = _window(operand, _start_list(start_indices), update.shape, allow_negative_indices)
    if not moving:
        return layout.update_slice(operand, update, fixed)
    axes = [axis for axis in range(operand.ndim) if update.shape[axis] != operand.shape[axis]]
    shape = tuple(update.shape[axis] for axis in axes)
    spread = {axis: layout.broadcast(x, shape, map(axes.index, moving)) for axis, x in zip(moving, indices)}  # type: ignore[arg-type]
    indices = [spread[axis] if axis in spread else iota(shape, n) + fixed[axis] for n, axis in enumerate(axes)]
    return scatter(operand, layout.transpose(update, (*axes, *kept_axes(update.ndim, axes))), indices, axes)


def _only_at(x: Value, axis: int, start: Value) -> list[Value]:
    return [start if n == axis else full((), 0, dtypes.int64) for n in range(x.ndim)]


@function("lax.dynamic_slice_in_dim", new=True)
def dynamic_slice_in_dim(
    operand: Value, start_index: Value, slice_size: int, axis: int = 0, *, allow_negative_indices: bool = True
) -> Value:
    axis = as_axis(axis, operand.ndim)
    sizes, starts = layout.with_size(operand.shape, axis, slice_size), _only_at(operand, axis, start_index)
    return dynamic_slice(operand, starts, sizes, allow_negative_indices=allow_negative_indices)


@function("lax.dynamic_index_in_dim", new=True)
def dynamic_index_in_dim(
    operand: Value, index: Value, axis: int = 0, keepdims: bool = True, *, allow_negative_indices: bool = True
) -> Value:
    axis = as_axis(axis, operand.ndim)
    result = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return result if keepdims else layout.reshape(result, (*result.shape[:axis], *result.shape[axis + 1 :]))


@function("lax.dynamic_update_slice_in_dim", new=True)
def dynamic_update_slice_in_dim(
    operand: Value, update: Value, start_index: Value, axis: int, *, allow_negative_indices: bool = True
) -> Value:
    starts = _only_at(operand, as_axis(axis, operand.ndim), start_index)
    return dynamic_update_slice(operand, update, starts, allow_negative_indices=allow_negative_indices)


@function("lax.dynamic_update_index_in_dim", new=True)
def dynamic_update_index_in_dim(
    operand: Value, update: Operand, index: Value, axis: int, *, allow_negative_indices: bool = True
) -> Value:
    axis, update = as_axis(axis, operand.ndim), update if isinstance(update, Value) else convert(update, operand.dtype)
    if update.ndim == operand.ndim - 1:
        update = layout.reshape(update, (*update.shape[:axis], 1, *update.shape[axis:]))
    return dynamic_update_slice_in_dim(operand, update, index, axis, allow_negative_indices=allow_negative_indices)


def _over_segments(name: str, ufunc_name: str) -> None:
    @function(f"ops.segment_{name}", new=True)
    def over_segments(
        data: Value,
        segment_ids: Raw,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: str | None = None,
    ) -> Value:
        """Combines the rows of `data` that have the same id. Rows whose id is out of range are left out."""
        ids = integers(segment_ids)
        if num_segments is None:
            found = concrete(ids, f"`segment_{name}` without `num_segments`", "Pass `num_segments`.")
            num_segments = int(found.max(initial=-1)) + 1
        if data.shape[: ids.ndim] != ids.shape:
            raise ShapeError(f"The ids {ids.type} must match the leading axes of the data {data.type}.")
        shape = as_shape((as_integer(num_segments, "`num_segments`"), *data.shape[ids.ndim :]))
        start = full(shape, identity(combiner(ufunc_name, data.dtype) or "", data.dtype), data.dtype)
        return updated(start, ids, ufunc_name, data, as_mode(mode or "drop"), bool(unique_indices), from_end=False)


for _name, _ufunc_name in {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}.items():
    _over_segments(_name, _ufunc_name)
