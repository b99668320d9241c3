"""What NumPy decides from the data: shapes, which need known values, and errors, which wait until run time."""

from __future__ import annotations

from typing import Any

import numpy as np

from cinn.prim.base.errors import CinnError, ConcretizationError, ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import checks
from cinn.tracer.core.frames import active_frame, can_look_at, concrete, is_known

_MOST_SEARCHED = 100
KEEP_THE_SHAPE = "Keep the full shape and use a mask with np.where, or call it outside the compiled function."


def deciding_shape(x: Value, name: str, advice: str = KEEP_THE_SHAPE) -> np.ndarray:
    """The array of `x`, on which the shape of the result of the function `name` depends."""
    if not is_known(x) and not can_look_at(x):
        raise ConcretizationError(f"The shape of the result of `{name}` depends on traced data.", advice=advice)
    return concrete(x, f"`{name}`")


def if_constant(x: Value) -> Any:
    """The array of `x` if a short search shows that it depends on no input, and otherwise None."""
    pending, seen = [x], {x}
    while pending:
        node = pending.pop().node
        if node is None or len(seen) > _MOST_SEARCHED:
            return None
        pending += set(node.inputs) - seen
        seen.update(node.inputs)
    return concrete(x, "")


def require(condition: Value, message: str, error: type[CinnError] = ShapeError) -> None:
    """Makes the call raise unless all of `condition` holds. `check_bounds=False` leaves the check out."""
    known = if_constant(condition)
    if active_frame().trace.check_bounds if known is None else not known.all():
        checks.require(condition, message, error)
