"""Waits for a long kernel on a GPU in a way that Ctrl-C can end, and then ends the kernel too."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from cinn.lowering.library import registry
from cinn.prim.base import dtypes
from cinn.prim.core.ir import ArrayType, Primitive

_SPIN_SECONDS, _NAP_SECONDS = 0.01, 0.001


class Await(Primitive):
    """Takes the word that the kernel polls, and one of its results."""

    name = "await"
    multiple = True

    def infer(self, stop: ArrayType, result: ArrayType) -> list[ArrayType]:
        return []

    def has_effects(self, params: dict[str, Any]) -> bool:
        return True


AWAIT = Await()


@registry.register(AWAIT.name, ["cuda-sim"], [dtypes.int32])
def _in_the_simulator(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """The launch itself has waited."""


@registry.register(AWAIT.name, ["cuda"], [dtypes.int32])
def _on_gpu(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    import cupy

    stream, start = cupy.cuda.get_current_stream(), time.perf_counter()
    try:
        while not stream.done:
            if time.perf_counter() - start > _SPIN_SECONDS:
                time.sleep(_NAP_SECONDS)
    except BaseException:
        aside = cupy.cuda.Stream(non_blocking=True)
        while not stream.done:  # The kernel that clears the word may not have run yet.
            inputs[0].data.memset_async(1, inputs[0].nbytes, aside)
            aside.synchronize()
        raise
