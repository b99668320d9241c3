"""Finds the costly work that only one side of a `select` needs. A vector in which no lane takes that side skips it."""

from __future__ import annotations

from collections import Counter

from cinn.lowering.fusion.costs import operation_cost
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Apply, Const, Load, Scalar, Stage, walk
from cinn.prim.symbolic.algebra import Symbol

Side = tuple[Scalar, int]  # a `select`, and the number of one of its two choices among its operands
_WORTH_A_BRANCH = 19  # It is the cost of a logarithm. Plain arithmetic counts for nothing.
_DEEPEST = 4


class Sides:
    """`around(x)` has the sides, from the outermost in, without which `x` is not needed. `costly` has them all."""

    def __init__(self, kernel: Kernel) -> None:
        roots = [root for stage in kernel.stages for root in stage.roots]
        across = set(kernel.rows[-1:] if kernel.along_rows else (x for s in kernel.stages for x in s.columns[-1:]))
        self._around: dict[Scalar, tuple[Side, ...]] = dict.fromkeys(roots, ())
        costs: Counter[Side] = Counter()
        for scalar in reversed(list(walk(roots))):
            own, is_select = self._around[scalar], isinstance(scalar, Apply) and scalar.op == "select"
            for side in own:
                is_uniform = across.isdisjoint(side[0].operands[0].depends) and not across.isdisjoint(scalar.depends)
                costs[side] += _cost(scalar, is_uniform)
            for number, operand in enumerate(scalar.operands):
                path = (*own, (scalar, number)) if is_select and number and len(own) < _DEEPEST else own
                self._around[operand] = _common(self._around.get(operand, path), path)
        self.costly = {side for side, cost in costs.items() if cost >= _WORTH_A_BRANCH}

    def around(self, scalar: Scalar) -> tuple[Side, ...]:
        return tuple(side for side in self._around.get(scalar, ()) if side in self.costly)


def condition_of(stage: Stage, along: Symbol) -> Scalar | None:
    """A condition that does not change `along` the vectors, and without which a point of the stage has no effect."""
    conditions = set()
    for reduction in stage.reductions:
        x, *others = reduction.operands
        if others or not (isinstance(x, Apply) and x.op == "select" and isinstance(x.operands[2], Const)):
            return None
        if x.operands[2].value != reduction.combiner.identity[0].value or along in x.operands[0].depends:
            return None
        conditions.add(x.operands[0])
    return conditions.pop() if len(conditions) == 1 and not stage.stores else None


def _cost(scalar: Scalar, is_uniform: bool) -> int:
    """If the choice `is_uniform` along the innermost loop, its branch is all but free."""
    if isinstance(scalar, Load):
        return _WORTH_A_BRANCH if is_uniform and (scalar.mask or scalar.param.bulky) else 8 * bool(scalar.operands)
    return operation_cost(scalar.op) - 1 if isinstance(scalar, Apply) else 0


def _common(a: tuple[Side, ...], b: tuple[Side, ...]) -> tuple[Side, ...]:
    return a if a == b else tuple(side for side in a if side in b)
