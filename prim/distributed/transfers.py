"""The movement of one buffer between the ranks: what a collective comes down to, and how MPI does it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cinn.prim.base.errors import Location, ShapeError
from cinn.prim.core.ir import ArrayType, Primitive, Shape, current_effects
from cinn.prim.distributed.world import World, world

# The kinds whose input, and those whose result, has a leading axis with one row for each rank.
DEALING = frozenset({"reduce_scatter", "scatter", "all_to_all"})
COLLECTING = frozenset({"all_gather", "gather", "all_to_all"})
# The others move bytes, whatever the dtype.
REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter"})
# The kinds that have a result only on the root.
TO_ROOT = frozenset({"reduce", "gather"})

# MPI-3 counts in 32 bits, so a larger transfer goes in pieces, each a range of columns of every rank's row.
MOST_MESSAGE_BYTES = 1 << 30


@dataclass(frozen=True)
class Route:
    """`op` is sum, prod, max or min. `lines` describe the user's call, and must be the same on all ranks.

    A line is kept in parts, so that symbolic sizes in it get their values before the ranks compare it.
    """

    kind: str
    lines: tuple[tuple[Any, ...], ...]
    op: str = "sum"
    root: int = 0
    location: Location | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.kind + f"[{self.op}]" * (self.kind in REDUCING)

    def text(self, remark: str) -> tuple[str, ...]:
        first, *others = ("".join(map(str, parts)) for parts in self.lines)
        return first + remark, *others

    def result_shape(self, shape: Shape) -> Shape:
        size = world().size
        if self.kind in DEALING and shape[:1] != (size,):
            raise ShapeError(f"`{self.kind}` needs a row for each of the {size} ranks, not the shape {shape}.")
        own = shape[1:] if self.kind in DEALING else shape
        return (size, *own) if self.kind in COLLECTING else own


class Transfer(Primitive):
    """It reduces only what both MPI and NCCL can: 32 or 64 bits, floats by sum or product, complex numbers by sum."""

    name = "transfer"
    takes_dense = True

    def infer(self, x: ArrayType, route: Route) -> ArrayType:
        return ArrayType(route.result_shape(x.shape), x.dtype)

    def has_effects(self, params: dict[str, Any]) -> bool:
        return True

    def evaluate(self, x: Any, route: Route) -> Any:
        result = np.zeros(route.result_shape(x.shape), x.dtype)
        # A value that only some ranks ask for in mid-trace must not be paired with the others' real collective.
        tracing = current_effects.get() is not None
        through_mpi(np.require(x, requirements=["C", "A"]), result, route, ", whose value Python needs," * tracing)
        return result


TRANSFER = Transfer()


def through_mpi(x: np.ndarray, result: np.ndarray, route: Route, remark: str = "") -> None:
    """Both arrays are dense."""
    job, kind = world(), route.kind
    with job.lock:
        job.agree(route.text(remark), route.location)
        if not x.size:
            return
        given, wanted = (a.reshape(-1).view(a.real.dtype if kind in REDUCING else np.uint8) for a in (x, result))
        given = given.reshape(job.size if kind in DEALING else 1, -1)
        wanted = wanted.reshape(-1, given.shape[1])
        width = max(MOST_MESSAGE_BYTES // (given.itemsize * max(len(given), len(wanted))), 1)
        for start in range(0, given.shape[1], width):
            columns = wanted[:, start : start + width]
            received = np.ascontiguousarray(columns)
            _exchange(job, route, np.ascontiguousarray(given[:, start : start + width]), received)
            if not columns.flags.c_contiguous:
                columns[...] = received


def _exchange(job: World, route: Route, given: np.ndarray, wanted: np.ndarray) -> None:
    comm, op, is_root = job.comm, getattr(job.mpi, route.op.upper()), job.rank == route.root
    match route.kind:
        case "all_reduce":
            comm.Allreduce(given, wanted, op)
        case "reduce":
            comm.Reduce(given, wanted if is_root else None, op, route.root)
        case "reduce_scatter":
            comm.Reduce_scatter_block(given, wanted, op)
        case "broadcast":
            if is_root:
                wanted[:] = given
            comm.Bcast(wanted, route.root)
        case "all_gather":
            comm.Allgather(given, wanted)
        case "gather":
            comm.Gather(given, wanted if is_root else None, route.root)
        case "scatter":
            comm.Scatter(given if is_root else None, wanted, route.root)
        case "all_to_all":
            comm.Alltoall(given, wanted)
