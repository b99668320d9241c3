"""The primitives that hand arrays to a Python function while the program runs."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.control.bodies import Flags
from cinn.prim.control.loop import one_by_one
from cinn.prim.core.evaluator import looking_ahead
from cinn.prim.core.ir import ArrayType, Primitive, Value, current_location
from cinn.prim.ops.layout import all_batched
from cinn.prim.symbolic.sizes import Dim


def _checked(found: Any, function: Any, results: tuple[ArrayType, ...]) -> list[Any]:
    arrays = list(map(np.asarray, found))
    for y, type_ in zip(arrays, results, strict=True):
        if (given := ArrayType(y.shape, y.dtype)) != type_:
            error = ShapeError if y.shape != type_.shape else DTypeError
            raise error(f"The callback `{function}` gave {given}, where {type_} was promised.")
    return arrays


class Callback(Primitive):
    """Calls `function` with a NumPy copy of each input. Under `vmap` it is called once for each lane.

    With `results`, it gives a list of arrays of those types.
    """

    name = "callback"
    multiple = True

    def infer(self, *inputs: ArrayType, function: Any, results: tuple[ArrayType, ...] = ()) -> list[ArrayType]:
        return list(results)

    def evaluate(self, *arrays: Any, function: Any, results: tuple[ArrayType, ...] = ()) -> list[Any]:
        if looking_ahead.get() and not results:
            return []
        found = function(*(np.array(array)[()] for array in arrays))
        return _checked(found, function, results) if results else []

    def has_effects(self, params: dict[str, Any]) -> bool:
        return True

    def batch(self, size: Dim, batched: Flags, *inputs: Value, **params: Any) -> list[Value]:
        return one_by_one(size, batched, inputs, partial(self.bind, **params))


class PureCallback(Primitive):
    """Gives `function(*inputs)`, a list of arrays of the types `results`. It may be called any number of times."""

    name = "pure_callback"
    multiple = True
    needs_valid_inputs = True

    def infer(self, *inputs: ArrayType, results: tuple[ArrayType, ...], **_: Any) -> list[ArrayType]:
        return list(results)

    def evaluate(self, *arrays: Any, function: Any, results: tuple[ArrayType, ...], vmap_method: str) -> list[Any]:
        return _checked(function(*(np.array(array)[()] for array in arrays)), function, results)

    def tangent(self, *arguments: Any, **params: Any) -> Any:
        advice = "Give the function that calls it a `custom_jvp` or a `custom_vjp`."
        raise UnsupportedError("A `pure_callback` has no derivative.", current_location.get(), advice)

    def batch(self, size: Dim, batched: Flags, *inputs: Value, **params: Any) -> list[Value]:
        if params["vmap_method"] == "broadcast_all":
            operands = all_batched(size, batched, inputs)
        elif params["vmap_method"] == "expand_dims":
            operands = all_batched(1, batched, inputs)
        else:
            return one_by_one(size, batched, inputs, partial(self.bind, **params))
        results = tuple(ArrayType((size, *y.shape), y.dtype) for y in params["results"])
        return self.bind(*operands, **params | {"results": results})


CALLBACK, PURE_CALLBACK = Callback(), PureCallback()
