"""The schedule whose vectors hold adjacent rows: for elementwise kernels, transposes and column reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from cinn.lowering.cpu.codegen import accesses, skipping
from cinn.lowering.cpu.codegen.arithmetic import memory_type
from cinn.lowering.cpu.codegen.frame import LoopContext, State
from cinn.lowering.cpu.codegen.sweep import Scratch, lanes_for, needs_whole_vectors, streamed_loads, sweep
from cinn.lowering.cpu.llvm.emit import Reg, i64, vector
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Load, Reduced, Reduction, Scalar, Stage, points, walk
from cinn.prim.base import dtypes
from cinn.prim.symbolic.algebra import Symbol, stride
from cinn.prim.symbolic.sizes import always_divides, is_certainly, is_symbolic, typical

Span = tuple[Reg | int, Reg | int]
Array = Callable[[LoopContext, Reg], Reg]

_MOST_UNIT_POINTS = 1 << 25  # Ctrl-C is heard between units.
_ENOUGH_UNITS = 16
_RUN = 256  # The most points that one running sum takes in before it is added to a sum of such sums.
_TRANSPOSED_TILE = 32


class ByRows:
    """The last row loop is cut into tiles. A unit is one tile, at one point of the other row loops.

    Where loads run along another row loop, `crosswise`, a unit has a vector's width of that loop too.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.scratch = kernel, Scratch()
        *self.outer, self.along = kernel.rows
        extent = self.along.extent
        self.lanes = lanes_for(kernel, extent)
        self.reduces = any(stage.columns for stage in kernel.stages)
        self.crosswise, self.transposed = self._find_transposed()
        self.tile = self._choose_tile()
        self.tiles = -(-extent // self.tile)
        self.counts = [-(-s.extent // self.lanes) if s == self.crosswise else s.extent for s in self.outer]
        self.units = math.prod(self.counts) * self.tiles
        regular = not self.crosswise and (not self.outer or self.tiles == 1 or not extent % self.tile)
        self.rows_per_unit = min(self.tile, extent) if regular else None
        self.ragged = not always_divides(self.lanes, extent)
        self.origin: Reg | int = 0

    def _find_transposed(self) -> tuple[Symbol | None, list[Load]]:
        if self.reduces or self.lanes < 4 or self.along.extent < self.lanes:
            return None, []
        loads = [x for x in self.kernel.scalars if isinstance(x, Load) and not x.mask and not x.operands]
        far = [x for x in loads if abs(stride(x.index, self.along) or 0) > accesses.MAX_INTERLEAVING]
        for symbol in reversed(self.outer):
            found = [x for x in far if stride(x.index, symbol) == 1 and x.depends <= set(self.kernel.rows)]
            if found and 2 * symbol.extent >= self.lanes:
                return symbol, found
        return None, []

    def _choose_tile(self) -> int:
        extent, lanes = typical(self.along.extent), self.lanes
        if self.crosswise:
            return min(max(_TRANSPOSED_TILE, lanes), extent + -extent % lanes)
        if not self.reduces and not self.outer:
            return lanes  # Consecutive units run as one range.
        most = extent / -(-_ENOUGH_UNITS // typical(points(self.outer)))
        least = 256
        if self.reduces:
            arrays = sum(len(reduction.operands) + 1 for stage in self.kernel.stages for reduction in stage.reductions)
            most, least = min(most, HOST.l1_bytes / 16 / arrays), 4 * lanes
            looping = [stage for stage in self.kernel.stages if stage.columns]
            most = min(most, _MOST_UNIT_POINTS / sum(typical(points(stage.columns)) for stage in looping))
            if len(looping) > 1:  # Later stages should find the tile in cache.
                most = min(most, HOST.l2_bytes / 16 / max(typical(points(stage.columns)) for stage in looping))
        if is_symbolic(self.along.extent):  # The rows may be several times as many as the typical ones.
            extent = max(extent, least)
        tiles = math.ceil(extent / max(most, least))
        return -(-extent // (tiles * lanes)) * lanes

    def write(self, frame: LoopContext, first: Reg, last: Reg) -> None:
        f, extent = frame.f, self.along.extent
        if not self.reduces and not self.outer:
            stop = frame.least(f.binary("mul", last, self.tile), extent)
            self._tile(frame, (0, extent) if is_certainly(self.units, 1) else (f.binary("mul", first, self.tile), stop))
            return
        counters = [Symbol(symbol.name, count) for symbol, count in zip(self.outer, self.counts)]
        tile = Symbol("tile", self.tiles)
        order = [*counters, *[tile] * (self.tiles > 1)]
        if self.crosswise:  # The next unit then goes on along the lines that this one turned around.
            order.append(order.pop(self.outer.index(self.crosswise)))
        with f.loop(first, last) as loop:
            at = frame.unflatten(loop.index, order)
            span: Span = (0, extent)
            if self.tiles > 1:
                start = f.binary("mul", at[tile], self.tile)
                span = (start, frame.least(f.binary("add", start, self.tile), extent))
            loops = {symbol: at[counter] for symbol, counter in zip(self.outer, counters)}
            if self.crosswise:
                block = f.binary("mul", loops.pop(self.crosswise), self.lanes)
                self._transposing(frame.inside(loops), self.crosswise, block, span)
            else:
                self._tile(frame.inside(loops), span)

    def _sweep(
        self, frame: LoopContext, span: Span, body: Callable[[LoopContext], object], stage: Stage | None = None
    ) -> None:
        def run(inner: LoopContext, _: State) -> State:
            body(inner)
            return []

        split = stage is not None and needs_whole_vectors(stage, self.along)
        sweep(frame, self.along, span, self.lanes, run, ragged=self.ragged, split=split)

    def _slot(self, array: Array, frame: LoopContext) -> Reg:
        """Where the current vector's rows are in an array that holds one tile."""
        first = frame.loops[self.along]
        return array(frame, first if self.origin == 0 else frame.f.binary("sub", first, i64(self.origin)))

    def _reader(self, scalar: Scalar, array: Array) -> Callable[[LoopContext], Reg]:
        return lambda frame: accesses.read(frame.f, scalar.dtype, self._slot(array, frame), self.lanes)

    def _tile(self, frame: LoopContext, span: Span) -> None:
        self.origin = span[0]
        kept = frame.kept = dict(frame.kept)
        arrays: dict[Scalar, list[Array]] = {}
        for stage in self.kernel.stages:
            if stage.columns:
                self._keep_row_values(frame, span, stage, kept)
            for reduction in stage.reductions:
                arrays[reduction] = [self.scratch.array(x.dtype, self.tile) for x in reduction.operands]
            if stage.reductions:
                self._reduce(frame, span, stage, [arrays[reduction] for reduction in stage.reductions])
            else:
                self._columns(frame, span, stage, self._first_column(frame, stage), [])
            for x in self.kernel.scalars:
                if isinstance(x, Reduced) and x.operands[0] in stage.reductions:
                    array = arrays[x.operands[0]][x.item]
                    if self.along in x.depends:
                        kept[x] = self._reader(x, array)
                    else:
                        frame.values[x] = accesses.read(frame.f, x.dtype, array(frame, i64(0)), 1)

    def _keep_row_values(
        self, frame: LoopContext, span: Span, stage: Stage, kept: dict[Scalar, Callable[[LoopContext], Reg]]
    ) -> None:
        """Computes once what each row would otherwise compute again at every column."""
        rows = set(self.kernel.rows)
        inner = [x for x in walk(stage.roots, kept) if not x.depends <= rows]
        wanted = dict.fromkeys([*stage.roots, *(operand for x in inner for operand in x.operands)])
        chosen = [
            x
            for x in wanted
            if x.depends <= rows and x not in kept and self.along in x.depends
            if not (isinstance(x, Load) and stride(x.index, self.along) == 1 and not x.operands)
        ]
        arrays = [self.scratch.array(x.dtype, self.tile) for x in chosen]

        def save(inner: LoopContext) -> None:
            for x, array in zip(chosen, arrays):
                accesses.write(inner.f, x.dtype, self._slot(array, inner), inner.wide(x))

        if chosen:
            self._sweep(frame, span, save)
        kept.update((x, self._reader(x, array)) for x, array in zip(chosen, arrays))

    def _first_column(self, frame: LoopContext, stage: Stage) -> Span:
        if not stage.columns:
            return 0, 1
        extent = stage.columns[0].extent
        return 0, extent if stage.limit is None else frame.least(frame.index(stage.limit), extent)

    def _reduce(self, frame: LoopContext, span: Span, stage: Stage, totals: Sequence[Sequence[Array]]) -> None:
        f, first, length = frame.f, stage.columns[0], points(stage.columns)
        whole = self._first_column(frame, stage)
        self._sweep(frame, span, partial(self._clear, stage.reductions, totals))
        rounds = any(x.combiner.name == "add" and x.dtype in dtypes.FLOAT for x in stage.reductions)
        if not rounds or length <= _RUN:
            self._columns(frame, span, stage, whole, totals)
            return
        length = typical(length)
        run = max(1, max(_RUN // 4, math.isqrt(length)) * typical(first.extent) // length)
        sums = [[self.scratch.array(x.dtype, self.tile) for x in reduction.operands] for reduction in stage.reductions]

        def flush(inner: LoopContext) -> None:
            for reduction, total, partial_sum in zip(stage.reductions, totals, sums):
                values = [self._reader(x, array)(inner) for x, array in zip(reduction.operands, partial_sum)]
                self._add(inner, reduction, total, values)

        with f.loop(*whole, run) as loop:
            inner = frame.inside({})
            self._sweep(inner, span, partial(self._clear, stage.reductions, sums))
            self._columns(
                inner, span, stage, (loop.index, frame.least(f.binary("add", loop.index, run), whole[1])), sums
            )
            self._sweep(inner, span, flush)

    def _clear(self, reductions: Sequence[Reduction], totals: Sequence[Sequence[Array]], frame: LoopContext) -> None:
        for reduction, arrays in zip(reductions, totals):
            for x, array, start in zip(reduction.operands, arrays, frame.identity(reduction.combiner, self.lanes)):
                accesses.write(frame.f, x.dtype, self._slot(array, frame), start)

    def _add(self, frame: LoopContext, reduction: Reduction, arrays: Sequence[Array], values: Sequence[Reg]) -> None:
        places = [(x.dtype, self._slot(array, frame)) for x, array in zip(reduction.operands, arrays)]
        state = [accesses.read(frame.f, *place, self.lanes) for place in places]
        for place, value in zip(places, frame.combine(reduction.combiner, state, values)):
            accesses.write(frame.f, *place, value)

    def _columns(
        self,
        frame: LoopContext,
        span: Span,
        stage: Stage,
        first: Span,
        totals: Sequence[Sequence[Array]],
        depth: int = 0,
    ) -> None:
        frame.hoist(stage.roots)
        if depth < len(stage.columns):
            column = stage.columns[depth]
            with frame.f.loop(*((0, column.extent) if depth else first)) as loop:
                self._columns(frame.inside({column: loop.index}), span, stage, first, totals, depth + 1)
            return
        loads = streamed_loads(stage.roots, self.along)

        def point(inner: LoopContext) -> None:
            for load in loads:
                accesses.prefetch_vector(inner, load, self._lookahead(load, stage), 2 if self.crosswise else 1)
            for reduction, arrays in zip(stage.reductions, totals):
                self._add(inner, reduction, arrays, [inner.wide(operand) for operand in reduction.operands])
            accesses.stores(inner, stage.stores)

        def run() -> State:
            self._sweep(frame, span, point, stage)
            return []

        if condition := skipping.condition_of(stage, self.along):
            frame.f.when(frame.value(condition), run)
        else:
            run()

    def _lookahead(self, load: Load, stage: Stage) -> int:
        """How many elements beyond a load lies the one that it will reach a little later."""
        if self.crosswise:
            return (stride(load.index, self.crosswise) or 0) * self.lanes
        ahead = accesses.LOOKAHEAD // load.dtype.itemsize
        step = stride(load.index, stage.columns[-1]) if stage.columns and self.tiles > 1 else None
        return step * -(-ahead // self.tile) if step else ahead

    def _transposing(self, frame: LoopContext, crosswise: Symbol, block: Reg, span: Span) -> None:
        """Turns squares of each transposed load around, in scratch, and then runs the rows of the block."""
        f, lanes = frame.f, self.lanes
        self.origin, stop = span[0], frame.least(f.binary("add", block, lanes), crosswise.extent)
        left = f.splat(f.convert("trunc", f.binary("sub", i64(stop), block), "i32"), lanes)
        active = (
            f.compare("icmp slt", accesses.ramp("i32", lanes), left)
            if not always_divides(lanes, crosswise.extent)
            else None
        )
        kept: dict[Scalar, Callable[[LoopContext], Reg]] = {}
        for load in self.transposed:
            squares = self.scratch.array(load.dtype, lanes * self.tile)
            with f.loop(*span) as loop:
                line = frame.inside({self.along: loop.index}).vectorised(crosswise, block, lanes, active)
                if load.param.bulky:
                    accesses.prefetch(f, accesses.address_of(line, load.param, load.index + 2 * lanes), 2)
                place = squares(frame, f.binary("mul", f.binary("sub", loop.index, i64(span[0])), lanes))
                accesses.write(f, load.dtype, place, line.value(load))
            with f.loop(0, self.tile * lanes, lanes * lanes) as loop:
                _transpose_square(frame, load, squares(frame, loop.index), lanes)
            kept[load] = partial(self._from_squares, load, squares, crosswise, block)
        with f.loop(block, stop) as loop:
            row = frame.inside({crosswise: loop.index})
            row.kept = kept
            self._tile(row, span)

    def _from_squares(self, load: Load, squares: Array, crosswise: Symbol, block: Reg, frame: LoopContext) -> Reg:
        f = frame.f
        square, line = (
            f.binary("sub", frame.loops[self.along], i64(self.origin)),
            f.binary("sub", frame.loops[crosswise], block),
        )
        return accesses.read(
            f, load.dtype, squares(frame, f.binary("mul", f.binary("add", square, line), self.lanes)), self.lanes
        )


def _transpose_square(frame: LoopContext, load: Load, square: Reg, lanes: int) -> None:
    """Zipping the first half of the lines with the second, log2(lanes) times over, transposes a square."""
    f, element, half = frame.f, memory_type(load.dtype), lanes // 2
    type_ = vector(element, lanes)
    places = [f.address(type_, square, line) for line in range(lanes)]
    with f.loop(
        0, lanes.bit_length() - 1, 1, [f.let(type_, f"load {type_}, {place}, align 1") for place in places]
    ) as loop:
        zips = [
            [lane + side * lanes for lane in range(start, start + half) for side in range(2)] for start in (0, half)
        ]
        loop.next = [f.shuffle(a, b, picks) for a, b in zip(loop.values[:half], loop.values[half:]) for picks in zips]
    for place, line in zip(places, loop.values):
        f.do(f"store {line}, {place}, align 1")
