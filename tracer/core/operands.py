"""Conversions between what the user's code holds and what the table's functions take."""

from __future__ import annotations

import collections
import sys
from typing import Any

import numpy as np

from cinn.prim.base import dlpack, dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ConcretizationError, DTypeError, ShapeError, UnsupportedError
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant
from cinn.prim.symbolic.sizes import Size, distinct
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import (
    Trace,
    active_frame,
    can_have,
    carries_derivative,
    concrete,
    decided,
    escaped,
    is_known,
    refuse,
)
from cinn.tracer.core.interfaces import Deferred, Opaque, StandIn, is_opaque
from cinn.tracer.core.locations import noted, user_location
from cinn.tracer.core.promotion import Operand, as_dtype, common_dtype, convert
from cinn.tracer.core.scalars import DEFAULT_DTYPES, PythonScalar, Weak, gathered
from cinn.tracer.core.tracer import Tracer

FOR_A_DERIVATIVE = (
    "Give that code a derivative with cinn.custom_vjp, or apply cinn.lax.stop_gradient to a value that is meant as a "
    "constant."
)


def is_cupy_array(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_array(x: Any) -> bool:
    """Whether `x` is a real array or array scalar, of any library."""
    return isinstance(x, np.ndarray | np.generic) or (hasattr(type(x), "__dlpack__") and type(x) is not Tracer)


def plain_array(x: Any) -> Any:
    """A real array as NumPy's or CuPy's, with no copy."""
    if type(x) is np.ndarray or isinstance(x, np.generic) or is_cupy_array(x):
        return x
    if isinstance(x, np.ndarray):
        if not isinstance(x, np.memmap):
            name = (
                "A masked array" if hasattr(x, "mask") else f"An `{type(x).__name__}`".replace("`matrix", "`np.matrix")
            )
            problem = f"{name} gives NumPy's operations other meanings, so it cannot be compiled."
            refuse(problem, "Pass plain arrays, for example through np.asarray.")
        return np.asarray(x)
    if isinstance(x, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        problem = "A value that JAX is tracing has met one of cinn's functions or traced values."
        raise UnsupportedError(problem, user_location(), "Use JAX's functions, and cinn.jax.jit.")
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor) and x.is_neg():  # DLPack would lose the sign.
        problem = "This tensor keeps its sign apart from its memory, so its values cannot be read in place."
        raise UnsupportedError(problem, user_location(), "Pass `x.resolve_neg()`.")
    if dlpack.is_on_gpu(x):
        return dlpack.borrow(x)
    try:
        return np.from_dlpack(x)
    except (BufferError, RuntimeError):  # NumPy's DLPack has no bfloat16.
        return np.asarray(x)


def host_array(x: Any) -> np.ndarray:
    array = plain_array(x) if is_array(x) else x
    return np.asarray(array.get() if is_cupy_array(array) else array)


def has_tracer(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(type(item) not in DEFAULT_DTYPES and has_tracer(item) for item in x)
    return type(x) is Tracer or type(x) is Size or issubclass(type(x), Deferred | Opaque)


def is_traced_scalar(x: Any) -> bool:
    return type(x) is Tracer and x.scalar


def as_operand(x: Any) -> Operand:
    """`x` as a Value, unless it is a Python number, traced or not."""
    if type(x) is Tracer:
        value = x.read()
        return x.weak or value
    if type(x) is Size:
        return size_scalar(x)
    return x if type(x) in DEFAULT_DTYPES or isinstance(x, Weak) else as_value(x)


def size_scalar(size: Size) -> PythonScalar:
    """A symbolic size as a traced Python number, which the script computes."""
    trace = active_frame().trace
    if not trace.dynamic or trace.dynamic.sizes is not size.sizes:
        raise escaped()
    return _SizeScalar(trace, trace.dynamic.variable(size), size)


class _SizeScalar(PythonScalar):
    def __init__(self, trace: Trace, name: str, size: Size) -> None:
        super().__init__(trace, name, size.value, f"the size `{size.text}`")
        self.size = self._size = size

    def specialise(self) -> Any:
        return self.size.specialise()


def as_value(x: Any, dtype: DType | None = None) -> Value:
    """What `np.asarray(x, dtype)` would hold."""
    if type(x) in (Tracer, Size) or type(x) in DEFAULT_DTYPES or isinstance(x, Weak):
        return convert(as_operand(x), dtype)
    if isinstance(x, Value):
        return convert(x, dtype)
    if issubclass(type(x), Deferred):
        return as_value(x.as_tracer(), dtype)
    if is_opaque(x):
        return as_value(x.__array__(), dtype)
    if has_tracer(x):
        if all(type(item) is Tracer and isinstance(item.weak, PythonScalar) for item in x):
            return gathered(list(map(as_operand, x)), dtype)
        items = [as_value(item, dtype) for item in x]
        if len(distinct(item.shape for item in items)) > 1:
            raise ShapeError("The items of a sequence must have one shape to make an array.")
        dtype = common_dtype(*{item.dtype for item in items})
        return layout.concatenate([layout.reshape(convert(item, dtype), (1, *item.shape)) for item in items], 0)
    if issubclass(type(x), StandIn) and hasattr(type(x), "__array__"):  # An array-like class of the user's.
        return as_value(x.__array__(), dtype)
    sequence = issubclass(type(x), StandIn) and hasattr(type(x), "__len__") and hasattr(type(x), "__getitem__")
    if isinstance(x, collections.deque) or sequence:
        return as_value([x[number] for number in range(len(x))], dtype)
    if x is None or isinstance(x, dict | set) or callable(x):
        raise DTypeError(f"An array is needed here, not {type(x).__name__}.")
    array = np.asarray(host_array(x) if is_array(x) else x, dtype)
    return constant(array, as_dtype(array.dtype))


def as_values(items: Any) -> list[Value]:
    return [as_value(item) for item in items]


def known_array(x: Tracer, need: str) -> np.ndarray:
    """The array of `x`, for a use through which no derivative can pass."""
    is_count = x.weak and x.dtype in dtypes.BITS and x.read().node  # Many inputs give the same one.
    array = (decided if is_count else concrete)(x.read(), need)
    if carries_derivative(x.read()):
        problem = f"{need} takes {x!r} out of the trace, which would lose its derivative."
        raise noted(ConcretizationError(problem, user_location(), FOR_A_DERIVATIVE))
    return array


def static(x: Any, need: str = "This argument") -> Any:
    """`x` with every tracer in it replaced by its known value."""
    if type(x) is Tracer:
        if isinstance(x.weak, PythonScalar):
            if not x.storage.frame.open:
                raise escaped()
            return x.weak.specialise()
        array = known_array(x, need)
        return array.item() if x.weak else array if x.ndim else array[()]
    if type(x) in (tuple, list):
        return type(x)([static(item, need) for item in x])
    if type(x) is slice:
        return slice(*static((x.start, x.stop, x.step), need))
    if is_opaque(x):
        return active_frame().trace.outside.constant(x)
    return static(x.as_tracer(), need) if issubclass(type(x), Deferred) else x


def as_sizes(x: Any, need: str = "This argument") -> Any:
    """`static` for a shape or the bounds of a slice, in which an integer that keeps changing is a symbolic size."""
    if type(x) in (tuple, list):
        return type(x)([as_sizes(item, need) for item in x])
    if type(x) is Tracer and x.scalar and x.dtype in dtypes.INTEGER:
        value, trace = x.read(), active_frame().trace
        if not isinstance(x.weak, PythonScalar) and trace.history and not is_known(value) and can_have(value):
            x = trace.outside.call(CallOut("a length", int, (x,), effect=Effect.PURE, only_reads=True, is_ragged=True))
        if type(x) is Tracer and isinstance(x.weak, PythonScalar):
            return x.weak.as_size()
    return static(x, need)


def wrap(result: Any, scalars: bool = True, permuted: bool = False) -> Any:
    """`result` with a tracer for each Value and each array of numbers in it. With `scalars`, rank 0 is immutable."""
    if isinstance(result, Value):
        tracer = Tracer(result, scalars and not result.shape)
        tracer.permuted = permuted and len(result.shape) > 1
        return tracer
    if isinstance(result, Weak):
        return Tracer.of_weak(result)
    if type(result) is np.ndarray and result.dtype.kind in "biufc":
        return wrap(as_value(result), False, not result.flags.c_contiguous)
    if isinstance(result, tuple | list):
        items = [wrap(item, scalars, permuted) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    return result
