"""Sorts and cumulative operations."""

from __future__ import annotations

from typing import Any

from cinn.lowering.library.routines import on_gpu, on_host
from cinn.prim.cumulative import CUMULATIVE
from cinn.prim.ir import ELEMENTWISE
from cinn.prim.ordering import ARGSORT, SORT, SORTABLE, TOP_K, descending_order

for _primitive in (SORT, ARGSORT, TOP_K):
    on_host(_primitive, SORTABLE)
on_host(CUMULATIVE, takes_out=True)


@on_gpu(SORT, SORTABLE)
def sort(cupy: Any, x: Any) -> Any:
    return cupy.sort(x)


@on_gpu(ARGSORT, SORTABLE)
def argsort(cupy: Any, *keys: Any) -> Any:
    """CuPy's lexsort takes only vectors, but its argsort is stable, so the keys can be taken from the last."""
    order = cupy.argsort(keys[-1], kind="stable")
    for key in keys[-2::-1]:
        order = cupy.take_along_axis(order, cupy.argsort(cupy.take_along_axis(key, order, -1), kind="stable"), -1)
    return order


@on_gpu(TOP_K, SORTABLE)
def top_k(cupy: Any, x: Any, k: int) -> Any:
    return descending_order(x, cupy)[..., :k]


@on_gpu(CUMULATIVE)
def cumulative(cupy: Any, x: Any, op: str, axis: int) -> Any:
    if op in ("add", "mul"):
        return (cupy.cumsum if op == "add" else cupy.cumprod)(x, axis, x.dtype)
    # CuPy accumulates nothing else, so each pass doubles the reach.
    combine, result, reach = getattr(cupy, ELEMENTWISE[op].function.__name__), cupy.moveaxis(x, axis, 0).copy(), 1
    while reach < len(result):
        result[reach:] = combine(result[:-reach], result[reach:])
        reach *= 2
    return cupy.moveaxis(result, 0, axis)
