"""Whether the steps of a loop are independent, so that any order of them gives the bits of the serial order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from cinn.lowering.ir.nodes import Apply, Scalar, walk
from cinn.lowering.ir.statements import Carry, Declare, For, If, Memory, Read, Statement, Write, inside, needs
from cinn.prim.base import dtypes
from cinn.prim.symbolic.algebra import Index
from cinn.prim.symbolic.facts import Elements, IntegerReader, Unknown, differ

_MOST_PAIRS = 4000  # of accesses to one array
_EXACT_FOLDS = {"maximum", "minimum", "and", "or", "xor"}


def obstacle(integers: IntegerReader, loop: For, counter: Unknown, any_order: bool) -> str | None:
    """Why the steps must run in order. If nothing is in the way, each carry is given its `fold`."""
    if loop.exits:
        return "it may end early"
    statements = list(inside(loop.body))
    folds = [_fold(carry, loop, statements) for carry in loop.carries]
    for carry, fold in zip(loop.carries, folds):
        if fold is None:
            return "a step uses a value that the one before computed"
        if carry.variable.dtype in dtypes.FLOAT and fold not in _EXACT_FOLDS and not any_order:
            return f"a {'sum' if fold == 'add' else 'product'} of floats must keep its order"
    if clash := _clash(integers, statements, counter):
        return clash
    for carry, fold in zip(loop.carries, folds):
        carry.fold = fold
    return None


def _clash(integers: IntegerReader, statements: list[Statement], counter: Unknown) -> str | None:
    private = {statement.memory for statement in statements if isinstance(statement, Declare)}
    reads: dict[Memory, dict[Elements, None]] = defaultdict(dict)
    writes: dict[Memory, dict[Elements, None]] = defaultdict(dict)
    for statement in statements:
        if isinstance(statement, Read | Write) and statement.element.memory not in private:
            (reads if isinstance(statement, Read) else writes)[statement.element.memory][statement.element.place] = None
    for memory, written in writes.items():
        read = [place for place in reads[memory] if place not in written]
        if len(written) * (len(written) + len(read)) > _MOST_PAIRS:
            return "it has too many reads and writes to compare"
        later, other = integers.in_another_step([*written, *read], counter)
        order = other - counter - 1
        if not _all_miss(written, later[: len(written)], order):
            return "two steps may write to one element"
        if not _all_miss(written, later[len(written) :], order):
            return "a step may read an element that an earlier one wrote"
        if not _all_miss(read, later[: len(written)], order):
            return "a step may write to an element that an earlier one read"
    return None


def _all_miss(given: Iterable[Elements], later: list[Elements], order: Index) -> bool:
    """Most often one axis parts them all, which takes far fewer proofs than there are pairs."""
    earlier = list(given)
    if len(earlier) * len(later) > 4:
        common = (*(x for group in (earlier, later) for x in _common_facts(group)), order)
        for axis in range(len(earlier[0].point)):
            first, second = (dict.fromkeys(place.point[axis] for place in group) for group in (earlier, later))
            if all(differ(a, b, common) for a in first for b in second):
                return True
    return all(a.misses(b, order) for a in earlier for b in later)


def _common_facts(places: list[Elements]) -> list[Index]:
    shared = set(places[0].facts).intersection(*(place.facts for place in places))
    return [fact for fact in places[0].facts if fact in shared]


def _fold(carry: Carry, loop: For, statements: list[Statement]) -> str | None:
    """The primitive by which a step combines other values into the carry, if that is all that it does with it."""
    makers = {each.variable: each for it in statements if isinstance(it, If) for each in it.results}
    inner = {each.result: each for it in statements if isinstance(it, For) for each in it.carries}
    chain: set[Scalar] = {carry.variable}  # the versions of the carry
    links: set[object] = {carry}  # what passes a version on
    terms: list[Scalar] = []
    ops: set[str] = set()

    def leads_to(x: Scalar, start: Scalar, trail: list[Scalar]) -> bool:
        """Follows one operand back. `trail` gets the versions on the way."""
        while x is not start:
            trail.append(x)
            if x in inner:
                link = inner[x]
                links.add(link)
                trail.append(link.variable)
                if not leads_to(link.following, link.variable, trail):
                    return False
                x = link.first
            elif x in makers:
                choice = makers[x]
                links.add(choice)
                return all(
                    _is_known(side, trail) or leads_to(side, start, trail) for side in (choice.if_true, choice.if_false)
                )
            elif isinstance(x, Apply) and x.op in ("add", "mul", *_EXACT_FOLDS):
                sides = [side for side in x.operands if side in holders]
                if len(sides) != 1:
                    return False
                ops.add(x.op)
                terms.append(x.operands[x.operands[0] is sides[0]])
                x = sides[0]
            else:
                return False
        return True

    def _is_known(side: Scalar, trail: list[Scalar]) -> bool:
        return side in trail

    holders = _holders(carry.variable, statements, carry.following)
    trail: list[Scalar] = []
    if not leads_to(carry.following, carry.variable, trail) or len(ops) > 1:
        return None
    chain.update(trail)
    others = [*terms, *(each.following for each in loop.carries if each is not carry)]
    for it in statements:
        if isinstance(it, If):
            others += [
                it.condition,
                *(x for each in it.results if each not in links for x in (each.if_true, each.if_false)),
            ]
        elif isinstance(it, For):
            others += [it.start, it.stop, *(x for c in it.carries if c not in links for x in (c.first, c.following))]
            others += [each.variable for each in it.carries[: it.exits]]
        else:
            others += needs(it)
    return None if not chain.isdisjoint(walk(others)) else next(iter(ops), "maximum")


def _holders(start: Scalar, statements: list[Statement], last: Scalar) -> set[Scalar]:
    """The scalars whose values may depend on `start` within one step."""
    sources: list[tuple[Scalar, Scalar]] = []
    for it in statements:
        if isinstance(it, If):
            sources += [(x, each.variable) for each in it.results for x in (each.if_true, each.if_false)]
        elif isinstance(it, For):
            sources += [(x, y) for c in it.carries for x in (c.first, c.following) for y in (c.variable, c.result)]
    sources += [(operand, x) for x in walk([last, *(x for x, _ in sources)]) for operand in x.operands]
    users: dict[Scalar, list[Scalar]] = defaultdict(list)
    for source, user in sources:
        users[source].append(user)
    found, pending = {start}, [start]
    while pending:
        new = [user for user in users[pending.pop()] if user not in found]
        found.update(new)
        pending += new
    return found
