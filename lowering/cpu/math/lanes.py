"""Registers with Python's operators, so that a routine reads like its mathematics."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import TypeAlias

from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg, mangled, split_type, vector
from cinn.lowering.cpu.llvm.host import HOST


@dataclass(frozen=True)
class Format:
    """An IEEE binary format: its LLVM type, its size, and the bits of its fraction and bias of its exponent."""

    element: str
    width: int
    fraction: int
    bias: int

    @property
    def tiny(self) -> float:
        """The least normal number."""
        return 2.0 ** (1 - self.bias)

    @property
    def magic(self) -> float:
        """Adding this to a small number rounds it to an integer, which the low bits of the sum then hold."""
        return 1.5 * 2.0**self.fraction

    def rounded(self, value: float) -> float:
        return value if self.width == 64 else float(struct.unpack("f", struct.pack("f", value))[0])

    def encoded(self, value: float) -> int:
        return int.from_bytes(struct.pack("<d" if self.width == 64 else "<f", value), "little")


SINGLE = Format("float", 32, 23, 127)
DOUBLE = Format("double", 64, 52, 1023)
FORMATS = {"float": SINGLE, "double": DOUBLE}

Operand: TypeAlias = "Lanes | float"


def literal(element: str, value: float) -> str:
    if element in FORMATS:
        return f"0x{DOUBLE.encoded(FORMATS[element].rounded(value)):016X}"
    if element == "i1":
        return "true" if value else "false"
    half = 1 << int(element[1:]) - 1
    return str((int(value) + half) % (2 * half) - half)


class Lanes:
    """A scalar or a vector in the function being written. Integers are signed, and comparisons with NaN are false."""

    def __init__(self, f: LlvmFunction, reg: Reg) -> None:
        self.f, self.reg = f, reg
        self.element, self.count = split_type(reg.type)
        self.is_float = self.element in FORMATS

    @property
    def format(self) -> Format:
        return FORMATS[self.element]

    @property
    def is_single(self) -> bool:
        return self.element == "float"

    @property
    def width(self) -> int:
        return self.format.width if self.is_float else int(self.element[1:])

    @property
    def known(self) -> float | None:
        """The number in every lane, if this is a literal. An integer may be signed or not."""
        text = self.reg.name.removeprefix(f"splat ({self.element} ").removesuffix(")")
        if self.is_float:
            return struct.unpack(">d", bytes.fromhex(text[2:]))[0] if text[:2] == "0x" and len(text) == 18 else None
        return int(text) if text.removeprefix("-").isdigit() else None

    def like(self, value: Operand) -> Lanes:
        """A number as a literal of this type."""
        if isinstance(value, Lanes):
            return value
        return Lanes(self.f, self.f.splat(Reg(self.element, literal(self.element, value)), self.count))

    def binary(self, op: str, other: Operand) -> Lanes:
        return Lanes(self.f, self.f.binary(op, self.reg, self.like(other).reg))

    def compare(self, predicate: str, other: Operand) -> Lanes:
        op = f"{'fcmp' if self.is_float else 'icmp'} {predicate}"
        return Lanes(self.f, self.f.compare(op, self.reg, self.like(other).reg))

    def convert(self, op: str, element: str) -> Lanes:
        return Lanes(self.f, self.f.convert(op, self.reg, vector(element, self.count)))

    def intrinsic(self, name: str, *others: Operand) -> Lanes:
        return Lanes(self.f, self.f.intrinsic(name, self.reg, *(self.like(other).reg for other in others)))

    def bits(self) -> Lanes:
        return self.convert("bitcast", f"i{self.width}")

    def as_float(self) -> Lanes:
        return self.convert("bitcast", "float" if self.width == 32 else "double")

    def widened(self) -> Lanes:
        return self.convert("fpext", "double")

    def narrowed(self) -> Lanes:
        return self.convert("fptrunc", "float")

    def sqrt(self) -> Lanes:
        return self.intrinsic("sqrt")

    def is_nan(self) -> Lanes:
        return self.compare("uno", 0)

    def equals(self, other: Operand) -> Lanes:
        return self.compare("oeq" if self.is_float else "eq", other)

    def at_least(self, bound: Operand) -> Lanes:
        """The greater of the two, in one x86 instruction. A NaN in `self` stays, and one in `bound` is ignored."""
        return select(self.like(bound) > self, bound, self)

    def at_most(self, bound: Operand) -> Lanes:
        return select(self.like(bound) < self, bound, self)

    def with_sign_of(self, other: Lanes) -> Lanes:
        return self.intrinsic("copysign", other)

    def any(self) -> Reg:
        """Whether a mask holds in some lane."""
        if self.count == 1:
            return self.reg
        return self.f.compare("icmp ne", self.f.convert("bitcast", self.reg, f"i{self.count}"), 0)

    def __add__(self, other: Operand) -> Lanes:
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Lanes:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Lanes:
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Lanes:
        return self.binary("fdiv", other)

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Lanes:
        return self.like(other) / self

    def __neg__(self) -> Lanes:
        return Lanes(self.f, self.f.let(self.reg.type, f"fneg {self.reg}")) if self.is_float else 0 - self

    def __abs__(self) -> Lanes:
        if self.is_float:
            return self.intrinsic("fabs")
        return Lanes(self.f, self.f.intrinsic("abs", self.reg, Reg("i1", "false")))

    def __and__(self, other: Operand) -> Lanes:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Lanes:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Lanes:
        return self.binary("xor", other)

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Lanes:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Lanes:
        """Shifts zeros in."""
        return self.binary("lshr", other)

    def __lt__(self, other: Operand) -> Lanes:
        return self.compare("olt" if self.is_float else "slt", other)

    def __le__(self, other: Operand) -> Lanes:
        return self.compare("ole" if self.is_float else "sle", other)

    def __gt__(self, other: Operand) -> Lanes:
        return self.compare("ogt" if self.is_float else "sgt", other)

    def __ge__(self, other: Operand) -> Lanes:
        return self.compare("oge" if self.is_float else "sge", other)

    __radd__ = __add__
    __rmul__ = __mul__


def _alike(*operands: Operand) -> list[Lanes]:
    model = next(operand for operand in operands if isinstance(operand, Lanes))
    return [model.like(operand) for operand in operands]


def select(condition: Lanes, if_true: Operand, if_false: Operand) -> Lanes:
    a, b = _alike(if_true, if_false)
    return Lanes(a.f, a.f.select(condition.reg, a.reg, b.reg))


def mad(a: Operand, b: Operand, c: Operand) -> Lanes:
    """`a * b + c`, fused if the host has the instruction."""
    x, y, z = _alike(a, b, c)
    return x.intrinsic("fma", y, z) if HOST.has_fma else x * y + z


def polynomial(x: Lanes, coefficients: Sequence[Operand]) -> Lanes:
    """The polynomial with these coefficients, the constant term first."""
    if len(coefficients) > 12:  # Two chains halve the latency, which the processor could no longer hide.
        square = x * x
        even, odd = _horner(square, coefficients[2::2]), _horner(square, coefficients[3::2])
        return _horner(x, [*coefficients[:2], mad(odd, x, even)])
    return _horner(x, coefficients)


def odd_polynomial(x: Lanes, square: Lanes, coefficients: Sequence[float]) -> Lanes:
    """`x + x**3 * P(x**2)`."""
    return mad(x * square, polynomial(square, coefficients), x)


def _horner(x: Lanes, coefficients: Sequence[Operand]) -> Lanes:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = mad(total, x, coefficient)
    return total


def exact_sum(large: Operand, small: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum and its error. `large` must be zero, or have an exponent no less than that of `small`."""
    total = small + large
    return total, (large - total) + small


def exact_product(a: Lanes, b: Operand) -> tuple[Lanes, Lanes]:
    """The rounded product and its error; without FMA, the error is good to a few bits less than full precision."""
    b = a.like(b)
    product = a * b
    if HOST.has_fma:
        return product, mad(a, b, -product)
    a_high, b_high = ((x.bits() & -(1 << x.format.fraction // 2 + 1)).as_float() for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def residual(a: Lanes, b: Operand, c: Lanes) -> Lanes:
    """`c - a * b` where the two nearly cancel, accurately."""
    if HOST.has_fma:
        return mad(-a, b, c)
    product, error = exact_product(a, b)
    return (c - product) - error


Routine: TypeAlias = Callable[..., Lanes]


def call_outlined(name: str, routine: Routine, *operands: Lanes, cold: bool = False) -> Lanes:
    """`routine(*operands)` as a call to a function that each module defines once. All have the same type."""
    f, type_ = operands[0].f, operands[0].reg.type
    symbol = f"cinn.{name}.{mangled(type_)}"
    if symbol not in f.preamble:
        parameters = [Reg(type_, f"%x{number}") for number in range(len(operands))]
        attributes = "nounwind cold" if cold else "nounwind"
        body = LlvmFunction(f"internal {type_} @{symbol}({', '.join(map(str, parameters))}) {attributes}", f.preamble)
        body.do(f"ret {routine(*(Lanes(body, parameter) for parameter in parameters)).reg}")
        f.preamble[symbol] = body.text()
    return Lanes(f, f.call(type_, symbol, *(operand.reg for operand in operands)))


def outlined(routine: Routine) -> Routine:
    """For a routine so long that a call costs little beside it, and a copy at each use much time to compile."""

    @wraps(routine)
    def call(*operands: Lanes) -> Lanes:
        return call_outlined(routine.__name__.strip("_"), routine, *operands)

    return call


def rarely(condition: Lanes, compute: Callable[[], Lanes], usual: Lanes) -> Lanes:
    """`select(condition, compute(), usual)`, but `compute` runs only if some lane needs it."""
    f = usual.f

    [result] = f.when(condition.any(), lambda: [select(condition, compute(), usual).reg], [usual.reg])
    return Lanes(f, result)


def c_library(name: str, *operands: Lanes) -> Lanes:
    """The C library's double-precision function `name`, called for each lane."""

    def each_lane(*vectors: Lanes) -> Lanes:
        f, first = vectors[0].f, vectors[0]
        if first.count == 1:
            numbers = [(x.widened() if x.is_single else x).reg for x in vectors]
            answer = Lanes(f, f.call("double", name, *numbers))
            return answer.narrowed() if first.is_single else answer
        with f.loop(0, first.count, carried=[first.reg]) as loop:
            lane = each_lane(*(Lanes(f, f.let(x.element, f"extractelement {x.reg}, {loop.index}")) for x in vectors))
            loop.next = [f.let(first.reg.type, f"insertelement {loop.values[0]}, {lane.reg}, {loop.index}")]
        return Lanes(f, loop.values[0])

    return call_outlined(f"libm.{name}", each_lane, *operands, cold=True)
