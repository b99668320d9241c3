"""The one table of array functions. `entries` defines what it holds, and each section of NumPy's API adds to it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cinn.tracer.dispatch.entries import Function

# NumPy's functions go by their path under `numpy`: "sum", "linalg.norm". Others have a prefix: "scipy.special.erf",
# "nn.relu", "lax.rsqrt". "cinn.linalg.eigh" is what `cinn.numpy` offers where it differs from NumPy, and
# "ndarray.sort" is a method that differs from the function of that name.
TABLE: dict[str, Function] = {}
