"""Removes each `select` whose condition is settled wherever its value matters.

Derivatives mask what was discarded at every step, and within one kernel the last mask does the work of them all.
"""

from __future__ import annotations

from collections.abc import Sequence

from cinn.lowering.ir.nodes import Apply, Load, Reduced, Reduction, Scalar, walk
from cinn.lowering.ir.scalars import Builder

Facts = frozenset[tuple[Scalar, bool]]
_NOTHING: Facts = frozenset()
_MOST_FACTS = 16
_INDIFFERENT = {"add", "sub", "mul", "div", "neg", "fma"}  # They take no longer on a number that was to be masked.


def without_settled_choices(b: Builder, roots: Sequence[Scalar]) -> dict[Scalar, Scalar]:
    """The scalars to use instead, if any differ. That of a root has the same value everywhere."""
    order, changed = list(walk(roots)), dict[Scalar, Scalar]()
    taken = _settled(order, roots)
    for scalar in order if taken else ():
        if scalar in taken:
            changed[scalar] = changed.get(taken[scalar], taken[scalar])
        elif isinstance(scalar, Reduced) and isinstance(whole := scalar.operands[0], Reduction):
            operands = [changed.get(x, x) for x in whole.operands]
            changed[scalar] = b.reduced(whole.combiner, whole.over, operands, scalar.item)
        elif any(x in changed for x in scalar.operands):
            operands = [changed.get(x, x) for x in scalar.operands]
            if isinstance(scalar, Load):
                changed[scalar] = b.load(scalar.param, scalar.index, scalar.mask, operands[0])
            elif isinstance(scalar, Apply):
                changed[scalar] = b.apply(scalar.op, *operands, dtype=scalar.dtype if "cast" in scalar.op else None)
    return changed


def _settled(order: Sequence[Scalar], roots: Sequence[Scalar]) -> dict[Scalar, Scalar]:
    """The side that each settled `select` takes."""
    implied: dict[Scalar, Facts] = {}  # by a condition that holds
    for x in order:
        if _is(x, "and") and x.dtype.kind == "b":
            parts = _NOTHING.union(*(implied.get(y, {(y, True)}) for y in x.operands))
            implied[x] = parts if len(parts) <= _MOST_FACTS else frozenset({(x, True)})
        elif _is(x, "not") and x.dtype.kind == "b":
            implied[x] = frozenset({(x.operands[0], False)})
    given, taken = dict.fromkeys(roots, _NOTHING), {}  # what is true wherever a scalar matters
    for x in reversed(order):
        if (facts := given.get(x)) is None:
            continue
        if _is(x, "select"):
            condition, *sides = x.operands
            needs = implied.get(condition, frozenset({(condition, True)})), frozenset({(condition, False)})
            if chosen := [side for side, need in zip(sides, needs) if need <= facts]:
                taken[x], uses = chosen[0], [(chosen[0], facts)]
            else:
                kept = facts if len(facts) < _MOST_FACTS else _NOTHING
                uses = [(condition, _NOTHING), *((side, kept | need) for side, need in zip(sides, needs))]
        else:
            passed = facts if isinstance(x, Apply) and x.op in _INDIFFERENT else _NOTHING
            uses = [(operand, passed) for operand in x.operands]
        for operand, known in uses:
            given[operand] = given.get(operand, known) & known
    return taken


def _is(x: Scalar, op: str) -> bool:
    return isinstance(x, Apply) and x.op == op
