"""Decides when numbers of different types can share one, with no change to what the program computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.core.ir import Value
from cinn.prim.symbolic.sizes import Size
from cinn.tracer.capture.arrays import has_our_dtype
from cinn.tracer.core.scalars import DEFAULT_DTYPES, Weak
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.python_numbers import is_modest

_WIDE = (dtypes.int64, dtypes.float64, dtypes.complex128)  # Python's own numbers are these


class Kind(NamedTuple):
    dtype: DType
    is_weak: bool


def is_scalar(x: Any) -> bool:
    if type(x) is Tracer:
        return x.scalar
    if type(x) is int:
        return -(2**63) <= x < 2**63
    return type(x) in DEFAULT_DTYPES or type(x) is Size or (issubclass(type(x), np.generic) and has_our_dtype(x))


def kind_of(x: Any) -> Kind:
    if type(x) is Tracer or issubclass(type(x), np.generic):
        return Kind(x.dtype, type(x) is Tracer and x.weak is not None)
    return Kind(DEFAULT_DTYPES[x.__class__], True)


def shared_kinds(numbers: Sequence[Any], seeds_used: list[Any]) -> list[Kind]:
    """For each number, the last of all their kinds that it can take on."""
    own = list(map(kind_of, numbers))
    kinds = sorted(set(own), key=lambda x: ("biufc".find(x.dtype.kind) % 6, not x.is_weak, x.dtype.itemsize))[::-1]
    return [next(to for to in kinds if to == kind or _fits(x, kind, to, seeds_used)) for x, kind in zip(numbers, own)]


def _fits(x: Any, kind: Kind, to: Kind, seeds_used: list[Any]) -> bool:
    """NumPy would convert a Python number in the same way at its next use. A narrow integer would wrap around."""
    if not kind.is_weak:
        return False
    if kind.dtype == to.dtype and to.dtype in _WIDE:
        return not to.is_weak
    if kind.dtype == dtypes.int64 and to.dtype == dtypes.float64 and is_modest(x):
        return True
    number = constant_of(x)
    if number is None or not _holds_exactly(number, to):
        return False
    seeds_used += [x] if type(x) is Tracer else []
    return True


def constant_of(x: Any) -> Any:
    """The Python number that it is, or is taken to be for now."""
    return x.weak and x.weak.seed if type(x) is Tracer else x if type(x) in DEFAULT_DTYPES else None


def _holds_exactly(number: Any, to: Kind) -> bool:
    if type(number) is bool:  # NumPy's True is not 1 in a sum.
        return to == Kind(dtypes.bool_, False) and not number
    if to.dtype not in dtypes.INEXACT or (type(number) is complex and to.dtype not in dtypes.COMPLEX):
        return False
    with np.errstate(all="ignore"):
        return bool(np.asarray(number).astype(to.dtype).item() == number) or number != number


def python_flag(x: Any) -> Value | bool:
    """Whether it is a Python number in plain NumPy, where it may raise errors that NumPy's own would not."""
    if kind_of(x).is_weak:
        return True
    flag = x.storage.python_wins if type(x) is Tracer else None
    return False if flag is None else flag


def traced(value: Value, is_weak: bool, modest: bool = False) -> Tracer:
    if not is_weak:
        return Tracer(value, scalar=True)
    weak = Weak(value, converted=True)
    weak.is_modest = modest
    return Tracer.of_weak(weak)
