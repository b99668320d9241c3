"""Operations across the lanes of a `vmap` that has a name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from cinn.prim.base.errors import UnsupportedError
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value, current_location
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.layout import all_batched, move_axis
from cinn.prim.ops.reductions import reduce
from cinn.prim.symbolic.sizes import Dim


def out_of_step() -> NoReturn:
    raise UnsupportedError(
        "The lanes of a `vmap` cannot exchange values in a loop or a branch that they do not go through together.",
        current_location.get(),
        "Call the collective outside it, or use np.where.",
    )


class Across(Primitive):
    """The `x` of all `count` lanes, stacked or else summed.

    `lane` is the lane's number. Only the `vmap` that is meant maps it, which is how that one tells its own nodes.
    """

    name = "across"

    def infer(self, x: ArrayType, lane: ArrayType, count: Dim, stacked: bool) -> ArrayType:
        return ArrayType((count, *x.shape), x.dtype) if stacked else x

    def expansion(self, params: dict[str, Any]) -> Any:
        out_of_step()  # It is still here only if `vmap` ran the lanes one at a time, where they cannot exchange values.

    def evaluate(self, *arrays: Any, **params: Any) -> Any:
        out_of_step()

    def tangent(self, tangents: Any, result: Value, x: Value, lane: Value, **params: Any) -> Tangent:
        return self.bind(tangents[0], lane, **params)

    def transpose(
        self, cotangent: Value, linear: Any, x: Value, lane: Value, count: Dim, stacked: bool
    ) -> list[Tangent]:
        total = self.bind(cotangent, lane, count=count, stacked=False)
        return [gather(total, [lane], [0]) if stacked else total, None]

    def batch(self, size: Dim, batched: Sequence[bool], x: Value, lane: Value, count: Dim, stacked: bool) -> Value:
        if not batched[1]:
            result = self.bind(x, lane, count=count, stacked=stacked)
            return move_axis(result, 1, 0) if stacked else result
        (x,) = all_batched(size, batched, [x])
        return x if stacked else reduce("add", x, [0])


ACROSS = Across()
