"""Makes two sides agree in type: a carry before and after a step, or the results of two branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, Location, ShapeError
from cinn.prim.core.graph import ancestors
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.elementwise import cast
from cinn.tracer.core import pytrees
from cinn.tracer.core.operands import wrap
from cinn.tracer.core.promotion import common_dtype, convert, kind_of
from cinn.tracer.core.scalars import DEFAULT_DTYPES, PythonScalar, Weak
from cinn.tracer.core.subtrace import Traced, is_data, is_weak
from cinn.tracer.core.tracer import Tracer


class Side(NamedTuple):
    """One leaf. A weak one is a Python number."""

    value: Value
    weak: bool

    @staticmethod
    def of(leaf: Any, value: Value) -> Side:
        return Side(value, is_weak(leaf) and value.dtype != dtypes.bool_)


def agreed(first: Side, second: Side, what: str, sides: tuple[str, str]) -> tuple[ArrayType, bool]:
    """The type that both can have, and whether it is weak. The message reads `{what} is ... {sides[0]}, but ...`."""
    a, b = first.value, second.value
    problem = f"{what} is {a.type} {sides[0]}, but {b.type} {sides[1]}."
    if a.shape != b.shape:
        raise ShapeError(
            problem, b.node.location if b.node else None, "Give both the same shape, as np.broadcast_to does."
        )
    dtype = common_dtype(*(kind_of(Weak(side.value)) if side.weak else side.value.dtype for side in (first, second)))
    if any(not side.weak and side.value.dtype != dtype for side in (first, second)):
        narrow, wide = (a, b) if b.dtype == dtype else (b, a)
        advice = "Convert one of them with .astype, or keep wider arrays and NumPy scalars out of the arithmetic."
        raise DTypeError(problem, _where_widened(wide, narrow.dtype), advice)
    return ArrayType(a.shape, dtype), first.weak and second.weak


def _where_widened(value: Value, narrow: DType) -> Location | None:
    """The line that made `value`'s dtype out of the `narrow` one, or else the last line that made `value`."""
    stack, seen, entries = [value], {value}, []
    while stack:
        node = stack.pop().node
        if node and any(x.dtype == narrow for x in node.inputs):
            entries.append(node)
        elif node:
            fresh = [x for x in node.inputs if x.dtype == value.dtype and x not in seen]
            seen.update(fresh)
            stack += fresh
    nodes = sorted(entries, key=lambda node: node.serial) or ancestors([value])[0][::-1]
    return next((node.location for node in nodes if node.location), None)


def converted(leaf: Any, value: Value, dtype: DType) -> Value:
    """The `value` of `leaf` in `dtype`. A Python int that does not fit raises, as in NumPy."""
    number = leaf.weak if type(leaf) is Tracer else leaf
    if value.dtype == dtype or not (type(number) in DEFAULT_DTYPES or isinstance(number, PythonScalar)):
        return cast(value, dtype)
    return convert(number, dtype)


def as_leaves(values: Sequence[Value], weak: Sequence[bool]) -> list[Any]:
    return [wrap(Weak(value) if flag else value) for value, flag in zip(values, weak, strict=True)]


def refilled(traced: Traced, values: Sequence[Value]) -> list[Any]:
    """The leaves of a result with `values` as its arrays. A plain Python number, such as a size, stays what it is."""
    given = iter(as_leaves(values, traced.weak))
    pairs = [(leaf, next(given) if is_data(leaf) else leaf) for leaf in traced.leaves]
    return [old if type(old) in DEFAULT_DTYPES else new for old, new in pairs]


def same_structure(first: pytrees.TreeDef, second: pytrees.TreeDef, what: str, sides: tuple[str, str]) -> None:
    if first != second:
        a, b = pytrees.describe(first), pytrees.describe(second)
        raise DTypeError(f"{what} has the structure {a} {sides[0]}, but {b} {sides[1]}.")


def leaf_names(paths: Sequence[tuple[Any, ...]], whole: str) -> list[str]:
    """For messages: `whole`, or for a leaf within it `whole` and the way there."""
    ways = ("".join(f"[{key!r}]" for key in path) for path in paths)
    return [f"Item {way} of {whole}" if way else whole[0].upper() + whole[1:] for way in ways]
