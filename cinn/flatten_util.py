"""A tree of arrays as one vector, as in `jax.flatten_util`."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

import cinn.numpy as xp
from cinn import tree as _tree
from cinn.prim.base.errors import ShapeError

__all__ = ["ravel_pytree"]


def ravel_pytree(pytree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The leaves end to end, in their common dtype, and the function that makes such a vector a tree again."""
    leaves, treedef = _tree.flatten(pytree)
    arrays = [xp.asarray(leaf) for leaf in leaves]
    types = [(x.shape, x.dtype) for x in arrays]
    ends = list(accumulate((math.prod(shape) for shape, _ in types), initial=0))
    mixed = len({dtype for _, dtype in types}) > 1

    def unravel(flat: Any) -> Any:
        if flat.shape != (ends[-1],):
            raise ShapeError(f"This tree has {ends[-1]} elements, but the vector has shape {flat.shape}.")
        pieces = []
        for (shape, dtype), start, stop in zip(types, ends, ends[1:]):
            piece = flat[start:stop].reshape(shape)
            real = piece if dtype.kind == "c" or not mixed else xp.real(piece)
            pieces.append(real.astype(dtype if mixed else flat.dtype))
        return _tree.unflatten(treedef, pieces)

    return xp.concatenate([xp.ravel(x) for x in arrays]) if arrays else np.zeros(0, np.float32), unravel


def __dir__() -> list[str]:
    return __all__
