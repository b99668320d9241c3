"""Fourier transforms, by pocketfft and cuFFT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.lowering.library import registry
from cinn.lowering.library.routines import HOSTS, on_gpu
from cinn.lowering.library.threads import by_rows, thread_count
from cinn.prim.base import dtypes
from cinn.prim.ops.layout import Axes
from cinn.prim.routines.fourier import FOURIER

_POINTS_PER_THREAD = 1 << 16  # With fewer, waking the library's threads costs more than they save.


@registry.register(FOURIER.name, HOSTS, dtypes.INEXACT - dtypes.HALF)
def _on_host(inputs: Sequence[Any], outputs: Sequence[Any], kind: str, axes: Axes, length: int) -> None:
    (x,), (result,) = inputs, outputs
    if len(axes) == 1 and x.dtype.char in "dD":  # NumPy needs no copy of the result, but is slow in single precision.
        routine, norm = getattr(np.fft, kind[:-1]), "forward" if kind.startswith("i") else "backward"
        rows = [array.swapaxes(axes[0], -1) for array in (x, result)]
        with np.errstate(all="ignore"):
            by_rows(lambda x, out: routine(x, length, -1, norm, out), rows, _POINTS_PER_THREAD)
        return
    workers = x.size // _POINTS_PER_THREAD
    result[...] = FOURIER.evaluate(x, kind, axes, length, min(workers, thread_count()) if workers > 1 else 1)


@on_gpu(FOURIER, dtypes.INEXACT - dtypes.HALF)
def fourier(cupy: Any, x: Any, kind: str, axes: Axes, length: int) -> Any:
    if kind == "rfftn" and x.data.ptr % (2 * x.itemsize):  # cuFFT wants real input aligned as if it were complex.
        x = x.copy()
    if kind != "irfftn":
        return getattr(cupy.fft, kind)(x, axes=axes, norm="forward" if kind == "ifftn" else "backward")
    # pocketfft ignores the imaginary parts that a real signal cannot have; cuFFT's result for them is undefined.
    x = cupy.fft.ifftn(x, axes=axes[:-1], norm="forward") if len(axes) > 1 else x.copy()
    for frequency in (0,) if length % 2 else (0, -1):
        x.imag[(*[slice(None)] * axes[-1], frequency)] = 0
    return cupy.fft.irfft(x, length, axes[-1], norm="forward")
