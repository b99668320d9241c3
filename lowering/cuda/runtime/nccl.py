"""Queues transfers between the ranks' GPUs, through CuPy's bindings of NCCL."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from cinn.lowering.cuda.runtime import device
from cinn.lowering.library import registry
from cinn.prim.base import dtypes
from cinn.prim.base.errors import TargetError
from cinn.prim.distributed.transfers import COLLECTING, DEALING, REDUCING, TRANSFER, Route
from cinn.prim.distributed.world import world

_communicators: dict[int, Any] = {}  # by device; there is at most one


@functools.cache
def library() -> Any:
    device.cupy()
    from cupy.cuda import nccl

    if not nccl.available:
        advice = "Install nvidia-nccl-cu12 or nvidia-nccl-cu13, whichever fits your CuPy."
        raise TargetError("Collectives on the target 'cuda' need NCCL, which CuPy cannot load.", advice=advice)
    return nccl


def _communicator(number: int) -> Any:
    if number not in _communicators:
        job, nccl = world(), library()
        advice = "Give each rank one GPU of its own, with cupy.cuda.Device(number).use() before any array is made."
        if _communicators:
            problem = f"This rank has communicated from GPU {next(iter(_communicators))}, and now uses GPU {number}."
            raise TargetError(problem, advice=advice)
        name = job.comm.bcast(nccl.get_unique_id() if job.rank == 0 else None)
        try:
            _communicators[number] = nccl.NcclCommunicator(job.size, name, job.rank)
        except nccl.NcclError as error:
            raise TargetError(f"NCCL cannot connect rank {job.rank} on GPU {number}: {error}", advice=advice) from None
    return _communicators[number]


def through_nccl(x: Any, result: Any, route: Route, stream: int) -> None:
    """Both arrays are dense. The ranks' hosts wait for each other, but none waits for its device."""
    job, nccl, kind, root = world(), library(), route.kind, route.root
    with job.lock:
        job.agree(route.text(", on a GPU,"), route.location)
        if not x.size:
            return
        comm, given, wanted = _communicator(x.data.device_id), x.data.ptr, result.data.ptr
        unit = dtypes.real_part(x.dtype) if kind in REDUCING else dtypes.uint8
        row_bytes = min(x.nbytes, result.nbytes) // (job.size if kind == "all_to_all" else 1)
        row = row_bytes // unit.itemsize, getattr(nccl, f"NCCL_{unit.name.upper()}")
        op = getattr(nccl, f"NCCL_{route.op.upper()}")
        match kind:
            case "all_reduce":
                comm.allReduce(given, wanted, *row, op, stream)
            case "reduce":
                comm.reduce(given, wanted, *row, op, root, stream)
            case "reduce_scatter":
                comm.reduceScatter(given, wanted, *row, op, stream)
            case "broadcast":
                comm.broadcast(given, wanted, *row, root, stream)
            case "all_gather":
                comm.allGather(given, wanted, *row, stream)
            case _:  # CuPy has no scatter, gather or all-to-all; a group of sends and receives runs as one.
                nccl.groupStart()
                try:
                    for peer in range(job.size):
                        if _sends(route, job.rank, peer):
                            comm.send(given + peer * row_bytes * (kind in DEALING), *row, peer, stream)
                        if _sends(route, peer, job.rank):
                            comm.recv(wanted + peer * row_bytes * (kind in COLLECTING), *row, peer, stream)
                finally:
                    nccl.groupEnd()


def _sends(route: Route, source: int, destination: int) -> bool:
    return route.kind == "all_to_all" or route.root == (source if route.kind == "scatter" else destination)


@registry.register(TRANSFER.name, ["cuda"], dtypes.ALL)
def _routine(inputs: Sequence[Any], outputs: Sequence[Any], route: Route, stream: int) -> None:
    through_nccl(inputs[0], outputs[0], route, stream)
