"""Calling Python from a compiled function, for its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cinn._private.shapes import type_of
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.tracer import eager
from cinn.tracer.capture import callbacks
from cinn.tracer.core import pytrees
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import user_location

_VMAP_METHODS = (None, "sequential", "sequential_unrolled", "expand_dims", "broadcast_all")


def pure_callback(
    callback: Callable[..., Any], result_shape_dtypes: Any, *args: Any, vmap_method: str | None = None, **kwargs: Any
) -> Any:
    """`callback(*args, **kwargs)` on NumPy arrays, which gives a tree of the promised shapes and dtypes.

    Under `vmap` it is called for each lane, or with the `vmap_method` "expand_dims" or "broadcast_all" once for all.
    """
    if not callable(callback):
        raise DTypeError(f"A function is needed here, not {type(callback).__name__}.", user_location())
    if vmap_method not in _VMAP_METHODS:
        raise ShapeError(f"`vmap_method` must be one of {_VMAP_METHODS}, not {vmap_method!r}.", user_location())
    leaves, tree = pytrees.flatten(result_shape_dtypes)

    def call(args: Any, kwargs: Any) -> Any:
        return callbacks.pure_callback(callback, args, kwargs, tree, list(map(type_of, leaves)), vmap_method)

    return eager.evaluate_call(call, (args, kwargs), {}) if current_frame.get() is None else call(args, kwargs)
