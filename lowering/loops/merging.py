"""Decides whether a loop and all that it holds become one kernel, and if so puts a node for it in the graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cinn.lowering.ir.nodes import Const, Param
from cinn.lowering.ir.program import LoopNote
from cinn.lowering.ir.statements import (
    Declare,
    For,
    LoopKernel,
    Memory,
    Read,
    Statement,
    Variable,
    Write,
    blocks,
    inside,
)
from cinn.lowering.ir.target import Budget
from cinn.lowering.library.waiting import AWAIT
from cinn.lowering.loops import tuning
from cinn.lowering.loops.forwarding import forward_writes
from cinn.lowering.loops.held import Held, TooLarge
from cinn.lowering.loops.operations import has_rule
from cinn.lowering.loops.translation import STATEMENTS, Translator, is_in_memory
from cinn.lowering.passes.chains import UPDATES, with_aliases
from cinn.prim.base import dtypes
from cinn.prim.control.bodies import FREE, Control
from cinn.prim.control.loop import LOOP
from cinn.prim.control.ranges import value_range
from cinn.prim.core.graph import Graph, build, rebind, subgraphs
from cinn.prim.core.ir import ArrayType, Node, Primitive, Value
from cinn.prim.ops.checks import CHECK
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import ELEMENTWISE, eq, ne, nextafter, select
from cinn.prim.ops.indexing import GATHER, gather
from cinn.prim.ops.layout import SLICE, concatenate, reshape, slice_
from cinn.prim.ops.literals import FULL
from cinn.prim.ops.reductions import MATMUL, arg_reduce, reduce
from cinn.prim.symbolic.sizes import is_empty, is_symbolic, typical

_MOST_NODES = 6000
_MOST_LOCAL_BYTES = 512 << 20  # of all the units that run at once
_GUESSED_STEPS = 100_000  # of an outermost loop with no bound
_GPU_SLOWNESS = 8  # One thread of a GPU takes about this many times as long as a core.


class MergedLoop(Control):
    """Runs `kernel`. It updates its first `carries` inputs in place, and its last input is a fault, or 0."""

    name = "merged_loop"

    def infer(self, *inputs: ArrayType, carries: int, results: tuple[ArrayType, ...], **_: Any) -> list[ArrayType]:
        return [*inputs[:carries], *results]

    def has_effects(self, params: dict[str, Any]) -> bool:
        return False

    def may_not_end(self, params: dict[str, Any]) -> bool:
        return bool(params["kernel"].is_long)


MERGED_LOOP = MergedLoop()


def merged_loop(inputs: Sequence[Value], params: dict[str, Any], budget: Budget) -> list[Value] | str:
    """The loop's results, or why it is better left to launch kernels of its own."""
    nodes = list(_at_any_depth(params["body"]))
    for node in nodes:
        is_known = has_rule(node) or node.primitive in STATEMENTS
        if not is_known or (node.primitive is nextafter and node.outputs[0].dtype in dtypes.HALF):
            return f"it calls `{node.primitive.name}`"
    widest = max(map(_points, nodes), default=0)
    if widest > budget.parallel_step_points or len(nodes) > _MOST_NODES:
        return "a step works on large arrays" if len(nodes) <= _MOST_NODES else "a step is very long"
    try:
        return _Merger(inputs, params, budget, widest).results()
    except TooLarge as reason:
        return str(reason)


def _at_any_depth(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in subgraphs(node):
            yield from _at_any_depth(inner)


def _points(node: Node) -> int:
    primitive: Primitive = node.primitive
    if isinstance(primitive, Control) or primitive in FREE or primitive is SLICE:
        return 0
    if primitive is MATMUL:  # Its loops are as good as a library's only while they are short.
        return int(typical(node.inputs[0].size * node.outputs[0].shape[-1]) // 4)
    values = (
        node.inputs[1:2]
        if primitive in UPDATES
        else node.outputs
        if primitive is GATHER
        else (*node.inputs, *node.outputs)
    )
    return int(max(typical(x.size) for x in values))


class _Merger:
    def __init__(self, inputs: Sequence[Value], params: dict[str, Any], budget: Budget, widest: int) -> None:
        self.inputs, self.budget, self.t = inputs, budget, Translator()
        graph = build(lambda *xs: LOOP.bind(*xs, **params), [x.type for x in inputs])
        (self.node,) = with_aliases(graph, least_bytes=0).nodes
        body, self.count = self.node.params["body"], params["carries"]
        self.updated = [n for n in range(self.count) if is_in_memory(body, n)]
        self.given: dict[Memory, Value] = {}  # what the kernel reads or updates, with the updated in front
        self.made: dict[Memory, ArrayType] = {}
        held = {n: self._operand(n) for n in [*self.updated, *(n for n in range(len(inputs)) if n not in self.updated)]}
        stacks = [self._result(y.type) for y in self.node.outputs[self.count :]]
        self.last = self.t.loop_of(self.node, [held[n] for n in range(len(inputs))], stacks)
        loops = [it for it in self.t.statements if isinstance(it, For) and it.is_users]
        self.top = loops[0] if loops else None
        self.spread = self._spread(widest) if self.top else ()

    def _operand(self, number: int) -> Held:
        x, t = self.inputs[number], self.t
        if number not in self.updated and x.node and x.node.primitive is FULL:
            return t.computed(x.node, [])
        self.given[memory := self._memory(x.type)] = x
        if x.shape:
            return t.in_memory(memory)
        held = t.snapshot(t.in_memory(memory))
        if x.dtype == dtypes.int64 and not is_symbolic(*(limits := value_range(x))):
            t.stands_for(t.cells(held)[0], t.unknown(limits))
        return held

    def _memory(self, type_: ArrayType) -> Memory:
        return Memory(type_.dtype, self.t.extents(type_.shape), math.prod(map(typical, type_.shape)))

    def _result(self, type_: ArrayType) -> Held:
        self.made[memory := self._memory(type_)] = type_
        return self.t.in_memory(memory)

    # Choosing.

    def _spread(self, widest: int) -> tuple[For, ...]:
        """The loops whose steps are shared out."""
        top, budget = self.top, self.budget
        assert top is not None
        if top.is_guess:
            top.steps = _GUESSED_STEPS
        is_even = all(len({c.fold for c in top.carries if c.result in x.cells}) <= 1 for x in self.last if x.cells)
        is_alone = not any(isinstance(it, Write) for it in inside(x for x in self.t.statements if x is not top))
        spread = [top] if top.obstacle is None and is_even and top.steps > 1 else []
        while budget.on_gpu and spread and is_alone and (inner := _only_loop(spread[-1])):
            spread.append(inner)
        if math.prod(loop.steps for loop in spread) < budget.parallel_rows:
            others = (it for it in inside(top.body) if isinstance(it, For) and it.obstacle is None and it not in spread)
            if widest > budget.step_points or any(tuning.cycles([it]) > budget.thread_cycles for it in others):
                raise TooLarge("a step has enough work of its own to share out")
        return tuple(spread)

    def _units(self, local_bytes: int) -> int:
        budget = self.budget
        steps = math.prod(min(loop.most_steps, 4 * loop.steps) for loop in self.spread)
        if budget.on_gpu:
            units = min(steps, budget.loop_units, max(_MOST_LOCAL_BYTES // max(local_bytes, 1), 1))
        else:  # Each unit should fill its vectors, and pay for its start.
            steps //= max((4 * loop.lanes if loop.lanes > 1 else 1 for loop in self.spread), default=1)
            units = min(steps, budget.loop_units, int(self.cycles // 2000))
        if local_bytes > _MOST_LOCAL_BYTES:
            raise TooLarge("a step needs large arrays")
        return max(units, 1)

    # Finishing.

    def results(self) -> list[Value]:
        t, budget = self.t, self.budget
        tuning.hoist_checks(t, t.statements)
        forward_writes(t, t.statements)
        tuning.sum_in_blocks(t, t.statements, self.spread)
        self.cycles = tuning.cycles(t.statements, budget.vector_bytes())
        tuning.add_polls(t.statements, _GPU_SLOWNESS if budget.on_gpu else 1)
        local = [it.memory for it in inside(t.statements) if isinstance(it, Declare)]
        large = sum(-(-x.nbytes // 8) * 8 for x in local if x.nbytes > tuning.LARGEST_IN_REGISTERS)
        units, unit = self._units(large), Variable.of(dtypes.int64)
        self.spread = self.spread if units > 1 else ()
        t.stands_for(unit, t.counter(units)[0])
        folds = {
            n: self._keep_scalars(x, units, unit)
            for n, x in enumerate(self.last[: self.count])
            if n not in self.updated
        }
        status = self._result(ArrayType((units, 3), dtypes.uint64)) if t.complaints else None
        scratch = self._result(ArrayType((units * large // 8,), dtypes.uint64)) if large and budget.on_gpu else None
        kernel, operands = self._kernel(unit, units, status, scratch)
        stacks = len(self.node.outputs) - self.count
        outputs = MERGED_LOOP.bind(
            *operands,
            carries=len(self.updated),
            results=tuple(self.made.values()),
            kernel=kernel,
            notes=self._notes(),
            copies=tuple(t.copies),
        )
        updated, made = dict(zip(self.updated, outputs)), iter(outputs[len(self.updated) :])
        results = [next(made) for _ in range(stacks)]
        updated |= {n: _combined(next(made), self.inputs[n], fold) for n, fold in folds.items()}
        if kernel.stop and outputs:
            AWAIT.bind(operands[-2], outputs[0])
        if status:
            _report(next(made), list(t.complaints))
        return [*(updated[n] for n in range(self.count)), *results]

    def _keep_scalars(self, x: Held, units: int, unit: Variable) -> str | None:
        """Has each unit store its own result for a carry. Gives the primitive that combines those."""
        t, fold = self.t, None
        for carry in self.top.carries if self.top and self.spread else ():
            if carry.result in (x.cells or ()):
                fold, carry.first = carry.fold, t.const(tuning.neutral(carry.fold, x.dtype), x.dtype)
        target = self._result(ArrayType((units, *x.shape), x.dtype))  # type: ignore[arg-type]
        t.assign(t.row(target, t.index(unit) if units > 1 else 0), x)
        return fold

    def _kernel(
        self, unit: Variable, units: int, status: Held | None, scratch: Held | None
    ) -> tuple[LoopKernel, list[Value]]:
        t = self.t
        given = self.given | {memory: rebind(node, [])[0] for memory, node in t.constants.items()}
        body: list[Statement] = list(t.statements)
        if t.sizes:
            table = Memory(dtypes.int64, (len(t.sizes),), len(t.sizes))
            given[table] = concatenate([full((1,), size, dtypes.int64) for size in t.sizes.values()], 0)
            body[:0] = [Read(variable, t.element(table, (n,))) for n, variable in enumerate(t.sizes)]
        kernel = LoopKernel(params=(), body=body, unit=unit, units=units, spread=self.spread, cycles=self.cycles)
        stop = Memory(dtypes.int32, (), 1)
        if kernel.is_long and self.budget.on_gpu:
            given[stop] = full((), 0, dtypes.int32)
        if kernel.is_long:  # What a failed check has left behind may make it run for ever.
            given[fault := Memory(dtypes.uint64, (), 1)] = full((), 0, dtypes.uint64)
            body.insert(0, Read(before := Variable.of(dtypes.uint64), t.element(fault, ())))
            for loop in (it for it in body if isinstance(it, For)):
                loop.stop = t.builder.apply(
                    "select", t.builder.apply("eq", before, t.const(0, dtypes.uint64)), loop.stop, t.scalar(0)
                )
        memories = [*given, *list(given)[: len(self.updated)], *self.made]
        params = tuple(Param(number, memory.dtype, number >= len(given)) for number, memory in enumerate(memories))
        for memory, param in zip(memories, params):
            memory.param = param
        status_param, scratch_param = (x.memory.param if x else None for x in (status, scratch))
        kernel = replace(kernel, params=params, status=status_param, scratch=scratch_param, stop=stop.param)
        return kernel, list(given.values())

    def _notes(self) -> tuple[LoopNote, ...]:
        notes = []

        def visit(block: list[Statement], within: str | None) -> None:
            for it in block:
                inner = within
                if isinstance(it, For):
                    ways = [
                        *["parallel"] * (it in self.spread),
                        *[f"vectorised with {it.lanes} lanes"] * (it.lanes > 1),
                    ]
                    inner = within or (ways and ("a parallel" if it in self.spread else "a vectorised")) or None
                    idle = f"it lies in {within} loop" if within else "it has too little work to share out"
                    why = (
                        "its steps are independent" if ways else it.obstacle or f"its steps are independent, but {idle}"
                    )
                    notes.extend([LoopNote(" and ".join(ways) or "serial", why, it.location)] * it.is_users)
                for each in blocks(it):
                    visit(each, inner)

        visit(self.t.statements, None)
        return tuple(notes)


def _only_loop(outer: For) -> For | None:
    """The loop in `outer` whose steps may each be given a thread, which then repeats the rest of `outer`'s step."""
    loops = [it for it in outer.body if isinstance(it, For)]
    if (
        len(loops) != 1
        or outer.carries
        or loops[0].carries
        or loops[0].obstacle is not None
        or loops[0].steps != loops[0].most_steps
    ):
        return None
    written = {it.element.memory for it in inside(outer.body) if isinstance(it, Write)}
    rest = list(inside(it for it in outer.body if it is not loops[0]))
    is_clear = not any(
        isinstance(it, Write | Declare) or (isinstance(it, Read) and it.element.memory in written) for it in rest
    )
    return loops[0] if is_clear and isinstance(loops[0].stop, Const) else None


def _combined(results: Value, first: Value, fold: str | None) -> Value:
    if fold is None or is_empty(results.shape):
        return reshape(slice_(results, (0,) * results.ndim, (1, *first.shape)), first.shape)
    return ELEMENTWISE[fold](first, reduce(fold, results, [0]))


def _report(status: Value, complaints: Sequence[Any]) -> None:
    """Checks that raise what the unit at the earliest step has recorded."""
    units = status.shape[0]
    faults, sites, steps = (reshape(slice_(status, (0, n), (units, 1)), (units,)) for n in range(3))
    first = arg_reduce("minimum", select(ne(faults, 0), steps, 2**64 - 1), 0)
    fault, site = (gather(x, [first], [0]) if units > 1 else reshape(x, ()) for x in (faults, sites))
    for number, complaint in enumerate(complaints):
        CHECK.bind(select(eq(site, number), fault, 0), complaint=complaint)
