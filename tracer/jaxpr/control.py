"""The rules of JAX's calls, loops, branches and callbacks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.control import loop
from cinn.prim.control.bodies import closed
from cinn.prim.control.callback import CALLBACK, PURE_CALLBACK
from cinn.prim.control.checkpoint import CHECKPOINT
from cinn.prim.control.cond import switch
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.ops.reductions import reduce
from cinn.tracer.jaxpr.table import Equation, rule
from cinn.tracer.jaxpr.types import as_jax_sees, host_array


@rule("jit", "call", "closed_call", "eval_jaxpr", "composite", "xla_metadata_call")
@rule("custom_jvp_call", "custom_vjp_call")
def _call(q: Equation, *inputs: Value) -> list[Value]:
    """JAX has taken its derivatives by now, so a custom rule is of no more use."""
    return q.reading.run(q.params.get("call_jaxpr") or q.params["jaxpr"], inputs)


@rule("remat2")
def _remat(q: Equation, *inputs: Value) -> list[Value]:
    """What a backward pass computes again must not be merged with the forward pass, which would then keep it."""
    if not (q.params["differentiated"] and q.params["prevent_cse"]):
        return _call(q, *inputs)
    body, captured = closed(partial(_call, q, *inputs))
    return list(CHECKPOINT.bind(*captured, body=body, apart=True))


@rule("scan")
def _scan(q: Equation, *inputs: Value) -> list[Value]:
    if "ft_in" in q.params:  # From JAX 0.11 on
        constants, init, xs = map(list, q.params["ft_in"].update(inputs).unpack())
    else:
        first, last = q.params["num_consts"], q.params["num_consts"] + q.params["num_carry"]
        constants, init, xs = map(list, (inputs[:first], inputs[first:last], inputs[last:]))

    def step(state: list[Value], rows: list[Value]) -> list[Value]:
        return q.reading.run(q.params["jaxpr"], [*constants, *state, *rows])

    return loop.scan(step, init, xs, int(q.params["length"]), bool(q.params["reverse"]))


@rule("while")
def _while(q: Equation, *inputs: Value) -> list[Value]:
    """Under `vmap` the condition has a value for each lane, and a lane that has ended keeps its state."""
    first, last = q.params["cond_nconsts"], q.params["cond_nconsts"] + q.params["body_nconsts"]

    def with_verdicts(state: Sequence[Value]) -> list[Value]:
        (going,) = q.reading.run(q.params["cond_jaxpr"], [*inputs[:first], *state])
        return [reduce("or", going, range(going.ndim)), going, *state]

    def step(carries: list[Value]) -> list[Value]:
        _, going, *state = carries
        new = q.reading.run(q.params["body_jaxpr"], [*inputs[first:last], *state])
        if going.shape:
            new = [select(layout.broadcast(going, x.shape, range(going.ndim)), y, x) for x, y in zip(state, new)]
        return with_verdicts(new)

    return loop.while_loop(step, with_verdicts(inputs[last:]), None)[2:]


def _for_platform(q: Equation, platforms: Sequence[Sequence[str] | None]) -> int:
    named = (number for number, names in enumerate(platforms) if q.reading.platform in (names or ()))
    return next(named, len(platforms) - 1)


@rule("platform_index")
def _platform_index(q: Equation) -> Value:
    return full((), _for_platform(q, q.params["platforms"]), q.dtype)


@rule("cond")
def _cond(q: Equation, index: Value, *inputs: Value) -> list[Value]:
    branches = [partial(q.reading.run, branch, inputs) for branch in q.params["branches"]]
    if platforms := q.params.get("branches_platforms"):
        return branches[_for_platform(q, platforms)]()
    return switch(e.minimum(e.maximum(cast(index, dtypes.int64), 0), len(branches) - 1), branches)


@rule("debug_callback", "debug_print", "io_callback", "pure_callback")
def _callback(q: Equation, *inputs: Value) -> list[Value]:
    eqn, types = q.eqn, tuple(q.types)

    def function(*arrays: Any) -> list[Any]:
        results = eqn.primitive.impl(*map(as_jax_sees, arrays, (x.aval for x in eqn.invars)), **eqn.params)
        return [_narrowed(np.asarray(y), type_) for y, type_ in zip(results, types, strict=True)]

    if eqn.primitive.name == "pure_callback":
        return list(PURE_CALLBACK.bind(*inputs, function=function, results=types, vmap_method="sequential"))
    return list(CALLBACK.bind(*inputs, function=function, results=types))


def _narrowed(result: np.ndarray, type_: Any) -> np.ndarray:
    """Without x64, JAX takes NumPy's 64 bits for the 32 that were promised."""
    is_default = result.dtype.kind == type_.dtype.kind and result.dtype.itemsize == 2 * type_.dtype.itemsize
    return host_array(result, type_) if is_default or (result.dtype.kind == "V" and not result.itemsize) else result
