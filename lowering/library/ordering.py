"""Sorts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.lowering.library import registry
from cinn.lowering.library.routines import HOSTS, on_gpu, on_host
from cinn.prim.core.ir import ArrayType, Primitive
from cinn.prim.routines.ordering import ARGSORT, PARTITION, SORT, SORTABLE, TOP_K, descending_order, partition_in_place

for _primitive in (SORT, ARGSORT, TOP_K, PARTITION):
    on_host(_primitive, SORTABLE)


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
    part[...] = x
    partition_in_place(part, wanted.tolist())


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
