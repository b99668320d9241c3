"""Makes the scalars of a loop kernel. Integers become indices, and comparisons that the facts decide fold away."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cinn.lowering.ir.nodes import Apply, Const, Position, Scalar
from cinn.lowering.ir.scalars import Builder
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.ops.elementwise import ELEMENTWISE
from cinn.prim.symbolic.algebra import Expr, Index, bounds, flatten, unflatten
from cinn.prim.symbolic.facts import Facts, IntegerReader, Unknown, differ, follows

Point = tuple[Index, ...]

_EXACT = {"add", "sub", "mul", "and", "or", "xor", "not", "eq", "ne", "lt", "le", "minimum", "maximum"}


class _Scalars(Builder):
    def _on_indices(self, op: str, x: Scalar, y: Scalar) -> None:
        """`Arithmetic` does this, with what it knows at each place."""


class Arithmetic(IntegerReader):
    """`known` has the facts that hold at the place that is being written."""

    def __init__(self) -> None:
        super().__init__()
        self.builder, self.known = _Scalars(), Facts()
        self._indices: dict[Scalar, Index] = {}
        self._positions: dict[Index, Scalar] = {}

    @contextlib.contextmanager
    def assuming(self, facts: Facts = ()) -> Iterator[None]:
        """Also forgets, at its end, what is learnt within."""
        before, self.known = self.known, (*self.known, *facts)
        try:
            yield
        finally:
            self.known = before

    # Between scalars and indices.

    def is_int64(self, x: Scalar) -> bool:
        """Narrower integers count too, since `index` sees to their wrapping around."""
        return x.dtype in dtypes.SIGNED

    def operation(self, x: Scalar) -> tuple[str, Sequence[Scalar]]:
        return (x.op, x.operands) if isinstance(x, Apply) else ("", ())

    def index(self, x: Scalar) -> Index:
        if isinstance(x, Const | Position):
            return int(x.value) if isinstance(x, Const) else x.index
        if x not in self._indices:
            (op, operands), wide = self.operation(x), self.builder.cast(x, dtypes.int64)
            least, greatest = map(int, dtypes.limits(x.dtype))
            if op == "cast" and operands[0].dtype in dtypes.BITS and operands[0].dtype != dtypes.uint64:
                is_read = self.is_int64(operands[0])
                found = self.index(operands[0]) if is_read else self.unknown(_limits(operands[0].dtype), wide)
            else:
                found = self.result(op, operands, wide)
            fits = least <= bounds(found)[0] and bounds(found)[1] <= greatest
            self._indices[x] = found if fits else self.unknown((least, greatest), wide)
        return self._indices[x]

    def stands_for(self, x: Scalar, unknown: Unknown) -> None:
        unknown.meaning, self._indices[x] = x, unknown

    def scalar(self, index: Index) -> Scalar:
        if not isinstance(index, Expr):
            return self.const((index + 2**63) % 2**64 - 2**63, dtypes.int64)
        if isinstance(index, Unknown):
            self._indices.setdefault(index.meaning, index)
            return index.meaning
        if index not in self._positions:
            operands = tuple(x.meaning for x in sorted(index.symbols, key=lambda x: x.key))  # type: ignore[attr-defined]
            self._positions[index] = Position(dtypes.int64, operands, frozenset(), index)
        return self._positions[index]

    # Scalars.

    def const(self, value: Any, dtype: DType) -> Const:
        return self.builder.const(value, dtype)

    def cast(self, x: Scalar, dtype: DType) -> Scalar:
        return self.apply("cast", x, dtype=dtype)

    def apply(self, op: str, *operands: Scalar, dtype: DType | None = None) -> Scalar:
        if all(isinstance(x, Const) and x.dtype in dtypes.BITS for x in operands):
            numbers = [np.asarray(x.value) for x in operands]  # type: ignore[attr-defined]
            if op == "cast" and dtype is not None and dtype in dtypes.BITS:
                return self.const(numbers[0].astype(dtype), dtype)
            if op in _EXACT:
                with np.errstate(all="ignore"):
                    number = np.asarray(ELEMENTWISE[op].function(*numbers))
                return self.const(number, number.dtype)
        if op in ("minimum", "maximum") and self.is_int64(operands[0]):
            gap = (self.index(operands[0]) - self.index(operands[1])) * (1 if op == "maximum" else -1)
            if follows(gap, self.known) or follows(-gap, self.known):
                return operands[0] if follows(gap, self.known) else operands[1]
        if op in ("lt", "le", "eq", "ne") and (outcome := self._compared(op, *operands)) is not None:
            return self.const(outcome, dtypes.bool_)
        x = self.builder.apply(op, *operands, dtype=dtype)
        return self.scalar(self.index(x)) if x.dtype == dtypes.int64 and isinstance(x, Apply) else x

    def _compared(self, op: str, x: Scalar, y: Scalar) -> bool | None:
        if not self.is_int64(x):
            return None
        gap = self.index(y) - self.index(x)
        if op in ("eq", "ne"):
            is_equal = True if gap == 0 else False if differ(gap, 0, self.known) else None
            return None if is_equal is None else is_equal == (op == "eq")
        gap -= op == "lt"
        return True if follows(gap, self.known) else False if follows(-1 - gap, self.known) else None

    def is_case(self, index: Scalar, number: int) -> Scalar:
        """`index == number`, in a form from which facts follow."""
        op, operands = self.operation(index)
        is_flag = op == "cast" and operands[0].dtype == dtypes.bool_ and number == 1
        return operands[0] if is_flag else self.apply("eq", index, self.scalar(number))

    def is_true(self, fault: Scalar) -> Scalar:
        """`fault != 0`, in a form from which facts follow."""
        op, operands = self.operation(fault)
        if op == "cast" and operands[0].dtype == dtypes.bool_:
            return operands[0]
        if op == "select" and isinstance(operands[2], Const) and not operands[2].value:
            inner, given = self.operation(operands[1])
            if (
                inner == "bitcast"
                and self.is_int64(given[0])
                and self._rules_out_zero(operands[0], self.index(given[0]))
            ):
                return operands[0]
        return self.apply("ne", fault, self.const(0, fault.dtype))

    def _rules_out_zero(self, condition: Scalar, index: Index) -> bool:
        op, operands = self.operation(condition)
        return all(
            differ(index, 0, (*self.known, *self.facts(x, True))) for x in (operands if op == "or" else [condition])
        )

    # Indices.

    def on_indices(self, op: str, x: Index, y: Index) -> Index:
        return self.index(self.apply(op, self.scalar(x), self.scalar(y)))

    def below(self, x: Index, y: Index) -> Scalar:
        return self.apply("lt", self.scalar(x), self.scalar(y))

    def clamped(self, index: Index, extent: Index) -> Index:
        return self.on_indices("minimum", self.on_indices("maximum", index, 0), extent - 1)

    def flat(self, point: Point, shape: Sequence[Index]) -> Index:
        if not any(isinstance(extent, Expr) for extent in shape[1:]):
            return flatten(point, [1, *shape[1:]])  # type: ignore[list-item]
        position: Index = 0
        for item, extent in zip(point, shape):
            is_product = isinstance(position, Expr) and isinstance(extent, Expr)
            position = (self.on_indices("mul", position, extent) if is_product else position * extent) + item
        return position

    def regrouped(self, point: Point, before: Sequence[Index], after: Sequence[Index]) -> Point:
        """The same element of an array that is reshaped."""
        if [extent for extent in before if extent != 1] == [extent for extent in after if extent != 1]:
            rest = (item for item, extent in zip(point, before) if extent != 1)
            return tuple(0 if extent == 1 else next(rest) for extent in after)
        position = self.flat(point, before)
        if not any(isinstance(extent, Expr) for extent in after[1:]):
            return unflatten(position, [2 if isinstance(n, Expr) else n for n in after])
        items = []
        for extent in reversed(after[1:]):
            items.append(self.on_indices("rem", position, extent))
            position = self.on_indices("quot", position, extent)
        return (position, *reversed(items))


def _limits(dtype: DType) -> tuple[int, int]:
    least, greatest = dtypes.limits(dtype)
    return int(least), int(greatest)
