"""Collectives across the processes of `mpiexec -n 4 python train.py`: MPI for NumPy's arrays, and NCCL for CuPy's.

Each takes a tree of arrays, whose structure, shapes and dtypes are the same on all ranks, and works inside and outside
`jit`, `grad` and `vmap`. `grad` gives each rank the gradient, with respect to that rank's arguments, of the sum of all
ranks' results. Without a launcher there is one rank, and mpi4py is not needed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cinn._private.compiling import staged
from cinn.prim.distributed.world import world
from cinn.tracer import eager
from cinn.tracer.core.frames import current_frame
from cinn.tracer.distributed import collectives, vocabulary

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "cross_entropy",
    "embedding",
    "rank",
    "reduce_scatter",
    "scatter",
    "size",
    "split",
]

world()  # From here on, a rank that ends early takes the others with it.


def __dir__() -> list[str]:
    return __all__


def _run(function: Callable[..., Any], *args: Any) -> Any:
    """Outside a trace, NumPy's arrays only need moving, so nothing is compiled for them."""
    return eager.evaluate_call(function, args, {}) if current_frame.get() is None else function(*args)


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return world().rank


def size() -> int:
    """The number of processes."""
    return world().size


def barrier() -> None:
    """Waits until every rank has come here."""
    _run(collectives.barrier)


def all_reduce(tree: Any, op: str = "sum") -> Any:
    """The "sum", "mean", "max", "min" or "prod" of the ranks' arrays, element by element, on every rank."""
    return _run(collectives.all_reduce, tree, op)


def broadcast(tree: Any, root: int = 0) -> Any:
    """The arrays of the rank `root`, on every rank. Of the other ranks' arrays only the shapes and dtypes count."""
    return _run(collectives.broadcast, tree, root)


def all_gather(tree: Any, *, axis: int = 0) -> Any:
    """The ranks' arrays, concatenated along `axis` in the order of the ranks. Scalars give a vector."""
    return _run(collectives.all_gather, tree, axis)


def reduce_scatter(tree: Any, op: str = "sum", *, axis: int = 0) -> Any:
    """`split(all_reduce(tree, op), axis=axis)`. For a sum or a mean, it moves half as much data."""
    return _run(collectives.reduce_scatter, tree, op, axis)


def scatter(tree: Any, root: int = 0, *, axis: int = 0) -> Any:
    """`split(broadcast(tree, root), axis=axis)`, with each rank receiving only its piece."""
    return _run(collectives.scatter, tree, root, axis)


def split(tree: Any, *, axis: int = 0) -> Any:
    """Cuts each array into `size()` equal pieces along `axis`, and keeps this rank's. Nothing is sent."""
    return _run(collectives.split, tree, axis)


def all_to_all(tree: Any, *, split_axis: int = 0, concat_axis: int = 0) -> Any:
    """Sends piece `r` along `split_axis` to rank `r`, and concatenates what arrives along `concat_axis`."""
    return _run(collectives.all_to_all, tree, split_axis, concat_axis)


def embedding(ids: Any, weight: Any) -> Any:
    """`cinn.nn.embedding`, with each rank holding some consecutive rows of the weight. All give the same `ids`."""
    return staged(vocabulary.embedding, ids, weight)


def cross_entropy(logits: Any, labels: Any, *, ignore_index: int | None = None, reduction: str = "mean") -> Any:
    """`cinn.nn.cross_entropy`, with each rank holding some consecutive columns of the logits' last axis.

    All ranks give the same integer `labels`, and get the same loss.
    """
    return staged(vocabulary.cross_entropy, logits, labels, ignore_index, reduction)
