"""Arrays from outside that share memory, as views of one input: the stretch of memory that holds them all."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cinn.prim.base import dtypes
from cinn.prim.base.dlpack import is_writable
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.symbolic.algebra import dense_strides
from cinn.tracer.core.operands import is_cupy_array
from cinn.tracer.core.views import RealStep, Strides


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
    """The memory that has `array` at `offset`. It may be used only once the guards have placed the other members.

    It is writable even if `array` is not, since a program stores only to the members that are.
    """
    start = address(array) - offset * array.itemsize
    interface = {"version": 3, "data": (start, False), "shape": (length,), "typestr": f"|V{array.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)


class StridedMap(NamedTuple):
    """One member as a view of the span. It is a ViewMap."""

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

    def real_steps(self) -> list[RealStep]:
        raise AssertionError("a member is an array of the caller's, and is not made again")


def _extent(array: Any) -> tuple[int, int]:
    if not is_cupy_array(array):
        return byte_bounds(array)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    start = array.data.ptr
    return start + sum(min(n, 0) for n in reaches), start + sum(max(n, 0) for n in reaches) + array.itemsize


def _overlap(a: Any, b: Any) -> bool:
    if is_cupy_array(a) or is_cupy_array(b):
        return bool(a.size and b.size)
    try:
        effort: Any = 10_000  # Some versions of NumPy's stubs allow only -1 and 0.
        return np.shares_memory(a, b, max_work=effort)
    except np.exceptions.TooHardError:
        return True


def _owns_memory(array: Any) -> bool:
    """A CuPy array that came through DLPack has no base either."""
    if type(array) is not np.ndarray and is_cupy_array(array) and type(array.data.mem).__name__ != "PooledMemory":
        return False
    return array.base is None


def overlapping(arrays: Sequence[Any], written: int) -> tuple[int, int] | None:
    """The positions of two arrays that share memory, one of which is among the first `written`."""
    if len(set(map(id, arrays))) == len(arrays) and all(map(_owns_memory, arrays)):
        return None
    reaching: list[tuple[int, int]] = []  # the end and the position of each array that reaches the present address
    for (start, end), number in sorted((_extent(x), number) for number, x in enumerate(arrays)):
        reaching = [pair for pair in reaching if pair[0] > start]
        for _, other in reaching:
            if min(number, other) < written and _overlap(arrays[number], arrays[other]):
                return min(number, other), max(number, other)
        reaching.append((end, number))
    return None


def can_write(arrays: Sequence[Any], written: int) -> bool:
    for x in arrays[:written]:
        if not is_writable(x) or (not x.flags.c_contiguous and overlaps_itself(x)):
            return False
    return not overlapping(arrays, written)
