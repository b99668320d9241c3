"""The primitive of an operation that a user declares. Its rules arrive as functions on Values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.control.loop import one_by_one
from cinn.prim.core.ir import ArrayType, Keyed, Primitive, Tangent, Value, current_location
from cinn.prim.symbolic.sizes import Dim


@dataclass(frozen=True)
class Signature(Keyed):
    """One way of calling the operation. `key` has the types and bits of `options`, the user's keyword arguments."""

    inputs: tuple[ArrayType, ...]
    outputs: tuple[ArrayType, ...]
    key_of_options: str
    options: dict[str, Any] = field(compare=False)

    @property
    def key(self) -> Any:
        return self.outputs, self.key_of_options

    def __str__(self) -> str:
        return str(self.options)


class Rules(Protocol):
    """A rule that the user has not given returns None."""

    def evaluate(self, arrays: Sequence[Any], use: Signature) -> list[Any]: ...

    def transpose(
        self, cotangents: Sequence[Tangent], linear: Sequence[bool], inputs: Sequence[Value], use: Signature
    ) -> Sequence[Tangent] | None: ...

    def batch(
        self, size: Dim, batched: Sequence[bool], inputs: Sequence[Value], use: Signature
    ) -> list[Value] | None: ...


class CustomPrimitive(Primitive):
    """A derivative rule is not here: it belongs to a call around the node, as that of `custom_jvp` does."""

    needs_valid_inputs = True
    multiple = True
    takes_dense = True

    def __init__(self, name: str, rules: Rules) -> None:
        self.name, self.rules = name, rules

    def infer(self, *inputs: ArrayType, use: Signature) -> list[ArrayType]:
        if inputs != use.inputs:
            raise ShapeError(f"`{self.name}` was traced for {use.inputs}, not for {inputs}.")
        return list(use.outputs)

    def evaluate(self, *arrays: Any, use: Signature) -> list[Any]:
        return self.rules.evaluate(arrays, use)

    def tangent(self, *arguments: Any, use: Signature) -> Any:
        advice = "Give `custom_op` a `jvp`, or wrap the operation in `cinn.custom_vjp`."
        raise UnsupportedError(f"`{self.name}` has no derivative.", current_location.get(), advice)

    def transpose(self, cotangents: Any, linear: Any, *inputs: Value, use: Signature) -> Sequence[Tangent]:
        found = self.rules.transpose(cotangents, linear, inputs, use)
        if found is None:
            problem = f"A derivative rule applies `{self.name}` to a tangent, so reverse mode needs its transpose."
            raise UnsupportedError(problem, current_location.get(), "Give `custom_op` a `transpose`.")
        return found

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, use: Signature) -> list[Value]:
        found = self.rules.batch(size, batched, inputs, use)
        return one_by_one(size, batched, inputs, partial(self.bind, use=use)) if found is None else found
