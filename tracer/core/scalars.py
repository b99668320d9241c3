"""Traced values that behave as Python's numbers do: they take the dtype of the array that they meet."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import CinnError
from cinn.prim.control import ranges
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.checks import require
from cinn.prim.ops.elementwise import cast
from cinn.prim.symbolic.sizes import Size
from cinn.tracer.core.frames import Trace, active_frame
from cinn.tracer.core.handlers import is_handled
from cinn.tracer.core.locations import user_location

DEFAULT_DTYPES: dict[type, DType] = {
    bool: dtypes.bool_,
    int: dtypes.int64,
    float: dtypes.float64,
    complex: dtypes.complex128,
}
_IN_FORMULAS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg)
_DEEPEST_FORMULA = 8
_PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "V": float, "c": complex}


class Weak:
    """A number that the graph computes."""

    shape = ()
    ndim = 0
    converted = False  # whether it comes from `float(x)` or the like, and so is a Python number in plain NumPy too
    is_modest = False  # whether it is an int that began small and has moved by small steps, and so cannot overflow
    seed: Any = None  # in a first look at a loop: the constant that this carry has before the first step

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

    recipe: tuple[Callable[..., Any], Sequence[Any], int] | None = None  # a function, its operands, and their depth
    is_ragged = False  # whether it is known to depend on the data
    _size: Any = None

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
        script.require(equality(self.name, self.number, script.pin), f"the value of {self.about}")
        return self.number

    def narrow(self) -> bool:
        """Whether it is an int that fits in 32 bits. The trace then holds only for such."""
        fits = self.python_type is int and self.trace.outside.decide(lambda: abs(self.number) < 2**31)
        if fits:
            self.trace.script.require(f"abs({self.name}) < {2**31}", f"the magnitude of {self.about}")
            ranges.declare(self.value, (-(2**31), 2**31))
        return fits

    def as_size(self) -> Any:
        """An integer for a shape or a slice: a symbolic size if it keeps changing, and otherwise the number."""
        if self.python_type is int:
            key = self.trace.visit(self.about, user_location())
            if self._has_symbol() or self.is_ragged or self.trace.varies(key, self.number):
                return self._formula(key)
        return self.specialise() if self._size is None else self._size

    def _has_symbol(self) -> bool:
        operands = self.recipe[1] if self.recipe else ()
        return type(self._size) is Size or any(isinstance(x, PythonScalar) and x._has_symbol() for x in operands)

    def _formula(self, key: Hashable) -> Any:
        if self._size is None and self.recipe:
            function, operands, _ = self.recipe
            self._size = function(*(x._formula(key) if isinstance(x, PythonScalar) else x for x in operands))
        elif self._size is None:
            size = self.trace.length(key, self.number, self.name, is_ragged=True)
            if type(size) is Size:
                self.trace.script.require(f"{self.name} >= 0", f"the sign of {self.about}")
            self._size = size if type(size) is Size else self.specialise()
        return self._size

    def formatted(self, spec: str) -> str:
        """Its text. A number with another will be traced again."""
        script, text = self.trace.script, format(self.number, spec)
        script.require(f"format({self.name}, {script.pin(spec)}) == {script.pin(text)}", f"the value of {self.about}")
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
    depth = max(x.recipe[2] + 1 if x.recipe else 0 for x in traced)
    whole = all(x.python_type is int if isinstance(x, PythonScalar) else type(x) is int for x in operands)
    if whole and function in _IN_FORMULAS and depth < _DEEPEST_FORMULA:
        scalar.recipe = function, operands, depth
    scalar.is_ragged = any(x.is_ragged for x in traced)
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
