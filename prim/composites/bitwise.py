"""Operations on the bits of numbers."""

from __future__ import annotations

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.ops.reductions import reduce


def _as_bits(x: Value, kind: str) -> Value:
    if x.dtype not in dtypes.INTEGER:
        raise DTypeError(f"This operation on bits needs integers, not {x.dtype}.")
    return cast(x, np.dtype(f"{kind}{x.dtype.itemsize}"))


def shift_right(x: Value, y: Value, keeps_sign: bool) -> Value:
    kind = "i" if keeps_sign else "u"
    return cast(_as_bits(x, kind) >> _as_bits(y, kind), x.dtype)


def leading_zeros(x: Value) -> Value:
    smeared = _as_bits(x, "u")
    for power in range(x.dtype.itemsize.bit_length() + 2):
        smeared = smeared | smeared >> (1 << power)
    return cast(e.popcount(~smeared), x.dtype)


def reinterpret(x: Value, dtype: DType) -> Value:
    """Between sizes, the narrower type has a last axis that holds the parts, least significant first."""
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return e.bitcast(x, dtype)
    words, unsigned = e.bitcast(x, np.dtype(f"u{old}")), np.dtype(f"u{new}")
    if old > new:
        words = layout.reshape(words, (*words.shape, 1)) >> cast(iota((old // new,)) * (8 * new), words.dtype)
    elif x.shape[-1:] != (new // old,):
        raise ShapeError(f"To become {dtype}, {x.type} needs a last axis of size {new // old}.")
    else:
        words = reduce("or", cast(words, unsigned) << cast(iota((new // old,)) * (8 * old), unsigned), [x.ndim - 1])
    return e.bitcast(cast(words, unsigned), dtype)


def high_product(x: Value, y: Value) -> Value:
    """The upper half of the product of two integers, at twice their width."""
    bits = 8 * x.dtype.itemsize
    if bits < 64:
        wide = np.dtype(f"{x.dtype.kind}{bits // 4}")
        return cast(cast(x, wide) * cast(y, wide) >> bits, x.dtype)
    a, b, mask = _as_bits(x, "u"), _as_bits(y, "u"), 2**32 - 1
    middle = (a >> 32) * (b & mask) + ((a & mask) * (b & mask) >> 32)
    other = (a & mask) * (b >> 32) + (middle & mask)
    high = cast((a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32), x.dtype)
    return high - select(x < 0, y, 0) - select(y < 0, x, 0) if x.dtype in dtypes.SIGNED else high


def with_fewer_bits(x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """`x` rounded to a narrower format that has no subnormal numbers."""
    info, unsigned = dtypes.finfo(x.dtype), np.dtype(f"u{x.dtype.itemsize}")
    result = x
    if (dropped := int(info.nmant) - mantissa_bits) > 0:
        word = e.bitcast(x, unsigned)
        nudged = word + ((word >> dropped & 1) + (2 ** (dropped - 1) - 1))  # Ties go to the even neighbour.
        result = select(e.ne(x, x), x, e.bitcast(nudged >> dropped << dropped, x.dtype))
    if exponent_bits < info.nexp:
        bias, size = 2 ** (exponent_bits - 1) - 1, e.abs_(result)
        result = select(size >= 2.0 ** (bias + 1), e.copysign(np.inf, x), result)
        result = select(size < 2.0 ** (1 - bias), e.copysign(0, x), result)
    return result
