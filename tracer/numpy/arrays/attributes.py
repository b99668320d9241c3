"""What an array tells of its memory, `flat`, and `view`."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import bitcast, cast
from cinn.prim.ops.reductions import reduce
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.interfaces import Deferred
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, has_tracer, is_array, is_traced_scalar, wrap
from cinn.tracer.core.promotion import as_dtype, can_cast
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.core.views import IndexMap, model
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.dispatch.methods import is_number
from cinn.tracer.numpy.arrays.resizing import resize
from cinn.tracer.numpy.basics.creation import array, asarray
from cinn.tracer.numpy.basics.joining import stack, unstack
from cinn.tracer.numpy.basics.shapes import ravel
from cinn.tracer.numpy.basics.strides import view_through


class FlatIterator(Deferred):
    """`x.flat`: the elements in C order, to read, write or iterate over."""

    def __init__(self, base: Tracer) -> None:
        self.base, self.index = base, 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.index == len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def as_tracer(self) -> Tracer:
        return wrap(ravel(self.base.read()))

    copy = as_tracer

    def __getitem__(self, key: Any) -> Any:
        return self.as_tracer()[key]

    @located
    def __setitem__(self, key: Any, update: Any) -> None:
        whole, values = self.base.read(), as_value(update, self.base.dtype)
        flat = self.base.viewed_at(ravel(whole), IndexMap.of(ravel, whole.type))
        if values.size:  # Too few values are repeated.
            flat[key] = wrap(layout.reshape(values, ()) if values.size == 1 else resize(values, flat[key].shape))

    def __eq__(self, other: object) -> Any:
        return self.as_tracer() == other

    def __ne__(self, other: object) -> Any:
        return self.as_tracer() != other


@function("ndarray.flat")
def _flat(a: Raw) -> FlatIterator:
    return FlatIterator(asarray(a))


@function("ndenumerate")
def ndenumerate(arr: Raw) -> Iterator[tuple[tuple[int, ...], Any]]:
    x = asarray(arr)
    return ((place, x[place]) for place in np.ndindex(x.shape))


def _element_strides(a: Any, need: str) -> tuple[int, ...]:
    strides = asarray(a).element_strides()
    if strides is None:
        problem = f"{need} depends on the order in memory of an array, which is not known here."
        raise UnsupportedError(problem, advice="Ask it of np.ascontiguousarray of the array.")
    active_frame().trace.layout_matters = True
    return strides


@function("ndarray.strides")
def _strides(a: Raw) -> tuple[int, ...]:
    return tuple(stride * a.dtype.itemsize for stride in _element_strides(a, "`strides`"))


class _Flags:
    """The flags that tell of an array's order, and `writeable`."""

    _owner: Tracer

    def __init__(self, owner: Tracer) -> None:
        object.__setattr__(self, "_owner", owner)

    def __getattr__(self, name: str) -> bool:
        if name not in ("c_contiguous", "f_contiguous", "contiguous", "fortran", "fnc", "forc"):
            raise UnsupportedError(f"The flag `{name}` is not supported on traced values.")
        return bool(getattr(model(self._owner.shape, _element_strides(self._owner, "`flags`")).flags, name))

    def __getitem__(self, name: str) -> bool:
        return getattr(self, {"C": "c_contiguous", "F": "f_contiguous"}.get(name, name.lower()))

    def __setattr__(self, name: str, _: Any) -> None:
        raise UnsupportedError(f"The flag `{name}` of a traced array cannot be set.")


@function("ndarray.flags")
def _flags(a: Raw) -> _Flags:
    return _Flags(a)


@function("isfortran")
def isfortran(a: Raw) -> bool:
    return _Flags(a).fnc


@function("require", new=True)
def require(a: Raw, dtype: DType | None = None, requirements: Any = None) -> Tracer:
    letters = {word[0].upper() if word.upper() != "FORTRAN" else "F" for word in requirements or ()}
    if {"C", "F"} <= letters:
        raise ShapeError("An array cannot be required to be in both C's order and Fortran's.")
    if letters & {"O", "W"}:
        raise UnsupportedError("Whether a traced array owns its data or can be written to is not known.")
    return array(a, dtype, copy=None, order="F" if "F" in letters else "C" if "C" in letters else "K")


@function("ndarray.device")
def _device(a: Raw) -> str:
    """As for NumPy's arrays. Where a program runs is decided by its target."""
    return "cpu"


@function("ndarray.to_device")
def _to_device(a: Raw, device: Any, *, stream: Any = None) -> Any:
    if device != "cpu" or stream is not None:
        raise ShapeError(f"A traced array cannot be moved to {device!r}, or on a stream.")
    return a


@function("from_dlpack", new=True)
def from_dlpack(x: Raw, *, copy: bool | None = None) -> Tracer:
    return asarray(x, copy=copy)


@function("can_cast")
def _can_cast(from_: Raw, to: DType, casting: str = "safe") -> bool:
    if is_number(from_):
        raise DTypeError("`can_cast` takes a dtype or an array, not a Python number.")
    return can_cast(as_dtype(from_.dtype if has_tracer(from_) or is_array(from_) else from_), to, casting)


@function("common_type")
def common_type(*arrays: Value) -> Any:
    return np.common_type(*(np.empty(0, x.dtype) for x in arrays))


@function("iterable")
def iterable(y: Raw) -> bool:
    return bool(y.ndim) if has_tracer(y) and hasattr(y, "ndim") else np.iterable(y)


@function("shares_memory", "may_share_memory")
def _shares_memory(a: Raw, b: Raw, max_work: Any = None) -> bool:
    # After an UnsupportedError, NumPy might answer for copies, which share nothing.
    raise DTypeError("Whether two arrays share memory cannot be asked while tracing.")


def _unsigned(size: int) -> DType:
    return np.dtype(f"u{size}")


def _reinterpreted(x: Value, dtype: DType) -> Value:
    """The bytes of `x` as `dtype`; the last axis makes up for another size. Every target is little-endian."""
    if x.dtype == dtype:
        return x
    old, new = x.dtype.itemsize, dtype.itemsize
    if old != new and (not x.ndim or x.shape[-1] * old % new):
        raise ShapeError(f"The last axis of {x.type} is not a whole number of {dtype} elements.")
    shape = (*x.shape[:-1], x.shape[-1] * old // new) if x.ndim else ()
    if x.dtype in dtypes.COMPLEX:
        parts = layout.reshape(stack([e.real(x), e.imag(x)], -1), (*x.shape[:-1], 2 * x.shape[-1] if x.ndim else 2))
        return layout.reshape(_reinterpreted(parts, dtype), shape)
    if dtype in dtypes.COMPLEX:
        parts = _reinterpreted(x if x.ndim else ravel(x), dtypes.real_part(dtype))
        return e.complex_(*unstack(layout.reshape(parts, (*shape, 2)), axis=-1))
    if old == new and dtypes.bool_ not in (x.dtype, dtype):
        return bitcast(x, dtype)
    bits = cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else bitcast(x, _unsigned(old))
    if old != new:
        grouped = (*(x.shape if old > new else shape), max(old, new) // min(old, new))
        shifts = cast(iota(grouped, x.ndim) * (8 * min(old, new)), _unsigned(max(old, new)))
        if old > new:
            bits = layout.reshape(cast(layout.broadcast(bits, grouped, range(x.ndim)) >> shifts, _unsigned(new)), shape)
        else:
            bits = reduce("or", cast(layout.reshape(bits, grouped), _unsigned(new)) << shifts, [x.ndim])
    return cast(bits, dtype) if dtype == dtypes.bool_ else bitcast(bits, dtype)


@function("ndarray.view")
def _view(a: Raw, dtype: Any = None, type: Any = None) -> Any:
    if type not in (None, np.ndarray) or (inspect.isclass(dtype) and np.ndarray in dtype.__mro__[1:]):
        raise UnsupportedError("A traced array cannot be viewed as a subclass of `np.ndarray`.")
    if dtype is None or dtype is np.ndarray or np.dtype(dtype) == a.dtype:
        return a if is_traced_scalar(a) else a[...]
    if not np.dtype(dtype).isnative:
        raise UnsupportedError("A traced array cannot be viewed in another byte order.")
    wanted = as_dtype(dtype)
    if is_traced_scalar(a):
        return _reinterpreted(a.read(), wanted)
    asarray(a).storage.reinterpreted = True
    real = operator.methodcaller("view", wanted)
    return view_through(
        a, lambda x: _reinterpreted(x, wanted), (real,), lambda old, new: _reinterpreted(new, old.dtype)
    )
