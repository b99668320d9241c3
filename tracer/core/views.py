"""The index maps from an array to its views: short chains of layout nodes, which are replayed to read."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from cinn.prim.core.graph import ancestors, rebind
from cinn.prim.core.ir import ArrayType, Node, Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.elementwise import imag, real
from cinn.prim.symbolic.sizes import is_symbolic, structural

Strides = tuple[int, ...]
# A function and its arguments after the first, which is one of NumPy's or CuPy's arrays. An argument may be traced.
RealStep = tuple[Any, ...]


class ViewMap(Protocol):
    """The way from an array to one of its views. One that is no IndexMap may also have `write(parent, update)`.

    One that depends on the run has those values as its `indices`, and `with_indices(iterator)` gives it others.
    """

    def read(self, parent: Value) -> Value: ...

    def strides(self, strides: Strides) -> Strides | None:
        """The view's strides from its parent's, or None if they are not known or NumPy would have to copy."""

    def real_steps(self) -> list[RealStep]:
        """What takes the same view of a real array."""


class IndexMap(NamedTuple):
    """`nodes` lead from the placeholder `source` to `result`."""

    source: Value
    nodes: Sequence[Node]
    result: Value

    @staticmethod
    def of(function: Callable[[Value], Value], type_: ArrayType) -> IndexMap:
        source = Value(type_)
        result = function(source)
        return IndexMap(source, ancestors([result])[0], result)

    def read(self, parent: Value) -> Value:
        values = {self.source: parent}
        for node in self.nodes:
            values.update(zip(node.outputs, rebind(node, [values[x] for x in node.inputs])))
        return values[self.result]

    @property
    def writable(self) -> bool:
        return all(node.primitive in _WRITABLE for node in self.nodes)

    @property
    def permutes(self) -> bool:
        return any(node.primitive not in (layout.SLICE, layout.RESHAPE, layout.BROADCAST) for node in self.nodes)

    @property
    def regroups(self) -> bool:
        """Whether it merges axes, which NumPy can do without a copy only for some strides."""
        return any(node.primitive is layout.RESHAPE and _merges(node) for node in self.nodes)

    def strides(self, strides: Strides) -> Strides | None:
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

    def real_steps(self) -> list[RealStep]:
        return [_real_step(node) for node in self.nodes] or [(operator.getitem, ...)]


def _real_step(node: Node) -> RealStep:
    params = node.params
    if node.primitive is layout.SLICE:
        window = params["starts"], params["steps"], params["shape"]
        return (_sliced, *window) if is_symbolic(*window[0], *window[2]) else (operator.getitem, layout.key_of(*window))
    if node.primitive is layout.TRANSPOSE:
        return (operator.methodcaller("transpose", params["axes"]),)
    if node.primitive is layout.RESHAPE:
        return _reshaped, params["shape"]
    if node.primitive is layout.BROADCAST:
        return _broadcast, params["shape"], params["axes"]
    return (operator.attrgetter(node.primitive.name),)


def _sliced(array: Any, starts: Shape, steps: Strides, shape: Shape) -> Any:
    return array[layout.key_of(starts, steps, shape)]


def _reshaped(array: Any, shape: Shape) -> Any:
    return array.reshape(shape)


def _broadcast(array: Any, shape: Shape, axes: Strides) -> Any:
    return np.broadcast_to(array[(*(slice(None) if axis in axes else None for axis in range(len(shape))), ...)], shape)


def model(shape: Shape, strides: Strides) -> Any:
    """An array of bytes with this layout, for asking NumPy about it. Its elements must not be read."""
    return np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides, writeable=False)


@structural
def _merges(node: Node) -> bool:
    before, after = ([size for size in x.shape if size != 1] for x in (node.inputs[0], node.outputs[0]))
    return len(before) > 1 and before != after and 0 not in before


_WRITABLE = (layout.SLICE, layout.RESHAPE, layout.TRANSPOSE, real, imag)
