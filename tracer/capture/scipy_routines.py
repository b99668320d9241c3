"""Everyday routines of SciPy on traced arrays. JAX lacks them, so they have no place in `cinn.scipy` or the table.

Each takes SciPy's arguments, and gives NotImplemented for those that it cannot treat as SciPy would.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import LinAlgError, ShapeError
from cinn.prim.ops.checks import require
from cinn.tracer.core.axes import as_axis
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.interfaces import is_opaque
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import has_tracer, static
from cinn.tracer.dispatch.entries import TABLE
from cinn.tracer.dispatch.fallback import untraceable
from cinn.tracer.dispatch.mixing import must_be_traced

_ROUTINES: dict[str, Callable[..., Any]] = {}
_PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
_MOST_TAPS = 1024
_MOST_DENSE = 512


def stand_in(name: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
    """For SciPy's function `name`, which has the first part of its module, as in "ndimage.sobel"."""
    ours, fallback = _ROUTINES.get(name), untraceable(f"scipy.{name}", theirs)

    def call(*args: Any, **kwargs: Any) -> Any:
        assert ours is not None
        given = [*args, *kwargs.values()]
        is_plain = not any(map(is_opaque, given)) or must_be_traced(given)
        traced = current_frame.get() and has_tracer(given) and is_plain and _accepts(ours, args, kwargs)
        result = located(ours)(*args, **kwargs) if traced else NotImplemented
        return fallback(*args, **kwargs) if result is NotImplemented else result

    return call if ours else fallback


def _accepts(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _routine(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: _ROUTINES.setdefault(name, function)


def _doubles(x: Any) -> Any:
    return TABLE["asarray"](x, dtypes.float64)


def _is_real(*arrays: Any) -> bool:
    return all(TABLE["asarray"](x).dtype not in dtypes.COMPLEX for x in arrays)


def _filter(name: str, integers: bool = False) -> Callable[[Callable[..., Any]], None]:
    """For `function(x, edge, ...)`. SciPy rounds a sum to an integer dtype by its last bit, so those are left to it."""

    def register(function: Callable[..., Any]) -> None:
        def call(input: Any, *args: Any, mode: Any = "reflect", cval: Any = 0.0, **kwargs: Any) -> Any:
            x = TABLE["asarray"](input)
            fits = x.dtype in (dtypes.float32, dtypes.float64) or (integers and x.dtype in dtypes.INTEGER)
            if not fits or not x.size or not isinstance(mode, str) or mode not in _PADDING:
                return NotImplemented
            edge = {"mode": _PADDING[mode], **({"constant_values": cval} if mode == "constant" else {})}
            return (
                function(x, edge, *args, **kwargs) if _accepts(function, (x, edge, *args), kwargs) else NotImplemented
            )

        _ROUTINES[f"ndimage.{name}"] = call

    return register


def _neighbours(x: Any, edge: dict[str, Any], shape: Sequence[int], flipped: bool = False) -> list[Any]:
    """`x`, shifted by each place in a window of this shape."""
    if len(shape) != x.ndim or 0 in shape:
        raise ShapeError(f"A filter of shape {tuple(shape)} does not fit {x!r}.")
    padded = TABLE["pad"](x, [((n - flipped) // 2, (n - 1 + flipped) // 2) for n in shape], **edge)
    return [padded[tuple(slice(n, n + size) for n, size in zip(place, x.shape))] for place in np.ndindex(*shape)]


def _weighted(x: Any, edge: dict[str, Any], weights: Any, flipped: bool = False, sparse: bool = False) -> Any:
    """With `sparse`, a weight near zero hides even a NaN."""
    if not _is_real(weights) or (weights := _doubles(weights)).size > _MOST_TAPS:
        return NotImplemented
    terms = []
    for shifted, weight in zip(
        _neighbours(_doubles(x), edge, weights.shape, flipped), weights.ravel()[:: 1 - 2 * flipped]
    ):
        terms.append(weight * (TABLE["where"](abs(weight) > np.finfo(float).eps, shifted, 0) if sparse else shifted))
    return functools.reduce(operator.add, terms).astype(x.dtype)


def _along(x: Any, edge: dict[str, Any], weights: Any, axis: Any = -1, flipped: bool = False) -> Any:
    axis = as_axis(static(axis), x.ndim)
    return _weighted(x, edge, TABLE["reshape"](weights, [-1 if n == axis else 1 for n in range(x.ndim)]), flipped)


def _each_axis(given: Any, x: Any) -> list[Any]:
    given = static(given, "The width of a filter")
    if np.ndim(given) and len(given) != x.ndim:
        raise ShapeError(f"A filter needs one width, or one for each axis of {x!r}.")
    return list(given) if np.ndim(given) else [given] * x.ndim


_filter("correlate")(lambda x, edge, weights: _weighted(x, edge, weights, False, True))
_filter("convolve")(lambda x, edge, weights: _weighted(x, edge, weights, True, True))
_filter("correlate1d")(lambda x, edge, weights, axis=-1: _along(x, edge, weights, axis))
_filter("convolve1d")(lambda x, edge, weights, axis=-1: _along(x, edge, weights, axis, True))


def _gaussian(x: Any, edge: dict[str, Any], sigma: Any, axis: Any = -1, *, truncate: Any = 4.0) -> Any:
    radius = operator.index(math.floor(truncate * sigma + 0.5))  # Other widths with this radius need no new trace.
    weights = TABLE["exp"](-0.5 / (sigma * sigma) * TABLE["arange"](-radius, radius + 1.0) ** 2)
    return _along(x, edge, weights / weights.sum(), axis)


_filter("gaussian_filter1d")(_gaussian)


@_filter("gaussian_filter")
def _blurred(x: Any, edge: dict[str, Any], sigma: Any, *, truncate: Any = 4.0) -> Any:
    result = x.copy()
    for axis, width in enumerate([sigma] * x.ndim if not np.ndim(sigma) else _each_axis(sigma, x)):
        if width > 1e-15 and result is not NotImplemented:
            result = _gaussian(result, edge, width, axis, truncate=truncate)
    return result


@_filter("uniform_filter")
def _averaged(x: Any, edge: dict[str, Any], size: Any = 3) -> Any:
    result = x.copy()
    for axis, width in enumerate(_each_axis(size, x)):
        if width > 1 and result is not NotImplemented:
            result = _along(result, edge, np.full(width, 1 / width), axis)
    return result


def _edges(smoothing: list[float], x: Any, edge: dict[str, Any], axis: Any = -1) -> Any:
    result = _along(x, edge, [-1.0, 0.0, 1.0], axis)
    for other in (n for n in range(x.ndim) if n != as_axis(static(axis), x.ndim)):
        result = _along(result, edge, smoothing, other)
    return result


def _ranked(pick: Callable[[list[Any]], Any], x: Any, edge: dict[str, Any], size: Any) -> Any:
    shape = _each_axis(size, x)
    return pick(_neighbours(x, edge, shape)).copy() if math.prod(shape) <= _MOST_TAPS else NotImplemented


def _median(items: list[Any]) -> Any:
    return TABLE["sort"](TABLE["stack"](items, -1))[..., len(items) // 2]


_filter("sobel")(functools.partial(_edges, [1.0, 2.0, 1.0]))
_filter("prewitt")(functools.partial(_edges, [1.0, 1.0, 1.0]))
_filter("laplace")(lambda x, edge: sum(_along(x, edge, [1.0, -2.0, 1.0], axis) for axis in range(x.ndim)))
_filter("maximum_filter", True)(functools.partial(_ranked, lambda items: functools.reduce(TABLE["maximum"], items)))
_filter("minimum_filter", True)(functools.partial(_ranked, lambda items: functools.reduce(TABLE["minimum"], items)))
_filter("median_filter", True)(functools.partial(_ranked, _median))


def _are_floats(*arrays: Any) -> bool:
    return TABLE["result_type"](*map(TABLE["asarray"], arrays)) in dtypes.INEXACT - {dtypes.float16, dtypes.bfloat16}


def _convolution(name: str, in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    return TABLE[f"cinn.scipy.signal.{name}"](in1, in2, mode) if _are_floats(in1, in2) else NotImplemented


def _planar(name: str, in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    entry, padding = TABLE[f"cinn.scipy.signal.{name}"], {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}
    if not _are_floats(in1, in2) or boundary not in padding:
        return NotImplemented
    if mode not in ("full", "same"):
        return entry(in1, in2, mode)
    late = name == "correlate2d"
    widths = [(n - 1, n - 1) if mode == "full" else ((n - late) // 2, (n - 1 + late) // 2) for n in np.shape(in2)]
    in1 = TABLE["asarray"](in1, TABLE["result_type"](*map(TABLE["asarray"], (in1, in2))))
    options = {"constant_values": fillvalue} if boundary == "fill" else {}
    return entry(TABLE["pad"](in1, widths, padding[boundary], **options), in2, "valid")


_ROUTINES |= {f"signal.{name}": functools.partial(_convolution, name) for name in ("convolve", "correlate")}
_ROUTINES |= {f"signal.{name}": functools.partial(_planar, name) for name in ("convolve2d", "correlate2d")}


@_routine("signal.fftconvolve")
def _fftconvolve(in1: Any, in2: Any, mode: str = "full") -> Any:
    a, b = TABLE["asarray"](in1), TABLE["asarray"](in2)
    if mode not in ("full", "same") or a.ndim != b.ndim or not (a.ndim and a.size and b.size and _are_floats(a, b)):
        return _convolution("convolve", a, b, mode)
    shape, axes = [m + n - 1 for m, n in zip(a.shape, b.shape)], range(a.ndim)
    forth, back = (TABLE[f"fft.{way}{'r' * _is_real(a, b)}fftn"] for way in ("", "i"))
    full = back(forth(a, shape, axes) * forth(b, shape, axes), shape, axes)
    middle = tuple(slice((n - 1) // 2, (n - 1) // 2 + m) for m, n in zip(a.shape, b.shape))
    return full if mode == "full" else full[middle].copy()


_METRICS: dict[str, Callable[[Any], Any]] = {
    "euclidean": lambda gaps: TABLE["linalg.norm"](gaps, axis=-1),
    "sqeuclidean": lambda gaps: (gaps * gaps).sum(-1),
    "cityblock": lambda gaps: abs(gaps).sum(-1),
}


def _points(metric: Any, *arrays: Any) -> list[Any] | None:
    if not isinstance(metric, str) or metric not in _METRICS or not _is_real(*arrays):
        return None
    points = list(map(_doubles, arrays))
    if any(x.ndim != 2 or x.shape[1] != points[0].shape[-1] for x in points):
        raise ShapeError("Distances need matrices with one point in each row, and the same number of columns.")
    return points


@_routine("spatial.cdist")
def _cdist(XA: Any, XB: Any, metric: Any = "euclidean") -> Any:
    points = _points(metric, XA, XB)
    return _METRICS[metric](points[0][:, None] - points[1]) if points else NotImplemented


@_routine("spatial.pdist")
def _pdist(X: Any, metric: Any = "euclidean") -> Any:
    if not (points := _points(metric, X)):
        return NotImplemented
    first, second = np.triu_indices(len(points[0]), 1)
    return _METRICS[metric](points[0][first] - points[0][second])


@_routine("spatial.squareform")
def _squareform(X: Any) -> Any:
    x = TABLE["asarray"](X)
    count = math.isqrt(2 * x.size) + 1
    if x.ndim != 1 or count * (count - 1) != 2 * x.size:
        return NotImplemented
    places = np.zeros((count, count), int)
    places[np.triu_indices(count, 1)] = np.arange(1, x.size + 1)
    return TABLE["pad"](x, (1, 0))[places + places.T]


@_routine("linalg.solve_banded")
def _solve_banded(l_and_u: Any, ab: Any, b: Any, *, check_finite: bool = True) -> Any:
    """As a dense system, which is affordable only when it is small."""
    (lower, upper), bands, b = static(l_and_u), TABLE["asarray"](ab), TABLE["asarray"](b)
    if bands.ndim != 2 or b.ndim > 2 or bands.shape[0] != lower + upper + 1 or bands.shape[1] > _MOST_DENSE:
        return NotImplemented
    if check_finite:
        require((TABLE["isfinite"](bands).all() & TABLE["isfinite"](b).all()).read(), "The arrays must be finite.")
    rows, columns = TABLE["indices"]((bands.shape[1],) * 2)
    band = upper + rows - columns
    matrix = TABLE["where"]((band >= 0) & (band <= lower + upper), bands[band.clip(0, lower + upper), columns], 0)
    return TABLE["linalg.solve"](matrix, b)


def _joint_normal(finish: Callable[[Any], Any], x: Any, mean: Any, cov: Any) -> Any:
    if mean is None:
        return NotImplemented
    x, mean, cov = map(_doubles, (x, mean, cov))
    if mean.ndim != 1 or mean.size < 2 or x.shape[-1:] != mean.shape or cov.shape != mean.shape * 2:
        return NotImplemented
    spectrum = TABLE["linalg.eigvalsh"](cov)
    regular = spectrum[0] > 1e6 * np.finfo(float).eps * spectrum[-1]  # SciPy's own limit
    require(regular.read(), "The covariance must be symmetric and positive definite.", LinAlgError)
    lower = TABLE["tril"](cov) + TABLE["tril"](cov, -1).T
    return finish(TABLE["cinn.scipy.stats.multivariate_normal.logpdf"](x, mean, lower)).squeeze()[()]


_ROUTINES["stats.multivariate_normal.logpdf"] = functools.partial(_joint_normal, lambda y: y)
_ROUTINES["stats.multivariate_normal.pdf"] = functools.partial(_joint_normal, lambda y: TABLE["exp"](y))
