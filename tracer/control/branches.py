"""`cond`, `switch` and `checkpoint`, inside a trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.control import cond as conds
from cinn.prim.control.checkpoint import CHECKPOINT
from cinn.prim.core.ir import Value
from cinn.prim.ops.elementwise import cast, maximum, minimum
from cinn.tracer.control.agreement import Side, agreed, as_leaves, converted, leaf_names, refilled, same_structure
from cinn.tracer.core import pytrees
from cinn.tracer.core.following import followed
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.subtrace import Traced, trace_function
from cinn.tracer.core.tracer import Tracer

Function = Callable[..., Any]


def _scalar(given: Any, what: str) -> Value:
    value = as_value(given)
    if value.shape:
        raise ShapeError(f"{what} must be a scalar, not {value.type}.", advice="Use np.where, or .any() or .all().")
    return value


def _choose(kind: str, index: Value, functions: dict[str, Function], operands: Sequence[Any]) -> Any:
    """`functions` has each branch, in order, under the words that name it in a message."""
    leaves, tree = pytrees.flatten(tuple(operands))
    each = {where: trace_function(function, tree, leaves, kind) for where, function in functions.items()}
    (first, model), *others = each.items()
    sides = list(map(Side.of, model.leaves, model.graph.outputs))
    for where, traced in others:
        same_structure(model.tree, traced.tree, f"The result of `{kind}`", (first, where))
        theirs = map(Side.of, traced.leaves, traced.graph.outputs)
        for number, (other, name) in enumerate(zip(theirs, leaf_names(model.tree.paths(), f"the result of `{kind}`"))):
            type_, weak = agreed(sides[number], other, name, (first, where))
            if (type_, weak) != (sides[number].value.type, sides[number].weak):
                sides[number] = Side(other.value, weak)

    def branch(traced: Traced) -> list[Value]:
        outputs = traced.graph(*traced.captured)
        return [converted(leaf, y, side.value.dtype) for leaf, y, side in zip(traced.leaves, outputs, sides)]

    results = conds.switch(index, [partial(branch, traced) for traced in each.values()])
    return pytrees.unflatten(model.tree, as_leaves(results, [side.weak for side in sides]))


@located
def cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    index = cast(cast(_scalar(predicate, "The predicate of `cond`"), dtypes.bool_), dtypes.int64)
    return _choose("cond", index, {"in the false branch": if_false, "in the true branch": if_true}, operands)


@located
def switch(index: Any, functions: Sequence[Function], operands: Sequence[Any]) -> Any:
    value = _scalar(index, "The index of `switch`")
    if value.dtype not in dtypes.INTEGER:
        raise DTypeError(f"The index of `switch` must be an integer, not {value.type}.")
    if not functions:
        raise ShapeError("`switch` needs at least one branch.")
    last = min(len(functions) - 1, dtypes.limits(value.dtype)[1])
    value = cast(minimum(maximum(value, 0), last), dtypes.int64)
    return _choose("switch", value, {f"in branch {number}": f for number, f in enumerate(functions)}, operands)


@located
def checkpoint(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    call = partial(followed(function), *args, **kwargs)
    traced = trace_function(lambda: call(), pytrees.flatten(())[1], [], "checkpoint", True, only_arrays=False)
    outputs = CHECKPOINT.bind(*traced.captured, body=traced.graph, apart=False)
    count = len(outputs) - len(traced.written)
    for storage, value in zip(traced.written, outputs[count:]):
        storage.assign(value)
    # An array from outside, or a view of one, is given back as that.
    pairs = zip(traced.leaves, refilled(traced, outputs[:count]))
    leaves = [old if type(old) is Tracer and old.storage.frame.open and not old.scalar else new for old, new in pairs]
    return pytrees.unflatten(traced.tree, leaves)
