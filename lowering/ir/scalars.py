"""Makes the scalars of one kernel: equal ones are shared, and what indices decide is folded away."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from cinn.lowering.ir.nodes import (
    Apply,
    Combiner,
    Const,
    Load,
    Param,
    Placeholder,
    Position,
    Range,
    Reduced,
    Reduction,
    Scalar,
    Within,
    walk,
)
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.ops.reductions import identity
from cinn.prim.symbolic.algebra import Index, Symbol, bounds, symbols
from cinn.prim.symbolic.sizes import Size

S = TypeVar("S", bound=Scalar)

_COMPARISONS = {"eq", "ne", "lt", "le"}
_INDEX_LIMIT = 2**31  # Folding integer arithmetic into an index must not widen the kernel's indices.
_INT64 = (-(2**63), 2**63 - 1)


def verdict(range_: Range) -> bool | None:
    """Whether the range holds everywhere or nowhere, if the index's bounds settle it."""
    low, high = bounds(range_.position)
    if high < 0 or low >= range_.extent:
        return False
    return True if low >= 0 and high < range_.extent else None


class Builder:
    def __init__(self) -> None:
        self._made: dict[Any, Any] = {}

    def _share(self, key: Any, make: Callable[[], S]) -> S:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def const(self, value: Any, dtype: DType) -> Const:
        if type(value) is Size:
            return self.cast(self.position(value), dtype)  # type: ignore[return-value]
        number: Any = np.asarray(value, dtype)[()]
        return self._share((dtype, np.asarray(number).tobytes()), lambda: Const(dtype, (), frozenset(), number))

    def position(self, index: Index) -> Scalar:
        if isinstance(index, int) and type(index) is not Size:
            return self.const(index, dtypes.int64)
        return self._share(index, lambda: Position(dtypes.int64, (), symbols(index), index))

    def within(self, range_: Range) -> Scalar:
        if (known := verdict(range_)) is not None:
            return self.const(known, dtypes.bool_)
        return self._share(range_, lambda: Within(dtypes.bool_, (), symbols(range_.position), range_))

    def load(self, param: Param, index: Index, mask: Sequence[Range] = (), offset: Scalar | None = None) -> Scalar:
        ranges = tuple(range_ for range_ in mask if not verdict(range_))
        operands = (offset,) if offset else ()
        depends = symbols(index, *(range_.position for range_ in ranges)).union(*(x.depends for x in operands))
        return self._share(
            (param, index, ranges, offset), lambda: Load(param.dtype, operands, depends, param, index, ranges)
        )

    def cast(self, x: Scalar, dtype: DType) -> Scalar:
        if x.dtype == dtype:
            return x
        if isinstance(x, Const) and x.dtype in dtypes.HALF and dtype == dtypes.float32:
            return self.const(x.value, dtype)
        return self._apply("cast", (x,), dtype)

    def apply(self, op: str, *operands: Scalar, dtype: DType | None = None) -> Scalar:
        """The elementwise primitive `op`. `dtype` is that of a `cast` or `bitcast`."""
        if op == "select":
            condition, x, y = operands
            if isinstance(condition, Const) or x is y:
                return x if x is y or (isinstance(condition, Const) and condition.value) else y
            return self._apply(op, operands, x.dtype)
        if dtype is not None:
            return self.cast(operands[0], dtype) if op == "cast" else self._apply(op, operands, dtype)
        given = operands[0].dtype
        result = dtypes.bool_ if op in _COMPARISONS else given
        if given in dtypes.HALF:  # As in NumPy, each operation is done in float32 and rounded.
            return self.cast(self.apply(op, *(self.cast(x, dtypes.float32) for x in operands)), result)
        if given == dtypes.int64 and len(operands) == 2 and (folded := self._on_indices(op, *operands)):
            return folded
        if given == dtypes.bool_ and op in ("and", "or"):
            for known, other in (operands, operands[::-1]):
                if isinstance(known, Const):
                    return other if bool(known.value) == (op == "and") else known
        return self._apply(op, operands, result)

    def _apply(self, op: str, operands: tuple[Scalar, ...], dtype: DType) -> Apply:
        key = (op, dtype, *operands)
        if key not in self._made:
            self._made[key] = Apply(dtype, operands, frozenset().union(*[x.depends for x in operands]), op)
        return self._made[key]

    def _on_indices(self, op: str, x: Scalar, y: Scalar) -> Scalar | None:
        a, b = as_index(x), as_index(y)
        if a is None or b is None:
            return None
        low, high = bounds(b - a)
        if op in ("lt", "le", "eq") and high - low < _INDEX_LIMIT:
            gap = b - a - (op == "lt")
            return self.within(Range(gap, 1 if op == "eq" else max(high, 0) + 1))
        if op in ("maximum", "minimum") and (low >= 0 or high <= 0):
            return y if (low >= 0) == (op == "maximum") else x
        if op in ("add", "sub") or (op == "mul" and isinstance(a, int) != isinstance(b, int)):
            result = a + b if op == "add" else a - b if op == "sub" else a * b
            return self.position(result) if max(map(abs, bounds(result))) < _INDEX_LIMIT else None
        return None

    def reduced(self, combiner: Combiner, over: Sequence[Symbol], operands: Sequence[Scalar], item: int) -> Reduced:
        depends = frozenset().union(*(x.depends for x in operands)).difference(over)
        reduction = self._share(
            (combiner, *over, *operands),
            lambda: Reduction(operands[0].dtype, tuple(operands), depends, combiner, tuple(over)),
        )
        return self._share((reduction, item), lambda: Reduced(operands[item].dtype, (reduction,), depends, item))

    def combine(self, combiner: Combiner, left: Sequence[Scalar], right: Sequence[Scalar]) -> list[Scalar]:
        """One application of `combiner`, written out."""
        made: dict[Scalar, Scalar] = dict(zip((*combiner.left, *combiner.right), (*left, *right)))
        for scalar in walk(combiner.result, made):
            assert isinstance(scalar, Apply)
            made[scalar] = self.apply(scalar.op, *(made[x] for x in scalar.operands))
        return [made[scalar] for scalar in combiner.result]


def as_index(x: Scalar) -> Index | None:
    """An int64 scalar as an index, if it is one."""
    if isinstance(x, Const):
        return int(x.value) if abs(int(x.value)) < _INDEX_LIMIT else None
    return x.index if isinstance(x, Position) else None


def interval(x: Scalar, depth: int = 4) -> tuple[int, int]:
    """Bounds on an int64 scalar, from the clamps and sums among its last `depth` operations."""
    if (index := as_index(x)) is not None:
        return bounds(index)
    if depth and isinstance(x, Apply) and x.op in ("maximum", "minimum", "add"):
        pick: Any = {"maximum": max, "minimum": min, "add": sum}[x.op]
        low, high = map(pick, zip(*(interval(operand, depth - 1) for operand in x.operands)))
        if _INT64[0] <= low and high <= _INT64[1]:
            return low, high
    return _INT64


@cache
def combiner(op: str, state: tuple[DType, ...]) -> Combiner:
    """The elementwise primitive `op`; with an int64 position as second state, the first place where it is reached."""
    b = Builder()
    left, right = (tuple(Placeholder(dtype, (), frozenset()) for dtype in state) for _ in range(2))
    start = b.const(identity(op, state[0]), state[0])
    if len(state) == 1:
        return Combiner(op, (start,), left, right, (b.apply(op, *left, *right),))
    (x, i), (y, j) = left, right
    better = b.apply("lt", y, x) if op == "maximum" else b.apply("lt", x, y)
    earlier = b.apply("lt", i, j)
    wins = b.apply("or", better, b.apply("and", b.apply("eq", x, y), earlier))
    if state[0] in dtypes.FLOAT:
        first_nan = b.apply("and", b.apply("ne", x, x), b.apply("or", b.apply("eq", y, y), earlier))
        wins = b.apply("or", wins, first_nan)
    result = (b.apply("select", wins, x, y), b.apply("select", wins, i, j))
    return Combiner(f"arg{op}", (start, b.const(_INT64[1], dtypes.int64)), left, right, result)
