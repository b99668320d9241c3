"""Draws from a NumPy Generator in compiled code. They are NumPy's own numbers, and leave the same state behind.

The generator's memory enters the trace as two arrays of the caller's, which are written to like any others.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.control.loop import scan
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.checks import require
from cinn.prim.ops.elementwise import cast
from cinn.tracer.capture.ownership import Role
from cinn.tracer.core.callouts import CallOut
from cinn.tracer.core.interfaces import as_indices, is_opaque
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, static, wrap
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.facts import facts_of
from cinn.tracer.flow import numbers
from cinn.tracer.random import pcg

if TYPE_CHECKING:
    from cinn.tracer.capture.reader import Reader


class _Memory:
    """Shows a part of a bit generator to NumPy, and keeps it alive."""

    def __init__(self, owner: Any, address: int, count: int, code: str) -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": (count,), "typestr": code, "version": 3}


def _arrays_of(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The state and the increment, each with its low word first; and whether half a draw is kept, and that half."""
    bits = generator.bit_generator
    address = bits.ctypes.state_address
    words = _Memory(bits, ctypes.c_size_t.from_address(address).value, 4, "<u8")
    return np.asarray(words), np.asarray(_Memory(bits, address + ctypes.sizeof(ctypes.c_size_t), 2, "<u4"))


@functools.cache
def _is_laid_out_as_expected() -> bool:
    generator = np.random.default_rng(1)
    generator.integers(5)
    (a, b, c, d), spare = (x.tolist() for x in _arrays_of(generator))
    state = generator.bit_generator.state
    is_same = state["state"] == {"state": a | b << 64, "inc": c | d << 64}
    return is_same and spare == [state["has_uint32"], state["uinteger"]]


class _Draws:
    """The methods of Generator that compile, with its parameters."""

    def __init__(self, words: Tracer, spare: Tracer) -> None:
        self._words, self._spare = words, spare

    def _drawn(self, draw: Callable[[pcg.PcgState], tuple[pcg.PcgState, Value]], size: Any, *like: Any) -> Any:
        shapes = [as_value(x).shape for x in like]
        shape = layout.broadcast_shapes((), *shapes) if size is None else tuple(np.atleast_1d(static(size)).tolist())
        before = pcg.PcgState(*(self._words[n].read() for n in range(4)), *(self._spare[n].read() for n in range(2)))

        def step(state: list[Value], _: Sequence[Value]) -> list[Value]:
            after, value = draw(pcg.PcgState(*state))
            return [*after, value]

        *state, values = scan(step, before, [], math.prod(shape)) if shape else step(list(before), [])
        for number, (old, new) in enumerate(zip(before, state)):
            if new is not old:
                (self._words if number < 4 else self._spare)[number % 4] = wrap(new)
        if size is None and not shape:
            return numbers.traced(values, values.dtype == dtypes.float64)
        return Tracer(layout.reshape(values, shape))

    def random(self, size: Any = None) -> Any:
        return self._drawn(pcg.uniform, size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        low, high = _double(low), _double(high)
        require(as_value(high - low >= 0), "The limits of `uniform` are in the wrong order.", ShapeError)
        return low + (high - low) * self._drawn(pcg.uniform, size, low, high)

    def standard_normal(self, size: Any = None) -> Any:
        return self._drawn(pcg.normal, size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _double(loc) + _scale(scale) * self._drawn(pcg.normal, size, loc, scale)

    def standard_exponential(self, size: Any = None) -> Any:
        return self._drawn(pcg.exponential, size)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return _scale(scale) * self._drawn(pcg.exponential, size, scale)

    def integers(self, low: Any, high: Any = None, size: Any = None, *, endpoint: bool = False) -> Any:
        limits = [as_value(as_indices(x)) for x in ((0, low) if high is None else (low, high))]
        if any(x.shape or x.dtype not in dtypes.INTEGER for x in limits):
            return NotImplemented
        first, last = (cast(x, dtypes.int64) for x in limits)
        count = last - first + int(endpoint)
        require(count > 0, "The limits of `integers` leave nothing to draw.", ShapeError)
        require(count < 2**32, "Compiled code draws integers from a range of under 2**32.", UnsupportedError)
        return wrap(first) + self._drawn(functools.partial(pcg.below, count), size)

    def choice(self, a: Any, size: Any = None) -> Any:
        if type(a) is Tracer and a.ndim:
            return a[self.integers(a.shape[0], size=size)]
        if type(a) in (list, tuple) and all(map(numbers.is_scalar, a)):
            return self.choice(wrap(as_value(a)), size)
        drawn = self.integers(a, size=size) if numbers.is_scalar(a) else NotImplemented
        return numbers.traced(drawn.read(), True) if type(drawn) is Tracer and drawn.scalar else drawn


def _double(x: Any) -> Any:
    value = as_value(x, dtypes.float64)
    return Tracer(value) if value.shape else numbers.traced(value, True)


def _scale(x: Any) -> Any:
    require(~as_value(_double(x) < 0), "The scale of a distribution cannot be negative.", ShapeError)
    return _double(x)


@located
def natively(call: CallOut, reader: Reader) -> Any:
    """NotImplemented for another generator or method, which only Python can draw from."""
    method = facts_of(call.function) if is_opaque(call.function) else None
    if method is None or method.owner is None or method.attribute.startswith("_") or reader.trace.history is None:
        return NotImplemented
    owner, script = facts_of(method.owner), reader.script
    if owner.cls is not np.random.Generator or owner.source is None or not hasattr(_Draws, method.attribute):
        return NotImplemented
    kind = reader.trace.outside.decide(lambda: type(owner.value.bit_generator))
    script.require(f"type({owner.source}.bit_generator) is {script.pin(kind)}", f"the type of {owner.name}")
    function = getattr(_Draws, method.attribute)
    try:
        inspect.signature(function).bind(None, *call.args, **call.kwargs)
    except TypeError:
        return NotImplemented
    if kind is not np.random.PCG64 or not _is_laid_out_as_expected() or owner.value is None:
        return NotImplemented
    both, about = script.let(f"{script.pin(_arrays_of)}({owner.source})"), f"the state of {owner.name}"
    arrays = [
        reader.read(array, script.let(f"{both}[{number}]"), about, Role.ARGUMENT)
        for number, array in enumerate(_arrays_of(owner.value))
    ]
    return function(_Draws(*arrays), *call.args, **call.kwargs)
