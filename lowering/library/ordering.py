"""Sorts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.lowering.library import registry
from cinn.lowering.library.routines import HOSTS, on_gpu
from cinn.lowering.library.threads import by_rows
from cinn.prim.core.ir import ArrayType, Primitive
from cinn.prim.routines.ordering import ARGSORT, PARTITION, SORT, SORTABLE, TOP_K, descending_order, partition_in_place

_PER_THREAD = 1 << 16  # elements, which take several times as long to sort as a thread takes to start


@registry.register(SORT.name, HOSTS, SORTABLE)
def _sort(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    def work(x: Any, result: Any) -> None:
        result[...] = x
        result.sort(kind="stable" if x.itemsize <= 2 else None)  # That is by radix, and many times faster.

    by_rows(work, [*inputs, *outputs], _PER_THREAD)


def _on_rows(primitive: Primitive, inputs: Sequence[Any], outputs: Sequence[Any], **params: Any) -> None:
    keys, places = (inputs[:1], inputs[1:]) if primitive is PARTITION else (inputs, ())

    def work(*arrays: Any) -> None:
        arrays[-1][...] = primitive.evaluate(*arrays[:-1], *places, **params)

    by_rows(work, [*keys, *outputs], _PER_THREAD)


for _primitive in (ARGSORT, TOP_K, PARTITION):
    registry.register(_primitive.name, HOSTS, SORTABLE)(functools.partial(_on_rows, _primitive))


class Ranks(Primitive):
    """As `sort`, but only the elements at the `places` of each row are given. Those outside a `mask` count as NaN."""

    name = "ranks"

    def infer(self, x: ArrayType, places: ArrayType, *mask: ArrayType) -> ArrayType:
        return x


RANKS = Ranks()


@registry.register(RANKS.name, HOSTS, SORTABLE)
def _ranks(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    (x, places, *mask), (result,) = inputs, outputs
    wanted, part = np.unique(places.clip(0, x.shape[-1] - 1)), result
    if mask:
        chosen = np.flatnonzero(mask[0])
        result[..., wanted], part = np.nan, result[..., : len(chosen)]
        x, wanted = x.take(chosen), wanted[wanted < len(chosen)]

    def work(rows: Any, ranked: Any) -> None:
        ranked[...] = rows
        partition_in_place(ranked, wanted.tolist())

    by_rows(work, [x, part], 2 * _PER_THREAD)


def _with_one_nan(cupy: Any, x: Any) -> Any:
    """CuPy sorts a vector by its bits, so NaNs would differ from each other, and negative ones come first."""
    return cupy.where(cupy.isnan(x), x.dtype.type(np.nan), x) if x.dtype.kind == "f" and x.ndim == 1 else x


def _real_keys(cupy: Any, key: Any) -> list[Any]:
    """Within rows, CuPy takes all complex numbers with a NaN part for equal. NumPy orders them by which part it is."""
    if key.dtype.kind != "c":
        return [key]
    return [2 * cupy.isnan(key.real) + cupy.isnan(key.imag), key.real, key.imag]


@on_gpu(SORT, SORTABLE)
def sort(cupy: Any, x: Any) -> Any:
    if x.dtype.kind == "c":
        return cupy.take_along_axis(x, argsort(cupy, x), -1)
    return cupy.sort(_with_one_nan(cupy, x))


@on_gpu(ARGSORT, SORTABLE)
def argsort(cupy: Any, *keys: Any) -> Any:
    """CuPy's lexsort takes only vectors, but its argsort is stable, so the keys can be taken from the last."""
    *major, last = (_with_one_nan(cupy, part) for key in keys for part in _real_keys(cupy, key))
    order = cupy.argsort(last, kind="stable")
    for key in reversed(major):
        order = cupy.take_along_axis(order, cupy.argsort(cupy.take_along_axis(key, order, -1), kind="stable"), -1)
    return order


@on_gpu(TOP_K, SORTABLE)
def top_k(cupy: Any, x: Any, k: int) -> Any:
    return descending_order(_with_one_nan(cupy, x), cupy)[..., :k]
