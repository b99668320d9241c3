"""Decides which values are stored and which kernel computes each of the others.

The graph is visited once, from its outputs back. When a node is reached, every use of it is known: which kernel
needs it, and at which index. The node is then either computed inside those kernels, which makes uses of its inputs,
or stored by a new kernel. Kernels that need the same value are joined where their loops allow.

An update writes over its base once that has been read. Where a reader must run later, something is copied first: the
few elements that it needs, or else the whole array.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from cinn.lowering.fusion import access, hazards
from cinn.lowering.fusion.access import CHOICES, VIEWS
from cinn.lowering.fusion.costs import Costs, follows_reduction
from cinn.lowering.fusion.loops import Loops, nested
from cinn.lowering.fusion.nests import Joiner, Loose, Nest, Planned, Unfused
from cinn.lowering.fusion.prepare import COMBINE, is_across, is_short, is_unrolled
from cinn.lowering.fusion.terms import Chosen, Computed, Gathered, Loaded, Looped, Same, Sink, Strided, Unrolled, Use
from cinn.lowering.ir.nodes import points
from cinn.lowering.ir.program import Buffer
from cinn.lowering.ir.target import Budget
from cinn.lowering.passes.chains import MOST_SELECTED, SMALL, UPDATES, chain, is_patch, updated_input
from cinn.lowering.passes.stores import may_fail
from cinn.prim.control.bodies import Control
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import Node, Value
from cinn.prim.ops.elementwise import Elementwise
from cinn.prim.ops.indexing import GATHER, SCATTER
from cinn.prim.ops.layout import CONCATENATE, RESHAPE, SLICE, UPDATE_SLICE, before_reshapes
from cinn.prim.ops.literals import CONSTANT, FULL, IOTA
from cinn.prim.ops.masked import MASKED_UPDATE
from cinn.prim.ops.reductions import MATMUL, kept_axes
from cinn.prim.symbolic.algebra import Index, dense_strides, flatten, symbols

_FUSIBLE = {*VIEWS, *CHOICES, FULL, IOTA, GATHER, SCATTER, MASKED_UPDATE, COMBINE}
_MAX_CASES = 8  # of a concatenation that its readers select from in place
_MAX_SERIAL = 32  # Points of a reduction that runs as a plain loop inside another.
_JOIN_ATTEMPTS = 3  # Earlier kernels that one kernel is tried against; it keeps planning linear.


def is_library_call(node: Node) -> bool:
    return not (isinstance(node.primitive, Elementwise) or node.primitive in _FUSIBLE or node.primitive is CONSTANT)


class _Updater(NamedTuple):
    """A step that needs a value in `buffer`, and then changes it there."""

    node: Node
    step: Planned
    buffer: Buffer


class Plan:
    """`steps` are the future instructions, in no order, and `buffers` says where the stored values are.

    The outputs that are `pinned` have the buffers of the inputs that they alias.
    """

    def __init__(self, graph: Graph, budget: Budget, pinned: Collection[int] = ()) -> None:
        self.budget, self.loops = budget, Loops()
        self.joiner = Joiner(self.loops, budget)
        self.steps: list[Planned] = []
        self.refusals: list[str] = []
        self.buffers = {x: Buffer("input", x.shape, x.dtype) for x in graph.inputs}
        self.inputs = tuple(self.buffers.values())
        self.outputs = tuple(
            self.inputs[graph.aliases[number]] if number in pinned else Buffer("output", y.shape, y.dtype)
            for number, y in enumerate(graph.outputs)
        )
        chains = {self.outputs[number]: chain(graph.outputs[number]) for number in pinned}
        self._homes = {x: buffer for buffer, values in chains.items() for x in values}
        self._overwriters = {old: new.node for values in chains.values() for old, new in itertools.pairwise(values)}
        self._first_stores: list[Planned] = []  # The steps that begin to update an input.
        self._awaited = len(self._overwriters)  # How many of the pinned updates are yet to be visited.
        self.buffers |= self._homes
        self._uses: dict[Value, list[Use]] = defaultdict(list)
        self._readers: dict[Value, list[Planned]] = defaultdict(list)  # Those that need the value in memory.
        self._updaters: dict[Value, list[_Updater]] = defaultdict(list)
        self._gathers: dict[Planned, list[tuple[Use, Value]]] = defaultdict(list)  # With the values that they read.
        self._position = len(graph.nodes)
        self._next_ordered: Planned | None = None
        self._update_depths: dict[Value, int] = {}
        self._stored = set(self.buffers)  # What is known to be in memory, whoever else reads it.
        self.costs = Costs(graph, self._stored, self.loops, budget)

        for node in graph.nodes:
            self._survey(node)
        for value, buffer in zip(graph.outputs, self.outputs):
            if buffer.role == "output":
                self._return(value, buffer)
        for self._position, node in reversed(list(enumerate(graph.nodes))):
            self._visit(node)
        for x in graph.inputs:
            self._read_only(x)
        self.steps = [step for step in self.steps if not step.joined]

    def _survey(self, node: Node) -> None:
        if node.primitive is UPDATE_SLICE:
            self._update_depths[node.outputs[0]] = self._update_depths.get(node.inputs[0], 0) + 1
        elif is_library_call(node):
            self._stored.update(node.outputs, (access.strided(x, self._stored).root for x in node.inputs))
        elif node.primitive in (CONSTANT, SCATTER):
            self._stored.update(node.outputs)

    def _return(self, value: Value, buffer: Buffer) -> None:
        value = before_reshapes(value)
        if value.size and (value in self.buffers or value.made_by(CONSTANT)):
            self._copy(value, buffer)
        elif value.size:
            self.buffers[value] = buffer
            self._stored.add(value)

    # Making nests and uses.

    def _nest(self, shape: Sequence[int]) -> tuple[Nest, tuple[Index, ...]]:
        index = self.loops.fresh(shape)
        nest = Nest(position=self._position, whole=flatten(index, shape))
        self.steps.append(nest)
        return nest, index

    def _need(self, value: Value, index: Sequence[Index], nest: Nest, space: Index) -> Use:
        use = Use(value, tuple([0 if size == 1 else item for item, size in zip(index, value.shape)]), nest, space)
        if value.node and value.node.primitive in (FULL, IOTA):
            use.term = Computed(())
        else:
            self._uses[value].append(use)
            nest.needs.add(value)
        return use

    def _copy(self, value: Value, buffer: Buffer) -> Nest:
        nest, index = self._nest(value.shape)
        nest.sinks.append(Sink(buffer, nest.whole, self._need(value, index, nest, nest.whole)))
        return nest

    def _buffer(self, value: Value) -> Buffer:
        if value not in self.buffers:
            self.buffers[value] = Buffer("internal", value.shape, value.dtype)
        return self.buffers[value]

    def _home(self, value: Value) -> Buffer:
        """Where it is written. Its readers may have been given a copy."""
        return self._homes.get(value) or self._buffer(value)

    def _placed(self, like: Value, buffer: Buffer) -> Value:
        """A value of its own for what `buffer` holds."""
        value = Value(like.type)
        self.buffers[value] = buffer
        return value

    def _in_memory(self, view: Strided, reader: Planned) -> Strided:
        self._buffer(view.root)
        self._readers[view.root].append(reader)
        return view

    def _distinct(self, uses: Iterable[Use]) -> list[Use]:
        """The uses, brought up to date, without those that repeat another."""
        found: dict[Any, Use] = {}
        for use in uses:
            use.nest, use.index = use.nest.find(), tuple(map(self.loops.resolve, use.index))
            first = found.setdefault((use.value, use.nest, use.index), use)
            if first is not use:
                use.term = Same(first)
        return list(found.values())

    def _position_of(self, use: Use) -> Index:
        return self.loops.resolve(flatten(use.index, use.value.shape))

    # Visiting nodes.

    def _visit(self, node: Node) -> None:
        primitive = node.primitive
        if primitive is CONSTANT:
            (value,) = node.outputs
            self.buffers[value] = Buffer("constant", value.shape, value.dtype, node.params["value"].array)
            self._read_only(value)
            return
        for y in node.outputs:
            self._settle_updates(y)
        uses = self._distinct(use for y in node.outputs for use in self._uses.pop(y, ()))
        wanted = any(y in self.buffers and y.size for y in node.outputs)
        if primitive in (SLICE, GATHER):
            uses = self._before_update(node, uses)
        if is_library_call(node):
            if uses or wanted or any(y in self._homes for y in node.outputs) or primitive.has_effects(node.params):
                self._call(node, self._share(uses))
        elif primitive in VIEWS or primitive in (FULL, IOTA):
            for use in uses:
                self._inline(node, use)
            if wanted:
                self._store(node, [])
        elif not uses and not wanted:
            return
        elif primitive is COMBINE and (node.params.get("parts") or not _is_short(node)):
            self._reduce(node, uses)
        else:
            uses = self._share(uses)
            if wanted or self._refuse(node, self._why_not_inline(node, uses)):
                self._store(node, uses)
            else:
                for use in uses:
                    self._inline(node, use)

    def _read_only(self, value: Value) -> None:
        self._settle_updates(value)
        self._load(self._share(self._distinct(self._uses.pop(value, ()))), [value], [])

    def _refuse(self, node: Node, reason: str | None) -> bool:
        if reason:
            where = f" at {node.location}" if node.location else ""
            name = node.params["op"] + " reduction" if node.primitive is COMBINE else node.primitive.name
            self.refusals.append(f"{name} giving {node.outputs[0].type}{where} is stored: {reason}")
        return reason is not None

    def _why_not_inline(self, node: Node, uses: Sequence[Use]) -> str | None:
        if node.primitive is SCATTER:
            return "it writes at run-time indices"
        budget = self.budget
        if any(use.nest.operations >= budget.max_scalars or use.nest.pointers >= budget.max_params for use in uses):
            return "the kernel would be too large"
        if node.primitive in CHOICES:
            most = max(len(access.cases(node, use.index)) for use in uses[:_MAX_CASES])
            if most > _MAX_CASES or (most > 1 and self._update_depths.get(node.outputs[0], 0) > MOST_SELECTED):
                return "it has too many pieces"
        return self.costs.why_store(node, uses)

    def _inline(self, node: Node, use: Use) -> None:
        """Lets the use's own kernel compute `node`."""
        primitive, index, nest = node.primitive, tuple(map(self.loops.resolve, use.index)), use.nest.find()
        nest.needs.discard(use.value)

        def need(value: Value, index: Sequence[Index]) -> Use:
            return self._need(value, index, nest, use.space)

        if primitive in VIEWS:
            use.term = Same(inner := need(node.inputs[0], access.viewed(node, index)))
            if primitive is RESHAPE:
                self.loops.untangle(inner.index)
            return
        nest.operations += bool(node.inputs)
        if primitive in CHOICES:
            use.term = Chosen([(ranges, need(x, place)) for ranges, x, place in access.cases(node, index)])
        elif primitive is GATHER:
            source, *indices = node.inputs
            view = self._in_memory(access.strided(source, self._stored), nest)
            self._gathers[nest].append((use, view.root))
            nest.needs.add(view.root)
            use.term = Gathered(view, [need(x, index[: x.ndim]) for x in indices])
        elif primitive is COMBINE:
            axes, shape = node.params["axes"], node.inputs[0].shape
            steps = itertools.product(*(range(shape[axis]) for axis in axes))
            use.term = Unrolled([[need(x, access.merged(index, axes, step)) for x in node.inputs] for step in steps])
        else:
            use.term = Computed([need(x, index) for x in node.inputs])

    def _load(self, uses: Iterable[Use], values: Iterable[Value], writers: Sequence[Planned]) -> None:
        """Lets the `uses`, and all other readers of the `values`, wait for the `writers`."""
        readers: list[Planned] = [reader for value in values for reader in self._readers.pop(value, ())]
        for use in uses:
            use.term = Loaded()
            self._buffer(use.value)
            readers.append(use.nest)
        for reader in dict.fromkeys(reader.find() for reader in readers):
            reader.producers += writers

    def _share(self, uses: list[Use]) -> list[Use]:
        """Joins the kernels that need much of one value, so that it is read or computed once."""
        firsts: dict[Nest, Use] = {}
        for use in uses:
            if not use.nest.sealed:
                firsts.setdefault(use.nest, use)
        if len(firsts) < 2:
            return uses
        earlier: dict[int, list[Use]] = defaultdict(list)
        for use in firsts.values():
            size, total = points(symbols(self._position_of(use))), points(self.loops.order(use.space))
            if total <= SMALL or size * 8 >= total:
                others = earlier[size]
                if not any(self._join_at(other, use) for other in reversed(others[-_JOIN_ATTEMPTS:])):
                    others.append(use)
        return self._distinct(uses)

    def _join_at(self, first: Use, second: Use) -> bool:
        a, b = first.nest.find(), second.nest.find()
        places = self._position_of(first), self._position_of(second)
        if all(map(self.loops.is_nest, places)) and not self.joiner.side_by_side(a, b, *places):
            return True
        # Stencils read at offsets, but kernels of one shape still meet the same elements at about the same time.
        alike = self._extents(a.whole) == self._extents(b.whole) and a.rows is None and b.rows is None
        return alike and not self.joiner.side_by_side(a, b, a.whole, b.whole)

    def _extents(self, loops: Index) -> list[int]:
        return [symbol.extent for symbol in self.loops.order(loops)]

    # Storing values.

    def _call(self, node: Node, uses: Sequence[Use]) -> None:
        call = Unfused(position=self._position, node=node, inputs=[], outputs=list(map(self._home, node.outputs)))
        self.steps.append(call)
        updated = {updated_input(node, number): buffer for number, buffer in enumerate(call.outputs)}
        for number, x in enumerate(node.inputs):
            if number in updated:
                self._will_update(x, _Updater(node, call, updated[number]))
                call.inputs.append(Strided(self._placed(x, updated[number]), 0, dense_strides(x.shape)))
                continue
            view: Strided | None = access.strided(x, self._stored)
            if node.primitive is MATMUL and view:
                dense = Strided(x, 0, dense_strides(x.shape))
                view = access.as_matrices(view, x.shape) or access.as_matrices(dense, x.shape)
            elif (isinstance(node.primitive, Control) or node.primitive.takes_dense) and view:
                view = access.as_dense(view, x)
            assert view is not None
            call.inputs.append(self._in_memory(view, call))
        self._load(uses, node.outputs, [call])
        is_earlier_effect = node.primitive.has_effects(node.params) and self._next_ordered is not None
        if not self._awaited and not is_earlier_effect and (isinstance(node.primitive, Control) or may_fail(node)):
            for step in self._first_stores:  # A call that fails leaves its arguments alone.
                step.producers += [call] * (step is not call)
        if node.primitive.has_effects(node.params):
            if self._next_ordered:
                self._next_ordered.producers.append(call)
            self._next_ordered = call

    def _store(self, node: Node, uses: list[Use]) -> None:
        if node.primitive is CONCATENATE:
            self._store_pieces(node, uses)
            return
        result = node.outputs[0]
        if node.primitive in UPDATES and (result in self._homes or is_patch(node, self._update_depths.get(result, 0))):
            self._store_update(node, uses)
            return
        nest, index = self._nest(node.outputs[0].shape)
        guests = self._guests(node, uses)
        for use in guests:
            if self.loops.is_nest(place := self._position_of(use)):
                self.joiner.side_by_side(nest, use.nest, nest.whole, place)
        # A reader that loaded a row's statistic could no longer share a kernel with the reduction behind it.
        later = [use for use in uses if use.nest.find() is not nest and _is_broadcast(use, self.loops)]
        if later and follows_reduction(node) and not self._why_not_inline(node, later):
            for use in later:
                self._inline(node, use)
            uses = [use for use in uses if use.term is None]
        for own in self._host(node, uses, nest, index, nest.whole):
            self._inline(node, own)

    def _guests(self, node: Node, uses: Sequence[Use]) -> list[Use]:
        """One use from each kernel that could also compute and store `node`: it needs it at one index only."""
        by_nest: dict[Nest, list[Use]] = defaultdict(list)
        for use in uses:
            by_nest[use.nest].append(use)
        readers = {reader.find() for y in node.outputs for reader in self._readers.get(y, ())}
        consumers = {*readers, *by_nest}
        single = [group[0] for group in by_nest.values() if len({use.index for use in group}) == 1]
        candidates = [use for use in single if use.nest not in readers][-4 * _JOIN_ATTEMPTS :]
        return [use for use in candidates if len(consumers) == 1 or not use.nest.may_follow(consumers)]

    def _host(self, node: Node, uses: Sequence[Use], nest: Nest, index: Sequence[Index], space: Index) -> list[Use]:
        """Stores from `nest` those results of `node` that other kernels need, and gives the nest's own uses."""
        outside = [use for use in uses if use.nest.find() is not nest]
        self._load(outside, node.outputs, [nest])
        own = {y: Use(y, tuple(index), nest, space) for y in node.outputs}
        needed = {y: own[y] for y in node.outputs if y in self.buffers}
        for y, use in needed.items():
            nest.sinks.append(Sink(self.buffers[y], flatten(index, y.shape), use))
        for use in uses:
            if use.term is None:
                use.term = Same(needed.setdefault(use.value, own[use.value]))
        nest.needs.difference_update(node.outputs)
        return list(needed.values())

    def _reduce(self, node: Node, uses: list[Use]) -> None:
        shape, axes, parts = node.inputs[0].shape, node.params["axes"], node.params.get("parts")
        nest, index = self._nest(shape)
        whole, rest = nest.whole, kept_axes(len(shape), axes)
        place = [index[axis] for axis in rest]
        kept = flatten(place, [shape[axis] for axis in rest])
        over = flatten([index[axis] for axis in axes], [shape[axis] for axis in axes])
        nest.across = is_across(shape, axes)
        reason = "it is split into parts" if parts else "its readers cannot share one kernel"
        if not parts:
            for use in self._guests(node, uses):
                reason = self.joiner.by_rows(nest, kept, over, use.nest, self._position_of(use)) or reason
        if nest.rows is None:
            if self._nests_inside(node, uses):
                self.steps.remove(nest)
                return
            if parts or nest.across or kept == 0:
                nest.loose.append(Loose(kept, over, parts, len(node.inputs) > 1))
            else:
                nest.rows, nest.spaces = kept, [over]
        if any(use.nest.find() is not nest for use in uses):
            self._refuse(node, reason)
        term = Looped(over, [self._need(x, index, nest, whole) for x in node.inputs])
        # The sink of a partial result is placed within its part; the part itself is a matter of the schedule.
        for own in self._host(node, uses, nest, [0, *place] if parts else place, kept):
            own.term = term
        nest.operations += 1

    def _nests_inside(self, node: Node, uses: Sequence[Use]) -> bool:
        """Runs a short reduction at each point of its only reader, if that saves storing a large array."""
        shape, axes = node.inputs[0].shape, node.params["axes"]
        lengths = [shape[axis] for axis in axes]
        if len(uses) != 1 or node.params.get("parts") or any(y in self.buffers for y in node.outputs):
            return False
        use = uses[0]
        around = self.loops.order(use.space)
        if not _is_serial(node) or points(around) > use.value.size or use.value.size <= 64 * SMALL:
            return False
        if not is_across(shape, axes):
            # A loop would gather each vector anew. Written out, the loads move out of the loops around.
            if fits := self.costs.is_expansion(node.inputs[0]):
                self._inline(node, use)
            return fits
        steps = self.loops.fresh(lengths)
        over = flatten(steps, lengths)
        space = nested([*around, *self.loops.order(over)])
        use.term = Looped(
            over, [self._need(x, access.merged(use.index, axes, steps), use.nest, space) for x in node.inputs]
        )
        use.nest.needs.discard(use.value)
        return True

    def _store_pieces(self, node: Node, uses: Sequence[Use]) -> None:
        """Each piece of a concatenation is written straight to its place."""
        result, axis = node.outputs[0], node.params["axis"]
        writers, start = [], 0
        for piece in node.inputs:
            nest = self._copy(piece, self._buffer(result))
            sink = nest.sinks[0]
            sink.position = flatten(sink.use.index, result.shape) + start * dense_strides(result.shape)[axis]
            start += piece.shape[axis]
            writers.append(nest)
        self._load(uses, [result], writers)

    # Updating in place.

    def _store_update(self, node: Node, uses: Sequence[Use]) -> None:
        base, update, *rest = node.inputs
        nest, index = self._nest(update.shape)
        nest.overwrites = nest.sealed = True
        if node.primitive is SCATTER:
            axes, rank = node.params["axes"], rest[0].ndim
            position = flatten(access.merged(index[rank:], axes, [0] * len(axes)), base.shape)
        else:
            position = flatten(access.in_window(node, index), base.shape)
        reads = [(x, index[: x.ndim]) for x in (update, *rest)]
        given = [self._need(x, at, nest, nest.whole) for x, at in reads]
        for use, read in zip(given, reads):
            if use.term is None and self._would_clash(node, position, read):
                self._uses[use.value].remove(use)
                self._set_aside(use.value, [use])
        sink = Sink(self._home(node.outputs[0]), position, given[0])
        if node.primitive is SCATTER:
            strides, sink.op = dense_strides(base.shape), node.params["op"]
            sink.indices = [(use, base.shape[axis], strides[axis]) for use, axis in zip(given[1:], axes)]
        elif rest:
            sink.condition = given[1]
        nest.sinks.append(sink)
        self._will_update(base, _Updater(node, nest, sink.buffer))
        self._load(uses, node.outputs, [nest])

    def _will_update(self, base: Value, updater: _Updater) -> None:
        base = before_reshapes(base)
        updaters = self._updaters[base]
        is_pinned = self._homes.get(base) is updater.buffer
        updaters.insert(0 if is_pinned else len(updaters), updater)
        self._awaited -= is_pinned
        if is_pinned and base.node is None:
            self._first_stores.append(updater.step)

    def _would_clash(self, node: Node, position: Index, operand: hazards.Read) -> bool:
        """Whether an operand of an update should be computed beforehand, since it reads what may be overwritten."""
        base = before_reshapes(node.inputs[0])
        if node.outputs[0] not in self._homes:
            can_be_overwritten = base not in self.buffers and (base in self._stored or base in self._update_depths)
            if not can_be_overwritten or not _is_small_part(node.inputs[1], base, 4):
                return False

        def is_hazard(read: hazards.Read) -> bool:
            value, index = read
            if value is not base:
                overwriter = self._overwriters.get(value)
                return overwriter is not None and overwriter.serial < node.serial
            if index is None or node.primitive is SCATTER:
                return True
            return hazards.may_meet(flatten(index, value.shape), position, value.shape)

        def is_stored(x: Value) -> bool:
            reduced = x.made_by(COMBINE)
            is_long = reduced is not None and not _is_serial(reduced)
            return is_long or x in self._stored or x is base

        return hazards.may_load([operand], node, position, is_stored, is_hazard)

    def _set_aside(self, value: Value, uses: Sequence[Use]) -> None:
        """Lets a kernel of its own store `value` for these uses, and for them alone."""
        copy = self._placed(value, Buffer("internal", value.shape, value.dtype))
        for use in uses:
            use.value = copy
        self._load(uses, [], [self._copy(value, self.buffers[copy])])

    def _before_update(self, node: Node, uses: list[Use]) -> list[Use]:
        """Has a small part of an array read before an update of that array. Gives the uses that are left to plan."""
        source = node.inputs[0]
        while source.node and source.node.primitive in VIEWS:
            source = source.node.inputs[0]
        updaters, part = self._updaters.get(source), node.outputs[0]
        is_kept = self._is_pinned(source) or source.size > SMALL or self._update_depths.get(source, 0) > MOST_SELECTED
        if not updaters or not is_kept or not _is_small_part(part, source, 8):
            return uses
        writer, early, late = updaters[0].step, [], []
        for use in uses:
            if use.nest is not writer and use.nest.may_follow([writer]):
                late.append(use)
            else:
                early.append(use)
                writer.producers += [use.nest] * (use.nest is not writer)
        if late:
            self._set_aside(part, late)
            early += self._uses.pop(part)
            writer.producers.append(early[-1].nest)
        return early

    def _is_pinned(self, base: Value) -> bool:
        return base in self._overwriters

    def _settle_updates(self, base: Value) -> None:
        """Lets one updater of `base` write over it, if all its readers can run first. The others get a copy."""
        if base not in self._updaters or not base.size:
            return
        first, *others = self._updaters.pop(base)
        for updater in others:
            updater.step.producers.append(self._copy(base, updater.buffer))
        step = first.step
        in_memory = {reader.find() for reader in self._readers[base]}
        readers = [
            reader for reader in {*in_memory, *(use.nest.find() for use in self._uses[base])} if reader is not step
        ]
        is_free = self._is_pinned(base) or base not in self.buffers
        if is_free and not self._meets_itself(base, first) and not any(reader.may_follow([step]) for reader in readers):
            self.buffers[base] = first.buffer
            self._readers[base].append(step)
            step.producers += readers
        elif self._is_pinned(base):  # The array stays where it is, and its readers get the copy.
            self.buffers[base] = Buffer("internal", base.shape, base.dtype)
            copy = self._copy(original := self._placed(base, first.buffer), self.buffers[base])
            self._load(self._uses.pop(original), [], [])
            self._load(self._distinct(self._uses.pop(base)), [base], [copy])
            self._readers[base] = [copy]
            step.producers.append(copy)
        else:
            step.producers.append(self._copy(base, first.buffer))

    def _meets_itself(self, base: Value, updater: _Updater) -> bool:
        """Whether the step may read an element of `base` that it has overwritten."""
        node, step, _ = updater
        if not isinstance(step, Nest):
            return step in self._readers[base]
        written = self.loops.resolve(step.sinks[0].position)
        for use in (use for use, root in self._gathers.get(step, ()) if root is base):
            if not hazards.is_in_step((use.value, tuple(map(self.loops.resolve, use.index))), node, written):
                return True
        loads = (self._position_of(use) for use in self._uses[base] if use.nest is step)
        return any(node.primitive is SCATTER or hazards.may_meet(read, written, base.shape) for read in loads)


def _is_small_part(part: Value, whole: Value, ratio: int) -> bool:
    return bool(ratio * part.size <= whole.size)


def _is_serial(node: Node) -> bool:
    """Whether a reduction is short enough to run as a plain loop inside another kernel."""
    return is_short(prod(node.inputs[0].shape[axis] for axis in node.params["axes"]), _MAX_SERIAL)


def _is_broadcast(use: Use, loops: Loops) -> bool:
    return points(loops.order(use.space)) > use.value.size


def _is_short(node: Node) -> bool:
    return is_unrolled(node.inputs[0].shape, node.params["axes"])
