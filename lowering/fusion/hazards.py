"""Whether a kernel that updates an array in place would read what another of its points has overwritten."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod

from cinn.lowering.fusion import access
from cinn.prim.core.ir import Node, Shape, Value
from cinn.prim.ops.elementwise import Elementwise
from cinn.prim.ops.indexing import GATHER, SCATTER
from cinn.prim.symbolic.algebra import Index, bounds, dense_strides, flatten
from cinn.prim.symbolic.sizes import is_certainly

Read = tuple[Value, tuple[Index, ...] | None]  # a value, and the index if that is known
_MOST_VISITS = 256


def may_meet(read: Index, written: Index, shape: Shape) -> bool:
    """Whether one point's position `read` may be another point's `written`."""
    (low, high), (first, last) = bounds(read), bounds(written)
    if read == written or high < first or last < low:
        return False
    # Otherwise they are apart if they are apart along some axis, as the first and the last column are.
    size = prod(shape)
    for step, extent in zip(dense_strides(shape), shape):
        (low, high), (first, last) = (bounds(place % size // step % extent) for place in (read, written))
        if high < first or last < low:
            return False
    return True


def is_in_step(read: Read, update: Node, written: Index) -> bool:
    """Whether `read` is of one row of what a scatter updates, at the place in that row that the scatter writes.

    Whichever two rows those are, no point then reads what another writes.
    """
    value, index = read
    node = value.made_by(GATHER)
    if node is None or index is None or update.primitive is not SCATTER or node.inputs[0] is not update.inputs[0]:
        return False
    source, axes, picks = node.inputs[0], node.params["axes"], (node.inputs[1], update.inputs[2])
    if axes != update.params["axes"] or not all(is_certainly(x.size, 1) for x in picks):
        return False
    return bool(flatten(access.merged(index[picks[0].ndim :], axes, [0] * len(axes)), source.shape) == written)


def may_load(
    wanted: Sequence[Read],
    update: Node,
    written: Index,
    is_stored: Callable[[Value], bool],
    is_hazard: Callable[[Read], bool],
) -> bool:
    """Whether the kernel of an `update`, if it computed all it could of the `wanted`, might load what `is_hazard`."""
    seen, stack = set(wanted), list(wanted)
    while stack:
        read = stack.pop()
        if len(seen) > _MOST_VISITS or is_hazard(read):
            return True
        operands = [] if is_stored(read[0]) else list(_operands(*read))
        for operand in operands[1:] if is_in_step(read, update, written) else operands:
            if operand not in seen:
                seen.add(operand)
                stack.append(operand)
    return False


def _operands(value: Value, index: tuple[Index, ...] | None) -> Iterator[Read]:
    if (node := value.node) is None:
        return
    if index is None or node.primitive is GATHER:
        yield from ((x, None) for x in node.inputs)
    elif node.primitive in access.VIEWS:
        yield node.inputs[0], access.viewed(node, index)
    elif node.primitive in access.CHOICES:
        yield from ((x, place) for _, x, place in access.cases(node, index))
    else:
        yield from ((x, index if isinstance(node.primitive, Elementwise) else None) for x in node.inputs)
