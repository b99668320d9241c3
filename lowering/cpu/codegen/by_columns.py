"""The schedule that takes one row at a time, with vectors along each stage's last column."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from cinn.lowering.cpu.codegen import accesses, arithmetic
from cinn.lowering.cpu.codegen.arithmetic import memory_type
from cinn.lowering.cpu.codegen.frame import LoopContext, State
from cinn.lowering.cpu.codegen.sweep import Scratch, lanes_for, needs_whole_vectors, streamed_loads, sweep, work
from cinn.lowering.cpu.llvm.emit import Reg
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Accumulate, Apply, Load, Reduction, Scalar, Stage, points, walk
from cinn.prim.base import dtypes
from cinn.prim.symbolic.algebra import Symbol, flatten, stride
from cinn.prim.symbolic.sizes import always_divides, exactly_divided

_RUN = 64  # The most vectors that one running sum takes in before it is added to a sum of such sums.
_WORTH_KEEPING = 4  # Instructions that a value must cost before later stages read it back.


class ByColumns:
    """A unit is a row, or in a kernel that accumulates across rows one part of them."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.scratch = kernel, Scratch()
        self.accumulators = [store for store in kernel.stores if isinstance(store, Accumulate)]
        self.units = kernel.parts if self.accumulators else kernel.row_count
        self.rows_per_unit = exactly_divided(kernel.row_count, self.units)
        self.lanes = [lanes_for(kernel, stage.columns[-1].extent) if stage.columns else 1 for stage in kernel.stages]
        self.saved: list[dict[Scalar, Callable[[LoopContext], Reg]]] = [{} for _ in kernel.stages]
        self.kept: list[dict[Scalar, Callable[[LoopContext], Reg]]] = [{} for _ in kernel.stages]
        self._choose_kept()

    def _choose_kept(self) -> None:
        """Finds the costly values that a stage shares with a later one, and gives each a row of scratch."""
        computed_by: dict[Scalar, int] = {}
        for number, stage in enumerate(self.kernel.stages):
            if not stage.columns:
                continue
            along, stack, seen = stage.columns[-1], list(stage.roots), set()
            outside = self._outside(along)
            while stack:
                scalar = stack.pop()
                if scalar in seen or along not in scalar.depends:
                    continue
                seen.add(scalar)
                source = computed_by.get(scalar)
                if source is not None and _is_costly(scalar, along, outside):
                    if scalar not in self.saved[source]:
                        self.saved[source][scalar] = self._place(scalar, stage, self.lanes[number])
                    self.kept[number][scalar] = partial(_read_back, scalar, self.saved[source][scalar])
                elif not isinstance(scalar, Reduction):
                    stack += scalar.operands
                    if isinstance(scalar, Apply | Load):
                        computed_by.setdefault(scalar, number)

    def _outside(self, along: Symbol) -> set[Scalar]:
        return {scalar for scalar in self.kernel.scalars if along not in scalar.depends}

    def _place(self, scalar: Scalar, stage: Stage, lanes: int) -> Callable[[LoopContext], Reg]:
        shape = [symbol.extent for symbol in stage.columns]
        shape[-1] += -shape[-1] % lanes
        address, position = self.scratch.array(scalar.dtype, math.prod(shape)), flatten(stage.columns, shape)
        return lambda frame: address(frame, frame.index(position))

    def write(self, frame: LoopContext, first: Reg, last: Reg) -> None:
        f, kernel = frame.f, self.kernel
        if not self.accumulators:
            self._rows(frame, first, last)
            return
        with f.loop(first, last) as parts:
            inner = frame.inside({})
            inner.pointers = pointers = list(frame.pointers)
            for store in self.accumulators:
                dtype, number = store.param.dtype, store.param.number
                pointers[number] = f.address(
                    memory_type(dtype), pointers[number], f.binary("mul", parts.index, store.size)
                )
                self._clear(inner, store)
            start, stop = (
                f.binary("udiv", f.binary("mul", part, kernel.row_count), kernel.parts)
                for part in (parts.index, f.binary("add", parts.index, 1))
            )
            self._rows(inner, start, stop)

    def _clear(self, frame: LoopContext, store: Accumulate) -> None:
        element, lanes = Symbol("element", store.size), lanes_for(self.kernel, store.size)

        def body(inner: LoopContext, _: State) -> State:
            address = accesses.address_of(inner, store.param, element)
            accesses.write(frame.f, store.param.dtype, address, inner.identity(store.combiner, lanes)[0], inner.active)
            return []

        sweep(frame, element, (0, store.size), lanes, body, ragged=not always_divides(lanes, store.size))

    def _rows(self, frame: LoopContext, first: Reg, last: Reg) -> None:
        with frame.f.loop(first, last) as loop:
            row = frame.inside(frame.unflatten(loop.index, self.kernel.rows))
            for number in range(len(self.kernel.stages)):
                self._stage(row, number)

    def _stage(self, row: LoopContext, number: int) -> None:
        stage, lanes = self.kernel.stages[number], self.lanes[number]
        if not stage.columns:
            accesses.stores(row, stage.stores)
            return
        row.kept = self.kept[number]
        row.hoist(stage.roots)
        stop = (
            stage.columns[0].extent
            if stage.limit is None
            else row.least(row.index(stage.limit), stage.columns[0].extent)
        )
        start = [x for reduction in stage.reductions for x in row.identity(reduction.combiner, lanes)]
        state = _Columns(self, number, start).run(row, 0, stop, start)
        row.kept = {}
        for reduction, own in zip(stage.reductions, _shares(stage.reductions, state)):
            row.results[reduction] = row.across_lanes(reduction.combiner, own)

    def prefetches(self, number: int) -> list[tuple[Load, int, int]]:
        """What a stage asks for ahead of time: a load, how many elements beyond it, and for which cache."""
        kernel, columns = self.kernel, self.kernel.stages[number].columns
        alike = {n: stage.roots for n, stage in enumerate(kernel.stages) if stage.columns == columns}
        loads = streamed_loads([root for roots in alike.values() for root in roots], columns[-1])
        row_bytes = points(columns) * sum(load.dtype.itemsize for load in loads)
        if len(alike) == 1 or not kernel.rows or row_bytes > max(HOST.l2_bytes // 4, HOST.fast_cache_bytes // 32):
            earlier = set(walk(root for n, roots in alike.items() if n < number for root in roots))
            new = set(walk(alike[number], earlier))
            return [(load, accesses.LOOKAHEAD // load.dtype.itemsize, 1) for load in loads if load in new]
        # While a row is worked on in cache, memory would be idle. So the next row is fetched meanwhile, each array
        # by the stage that has most time to spare.
        spare = {n: work(roots, {*self.kept[n], *self._outside(columns[-1])}) + 1.0 for n, roots in alike.items()}
        chosen = []
        for load in loads:
            taker = max(spare, key=spare.__getitem__)
            spare[taker] /= 2
            if taker == number and (step := stride(load.index, kernel.rows[-1])):
                chosen.append((load, step, 2))
        return chosen


class _Columns:
    """The loops of one stage. Long sums are taken in runs, as sums of sums, to keep the rounding error small."""

    def __init__(self, schedule: ByColumns, number: int, start: State) -> None:
        self.stage, self.lanes, self.start = schedule.kernel.stages[number], schedule.lanes[number], start
        self.saved, self.prefetches = schedule.saved[number], schedule.prefetches(number)
        self.rounds = any(x.combiner.name == "add" and x.dtype in dtypes.FLOAT for x in self.stage.reductions)

    def run(self, frame: LoopContext, depth: int, stop: Reg | int, state: State) -> State:
        columns = self.stage.columns
        step = self.lanes if depth == len(columns) - 1 else 1
        steps, runs = -(-columns[depth].extent // step), list[int]()
        while self.rounds and steps > _RUN * _RUN ** len(runs):
            runs.insert(0, step * _RUN * _RUN ** len(runs))
        return self._runs(frame, depth, (0, stop), runs, state)

    def _runs(
        self, frame: LoopContext, depth: int, span: tuple[Reg | int, Reg | int], runs: list[int], state: State
    ) -> State:
        f, stage, column = frame.f, self.stage, self.stage.columns[depth]
        innermost = depth == len(stage.columns) - 1
        if innermost and not runs:
            ragged = not always_divides(self.lanes, column.extent) or (depth == 0 and stage.limit is not None)
            split = needs_whole_vectors(stage, column)
            return sweep(frame, column, span, self.lanes, self._point, state, ragged=ragged, split=split)
        apart = bool(runs) or (self.rounds and points(stage.columns[depth:]) > _RUN * self.lanes)
        with f.loop(*span, runs[0] if runs else 1, state) as loop:
            given = self.start if apart else loop.values
            if runs:
                end = frame.least(f.binary("add", loop.index, runs[0]), span[1])
                loop.next = self._runs(frame.inside({}), depth, (loop.index, end), runs[1:], given)
            else:
                inner = frame.inside({column: loop.index})
                inner.hoist(stage.roots)
                loop.next = self.run(inner, depth + 1, stage.columns[depth + 1].extent, given)
            if apart:
                loop.next = self._combined(frame, loop.values, loop.next)
        return loop.values

    def _combined(self, frame: LoopContext, left: Sequence[Reg], right: Sequence[Reg]) -> State:
        reductions = self.stage.reductions
        each = zip(reductions, _shares(reductions, left), _shares(reductions, right))
        return [x for reduction, a, b in each for x in frame.combine(reduction.combiner, a, b)]

    def _updated(self, frame: LoopContext, state: State, values: State) -> State:
        """A search for the best element passes over the vectors that are worse in every lane, as most are."""
        f, reductions = frame.f, self.stage.reductions
        if len(reductions) != 1 or len(state) != 2 or self.lanes == 1:
            return self._combined(frame, state, values)
        pair, dtype = [state[0], values[0]], reductions[0].operands[0].dtype
        pair = pair if reductions[0].combiner.name == "argminimum" else pair[::-1]
        are_worse = f.convert("bitcast", arithmetic.apply(f, "lt", pair, [dtype] * 2, dtypes.bool_), f"i{self.lanes}")
        return f.when(f.compare("icmp ne", are_worse, -1), lambda: self._combined(frame, state, values), state)

    def _point(self, frame: LoopContext, state: State) -> State:
        f = frame.f
        for load, distance, level in self.prefetches:
            accesses.prefetch_vector(frame, load, distance, level)
        values = [frame.wide(operand) for reduction in self.stage.reductions for operand in reduction.operands]
        for scalar, place in self.saved.items():
            accesses.write(f, scalar.dtype, place(frame), frame.wide(scalar))
        accesses.stores(frame, self.stage.stores)
        combined = self._updated(frame, state, values)
        return [f.select(frame.active, new, old) for new, old in zip(combined, state)] if frame.active else combined


def _is_costly(scalar: Scalar, along: Symbol, outside: set[Scalar]) -> bool:
    scattered = isinstance(scalar, Load) and stride(scalar.index, along) not in (0, 1)
    return scattered or work([scalar], outside) > _WORTH_KEEPING


def _read_back(scalar: Scalar, place: Callable[[LoopContext], Reg], frame: LoopContext) -> Reg:
    return accesses.read(frame.f, scalar.dtype, place(frame), frame.lanes)


def _shares(reductions: Sequence[Reduction], state: Sequence[Reg]) -> list[State]:
    """Cuts the state of all reductions into that of each."""
    rest = iter(state)
    return [[next(rest) for _ in reduction.operands] for reduction in reductions]
