"""The types of the arrays that stand for JAX's abstract values."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax._src.random.prng import PRNGKeyArray

from cinn.prim.base import dtypes
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.core.ir import ArrayType, Shape, current_location


def key_shape(aval: Any) -> Shape | None:
    """The shape of the words of one random key, if the array holds keys."""
    impl = getattr(getattr(aval, "dtype", None), "_impl", None)
    return None if impl is None else tuple(impl.key_shape)


def type_of(aval: Any) -> ArrayType:
    """A token, and the derivative in an integer, hold nothing: they are bools that are never read."""
    if type(aval).__name__ == "AbstractToken":
        return ArrayType((), dtypes.bool_)
    if isinstance(aval, jax.core.ShapedArray):
        if (words := key_shape(aval)) is not None:
            return ArrayType((*aval.shape, *words), dtypes.uint32)
        if aval.dtype == jax.dtypes.float0:
            return ArrayType(aval.shape, dtypes.bool_)
        if aval.dtype in dtypes.ALL:
            return ArrayType(aval.shape, np.dtype(aval.dtype))
    raise UnsupportedError(f"JAX's type {aval} is not supported.", current_location.get())


def host_array(x: Any, type_: ArrayType) -> np.ndarray:
    """One of JAX's arrays, or anything that JAX takes for one, as a NumPy array of that type."""
    if key_shape(x) is not None:
        x = x._base_array
    elif getattr(x, "dtype", None) == jax.dtypes.float0:
        return np.zeros(*type_)
    return np.asarray(x, type_.dtype)


def as_jax_sees(array: Any, aval: Any) -> Any:
    """What an array of the type of `aval` stands for."""
    if key_shape(aval) is not None:
        return PRNGKeyArray(aval.dtype._impl, array)
    return np.zeros(aval.shape, aval.dtype) if aval.dtype == jax.dtypes.float0 else array
