"""Strips on CUDA, sized so that a huge value such as attention's scores needs only a window of device memory.

The strips are written out as ordinary instructions, one strip after another: kernels on some of their blocks, and
products of some of their matrices, rows or depth.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from typing import Any

from cinn.lowering.cuda.codegen import codegen
from cinn.lowering.cuda.codegen.geometry import ceil_div
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.program import Buffer, Instruction, Launch, LibraryCall, Nested, Pointer, Program, View
from cinn.lowering.ir.traffic import instruction_bytes
from cinn.lowering.memory import in_place
from cinn.lowering.strips.chains import Chain, fuse_chains
from cinn.lowering.strips.footprint import Footprint, footprint, footprint_of
from cinn.lowering.strips.layout import StripLayout, common_multiple, lay_out, place_windows
from cinn.lowering.strips.members import Divisible
from cinn.prim.base import dtypes
from cinn.prim.symbolic.algebra import Index, Symbol

WINDOW_BYTES = 400 << 20  # of one strip, which leaves each of its steps enough work to fill a device
_MAX_RECOMPUTED = 0.25  # of the chain's traffic
_MOST_STRIPS = 1024
_ALIGNMENT = 256  # A window starts at a multiple of this in its buffer, so every address keeps its alignment.

_Footprints = Callable[[int, int], Footprint | None]


def in_strips(program: Program) -> Program:
    """The same work, with strips in place of the chains that pass more than a window's worth between their steps."""
    instructions = [
        replace(step, bodies=tuple(map(in_strips, step.bodies))) if isinstance(step, Nested) else step
        for step in program.instructions
    ]
    if any(b.role == "internal" and b.nbytes >= WINDOW_BYTES // 2 for step in instructions for b in step.writes):
        footprints = cache(_kernel_footprint)
        parts = fuse_chains([_divided(step, footprints) for step in instructions], WINDOW_BYTES // 2, _cut)
        instructions = [step for part in parts for step in _instructions(part)]
    return replace(program, instructions=tuple(instructions))


def _instructions(part: Any) -> list[Instruction]:
    """A chain's strips, or the instruction of a step that is in none."""
    if isinstance(part, list):
        return part
    return [part.origin] if isinstance(part, Divisible) and part.origin else [part]


@dataclass(eq=False, kw_only=True)
class _Part(Divisible):
    def run(self, first: int, last: int) -> Iterator[Instruction]:
        """What does the units from `first` up to `last`."""
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class _Rows(_Part):
    """A launch, in units of `unit_rows` rows."""

    launch: Launch
    unit_rows: int

    def run(self, first: int, last: int) -> Iterator[Instruction]:
        end = min(last * self.unit_rows, self.launch.kernel.row_count)
        yield replace(self.launch, rows=range(first * self.unit_rows, end))


@dataclass(eq=False, kw_only=True)
class _Product(_Part):
    """A matrix product, whose units are the points of some loops. `axes` has each loop's axis in each array, if any."""

    call: LibraryCall
    extents: list[int]
    axes: list[tuple[int | None, ...]]

    def run(self, first: int, last: int) -> Iterator[Instruction]:
        for box in _boxes(first, last, self.extents):
            views = [*self.call.inputs, *self.call.outputs]
            for span, axes in zip(box, self.axes):
                views = [view if axis is None else _sliced(view, axis, span) for view, axis in zip(views, axes)]
            continues = self.axes[-1][2] is None and box[-1].start > 0  # It is a later part of the depth.
            params = {"accumulate": True} if continues else {}
            yield replace(self.call, params=params, inputs=tuple(views[:2]), outputs=(views[2],))


def _divided(step: Instruction, footprints: Callable[[Kernel, int], _Footprints]) -> Instruction | _Part:
    if isinstance(step, LibraryCall) and step.op == "matmul":
        return _divided_product(step)
    if not isinstance(step, Launch) or not (unit_rows := codegen.geometry(step.kernel).unit_rows):
        return step
    units = ceil_div(step.kernel.row_count, unit_rows)
    return _Rows(
        launch=step,
        unit_rows=unit_rows,
        arguments=step.arguments,
        written=tuple(param.written for param in step.kernel.params),
        units=units,
        unit_cost=instruction_bytes(step) / units,
        footprint=footprints(step.kernel, unit_rows),
        share=Fraction(unit_rows, step.kernel.row_count),
        overwrites=step.overwrites,
        origin=step,
    )


def _kernel_footprint(kernel: Kernel, unit_rows: int) -> _Footprints:
    return lambda argument, block: footprint(kernel, unit_rows * block, kernel.params[argument])


def _divided_product(call: LibraryCall) -> _Product:
    """Whole matrices where those are small. Otherwise rows, or depth if that is how the largest array lies."""
    a, _, c = views = (*call.inputs, *call.outputs)
    *batch, m, k = a.shape
    extents, axes = list(batch), [tuple[int | None, ...]((axis,) * 3) for axis in range(len(batch))]
    largest = max(views[::-1], key=lambda view: math.prod(view.shape[-2:]))
    if not batch or math.prod(largest.shape[-2:]) * c.dtype.itemsize > WINDOW_BYTES // 4:
        is_depth_outer = largest is not c and (largest.strides[-1] > largest.strides[-2]) == (largest is a)
        rows, columns = len(batch), len(batch) + 1
        if is_depth_outer and c.dtype not in dtypes.HALF:  # Half precision would be rounded after each part.
            extents, axes = [*extents, k], [*axes, (columns, rows, None)]
        else:
            extents, axes = [*extents, m], [*axes, (rows, None, rows)]
    units = math.prod(extents)
    return _Product(
        call=call,
        extents=extents,
        axes=axes,
        arguments=tuple(view.start for view in views),
        written=(False, False, True),
        units=units,
        unit_cost=instruction_bytes(call) / units,
        footprint=partial(_product_footprint, views, extents, axes),
        share=Fraction(1, units),
        grain=units // math.prod(batch),
        origin=call,
    )


def _product_footprint(
    views: Sequence[View], extents: Sequence[int], axes: Sequence[tuple[int | None, ...]], argument: int, block: int
) -> Footprint | None:
    if argument == 2 and axes[-1][2] is None:  # No part of the result is complete before the last of the depth.
        return None
    view, loops = views[argument], [Symbol(f"loop{n}", extent) for n, extent in enumerate(extents)]
    along = {each[argument]: loop for each, loop in zip(axes, loops)}
    positions = [along.get(axis) or Symbol(f"axis{axis}", size) for axis, size in enumerate(view.shape)]
    index: Index = sum(position * stride for position, stride in zip(positions, view.strides) if position.extent > 1)
    return footprint_of([index], view.dtype.itemsize, loops, block)


def _boxes(first: int, last: int, extents: Sequence[int]) -> Iterator[list[range]]:
    """The fewest boxes that hold the points from `first` up to `last` of some loops. Each box is one run of points."""
    if first >= last:
        return
    inner = math.prod(extents[1:])
    low, high = ceil_div(first, inner), last // inner

    def within(at: int, first: int, last: int) -> Iterator[list[range]]:
        return ([range(at, at + 1), *box] for box in _boxes(first - at * inner, last - at * inner, extents[1:]))

    if low > high:
        yield from within(high, first, last)
        return
    yield from within(low - 1, first, low * inner)
    if low < high:
        yield [range(low, high), *map(range, extents[1:])]
    yield from within(high, high * inner, last)


def _sliced(view: View, axis: int, span: range) -> View:
    start = Pointer(view.start.buffer, view.start.offset + span.start * view.strides[axis] * view.dtype.itemsize)
    return view._replace(start=start, shape=(*view.shape[:axis], len(span), *view.shape[axis + 1 :]))


def _cut(chain: Chain) -> list[Instruction] | None:
    """A small buffer stays whole, since then no strip computes any of it again."""
    members, private = chain.members, {buffer for buffer in chain.private if buffer.nbytes >= WINDOW_BYTES // 8}
    steps = [member.step for member in members]
    live_bytes = place_windows(steps, {buffer: buffer.nbytes for buffer in private})[1]
    if live_bytes <= WINDOW_BYTES:
        return None
    wanted = max(Fraction(WINDOW_BYTES, live_bytes), Fraction(1, _MOST_STRIPS))
    products = [member for member in members if isinstance(member.step, _Product)]
    quanta = (
        common_multiple([member.step.share * math.lcm(member.step.grain, member.block) for member in products]),
        common_multiple([member.share for member in members]),
        wanted,
    )
    quantum = next(quantum for quantum in quanta if 0 < quantum <= wanted)
    share, total = wanted // quantum * quantum, sum(step.units * step.unit_cost for step in steps)
    while share < 1:  # Taller strips recompute less.
        layout = lay_out(members, private, share, in_order=True)
        assert layout is not None
        sizes = {buffer: int((high - low).max()) for buffer, (low, high) in layout.spans.items()}
        window_bytes = place_windows(steps, sizes)[1]
        if 2 * window_bytes > live_bytes:  # A strip starts before the last has ended, so this would save nothing.
            return None
        if window_bytes > max(1.5 * share * live_bytes, 2 * chain.bytes_if_split):
            return None  # Some step needs far more than its share, and the chain does better without it.
        if layout.cost <= total * (1 + _MAX_RECOMPUTED):
            return list(_written_out(steps, layout))
        share *= 2
    return None


def _written_out(steps: Sequence[_Part], layout: StripLayout) -> Iterator[Instruction]:
    for strip in range(layout.strips):
        windows = _windows(layout.spans, strip)
        for step, (first, last) in zip(steps, layout.ranges):
            if first[strip] < last[strip]:
                yield from (in_place.renamed(part, windows) for part in step.run(int(first[strip]), int(last[strip])))


def _windows(spans: Mapping[Buffer, Footprint], strip: int) -> dict[Buffer, Pointer]:
    """For each private buffer, where its byte 0 would be in a new buffer that holds only the strip's span."""
    windows = {}
    for buffer, (low, high) in spans.items():
        start = int(low[strip]) & -_ALIGNMENT
        length = max(ceil_div(int(high[strip]) - start, buffer.dtype.itemsize), 0)
        windows[buffer] = Pointer(Buffer("internal", (length,), buffer.dtype), -start)
    return windows
