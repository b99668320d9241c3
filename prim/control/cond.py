"""The choice of one of several graphs at run time."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError
from cinn.prim.control.bodies import (
    Control,
    Flags,
    closed,
    contains,
    dependent_outputs,
    given,
    has_pullback,
    is_harmless,
    joint_graph,
    negated,
    paired,
    pick,
    split,
    spread,
    tangent_flags,
    unpaired,
    unrecorded,
)
from cinn.prim.control.callback import has_callback
from cinn.prim.control.crossing import entering, mask_of, mask_shape, with_mask
from cinn.prim.control.lanes import ACROSS, out_of_step
from cinn.prim.control.scan import one_by_one, widened
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Shape, Tangent, Value
from cinn.prim.ops.constants import full, full_like
from cinn.prim.ops.elementwise import cast, eq, select, stop_gradient
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.layout import all_batched, broadcast, broadcast_shapes, broadcast_to
from cinn.prim.ops.literals import instantiate, uniform_value
from cinn.prim.ops.reductions import arg_reduce, reduce
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.autodiff import Cotangents
from cinn.prim.transforms.batching import batch, batched_flags

Branches = tuple[Graph, ...]


class Cond(Control):
    """Applies `branches[index]` to the other inputs. `index` is an int64 scalar, and must be in range."""

    name = "cond"

    def infer(self, index: ArrayType, *operands: ArrayType, branches: Branches) -> list[ArrayType]:
        gives = branches[0].output_types
        fit = all(branch.input_types == list(operands) and branch.output_types == gives for branch in branches)
        if not fit or index != ArrayType((), dtypes.int64):
            raise ShapeError(f"The branches do not all take {operands} and give {gives}, or the index is {index}.")
        return gives

    def evaluate(self, index: Any, *arrays: Any, branches: Branches) -> list[Any]:
        return evaluate(branches[int(index)], *arrays)

    def fold(self, index: Value, *operands: Value, branches: Branches) -> list[Value] | None:
        known = 0 if len(branches) == 1 else uniform_value(index)
        return None if known is None else branches[known](*operands)

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        present = given(tangents)
        each = [joint_graph(branch, present[1:]) for branch in params["branches"]]
        results = [any(flags) for flags in zip(*(found for _, found in each))]

        def completed(joint: Graph, found: Flags, *operands: Value) -> list[Value]:
            values, slopes = unpaired(joint(*operands), found)
            return paired(values, spread(pick(map(instantiate, slopes, values), results), results))

        branches = tuple(build(partial(completed, joint, found), joint.input_types) for joint, found in each)
        outputs, _ = self.partial_eval(paired(inputs, tangents), tangent_flags(present), {"branches": branches})
        return unpaired(outputs, results)

    def partial_eval(self, inputs: Sequence[Value], linear: Flags, params: dict[str, Any]) -> tuple[list[Value], Flags]:
        if linear[0]:
            return super().partial_eval(inputs, linear, params)
        (index, *operands), branches = inputs, params["branches"]
        linear_out = [any(flags) for flags in zip(*(dependent_outputs(branch, linear[1:]) for branch in branches))]
        halves = [split(branch, linear[1:], linear_out, [True] * len(operands)) for branch in branches]
        count = linear_out.count(False)
        # Only one branch runs, so the residuals of different branches share their places.
        places = [_numbered(half.residuals) for half in halves]
        slots = list(dict.fromkeys(slot for own in places for slot in own))

        def forward(graph: Graph, own: list[tuple[ArrayType, int]]) -> list[Value]:
            outputs = graph(*operands)
            residuals = dict(zip(own, outputs[count:]))
            return [*outputs[:count], *(instantiate(residuals.get(slot), slot[0]) for slot in slots)]

        known = switch(index, [partial(forward, half.known, own) for half, own in zip(halves, places)])
        saved = dict(zip(slots, known[count:]))
        with unrecorded():
            rest = [
                partial(half.linear, *operands, *(saved[slot] for slot in own)) for half, own in zip(halves, places)
            ]
            return spread(switch(index, rest), linear_out, known), linear_out

    def pull(self, cotangents: Cotangents, linear: Flags, wanted: Flags, *inputs: Value, **params: Any) -> Cotangents:
        if linear[0]:
            super().transpose()
        (index, *operands), entered = inputs, list(map(entering, cotangents))
        chosen, needs = pick(operands, linear[1:]), pick(wanted, linear)
        own_shapes: list[list[Any]] = []

        def backward(branch: Graph) -> list[Value]:
            found = pick(autodiff.pull_through(branch, operands, linear[1:], wanted[1:], entered), linear[1:])
            shapes = [mask_shape(c, x.ndim) if need else None for c, x, need in zip(found, chosen, needs)]
            own_shapes.append(shapes)
            masks = [mask_of(c, shape) for c, shape in zip(found, shapes) if shape is not None]
            return [*map(instantiate, autodiff.values_of(found), chosen), *masks]

        each = [closed(partial(backward, branch)) for branch in params["branches"]]
        # An operand that one branch uses whole still has a mask, which says whether that branch is taken.
        known = [[shape for shape in shapes if shape is not None] for shapes in zip(*own_shapes)]
        common = [broadcast_shapes(*shapes) if shapes else None for shapes in known]

        def evened(graph: Graph, captured: list[Value], shapes: list[Any]) -> list[Value]:
            results = graph(*captured)
            masks = spread(results[len(chosen) :], given(shapes), [full((), True, dtypes.bool_)] * len(shapes))
            return [*results[: len(chosen)], *pick(map(_widened_mask, masks, common), given(common))]

        results = switch(index, [partial(evened, *pair, shapes) for pair, shapes in zip(each, own_shapes)])
        return spread(map(with_mask, results[: len(chosen)], spread(results[len(chosen) :], given(common))), linear)

    def batch(self, size: Dim, batched: Flags, index: Value, *operands: Value, branches: Branches) -> list[Value]:
        if not batched[0]:
            each = [closed(partial(batch, branch, size, operands)) for branch in branches]
            originals = branches[0].outputs
            wanted = [any(flags) for flags in zip(*(batched_flags(originals, graph.outputs) for graph, _ in each))]

            def evened(graph: Graph, captured: list[Value]) -> list[Value]:
                return widened(size, wanted, originals, graph(*captured))

            return switch(index, [partial(evened, *pair) for pair in each])
        if any(contains(node, lambda n: n.primitive is ACROSS) for branch in branches for node in branch.nodes):
            out_of_step()
        if any(map(has_callback, branches)):
            return one_by_one(size, batched, [index, *operands], partial(self.bind, branches=branches))
        if size == 0:
            return [full((0, *y.shape), 0, y.dtype) for y in branches[0].outputs]
        results: list[Value] = []
        for number, branch in enumerate(branches):
            taken = eq(index, number)
            outputs = _where_taken(branch, taken, batched[1:], operands)
            results = [_by_lane(taken, new, old) for new, old in zip(outputs, results or outputs)]
        return results


def _widened_mask(mask: Value, shape: Shape | None) -> Value:
    return mask if shape is None else broadcast_to(mask, shape)


def _numbered(types: Sequence[ArrayType]) -> list[tuple[ArrayType, int]]:
    counters: dict[ArrayType, Iterator[int]] = defaultdict(itertools.count)
    return [(type_, next(counters[type_])) for type_ in types]


def _by_lane(taken: Value, x: Value, y: Value) -> Value:
    return select(broadcast(taken, x.shape, [0]), x, y)


def _where_taken(branch: Graph, taken: Value, batched: Flags, operands: Sequence[Value]) -> list[Value]:
    """The branch across a batch. Lanes that are not `taken` raise nothing, and add nothing to a derivative."""
    size = taken.shape[0]

    def mapped(inputs: Sequence[Value]) -> list[Value]:
        outputs = batch(branch, size, inputs)
        return all_batched(size, batched_flags(branch.outputs, outputs), outputs)

    used = {x for node in branch.nodes for x in node.inputs}
    if any(map(has_pullback, branch.nodes)):  # Each lane has a backward pass of its own, even for what they share.
        wanted = [flag or x.dtype in dtypes.INEXACT for x, flag in zip(branch.inputs, batched)]
        operands, batched = widened(size, wanted, branch.inputs, operands), wanted
    shared = [x for x in pick(branch.inputs, negated(batched)) if x in used and x.dtype in dtypes.INEXACT]
    if all(map(is_harmless, branch.nodes)) and all(x.ndim < 2 for x in shared):
        masked = [x in used and x.dtype in dtypes.INEXACT for x in branch.inputs]
        each = all_batched(size, [flag or not mask for flag, mask in zip(batched, masked)], operands)
        return mapped([_by_lane(taken, x, stop_gradient(x)) if mask else x for x, mask in zip(each, masked)])

    # The other lanes repeat the work of one that does take the branch, and shared matrices stay shared.
    def borrowing() -> list[Value]:
        lender = arg_reduce("maximum", cast(taken, dtypes.uint8), 0)
        lent = [stop_gradient(gather(x, [lender], [0])) for x in pick(operands, batched)]
        lanes = map(partial(_by_lane, taken), pick(operands, batched), all_batched(size, [False] * len(lent), lent))
        return mapped(spread(lanes, batched, pick(operands, negated(batched))))

    def skipping() -> list[Value]:
        return all_batched(size, [False] * len(branch.outputs), [full_like(y, 0) for y in branch.outputs])

    return cond(reduce("or", taken, [0]), borrowing, skipping)


COND = Cond()


def switch(index: Value, branches: Sequence[Callable[[], Sequence[Value]]]) -> list[Value]:
    """The results of `branches[index]()`. The functions capture what they need."""
    each = [closed(branch) for branch in branches]
    operands = list(dict.fromkeys(x for _, captured in each for x in captured))
    # If every branch gives the same outer value, that value is the result.
    passed = [list(map(dict(zip(graph.inputs, captured)).get, graph.outputs)) for graph, captured in each]
    common = [first if all(x is first for x in rest) else None for first, *rest in zip(*passed, strict=True)]
    chosen = negated(given(common))

    def over_all(graph: Graph, captured: list[Value], *inputs: Value) -> list[Value]:
        inner = dict(zip(operands, inputs))
        return pick(graph(*(inner[x] for x in captured)), chosen)

    graphs = tuple(build(partial(over_all, *pair), [x.type for x in operands]) for pair in each)
    return spread(COND.bind(index, *operands, branches=graphs), chosen, pick(common, given(common)))


def cond(predicate: Value, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> list[Value]:
    return switch(cast(predicate, dtypes.int64), [if_false, if_true])
