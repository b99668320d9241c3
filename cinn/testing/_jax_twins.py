"""Runs a Graph in JAX. A composite becomes JAX's own function, so none of our decompositions or rules is used."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cinn.prim.base import dtypes
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.composites.composite import CALL
from cinn.prim.control.stepping import parts
from cinn.prim.core.graph import Graph, interpret
from cinn.prim.core.ir import ArrayType, Node, Primitive, Tangent, Value
from cinn.prim.ops.constants import full_like
from cinn.prim.symbolic.sizes import Dim
from cinn.testing._jax_routines import ROUTINES


def _window(starts: Any, steps: Any, shape: Any) -> Any:
    stops = [start + size * step for start, step, size in zip(starts, steps, shape)]
    return tuple(
        slice(a, b if b >= 0 else None, c) if n else slice(0) for a, b, c, n in zip(starts, stops, steps, shape)
    )


def _gather(x: Any, *indices: Any, axes: Any) -> Any:
    clamped = tuple(jnp.clip(index, 0, x.shape[axis] - 1) for index, axis in zip(indices, axes))
    return jnp.moveaxis(x, axes, range(len(axes)))[clamped]


def _scatter(base: Any, updates: Any, *indices: Any, axes: Any, op: str | None) -> Any:
    method = {None: "set", "add": "add", "mul": "multiply", "maximum": "max", "minimum": "min"}[op]
    place = jnp.moveaxis(base, axes, range(len(axes))).at[indices]
    result = getattr(place, method)(updates, mode="drop", wrap_negative_indices=False)
    return jnp.moveaxis(result, range(len(axes)), axes)


def _reduce(x: Any, op: str, axes: Any) -> Any:
    if op in ("and", "or", "xor"):
        return getattr(jnp, f"bitwise_{op}").reduce(x, axes)
    return getattr(jnp, {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}[op])(x, axes)


def _standardize(x: Any, epsilon: Any, axes: Any, centre: bool) -> Any:
    if centre:
        return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + epsilon)
    return x * lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + epsilon)


def _loop(*arrays: Any, **params: Any) -> list[Any]:
    """JAX differentiates only loops of a fixed length, so under a bound the steps after the last do nothing."""
    body, length, count = params["body"], params["length"], params["carries"]
    init, xs, invariants, most = parts(arrays, params)

    def goes_on(index: Any, state: list[Any]) -> Any:
        return (index < most) & (state[0] if params["exits"] else True)

    def step(state: list[Any], row: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
        outputs = lax.cond(
            goes_on(row[0], state),
            lambda: in_jax(body)(*state, *row[1], *invariants, row[0]),
            lambda: [*state, *(jnp.zeros(*y) for y in body.output_types[count:])],
        )
        return outputs[:count], outputs[count:]

    def counted(pair: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        index = most - 1 - pair[0] if params["reverse"] else pair[0]
        return pair[0] + 1, in_jax(body)(*pair[1], *invariants, index)

    if length is None:
        return lax.while_loop(lambda pair: goes_on(*pair), counted, (jnp.zeros((), "int64"), init))[1]
    last, stacks = lax.scan(step, init, (jnp.arange(length), xs), length, params["reverse"])
    return [*last, *stacks]


def _linear_solve(*arrays: Any, system: tuple[Graph, ...], adjoint: tuple[Graph, ...]) -> list[Any]:
    count = len(system[0].outputs)

    def solver(graph: Graph) -> Callable[..., Any]:
        def solve(_: Any, b: list[Any]) -> Any:
            results = in_jax(graph)(*b, *arrays[count:])
            return results[:count], results[count:]

        return solve

    x, aux = lax.custom_linear_solve(
        lambda x: in_jax(system[0])(*x, *arrays[count:]),
        list(arrays[:count]),
        solver(system[1]),
        solver(adjoint[1]) if adjoint else None,
        has_aux=True,
    )
    return [*x, *aux]


# By the name of a primitive or a composite. A primitive that is not here has its twin in `jax.numpy`, by that name.
TWINS: dict[str, Callable[..., Any]] = {
    **ROUTINES,
    **{name: getattr(lax, name) for name in ("sub", "mul", "div", "neg", "eq", "ne", "lt", "le", "complex", "rem")},
    **{name: getattr(lax, name) for name in ("erf", "erfc", "lgamma", "stop_gradient")},
    **{name: getattr(jnp, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "quot": lambda x, y: jnp.where(y == 0, 0, lax.div(x, y)),
    "shl": jnp.left_shift,
    "shr": jnp.right_shift,
    "popcount": lax.population_count,
    "fma": lambda x, y, z: x * y + z,
    "select": jnp.where,
    "gate": jnp.where,
    "cast": lambda x, dtype: x.astype(dtype),
    "bitcast": lambda x, dtype: lax.bitcast_convert_type(x, dtype),
    "full": lambda shape, value: jnp.full(shape, value.array),
    "constant": lambda value: jnp.asarray(value.array),
    "iota": lambda shape, axis: lax.broadcasted_iota(jnp.int64, shape, axis),
    "broadcast": lambda x, shape, axes: lax.broadcast_in_dim(x, shape, axes),
    "slice": lambda x, starts, steps, shape: x[_window(starts, steps, shape)],
    "masked_update": lambda x, update, mask, starts, steps: x.at[_window(starts, steps, update.shape)].set(
        jnp.where(mask, update, x[_window(starts, steps, update.shape)])
    ),
    "update_slice": lambda x, update, starts, steps: x.at[_window(starts, steps, update.shape)].set(update),
    "concatenate": lambda *parts, axis: jnp.concatenate(parts, axis),
    "gather": _gather,
    "loop": _loop,
    "cond": lambda index, *operands, branches: lax.switch(index, list(map(in_jax, branches)), *operands),
    "checkpoint": lambda *operands, body, apart: in_jax(body)(*operands),
    "linear_solve": _linear_solve,
    "check": lambda fault, complaint: [],
    "provided": lambda x, fault, complaint: x,
    "callback": lambda *operands, function: [],
    "scatter": _scatter,
    "reduce": _reduce,
    "arg_reduce": lambda x, op, axis: (jnp.argmax if op == "maximum" else jnp.argmin)(x, axis),
    "matmul": lambda a, b: jnp.matmul(a, b, precision="highest"),
    "clip": jnp.clip,
    "integer_power": lambda x, exponent: lax.integer_pow(x, exponent),
    "remainder": jnp.remainder,
    "floor_divide": jnp.floor_divide,
    "sign": jnp.sign,
    "log_add_exp": lambda x, y, base=math.e: (jnp.logaddexp if base == math.e else jnp.logaddexp2)(x, y),
    "stack": lambda *parts, axis: jnp.stack(parts, axis),
    "mean": lambda x, axes: jnp.mean(x, axes),
    "var": lambda x, axes, ddof=0: jnp.var(x, axes, ddof=ddof),
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "gelu": jax.nn.gelu,
    "softmax": lambda x, axes: jax.nn.softmax(x, axes),
    "log_softmax": lambda x, axes: jax.nn.log_softmax(x, axes),
    "standardize": _standardize,
}


def name_of(node: Node) -> str:
    return str(node.params["label"].name) if node.primitive is CALL else node.primitive.name


def _run(node: Node, arrays: Sequence[Any]) -> list[Any]:
    name, params = name_of(node), node.params
    if node.primitive is CALL:
        if name not in TWINS:
            return in_jax(params["body"])(*arrays)
        results = [TWINS[name](*arrays, **dict(params["label"].params))]
    elif twin := TWINS.get(name) or getattr(jnp, name, None):
        results = node.primitive.listed(twin(*arrays, **params))
    else:
        raise UnsupportedError(f"`{name}` has no counterpart in JAX to be compared with.", node.location)
    return [jnp.asarray(y, value.dtype) for y, value in zip(results, node.outputs, strict=True)]


def in_jax(graph: Graph) -> Callable[..., list[Any]]:
    return lambda *arrays: interpret(graph, list(arrays), _run)


def _only(function: Callable[..., Any], arrays: Sequence[Any], flags: Sequence[bool]) -> tuple[Any, list[Any]]:
    """`function` of just the flagged arrays, and those arrays."""

    def partial(*chosen: Any) -> Any:
        given = iter(chosen)
        return function(*(next(given) if flag else x for x, flag in zip(arrays, flags)))

    return partial, [x for x, flag in zip(arrays, flags) if flag]


def _inexact(values: Sequence[Any]) -> list[Any]:
    return [y for y in values if y.dtype in dtypes.INEXACT]


class InJax(Primitive):
    """A function in JAX, as a node. It is only ever run by `in_jax`, and its rules are JAX's transforms."""

    name = "in_jax"
    multiple = True

    def infer(self, *inputs: ArrayType, function: Any, types: tuple[ArrayType, ...]) -> list[ArrayType]:
        return list(types)

    def evaluate(self, *arrays: Any, function: Any, types: Any) -> Any:
        return jax.device_get(function(*map(jnp.asarray, arrays)))

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        outputs = self.bind(*inputs, **params)
        return outputs, _forward(params["function"], inputs, tangents, outputs)

    def transpose(self, cotangents: Any, linear: Any, *inputs: Value, function: Any, types: Any) -> Sequence[Tangent]:
        point = [full_like(x, 0) if flag else x for x, flag in zip(inputs, linear)]
        return _backward(function, point, linear, cotangents)

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, function: Any, types: Any) -> Any:
        mapped = jax.vmap(function, tuple(0 if flag else None for flag in batched))
        return self.bind(*inputs, function=mapped, types=tuple(ArrayType((size, *y.shape), y.dtype) for y in types))


IN_JAX = InJax()
TWINS["in_jax"] = lambda *arrays, function, types: function(*arrays)


def _forward(function: Any, inputs: Sequence[Value], tangents: Sequence[Tangent], outputs: Any) -> list[Tangent]:
    flags = [t is not None for t in tangents]

    def slopes(*arrays: Any) -> Any:
        partial, point = _only(lambda *xs: _inexact(function(*xs)), arrays[: len(flags)], flags)
        return jax.jvp(partial, point, list(arrays[len(flags) :]))[1]

    given = [t for t in tangents if t is not None]
    found = iter(IN_JAX.bind(*inputs, *given, function=slopes, types=tuple(y.type for y in _inexact(outputs))))
    return [next(found) if y.dtype in dtypes.INEXACT else None for y in outputs]


def _backward(function: Any, inputs: Sequence[Value], wanted: Sequence[bool], cotangents: Any) -> list[Tangent]:
    flags = [flag and x.dtype in dtypes.INEXACT for x, flag in zip(inputs, wanted)]
    present = [c is not None for c in cotangents]

    def gradients(*arrays: Any) -> Any:
        def used(*xs: Any) -> Any:
            return [y for y, there in zip(function(*xs), present) if there]

        partial, point = _only(used, arrays[: len(flags)], flags)
        return list(jax.vjp(partial, *point)[1](list(arrays[len(flags) :])))

    types = tuple(x.type for x, flag in zip(inputs, flags) if flag)
    found = iter(IN_JAX.bind(*inputs, *(c for c in cotangents if c is not None), function=gradients, types=types))
    return [next(found) if flag else None for flag in flags]


class JaxAutodiff:
    """Takes the place of `prim.autodiff` in a trace, so that JAX also takes the derivatives inside the function."""

    @staticmethod
    def jvp(
        graph: Graph, inputs: Sequence[Value], tangents: Sequence[Tangent], **_: Any
    ) -> tuple[list[Value], list[Tangent]]:
        outputs = graph(*inputs)
        return outputs, _forward(in_jax(graph), inputs, tangents, outputs)

    @staticmethod
    def vjp(graph: Graph, inputs: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Any]:
        return graph(*inputs), lambda cotangents: _backward(in_jax(graph), inputs, wanted, cotangents)
