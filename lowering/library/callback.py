"""The routines behind `cinn.debug.callback` and `cinn.pure_callback`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cinn.lowering.library import registry
from cinn.lowering.library.routines import HOSTS, on_gpu, on_host
from cinn.prim.base import dtypes
from cinn.prim.control.callback import CALLBACK, PURE_CALLBACK


@registry.register(CALLBACK.name, HOSTS, dtypes.ALL)
def _on_host(inputs: Sequence[Any], outputs: Sequence[Any], function: Callable[..., Any]) -> None:
    CALLBACK.evaluate(*inputs, function=function)


@registry.register(CALLBACK.name, ["cuda"], dtypes.ALL)
def _on_gpu(inputs: Sequence[Any], outputs: Sequence[Any], function: Callable[..., Any]) -> None:
    CALLBACK.evaluate(*(array.get() for array in inputs), function=function)


on_host(PURE_CALLBACK)


@on_gpu(PURE_CALLBACK)
def _through_host(cupy: Any, *inputs: Any, **params: Any) -> list[Any]:
    return list(map(cupy.asarray, PURE_CALLBACK.evaluate(*(array.get() for array in inputs), **params)))
