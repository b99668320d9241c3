"""Users' own derivatives, as calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base.dtypes import INEXACT
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.composites.composite import Derivative, Label, call
from cinn.prim.control.bodies import Flags, quiet, spread
from cinn.prim.control.halves import untangled
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value, current_location
from cinn.prim.ops.layout import all_batched
from cinn.prim.ops.literals import instantiate
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.batching import batched_graph


def custom_call(
    label: Label, body: Graph, inputs: Sequence[Value], count: int, rule: Callable[[], Graph]
) -> list[Value]:
    """Calls `body`, with `rule()` as its derivative in the first `count` inputs.

    That graph takes the inputs and then `count` tangents, and gives the results and then their tangents. The other
    inputs are values that the function captured, and in those it is differentiated through `body`.
    """

    def trace(present: tuple[bool, ...]) -> Graph:
        def both(*values: Value) -> list[Value]:
            primals, tangents = values[: len(inputs)], spread(values[len(inputs) :], present)
            graph = untangled(rule(), [False] * len(inputs) + [True] * count)
            results = graph(*primals, *map(instantiate, tangents[:count], primals))
            outputs, slopes = results[: len(body.outputs)], results[len(body.outputs) :]
            if any(present[count:]):
                _, more = autodiff.jvp(quiet(body), primals, [*[None] * count, *tangents[count:]])
                slopes = [t if u is None else t + u if any(present[:count]) else u for t, u in zip(slopes, more)]
            return [*outputs, *slopes]

        return build(both, [*body.input_types, *(x for x, flag in zip(body.input_types, present) if flag)])

    return call(label, body, inputs, Derivative(trace))


class Transposed(Primitive):
    """The linear map whose transpose is `backward`. It takes tangents, and then the residuals.

    `backward` takes `count` cotangents and then the residuals, and gives one cotangent for each tangent.
    """

    name = "transposed"
    multiple = True

    def infer(self, *inputs: ArrayType, backward: Graph, count: int) -> list[ArrayType]:
        if list(inputs) != [*backward.output_types, *backward.input_types[count:]]:
            raise ShapeError(f"A pullback from {backward.inputs} to {backward.outputs} does not fit {inputs}.")
        return backward.input_types[:count]

    def expansion(self, params: dict[str, Any]) -> Graph:
        """Forward mode is the transpose of the user's pullback, if that is linear."""
        backward, count = quiet(params["backward"]), params["count"]
        linear = [number < count for number in range(len(backward.inputs))]
        backward = untangled(backward, linear)

        def forward(*inputs: Value) -> list[Value]:
            tangents, residuals = inputs[: len(backward.outputs)], inputs[len(backward.outputs) :]
            seeds = backward.inputs[:count]
            live = [t if t.dtype in INEXACT else None for t in tangents]
            return list(map(instantiate, autodiff.transpose(backward, [*seeds, *residuals], linear, live), seeds))

        try:
            return build(forward, [*backward.output_types, *backward.input_types[count:]])
        except UnsupportedError as error:
            problem = "Forward mode cannot go through a `custom_vjp` whose backward function cannot be transposed."
            raise UnsupportedError(problem, error.location or current_location.get(), "Use custom_jvp.") from error

    def evaluate(self, *arrays: Any, **params: Any) -> list[Any]:
        return evaluate(self.expansion(params), *arrays)

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        return autodiff.jvp(self.expansion(params), inputs, tangents)

    def transpose(
        self, cotangents: Sequence[Tangent], linear: Flags, *inputs: Value, backward: Graph, count: int
    ) -> Sequence[Tangent]:
        residuals = inputs[len(backward.outputs) :]
        if any(linear[len(backward.outputs) :]):
            return super().transpose()
        return [*backward(*map(instantiate, cotangents, backward.inputs), *residuals), *[None] * len(residuals)]

    def batch(self, size: Dim, batched: Flags, *inputs: Value, backward: Graph, count: int) -> list[Value]:
        split = len(backward.outputs)
        mapped = batched_graph(backward, size, [*[True] * count, *batched[split:]])
        return self.bind(*all_batched(size, batched, inputs[:split]), *inputs[split:], backward=mapped, count=count)


TRANSPOSED = Transposed()
