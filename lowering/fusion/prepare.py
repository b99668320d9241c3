"""Rewrites a primitive graph into the few forms that fusion knows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod

import numpy as np

from cinn.lowering.fusion import access
from cinn.lowering.ir.target import Budget
from cinn.lowering.passes.chains import chain
from cinn.prim.base import dtypes
from cinn.prim.core.graph import Graph, rebind, rewrite
from cinn.prim.core.ir import ArrayType, Node, Primitive, Shape, Value
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import Elementwise, bitcast, cast, eq, ne, nextafter, select, stop_gradient
from cinn.prim.ops.layout import RESHAPE, TRANSPOSE, Axes, broadcast, reshape, transpose
from cinn.prim.ops.masked import MASKED_UPDATE, as_select
from cinn.prim.ops.reductions import ARG_REDUCE, MATMUL, REDUCE, kept_axes, matrix_transpose
from cinn.prim.passes.orders import order_of
from cinn.prim.symbolic.sizes import is_symbolic, typical

SHORT = 4  # An axis up to this long is unrolled and not looped over.
_LANES = 32  # How many adjacent rows of a column reduction count as one unit of parallel work.
_UNCACHED_BYTES = 4 << 20
_TINY_PRODUCT = 512  # Multiplications below which a matrix product is not worth a library call.


class Combine(Primitive):
    """A reduction of one array, or of values and their positions, with no half precision.

    With `parts`, it stops early: results have a leading axis of that many partial results, in any fixed grouping.
    """

    name = "combine"
    multiple = True

    def infer(self, *inputs: ArrayType, op: str, axes: Axes, parts: int | None = None) -> list[ArrayType]:
        shape = tuple(inputs[0].shape[axis] for axis in kept_axes(len(inputs[0].shape), axes))
        if parts is None:
            return [ArrayType(shape, x.dtype) for x in inputs]
        # A part of a full sum may take in its rows one by one, which in float32 would lose too much.
        wide = op == "add" and inputs[0].dtype == dtypes.float32 and prod(shape) == 1
        return [ArrayType((parts, *shape), dtypes.float64 if wide else x.dtype) for x in inputs]


COMBINE = Combine()


def is_short(extent: int, limit: int = SHORT) -> bool:
    """A loop of symbolic extent counts as long, so that its kernel need not be written anew for each extent."""
    return not is_symbolic(extent) and extent <= limit


def is_across(shape: Shape, axes: Axes) -> bool:
    """Whether memory runs along the axes that a reduction keeps."""
    return not is_short(prod(shape[axes[-1] + 1 :]))


def is_unrolled(shape: Shape, axes: Axes) -> bool:
    return is_short(prod(shape[axis] for axis in axes), 2 * SHORT if is_across(shape, axes) else SHORT)


def starves(rows: int, length: int, across: bool, budget: Budget) -> bool:
    """Whether `rows` rows of `length` points are too few to keep the machine busy, and long enough to matter."""
    rows, length = typical(rows), typical(length)
    width = min(rows, _LANES) if across else 1
    return rows < budget.parallel_rows * width and length * width > 2 * budget.split_points


def prepare(graph: Graph, budget: Budget, pinned: Iterable[int] = ()) -> Graph:
    """A masked update stays one only in the chain of an output that is `pinned`."""
    in_place = {x for number in pinned for x in chain(graph.outputs[number])}

    thin = {node: matrix for node in graph.nodes if (matrix := _matrix_against_a_vector(node)) is not None}
    passes = Counter(thin.values())

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        primitive, params = node.primitive, node.params
        if primitive is MASKED_UPDATE and node.outputs[0] not in in_place:
            return [as_select(inputs[0], inputs[1], inputs[2], **params)]
        if primitive is stop_gradient:
            return inputs
        if primitive is REDUCE:
            return [_reduce_in_order(inputs[0], params["op"], params["axes"], budget)]
        if primitive is ARG_REDUCE:
            x = cast(inputs[0], dtypes.uint8 if inputs[0].dtype == dtypes.bool_ else dtypes.widened(inputs[0].dtype))
            return _combine([x, iota(x.shape, params["axis"])], params["op"], (params["axis"],), budget)[1:]
        is_shared = node in thin and passes[thin[node]] > 1  # As sums, they can share one pass over the matrix.
        if primitive is MATMUL and (is_shared or _is_no_library_product(*inputs)):
            return [_product_as_sum(inputs[0], inputs[1], budget)]
        if primitive is nextafter and inputs[0].dtype in dtypes.HALF:
            return [_half_nextafter(*inputs)]
        return rebind(node, inputs)

    return rewrite(graph, rule)


def _reduce_in_order(x: Value, op: str, axes: Axes, budget: Budget) -> Value:
    """How a reduction is best split depends on which of its axes memory runs along."""
    if (order := order_of(x, {})) is None:
        return _reduce(x, op, axes, budget)
    y = _reduce(transpose(x, order), op, tuple(n for n, axis in enumerate(order) if axis in axes), budget)
    kept = [axis for axis in order if axis not in axes]
    return transpose(y, [kept.index(axis) for axis in sorted(kept)])


def _reduce(x: Value, op: str, axes: Axes, budget: Budget) -> Value:
    return cast(_combine([cast(x, dtypes.widened(x.dtype))], op, axes, budget)[0], x.dtype)


def _combine(state: list[Value], op: str, axes: Axes, budget: Budget) -> list[Value]:
    shape = state[0].shape
    kept = tuple(shape[axis] for axis in kept_axes(len(shape), axes))
    rows, length = prod(kept), prod(shape[axis] for axis in axes)
    if not rows:
        return [full(kept, 0, x.dtype) for x in state]
    if length == 1:
        return [reshape(x, kept) for x in state]
    real = tuple(axis for axis in axes if shape[axis] > 1)
    if real != axes:
        return [reshape(x, kept) for x in _combine(state, op, real, budget)]
    across = is_across(shape, axes)
    # A sum down the leading axes is split even when it is wide: its parts then read memory in order, and it can
    # share a pass with reductions along the rows.
    streams = across and prod(shape[: axes[-1] + 1]) == length and rows <= budget.row_points
    most, rows, length = length, typical(rows), typical(length)
    parts = min(budget.parts, rows * length // budget.split_points, length // 8)
    if parts < 2 or parts > most or not (streams or starves(rows, length, across, budget)):
        return COMBINE.bind(*state, op=op, axes=axes)
    if not streams and rows > 1:
        parts = max(2, min(parts, length * (min(rows, _LANES) if across else 1) // budget.split_points))
    partial = COMBINE.bind(*state, op=op, axes=axes, parts=parts)
    return [cast(y, x.dtype) for x, y in zip(state, COMBINE.bind(*partial, op=op, axes=(0,)))]


def _is_no_library_product(a: Value, b: Value) -> bool:
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.dtype not in dtypes.FLOAT or k == 1 or m * n == 1 or typical(m * n * k) <= _TINY_PRODUCT or 0 in a.shape:
        return True
    if not is_short(m) and not is_short(n):
        return False
    # A matrix that is computed, or copied from a view, only to meet a few vectors need never be stored.
    matrix = a if is_short(n) and not is_short(m, n - 1) else b
    return _is_computed(matrix) or _needs_a_copy(matrix)


def _needs_a_copy(x: Value) -> bool:
    root = x
    while root.node and root.node.primitive in access.VIEWS:
        root = root.node.inputs[0]
    if is_symbolic(*x.shape, *root.shape):
        return False
    view = access.strided(x, {root})
    return view.root is root and access.as_matrices(view, x.shape) is None


def _matrix_against_a_vector(node: Node) -> Value | None:
    """The array behind the matrix of such a product, if it is too large for the cache."""
    if node.primitive is not MATMUL or node.outputs[0].ndim != 2:
        return None
    (a, b), (m, n) = node.inputs, node.outputs[0].shape
    if not is_short(m, 1) and not is_short(n, 1):
        return None
    matrix = _behind_views(a if is_short(n, 1) else b)
    return matrix if typical(matrix.size) * matrix.dtype.itemsize >= _UNCACHED_BYTES else None


def _behind_views(x: Value) -> Value:
    while x.node and x.node.primitive in (RESHAPE, TRANSPOSE):
        x = x.node.inputs[0]
    return x


def _is_computed(x: Value) -> bool:
    x = _behind_views(x)
    return x.node is not None and isinstance(x.node.primitive, Elementwise)


def _product_as_sum(a: Value, b: Value, budget: Budget) -> Value:
    rank, wide = a.ndim, dtypes.widened(a.dtype)
    matrix = a if is_short(b.shape[-1], 1) else b if is_short(a.shape[-2], 1) else None
    if matrix is not None and rank == 2 and order_of(matrix, {}):
        return matrix_transpose(_product_as_sum(matrix_transpose(b), matrix_transpose(a), budget))
    shape = (*a.shape, b.shape[-1])
    left = broadcast(cast(a, wide), shape, range(rank))
    right = broadcast(cast(b, wide), shape, (*range(rank - 2), rank - 1, rank))
    return cast(_reduce(left * right, "add", (rank - 1,), budget), a.dtype)


def _half_nextafter(x: Value, y: Value) -> Value:
    """Kernels compute half precision in float32, whose neighbours are other numbers, so this steps the bits.

    Between two zeros the result is `y`, but NumPy before 2.5 gives `x` in float16.
    """
    keeps_zero = not np.signbit(np.nextafter(*np.array([0.0, -0.0], x.dtype)))
    bits = bitcast(x, dtypes.uint16)
    stepped = select(eq(x < y, x > 0), bits + 1, bits - 1)
    from_zero = (bitcast(y, dtypes.uint16) & 0x8000) | 1
    moved = select(eq(x, y), x if keeps_zero else y, bitcast(select(eq(x, 0), from_zero, stepped), x.dtype))
    return select(ne(x, x) | ne(y, y), x + y, moved)
