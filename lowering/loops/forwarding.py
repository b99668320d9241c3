"""Keeps in a register what one step of a loop writes and the next reads, so that it need not wait for memory."""

from __future__ import annotations

from cinn.lowering.ir.nodes import Scalar, walk
from cinn.lowering.ir.statements import (
    Carry,
    Declare,
    Element,
    Fail,
    For,
    If,
    Read,
    Selected,
    Statement,
    Variable,
    Write,
    blocks,
    defines,
    inside,
)
from cinn.lowering.loops.blocks import Blocks
from cinn.prim.symbolic.algebra import substitute


def forward_writes(b: Blocks, block: list[Statement]) -> None:
    for loop in list(block):
        for inner in blocks(loop):
            forward_writes(b, inner)
        if isinstance(loop, For) and loop.obstacle is not None and not loop.exits:
            for read, write in _recurrences(b, loop):
                block.insert(block.index(loop), first := _first_read(b, loop, read))
                loop.body.remove(read)
                result = Variable.of(read.variable.dtype)
                loop.carries.append(Carry(read.variable, first.results[0].variable, write.value, result))


def _recurrences(b: Blocks, loop: For) -> list[tuple[Read, Write]]:
    """Each read that finds what the only write to its array has stored one step earlier."""
    statements, counter = list(inside(loop.body)), b.index(loop.counter)
    inner: set[Scalar] = {x for it in statements for x in defines(it)} | {carry.variable for carry in loop.carries}
    found = []
    for number, write in enumerate(loop.body):
        if not isinstance(write, Write) or not _is_linear(b, write.element, loop, inner):
            continue
        memory = write.element.memory
        if sum(isinstance(it, Write) and it.element.memory is memory for it in statements) > 1:
            continue
        earlier = substitute(b.index(write.element.offset), {counter: counter - 1})  # type: ignore[dict-item]
        for read in loop.body[:number]:
            if isinstance(read, Read) and read.element.memory is memory and b.index(read.element.offset) == earlier:
                found.append((read, write))
    is_safe = not any(isinstance(it, Fail | Declare) for it in loop.body)  # A check may be what makes a read safe.
    return found if is_safe else []


def _is_linear(b: Blocks, element: Element, loop: For, inner: set[Scalar]) -> bool:
    """Whether its offset changes from step to step by the counter alone."""
    rest = b.scalar(substitute(b.index(element.offset), {b.index(loop.counter): 0}))  # type: ignore[dict-item]
    return (inner | {loop.counter}).isdisjoint(walk([rest]))


def _first_read(b: Blocks, loop: For, read: Read) -> If:
    at_start = {b.index(loop.counter): b.index(loop.start)}
    offset = b.scalar(substitute(b.index(read.element.offset), at_start))  # type: ignore[arg-type]
    first = Read(Variable.of(read.variable.dtype), read.element._replace(offset=offset))
    chosen = Selected(Variable.of(first.variable.dtype), first.variable, b.const(0, first.variable.dtype))
    return If(b.builder.apply("lt", loop.start, loop.stop), [first], [], [chosen])
