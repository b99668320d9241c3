"""Cotangents, and their sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cinn.prim.core.ir import Value
from cinn.prim.ops.constants import full
from cinn.prim.ops.indexing import SCATTER
from cinn.prim.ops.layout import UPDATE_SLICE, concatenate, pad, with_size
from cinn.prim.ops.literals import uniform_value
from cinn.prim.symbolic.sizes import structural
from cinn.prim.transforms.liveness import Live, union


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
        self._slabs: dict[int, dict[tuple[int, int], Value]] = defaultdict(dict)  # by axis, then start and size

    def add(self, term: Value) -> None:
        self._type = term.type
        if slab := _slab(term):
            axis, start, piece = slab
            place, slabs = (start, piece.shape[axis]), self._slabs[axis]
            slabs[place] = slabs[place] + piece if place in slabs else piece
        else:
            self._include(term)

    def total(self) -> Value:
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
        assert self._dense is not None
        return self._dense

    def _include(self, term: Value) -> None:
        self._dense = term if self._dense is None else summed(self._dense, term)


def summed(a: Value, b: Value) -> Value:
    """The sum of two cotangents. That of a gather is added in place, and so touches only the elements that it has."""
    for total, term in ((a, b), (b, a)):
        node = term.made_by(SCATTER)
        if node and node.params["op"] == "add" and uniform_value(node.inputs[0]) == 0:
            return SCATTER.bind(total, *node.inputs[1:], **node.params)
    return a + b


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
