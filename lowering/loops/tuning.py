"""Prepares a loop kernel's statements for a target: checks move out of loops, and loops get vectors and polls."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from cinn.lowering.fusion.costs import operation_cost
from cinn.lowering.ir.nodes import Apply, Position, Scalar, walk
from cinn.lowering.ir.statements import (
    Carry,
    Declare,
    Fail,
    For,
    If,
    Let,
    Memory,
    Read,
    Statement,
    Variable,
    Write,
    blocks,
    defines,
    inside,
)
from cinn.lowering.loops.blocks import Blocks
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.ops.reductions import identity
from cinn.prim.symbolic.algebra import Expr, Index, bounds

POLL_CYCLES = 10_000_000  # between two looks for Ctrl-C
LARGEST_IN_REGISTERS = 256  # bytes of a local array on a GPU
_LONGEST_UNHEEDED = 100_000_000  # cycles, of a loop that does not look for Ctrl-C
_MOST_WIDENED_BYTES = 256 << 10  # of the local arrays of all the lanes
_SUM_BLOCK = 256  # terms of a long sum that are added by themselves, which keeps it about as accurate as one in pairs
_LATENCY = 4  # cycles of a step that carries a float


# Checks.


def hoist_checks(b: Blocks, block: list[Statement]) -> None:
    """A loop whose checks are all linear in its counter makes them once, for the first step that would fail."""
    for statement in list(block):
        for inner in blocks(statement):
            hoist_checks(b, inner)
        if isinstance(statement, For) and not statement.exits and (step := _first_failure(b, statement)) is not None:
            checks = [it for it in statement.body if isinstance(it, Fail)]
            stop = b.scalar(b.on_indices("minimum", step + 1, b.index(statement.stop)))
            block.insert(
                block.index(statement), For(statement.counter, b.scalar(step), stop, [], [*checks], 1, 1, obstacle="")
            )
            statement.body[:] = [it for it in statement.body if not isinstance(it, Fail)]


def _first_failure(b: Blocks, loop: For) -> Index | None:
    checks = [it for it in inside(loop.body) if isinstance(it, Fail)]
    inner = {x for it in inside(loop.body) for x in defines(it)} | {carry.variable for carry in loop.carries}
    if not checks or any(it not in loop.body or not inner.isdisjoint(walk([it.condition, it.fault])) for it in checks):
        return None
    counter, steps = b.index(loop.counter), []
    for condition in (part for it in checks for part in _alternatives(it.condition)):
        facts = b.facts(condition, True)
        if len(facts) != 1 or not isinstance(condition, Apply) or condition.op not in ("lt", "le"):
            return None
        slope = dict(facts[0].terms).get(counter, 0) if isinstance(facts[0], Expr) else 0  # type: ignore[call-overload]
        rest = facts[0] - counter * slope
        if loop.counter in walk([b.scalar(rest)]) or max(map(abs, bounds(rest))) > 2**62:
            return None
        # It fails where `slope * counter + rest >= 0`.
        later = b.scalar((slope - 1 - rest) // slope) if slope > 0 else loop.stop
        steps.append(b.index(b.apply("select", b.below(-1, rest), b.scalar(0), later)))
    return b.on_indices("maximum", reduce(partial(b.on_indices, "minimum"), steps), 0)


def _alternatives(condition: Scalar) -> Iterator[Scalar]:
    if isinstance(condition, Apply) and condition.op == "or":
        for operand in condition.operands:
            yield from _alternatives(operand)
    else:
        yield condition


# Long sums.


def sum_in_blocks(b: Blocks, block: list[Statement], spread: Container[For]) -> None:
    for number, loop in enumerate(block):
        for inner in blocks(loop):
            sum_in_blocks(b, inner, spread)
        if (
            not isinstance(loop, For)
            or loop in spread
            or loop.most_steps <= 4 * _SUM_BLOCK
            or loop.obstacle is not None
        ):
            continue
        is_sum = loop.carries and all(
            carry.fold == "add" and carry.variable.dtype in dtypes.FLOAT for carry in loop.carries
        )
        if is_sum and all(isinstance(it, Let | Read) for it in loop.body):
            block[number] = _in_blocks(b, loop)


def _in_blocks(b: Blocks, loop: For) -> For:
    total, counter = b.index(loop.stop), Variable.of(dtypes.int64)
    count = b.on_indices("minimum", b.on_indices("maximum", total, 0), loop.most_steps)
    number, _ = b.counter(count)
    b.stands_for(counter, number)
    start = number * _SUM_BLOCK
    stop = b.on_indices("minimum", start + _SUM_BLOCK, total)
    own = [replace(c, first=b.const(-0.0, c.first.dtype), result=Variable.of(c.first.dtype)) for c in loop.carries]
    inner = replace(
        loop,
        start=b.scalar(start),
        stop=b.scalar(stop),
        carries=own,
        steps=min(loop.steps, _SUM_BLOCK),
        most_steps=_SUM_BLOCK,
    )
    variables = [Variable.of(carry.first.dtype) for carry in own]
    carries = [
        Carry(x, old.first, b.apply("add", x, new.result), old.result)
        for x, old, new in zip(variables, loop.carries, own)
    ]
    blocks_ = b.scalar((count + (_SUM_BLOCK - 1)) // _SUM_BLOCK)
    return For(
        counter,
        b.scalar(0),
        blocks_,
        carries,
        [inner],
        -(-loop.steps // _SUM_BLOCK),
        -(-loop.most_steps // _SUM_BLOCK),
        obstacle="",
        is_guess=loop.is_guess,
    )


# Vectors.


def neutral(fold: Any, dtype: DType) -> Any:
    """What a carry's `fold` leaves every number alone with, a negative zero included."""
    return dtype.type(-0.0) if fold == "add" and dtype in dtypes.FLOAT else identity(fold, dtype)


def varying(loop: For) -> set[Scalar | Memory]:
    """The variables and local arrays that differ between steps of `loop` that run side by side."""
    found: set[Scalar | Memory] = {loop.counter, *(carry.variable for carry in loop.carries)}
    found.update(it.memory for it in inside(loop.body) if isinstance(it, Declare))
    while True:
        count, known = len(found), dict[Scalar, bool]()

        def varies(*roots: Scalar, known: dict[Scalar, bool] = known) -> bool:
            for x in walk(roots, known):
                known[x] = x in found or any(known[operand] for operand in x.operands)
            return any(known[x] for x in roots)

        for it in inside(loop.body):
            if isinstance(it, Read) and (it.element.memory in found or varies(it.element.offset)):
                found.add(it.variable)
            elif isinstance(it, If):
                found.update(each.variable for each in it.results if varies(it.condition, each.if_true, each.if_false))
            elif isinstance(it, For):
                diverges = varies(it.start, it.stop) or (it.exits and it.carries[0].variable in found)
                found.update([it.counter] * varies(it.start))
                found.update(
                    x for c in it.carries if diverges or varies(c.first, c.following) for x in (c.variable, c.result)
                )
        if len(found) == count:
            return found


def differs(x: Scalar, varied: Container[Scalar | Memory]) -> bool:
    return any(each in varied for each in walk([x]))


def lane_stride(offset: Scalar, loop: For, varied: Container[Scalar | Memory]) -> int | None:
    """How far apart the elements of neighbouring lanes are, if they are evenly spaced."""
    if offset is loop.counter or not differs(offset, varied):
        return int(offset is loop.counter)
    stride = None
    for atom, n in offset.index.terms if isinstance(offset, Position) and isinstance(offset.index, Expr) else ():
        if getattr(atom, "meaning", None) is loop.counter:
            stride = n
        elif any(differs(symbol.meaning, varied) for symbol in atom.symbols):  # type: ignore[attr-defined]
            return None
    return stride


def _own_cycles(it: Statement) -> float:
    if isinstance(it, Let):
        return operation_cost(it.value.op) / 2 if isinstance(it.value, Apply) else 0
    return 0 if isinstance(it, Declare) else 0.7


def _least_step(loop: For) -> float:
    return _LATENCY if any(carry.variable.dtype in dtypes.FLOAT for carry in loop.carries) else 1


def cycles(block: list[Statement], vector_bytes: int = 0) -> float:
    """About how long it takes. With `vector_bytes`, each loop for which that pays is given its `lanes`."""
    total = 0.0
    for it in block:
        if isinstance(it, For):
            total += _loop_cycles(it, vector_bytes)
        else:
            total += _own_cycles(it) + sum(cycles(inner, vector_bytes) for inner in blocks(it)) * 0.6
    return total


def _loop_cycles(loop: For, vector_bytes: int) -> float:
    plain = 2 + loop.steps * max(cycles(loop.body, vector_bytes) + 0.5, _least_step(loop))
    if not vector_bytes or loop.obstacle is not None:
        return plain
    statements = list(inside(loop.body))
    held = [it.element.memory.dtype for it in statements if isinstance(it, Read | Write)]
    held += [it.value.dtype for it in statements if isinstance(it, Let) and it.value.dtype in dtypes.FLOAT]
    natural = vector_bytes // max(max((dtype.itemsize for dtype in held), default=8), 4)
    # Two vectors at once hide the latency of a carry.
    has_chain = any(it.carries for it in (loop, *statements) if isinstance(it, For))
    lanes = min(
        natural * (2 if has_chain and loop.steps >= 8 * natural else 1), 1 << max(loop.steps, 1).bit_length() - 1
    )
    if lanes < 2 or lanes * sum(it.memory.nbytes for it in statements if isinstance(it, Declare)) > _MOST_WIDENED_BYTES:
        return plain
    step = max(_vector_cycles(loop.body, loop, varying(loop), lanes, max(lanes / natural, 1)) + 1, _least_step(loop))
    left = loop.steps % lanes if loop.steps == loop.most_steps else lanes / 2
    together = (
        4
        + 8 * len(loop.carries)
        + (loop.steps - left) / lanes * step
        + left * max(cycles(loop.body), _least_step(loop))
    )
    if together > 0.85 * plain:
        return plain
    for it in statements:
        if isinstance(it, For):
            it.lanes = 1
    loop.lanes = lanes
    return together


def _vector_cycles(
    block: list[Statement], loop: For, varied: set[Scalar | Memory], lanes: int, registers: float
) -> float:
    total = 0.0
    for it in block:
        inner = sum(_vector_cycles(each, loop, varied, lanes, registers) for each in blocks(it))
        if isinstance(it, For):
            diverges = differs(it.stop, varied) or (it.exits and it.carries[0].variable in varied)
            total += 2 + it.steps * max(inner + 1 + diverges * (2 + len(it.carries)) * registers, _least_step(it)) * (
                1.5 if diverges else 1
            )
        elif isinstance(it, Read | Write):
            stride = lane_stride(it.element.offset, loop, varied)
            is_dense = stride == 0 if it.element.memory in varied else stride in (-1, 0, 1)
            total += 0.7 * registers if is_dense else lanes * (1.3 if isinstance(it, Read) else 2)
        elif isinstance(it, Let) and isinstance(it.value, Apply) and it.value.op in ("quot", "rem"):
            total += _own_cycles(it) * lanes
        else:
            total += _own_cycles(it) * registers + inner + 2 * isinstance(it, If | Fail)
    return total


# Ctrl-C.


def add_polls(block: list[Statement], slowness: float = 1) -> float:
    """Gives a bound on the cycles that the block may take without counting them."""
    total = 0.0
    for it in block:
        inner = sum(add_polls(each, slowness) for each in blocks(it)) + 1
        if isinstance(it, For) and it.most_steps * inner * slowness > _LONGEST_UNHEEDED:
            it.poll = math.ceil(inner * slowness)
        else:
            total += it.most_steps * inner if isinstance(it, For) else inner + _own_cycles(it)
    return total
