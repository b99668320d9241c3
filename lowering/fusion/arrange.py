"""Gives a planned kernel its final loops: ordered by memory, merged where possible, split, and unrolled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from cinn.lowering.fusion.costs import operation_cost
from cinn.lowering.fusion.loops import Loops, nested
from cinn.lowering.fusion.nests import Nest
from cinn.lowering.fusion.prepare import SHORT, is_short
from cinn.lowering.fusion.terms import Chosen, Computed, Gathered, Loaded, Looped, Use, operands
from cinn.lowering.ir.nodes import Range, points
from cinn.lowering.ir.program import Buffer
from cinn.lowering.ir.scalars import verdict
from cinn.lowering.ir.target import Budget
from cinn.prim.core.ir import Value
from cinn.prim.ops.literals import IOTA
from cinn.prim.ops.reductions import kept_axes
from cinn.prim.symbolic.algebra import Index, Symbol, flatten, linear, stride, substitute, symbols, unflatten
from cinn.prim.symbolic.sizes import is_certainly, typical

_MAX_UNROLLING = 16
_LANES = 16


class Access(NamedTuple):
    buffer: Buffer
    written: bool
    position: Index


@dataclass
class Space:
    """The columns of a stage: the plan's loops, and the kernel's loops that stand for them."""

    planned: frozenset[Symbol]
    columns: list[Symbol]
    limit: Index | None = None


@dataclass
class Arrangement:
    """`renaming` takes the plan's loops to the kernel's, which include the `unrolled`."""

    planned_rows: frozenset[Symbol]
    accesses: list[Access]
    rows: list[Symbol] = field(default_factory=list)
    spaces: list[Space] = field(default_factory=list)
    serial: list[Space] = field(default_factory=list)
    unrolled: list[Symbol] = field(default_factory=list)
    renaming: dict[Symbol, Index] = field(default_factory=dict)
    part: Index = 0  # Which part of a split reduction a row belongs to.
    parts: int = 1  # How many parts the rows are dealt out to, for accumulating across them.
    along_rows: bool = True


def load_mask(index: Sequence[Index], shape: Sequence[int]) -> list[Range]:
    """The ranges that keep a load inside its array. They can fail only under a choice that discards the value."""
    return [range_ for range_ in map(Range, index, shape) if not verdict(range_)]


def gather_position(use: Use, term: Gathered) -> Index:
    """The part of a gather's position that its indices do not decide."""
    assert use.value.node is not None
    strides = term.source.strides
    rest = [strides[axis] for axis in kept_axes(len(strides), use.value.node.params["axes"])]
    return linear(zip(use.index[term.indices[0].value.ndim :], rest)) + term.source.offset


def _uses(nest: Nest) -> Iterator[Use]:
    stack = [use for sink in nest.sinks for use in sink.uses][::-1]
    seen = set(stack)
    while stack:
        use = stack.pop()
        yield use
        fresh = [operand for operand in dict.fromkeys(operands(use.term)) if operand not in seen]
        seen.update(fresh)
        stack += reversed(fresh)


class _Survey:
    """The indices that a kernel computes."""

    def __init__(self, nest: Nest, loops: Loops, buffers: Mapping[Value, Buffer]) -> None:
        self.accesses = [Access(sink.buffer, True, loops.resolve(sink.position)) for sink in nest.sinks]
        self.choices: list[Index] = []
        self.others: list[Index] = []
        self.costly: list[frozenset[Symbol]] = []
        self.reductions: dict[Index, None] = {}
        for use in _uses(nest):
            term, node = use.term, use.value.node
            if isinstance(term, Loaded | Gathered):
                use.index = tuple(map(loops.resolve, use.index))
                self.others += [range_.position for range_ in load_mask(use.index, use.value.shape)]
            if isinstance(term, Loaded):
                self.accesses.append(Access(buffers[use.value], False, flatten(use.index, use.value.shape)))
            elif isinstance(term, Gathered):
                self.accesses.append(Access(buffers[term.source.root], False, gather_position(use, term)))
            elif isinstance(term, Chosen):
                self.choices += [loops.resolve(range_.position) for ranges, _ in term.cases for range_ in ranges]
            elif isinstance(term, Looped):
                self.reductions[loops.resolve(term.over)] = None
            elif isinstance(term, Computed) and node:
                if node.primitive is IOTA:
                    self.others.append(loops.resolve(use.index[node.params["axis"]]))
                elif operation_cost(node.primitive.name) > 1:
                    self.costly.append(symbols(*map(loops.resolve, use.index)))
        self.positions = list(dict.fromkeys(access.position for access in self.accesses))
        self.indices = list(dict.fromkeys((*self.positions, *self.choices, *self.others)))


def arrange(nest: Nest, loops: Loops, buffers: Mapping[Value, Buffer], budget: Budget) -> Arrangement:
    survey = _Survey(nest, loops, buffers)
    split = None
    if nest.rows is not None:
        rows, spaces = loops.order(nest.rows), [loops.order(space) for space in nest.spaces]
    elif nest.loose:
        rows, spaces, split = loops.order(nest.loose[0].kept), [loops.order(nest.loose[0].over)], nest.loose[0].parts
    else:
        rows, spaces = loops.order(nest.whole), []
    result = Arrangement(frozenset(rows), survey.accesses)
    accumulating = [loose for loose in nest.loose if not result.planned_rows.isdisjoint(loops.order(loose.over))]
    result.parts = max((loose.parts or 1 for loose in accumulating), default=1)

    known = result.planned_rows.union(*spaces)
    serial = [order for order in map(loops.order, survey.reductions) if known.isdisjoint(order)]
    merged_rows = _merge(rows, survey, result.renaming)
    merged = [_merge(space, survey, result.renaming) for space in (*spaces, *serial)]
    if not accumulating:
        result.unrolled = _short_loops(merged_rows, merged[: len(spaces)], survey, result.renaming, nest, budget)
    result.rows = [symbol for symbol in merged_rows if symbol not in result.unrolled]
    for planned, columns in zip((*spaces, *serial), merged):
        space = Space(frozenset(planned), [symbol for symbol in columns if symbol not in result.unrolled])
        (result.spaces if len(result.spaces) < len(spaces) else result.serial).append(space)
    if result.spaces:
        result.along_rows = not accumulating and _runs_along_rows(result, survey)
    if split:
        _split(result, split)
    _name(result)
    return result


def _merge(planned: list[Symbol], survey: _Survey, renaming: dict[Symbol, Index]) -> list[Symbol]:
    """Orders loops as the widest access does, and merges neighbours that every index walks as one."""
    for position in survey.positions:
        steps = {symbol: abs(stride(position, symbol) or 0) for symbol in planned}
        if all(steps.values()):
            planned = sorted(planned, key=steps.__getitem__, reverse=True)
            break
    runs: list[list[Symbol]] = []
    for symbol in planned:
        if runs and all(_continues(index, runs[-1][-1], symbol) for index in survey.indices):
            runs[-1].append(symbol)
        else:
            runs.append([symbol])
    merged = [Symbol(f"{run[-1].name}m", points(run)) for run in runs]
    for run, symbol in zip(runs, merged):
        renaming.update(dict.fromkeys(run, 0))
        renaming[run[-1]] = symbol
    return merged


def _continues(index: Index, outer: Symbol, inner: Symbol) -> bool:
    step = stride(index, inner)
    return step is not None and stride(index, outer) == step * inner.extent


def _short_loops(
    rows: list[Symbol],
    spaces: list[list[Symbol]],
    survey: _Survey,
    renaming: dict[Symbol, Index],
    nest: Nest,
    budget: Budget,
) -> list[Symbol]:
    """The short loops that would waste vector lanes, decide a choice, or repeat costly work."""
    every = [*rows, *(symbol for space in spaces for symbol in space)]
    long = {symbol for symbol in every if not is_short(symbol.extent, SHORT if spaces else budget.short_loop)}
    if len(long) in (0, len(every)):
        return []
    positions = [substitute(position, renaming) for position in survey.positions]
    choices = symbols(*(substitute(index, renaming) for index in survey.choices))
    costly = [symbols(*(renaming[symbol] for symbol in depends)) for depends in survey.costly]
    chosen: list[Symbol] = []
    for symbol in reversed([*rows, *(s for space in spaces if not long.isdisjoint(space) for s in space)]):
        copies = points(chosen) * symbol.extent
        if symbol in long or copies > _MAX_UNROLLING or copies * nest.operations > 2 * budget.max_scalars:
            continue
        steps = (abs(stride(position, symbol) or 0) for position in positions if symbols(position) & long)
        innermost = any(0 < step <= points(chosen) for step in steps)
        if innermost or symbol in choices or any(symbol not in depends and depends & long for depends in costly):
            chosen.append(symbol)
    return chosen


def _runs_along_rows(result: Arrangement, survey: _Survey) -> bool:
    """Whether vectors of adjacent rows read memory more cheaply than vectors of adjacent columns."""
    if not result.rows:
        return False
    positions = [substitute(position, result.renaming) for position in survey.positions]

    def cost(space: Space, along: Symbol) -> float:
        steps = [stride(position, along) for position in positions if not symbols(position).isdisjoint(space.columns)]
        accesses = sum(8 if step is None or not is_short(abs(step)) else (0.5, 1, 2, 3, 3)[abs(step)] for step in steps)
        extent = typical(along.extent)
        return (accesses + 1) * -(-extent // _LANES) * _LANES / extent * typical(points(space.columns))

    across = sum(cost(space, result.rows[-1]) for space in result.spaces)
    return across < sum(cost(space, space.columns[-1]) for space in result.spaces)


def _split(result: Arrangement, parts: int) -> None:
    """Makes each of `parts` runs of the columns a row of its own."""
    (space,) = result.spaces
    columns, replaced = space.columns, {}
    wide = next((symbol for symbol in columns[:-1] if symbol.extent >= parts), None)
    if wide is None:
        # The outer loops are too short to share out, so they are flattened, with as little of the last as will do.
        *outer, last = columns
        pieces = [n for n in range(-(-parts // points(outer)), parts * 4) if not last.extent % n] if outer else []
        piece = last.extent // pieces[0] if pieces and last.extent >= _LANES * pieces[0] else 1
        shape = [*(symbol.extent for symbol in outer), last.extent // piece]
        wide, rest = Symbol("wide", prod(shape)), [Symbol("rest", piece)] * (piece > 1)
        *index, coarse = unflatten(wide, shape)
        replaced = dict(zip(columns, (*index, coarse * piece + nested(rest))))
        columns = [wide, *rest]
    part, extent = Symbol("part", parts), wide.extent
    # Parts that start on a multiple of 64 keep vector accesses aligned.
    sizes = [-(-extent // (parts * granule)) * granule for granule in ((64, 4, 1) if wide is columns[-1] else (1,))]
    size = next((size for size in sizes if (parts - 1) * size < extent), None)
    if size:
        start, space.limit = part * size, None if is_certainly(size * parts - extent, 0) else extent - part * size
    else:
        size, start = sizes[-1], part * extent // parts
        space.limit = (part + 1) * extent // parts - start
    step = Symbol("step", size)
    for symbol, index_ in result.renaming.items():
        result.renaming[symbol] = substitute(substitute(index_, replaced), {wide: start + step})
    space.columns = [step, *(symbol for symbol in columns if symbol != wide)]
    result.along_rows &= bool(result.rows)
    result.rows.insert(0, part)
    result.part = part


def _name(result: Arrangement) -> None:
    """Names the loops by their places, so that equal kernels come out equal."""
    names: dict[Symbol, Index] = {}

    def rename(group: list[Symbol], prefix: str, first: int) -> list[Symbol]:
        renamed = [Symbol(f"{prefix}{number}", symbol.extent) for number, symbol in enumerate(group, first)]
        names.update(zip(group, renamed))
        return renamed

    result.rows = rename(result.rows, "r", 0)
    for space in (*result.spaces, *result.serial):
        space.columns = rename(space.columns, "c", len(names) - len(result.rows))
        space.limit = None if space.limit is None else substitute(space.limit, names)
    result.part = substitute(result.part, names)
    result.renaming = {symbol: substitute(index, names) for symbol, index in result.renaming.items()}
