"""The primitives that sort along the last axis. NaN is the greatest of all, and equal elements keep their order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import ArrayType, Primitive, Value
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.layout import all_batched
from cinn.prim.symbolic.sizes import Dim

SORTABLE = dtypes.ALL - dtypes.HALF
LEAST_PARTITIONED = 257  # A shorter row is sorted sooner.
_MOST_PLACES = 16


def _check(primitive: Primitive, *keys: ArrayType) -> None:
    if not keys[0].shape or any(key.shape != keys[0].shape for key in keys):
        raise ShapeError(f"`{primitive}` needs arrays of one shape with an axis, not {', '.join(map(str, keys))}.")
    if any(key.dtype not in SORTABLE for key in keys):
        raise DTypeError(f"`{primitive}` is not defined for half precision.")


def along_last(x: Value, positions: Value) -> Value:
    """Each row of `x` at the `positions` of that row."""
    return gather(x, [*(iota(positions.shape, axis) for axis in range(x.ndim - 1)), positions], range(x.ndim))


class Sort(Primitive):
    name = "sort"

    def infer(self, x: ArrayType) -> ArrayType:
        _check(self, x)
        return x

    def evaluate(self, x: Any) -> Any:
        return np.sort(x)

    def fold(self, x: Value) -> Value | None:
        return x if x.shape[-1] == 1 or 0 in x.shape else None

    def jvp(self, tangents: Sequence[Any], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Value, Value]:
        order = argsort(*inputs)
        return along_last(inputs[0], order), along_last(tangents[0], order)

    def batch(self, size: Dim, batched: Any, x: Value) -> Value:
        return sort(x)


class Argsort(Primitive):
    """The int64 positions that sort by the first key, and among its ties by the next."""

    name = "argsort"

    def infer(self, *keys: ArrayType) -> ArrayType:
        _check(self, *keys)
        return ArrayType(keys[0].shape, dtypes.int64)

    def evaluate(self, *keys: Any) -> Any:
        if len(keys) > 1:
            return np.lexsort(keys[::-1])
        (key,) = keys
        if not 512 < key.size < 2**32 or key.dtype.kind == "c" or key.itemsize <= 2:
            return np.argsort(key, kind="stable")
        if 64 * np.count_nonzero(key[..., 1:] < key[..., :-1]) < key.size:  # The stable sort merges long runs.
            return np.argsort(key, kind="stable")
        # NumPy's unstable sorts are vectorised and several times faster. A second one puts each run of ties in order.
        order = np.argsort(key)
        ranked = np.take_along_axis(key, order, -1)
        if not (rises := (ranked[..., :-1] != ranked[..., 1:]) & (ranked[..., :-1] == ranked[..., :-1])).all():
            pairs = order.view(np.uint64)
            pairs[..., 1:] += np.cumsum(rises, -1, np.uint64) << 32
            pairs.sort()
            pairs &= 2**32 - 1
        return order

    def fold(self, *keys: Value) -> Value | None:
        shape = keys[0].shape
        return full(shape, 0, dtypes.int64) if shape[-1] == 1 or 0 in shape else None

    def batch(self, size: Dim, batched: Sequence[bool], *keys: Value) -> Value:
        return argsort(*all_batched(size, batched, keys))


class TopK(Primitive):
    """The int64 positions of the `k` greatest elements, from the greatest down."""

    name = "top_k"

    def infer(self, x: ArrayType, k: int) -> ArrayType:
        _check(self, x)
        if k < 0 or (isinstance(x.shape[-1], int) and k > x.shape[-1]):
            raise ShapeError(f"Cannot take the top {k} elements along the last axis of {x}.")
        return ArrayType((*x.shape[:-1], k), dtypes.int64)

    def evaluate(self, x: Any, k: int) -> Any:
        length = x.shape[-1]
        if length > max(8 * k, 64):
            chosen = ~(x < np.partition(x, length - k)[..., length - k, None])
            if (np.count_nonzero(chosen, -1) == k).all():  # Otherwise there is a tie at the threshold.
                positions = np.flatnonzero(chosen).reshape(*x.shape[:-1], k) % length
                return np.take_along_axis(positions, descending_order(np.take_along_axis(x, positions, -1)), -1)
        return descending_order(x)[..., :k]

    def fold(self, x: Value, k: int) -> Value | None:
        return full((*x.shape[:-1], k), 0, dtypes.int64) if not k or 0 in x.shape else None

    def batch(self, size: Dim, batched: Any, x: Value, k: int) -> Value:
        return top_k(x, k)


class Partition(Primitive):
    """`x` with its sorted elements at each of the int64 `places` of a row, and the others on their own sides of those.

    With `positions` it gives where they came from. Equal elements may come in any order.
    """

    name = "partition"

    def infer(self, x: ArrayType, places: ArrayType, positions: bool) -> ArrayType:
        _check(self, x)
        return ArrayType(x.shape, dtypes.int64) if positions else x

    def evaluate(self, x: Any, places: Any, positions: bool) -> Any:
        wanted = np.unique(places.clip(0, x.shape[-1] - 1))
        if positions:
            return np.argpartition(x, wanted)
        result = x.copy()
        partition_in_place(result, wanted.tolist())
        return result

    def jvp(self, tangents: Sequence[Any], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Value, Any]:
        order = self.bind(*inputs, positions=True)
        return (order, None) if params["positions"] else (along_last(inputs[0], order), along_last(tangents[0], order))

    def batch(self, size: Dim, batched: Sequence[bool], x: Value, places: Value, positions: bool) -> Value:
        return self.bind(x, places, positions=positions)


def partition_in_place(x: Any, places: list[int]) -> None:
    """For increasing places. NumPy has vector code for one place alone, so this splits the rows at each in turn."""
    if len(places) > _MOST_PLACES:
        x.sort()
    elif places:
        middle = len(places) // 2
        place = places[middle]
        x.partition(place)
        partition_in_place(x[..., :place], places[:middle])
        partition_in_place(x[..., place + 1 :], [later - place - 1 for later in places[middle + 1 :]])


def descending_order(x: Any, xp: Any = np) -> Any:
    """As a stable argsort of a real array, but from the greatest down."""
    return x.shape[-1] - 1 - xp.argsort(x[..., ::-1], kind="stable")[..., ::-1]


SORT, ARGSORT, TOP_K, PARTITION = Sort(), Argsort(), TopK(), Partition()


def sort(x: Value) -> Value:
    return SORT.bind(x)


def argsort(*keys: Value) -> Value:
    return ARGSORT.bind(*keys)


def top_k(x: Value, k: int) -> Value:
    return TOP_K.bind(x, k=k)
