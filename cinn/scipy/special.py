"""Special functions, as in `jax.scipy.special`, and all of SciPy's other ufuncs."""

from typing import Any

import numpy as _numpy

from cinn._private.exports import exports as _exports
from cinn.prim.routines.special import scipy_ufunc as _scipy_ufunc
from cinn.tracer.dispatch.entries import MissingError as _MissingError
from cinn.tracer.scipy.special import library_entry as _library_entry

_BY_SCIPY = ("beta", "betainc", "exp1", "expi", "expn", "gamma", "gammainc", "gammaincc", "hyp1f1", "poch", "spence")
_from_table, __dir__ = _exports(__name__, "scipy.special.", _BY_SCIPY)


def __getattr__(name: str) -> Any:
    try:
        return _from_table(name)
    except _MissingError:
        if name.startswith("_") or not isinstance(_scipy_ufunc(name), _numpy.ufunc):
            raise
    return _library_entry(name)
