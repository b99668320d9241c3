"""Checks on Python numbers that the graph computes: where its 64 bits cannot give Python's value, the call raises."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import CinnError, UnsupportedError
from cinn.prim.control.cond import cond
from cinn.prim.control.ranges import value_range
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.checks import require
from cinn.prim.ops.literals import uniform_value
from cinn.prim.symbolic.facts import INT64
from cinn.prim.symbolic.sizes import Size, is_symbolic
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.scalars import DEFAULT_DTYPES, PythonScalar
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import TABLE

_TOO_LARGE = "A Python integer that is computed from an array does not fit in 64 bits."
_AS_A_FLOAT = "Compute it as a float."
_DIVISIONS = ("truediv", "floordiv", "mod", "divmod")
_GROWING = ("add", "sub", "mul", "pow", "lshift", "neg", "abs", "invert")


@located
def as_python_int(x: Tracer) -> Any:
    """`x`, cut towards zero, as an int64."""
    value = x.read()
    if active_frame().trace.check_bounds and value.dtype in dtypes.FLOAT:
        size = e.abs_(e.cast(value, dtypes.float64))
        if active_frame().region and not size.shape:  # One test in a loop's step, and not three.
            cond(size < 2.0**63, list, lambda: _require_integer(size) or [])
        else:
            _require_integer(size)
    elif active_frame().trace.check_bounds and value.dtype == dtypes.uint64:
        require(value < 2**63, _TOO_LARGE, UnsupportedError, _AS_A_FLOAT)
    return wrap(e.cast(value, dtypes.int64))


@located
def _require_integer(size: Value) -> None:
    require(e.eq(size, size), "NaN cannot be converted to a Python integer.", _NanError)
    require(e.ne(size, math.inf), "An infinity cannot be converted to a Python integer.", _InfinityError)
    require(~(size >= 2.0**63), _TOO_LARGE, UnsupportedError, _AS_A_FLOAT)


@located
def check_as_python(special: str, operands: tuple[Any, ...], result: Any, when: Value | None = None) -> None:
    """Python's integers grow and its divisions raise, where the graph's would wrap round or give an infinity.

    With `when`, the operands are Python's numbers only in the runs in which that holds.
    """
    if active_frame().trace.check_bounds:
        for ok, *complaint in _conditions(special, operands, result):
            require(as_value(ok) if when is None else as_value(ok) | ~when, *complaint)


def _conditions(special: str, operands: tuple[Any, ...], result: Any) -> Iterator[tuple[Any, ...]]:
    too_large = _TOO_LARGE, UnsupportedError, _AS_A_FLOAT
    if special in _DIVISIONS:
        yield TABLE["not_equal"](operands[1], 0), "A Python number is divided by zero.", _DivisionError
    elif special in ("add", "sub", "mul", "neg", "abs") and result.dtype == dtypes.int64 and _fits(special, operands):
        return
    elif special in ("add", "sub", "neg", "abs") and result.dtype == dtypes.int64:
        a, b, c = (as_value(x, dtypes.int64) for x in (operands[0], operands[-1], result))
        if special in ("add", "sub") and (step := uniform_value(b)) is not None:  # A loop's limit may prove this form.
            step = int(step) if special == "add" else -int(step)
            yield a <= INT64[1] - step if step > 0 else a >= INT64[0] - step, *too_large
        else:  # The sign bit of each is set exactly when the result has wrapped around.
            yield {"add": (a ^ c) & (b ^ c), "sub": (a ^ b) & (a ^ c), "neg": a & c, "abs": c}[special] >= 0, *too_large
    elif special in ("mul", "pow", "lshift", "rshift") and result.dtype == dtypes.int64:
        a, b = (TABLE["asarray"](x, dtypes.float64) for x in operands)
        if special in ("lshift", "rshift") and not _lies_within(operands[1], 0, math.inf):
            yield b >= 0, "A Python integer is shifted by a negative count.", UnsupportedError, _AS_A_FLOAT
        if special != "rshift":
            yield ~(abs(a * b if special == "mul" else a**b if special == "pow" else a * 2.0**b) >= 2.0**63), *too_large
    elif special == "pow" and result.dtype == dtypes.float64 and as_value(operands[1]).dtype in dtypes.FLOAT:
        a, b = (TABLE["asarray"](x, dtypes.float64) for x in operands)
        problem = "A fractional power of a negative Python number is complex."
        yield ~((a < 0) & (b % 1 > 0)), problem, UnsupportedError, "Use np.power, or a complex base."


def _lies_within(x: Any, least: float, greatest: float) -> bool:
    if type(x) is not Tracer:
        return type(x) in (int, bool) and least <= x <= greatest
    if x.dtype not in dtypes.BITS or (isinstance(x.weak, PythonScalar) and not x.weak.narrow()):
        return False
    low, high = value_range(x.storage.value)
    return not is_symbolic(low, high) and least <= low and high <= greatest


def sign_of_exponent(base: Any, exponent: Any) -> int | None:
    """None if only a run can tell. It is 1 unless both are ints, since it then makes no difference."""
    if any(as_value(x).dtype not in dtypes.BITS for x in (base, exponent)) or _lies_within(exponent, 0, math.inf):
        return 1
    return -1 if _lies_within(exponent, -math.inf, 0) else None


def is_modest(x: Any) -> bool:
    """A count that starts below 2⁵⁴ and moves by at most 2¹⁴ needs days of steps to reach 2⁶²."""
    return type(x) is Size or (type(x) is Tracer and x.weak and x.weak.is_modest) or _lies_within(x, -(2**54), 2**54)


def stays_modest(special: str, operands: tuple[Any, ...]) -> bool:
    if special in ("add", "sub"):
        return any(is_modest(a) and _lies_within(b, -(2**14), 2**14) for a, b in (operands, operands[::-1]))
    return special in ("neg", "abs", "pos", "floordiv", "rshift", "mod") and is_modest(operands[special == "mod"])


def _fits(special: str, operands: tuple[Any, ...]) -> bool:
    if all(map(is_modest, operands)) and special != "mul":
        return True
    ranges = [value_range(as_value(x, dtypes.int64)) for x in operands]
    if any(is_symbolic(*limits) for limits in ranges):
        return False
    sizes = [max(map(abs, limits)) for limits in ranges]
    return bool((math.prod(sizes) if special == "mul" else sum(sizes)) <= INT64[1])


def carry_python_wins(special: str, name: str, operands: tuple[Any, ...], result: Any) -> Any:
    """`result`, with Python's checks for the runs in which its operands would have been plain numbers."""
    flags: list[Any] = [x.storage.python_wins for x in operands if type(x) is Tracer and not x.weak]
    if not flags or None in flags or type(result) is not Tracer or result.shape or result.dtype == dtypes.bool_:
        return result
    if any(type(x) not in (Tracer, *DEFAULT_DTYPES) for x in operands) or not active_frame().trace.check_bounds:
        return result
    wins = result.storage.python_wins = functools.reduce(e.and_, flags)
    if special in _DIVISIONS or (result.dtype == dtypes.int64 and special in ("mul", "pow", "lshift")):
        check_as_python(special, operands, result, wins)
    elif result.dtype in dtypes.INTEGER - {dtypes.int64} and special in _GROWING:
        _require_unwrapped(name, operands, result.read(), wins)
    return result


@located
def _require_unwrapped(name: str, operands: tuple[Any, ...], result: Value, wins: Value) -> None:
    exact = as_value(TABLE[name](*(TABLE["asarray"](x, dtypes.int64) for x in operands)))
    problem = f"`max` or `min` has given a Python integer, and a result from it does not fit in {result.dtype}."
    advice = "Apply `int` to the other candidate too, or use np.maximum or np.minimum."
    require(~wins | e.eq(exact, e.cast(result, dtypes.int64)), problem, UnsupportedError, advice)


class _NanError(CinnError, ValueError):
    pass


class _InfinityError(CinnError, OverflowError):
    pass


class _DivisionError(CinnError, ZeroDivisionError):
    pass
