"""Whole Jacobians, and the linear map of a function at a point, inside a trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError
from cinn.prim.control.bodies import closed, pick, spread
from cinn.prim.control.halves import split, untangled
from cinn.prim.core.graph import build
from cinn.prim.core.ir import Value
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import cast, eq
from cinn.prim.ops.layout import all_batched, move_axis, reshape, slice_axis
from cinn.prim.ops.literals import instantiate
from cinn.prim.transforms import batching
from cinn.tracer.core import pytrees
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import wrap
from cinn.tracer.transforms.transforms import Differentiated, Linearization, argument_numbers


def _on_basis(function: Callable[..., Sequence[Value]], space: Sequence[Value]) -> list[Value]:
    """`function` at each unit vector of the arrays `space`, taken as one vector. A result may lack the new axis 0."""
    graph, captured = closed(function, [x.type for x in space])
    total, units = sum(x.size for x in space), []
    for x, start in zip(space, accumulate((x.size for x in space), initial=0)):
        ones = eq(iota((total, x.size), 0), iota((total, x.size), 1) + start)
        units.append(reshape(cast(ones, x.dtype), (total, *x.shape)))
    return batching.batch(graph, total, [*units, *captured])


def _blocks(stack: Value, like: Value, space: Sequence[Value]) -> list[Value]:
    """A result of `_on_basis` that stands for the array `like`, cut into the rows of each array of `space`."""
    (stack,) = all_batched(sum(x.size for x in space), [stack.ndim > like.ndim], [stack])
    starts = accumulate((x.size for x in space), initial=0)
    return [slice_axis(stack, 0, start, x.size) for x, start in zip(space, starts)]


def _require(kind: str, what: str, values: Sequence[Value], allowed: dtypes.Family) -> None:
    names = {dtypes.COMPLEX: "complex", dtypes.FLOAT: "real floating-point", dtypes.INEXACT: "floating-point"}
    for x in values:
        if x.dtype not in allowed:
            advice = "Convert it, or for a holomorphic function pass holomorphic=True."
            raise DTypeError(f"`{kind}` needs {names[allowed]} {what}, but got {x.type}.", advice=advice)


def _pushed(subject: Differentiated, tangents: Sequence[Value | None]) -> list[Value]:
    """All that the function gives, and then the tangents of its result."""
    captured = subject.traced.captured
    inputs, seeds = [*subject.primals, *captured], [*tangents, *[None] * len(captured)]
    outputs, slopes = active_frame().trace.autodiff.jvp(subject.graph, inputs, seeds, entangled=True)
    return [*outputs, *map(instantiate, slopes, outputs[: subject.count])]


@located
def jacobian(
    forward: bool,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    holomorphic: bool,
    allow_int: bool = False,
) -> Any:
    """A tree like the result, whose leaves are trees like the arguments."""
    kind = "jacfwd" if forward else "jacrev"
    numbers = argument_numbers(argnums, len(args), kind)
    subject = Differentiated("jvp" if forward else "vjp", function, args, kwargs, numbers, has_aux)
    xs, ys = subject.primals, subject.graph.outputs[: subject.count]
    inputs = dtypes.FLOAT if forward else dtypes.ALL if allow_int else dtypes.INEXACT
    _require(kind, "inputs", xs, dtypes.COMPLEX if holomorphic else inputs)
    _require(kind, "results", ys, dtypes.COMPLEX if holomorphic else dtypes.ALL if forward else dtypes.FLOAT)
    if forward:
        results = _on_basis(lambda *tangents: _pushed(subject, tangents), xs)
        outputs, stacks = results[: len(subject.graph.outputs)], results[len(subject.graph.outputs) :]
        rows = [[move_axis(block, 0, -1) for block in _blocks(stack, y, xs)] for stack, y in zip(stacks, ys)]
    else:
        outputs, pull = subject.pullback()
        columns = [_blocks(stack, x, ys) for stack, x in zip(_on_basis(lambda *seeds: pull(seeds), ys), xs)]
        rows = [[column[number] for column in columns] for number in range(len(ys))]
    trees = []
    for y, row in zip(ys, rows):
        tree = pytrees.unflatten(subject.tree, wrap([reshape(block, y.shape + x.shape) for block, x in zip(row, xs)]))
        trees.append(tree if isinstance(argnums, Sequence) else tree[0])
    result, aux = pytrees.unflatten(subject.result_tree, trees), subject.traced.result(outputs)[1]
    return (result, aux) if has_aux else result


@located
def linearize(
    function: Callable[..., Any], primals: Sequence[Any], has_aux: bool
) -> tuple[Any, Any, Linearization, Any]:
    """The value, the auxiliary result, the linear map and its residuals."""
    subject = Differentiated("jvp", function, primals, {}, range(len(primals)), has_aux)
    inexact = [x.dtype in dtypes.INEXACT for x in subject.primals]
    types = [x.type for x in pick(subject.primals, inexact)]
    joint, captured = closed(lambda *tangents: _pushed(subject, spread(tangents, inexact)), types)
    count, linear = len(subject.graph.outputs), [True] * len(types) + [False] * len(captured)
    joint = untangled(joint, linear)
    halves = split(joint, linear, [number >= count for number in range(len(joint.outputs))], [False] * len(linear))
    known = halves.known(*spread(captured, [not flag for flag in linear]))
    unused: list[Any] = [None] * len(captured)
    graph = build(lambda *xs: halves.linear(*xs[: len(types)], *unused, *xs[len(types) :]), types + halves.residuals)
    value, aux = subject.traced.result(known[:count])
    linearization = Linearization(graph, [x.type for x in subject.primals], subject.tree, subject.result_tree)
    return value, aux, linearization, wrap(known[count:])
