"""Special functions, by SciPy and by CuPy's counterpart of it."""

from __future__ import annotations

from typing import Any

from cinn.lowering.library.routines import on_gpu, on_host
from cinn.prim.errors import UnsupportedError
from cinn.prim.special import SPECIAL

on_host(SPECIAL)


@on_gpu(SPECIAL)
def special(cupy: Any, *arrays: Any, function: str, dtypes: Any) -> Any:
    import cupyx.scipy.special

    routine = getattr(cupyx.scipy.special, "zeta" if function == "_zeta" else function, None)
    if routine is None:
        raise UnsupportedError(f"CuPy has no `scipy.special.{function}`, so it cannot run on a GPU.")
    results = routine(*arrays)
    return results if len(dtypes) > 1 else [results]
