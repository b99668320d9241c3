"""Makes routines for the registry out of functions that return their results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from cinn.lowering.library import registry
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.core.ir import Primitive

F = TypeVar("F", bound=Callable[..., Any])
HOSTS = ("cpu", "cuda-sim")


def on_host(primitive: Primitive, accepted: Iterable[DType] = dtypes.ALL, is_quiet: bool = True) -> None:
    """Registers the primitive's own evaluation. If it `is_quiet`, NumPy warns of no overflow or invalid value."""

    @registry.register(primitive.name, HOSTS, accepted)
    def routine(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], **params: Any) -> None:
        with np.errstate(all="ignore" if is_quiet else None):
            fill(outputs, primitive.listed(primitive.evaluate(*inputs, **params)))


def on_gpu(primitive: Primitive, accepted: Iterable[DType] = dtypes.ALL) -> Callable[[F], F]:
    """Decorates `function(cupy, *inputs, **params)`, which gives what the primitive does."""

    def add(function: F) -> F:
        @registry.register(primitive.name, ["cuda"], accepted)
        def routine(inputs: Sequence[Any], outputs: Sequence[Any], **params: Any) -> None:
            import cupy

            fill(outputs, primitive.listed(function(cupy, *inputs, **params)))

        return function

    return add


def fill(outputs: Sequence[Any], results: Sequence[Any]) -> None:
    for output, result in zip(outputs, results, strict=True):
        output[...] = result
