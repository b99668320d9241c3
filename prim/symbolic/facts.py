"""Proves inequalities between integers that are known only at run time, such as indices and the limits of loops.

A *fact* is an index that is known not to be negative. The one prover serves bounds checks, the test for independent
steps, and the choice of what a tape must hold. It may fail to prove a true claim, but never proves a false one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from cinn.prim.symbolic import intervals
from cinn.prim.symbolic.algebra import Atom, Expr, Index, Symbol, bounds, linear, substitute, symbols
from cinn.prim.symbolic.formulas import evaluate
from cinn.prim.symbolic.intervals import Interval
from cinn.prim.symbolic.sizes import Size

Facts: TypeAlias = tuple[Index, ...]

INT64: Interval = -(2**63), 2**63 - 1
MOST_STEPS = 2**53  # No loop gets this far, and no axis is this long.
_MOST_TRIES = 100  # for one claim
_MOST_TERMS = 12  # of a sum, beyond which it is one unknown


class Case(NamedTuple):
    facts: Facts
    value: Index


class Unknown(Symbol):
    """An integer that stands for `meaning`. It meets its `facts`, and equals the value of one of its `cases`."""

    __slots__ = ("cases", "facts", "meaning", "serial")

    def __init__(self, serial: int, limits: Interval, meaning: Any = None) -> None:
        self.serial, self.meaning = serial, meaning
        self.name, self.extent = f"u{serial}", limits[1] + 1
        self.facts: Facts = ()
        self.cases: tuple[Case, ...] = ()
        self.key = f"u{serial:06}"
        self._define(self.key, limits, (self,))


def follows(claim: Index, facts: Facts) -> bool:
    """Whether `claim >= 0` can be proved."""
    return _Proof().follows(claim, facts)


def is_inside(index: Index, extent: Index, facts: Facts) -> bool:
    return follows(index, facts) and follows(extent - 1 - index, facts)


def differ(a: Index, b: Index, facts: Facts) -> bool:
    """Whether `a != b` can be proved."""
    gap = a - b
    if isinstance(gap, Expr) and gap.constant % math.gcd(*(n for _, n in gap.terms)):
        return True
    return follows(gap - 1, facts) or follows(-1 - gap, facts)


def _age(atom: Atom) -> float:
    newest = max(symbol.serial for symbol in atom.symbols)  # type: ignore[attr-defined]
    return newest if isinstance(atom, Unknown) else newest + 0.5


def _newest(index: Expr) -> tuple[Atom, int]:
    return max(index.terms, key=lambda term: _age(term[0]))


class _Proof:
    """Takes the newest unknown out of the claim, by a fact, by its cases or by its bounds, until none is left."""

    def __init__(self) -> None:
        self.tries = 0

    def follows(self, claim: Index, facts: Facts) -> bool:
        self.tries += 1
        if bounds(claim)[0] >= 0:
            return True
        if not isinstance(claim, Expr) or claim.high < 0 or self.tries > _MOST_TRIES:
            return False
        atom, weight = _newest(claim)
        own, cases = (atom.facts, atom.cases) if isinstance(atom, Unknown) else ((), ())
        for fact in (*reversed(facts), *own):
            if isinstance(fact, Expr) and atom.symbols <= fact.symbols:
                newest, other = _newest(fact)
                fits = newest == atom and other * weight > 0
                if fits and self.follows(linear([(claim, abs(other)), (fact, -abs(weight))]), facts):
                    return True
        rest = claim - atom * weight
        if cases and all(self._in_case(rest + case.value * weight, case, facts) for case in cases):
            return True
        return self.follows(rest + weight * (atom.low if weight > 0 else atom.high), facts)

    def _in_case(self, claim: Index, case: Case, facts: Facts) -> bool:
        return self.follows(claim, (*facts, *case.facts)) or any(self.follows(-1 - fact, facts) for fact in case.facts)


class Elements(NamedTuple):
    """An index for each axis, and what is known where they are read or written."""

    point: tuple[Index, ...]
    facts: Facts

    def misses(self, other: Elements, *more: Index) -> bool:
        facts = (*self.facts, *other.facts, *more)
        return any(differ(a, b, facts) for a, b in zip(self.point, other.point, strict=True))


class IntegerReader:
    """Reads a program's int64 arithmetic as indices. A subclass says how its values are made."""

    def __init__(self) -> None:
        self._serials = itertools.count()
        self._sizes: dict[str, Unknown] = {}

    def index(self, x: Any) -> Index:
        raise NotImplementedError

    def operation(self, x: Any) -> tuple[str, Sequence[Any]]:
        """The name of the elementwise primitive that makes `x`, or "", and its operands."""
        raise NotImplementedError

    def is_int64(self, x: Any) -> bool:
        raise NotImplementedError

    def unknown(self, limits: Interval = INT64, meaning: Any = None) -> Unknown:
        return Unknown(next(self._serials), limits, meaning)

    def counter(self, *limits: Index, meaning: Any = None) -> tuple[Unknown, Facts]:
        """A variable that counts from 0 and stays below all the `limits`."""
        counter = self.unknown((0, max(min([MOST_STEPS, *(bounds(n)[1] for n in limits)]) - 1, 0)), meaning)
        return counter, tuple(n - 1 - counter for n in limits if isinstance(n, Expr))

    def size(self, size: Any) -> Index:
        """An int, or a symbolic size with an unknown for each of its terms."""
        if type(size) is not Size:
            return int(size)
        return linear([*((self._term(size, atom), n) for atom, n in size.formula.terms), (size.formula.constant, 1)])

    def _term(self, size: Size, atom: Atom) -> Unknown:
        if atom.key not in self._sizes:
            meaning = Size(size.sizes, atom, evaluate(atom, size.sizes.values))
            limits = max(atom.low, -MOST_STEPS), min(atom.high, MOST_STEPS)
            self._sizes[atom.key] = Unknown(-1 - len(self._sizes), limits, meaning)  # It is older than any counter.
        return self._sizes[atom.key]

    def result(self, op: str, operands: Sequence[Any], meaning: Any) -> Index:
        """The int64 result of an elementwise primitive."""
        if op == "select":
            x, y = map(self.index, operands[1:])
            return self.either(Case(self.facts(operands[0], True), x), Case(self.facts(operands[0], False), y), meaning)
        if op not in _READ or not all(map(self.is_int64, operands)):
            return self.unknown(INT64, meaning)
        x, y = self.index(operands[0]), self.index(operands[-1])
        if op in ("minimum", "maximum"):
            return self.extreme(op, x, y, meaning)
        if op in ("add", "sub", "neg") or (op == "mul" and not (isinstance(x, Expr) and isinstance(y, Expr))):
            total = x + y if op == "add" else x - y if op == "sub" else -x if op == "neg" else x * y
            is_short = not isinstance(total, Expr) or len(total.terms) <= _MOST_TERMS
            if _fits(bounds(total)) and is_short:
                return total
            result = self.unknown(_wrapped(bounds(total)), meaning)
            if is_short:  # Facts such as those of a bounds check may show that it has not wrapped around.
                wrapped = Case((INT64[0] - 1 - total,), total + 2**64), Case((total - INT64[1] - 1,), total - 2**64)
                is_once = op != "mul" and all(_fits(bounds(each)) for each in (x, y))
                result.cases = (Case((total - INT64[0], INT64[1] - total), total), *wrapped) if is_once else ()
            return result
        return self._bounded(op, x, y, meaning)

    def _bounded(self, op: str, x: Index, y: Index, meaning: Any) -> Unknown:
        (least, greatest), (low, high) = bounds(x), bounds(y)
        if op == "mul":
            return self.unknown(_wrapped(intervals.multiplied(bounds(x), bounds(y))), meaning)
        if op == "and":
            return self.unknown(_wrapped(intervals.bitwise_and(bounds(x), bounds(y))), meaning)
        if low <= 0:
            return self.unknown(INT64, meaning)
        if op == "quot":
            return self.unknown((min(-(-least // low), 0), max(greatest // low, 0)), meaning)
        rest = self.unknown((0 if least >= 0 else 1 - high, high - 1), meaning)
        rest.facts = (y - 1 - rest, y - 1 + rest)
        return rest

    def extreme(self, op: str, x: Index, y: Index, meaning: Any = None) -> Index:
        sign = 1 if op == "maximum" else -1
        low, high = bounds((x - y) * sign)
        if low >= 0 or high <= 0:
            return x if low >= 0 else y
        result = self.unknown(getattr(intervals, op)(bounds(x), bounds(y)), meaning)
        result.facts = (result - x) * sign, (result - y) * sign
        result.cases = Case(((x - y) * sign,), x), Case(((y - x) * sign - 1,), y)
        return result

    def either(self, first: Case, second: Case, meaning: Any) -> Unknown:
        result = self.unknown(intervals.either(bounds(first.value), bounds(second.value)), meaning)
        result.cases = first, second
        return result

    def facts(self, condition: Any, outcome: bool, depth: int = 6) -> Facts:
        """What follows if a bool has this outcome."""
        op, operands = self.operation(condition) if depth else ("", ())
        if op == "not":
            return self.facts(operands[0], not outcome, depth - 1)
        if op == ("and" if outcome else "or"):
            return tuple(fact for x in operands for fact in self.facts(x, outcome, depth - 1))
        if op not in ("lt", "le", "eq", "ne") or not self.is_int64(operands[0]):
            return ()
        gap = self.index(operands[1]) - self.index(operands[0])
        if op in ("lt", "le"):
            return (gap - (op == "lt"),) if outcome else (-gap - (op == "le"),)
        return (gap, -gap) if outcome == (op == "eq") else ()

    def in_another_step(self, places: Iterable[Elements], counter: Unknown) -> tuple[list[Elements], Unknown]:
        """The places, and the loop's `counter`, with a new unknown for it and for each that is newer."""
        twins: dict[Symbol, Index] = {}

        def moved(index: Index) -> Index:
            for old in sorted(symbols(index).difference(twins), key=_age):
                if isinstance(old, Unknown) and old.serial >= counter.serial and old not in twins:
                    twin(old)
            return substitute(index, twins)

        def twin(old: Unknown) -> None:
            cases = tuple(Case(tuple(map(moved, facts)), moved(value)) for facts, value in old.cases)
            for fact in old.facts:
                moved(substitute(fact, {old: 0}))
            new = twins[old] = self.unknown(old.bounds)
            new.cases, new.facts = cases, tuple(map(moved, old.facts))

        twin(counter)
        found = [Elements(tuple(map(moved, place.point)), tuple(map(moved, place.facts))) for place in places]
        return found, twins[counter]  # type: ignore[return-value]


_READ = {"add", "sub", "neg", "mul", "minimum", "maximum", "and", "quot", "rem"}


def _fits(limits: Interval) -> bool:
    return bool(INT64[0] <= limits[0] and limits[1] <= INT64[1])


def _wrapped(limits: Interval) -> Interval:
    return limits if _fits(limits) else INT64
