"""Reads the integer arithmetic of a graph as indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cinn.prim.base import dtypes
from cinn.prim.control import ranges
from cinn.prim.core.ir import Value
from cinn.prim.ops.elementwise import CAST, Elementwise
from cinn.prim.ops.layout import BROADCAST, RESHAPE, SLICE
from cinn.prim.ops.literals import IOTA, uniform_value
from cinn.prim.symbolic.algebra import Expr, Index
from cinn.prim.symbolic.facts import Facts, IntegerReader, Unknown
from cinn.prim.symbolic.sizes import is_symbolic

_DEEPEST = 40  # of the operations behind one index


class Context:
    """One use of a graph. `bound` has the index, or the outer value, that each of its scalars stands for."""

    def __init__(self, facts: Facts = ()) -> None:
        self.facts, self.bound = facts, dict[Value, Any]()


class InContext(NamedTuple):
    value: Value
    scope: Context


def difference(a: Value, b: Value) -> int | None:
    """`a - b` for int64 scalars, if that is always the same."""
    indices, region = Indices(), Context()
    gap = indices.index(InContext(a, region)) - indices.index(InContext(b, region))
    return None if isinstance(gap, Expr) else gap


class Indices(IntegerReader):
    def __init__(self) -> None:
        super().__init__()
        self._depth = 0

    def is_int64(self, x: InContext) -> bool:
        return x.value.dtype == dtypes.int64

    def operation(self, x: InContext) -> tuple[str, Sequence[InContext]]:
        node = x.value.node
        if node is None or not isinstance(node.primitive, Elementwise):
            return "", ()
        return node.primitive.name, [InContext(operand, x.scope) for operand in node.inputs]

    def index(self, x: InContext) -> Index:
        """For an array, any one of its elements."""
        value, scope = x
        known = scope.bound.get(value)
        if known is None:
            self._depth += 1
            known = self._computed(x) if self._depth < _DEEPEST else self.unknown()
            self._depth -= 1
            if not value.shape:
                scope.bound[value] = known
        return self.index(known) if type(known) is InContext else known

    def _computed(self, x: InContext) -> Index:
        node = x.value.node
        if (number := uniform_value(x.value)) is not None:
            return int(number)
        if node and node.primitive in (BROADCAST, RESHAPE):
            return self.index(InContext(node.inputs[0], x.scope))
        if node and node.primitive is IOTA:
            return self.anywhere(node.params["shape"][node.params["axis"]])
        if node and node.primitive is SLICE and node.inputs[0].made_by(IOTA) and x.value.shape == (1,):
            return self.size(node.params["starts"][0])
        op, operands = self.operation(x)
        if op and op != CAST.name and (op != "select" or not x.value.shape):
            return self.result(op, operands, None)
        low, high = ranges.value_range(x.value)
        return self.unknown() if is_symbolic(low, high) else self.unknown((low, high))

    def anywhere(self, extent: Any) -> Unknown:
        counter, facts = self.counter(self.size(extent))
        counter.facts = facts
        return counter
