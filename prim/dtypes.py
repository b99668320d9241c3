"""The dtypes that a Graph can hold, and the families that operations accept."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
float16, float32, float64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
complex64, complex128 = (np.dtype(f"c{size}") for size in (8, 16))
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)

BOOL = frozenset({bool_})
SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
HALF = frozenset({float16, bfloat16})
FLOAT = HALF | {float32, float64}
COMPLEX = frozenset({complex64, complex128})
INTEGER = SIGNED | UNSIGNED
BITS = BOOL | INTEGER
REAL = INTEGER | FLOAT
INEXACT = FLOAT | COMPLEX
NUMBER = INTEGER | INEXACT
ALL = BOOL | NUMBER


def real_part(dtype: DType) -> DType:
    """The dtype of a complex number's parts; any other dtype is its own."""
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done: float32 for half precision."""
    return float32 if dtype in HALF else dtype


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of an ordered dtype, infinities included."""
    if dtype in INTEGER:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == bool_ else (-np.inf, np.inf)
