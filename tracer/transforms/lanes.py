"""The named axes of `vmap`, and the collectives of `cinn.lax` over them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import CinnError, ShapeError
from cinn.prim.control.lanes import ACROSS
from cinn.prim.core.ir import Value
from cinn.prim.ops.constants import constant
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.layout import broadcast, move_axis, reshape
from cinn.prim.ops.reductions import reduce
from cinn.prim.symbolic.sizes import Dim
from cinn.tracer.core import pytrees
from cinn.tracer.core.axes import as_axis
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, static, wrap


class UnboundAxisError(CinnError, NameError):
    """No `vmap` around a collective has the name that it was given."""


class _Axis(NamedTuple):
    name: Hashable
    lane: Value
    size: Dim

    def across(self, x: Value, stacked: bool) -> Value:
        return ACROSS.bind(x, self.lane, count=self.size, stacked=stacked)


_axes: ContextVar[tuple[_Axis, ...]] = ContextVar("named_axes", default=())  # innermost first


@contextmanager
def naming(name: Hashable, lane: Value, size: Dim) -> Iterator[None]:
    token = _axes.set((_Axis(name, lane, size), *_axes.get()))
    try:
        yield
    finally:
        _axes.reset(token)


def _axis(name: Hashable) -> _Axis:
    for axis in _axes.get():
        if axis.name == name:
            return axis
    raise UnboundAxisError(f"No axis is named {name!r} here.", advice=f"Give `vmap` the axis_name={name!r}.")


def _each_axis(names: Any) -> list[_Axis]:
    return list(map(_axis, names if isinstance(names, tuple | list) else [names]))


def _reduced(x: Any, axis_name: Any, step: Callable[[Value, _Axis], Value]) -> Any:
    axes = _each_axis(axis_name)
    return pytrees.tree_map(lambda leaf: wrap(functools.reduce(step, axes, as_value(leaf))), x)


@located
def axis_size(axis_name: Any) -> Any:
    """The number of lanes."""
    return math.prod(axis.size for axis in _each_axis(axis_name))


@located
def axis_index(axis_name: Any) -> Any:
    """This lane's number, as an int32."""
    first, *rest = _each_axis(axis_name)
    return wrap(cast(functools.reduce(lambda n, axis: n * axis.size + axis.lane, rest, first.lane), dtypes.int32))


@located
def psum(x: Any, axis_name: Any) -> Any:
    """The sum of the tree `x` over the lanes of the `vmap` with this name, or of several. Bools are counted."""

    def step(value: Value, axis: _Axis) -> Value:
        return axis.across(cast(value, dtypes.int32) if value.dtype == dtypes.bool_ else value, False)

    size = axis_size(axis_name)
    return pytrees.tree_map(lambda y: y * size if type(y) in (int, float) else _reduced(y, axis_name, step), x)


@located
def pmean(x: Any, axis_name: Any) -> Any:
    """The mean of the tree `x` over the lanes."""
    return pytrees.tree_map(lambda total: total / axis_size(axis_name), psum(x, axis_name))


@located
def pmax(x: Any, axis_name: Any) -> Any:
    """The maximum of the tree `x` over the lanes."""
    return _reduced(x, axis_name, lambda value, axis: reduce("maximum", axis.across(value, True), [0]))


@located
def pmin(x: Any, axis_name: Any) -> Any:
    """The minimum of the tree `x` over the lanes."""
    return _reduced(x, axis_name, lambda value, axis: reduce("minimum", axis.across(value, True), [0]))


@located
def all_gather(x: Any, axis_name: Hashable, *, axis: int = 0, tiled: bool = False) -> Any:
    """The arrays of all lanes, stacked along `axis`, or with `tiled` concatenated along it."""
    named = _axis(axis_name)

    def gathered(leaf: Any) -> Any:
        stack = named.across(as_value(leaf), True)
        place = as_axis(static(axis), stack.ndim - bool(tiled))
        stack = move_axis(stack, 0, place)
        if tiled:
            stack = reshape(
                stack, (*stack.shape[:place], math.prod(stack.shape[place : place + 2]), *stack.shape[place + 2 :])
            )
        return wrap(stack)

    return pytrees.tree_map(gathered, x)


@located
def ppermute(x: Any, axis_name: Hashable, perm: Sequence[tuple[int, int]]) -> Any:
    """Sends `x` along each pair `(source, destination)` of lanes. A lane that receives nothing gets zeros."""
    named, pairs = _axis(axis_name), np.array(static(list(perm)), np.int64).reshape(-1, 2)
    if any(len(set(ends)) < len(pairs) for ends in pairs.T) or ((pairs < 0) | (pairs >= int(named.size))).any():
        raise ShapeError(f"The sources and the destinations in `perm` must be distinct lanes out of {named.size}.")
    sources, receives = np.zeros(named.size, np.int64), np.zeros(named.size, bool)
    sources[pairs[:, 1]], receives[pairs[:, 1]] = pairs[:, 0], True
    source, received = (gather(constant(table, table.dtype), [named.lane], [0]) for table in (sources, receives))

    def sent(leaf: Any) -> Any:
        value = gather(named.across(as_value(leaf), True), [source], [0])
        return wrap(select(broadcast(received, value.shape, []), value, 0))

    return pytrees.tree_map(sent, x)
