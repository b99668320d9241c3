"""The table of rules, one for each of JAX's primitives, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from cinn.prim.base.dtypes import DType
from cinn.prim.core.ir import ArrayType, Shape, Value

F = TypeVar("F", bound=Callable[..., Any])


class Reading(Protocol):
    """The import that is under way."""

    platform: str  # JAX's name for that of the arrays

    def run(self, jaxpr: Any, inputs: Sequence[Value], constants: Sequence[Any] = ()) -> list[Value]:
        """The results of a jaxpr. One that does not hold its own constants is given them."""

    def through(self, function: Callable[..., Any], avals: Sequence[Any], inputs: Sequence[Value]) -> list[Value]:
        """The results of a function on JAX's arrays, which JAX traces for these abstract values."""


class Equation(NamedTuple):
    """One use of a primitive. `types` are those of its results."""

    eqn: Any
    params: dict[str, Any]
    types: list[ArrayType]
    reading: Reading

    @property
    def shape(self) -> Shape:
        return self.types[0].shape

    @property
    def dtype(self) -> DType:
        return self.types[0].dtype


class Rule(NamedTuple):
    """`apply(equation, *inputs)` gives a Value or a list of them.

    A random key is held as its words, on a last axis. A rule that `moves_elements` is applied to each word in turn.
    """

    apply: Callable[..., Any]
    moves_elements: bool = False


RULES: dict[str, Rule] = {}


def rule(*names: str, moves_elements: bool = False) -> Callable[[F], F]:
    def add(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, moves_elements)))
        return function

    return add
