"""Whether a value that is needed more than once is cheaper to compute again or to store."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Sequence

from cinn.lowering.fusion.access import VIEWS
from cinn.lowering.fusion.loops import Loops
from cinn.lowering.fusion.prepare import COMBINE, SHORT, is_unrolled
from cinn.lowering.fusion.terms import Use
from cinn.lowering.ir.nodes import points
from cinn.lowering.ir.target import Budget
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.layout import SLICE
from cinn.prim.ops.literals import FULL, IOTA
from cinn.prim.symbolic.algebra import symbols
from cinn.prim.symbolic.sizes import typical

_COSTS = {"div": 12, "sqrt": 16, "quot": 40, "rem": 40, "pow": 80, "lgamma": 200, "gather": 16, "hypot": 30}
_COSTS |= dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "sin", "cos"], 20)
_COSTS |= dict.fromkeys(["tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"], 50)
_COSTS |= {"erfc": 50, "cbrt": 50, "concatenate": 3, "update_slice": 3}
_LOAD_COST = 2
_MAX_COPIES = 16  # Of a computation that is repeated.
_MAX_PLACES = 40  # for a value whose copies each compute different elements
_MAX_REPEATED_NODES = 96  # Bounds both the search below and the growth of the code.
_LANES = 16


def operation_cost(op: str) -> int:
    """Roughly, in float32 additions."""
    return _COSTS.get(op, 1)


def _evaluations(use: Use, loops: Loops) -> int:
    """How often the use is computed, given that it is moved out of the inner loops that it does not depend on."""
    depends = symbols(*use.index)
    nest = [symbol for symbol in loops.order(use.space) if symbol in depends or symbol.extent > SHORT]
    outer = max((depth + 1 for depth, symbol in enumerate(nest) if symbol in depends), default=0)
    if points(nest[outer:]) >= 4 * _LANES:  # Beside a long inner loop, repeating it costs next to nothing.
        return points(depends)
    return min(points(nest), points(nest[:outer]) * _LANES)  # Outside the inner loop it fills one lane only.


class Costs:
    """`stored` holds the values that are known to be in memory, whatever is decided."""

    def __init__(self, graph: Graph, stored: Container[Value], loops: Loops, budget: Budget) -> None:
        self.stored, self.loops, self.budget = stored, loops, budget
        slices = Counter(node.inputs[0] for node in graph.nodes if node.primitive is SLICE and _is_most(node))
        self.shifted = {value for value, count in slices.items() if count > 1}  # What stencils read.

    def why_store(self, node: Node, uses: Sequence[Use]) -> str | None:
        """Why `node` should be computed once and stored, or None if each of its distinct `uses` should compute it."""
        value, budget = uses[0].value, self.budget
        if len(uses) > _MAX_PLACES:
            return f"it is read at {len(uses)} places"
        repeats = sum(_evaluations(use, self.loops) for use in uses) - value.size
        if repeats <= 0:
            return None
        cone = self._cone(node, _MAX_REPEATED_NODES // max(len(uses) - 1, 1))
        if cone is None or len(uses) > _MAX_COPIES:
            return "computing it again would repeat too much code"
        work, leaves = cone
        repeats, size = typical(repeats), typical(value.size)
        kernels = len({use.nest for use in uses})
        again = repeats * work * max(value.dtype.itemsize / 4, 1)
        again += (kernels - 1) * sum(min(typical(x.size), size) * x.dtype.itemsize for x in leaves) * budget.byte_cost
        once = (1 + kernels) * size * value.dtype.itemsize * budget.byte_cost + budget.launch_cost
        once += repeats * _LOAD_COST
        return f"computing it again would cost {again / once:.1f} times as much" if again > once else None

    def is_expansion(self, value: Value) -> bool:
        """Whether `value` is computed from arrays much smaller than itself, as all pairs of points are."""
        cone = self._cone(value.node, _MAX_REPEATED_NODES) if value.node and not self._is_leaf(value) else None
        return cone is not None and all(8 * x.size <= value.size for x in cone[1])

    def _cone(self, node: Node, most_nodes: int) -> tuple[int, set[Value]] | None:
        """The cost of one element of `node` and the values that it loads, or None if it takes too many nodes."""
        work, leaves, seen, stack = 0, set(), {node}, [node]
        while stack:
            current = stack.pop()
            work += 0 if current.primitive in VIEWS else operation_cost(current.primitive.name)
            if len(seen) - 1 > most_nodes:
                return None
            for x in dict.fromkeys(current.inputs):
                if self._is_leaf(x):
                    work += _LOAD_COST if current.primitive in VIEWS or x not in leaves else 0
                    leaves.add(x)
                elif x.node and x.node not in seen and x.node.primitive not in (FULL, IOTA):
                    seen.add(x.node)
                    stack.append(x.node)
        return work, leaves

    def _is_leaf(self, x: Value) -> bool:
        """Whether recomputation stops at `x`. What a stencil reads gets a decision of its own."""
        return x.node is None or x in self.stored or x in self.shifted or _ends_recomputation(x.node)


def _is_most(window: Node) -> bool:
    return bool(2 * window.outputs[0].size > window.inputs[0].size)


def follows_reduction(node: Node) -> bool:
    """Whether a few steps of arithmetic lead to `node` from the result of a reduction."""
    nodes = [node]
    for current in itertools.islice(nodes, 16):
        nodes += [x.node for x in current.inputs if x.node and x.size == node.outputs[0].size]
    return any(map(_ends_recomputation, nodes))


def _ends_recomputation(node: Node) -> bool:
    return node.primitive is COMBINE and not is_unrolled(node.inputs[0].shape, node.params["axes"])
