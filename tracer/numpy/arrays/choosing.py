"""Choosing among arrays, writing by mask or position, and arithmetic on indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.prim.symbolic.algebra import dense_strides
from cinn.prim.symbolic.sizes import distinct, least
from cinn.tracer.core.axes import as_shape
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import Operand, promote
from cinn.tracer.dispatch.entries import TABLE, Raw, function, writable
from cinn.tracer.numpy.arrays.resizing import resize
from cinn.tracer.numpy.arrays.searching import nonzero, unravelled
from cinn.tracer.numpy.basics.cumulative import cumsum
from cinn.tracer.numpy.basics.elementwise import remainder
from cinn.tracer.numpy.basics.indexing import picked
from cinn.tracer.numpy.basics.known import require
from cinn.tracer.numpy.basics.ranges import along
from cinn.tracer.numpy.basics.shapes import ravel


@function("select", new=True)
def select_(condlist: Sequence[Value], choicelist: Sequence[Operand], default: Operand = 0) -> Value:
    if len(condlist) != len(choicelist) or not condlist:
        raise ShapeError("`select` needs as many choices as conditions, and at least one.")
    if any(condition.dtype != dtypes.bool_ for condition in condlist):
        raise DTypeError("The conditions of `select` must be boolean.")
    *choices, result = promote(*choicelist, default)
    for condition, choice in zip(condlist[::-1], choices[::-1]):
        result = select(condition, choice, result)
    return result


def _integers(x: Value, name: str) -> Value:
    if x.dtype not in dtypes.BITS and x.size:
        raise DTypeError(f"The indices of `{name}` must be integers, not {x.dtype}.")
    return cast(x, dtypes.int64)


def _in_range(x: Value, size: int, mode: str, name: str) -> Value:
    x = _integers(x, name)
    if mode == "wrap":
        return remainder(x, size)
    if mode == "clip":
        return e.minimum(e.maximum(x, 0), size - 1)
    if mode != "raise":
        raise ShapeError(f"The mode of `{name}` must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    require((x >= 0) & (x < size), f"An index given to `{name}` is not between 0 and {size - 1}.")
    return x


@function("choose")
def choose(a: Value, choices: Sequence[Operand], out: None = None, mode: str = "raise") -> Value:
    if not choices:
        raise ShapeError("`choose` needs at least one choice.")
    numbers = _in_range(a, len(choices), mode, "choose")
    first, *others = promote(*choices)
    result = layout.broadcast_to(first, layout.broadcast_shapes(a.shape, first.shape))
    for number, choice in enumerate(others, 1):
        result = select(eq(numbers, number), choice, result)
    return result


def _written(array: Any, value: Value, where: Value, inplace: bool) -> Value | None:
    """NumPy's functions write in place. JAX's have `inplace=False`, and give the new array."""
    if not inplace:
        return select(where, value, as_value(array))
    writable(array).write(value, where)
    return None


@function("fill_diagonal")
def fill_diagonal(a: Raw, val: Raw, wrap: bool = False, *, inplace: bool = True) -> Value | None:
    x = as_value(a)
    if x.ndim < 2 or (x.ndim > 2 and len(distinct(x.shape)) > 1):
        raise ShapeError(f"`fill_diagonal` needs a matrix, or more axes of one size, not {x.type}.")
    values, rows, columns = ravel(as_value(val, x.dtype)), iota(x.shape), x.shape[1]
    if not values.size or not x.size:
        return None if inplace else x
    if inplace and writable(a).storage.is_callers:  # A mask would cost as much as the whole array.
        step = sum(dense_strides(x.shape))
        count = (x.size + step - 1) // step if wrap else least(*x.shape[:2])
        a.write(layout.reshape(layout.update_slice(ravel(x), resize(values, count), [0], [step]), x.shape))
        return None
    if wrap and x.shape[0] > columns:  # After each square comes a row with no diagonal element.
        numbers = iota(x.shape[:1])
        numbers, rows = numbers - e.quot(numbers, columns + 1), e.rem(rows, columns + 1)
        line = picked(values, e.rem(numbers, values.size), 0)
    else:
        line = resize(values, x.shape[0])
    on_diagonal = functools.reduce(e.and_, (eq(iota(x.shape, axis), rows) for axis in range(1, x.ndim)))
    return _written(a, layout.broadcast_to(along(line, 0, x.ndim), x.shape), on_diagonal, inplace)


def _mask_for(x: Value, mask: Value, name: str) -> Value:
    if mask.size != x.size:
        raise ShapeError(f"The mask {mask.type} of `{name}` does not have the size of {x.type}.")
    return layout.reshape(ne(mask, 0), x.shape)


@function("putmask")
def putmask(a: Raw, mask: Value, values: Raw) -> None:
    x = as_value(a)
    new, chosen = as_value(values, x.dtype), _mask_for(x, mask, "putmask")
    if new.size:
        writable(a).write(resize(new, x.shape), chosen)


@function("place")
def place(arr: Raw, mask: Value, vals: Raw, *, inplace: bool = True) -> Value | None:
    x = as_value(arr)
    values, chosen = ravel(as_value(vals, x.dtype)), _mask_for(x, mask, "place")
    if not values.size:
        require(~chosen, "`place` has no values to insert.")
        return None if inplace else x
    if values.size > 1:
        ranks = cumsum(cast(ravel(chosen), dtypes.int64)) - 1
        values = layout.reshape(picked(values, remainder(ranks, values.size), 0), x.shape)
    return _written(arr, layout.reshape(layout.broadcast_to(values, x.shape or (1,)), x.shape), chosen, inplace)


@function("ix_")
def ix_(*args: Raw) -> tuple[Any, ...]:
    grids = []
    for axis, given in enumerate(args):
        x = as_value(given)
        if x.ndim != 1:
            raise ShapeError(f"`ix_` needs vectors, not {x.type}.")
        if not x.size:
            given = wrap(full((0,), 0, dtypes.int64))
        elif x.dtype == dtypes.bool_:
            given = wrap(as_value(nonzero(x)[0]))
        grids.append(TABLE["reshape"](given, layout.with_size((1,) * len(args), axis, TABLE["size"](given))))
    return tuple(grids)


def _check_order(order: str) -> None:
    if order not in ("C", "F"):
        raise ShapeError(f"`order` must be 'C' or 'F', not {order!r}.")


@function("ravel_multi_index")
def ravel_multi_index(multi_index: Sequence[Value], dims: Any, mode: Any = "raise", order: str = "C") -> Value:
    shape = as_shape(dims)
    modes = [mode] * len(shape) if isinstance(mode, str) else list(mode)
    if not len(multi_index) == len(modes) == len(shape):
        raise ShapeError(f"The shape {shape} needs {len(shape)} arrays of indices, and one mode or as many.")
    _check_order(order)
    flat = full((), 0, dtypes.int64)
    for places, size, how in list(zip(multi_index, shape, modes))[:: 1 if order == "C" else -1]:
        flat = flat * size + _in_range(places, size, how, "ravel_multi_index")
    return flat


@function("unravel_index")
def unravel_index(indices: Value, shape: Any, order: str = "C") -> tuple[Value, ...]:
    _check_order(order)
    sizes, step = as_shape(shape), 1 if order == "C" else -1
    return unravelled(_in_range(indices, math.prod(sizes), "raise", "unravel_index"), sizes[::step])[::step]


@function("mask_indices")
def mask_indices(n: int, mask_func: Raw, k: int = 0) -> tuple[Value, ...]:
    return nonzero(as_value(mask_func(TABLE["ones"]((n, n), np.int64), k)))
