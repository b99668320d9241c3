"""The questions about dtypes and devices that the array API standard asks. Unlike NumPy's, these know bfloat16."""

from __future__ import annotations

from typing import Any

import numpy as np

from cinn.prim.base import dtypes


def _dtype_of(x: Any) -> Any:
    return x if isinstance(x, type) else getattr(x, "dtype", x)


def _is_bfloat16(dtype: Any) -> bool:
    return getattr(dtype, "__name__", None) == "bfloat16" or str(dtype) == "bfloat16"


def finfo(dtype: Any, /) -> Any:
    """The limits of a floating-point dtype, or of an array's."""
    import ml_dtypes

    return (ml_dtypes.finfo if _is_bfloat16(_dtype_of(dtype)) else np.finfo)(_dtype_of(dtype))


def iinfo(int_type: Any, /) -> Any:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(int_type))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind: a dtype, a name such as "real floating", or a tuple of those."""
    if isinstance(kind, tuple):
        return any([isdtype(dtype, one) for one in kind])
    if isinstance(kind, str):
        return np.isdtype(dtypes.float16 if _is_bfloat16(dtype) else dtype, kind)
    if _is_bfloat16(dtype) or _is_bfloat16(kind):
        return _is_bfloat16(dtype) and _is_bfloat16(kind)
    return np.isdtype(dtype, kind)


def issubdtype(arg1: Any, arg2: Any) -> bool:
    """Whether the first dtype is the second or a kind of it."""
    return (_is_bfloat16(arg1) and arg2 in (np.floating, np.inexact, np.number)) or np.issubdtype(arg1, arg2)


class NamespaceInfo:
    """`__array_namespace_info__`. The capabilities are those under `jit`."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        return ("cpu",)

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        return np.__array_namespace_info__().default_dtypes(device=device)  # type: ignore[return-value]

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        return np.__array_namespace_info__().dtypes(device=device, kind=kind)
