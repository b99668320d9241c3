"""Polynomials with integer coefficients, in which the formulas of symbolic sizes are kept."""

from __future__ import annotations

from typing import TypeAlias

# A polynomial: the coefficient of each product of atoms. An atom is the text of a name, a quotient or a maximum.
Terms: TypeAlias = dict[tuple[str, ...], int]


def added(a: Terms, b: Terms, scale: int = 1) -> Terms:
    total = dict(a)
    for atoms, n in b.items():
        total[atoms] = total.get(atoms, 0) + n * scale
    return {atoms: n for atoms, n in total.items() if n}


def multiplied(a: Terms, b: Terms) -> Terms:
    total: Terms = {}
    for atoms, n in a.items():
        total = added(total, {tuple(sorted(atoms + others)): m for others, m in b.items()}, n)
    return total


def term_order(atoms: tuple[str, ...]) -> tuple[int, tuple[str, ...]]:
    return -len(atoms), atoms


def exact_quotient(a: Terms, b: Terms) -> Terms | None:
    """Long division of polynomials; None if it leaves a remainder."""
    quotient: Terms = {}
    leading = min(b, key=term_order)
    while a:
        top = min(a, key=term_order)
        if a[top] % b[leading] or any(top.count(atom) < leading.count(atom) for atom in leading):
            return None
        rest = list(top)
        for atom in leading:
            rest.remove(atom)
        step = {tuple(rest): a[top] // b[leading]}
        quotient, a = added(quotient, step), added(a, multiplied(step, b), -1)
    return quotient


def written(terms: Terms) -> str:
    """As a Python expression."""
    parts = (
        "*".join(([str(terms[x])] if terms[x] != 1 or not x else []) + list(x)) for x in sorted(terms, key=term_order)
    )
    return " + ".join(parts).replace("+ -", "- ").replace("- 1*", "- ")
