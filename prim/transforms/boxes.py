"""Sets of elements that slices pick out, as unions of boxes. A box has an increasing range for each axis."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from cinn.prim.core.ir import Shape
from cinn.prim.symbolic.sizes import is_symbolic

Box: TypeAlias = tuple[range | None, ...]  # None is the whole axis, whose size may be symbolic.
MOST_BOXES = 12


def window(whole: Shape, starts: Shape, steps: Sequence[int], shape: Shape) -> Box | None:
    """The positions of a slice, in its own order, or None if they depend on a symbolic size."""
    axes: list[range | None] = []
    for extent, start, step, size in zip(whole, starts, steps, shape):
        if size == extent and step == 1:
            axes.append(None)
        elif is_symbolic(extent, start, size):
            return None
        else:
            axes.append(range(start, start + size * step, step))
    return tuple(axes)


def _tidy(positions: range | None, extent: int) -> range | None:
    if positions is None or len(positions) == extent:
        return None
    if len(positions) < 2:
        return range(positions.start, positions.start + len(positions))
    return positions if positions.step > 0 else positions[::-1]


def placed(box: Box, place: Box, whole: Shape) -> Box:
    """A box of the window `place`, as a box of the `whole` array."""
    pairs = zip(box, place)
    axes = (own if outer is None else outer if own is None else outer[_as_slice(own)] for own, outer in pairs)
    return tuple(map(_tidy, axes, whole))


def within(box: Box, place: Box, shape: Shape) -> Box:
    """The part of a box that lies in the window `place` of this `shape`, as a box of that window."""
    axes = (own if own is None or outer is None else _numbers_in(outer, own) for own, outer in zip(box, place))
    return tuple(map(_tidy, axes, shape))


def _as_slice(positions: range) -> slice:
    return slice(positions.start, positions.stop, positions.step)


def _numbers_in(outer: range, own: range) -> range:
    """The numbers of those positions of `outer` that are in `own`."""
    low, high = sorted((own[0] - outer.start, own[-1] - outer.start), reverse=outer.step < 0)
    near = range(max(-(-low // outer.step), 0), min(high // outer.step + 1, len(outer)))
    period = own.step // math.gcd(own.step, outer.step)
    first = next((number for number in near[:period] if outer[number] in own), near.stop)
    return range(first, near.stop, period)


def without(box: Box, hole: Box, whole: Shape) -> Iterator[Box]:
    """The rest of a box. The hole's steps are 1 or -1."""
    for axis, gap in enumerate(map(_tidy, hole, whole)):
        if gap is not None:
            own = range(whole[axis]) if box[axis] is None else box[axis]
            assert own is not None
            parts = (range(gap.start), range(gap[-1] + 1, whole[axis]), gap)
            before, after, inside = (own[_as_slice(_numbers_in(own, part))] if part else part for part in parts)
            for part in filter(None, (before, after)):
                yield (*box[:axis], _tidy(part, whole[axis]), *box[axis + 1 :])
            if not inside:
                return
            box = (*box[:axis], _tidy(inside, whole[axis]), *box[axis + 1 :])


def united(boxes: Iterable[Box], whole: Shape) -> tuple[Box, ...] | None:
    """As few boxes as joining them in pairs leaves. None stands for everything, and also for too many boxes."""
    kept: list[Box] = []
    for box in boxes:
        if any(positions is not None and not positions for positions in box):
            continue
        while found := next(((old, new) for old in kept if (new := _joined(old, box, whole)) is not None), None):
            kept.remove(found[0])
            box = found[1]
        kept.append(box)
        if len(kept) > MOST_BOXES or all(positions is None for positions in box):
            return None
    return tuple(kept)


def _holds(outer: range | None, inner: range | None) -> bool:
    return outer is None or (inner is not None and all(n in outer for n in (*inner[:2], inner[-1])))


def _joined(a: Box, b: Box, whole: Shape) -> Box | None:
    for outer, inner in ((a, b), (b, a)):
        if all(map(_holds, outer, inner)):
            return outer
    differing = [(axis, x, y) for axis, (x, y) in enumerate(zip(a, b)) if x != y]
    if len(differing) != 1:
        return None
    axis, x, y = differing[0]
    assert x is not None and y is not None  # Otherwise one box would hold the other.
    low, high, count = min(x[0], y[0]), max(x[-1], y[-1]), len(x) + len(y) - len(_numbers_in(x, y))
    both = range(low, high + 1, (high - low) // (count - 1))
    fits = len(both) == count and _holds(both, x) and _holds(both, y)
    return (*a[:axis], _tidy(both, whole[axis]), *a[axis + 1 :]) if fits else None
