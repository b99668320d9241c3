"""Sorts."""

from __future__ import annotations

from typing import Any

import numpy as np

from cinn.lowering.library.routines import on_gpu, on_host
from cinn.prim.routines.ordering import ARGSORT, SORT, SORTABLE, TOP_K, descending_order

for _primitive in (SORT, ARGSORT, TOP_K):
    on_host(_primitive, SORTABLE)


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
