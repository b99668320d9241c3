"""The dtypes that a Graph can hold, and the families that operations accept."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
float16, float32, float64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
complex64, complex128 = (np.dtype(f"c{size}") for size in (8, 16))

if TYPE_CHECKING:
    bfloat16: DType
else:

    def __getattr__(name: str) -> DType:
        if name != "bfloat16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _bfloat16()


@cache
def _bfloat16() -> DType:
    """Loading ml_dtypes takes several times as long as all the rest of a first call, so it waits until it is needed."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: object) -> bool:
    """As `dtype == bfloat16`, but it loads nothing."""
    return isinstance(dtype, np.dtype) and dtype.type.__name__ == "bfloat16" and dtype == _bfloat16()


class Family(Set[DType]):
    """A set of dtypes that can have bfloat16 as a member without loading it. Only iterating does load it."""

    def __init__(self, members: Iterable[DType], with_bfloat16: bool = False) -> None:
        given = set(members)
        self.others = frozenset(dtype for dtype in given if not is_bfloat16(dtype))
        self.has_bfloat16 = with_bfloat16 or len(self.others) < len(given)

    @staticmethod
    def of(members: Iterable[Any]) -> Family:
        return members if isinstance(members, Family) else Family(members)

    def __contains__(self, dtype: object) -> bool:
        return dtype in self.others or (self.has_bfloat16 and is_bfloat16(dtype))

    def __iter__(self) -> Iterator[DType]:
        yield from self.others
        if self.has_bfloat16:
            yield _bfloat16()

    def __len__(self) -> int:
        return len(self.others) + self.has_bfloat16

    def __hash__(self) -> int:
        return hash((self.others, self.has_bfloat16))

    def __or__(self, other: Set[Any]) -> Family:
        right = Family.of(other)
        return Family(self.others | right.others, self.has_bfloat16 or right.has_bfloat16)

    def __and__(self, other: Set[Any]) -> Family:
        return self - (self - other)

    def __sub__(self, other: Set[Any]) -> Family:
        right = Family.of(other)
        return Family(self.others - right.others, self.has_bfloat16 and not right.has_bfloat16)


BOOL = Family({bool_})
SIGNED = Family({int8, int16, int32, int64})
UNSIGNED = Family({uint8, uint16, uint32, uint64})
HALF = Family({float16}, with_bfloat16=True)
FLOAT = HALF | {float32, float64}
COMPLEX = Family({complex64, complex128})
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


def finfo(dtype: DType) -> Any:
    """`np.finfo`, for bfloat16 too."""
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of an ordered dtype, infinities included."""
    if dtype in INTEGER:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == bool_ else (-np.inf, np.inf)
