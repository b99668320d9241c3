"""The integer operations whose LLVM instructions would trap or give poison on some operands."""

from __future__ import annotations

from cinn.lowering.cpu.llvm.emit import Reg
from cinn.lowering.cpu.math.casts import resize
from cinn.lowering.cpu.math.lanes import Lanes, call_outlined, select


def quotient(a: Lanes, b: Lanes, signed: bool) -> Lanes:
    """Truncates. `a / 0` is 0, and `MIN / -1` wraps."""
    if b.known is not None:  # LLVM turns this division into a multiplication.
        if b.known == 0:
            return b
        if signed and (b.known + 1) % (1 << b.width) == 0:
            return -a
        return a.binary("sdiv" if signed else "udiv", b)
    b = _frozen(b)
    by_zero = b.equals(0)
    if a.width < 64 and a.count > 1:
        return select(by_zero, 0, _quotient_of_floats(a, b, signed))
    if not signed:
        return select(by_zero, 0, a.binary("udiv", select(by_zero, 1, b)))
    unsafe = (b + 1).compare("ult", 2)  # For 0 and -1, the quotient is the product.
    return select(unsafe, a * b, a.binary("sdiv", select(unsafe, 1, b)))


def _frozen(x: Lanes) -> Lanes:
    """Dividing by an undefined lane is undefined behaviour, even if the result is discarded."""
    return Lanes(x.f, x.f.let(x.reg.type, f"freeze {x.reg}"))


def _quotient_of_floats(a: Lanes, b: Lanes, signed: bool) -> Lanes:
    """Vector units divide only floats. With bits to spare, rounding never carries a quotient up to an integer."""
    element = "double" if a.width == 32 else "float"
    x, y = (value.convert("sitofp" if signed else "uitofp", element) for value in (a, b))
    ratio = x / y
    if a.width < 32:
        return resize(ratio.convert("fptosi", "i32"), a.width, signed)
    if not signed:
        return ratio.convert("fptoui", "i32")
    return select(ratio < 2.0**31, ratio.convert("fptosi", "i32"), a)


def remainder(a: Lanes, b: Lanes, signed: bool) -> Lanes:
    """Has the sign of `a`. `a % 0` is 0."""
    if b.known is not None:
        if b.known == 0 or (signed and (b.known + 1) % (1 << b.width) == 0):
            return a.like(0)
        return a.binary("srem" if signed else "urem", b)
    return select(b.equals(0), 0, a - quotient(a, b, signed) * b)


def shift_left(a: Lanes, count: Lanes) -> Lanes:
    if count.known is not None and 0 <= count.known < a.width:
        return a << count
    return select(count.compare("ult", a.width), a << count, 0)


def shift_right(a: Lanes, count: Lanes, signed: bool) -> Lanes:
    if count.known is not None and 0 <= count.known < a.width:
        return a.binary("ashr" if signed else "lshr", count)
    if signed:
        return a.binary("ashr", count.intrinsic("umin", a.width - 1))
    return select(count.compare("ult", a.width), a >> count, 0)


def power(base: Lanes, exponent: Lanes, signed: bool) -> Lanes:
    """Wraps. A negative exponent gives 0, unless the base is 1 or -1."""
    if not signed:
        return call_outlined("power", _square_and_multiply, base, exponent)
    negative = exponent < 0
    result = call_outlined("power", _square_and_multiply, base, select(negative, exponent & 1, exponent))
    return select(negative & abs(base).compare("ne", 1), 0, result)


def _square_and_multiply(base: Lanes, exponent: Lanes) -> Lanes:
    f = base.f
    exponent = _frozen(exponent)
    largest = exponent
    if exponent.count > 1:
        name = f"llvm.vector.reduce.or.v{exponent.count}{exponent.element}"
        largest = Lanes(f, f.call(exponent.element, name, exponent.reg))
    zeros = Lanes(f, f.intrinsic("ctlz", (largest | 1).reg, Reg("i1", "false")))
    steps = resize(base.width - zeros, 64, signed=False)
    with f.loop(0, steps.reg, carried=[base.like(1).reg, base.reg, exponent.reg]) as loop:
        product, square, rest = (Lanes(f, value) for value in loop.values)
        product = select((rest & 1).equals(0), product, product * square)
        loop.next = [product.reg, (square * square).reg, (rest >> 1).reg]
    return product
