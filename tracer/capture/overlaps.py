"""Arrays from outside that share memory, as views of one input: the stretch of memory that holds them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from cinn.prim.base import dtypes
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.symbolic.algebra import dense_strides
from cinn.tracer.core.views import Strides


class Span(NamedTuple):
    start: int  # an address
    length: int  # in elements


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def placement(array: np.ndarray) -> tuple[Any, ...]:
    return address(array), array.shape, array.strides, array.dtype


def overlaps_itself(array: Any) -> bool:
    """Whether two of its elements may be one, as in a writable broadcast."""
    reach = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape) if size > 1):
        if stride < reach:
            return bool(array.size)
        reach += stride * (size - 1)
    return False


def spans_for(arrays: Sequence[Any], pair: Sequence[Any]) -> dict[tuple[Any, ...], Span]:
    """The span of `pair` and of all else that reaches into it, by placement. Empty if they cannot have one."""
    if not all(type(x) is np.ndarray for x in pair):
        return {}
    group: list[tuple[np.ndarray, int, int]] = []
    low, high = byte_bounds(pair[0])
    while True:
        hosted = [(x, *byte_bounds(x)) for x in arrays if type(x) is np.ndarray and x.size]
        found = [item for item in hosted if item[1] < high and item[2] > low]
        if len(found) == len(group):
            break
        group, low, high = found, min(item[1] for item in found), max(item[2] for item in found)
    dtype = pair[0].dtype
    for x, start, _ in group:
        if x.dtype != dtype or any(step % dtype.itemsize for step in (start - low, *x.strides)):
            return {}
    return {placement(x): Span(low, (high - low) // dtype.itemsize) for x, _, _ in group}


def stretch(array: np.ndarray, offset: int, length: int) -> np.ndarray:
    """The memory that has `array` at `offset`. It may be read only once the guards have placed the other members."""
    first = as_strided(array, (2,), (-offset * array.itemsize,))[1:]
    return as_strided(first, (length,), (array.itemsize,))


class StridedMap(NamedTuple):
    """One member as a view of the span. It has the interface of an IndexMap."""

    offset: int
    shape: tuple[int, ...]
    steps: Strides

    @property
    def _is_dense(self) -> bool:
        return all(a == b for a, b, size in zip(self.steps, dense_strides(self.shape), self.shape) if size > 1)

    def _places(self) -> Value:
        places = (iota(self.shape, axis) * step for axis, step in enumerate(self.steps))
        return sum(places, full(self.shape, self.offset, dtypes.int64))

    def read(self, parent: Value) -> Value:
        if not self._is_dense:
            return gather(parent, [self._places()], [0])
        return layout.reshape(layout.slice_(parent, [self.offset], [int(np.prod(self.shape))], [1]), self.shape)

    def write(self, parent: Value, update: Value) -> Value:
        if not self._is_dense:
            return scatter(parent, update, [self._places()], [0])
        return layout.update_slice(parent, layout.reshape(update, (update.size,)), [self.offset], [1])

    def strides(self, _: Strides) -> Strides:
        return self.steps
