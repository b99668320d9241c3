"""Carries a write to a view over to the view's base, as one update of just the elements that are written."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.core.graph import rebind
from cinn.prim.core.ir import Node, Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.elementwise import Elementwise, bitcast, complex_, imag, ne, quot, real, rem, select
from cinn.prim.ops.indexing import GATHER, SCATTER, gather, scatter
from cinn.prim.ops.literals import FULL, IOTA, refilled
from cinn.prim.ops.masked import MASKED_UPDATE, as_select
from cinn.prim.ops.reductions import kept_axes
from cinn.prim.symbolic.algebra import dense_strides
from cinn.prim.symbolic.sizes import is_empty, structural
from cinn.tracer.core.views import IndexMap


class _Window(NamedTuple):
    """Stores `values`, where `mask` holds, to a window of an array that is seen with `shape`."""

    shape: Shape
    values: Value
    mask: Value | None
    starts: Shape
    steps: tuple[int, ...]

    @staticmethod
    def whole(values: Value, mask: Value | None = None) -> _Window:
        return _Window(values.shape, values, mask, (0,) * values.ndim, (1,) * values.ndim)

    @property
    def is_whole(self) -> bool:
        return self.values.shape == self.shape and set(self.steps) <= {1}

    def applied(self, array: Value, exact: bool) -> Value:
        base = layout.reshape(array, self.shape)
        if self.mask is None:
            result = layout.update_slice(base, self.values, self.starts, self.steps)
        elif exact:
            result = MASKED_UPDATE.bind(base, self.values, self.mask, starts=self.starts, steps=self.steps)
        else:
            result = as_select(base, self.values, self.mask, self.starts, self.steps)
        return layout.reshape(result, array.shape)

    def places(self) -> tuple[list[Value], Value | None]:
        """For each of the values, its index along each axis and whether it is stored."""
        ranges = enumerate(zip(self.starts, self.steps))
        return [iota(self.values.shape, axis) * step + start for axis, (start, step) in ranges], self.mask

    def seen_with(self, shape: Shape) -> _Window | None:
        """The same stores as a window of the array reshaped, if they are one."""
        if self.is_whole:
            return _Window.whole(*self._reshaped(shape))
        if [size for size in shape if size != 1] != [size for size in self.shape if size != 1]:
            return None
        axes = (axis for size, *axis in zip(self.shape, self.starts, self.steps, self.values.shape) if size != 1)
        starts, steps, sizes = zip(*((0, 1, 1) if size == 1 else next(axes) for size in shape))
        return _Window(shape, *self._reshaped(sizes), starts, steps)

    def _reshaped(self, shape: Shape) -> tuple[Value, Value | None]:
        return layout.reshape(self.values, shape), None if self.mask is None else layout.reshape(self.mask, shape)


class _Scattered(NamedTuple):
    """Stores or combines `values` at `indices`, as `scatter` does."""

    shape: Shape
    values: Value
    indices: Sequence[Value]
    axes: tuple[int, ...]
    op: str | None

    def applied(self, array: Value, exact: bool) -> Value:
        result = scatter(layout.reshape(array, self.shape), self.values, self.indices, self.axes, self.op)
        return layout.reshape(result, array.shape)

    def places(self) -> tuple[list[Value], Value | None]:
        shape, rank = self.values.shape, self.indices[0].ndim
        given = {axis: layout.broadcast(index, shape, range(rank)) for axis, index in zip(self.axes, self.indices)}
        others = {axis: iota(shape, n) for n, axis in enumerate(kept_axes(len(self.shape), self.axes), rank)}
        inside = functools.reduce(operator.and_, ((x >= 0) & (x < self.shape[axis]) for axis, x in given.items()))
        return [(given | others)[axis] for axis in range(len(self.shape))], inside


_Patch = _Window | _Scattered


@structural
def written(base: Value, maps: Sequence[Any], old: Value, new: Value, where: Value | None, exact: bool) -> Value:
    """`base` once its view through `maps`, which held `old`, has been given `new` in the places `where`.

    With `exact`, the result is an update of no other elements than those in which `new` was updated from `old`.
    """
    if layout.before_reshapes(new) is layout.before_reshapes(old):  # An update of no elements gives this too.
        return base
    patch = _patch(old, new) if where is None else _Window.whole(new, where)
    steps = [step for each in maps for step in (each.nodes if type(each) is IndexMap else [each])]
    return base if is_empty(patch.values.shape) else _patched(base, steps, patch, exact)


def _patched(base: Value, path: Sequence[Any], patch: _Patch, exact: bool) -> Value:
    steps = list(path)
    while steps:
        if (lifted := _lifted(patch, base, steps)) is not None:
            patch = lifted
            steps.pop()
        elif exact:
            return _by_places(patch, base, steps)
        else:
            patch = _Window.whole(patch.applied(_read(base, steps), False))
    return patch.applied(base, exact)


def _patch(old: Value, new: Value) -> _Patch:
    node = layout.before_reshapes(new).node
    if node and node.inputs and layout.before_reshapes(node.inputs[0]) is layout.before_reshapes(old):
        if node.primitive is layout.UPDATE_SLICE:
            return _Window(node.inputs[0].shape, node.inputs[1], None, **node.params)
        if node.primitive is SCATTER:
            return _Scattered(node.inputs[0].shape, node.inputs[1], node.inputs[2:], **node.params)
    return _Window.whole(new)


def _read(array: Value, steps: Sequence[Any]) -> Value:
    """Each step is a node of an IndexMap, or another kind of map."""
    for step in steps:
        array = rebind(step, [array])[0] if type(step) is Node else step.read(array)
    return array


def _lifted(patch: _Patch, base: Value, steps: Sequence[Any]) -> _Patch | None:
    """The same stores as a patch of what the last step is a view of, if that is simple. A whole one always is."""
    step = steps[-1]
    if type(step) is Node and step.primitive is layout.RESHAPE:
        return patch
    if not isinstance(patch, _Window):
        return None
    if type(step) is not Node:
        if not patch.is_whole or patch.mask is not None:
            return None
        parent = _read(base, steps[:-1])
        return _patch(parent, step.write(parent, layout.reshape(patch.values, step.read(parent).shape)))
    if (window := patch.seen_with(step.outputs[0].shape)) is None:
        return None
    shape, values, mask, starts, paces = window
    if step.primitive is layout.SLICE:
        outer = list(zip(step.params["starts"], step.params["steps"]))
        starts = tuple(first + start * pace for (first, pace), start in zip(outer, starts))
        paces = tuple(a * b if size != 1 else 1 for (_, a), b, size in zip(outer, paces, values.shape))
        return _Window(step.inputs[0].shape, values, mask, starts, paces)
    if step.primitive is layout.TRANSPOSE:
        back = [step.params["axes"].index(axis) for axis in range(len(shape))]
        values, mask = layout.transpose(values, back), None if mask is None else layout.transpose(mask, back)
        return _Window(step.inputs[0].shape, values, mask, *(tuple(x[axis] for axis in back) for x in (starts, paces)))
    old = layout.slice_(_read(base, steps[:-1]), starts, values.shape, paces)
    return window._replace(
        values=complex_(values, imag(old)) if step.primitive is real else complex_(real(old), values)
    )


def _by_places(patch: _Patch, base: Value, steps: Sequence[Any]) -> Value:
    """Any patch, as a scatter to the places in `base` that the view shows."""
    if any(_read(base, steps[:count]).dtype != base.dtype for count in range(1, len(steps) + 1)):
        return _by_mask(patch, base, steps)
    places, stored = patch.places()
    shown = (layout.reshape(_read(iota(base.shape, axis), steps), patch.shape) for axis in range(base.ndim))
    indices = [_element(x, places, patch.values.shape) for x in shown]
    if not indices:
        indices = [full(patch.values.shape, 0, dtypes.int64)]
    if stored is not None:
        indices[0] = select(stored, indices[0], -1)
    op = patch.op if isinstance(patch, _Scattered) else None
    return _Scattered(base.shape or (1,), patch.values, indices, tuple(range(len(indices))), op).applied(base, True)


def _element(x: Value, index: Sequence[Value], shape: Shape) -> Value:
    """`x[index]` for indices of this `shape`. Where `x` is made from iotas, that is arithmetic and needs no memory."""
    node = x.node
    if node is None or not index:
        return gather(x, index, range(x.ndim)) if index else layout.broadcast_to(x, shape)
    primitive, params = node.primitive, node.params
    if primitive is IOTA:
        return index[params["axis"]]
    if primitive is FULL:
        return refilled(x, shape)  # type: ignore[return-value]
    if isinstance(primitive, Elementwise):
        return primitive.bind(*(_element(operand, index, shape) for operand in node.inputs), **params)
    if primitive is layout.SLICE:
        inner = [item * step + start for item, start, step in zip(index, params["starts"], params["steps"])]
    elif primitive is layout.TRANSPOSE:
        inner = [index[params["axes"].index(axis)] for axis in range(x.ndim)]
    elif primitive is layout.BROADCAST:
        inner = [index[axis] for axis in params["axes"]]
    elif primitive is layout.RESHAPE:
        inner = _regrouped(index, x.shape, node.inputs[0].shape, shape)
    elif primitive is GATHER:
        rank = node.inputs[1].ndim
        inner = list(index[rank:])
        for axis, picks in zip(params["axes"], node.inputs[1:]):
            inner.insert(axis, _element(picks, index[:rank], shape))
    else:
        return gather(x, index, range(x.ndim))
    return _element(node.inputs[0], inner, shape)


def _regrouped(index: Sequence[Value], old: Shape, new: Shape, shape: Shape) -> list[Value]:
    """The index of the same element once an array is reshaped from `old` to `new`."""
    zero = full(shape, 0, dtypes.int64)
    if [size for size in old if size != 1] == [size for size in new if size != 1]:
        rest = (item for item, size in zip(index, old) if size != 1)
        return [zero if size == 1 else next(rest) for size in new]
    flat = sum((item * stride for item, stride in zip(index, dense_strides(old))), zero)
    return [flat] if len(new) == 1 else [rem(quot(flat, stride), n) for stride, n in zip(dense_strides(new), new)]


def _by_mask(patch: _Patch, base: Value, steps: Sequence[Any]) -> Value:
    """For a view of another dtype. The elements of `base` that it stores to are found by storing ones to zeros."""
    marks = patch._replace(values=_all_ones(patch.values))
    if isinstance(marks, _Scattered):
        marks = marks._replace(op=None)
    touched = ne(_patched(full_like(base, 0), steps, marks, False), 0)
    return _Window.whole(_patched(base, steps, patch, False), touched).applied(base, True)


def _all_ones(x: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return complex_(*[_all_ones(real(x))] * 2)
    if x.dtype == dtypes.bool_:
        return full_like(x, True)
    return bitcast(full(x.shape, -1, np.dtype(f"i{x.dtype.itemsize}")), x.dtype)
