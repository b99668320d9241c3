"""Schedules for kernels with columns: row reductions, column reductions, and both in one pass.

A team of threads shares each row. In a row reduction a team's threads are neighbours; in a column reduction
neighbours belong to different teams, so that both follow memory.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cinn.lowering.cuda.codegen.geometry import Choice, Geometry, ceil_div
from cinn.lowering.cuda.codegen.layout import Nest, choose, nest
from cinn.lowering.cuda.codegen.scope import CodeBlock, Fold
from cinn.lowering.cuda.codegen.sweep import Tiling, counters, declare, is_multiple, packed, sweep
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import (
    Accumulate,
    Apply,
    Const,
    Load,
    Placeholder,
    Reduced,
    Reduction,
    Scalar,
    Stage,
    Store,
    points,
    walk,
)
from cinn.prim.base.dtypes import FLOAT
from cinn.prim.symbolic.algebra import Index, Symbol
from cinn.prim.symbolic.sizes import always_divides

# The most terms that are added one after another. Longer sums nest, to be as accurate as pairwise ones.
_CHAIN = 32
# A kernel that holds this little fits in 80 registers, at which a multiprocessor has room for this many threads.
_LIGHT_WORDS, _LIGHT_SCALARS, _LIGHT_THREADS = 48, 96, 768


def schedule(kernel: Kernel, scope: CodeBlock, choice: Choice) -> Geometry:
    return _Schedule(kernel, scope, choice).write()


class _Schedule:
    def __init__(self, kernel: Kernel, scope: CodeBlock, choice: Choice) -> None:
        self.kernel, self.top, self.writer = kernel, scope, scope.writer
        self.layout = choose(kernel, choice)
        self.teams = self.layout.threads // self.layout.team
        self.persistent = any(isinstance(store, Accumulate) for store in kernel.stores)
        self.row_packs = kernel.row_count // self.layout.row_width
        self.blocks = kernel.parts if self.persistent else ceil_div(self.row_packs, self.teams)
        self.active = None if always_divides(self.teams, self.row_packs) else "active"
        self.sums: dict[Store, tuple[Fold, str]] = {}
        self.held: dict[Nest, dict[Scalar, str]] = defaultdict(dict)

    def write(self) -> Geometry:
        kernel, writer, layout = self.kernel, self.writer, self.layout
        if kernel.along_rows:
            writer.define("team", self.teams, f"thread % {self.teams}")
            writer.define("member", layout.team, f"thread / {self.teams}")
        else:
            writer.define("team", self.teams, f"thread / {layout.team}")
            writer.define("member", layout.team, f"thread % {layout.team}")
        stages = list(zip(kernel.stages, layout.steps, layout.keeps))
        for stage, steps, _ in stages:
            self._start_sums(stage, steps)
        with self._each_row() as row:
            for stage, steps, keep in stages:
                self._hoist(row, stage)
                self._stage(row, stage, steps, keep)
        for stage, steps, _ in stages:
            self._finish_sums(stage, steps)
        kind = "row and column" if self.persistent else "column" if kernel.along_rows else "row"
        unit_rows = 0 if self.persistent else self.teams * layout.row_width
        return Geometry(
            f"{kind} reduction", self.blocks, layout.threads, unit_rows=unit_rows, resident=self._resident()
        )

    def _resident(self) -> int:
        """Unless told that one block at a time will do, the assembler spills a row's registers to make room for more.

        But the blocks of a persistent grid have equal shares, so any that do not fit at first run nearly alone later.
        """
        is_light = self.layout.held_words <= _LIGHT_WORDS and len(self.kernel.scalars) <= _LIGHT_SCALARS
        return max(_LIGHT_THREADS // self.layout.threads, 1) if self.persistent and is_light else 1

    @contextlib.contextmanager
    def _each_row(self) -> Iterator[CodeBlock]:
        writer, count = self.writer, self.row_packs
        loop = f"for (Index base = block * {self.teams}; base < {count}; base += {self.blocks * self.teams})"
        tiers = self._start_tiers()
        with writer.block(loop) if self.persistent else contextlib.nullcontext():
            row = "base + team" if self.persistent else f"block * {self.teams} + team"
            if self.active:  # A team past the end has no points, but goes through the shuffles and barriers.
                writer.line(f"const bool active = {row} < {count};")
                row = f"active ? {row} : {count - 1}"
            writer.define("row", self.kernel.row_count, row)
            yield self.top.child(packed(self.kernel.rows, "row", self.layout.row_width))
            for fold, tier, lower, upper in tiers:
                with writer.when(f"(base / {self.blocks * self.teams} + 1) % {_CHAIN**tier} == 0"):
                    writer.line(fold.into(upper, lower))
                    writer.line(f"{lower} = {fold.identity};")
        for fold, _, lower, upper in reversed(tiers):
            writer.line(fold.into(lower, upper))

    def _start_tiers(self) -> list[tuple[Fold, int, str, str]]:
        """A sum to one number is handed up from variable to variable as the rows go by, so that no chain is long.

        A column sum has no registers to spare for that, and NumPy too adds its rows one after another.
        """
        tiers, trips = [], ceil_div(self.row_packs, self.blocks * self.teams)
        for store in (store for stage in self.kernel.stages if not stage.columns for store in stage.stores):
            if store in self.sums and store.value.dtype in FLOAT:
                (fold, lower), tier = self.sums[store], 1
                while _CHAIN**tier < trips:
                    upper = declare(self.writer, fold.type, "tier", (), fold.identity)
                    tiers.append((fold, tier, lower, upper))
                    lower, tier = upper, tier + 1
        return tiers

    def _hoist(self, row: CodeBlock, stage: Stage) -> None:
        """Computes what is the same for all of a stage's columns."""
        width = self.layout.row_width
        if not stage.columns:
            return
        if width == 1:
            row.compute(stage.roots)
            return
        invariant = dict.fromkeys(row.missing(stage.roots))
        used = {*stage.roots, *(x for s in walk(stage.roots, row.values) if s not in invariant for x in s.operands)}
        keep = [s for s in invariant if s in used and not isinstance(s, Const | Reduction) and not self._listed(s)]
        if keep:
            row.values.update(sweep(row, Tiling({}, self.kernel.row_count, width=width), keep, keep=set(keep)))

    def _listed(self, scalar: Scalar) -> bool:
        return isinstance(scalar, Reduced) and any(scalar.operands[0] in s.reductions for s in self.kernel.stages)

    def _stage(self, row: CodeBlock, stage: Stage, steps: int, keep: frozenset[Scalar]) -> None:
        writer, layout = self.writer, self.layout
        end: Index = points(stage.columns)
        limit = None
        if stage.limit is not None:
            end = row.bound(stage.limit) * points(stage.columns[1:])
            limit = writer.fresh("end")
            writer.line(f"const Index {limit} = minimum<Index>({writer.index(end)}, {points(stage.columns)});")
        tiling = self._tiling(stage, steps, limit, end)
        tiling = replace(tiling, guard=[self.active, *tiling.guard])
        lanes = counters(width=tiling.width)
        for reduction in stage.reductions:
            if location := self.kernel.locations.get(reduction):
                writer.quote(location)
        folds = [row.fold(reduction.combiner) for reduction in stage.reductions]
        totals = [declare(writer, fold.type, "total", lanes, fold.identity) for fold in folds]
        stores = [
            self._in_memory(stage, s) if isinstance(s, Accumulate) else s for s in stage.stores if s not in self.sums
        ]
        sums = [store for store in stage.stores if store in self.sums]

        with self._chunks(stage, steps, limit, folds, totals, lanes) as partials:

            def consume(point: CodeBlock) -> None:
                for reduction, fold, partial in zip(stage.reductions, folds, partials):
                    writer.line(fold.into(partial, fold.state([point.values[x] for x in reduction.operands])))
                for store in sums:
                    fold, total = self.sums[store]
                    writer.line(fold.into(total, point.values[store.value]))

            roots = [*stage.roots, *(store.value for store in stores)]
            held = self.held[nest(stage)]
            held.update(sweep(row, tiling, roots, stores, consume, held, keep))

        for reduction, fold, total in zip(stage.reductions, folds, totals):
            if layout.row_width == 1 and lanes:
                total = declare(writer, fold.type, "total", (), _tree(fold, total, 0, tiling.width))
            if layout.team > 1:
                with writer.loops(counters(width=layout.row_width)):
                    self._combine(fold, total, layout.team, self.teams if self.kernel.along_rows else 1)
            row.values[reduction] = total

    def _tiling(self, stage: Stage, steps: int, limit: str | None = None, end: Index = 0) -> Tiling:
        """With a `limit`, the variable of that name holds the number of points: the lesser of `end` and all."""
        layout, length = self.layout, points(stage.columns)
        width, packs = layout.widths[nest(stage)], layout.packs(stage)
        pack = "first + " * self._loops(stage, steps) + f"step * {layout.team} + " * (steps > 1) + "member"
        whole = always_divides(steps * layout.team, packs)
        exists = f"pack * {width} < {limit}" if limit else None if whole else f"pack < {packs}"
        ragged = not always_divides(width, length) or not is_multiple(end, width)
        return Tiling(
            packed(stage.columns, "pack", width),
            self.kernel.row_count * length,
            steps,
            width * layout.row_width,
            definitions=[("pack", length, pack)],
            guard=[exists],
            lanes=f"minimum<Index>({limit or length} - pack * {width}, {width})" if ragged else None,
        )

    def _loops(self, stage: Stage, steps: int) -> bool:
        return self.layout.packs(stage) > steps * self.layout.team

    @contextlib.contextmanager
    def _chunks(
        self,
        stage: Stage,
        steps: int,
        limit: str | None = None,
        folds: Sequence[Fold] = (),
        totals: Sequence[str] = (),
        lanes: Sequence[Symbol] = (),
    ) -> Iterator[Sequence[str]]:
        """Loops `first` over a stage too long for one sweep. Gives the variables that the sweep combines into."""
        if not self._loops(stage, steps):
            yield totals
            return
        writer, width, packs = self.writer, self.layout.widths[nest(stage)], self.layout.packs(stage)
        spans = [steps * self.layout.team]
        if folds and any(map(_rounds, stage.reductions)):
            while (span := spans[0] * (_CHAIN // steps if len(spans) == 1 else _CHAIN)) < packs:
                spans.insert(0, span)
        exists = f" * {width} < {limit}" if limit else f" < {packs}"

        @contextlib.contextmanager
        def level(depth: int, start: str, totals: Sequence[str]) -> Iterator[Sequence[str]]:
            innermost = depth == len(spans) - 1
            name = "first" if innermost else f"group{depth}"
            inside = f" && {name} - {start} < {spans[depth - 1]}" if depth else ""
            writer.line("#pragma unroll 1")
            with writer.block(f"for (Index {name} = {start}; {name}{exists}{inside}; {name} += {spans[depth]})"):
                if innermost:
                    yield totals
                    return
                partials = [declare(writer, fold.type, "partial", lanes, fold.identity) for fold in folds]
                with level(depth + 1, name, partials) as inner:
                    yield inner
                with writer.loops(lanes):
                    for fold, total, partial in zip(folds, totals, partials):
                        writer.line(fold.into(total, partial))

        writer.reach((packs + spans[0]) * width)
        with level(0, "0", totals) as partials:
            yield partials

    def _combine(self, fold: Fold, total: str, count: int, apart: int) -> None:
        constants = ", ".join(str(int(n)) for n in (count, apart, self.layout.threads))
        self.writer.line(f"{total} = combine_threads<{constants}>({total}, {fold.function});")

    def _part(self, store: Accumulate, value: Scalar) -> Store:
        return Store(store.param, Symbol("block", self.blocks) * store.size + store.index, value)

    def _in_memory(self, stage: Stage, store: Accumulate) -> Store:
        """The store that combines a value into its part's result. One thread makes every access to an element."""
        dtype, depends = store.param.dtype, frozenset((*self.kernel.rows, *stage.columns))
        so_far = Load(dtype, (), depends, store.param, self._part(store, store.value).index, ())
        return self._part(store, Apply(dtype, (so_far, store.value), depends, store.combiner.name))

    def _start_sums(self, stage: Stage, steps: int) -> None:
        sums = [store for store in stage.stores if isinstance(store, Accumulate)]
        if sums and self._loops(stage, steps):
            stores = [self._part(store, store.combiner.identity[0]) for store in sums]
            with self._chunks(stage, steps):
                sweep(self.top, self._tiling(stage, steps), [store.value for store in stores], stores)
            return
        for store in sums:
            fold = self.top.fold(store.combiner)
            over = counters(steps, self.layout.widths[nest(stage)])
            self.sums[store] = fold, declare(self.writer, fold.type, "column", over, fold.identity)

    def _finish_sums(self, stage: Stage, steps: int) -> None:
        sums = [store for store in stage.stores if isinstance(store, Accumulate) and store in self.sums]
        if not sums:
            return
        tiling = self._tiling(stage, steps)
        if self.teams > 1:
            with self.writer.loops(counters(steps, tiling.width)):
                for store in sums:
                    self._combine(*self.sums[store], self.teams, self.layout.team)
            tiling = replace(tiling, guard=["team == 0", *tiling.guard])
        stores = [self._part(store, Placeholder(store.param.dtype, (), frozenset())) for store in sums]
        held = {store.value: self.sums[source][1] for store, source in zip(stores, sums)}
        sweep(self.top, tiling, (), stores, held=held)


def _rounds(reduction: Reduction) -> bool:
    exact = reduction.combiner.name in ("maximum", "minimum")
    return not exact and any(operand.dtype in FLOAT for operand in reduction.operands)


def _tree(fold: Fold, lanes: str, first: int, count: int) -> str:
    if count == 1:
        return lanes.replace("[lane]", f"[{first}]")
    half = count // 2
    return f"{fold.function}({_tree(fold, lanes, first, half)}, {_tree(fold, lanes, first + half, half)})"
