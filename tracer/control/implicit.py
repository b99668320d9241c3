"""`closure_convert`, `custom_root` and `custom_linear_solve`, inside a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.control.bodies import negated, pick, spread
from cinn.prim.control.linear_solve import LINEAR_SOLVE
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import Value
from cinn.tracer.control import custom
from cinn.tracer.control.agreement import same_structure
from cinn.tracer.core import pytrees
from cinn.tracer.core.following import followed
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.subtrace import Parameter, Traced, is_weak, trace_function
from cinn.tracer.transforms import jacobians, transforms

Function = Callable[..., Any]


def _traced(kind: str, function: Function, args: Sequence[Any]) -> Traced:
    """The function, for any arguments of the types of these."""
    leaves, tree = pytrees.flatten(tuple(args))
    return trace_function(function, tree, [Parameter(as_value(x).type, is_weak(x)) for x in leaves], kind)


@located
def closure_convert(function: Function, args: Sequence[Any], kind: str = "closure_convert") -> tuple[Function, Any]:
    """The function with the floating-point values that it captured as further arguments, and those values."""
    traced, tree = _traced(kind, function, args), pytrees.flatten(tuple(args))[1]
    inexact = [x.dtype in dtypes.INEXACT for x in traced.captured]
    types = traced.graph.input_types[: tree.num_leaves]

    @located
    def converted(*given: Any) -> Any:
        if len(given) != len(args) + sum(inexact):
            raise DTypeError(f"This function takes its {len(args)} arguments, then {sum(inexact)} captured values.")
        leaves = pytrees.flatten_up_to(tree, given[: len(args)], "The list of arguments")
        values = [as_value(x, type_.dtype if is_weak(x) else None) for x, type_ in zip(leaves, types)]
        values += spread(map(as_value, given[len(args) :]), inexact, pick(traced.captured, negated(inexact)))
        if (found := [x.type for x in values]) != traced.graph.input_types:
            raise DTypeError(f"This function was converted for {traced.graph.input_types}, not for {found}.")
        return traced.tree_of(traced.graph(*values))

    return converted, wrap(pick(traced.captured, inexact))


def _check_like(what: str, traced: Traced, model: Any, has_aux: bool = False) -> None:
    if has_aux and (traced.tree.type not in (tuple, list) or traced.tree.num_children != 2):
        raise DTypeError(f"With has_aux, {what} must return a pair.")
    leaves, tree = pytrees.flatten(model)
    same_structure(tree, traced.tree.child(0) if has_aux else traced.tree, "The vector", ("as given", f"from {what}"))
    for type_, y in zip((as_value(leaf).type for leaf in leaves), traced.graph.outputs):
        if y.type != type_:
            raise (ShapeError if y.shape != type_.shape else DTypeError)(f"{what} gives {y.type} for {type_}.")


@located
def custom_root(function: Function, guess: Any, solve: Function, tangent_solve: Function, has_aux: bool) -> Any:
    function, solve, tangent_solve = map(followed, (function, solve, tangent_solve))

    def inverse_slope(x: Any, b: Any) -> Any:
        _, _, slope, residuals = jacobians.linearize(function, (x,), False)
        return tangent_solve(lambda t: slope.apply(residuals, (t,)), b)

    # Captured values become arguments, so that their derivatives also come from the rule and not from the solver.
    residual, parameters = closure_convert(function, (guess,), "custom_root")
    search, searching = closure_convert(lambda x: solve(function, x), (guess,), "custom_root")
    invert, inverting = closure_convert(inverse_slope, (guess, guess), "custom_root")

    def root(parameters: Any, guess: Any, searching: Any, inverting: Any) -> Any:
        return search(guess, *searching)

    def rule(primals: Any, tangents: Any) -> Any:
        result = custom.custom_jvp(root, rule, primals, ())
        x = result[0] if has_aux else result
        _, shift = transforms.jvp(lambda p: residual(x, *p), primals[:1], tangents[:1], False)
        slope = pytrees.tree_map(lambda t: -t, invert(x, shift, *primals[3]))
        return result, type(result)((slope, pytrees.tree_map(lambda _: None, result[1]))) if has_aux else slope

    return custom.custom_jvp(root, rule, (parameters, guess, searching, inverting), ())


@located
def custom_linear_solve(
    product: Function, b: Any, solve: Function, transpose_solve: Function | None, symmetric: bool, has_aux: bool
) -> Any:
    follow = followed
    product, b = follow(product), pytrees.tree_map(lambda leaf: wrap(as_value(leaf)), b)

    def transposed(y: Any) -> Any:
        _, _, pullback, residuals = transforms.vjp(product, (pytrees.tree_map(lambda leaf: leaf * 0, y),), False)
        return pullback.apply(residuals, y)[0]

    def system(multiply: Function, solver: Function, name: str) -> list[Traced]:
        pair = [_traced("custom_linear_solve", f, (b,)) for f in (multiply, lambda y: follow(solver)(multiply, y))]
        _check_like("`matvec`", pair[0], b)
        _check_like(f"`{name}`", pair[1], b, has_aux)
        return pair

    forward, backward = system(product, solve, "solve"), []
    if transpose_solve is not None:
        backward = system(product if symmetric else transposed, transpose_solve, "transpose_solve")
    elif symmetric:
        backward = forward
    vector = list(map(as_value, pytrees.flatten(b)[0]))
    captured = list(dict.fromkeys(x for traced in (*forward, *backward) for x in traced.captured))

    def over_all(traced: Traced, *inputs: Value) -> list[Value]:
        inner = dict(zip(captured, inputs[len(vector) :]))
        return traced.graph(*inputs[: len(vector)], *(inner[x] for x in traced.captured))

    def graphs(pair: Sequence[Traced]) -> tuple[Graph, ...]:
        return tuple(build(functools.partial(over_all, each), [x.type for x in (*vector, *captured)]) for each in pair)

    return forward[1].tree_of(LINEAR_SOLVE.bind(*vector, *captured, system=graphs(forward), adjoint=graphs(backward)))
