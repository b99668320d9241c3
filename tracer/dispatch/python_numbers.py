"""Checks on Python numbers that the graph computes: where its 64 bits cannot give Python's value, the call raises."""

from __future__ import annotations

import functools
import math
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import CinnError, UnsupportedError
from cinn.prim.control.ranges import value_range
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.checks import require
from cinn.prim.ops.literals import uniform_value
from cinn.prim.symbolic.facts import INT64
from cinn.prim.symbolic.sizes import is_symbolic
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import TABLE

_TOO_LARGE = "A Python integer that is computed from an array does not fit in 64 bits."
_AS_A_FLOAT = "Compute it as a float."


@located
def as_python_int(x: Tracer) -> Any:
    """`x`, cut towards zero, as an int64."""
    value = x.read()
    if active_frame().trace.check_bounds and value.dtype in dtypes.FLOAT:
        size = e.abs_(e.cast(value, dtypes.float64))
        require(e.eq(size, size), "NaN cannot be converted to a Python integer.", _NanError)
        require(e.ne(size, math.inf), "An infinity cannot be converted to a Python integer.", _InfinityError)
        require(~(size >= 2.0**63), _TOO_LARGE, UnsupportedError, _AS_A_FLOAT)
    elif active_frame().trace.check_bounds and value.dtype == dtypes.uint64:
        require(value < 2**63, _TOO_LARGE, UnsupportedError, _AS_A_FLOAT)
    return wrap(e.cast(value, dtypes.int64))


@located
def check_as_python(special: str, operands: tuple[Any, ...], result: Any) -> None:
    """Python's integers grow and its divisions raise, where the graph's would wrap round or give an infinity."""
    if not active_frame().trace.check_bounds:
        return
    if special in ("truediv", "floordiv", "mod", "divmod"):
        require(as_value(TABLE["not_equal"](operands[1], 0)), "A Python number is divided by zero.", _DivisionError)
    elif special in ("add", "sub", "mul", "neg", "abs") and result.dtype == dtypes.int64 and _fits(special, operands):
        return
    elif special in ("add", "sub", "neg", "abs") and result.dtype == dtypes.int64:
        a, b, c = (as_value(x, dtypes.int64) for x in (operands[0], operands[-1], result))
        if special in ("add", "sub") and (step := uniform_value(b)) is not None:  # A loop's limit may prove this form.
            step = int(step) if special == "add" else -int(step)
            fits = a <= INT64[1] - step if step > 0 else a >= INT64[0] - step
        else:  # The sign bit of each is set exactly when the result has wrapped around.
            fits = {"add": (a ^ c) & (b ^ c), "sub": (a ^ b) & (a ^ c), "neg": a & c, "abs": c}[special] >= 0
        require(fits, _TOO_LARGE, UnsupportedError, _AS_A_FLOAT)
    elif special in ("mul", "pow", "lshift") and result.dtype == dtypes.int64:
        a, b = (TABLE["asarray"](x, dtypes.float64) for x in operands)
        size = abs(a * b if special == "mul" else a**b if special == "pow" else a * 2.0**b)
        require(as_value(~(size >= 2.0**63)), _TOO_LARGE, UnsupportedError, _AS_A_FLOAT)
    elif special == "pow" and result.dtype == dtypes.float64 and type(operands[1]) is not int:
        a, b = (TABLE["asarray"](x, dtypes.float64) for x in operands)
        problem = "A fractional power of a negative Python number is complex."
        require(as_value(~((a < 0) & (b % 1 > 0))), problem, UnsupportedError, "Use np.power, or a complex base.")


def _fits(special: str, operands: tuple[Any, ...]) -> bool:
    ranges = [value_range(as_value(x, dtypes.int64)) for x in operands]
    if any(is_symbolic(*limits) for limits in ranges):
        return False
    sizes = [max(map(abs, limits)) for limits in ranges]
    return bool((math.prod(sizes) if special == "mul" else sum(sizes)) <= INT64[1])


def carry_python_wins(special: str, name: str, operands: tuple[Any, ...], result: Any) -> Any:
    """`result`, checked not to have wrapped around in the calls in which Python would have had plain ints."""
    flags: list[Any] = [x.storage.python_wins for x in operands if type(x) is Tracer and not x.weak]
    if not flags or None in flags or type(result) is not Tracer or result.shape or result.dtype not in dtypes.INTEGER:
        return result
    if any(type(x) not in (Tracer, int, bool) for x in operands) or not active_frame().trace.check_bounds:
        return result
    wins = result.storage.python_wins = functools.reduce(e.and_, flags)
    if special in ("add", "sub", "mul", "pow", "lshift", "neg", "abs", "invert"):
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
