"""Keeps the arrays that a transform gives to its function joined, where they share memory outside it.

Each starts as an array of its own, so that each has a derivative of its own. At the first write to one, those that
overlap it become views of one array.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cinn.prim.core.ir import Value
from cinn.prim.symbolic.algebra import dense_strides
from cinn.prim.symbolic.sizes import is_symbolic, structural
from cinn.tracer.core import patches
from cinn.tracer.core.frames import Frame, refuse
from cinn.tracer.core.tracer import Storage, Tracer
from cinn.tracer.core.views import IndexMap, ViewMap, model


class Aliases:
    """`written` and `joined` have the numbers of the leaves that were written to, and of those that became views."""

    def __init__(self, frame: Frame, outer: Sequence[Any], inner: Sequence[Any]) -> None:
        self._frame, self._outer, self.inner = frame, outer, inner
        self.written: set[int] = set()
        self.joined: set[int] = set()
        self._groups: dict[Storage, list[int]] = {}
        for number, (x, copy) in enumerate(zip(outer, inner)):
            if type(copy) is Tracer and not copy.scalar:
                copy.storage.before_write = partial(self._writing, number)
                if type(x) is Tracer:
                    copy.storage.origin = x.storage.origin or x.storage
                    self._groups.setdefault(x.storage, []).append(number)
        self._callers = [x for storage in self._groups if (x := storage.origin or storage).is_callers]

    def _writing(self, number: int) -> None:
        self.written.add(number)
        if type(x := self._outer[number]) is not Tracer:
            return
        if len(self._callers) > 1:  # The trace depends on whether the caller's arrays overlap.
            (x.storage.origin or x.storage).written = True
        group, others = [number], [n for n in self._groups[x.storage] if self.inner[n] is not self.inner[number]]
        for member in group:
            group += [n for n in others if n not in group and may_overlap(self._outer[member], self._outer[n])]
        if len(group) > 1:
            self._join(sorted(group))

    @structural
    def _join(self, group: list[int]) -> None:
        pairs = [(self._outer[number], self.inner[number]) for number in group]
        if any(x.readonly or x.shape != copy.shape for x, copy in pairs):
            problem = f"The function given to `{self._frame.kind}` writes to an argument that overlaps another."
            refuse(problem, "Pass a copy, or pass the array that holds both and take the views inside the function.")
        base, _ = pairs[0][0].path()
        value = base.read()
        for x, copy in pairs:
            value = patches.written(value, x.path()[1], Value(copy.read().type), copy.read(), None, False)
        whole = base.private_copy(value)
        whole.storage.frame = self._frame
        for x, copy in pairs:
            view = whole
            for index_map in x.path()[1]:
                view = view.viewed_at(index_map.read(view.read()), index_map)
                view.forget()
            copy.become_view(view, IndexMap.of(lambda same: same, copy.read().type))
        self.joined.update(group)


def may_overlap(a: Tracer, b: Tracer) -> bool:
    """Whether two arrays may show the same element."""
    if a.storage is not b.storage:
        return False
    shape = a.path()[0].shape
    if is_symbolic(*shape):
        return True
    base = model(shape, dense_strides(shape))
    first, second = _same_view(a, base), _same_view(b, base)
    return first is None or second is None or np.shares_memory(first, second)


def _is_fixed(index_map: ViewMap) -> bool:
    if not isinstance(index_map, IndexMap):
        return False
    shapes = [(*node.outputs[0].shape, *node.params.get("starts", ())) for node in index_map.nodes]
    return index_map.source.dtype == index_map.result.dtype and not any(is_symbolic(*sizes) for sizes in shapes)


def _same_view(view: Tracer, array: Any) -> Any:
    """The same view of a model of its base, or None if it has no fixed place there."""
    for index_map in view.path()[1]:
        if not _is_fixed(index_map) or index_map.strides(array.strides) is None:
            return None
        for function, *arguments in index_map.real_steps():
            array = function(array, *arguments)
    return array
