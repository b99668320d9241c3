"""The AVX-512 and AVX2 instructions that shorten the math routines, at any lane count.

Narrow operands are padded and wide ones split, so that a host runs one algorithm, and gives the same bits, at each.
"""

from __future__ import annotations

from collections.abc import Sequence

from cinn.lowering.cpu.llvm.emit import Reg, vector
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.cpu.math.lanes import Lanes, Routine, literal

_CURRENT_ROUNDING = Reg("i32", "4")


def has_avx512() -> bool:
    """What all here but `lookup_in_eight` need."""
    return HOST.vector_bytes == 64


def has_avx2() -> bool:
    return "avx2" in HOST.features


def lookup(table: Sequence[float], index: Lanes) -> Lanes:
    """The entry that the low bits of `index` name, in a table of 32 floats or 16 doubles, which fills two registers."""

    def permute(index: Lanes) -> Lanes:
        element = "float" if index.width == 32 else "double"
        low, high = _entries(element, table[: index.count]), _entries(element, table[index.count :])
        name = f"llvm.x86.avx512.vpermi2var.{_suffix(index)}"
        return Lanes(index.f, index.f.call(low.type, name, low, index.reg, high))

    return _in_whole_registers(permute, index)


def lookup_in_eight(table: Sequence[float], index: Lanes) -> Lanes:
    """The entry that the low three bits of `index` name, in a table of floats."""

    def permute(index: Lanes) -> Lanes:
        return Lanes(index.f, index.f.call("<8 x float>", "llvm.x86.avx2.permps", _entries("float", table), index.reg))

    return _in_whole_registers(permute, index, size=256)


def _entries(element: str, table: Sequence[float]) -> Reg:
    return Reg(vector(element, len(table)), f"<{', '.join(f'{element} {literal(element, x)}' for x in table)}>")


def rough_inverse(x: Lanes) -> Lanes:
    """`1 / x` to 14 bits."""
    return _in_whole_registers(lambda x: _masked("rcp14", x), x)


def exponent(x: Lanes) -> Lanes:
    """`floor(log2(abs(x)))`, also of subnormals, zero, infinity and NaN."""
    return _in_whole_registers(lambda x: _masked("getexp", x), x)


def mantissa(x: Lanes) -> Lanes:
    """`x` scaled into [1, 2). It is NaN for negative numbers, and 1 or -1 for zero and infinity."""
    return _in_whole_registers(lambda x: _masked("getmant", x, Reg("i32", "8")), x)


def beyond_eighths(x: Lanes) -> Lanes:
    """`x` less the nearest multiple of 1/8."""
    return _in_whole_registers(lambda x: _masked("reduce", x, Reg("i32", str(3 << 4))), x)


def scale(x: Lanes, power: Lanes, keep: Lanes) -> Lanes:
    """`x * 2**floor(power)` where `keep` holds, and else zero. A power of infinity gives infinity even from NaN.

    The other lanes are not computed, which spares them the slow microcode that handles underflow.
    """
    return _in_whole_registers(lambda x, power, keep: _masked("scalef", x, power.reg, keep=keep), x, power, keep)


def _suffix(x: Lanes) -> str:
    return "ps.512" if x.width == 32 else "pd.512"


def _masked(name: str, x: Lanes, *others: Reg, keep: Lanes | None = None) -> Lanes:
    mask = x.f.convert("bitcast", keep.reg, f"i{x.count}") if keep else Reg(f"i{x.count}", "-1")
    arguments = (x.reg, *others, Reg(x.reg.type, "zeroinitializer"), mask)
    if name == "rcp14":  # It has no rounding mode, and is spelled in an older way.
        return Lanes(x.f, x.f.call(x.reg.type, f"llvm.x86.avx512.{name}.{_suffix(x)}", *arguments))
    return Lanes(x.f, x.f.call(x.reg.type, f"llvm.x86.avx512.mask.{name}.{_suffix(x)}", *arguments, _CURRENT_ROUNDING))


def _in_whole_registers(instruction: Routine, *operands: Lanes, size: int = 512) -> Lanes:
    f, count, whole = operands[0].f, operands[0].count, size // operands[0].width
    if count == whole:
        return instruction(*operands)
    if count == 1:
        types = [vector(x.element, whole) for x in operands]
        padded = [f.let(t, f"insertelement {t} zeroinitializer, {x.reg}, i32 0") for t, x in zip(types, operands)]
        result = instruction(*(Lanes(f, reg) for reg in padded))
        return Lanes(f, f.let(result.element, f"extractelement {result.reg}, i32 0"))
    if count < whole:
        picks = [min(lane, count) for lane in range(whole)]
        return _picked(instruction(*(_picked(x, picks) for x in operands)), range(count))
    halves = range(count // 2), range(count // 2, count)
    low, high = (_in_whole_registers(instruction, *(_picked(x, half) for x in operands), size=size) for half in halves)
    return Lanes(f, f.shuffle(low.reg, high.reg, range(count)))


def _picked(x: Lanes, picks: Sequence[int]) -> Lanes:
    """These lanes of `x`; those past its end are zero."""
    return Lanes(x.f, x.f.shuffle(x.reg, Reg(x.reg.type, "zeroinitializer"), picks))
