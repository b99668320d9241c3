"""`cinn.Array`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np


class _AnyArray(type):
    def __subclasscheck__(cls, other: type) -> bool:
        lazy = (("cupy", "ndarray"), ("cinn.tracer.core.tracer", "Tracer"))
        loaded = (getattr(sys.modules.get(module), name, ()) for module, name in lazy)
        return other is cls or issubclass(other, (np.ndarray, np.generic, *loaded))

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), cls)


if TYPE_CHECKING:
    Array: TypeAlias = Any
else:

    class Array(metaclass=_AnyArray):
        """For annotations and `isinstance`: NumPy's arrays and scalars, CuPy's arrays, and traced values."""

        __module__ = "cinn"

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            raise TypeError("`cinn.Array` has no instances of its own. Use cinn.numpy.array.")
