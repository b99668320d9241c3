"""Computes a kernel's scalars at one place in its loops: on single numbers, or on vectors along one loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import reduce
from typing import Any

from cinn.lowering.cpu.codegen import accesses, arithmetic
from cinn.lowering.cpu.codegen.skipping import Side, Sides
from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg, i64, split_type, vector
from cinn.lowering.ir.nodes import (
    Apply,
    Combiner,
    Const,
    Load,
    Position,
    Range,
    Reduced,
    Reduction,
    Scalar,
    Within,
    walk,
)
from cinn.prim.symbolic.algebra import Expr, Index, Quotient, Remainder, Symbol, bounds, symbols

State = list[Reg]


class LoopContext:
    """What is known inside some loops. A value that does not depend on the loop `along` is a single number.

    The lanes of a vector stand for `along`, `along + 1` and so on; those outside `active` are past the loop's end.
    """

    def __init__(self, f: LlvmFunction, pointers: Sequence[Reg], shared: accesses.Patterns) -> None:
        self.f, self.pointers, self.patterns = f, pointers, shared
        self.loops: dict[Symbol, Reg] = {}
        self.along: Symbol | None = None
        self.lanes = 1
        self.active: Reg | None = None
        self.values: dict[Scalar, Reg] = {}
        self.results: dict[Scalar, State] = {}
        self.kept: Mapping[Scalar, Callable[[LoopContext], Reg]] = {}  # Values to read back and not compute again.
        self.memo: dict[object, Reg] = {}

    def inside(self, loops: Mapping[Symbol, Reg]) -> LoopContext:
        inner = copy(self)
        inner.loops, inner.values = {**self.loops, **loops}, dict(self.values)
        inner.results, inner.memo = dict(self.results), dict(self.memo)
        return inner

    def vectorised(self, along: Symbol, first: Reg, lanes: int, active: Reg | None) -> LoopContext:
        inner = self.inside({along: first})
        inner.along, inner.lanes, inner.active = along, lanes, active
        return inner

    def __contains__(self, scalar: object) -> bool:
        return scalar in self.values or scalar in self.results

    def varies(self, depends: frozenset[Symbol]) -> bool:
        return self.lanes > 1 and self.along in depends

    # Indices.

    def index(self, index: Index) -> Reg:
        """The index in the first lane, as an i64."""
        return self._index(index, "i64")

    def indices(self, index: Index) -> Reg:
        """The index in every lane: as 32-bit numbers if it, and every step on the way to it, fits."""
        return self._index(index, vector("i32" if _reach(index) < 2**30 else "i64", self.lanes))

    def _index(self, index: Index, type_: str) -> Reg:
        if not isinstance(index, Expr):
            return self.f.number(type_, index)
        if (index, type_) not in self.memo:
            self.memo[index, type_] = self._compute_index(index, type_)
        return self.memo[index, type_]

    def _compute_index(self, index: Expr, type_: str) -> Reg:
        f, (element, lanes) = self.f, split_type(type_)
        if lanes > 1 and (index == self.along or self.along not in index.symbols):
            first = self.index(index)
            spread = f.splat(first if element == "i64" else f.convert("trunc", first, element), lanes)
            return f.binary("add", spread, accesses.ramp(element, lanes)) if index == self.along else spread
        if isinstance(index, Symbol):
            return self.loops[index]
        if isinstance(index, Quotient | Remainder):
            lift = max(-(index.operand.low // index.divisor), 0)  # Unsigned division rounds down, as indices do.
            operand, power = self._index(index.operand + lift * index.divisor, type_), _is_power_of_two(index.divisor)
            if isinstance(index, Remainder):
                return (
                    f.binary("and", operand, index.divisor - 1) if power else f.binary("urem", operand, index.divisor)
                )
            result = f.binary("udiv", operand, index.divisor)
            return f.binary("sub", result, lift) if lift else result
        if index.constant:
            return f.binary("add", self._index(index - index.constant, type_), index.constant)
        # What belongs to the outer loops comes first, so that LLVM can move it out of the inner one.
        terms = sorted(index.terms, key=lambda term: self.along in term[0].symbols)
        parts = [self._index(atom, type_) for atom, _ in terms]
        scaled = [part if n == 1 else f.binary("mul", part, n) for part, (_, n) in zip(parts, terms)]
        return reduce(lambda a, b: f.binary("add", a, b), scaled)

    def holds(self, range_: Range) -> Reg:
        if range_ not in self.memo:
            varying = self.varies(symbols(range_.position))
            position = self.indices(range_.position) if varying else self.index(range_.position)
            extent = min(range_.extent, bounds(range_.position)[1] + 1)
            self.memo[range_] = self.f.compare("icmp ult", position, max(extent, 0))
        return self.memo[range_]

    # Scalars.

    def hoist(self, roots: Iterable[Scalar]) -> None:
        """Computes all that `roots` need and that does not depend on a loop further in."""
        for scalar in walk(roots, _Either(self, self.kept)):
            if scalar.depends <= self.loops.keys() and not isinstance(scalar, Const):
                self.value(scalar)

    def value(self, root: Scalar) -> Reg:
        sides = self.patterns.sides
        known = _Unless(self, sides, sides.around(root)) if sides.costly else _Either(self, self.kept)
        for scalar in walk([root], known, opaque=Reduction):
            if scalar in self:  # A skipping `select` before it has computed it.
                continue
            if isinstance(scalar, Reduction):
                self.results[scalar] = self._serial(scalar)
            else:
                self.values[scalar] = self._compute(scalar)
        return self.results[root][0] if isinstance(root, Reduction) else self._known(root)

    def wide(self, scalar: Scalar) -> Reg:
        """The scalar in every lane."""
        return self.f.splat(self.value(scalar), self.lanes)

    def _known(self, scalar: Scalar) -> Reg:
        if scalar not in self.values:
            self.values[scalar] = self.kept[scalar](self)
        return self.values[scalar]

    def _compute(self, scalar: Scalar) -> Reg:
        if isinstance(scalar, Apply):
            return self._apply(scalar, [self._operand(scalar, number) for number in range(len(scalar.operands))])
        if isinstance(scalar, Const):
            return arithmetic.constant(scalar.value, 1)
        if isinstance(scalar, Load):
            return accesses.load(self, scalar)
        if isinstance(scalar, Reduced):
            return self.results[scalar.operands[0]][scalar.item]
        if isinstance(scalar, Within):
            return self.holds(scalar.range)
        assert isinstance(scalar, Position)
        if not self.varies(scalar.depends):
            return self.index(scalar.index)
        found, wanted = self.indices(scalar.index), vector("i64", self.lanes)
        return found if found.type == wanted else self.f.convert("sext", found, wanted)

    def _operand(self, user: Apply, number: int) -> Reg:
        """A costly side of a `select` is computed only if some lane takes it."""
        f, sides, operand = self.f, self.patterns.sides, user.operands[number]
        if (user, number) not in sides.costly or operand in _Either(self, self.kept):
            return self._known(operand)
        for shared in list(walk([operand], _Either(self, self.kept), opaque=Reduction)):
            if (user, number) not in sides.around(shared) and set(sides.around(shared)) <= set(sides.around(user)):
                self.value(shared)
        taken = self._known(user.operands[0])
        if (count := split_type(taken.type)[1]) > 1:
            is_taken = f.compare("icmp ne", f.convert("bitcast", taken, f"i{count}"), 0 if number == 1 else -1)
        else:
            is_taken = taken if number == 1 else f.binary("xor", taken, 1)
        lanes = self.lanes if self.varies(operand.depends) else 1
        nothing = arithmetic.constant(operand.dtype.type(0), lanes)
        return f.when(is_taken, lambda: [f.splat(self.inside({}).value(operand), lanes)], [nothing])[0]

    def _apply(self, scalar: Apply, operands: Sequence[Reg]) -> Reg:
        lanes = max(split_type(operand.type)[1] for operand in operands)
        given = [operand.dtype for operand in scalar.operands]
        return arithmetic.apply(self.f, scalar.op, [self.f.splat(x, lanes) for x in operands], given, scalar.dtype)

    # Reductions.

    def identity(self, combiner: Combiner, lanes: int) -> State:
        return [arithmetic.constant(const.value, lanes) for const in combiner.identity]

    def combine(self, combiner: Combiner, left: Sequence[Reg], right: Sequence[Reg]) -> State:
        known: dict[Scalar, Reg] = dict(zip((*combiner.left, *combiner.right), (*left, *right)))
        for scalar in walk(combiner.result, known):
            assert isinstance(scalar, Apply)
            known[scalar] = self._apply(scalar, [known[operand] for operand in scalar.operands])
        return [known[scalar] for scalar in combiner.result]

    def across_lanes(self, combiner: Combiner, state: State) -> State:
        """Combines the lanes of a state, in halves."""
        while (lanes := split_type(state[0].type)[1]) > 1:
            halves = (range(lanes // 2), range(lanes // 2, lanes))
            if lanes == 2:
                element = [split_type(x.type)[0] for x in state]
                pick = "extractelement {}, i32 {}".format
                low, high = ([self.f.let(e, pick(x, lane)) for e, x in zip(element, state)] for lane in range(2))
            else:
                low, high = ([self.f.shuffle(x, x, half) for x in state] for half in halves)
            state = self.combine(combiner, low, high)
        return state

    def _serial(self, reduction: Reduction) -> State:
        lanes = self.lanes if self.varies(reduction.depends) else 1

        def run(frame: LoopContext, over: Sequence[Symbol], state: State) -> State:
            if not over:
                values = [self.f.splat(frame.value(operand), lanes) for operand in reduction.operands]
                return self.combine(reduction.combiner, state, values)
            frame.hoist(reduction.operands)
            with self.f.loop(0, over[0].extent, 1, state) as loop:
                loop.next = run(frame.inside({over[0]: loop.index}), over[1:], loop.values)
            return loop.values

        return run(self, reduction.over, self.identity(reduction.combiner, lanes))

    def unflatten(self, position: Reg, loops: Sequence[Symbol]) -> dict[Symbol, Reg]:
        """The value of each of some nested loops at their `position`th point."""
        found = {}
        for symbol in reversed(loops[1:]):
            found[symbol] = self.f.binary("urem", position, symbol.extent)
            position = self.f.binary("udiv", position, symbol.extent)
        return {**found, loops[0]: position} if loops else {}

    def least(self, a: Reg | int, b: Reg | int) -> Reg | int:
        if type(a) is int and type(b) is int:
            return min(a, b)
        return self.f.intrinsic("smin", i64(a), i64(b))


class _Either:
    def __init__(self, frame: LoopContext, kept: Mapping[Scalar, object]) -> None:
        self.frame, self.kept = frame, kept

    def __contains__(self, scalar: object) -> bool:
        return scalar in self.kept or scalar in self.frame


class _Unless(_Either):
    """It also has what is needed only on other sides than those that have been `taken`."""

    def __init__(self, frame: LoopContext, sides: Sides, taken: Sequence[Side]) -> None:
        super().__init__(frame, frame.kept)
        self.sides, self.taken = sides, set(taken)

    def __contains__(self, scalar: Any) -> bool:
        return super().__contains__(scalar) or not self.taken.issuperset(self.sides.around(scalar))


def _is_power_of_two(divisor: int) -> bool:
    return type(divisor) is int and divisor.bit_count() == 1


def _reach(index: Index) -> int:
    """A bound on the size of every number met while computing `index`."""
    if not isinstance(index, Expr):
        return abs(index)
    if isinstance(index, Symbol):
        return index.extent
    if isinstance(index, Quotient | Remainder):
        return 2 * _reach(index.operand) + index.divisor
    return abs(index.constant) + sum(abs(n) * _reach(atom) for atom, n in index.terms)
