"""The rules of JAX's primitives that make arrays, or move elements to places that are known."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import cast
from cinn.prim.routines.convolution import spaced
from cinn.prim.routines.cumulative import flipped
from cinn.tracer.jaxpr.table import Equation, rule

moving = functools.partial(rule, moves_elements=True)


def stacked(parts: Sequence[Value], axis: int) -> Value:
    return layout.concatenate([layout.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


@rule("copy", "device_put", "name", "stage", "stop_gradient", "optimization_barrier", "tie")
@rule("random_clone", "random_wrap", "random_unwrap", "to_edtype", "from_edtype", "xla_metadata_value")
@rule("sharding_constraint", "layout_constraint", "with_memory_space_constraint", "reshard", "relayout", "pvary")
def _unchanged(q: Equation, *inputs: Value) -> Sequence[Value]:
    return inputs[len(inputs) - len(q.types) :]


@rule("empty", "empty2", "create_token", "after_all", "dce_sink")
def _blank(q: Equation, *_: Value) -> list[Value]:
    return [full(y.shape, 0, y.dtype) for y in q.types]


@rule("iota")
def _iota(q: Equation) -> Value:
    return cast(iota(q.shape, q.params["dimension"]), q.dtype)


@moving("broadcast_in_dim")
def _broadcast_in_dim(q: Equation, x: Value) -> Value:
    places = [int(place) for place in q.params["broadcast_dimensions"]]
    x, places = layout.transpose(x, sorted(range(x.ndim), key=places.__getitem__)), sorted(places)
    if x.size == functools.reduce(int.__mul__, q.shape, 1):
        return layout.reshape(x, q.shape)
    kept = [place for place, size in zip(places, x.shape) if size != 1]
    return layout.broadcast(layout.reshape(x, [q.shape[place] for place in kept]), q.shape, kept)


@moving("reshape", "squeeze")
def _reshape(q: Equation, x: Value) -> Value:
    order = q.params["dimensions"] if q.eqn.primitive.name == "reshape" else None
    return layout.reshape(x if order is None else layout.transpose(x, list(map(int, order))), q.shape)


@moving("transpose")
def _transpose(q: Equation, x: Value) -> Value:
    return layout.transpose(x, list(map(int, q.params["permutation"])))


@moving("rev")
def _rev(q: Equation, x: Value) -> Value:
    return functools.reduce(flipped, map(int, q.params["dimensions"]), x)


@moving("slice")
def _slice(q: Equation, x: Value) -> Value:
    starts, steps = q.params["start_indices"], q.params["strides"] or [1] * x.ndim
    if 0 in q.shape:
        return full(q.shape, 0, x.dtype)
    return layout.slice_(x, list(map(int, starts)), q.shape, list(map(int, steps)))


@moving("pad")
def _pad(q: Equation, x: Value, fill: Value) -> Value:
    config = [tuple(map(int, triple)) for triple in q.params["padding_config"]]
    return spaced(x, [(low, high) for low, high, _ in config], [between + 1 for *_, between in config], fill)


@moving("concatenate")
def _concatenate(q: Equation, *parts: Value) -> Value:
    return layout.concatenate(parts, int(q.params["dimension"]))


@moving("stack")
def _stack(q: Equation, *parts: Value) -> Value:
    return stacked(parts, q.params["axis"])


@moving("split")
def _split(q: Equation, x: Value) -> list[Value]:
    sizes = list(map(int, q.params["sizes"]))
    return [layout.slice_axis(x, q.params["axis"], *pair) for pair in zip(itertools.accumulate([0, *sizes]), sizes)]


@moving("unstack")
def _unstack(q: Equation, x: Value) -> list[Value]:
    return [layout.reshape(layout.slice_axis(x, q.params["axis"], n, 1), y.shape) for n, y in enumerate(q.types)]


@moving("tile")
def _tile(q: Equation, x: Value) -> Value:
    spread = [int(size) for pair in zip(q.params["reps"], x.shape) for size in pair]
    return layout.reshape(layout.broadcast(x, tuple(spread), range(1, 2 * x.ndim, 2)), q.shape)
