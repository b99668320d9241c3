"""The part of the algebra that only sizes need: products of atoms, other functions, and evaluation."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from cinn.prim.symbolic import intervals
from cinn.prim.symbolic.algebra import Atom, Expr, Index, Quotient, Symbol, linear
from cinn.prim.symbolic.intervals import Interval

Formula: TypeAlias = Index | float

OPERATORS: dict[str, Callable[..., Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow},
    **{"//": operator.floordiv, "%": operator.mod, "<": operator.lt, "<=": operator.le, "==": operator.eq},
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (max, abs, float, int, round, math.ceil, math.floor)
}


class Product(Atom):
    """Two or more atoms, none of which is a product, in the order of their keys."""

    __slots__ = ("factors",)

    def __init__(self, factors: Sequence[Atom]) -> None:
        self.factors = tuple(factors)
        bounds = reduce(intervals.multiplied, (factor.bounds for factor in factors))
        self._define("*".join(factor.key for factor in factors), bounds, [s for x in factors for s in x.symbols])

    def __repr__(self) -> str:
        return "*".join(map(repr, self.factors))


class Applied(Atom):
    """One of `OPERATORS` or `FUNCTIONS`, which is not simplified. One that gives a float is never a term of a sum."""

    __slots__ = ("function", "operands")

    def __init__(self, function: str, operands: Sequence[Formula], bounds: Interval = intervals.EVERYTHING) -> None:
        self.function, self.operands = function, tuple(operands)
        if function in OPERATORS:
            text = f"({f' {function} '.join(map(_operand, operands))})"
        else:
            text = f"{function}({', '.join(map(repr, operands))})"
        self._define(text, bounds, [s for x in operands if isinstance(x, Expr) for s in x.symbols])

    def __repr__(self) -> str:
        return self.key


def _operand(x: Formula) -> str:
    bare = type(x) is not Product and (isinstance(x, Atom) or (not isinstance(x, Expr) and x >= 0))
    return repr(x) if bare else f"({x!r})"


class Condition(NamedTuple):
    """That a comparison of two formulas gives `outcome`."""

    comparison: str
    left: Formula
    right: Formula
    outcome: bool = True

    def __str__(self) -> str:
        return f"{'' if self.outcome else 'not '}{self.left!r} {self.comparison} {self.right!r}"

    def holds(self, values: Mapping[str, int]) -> bool:
        try:
            return OPERATORS[self.comparison](evaluate(self.left, values), evaluate(self.right, values)) == self.outcome
        except ArithmeticError:
            return False


def names(*formulas: Formula) -> set[str]:
    return {symbol.name for formula in formulas if isinstance(formula, Expr) for symbol in formula.symbols}


def evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    """The formula's value, given that of each name. The values may be Sizes themselves."""
    if not isinstance(formula, Expr):
        return formula
    if isinstance(formula, Symbol):
        return values[formula.name]
    if isinstance(formula, Quotient):
        return evaluate(formula.operand, values) // formula.divisor
    if isinstance(formula, Product):
        return math.prod(evaluate(factor, values) for factor in formula.factors)
    if isinstance(formula, Applied):
        function = OPERATORS.get(formula.function) or FUNCTIONS[formula.function]
        return function(*(evaluate(operand, values) for operand in formula.operands))
    return sum((n * evaluate(atom, values) for atom, n in formula.terms), formula.constant)


def _monomials(x: Index) -> list[tuple[tuple[Atom, ...], int]]:
    """The factors and the coefficient of each term, with the constant as a term that has no factors."""
    terms, constant = (x.terms, x.constant) if isinstance(x, Expr) else ((), x)
    found = [(atom.factors if isinstance(atom, Product) else (atom,), n) for atom, n in terms]
    return [*found, ((), constant)] if constant else found


def _monomial(factors: Sequence[Atom]) -> Index:
    if len(factors) < 2:
        return factors[0] if factors else 1
    return Product(sorted(factors, key=lambda factor: factor.key))


def multiply(a: Index, b: Index) -> Index:
    return linear((_monomial(x + y), m * n) for x, m in _monomials(a) for y, n in _monomials(b))


def _leading(x: Index) -> tuple[tuple[Atom, ...], int]:
    return min(_monomials(x), key=lambda term: (-len(term[0]), [factor.key for factor in term[0]]))


def exact_quotient(a: Index, b: Index) -> Index | None:
    """Long division of polynomials; None if it leaves a remainder."""
    if b == 0:
        return None
    quotient: Index = 0
    lower, divisor = _leading(b)
    while a != 0:
        upper, n = _leading(a)
        if n % divisor or Counter(lower) - Counter(upper):
            return None
        step = _monomial([*(Counter(upper) - Counter(lower)).elements()]) * (n // divisor)
        quotient, a = quotient + step, a - multiply(step, b)
    return quotient


def content(*polynomials: Index) -> int:
    """The greatest common divisor of all the coefficients."""
    return math.gcd(*(n for x in polynomials for _, n in _monomials(x)))
