"""Writes the statements of a loop kernel, block by block."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cinn.lowering.ir.nodes import Apply, Const, Scalar
from cinn.lowering.ir.statements import (
    Carry,
    Declare,
    Element,
    Fail,
    For,
    If,
    Let,
    Memory,
    Read,
    Selected,
    Statement,
    Variable,
    Write,
)
from cinn.lowering.loops import dependence
from cinn.lowering.loops.arithmetic import Arithmetic, Point
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.core.ir import current_location
from cinn.prim.symbolic.algebra import Expr, Index, bounds, substitute
from cinn.prim.symbolic.facts import MOST_STEPS, Elements, Facts
from cinn.prim.symbolic.sizes import Size, typical

WRITTEN_OUT = 16  # points of an operation on arrays that need no loop
_SHORT_AXIS = 4  # of a larger one
_GUESSED_STEPS = 16  # of a loop with no bound

Scalars = Sequence[Scalar]


class Blocks(Arithmetic):
    """`memo` has what has been computed on every way to the present place."""

    def __init__(self) -> None:
        super().__init__()
        self.statements: list[Statement] = []
        self.memo: ChainMap[Any, Any] = ChainMap()
        self.sizes: dict[Variable, Size] = {}

    def _term(self, size: Size, atom: Any) -> Any:
        unknown = super()._term(size, atom)
        if type(unknown.meaning) is Size:
            self.sizes[variable := Variable.of(dtypes.int64)] = unknown.meaning
            self.stands_for(variable, unknown)
        return unknown

    def extents(self, shape: Sequence[Any]) -> tuple[Index, ...]:
        return tuple(map(self.size, shape))

    def rough(self, extent: Index) -> int | None:
        """The typical value of an index that depends on symbolic sizes alone."""
        if isinstance(extent, Expr):
            sizes = {x: self.sizes.get(x.meaning) for x in extent.symbols}  # type: ignore[attr-defined]
            if any(size is None for size in sizes.values()):
                return None
            extent = substitute(extent, {x: typical(size) for x, size in sizes.items()})
        return max(extent, 0)  # type: ignore[type-var, return-value]

    @contextlib.contextmanager
    def block(self, facts: Facts = ()) -> Iterator[list[Statement]]:
        outer = self.statements, self.memo
        self.statements, self.memo = [], self.memo.new_child()
        try:
            with self.assuming(facts):
                yield self.statements
        finally:
            self.statements, self.memo = outer

    # Simple statements.

    def let(self, op: str, *operands: Scalar, dtype: DType | None = None) -> Scalar:
        x = self.apply(op, *operands, dtype=dtype)
        is_float = any(each.dtype in dtypes.FLOAT for each in (x, *operands))
        if isinstance(x, Apply) and x not in self.memo and (is_float or op not in ("select", "bitcast", "cast")):
            self.memo[x] = True
            self.statements.append(Let(x, current_location.get()))
        return x

    def local(self, dtype: DType, shape: Sequence[int]) -> Memory:
        self.statements.append(Declare(memory := Memory(dtype, tuple(shape), math.prod(shape))))
        return memory

    def element(self, memory: Memory, point: Point) -> Element:
        return Element(memory, self.scalar(self.flat(point, memory.shape)), Elements(point, self.known))

    def read(self, element: Element) -> Scalar:
        self.statements.append(Read(variable := Variable.of(element.memory.dtype), element))
        if self.is_int64(variable):
            self.index(variable)  # Its unknown is then older than the loops that follow.
        return variable

    def write(self, element: Element, value: Scalar) -> None:
        self.statements.append(Write(element, value))

    def check(self, fault: Scalar, site: Callable[[], int]) -> None:
        failed = self.is_true(fault)
        if not isinstance(failed, Const) or failed.value:
            self.statements.append(Fail(failed, fault, site()))
            self.known += self.facts(failed, False)

    # Branches and loops.

    def choose(
        self, condition: Scalar, if_true: Callable[[], Scalars], if_false: Callable[[], Scalars] = list
    ) -> list[Scalar]:
        if isinstance(condition, Const):
            return list(if_true() if condition.value else if_false())
        with self.block(self.facts(condition, True)) as first:
            taken = if_true()
        with self.block(self.facts(condition, False)) as second:
            others = if_false()
        results = [Selected(Variable.of(x.dtype), x, y) for x, y in zip(taken, others, strict=True)]
        self.statements.append(If(condition, first, second, results))
        return [each.variable for each in results]

    def loop(
        self,
        limits: Sequence[Index],
        first: Scalars,
        step: Callable[[Index, list[Scalar]], Scalars],
        exits: bool = False,
        any_order: bool = False,
        is_users: bool = False,
    ) -> list[Scalar]:
        """`step(counter, carries)` for each number below all the `limits`."""
        stop = limits[0]
        for limit in limits[1:]:
            stop = self.on_indices("minimum", stop, limit)
        if bounds(stop)[1] <= 0:
            return list(first)
        counter, variables = Variable.of(dtypes.int64), [Variable.of(x.dtype) for x in first]
        unknown, facts = self.counter(stop, *(limit for limit in limits if limit is not stop))
        self.stands_for(counter, unknown)
        with self.block(facts) as body:
            following = step(unknown, list(variables))
        carries = [Carry(*each, Variable.of(each[0].dtype)) for each in zip(variables, first, following, strict=True)]
        most, exact = unknown.high + 1, self.rough(stop)
        guess = next((n // 2 + 1 for n in map(self.rough, limits) if n is not None and n < MOST_STEPS), None)
        steps = (
            exact
            if exact is not None and exact < MOST_STEPS
            else guess or (most // 2 + 1 if most < 2**24 else _GUESSED_STEPS)
        )
        loop = For(counter, self.scalar(0), self.scalar(stop), carries, body, steps, most, exits, is_users=is_users)
        loop.is_guess = steps == _GUESSED_STEPS and most >= 2**24 and not guess
        loop.location = current_location.get()
        loop.obstacle = dependence.obstacle(self, loop, unknown, any_order)
        self.statements.append(loop)
        return [carry.result for carry in carries]

    def each(self, shape: Sequence[Index], visit: Callable[[Point], object]) -> None:
        """Visits the points of an array in C order."""
        self.fold(shape, [], lambda point, _: (visit(point), [])[1])

    def fold(
        self, shape: Sequence[Index], first: Scalars, step: Callable[[Point, list[Scalar]], Scalars]
    ) -> list[Scalar]:
        """The state after `step` has taken it through all the points. It may regroup floats."""
        points = [range(extent) for extent in shape if not isinstance(extent, Expr)]
        is_few = len(points) == len(shape) and math.prod(map(len, points)) <= WRITTEN_OUT
        written_out, room = list[bool](), WRITTEN_OUT if is_few else _SHORT_AXIS
        for extent in reversed(shape):
            written_out.insert(0, fits := not isinstance(extent, Expr) and extent <= room)
            room //= max(extent, 1) if fits else 1  # type: ignore[type-var, operator]

        def from_axis(point: Point, state: list[Scalar]) -> list[Scalar]:
            if len(point) == len(shape):
                return list(step(point, state))
            extent = shape[len(point)]
            if not written_out[len(point)]:
                return self.loop(
                    [extent], state, lambda counter, now: from_axis((*point, counter), now), any_order=True
                )
            for item in range(extent):  # type: ignore[arg-type]
                state = from_axis((*point, item), state)
            return state

        return from_axis((), list(first))


def points_of(shape: Sequence[int]) -> Iterator[Point]:
    return itertools.product(*map(range, shape))
