"""The discrete Fourier transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import ArrayType, Linear, Tangent, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.layout import Axes, shifted, with_size
from cinn.prim.symbolic.sizes import Dim


def conjugate(z: Value) -> Value:
    return e.complex_(e.real(z), -e.imag(z)) if z.dtype in dtypes.COMPLEX else z


def scaled(z: Value, factor: Value | float) -> Value:
    """`z` times a real factor, which takes two products and makes no NaN of an infinity."""
    return e.complex_(e.real(z) * factor, e.imag(z) * factor) if z.dtype in dtypes.COMPLEX else z * factor


class Fourier(Linear):
    """SciPy's "fftn", "ifftn", "rfftn" or "irfftn" (`kind`) over distinct `axes`, with no normalisation.

    `length` is the size of the signal along the last of the axes, where the spectrum of a real one is cut in half.
    """

    name = "fft"

    def infer(self, x: ArrayType, kind: str, axes: Axes, length: Dim) -> ArrayType:
        if x.dtype not in (dtypes.FLOAT - dtypes.HALF if kind == "rfftn" else dtypes.COMPLEX):
            raise DTypeError(f"`{kind}` is not defined for {x.dtype}.")
        before, after = (length // 2 + 1 if kind == halved else length for halved in ("irfftn", "rfftn"))
        if x.shape[axes[-1]] != before or not length or any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"Cannot transform {x} over axes {axes} at length {length}.")
        dtype = dtypes.real_part(x.dtype) if kind == "irfftn" else np.result_type(x.dtype, np.complex64)
        return ArrayType(with_size(x.shape, axes[-1], after), dtype)

    def evaluate(self, x: Any, kind: str, axes: Axes, length: Dim, workers: int = 1) -> Any:
        import scipy.fft

        norm = "forward" if kind.startswith("i") else "backward"
        if len(axes) == 1:  # The routines for one axis have less overhead.
            return getattr(scipy.fft, kind[:-1])(x, length, axes[0], norm, workers=workers)
        sizes = (*(x.shape[axis] for axis in axes[:-1]), length)
        return getattr(scipy.fft, kind)(x, sizes, axes, norm, workers=workers)

    def fold(self, x: Value, **params: Any) -> Value | None:
        shape, dtype = self.infer(x.type, **params)
        return full(shape, 0, dtype) if 0 in shape else None

    def transpose(self, cotangent: Value, linear: Any, x: Value, kind: str, axes: Axes, length: Dim) -> list[Tangent]:
        if kind == "rfftn":
            halved = scaled(conjugate(cotangent), 1 / _copies(cotangent.shape, axes[-1], length, x.dtype))
            return [fourier("irfftn", halved, axes, length)]
        if kind == "irfftn":
            spectrum = conjugate(fourier("rfftn", cotangent, axes, length))
            return [scaled(spectrum, _copies(x.shape, axes[-1], length, cotangent.dtype))]
        return [fourier(kind, cotangent, axes, length)]  # Its matrix is symmetric.

    def lanes(self, x: Value, kind: str, axes: Axes, length: int) -> list[int]:
        return [axis for axis in range(x.ndim) if axis not in axes]

    def batch(self, size: Dim, batched: Any, x: Value, kind: str, axes: Axes, length: Dim) -> Value:
        return fourier(kind, x, shifted(axes), length)


def _copies(shape: Sequence[Dim], axis: int, length: Dim, dtype: DType) -> Value:
    """How many elements of the whole spectrum each element of its first half stands for."""
    frequency = iota(tuple(shape), axis)
    return e.cast((frequency > 0) & (2 * frequency < length), dtype) + 1


FOURIER = Fourier()


def fourier(kind: str, x: Value, axes: Sequence[int], length: Dim) -> Value:
    return FOURIER.bind(x, kind=kind, axes=tuple(axes), length=length)
