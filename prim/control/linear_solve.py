"""The solution of a linear system by the user's own solver, which is differentiated implicitly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.control.bodies import Flags, quiet
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value, current_location
from cinn.prim.ops.layout import all_batched
from cinn.prim.ops.literals import instantiate
from cinn.prim.symbolic.sizes import Dim
from cinn.prim.transforms import autodiff
from cinn.prim.transforms.batching import batched_graph


class System(NamedTuple):
    """Both take the arrays of a vector, and then those that define the system. `solve` may give more than a vector."""

    product: Graph
    solve: Graph


class LinearSolve(Primitive):
    """Runs `system.solve`. `adjoint` is the transposed system, or empty if there is no solver for that."""

    name = "linear_solve"
    multiple = True

    def infer(self, *inputs: ArrayType, system: Sequence[Graph], adjoint: Sequence[Graph]) -> list[ArrayType]:
        if any(graph.input_types != list(inputs) for graph in (*system, *adjoint)):
            raise ShapeError(f"A linear system was traced for {system[0].inputs}, not for {inputs}.")
        return System(*system).solve.output_types

    def expansion(self, params: dict[str, Any]) -> Graph:
        return System(*params["system"]).solve

    def evaluate(self, *arrays: Any, **params: Any) -> list[Any]:
        return evaluate(self.expansion(params), *arrays)

    def has_effects(self, params: dict[str, Any]) -> bool:
        return self.expansion(params).has_effects

    def tangent(
        self, tangents: Sequence[Tangent], results: Sequence[Value], *inputs: Value, **params: Any
    ) -> list[Tangent]:
        """From A x = b follows A dx = db - dA x."""
        product, solve = System(*params["system"])
        count = len(product.outputs)
        _, shifts = autodiff.jvp(
            quiet(product), [*results[:count], *inputs[count:]], [*[None] * count, *tangents[count:]]
        )
        rest = [db if shift is None else -shift if db is None else db - shift for db, shift in zip(tangents, shifts)]
        if all(term is None for term in rest):
            return [None] * len(results)
        system, adjoint = (tuple(map(quiet, params[name])) for name in ("system", "adjoint"))
        slopes = self.bind(*map(instantiate, rest, inputs), *inputs[count:], system=system, adjoint=adjoint)
        return [*slopes[:count], *[None] * (len(solve.outputs) - count)]

    def transpose(
        self, cotangents: Any, linear: Flags, *inputs: Value, system: Sequence[Graph], adjoint: Sequence[Graph]
    ) -> Sequence[Tangent]:
        count = len(System(*system).product.outputs)
        if any(linear[count:]):
            return super().transpose()
        if not adjoint:
            problem = "Reverse mode through `custom_linear_solve` needs `transpose_solve`, or `symmetric=True`."
            raise UnsupportedError(problem, current_location.get())
        found = self.bind(
            *map(instantiate, cotangents[:count], inputs), *inputs[count:], system=adjoint, adjoint=system
        )
        return [*found[:count], *[None] * (len(inputs) - count)]

    def batch(self, size: Dim, batched: Flags, *inputs: Value, **params: Any) -> list[Value]:
        count = len(System(*params["system"]).product.outputs)
        flags = [*[True] * count, *batched[count:]]
        mapped = {name: tuple(batched_graph(graph, size, flags) for graph in pair) for name, pair in params.items()}
        return self.bind(*all_batched(size, batched, inputs[:count]), *inputs[count:], **mapped)


LINEAR_SOLVE = LinearSolve()
