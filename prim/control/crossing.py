"""Takes what is known about discarded elements into and out of loops, branches and checkpoints, as bool arrays."""

from __future__ import annotations

from cinn.prim.base import dtypes
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.transforms import liveness
from cinn.prim.transforms.cotangents import Cotangent


def entering(cotangent: Cotangent | None) -> Cotangent | None:
    """The cotangent as a nested graph should have it. Its mask is made out here, and so only once."""
    if cotangent is None or (live := cotangent.firm) is None:
        return cotangent and Cotangent(cotangent.value)
    inner = live if live.flags is None else liveness.of_value(live.shape, live.whole.value)
    return Cotangent(cotangent.value, inner, inner)


def mask_shape(cotangent: Cotangent | None, rank: int) -> Shape | None:
    """That of its mask, or None if it has none that is worth passing on. With no cotangent, nothing is live."""
    if cotangent is None:
        return (1,) * rank
    live = cotangent.firm
    return None if live is None or live.whole.is_wasteful else live.whole.shape


def mask_of(cotangent: Cotangent | None, shape: Shape) -> Value:
    """A mask of this shape that has all its live elements."""
    if cotangent is None or cotangent.firm is None:
        return full(shape, cotangent is not None, dtypes.bool_)
    live = liveness.any_along(cotangent.firm, [axis for axis, size in enumerate(shape) if size == 1])
    return full(shape, True, dtypes.bool_) if live is None else layout.broadcast_to(live.whole.value, shape)


def with_mask(value: Value, mask: Value | None) -> Cotangent:
    live = None if mask is None else liveness.of_value(value.shape, mask)
    return Cotangent(value, live, live)
