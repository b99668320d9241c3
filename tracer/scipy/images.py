"""The convolutions of `cinn.scipy.signal` and the interpolation of `cinn.scipy.ndimage`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.ops.indexing import gather
from cinn.prim.routines.cumulative import flipped
from cinn.prim.routines.fourier import conjugate
from cinn.prim.symbolic.sizes import Dim
from cinn.tracer.core.promotion import Operand, convert, inexact, promote
from cinn.tracer.dispatch.entries import function
from cinn.tracer.lax.basics import round_
from cinn.tracer.lax.windows import conv_general_dilated


def _reversed(x: Value) -> Value:
    return functools.reduce(flipped, range(x.ndim), x)


def _convolved(a: Value, b: Value, mode: str, late: bool = False) -> Value:
    """With `late`, a result of the mode "same" starts one element later along the even axes of `b`."""
    if mode not in ("full", "same", "valid"):
        raise ShapeError(f"`mode` must be 'full', 'same' or 'valid', not {mode!r}.")
    if a.ndim != b.ndim or not a.ndim or 0 in (*a.shape, *b.shape):
        raise ShapeError(f"Cannot convolve {a.type} with {b.type}.")
    a, b = map(inexact, promote(a, b))
    if mode == "valid" and any(m < n for m, n in zip(a.shape, b.shape)):
        if any(m > n for m, n in zip(a.shape, b.shape)):
            raise ShapeError(f"For the mode 'valid', one of {a.type} and {b.type} must fit into the other.")
        a, b = b, a
    edges = {
        "full": [(n - 1, n - 1) for n in b.shape],
        "same": [((n - late) // 2, (n - 1 + late) // 2) for n in b.shape],
        "valid": [(0, 0)] * b.ndim,
    }
    image, window = (layout.reshape(x, (1, 1, *x.shape)) for x in (a, _reversed(b)))
    result = conv_general_dilated(image, window, (1,) * a.ndim, edges[mode])
    return layout.reshape(result, result.shape[2:])


@function("cinn.scipy.signal.convolve")
def convolve(in1: Value, in2: Value, mode: str = "full", method: str = "auto", precision: Any = None) -> Value:
    """Every `method` sums the products directly."""
    return _convolved(in1, in2, mode)


@function("cinn.scipy.signal.correlate")
def correlate(in1: Value, in2: Value, mode: str = "full", method: str = "auto", precision: Any = None) -> Value:
    return _convolved(in1, _reversed(conjugate(in2)), mode)


def _check_planar(in1: Value, in2: Value, boundary: str, fillvalue: Any) -> None:
    if (in1.ndim, in2.ndim) != (2, 2):
        raise ShapeError(f"Two matrices are needed here, not {in1.type} and {in2.type}.")
    if boundary != "fill" or fillvalue != 0:
        raise UnsupportedError("Only a boundary of zeros is supported.", advice="Use np.pad, and the mode 'valid'.")


@function("cinn.scipy.signal.convolve2d")
def convolve2d(
    in1: Value, in2: Value, mode: str = "full", boundary: str = "fill", fillvalue: float = 0, precision: Any = None
) -> Value:
    _check_planar(in1, in2, boundary, fillvalue)
    return _convolved(in1, in2, mode)


@function("cinn.scipy.signal.correlate2d")
def correlate2d(
    in1: Value, in2: Value, mode: str = "full", boundary: str = "fill", fillvalue: float = 0, precision: Any = None
) -> Value:
    _check_planar(in1, in2, boundary, fillvalue)
    return _convolved(in1, _reversed(conjugate(in2)), mode, late=True)


def _folded(index: Value, size: Dim, mode: str) -> Value:
    """The index within the array that stands for one beyond its ends."""
    if mode in ("constant", "nearest") or size == 1:
        return e.minimum(e.maximum(index, 0), size - 1)
    period = {"wrap": size, "mirror": 2 * size - 2, "reflect": 2 * size}[mode]
    index = e.rem(e.rem(index, period) + period, period)
    return select(index < size, index, period - (mode == "reflect") - index)


@function("cinn.scipy.ndimage.map_coordinates")
def map_coordinates(
    input: Value, coordinates: Sequence[Value], order: int, mode: str = "constant", cval: Operand = 0.0
) -> Value:
    """As in JAX, "constant" and "wrap" are the modes that SciPy calls "grid-constant" and "grid-wrap"."""
    if order not in (0, 1) or mode not in ("constant", "nearest", "wrap", "mirror", "reflect"):
        raise UnsupportedError(f"`map_coordinates` of order {order!r} with the mode {mode!r} is not supported.")
    if len(coordinates) != input.ndim or not input.ndim or 0 in input.shape:
        raise ShapeError(f"Cannot look up {len(coordinates)} coordinates in {input.type}.")
    shape = layout.broadcast_shapes(*(x.shape for x in coordinates))

    def neighbours(x: Value) -> list[tuple[Value, list[Value]]]:
        """The index of each, and its weight unless that is 1."""
        x = inexact(layout.broadcast_to(x, shape))
        if order == 0:
            return [(cast(round_(x), dtypes.int64), [])]
        below = cast(e.floor(x), dtypes.int64)
        return [(below, [1 - (x - e.floor(x))]), (below + 1, [x - e.floor(x)])]

    terms = []
    for corner in itertools.product(*map(neighbours, coordinates)):
        places = [(index, size) for (index, _), size in zip(corner, input.shape)]
        found = gather(input, [_folded(index, size, mode) for index, size in places], range(input.ndim))
        for index, size in places if mode == "constant" else ():
            found = select((index >= 0) & (index < size), found, convert(cval, input.dtype))
        terms.append(functools.reduce(e.mul, promote(found, *(w for _, weights in corner for w in weights))))
    total = sum(terms[1:], terms[0])
    return cast(round_(total) if input.dtype in dtypes.INTEGER and order else total, input.dtype)
