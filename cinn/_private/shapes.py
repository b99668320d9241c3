"""Shapes and dtypes without data."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import numpy as np

from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.core.ir import ArrayType
from cinn.prim.ops.constants import full
from cinn.prim.symbolic.sizes import Size
from cinn.tracer.core import pytrees
from cinn.tracer.core.following import followed, follower
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.interfaces import Interceptor
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import is_array, plain_array, wrap
from cinn.tracer.core.promotion import as_dtype
from cinn.tracer.core.subtrace import Parameter, is_data, trace_function
from cinn.tracer.driver import Request, trace_call

_OF_TYPE_ALONE = {"zeros_like", "ones_like", "empty_like", "full_like", "shape", "ndim", "size", "result_type"}


class ShapeDtypeStruct(Interceptor):
    """Stands for an array in `eval_shape`, `make_graph` and `lower`."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Iterable[int], dtype: Any) -> None:
        self.shape = tuple(size if type(size) is Size and size.is_whole else operator.index(size) for size in shape)
        self.dtype = as_dtype(dtype)
        if any(size < 0 for size in self.shape):
            raise ShapeError(f"The shape {self.shape} has a negative size.")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("A ShapeDtypeStruct with no axes has no length.")
        return self.shape[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function.__name__ not in _OF_TYPE_ALONE:
            return NotImplemented
        arrays = [np.broadcast_to(np.zeros((), self.dtype), self.shape) if x is self else x for x in args]
        return function(*arrays, **kwargs) if any(x is self for x in args) else NotImplemented

    def intercept(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The same for the functions of the table."""
        if function.name not in _OF_TYPE_ALONE:
            return NotImplemented
        return function(*(wrap(full(self.shape, 0, self.dtype)) if x is self else x for x in args), **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtypeStruct) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype})"


def type_of(leaf: Any) -> ArrayType:
    """That of an array, a number, or anything else with a shape and a dtype."""
    array = np.asarray(leaf) if not hasattr(leaf, "dtype") else plain_array(leaf) if is_array(leaf) else leaf
    return ArrayType(tuple(array.shape), as_dtype(array.dtype))


def _abstract(leaf: Any) -> Any:
    if not isinstance(leaf, ShapeDtypeStruct) and (not is_array(leaf) or isinstance(leaf, np.generic)):
        return leaf
    return Parameter(type_of(leaf))


@located
def eval_shape(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `fun` would give, with a ShapeDtypeStruct for each array. Nothing is computed or changed."""
    found: list[Any] = []

    def trace() -> None:
        inner = followed(fun)
        leaves, tree = pytrees.flatten((args, kwargs))
        parameters = list(map(_abstract, leaves))
        journal = follower().journal(inner, *leaves)
        try:
            traced = trace_function(
                lambda a, k: inner(*a, **k), tree, parameters, "eval_shape", True, only_arrays=False
            )
        finally:
            for change in journal.changes():
                change.undo()
            journal.close()
        types = iter(traced.graph.output_types)
        found.extend([traced.tree, [ShapeDtypeStruct(*next(types)) if is_data(x) else x for x in traced.leaves]])

    if current_frame.get() is None:
        trace_call(Request(trace))
    else:
        trace()
    return pytrees.unflatten(*found)


def with_arrays(tree: Any) -> Any:
    """The tree with an array for each ShapeDtypeStruct. Its pages are never touched, so it takes no memory."""
    leaves, structure = pytrees.flatten(tree)
    if not any(isinstance(leaf, ShapeDtypeStruct) for leaf in leaves):
        return tree
    return structure.unflatten([np.zeros(x.shape, x.dtype) if isinstance(x, ShapeDtypeStruct) else x for x in leaves])
