"""The loop variables of the kernels being planned.

A set of nested loops is held as one index, the position of its points in order, such as `1024*i + j`. When a loop is
split in two, or found to be another kernel's loop, its symbol is forwarded, and every index follows on `resolve`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise

from cinn.lowering.ir.nodes import points
from cinn.prim.symbolic.algebra import Expr, Index, Quotient, Remainder, Symbol, flatten, substitute


class Loops:
    def __init__(self) -> None:
        self._forwarded: dict[Symbol, Index] = {}
        self._count = 0

    def fresh(self, shape: Iterable[int]) -> tuple[Index, ...]:
        """A new loop for each axis."""
        index: list[Index] = []
        for extent in shape:
            self._count += 1
            index.append(Symbol(f"t{self._count}", extent) if extent != 1 else 0)
        return tuple(index)

    def resolve(self, index: Index) -> Index:
        while isinstance(index, Expr) and (stale := [s for s in index.symbols if s in self._forwarded]):
            for symbol in stale:  # Shorten the chain for the next time.
                self._forwarded[symbol] = substitute(self._forwarded[symbol], self._forwarded)
            index = substitute(index, self._forwarded)
        return index

    def forward(self, pairs: dict[Symbol, Symbol]) -> None:
        self._forwarded.update((old, new) for old, new in pairs.items() if old != new)

    def order(self, nest: Index) -> list[Symbol]:
        """The loops of a nest, outermost first."""
        nest = self.resolve(nest)
        return [atom for atom, _ in nest.terms if isinstance(atom, Symbol)] if isinstance(nest, Expr) else []

    def is_nest(self, index: Index) -> bool:
        """Whether `index` runs through 0, 1, 2, ... exactly once."""
        index = self.resolve(index)
        return index == nested(self.order(index))

    def _split(self, symbol: Symbol, inner: int) -> None:
        shape = (symbol.extent // inner, inner)
        self._forwarded[symbol] = flatten(self.fresh(shape), shape)

    def untangle(self, index: Sequence[Index]) -> None:
        """Splits loops where that frees `index` of a division."""
        for item in index:
            while cut := _cut(self.resolve(item)):
                self._split(*cut)

    def pair(self, old: Index, new: Index) -> dict[Symbol, Symbol] | None:
        """Splits two nests until their loops match one to one, and gives the matches; None if they cannot."""
        size = points(self.order(old))
        if size != points(self.order(new)):
            return None
        nests = [nest for nest in map(self.resolve, (old, new)) if isinstance(nest, Expr)]
        cuts = sorted({size, *(step for nest in nests for _, step in nest.terms)})
        if any(coarse % fine for fine, coarse in pairwise(cuts)):
            return None
        for nest in nests:
            for cut in cuts:
                for symbol in self.order(nest):
                    step = dict(self.resolve(nest).terms)[symbol]  # type: ignore[union-attr]
                    if step < cut < step * symbol.extent:
                        self._split(symbol, cut // step)
        return dict(zip(self.order(old), self.order(new), strict=True))


def nested(loops: Sequence[Symbol]) -> Index:
    return flatten(loops, [symbol.extent for symbol in loops])


def _cut(index: Index) -> tuple[Symbol, int] | None:
    """A loop, and the extent to split off it, that simplifies a division in `index`."""
    for atom, _ in index.terms if isinstance(index, Expr) else ():
        if isinstance(atom, Quotient | Remainder) and not atom.operand.constant:
            for symbol, step in atom.operand.terms:
                inner, rest = divmod(atom.divisor, step)
                if isinstance(symbol, Symbol) and not rest and 1 < inner < symbol.extent and not symbol.extent % inner:
                    return symbol, inner
    return None
