"""The collectives on trees of arrays, inside a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.distributed.collectives import collective
from cinn.prim.distributed.transfers import Route
from cinn.prim.distributed.world import world
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast
from cinn.prim.ops.layout import move_axis, reshape, slice_axis
from cinn.tracer.core import pytrees
from cinn.tracer.core.axes import as_axis, as_integer
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, static, wrap

OPS = ("sum", "mean", "max", "min", "prod")


class _Leaves:
    """The arrays of a tree, and the lines by which the ranks compare their calls."""

    def __init__(self, tree: Any, name: str, **options: Any) -> None:
        leaves, self._tree = pytrees.flatten(tree)
        self.name, self.values = name, [as_value(leaf) for leaf in leaves]
        self._call = f"{name}({', '.join(f'{key}={value!r}' for key, value in options.items())})"
        paths = ("".join(f"[{key!r}]" for key in path) for path in self._tree.paths())
        self._lines = [(x.type, f" at {path}" if path else "") for x, path in zip(self.values, paths)]

    def sent(self, kind: str, values: Sequence[Value], op: str = "sum", root: int = 0) -> list[Value]:
        return collective(values, Route(kind, ((self._call,), *self._lines), op, root))

    def reduced(self, kind: str, values: Sequence[Value], op: str) -> list[Value]:
        values = [cast(x, _accumulator(x, op, self.name)) for x in values]
        if op != "mean":
            return self.sent(kind, values, op)
        means = [total / world().size for total in self.sent(kind, values)]
        return [cast(mean, x.dtype) if x.dtype in dtypes.HALF else mean for mean, x in zip(means, self.values)]

    def rows(self, axis: int) -> list[Value]:
        """Each array with `axis` cut into one piece for each rank, and the pieces stacked."""

        def cut(x: Value) -> Value:
            at, length = _piece(x, axis, self.name)
            return move_axis(reshape(x, (*x.shape[:at], world().size, length, *x.shape[at + 1 :])), at, 0)

        return list(map(cut, self.values))

    def tree(self, values: Sequence[Value]) -> Any:
        return pytrees.unflatten(self._tree, wrap(list(values)))


def _accumulator(x: Value, op: str, name: str) -> dtypes.DType:
    if op in ("max", "min") and x.dtype in dtypes.COMPLEX:
        raise DTypeError(f"`{name}` cannot take the {op} of {x.type}, since complex numbers have no order.")
    if op == "mean":
        return dtypes.widened(x.dtype) if x.dtype in dtypes.INEXACT else dtypes.float64
    return dtypes.int64 if x.dtype == dtypes.bool_ and op in ("sum", "prod") else x.dtype


def _piece(x: Value, axis: int, name: str) -> tuple[int, int]:
    """The axis, counted from the front, and the length of one rank's piece of it."""
    at, size = as_axis(axis, x.ndim), world().size
    if x.shape[at] % size:
        raise ShapeError(f"`{name}` cannot cut axis {axis} of {x.type} into {size} equal pieces, one for each rank.")
    return at, x.shape[at] // size


def _own_piece(x: Value, axis: int, name: str) -> Value:
    at, length = _piece(x, axis, name)
    return slice_axis(x, at, world().rank * length, length)


def _joined(rows: Value, axis: int) -> Value:
    """The ranks' arrays, side by side along `axis`. Scalars make a vector."""
    shape = rows.shape[1:] or (1,)
    at = as_axis(axis, len(shape))
    return reshape(move_axis(rows, 0, at), (*shape[:at], rows.shape[0] * shape[at], *shape[at + 1 :]))


def _integer(number: Any, name: str) -> int:
    return int(as_integer(static(number, f"`{name}`"), f"`{name}`"))


def _root(root: Any) -> int:
    if not 0 <= (number := _integer(root, "root")) < world().size:
        raise ShapeError(f"`root` must be a rank from 0 to {world().size - 1}, not {number}.")
    return number


def _op(op: Any) -> str:
    if not isinstance(op, str) or op not in OPS:
        raise ShapeError(f"`op` must be one of {', '.join(map(repr, OPS))}, not {op!r}.")
    return op


def _each(function: Callable[..., Value], values: Sequence[Value], **options: Any) -> list[Value]:
    return list(map(functools.partial(function, **options), values))


@located
def barrier() -> None:
    collective([full((), 0, dtypes.int32)], Route("all_reduce", (("barrier()",),)))


@located
def all_reduce(tree: Any, op: str) -> Any:
    leaves = _Leaves(tree, "all_reduce", op=_op(op))
    return leaves.tree(leaves.reduced("all_reduce", leaves.values, op))


@located
def broadcast(tree: Any, root: int) -> Any:
    leaves = _Leaves(tree, "broadcast", root=(root := _root(root)))
    return leaves.tree(leaves.sent("broadcast", leaves.values, root=root))


@located
def all_gather(tree: Any, axis: int) -> Any:
    leaves = _Leaves(tree, "all_gather", axis=(axis := _integer(axis, "axis")))
    return leaves.tree(_each(_joined, leaves.sent("all_gather", leaves.values), axis=axis))


@located
def reduce_scatter(tree: Any, op: str, axis: int) -> Any:
    leaves = _Leaves(tree, "reduce_scatter", op=_op(op), axis=(axis := _integer(axis, "axis")))
    if op in ("sum", "mean"):
        return leaves.tree(leaves.reduced("reduce_scatter", leaves.rows(axis), op))
    # The derivatives of the other reductions need the whole result on every rank.
    whole = leaves.reduced("all_reduce", leaves.values, op)
    return leaves.tree(_each(_own_piece, whole, axis=axis, name=leaves.name))


@located
def scatter(tree: Any, root: int, axis: int) -> Any:
    leaves = _Leaves(tree, "scatter", root=(root := _root(root)), axis=(axis := _integer(axis, "axis")))
    return leaves.tree(leaves.sent("scatter", leaves.rows(axis), root=root))


@located
def split(tree: Any, axis: int) -> Any:
    leaves = _Leaves(tree, "split")
    return leaves.tree(_each(_own_piece, leaves.values, axis=_integer(axis, "axis"), name=leaves.name))


@located
def all_to_all(tree: Any, split_axis: int, concat_axis: int) -> Any:
    split_axis, concat_axis = _integer(split_axis, "split_axis"), _integer(concat_axis, "concat_axis")
    leaves = _Leaves(tree, "all_to_all", split_axis=split_axis, concat_axis=concat_axis)
    return leaves.tree(_each(_joined, leaves.sent("all_to_all", leaves.rows(split_axis)), axis=concat_axis))
