"""Special functions, by SciPy and by CuPy's counterpart of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from cinn.lowering.library.routines import on_gpu, on_host
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.routines.special import SPECIAL

on_host(SPECIAL)


def cupy_routine(function: str, is_complex: bool) -> Any:
    import cupyx.scipy.special

    name = "zeta" if function == "_zeta" else function
    routine = getattr(cupyx.scipy.special, name, None)
    if routine is None or (is_complex and "D" not in "".join(getattr(routine, "types", "D"))):
        problem = f"CuPy has no `scipy.special.{name}`{' of complex numbers' * is_complex}, so it cannot run on a GPU."
        raise UnsupportedError(problem)
    return routine


@on_gpu(SPECIAL)
def special(cupy: Any, *arrays: Any, function: str, dtypes: Any) -> Any:
    routine = cupy_routine(function, any(x.dtype.kind == "c" for x in arrays))
    # As in SciPy, single precision is computed in double.
    wide = {"f": np.float64, "c": np.complex128}
    results = routine(*(x.astype(wide.get(x.dtype.kind, x.dtype), copy=False) for x in arrays))
    return results if len(dtypes) > 1 else [results]
