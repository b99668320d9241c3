"""NumPy 2's rules for dtypes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError
from cinn.prim.core.ir import Value
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast
from cinn.tracer.core.scalars import DEFAULT_DTYPES, Weak

# A Value, a Python number, or a `Weak`, which is a traced Python number. Only a Value has a dtype of its own.
Operand: TypeAlias = Any

_SAMPLES: dict[Any, Any] = {int: 0, float: 0.0, complex: 0j}


class ForeignDTypeError(DTypeError):
    """NumPy has this dtype, and compiled code does not."""


def as_dtype(spec: Any) -> DType:
    """The dtype that `spec` names, in native byte order."""
    dtype: DType = dtypes.bfloat16 if type(spec) is str and spec == "bfloat16" else np.dtype(spec)
    if not dtype.isnative:
        dtype = dtype.newbyteorder()
    if dtype not in dtypes.ALL:
        kind = {"O": "object", "U": "string", "S": "string", "T": "string"}.get(dtype.kind)
        raise ForeignDTypeError(f"Arrays of dtype {dtype}{f' ({kind} arrays)' if kind else ''} cannot be compiled.")
    return np.dtype(dtype.name) if dtype.kind in "iu" else dtype  # `longlong` equals int64 but is another object.


def kind_of(x: Operand) -> Any:
    """A Value's dtype, or the type of a Python number."""
    if isinstance(x, Value):
        return x.dtype
    kind = x.python_type if isinstance(x, Weak) else type(x)
    return dtypes.bool_ if kind is bool else kind


def _as_float16(kinds: Sequence[Any]) -> tuple[list[Any], bool]:
    """NumPy has no rules for bfloat16, so float16 stands in for it; the two together make float32."""
    strong = [kind for kind in kinds if isinstance(kind, np.dtype)]
    if not any(map(dtypes.is_bfloat16, strong)):
        return list(kinds), False
    stand_in = dtypes.float32 if dtypes.float16 in strong else dtypes.float16
    return [stand_in if dtypes.is_bfloat16(kind) else kind for kind in kinds], True


@functools.lru_cache(4096, typed=True)
def common_dtype(*kinds: Any) -> DType:
    swapped, brain = _as_float16(kinds)
    dtype = np.result_type(*(kind if isinstance(kind, np.dtype) else _SAMPLES[kind] for kind in swapped))
    return dtypes.bfloat16 if brain and dtype == dtypes.float16 else dtype


def result_type(*operands: Operand) -> DType:
    return common_dtype(*map(kind_of, operands))


@functools.lru_cache(4096, typed=True)
def loop_dtypes(ufunc: np.ufunc, dtype: DType | None, casting: Any, *kinds: Any) -> tuple[DType, ...]:
    """The dtypes of the inputs and then the outputs of the loop that NumPy would run."""
    (*swapped, wanted), brain = _as_float16([*kinds, dtype])
    if not any(isinstance(kind, np.dtype) for kind in kinds):
        swapped = [DEFAULT_DTYPES[kind] for kind in kinds]
    options: Any = {} if dtype is None else {"signature": (None,) * ufunc.nin + (wanted,) * ufunc.nout}
    try:
        loop = ufunc.resolve_dtypes((*swapped, *[None] * ufunc.nout), casting=casting, **options)
    except TypeError as error:
        listed = " and ".join(getattr(kind, "__name__", None) or str(kind) for kind in kinds)
        raise DTypeError(f"`{ufunc.__name__}` cannot take {listed}: {error}") from None
    return tuple(dtypes.bfloat16 if brain and found == dtypes.float16 else as_dtype(found) for found in loop)


def convert(x: Operand, dtype: DType | None = None) -> Value:
    """`x` as a Value of `dtype`, or else of its default dtype. A Python int that does not fit raises, as in NumPy."""
    if isinstance(x, Value):
        return x if dtype is None or x.dtype == dtype else cast(x, dtype)
    if isinstance(x, Weak):
        return x.value if dtype is None else x.to(dtype)
    if dtype is None:
        dtype = as_dtype(np.result_type(x)) if type(x) is int else DEFAULT_DTYPES[type(x)]
    return full((), x, dtype)


def promote(*operands: Operand) -> list[Value]:
    """The operands as Values of their common dtype. Their shapes are left alone."""
    dtype = result_type(*operands)
    return [convert(x, dtype) for x in operands]


def inexact(x: Operand) -> Value:
    """`x`, as float64 if it is an integer or a bool."""
    value = convert(x)
    return value if value.dtype in dtypes.INEXACT else cast(value, dtypes.float64)


def can_cast(source: DType, target: DType, casting: Any) -> bool:
    if source == target:
        return True
    (source, target), _ = _as_float16([source, target])
    return bool(np.can_cast(source, target, casting))
