"""Random directions, and comparison at a tolerance that suits the dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.tracer.core.operands import host_array


def is_inexact(x: Any) -> bool:
    return isinstance(x, float | complex) or getattr(x, "dtype", None) in dtypes.INEXACT


def direction(like: Any, rng: np.random.Generator) -> Any:
    """A random array of the type of `like`."""
    dtype = getattr(like, "dtype", None) or np.result_type(like)
    parts = rng.standard_normal((2, *getattr(like, "shape", ())))
    return np.asarray(parts[0] + 1j * parts[1] if dtype in dtypes.COMPLEX else parts[0]).astype(dtype)


def precision(arrays: Sequence[Any]) -> float:
    """The machine epsilon of the coarsest of them."""
    kinds = [getattr(x, "dtype", dtypes.float64) for x in arrays if is_inexact(x)]
    return max((float(dtypes.finfo(dtype).eps) for dtype in kinds), default=0.0)


def difference(got: Any, want: Any, rtol: float, atol: float) -> str | None:
    """A description of the worst element that is out of tolerance, or None."""
    got, want = host_array(got), host_array(want)
    if got.shape != want.shape:
        return f"the shape is {got.shape}, not {want.shape}"
    if is_inexact(want):
        got, want = got.astype(np.complex128), want.astype(np.complex128)
        wrong = ~np.isclose(got, want, rtol, atol, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    with np.errstate(invalid="ignore"):
        place = np.unravel_index(np.argmax(np.where(wrong, abs(got * 1.0 - want), -1)), got.shape)
    found, expected = (x[place].item() if x[place].imag else x[place].real.item() for x in (got, want))
    return f"{wrong.sum()} of {wrong.size} elements differ; at {tuple(map(int, place))} it is {found}, not {expected}"


def magnitude(x: Any) -> float:
    """The largest finite modulus."""
    array = np.abs(host_array(x).astype(np.complex128))
    return float(array[np.isfinite(array)].max(initial=0))
