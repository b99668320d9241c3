"""An embedding and a cross-entropy whose vocabulary is cut into consecutive shards, one for each rank."""

from __future__ import annotations

from typing import Any

from cinn.prim import checks, dtypes
from cinn.prim.collectives import collective
from cinn.prim.constants import full, iota
from cinn.prim.elementwise import bitcast, cast, eq, exp, log, select, stop_gradient
from cinn.prim.errors import DisagreementError, DTypeError, ShapeError
from cinn.prim.indexing import gather
from cinn.prim.ir import Value
from cinn.prim.layout import broadcast, concatenate, reshape, slice_axis
from cinn.prim.reductions import reduce
from cinn.prim.transfers import Route
from cinn.prim.world import world
from cinn.tracer.frames import active_frame
from cinn.tracer.locations import located
from cinn.tracer.operands import as_value, wrap
from cinn.tracer.promotion import inexact

_ODD = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, whose multiples spread over all 64 bits


def _checksum(ids: Value) -> Value:
    flat = bitcast(reshape(ids, (ids.size,)), dtypes.uint64)
    mixed = (flat * _ODD + bitcast(iota(flat.shape), dtypes.uint64)) * _ODD
    return bitcast(reduce("add", (mixed ^ (mixed >> 32)) * _ODD, [0], keepdims=True), dtypes.int64)


def _in_shard(ids: Any, length: int, name: str, what: str) -> Value:
    """The ids, counted from the start of this rank's shard. The shards may differ in `length`."""
    ids = as_value(ids)
    if ids.dtype not in dtypes.INTEGER:
        raise DTypeError(f"The {what} of `{name}` must be integers, not {ids.dtype}.")
    if length == 0:
        raise ShapeError(f"`{name}` needs at least one word of the vocabulary on each rank.")
    ids = cast(ids, dtypes.int64)
    own = concatenate([full((1,), length, dtypes.int64), _checksum(ids)], 0)
    (everyone,) = collective([own], Route("all_gather", (f"{name}()", f"{what} of shape {ids.shape}")))
    lengths, checksums = (slice_axis(everyone, 1, column, 1) for column in (0, 1))
    if world().size > 1:
        advice = "Gather the whole batch first, with all_gather."
        same = eq(checksums, slice_axis(checksums, 0, 0, 1))
        checks.require(same, f"The {what} of `{name}` differ between the ranks.", DisagreementError, advice)
    total = reduce("add", lengths, [0, 1])
    if active_frame().trace.check_bounds:
        fault = select((ids < 0) | (ids >= total), bitcast(ids, dtypes.uint64), 0)
        checks.check(fault, f"Index {{}} is outside the vocabulary of `{name}`.")
    clamped = select(ids < 0, 0, select(ids < total, ids, total - 1))
    return clamped - reduce("add", select(iota(lengths.shape) < world().rank, lengths, 0), [0, 1])


@located
def embedding(table: Any, ids: Any) -> Any:
    table = as_value(table)
    if not table.ndim or table.dtype not in dtypes.NUMBER:
        raise DTypeError(f"The table of `embedding` must hold rows of numbers, not be {table.type}.")
    local = _in_shard(ids, table.shape[0], "embedding", "ids")
    rows = gather(table, [local], [0])
    mine = broadcast((local >= 0) & (local < table.shape[0]), rows.shape, range(local.ndim))
    return wrap(collective([select(mine, rows, 0)], Route("all_reduce", ("embedding()", str(rows.type))))[0])


@located
def cross_entropy(logits: Any, labels: Any) -> Any:
    logits = inexact(as_value(logits))
    if logits.dtype not in dtypes.FLOAT:
        raise DTypeError(f"The logits of `cross_entropy` must be real, not {logits.dtype}.")
    if not logits.ndim or as_value(labels).shape != logits.shape[:-1]:
        raise ShapeError(f"`cross_entropy` needs a label for each row of {logits.type}, not {as_value(labels).type}.")
    local = _in_shard(labels, logits.shape[-1], "cross_entropy", "labels")
    wide, last = cast(logits, dtypes.widened(logits.dtype)), local.ndim

    def across(op: str, **parts: Value) -> list[Value]:
        lines = [f"{name} {x.type}" for name, x in parts.items()]
        return collective(list(parts.values()), Route("all_reduce", ("cross_entropy()", *lines), op))

    (greatest,) = across("max", maxima=stop_gradient(reduce("maximum", wide, [last])))
    shifted = wide - broadcast(greatest, wide.shape, range(last))
    chosen = select(eq(iota(wide.shape, last), broadcast(local, wide.shape, range(last))), shifted, 0)
    total, picked = across("sum", sums=reduce("add", exp(shifted), [last]), picks=reduce("add", chosen, [last]))
    return wrap(cast(log(total) - picked, logits.dtype))
