"""Finds where a NaN in a function's results was made.

NumPy runs the graph. Each new NaN gets the number of its maker as its payload, which arithmetic passes on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import BackwardLocation, DTypeError, UnsupportedError
from cinn.prim.core import evaluator
from cinn.prim.core.graph import subgraphs
from cinn.prim.core.ir import Node, current_location
from cinn.prim.ops.elementwise import Elementwise
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.operands import host_array
from cinn.tracer.driver import Request, trace_call

_PAYLOAD_BITS = 22  # those of float32, which a conversion from float64 keeps
_LOST = "The NaN has passed through half precision, where its origin is lost. Try the call in float32."


def find_nan(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str | None:
    """A sentence that names the first line to make a NaN that reaches the results of `f`, or None if they have none.

    `f` may be jitted, and may take derivatives. The arguments are left as they are.
    """
    if not callable(f):
        raise DTypeError(f"`find_nan` needs a function, not {type(f).__name__}.", user_location())
    if current_frame.get() is not None:
        raise UnsupportedError("`find_nan` cannot be traced.", user_location(), "Call it outside the traced function.")
    traced, makers = trace_call(Request(f, args, kwargs, eager=True, every_result=True)), _Makers()
    arrays = [
        makers.marked(np.asarray(host_array(x), value.dtype), partial(_given, name), True)
        for x, value, name in zip(traced.inputs(args, kwargs), traced.graph.inputs, traced.input_names)
    ]
    token = evaluator.on_results.set(makers.after)
    try:
        results = evaluator.evaluate(traced.graph, *arrays)
    finally:
        evaluator.on_results.reset(token)
    numbers = _numbers(results)
    return makers.sentences[numbers.min()] if numbers.size else None


def _given(name: str, _: Any) -> str:
    return f"The NaN is in {name}."


class _Makers:
    def __init__(self) -> None:
        self.sentences = [_LOST]

    def after(self, node: Node, inputs: Sequence[Any], results: list[Any]) -> list[Any]:
        if subgraphs(node):
            return results
        return [self.marked(y, lambda place: self._blamed(node, inputs, place)) for y in results]

    def marked(self, array: Any, blame: Callable[..., str | int], anew: bool = False) -> Any:
        """`array`, with a number for each NaN that has none. `blame(place)` gives a sentence, or another's number."""
        if array.dtype not in dtypes.INEXACT or array.dtype in dtypes.HALF or not np.isnan(array).any():
            return array
        array = np.array(array, order="C")
        parts = _parts(array)
        bare = np.isnan(parts) & (anew | (_payloads(parts) == 0))
        if bare.any():
            number = blame(np.unravel_index(bare.argmax() * array.size // parts.size, array.shape))
            if isinstance(number, str):
                self.sentences.append(number)
                number = min(len(self.sentences), 1 << _PAYLOAD_BITS) - 1
            bits, shift = _bits(parts)
            bits[bare] = np.array(np.nan, parts.dtype).view(bits.dtype) | number << shift
        return array

    def _blamed(self, node: Node, inputs: Sequence[Any], place: tuple[int, ...]) -> str | int:
        is_pointwise = isinstance(node.primitive, Elementwise)
        operands = [x[place] for x in inputs] if is_pointwise else inputs
        if (earlier := _numbers(operands)).size:  # Some routines give a NaN of their own for the one that they get.
            return int(earlier.min()) or _LOST
        location = current_location.get()
        when = "in the backward pass of" if isinstance(location, BackwardLocation) else "at"
        where = f" {when} {location} ({location.text})" if location else ""
        shown = f" of {' and '.join(str(x) for x in operands)}" if is_pointwise else ""
        maker = f"by `{node.primitive.name}`{shown}" if inputs else "as a constant"
        return f"The NaN is made{where}, {maker}."


def _parts(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(array.real.dtype)


def _bits(parts: np.ndarray) -> tuple[np.ndarray, int]:
    """The same memory as integers, and where in them the payload lies."""
    return parts.view(f"u{parts.itemsize}"), np.finfo(parts.dtype).nmant - 1 - _PAYLOAD_BITS


def _payloads(parts: np.ndarray) -> np.ndarray:
    bits, shift = _bits(parts)
    return (bits >> shift) & ((1 << _PAYLOAD_BITS) - 1)


def _numbers(arrays: Sequence[Any]) -> np.ndarray:
    """The number of each NaN in them."""
    found = [np.zeros(0, np.uint64)]
    for x in map(np.asarray, arrays):
        if x.dtype in dtypes.INEXACT:
            parts = _parts(np.array(x, np.float32 if x.dtype in dtypes.HALF else None, order="C"))
            found.append(_payloads(parts)[np.isnan(parts)] * (x.dtype not in dtypes.HALF))
    return np.concatenate(found)
