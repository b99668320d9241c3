"""Fourier transforms, by pocketfft and cuFFT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cinn.lowering.library import registry
from cinn.lowering.library.routines import HOSTS, on_gpu
from cinn.lowering.library.threads import thread_count
from cinn.prim.base import dtypes
from cinn.prim.ops.layout import Axes
from cinn.prim.routines.fourier import FOURIER

_POINTS_PER_THREAD = 1 << 18  # With fewer, waking the library's threads costs more than they save.


@registry.register(FOURIER.name, HOSTS, dtypes.INEXACT - dtypes.HALF)
def _on_host(inputs: Sequence[Any], outputs: Sequence[Any], **params: Any) -> None:
    workers = inputs[0].size // _POINTS_PER_THREAD
    outputs[0][...] = FOURIER.evaluate(inputs[0], **params, workers=min(workers, thread_count()) if workers > 1 else 1)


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
