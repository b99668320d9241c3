"""Whether a kernel that updates an array in place would read what another of its points has overwritten."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod

from cinn.lowering.fusion import access
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops.elementwise import Elementwise
from cinn.prim.ops.indexing import GATHER
from cinn.prim.symbolic.algebra import Index, bounds, dense_strides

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


def may_load(wanted: Sequence[Read], is_stored: Callable[[Value], bool], is_hazard: Callable[[Read], bool]) -> bool:
    """Whether a kernel that computed all it could of the `wanted` might load something that `is_hazard`."""
    seen, stack = set(wanted), list(wanted)
    while stack:
        read = stack.pop()
        if len(seen) > _MOST_VISITS or is_hazard(read):
            return True
        for operand in () if is_stored(read[0]) else _operands(*read):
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
