"""The routines behind library calls, keyed by (operation, target, dtype)."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from cinn.prim.base.dtypes import DType, Family
from cinn.prim.base.errors import UnsupportedError

# `routine(inputs, outputs, **params)` fills the arrays `outputs`. Arrays are NumPy's, or CuPy's on "cuda".
Routine = Callable[..., Any]
R = TypeVar("R", bound=Routine)

_ROUTINES: dict[tuple[str, str], list[tuple[Family, Routine]]] = {}


def register(op: str, targets: Iterable[str], dtypes: Iterable[DType]) -> Callable[[R], R]:
    """Decorates the routine for `op` when its first input, or with none its first output, has one of `dtypes`."""
    family, keys = Family.of(dtypes), [(op, target) for target in targets]

    def add(routine: R) -> R:
        for key in keys:
            for taken, _ in _ROUTINES.get(key, ()):
                if both := family & taken:
                    raise ValueError(f"`{op}` already has a kernel for {min(map(str, both))} on {key[1]!r}.")
        for key in keys:
            _ROUTINES.setdefault(key, []).append((family, routine))
        return routine

    return add


def get(op: str, target: str, dtype: DType) -> Routine | None:
    return next((routine for family, routine in _ROUTINES.get((op, target), ()) if dtype in family), None)


def find(op: str, target: str, dtype: DType) -> Routine:
    if routine := get(op, target, dtype):
        return routine
    families = [(key[1], family) for key, pairs in _ROUTINES.items() if key[0] == op for family, _ in pairs]
    known = sorted(f"{member} on {where!r}" for where, family in families for member in family)
    advice = f"It has kernels for {', '.join(known)}." if known else "It has no kernels at all."
    raise UnsupportedError(f"`{op}` has no kernel for {dtype} on {target!r}.", advice=advice)
