"""The elementwise primitives as LLVM IR, on scalars and on vectors of any width.

A lane's result depends neither on the width nor on the other lanes. No operand, however wrong, traps or gives poison.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg, vector
from cinn.lowering.cpu.math import casts, exponential, floats, integers, logarithm, power, special, trigonometry
from cinn.lowering.cpu.math.lanes import Lanes, Routine, literal, select
from cinn.prim.base.dtypes import BITS, FLOAT, HALF, SIGNED, DType, bool_, float32, float64
from cinn.prim.base.errors import UnsupportedError


def register_type(dtype: DType) -> str:
    """The LLVM type of one element in a register. Half precision is held as its bits."""
    return "i1" if dtype == bool_ else memory_type(dtype)


def memory_type(dtype: DType) -> str:
    if dtype not in BITS and dtype not in FLOAT:
        raise UnsupportedError(f"A CPU kernel cannot hold {dtype}.")
    return "float" if dtype == float32 else "double" if dtype == float64 else f"i{8 * dtype.itemsize}"


def constant(value: np.generic, lanes: int) -> Reg:
    """`value` in each lane, bit for bit."""
    element = register_type(value.dtype)
    bits = int.from_bytes(value.tobytes(), "little")
    if value.dtype == float64:
        text = f"0x{bits:016X}"
    elif value.dtype != float32:
        text = literal(element, bits)
    elif bits & 0x7FFFFFFF > 0x7F800000:  # LLVM spells a float as a double, and a conversion would quieten a NaN.
        text = f"0x{bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29:016X}"
    else:
        text = literal(element, value.item())
    return Reg(vector(element, lanes), text if lanes == 1 else f"splat ({element} {text})")


def apply(f: LlvmFunction, op: str, operands: Sequence[Reg], dtypes: Sequence[DType], result: DType) -> Reg:
    """Writes the primitive `op` into `f`, and may start new blocks. All operands have the same number of lanes."""
    values = [Lanes(f, operand) for operand in operands]
    dtype = dtypes[0]
    if op == "select":
        return select(*values).reg
    if op == "cast":
        return casts.cast(values[0], dtype, result).reg
    if op == "bitcast":
        return values[0].convert("bitcast", register_type(result)).reg
    routines = {} if dtype in HALF else _FLOAT if dtype in FLOAT else _SIGNED if dtype in SIGNED else _UNSIGNED
    if op not in routines:
        raise UnsupportedError(f"A CPU kernel cannot apply `{op}` to {dtype}.")
    return routines[op](*values).reg


def _comparison(predicate: str) -> Routine:
    return lambda a, b: a.compare(predicate, b)


def _intrinsic(name: str) -> Routine:
    return lambda x, *others: x.intrinsic(name, *others)


def _integer_routines(signed: bool) -> dict[str, Routine]:
    sign = "s" if signed else "u"
    return {
        "add": Lanes.__add__,
        "sub": Lanes.__sub__,
        "mul": Lanes.__mul__,
        "neg": Lanes.__neg__,
        "abs": Lanes.__abs__ if signed else lambda x: x,
        "quot": partial(integers.quotient, signed=signed),
        "rem": partial(integers.remainder, signed=signed),
        "pow": partial(integers.power, signed=signed),
        "maximum": _intrinsic(f"{sign}max"),
        "minimum": _intrinsic(f"{sign}min"),
        "and": Lanes.__and__,
        "or": Lanes.__or__,
        "xor": Lanes.__xor__,
        "not": Lanes.__invert__,
        "shl": integers.shift_left,
        "shr": partial(integers.shift_right, signed=signed),
        "popcount": _intrinsic("ctpop"),
        "eq": _comparison("eq"),
        "ne": _comparison("ne"),
        "lt": _comparison(f"{sign}lt"),
        "le": _comparison(f"{sign}le"),
    }


_SIGNED = _integer_routines(signed=True)
_UNSIGNED = _integer_routines(signed=False)  # Also for bools.
_FLOAT: dict[str, Routine] = {
    "add": Lanes.__add__,
    "sub": Lanes.__sub__,
    "mul": Lanes.__mul__,
    "div": Lanes.__truediv__,
    "neg": Lanes.__neg__,
    "abs": Lanes.__abs__,
    "rem": floats.remainder,
    "maximum": floats.maximum,
    "minimum": floats.minimum,
    "nextafter": floats.nextafter,
    "hypot": floats.hypot,
    "eq": _comparison("oeq"),
    "ne": _comparison("une"),
    "lt": _comparison("olt"),
    "le": _comparison("ole"),
    **{name: _intrinsic(name) for name in ("copysign", "fma", "floor", "ceil", "trunc", "rint", "sqrt")},
    "pow": power.power,
    "cbrt": power.cbrt,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.lgamma,
}
