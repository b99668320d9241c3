"""The transpose of a loop: one in the other direction, which sums the cotangents of the invariant values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.control.bodies import given, negated, pick, spread
from cinn.prim.control.crossing import entering, mask_of, mask_shape, with_mask
from cinn.prim.control.stepping import INDEX, Stepping, Steps, steps_of
from cinn.prim.core.graph import Graph, Scope
from cinn.prim.core.ir import ArrayType, Shape, Tangent, Value
from cinn.prim.ops.constants import full_like, iota
from cinn.prim.ops.elementwise import add, select
from cinn.prim.ops.layout import broadcast_shapes, broadcast_to, reshape
from cinn.prim.ops.literals import instantiate, uniform_value
from cinn.prim.ops.reductions import MATMUL, matmul, matrix_transpose
from cinn.prim.symbolic.sizes import typical
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.autodiff import Cotangents, Pull
from cinn.prim.transforms.cotangents import Cotangent, is_large, summed
from cinn.prim.transforms.liveness import Live, nothing, where

_MOST_TERMS = 32  # of a sum that is looked into
_SMALL = 1024
_MOST_CARRIED_COST = 3  # of a larger mask of a carry; one that a stencil has spread costs too much


class ReversedLoop:
    """All the loop's carries are linear. Masks of what is discarded go along as more carries, rows and results."""

    def __init__(self, loop: Stepping, pull: Pull, inputs: Sequence[Value], params: dict[str, Any]) -> None:
        self.loop, self.body, self.count = loop, params["body"], params["carries"]
        self.end, self.steps = self.count + params["scanned"], steps_of(inputs, params)
        self.inputs, self.linear = inputs, pull.linear
        self.so_far = pull.so_far or [None] * len(inputs)
        self.wanted = [True] * self.count + list(pull.wanted[self.count :])
        self.last, self.stacked = pull.cotangents[: self.count], pull.cotangents[self.count :]
        self.moving, self.shared = self.linear[self.count : self.end], self.linear[self.end :]
        # The shapes of the carries' masks.
        self.carried = [mask_shape(entering(c), x.ndim) for c, x in zip(self.last, inputs)]

    def run(self) -> Cotangents:
        fixed = pick(self.inputs[self.count : self.end], negated(self.moving))
        row_masks = [self._row_mask(c) for c in self.stacked if c and c.firm]
        rows = [*fixed, *(c.value for c in self.stacked if c), *row_masks]
        row_types = [ArrayType(x.shape[1:], x.dtype) for x in rows]
        graph, captured = self._traced(row_types)
        if (grown := list(map(_grown, self.carried, self._earlier, self.inputs))) != self.carried:
            self.carried = grown
            graph, captured = self._traced(row_types)
        start = [*map(instantiate, autodiff.values_of(self.last), self.inputs)]
        start += [mask_of(c, shape) for c, shape in zip(self.last, self.carried) if shape is not None]
        places = []
        for each, total in zip(self._sums, pick(self.so_far[self.end :], self.shared)):
            start += each.start(total)
            places.append(len(start) - 1)

        def looped(first: Sequence[Value]) -> list[Value]:
            steps = self.steps._replace(reverse=not self.steps.reverse, any_order=True)
            return self.loop.run(lambda index, state, row: graph(*state, *row, index, *captured), first, rows, steps)

        def marked(place: int, seen: Value) -> Value:
            """The loop once more, of which only the work on one mask will be kept."""
            return looped([*start[:place], seen, *start[place + 1 :]])[place]

        results = iter(looped(start))
        first = _cotangents(results, self.carried)
        totals = [[next(results) for _ in each.before] for each in self._sums]
        by_row = list(map(self._only_reached, _cotangents(results, self._row_shapes)))
        shared = [
            each.finish(total, results, partial(marked, place))
            for each, total, place in zip(self._sums, totals, places)
        ]
        own = [*first, *spread(by_row, self.moving)]
        own = [
            c if c is None or total is None else c._replace(value=summed(total, c.value))
            for c, total in zip(own, self.so_far)
        ]
        return [*own, *spread(shared, self.shared)]

    def _only_reached(self, stack: Cotangent) -> Cotangent:
        """Rows that no step reaches are discarded."""
        if self.steps.count is None:
            return stack
        shape = stack.value.shape
        lined = (shape[0], *[1] * (len(shape) - 1))
        reached = iota(lined) < broadcast_to(self.steps.count, lined)
        mask = reached & stack.firm.whole.value if stack.firm else reached
        return with_mask(select(broadcast_to(reached, shape), stack.value, 0), mask)

    def _row_mask(self, cotangent: Cotangent) -> Value:
        assert cotangent.firm is not None
        mask = cotangent.firm.whole.value
        return broadcast_to(mask, (cotangent.value.shape[0], *mask.shape[1:]))

    def _traced(self, row_types: Sequence[ArrayType]) -> tuple[Graph, list[Value]]:
        """The graph of one step, from the state and the rows to the next state and the results, and its captures."""
        with Scope() as scope:
            values = [Value(x.type) for x in self.inputs[: self.count]]
            masks = [Value(ArrayType(shape, dtypes.bool_)) for shape in self.carried if shape is not None]
            rows, index = list(map(Value, row_types)), Value(INDEX)
            results = self._step(list(map(with_mask, values, spread(masks, given(self.carried)))), iter(rows), index)
        return scope.close([*values, *masks, *(x for each in self._sums for x in each.before), *rows, index], results)

    def _step(self, later: list[Cotangent], rows: Iterator[Value], index: Value) -> list[Value]:
        count, end, body = self.count, self.end, self.body
        scanned = [Value(x.type) if flag else next(rows) for x, flag in zip(body.inputs[count:end], self.moving)]
        values: list[Any] = [c and next(rows) for c in self.stacked]
        stacked = [c and with_mask(x, next(rows) if c.firm else None) for c, x in zip(self.stacked, values)]
        arguments = [*self.inputs[:count], *scanned, *self.inputs[end:-1], index]
        totals = [
            Value(x.type) if flag and n >= end else None for n, (x, flag) in enumerate(zip(self.inputs, self.linear))
        ]
        so_far = [x if x is not None and is_large(x) else None for x in totals]
        found = autodiff.pull_through(body, arguments, Pull([*later, *stacked], self.linear, self.wanted, so_far))
        self._earlier, by_row = found[:count], pick(found[count:end], self.moving)
        likes, needs = pick(body.inputs[count:end], self.moving), pick(self.wanted[count:end], self.moving)
        self._row_shapes = [mask_shape(c, x.ndim) if need else None for c, x, need in zip(by_row, likes, needs)]
        shared = (pick(items[end:], self.shared) for items in (totals, found, self.wanted))
        self._sums = [_Sum(total, term, wanted, self.steps) for total, term, wanted in zip(*shared)]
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

    def __init__(self, total: Value, term: Cotangent | None, wanted: bool, steps: Steps) -> None:
        """If `total` is large, the term includes it."""
        self.factors: list[Value] = []
        self._steps, self._wanted = steps, wanted
        self.before = [total]
        self.after = [self._added([total] * (term is None or not is_large(total)) + ([term.value] if term else []))]
        self._fixed: Live | None = None  # the live elements, if they are the same in every step
        live = nothing(total.shape) if term is None else term.firm if wanted else None
        self._is_sparse = bool(live and live.flags and live.whole.into)
        if live is None or live.flags is None:
            self._fixed = live
        elif live.whole.into or not live.whole.is_wasteful:
            self.before.append(seen := Value(ArrayType(live.whole.shape, dtypes.bool_)))
            self.after.append(live.whole.into(seen) if live.whole.into else seen | live.whole.value)

    def start(self, so_far: Tangent) -> list[Value]:
        return [instantiate(so_far, self.before[0]), *(full_like(x, 0) for x in self.before[1:])]

    def _added(self, terms: list[Value]) -> Value:
        kept = []
        for term in terms:
            if (node := term.made_by(add)) and len(terms) < _MOST_TERMS:
                terms += node.inputs
            elif (node := term.made_by(MATMUL)) and term.ndim == 2 and self._steps.is_fixed and _is_thin(*node.inputs):
                self.factors += [matrix_transpose(node.inputs[0]), node.inputs[1]]
            else:
                kept.append(term)
        return reduce(summed, kept)

    def finish(self, state: Sequence[Value], results: Iterator[Value], marked: Callable[[Value], Value]) -> Cotangent:
        """Takes the stacks of its factors from `results`. `marked` sets the live elements in a mask."""
        total, *mask = state
        flat = [reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in [next(results) for _ in self.factors]]
        terms = [matmul(matrix_transpose(a), b) for a, b in zip(flat[::2], flat[1::2])]
        total = reduce(add, terms if terms and uniform_value(total) == 0 else [total, *terms])
        if not mask:
            live = self._fixed
            if self._wanted and self._steps.count is not None:  # Invariant work adds nothing if no step runs.
                live = where(live, broadcast_to(self._steps.count > 0, total.shape), True)
            return Cotangent(total, live, live)
        found = with_mask(total, mask[0])
        if self._is_sparse and found.live and found.live.flags:  # A loop around this one then marks in place too.
            found.live.flags.into = lambda seen: marked(seen) if seen.shape == mask[0].shape else seen | mask[0]
        return found


def _is_thin(a: Value, b: Value) -> bool:
    sizes = a.size, b.size, a.shape[0] * b.shape[1]
    return all(type(size) is int for size in sizes) and sizes[2] >= max(256, (sizes[0] + sizes[1]) // 2)
