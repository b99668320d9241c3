"""The one integer algebra, for kernel indices and for symbolic sizes.

An `Index` is a plain int or an `Expr`: a constant plus a sum of atoms with integer coefficients. Expressions are
kept in one canonical form, with bounds, so that `==` is structural and most divisions simplify away.
Division and remainder round down, as in Python.

A symbolic size (see `sizes`) holds such an expression, and may itself stand wherever an int does in an index.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from cinn.prim.symbolic import intervals
from cinn.prim.symbolic.intervals import Interval

_NO_SYMBOLS: frozenset[Symbol] = frozenset()


class SymbolicInt:
    """A number that goes the way of an int through this module. `sizes.Size` is the one kind."""

    __slots__ = ()

    def common_factor(self, other: int) -> int:
        """A divisor of both numbers, whatever their values."""
        raise NotImplementedError


def common_factor(a: int, b: int) -> int:
    """The greatest common divisor of ints. Of symbolic sizes, a divisor that they have whatever their values."""
    if isinstance(a, SymbolicInt):
        return a.common_factor(b)
    return b.common_factor(a) if isinstance(b, SymbolicInt) else math.gcd(a, b)


class Expr:
    """`constant + sum(coefficient * atom)`, which lies between `low` and `high`, both included."""

    __slots__ = ("constant", "high", "key", "low", "symbols", "terms")
    terms: tuple[tuple[Atom, int], ...]
    constant: int
    low: int
    high: int
    key: str
    symbols: frozenset[Symbol]

    @property
    def bounds(self) -> Interval:
        return self.low, self.high

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __add__(self, other: Index) -> Index:
        if isinstance(other, Expr):
            return linear(((self, 1), (other, 1)))
        shift = _whole(other)
        return _sum(self.terms, self.constant + shift) if shift else self

    __radd__ = __add__

    def __sub__(self, other: Index) -> Index:
        return linear(((self, 1), (other, -1))) if isinstance(other, Expr) else self + -_whole(other)

    def __rsub__(self, other: Index) -> Index:
        return linear(((self, -1), (other, 1)))

    def __neg__(self) -> Index:
        return linear(((self, -1),))

    def __mul__(self, other: Index) -> Index:
        return self if other == 1 else linear(((self, _whole(other)),))

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divide(self, divisor)[1]

    def __repr__(self) -> str:
        parts = [repr(atom) if n == 1 else f"{n!r}*{atom!r}" for atom, n in self.terms]
        parts += [repr(self.constant)] * bool(self.constant)
        return " + ".join(parts).replace("+ -", "- ").replace("- 1*", "- ")


Index: TypeAlias = int | Expr


class Atom(Expr):
    """An expression that is not a sum."""

    __slots__ = ()

    def _define(self, key: str, bounds: Interval, symbols: Iterable[Symbol]) -> None:
        self.key, (self.low, self.high) = key, bounds
        self.terms, self.constant, self.symbols = ((self, 1),), 0, frozenset(symbols)


class Symbol(Atom):
    """A named integer in `range(extent)`: a loop variable or, with an infinite extent, a size."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: int) -> None:
        self.name, self.extent = name, extent
        self.key = f"{name}<{extent!r}"
        self._define(self.key, (0, extent - 1), (self,))

    def __repr__(self) -> str:
        return self.name


class Quotient(Atom):
    __slots__ = ("divisor", "operand")

    def __init__(self, operand: Expr, divisor: int) -> None:
        self.operand, self.divisor = operand, divisor
        self._define(f"({operand.key})/{divisor!r}", intervals.floor_divided(operand.bounds, divisor), operand.symbols)

    def __repr__(self) -> str:
        return f"({_grouped(self.operand)} // {self.divisor!r})"


class Remainder(Atom):
    __slots__ = ("divisor", "operand")

    def __init__(self, operand: Expr, divisor: int) -> None:
        self.operand, self.divisor = operand, divisor
        self._define(f"({operand.key})%{divisor!r}", (0, divisor - 1), operand.symbols)

    def __repr__(self) -> str:
        return f"({_grouped(self.operand)} % {self.divisor!r})"


def _grouped(x: Expr) -> str:
    return repr(x) if isinstance(x, Symbol | Quotient | Remainder) else f"({x!r})"


def _whole(number: Any) -> Any:
    """One of NumPy's integers as an int."""
    return number if type(number) is int or isinstance(number, SymbolicInt) else int(number)


def linear(pairs: Iterable[tuple[Index, int]]) -> Index:
    """The sum of `index * coefficient` over the pairs."""
    coefficients: dict[Atom, int] = {}
    constant = 0
    for index, scale in pairs:
        if isinstance(index, Expr):
            constant += index.constant * scale
            for atom, n in index.terms:
                coefficients[atom] = coefficients.get(atom, 0) + n * scale
        else:
            constant += _whole(index) * scale
    terms = [term for term in coefficients.items() if term[1]]
    if not terms:
        return constant
    for atom, n in terms:
        if type(atom) is Remainder:  # n * (x % d) + n * d * (x // d) is n * x.
            whole = atom.operand // atom.divisor
            if isinstance(whole, Atom) and coefficients.get(whole) == n * atom.divisor:
                others = [term for term in terms if term[0] != atom and term[0] != whole]
                return linear([*others, (atom.operand, n), (constant, 1)])
    terms.sort(key=lambda term: (-abs(term[1]), term[0].key))
    return _sum(tuple(terms), constant)


def _sum(terms: tuple[tuple[Atom, int], ...], constant: int) -> Expr:
    """The expression with these terms, which are already in canonical order."""
    if len(terms) == 1 and terms[0][1] == 1 and not constant:
        return terms[0][0]
    key, found = "", _NO_SYMBOLS
    for atom, n in terms:
        key += f"{n!r}*{atom.key}+"
        found |= atom.symbols
    expr = Expr()
    expr.terms, expr.constant, expr.key = terms, constant, f"{key}{constant!r}"
    expr.low, expr.high = intervals.weighted_sum([((atom.low, atom.high), n) for atom, n in terms], constant)
    expr.symbols = found
    return expr


def _divide(x: Index, divisor: int) -> tuple[Index, Index]:
    """The quotient and the remainder of `x`, simplified."""
    if divisor <= 0:
        raise ValueError(f"an index can be divided only by a positive integer, not {divisor!r}")
    if not isinstance(x, Expr):
        return divmod(x, divisor)
    if divisor == 1:
        return x, 0
    if x.low // divisor == x.high // divisor:
        return x.low // divisor, x - x.low // divisor * divisor
    carried, constant = divmod(x.constant, divisor)
    whole = [(atom, n // divisor) for atom, n in x.terms if n % divisor == 0]
    if whole or carried:
        rest = linear([*(term for term in x.terms if term[1] % divisor), (constant, 1)])
        quotient, remainder = _divide(rest, divisor)
        return linear([*whole, (carried, 1), (quotient, 1)]), remainder
    # Sliding windows step by a little more than the divisor, and what they gain never adds up to it.
    if any(n > divisor for _, n in x.terms):
        gained = linear([*((atom, n % divisor) for atom, n in x.terms), (constant, 1)])
        if bounds(gained)[0] >= 0 and bounds(gained)[1] < divisor:
            return linear((atom, n // divisor) for atom, n in x.terms), gained
    # With x = g * coarse + fine and 0 <= fine < g, the fine part cannot carry into the quotient.
    common = divisor
    for count, (_, n) in enumerate(x.terms, 1):
        common = common_factor(common, n)
        if common == 1:
            break
        fine = linear([*x.terms[count:], (constant, 1)])
        low, high = bounds(fine)
        if low // common == high // common:
            coarse = linear([*((atom, m // common) for atom, m in x.terms[:count]), (low // common, 1)])
            quotient, remainder = _divide(coarse, divisor // common)
            return quotient, remainder * common + fine - low // common * common
    if isinstance(x, Quotient):
        return x.operand // (x.divisor * divisor), Remainder(x, divisor)
    if isinstance(x, Remainder) and x.divisor % divisor == 0:
        return x.operand // divisor % (x.divisor // divisor), x.operand % divisor
    return Quotient(x, divisor), Remainder(x, divisor)


def bounds(index: Index) -> tuple[int, int]:
    """A least and a greatest possible value."""
    return (index.low, index.high) if isinstance(index, Expr) else (index, index)


def bounds_where(index: Index, known: Mapping[Symbol, Interval]) -> Interval:
    """The bounds of `index` while some of its symbols keep to narrower intervals."""
    if not isinstance(index, Expr) or index.symbols.isdisjoint(known):
        return bounds(index)
    if isinstance(index, Symbol):
        return known[index]
    if isinstance(index, Quotient):
        return intervals.floor_divided(bounds_where(index.operand, known), index.divisor)
    if isinstance(index, Atom):
        return index.bounds
    return intervals.weighted_sum([(bounds_where(atom, known), n) for atom, n in index.terms], index.constant)


def symbols(*indices: Index) -> frozenset[Symbol]:
    return frozenset().union(*[index.symbols for index in indices if isinstance(index, Expr)])


def substitute(index: Index, values: Mapping[Symbol, Index]) -> Index:
    """`index` with some of its symbols replaced, all at once."""
    if not isinstance(index, Expr) or not any(symbol in values for symbol in index.symbols):
        return index
    if isinstance(index, Symbol):
        return values[index]
    if isinstance(index, Quotient):
        return substitute(index.operand, values) // index.divisor
    if isinstance(index, Remainder):
        return substitute(index.operand, values) % index.divisor
    return linear([*((substitute(atom, values), n) for atom, n in index.terms), (index.constant, 1)])


def stride(index: Index, symbol: Symbol) -> int | None:
    """How far `index` moves when `symbol` grows by one, or None if that is not a constant."""
    step = 0
    for atom, n in index.terms if isinstance(index, Expr) else ():
        if atom == symbol:
            step = n
        elif symbol in atom.symbols:
            return None
    return step


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a C-ordered array."""
    return tuple([math.prod(shape[axis:]) for axis in range(1, len(shape) + 1)])


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    """The position of an element in C order."""
    return linear(zip(index, dense_strides(shape)))


def unflatten(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The inverse of `flatten`. The first axis longer than 1 takes any excess, so out of range stays out of range."""
    index: list[Index] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        position, index[axis] = _divide(position, shape[axis])
    if axes:
        index[axes[0]] = position
    return tuple(index)
