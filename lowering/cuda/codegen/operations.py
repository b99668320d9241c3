"""The C spelling of dtypes, literals and elementwise primitives. The helpers named here are in prelude.cuh."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import UnsupportedError

_TYPES = {
    dtypes.bool_: "bool",
    dtypes.float16: "f16",
    dtypes.float32: "float",
    dtypes.float64: "double",
    **{dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in dtypes.INTEGER},
}

_ANY = {
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "select": "{} ? {} : {}",
    "stop_gradient": "{}",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
}
_BOOL = {"and": "{} && {}", "or": "{} || {}", "xor": "{} != {}", "not": "!{}"}
_INTEGER = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}"}
_INTEGER_HELPERS = frozenset({"add", "sub", "mul", "neg", "abs", "quot", "rem", "pow", "shl", "shr", "popcount"})
_FLOAT = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-({})",
    "at_least": "at_least({}, {})",
    "at_most": "at_most({}, {})",
    "lgamma": "lgamma(double({}))",  # CUDA's lgammaf is not within 4 ulp.
}
# fmt: off
TRANSCENDENTAL = frozenset({
    "pow", "atan2", "hypot", "sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos",
    "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma",
})
# fmt: on
_MATH = {name: name for name in (*TRANSCENDENTAL, "copysign", "nextafter", "fma", "floor", "ceil", "trunc", "rint")}
_MATH |= {"abs": "fabs", "rem": "fmod"}


def value_type(dtype: DType) -> str:
    return "bf16" if dtypes.is_bfloat16(dtype) else _TYPES[dtype]


def memory_type(dtype: DType) -> str:
    """A bool in memory may be any byte, which C++'s may not."""
    return "u8" if dtype == dtypes.bool_ else value_type(dtype)


def literal(value: np.generic, dtype: DType) -> str:
    """An expression of exactly this type and these bits."""
    if dtype == dtypes.bool_:
        return "true" if value else "false"
    if dtype in dtypes.INTEGER:
        number = int(value)
        # A negative literal is a positive one, negated, and the least integer has no positive counterpart.
        if number == np.iinfo(dtype).min and number < -(2**15):
            return f"{value_type(dtype)}({number + 1} - 1)"
        return str(number) if dtype == dtypes.int32 else f"{value_type(dtype)}({number}{'u' * (number >= 2**63)})"
    bits = int(np.asarray(value, dtype).view(f"u{dtype.itemsize}"))
    if dtype in dtypes.HALF:
        return f"{value_type(dtype)}{{{bits:#06x}}} /* {value} */"
    if not np.isfinite(value):
        return f"bitcast<{value_type(dtype)}>({bits:#x}{'u' if dtype == dtypes.float32 else 'ull'}) /* {value} */"
    suffix = "f" * (dtype == dtypes.float32)
    decimal = str(value)
    if Decimal(decimal) == Decimal(float(value)):
        return decimal + suffix
    return f"{re.sub(r'[.]?0*p', 'p', float(value).hex())}{suffix} /* {decimal} */"


def apply(op: str, operands: Sequence[str], source: DType, result: DType) -> str:
    """The primitive `op` on operands of dtype `source`. The expression may need converting to the result's type."""
    if op == "cast":
        return _cast(operands[0], source, result)
    if op == "bitcast":
        return f"bitcast<{value_type(result)}>({operands[0]})"
    table = _BOOL if source == dtypes.bool_ else _INTEGER if source in dtypes.INTEGER else _FLOAT
    if op in table or op in _ANY:
        return (table.get(op) or _ANY[op]).format(*operands)
    if source in dtypes.INTEGER and op in _INTEGER_HELPERS:
        return f"int_{op}({', '.join(operands)})"
    if source in (dtypes.float32, dtypes.float64) and op in _MATH:
        return f"{_MATH[op]}{'f' * (source == dtypes.float32)}({', '.join(operands)})"
    raise UnsupportedError(f"`{op}` has no CUDA code for {source}.")


def _cast(x: str, source: DType, result: DType) -> str:
    if dtypes.is_bfloat16(source) and result in dtypes.INTEGER:
        least, greatest = dtypes.limits(result)
        return f"or_zero<{value_type(result)}>(to_float({x}), {least}.0f, {greatest + 1}.0f)"
    if dtypes.is_bfloat16(result) and source in dtypes.INTEGER and source.itemsize >= 4:
        return f"to_bf16(integer_to_odd({x}))"
    if source in dtypes.HALF:
        x, source = f"to_float({x})", dtypes.float32
    if result == dtypes.bool_:
        return f"{x} != 0"
    if result in dtypes.HALF:
        narrowed = {dtypes.float32: x, dtypes.float64: f"round_to_odd({x})"}.get(source, f"float({x})")
        return f"to_{value_type(result)}({narrowed})"
    if source in dtypes.FLOAT and result in dtypes.INTEGER:
        through = {dtypes.uint64: "u64", dtypes.int64: "i64", dtypes.uint32: "i64"}.get(result, "i32")
        x = f"to_{through}({x})"
    return f"{value_type(result)}({x})"
