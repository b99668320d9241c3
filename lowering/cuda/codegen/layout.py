"""Decides how the threads of a kernel with columns share its rows, and what they hold in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from cinn.lowering.cuda.codegen.geometry import (
    LOADED_WORDS,
    MULTIPROCESSORS,
    RESIDENT_THREADS,
    THREADS,
    UNROLLED_SCALARS,
    WARP,
    Choice,
    ceil_div,
    power_of_two_above,
)
from cinn.lowering.cuda.codegen.operations import TRANSCENDENTAL
from cinn.lowering.cuda.codegen.sweep import best_width, direct_loads, streams, words
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Accumulate, Apply, Load, Reduced, Scalar, Stage, Store, points, walk
from cinn.prim.symbolic.algebra import Index, Symbol, symbols

# The threads of a row, by its greatest length.
_TEAMS = ((64, 8), (128, 16), (3072, 32), (6144, 64), (16384, 128))
# The registers that may hold a row's data, by the size of the team. A block has 65,536, and needs others to work in.
_HELD_WORDS = {256: 96, 512: 64, 1024: 24}
_USUAL_HELD_WORDS = 64
_HELD_POINTS = 64
_LOOPED_STEPS = 8
_COSTLY = TRANSCENDENTAL | {"div", "quot", "rem"}

Nest: TypeAlias = tuple[tuple[Symbol, ...], Index | None]


def nest(stage: Stage) -> Nest:
    """Stages with equal nests give each thread the same points, so they can share registers."""
    return stage.columns, stage.limit


@dataclass(frozen=True)
class TeamLayout:
    """A team of `team` threads works on one row, or with `row_width` on that many adjacent rows.

    A thread takes `steps` packs of `widths` columns at a time. Where that covers a stage, the stage leaves its `keeps`
    in registers for later ones. `held_words` counts the registers that a thread has data in at once.
    """

    threads: int
    team: int
    row_width: int
    widths: dict[Nest, int]
    steps: tuple[int, ...]
    keeps: tuple[frozenset[Scalar], ...]
    held_words: int = _USUAL_HELD_WORDS

    def packs(self, stage: Stage) -> int:
        return ceil_div(points(stage.columns), self.widths[nest(stage)])


def choose(kernel: Kernel, choice: Choice) -> TeamLayout:
    """Its numbers are plain ints even for symbolic sizes, since they are the lengths of arrays in registers."""
    layout = _choose(kernel, choice)
    return replace(layout, steps=tuple(map(int, layout.steps)))


def _choose(kernel: Kernel, choice: Choice) -> TeamLayout:
    outline = _across_rows(kernel) if kernel.along_rows else _across_columns(kernel)
    teams = [outline.team]
    while not kernel.along_rows and teams[-1] < 1024:
        teams.append(2 * teams[-1])
    accumulates = any(isinstance(store, Accumulate) for store in kernel.stores)

    def is_loaded(scalar: Scalar, size: int) -> bool:
        return isinstance(scalar, Load) and streams(scalar, size)

    def is_costly(scalar: Scalar, size: int) -> bool:
        return (
            is_loaded(scalar, size)
            or isinstance(scalar, Reduced)
            or (isinstance(scalar, Apply) and scalar.op in _COSTLY)
        )

    layout = None
    for worth_keeping in (is_costly, is_loaded):
        keeps, live = _lifetimes(kernel, worth_keeping)
        if layout is None and (any(keeps) or accumulates):
            layout = next(filter(None, (_held(kernel, outline, team, keeps, live) for team in teams)), None)
    if layout is None:
        # Sums too long for registers stay in the part's own memory, so a block must have a single team.
        team = THREADS if accumulates else teams[-1] if any(keeps) and _is_long(kernel) else outline.team
        layout = _looped(kernel, replace(outline, team=team))
    if kernel.along_rows:
        return layout
    return replace(layout, threads=max(layout.team, (not accumulates and choice.threads) or 128))


def _is_long(kernel: Kernel) -> bool:
    """Whether its rows are so long that they stay in the L2 cache only if few are in progress, with large teams."""
    return max(points(stage.columns) for stage in kernel.stages) > _TEAMS[-1][0]


def _across_columns(kernel: Kernel) -> TeamLayout:
    accesses: dict[Nest, list[Load | Store]] = defaultdict(list)
    for stage in kernel.stages:
        accesses[nest(stage)] += [*_loads(kernel, stage), *stage.stores]
    widths = {key: best_width(items, key[0], kernel.row_count * points(key[0])) for key, items in accesses.items()}
    length = max(points(columns) for columns, _ in widths)
    packs = max(ceil_div(points(columns), width) for (columns, _), width in widths.items())
    team = min(next((team for longest, team in _TEAMS if length <= longest), 256), power_of_two_above(packs))
    while team < 1024 and kernel.row_count * team < RESIDENT_THREADS // 2 and packs >= 8 * team:
        team *= 2
    return TeamLayout(THREADS, team, 1, widths, (), ())


def _across_rows(kernel: Kernel) -> TeamLayout:
    rows, length = kernel.row_count, max(points(stage.columns) for stage in kernel.stages)
    longest = [stage for stage in kernel.stages if points(stage.columns) == length]
    limited = symbols(*(stage.limit for stage in kernel.stages if stage.limit is not None))

    def allowed(width: int) -> bool:  # All the rows of a pack exist, and they share one limit.
        aligned = kernel.rows[-1].extent % width == 0 and kernel.rows[-1] not in limited
        return aligned or (rows % width == 0 and not limited)

    accesses: list[Load | Store] = [load for stage in longest for load in _loads(kernel, stage)]
    accesses += [store for stage in longest for store in stage.stores]
    width = best_width(accesses, kernel.rows, rows * length, allowed)
    packs = rows // width
    team = THREADS // min(WARP, power_of_two_above(packs))
    while team < 32 and packs * team < MULTIPROCESSORS * THREADS:
        team *= 2
    while team > 1 and (length < 4 * team or packs * team >= 2 * RESIDENT_THREADS):
        team //= 2
    return TeamLayout(THREADS, team, width, {nest(stage): 1 for stage in kernel.stages}, (), ())


def _varying(kernel: Kernel, stage: Stage, known: Sequence[Scalar] = ()) -> list[Scalar]:
    """The scalars that a stage computes anew at each of its points."""
    listed = {reduction for other in kernel.stages for reduction in other.reductions}
    rows, bound = set(kernel.rows), {*kernel.rows, *stage.columns}
    return [s for s in walk(stage.roots, listed.union(known)) if s.depends <= bound and not s.depends <= rows]


def _loads(kernel: Kernel, stage: Stage) -> list[Load]:
    return direct_loads(_varying(kernel, stage))


def _lifetimes(
    kernel: Kernel, worth_keeping: Callable[[Scalar, int], bool]
) -> tuple[list[set[Scalar]], list[list[tuple[Stage, Scalar]]]]:
    """For each stage, what it keeps for later ones, and what takes a register for each point while it runs."""
    keeps: list[set[Scalar]] = [set() for _ in kernel.stages]
    live: list[dict[tuple[Nest, Scalar], Stage]] = [{} for _ in kernel.stages]
    made: dict[Nest, dict[Scalar, int]] = defaultdict(dict)
    for number, stage in enumerate(kernel.stages):
        size, earlier = kernel.row_count * points(stage.columns), made[nest(stage)]
        scalars = _varying(kernel, stage, list(earlier))
        for scalar in earlier.keys() & {*stage.roots, *(x for s in walk(stage.roots, earlier) for x in s.operands)}:
            keeps[earlier[scalar]].add(scalar)
            for during in range(earlier[scalar], number + 1):
                live[during][nest(stage), scalar] = stage
        live[number].update({(nest(stage), load): stage for load in direct_loads(scalars) if streams(load, size)})
        earlier.update({scalar: number for scalar in scalars if worth_keeping(scalar, size)})
    sums = [(stage, s.value) for stage in kernel.stages for s in stage.stores if isinstance(s, Accumulate)]
    return keeps, [[*((stage, scalar) for (_, scalar), stage in items.items()), *sums] for items in live]


def _held(
    kernel: Kernel, outline: TeamLayout, team: int, keeps: list[set[Scalar]], live: list[list[tuple[Stage, Scalar]]]
) -> TeamLayout | None:
    """The layout in which a team covers each stage at once, if its registers suffice."""

    def held_points(stage: Stage) -> int:
        return ceil_div(outline.packs(stage), team) * outline.widths[nest(stage)] * outline.row_width

    def weight(scalar: Scalar) -> int:  # 64-bit arithmetic also needs more registers to work in.
        return 3 if scalar.dtype.itemsize == 8 else 1

    peak = max(sum(held_points(stage) * weight(scalar) for stage, scalar in items) for items in live)
    most_points = min(_HELD_POINTS, max(2 * UNROLLED_SCALARS // len(kernel.scalars), 8))
    if peak > _HELD_WORDS.get(team, _USUAL_HELD_WORDS) or max(map(held_points, kernel.stages)) > most_points:
        return None
    steps = tuple(ceil_div(outline.packs(stage), team) for stage in kernel.stages)
    return replace(outline, team=team, steps=steps, keeps=tuple(map(frozenset, keeps)), held_words=peak)


def _looped(kernel: Kernel, outline: TeamLayout) -> TeamLayout:
    """The layout in which each stage loops over its columns, and reads again what it needs."""
    steps = []
    for stage in kernel.stages:
        size, width = kernel.row_count * points(stage.columns), outline.widths[nest(stage)] * outline.row_width
        loaded = words((load for load in _loads(kernel, stage) if streams(load, size)), width)
        loaded += words((store.value for store in stage.stores if isinstance(store, Accumulate)), width)
        room = LOADED_WORDS // (2 if outline.team > 512 else 1) // max(loaded, 2 * width)
        room = min(room, UNROLLED_SCALARS // (width * len(kernel.scalars)))
        steps.append(max(1, min(room, _LOOPED_STEPS, ceil_div(outline.packs(stage), outline.team))))
    return replace(outline, steps=tuple(steps), keeps=(frozenset(),) * len(steps))
