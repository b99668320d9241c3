"""What a short look at the nodes that make an integer array proves about its elements."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from cinn.prim.base import dtypes
from cinn.prim.composites import arithmetic
from cinn.prim.composites.composite import CALL
from cinn.prim.core.ir import Node, Primitive, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.indexing import GATHER
from cinn.prim.ops.layout import BROADCAST, RESHAPE, SLICE, TRANSPOSE
from cinn.prim.ops.literals import CONSTANT, FULL, IOTA
from cinn.prim.ops.reductions import ARG_REDUCE
from cinn.prim.routines.ordering import ARGSORT, PARTITION, TOP_K
from cinn.prim.symbolic import intervals
from cinn.prim.symbolic.facts import MOST_STEPS
from cinn.prim.symbolic.intervals import EVERYTHING, Interval
from cinn.prim.symbolic.sizes import Dim, is_empty, is_symbolic

_COMBINED: dict[Primitive, Callable[[Interval, Interval], Interval]] = {
    e.add: lambda a, b: intervals.weighted_sum([(a, 1), (b, 1)]),
    e.sub: lambda a, b: intervals.weighted_sum([(a, 1), (b, -1)]),
    e.mul: intervals.multiplied,
    e.minimum: intervals.minimum,
    e.maximum: intervals.maximum,
    e.and_: intervals.bitwise_and,
    e.select: intervals.either,
}


_declared: weakref.WeakKeyDictionary[Value, Interval] = weakref.WeakKeyDictionary()


def declare(x: Value, limits: Interval) -> None:
    """Notes the bounds of a value such as a loop's index. If it is an input, nothing else may be given for it."""
    _declared[x] = limits


def inherit(inputs: Sequence[Value], outer: Sequence[Value | None]) -> None:
    """Declares that each integer among the new `inputs` has the bounds of the value that it stands for."""
    for x, value in zip(inputs, outer):
        if value is not None and not x.shape and x.dtype in dtypes.INTEGER:
            limits = value_range(value)
            if not is_symbolic(*limits):
                declare(x, limits)


def of_index(length: Dim | None) -> Interval:
    is_plain = length is not None and type(length) is int
    return 0, max(length - 1, 0) if is_plain else MOST_STEPS  # type: ignore[operator]


def value_range(x: Value, depth: int = 8) -> Interval:
    """Inclusive bounds on the elements of an array of integers or bools."""
    least, greatest = map(int, dtypes.limits(x.dtype))
    is_made = x.node and depth and x not in _declared and not is_empty(x.shape)
    low, high = _from_node(x.node, depth - 1) if x.node and is_made else _declared.get(x, EVERYTHING)
    return (low, high) if least <= low and high <= greatest else (least, greatest)  # It may have wrapped around.


def _from_node(node: Node, depth: int) -> Interval:
    primitive, params, inputs = node.primitive, node.params, node.inputs
    if primitive in (FULL, CONSTANT):
        return int(params["value"].array.min()), int(params["value"].array.max())
    if primitive is IOTA:
        return 0, params["shape"][params["axis"]] - 1
    if primitive in (ARG_REDUCE, ARGSORT, TOP_K) or (primitive is PARTITION and params["positions"]):
        return 0, inputs[0].shape[params.get("axis", -1)] - 1
    if any(x.dtype not in dtypes.BITS for x in inputs):
        return EVERYTHING
    if primitive in (BROADCAST, RESHAPE, SLICE, TRANSPOSE, GATHER, e.CAST):
        return value_range(inputs[0], depth)
    if primitive is CALL and params["body"] in arithmetic._remainder.bodies:
        return intervals.remainder(value_range(inputs[1], depth))
    if primitive is CALL and params["body"] in arithmetic.clip.bodies:
        bottom, top = (value_range(x, depth) for x in inputs[1:])
        return intervals.minimum(intervals.maximum(EVERYTHING, bottom), top)
    if primitive in _COMBINED:
        return _COMBINED[primitive](*(value_range(x, depth) for x in inputs[-2:]))
    return EVERYTHING
