"""The primitive that combines or exchanges arrays across all ranks, and how it is packed into a few transfers.

The ranks together compute one function of all their inputs. Its transposes are exact, so a gradient is that of the sum
of all ranks' results. No rule may depend on the rank, or the ranks' derivatives would hold different collectives.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ShapeError
from cinn.prim.control.bodies import given, pick, spread, unrecorded
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Primitive, Tangent, Value, current_location
from cinn.prim.distributed.transfers import COLLECTING, DEALING, REDUCING, TO_ROOT, TRANSFER, Route
from cinn.prim.distributed.world import world
from cinn.prim.ops.constants import full_like, iota
from cinn.prim.ops.elementwise import bitcast, cast, eq, ne, select
from cinn.prim.ops.layout import concatenate, move_axis, reshape, slice_axis
from cinn.prim.ops.reductions import reduce
from cinn.prim.symbolic.sizes import Dim

BUCKET_BYTES = 16 << 20  # Large enough that latency no longer counts; a larger array travels alone, with no copy.

_PAIRS = {"all_reduce": "all_reduce", "all_to_all": "all_to_all", "broadcast": "reduce", "scatter": "gather"}
_PAIRS |= {"all_gather": "reduce_scatter"}
_TRANSPOSES = _PAIRS | {second: first for first, second in _PAIRS.items()}


class Types(NamedTuple):
    """The inputs' types, as a param that prints briefly."""

    each: tuple[ArrayType, ...]

    def __str__(self) -> str:
        return str(len(self.each))


class Collective(Primitive):
    """Takes each input along `route`, which has a line for the call and then one for each input.

    A result that only the root gets is zero on the other ranks. Only all_reduce has another `op` than sum.
    """

    name = "collective"
    multiple = True
    is_local = False

    def infer(self, *inputs: ArrayType, route: Route, arrays: Types) -> list[ArrayType]:
        if inputs != arrays.each:
            raise ShapeError(f"A collective was traced for {arrays.each}, not for {inputs}.")
        return [ArrayType(route.result_shape(x.shape), x.dtype) for x in inputs]

    def fold(self, *inputs: Value, route: Route, arrays: Types) -> list[Value] | None:
        return [reshape(x, route.result_shape(x.shape)) for x in inputs] if world().is_alone or not inputs else None

    def has_effects(self, params: dict[str, Any]) -> bool:
        return True

    def expansion(self, params: dict[str, Any]) -> Graph:
        return build(lambda *inputs: _packed(inputs, params["route"]), params["arrays"].each)

    def evaluate(self, *inputs: Any, **params: Any) -> list[Any]:
        return evaluate(self.expansion(params), *inputs)

    def jvp(self, tangents: Sequence[Tangent], inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Any, Any]:
        results, present = self.bind(*inputs, **params), given(tangents)
        route = _derived(params["route"], "derivative", present)
        slopes: list[Any] = pick(tangents, present)
        xs, ys = pick(inputs, present), pick(results, present)
        with unrecorded():  # In reverse mode these never run; only their transposes do.
            if params["route"].op == "sum":
                slopes = collective(slopes, route)
            elif params["route"].op == "prod":
                others = map(_product_of_others, collective(xs, replace(route, kind="all_gather")))
                slopes = collective([t * factor for t, factor in zip(slopes, others)], route)
            else:  # Ranks that tie share equally.
                winners = [cast(eq(x, y), x.dtype) for x, y in zip(xs, ys)]
                counts = collective(winners, route)
                slopes = collective([t * (won / count) for t, won, count in zip(slopes, winners, counts)], route)
        return results, spread(slopes, present)

    def transpose(
        self, cotangents: Sequence[Tangent], linear: Sequence[bool], *inputs: Value, route: Route, arrays: Types
    ) -> Sequence[Tangent]:
        if route.op != "sum":
            return super().transpose()
        present = [flag and cotangent is not None for flag, cotangent in zip(linear, cotangents)]
        backward = replace(_derived(route, "transpose", present), kind=_TRANSPOSES[route.kind])
        wanted: list[Any] = pick(cotangents, present)
        return spread(collective(wanted, backward), present)

    def batch(self, size: Dim, batched: Sequence[bool], *inputs: Value, route: Route, arrays: Types) -> list[Value]:
        lines = [(*line, " mapped ", size, " times") if flag else line for line, flag in zip(route.lines[1:], batched)]
        inside = [move_axis(x, 0, 1) if flag and route.kind in DEALING else x for x, flag in zip(inputs, batched)]
        results = collective(inside, replace(route, lines=(route.lines[0], *lines)))
        return [move_axis(y, 1, 0) if flag and route.kind in COLLECTING else y for y, flag in zip(results, batched)]


COLLECTIVE = Collective()


def collective(inputs: Sequence[Value], route: Route) -> list[Value]:
    route = replace(route, location=route.location or current_location.get())
    return COLLECTIVE.bind(*inputs, route=route, arrays=Types(tuple(x.type for x in inputs)))


def _derived(route: Route, what: str, present: Sequence[bool]) -> Route:
    return replace(route, op="sum", lines=((f"the {what} of ", *route.lines[0]), *pick(route.lines[1:], present)))


def _product_of_others(rows: Value) -> Value:
    return reduce("mul", select(eq(iota(rows.shape), world().rank), 1, rows), [0])


def _packed(inputs: Sequence[Value], route: Route) -> list[Value]:
    """The results, through one transfer for each bucket."""
    size, results = world().size, list(inputs)
    rows = (size,) * (route.kind in DEALING)
    for bucket in _buckets(inputs, route):
        counts = [prod(inputs[number].shape[len(rows) :]) for number in bucket]
        flat = [reshape(inputs[number], (*rows, count)) for number, count in zip(bucket, counts)]
        dtype = _sent_as(flat[0].dtype, route)
        received, start = _transferred(concatenate([cast(x, dtype) for x in flat], len(rows)), route), 0
        for number, count in zip(bucket, counts):
            x, piece = inputs[number], slice_axis(received, received.ndim - 1, start, count)
            results[number], start = cast(reshape(piece, route.result_shape(x.shape)), x.dtype), start + count
    return list(map(full_like, results, [0] * len(results))) if _gets_nothing(route) else results


def _gets_nothing(route: Route) -> bool:
    return route.kind in TO_ROOT and world().rank != route.root


def _buckets(inputs: Sequence[Value], route: Route) -> Iterator[list[int]]:
    """The numbers of the inputs that travel together. The last go first, since backward passes finish them first."""
    filling: dict[DType, tuple[list[int], int]] = {}
    for number, x in reversed(list(enumerate(inputs))):
        dtype = _sent_as(x.dtype, route)
        (bucket, nbytes), more = filling.get(dtype, ([], 0)), x.size * dtype.itemsize
        if more >= BUCKET_BYTES:
            yield [number]
        elif nbytes + more > BUCKET_BYTES:
            yield bucket
            filling[dtype] = [number], more
        else:
            bucket.append(number)
            filling[dtype] = bucket, nbytes + more
    yield from (bucket for bucket, _ in filling.values())


def _sent_as(dtype: DType, route: Route) -> DType:
    if route.kind not in REDUCING or dtype.itemsize >= 4:
        return dtype
    return dtypes.float32 if dtype in dtypes.HALF else dtypes.int32


def _transferred(x: Value, route: Route) -> Value:
    if route.op == "prod" and x.dtype in dtypes.COMPLEX:
        return reduce("mul", TRANSFER.bind(x, route=replace(route, kind="all_gather")), [0])
    if route.op not in ("max", "min") or x.dtype not in dtypes.FLOAT:
        return TRANSFER.bind(x, route=route)
    # MPI and NCCL may drop a NaN, so floats go as integers of the same order, in which a NaN always wins.
    limits = np.iinfo(f"i{x.dtype.itemsize}")

    def mirrored(bits: Value) -> Value:
        return select(bits < 0, bits ^ limits.max, bits)

    keys = select(ne(x, x), getattr(limits, route.op), mirrored(bitcast(x, limits.dtype)))
    return bitcast(mirrored(TRANSFER.bind(keys, route=route)), x.dtype)
