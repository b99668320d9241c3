"""`numpy.fft`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.composites.arithmetic import widen
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.routines.fourier import conjugate, fourier, scaled
from cinn.prim.symbolic.sizes import Dim
from cinn.tracer.core.axes import as_axis, as_integer, as_shape
from cinn.tracer.core.promotion import Operand, convert, inexact
from cinn.tracer.dispatch.entries import function
from cinn.tracer.numpy.basics.elementwise import multiply

_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _resized(x: Value, axis: int, size: Dim) -> Value:
    if size <= x.shape[axis]:
        return layout.slice_axis(x, axis, 0, size)
    return layout.pad(x, layout.with_size(((0, 0),) * x.ndim, axis, (0, size - x.shape[axis])))


def _transform(kind: str, a: Value, s: Any, axes: Any, norm: str | None) -> Value:
    if norm not in _OPPOSITE:
        raise ShapeError(f"`norm` must be 'backward', 'ortho' or 'forward', not {norm!r}.")
    axes = range(-len(s) if s is not None else -a.ndim, 0) if axes is None else axes
    axes = [as_axis(axis, a.ndim) for axis in axes]
    if s is not None and len(s) != len(axes):
        raise ShapeError(f"The sizes {s} and the axes {axes} differ in length.")
    if not axes:
        if "r" in kind:
            raise ShapeError("A real Fourier transform needs an axis.")
        return a
    sizes = [a.shape[axis] for axis in axes]
    if kind == "irfftn" and (s is None or s[-1] is None):
        sizes[-1] = 2 * (sizes[-1] - 1)
    for number, size in enumerate(() if s is None else s):
        sizes[number] = sizes[number] if size is None or size == -1 else as_integer(size, "A size")
    if min(sizes) < 1:
        raise ShapeError(f"A Fourier transform needs at least one point along each axis, not {sizes}.")
    if len(set(axes)) < len(axes):  # Each mention of an axis is a transform of its own.
        inner = kind.replace("r", "")
        if kind == "irfftn":
            return _transform(kind, _transform(inner, a, sizes[:-1], axes[:-1], norm), sizes[-1:], axes[-1:], norm)
        return _transform(inner, _transform(kind, a, sizes[-1:], axes[-1:], norm), sizes[:-1], axes[:-1], norm)
    x = widen(inexact(a))
    if kind == "rfftn" and x.dtype in dtypes.COMPLEX:
        raise DTypeError(f"A real Fourier transform cannot take {x.dtype}.")
    for axis, size in zip(axes, sizes):
        x = _resized(x, axis, size // 2 + 1 if kind == "irfftn" and axis == axes[-1] else size)
    x = x if kind == "rfftn" else cast(x, np.result_type(x.dtype, np.complex64))
    result = fourier(kind, x, axes, sizes[-1])
    if norm == "ortho":
        return scaled(result, 1 / math.sqrt(math.prod(sizes)))
    return scaled(result, 1 / math.prod(sizes)) if (norm == "forward") != kind.startswith("i") else result


def _names(name: str) -> tuple[str, str]:
    return f"fft.{name}", f"scipy.fft.{name}"


def _family(name: str) -> None:
    @function(*_names(name), new=True)
    def along_one(a: Value, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None) -> Value:
        if n is not None and n < 1:
            raise ShapeError(f"A Fourier transform needs at least one point, not {n}.")
        return _transform(f"{name}n", a, [n], [axis], norm)

    @function(*_names(f"{name}2"), new=True)
    def along_two(a: Value, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: None = None) -> Value:
        return _transform(f"{name}n", a, s, axes, norm)

    @function(*_names(f"{name}n"), new=True)
    def along_all(a: Value, s: Any = None, axes: Any = None, norm: str | None = None, out: None = None) -> Value:
        return _transform(f"{name}n", a, s, axes, norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _family(_name)


@function(*_names("hfft"), new=True)
def hfft(a: Value, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None) -> Value:
    return _transform("irfftn", conjugate(a), [n], [axis], _OPPOSITE.get(norm, norm))


@function(*_names("ihfft"), new=True)
def ihfft(a: Value, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None) -> Value:
    return conjugate(_transform("rfftn", a, [n], [axis], _OPPOSITE.get(norm, norm)))


def _frequencies(name: str, n: int, d: Operand, dtype: DType | None) -> Value:
    (n,) = as_shape([n])
    if not n:
        raise ShapeError(f"`{name}` needs at least one point.")
    steps = iota((n // 2 + 1 if name == "rfftfreq" else n,))
    steps = steps if name == "rfftfreq" else select(2 * steps < n, steps, steps - n)
    return convert(multiply(steps, 1 / inexact(multiply(n, d))), dtype)


@function(*_names("fftfreq"), new=True)
def fftfreq(n: int, d: Operand = 1.0, *, dtype: DType | None = None) -> Value:
    return _frequencies("fftfreq", n, d, dtype)


@function(*_names("rfftfreq"), new=True)
def rfftfreq(n: int, d: Operand = 1.0, *, dtype: DType | None = None) -> Value:
    return _frequencies("rfftfreq", n, d, dtype)


def _shifted(x: Value, axes: Any, extra: int) -> Value:
    for given in range(x.ndim) if axes is None else np.atleast_1d(axes).tolist():
        axis = as_axis(given, x.ndim)
        size = x.shape[axis]
        if size > 1:
            cut = (size + extra) // 2
            x = layout.concatenate(
                [layout.slice_axis(x, axis, cut, size - cut), layout.slice_axis(x, axis, 0, cut)], axis
            )
    return x


@function(*_names("fftshift"), new=True)
def fftshift(x: Value, axes: Any = None) -> Value:
    return _shifted(x, axes, 1)


@function(*_names("ifftshift"), new=True)
def ifftshift(x: Value, axes: Any = None) -> Value:
    return _shifted(x, axes, 0)
