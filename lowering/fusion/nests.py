"""The kernels being planned, and the rules for joining two of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from cinn.lowering.fusion.loops import Loops, nested
from cinn.lowering.fusion.prepare import SHORT, is_short, starves
from cinn.lowering.fusion.terms import Sink, Strided
from cinn.lowering.ir.nodes import points
from cinn.lowering.ir.program import Buffer
from cinn.lowering.ir.target import Budget
from cinn.lowering.passes.chains import SMALL
from cinn.prim.core.ir import Node, Value
from cinn.prim.symbolic.algebra import Index, Symbol
from cinn.prim.symbolic.sizes import typical

_SEARCH_LIMIT = 256  # Steps that a search for a dependency may visit before it assumes one.
_ACROSS_LENGTH = 256  # The longest columns that are read again while still in cache.


@dataclass(eq=False, kw_only=True)
class Planned:
    """A future instruction. `position` is its place in the user's program."""

    position: int
    producers: list[Planned] = field(default_factory=list)
    joined: Self | None = None

    def find(self) -> Self:
        """The step that this one has become a part of."""
        root = self
        while root.joined:
            root = root.joined
        step = self
        while step.joined:
            step.joined, step = root, step.joined
        return root

    def may_follow(self, others: Iterable[Planned]) -> bool:
        """Whether this step may need, directly or not, something that one of the `others` writes."""
        if not self.producers:
            return False
        wanted, seen, stack = set(others), {self}, [self]
        while stack:
            for producer in stack.pop().producers:
                step = producer.find()
                if (step in wanted and step is not self) or len(seen) > _SEARCH_LIMIT:
                    return True
                if step not in seen:
                    seen.add(step)
                    stack.append(step)
        return False


@dataclass(eq=False, kw_only=True)
class Unfused(Planned):
    """A node that runs outside the kernels."""

    node: Node
    inputs: list[Strided]
    outputs: list[Buffer]


class Loose(NamedTuple):
    """A reduction whose result nothing in its own kernel reads, so it may run along the rows or across them."""

    kept: Index
    over: Index
    parts: int | None
    is_tuple: bool


@dataclass(eq=False, kw_only=True)
class Nest(Planned):
    """Until a reduction decides its `rows`, a nest is one set of loops, `whole`.

    After that, `spaces` are the sets of columns that its stages loop over, and `across` says whether memory runs
    along the rows.
    """

    whole: Index
    rows: Index | None = None
    spaces: list[Index] = field(default_factory=list)
    across: bool = False
    loose: list[Loose] = field(default_factory=list)
    sinks: list[Sink] = field(default_factory=list)
    operations: int = 0
    needs: set[Value] = field(default_factory=set)  # What it loads, or may yet have to.
    sealed: bool = False  # It joins no other nest.
    overwrites: bool = False

    @property
    def pointers(self) -> int:
        return len(self.needs) + len(self.sinks)


class Joiner:
    """Each way to join gives None once it is done, or else the reason why it was refused."""

    def __init__(self, loops: Loops, budget: Budget) -> None:
        self.loops, self.budget = loops, budget

    def side_by_side(self, a: Nest, b: Nest, at_a: Index, at_b: Index) -> str | None:
        """Joins two nests so that the loops `at_a` and `at_b`, over a value that both need, become one."""
        pairs = self.loops.pair(at_b, at_a)
        if pairs is None:
            return "their loops do not line up"
        last_a, last_b = self._innermost(a), self._innermost(b)
        if points(pairs) > SMALL and last_b in pairs and last_a in pairs.values() and pairs[last_b] != last_a:
            return "they run through memory in different orders"
        return self._join(a, b, pairs)

    def by_rows(self, reduction: Nest, kept: Index, over: Index, consumer: Nest, at: Index) -> str | None:
        """Joins a nest that reads a reduction's result at the loops `at`, so that it runs as a later stage."""
        pairs = self.loops.pair(at, kept) if self.loops.is_nest(at) else None
        if pairs is None:
            return "its result is not read row by row"
        rows, length = points(pairs), points(self.loops.order(over))
        columns = max(map(points, self._spaces(consumer, set(pairs))), default=1)
        longest = max(columns, length)
        if rows * longest > SMALL:
            across = consumer.across if consumer.rows is not None else self._innermost(consumer) in pairs
            if columns > SHORT and across != reduction.across:
                return "it runs through memory in another order than its reader"
            on_chip = max(self.budget.row_points, self.budget.cached_row_points)
            if columns > SHORT and longest > (min(_ACROSS_LENGTH, 4 * length) if across else on_chip):
                return "its rows are too long to keep on chip"
            if columns > SHORT and starves(rows, longest, across, self.budget):
                return "it has too few rows to keep the machine busy"
        return self._join(reduction, consumer, pairs, set(pairs.values()))

    def _join(self, a: Nest, b: Nest, pairs: dict[Symbol, Symbol], rows: set[Symbol] | None = None) -> str | None:
        """Makes `b` a part of `a`. `pairs` maps loops of `b` to loops of `a`, in whose terms `rows` is."""
        if a.sealed or b.sealed:
            return "one of them writes in place"
        pointers = a.pointers + b.pointers - len(a.needs & b.needs)
        if a.operations + b.operations > self.budget.max_scalars or pointers > self.budget.max_params:
            return "the kernel would be too large"
        back = {new: old for old, new in pairs.items()}
        wanted = [] if rows is None else [rows]
        for nest, names in ((a, {new: new for new in back}), (b, pairs)):
            if nest.rows is not None:
                if not names.keys() >= (own := set(self.loops.order(nest.rows))):
                    return "their rows differ"
                wanted.append({names[symbol] for symbol in own})
        if any(other != wanted[0] for other in wanted):
            return "their rows differ"
        rows = wanted[0] if wanted else None
        across = b.across if a.rows is None and b.rows is not None else a.across
        if problem := self._misfit(a, b, pairs, rows, across):
            return problem
        if a.may_follow([b]) or b.may_follow([a]):
            return "another kernel must run between them"

        spaces = [] if rows is None else [*self._spaces(a, rows), *self._spaces(b, {back[row] for row in rows})]
        if rows is not None and a.rows is None:
            a.rows = nested([symbol for symbol in self.loops.order(a.whole) if symbol in rows])
        self.loops.forward(pairs)
        a.spaces = self._distinct([nested(space) for space in spaces if space])
        a.across, a.position, b.joined = across, min(a.position, b.position), a
        a.loose += b.loose
        a.sinks += b.sinks
        a.producers = list(dict.fromkeys(step.find() for step in (*a.producers, *b.producers)))
        a.operations += b.operations
        a.needs |= b.needs
        return None

    def _misfit(
        self, a: Nest, b: Nest, pairs: dict[Symbol, Symbol], rows: set[Symbol] | None, across: bool
    ) -> str | None:
        """Why the loops and the loose reductions of the two nests do not fit in one kernel with these rows."""
        shapes = set()
        work = 1
        for nest, names in ((a, {new: new for new in pairs.values()}), (b, pairs)):
            own = {old for old, new in names.items() if rows and new in rows}
            if nest.rows is None and not own <= set(self.loops.order(nest.whole)):
                return "their loops differ"
            spaces = self._spaces(nest, own)
            shared = names.keys() - own
            if (shared or rows is None) and shared not in map(set, spaces):
                return "their loops differ"
            work = max(work, points(own) * max(map(points, spaces), default=1))
            for loose in nest.loose:
                kept, over = (set(self.loops.order(loops)) for loops in (loose.kept, loose.over))
                if rows is None:
                    shapes.add((frozenset(names[symbol] for symbol in kept), loose.parts))
                elif kept != own or loose.parts:
                    if problem := self._cannot_accumulate(loose, kept, over, own, across):
                        return problem
                    shapes.add((frozenset(), loose.parts))
        if len(shapes) > 1:
            return "their reductions differ"
        for _, parts in shapes if rows is not None else ():
            if (parts or 1) < min(
                self.budget.parallel_rows, self.budget.parts, typical(work) // (4 * self.budget.split_points)
            ):
                return "accumulating across rows would leave the machine idle"
        return None

    def _cannot_accumulate(
        self, loose: Loose, kept: set[Symbol], over: set[Symbol], rows: set[Symbol], across: bool
    ) -> str | None:
        if across or loose.is_tuple or not rows or not (over == rows or (over >= rows and not kept)):
            return "their reductions differ"
        if (loose.parts or 1) > points(rows) or points(kept) > self.budget.row_points:
            return "the rows are too few or too long to accumulate across"
        if not kept and not loose.parts and points(rows) > 64:
            return "adding up so many rows one by one would lose accuracy"
        return None

    def _spaces(self, nest: Nest, rows: set[Symbol]) -> list[list[Symbol]]:
        if nest.rows is None:
            return [[symbol for symbol in self.loops.order(nest.whole) if symbol not in rows]]
        return [self.loops.order(space) for space in nest.spaces]

    def _distinct(self, spaces: list[Index]) -> list[Index]:
        """Lets stages of equal length share their loops, so that they can share values too."""
        kept: list[Index] = []
        for space in spaces:
            if any(set(self.loops.order(space)) == set(self.loops.order(other)) for other in kept):
                continue
            pairs = next(filter(None, (self.loops.pair(space, other) for other in kept)), None)
            if pairs:
                self.loops.forward(pairs)
            else:
                kept.append(space)
        return kept

    def _innermost(self, nest: Nest) -> Symbol | None:
        """The loop along which memory runs, passing over a short one at the end."""
        loops = self.loops.order(nest.whole)
        return loops[-2] if len(loops) > 1 and is_short(loops[-1].extent) else loops[-1] if loops else None
