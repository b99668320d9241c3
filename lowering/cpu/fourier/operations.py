"""Generates the operations that a Fourier transform is made of. Sizes and strides reach them at run time.

A unit is as many lines as a vector has lanes. `load` puts them side by side in scratch, where a slot holds the vector
of real parts and then that of imaginary parts. The others work on the slots in place, with no shuffle, until `store`.
Scratch begins with where each lane's line is read, and where it is written.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg, i64, vector
from cinn.lowering.cpu.math.lanes import Lanes, mad

VECTOR_BYTES = 32  # With wider vectors, the addresses of the lines would not fit in registers.
SLOT_BYTES = 2 * VECTOR_BYTES
FIRST_SLOT = 128
WORDS = 5  # of an operation: its address, and its parameters
ADJACENT, APART, SINGLE = range(3)  # how the two numbers of a point lie in an array; or there is only a real one
_PLAN, _WORDS, _SCRATCH = Reg("ptr", "%plan"), Reg("ptr", "%words"), Reg("ptr", "%scratch")


class _Complex(NamedTuple):
    re: Lanes
    im: Lanes

    def plus(self, other: _Complex) -> _Complex:
        return _Complex(self.re + other.re, self.im + other.im)

    def minus(self, other: _Complex) -> _Complex:
        return _Complex(self.re - other.re, self.im - other.im)

    def plus_scaled(self, other: _Complex, factor: Lanes | float) -> _Complex:
        return _Complex(mad(other.re, factor, self.re), mad(other.im, factor, self.im))

    def times(self, re: Lanes | float, im: Lanes | float) -> _Complex:
        return _Complex(mad(self.re, re, -(self.im * im)), mad(self.re, im, self.im * re))

    def butterfly(self, other: _Complex, is_turned: bool = False) -> tuple[_Complex, _Complex]:
        """The sum and the difference, where `other` is first multiplied by -i if it `is_turned`."""
        if is_turned:
            return _Complex(self.re + other.im, self.im - other.re), _Complex(self.re - other.im, self.im + other.re)
        return self.plus(other), self.minus(other)


class _Writer(LlvmFunction):
    """A function on floats of `item` bytes. Tables are found by their distance from the start of the plan."""

    def __init__(self, item: int, header: str = f"{_WORDS}, {_PLAN}, {_SCRATCH}") -> None:
        super().__init__(f"void @routine({header}) nounwind")
        self.item, self.lanes, self.element = item, VECTOR_BYTES // item, "float" if item == 4 else "double"
        self.vector = vector(self.element, self.lanes)

    def read(self, type_: str, base: Reg, index: Reg | int = 0) -> Reg:
        return self.let(type_, f"load {type_}, {self.address(type_, base, index)}, align {self.item}")

    def write(self, value: Reg, address: Reg) -> None:
        self.do(f"store {value}, {address}, align {self.item}")

    def at(self, base: Reg, offset: Reg | int) -> Reg:
        return self.address("i8", base, offset)

    def parameters(self) -> list[Reg]:
        return [self.read("i64", _WORDS, n) for n in range(1, WORDS)]

    def slot(self, offset: Reg | int) -> tuple[Reg, Reg]:
        start = self.at(self.at(_SCRATCH, FIRST_SLOT), offset)
        return start, self.at(start, VECTOR_BYTES)

    def get(self, slot: Sequence[Reg]) -> _Complex:
        return _Complex(*(Lanes(self, self.read(self.vector, part)) for part in slot))

    def put(self, z: _Complex, slot: Sequence[Reg]) -> None:
        for part, address in zip(z, slot):
            self.write(part.reg, address)

    def twiddle(self, table: Reg, number: int = 0) -> list[Lanes]:
        parts = (self.read(self.element, table, 2 * number + part) for part in range(2))
        return [Lanes(self, self.splat(part, self.lanes)) for part in parts]

    def module(self) -> str:
        self.do("ret void")
        return native.module_text(self.preamble, [self.text()])


def driver(item: int) -> str:
    """Runs units `first` to `last`. A last unit with too few lines repeats one, and stores the same bits again.

    The plan has the numbers of lines, of batch axes and of operations, then each axis's size and two strides, from the
    innermost, and then the operations.
    """
    f = _Writer(item, f"ptr %arguments, i64 %first, i64 %last, {_SCRATCH}")
    plan, *arrays = (f.read("ptr", Reg("ptr", "%arguments"), n) for n in range(3))
    lines, rank, count = (f.read("i64", plan, n) for n in range(3))
    axes_end = f.binary("add", f.binary("mul", rank, 3), 3)
    with f.loop(Reg("i64", "%first"), Reg("i64", "%last")) as unit:
        with f.loop(0, f.lanes) as lane:
            line = f.binary("add", f.binary("mul", unit.index, f.lanes), lane.index)
            with f.loop(3, axes_end, 3, [f.intrinsic("smin", line, f.binary("sub", lines, 1)), *arrays]) as axis:
                size, *strides = (f.read("i64", f.address("i64", plan, axis.index), n) for n in range(3))
                rest, *starts = axis.values
                place = f.binary("urem", rest, size)
                moved = (f.at(start, f.binary("mul", place, stride)) for start, stride in zip(starts, strides))
                axis.next = [f.binary("udiv", rest, size), *moved]
            for side, start in enumerate(axis.values[1:]):
                f.write(start, f.address("ptr", _SCRATCH, f.binary("add", lane.index, side * f.lanes)))
        with f.loop(axes_end, f.binary("add", axes_end, f.binary("mul", count, WORDS)), WORDS) as operation:
            words = f.address("i64", plan, operation.index)
            f.do(f"call void {f.read('ptr', words).name}({words}, {plan}, {_SCRATCH})")
    return f.module()


def _parts(lanes: int) -> list[list[int]]:
    """Where the real and the imaginary parts are among pairs, in the order of lanes that needs the fewest shuffles."""
    per_half = lanes // 4
    pairs = [v * lanes // 2 + half * per_half + n for half in range(2) for v in range(2) for n in range(per_half)]
    return [[2 * pair + part for pair in pairs] for part in range(2)]


def load(item: int, form: int) -> str:
    """Reads `count` points, `step` bytes apart and with a `gap` between their parts, into the slots of a table."""
    f = _Writer(item)
    count, step, gap, slots = f.parameters()
    starts = [f.read("ptr", _SCRATCH, lane) for lane in range(f.lanes)]
    with f.loop(0, count, 1, [i64(0)]) as loop:
        pieces = []
        for start in starts:
            first = f.at(start, loop.values[0])
            if form == ADJACENT:
                pieces.append(f.read(vector(f.element, 2), first))
            else:
                re = f.read(f"<1 x {f.element}>", first)
                im = f.read(re.type, f.at(first, gap)) if form == APART else Reg(re.type, "zeroinitializer")
                pieces.append(f.shuffle(re, im, [0, 1]))
        while len(pieces) > 2:
            pieces = [f.shuffle(a, b, range(4 * f.lanes // len(pieces))) for a, b in zip(pieces[::2], pieces[1::2])]
        z = _Complex(*(Lanes(f, f.shuffle(pieces[0], pieces[1], picks)) for picks in _parts(f.lanes)))
        f.put(z, f.slot(f.read("i64", f.at(_PLAN, slots), loop.index)))
        loop.next = [f.binary("add", loop.values[0], step)]
    return f.module()


def store(item: int, form: int) -> str:
    """The reverse of `load`, from the slots in their order."""
    f = _Writer(item)
    count, step, gap, _ = f.parameters()
    starts = [f.read("ptr", _SCRATCH, f.lanes + lane) for lane in range(f.lanes)]
    order = [place for part in _parts(f.lanes) for place in part]
    with f.loop(0, f.binary("mul", count, SLOT_BYTES), SLOT_BYTES, [i64(0)]) as loop:
        z = f.get(f.slot(loop.index))
        pairs = f.shuffle(z.re.reg, z.im.reg, [order.index(n) for n in range(2 * f.lanes)])
        for lane, start in enumerate(starts):
            first = f.at(start, loop.values[0])
            if form == ADJACENT:
                f.write(f.shuffle(pairs, pairs, [2 * lane, 2 * lane + 1]), first)
            else:
                for part, address in enumerate((first, f.at(first, gap)) if form == APART else (first,)):
                    f.write(f.shuffle(pairs, pairs, [2 * lane + part]), address)
        loop.next = [f.binary("add", loop.values[0], step)]
    return f.module()


def stage(item: int, radix: int, is_first: int) -> str:
    """Joins each `radix` transforms of `span` bytes into one, up to `end`. `swapped` parts give the inverse."""
    f = _Writer(item)
    span, end, swapped, twiddles = f.parameters()
    re, im = f.slot(0)
    origins = f.at(re, swapped), f.at(im, f.binary("sub", i64(0), swapped))
    span = i64(SLOT_BYTES) if is_first else span
    distances = [f.binary("mul", span, n) for n in range(radix + 1)]
    # The loop's own index counts steps, because a block's length is not known when this is compiled.
    with f.loop(0, f.binary("udiv", end, distances[-1])) as block:
        starts = [f.at(origin, f.binary("mul", block.index, distances[-1])) for origin in origins]
        with f.loop(0, span, SLOT_BYTES, [f.at(_PLAN, twiddles)]) as loop:
            firsts = [f.at(start, loop.index) for start in starts]
            slots = [[f.at(first, distance) for first in firsts] for distance in distances[:-1]]
            zs = list(map(f.get, slots))
            if not is_first:
                zs[1:] = [z.times(*f.twiddle(loop.values[0], n)) for n, z in enumerate(zs[1:])]
            for z, slot in zip(_transformed(zs), slots):
                f.put(z, slot)
            loop.next = [f.at(loop.values[0], 2 * item * (radix - 1))]
    return f.module()


def prime_stage(item: int) -> str:
    """As `stage`, for a prime too large to write out. Its table has the radix, then that many roots, then the twiddles.

    The sums and differences of mirrored points wait in the slots past the end.
    """
    f = _Writer(item)
    span, end, swapped, table = f.parameters()
    pair, (re, im) = vector(f.element, 2), f.slot(0)
    origins = f.at(re, swapped), f.at(im, f.binary("sub", i64(0), swapped))
    radix = f.convert("fptosi", f.read(f.element, table := f.at(_PLAN, table)), "i64")
    roots, stop = f.address(pair, table, 1), f.binary("add", f.binary("lshr", radix, 1), 1)

    def spare(n: Reg, side: int) -> tuple[Reg, Reg]:
        return f.slot(f.binary("add", end, f.binary("mul", f.binary("add", f.binary("shl", n, 1), side), SLOT_BYTES)))

    def both_ends(start: Reg, n: Reg) -> list[tuple[Reg, list[Reg]]]:
        places = [(m, f.binary("add", start, f.binary("mul", m, span))) for m in (n, f.binary("sub", radix, n))]
        return [(m, [f.at(origin, offset) for origin in origins]) for m, offset in places]

    def regs(*zs: _Complex) -> list[Reg]:
        return [part.reg for z in zs for part in z]

    def numbers(values: Sequence[Reg]) -> list[_Complex]:
        return [_Complex(Lanes(f, re), Lanes(f, im)) for re, im in zip(values[::2], values[1::2])]

    def butterfly(start: Reg, twiddles: Reg) -> None:
        first = f.get(home := [f.at(origin, start) for origin in origins])
        with f.loop(1, stop, 1, regs(first)) as n:
            a, b = (
                f.get(slot).times(*f.twiddle(f.address(pair, twiddles, m))) for m, slot in both_ends(start, n.index)
            )
            for side, z in enumerate(mirrored := a.butterfly(b)):
                f.put(z, spare(n.index, side))
            n.next = regs(numbers(n.values)[0].plus(mirrored[0]))
        f.put(numbers(n.values)[0], home)
        with f.loop(1, stop) as k:
            with f.loop(1, stop, 1, [*regs(first, _Complex(first.re.like(0), first.re.like(0))), k.index]) as n:
                *totals, turn = n.values
                terms = zip(numbers(totals), (0, 1), f.twiddle(f.address(pair, roots, turn)))
                turn = f.binary("add", turn, k.index)
                sums = [total.plus_scaled(f.get(spare(n.index, side)), part) for total, side, part in terms]
                n.next = [*regs(*sums), f.intrinsic("umin", turn, f.binary("sub", turn, radix))]
            cosines, sines = numbers(n.values[:-1])
            for z, (_, slot) in zip(cosines.butterfly(sines, True)[::-1], both_ends(start, k.index)):
                f.put(z, slot)

    whole = f.binary("mul", span, radix)
    row = f.binary("sub", radix, 1)  # of the twiddles, which count from the second point
    blocks, steps = f.binary("udiv", end, whole), [f.address(pair, roots, row)]
    with f.loop(0, blocks) as block, f.loop(0, span, SLOT_BYTES, steps) as loop:
        butterfly(f.binary("add", f.binary("mul", block.index, whole), loop.index), loop.values[0])
        loop.next = [f.address(pair, loop.values[0], row)]
    return f.module()


def _transformed(zs: Sequence[_Complex]) -> list[_Complex]:
    """The transform of a few points, written out."""
    size, results = len(zs), list(zs)
    if size % 2 == 0:
        for k, (even, odd) in enumerate(zip(_transformed(zs[::2]), _transformed(zs[1::2]))):
            angle = -2 * math.pi * k / size
            odd = odd.times(math.cos(angle), math.sin(angle)) if 4 * k % size else odd
            results[k], results[k + size // 2] = even.butterfly(odd, 4 * k == size)
        return results
    mirrored = {n: zs[n].butterfly(zs[-n]) for n in range(1, size // 2 + 1)}
    for k, (total, _) in mirrored.items():
        angles = {n: 2 * math.pi * ((k * n + size // 2) % size - size // 2) / size for n in mirrored}
        cosines, sines = zs[0], _Complex(*(x * math.sin(angles[1]) for x in mirrored[1][1]))
        for n, (both, gap) in mirrored.items():
            cosines = cosines.plus_scaled(both, math.cos(angles[n]))
            sines = sines.plus_scaled(gap, math.sin(angles[n])) if n > 1 else sines
        results[0] = results[0].plus(total)
        results[k], results[-k] = cosines.butterfly(sines, True)
    return results


def mirror(item: int, is_inverse: int) -> str:
    """Goes between the spectrum of `2 * half` real numbers and that of the `half` complex ones that they pair up to.

    Frequency `k` is in the slot that a table names, and is worked out together with `half - k`.
    """
    f = _Writer(item)
    half, slots, twiddles, _ = f.parameters()

    def ends(k: Reg) -> list[tuple[Reg, Reg]]:
        return [f.slot(f.read("i64", f.at(_PLAN, slots), n)) for n in (k, f.binary("sub", half, k))]

    low, high = ends(i64(0))
    re, im = f.get(low)
    if is_inverse:  # A real signal has no imaginary parts at the ends of its spectrum, so those are ignored.
        f.put(_Complex(re + f.get(high).re, re - f.get(high).re), low)
    else:
        f.put(_Complex(re + im, re.like(0)), low)
        f.put(_Complex(re - im, re.like(0)), high)
    with f.loop(1, f.binary("add", f.binary("lshr", half, 1), 1)) as loop:
        low, high = ends(loop.index)
        a, b = f.get(low), f.get(high)
        even, odd = _Complex(a.re + b.re, a.im - b.im), _Complex(a.re - b.re, a.im + b.im)
        even = even if is_inverse else _Complex(even.re * 0.5, even.im * 0.5)
        odd = odd.times(*f.twiddle(f.address(vector(f.element, 2), f.at(_PLAN, twiddles), loop.index)))
        f.put(even.plus(odd), low)
        f.put(_Complex(even.re - odd.re, odd.im - even.im), high)
    return f.module()


def conjugates(item: int) -> str:
    """Fills in the second half of the spectrum of an odd number of real points, in the slots that a table names."""
    f = _Writer(item)
    length, slots, _, _ = f.parameters()

    def slot(k: Reg) -> tuple[Reg, Reg]:
        return f.slot(f.read("i64", f.at(_PLAN, slots), k))

    f.write(Reg(f.vector, "zeroinitializer"), slot(i64(0))[1])
    with f.loop(1, f.binary("add", f.binary("lshr", length, 1), 1)) as loop:
        re, im = f.get(slot(loop.index))
        f.put(_Complex(re, -im), slot(f.binary("sub", length, loop.index)))
    return f.module()
