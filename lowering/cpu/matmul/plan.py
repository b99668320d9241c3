"""Chooses how a matrix product is tiled, blocked and split.

The order in which an element's terms are added follows from the form (inner or outer products), the depth of a block
and the split along k. Those depend on shapes, strides and the machine alone; the rest may follow the thread count.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from math import prod
from typing import NamedTuple

import numpy as np

from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.cpu.llvm.routines import Routine, addresses
from cinn.lowering.cpu.matmul.microkernels import driver, inner, outer, pack, pack_transposed
from cinn.lowering.cpu.schedule.work import NativeStep
from cinn.lowering.ir.program import Buffer, LibraryCall, Pointer
from cinn.lowering.strips.footprint import Footprint
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.symbolic.algebra import dense_strides

_PART_DEPTH = 256
_MAX_PARTS = 64
_MAX_TRACED_UNITS = 1 << 22  # A footprint is worked out unit by unit, which takes memory.


class Axis(NamedTuple):
    """A batch axis, with the strides of the three operands."""

    size: int
    a: int
    b: int
    c: int


@dataclass(frozen=True)
class MatrixProduct:
    """`c = a @ b`. Strides count elements. The last matrices along `batch[0]` are `last_k` deep, if that is given."""

    dtype: DType
    pointers: tuple[Pointer, Pointer, Pointer]
    batch: tuple[Axis, ...]
    m: int
    n: int
    k: int
    a_row: int
    a_depth: int
    b_depth: int
    b_column: int
    c_row: int
    c_column: int = 1
    last_k: int | None = None

    @property
    def matrices(self) -> int:
        return prod(axis.size for axis in self.batch)

    @property
    def lanes(self) -> int:
        return HOST.vector_bytes // self.dtype.itemsize

    def transposed(self) -> MatrixProduct:
        """`c.T = b.T @ a.T`."""
        a, b, c = self.pointers
        batch = tuple(Axis(axis.size, axis.b, axis.a, axis.c) for axis in self.batch)
        strides = self.b_column, self.b_depth, self.a_depth, self.a_row, self.c_column, self.c_row
        return MatrixProduct(self.dtype, (b, a, c), batch, self.n, self.m, self.k, *strides, self.last_k)


class Blocking(NamedTuple):
    """Microkernels, and the sizes that they are run on."""

    whole: Routine
    narrow: Routine
    pack_b: Routine | None
    tile_rows: int
    panel_columns: int
    block_rows: int
    block_depth: int
    max_columns: int  # of a group
    min_columns: int
    transpose_a: Routine | None = None


def steps(call: LibraryCall, threads: int) -> list[NativeStep]:
    """The native steps of a float32 or float64 `matmul`."""
    product = _oriented(_folded(_product(call)))
    made = [_step(piece, threads) for piece in _split(product)]
    for step in (*made, *(step.by_rows for step in made if step.by_rows)):
        step.origin = call
    return made


def _product(call: LibraryCall) -> MatrixProduct:
    (a, b), (c,) = call.inputs, call.outputs
    *sizes, m, n = c.shape
    batch = tuple(Axis(*axis) for axis in zip(sizes, a.strides, b.strides, dense_strides(c.shape)) if axis[0] > 1)
    pointers = a.start, b.start, c.start
    a_row, a_depth, b_depth, b_column = *a.strides[-2:], *b.strides[-2:]
    return MatrixProduct(
        c.dtype, pointers, batch, m, n, a.shape[-1], a_row, a_depth, b_depth, b_column if n > 1 else 1, n
    )


def _folded(p: MatrixProduct) -> MatrixProduct:
    """Makes one taller matrix of those that follow each other in a and share their b."""
    while p.batch and (axis := p.batch[-1]).b == 0 and (p.m == 1 or axis.a == p.m * p.a_row):
        p = replace(p, batch=p.batch[:-1], m=p.m * axis.size, a_row=axis.a if p.m == 1 else p.a_row)
    return p


def _oriented(p: MatrixProduct) -> MatrixProduct:
    """Puts a thin operand on the left, so that the large one is read in whole vectors."""
    if p.n < p.m and (_by_inner_products(p.transposed()) or (p.n == 1 and p.a_row == 1)):
        return p.transposed()
    return p


def _by_inner_products(p: MatrixProduct) -> bool:
    depth = p.last_k or p.k
    return p.a_depth == p.b_depth == 1 and depth >= p.lanes and p.m <= (8 if p.k >= _PART_DEPTH else 4)


def _split(p: MatrixProduct) -> list[MatrixProduct]:
    """Cuts a deep product with a small result along k, into a batch of partial products and their sum."""
    size = p.matrices * p.m * p.n
    limit = 64 if _by_inner_products(p) else 128 * 128
    # A vector times a matrix leaves little to sum, and its parts are unbroken stretches of memory.
    least = _PART_DEPTH // 4 if p.m == 1 and p.n > 64 else _PART_DEPTH
    if p.k < 4 * least or size > limit or size * p.k < 1 << 18:
        return [p]
    depth = max(least, 1 << (_ceil(max(p.k, (_MAX_PARTS << 14) // size), _MAX_PARTS) - 1).bit_length())
    # A remainder too short for a vector would need a form of its own, so the last part takes it in.
    parts = (p.k - p.lanes) // depth + 1
    partial = Pointer(Buffer("internal", (parts, size), p.dtype))
    ones = Pointer(Buffer("constant", (parts,), p.dtype, np.ones(parts, p.dtype)))
    a, b, c = p.pointers
    batch = (Axis(parts, depth * p.a_depth, depth * p.b_depth, size), *p.batch)
    return [
        replace(p, pointers=(a, b, partial), batch=batch, k=depth, last_k=p.k - (parts - 1) * depth),
        MatrixProduct(p.dtype, (ones, partial, c), (), 1, size, parts, parts, 1, size, 1, size),
    ]


def _tiling(p: MatrixProduct) -> Blocking:
    item, lanes, wide = p.dtype.itemsize, p.lanes, HOST.vector_registers > 16
    deepest = max(p.k, p.last_k or 0)
    if _by_inner_products(p):
        rows = _even(p.m, 4 if wide else 2)
        kernel = inner, (item, rows, min(p.n, 4))
        # The last block must be a vector deep too.
        depth = 8192 // item
        while any(0 < k % depth < lanes for k in (p.k, p.last_k or p.k)):
            depth += lanes
        return Blocking(kernel, kernel, None, p.m, 4 * min(16, _ceil(p.n, 4)), p.m, depth, p.n, 4)

    all_vectors, most = _ceil(p.n, lanes), 4 if wide else 2
    vectors = _even(all_vectors, most) if all_vectors <= 3 * most else most
    rows = 6 if vectors == most else 8
    rows = _even(p.m, rows) if p.m <= 2 * rows else rows
    panel = vectors * lanes
    compact = p.b_depth * item <= 256
    aligned = p.pointers[1].buffer.role == "internal" and p.b_depth % lanes == 0
    in_place = p.b_column == 1 and (p.m <= 2 * rows or (compact and aligned))

    def kernel_for(columns: int) -> Routine:
        ragged = columns % lanes != 0
        return outer, (item, rows, _ceil(columns, lanes), ragged and in_place, ragged)

    narrow = kernel_for(p.n % panel or panel)
    whole = kernel_for(panel) if p.n >= panel else narrow
    if p.b_column == 1 and p.m <= 2 * rows and not compact and p.k * p.n * item > HOST.l1_bytes:
        # b is read once, so memory sets the pace: follow a few rows a long way, as the prefetcher likes.
        return Blocking(whole, narrow, None, p.m, panel, p.m, 16, HOST.l1_bytes // 2 // (p.m * item), 1024 // item)

    # Read in place, a column-major a would touch a new cache line at each step, often in the same few cache sets.
    transposes = p.a_row == 1 and p.a_depth * item > 256 and p.m > 2 * rows and p.n >= most * lanes
    # Each group of columns transposes a again, so then wide groups matter more than deep blocks.
    room, width = HOST.l2_bytes // 2, all_vectors * lanes if transposes else min(all_vectors * lanes, 2 * panel)
    fits = deepest <= 1024 and deepest * width * item <= room
    depth = deepest if fits else _even(deepest, (1024 if transposes else 2048) // item)
    # Either a panel of b stays in L1 while many rows pass by, or a tile's rows of a do while the panels pass by.
    block_rows = 8 * rows if depth * panel * item <= HOST.l1_bytes // 2 or p.n <= panel else rows
    pack_b = None if in_place else (pack if p.b_column == 1 else pack_transposed, (item,))
    tiling = Blocking(whole, narrow, pack_b, rows, panel, block_rows, depth, room // (depth * item), panel)
    return tiling._replace(block_rows=48, transpose_a=(pack_transposed, (item,))) if transposes else tiling


def _step(p: MatrixProduct, threads: int) -> NativeStep:
    tiling = _tiling(p)
    panels = _ceil(p.n, tiling.panel_columns)
    fewest = _ceil(panels, max(1, tiling.max_columns // tiling.panel_columns))
    groups = fewest
    if p.n >= p.m and p.matrices < 2 * threads:  # Threads that shared columns would each read and pack all of them.
        wanted = _ceil(max(fewest, 4 * threads if _by_inner_products(p) else 1), threads) * threads
        groups = max(fewest, min(wanted, p.n // tiling.min_columns))
    step = _planned(p, tiling, groups, tiling.tile_rows)
    if fewest == 1 and (p.matrices == p.batch[0].size if p.last_k else p.m > tiling.tile_rows):
        step.by_rows = _planned(p, tiling, 1, p.m if p.last_k else 1)
    return step


def _planned(p: MatrixProduct, tiling: Blocking, groups: int, unit_rows: int) -> NativeStep:
    item, panel = p.dtype.itemsize, tiling.panel_columns
    group_columns = _ceil(_ceil(p.n, panel), groups) * panel
    groups, segment_units = _ceil(p.n, group_columns), _ceil(p.m, unit_rows)
    strides = [item * stride for stride in (p.a_row, p.a_depth, p.b_depth, p.b_column, p.c_row, p.c_column)]
    seen, panel_bytes = list(strides), panel * p.b_column * item
    # Packed panels, and packed rows of a, lie an odd number of vectors apart and so start in different cache sets.
    depth_vectors = _ceil(tiling.block_depth, p.lanes)
    if tiling.pack_b:
        seen[2:4] = panel * item, item
        panel_bytes = depth_vectors * p.lanes * panel * item + 64
    b_bytes = 64 + (group_columns // panel * panel_bytes if tiling.pack_b else 0)
    a_columns = (depth_vectors | 1) * p.lanes if tiling.transpose_a else 0
    if tiling.transpose_a:
        seen[0:2] = a_columns * item, item
    uneven = (p.matrices - p.matrices // p.batch[0].size, p.last_k) if p.last_k else (p.matrices, p.k)
    function, *routines = addresses((driver, ()), tiling.whole, tiling.narrow, tiling.pack_b, tiling.transpose_a)
    words = [
        *strides, *seen, p.m, p.n, p.k, *uneven, unit_rows, segment_units, group_columns, groups,
        tiling.block_depth, tiling.block_rows, panel, panel_bytes, *routines, b_bytes, a_columns,
        len(p.batch), *(word for size, *steps in reversed(p.batch) for word in (size, *(item * s for s in steps))),
    ]  # fmt: skip
    plan = Buffer("constant", (len(words),), dtypes.int64, np.array(words, np.int64))
    units = p.matrices * groups * segment_units
    vector_terms = p.m * p.k * (p.n / p.lanes if _by_inner_products(p) else _ceil(p.n, p.lanes))
    cycles = p.matrices * (100 + vector_terms / 2 + (p.m + p.n) * p.k * item / 16)
    least_rows = tiling.block_rows if tiling.transpose_a else tiling.tile_rows
    if tiling.pack_b and tiling.block_depth < p.k:  # Every call packs all of its b anew.
        least_rows = min(p.m, 512)
    traceable = groups == 1 and units <= _MAX_TRACED_UNITS
    return NativeStep(
        function=function,
        code=None,
        arguments=(Pointer(plan), *p.pointers),
        written=(False, False, False, True),
        units=units,
        unit_cost=cycles / units,
        scratch_bytes=b_bytes + tiling.block_rows * a_columns * item,
        footprint=lambda n, block: _footprint(p, unit_rows, n - 1, block) if n and traceable else None,
        share=Fraction(p.k, (p.batch[0].size - 1) * p.k + p.last_k) if p.last_k else Fraction(1, units),
        grain=_ceil(least_rows, unit_rows),
    )


def _footprint(p: MatrixProduct, unit_rows: int, operand: int, block: int) -> Footprint:
    """The bytes of a, b or c that each `block` units touch, when all columns are one group."""
    starts, depths = np.zeros(1, np.int64), np.full(p.matrices, p.k)
    for axis in p.batch:
        starts = (starts[:, None] + np.arange(axis.size) * axis[1 + operand]).ravel()
    if p.last_k:
        depths[-p.matrices // p.batch[0].size :] = p.last_k
    first = np.arange(0, p.m, unit_rows)
    last = np.minimum(first + unit_rows, p.m) - 1
    row, depth, column = ((p.a_row, p.a_depth, 0), (0, p.b_depth, p.b_column), (p.c_row, 0, p.c_column))[operand]
    low = starts[:, None] + first * row
    high = (starts + (depths - 1) * depth)[:, None] + last * row + (p.n - 1) * column + 1
    blocks, item = np.arange(0, low.size, block), p.dtype.itemsize
    return np.minimum.reduceat(low.ravel(), blocks) * item, np.maximum.reduceat(high.ravel(), blocks) * item


def _ceil(size: int, step: int) -> int:
    return -(-size // step)


def _even(size: int, most: int) -> int:
    """The size of the fewest pieces, as equal as can be, of at most `most` each."""
    return _ceil(size, _ceil(size, most))
