"""Turns a graph with loops and branches into statements. A chain of updates keeps one array, as it does in fusion."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce

from cinn.lowering.fusion.access import VIEWS, merged
from cinn.lowering.ir.nodes import Scalar
from cinn.lowering.ir.statements import Memory
from cinn.lowering.loops.arithmetic import Point
from cinn.lowering.loops.blocks import WRITTEN_OUT, points_of
from cinn.lowering.loops.held import MOST_SELECTED, Held
from cinn.lowering.loops.operations import Operations, has_rule
from cinn.lowering.passes.chains import chain, updated_input
from cinn.prim.base import dtypes
from cinn.prim.base.errors import Location
from cinn.prim.control.cond import COND
from cinn.prim.control.loop import LOOP
from cinn.prim.control.stepping import parts
from cinn.prim.core.graph import Graph, ancestors
from cinn.prim.core.ir import ArrayType, Node, Value, current_location
from cinn.prim.ops.checks import CHECK, Complaint
from cinn.prim.ops.indexing import SCATTER
from cinn.prim.ops.layout import CONCATENATE, UPDATE_SLICE, with_size
from cinn.prim.ops.literals import CONSTANT, FULL, IOTA
from cinn.prim.ops.masked import MASKED_UPDATE
from cinn.prim.symbolic.algebra import Index
from cinn.prim.symbolic.facts import MOST_STEPS
from cinn.prim.symbolic.sizes import is_empty, is_symbolic

STATEMENTS = {CONSTANT, CONCATENATE, UPDATE_SLICE, MASKED_UPDATE, SCATTER, CHECK, LOOP, COND}
_DEEPEST = 24  # rules that call each other
_MOST_REPEATED = 6  # the cost of an element that each of several nodes may compute for itself


def is_small(x: Value | ArrayType) -> bool:
    return not is_symbolic(*x.shape) and Value(ArrayType(x.shape, x.dtype)).size <= WRITTEN_OUT


def is_in_memory(body: Graph, carry: int) -> bool:
    """Whether a loop keeps this carry in an array, and not as scalars."""
    x, values = body.inputs[carry], chain(body.outputs[carry])
    return not is_small(x) or (x.size > MOST_SELECTED and values[0] is x and len(values) > 1)


class Translator(Operations):
    """`constants` has the large ones, which the kernel is given, and `copies` the arrays that it must copy whole."""

    def __init__(self) -> None:
        super().__init__()
        self.complaints: dict[Complaint, int] = {}
        self.constants: dict[Memory, Node] = {}
        self.copies: list[tuple[ArrayType, Location | None]] = []

    def loop_of(self, node: Node, operands: Sequence[Held], stacks: Sequence[Held]) -> list[Held]:
        """The loop's results. Each carry that `is_in_memory` must be given in memory that it may change."""
        params, body = node.params, node.params["body"]
        init, xs, invariants, count = parts(operands, params)
        invariants = list(map(self.reusable, invariants))
        homes = [x if is_in_memory(body, number) else None for number, x in enumerate(init)]
        limits = [
            self.index(self.at(count, ())),
            MOST_STEPS if params["length"] is None else self.size(params["length"]),
        ]
        total = reduce(partial(self.on_indices, "minimum"), limits)

        def held(scalars: Iterable[Scalar]) -> list[Held]:
            rest = iter(scalars)
            return [
                replace(x) if home else self.of_cells(x.dtype, x.shape, [next(rest) for _ in range(x.size or 0)])
                for x, home in zip(init, homes)
            ]

        def step(counter: Index, scalars: list[Scalar]) -> list[Scalar]:
            index = total - 1 - counter if params["reverse"] else counter
            given = [*held(scalars), *(self.row(x, index) for x in xs), *invariants]
            given.append(self.of_cells(dtypes.int64, (), [self.scalar(index)]))
            return _Scope(self, body, given, homes).run([*homes, *(self.row(stack, index) for stack in stacks)])

        first = [cell for x, home in zip(init, homes) if not home for cell in self.cells(x)]
        last = self.loop([total, *limits], first, step, params["exits"], params["any_order"], is_users=True)
        return [*held(last), *map(replace, stacks)]


class _Scope:
    """The translation of one graph. It may change the memory of the arrays that it is `lent`, and what it makes."""

    def __init__(self, t: Translator, graph: Graph, inputs: Sequence[Held], lent: Iterable[Held | None]) -> None:
        self.t, self.graph, self.nodes = t, graph, _readers_first(graph)
        self.owned = {x.memory for x in lent if x}
        self.lent = set(self.owned)
        self.held: dict[Value, Held] = {}
        self.readers: dict[Memory, list[Value]] = defaultdict(list)
        self.last_use = {x: number for number, node in enumerate(self.nodes) for x in node.inputs}
        self.last_use |= dict.fromkeys(graph.outputs, len(self.nodes))
        self.users = Counter(x for node in self.nodes for x in set(node.inputs)) + Counter(graph.outputs)
        self.homes: dict[Value, list[Held]] = {}  # Where a chain should be, until one of its values has been put there.
        self.position = 0
        for x, given in zip(graph.inputs, inputs, strict=True):
            self._hold(x, given)

    def run(self, targets: Sequence[Held | None]) -> list[Scalar]:
        """Stores each output that has a target, and gives the elements of the others."""
        for y, target in zip(self.graph.outputs, targets):
            if target and target.memory not in self.lent and not target.is_small:
                home = [target]
                self.homes |= {x: home for x in chain(y) if x not in self.homes}
        outer = current_location.get()
        for number, node in enumerate(self.nodes):
            self.position = number
            current_location.set(node.location or outer)
            for y, result in zip(node.outputs, self._visit(node), strict=True):
                self._hold(y, result)
        current_location.set(outer)
        results = [self.held[y] for y in self.graph.outputs]
        scalars = [cell for x, target in zip(results, targets) if not target for cell in self.t.cells(x)]
        self._store([(target, x) for x, target in zip(results, targets) if target])
        return scalars

    def _store(self, pending: list[tuple[Held, Held]]) -> None:
        """As if all at once."""
        pending = [(target, x) for target, x in pending if not (x.is_whole and x.sources == target.sources)]
        while pending:
            blocked = [
                [n for n, (_, x) in enumerate(pending) if target.memory in x.sources and pending[n][0] is not target]
                for target, _ in pending
            ]
            number = min(range(len(pending)), key=lambda n: len(blocked[n]))
            for other in blocked[number]:
                pending[other] = pending[other][0], self.t.snapshot(pending[other][1])
            self.t.assign(*pending.pop(number))

    def _hold(self, value: Value, x: Held) -> None:
        self.held[value] = x
        for memory in x.sources:
            self.readers[memory].append(value)

    def _room_for(self, value: Value) -> Held:
        shape, home = self.t.extents(value.shape), self.homes.get(value)
        room = self.t.reshaped(home.pop(), shape) if home else self.t.fresh(value.dtype, shape)
        self.owned.add(room.memory)
        return room

    def _take(self, node: Node, number: int, result: Value) -> Held:
        """An input of the node, in memory that it may change. Other values that read that memory are saved first."""
        value, t = node.inputs[number], self.t
        x = self.held[value]
        if x.is_whole and x.memory in self.owned:
            others = {given for n, given in enumerate(node.inputs) if n != number and node.primitive in (LOOP, COND)}
            live = [
                y
                for y in dict.fromkeys(self.readers[x.memory])
                if self.last_use.get(y, -1) > self.position or y in others
            ]
            live = [y for y in live if x.memory in self.held[y].sources]
            sizes = [self.held[y].size for y in live]
            if not live or (None not in sizes and value not in live and (x.size is None or sum(sizes) < x.size)):  # type: ignore[arg-type]
                for y in live:
                    self._hold(y, t.snapshot(self.held[y]))
                return x
        if x.place and not x.is_small:
            t.copies.append((value.type, current_location.get()))
        return t.assign(self._room_for(result), x)

    # Nodes.

    def _visit(self, node: Node) -> list[Held]:
        t, primitive = self.t, node.primitive
        if primitive is LOOP:
            return self._loop(node)
        if primitive is COND:
            return self._branch(node)
        if primitive is CHECK:
            complaint, fault = node.params["complaint"], self.held[node.inputs[0]]
            complaint = replace(complaint, location=complaint.location or node.location)
            t.each(
                fault.shape,
                lambda point: t.check(
                    t.at(fault, point), lambda: t.complaints.setdefault(complaint, len(t.complaints))
                ),
            )
            return []
        y = node.outputs[0]
        if is_empty(y.shape):
            return [t.of_cells(y.dtype, t.extents(y.shape), [])]
        if not has_rule(node):
            return [
                self._constant(node)
                if primitive is CONSTANT
                else self._joined(node)
                if primitive is CONCATENATE
                else self._update(node)
            ]
        x = t.computed(node, [self.held[operand] for operand in node.inputs])
        if primitive in (FULL, IOTA) or (x.is_whole and x.size != 1):
            return [x]
        if x.is_small and (x.size == 1 or x.cost <= 8 * WRITTEN_OUT):
            return [t.of_cells(x.dtype, x.shape, t.cells(x))]
        is_costly = x.depth > _DEEPEST or (self.users[y] > 1 and x.cost > _MOST_REPEATED and x.size is not None)
        return [t.assign(self._room_for(y), x) if is_costly and not x.place else x]

    def _constant(self, node: Node) -> Held:
        array, t = node.params["value"].array, self.t
        if array.size <= MOST_SELECTED:
            return t.of_cells(array.dtype, array.shape, [t.const(number, array.dtype) for number in array.flat])
        same = (memory for memory, other in t.constants.items() if other.params == node.params)
        t.constants[memory := next(same, Memory(array.dtype, array.shape, array.size))] = node
        return t.in_memory(memory)

    def _joined(self, node: Node) -> Held:
        t, y, axis = self.t, node.outputs[0], node.params["axis"]
        pieces = [self.held[x] for x in node.inputs]
        if is_small(y):
            origins = [(piece, item) for piece in pieces for item in range(piece.shape[axis])]
            found = [origins[point[axis]] for point in points_of(y.shape)]
            cells = [
                t.at(piece, with_size(point, axis, item)) for point, (piece, item) in zip(points_of(y.shape), found)
            ]
            return t.of_cells(y.dtype, y.shape, cells)
        room, start = self._room_for(y), 0
        for x, piece in zip(node.inputs, pieces):
            t.assign(t.window(room, with_size((0,) * y.ndim, axis, start), (1,) * y.ndim, piece.shape), piece)
            start += x.shape[axis]
        return replace(room)

    def _update(self, node: Node) -> Held:
        t, params, base = self.t, node.params, self.held[node.inputs[0]]
        is_cells = base.is_small and not (base.is_whole and base.memory in self.owned)
        if is_cells and node.primitive is UPDATE_SLICE and not is_symbolic(*params["starts"]):
            update, cells = self.held[node.inputs[1]], list(t.cells(base))
            for point in points_of(update.shape):  # type: ignore[arg-type]
                place = tuple(
                    start + item * step for item, start, step in zip(point, params["starts"], params["steps"])
                )
                cells[t.flat(place, base.shape)] = t.at(update, point)  # type: ignore[index]
            return t.of_cells(base.dtype, base.shape, cells)
        target = self._take(node, 0, node.outputs[0])
        update, *rest = (self.held[x] for x in node.inputs[1:])
        if node.primitive is SCATTER:
            self._scatter(target, update, rest, params["axes"], params["op"])
        else:
            t.assign(t.window(target, params["starts"], params["steps"], update.shape), update, None, *rest)
        return replace(target)

    def _scatter(self, target: Held, update: Held, indices: list[Held], axes: Sequence[int], op: str | None) -> None:
        t, rank = self.t, len(indices[0].shape)
        if rank:
            update, *indices = (t.snapshot(x) if target.memory in x.sources else x for x in (update, *indices))

        def one(at: Point) -> None:
            items = [t.index(t.at(index, at)) for index in indices]
            tests = [
                x for item, axis in zip(items, axes) for x in (t.below(-1, item), t.below(item, target.shape[axis]))
            ]
            row = t.viewed(target, update.shape[rank:], lambda point: merged(point, axes, items))
            values = t.viewed(update, row.shape, lambda point: (*at, *point))
            t.choose(reduce(partial(t.apply, "and"), tests), lambda: (t.assign(row, values, op), [])[1])

        t.each(indices[0].shape, one)

    def _loop(self, node: Node) -> list[Held]:
        count = node.params["carries"]
        taken = {n: self._take(node, n, node.outputs[n]) for n in range(count) if is_in_memory(node.params["body"], n)}
        operands = [taken.get(number) or self.held[x] for number, x in enumerate(node.inputs)]
        return self.t.loop_of(node, operands, list(map(self._room_for, node.outputs[count:])))

    def _branch(self, node: Node) -> list[Held]:
        t, targets, taken = self.t, list[Held | None](), dict[int, Held]()
        for result, y in enumerate(node.outputs):
            number = updated_input(node, result)
            x = None if number is None else self.held[node.inputs[number]]
            if number is not None and x and (not is_small(y) or (x.is_whole and x.memory in self.owned)):
                targets.append(taken.setdefault(number, self._take(node, number, y)))
            else:
                targets.append(None if is_small(y) else self._room_for(y))
        index, *operands = (taken.get(number) or self.held[x] for number, x in enumerate(node.inputs))
        chosen = t.at(index, ())

        def from_case(number: int) -> list[Scalar]:
            def case() -> list[Scalar]:
                return _Scope(t, node.params["branches"][number], operands, taken.values()).run(targets)

            return t.choose(t.is_case(chosen, number), case, partial(from_case, number - 1)) if number else case()

        cells = iter(from_case(len(node.params["branches"]) - 1))
        pairs = zip(node.outputs, targets)
        return [
            replace(x) if x else t.of_cells(y.dtype, y.shape, [next(cells) for _ in range(y.size)]) for y, x in pairs
        ]


def _readers_first(graph: Graph) -> list[Node]:
    """The nodes in an order in which what reads an array comes before its update, wherever it can."""
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            users[x].append(node)
    placed: dict[Node, None] = {}
    done: set[Value] = set()

    def place(nodes: Iterable[Node]) -> None:
        for node in nodes:
            placed[node] = None
            done.update(node.outputs)

    for node in graph.nodes:
        if node in placed:
            continue
        numbers = {updated_input(node, result) for result in range(len(node.outputs))} - {None}
        pending = [chain_start for number in sorted(numbers) if (chain_start := node.inputs[number]).shape]  # type: ignore[type-var, index]
        pending += [source for x in pending if x.node and x.node.primitive in VIEWS for source in x.node.inputs]
        while pending:
            for reader in users[pending.pop()]:
                needed = [] if reader in placed or reader is node else ancestors((), stop=done, nodes=[reader])[0]
                if node not in needed and not any(each.primitive.has_effects(each.params) for each in needed):
                    place(needed)
                    pending += reader.outputs if reader.primitive in VIEWS else ()
        place([node])
    return list(placed)
