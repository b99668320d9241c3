"""A graph whose intermediate values reverse mode computes again instead of keeping them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cinn.prim.base.errors import ShapeError
from cinn.prim.control.bodies import (
    Control,
    Flags,
    closed,
    given,
    has_rule,
    joint_graph,
    paired,
    pick,
    quiet,
    spread,
    unpaired,
    unrecorded,
)
from cinn.prim.control.crossing import entering, mask_of, mask_shape, with_mask
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Tangent, Value
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.autodiff import Cotangents, Pull
from cinn.prim.transforms.batching import batch


class Checkpoint(Control):
    """Runs `body`. One that is `apart` is compiled as a unit, so that it shares no work with the rest of the graph."""

    name = "checkpoint"
    is_apart_backwards = True

    def infer(self, *inputs: ArrayType, body: Graph, apart: bool) -> list[ArrayType]:
        if list(inputs) != body.input_types:
            raise ShapeError(f"A checkpoint was traced for {body.inputs}, not for {inputs}.")
        return body.output_types

    def evaluate(self, *arrays: Any, body: Graph, apart: bool) -> list[Any]:
        return evaluate(body, *arrays)

    def expansion(self, params: dict[str, Any]) -> Graph | None:
        return None if params["apart"] else params["body"]

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        body = forward = params["body"]
        if any(map(has_rule, body.nodes)):  # A custom rule may give other results than its function does.
            forward = build(lambda *xs: autodiff.vjp(body, xs, given(tangents))[0], body.input_types)
        results = self.bind(*inputs, **params | {"body": forward})
        joint, present = joint_graph(quiet(body), given(tangents))

        def slopes(*both: Value) -> list[Any]:
            with unrecorded():
                return pick(unpaired(joint(*both), present)[1], present)

        with unrecorded():
            found = self.bind(*paired(inputs, tangents), body=build(slopes, joint.input_types), apart=params["apart"])
        return results, spread(found, present)

    def pull(self, pull: Pull, *inputs: Value, **params: Any) -> Cotangents:
        return self.around(pull, partial(autodiff.pull_through, params["body"], inputs))

    def around(self, pull: Pull, backward: Callable[[Pull], Cotangents]) -> Cotangents:
        """The cotangents that `backward` gives, as the results of one such node."""
        entered = pull._replace(cotangents=list(map(entering, pull.cotangents)))
        found: list[Any] = []
        shapes: list[Any] = []

        def flat() -> list[Any]:
            found.extend(backward(entered))
            shapes.extend(c and flag and mask_shape(c, c.value.ndim) for c, flag in zip(found, pull.wanted))
            masks = [mask_of(c, shape) for c, shape in zip(found, shapes) if type(shape) is tuple]
            return [*(c.value for c in found if c), *masks]

        graph, captured = closed(flat)
        results = iter(self.bind(*captured, body=graph, apart=self.is_apart_backwards))
        values = [c and next(results) for c in found]
        masks = [next(results) if type(shape) is tuple else None for shape in shapes]
        return [None if value is None else with_mask(value, mask) for value, mask in zip(values, masks)]

    def batch(self, size: Dim, batched: Flags, *inputs: Value, body: Graph, apart: bool) -> list[Value]:
        mapped = build(lambda *values: batch(body, size, values), [x.type for x in inputs])
        return self.bind(*inputs, body=mapped, apart=apart)


CHECKPOINT = Checkpoint()
