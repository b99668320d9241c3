"""How a loop kernel holds an array: as a rule for each element, as a few scalars, or in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cinn.lowering.ir.nodes import Scalar
from cinn.lowering.ir.statements import Element, Memory, Read, Variable, inside
from cinn.lowering.loops.arithmetic import Point
from cinn.lowering.loops.blocks import WRITTEN_OUT, Blocks, points_of
from cinn.prim.base.dtypes import DType, int64
from cinn.prim.symbolic.algebra import Expr, Index
from cinn.prim.symbolic.facts import Elements

MOST_SELECTED = 4  # scalars that an index which is not known may choose among


class TooLarge(Exception):
    """The loop is better left to kernels of its own, for the reason given."""


@dataclass(eq=False)
class Held:
    """One value of an array. `sources` has the memory that its `rule` reads, which must stay as it is until then.

    A view of memory has a `place`, and `is_whole` if it has the elements of one region in C order.
    """

    dtype: DType
    shape: tuple[Index, ...]
    rule: Callable[[Point], Scalar]
    sources: frozenset[Memory] = frozenset()
    cost: int = 0  # of one element, in additions
    depth: int = 0
    place: Callable[[Point], Element] | None = None
    is_whole: bool = False
    cells: list[Scalar] | None = field(default=None, repr=False)
    is_unset: bool = False

    @property
    def size(self) -> int | None:
        extents = [extent for extent in self.shape if not isinstance(extent, Expr)]
        return math.prod(extents) if len(extents) == len(self.shape) else None

    @property
    def is_small(self) -> bool:
        return self.size is not None and self.size <= WRITTEN_OUT

    @property
    def memory(self) -> Memory:
        (memory,) = self.sources
        return memory


class Arrays(Blocks):
    def at(self, x: Held, point: Point) -> Scalar:
        if (x, point) not in self.memo:
            self.memo[x, point] = x.rule(point)
        return self.memo[x, point]

    def of_cells(self, dtype: DType, shape: Sequence[Index], cells: Sequence[Scalar]) -> Held:
        def rule(point: Point) -> Scalar:
            position = self.flat(point, shape)
            if not isinstance(position, Expr):
                return cells[position] if cells else self.const(0, dtype)
            chosen = cells[0]
            for number, cell in enumerate(cells[1:], 1):
                chosen = self.let("select", self.apply("eq", self.scalar(position), self.scalar(number)), cell, chosen)
            return chosen

        return Held(dtype, tuple(shape), rule, cells=list(cells))

    def cells(self, x: Held) -> list[Scalar]:
        return x.cells if x.cells is not None else [self.at(x, point) for point in points_of(x.shape)]  # type: ignore[arg-type]

    def in_memory(self, memory: Memory) -> Held:
        return self._of_place(memory, memory.shape, lambda point: self.element(memory, point), True)

    def _of_place(
        self, memory: Memory, shape: Sequence[Index], place: Callable[[Point], Element], is_whole: bool
    ) -> Held:
        return Held(
            memory.dtype,
            tuple(shape),
            lambda point: self.read(place(point)),
            frozenset([memory]),
            1,
            0,
            place,
            is_whole,
        )

    def viewed(self, x: Held, shape: Sequence[Index], origin: Callable[[Point], Point], is_whole: bool = False) -> Held:
        """The array whose element at each point is that of `x` at its `origin`."""
        if place := x.place:
            return self._of_place(x.memory, shape, lambda point: place(origin(point)), is_whole and x.is_whole)
        return Held(
            x.dtype,
            tuple(shape),
            lambda point: self.at(x, origin(point)),
            x.sources,
            x.cost,
            x.depth + 1,
            is_unset=x.is_unset,
        )

    def reshaped(self, x: Held, shape: Sequence[Index]) -> Held:
        if x.cells is not None:
            return self.of_cells(x.dtype, shape, x.cells)
        return (
            x
            if x.shape == tuple(shape)
            else self.viewed(x, shape, lambda point: self.regrouped(point, shape, x.shape), True)
        )

    def row(self, x: Held, index: Index) -> Held:
        return self.viewed(x, x.shape[1:], lambda point: (index, *point), True)

    def fresh(self, dtype: DType, shape: Sequence[Index]) -> Held:
        if any(isinstance(extent, Expr) for extent in shape):
            raise TooLarge("a step needs an array of a symbolic size")
        return self.in_memory(self.local(dtype, shape))  # type: ignore[arg-type]

    def stored(self, x: Held) -> Held:
        """A copy, in a new local array."""
        return self.assign(self.fresh(x.dtype, x.shape), x)

    def snapshot(self, x: Held) -> Held:
        """The same value, which no later write can change."""
        return self.of_cells(x.dtype, x.shape, self.cells(x)) if x.is_small else self.stored(x)

    def assign(self, target: Held, x: Held, op: str | None = None, mask: Held | None = None) -> Held:
        """Stores `x`, or combines it, where `mask` holds. Gives what the view `target` then holds."""
        place = target.place
        assert place is not None
        if x.is_unset or (not op and x.is_whole and target.is_whole and x.sources == target.sources):
            return replace(target)
        x, mask = (each and self._safe_for(target, each) for each in (x, mask))  # type: ignore[assignment]

        def store(point: Point) -> list[Scalar]:
            element, value = place(point), self.at(x, point)
            self.write(element, self.let(op, self.read(element), value) if op else value)
            return []

        self.each(
            target.shape,
            lambda point: self.choose(self.at(mask, point), lambda: store(point)) if mask else store(point),
        )
        return replace(target)

    def _safe_for(self, target: Held, x: Held) -> Held:
        """`x`, unless storing to one element of `target` may change another element of it."""
        if target.memory not in x.sources:
            return x
        if x.is_small:
            return self.snapshot(x)
        assert target.place is not None
        (point, facts), (elsewhere, more) = self._anywhere(target.shape), self._anywhere(target.shape)
        with self.block((*facts, *more)) as trial:
            own, any_other = target.place(point).place, target.place(elsewhere).place
            self.at(x, point)
        reads: list[Elements] = [
            it.element.place for it in inside(trial) if isinstance(it, Read) and it.element.memory is target.memory
        ]
        return x if all(read.point == own.point or read.misses(any_other) for read in reads) else self.stored(x)

    def _anywhere(self, shape: Sequence[Index]) -> tuple[Point, tuple[Index, ...]]:
        pairs = [self.counter(extent) for extent in shape]
        for counter, _ in pairs:
            self.stands_for(Variable.of(int64), counter)
        return tuple(0 if extent == 1 else pair[0] for extent, pair in zip(shape, pairs)), tuple(
            x for _, facts in pairs for x in facts
        )
