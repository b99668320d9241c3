"""Writes a planned kernel in the kernel IR."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

from cinn.lowering.fusion.arrange import Space, arrange, gather_position, load_mask
from cinn.lowering.fusion.costs import operation_cost
from cinn.lowering.fusion.nests import Nest
from cinn.lowering.fusion.plan import Plan
from cinn.lowering.fusion.terms import Chosen, Computed, Gathered, Loaded, Looped, Same, Sink, Unrolled, Use
from cinn.lowering.ir.choices import without_settled_choices
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import (
    Accumulate,
    Apply,
    Const,
    Param,
    Range,
    Reduction,
    Scalar,
    Scatter,
    Stage,
    Store,
    points,
    walk,
)
from cinn.lowering.ir.program import Buffer, Launch, Pointer
from cinn.lowering.ir.scalars import Builder, as_index, combiner, interval
from cinn.lowering.passes.chains import SMALL
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import Location, UnsupportedError
from cinn.prim.core.ir import Node
from cinn.prim.ops.literals import FULL, IOTA, Literal
from cinn.prim.symbolic.algebra import Expr, Index, Symbol, bounds, flatten, substitute, symbols
from cinn.prim.symbolic.sizes import is_symbolic, typical

# The value of each unrolled loop.
Binding: TypeAlias = tuple[int, ...]
# Asks for the scalars that it needs by yielding, so that a long chain needs no deep stack.
Recipe: TypeAlias = Generator[tuple[Use, Binding], Scalar, Scalar]

_BULKY_READ, _BULKY_RESULT = 2 << 20, 4 << 20
_VERBS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min", "argmaximum": "argmax"}
_VERBS |= {"argminimum": "argmin", "and": "all", "or": "any"}


def build_launch(nest: Nest, plan: Plan, variables: Mapping[Literal, tuple[Buffer, int]]) -> Launch:
    """The numbers in `variables` are read from those places, and not written into the kernel."""
    return _KernelWriter(nest, plan, variables).launch()


class _KernelWriter:
    def __init__(self, nest: Nest, plan: Plan, variables: Mapping[Literal, tuple[Buffer, int]]) -> None:
        self.nest, self.loops, self.buffers, self.variables = nest, plan.loops, plan.buffers, variables
        self.layout = arrange(nest, plan.loops, plan.buffers, plan.budget)
        touched = {buffer for buffer, _, _ in self.layout.accesses}
        self._uncached_bytes = sum(buffer.nbytes for buffer in touched) - plan.budget.cached_bytes
        self._points = typical(points(self.loops.order(nest.whole)))
        self.b = Builder()
        self.params: dict[tuple[Buffer, bool], Param] = {}
        self.scalars: dict[tuple[Use, Binding], Scalar] = {}
        self.locations: dict[Scalar, Location] = {}
        # Each pointer starts near the first element that it is used for, so that kernels that differ only in where
        # they work come out equal.
        self.origins: dict[tuple[Buffer, bool], int] = {}
        for buffer, written, position in self.layout.accesses:
            first = min(max(bounds(position)[0], 0), max(buffer.nbytes // buffer.dtype.itemsize - 1, 0))
            first -= first % max(16 // buffer.dtype.itemsize, 1)
            self.origins[buffer, written] = min(self.origins.get((buffer, written), first), first)

    def launch(self) -> Launch:
        layout = self.layout
        stores: list[tuple[Space | None, Store]] = []
        for sink in self.nest.sinks:
            around = frozenset(self.loops.order(sink.use.space))
            space = self._space(around - layout.planned_rows)
            stores += [(space, self._store(sink, at)) for at in self._bindings(around, (0,) * len(layout.unrolled))]
        stages = self._stages(self._simplified(stores))
        kernel = Kernel(tuple(self.params.values()), tuple(layout.rows), stages, layout.along_rows, layout.parts)
        kernel.label, kernel.locations = _label(kernel), self.locations
        pointers = tuple(Pointer(key[0], self.origins[key] * key[0].dtype.itemsize) for key in self.params)
        return Launch(kernel, pointers, tuple(sorted(set(self.locations.values()))), self.nest.overwrites)

    def _simplified(self, stores: list[tuple[Space | None, Store]]) -> list[tuple[Space | None, Store]]:
        changed = without_settled_choices(self.b, [x for _, store in stores for x in store.operands])
        for old, new in changed.items():
            if old in self.locations:
                self.locations.setdefault(new, self.locations[old])

        def renewed(store: Store) -> Store:
            fields = {name: changed[x] for name, x in vars(store).items() if isinstance(x, Scalar) and x in changed}
            return dataclasses.replace(store, **fields)  # type: ignore[arg-type]

        return [(space, renewed(store)) for space, store in stores] if changed else stores

    def _stages(self, stores: Sequence[tuple[Space | None, Store]]) -> tuple[Stage, ...]:
        """Puts each reduction and store in the first stage that has all that it needs."""
        spaces: list[Space | None] = [None, *self.layout.spaces]
        staged = {tuple(space.columns): number for number, space in enumerate(spaces) if space}
        work: dict[tuple[int, int], tuple[list[Reduction], list[Store]]] = defaultdict(lambda: ([], []))
        ready: dict[Scalar, int] = {}
        for scalar in walk(operand for _, store in stores for operand in store.operands):
            ready[scalar] = max((ready[operand] for operand in scalar.operands), default=0)
            if isinstance(scalar, Reduction) and scalar.over in staged:
                work[ready[scalar], staged[scalar.over]][0].append(scalar)
                ready[scalar] += 1
        for space, store in stores:
            work[max(ready[operand] for operand in store.operands), spaces.index(space)][1].append(store)
        stages = []
        for key in sorted(work):
            space, (reductions, writes) = spaces[key[1]] or Space(frozenset(), []), work[key]
            stages.append(Stage(tuple(space.columns), tuple(reductions), tuple(writes), space.limit))
        return tuple(stages)

    def _space(self, planned: frozenset[Symbol]) -> Space | None:
        if not planned:
            return None
        return next(space for space in (*self.layout.spaces, *self.layout.serial) if space.planned == planned)

    def _bindings(self, planned: Iterable[Symbol], outer: Binding) -> list[Binding]:
        """Every way to set those of the `planned` loops that are unrolled."""
        free = symbols(*(self.layout.renaming[symbol] for symbol in planned))
        choices = [range(s.extent) if s in free else (value,) for s, value in zip(self.layout.unrolled, outer)]
        return list(itertools.product(*choices))

    def _index(self, index: Index, at: Binding) -> Index:
        if not isinstance(index, Expr):
            return index
        index = substitute(self.loops.resolve(index), self.layout.renaming)
        return substitute(index, dict(zip(self.layout.unrolled, at))) if at else index

    def _ranges(self, ranges: Iterable[Range], at: Binding) -> list[Range]:
        return [Range(self._index(position, at), extent) for position, extent in ranges]

    def _pointer(self, buffer: Buffer, written: bool, dtype: DType, position: Index) -> tuple[Param, Index]:
        if dtype in dtypes.COMPLEX:
            raise UnsupportedError("Complex numbers cannot be compiled.")
        if written:
            bulky = buffer.role == "output" and buffer.nbytes >= _BULKY_RESULT and self._uncached_bytes > 0
        else:  # A small kernel would fetch what lies beyond the part that it reads.
            bulky = buffer.nbytes >= _BULKY_READ and self._points > SMALL
        param = self.params.setdefault((buffer, written), Param(len(self.params), dtype, written, bulky))
        return param, position - self.origins[buffer, written]

    def _store(self, sink: Sink, at: Binding) -> Store:
        use, layout = sink.use, self.layout
        dtype, position = use.value.dtype, self._index(sink.position, at)
        params = use.value.node.params if use.value.node and isinstance(use.term, Looped) else {}
        size = use.value.size // (params.get("parts") or 1)
        if isinstance(use.term, Looped):
            over = frozenset(self.loops.order(use.term.over))
            if over & layout.planned_rows:
                value = self._scalar(use.term.operands[0], at)
                if space := self._space(over - layout.planned_rows):
                    value = self.b.reduced(combiner(params["op"], (value.dtype,)), space.columns, [value], 0)
                place = self._pointer(sink.buffer, True, dtype, position)
                return Accumulate(*place, self.b.cast(value, dtype), combiner(params["op"], (dtype,)), size)
        value = self.b.cast(self._scalar(use, at), dtype)
        if params.get("parts"):
            position += layout.part * size
        if not sink.indices and not sink.condition:
            return Store(*self._pointer(sink.buffer, True, dtype, position), value)
        offset: Scalar = self.b.const(0, dtypes.int64)
        inside = self._scalar(sink.condition, at) if sink.condition else self.b.const(True, dtypes.bool_)
        for index_use, extent, step in sink.indices:
            index = self._scalar(index_use, at)
            low, high = interval(index)
            if low < 0 or high >= extent:  # As an unsigned number, a negative index is too large as well.
                unsigned = self.b.apply("bitcast", index, dtype=dtypes.uint64)
                fits = self.b.apply("lt", unsigned, self.b.const(extent, dtypes.uint64))
                inside = self.b.apply("and", inside, fits)
            if as_index(index) is not None and low >= 0 and high < extent:
                position += as_index(index) * step  # type: ignore[operator]
            else:
                offset = self._plus(offset, index, step)
        combine = combiner(sink.op, (dtype,)) if sink.op else None
        collides = any(is_symbolic(x.value.size) or x.value.size > 1 for x, _, _ in sink.indices)
        return Scatter(*self._pointer(sink.buffer, True, dtype, position), value, offset, inside, combine, collides)

    def _plus(self, total: Scalar, index: Scalar, step: int) -> Scalar:
        term = index if step == 1 else self.b.apply("mul", index, self.b.const(step, dtypes.int64))
        return term if as_index(total) == 0 else self.b.apply("add", total, term)

    def _scalar(self, use: Use, at: Binding) -> Scalar:
        made = self.scalars
        stack: list[tuple[tuple[Use, Binding], Recipe]] = []
        wanted = (use, at)
        while True:
            result = made.get(wanted)
            if result is None:
                stack.append((wanted, self._recipe(*wanted)))
            elif not stack:
                return result
            try:
                wanted = stack[-1][1].send(result)  # type: ignore[arg-type]
            except StopIteration as done:
                wanted = stack.pop()[0]
                made[wanted] = done.value

    def _recipe(self, use: Use, at: Binding) -> Recipe:
        term, node, b = use.term, use.value.node, self.b
        if isinstance(term, Same):
            return (yield term.use, at)
        if isinstance(term, Loaded):
            position = self._index(flatten(use.index, use.value.shape), at)
            place = self._pointer(self.buffers[use.value], False, use.value.dtype, position)
            return b.load(*place, self._ranges(load_mask(use.index, use.value.shape), at))
        assert node is not None
        if isinstance(term, Chosen):
            result = yield from self._chosen(term, at)
        elif isinstance(term, Gathered):
            result = yield from self._gathered(use, node, term, at)
        elif isinstance(term, Unrolled | Looped):
            result = yield from self._reduced(use, node, term, at)
        elif node.primitive is FULL:
            if variable := self.variables.get(node.params["value"]):
                self.origins[variable[0], False] = 0
                return b.load(*self._pointer(variable[0], False, use.value.dtype, variable[1]))
            return b.const(node.params["value"].array, use.value.dtype)
        elif node.primitive is IOTA:
            return b.position(self._index(use.index[node.params["axis"]], at))
        else:
            assert isinstance(term, Computed)
            operands = []
            for operand in term.operands:
                operands.append((yield operand, at))
            result = b.apply(node.primitive.name, *operands, **node.params)
        if node.location:
            self.locations.setdefault(result, node.location)
        return result

    def _chosen(self, term: Chosen, at: Binding) -> Recipe:
        b = self.b
        branches: list[tuple[Scalar, Scalar]] = []
        for number, (ranges, use) in enumerate(term.cases, 1):
            condition: Scalar = b.const(True, dtypes.bool_)
            for range_ in self._ranges(ranges, at):
                condition = b.apply("and", condition, b.within(range_))
            known = bool(condition.value) if isinstance(condition, Const) else None
            if known is not False or (number == len(term.cases) and not branches):
                branches.append((condition, (yield use, at)))
            if known:
                break
        return reduce(lambda rest, branch: b.apply("select", *branch, rest), branches[-2::-1], branches[-1][1])

    def _gathered(self, use: Use, node: Node, term: Gathered, at: Binding) -> Recipe:
        b, source = self.b, node.inputs[0]
        position = self._index(gather_position(use, term), at)
        offset: Scalar = b.const(0, dtypes.int64)
        for index_use, axis in zip(term.indices, node.params["axes"]):
            index = yield index_use, at
            (low, high), step = interval(index), term.source.strides[axis]
            if low < 0:
                index = b.apply("maximum", index, b.const(0, dtypes.int64))
            if high >= source.shape[axis]:
                index = b.apply("minimum", index, b.const(source.shape[axis] - 1, dtypes.int64))
            # What follows the loops, as the window of a dynamic slice does, stays a contiguous access.
            for part in index.operands if isinstance(index, Apply) and index.op == "add" else (index,):
                if (affine := as_index(part)) is not None:
                    position += affine * step
                else:
                    offset = self._plus(offset, part, step)
        rank = term.indices[0].value.ndim
        mask = self._ranges(load_mask(use.index[rank:], use.value.shape[rank:]), at)
        place = self._pointer(self.buffers[term.source.root], False, use.value.dtype, position)
        return b.load(*place, mask, None if as_index(offset) == 0 else offset)

    def _reduced(self, use: Use, node: Node, term: Unrolled | Looped, at: Binding) -> Recipe:
        combine = combiner(node.params["op"], tuple(x.dtype for x in node.inputs))
        if isinstance(term, Unrolled):
            space, steps = None, [(operands, at) for operands in term.steps]
        else:
            over = self.loops.order(term.over)
            space, steps = self._space(frozenset(over)), [(term.operands, each) for each in self._bindings(over, at)]
        state: list[Scalar] = []
        for operands, each in steps:
            values = []
            for operand in operands:
                values.append((yield operand, each))
            state = self.b.combine(combine, state, values) if state else values
        item = node.outputs.index(use.value)
        if space:
            return self.b.reduced(combine, space.columns, state, item)
        if combine.name == "add" and state[0].dtype in dtypes.FLOAT:  # As in NumPy, a sum of negative zeros is 0.0.
            return self.b.apply("add", state[0], combine.identity[0])
        return state[item]


def _label(kernel: Kernel) -> str:
    """Up to four of the kernel's operations, the most telling ones if there are more."""
    ranks: dict[str, int] = {}
    for scalar in kernel.scalars:
        if isinstance(scalar, Reduction):
            ranks[_VERBS.get(scalar.combiner.name, scalar.combiner.name)] = 2
        elif isinstance(scalar, Apply):
            ranks[scalar.op] = int(operation_cost(scalar.op) > 1)
    for store in kernel.stores:
        if isinstance(store, Scatter | Accumulate):
            ranks["scatter" if isinstance(store, Scatter) else "accumulate"] = 2
    chosen = sorted(ranks, key=ranks.__getitem__, reverse=True)[:4]
    return "_".join(op for op in ranks if op in chosen) or "copy"
