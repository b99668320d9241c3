"""`scan`, `while_loop`, `fori_loop` and `map`, inside a trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import CinnError, DTypeError, ShapeError
from cinn.prim.control import loop as primitives
from cinn.prim.control.ranges import of_index, value_range
from cinn.prim.control.stepping import Steps
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.checks import require
from cinn.prim.ops.elementwise import cast
from cinn.prim.ops.layout import concatenate, reshape, slice_axis
from cinn.prim.symbolic.sizes import at_least_zero, distinct, is_symbolic
from cinn.tracer.control.agreement import Side, agreed, as_leaves, converted, leaf_names, same_structure
from cinn.tracer.core import pytrees
from cinn.tracer.core.aliases import may_overlap
from cinn.tracer.core.axes import as_integer
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import is_known, refuse
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_operand, as_value, static, wrap
from cinn.tracer.core.promotion import result_type
from cinn.tracer.core.subtrace import Parameter, Traced, is_data, is_weak, trace_function
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.transforms import transforms

Function = Callable[..., Any]
_LONGEST_BOUND = 2**24  # of a count. A looser one, such as the range of an int32, says nothing of the real count.
_SIDES = ("before a step", "after it")


class StepLimitError(CinnError, RuntimeError):
    """A loop did not end within its `max_steps`."""


class _Body:
    """`function(carry, row) -> (carry, result)`, traced again until the carry's types no longer change."""

    def __init__(self, kind: str, function: Function, init: Any, row_tree: pytrees.TreeDef, rows: list[Any]) -> None:
        leaves, self.tree = pytrees.flatten(init)
        for leaf in leaves:
            if not is_data(leaf):
                raise DTypeError(f"The carry of `{kind}` may hold only arrays and numbers, not {type(leaf).__name__}.")
        values = list(map(as_value, leaves))
        before = list(map(Side.of, leaves, values))
        tree = pytrees.tuple_of(self.tree, row_tree)
        names = leaf_names(self.tree.paths(), f"the carry of `{kind}`")
        while True:
            self.parameters = [Parameter(side.value.type, side.weak, origin=x) for side, x in zip(before, leaves)]
            traced = self.traced = trace_function(function, tree, [*self.parameters, *rows], kind)
            same_structure(self.tree, traced.tree.child(0), f"The carry of `{kind}`", _SIDES)
            after = map(Side.of, traced.leaves, traced.graph.outputs)
            found = [agreed(a, b, name, _SIDES) for a, b, name in zip(before, after, names)]
            if found == [(side.value.type, side.weak) for side in before]:
                break
            before = [Side(Value(type_), weak) for type_, weak in found]
        _check_aliases(kind, traced, len(leaves))
        self.init = [converted(leaf, x, side.value.dtype) for leaf, x, side in zip(leaves, values, before)]

    def step(self, state: Sequence[Value], rows: Sequence[Value] = ()) -> list[Value]:
        outputs = self.traced.graph(*state, *rows, *self.traced.captured)
        carries = [converted(leaf, y, x.dtype) for leaf, y, x in zip(self.traced.leaves, outputs, state)]
        return [*carries, *outputs[len(state) :]]

    def carry(self, values: Sequence[Value]) -> Any:
        return pytrees.unflatten(self.tree, as_leaves(values, [parameter.weak for parameter in self.parameters]))


def _check_aliases(kind: str, traced: Traced, count: int) -> None:
    """One trace serves every step, so the carries that are written to must overlap in the same way before each."""
    aliases, after = traced.aliases, traced.leaves[:count]
    arrays = {n: x for n, x in enumerate(after) if type(x) is Tracer and not x.scalar and n not in aliases.joined}
    parted = any(after[n] is not aliases.inner[n] for n in aliases.joined)
    written = [n for n in aliases.written | aliases.joined if n < count and type(after[n]) is Tracer]
    if parted or any(may_overlap(after[n], x) for n in written for other, x in arrays.items() if other != n):
        problem = f"The function given to `{kind}` writes to a carry that overlaps another in some steps only."
        refuse(problem, "Use `.copy()` to keep the carries apart.")


def _count(given: Any, what: str) -> int:
    number = static(given, what)
    if not hasattr(number, "__index__"):
        raise DTypeError(f"{what} must be an integer, not {number!r}.")
    if number < 0:
        raise ShapeError(f"{what} cannot be {number}.")
    return as_integer(number, what)


def _scanned(kind: str, xs: Any, length: Any) -> tuple[list[Value], pytrees.TreeDef, int]:
    leaves, tree = pytrees.flatten(xs)
    values = list(map(as_value, leaves))
    if any(not x.ndim for x in values):
        raise ShapeError(f"`{kind}` runs along the first axis of its arrays, but one of them has no axes.")
    given = [] if length is None else [_count(length, f"The length of `{kind}`")]
    sizes = distinct([*given, *(x.shape[0] for x in values)])
    if len(sizes) != 1:
        found = f"the lengths {' and '.join(map(repr, sizes))}" if sizes else "no array and no `length`"
        raise ShapeError(f"`{kind}` needs one length, but got {found}.")
    return values, tree, sizes[0]


@located
def scan(function: Function, init: Any, xs: Any, length: Any, reverse: Any, kind: str = "scan") -> tuple[Any, Any]:
    values, tree, length = _scanned(kind, xs, length)
    inner = followed(function)

    def paired(carry: Any, row: Any) -> tuple[Any, Any]:
        result = inner(carry, row)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise DTypeError("The function given to `scan` must return a pair: the carry, and a result or None.")
        return result[0], result[1]

    body = _Body(kind, paired, init, tree, [Parameter(ArrayType(x.shape[1:], x.dtype)) for x in values])
    results = primitives.scan(body.step, body.init, values, length, bool(reverse))
    count = len(body.init)
    return body.carry(results[:count]), pytrees.unflatten(body.traced.tree.child(1), wrap(results[count:]))


@located
def while_loop(test: Function, function: Function, init: Any, max_steps: Any) -> Any:
    kind = "while_loop"
    limit = None if max_steps is None else _count(max_steps, "`max_steps`")
    inner = followed(function)
    body = _Body(kind, lambda carry, _: (inner(carry), None), init, pytrees.flatten(None)[1], [])
    tested = trace_function(test, pytrees.tuple_of(body.tree), body.parameters, kind)
    if not tested.tree.is_leaf() or tested.graph.output_types != [ArrayType((), dtypes.bool_)]:
        got = tested.graph.outputs[0].type if tested.tree.is_leaf() else pytrees.describe(tested.tree)
        raise DTypeError(f"The condition of `{kind}` must give one bool, not {got}.", advice="Use .any() or .all().")

    def with_verdict(state: Sequence[Value]) -> list[Value]:
        return [*tested.graph(*state, *tested.captured), *state]

    unfinished, *results = primitives.while_loop(
        lambda state: with_verdict(body.step(state[1:])), with_verdict(body.init), limit
    )
    if limit is not None:
        require(~unfinished, f"`while_loop` did not end within max_steps={limit}.", StepLimitError, "Allow more steps.")
    return body.carry(results)


@located
def fori_loop(lower: Any, upper: Any, function: Function, init: Any) -> Any:
    limits = [as_value(lower), as_value(upper)]
    if any(x.shape or x.dtype not in dtypes.INTEGER for x in limits):
        raise DTypeError(f"The limits of `fori_loop` must be integers, not {limits[0].type} and {limits[1].type}.")
    dtype = result_type(as_operand(lower), as_operand(upper))
    if dtype not in dtypes.INTEGER:
        raise DTypeError(f"No integer dtype holds both limits of `fori_loop`: {limits[0].type} and {limits[1].type}.")
    inner, first = followed(function), cast(limits[0], dtypes.int64)
    steps = _steps_between(lower, upper, first, cast(limits[1], dtypes.int64))
    (least, greatest), last = value_range(first), value_range(cast(limits[1], dtypes.int64))[1]
    bounds = (
        None
        if is_symbolic(least, greatest, last)
        else (least, max(min(greatest + of_index(steps.length)[1], last - 1), least))
    )
    counter = Parameter(ArrayType((), dtype), is_weak(lower) and is_weak(upper), bounds=bounds)
    body = _Body("fori_loop", lambda carry, i: (inner(i, carry), None), init, pytrees.flatten(0)[1], [counter])
    results = primitives.loop(
        lambda index, state, _: body.step(state, [cast(first + index, dtype)]), body.init, [], steps
    )
    return body.carry(results)


def _steps_between(lower: Any, upper: Any, first: Value, last: Value) -> Steps:
    """A limit that is a Python argument stays a run-time count, so that a new one is not traced again."""
    if all(is_symbolic(given) or is_known(x, guard=False) for given, x in ((lower, first), (upper, last))):
        return Steps(at_least_zero(as_integer(static(upper), "A limit") - as_integer(static(lower), "A limit")))
    low, high = value_range(first)[0], value_range(last)[1]
    is_bounded = not is_symbolic(low, high) and high - low <= _LONGEST_BOUND
    return Steps(max(high - low, 0) if is_bounded else None, last - first)


@located
def map_(function: Function, xs: Any, batch_size: Any) -> Any:
    inner = followed(function)
    if batch_size is None:
        return scan(lambda _, row: (None, inner(row)), None, xs, None, False, "map")[1]
    values, tree, length = _scanned("map", xs, None)
    size = _count(batch_size, "`batch_size`") or max(length, 1)
    whole = length - length % size

    def together(rows: Any) -> Any:
        return transforms.vmap(inner, (rows,), {}, 0, 0, None)

    batches = [reshape(slice_axis(x, 0, 0, whole), (whole // size, size, *x.shape[1:])) for x in values]
    stacks, result_tree = pytrees.flatten(map_(together, pytrees.unflatten(tree, wrap(batches)), None))
    results = [reshape(y, (whole, *y.shape[2:])) for y in map(as_value, stacks)]
    if whole < length:
        rest = together(pytrees.unflatten(tree, wrap([slice_axis(x, 0, whole, length - whole) for x in values])))
        results = [concatenate([y, as_value(more)], 0) for y, more in zip(results, pytrees.flatten(rest)[0])]
    return pytrees.unflatten(result_tree, wrap(results))
