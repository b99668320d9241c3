"""How many bytes a program moves to and from memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import prod

from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Accumulate, Load, Param, Scatter, points
from cinn.lowering.ir.program import Buffer, Instruction, Launch, LibraryCall, Loop, Nested, Program
from cinn.lowering.ir.statements import For, If, LoopKernel, Read, Statement, Write
from cinn.prim.base.dtypes import uint8
from cinn.prim.symbolic.algebra import Index, bounds, symbols

# The bytes that are moved, by buffer and by whether they are written.
Traffic = dict[tuple[Buffer, bool], int]


LOCAL_ARRAYS = Buffer("internal", (0,), uint8)  # stands for those of a loop kernel
_ON_CHIP_BYTES = 1024


def _elements(kernel: Kernel) -> dict[Param, int]:
    """How many distinct elements each parameter is used for, judged by the number of accesses and their spread."""
    direct: dict[Param, set[Index]] = defaultdict(set)
    counts: dict[Param, int] = defaultdict(int)
    for load in (scalar for scalar in kernel.scalars if isinstance(scalar, Load)):
        if load.operands:
            counts[load.param] += points(load.depends)
        else:
            direct[load.param].add(load.index)
    for stage in kernel.stages:
        for store in stage.stores:
            if isinstance(store, Accumulate):
                counts[store.param] += kernel.parts * store.size
            elif isinstance(store, Scatter):
                counts[store.param] += kernel.row_count * points(stage.columns)
            else:
                direct[store.param].add(store.index)
    for param, indices in direct.items():
        lows, highs = zip(*map(bounds, indices))
        counts[param] += min(sum(points(symbols(index)) for index in indices), max(highs) - min(lows) + 1)
    return counts


def _accessed(block: Iterable[Statement]) -> Counter[tuple[Param | None, bool]]:
    """Every access of a loop kernel counts, apart from those to small arrays, which stay on chip."""
    found = Counter[tuple[Param | None, bool]]()
    for it in block:
        if isinstance(it, Read | Write) and (memory := it.element.memory).nbytes > _ON_CHIP_BYTES * (not memory.param):
            found[memory.param, isinstance(it, Write)] += memory.dtype.itemsize
        elif isinstance(it, If):
            found += _accessed(it.if_true) | _accessed(it.if_false)
        elif isinstance(it, For):
            steps = 1 if it.exits or it.is_guess else it.steps
            found.update({key: nbytes * steps for key, nbytes in _accessed(it.body).items()})
    return found


def traffic(step: Instruction) -> Traffic:
    """Each element that the instruction reads or writes counts once: what it reads again is taken to be on chip."""
    moved: Traffic = defaultdict(int)
    if isinstance(step, Launch) and isinstance(step.kernel, LoopKernel):
        for (param, written), nbytes in _accessed(step.kernel.body).items():
            moved[step.arguments[param.number].buffer if param else LOCAL_ARRAYS, written] += nbytes
    elif isinstance(step, Launch):
        elements = _elements(step.kernel)
        for param, (buffer, _) in zip(step.kernel.params, step.arguments):
            count = elements[param]
            if step.rows is not None and count >= step.kernel.row_count:  # A smaller array is read by every part.
                count = count * len(step.rows) // step.kernel.row_count
            moved[buffer, param.written] += min(count * param.dtype.itemsize, buffer.nbytes)
    else:
        assert isinstance(step, LibraryCall), "only the instructions inside a loop or a branch move anything"
        for written, views in ((False, step.inputs), (True, step.outputs)):
            for v in views:
                count = prod(n for n, stride in zip(v.shape, v.strides) if stride or not n)
                moved[v.start.buffer, written] += count * v.dtype.itemsize
    return dict(moved)


def instruction_bytes(step: Instruction) -> int:
    if isinstance(step, Nested):  # A loop that may end early counts for one step, and a branch at its worst.
        steps = step.length if isinstance(step, Loop) and not step.conditional else None
        return (1 if steps is None else steps) * max(map(bytes_moved, step.bodies))
    return sum(traffic(step).values())


def bytes_moved(program: Program) -> int:
    return sum(map(instruction_bytes, program.instructions))
