"""Which elements of its inputs a layout primitive reads for one element of its result."""

from __future__ import annotations

from collections.abc import Container, Sequence

from cinn.lowering.fusion.loops import Loops
from cinn.lowering.fusion.terms import Strided
from cinn.lowering.ir.nodes import Range
from cinn.lowering.ir.scalars import verdict
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.layout import BROADCAST, CONCATENATE, RESHAPE, SLICE, TRANSPOSE, UPDATE_SLICE, with_size
from cinn.prim.symbolic.algebra import Expr, Index, Symbol, dense_strides, flatten, stride, unflatten

VIEWS = {BROADCAST, RESHAPE, TRANSPOSE, SLICE}
CHOICES = {CONCATENATE, UPDATE_SLICE}

Case = tuple[list[Range], Value, tuple[Index, ...]]


def viewed(node: Node, index: Sequence[Index]) -> tuple[Index, ...]:
    """The index into the input of one of the `VIEWS`."""
    params = node.params
    if node.primitive is RESHAPE:
        before, after = node.inputs[0].shape, params["shape"]
        if [size for size in before if size != 1] == [size for size in after if size != 1]:
            rest = (item for item, size in zip(index, after) if size != 1)
            return tuple(0 if size == 1 else next(rest) for size in before)
        return unflatten(flatten(index, after), before)
    if node.primitive is BROADCAST:
        return tuple(index[axis] for axis in params["axes"])
    if node.primitive is TRANSPOSE:
        return tuple(index[params["axes"].index(axis)] for axis in range(len(index)))
    return in_window(node, index)


def in_window(node: Node, index: Sequence[Index]) -> tuple[Index, ...]:
    """Where an element of the window of a `slice` or `update_slice` lies in the whole."""
    return tuple(item * step + start for item, start, step in zip(index, node.params["starts"], node.params["steps"]))


def cases(node: Node, index: Sequence[Index]) -> list[Case]:
    """The inputs that one of the `CHOICES` may read, each with the ranges in which it does."""
    found: list[Case] = []
    if node.primitive is CONCATENATE:
        axis, start = node.params["axis"], 0
        for part in node.inputs:
            item = index[axis] - start
            found.append(([Range(item, part.shape[axis])], part, with_size(tuple(index), axis, item)))
            start += part.shape[axis]
    else:
        base, update = node.inputs
        ranges, inner = [], []
        starts, steps = node.params["starts"], node.params["steps"]
        for item, start, step, size, whole in zip(index, starts, steps, update.shape, base.shape):
            distance = item - start if step > 0 else start - item
            inner.append(distance // abs(step))
            if size != whole:
                ranges += [Range(inner[-1], size), Range(distance % abs(step), 1)]
        found = [(ranges, update, tuple(inner)), ([], base, tuple(index))]
    possible = []
    for ranges, value, place in found:
        verdicts = [verdict(range_) for range_ in ranges]
        if False not in verdicts:
            possible.append(([range_ for range_, known in zip(ranges, verdicts) if not known], value, place))
            if all(verdicts):
                break
    return possible or found[-1:]  # Only a lane that is discarded anyway can fall in no case.


def strided(value: Value, stored: Container[Value]) -> Strided:
    """`value` in the memory of the furthest value that it is a strided view of, and that is worth storing for it."""
    best = Strided(value, 0, dense_strides(value.shape))
    if not (value.node and value.node.primitive in VIEWS) or not value.size:
        return best
    axes = Loops().fresh(value.shape)
    source, index = value, axes
    while (node := source.node) and node.primitive in VIEWS:
        source, index = node.inputs[0], viewed(node, index)
        position = flatten(index, source.shape)
        steps = [stride(position, axis) if isinstance(axis, Symbol) else 0 for axis in axes]
        if None not in steps and (source in stored or source.size <= best.root.size):
            offset = position.constant if isinstance(position, Expr) else position
            best = Strided(source, offset, tuple(step or 0 for step in steps))
    return best


def as_dense(view: Strided, value: Value) -> Strided:
    """`view` if a nested program can take it as its input, and otherwise `value` in memory of its own."""
    dense = dense_strides(value.shape)
    fits = all(size == 1 or a == b for size, a, b in zip(value.shape, view.strides, dense))
    # A loop that read a few elements in place could not also update the array that they lie in.
    fits &= value.size >= min(view.root.size, 1024)
    return view if fits and view.offset * value.dtype.itemsize % 16 == 0 else Strided(value, 0, dense)


def as_matrices(view: Strided, shape: Sequence[int]) -> Strided | None:
    """`view` with the strides that BLAS takes (see `LibraryCall`), or None if it has no such form."""
    (rows, columns), (*batch, down, along) = shape[-2:], view.strides
    if columns == 1:
        along = 1
    if rows == 1:
        down = columns if along == 1 else 1
    fits = (along == 1 and down >= columns) or (down == 1 and along >= rows)
    return view._replace(strides=(*batch, down, along)) if fits and min(batch, default=0) >= 0 else None


def merged(kept: Sequence[Index], axes: Sequence[int], items: Sequence[Index]) -> tuple[Index, ...]:
    """The index with `items` at `axes`, and `kept` at the other axes."""
    index = list(kept)
    for axis, item in zip(axes, items):
        index.insert(axis, item)
    return tuple(index)
