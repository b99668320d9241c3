"""Which elements of a value reach the result that is being differentiated. The others are *discarded*.

`None` stands for all of them. It is always safe to call too many elements live, which at worst leaves a NaN.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from cinn.prim.base import dtypes
from cinn.prim.core.evaluator import evaluate_value
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full, iota
from cinn.prim.ops.elementwise import eq, not_, rem, select
from cinn.prim.ops.reductions import reduce
from cinn.prim.symbolic.sizes import is_symbolic, typical
from cinn.prim.transforms import boxes
from cinn.prim.transforms.boxes import Box

_MOST_COST = 48  # operations on one mask; a long program would otherwise carry its masks through every step
_SMALL = 1024
_MOST_EVALUATED = 1 << 22  # elements of a constant mask that are looked at while tracing


class Flags:
    """A bool array that is made only if it is needed. Its `shape` has a 1 for each axis along which it is even."""

    def __init__(self, shape: Shape, make: Callable[[], Value], *sources: Flags, is_free: bool = False) -> None:
        self.shape, self._make = shape, make
        self._steps: frozenset[object] = frozenset([] if is_free else [object()]).union(*(x._steps for x in sources))
        self.cost = len(self._steps)
        self.somewhere: frozenset[int] | None = None  # axes along which some element is true in every line
        # If few elements are true, a function that sets them in another array at a cost in proportion.
        self.into: Callable[[Value], Value] | None = None
        self.is_one_row = False  # Then `into` is also the cheapest way to a union, since a loop does it in place.
        self.is_sparse: bool = any(source.is_sparse for source in sources)  # It comes from a gather or a scatter.

    @functools.cached_property
    def value(self) -> Value:
        return layout.broadcast_to(self._make(), self.shape)

    def then(self, shape: Sequence[int], function: Callable[[Value], Value], is_free: bool = False) -> Flags:
        return Flags(tuple(shape), lambda: function(self.value), self, is_free=is_free)

    @property
    def is_wasteful(self) -> bool:
        """Whether making it may cost far more than the few elements that it is about."""
        return self.is_sparse and typical(math.prod(self.shape)) > _SMALL


@dataclass(frozen=True, eq=False)
class Live:
    """The elements of an array of `shape` that lie in one of the `boxes` and have a true flag. Either may be None."""

    shape: Shape
    boxes: tuple[Box, ...] | None = None
    flags: Flags | None = None
    side: tuple[Live | None, Value, bool] | None = None  # What it is a part of, the condition, and which outcome.

    @property
    def is_empty(self) -> bool:
        return self.boxes == ()

    @functools.cached_property
    def whole(self) -> Flags:
        """Its flags, with the boxes worked into them."""
        if self.boxes is None:
            assert self.flags is not None
            return self.flags
        found, shape = self.boxes, self.shape
        compact = tuple(size if any(box[axis] is not None for box in found) else 1 for axis, size in enumerate(shape))
        inside = Flags(compact, lambda: _inside(found, compact))
        return inside if self.flags is None else _combined(operator.and_, inside, self.flags)

    def varies(self, axis: int) -> bool:
        return bool(self.whole.shape[axis] != 1)

    def masked(self, x: Value) -> Value:
        """`x` with zeros for the discarded elements. It may be of any shape that the mask broadcasts to."""
        return select(layout.broadcast_to(self.whole.value, x.shape), x, 0)


def nothing(shape: Shape) -> Live:
    return Live(shape, ())


def made(shape: Shape, found: tuple[Box, ...] | None, flags: Flags | None) -> Live | None:
    flags = None if flags is None or flags.cost > _MOST_COST or found == () else flags
    return None if found is None and flags is None else Live(shape, found, flags)


def of_value(shape: Shape, mask: Value) -> Live:
    """From a mask that broadcasts to `shape`, and has its rank."""
    return Live(shape, None, Flags(mask.shape, lambda: mask, is_free=True))


def _inside(found: Sequence[Box], shape: Shape) -> Value:
    def holds(axis: int, positions: range) -> Value:
        at = iota(shape, axis)
        inside = (at >= positions[0]) & (at <= positions[-1])
        return inside if positions.step == 1 else inside & eq(rem(at - positions[0], positions.step), 0)

    each = [functools.reduce(operator.and_, [holds(n, part) for n, part in enumerate(box) if part]) for box in found]
    return functools.reduce(operator.or_, each) if each else full(shape, False, dtypes.bool_)


def _combined(op: Callable[[Value, Value], Value], a: Flags, b: Flags) -> Flags:
    shape = layout.broadcast_shapes(a.shape, b.shape)

    def make() -> Value:
        for total, row in ((a, b), (b, a)) if op is operator.or_ else ():
            if row.is_one_row and row.into:
                return row.into(layout.broadcast_to(total.value, shape))
        return op(a.value, b.value)

    flags = Flags(shape, make, a, b)
    if op is operator.or_:
        flags.somewhere = a.somewhere or b.somewhere
        if (first := a.into) and (second := b.into):
            flags.into, flags.is_one_row = lambda total: second(first(total)), a.is_one_row and b.is_one_row
    return flags


def _compact(condition: Value) -> Value:
    """The same condition with a 1 for each axis that it is only broadcast along."""
    node = condition.made_by(layout.BROADCAST)
    if node is None:
        return condition
    sizes = [size if axis in node.params["axes"] else 1 for axis, size in enumerate(condition.shape)]
    return layout.reshape(node.inputs[0], sizes)


def where(live: Live | None, condition: Value, outcome: bool) -> Live:
    """Those of the elements at which `condition` has this outcome."""
    small = _compact(condition)
    flags = Flags(small.shape, lambda: small if outcome else not_(small), is_free=True)
    if live and live.flags and live.flags.cost < _MOST_COST:
        flags = _combined(operator.and_, live.flags, flags)
    return Live(condition.shape, live.boxes if live else None, flags, (live, condition, outcome))


def union(parts: Iterable[Live | None]) -> Live | None:
    pending = list(parts)
    sides: dict[tuple[Live | None, Value, bool], Live] = {}
    others: dict[Live, None] = {}
    while pending:
        if (part := pending.pop()) is None:
            return None
        if part.side is None:
            others[part] = None
        elif sides.pop((*part.side[:2], not part.side[2]), None):  # Both outcomes of a condition make the whole.
            pending.append(part.side[0])
        else:
            sides[part.side] = part
    found = [*others, *sides.values()]
    found = [part for part in found if not part.is_empty] or found[:1]
    if len(found) == 1:
        return found[0]
    shape = found[0].shape
    groups: dict[Flags | None, list[Live]] = {}
    for part in reversed(found):
        groups.setdefault(part.flags, []).append(part)
    merged = [made(shape, _united(group), flags) for flags, group in groups.items()]
    if None in merged or len(merged) == 1:
        return None if None in merged else merged[0]
    each = [part.whole for part in merged if part]
    return made(shape, None, functools.reduce(functools.partial(_combined, operator.or_), each))


def _united(group: Sequence[Live]) -> tuple[Box, ...] | None:
    if any(part.boxes is None for part in group):
        return None
    return boxes.united((box for part in group for box in part.boxes or ()), group[0].shape)


def with_axes(live: Live | None, shape: Shape, sources: Sequence[int | None]) -> Live | None:
    """Axis `n` of `shape` is the old axis `sources[n]`, or a new one. The mask is even along any that is left out."""
    if live is None:
        return None
    found = live.boxes and tuple(tuple(None if old is None else box[old] for old in sources) for box in live.boxes)
    if (flags := live.flags) is None:
        return Live(shape, found)
    order = [old for old in sources if old is not None]
    order += [old for old in range(len(live.shape)) if old not in order]
    compact = [1 if old is None else flags.shape[old] for old in sources]
    moved = flags.then(compact, lambda x: layout.reshape(layout.transpose(x, order), compact), is_free=True)
    moved.somewhere = flags.somewhere and frozenset(n for n, old in enumerate(sources) if old in flags.somewhere)
    return Live(shape, found, moved)


def reshaped(live: Live | None, shape: Shape) -> Live | None:
    if live is None:
        return None
    groups = _groups(live.shape, shape)
    sources: list[int | None] = [None] * len(shape)
    regrouped = []
    for old, new in groups:
        if len(old) == len(new) == 1:
            sources[new[0]] = old[0]
        elif any(map(live.varies, old)):
            regrouped.append((old, new))
    if not regrouped:
        return with_axes(live, shape, sources)
    flags = live.whole
    spread, compact = list(flags.shape), [1 if old is None else flags.shape[old] for old in sources]
    for old, new in regrouped:
        for sizes, axes, given in ((spread, old, live.shape), (compact, new, shape)):
            for axis in axes:
                sizes[axis] = given[axis]
    moved = flags.then(compact, lambda x: layout.reshape(layout.broadcast_to(x, tuple(spread)), compact), is_free=True)
    if flags.somewhere:
        moved.somewhere = frozenset(axis for old, new in groups if flags.somewhere.intersection(old) for axis in new)
    return Live(shape, None, moved)


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into each other, without the axes of size 1."""
    before, after = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while before and after:
        pairs = ((m, n) for m in range(1, len(before) + 1) for n in range(1, len(after) + 1))
        same = ((m, n) for m, n in pairs if _size(old, before[:m]) == _size(new, after[:n]))
        m, n = next(same, (len(before), len(after)))
        groups.append((before[:m], after[:n]))
        before, after = before[m:], after[n:]
    return groups


def _size(shape: Shape, axes: Iterable[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def any_along(live: Live | None, axes: Iterable[int]) -> Live | None:
    """The lines along `axes` that have a live element. The shape stays, and the mask is even along those axes."""
    if live is None:
        return None
    axes = frozenset(axes)
    found, flags = live.boxes, live.flags
    if found:
        found = boxes.united((tuple(None if n in axes else r for n, r in enumerate(box)) for box in found), live.shape)
    if flags and (varying := [axis for axis in sorted(axes) if flags.shape[axis] != 1]):
        if flags.somewhere and flags.somewhere <= axes and live.boxes is None:
            return None
        whole = live.whole
        varying = [axis for axis in sorted(axes) if whole.shape[axis] != 1]
        compact = [1 if axis in axes else size for axis, size in enumerate(whole.shape)]
        flags = whole.then(compact, lambda x: reduce("or", x, varying, keepdims=True))
        flags.is_sparse = False
    return made(live.shape, found, flags)


def unless_constantly_true(live: Live | None) -> Live | None:
    """None if a look at the mask shows that it has everything, as the rows of a triangle do."""
    if live is None or live.flags is None or is_symbolic(*live.flags.shape):
        return live
    if is_constant(live.flags.value) and evaluate_value(live.flags.value, {}).all():
        return made(live.shape, live.boxes, None)
    return live


def is_constant(x: Value) -> bool:
    """Whether `x` comes from no input, in a few small steps."""
    stack, seen = [x], {x}
    while stack:
        value = stack.pop()
        if not value.node or len(seen) > 32 or is_symbolic(*value.shape) or value.size > _MOST_EVALUATED:
            return False
        if value.node.primitive.multiple or is_symbolic(
            *value.node.params.values(), *value.node.params.get("starts", ())
        ):
            return False
        stack += [operand for operand in value.node.inputs if operand not in seen]
        seen.update(value.node.inputs)
    return True


def padded(live: Live | None, whole: Shape, starts: Shape, steps: Sequence[int], shape: Shape) -> Live | None:
    """The live elements of a window of this `shape`, as elements of the `whole` array."""
    if live and live.is_empty:
        return nothing(whole)
    live = live or Live(shape, ((None,) * len(shape),))
    place = boxes.window(whole, starts, steps, shape)
    flags, found = live.flags, None
    cut = [axis for axis, size in enumerate(shape) if size != whole[axis] or steps[axis] != 1]
    if place is None:
        flags = live.whole if live.boxes != ((None,) * len(shape),) else _even(len(shape))
    else:
        found = boxes.united((boxes.placed(box, place, whole) for box in live.boxes or [(None,) * len(shape)]), whole)
        cut = [axis for axis in cut if flags and flags.shape[axis] != 1]
    if flags and cut:
        small, large = (
            [given[n] if n in cut else size for n, size in enumerate(flags.shape)] for given in (shape, whole)
        )
        at = _only(cut, starts, 0), _only(cut, steps, 1)
        blank = functools.partial(full, tuple(large), False, dtypes.bool_)
        flags = flags.then(large, lambda x: layout.update_slice(blank(), layout.broadcast_to(x, tuple(small)), *at))
    return made(whole, found, flags)


def is_far_smaller(part: Shape, whole: Shape) -> bool:
    return bool(16 * typical(math.prod(part)) <= typical(math.prod(whole)))


def _even(rank: int) -> Flags:
    return Flags((1,) * rank, lambda: full((1,) * rank, True, dtypes.bool_), is_free=True)


def _only(axes: Sequence[int], items: Sequence[int], otherwise: int) -> list[int]:
    return [item if axis in axes else otherwise for axis, item in enumerate(items)]


def sliced(live: Live | None, starts: Shape, steps: Sequence[int], shape: Shape) -> Live | None:
    """The live elements that lie in a window."""
    if live is None or live.is_empty:
        return live and nothing(shape)
    place = boxes.window(live.shape, starts, steps, shape)
    found, flags = (None, live.whole) if place is None else (live.boxes, live.flags)
    if found and place is not None:
        found = boxes.united((boxes.within(box, place, shape) for box in found), shape)
    if flags and flags.is_wasteful and is_far_smaller(shape, live.shape):
        flags = None
    cut = [n for n, size in enumerate(flags.shape if flags else ()) if size != 1 and (size, 1) != (shape[n], steps[n])]
    if flags and cut:
        small = [shape[axis] if axis in cut else size for axis, size in enumerate(flags.shape)]
        flags = flags.then(
            small, lambda x: layout.slice_(x, _only(cut, starts, 0), small, _only(cut, steps, 1)), is_free=True
        )
    return made(shape, found, flags)


def outside(live: Live | None, whole: Shape, starts: Shape, steps: Sequence[int], shape: Shape) -> Live | None:
    """The live elements that do not lie in a window."""
    hole = boxes.window(whole, starts, steps, shape)
    if hole is not None and all(abs(step) == 1 for step in steps):
        given = live.boxes if live and live.boxes is not None else [(None,) * len(whole)]
        found = boxes.united((rest for box in given for rest in boxes.without(box, hole, whole)), whole)
        return made(whole, found, live.flags if live else None)
    inside = padded(None, whole, starts, steps, shape)
    return live if inside is None else also(live, whole, inside.whole.then(inside.whole.shape, not_))


def also(live: Live | None, shape: Shape, flags: Flags) -> Live | None:
    """Those of the elements that have a true flag here too."""
    if live is None or live.flags is None:
        return made(shape, live.boxes if live else None, flags)
    both = _combined(operator.and_, live.flags, flags)
    return replace(live, flags=both if both.cost <= _MOST_COST else flags, side=None)
