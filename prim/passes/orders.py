"""The natural order in memory of a large value. As in NumPy, it is that of the arrays which it is computed from."""

from __future__ import annotations

from collections.abc import Mapping

from cinn.prim.composites.composite import CALL
from cinn.prim.core.ir import Value
from cinn.prim.ops.elementwise import Elementwise
from cinn.prim.ops.layout import BROADCAST, SLICE, TRANSPOSE, Axes
from cinn.prim.symbolic.sizes import is_symbolic

_LEAST_BYTES = 1 << 15  # A smaller value is turned around in the cache at next to no cost.
_MOST_VISITED = 256


def order_of(result: Value, strides: Mapping[Value, tuple[int, ...] | None]) -> Axes | None:
    """The axes from the outermost in, unless it is C order. `strides` has those of the inputs that are in another."""
    if is_symbolic(*result.shape) or result.size * result.dtype.itemsize < _LEAST_BYTES:
        return None
    plain = tuple(range(result.ndim))
    orders: set[Axes] = set()
    pending = [(result, plain)]  # Each axis of a value stands for one of the result's.
    seen: set[tuple[Value, Axes]] = set()
    while pending and len(seen) < _MOST_VISITED:
        x, places = item = pending.pop()
        node = x.node
        if item in seen or (node and (node.primitive is BROADCAST or not node.inputs)):
            continue
        seen.add(item)
        if node and node.primitive is TRANSPOSE:
            pending.append((node.inputs[0], tuple(places[node.params["axes"].index(axis)] for axis in plain)))
        elif node and (isinstance(node.primitive, Elementwise) or node.primitive in (CALL, SLICE)):
            pending += [(y, places) for y in node.inputs if y.ndim == x.ndim]
        elif 0 not in (steps := strides.get(x) or tuple(range(x.ndim, 0, -1))):
            orders.add(tuple(places[axis] for axis in sorted(plain, key=lambda axis: -abs(steps[axis]))))
    return None if pending or len(orders) != 1 or plain in orders else orders.pop()
