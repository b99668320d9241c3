"""Schedules for kernels without columns: a flat sweep, or tiles through shared memory for transposes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from cinn.lowering.cuda.codegen.geometry import (
    LOADED_WORDS,
    MULTIPROCESSORS,
    THREADS,
    UNROLLED_SCALARS,
    WARP,
    Choice,
    Geometry,
    ceil_div,
)
from cinn.lowering.cuda.codegen.operations import value_type
from cinn.lowering.cuda.codegen.scope import CodeBlock
from cinn.lowering.cuda.codegen.sweep import Tiling, best_width, direct_loads, packed, streams, sweep, words
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Load, Placeholder, Range, Scalar, Scatter, Store, points
from cinn.prim.symbolic.algebra import Symbol, stride, unflatten
from cinn.prim.symbolic.sizes import always_divides

_TILE = WARP
_TILE_BYTES = 40 * 1024  # A block may declare 48 KB.
_SHORTEST_TILED_AXIS = 8


def schedule(kernel: Kernel, scope: CodeBlock, choice: Choice) -> Geometry:
    roots = [root for stage in kernel.stages for root in stage.roots]
    if kernel.row_count > 1:  # At a lone point, idle threads must not read what the busy one may update in place.
        scope.compute(roots)
    loads = direct_loads(scope.child(dict.fromkeys(kernel.rows, 0)).missing(roots))
    axis, crossing = _crossing(kernel, [*loads, *kernel.stores])
    if axis is not None:
        return _tiled(kernel, scope, roots, axis, crossing)

    size, threads = kernel.row_count, choice.threads or THREADS
    width = best_width([*loads, *kernel.stores], kernel.rows, size)
    packs = ceil_div(size, width)
    loaded = words((load for load in loads if streams(load, size)), width)
    steps = choice.steps or (4 if width > 1 else 8)
    while steps > 1 and not choice.steps:
        fits = steps * loaded <= LOADED_WORDS and steps * width * len(kernel.scalars) <= UNROLLED_SCALARS
        if fits and packs >= steps * threads * 2 * MULTIPROCESSORS:
            break
        steps //= 2
    per_block = steps * threads
    pack = f"block * {per_block}{f' + step * {threads}' * (steps > 1)} + thread"
    tiling = Tiling(
        packed(kernel.rows, "pack", width),
        size,
        steps,
        width,
        definitions=[("pack", packs * width, pack)],
        guard=[None if always_divides(per_block, packs) else f"pack < {packs}"],
        lanes=None if always_divides(width, size) else f"minimum<Index>({size} - pack * {width}, {width})",
    )
    sweep(scope, tiling, roots, kernel.stores)
    return Geometry("elementwise", ceil_div(packs, per_block), threads, unit_rows=per_block * width)


def _crossing(kernel: Kernel, accesses: Sequence[Load | Store]) -> tuple[Symbol | None, list[Load | Store]]:
    """The other row variable along which most memory runs, and the accesses that run along it, as many as fit."""
    if not kernel.rows or kernel.rows[-1].extent < _SHORTEST_TILED_AXIS:
        return None, []
    found = [
        (axis, item)
        for item in accesses
        if not isinstance(item, Scatter) and stride(item.index, kernel.rows[-1]) not in (-1, 0, 1)
        for axis in kernel.rows[:-1]
        if axis.extent >= _SHORTEST_TILED_AXIS and stride(item.index, axis) in (-1, 1)
        if isinstance(item, Store) or streams(item, kernel.row_count)
    ]
    if not found:
        return None, []
    best = Counter(axis for axis, _ in found).most_common(1)[0][0]
    crossing = [item for axis, item in found if axis == best]
    while _tile_bytes(crossing) > _TILE_BYTES:
        crossing.pop()
    return best, crossing


def _tile_bytes(crossing: Sequence[Load | Store]) -> int:
    return sum(_TILE * (_TILE + 1) * item.param.dtype.itemsize for item in crossing)


def _tiled(
    kernel: Kernel, scope: CodeBlock, roots: Sequence[Scalar], axis: Symbol, crossing: Sequence[Load | Store]
) -> Geometry:
    writer, last = scope.writer, kernel.rows[-1]
    grid = [Symbol(row.name, ceil_div(row.extent, _TILE)) if row in (axis, last) else row for row in kernel.rows]
    blocks, lines = points(grid), THREADS // _TILE
    corner = dict(zip(kernel.rows, unflatten(Symbol("block", blocks), [row.extent for row in grid])))
    across, down = writer.define("across", _TILE, f"thread % {_TILE}"), Symbol("down", _TILE)

    def tiling(fast: Symbol, slow: Symbol) -> Tiling:
        at = corner | {fast: corner[fast] * _TILE + across, slow: corner[slow] * _TILE + down}
        guard = [writer.holds(Range(at[row], row.extent)) for row in (fast, slow)]
        definitions = [("down", _TILE, f"step * {lines} + thread / {_TILE}")]
        return Tiling(at, kernel.row_count, _TILE // lines, definitions=definitions, guard=guard)

    def tile(item: Load | Store) -> str:
        name = writer.fresh("tile")
        # The extra column puts the elements of a column in different banks.
        writer.line(f"__shared__ {value_type(item.param.dtype)} {name}[{_TILE}][{_TILE + 1}];")
        return name

    tiles_in = {item: tile(item) for item in crossing if isinstance(item, Load)}
    tiles_out = {item: tile(item) for item in crossing if isinstance(item, Store)}

    def fill_in(point: CodeBlock) -> None:
        for load, name in tiles_in.items():
            writer.line(f"{name}[down][across] = {point.values[load]};")

    def fill_out(point: CodeBlock) -> None:
        for store, name in tiles_out.items():
            writer.line(f"{name}[across][down] = {point.values[store.value]};")

    if tiles_in:
        sweep(scope, tiling(axis, last), list(tiles_in), consume=fill_in)
        writer.line("__syncthreads();")
    held: dict[Scalar, str] = {load: f"{name}[across][down]" for load, name in tiles_in.items()}
    sweep(scope, tiling(last, axis), roots, [s for s in kernel.stores if s not in tiles_out], fill_out, held)
    if tiles_out:
        writer.line("__syncthreads();")
        stores = [Store(s.param, s.index, Placeholder(s.param.dtype, (), frozenset())) for s in tiles_out]
        held = {store.value: f"{name}[down][across]" for store, name in zip(stores, tiles_out.values())}
        sweep(scope, tiling(axis, last), (), stores, held=held)
    at = kernel.rows.index(axis)
    unit = (points(kernel.rows[at:]), points(grid[at:])) if at else (_TILE * points(kernel.rows[1:]), points(grid[1:]))
    return Geometry("transpose", blocks, THREADS, _tile_bytes(crossing), *unit)
