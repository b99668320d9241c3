"""Cotangents, and their sums."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cinn.prim.core.ir import ArrayType, Node, Tangent, Value
from cinn.prim.ops.constants import full
from cinn.prim.ops.indexing import SCATTER
from cinn.prim.ops.layout import (
    UPDATE_SLICE,
    before_reshapes,
    concatenate,
    pad,
    reshape,
    slice_,
    update_slice,
    with_size,
)
from cinn.prim.ops.literals import uniform_value
from cinn.prim.symbolic.sizes import is_symbolic, roughly, structural
from cinn.prim.transforms.liveness import Live, nothing, union

_LARGEST_SMALL = 64  # elements
_DEEPEST_TERM = 64


class Cotangent(NamedTuple):
    """`live` has the elements that are not discarded, and `firm` those and the ones that only a `gate` discards.

    `value` is 0 outside `live`, unless it `is_spoilt`.
    """

    value: Value
    live: Live | None = None
    firm: Live | None = None
    is_spoilt: bool = False

    def cleaned(self) -> Cotangent:
        return (
            self._replace(value=self.live.masked(self.value), is_spoilt=False) if self.is_spoilt and self.live else self
        )


def is_large(x: Value | ArrayType) -> bool:
    """Whether a step that touches a few of its elements must not pay for all of them."""
    return is_symbolic(*x.shape) or math.prod(x.shape) > _LARGEST_SMALL


def rough_bytes(x: Value | ArrayType) -> int:
    return math.prod(map(roughly, x.shape)) * x.dtype.itemsize


def running(total: Tangent) -> Cotangent | None:
    """A running sum as a first term. It leaves the mask to the other terms."""
    return None if total is None else Cotangent(total, live := nothing(total.shape), live)


def continued(before: Cotangent | None, after: Cotangent | None) -> Cotangent | None:
    """The sum of two terms, where the value of the second already includes the first."""
    if before is None or after is None:
        return before or after
    live = union([before.live, after.live])
    is_firm = before.firm is before.live and after.firm is after.live
    return Cotangent(after.value, live, live if is_firm else union([before.firm, after.firm]))


def total_of(terms: Sequence[Cotangent]) -> Cotangent:
    if len(terms) == 1:
        return terms[0]
    live = union(term.live for term in terms)
    firm = live if all(term.firm is term.live for term in terms) else union(term.firm for term in terms)
    is_spoilt = all(term.live is live for term in terms) and any(term.is_spoilt for term in terms)
    total = _Sum()
    for term in terms:
        total.add(term.value if is_spoilt else term.cleaned().value)
    return Cotangent(total.total(), live, firm, is_spoilt)


class _Sum:
    """A running sum. The gradients of slices along an axis are set side by side, and not each padded and added."""

    def __init__(self) -> None:
        self._dense: Value | None = None
        self._patches: list[Value] = []  # the terms that are zero but for a few elements
        self._slabs: dict[int, dict[tuple[int, int], Value]] = defaultdict(dict)  # by axis, then start and size

    def add(self, term: Value) -> None:
        self._type = term.type
        if _is_patch(term):
            self._patches.append(term)
        else:
            self._add_whole(term)

    def _add_whole(self, term: Value) -> None:
        if slab := _slab(term):
            axis, start, piece = slab
            place, slabs = (start, piece.shape[axis]), self._slabs[axis]
            slabs[place] = slabs[place] + piece if place in slabs else piece
        else:
            self._include(term)

    def total(self) -> Value:
        """Patches are added last, and in place if the rest is in memory anyway."""
        is_stored = self._dense is not None and not self._slabs and _is_stored(self._dense)
        late = []
        for term in self._patches:
            if is_stored or before_reshapes(term).made_by(SCATTER):
                late.append(term)
            else:
                self._add_whole(term)
        shape, dtype = self._type
        while self._slabs:
            axis, slabs = self._slabs.popitem()
            pieces, end = [], 0
            for (start, size), piece in sorted(slabs.items(), key=lambda item: item[0]):
                if start < end or len(slabs) == 1:
                    self._include(
                        pad(piece, with_size(((0, 0),) * len(shape), axis, (start, shape[axis] - start - size)))
                    )
                else:
                    pieces += [full(with_size(shape, axis, start - end), 0, dtype), piece]
                    end = start + size
            if pieces:
                self._include(concatenate([*pieces, full(with_size(shape, axis, shape[axis] - end), 0, dtype)], axis))
        for term in late:
            self._include(term)
        assert self._dense is not None
        return self._dense

    def _include(self, term: Value) -> None:
        self._dense = term if self._dense is None else summed(self._dense, term)


def summed(a: Value, b: Value) -> Value:
    """The sum of two cotangents. That of a few elements is added in place, and so touches no others."""
    for total, term in ((a, b), (b, a)):
        node = before_reshapes(term).node
        if node and _is_patch(term) and (node.primitive is SCATTER or _is_stored(total)):
            return reshape(_patched(reshape(total, node.outputs[0].shape), node), total.shape)
    return a + b


def _is_stored(x: Value) -> bool:
    node = before_reshapes(x).node
    return node is None or node.primitive.multiple or node.primitive in (SCATTER, UPDATE_SLICE)


def _scatters(term: Value) -> list[Node]:
    """The scatters that add to zeros to make `term`, in order, or none if it is not made so."""
    nodes: list[Node] = []
    while (node := term.made_by(SCATTER)) and node.params["op"] == "add" and len(nodes) < _DEEPEST_TERM:
        nodes.append(node)
        term = node.inputs[0]
    return nodes[::-1] if uniform_value(term) == 0 else []


def _is_patch(term: Value) -> bool:
    term = before_reshapes(term)
    if node := term.made_by(UPDATE_SLICE):
        base, piece = node.inputs
        is_few = not is_large(piece) if is_symbolic(*base.shape) else 8 * rough_bytes(piece) <= rough_bytes(base)
        return uniform_value(base) == 0 and is_large(base) and is_few
    return bool(_scatters(term))


def _patched(total: Value, node: Node) -> Value:
    if node.primitive is UPDATE_SLICE:
        piece = node.inputs[1]
        return update_slice(total, slice_(total, shape=piece.shape, **node.params) + piece, **node.params)
    for each in _scatters(node.outputs[0]):
        total = SCATTER.bind(total, *each.inputs[1:], **each.params)
    return total


@structural
def _slab(term: Value) -> tuple[int, int, Value] | None:
    """The axis, start and content of the one run along an axis outside which `term` is known to be zero."""
    node = term.made_by(UPDATE_SLICE)
    if not node or uniform_value(node.inputs[0]) != 0 or set(node.params["steps"]) != {1}:
        return None
    piece, starts = node.inputs[1], node.params["starts"]
    axes = [axis for axis, size in enumerate(piece.shape) if size != term.shape[axis]]
    fixed = len(axes) == 1 and all(type(n) is int for n in (starts[axes[0]], term.shape[axes[0]]))
    return (axes[0], starts[axes[0]], piece) if fixed else None
