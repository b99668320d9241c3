"""One thread's pass over its share of some points: a few steps, each on a pack of adjacent lanes.

All loads from large arrays are issued before any arithmetic, so that many are in flight at once.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cinn.lowering.cuda.codegen.operations import memory_type, value_type
from cinn.lowering.cuda.codegen.scope import CodeBlock, from_memory
from cinn.lowering.cuda.codegen.writer import Writer
from cinn.lowering.ir.nodes import Load, Scalar, Scatter, Store, points
from cinn.prim.symbolic.algebra import Expr, Index, Symbol, stride, substitute, symbols, unflatten

VECTOR_BYTES = 16
# What one step may load, in 32-bit registers. Past it, narrower packs are better than spills.
_STEP_WORDS = 96


class PackAccess(enum.Enum):
    """How the lanes of a pack meet memory."""

    UNIFORM = enum.auto()
    VECTOR = enum.auto()
    PER_LANE = enum.auto()


@dataclass(frozen=True)
class Tiling:
    """Which points a thread visits. `bindings` gives them in terms of `step`, `lane` and the C variables around.

    At each step, `definitions` (name, extent and value) come first, and then `guard` says whether the pack exists.
    `lanes`, where a pack may be partial, says how many of its lanes do. `size` counts the points of all threads.
    """

    bindings: Mapping[Symbol, Index]
    size: int
    steps: int = 1
    width: int = 1
    definitions: Sequence[tuple[str, int, str]] = ()
    guard: Sequence[str | None] = ()
    lanes: str | None = None

    @contextlib.contextmanager
    def each_step(self, writer: Writer) -> Iterator[None]:
        with writer.loops([Symbol("step", self.steps)]) if self.steps > 1 else writer.block():
            for definition in self.definitions:
                writer.define(*definition)
            with writer.when(*self.guard):
                if self.lanes:
                    writer.line(f"const int lanes = {self.lanes};")
                yield

    @contextlib.contextmanager
    def each_lane(self, writer: Writer) -> Iterator[None]:
        with writer.loops(counters(width=self.width)), writer.when(self.lanes and "lane < lanes"):
            yield


def counters(steps: int = 1, width: int = 1) -> list[Symbol]:
    return [Symbol(name, extent) for name, extent in (("step", steps), ("lane", width)) if extent > 1]


def declare(writer: Writer, c_type: str, prefix: str, over: Sequence[Symbol], value: str | None = None) -> str:
    """Declares one variable for each value of the counters, and gives the expression for the current one."""
    name = writer.fresh(prefix)
    if value is not None and not over:
        writer.line(f"{c_type} {name} = {value};")
        return name
    writer.line(f"{c_type} {name}{''.join(f'[{int(counter.extent)}]' for counter in over)};")
    if value is not None:
        writer.line(f"fill({name}, {value});")
    return name + "".join(f"[{counter}]" for counter in over)


def packed(loops: Sequence[Symbol], pack: str, width: int) -> dict[Symbol, Index]:
    """The loop variables at the current lane of a pack, where packs number the points in order."""
    count = -(-points(loops) // width)
    position = (Symbol(pack, count) * width if count > 1 else 0) + sum(counters(width=width))
    return dict(zip(loops, unflatten(position, [loop.extent for loop in loops])))


def streams(load: Load, size: int) -> bool:
    """Whether a load, in a nest of `size` points, moves through memory rather than over a small, cached array."""
    return 8 * points(load.depends) > size


def words(scalars: Iterable[Scalar], width: int) -> int:
    """The registers that a pack of each scalar takes."""
    return sum(-(-scalar.dtype.itemsize * width // 4) for scalar in scalars)


def direct_loads(scalars: Iterable[Scalar]) -> list[Load]:
    return [scalar for scalar in scalars if isinstance(scalar, Load) and not scalar.operands]


def best_width(
    accesses: Sequence[Load | Store], loops: Sequence[Symbol], size: int, allowed: Callable[[int], bool] = bool
) -> int:
    """The number of lanes along `loops` that needs the fewest requests to memory."""
    large = [a for a in accesses if isinstance(a, Store) or streams(a, size)]
    if not loops or not large:
        return 1
    in_order = {id(a) for a in large if stride(a.index, loops[-1]) in (1, -1)}

    def requests(width: int) -> float:
        bindings = packed(loops, "pack", width)
        # Lane by lane, each request for adjacent elements wastes most of every sector.
        return sum(
            (width if id(a) in in_order else 1) if access(a, bindings, width) is PackAccess.PER_LANE else 1 / width
            for a in accesses
        )

    widest = VECTOR_BYTES // max(a.param.dtype.itemsize for a in large)
    loads = [a for a in large if isinstance(a, Load)]
    widths = [n for n in (2, 4, 8, 16) if n <= min(widest, points(loops)) and words(loads, n) <= _STEP_WORDS]
    return min([1, *filter(allowed, widths)], key=requests)


def access(item: Load | Store, bindings: Mapping[Symbol, Index], width: int) -> PackAccess:
    lane = Symbol("lane", width)
    if width == 1 or isinstance(item, Scatter):
        return PackAccess.PER_LANE
    for position, extent in item.mask if isinstance(item, Load) else ():
        position = substitute(position, bindings)
        if lane in symbols(position) and not (_starts_a_pack(position, lane) and extent % width == 0):
            return PackAccess.PER_LANE
    index = substitute(item.index, bindings)
    if lane not in symbols(index) and isinstance(item, Load):
        return PackAccess.UNIFORM
    fits = width * item.param.dtype.itemsize <= VECTOR_BYTES
    return PackAccess.VECTOR if fits and _starts_a_pack(index, lane) else PackAccess.PER_LANE


def is_multiple(index: Index, factor: int) -> bool:
    if not isinstance(index, Expr):
        return index % factor == 0
    return index.constant % factor == 0 and all(n % factor == 0 for _, n in index.terms)


def _starts_a_pack(index: Index, lane: Symbol) -> bool:
    return stride(index, lane) == 1 and is_multiple(index - lane, lane.extent)


def sweep(
    outer: CodeBlock,
    tiling: Tiling,
    roots: Sequence[Scalar],
    stores: Sequence[Store] = (),
    consume: Callable[[CodeBlock], None] | None = None,
    held: Mapping[Scalar, str] | None = None,
    keep: Collection[Scalar] = (),
) -> dict[Scalar, str]:
    """Computes `roots` at each point, makes the `stores`, and lets `consume` add statements of its own.

    Gives the variables that hold the scalars in `keep`. A later sweep with the same tiling takes those as `held`.
    """
    writer, width = outer.writer, tiling.width
    scope = outer.child(tiling.bindings)
    scope.values.update(held or {})
    first_lane = outer.child({})
    first_lane.bindings = {loop: substitute(at, {Symbol("lane", width): 0}) for loop, at in scope.bindings.items()}
    count = ", lanes" if tiling.lanes else ""
    needed = scope.missing(roots)
    kinds = {load: access(load, scope.bindings, width) for load in direct_loads(needed)}

    def allocate(load: Load, steps: int) -> str:
        if kinds[load] is PackAccess.VECTOR:
            name = declare(writer, f"Pack<{memory_type(load.dtype)}, {width}>", "x", counters(steps))
            scope.values[load] = from_memory(f"{name}.at[lane]", load.dtype)
        else:
            lanes = width if kinds[load] is PackAccess.PER_LANE else 1
            name = scope.values[load] = declare(writer, value_type(load.dtype), "x", counters(steps, lanes))
        return name

    def fetch(load: Load, name: str) -> None:
        if kinds[load] is PackAccess.VECTOR:
            value = f"load<{width}>(&{first_lane.element(load.param, load.index)}{count})"
            if condition := first_lane.condition(load.mask):
                value = f"{condition} ? {value} : Pack<{memory_type(load.dtype)}, {width}>{{}}"
            writer.line(f"{name} = {value};")
        elif kinds[load] is PackAccess.UNIFORM:
            writer.line(f"{name} = {first_lane.read(load)};")
        else:
            with tiling.each_lane(writer):
                writer.line(f"{name} = {scope.read(load)};")

    ahead = [load for load in kinds if load in keep or (tiling.steps > 1 and streams(load, tiling.size))]
    names = {load: allocate(load, tiling.steps) for load in ahead}
    if ahead:
        with tiling.each_step(writer):
            for load, name in names.items():
                fetch(load, name)
    kept: dict[Scalar, str] = {load: scope.values[load] for load in ahead if load in keep}
    computed = [scalar for scalar in needed if scalar in keep and scalar not in kept]
    kept.update({s: declare(writer, value_type(s.dtype), "kept", counters(tiling.steps, width)) for s in computed})
    if not (computed or stores or consume):
        return kept

    with tiling.each_step(writer):
        for load, kind in kinds.items():
            if load not in names and kind is not PackAccess.PER_LANE:
                fetch(load, allocate(load, 1))
        packs = [
            declare(writer, f"Pack<{memory_type(store.param.dtype)}, {width}>", "y", ())
            if access(store, scope.bindings, width) is PackAccess.VECTOR
            else None
            for store in stores
        ]
        with tiling.each_lane(writer):
            scope.compute(roots)
            for scalar in computed:
                writer.line(f"{kept[scalar]} = {scope.values[scalar]};")
            if consume:
                consume(scope)
            for store, pack in zip(stores, packs):
                if pack:
                    writer.line(f"{pack}.at[lane] = {scope.values[store.value]};")
                else:
                    scope.write(store)
        for store, pack in zip(stores, packs):
            if pack:
                writer.line(f"store(&{first_lane.element(store.param, store.index)}, {pack}{count});")
    return kept
