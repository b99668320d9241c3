"""The rules of JAX's gathers, scatters and dynamic slices, which all take windows at places known only at run time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.control.bodies import closed
from cinn.prim.control.loop import scan
from cinn.prim.core.ir import ArrayType, Shape, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast, eq, select
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.literals import uniform_value
from cinn.prim.ops.reductions import kept_axes
from cinn.prim.routines.sliding import on_elements
from cinn.tracer.jaxpr import arithmetic
from cinn.tracer.jaxpr.moving import moving
from cinn.tracer.jaxpr.table import Equation, rule
from cinn.tracer.jaxpr.types import host_array, key_shape

_COMBINED = {"scatter-add": "add", "scatter-sub": "add", "scatter-mul": "mul", "scatter-min": "minimum"}
_COMBINED |= {"scatter-max": "maximum"}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


class _Windows:
    """Windows of `sizes` in an array of `shape`, one for each element of `batch`. `starts` has some axes' starts.

    Their elements are laid out as `batch` and then `sizes`. A window that sticks out is moved inside.
    """

    def __init__(self, shape: Shape, sizes: Shape, batch: Shape, starts: Mapping[int, Value]) -> None:
        self.shape, self.sizes, self.batch = shape, sizes, batch
        self.given = {axis: _as_index(start) for axis, start in starts.items()}
        self.starts = {n: e.minimum(e.maximum(x, 0), shape[n] - sizes[n]) for n, x in self.given.items()}

    @property
    def fits(self) -> Value:
        """For each window, whether it lay inside."""
        each = (eq(self.given[axis], start) for axis, start in self.starts.items())
        return functools.reduce(operator.and_, each, full(self.batch, True, dtypes.bool_))

    def _known(self, axis: int) -> int | None:
        if axis not in self.starts or self.sizes[axis] == self.shape[axis]:
            return 0
        number = uniform_value(self.starts[axis])
        return None if number is None else int(number)

    def _indices(self, axes: Sequence[int]) -> tuple[list[Value], list[int]]:
        """For these axes. The order is that in which the primitives hold the other axes of a window."""
        wide = [axis for axis in axes if self.sizes[axis] != 1]
        shape, rank = (*self.batch, *(self.sizes[axis] for axis in wide)), len(self.batch)
        indices = []
        for axis in axes:
            start = layout.broadcast(self.starts.get(axis, full(self.batch, 0, dtypes.int64)), shape, range(rank))
            indices.append(start + iota(shape, rank + wide.index(axis)) if axis in wide else start)
        return indices, [*wide, *kept_axes(len(self.shape), axes)]

    def read(self, x: Value) -> Value:
        whole, rank = (*self.batch, *self.sizes), len(self.batch)
        if 0 in whole or 0 in x.shape:
            return full(whole, 0, x.dtype)
        known = list(map(self._known, range(x.ndim)))
        sizes = [size if start is not None else length for start, size, length in zip(known, self.sizes, x.shape)]
        x = layout.slice_(x, [start or 0 for start in known], sizes)
        axes = [axis for axis, start in enumerate(known) if start is None]
        if not axes:
            return layout.broadcast(x, whole, range(rank, len(whole)))
        indices, order = self._indices(axes)
        back = [*range(rank), *(rank + order.index(axis) for axis in sorted(order))]
        return layout.reshape(layout.transpose(gather(x, indices, axes), back), whole)

    def write(self, x: Value, updates: Value, op: str | None = None, drops: bool = False) -> Value:
        """If it `drops`, a window that sticks out is not written."""
        if 0 in updates.shape or 0 in x.shape:
            return x
        known: list[Any] = list(map(self._known, range(x.ndim)))
        fits, rank = self.fits if drops else full(self.batch, True, dtypes.bool_), len(self.batch)
        if None not in known and math.prod(self.batch) == 1 and op is None and uniform_value(fits):
            return layout.update_slice(x, layout.reshape(updates, self.sizes), known)
        axes = [axis for axis in range(x.ndim) if self.sizes[axis] != x.shape[axis]] or [0]
        indices, order = self._indices(axes)
        indices[0] = select(layout.broadcast(fits, indices[0].shape, range(rank)), indices[0], -1)
        updates = layout.reshape(updates, (*self.batch, *(self.sizes[axis] for axis in sorted(order))))
        updates = layout.transpose(updates, [*range(rank), *(rank + sorted(order).index(axis) for axis in order)])
        return scatter(x, updates, indices, axes, op)


def _as_index(x: Value) -> Value:
    return cast(e.minimum(x, 2**62) if x.dtype == dtypes.uint64 else x, dtypes.int64)


def _described(x: Value, indices: Value, numbers: Any, sizes: Shape) -> _Windows:
    """From XLA's dimension numbers, which gathers and scatters list in the same order."""
    _, _, mapped, batched, partners = numbers
    batch, last = indices.shape[:-1], indices.ndim - 1
    starts = {int(axis): layout.reshape(layout.slice_axis(indices, last, n, 1), batch) for n, axis in enumerate(mapped)}
    starts |= {int(axis): iota(batch, int(partner)) for axis, partner in zip(batched, partners)}
    return _Windows(x.shape, tuple(map(int, sizes)), batch, starts)


def _order(rank: int, offsets: Sequence[int]) -> list[int]:
    """The axes of a gather's result or a scatter's updates: those of the batch, and then those of a window."""
    return [*kept_axes(rank, offsets), *map(int, offsets)]


@moving("dynamic_slice")
def _dynamic_slice(q: Equation, x: Value, *starts: Value) -> Value:
    return _Windows(x.shape, q.shape, (), dict(enumerate(starts))).read(x)


@moving("dynamic_update_slice")
def _dynamic_update_slice(q: Equation, x: Value, update: Value, *starts: Value) -> Value:
    return _Windows(x.shape, update.shape, (), dict(enumerate(starts))).write(x, update)


@moving("gather")
def _gather(q: Equation, x: Value, indices: Value) -> Value:
    numbers = q.params["dimension_numbers"]
    windows = _described(x, indices, numbers, q.params["slice_sizes"])
    picked = windows.read(x)
    if q.params["mode"].name == "FILL_OR_DROP":
        fill = 0 if key_shape(q.eqn.invars[0].aval) else q.params["fill_value"]
        fits = layout.broadcast(windows.fits, picked.shape, range(indices.ndim - 1))
        picked = select(fits, picked, full((), host_array(fill, ArrayType((), x.dtype))[()], x.dtype))
    order = _order(len(q.shape), numbers[0])
    picked = layout.reshape(picked, [q.shape[axis] for axis in order])
    return layout.transpose(picked, [order.index(axis) for axis in range(len(order))])


@moving("scatter")
@rule(*_COMBINED)
def _scatter(q: Equation, x: Value, indices: Value, updates: Value) -> Value:
    name, numbers = q.eqn.primitive.name, q.params["dimension_numbers"]
    offsets, inserted, _, batched, _ = numbers
    extents = dict(zip(kept_axes(x.ndim, (*inserted, *batched)), (updates.shape[axis] for axis in offsets)))
    sizes, base = tuple(extents.get(axis, 1) for axis in range(x.ndim)) or (1,), layout.reshape(x, x.shape or (1,))
    windows, drops = _described(base, indices, numbers, sizes), q.params["mode"].name != "CLIP"
    updates = layout.reshape(layout.transpose(updates, _order(updates.ndim, offsets)), (*windows.batch, *sizes))
    op = _COMBINED.get(name)
    op = _ON_BOOLS[op] if op and x.dtype == dtypes.bool_ else op
    if (op and x.dtype not in e.ELEMENTWISE[op].accepts) or (not op and q.params["update_jaxpr"] is not None):
        return layout.reshape(_one_at_a_time(q, windows, base, updates, drops), x.shape)
    return layout.reshape(windows.write(base, -updates if name == "scatter-sub" else updates, op, drops), x.shape)


def _one_at_a_time(q: Equation, windows: _Windows, x: Value, updates: Value, drops: bool) -> Value:
    """For a function of the user's, as in `x.at[i].apply(f)`, which sees what earlier windows have written."""

    def on_scalars(old: Value, new: Value) -> list[Value]:
        if q.eqn.primitive.name != "scatter":
            return [(arithmetic.maximum if q.eqn.primitive.name == "scatter-max" else arithmetic.minimum)(old, new)]
        return q.reading.run(q.params["update_jaxpr"], [old, new], q.params["update_consts"])

    combine, count = on_elements(*closed(on_scalars, [ArrayType((), x.dtype)] * 2)), math.prod(windows.batch)

    def step(state: list[Value], rows: list[Value]) -> list[Value]:
        one = _Windows(x.shape, windows.sizes, (), dict(zip(windows.given, rows[1:])))
        return [one.write(state[0], combine([one.read(state[0])], rows[:1])[0], None, drops)]

    starts = (layout.reshape(start, (count,)) for start in windows.given.values())
    return scan(step, [x], [layout.reshape(updates, (count, *windows.sizes)), *starts], count)[0]
