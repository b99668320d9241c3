"""Turns a loop over a few numbers into one kernel, which keeps its carries in registers from step to step.

The body's kernels are written out point by point, and what one of them stores goes straight to those that load it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cinn.lowering.fusion.costs import operation_cost
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.kernel_text import kernel_text
from cinn.lowering.ir.nodes import (
    Accumulate,
    Apply,
    Const,
    Load,
    Param,
    Position,
    Range,
    Reduced,
    Reduction,
    Scalar,
    Scatter,
    Stage,
    Store,
    Within,
    points,
    walk,
)
from cinn.lowering.ir.program import Binding, Buffer, Instruction, Launch, Loop, Nested, Pointer, Program
from cinn.lowering.ir.scalars import Builder
from cinn.prim.symbolic.algebra import Index, Symbol, substitute

_MOST_VISITS = 16_000  # of scalars, in writing out one body
_LAUNCH_WORK = 100  # what a launch costs inside a loop, in additions
_LANES = 4  # the gain that vectors bring to a small kernel
_MOST_POINTS = 64  # of one kernel
_MOST_POINTERS = 200

Point = Mapping[Symbol, int]


@dataclass(eq=False, kw_only=True)
class Repeated(Kernel):
    """A kernel with no rows that runs `steps` times; if `conditional`, only while its first carry is true.

    A step makes its `accesses` in order, and then moves each pointer on by its stride in bytes. Each of the `carries`
    is a load made before the first step, and a store of what takes its place after a step, made after the last.
    """

    steps: int
    conditional: bool
    strides: tuple[int, ...]
    accesses: tuple[Load | Store, ...]
    carries: tuple[tuple[Load, Store], ...]

    @cached_property
    def work(self) -> int:
        """Of one step, in additions."""
        return _work(self.scalars) + len(self.accesses)

    @cached_property
    def text(self) -> str:
        numbers = {scalar: number for number, scalar in enumerate(self.scalars)}
        order = " ".join(f"s{numbers[x]}" if isinstance(x, Load) and x in numbers else "store" for x in self.accesses)
        carried = ", ".join(f"s{numbers.get(load)}" for load, _ in self.carries)
        how = f"{'at most ' * self.conditional}{self.steps} steps; strides {list(self.strides)}"
        return f"{kernel_text(self)}\n  {how}; the last stores carry {carried or 'nothing'}; in order: {order}"


class _TooMuch(Exception):
    """The body is too large to be written out, or does something that only its own kernels can."""


def merge_tiny_loops(program: Program, burst_work: int) -> Program:
    """One launch does at most `burst_work` additions; between launches, a loop can be interrupted."""
    merged = replace(
        program, instructions=tuple(new for old in program.instructions for new in _merged(old, burst_work))
    )
    kernels: dict[str, Kernel] = {}
    for step in (step for each in merged.programs for step in each.instructions):
        if isinstance(step, Launch) and isinstance(step.kernel, Repeated):
            step.kernel = kernels.setdefault(step.kernel.text, step.kernel)
    return merged


def _merged(step: Instruction, burst_work: int) -> Iterator[Instruction]:
    if isinstance(step, Loop) and all(isinstance(inner, Launch) for inner in step.bodies[0].instructions):
        try:
            yield from _Writer(step).instructions(burst_work)
            return
        except _TooMuch:
            pass
    if isinstance(step, Nested):
        step = replace(step, bodies=tuple(merge_tiny_loops(body, burst_work) for body in step.bodies))
    yield step


def _work(scalars: Iterable[Scalar]) -> int:
    return sum(operation_cost(x.op) if isinstance(x, Apply) else not isinstance(x, Const) for x in scalars)


def _points(loops: Sequence[Symbol], around: Point) -> Iterator[Point]:
    return ({**around, **dict(zip(loops, at))} for at in itertools.product(*(range(s.extent) for s in loops)))


def _at(index: Index, point: Point) -> int:
    return substitute(index, point)  # type: ignore[return-value]


def _holds(range_: Range, point: Point) -> bool:
    return 0 <= _at(range_.position, point) < range_.extent


class _Writer:
    """Runs one step symbolically. `cells` has the scalar in each element that does not need to be in memory."""

    def __init__(self, loop: Loop) -> None:
        self.loop, body = loop, loop.bodies[0]
        self.launches: Sequence[Launch] = body.instructions  # type: ignore[assignment]
        self.bindings = dict(zip((*body.inputs, *body.outputs), loop.bindings))
        self.swapped = {body.inputs[number]: body.outputs[number] for number in loop.swaps}
        self.b, self.visits = Builder(), 0
        self.params: dict[tuple[Buffer, bool], Param] = {}
        self.cells: dict[tuple[Buffer, int], Scalar] = {}
        self.loaded: dict[Buffer, dict[tuple[int, Scalar | None], Load]] = {}  # since the last store to the buffer
        self.accesses: list[Load | Store] = []
        self.reductions: dict[tuple[object, ...], list[Scalar]] = {}
        self.in_memory = set(body.inputs).intersection(body.outputs)
        if loop.conditional and 0 not in loop.swaps:
            raise _TooMuch
        for launch in self.launches:
            kernel = launch.kernel
            if kernel.is_symbolic:
                raise _TooMuch
            size = kernel.row_count * max((points(stage.columns) for stage in kernel.stages), default=1)
            unusual = any(isinstance(store, Accumulate) for store in kernel.stores) or isinstance(kernel, Repeated)
            if unusual or size > _MOST_POINTS or (launch.overwrites and len(kernel.stages) > 1):
                raise _TooMuch
            indirect = [x.param for x in kernel.scalars if isinstance(x, Load) and x.operands]
            indirect += [store.param for store in kernel.stores if isinstance(store, Scatter)]
            self.in_memory.update(launch.arguments[param.number].buffer for param in indirect)
        self.rows = set(body.outputs) - set(self.swapped.values())

    def instructions(self, burst_work: int) -> list[Instruction]:
        for launch in self.launches:
            self._run(launch)
        pairs = [(old, new, at) for old, new in self.swapped.items() for at in range(old.nbytes // old.dtype.itemsize)]
        results = [Store(self._param(old, True), at, self._read(new, at)) for old, new, at in pairs]
        carries = []
        for (old, _, at), store in zip(pairs, results):
            if old in self.in_memory:
                self.accesses.append(store)
            else:
                carries.append((self._read(old, at), store))
        stores = [*(x for x in self.accesses if isinstance(x, Store)), *(store for _, store in carries)]
        live = set(walk(operand for store in stores for operand in store.operands))
        bindings = [self.bindings.get(buffer) or Binding(Pointer(buffer), True) for buffer, _ in self.params]
        kernel = Repeated(
            params=tuple(self.params.values()),
            rows=(),
            stages=(Stage((), (), tuple(stores)),),
            along_rows=True,
            label="loop",
            steps=0,
            conditional=self.loop.conditional,
            strides=tuple(binding.stride for binding in bindings),
            accesses=tuple(x for x in self.accesses if isinstance(x, Store) or x in live),
            carries=tuple(carries),  # type: ignore[arg-type]
        )
        separately = 0.0
        for launch in self.launches:
            count = launch.kernel.row_count * max(points(stage.columns) for stage in launch.kernel.stages)
            separately += _LAUNCH_WORK + _work(launch.kernel.scalars) * -(-count // _LANES)
        if kernel.work > 1.5 * separately or not stores or len(bindings) > _MOST_POINTERS:
            raise _TooMuch
        return self._in_bursts(kernel, bindings, max(burst_work // (kernel.work + 8), 1))

    def _in_bursts(self, kernel: Repeated, bindings: list[Binding], burst: int) -> list[Instruction]:
        loop = self.loop
        whole, rest = (None, 0) if loop.length is None else divmod(loop.length, burst)

        def launch(steps: int, pointers: Iterable[Pointer]) -> Launch:
            return Launch(replace(kernel, steps=steps), tuple(pointers), loop.locations, overwrites=True)

        steps: list[Instruction] = []
        if whole != 0:
            # To the body around the kernel, a scanned array is one block of memory, whose start moves.
            inner = {
                at: Buffer("input", at.start.buffer.shape, at.start.buffer.dtype)
                for at in loop.bindings[:1] + tuple(bindings)
            }
            outer = tuple(at._replace(stride=at.stride * burst) for at in inner)
            body = Program(tuple(inner.values()), (), (launch(burst, (Pointer(inner[at]) for at in bindings)),))
            steps.append(replace(loop, bodies=(body,), bindings=outer, length=whole, swaps=()))
        if rest:
            done = (whole or 0) * burst
            steps.append(
                launch(rest, (Pointer(at.start.buffer, at.start.offset + done * at.stride) for at in bindings))
            )
        return steps

    def _param(self, buffer: Buffer, written: bool) -> Param:
        return self.params.setdefault((buffer, written), Param(len(self.params), buffer.dtype, written))

    def _read(self, buffer: Buffer, at: int, offset: Scalar | None = None) -> Scalar:
        self._count()
        if buffer not in self.in_memory:
            return self.cells.get((buffer, at)) or self.b.load(self._param(buffer, False), at)
        loaded = self.loaded.setdefault(buffer, {})
        if (at, offset) not in loaded:
            operands = (offset,) if offset else ()
            loaded[at, offset] = Load(buffer.dtype, operands, frozenset(), self._param(buffer, False), at, ())
            self.accesses.append(loaded[at, offset])
        return loaded[at, offset]

    def _place(self, launch: Launch, access: Load | Store, point: Point) -> tuple[Buffer, int]:
        buffer, offset = launch.arguments[access.param.number]
        if buffer.dtype != access.param.dtype:
            raise _TooMuch
        return buffer, _at(access.index, point) + offset // buffer.dtype.itemsize

    def _run(self, launch: Launch) -> None:
        for row, stage in itertools.product(_points(launch.kernel.rows, {}), launch.kernel.stages):
            if stage.limit is not None:
                raise _TooMuch
            for point in _points(stage.columns, row):
                values = self._values(launch, [x for store in stage.stores for x in store.operands], point)
                for store in stage.stores:
                    buffer, at = self._place(launch, store, point)
                    if buffer not in self.in_memory:
                        self.cells[buffer, at] = values[store.value]
                    if buffer in self.in_memory or buffer in self.rows:
                        made = replace(store, param=self._param(buffer, True), index=at, value=values[store.value])
                        if isinstance(made, Scatter):
                            made = replace(made, offset=values[made.offset], condition=values[made.condition])
                        self.accesses.append(made)
                        self.loaded.pop(buffer, None)

    def _values(self, launch: Launch, roots: Sequence[Scalar], point: Point) -> dict[Scalar, Scalar]:
        b = self.b
        made: dict[Scalar, Scalar] = {}
        for x in walk(roots, opaque=Reduced):
            self._count()
            operands = [] if isinstance(x, Reduced) else [made[operand] for operand in x.operands]
            if isinstance(x, Apply):
                made[x] = b.apply(x.op, *operands, dtype=x.dtype if x.op in ("cast", "bitcast") else None)
            elif isinstance(x, Load):
                there = all(_holds(range_, point) for range_ in x.mask)
                made[x] = self._read(*self._place(launch, x, point), *operands) if there else b.const(0, x.dtype)
            elif isinstance(x, Reduced):
                made[x] = self._reduced(launch, x.operands[0], point)[x.item]
            elif isinstance(x, Within):
                made[x] = b.const(_holds(x.range, point), x.dtype)
            else:
                assert isinstance(x, Const | Position)
                made[x] = b.const(x.value if isinstance(x, Const) else _at(x.index, point), x.dtype)
        return made

    def _reduced(self, launch: Launch, reduction: Scalar, point: Point) -> list[Scalar]:
        assert isinstance(reduction, Reduction)
        key = (launch, reduction, *(point[symbol] for symbol in reduction.depends))
        if key not in self.reductions:
            each = (self._values(launch, reduction.operands, at) for at in _points(reduction.over, point))
            states = [[values[x] for x in reduction.operands] for values in each]
            states.append([self.b.const(x.value, x.dtype) for x in reduction.combiner.identity])
            while len(states) > 1:  # In pairs, which is accurate and keeps the chain of dependent steps short.
                pairs = zip(states[::2], states[1::2])
                unpaired = states[-1:] if len(states) % 2 else []
                states = [*(self.b.combine(reduction.combiner, *pair) for pair in pairs), *unpaired]
            self.reductions[key] = states[0]
        return self.reductions[key]

    def _count(self) -> None:
        self.visits += 1
        if self.visits > _MOST_VISITS:
            raise _TooMuch
