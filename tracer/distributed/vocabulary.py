"""An embedding and a cross-entropy whose vocabulary is cut into consecutive shards, one for each rank."""

from __future__ import annotations

from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DisagreementError, DTypeError, ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.distributed.collectives import collective
from cinn.prim.distributed.transfers import Route
from cinn.prim.distributed.world import world
from cinn.prim.ops import checks
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import bitcast, cast, eq, exp, log, maximum, minimum, select, stop_gradient
from cinn.prim.ops.indexing import gather
from cinn.prim.ops.layout import broadcast, concatenate, reshape, slice_axis
from cinn.prim.ops.reductions import reduce
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, static, wrap
from cinn.tracer.core.promotion import inexact
from cinn.tracer.numpy.basics.elementwise import equal
from cinn.tracer.numpy.basics.indexing import integers

_ODD = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, whose multiples spread over all 64 bits


def _checksum(ids: Value) -> Value:
    flat = bitcast(reshape(ids, (ids.size,)), dtypes.uint64)
    mixed = (flat * _ODD + bitcast(iota(flat.shape), dtypes.uint64)) * _ODD
    return bitcast(reduce("add", (mixed ^ (mixed >> 32)) * _ODD, [0], keepdims=True), dtypes.int64)


def _in_shard(ids: Value, length: int, name: str, what: str) -> Value:
    """The ids, counted from the start of this rank's shard. The shards may differ in `length`."""
    if length == 0:
        raise ShapeError(f"`{name}` needs at least one word of the vocabulary on each rank.")
    ids = cast(ids, dtypes.int64)
    own = concatenate([full((1,), length, dtypes.int64), _checksum(ids)], 0)
    (everyone,) = collective([own], Route("all_gather", ((f"{name}()",), (f"{what} of shape ", ids.shape))))
    lengths, checksums = (slice_axis(everyone, 1, column, 1) for column in (0, 1))
    if world().size > 1:
        advice = "Gather the whole batch first, with all_gather."
        same = eq(checksums, slice_axis(checksums, 0, 0, 1))
        checks.require(same, f"The {what} of `{name}` differ between the ranks.", DisagreementError, advice)
    total = reduce("add", lengths, [0, 1])
    if active_frame().trace.check_bounds:
        fault = select((ids < -total) | (ids >= total), bitcast(ids, dtypes.uint64), 0)
        checks.check(fault, f"Index {{}} is outside the vocabulary of `{name}`.")
    clamped = minimum(maximum(select(ids < 0, ids + total, ids), 0), total - 1)
    return clamped - reduce("add", select(iota(lengths.shape) < world().rank, lengths, 0), [0, 1])


@located
def embedding(ids: Any, weight: Any) -> Any:
    table = as_value(weight)
    if table.ndim != 2 or table.dtype not in dtypes.NUMBER:
        raise ShapeError(f"An embedding's weight must be a matrix of numbers, not {table.type}.")
    local = _in_shard(integers(ids), table.shape[0], "embedding", "ids")
    rows = gather(table, [local], [0])
    mine = broadcast((local >= 0) & (local < table.shape[0]), rows.shape, range(local.ndim))
    return wrap(collective([select(mine, rows, 0)], Route("all_reduce", (("embedding()",), (rows.type,))))[0])


@located
def cross_entropy(logits: Any, labels: Any, ignore_index: int | None, reduction: str) -> Any:
    logits, labels = inexact(as_value(logits)), integers(labels)
    if reduction not in ("mean", "sum", "none"):
        raise ShapeError(f"`reduction` must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if logits.dtype not in dtypes.FLOAT:
        raise DTypeError(f"The logits of `cross_entropy` must be real, not {logits.dtype}.")
    if not logits.ndim or labels.shape != logits.shape[:-1]:
        raise ShapeError(f"`cross_entropy` needs a label for each row of {logits.type}, not {labels.type}.")
    counted = full(labels.shape, True, dtypes.bool_) if ignore_index is None else ~equal(labels, static(ignore_index))
    local = _in_shard(select(counted, labels, 0), logits.shape[-1], "cross_entropy", "labels")
    wide, last = cast(logits, dtypes.widened(logits.dtype)), local.ndim

    def across(op: str, **parts: Value) -> list[Value]:
        lines = [(f"{name} ", x.type) for name, x in parts.items()]
        return collective(list(parts.values()), Route("all_reduce", (("cross_entropy()",), *lines), op))

    (greatest,) = across("max", maxima=stop_gradient(reduce("maximum", wide, [last])))
    shifted = wide - broadcast(greatest, wide.shape, range(last))
    chosen = select(eq(iota(wide.shape, last), broadcast(local, wide.shape, range(last))), shifted, 0)
    total, picked = across("sum", sums=reduce("add", exp(shifted), [last]), picks=reduce("add", chosen, [last]))
    losses = select(counted, log(total) - picked, 0)
    if reduction != "none":
        losses = reduce("add", losses, range(last))
    if reduction == "mean":
        losses /= cast(reduce("add", cast(counted, dtypes.int64), range(last)), losses.dtype)
    return wrap(cast(losses, logits.dtype))
