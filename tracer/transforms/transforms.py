"""Differentiation and mapping of Python functions, inside a trace."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.control.halves import untangled
from cinn.prim.core.graph import Graph, Scope
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full_like, iota
from cinn.prim.ops.literals import instantiate
from cinn.prim.passes.simplify import simplify
from cinn.prim.symbolic.sizes import distinct
from cinn.prim.transforms import autodiff, batching
from cinn.tracer.core import pytrees
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, static, wrap
from cinn.tracer.core.subtrace import Parameter, Traced, is_data, is_weak, trace_function
from cinn.tracer.transforms import lanes


class Differentiated:
    """`function`, traced for derivatives with respect to the leaves of the arguments at `argnums`."""

    def __init__(
        self,
        kind: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Sequence[int],
        has_aux: bool,
    ) -> None:
        chosen, self.tree = pytrees.flatten(tuple(args[number] for number in argnums))
        for leaf in chosen:
            if not is_data(leaf):
                raise DTypeError(f"`{kind}` cannot differentiate with respect to {type(leaf).__name__}.")
        parameters = [Parameter.standing_for(leaf, differentiated=True) for leaf in chosen]
        others = [None if number in argnums else arg for number, arg in enumerate(args)]
        trace = active_frame().trace
        mapped = followed(function)

        def call(*picked: Any) -> Any:
            full = list(others)
            for number, arg in zip(argnums, picked):
                full[number] = arg
            result = mapped(*full, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise DTypeError(f"With has_aux, the function given to `{kind}` must return a pair.")
            return tuple(result) if has_aux else (result, None)

        trace.derivatives += 1
        count = trace.derivatives
        self.traced: Traced = trace_function(call, self.tree, parameters, kind, True, False, ((others, kwargs), mapped))
        self.result_tree = self.traced.tree.child(0)
        self.count = self.result_tree.num_leaves
        for leaf in (x for x in self.traced.leaves[: self.count] if not is_data(x)):
            is_jaxs = leaf.__class__.__module__.startswith("jax")
            advice = "For a program on JAX, use JAX's own transforms inside cinn.jax.jit." if is_jaxs else None
            raise DTypeError(f"The function given to `{kind}` must return arrays.", advice=advice)
        self.primals: list[Value] = [parameter.equals for parameter in parameters]  # type: ignore[misc]
        graph = self.traced.graph
        # Without this, repeats in an inner derivative would multiply with each order.
        self.graph = simplify(graph) if trace.derivatives > count else graph

    def pullback(self) -> tuple[list[Value], Callable[[Sequence[Value]], list[Value]]]:
        inputs = [*self.primals, *self.traced.captured]
        outputs, pull = active_frame().trace.autodiff.vjp(
            self.graph, inputs, [n < len(self.primals) for n in range(len(inputs))]
        )

        def pull_back(cotangents: Sequence[Value]) -> list[Value]:
            found = pull([*cotangents, *[None] * (len(outputs) - self.count)])
            return list(map(instantiate, found, self.primals))

        return outputs, pull_back


def argument_numbers(argnums: int | Sequence[int], count: int, kind: str) -> list[int]:
    numbers = [operator.index(number) for number in (argnums if isinstance(argnums, Sequence) else [argnums])]
    if any(not -count <= number < count for number in numbers):
        raise DTypeError(f"`{kind}` has argnums={argnums}, but the call has {count} positional arguments.")
    numbers = [number % count for number in numbers]
    if len(set(numbers)) < len(numbers):
        raise ShapeError(f"`{kind}` has argnums={argnums}, which names an argument twice.")
    return numbers


@located
def value_and_grad(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> tuple[Any, Any, Any]:
    """The value, the auxiliary result and the gradient."""
    subject = Differentiated("grad", function, args, kwargs, argument_numbers(argnums, len(args), "grad"), has_aux)
    for x in subject.primals:
        if x.dtype not in (dtypes.COMPLEX if holomorphic else dtypes.ALL if allow_int else dtypes.INEXACT):
            problem = f"`grad` needs {'complex' if holomorphic else 'floating-point'} inputs, but got {x.type}."
            raise DTypeError(problem, advice="Convert the argument, or leave it out of argnums.")
    if not subject.result_tree.is_leaf() or subject.graph.outputs[0].shape:
        got = subject.graph.outputs[0].type if subject.result_tree.is_leaf() else pytrees.describe(subject.result_tree)
        raise DTypeError(f"`grad` needs a function with a scalar result, not {got}.", advice="Sum it, or use cinn.vjp.")
    if (dtype := subject.graph.outputs[0].dtype) not in (dtypes.COMPLEX if holomorphic else dtypes.FLOAT):
        raise DTypeError(f"`grad` needs a {'complex' if holomorphic else 'real floating-point'} result, not {dtype}.")
    outputs, pull = subject.pullback()
    gradients = pytrees.unflatten(subject.tree, wrap(pull([full_like(outputs[0], 1)])))
    value, aux = subject.traced.result(outputs)
    return value, aux, gradients if isinstance(argnums, Sequence) else gradients[0]


def matching(tree: pytrees.TreeDef, types: Sequence[ArrayType], given: Any, what: str) -> list[Value | None]:
    """The leaves of tangents or cotangents, checked against their primals; None for those of integers."""
    values: list[Value | None] = []
    for leaf, type_ in zip(pytrees.flatten_up_to(tree, given, f"The {what}"), types):
        if type_.dtype not in dtypes.INEXACT:
            values.append(None)
            continue
        value = as_value(leaf, type_.dtype if is_weak(leaf) else None)
        if value.type != type_:
            error = ShapeError if value.shape != type_.shape else DTypeError
            raise error(f"A {what} of type {value.type} does not fit a value of type {type_}.")
        values.append(value)
    return values


@located
def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool) -> Any:
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise DTypeError("The primals and the tangents of `jvp` must be tuples or lists.")
    subject = Differentiated("jvp", function, primals, {}, range(len(primals)), has_aux)
    seeds = matching(subject.tree, [x.type for x in subject.primals], tuple(tangents), "tangent")
    captured = subject.traced.captured
    outputs, slopes = active_frame().trace.autodiff.jvp(
        subject.graph, [*subject.primals, *captured], [*seeds, *[None] * len(captured)], entangled=True
    )
    tangent = pytrees.unflatten(subject.result_tree, wrap(list(map(instantiate, slopes, outputs[: subject.count]))))
    value, aux = subject.traced.result(outputs)
    return (value, tangent, aux) if has_aux else (value, tangent)


class Linearization:
    """The graph of a pullback, which takes the inexact cotangents and then the residuals, and its trees."""

    def __init__(
        self, graph: Graph, types: Sequence[ArrayType], result_tree: pytrees.TreeDef, tree: pytrees.TreeDef
    ) -> None:
        self.graph, self.types, self.result_tree, self.tree = graph, types, result_tree, tree

    @located
    def apply(self, residuals: Sequence[Any], cotangent: Any) -> Any:
        given = [x for x in matching(self.result_tree, self.types, cotangent, "cotangent") if x is not None]
        return pytrees.unflatten(self.tree, wrap(self.graph(*given, *map(as_value, residuals))))


@located
def vjp(function: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> tuple[Any, Any, Linearization, Any]:
    """The value, the auxiliary result, the pullback and its residuals."""
    subject = Differentiated("vjp", function, primals, {}, range(len(primals)), has_aux)
    outputs, pull = subject.pullback()
    types = [y.type for y in outputs[: subject.count]]
    with Scope() as scope:
        cotangents: list[Any] = [Value(type_) if type_.dtype in dtypes.INEXACT else None for type_ in types]
        gradients = pull(cotangents)
    graph, residuals = scope.close([x for x in cotangents if x is not None], gradients)
    value, aux = subject.traced.result(outputs)
    return value, aux, Linearization(graph, types, subject.result_tree, subject.tree), wrap(residuals)


@located
def linear_transpose(
    function: Callable[..., Any], types: Sequence[ArrayType], tree: pytrees.TreeDef, given: Any
) -> Any:
    """The transpose of a linear function, applied to `given`. Its arguments have this `tree` of these `types`."""
    traced = trace_function(function, tree, list(map(Parameter, types)), "linear_transpose")
    if any(type_.dtype not in dtypes.INEXACT for type_ in types):
        raise DTypeError("`linear_transpose` needs floating-point arguments.")
    linear = [True] * len(types) + [False] * len(traced.captured)
    inputs = [*map(Value, types), *traced.captured]
    cotangents = matching(traced.tree, traced.graph.output_types, given, "cotangent")
    found = autodiff.transpose(untangled(traced.graph, linear), inputs, linear, cotangents)
    return pytrees.unflatten(tree, wrap(list(map(instantiate, found, types))))


def _axis(axis: Any, rank: int, what: str) -> int:
    if not hasattr(axis, "__index__"):
        raise DTypeError(f"The {what} of `vmap` must be integers or None, not {axis!r}.")
    if not -rank <= axis < rank:
        raise ShapeError(f"`vmap` has {axis} among its {what}, for an array with {rank} axes.")
    return operator.index(axis) % rank


@located
def vmap(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    in_axes: Any,
    out_axes: Any,
    size: Any,
    name: Any = None,
) -> Any:
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    leaves, tree = pytrees.flatten((tuple(args), kwargs))
    axes = pytrees.broadcast_prefix((in_axes, 0), tree, "For the in_axes of `vmap`, the call")
    mapped = []
    parameters: dict[tuple[int, int], Parameter] = {}  # An array that is given twice is one array in the function too.
    for number, (leaf, axis) in enumerate(zip(leaves, axes)):
        if axis is not None:
            value = as_value(leaf)
            key = id(leaf), _axis(axis, value.ndim, "in_axes")
            if key not in parameters:
                mapped.append(layout.move_axis(value, key[1], 0))
                parameters[key] = Parameter(ArrayType(mapped[-1].shape[1:], value.dtype), origin=leaf)
            leaves[number] = parameters[key]
    sizes = distinct([*([] if size is None else [static(size)]), *(x.shape[0] for x in mapped)])
    if len(sizes) != 1:
        found = f"the sizes {' and '.join(map(repr, sizes))}" if sizes else "none"
        raise ShapeError(f"`vmap` needs mapped axes of one size, but got {found}.")
    inner = followed(function)
    lane = Value(ArrayType((), dtypes.int64))
    with contextlib.nullcontext() if name is None else lanes.naming(name, lane, sizes[0]):
        traced = trace_function(lambda positional, named: inner(*positional, **named), tree, leaves, "vmap")
    captured = [iota((sizes[0],)) if x is lane else x for x in traced.captured]
    outputs = batching.batch(traced.graph, sizes[0], [*mapped, *captured])
    flags = batching.batched_flags(traced.graph.outputs, outputs)
    if isinstance(out_axes, list) and traced.tree.type is tuple:
        out_axes = tuple(out_axes)
    placed = []
    for y, flag, axis in zip(
        outputs, flags, pytrees.broadcast_prefix(out_axes, traced.tree, "For out_axes, the result")
    ):
        if axis is None and flag:
            raise ShapeError("`vmap` has None among its out_axes for a result that differs along the mapped axis.")
        if axis is not None:
            (y,) = layout.all_batched(sizes[0], [flag], [y])
            y = layout.move_axis(y, 0, _axis(axis, y.ndim, "out_axes"))
        placed.append(y)
    return traced.result(placed)
