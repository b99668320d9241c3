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
    Around,
    Control,
    Flags,
    closed,
    contains,
    dependent_outputs,
    given,
    has_callback,
    joint_graph,
    negated,
    paired,
    pick,
    spread,
    tangent_flags,
    unpaired,
    unrecorded,
    widened,
)
from cinn.prim.control.crossing import entering, mask_of, mask_shape, with_mask
from cinn.prim.control.halves import Halves, split, untangled, with_reads_kept
from cinn.prim.control.lanes import ACROSS, by_lane, out_of_step, where_taken
from cinn.prim.control.loop import one_by_one
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Shape, Tangent, Value
from cinn.prim.ops.constants import full, full_like
from cinn.prim.ops.elementwise import cast, eq
from cinn.prim.ops.layout import all_batched, broadcast_shapes, broadcast_to
from cinn.prim.ops.literals import instantiate, uniform_value, unset
from cinn.prim.ops.reductions import reduce
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.autodiff import Cotangents, Pull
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

    def flow(self, flags: Flags, params: dict[str, Any]) -> list[bool]:
        each = (dependent_outputs(branch, flags[1:]) for branch in params["branches"])
        return [flags[0] or any(found) for found in zip(*each)]

    def readers(self, number: int, params: dict[str, Any]) -> list[tuple[Graph, Value]]:
        return [(branch, branch.inputs[number - 1]) for branch in params["branches"]] if number else []

    def _entangled(self, present: Flags, params: dict[str, Any]) -> tuple[dict[str, Any], Flags]:
        """The params of the joint branches, and which results have a tangent."""
        each = [joint_graph(branch, present[1:], entangled=True) for branch in params["branches"]]
        results = [any(flags) for flags in zip(*(found for _, found in each))]

        def completed(joint: Graph, found: Flags, *operands: Value) -> list[Value]:
            values, slopes = unpaired(joint(*operands), found)
            return paired(values, spread(pick(map(instantiate, slopes, values), results), results))

        branches = tuple(build(partial(completed, joint, found), joint.input_types) for joint, found in each)
        return {"branches": branches}, results

    def joint(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        params, results = self._entangled(given(tangents), params)
        return unpaired(self.bind(*paired(inputs, tangents), **params), results)

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        params, results = self._entangled(given(tangents), params)
        outputs, _ = self.partial_eval(paired(inputs, tangents), tangent_flags(given(tangents)), params)
        return unpaired(outputs, results)

    def partial_eval(
        self, inputs: Sequence[Value], linear: Flags, params: dict[str, Any], around: Around | None = None
    ) -> tuple[list[Value], Flags]:
        if linear[0]:
            return super().partial_eval(inputs, linear, params)
        index, *operands = inputs
        linear_out = self.flow(linear, params)
        halves = [_halves(branch, operands, linear[1:], linear_out, around) for branch in params["branches"]]
        count = linear_out.count(False)
        # Only one branch runs, so the residuals of different branches share their places.
        places = [_numbered(half.residuals) for half in halves]
        slots = list(dict.fromkeys(slot for own in places for slot in own))

        def forward(graph: Graph, own: list[tuple[ArrayType, int]]) -> list[Value]:
            outputs = graph(*operands)
            residuals = dict(zip(own, outputs[count:]))
            return [*outputs[:count], *(residuals[slot] if slot in residuals else unset(slot[0]) for slot in slots)]

        known = switch(index, [partial(forward, half.known, own) for half, own in zip(halves, places)])
        saved = dict(zip(slots, known[count:]))
        with unrecorded():
            rest = [
                partial(half.linear, *operands, *(saved[slot] for slot in own)) for half, own in zip(halves, places)
            ]
            return spread(switch(index, rest), linear_out, known), linear_out

    def pull(self, pull: Pull, *inputs: Value, **params: Any) -> Cotangents:
        cotangents, linear, wanted, so_far = pull
        if linear[0]:
            super().transpose()
        (index, *operands), entered = inputs, list(map(entering, cotangents))
        chosen, needs = pick(operands, linear[1:]), pick(wanted, linear)
        own_shapes: list[list[Any]] = []

        def backward(branch: Graph) -> list[Value]:
            found = pick(
                autodiff.pull_through(branch, operands, Pull(entered, linear[1:], wanted[1:], so_far[1:])), linear[1:]
            )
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
            outputs = where_taken(branch, taken, batched[1:], operands, partial(_if_any, taken, branch))
            results = [by_lane(taken, new, old) for new, old in zip(outputs, results or outputs)]
        return results


def _halves(
    branch: Graph, operands: Sequence[Value], linear: Flags, linear_out: Flags, around: Around | None
) -> Halves:
    inner = around and around._replace(scarce=())
    at_hand = negated(around.scarce[1:]) if around and around.scarce else [True] * len(operands)
    graph = untangled(branch, linear, inner, operands)
    halves = split(graph, linear, linear_out, at_hand, only_known=bool(around and not around.has_tape))
    thinner = with_reads_kept(graph, linear, halves, inner, operands) if inner else None
    return halves if thinner is None else split(thinner, linear, linear_out, at_hand)


def _widened_mask(mask: Value, shape: Shape | None) -> Value:
    return mask if shape is None else broadcast_to(mask, shape)


def _numbered(types: Sequence[ArrayType]) -> list[tuple[ArrayType, int]]:
    counters: dict[ArrayType, Iterator[int]] = defaultdict(itertools.count)
    return [(type_, next(counters[type_])) for type_ in types]


def _if_any(taken: Value, branch: Graph, work: Callable[[], list[Value]]) -> list[Value]:
    def skipping() -> list[Value]:
        return all_batched(taken.shape[0], [False] * len(branch.outputs), [full_like(y, 0) for y in branch.outputs])

    return cond(reduce("or", taken, [0]), work, skipping)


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
