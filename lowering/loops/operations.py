"""The primitives that change no array, as rules for their elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from cinn.lowering.fusion.access import VIEWS, merged
from cinn.lowering.fusion.costs import operation_cost
from cinn.lowering.ir.nodes import Scalar
from cinn.lowering.ir.scalars import combiner
from cinn.lowering.loops.arithmetic import Point
from cinn.lowering.loops.held import MOST_SELECTED, Arrays, Held
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.core.ir import Node, current_location
from cinn.prim.ops.elementwise import Elementwise, stop_gradient
from cinn.prim.ops.indexing import GATHER
from cinn.prim.ops.layout import BROADCAST, RESHAPE, SLICE, TRANSPOSE
from cinn.prim.ops.literals import FULL, IOTA, Unset
from cinn.prim.ops.reductions import ARG_REDUCE, MATMUL, REDUCE
from cinn.prim.symbolic.algebra import Expr, Index
from cinn.prim.symbolic.sizes import is_certainly

RULES = {*VIEWS, FULL, IOTA, GATHER, REDUCE, ARG_REDUCE, MATMUL}
_LONGEST_NARROW_SUM = 128  # terms of float32; a longer sum is kept in float64
_CHEAP = 2  # the cost of an element that may as well be computed for each of its uses


def has_rule(node: Node) -> bool:
    return node.primitive in RULES or isinstance(node.primitive, Elementwise)


class Operations(Arrays):
    def reusable(self, x: Held) -> Held:
        """`x` in a form whose elements may be read again and again, at indices that are not known."""
        is_many = x.cells is not None and len(x.cells) > MOST_SELECTED
        return self.stored(x) if is_many or (x.cost > _CHEAP and x.size is not None) else x

    def computed(self, node: Node, operands: list[Held]) -> Held:
        primitive, params, y = node.primitive, node.params, node.outputs[0]
        shape = self.extents(y.shape)
        if primitive is FULL:
            number = self.const(params["value"].array, y.dtype)
            return Held(y.dtype, shape, lambda _: number, is_unset=type(params["value"]) is Unset)
        if primitive is IOTA:
            return Held(y.dtype, shape, lambda point: self.scalar(point[params["axis"]]))
        if primitive is stop_gradient:
            return operands[0]
        if primitive in VIEWS:
            return self._view(node, operands[0], shape)
        if primitive is GATHER:
            return self._gathered(operands[0], operands[1:], params["axes"], shape)
        if primitive is MATMUL:
            a, b = operands if is_certainly(y.size, 1) else map(self.reusable, operands)
            return self._product(a, b, shape)
        if primitive in (REDUCE, ARG_REDUCE):
            axes = params["axes"] if primitive is REDUCE else (params["axis"],)
            return self._reduced(operands[0], params["op"], axes, y.dtype, primitive is ARG_REDUCE)
        dtype, location = y.dtype if primitive.name in ("cast", "bitcast") else None, node.location

        def rule(point: Point) -> Scalar:
            values = [self.at(x, point) for x in operands]
            token = current_location.set(location)
            result = self.let(primitive.name, *values, dtype=dtype)
            current_location.reset(token)
            return result

        return _derived(y.dtype, shape, rule, operands, operation_cost(primitive.name))

    def _view(self, node: Node, x: Held, shape: tuple[Index, ...]) -> Held:
        axes = node.params.get("axes", ())
        if node.primitive is RESHAPE:
            return self.reshaped(x, shape)
        if node.primitive is TRANSPOSE:
            return self.viewed(x, shape, lambda point: tuple(point[axes.index(axis)] for axis in range(len(shape))))
        if node.primitive is SLICE:
            return self.window(x, node.params["starts"], node.params["steps"], shape)
        assert node.primitive is BROADCAST
        is_few = Held(x.dtype, shape, x.rule).is_small
        return self.viewed(x if is_few else self.reusable(x), shape, lambda point: tuple(point[axis] for axis in axes))

    def window(self, x: Held, starts: Sequence[int], steps: Sequence[int], shape: Sequence[Index]) -> Held:
        ranges = list(zip(self.extents(starts), steps))
        return self.viewed(
            x, shape, lambda point: tuple(start + item * step for item, (start, step) in zip(point, ranges))
        )

    def _gathered(self, x: Held, indices: Sequence[Held], axes: Sequence[int], shape: tuple[Index, ...]) -> Held:
        rank = len(indices[0].shape)
        x = self.reusable(x) if rank or x.cells is not None else x

        def picked(point: Point) -> list[Index]:
            return [
                self.clamped(self.index(self.at(index, point)), x.shape[axis]) for index, axis in zip(indices, axes)
            ]

        if not rank:
            items = picked(())
            return self.viewed(x, shape, lambda point: merged(point, axes, items))
        return _derived(
            x.dtype, shape, lambda point: self.at(x, merged(point[rank:], axes, picked(point[:rank]))), [x, *indices], 2
        )

    def _product(self, a: Held, b: Held, shape: tuple[Index, ...]) -> Held:
        wide = dtypes.widened(a.dtype)

        def term(point: Point) -> Scalar:
            *batch, row, column, k = point
            return self.let(
                "mul",
                *(
                    self.let("cast", self.at(x, at), dtype=wide)
                    for x, at in ((a, (*batch, row, k)), (b, (*batch, k, column)))
                ),
            )

        terms = _derived(wide, (*shape, a.shape[-1]), term, [a, b], 1)
        return self._reduced(terms, "add", (len(shape),), a.dtype, False)

    def _reduced(self, x: Held, op: str, axes: Sequence[int], dtype: DType, finds_place: bool) -> Held:
        over = [x.shape[axis] for axis in axes]
        length = math.prod(2**20 if isinstance(extent, Expr) else extent for extent in over)
        wide = dtypes.uint8 if finds_place and x.dtype == dtypes.bool_ else dtypes.widened(x.dtype)
        if op == "add" and wide == dtypes.float32 and length > _LONGEST_NARROW_SUM:
            wide = dtypes.float64
        fold = combiner(op, (wide, dtypes.int64) if finds_place else (wide,))

        def rule(point: Point) -> Scalar:
            def step(items: Point, state: list[Scalar]) -> list[Scalar]:
                term = self.let("cast", self.at(x, merged(point, axes, items)), dtype=wide)
                if finds_place:
                    return self.builder.combine(fold, state, [term, self.scalar(items[0])])
                return [self.let(op, state[0], term)]

            first = [self.const(each.value, each.dtype) for each in fold.identity]
            return self.let("cast", self.fold(over, first, step)[-1], dtype=dtype)

        shape = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
        return replace(_derived(dtype, shape, rule, [x], 1), cost=(x.cost + 1) * max(length, _CHEAP))


def _derived(
    dtype: DType, shape: Sequence[Index], rule: Callable[[Point], Scalar], operands: Sequence[Held], cost: int
) -> Held:
    sources = frozenset(memory for x in operands for memory in x.sources)
    return Held(
        dtype, tuple(shape), rule, sources, cost + sum(x.cost for x in operands), 1 + max(x.depth for x in operands)
    )
