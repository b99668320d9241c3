"""Conversions between dtypes. Half precision is held as the bits of an i16."""

from __future__ import annotations

import math

from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.cpu.math.lanes import Lanes, select
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import FLOAT, HALF, INTEGER, SIGNED, DType, bool_, float16, float32, float64


def cast(x: Lanes, source: DType, target: DType) -> Lanes:
    if source == target:
        return x
    if source in HALF:
        x = _from_float16(x) if source == float16 else _from_bfloat16(x)
        if source != float16 and target in INTEGER:  # Out of range, ml_dtypes gives 0.
            least, greatest = dtypes.limits(target)
            x = select((x >= least) & (x < greatest + 1), x, 0)
        return cast(x, float32, target)
    if target == bool_:
        return x.compare("une" if x.is_float else "ne", 0)
    if target in HALF:
        single = _before_second_rounding(x, source, target)
        return _to_float16(single) if target == float16 else _to_bfloat16(single)
    if source in FLOAT:
        return x.widened() if target == float64 else x.narrowed() if target == float32 else _truncate(x, target)
    if target in FLOAT:
        element = "float" if target == float32 else "double"
        if source == bool_:
            return x.convert("uitofp", element)
        return x.convert("sitofp" if source in SIGNED else "uitofp", element)
    return resize(x, 8 * target.itemsize, source in SIGNED)


def resize(x: Lanes, width: int, signed: bool) -> Lanes:
    if width == x.width:
        return x
    return x.convert("trunc" if width < x.width else "sext" if signed else "zext", f"i{width}")


def _truncate(x: Lanes, target: DType) -> Lanes:
    """Out of range, this gives what a C cast compiles to on x86-64."""
    if target == dtypes.uint64:
        large = x >= 2.0**63
        signed = _truncate_signed(select(large, x - 2.0**63, x), 64)
        return select(large, signed ^ 1 << 63, signed)
    width = 64 if target.itemsize == 8 or target == dtypes.uint32 else 32
    return resize(_truncate_signed(x, width), 8 * target.itemsize, True)


def _truncate_signed(x: Lanes, width: int) -> Lanes:
    # Out of range `fptosi` is poison, which a select that does not choose it stops.
    return select(abs(x) < 2.0 ** (width - 1), x.convert("fptosi", f"i{width}"), 1 << width - 1)


def _before_second_rounding(x: Lanes, source: DType, target: DType) -> Lanes:
    """A float32 that rounds to half precision as `x` itself would: an inexact one is rounded to odd."""
    if source != float64 and (source == float32 or source.itemsize < 4 or not dtypes.is_bfloat16(target)):
        return cast(x, source, float32)  # Exact, for all that does not overflow float16.
    if not x.is_float and x.width == 64:
        short = (abs(x) if source in SIGNED else x).compare("ult", 1 << 53)
        x = select(short, x, (x | (x & 0x7FF) + 0x7FF) & ~0x7FF)
    wide = cast(x, source, float64)
    nearest = wide.narrowed()
    back = nearest.widened()
    toward_zero = nearest.bits() - (abs(back) > abs(wide)).convert("zext", "i32")
    return (toward_zero | back.compare("one", wide).convert("zext", "i32")).as_float()


def _from_bfloat16(x: Lanes) -> Lanes:
    return (x.convert("zext", "i32") << 16).as_float()


def _to_bfloat16(x: Lanes) -> Lanes:
    bits = x.bits()
    high = bits >> 16
    return select(x.is_nan(), high & 0x8000 | 0x7FC0, bits + 0x7FFF + (high & 1) >> 16).convert("trunc", "i16")


def _converts_float16() -> bool:
    """Otherwise LLVM would call a compiler's support library, which the process may lack."""
    return "f16c" in HOST.features or not HOST.is_x86


_REBIAS = 127 - 15 << 23


def _from_float16(x: Lanes) -> Lanes:
    if _converts_float16():
        return x.convert("bitcast", "half").convert("fpext", "float")
    bits = x.convert("sext", "i32")
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    normal = select(magnitude >= 0x7C00, normal + _REBIAS, normal).as_float()
    subnormal = magnitude.convert("sitofp", "float") * 2.0**-24
    return select(magnitude < 0x400, subnormal, normal).with_sign_of(bits.as_float())


def _to_float16(x: Lanes) -> Lanes:
    if _converts_float16():
        return x.convert("fptrunc", "half").convert("bitcast", "i16")
    size = abs(x)
    bits = size.bits()
    normal = bits + (0xFFF - _REBIAS) + (bits >> 13 & 1) >> 13
    subnormal = (size + 0.5).bits() & 0xFFFF  # The last place of 0.5 is the least float16.
    result = select(size < 2.0**-14, subnormal, select(size < 2.0**16, normal, 0x7C00))
    result = select(size <= math.inf, result, 0x7E00)
    return (result | x.bits() >> 16 & 0x8000).convert("trunc", "i16")
