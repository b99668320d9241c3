"""The transpose of a scan: a scan in the other direction, which sums the cotangents of the invariant values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.control.bodies import Flags, given, negated, pick, spread
from cinn.prim.control.crossing import entering, mask_of, mask_shape, with_mask
from cinn.prim.core.graph import Graph, Scope
from cinn.prim.core.ir import ArrayType, Shape, Tangent, Value
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import add
from cinn.prim.ops.layout import broadcast_shapes, broadcast_to, reshape
from cinn.prim.ops.literals import instantiate, uniform_value
from cinn.prim.ops.reductions import MATMUL, matmul, matrix_transpose
from cinn.prim.symbolic.sizes import typical
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.autodiff import Cotangents
from cinn.prim.transforms.cotangents import Cotangent, summed
from cinn.prim.transforms.liveness import Live, nothing

_MOST_TERMS = 32  # of a sum that is looked into
_SMALL = 1024
_MOST_CARRIED_COST = 3  # of a larger mask of a carry; one that a stencil has spread costs too much


class ReversedScan:
    """All the scan's carries are linear. Masks of what is discarded go along as more carries, rows and results."""

    def __init__(
        self, cotangents: Cotangents, linear: Flags, wanted: Flags, inputs: Sequence[Value], params: dict[str, Any]
    ) -> None:
        self.body, self.count, self.params = params["body"], params["carries"], params
        self.end = self.count + params["scanned"]
        self.inputs, self.linear, self.wanted = inputs, linear, [True] * self.count + list(wanted[self.count :])
        self.last, self.stacked = cotangents[: self.count], cotangents[self.count :]
        self.moving, self.shared = linear[self.count : self.end], linear[self.end :]
        self.carried = [
            mask_shape(entering(c), x.ndim) for c, x in zip(self.last, inputs)
        ]  # the shapes of the carries' masks

    def run(self, scan: Callable[..., list[Value]]) -> Cotangents:
        count, length = self.count, self.params["length"]
        fixed = pick(self.inputs[count : self.end], negated(self.moving))
        row_masks = [self._row_mask(c) for c in self.stacked if c and c.firm]
        rows = [*fixed, *(c.value for c in self.stacked if c), *row_masks]
        row_types = [ArrayType(x.shape[1:], x.dtype) for x in rows]
        graph, captured = self._traced(row_types)
        if (grown := list(map(_grown, self.carried, self._earlier, self.inputs))) != self.carried:
            self.carried = grown
            graph, captured = self._traced(row_types)
        start = [*map(instantiate, autodiff.values_of(self.last), self.inputs)]
        start += [mask_of(c, shape) for c, shape in zip(self.last, self.carried) if shape is not None]
        start += [x for each in self._sums for x in each.start()]
        results = iter(
            scan(lambda state, row: graph(*state, *row, *captured), start, rows, length, not self.params["reverse"])
        )
        first = _cotangents(results, self.carried)
        totals = [[next(results) for _ in each.start()] for each in self._sums]
        by_row = _cotangents(results, self._row_shapes)
        shared = [each.finish(total, results) for each, total in zip(self._sums, totals)]
        return [*first, *spread(by_row, self.moving), *spread(shared, self.shared)]

    def _row_mask(self, cotangent: Cotangent) -> Value:
        assert cotangent.firm is not None
        mask = cotangent.firm.whole.value
        return broadcast_to(mask, (cotangent.value.shape[0], *mask.shape[1:]))

    def _traced(self, row_types: Sequence[ArrayType]) -> tuple[Graph, list[Value]]:
        """The graph of one step, from the state and the rows to the next state and the results, and its captures."""
        with Scope() as scope:
            values = [Value(x.type) for x in self.inputs[: self.count]]
            masks = [Value(ArrayType(shape, dtypes.bool_)) for shape in self.carried if shape is not None]
            rows = list(map(Value, row_types))
            results = self._step(list(map(with_mask, values, spread(masks, given(self.carried)))), iter(rows))
        return scope.close([*values, *masks, *(x for each in self._sums for x in each.before), *rows], results)

    def _step(self, later: list[Cotangent], rows: Iterator[Value]) -> list[Value]:
        count, end, body = self.count, self.end, self.body
        scanned = [Value(x.type) if flag else next(rows) for x, flag in zip(body.inputs[count:end], self.moving)]
        values: list[Any] = [c and next(rows) for c in self.stacked]
        stacked = [c and with_mask(x, next(rows) if c.firm else None) for c, x in zip(self.stacked, values)]
        arguments = [*self.inputs[:count], *scanned, *self.inputs[end:]]
        found = autodiff.pull_through(body, arguments, self.linear, self.wanted, [*later, *stacked])
        self._earlier, by_row = found[:count], pick(found[count:end], self.moving)
        likes, needs = pick(body.inputs[count:end], self.moving), pick(self.wanted[count:end], self.moving)
        self._row_shapes = [mask_shape(c, x.ndim) if need else None for c, x, need in zip(by_row, likes, needs)]
        shared = (pick(items[end:], self.shared) for items in (self.inputs, found, self.wanted))
        self._sums = [_Sum(*items) for items in zip(*shared)]
        return [
            *_flat(self._earlier, self.inputs, self.carried),
            *(x for each in self._sums for x in each.after),
            *_flat(by_row, likes, self._row_shapes),
            *(x for each in self._sums for x in each.factors),
        ]


def _grown(shape: Shape | None, earlier: Cotangent | None, like: Value) -> Shape | None:
    """The shape that a carry's mask needs, once a step has shown what it discards."""
    if earlier is None:
        return shape if shape is not None else (1,) * like.ndim
    if earlier.firm is None:
        return shape
    flags = earlier.firm.whole
    if flags.is_wasteful:  # A step that touches a few elements of a large carry must not pay for all of them.
        return shape if shape and set(shape) == {1} else None
    if flags.cost > _MOST_CARRIED_COST and typical(math.prod(flags.shape)) > _SMALL:
        return shape
    return flags.shape if shape is None else broadcast_shapes(shape, flags.shape)


def _flat(cotangents: Cotangents, likes: Sequence[Value], shapes: Sequence[Shape | None]) -> list[Value]:
    cheap = [c and (c if mask_shape(c, c.value.ndim) is not None else Cotangent(c.value)) for c in cotangents]
    masks = [mask_of(c, shape) for c, shape in zip(cheap, shapes) if shape is not None]
    return [*map(instantiate, autodiff.values_of(cotangents), likes), *masks]


def _cotangents(results: Iterator[Value], shapes: Sequence[Shape | None]) -> list[Cotangent]:
    """The reverse of `_flat`."""
    values = [next(results) for _ in shapes]
    return [with_mask(value, None if shape is None else next(results)) for value, shape in zip(values, shapes)]


class _Sum:
    """The cotangent of an invariant value, summed over the steps. One step takes the state `before` to that `after`.

    A term that is a thin matrix product leaves its `factors` to be stacked, for one large product after the loop.
    """

    def __init__(self, like: Value, term: Cotangent | None, wanted: bool) -> None:
        self.factors: list[Value] = []
        self.before = [Value(like.type)]
        self.after = [self._added(self.before[0], term and term.value)]
        self._fixed: Live | None = None  # the live elements, if they are the same in every step
        live = nothing(like.shape) if term is None else term.firm if wanted else None
        if live is None or live.flags is None:
            self._fixed = live
        elif live.whole.into or not live.whole.is_wasteful:
            self.before.append(seen := Value(ArrayType(live.whole.shape, dtypes.bool_)))
            self.after.append(live.whole.into(seen) if live.whole.into else seen | live.whole.value)

    def start(self) -> list[Value]:
        return [full_like(x, 0) for x in self.before]

    def _added(self, total: Value, cotangent: Tangent) -> Value:
        terms = [] if cotangent is None else [cotangent]
        for term in terms:
            if (node := term.made_by(add)) and len(terms) < _MOST_TERMS:
                terms += node.inputs
            elif (node := term.made_by(MATMUL)) and term.ndim == 2 and _is_thin(*node.inputs):
                self.factors += [matrix_transpose(node.inputs[0]), node.inputs[1]]
            else:
                total = summed(total, term)
        return total

    def finish(self, state: Sequence[Value], results: Iterator[Value]) -> Cotangent:
        """Takes the stacks of its factors from `results`."""
        total, *mask = state
        flat = [reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in [next(results) for _ in self.factors]]
        terms = [matmul(matrix_transpose(a), b) for a, b in zip(flat[::2], flat[1::2])]
        total = reduce(add, terms if terms and uniform_value(total) == 0 else [total, *terms])
        return with_mask(total, mask[0]) if mask else Cotangent(total, self._fixed, self._fixed)


def _is_thin(a: Value, b: Value) -> bool:
    sizes = a.size, b.size, a.shape[0] * b.shape[1]
    return all(type(size) is int for size in sizes) and sizes[2] >= max(256, (sizes[0] + sizes[1]) // 2)
