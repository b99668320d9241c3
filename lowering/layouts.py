"""Lets a program read large arrays where they lie, in whatever order and with whatever strides.

Such an array is a view of a dense stretch of memory. The graph is given that stretch, and begins by taking the view. So
its kernels order their loops by the real strides, and its products take them as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base.locks import Lock
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops import layout
from cinn.prim.routines.cumulative import flipped

LEAST_BYTES = 1 << 15  # A smaller array is copied sooner than its layout is looked at.
_MOST_VARIANTS = 16  # Other layouts are copied.


class Layout(NamedTuple):
    """An array's shape, and its strides in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def axes(self) -> list[int]:
        """Those along which it moves through memory, from the longest stride down."""
        moving = [axis for axis, (size, stride) in enumerate(zip(*self)) if size > 1 and stride]
        return sorted(moving, key=lambda axis: -abs(self.strides[axis]))

    @property
    def _steps(self) -> list[tuple[int, int]]:
        return [(self.shape[axis], abs(self.strides[axis])) for axis in self.axes]

    def _reach(self, depth: int) -> int:
        """The elements of memory that the axes from this one on stand for. Gaps after the last element may count."""
        steps = self._steps[depth:]
        return 1 if not steps else steps[0][0] * steps[0][1] if steps[1:] else (steps[0][0] - 1) * steps[0][1] + 1

    @property
    def is_nested(self) -> bool:
        """Whether each axis steps over all that the next ones reach."""
        return all(stride >= self._reach(depth + 1) for depth, (_, stride) in enumerate(self._steps))

    @property
    def has_gaps(self) -> bool:
        return any(stride != self._reach(depth + 1) for depth, (_, stride) in enumerate(self._steps))

    @property
    def length(self) -> int:
        return 1 + sum((size - 1) * stride for size, stride in self._steps)

    def stretcher(self) -> Callable[[Any], Any]:
        """A function that gives the memory of an array with this layout, as a vector."""
        axes, length = self.axes, self.length
        turned = [slice(None, None, -1 if stride < 0 else 1) for stride in self.strides]
        key = (*(item if axis in axes else 0 for axis, item in enumerate(turned)), ...)
        if self.has_gaps:
            return lambda x: np.lib.stride_tricks.as_strided(x[key], (length,), (x.itemsize,), writeable=False)
        order = [sorted(axes).index(axis) for axis in axes]
        return lambda x: x[key].transpose(order).reshape(-1)

    def view(self, x: Value) -> Value:
        """The array, from that vector."""
        axes, reach = self.axes, self._reach(0)
        if reach > x.size:  # The last gap wraps around, so that no rewriting of the graph can read beyond the array.
            twice = layout.reshape(layout.broadcast(x, (2, x.size), [1]), (2 * x.size,))
            x = layout.slice_axis(twice, 0, 0, reach)
        for depth, (size, stride) in enumerate(self._steps[:-1]):
            rows = layout.reshape(x, (*x.shape[:-1], size, stride))
            x = layout.slice_axis(rows, depth + 1, 0, self._reach(depth + 1))
        x = layout.slice_axis(x, x.ndim - 1, 0, *self._steps[-1]) if axes else layout.reshape(x, ())
        x = layout.broadcast(layout.transpose(x, [axes.index(axis) for axis in sorted(axes)]), self.shape, sorted(axes))
        for axis in (axis for axis in axes if self.strides[axis] < 0):
            x = flipped(x, axis)
        return x


Layouts = tuple[tuple[int, Layout], ...]  # with the numbers of their inputs


def large_inputs(graph: Graph) -> list[int]:
    """Those that could be read where they lie: the graph does not write to them, and knows their sizes."""
    kept = set(graph.aliases.values())
    inputs = () if graph.sizes else enumerate(graph.inputs)
    return [n for n, x in inputs if x.size * x.dtype.itemsize >= LEAST_BYTES and n not in kept]


def layouts_of(graph: Graph, numbers: Sequence[int], arrays: Sequence[Any], on_gpu: bool) -> Layouts:
    """Of those among the `large_inputs` that are not in C order. A GPU is given no gaps, which it might be sent."""
    found = []
    for number in numbers if len(arrays) == len(graph.inputs) else ():
        x = arrays[number]
        is_array = type(x) is np.ndarray or (on_gpu and hasattr(x, "__cuda_array_interface__"))
        if not is_array or x.flags.c_contiguous or (x.shape, x.dtype) != graph.inputs[number].type:
            continue
        own = Layout(x.shape, tuple(stride // x.itemsize for stride in x.strides))
        is_whole = not any(stride % x.itemsize for stride in x.strides) and getattr(x.flags, "aligned", True)
        if is_whole and own.is_nested and not (on_gpu and own.has_gaps):
            found.append((number, own))
    return tuple(found)


def reading_in_place(graph: Graph, layouts: Layouts) -> Graph:
    types, by_number = graph.input_types, dict(layouts)
    for number, own in layouts:
        types[number] = ArrayType((own.length,), types[number].dtype)

    def viewing(*inputs: Value) -> list[Value]:
        return graph(*(by_number[n].view(x) if n in by_number else x for n, x in enumerate(inputs)))

    return build(viewing, types).in_place_of(graph)


def stretches(layouts: Layouts, arrays: Sequence[Any]) -> list[Any]:
    """The inputs of the graph that `reading_in_place` gives."""
    inputs = list(arrays)
    for number, own in layouts:
        inputs[number] = own.stretcher()(arrays[number])
    return inputs


class InAnyLayout:
    """An executable that compiles a variant of its graph for each layout of the large inputs."""

    def __init__(self, graph: Graph, dense: Any, on_gpu: bool, compile_: Callable[[Graph], Any]) -> None:
        self._graph, self._dense, self._on_gpu, self._compile = graph, dense, on_gpu, compile_
        self._large = large_inputs(graph)
        self._variants: dict[Any, tuple[Any, list[tuple[int, Any]]]] = {}  # each with its inputs' stretchers
        self._lock = Lock()
        self.try_call = dense.try_call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dense, name)

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        try:
            key = tuple([(type(x := arrays[n]), x.strides, x.shape, x.dtype) for n in self._large])
        except (AttributeError, IndexError):
            return tuple(self._dense(*arrays))
        variant, stretchers = self._variants.get(key) or self._add(key, arrays)
        inputs = list(arrays)
        for number, stretcher in stretchers:
            inputs[number] = stretcher(arrays[number])
        return tuple(variant(*inputs))

    def _add(self, key: Any, arrays: Sequence[Any]) -> tuple[Any, list[tuple[int, Any]]]:
        with self._lock:
            if len(self._variants) >= _MOST_VARIANTS:
                return self._dense, []
            if key not in self._variants:
                layouts = layouts_of(self._graph, self._large, arrays, self._on_gpu)
                variant = self._compile(reading_in_place(self._graph, layouts)) if layouts else self._dense
                self._variants[key] = variant, [(number, own.stretcher()) for number, own in layouts]
            return self._variants[key]
