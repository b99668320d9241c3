"""The update that leaves alone the elements which a mask does not choose."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError
from cinn.prim.core.ir import ArrayType, Primitive, Shape, Tangent, Value
from cinn.prim.ops.elementwise import select
from cinn.prim.ops.layout import SLICE, UPDATE_SLICE, Axes, all_batched, slice_, update_slice
from cinn.prim.ops.literals import instantiate
from cinn.prim.symbolic.sizes import Dim


class MaskedUpdate(Primitive):
    """`update_slice` where `mask` holds. It equals `as_select`, but in place it stores only those elements."""

    name = "masked_update"

    def infer(self, base: ArrayType, update: ArrayType, mask: ArrayType, starts: Shape, steps: Axes) -> ArrayType:
        if mask != ArrayType(update.shape, dtypes.bool_):
            raise DTypeError(f"An update of type {update} cannot take the mask {mask}.")
        return UPDATE_SLICE.infer(base, update, starts, steps)

    def evaluate(self, base: Any, update: Any, mask: Any, starts: Shape, steps: Axes) -> Any:
        old = SLICE.evaluate(base, starts, steps, update.shape)
        return UPDATE_SLICE.evaluate(base, np.where(mask, update, old), starts, steps)

    def fold(self, base: Value, update: Value, mask: Value, starts: Shape, steps: Axes) -> Value | None:
        return base if 0 in update.shape else None

    def tangent(self, tangents: Sequence[Tangent], result: Value, *inputs: Value, starts: Shape, steps: Axes) -> Value:
        base, update, mask = inputs
        return as_select(instantiate(tangents[0], base), instantiate(tangents[1], update), mask, starts, steps)

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, starts: Shape, steps: Axes) -> Value:
        return self.bind(*all_batched(size, batched, inputs), starts=(0, *starts), steps=(1, *steps))


MASKED_UPDATE = MaskedUpdate()


def as_select(base: Value, update: Value, mask: Value, starts: Shape, steps: Axes) -> Value:
    return update_slice(base, select(mask, update, slice_(base, starts, update.shape, steps)), starts, steps)
