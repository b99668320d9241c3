"""The index maps from an array to its views: short chains of layout nodes, replayed to read and undone to write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.core.graph import rebind
from cinn.prim.core.ir import Node, Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.elementwise import complex_, imag, real
from cinn.prim.symbolic.sizes import structural

Strides = tuple[int, ...]


class IndexMap(NamedTuple):
    """`nodes` lead from the placeholder `source` to `result`."""

    source: Value
    nodes: Sequence[Node]
    result: Value

    def _replayed(self, parent: Value) -> dict[Value, Value]:
        values = {self.source: parent}
        for node in self.nodes:
            values.update(zip(node.outputs, rebind(node, [values[x] for x in node.inputs])))
        return values

    def read(self, parent: Value) -> Value:
        return self._replayed(parent)[self.result]

    @property
    def writable(self) -> bool:
        return all(node.primitive in _UNDO for node in self.nodes)

    @property
    def permutes(self) -> bool:
        return any(node.primitive not in (layout.SLICE, layout.RESHAPE, layout.BROADCAST) for node in self.nodes)

    @property
    def regroups(self) -> bool:
        """Whether it merges axes, which NumPy can do without a copy only for some strides."""
        return any(node.primitive is layout.RESHAPE and _merges(node) for node in self.nodes)

    def write(self, parent: Value, update: Value) -> Value:
        """`parent` with the elements that the view shows replaced."""
        before = self._replayed(parent) if len(self.nodes) > 1 else {self.source: parent}
        for node in reversed(self.nodes):
            update = _UNDO[node.primitive](before[node.inputs[0]], update, **node.params)
        return update

    def strides(self, strides: Strides) -> Strides | None:
        """The view's strides from its parent's, or None if NumPy would have to copy."""
        for node in self.nodes:
            params = node.params
            if node.primitive is layout.SLICE:
                strides = tuple(stride * step for stride, step in zip(strides, params["steps"]))
            elif node.primitive is layout.TRANSPOSE:
                strides = tuple(strides[axis] for axis in params["axes"])
            elif node.primitive is layout.BROADCAST:
                kept = dict(zip(params["axes"], strides))
                strides = tuple(kept.get(axis, 0) for axis in range(len(params["shape"])))
            elif node.primitive is layout.RESHAPE:
                try:
                    strides = model(node.inputs[0].shape, strides).reshape(params["shape"], copy=False).strides
                except ValueError:
                    return None
            elif node.primitive in (real, imag):
                strides = tuple(2 * stride for stride in strides)
            else:
                return None
        return strides


def real_view(index_map: IndexMap, array: Any) -> Any:
    """The same view of one of NumPy's or CuPy's arrays."""
    for node in index_map.nodes:
        params = node.params
        if node.primitive is layout.SLICE:
            for axis, (start, step, size) in enumerate(zip(params["starts"], params["steps"], params["shape"])):
                whole = (slice(None),) * axis
                array = array[(*whole, slice(start, None, step))][(*whole, slice(size))]
        elif node.primitive is layout.TRANSPOSE:
            array = array.transpose(params["axes"])
        elif node.primitive is layout.RESHAPE:
            array = array.reshape(params["shape"])
        else:
            array = array.real if node.primitive is real else array.imag
    return array


def model(shape: Shape, strides: Strides) -> Any:
    """An array of bytes with this layout, for asking NumPy about it. Its elements must not be read."""
    return np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides, writeable=False)


@structural
def _merges(node: Node) -> bool:
    before, after = ([size for size in x.shape if size != 1] for x in (node.inputs[0], node.outputs[0]))
    return len(before) > 1 and before != after and 0 not in before


_UNDO: dict[Any, Any] = {
    layout.SLICE: lambda old, new, starts, steps, shape: layout.update_slice(old, new, starts, steps),
    layout.RESHAPE: lambda old, new, shape: layout.reshape(new, old.shape),
    layout.TRANSPOSE: lambda old, new, axes: layout.transpose(new, [axes.index(axis) for axis in range(old.ndim)]),
    real: lambda old, new: complex_(new, imag(old)),
    imag: lambda old, new: complex_(real(old), new),
}
