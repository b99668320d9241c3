"""Generates the register-tiled inner routines of matrix products. Sizes and strides reach them at run time.

A tile that hangs over an edge repeats the last row or column: the repeats compute and store the same bits again, so
an edge needs no code of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg, i64, mangled, vector
from cinn.lowering.cpu.llvm.host import HOST

_A, _B, _C = (Reg("ptr", f"%{name}") for name in "abc")
_ROWS, _COLUMNS, _DEPTH, _ADD = (Reg("i64", f"%{name}") for name in ("rows", "columns", "depth", "add"))
_PANEL_COLUMNS, _PANEL_BYTES = Reg("i64", "%panel_columns"), Reg("i64", "%panel_bytes")
_DEPTH_STRIDE, _COLUMN_STRIDE = Reg("i64", "%depth_stride"), Reg("i64", "%column_stride")
_STRIDES = Reg("ptr", "%strides")
_MULTIPLY = (_A, _B, _C, _ROWS, _COLUMNS, _DEPTH, _ADD, _STRIDES)
_PACK = (_B, _C, _COLUMNS, _DEPTH, _PANEL_COLUMNS, _PANEL_BYTES, _DEPTH_STRIDE, _COLUMN_STRIDE)


class Strides(NamedTuple):
    a_row: Reg
    a_depth: Reg
    b_depth: Reg
    b_column: Reg
    c_row: Reg
    c_column: Reg


class _Writer(LlvmFunction):
    """A function on vectors of floats of `item` bytes."""

    def __init__(self, arguments: Sequence[Reg], item: int) -> None:
        super().__init__(f"void @routine({', '.join(map(str, arguments))}) nounwind")
        self.item, self.lanes = item, HOST.vector_bytes // item
        self.element = "float" if item == 4 else "double"
        self.vector = vector(self.element, self.lanes)
        self.zero = Reg(self.vector, "zeroinitializer")

    def strides(self) -> Strides:
        return Strides(*(self.let("i64", f"load i64, {self.address('i64', _STRIDES, n)}") for n in range(6)))

    def at(self, base: Reg, offset: Reg | int) -> Reg:
        return self.address("i8", base, offset)

    def first_lanes(self, count: Reg) -> Reg:
        integer = f"i{8 * self.item}"
        count = self.intrinsic("smin", count, i64(self.lanes))
        count = count if integer == "i64" else self.convert("trunc", count, integer)
        numbers = ", ".join(f"{integer} {lane}" for lane in range(self.lanes))
        return self.compare("icmp slt", Reg(vector(integer, self.lanes), f"<{numbers}>"), self.splat(count, self.lanes))

    def load(self, address: Reg, mask: Reg | None = None) -> Reg:
        if mask is None:
            return self.let(self.vector, f"load {self.vector}, {address}, align {self.item}")
        return self.call(self.vector, f"llvm.masked.load.{mangled(self.vector)}.p0", address, mask, self.zero)

    def load_one(self, address: Reg) -> Reg:
        return self.let(self.element, f"load {self.element}, {address}")

    def store(self, value: Reg, address: Reg, mask: Reg | None = None) -> None:
        if mask is None:
            self.do(f"store {value}, {address}, align {self.item}")
        else:
            self.call("void", f"llvm.masked.store.{mangled(self.vector)}.p0", value, address, mask)

    def prefetch(self, address: Reg, level: int = 1) -> None:
        self.call("void", "llvm.prefetch.p0", address, *(Reg("i32", str(n)) for n in (0, 4 - level, 1)))

    def multiply_add(self, a: Reg, b: Reg, total: Reg) -> Reg:
        if HOST.has_fma:
            return self.intrinsic("fma", a, b, total)
        return self.binary("fadd", self.binary("fmul", a, b), total)

    def clamped(self, first: Reg, count: int, size: Reg) -> list[Reg]:
        """`count` numbers from `first` on, which stop growing at `size - 1`."""
        last = self.binary("sub", size, 1)
        return [first, *(self.intrinsic("smin", self.binary("add", first, n), last) for n in range(1, count))]

    def lines_of(self, base: Reg, numbers: Sequence[Reg], stride: Reg) -> list[Reg]:
        return [self.at(base, self.binary("mul", number, stride)) for number in numbers]

    def plus_earlier(self, totals: Sequence[Reg], earlier: Callable[[int], Reg]) -> list[Reg]:
        """Adds what c holds, except in the first block. Summing block by block also keeps rounding errors small."""
        return self.when(
            self.compare("icmp ne", _ADD, 0),
            lambda: [self.binary("fadd", total, earlier(n)) for n, total in enumerate(totals)],
            totals,
        )

    def module(self) -> str:
        self.do("ret void")
        return native.module_text(self.preamble, [self.text()])


def driver() -> str:
    return Path(__file__).with_name("driver.ll").read_text()


def outer(item: int, rows: int, vectors: int, ragged_b: bool, ragged_c: bool) -> str:
    """Multiplies by a panel of b whose rows are `vectors` vectors; a ragged operand's last one may be cut short."""
    f = _Writer(_MULTIPLY, item)
    strides, step = f.strides(), HOST.vector_bytes
    mask = f.first_lanes(f.binary("sub", _COLUMNS, (vectors - 1) * f.lanes)) if ragged_c else None
    c_masks = [*[None] * (vectors - 1), mask]
    b_masks = c_masks if ragged_b else [None] * vectors
    with f.loop(0, _ROWS, rows) as tile:
        numbers = f.clamped(tile.index, rows, _ROWS)
        a_rows = f.lines_of(_A, numbers, strides.a_row)
        below = f.at(a_rows[-1], strides.a_row)
        with f.loop(0, _DEPTH, carried=[i64(0), _B, *[f.zero] * (rows * vectors)]) as loop:
            offset, b_row, *totals = loop.values
            right = [f.load(f.at(b_row, v * step), b_masks[v]) for v in range(vectors)]
            if rows > 1:  # Where a is dense, this passes once over the next tile's rows.
                f.prefetch(f.at(below, f.binary("mul", offset, rows)), level=2)
            for r, a_row in enumerate(a_rows):
                left = f.splat(f.load_one(f.at(a_row, offset)), f.lanes)
                for v in range(vectors):
                    totals[r * vectors + v] = f.multiply_add(left, right[v], totals[r * vectors + v])
            loop.next = [f.binary("add", offset, strides.a_depth), f.at(b_row, strides.b_depth), *totals]
        c_rows = f.lines_of(_C, numbers, strides.c_row)
        places = [(f.at(c_row, v * step), c_masks[v]) for c_row in c_rows for v in range(vectors)]
        for total, place in zip(f.plus_earlier(totals, lambda n: f.load(*places[n])), places):
            f.store(total, *place)
    return f.module()


def inner(item: int, rows: int, columns: int) -> str:
    """Multiplies by dot products, for operands that are both contiguous along the depth, at least a vector deep."""
    f = _Writer(_MULTIPLY, item)
    strides = f.strides()
    whole = f.binary("and", _DEPTH, -f.lanes)
    mask = f.first_lanes(f.binary("sub", _DEPTH, whole))

    def step(lines: Sequence[Reg], index: Reg, totals: Sequence[Reg], mask: Reg | None) -> list[Reg]:
        loaded = [f.load(f.address(f.element, line, index), mask) for line in lines]
        pairs = [(left, right) for left in loaded[:rows] for right in loaded[rows:]]
        return [f.multiply_add(*pair, total) for pair, total in zip(pairs, totals)]

    def lane_sum(total: Reg) -> Reg:
        for width in (f.lanes >> n for n in range(1, f.lanes.bit_length())):
            low, high = (f.shuffle(total, total, range(start, start + width)) for start in (0, width))
            total = f.binary("fadd", low, high)
        return f.let(f.element, f"extractelement {total}, i32 0")

    with f.loop(0, _COLUMNS, columns) as across, f.loop(0, _ROWS, rows) as down:
        row_numbers = f.clamped(down.index, rows, _ROWS)
        column_numbers = f.clamped(across.index, columns, _COLUMNS)
        lines = f.lines_of(_A, row_numbers, strides.a_row) + f.lines_of(_B, column_numbers, strides.b_column)
        with f.loop(0, whole, f.lanes, [f.zero] * (rows * columns)) as loop:
            loop.next = step(lines, loop.index, loop.values, None)
        totals = f.when(f.compare("icmp ne", whole, _DEPTH), lambda: step(lines, whole, loop.values, mask), loop.values)
        c_rows = f.lines_of(_C, row_numbers, strides.c_row)
        places = [place for c_row in c_rows for place in f.lines_of(c_row, column_numbers, strides.c_column)]
        sums = f.plus_earlier([lane_sum(total) for total in totals], lambda n: f.load_one(places[n]))
        for total, place in zip(sums, places):
            f.store(total, place)
    return f.module()


def pack(item: int) -> str:
    """Copies a block of b, whose rows are contiguous, into panels at c. A short last vector is filled with zeros."""
    f = _Writer(_PACK, item)
    row_bytes = f.binary("mul", _PANEL_COLUMNS, item)
    with f.loop(0, _DEPTH) as down:
        (source,) = f.lines_of(_B, [down.index], _DEPTH_STRIDE)
        (target,) = f.lines_of(_C, [down.index], row_bytes)
        ahead = f.at(source, f.binary("mul", _DEPTH_STRIDE, 8))
        with f.loop(0, _COLUMNS, f.lanes, [target, i64(0)]) as across:
            panel, column = across.values
            f.prefetch(f.address(f.element, ahead, across.index))
            mask = f.first_lanes(f.binary("sub", _COLUMNS, across.index))
            address = f.address(f.element, source, across.index)
            value = _load_up_to(f, address, mask, f.binary("sub", _COLUMNS, across.index))
            f.store(value, f.address(f.element, panel, column))
            across.next = _next_vector(f, panel, column)
    return f.module()


def pack_transposed(item: int) -> str:
    """As `pack`, for a b whose columns are contiguous. It writes whole squares, so panels need depth to spare."""
    f = _Writer(_PACK, item)
    half, row_bytes = f.lanes // 2, f.binary("mul", _PANEL_COLUMNS, item)
    interleavings = [[n // 2 + start + n % 2 * f.lanes for n in range(f.lanes)] for start in (0, half)]
    with f.loop(0, _COLUMNS, f.lanes, [_C, i64(0)]) as across:
        panel, column = across.values
        sources = f.lines_of(_B, f.clamped(across.index, f.lanes, _COLUMNS), _COLUMN_STRIDE)
        ahead = f.binary("mul", _COLUMN_STRIDE, f.lanes)
        with f.loop(0, _DEPTH, f.lanes, [f.address(f.element, panel, column)]) as down:
            mask = f.first_lanes(f.binary("sub", _DEPTH, down.index))
            places = [f.address(f.element, source, down.index) for source in sources]
            square = [f.load(place, mask) for place in places]
            for place in places:
                f.prefetch(f.at(place, ahead), level=2)
            for _ in range(half.bit_length()):  # log2(lanes) perfect shuffles transpose a square.
                square = [f.shuffle(square[n], square[n + half], picks) for n in range(half) for picks in interleavings]
            (target,) = down.values
            for line in square:
                f.store(line, target)
                target = f.at(target, row_bytes)
            down.next = [target]
        across.next = _next_vector(f, panel, column)
    return f.module()


def _load_up_to(f: _Writer, address: Reg, mask: Reg, count: Reg) -> Reg:
    """A vector of at most `count` elements. Only a short one pays for the mask."""
    short = f.compare("icmp slt", count, f.lanes)
    (value,) = f.when(short, lambda: [f.load(address, mask)], [f.zero])
    return f.when(f.binary("xor", short, 1), lambda: [f.load(address)], [value])[0]


def _next_vector(f: _Writer, panel: Reg, column: Reg) -> list[Reg]:
    following = f.binary("add", column, f.lanes)
    wraps = f.compare("icmp eq", following, _PANEL_COLUMNS)
    return [f.select(wraps, f.at(panel, _PANEL_BYTES), panel), f.select(wraps, i64(0), following)]
