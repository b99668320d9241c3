"""Bounds on the memory that each unit of a kernel touches, from the indices of its loads and stores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Accumulate, Load, Param, Scatter, points
from cinn.prim.symbolic.algebra import Expr, Index, Symbol, bounds_where, substitute, unflatten

Footprint = tuple[np.ndarray, np.ndarray]


def hull(ranges: Sequence[Footprint]) -> Footprint:
    """Element by element, the least range that holds all of the given ones."""
    lows, highs = zip(*ranges)
    return reduce(np.minimum, lows), reduce(np.maximum, highs)


def footprint(kernel: Kernel, rows_per_unit: int, param: Param) -> Footprint | None:
    """For each unit, the first byte and the end of the bytes that it may touch through `param`, if there is telling."""
    loads = [scalar for scalar in kernel.scalars if isinstance(scalar, Load) and scalar.param == param]
    stores = [store for store in kernel.stores if store.param == param]
    indirect = any(load.operands for load in loads) or any(isinstance(s, Scatter | Accumulate) for s in stores)
    if indirect or not (loads or stores):
        return None
    indices = (*(load.index for load in loads), *(store.index for store in stores))
    return footprint_of(indices, param.dtype.itemsize, kernel.rows, rows_per_unit)


def footprint_of(indices: Iterable[Index], itemsize: int, loops: Sequence[Symbol], rows_per_unit: int) -> Footprint:
    """The same for the elements at `indices`, where the rows are the points of `loops`."""
    row = Symbol("flattened_row", points(loops))
    rows = dict(zip(loops, unflatten(row, [symbol.extent for symbol in loops])))
    first = np.arange(0, row.extent, rows_per_unit)
    last = np.minimum(first + rows_per_unit, row.extent) - 1

    # The points of a stencil differ only in a constant, so they are bounded together.
    constants: dict[Index, list[int]] = {}
    for index in indices:
        constant = index.constant if isinstance(index, Expr) else index
        constants.setdefault(index - constant, []).append(constant)
    ranges = []
    for index, shifts in constants.items():
        low, high = bounds_where(substitute(index, rows), {row: (first, last)})
        ranges.append((low + min(shifts), high + (max(shifts) + 1)))
    items = np.full(first.shape, itemsize)
    low, high = hull(ranges)
    return low * items, high * items
