"""Traced values that behave as Python's numbers do: they take the dtype of the array that they meet."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import CinnError
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.checks import require
from cinn.prim.ops.elementwise import cast
from cinn.tracer.core.frames import Trace, active_frame
from cinn.tracer.core.handlers import is_handled

DEFAULT_DTYPES: dict[type, DType] = {
    bool: dtypes.bool_,
    int: dtypes.int64,
    float: dtypes.float64,
    complex: dtypes.complex128,
}
_PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "V": float, "c": complex}


class Weak:
    """A number that the graph computes."""

    shape = ()
    ndim = 0
    converted = False  # whether it comes from `float(x)` or the like, and so is a Python number in plain NumPy too

    def __init__(self, value: Value, converted: bool = False) -> None:
        self.converted = converted
        self.python_type = _PYTHON_TYPES[value.dtype.kind]
        self.dtype = DEFAULT_DTYPES[self.python_type]
        self.value = cast(value, self.dtype)

    def to(self, dtype: DType) -> Value:
        narrows = self.python_type is int and dtype in dtypes.INTEGER and dtype != dtypes.int64
        if narrows and self.converted and active_frame().trace.check_bounds:
            least, greatest = dtypes.limits(dtype)
            fits = (self.value >= least) & (self.value <= min(greatest, 2**63 - 1))
            require(fits, f"A Python integer is out of bounds for {dtype}.", _NarrowingError)
        return cast(self.value, dtype)


class _NarrowingError(CinnError, OverflowError):
    pass


class PythonScalar(Weak):
    """A number that the script computes on each call, as the variable `name`; this time it is `number`."""

    is_clock = False
    # The time between two readings of a clock differs in every call, so no use of it sets a guard.
    is_duration = False

    def __init__(self, trace: Trace, name: str, number: Any, about: str) -> None:
        self.trace, self.name, self.number, self.about = trace, name, number, about
        self.python_type = type(number)
        self.dtype = DEFAULT_DTYPES[self.python_type]
        self._inputs: dict[DType, Value] = {}
        self.value = self.to(self.dtype)
        trace.script.require(f"type({name}) is {self.python_type.__name__}", f"the type of {about}")

    def to(self, dtype: DType) -> Value:
        """An input of its own for each dtype, so that NumPy does the converting, and raises where it would."""
        if dtype not in self._inputs:
            if dtype in dtypes.INTEGER and self._inputs:
                with _guarding_failure([self]):
                    np.asarray(self.number, dtype)
            pin = self.trace.script.pin
            if dtype in dtypes.INTEGER and self._inputs and is_handled():  # An overflow must be a miss.
                self.trace.script.let(f"{pin(np.asarray)}({self.name}, {pin(dtype)})")
            expression = f"{pin(np.asarray)}({self.name}, {pin(dtype)})"
            self._inputs[dtype] = self.trace.add_input(
                ArrayType((), dtype),
                self.about,
                expression,
                lambda: np.asarray(self.specialise(), dtype),
                self.number,
                self.name if dtype == self.dtype and self.python_type is not complex else None,
            )
        return self._inputs[dtype]

    def specialise(self) -> Any:
        """The number. Another will be traced again."""
        script = self.trace.script
        if not self.is_duration:
            script.require(equality(self.name, self.number, script.pin), f"the value of {self.about}")
        return self.number

    def formatted(self, spec: str) -> str:
        """Its text. A number with another will be traced again."""
        script, text = self.trace.script, format(self.number, spec)
        if not self.is_duration:
            script.require(
                f"format({self.name}, {script.pin(spec)}) == {script.pin(text)}", f"the value of {self.about}"
            )
        return text


@contextmanager
def _guarding_failure(operands: Sequence[Any]) -> Iterator[None]:
    """The traced code may catch an error, which other numbers would not have caused."""
    try:
        yield
    except Exception:
        for x in operands:
            if isinstance(x, PythonScalar):
                x.specialise()
        raise


def computed(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Applies a pure function to numbers, some of which are PythonScalars, now and on each call."""
    first = next(x for x in operands if isinstance(x, PythonScalar))
    with _guarding_failure(operands):
        result = function(*(x.number if isinstance(x, PythonScalar) else x for x in operands))
    if type(result) not in DEFAULT_DTYPES:
        return function(*(x.specialise() if isinstance(x, PythonScalar) else x for x in operands))
    script = first.trace.script
    arguments = ", ".join(x.name if isinstance(x, PythonScalar) else script.pin(x) for x in operands)
    scalar = PythonScalar(first.trace, script.let(f"{script.pin(function)}({arguments})"), result, first.about)
    traced = [x for x in operands if isinstance(x, PythonScalar)]
    between = function is operator.sub and len(traced) == 2 and all(x.is_clock for x in traced)
    scalar.is_duration = type(result) is not bool and (between or all(x.is_duration for x in traced))
    return scalar


def gathered(scalars: Sequence[PythonScalar], dtype: DType | None) -> Value:
    """A vector of them as one input, so that a long list of numbers does not make as many inputs."""
    trace, about = scalars[0].trace, scalars[0].about
    dtype = np.result_type(*{x.dtype for x in scalars}) if dtype is None else dtype
    expression = f"{trace.script.pin(np.array)}([{', '.join(x.name for x in scalars)}], {trace.script.pin(dtype)})"
    type_ = ArrayType((len(scalars),), dtype)
    return trace.add_input(type_, about, expression, lambda: np.array([x.specialise() for x in scalars], dtype))


def equality(name: str, thing: Any, pin: Callable[[Any], str]) -> str:
    """The script's test that `name` has the type and the bits of `thing`."""
    return f"{name} is {pin(thing)} or {pin(identical)}({name}, {pin(thing)})"


def identical(a: Any, b: Any) -> bool:
    """Equality that tells 1 from 1.0 and 0.0 from -0.0, and under which a NaN equals itself."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | np.generic):
        if a.dtype != b.dtype or a.shape != b.shape:
            return False
        return identical(a.tolist(), b.tolist()) if a.dtype.kind in "OT" else a.tobytes() == b.tobytes()
    if isinstance(a, float | complex):
        return struct.pack("dd", a.real, a.imag) == struct.pack("dd", b.real, b.imag)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(identical, a, b))
    if isinstance(a, dict):
        return identical(list(a.items()), list(b.items()))
    if isinstance(a, set | frozenset):  # A loop over them sees their order.
        return identical(list(a), list(b))
    if isinstance(a, range | slice):
        return identical((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    return bool(a == b)
