"""The routines behind library calls, keyed by (operation, target, dtype)."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from cinn.prim.dtypes import DType
from cinn.prim.errors import UnsupportedError

# `routine(inputs, outputs, **params)` fills the arrays `outputs`. Arrays are NumPy's, or CuPy's on "cuda".
Routine = Callable[..., Any]
R = TypeVar("R", bound=Routine)

_ROUTINES: dict[tuple[str, str, DType], Routine] = {}


def register(op: str, targets: Iterable[str], dtypes: Iterable[DType]) -> Callable[[R], R]:
    """Decorates the routine for `op` when its first input, or with none its first output, has one of `dtypes`."""
    keys = [(op, target, dtype) for dtype in dtypes for target in targets]

    def add(routine: R) -> R:
        for key in keys:
            if key in _ROUTINES:
                raise ValueError(f"`{op}` already has a kernel for {key[2]} on {key[1]!r}.")
        _ROUTINES.update(dict.fromkeys(keys, routine))
        return routine

    return add


def find(op: str, target: str, dtype: DType) -> Routine:
    if (op, target, dtype) not in _ROUTINES:
        known = sorted(f"{key[2]} on {key[1]!r}" for key in _ROUTINES if key[0] == op)
        advice = f"It has kernels for {', '.join(known)}." if known else None
        raise UnsupportedError(f"`{op}` has no kernel for {dtype} on {target!r}.", advice=advice)
    return _ROUTINES[op, target, dtype]
