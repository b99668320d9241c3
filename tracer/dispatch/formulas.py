"""An array whose lengths are known only at run time, as those lengths and a formula for each element.

Formulas compose at no cost. What reduces or stores one makes a loop over its true lengths.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ShapeError
from cinn.prim.control.bodies import unrecorded
from cinn.prim.control.indices import difference
from cinn.prim.control.loop import loop
from cinn.prim.control.stepping import INDEX, Steps
from cinn.prim.core.ir import Value, next_serial
from cinn.prim.ops.checks import require
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import eq, select
from cinn.prim.ops.indexing import GATHER, gather
from cinn.prim.ops.layout import RESHAPE, SLICE, TRANSPOSE
from cinn.prim.symbolic.sizes import Dim, is_certainly, is_empty
from cinn.tracer.dispatch.masks import is_alike


class Extent(NamedTuple):
    """A run-time length of at most `bound`. That `is_near` it if its limits come from loops and not from the data.

    It is `usual` unless the slice reaches past the end of its array.
    """

    value: Value
    bound: Dim
    is_near: bool
    usual: int | None = None


Length: TypeAlias = Dim | Extent
Point: TypeAlias = tuple[Value, ...]
Known: TypeAlias = dict[Any, Any]  # the elements that have been made, and formulas that take the place of others


@dataclass(eq=False)
class Formula:
    """`reads` has the formulas that take their elements straight from an array, which is their `array`."""

    lengths: tuple[Length, ...]
    dtype: DType
    element: Callable[[Point, Known], Value]
    reads: frozenset[Formula] = frozenset()
    array: Value | None = None
    serial: int = field(default_factory=next_serial)

    def at(self, point: Sequence[Value], known: Known) -> Value:
        key = (self, *point)
        if key not in known:
            known[key] = known.get(self, self).element(tuple(point), known)
        return known[key]

    @property
    def is_fixed(self) -> bool:
        return Extent not in map(type, self.lengths)


def number(n: Any) -> Value:
    return n if isinstance(n, Value) else n.value if type(n) is Extent else full((), n, dtypes.int64)


def reading(
    array: Value, lengths: Sequence[Length], origin: Callable[[Point, Known], Point], *others: Formula
) -> Formula:
    """`origin` gives an element's index in the array, for which it may use the `others`."""

    def element(point: Point, known: Known) -> Value:
        if is_empty(array.shape):  # No step will ask.
            return full((), 0, array.dtype)
        return gather(array, origin(point, known), range(array.ndim)) if array.ndim else array

    formula = Formula(tuple(lengths), array.dtype, element, array=array)
    formula.reads = frozenset([formula]).union(*(each.reads for each in others))
    return formula


def of_array(array: Value) -> Formula:
    return reading(array, array.shape, lambda point, _: point)


def derived(lengths: Sequence[Length], element: Callable[[Point, Known], Value], *operands: Formula) -> Formula:
    """It is tried once, for its dtype, and so that what is wrong with it is raised at its own line."""
    with unrecorded():
        dtype = element(tuple(Value(INDEX) for _ in lengths), {}).dtype
    return Formula(tuple(lengths), dtype, element, frozenset().union(*(x.reads for x in operands)))


def base_of(array: Value) -> Value:
    """What the array is a part of."""
    while array.node and array.node.primitive in (GATHER, SLICE, TRANSPOSE, RESHAPE):
        array = array.node.inputs[0]
    return array


# Lengths that meet.


def is_equal(a: Length, b: Length) -> bool:
    if type(a) is not Extent and type(b) is not Extent:
        return bool(a == b)
    x, y = number(a), number(b)
    return is_alike(x, y) or difference(x, y) == 0


def _is_one(length: Length) -> bool:
    return type(length) is not Extent and is_certainly(length, 1)


def agreed(a: Length, b: Length, what: str) -> Length:
    """The length of two that must be equal."""
    if not is_equal(a, b):
        if type(a) is not Extent and type(b) is not Extent:
            raise ShapeError(f"{what} have the lengths {a} and {b}.")
        require(eq(number(a), number(b)), f"{what} have different lengths.")
    return b if type(a) is Extent and type(b) is not Extent else a


def _met(a: Length, b: Length) -> Length:
    if _is_one(a) or _is_one(b) or is_equal(a, b):
        return b if _is_one(a) else a
    if type(a) is not Extent and type(b) is not Extent:
        raise ShapeError(f"The lengths {a} and {b} cannot be broadcast together.")
    if type(a) is not Extent or type(b) is not Extent:
        return b if type(a) is Extent else a
    larger = a.bound if a.bound >= b.bound else b.bound
    return Extent(select(eq(a.value, 1), b.value, a.value), larger, a.is_near and b.is_near, a.usual or b.usual)


def common_lengths(formulas: Sequence[Formula]) -> tuple[Length, ...]:
    rank = max(len(x.lengths) for x in formulas)
    return tuple(reduce(_met, [x.lengths[n] for x in formulas if len(x.lengths) >= -n]) for n in range(-rank, 0))


def broadcast(x: Formula, lengths: Sequence[Length]) -> Formula:
    """As NumPy does, so a length that turns out to be 1 fits any."""
    extra = len(lengths) - len(x.lengths)
    if not all(map(_is_one, x.lengths[: max(-extra, 0)])):
        raise ShapeError(f"An array of {len(x.lengths)} axes cannot be broadcast to one of {len(lengths)}.")
    pairs = [(own, lengths[axis] if axis >= 0 else 1, axis) for axis, own in enumerate(x.lengths, extra)]
    doubtful = {axis for own, wanted, axis in pairs if not _is_one(own) and not is_equal(own, wanted)}
    for own, wanted, _ in (pair for pair in pairs if pair[2] in doubtful):
        if type(own) is not Extent and type(wanted) is not Extent:
            raise ShapeError(f"The length {own} cannot be broadcast to {wanted}.")
        require(
            eq(number(own), number(wanted)) | eq(number(own), 1), "A slice does not have the length of what it meets."
        )

    def item(point: Point, own: Length, axis: int) -> Value:
        if _is_one(own):
            return number(0)
        return select(eq(number(own), 1), 0, point[axis]) if axis in doubtful and type(own) is Extent else point[axis]

    return Formula(
        tuple(lengths), x.dtype, lambda point, known: x.at([item(point, own, n) for own, _, n in pairs], known), x.reads
    )


# Loops.


def folded(
    lengths: Sequence[Length],
    first: list[Value],
    step: Callable[[Point, list[Value]], list[Value]],
    any_order: bool = False,
) -> list[Value]:
    """The state after `step` has taken it through all the points, in C order."""

    def from_axis(point: Point, state: list[Value]) -> list[Value]:
        if len(point) == len(lengths):
            return step(point, state)
        n = lengths[len(point)]
        # A loose bound would make a tape far longer than the steps that run.
        steps = Steps(n.bound if n.is_near else None, n.value) if isinstance(n, Extent) else Steps(n)
        return loop(
            lambda index, now, _: from_axis((*point, index), now), state, [], steps._replace(any_order=any_order)
        )

    return from_axis((), first)


def stacked(lengths: Sequence[Length], element: Callable[[Point], Value]) -> Value:
    """An array of the bounds' shape, whose elements beyond the lengths may hold anything."""

    def from_axis(point: Point) -> Value:
        if len(point) == len(lengths):
            return element(point)
        n = lengths[len(point)]
        steps = Steps(n.bound, n.value) if isinstance(n, Extent) else Steps(n)
        return loop(lambda index, _, __: [from_axis((*point, index))], [], [], steps)[0]

    return from_axis(())


def computed(x: Formula) -> Value:
    return stacked(x.lengths, lambda point: x.at(point, {}))


def kept(lengths: Sequence[Length], array: Value) -> Formula:
    """The formula of what `stacked` gave."""
    return reading(array, lengths, lambda point, _: point)
