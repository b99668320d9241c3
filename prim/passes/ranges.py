"""What a short look at the nodes that make an integer array proves about its elements."""

from __future__ import annotations

from cinn.prim.base import dtypes
from cinn.prim.composites import arithmetic
from cinn.prim.composites.composite import CALL
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.indexing import GATHER
from cinn.prim.ops.layout import BROADCAST, RESHAPE, SLICE, TRANSPOSE
from cinn.prim.ops.literals import CONSTANT, FULL, IOTA
from cinn.prim.ops.reductions import ARG_REDUCE
from cinn.prim.routines.ordering import ARGSORT, TOP_K
from cinn.prim.symbolic.sizes import is_empty

Range = tuple[int, int]


def value_range(x: Value, depth: int = 8) -> Range:
    """Inclusive bounds on the elements of an array of integers or bools."""
    least, greatest = map(int, dtypes.limits(x.dtype))
    found = _from_node(x.node, depth - 1) if x.node and depth and not is_empty(x.shape) else None
    proved = found and all(isinstance(end, int) for end in found) and least <= found[0] and found[1] <= greatest
    return found if found and proved else (least, greatest)  # Past the dtype's limits it may have wrapped around.


def _from_node(node: Node, depth: int) -> Range | None:
    primitive, params, inputs = node.primitive, node.params, node.inputs
    if primitive in (FULL, CONSTANT):
        return int(params["value"].array.min()), int(params["value"].array.max())
    if primitive is IOTA:
        return 0, params["shape"][params["axis"]] - 1
    if primitive in (ARG_REDUCE, ARGSORT, TOP_K):
        return 0, inputs[0].shape[params.get("axis", -1)] - 1
    if any(x.dtype not in dtypes.BITS for x in inputs):
        return None
    if primitive in (BROADCAST, RESHAPE, SLICE, TRANSPOSE, GATHER, e.CAST):
        return value_range(inputs[0], depth)
    if primitive is CALL and params["body"] in arithmetic._remainder.bodies:
        low, high = value_range(inputs[1], depth)
        return (0, high - 1) if low > 0 else None
    if primitive is CALL and params["body"] in arithmetic.clip.bodies:
        (low, _), (lowest_top, high) = value_range(inputs[1], depth), value_range(inputs[2], depth)
        return min(low, lowest_top), high
    if primitive not in (e.add, e.sub, e.minimum, e.maximum, e.and_, e.select):
        return None
    (a, b), (c, d) = (value_range(x, depth) for x in inputs[-2:])
    if primitive is e.and_:
        tops = [top for bottom, top in ((a, b), (c, d)) if bottom >= 0]
        return (0, min(tops)) if tops else None
    return {
        "add": (a + c, b + d),
        "sub": (a - d, b - c),
        "minimum": (min(a, c), min(b, d)),
        "maximum": (max(a, c), max(b, d)),
        "select": (min(a, c), max(b, d)),
    }[primitive.name]
