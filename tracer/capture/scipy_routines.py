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
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.checks import require
from cinn.prim.ops.constants import full
from cinn.prim.ops.layout import move_axis
from cinn.prim.routines.convolution import windows
from cinn.prim.routines.sliding import Sliding, reduce_windows
from cinn.prim.symbolic.sizes import is_symbolic, typical
from cinn.tracer.core.axes import as_axis
from cinn.tracer.core.frames import active_frame, current_frame
from cinn.tracer.core.interfaces import is_opaque
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import has_tracer, static, wrap
from cinn.tracer.dispatch.entries import TABLE
from cinn.tracer.dispatch.fallback import untraceable
from cinn.tracer.dispatch.mixing import must_be_traced
from cinn.tracer.scipy.banded import eliminated

_ROUTINES: dict[str, Callable[..., Any]] = {}
_PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
_MOST_TAPS = 1024  # of a median
_MOST_UNROLLED = 16  # weights
_TERMS_PER_BUTTERFLY = 10  # of a direct sum, in the time that three Fourier transforms take for each n log n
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


def _padded(x: Any, edge: dict[str, Any], shape: Sequence[int], flipped: bool = False) -> Any:
    if len(shape) != x.ndim or 0 in shape:
        raise ShapeError(f"A filter of shape {tuple(shape)} does not fit {x!r}.")
    return TABLE["pad"](x, [((n - flipped) // 2, (n - 1 + flipped) // 2) for n in shape], **edge)


def _neighbours(x: Any, edge: dict[str, Any], shape: Sequence[int], flipped: bool = False) -> list[Any]:
    """`x`, shifted by each place in a window of this shape."""
    padded = _padded(x, edge, shape, flipped)
    return [padded[tuple(slice(n, n + size) for n, size in zip(place, x.shape))] for place in np.ndindex(*shape)]


def _weighted(x: Any, edge: dict[str, Any], weights: Any, flipped: bool = False, sparse: bool = False) -> Any:
    """With `sparse`, a weight near zero hides even a NaN."""
    if not _is_real(weights):
        return NotImplemented

    def term(weight: Any, shifted: Any) -> Any:
        return weight * (TABLE["where"](abs(weight) > np.finfo(float).eps, shifted, 0) if sparse else shifted)

    weights = TABLE["flip"](_doubles(weights)) if flipped else _doubles(weights)
    if weights.size <= _MOST_UNROLLED:
        terms = map(term, weights.ravel(), _neighbours(_doubles(x), edge, weights.shape, flipped))
        return functools.reduce(operator.add, terms).astype(x.dtype)
    shifted = _padded(_doubles(x), edge, weights.shape, flipped).read()
    for axis, size in enumerate(weights.shape):
        shifted = move_axis(windows(shifted, 2 * axis, size, 1, 1), 2 * axis, axis)
    total = term(weights.reshape(*weights.shape, *[1] * x.ndim), wrap(shifted)).sum(tuple(range(x.ndim)))
    return total.astype(x.dtype)


def _sliding(combine: Callable[[Value, Value], Value], start: Any, x: Any, edge: dict[str, Any], size: Any) -> Any:
    """Combines each window, axis by axis, in a few steps however wide it is."""
    shape, ones = tuple(_each_axis(size, x)), (1,) * x.ndim
    sliding = Sliding(shape, ones, [(0, 0)] * x.ndim, ones, ones)
    padded, starts = _padded(x, edge, shape).read(), [full((), start, x.dtype)]
    return wrap(reduce_windows(lambda a, b: [combine(a[0], b[0])], [padded], starts, sliding)[0])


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
    widths = [max(width, 1) for width in _each_axis(size, x)]
    return (_sliding(e.add, -0.0, _doubles(x), edge, widths) / math.prod(widths)).astype(x.dtype)


def _edges(smoothing: list[float], x: Any, edge: dict[str, Any], axis: Any = -1) -> Any:
    result = _along(x, edge, [-1.0, 0.0, 1.0], axis)
    for other in (n for n in range(x.ndim) if n != as_axis(static(axis), x.ndim)):
        result = _along(result, edge, smoothing, other)
    return result


def _extreme(is_greatest: bool, x: Any, edge: dict[str, Any], size: Any) -> Any:
    return _sliding(e.maximum if is_greatest else e.minimum, dtypes.limits(x.dtype)[not is_greatest], x, edge, size)


def _median(x: Any, edge: dict[str, Any], size: Any) -> Any:
    if (count := math.prod(shape := _each_axis(size, x))) > _MOST_TAPS:
        return NotImplemented
    return TABLE["sort"](TABLE["stack"](_neighbours(x, edge, shape), -1))[..., count // 2].copy()


_filter("sobel")(functools.partial(_edges, [1.0, 2.0, 1.0]))
_filter("prewitt")(functools.partial(_edges, [1.0, 1.0, 1.0]))
_filter("laplace")(lambda x, edge: sum(_along(x, edge, [1.0, -2.0, 1.0], axis) for axis in range(x.ndim)))
_filter("maximum_filter", True)(functools.partial(_extreme, True))
_filter("minimum_filter", True)(functools.partial(_extreme, False))
_filter("median_filter", True)(_median)


def _are_floats(*arrays: Any) -> bool:
    return TABLE["result_type"](*map(TABLE["asarray"], arrays)) in dtypes.INEXACT - {dtypes.float16, dtypes.bfloat16}


def _convolution(name: str, in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    if not _are_floats(in1, in2):
        return NotImplemented
    a, b = TABLE["asarray"](in1), TABLE["asarray"](in2)
    if _can_transform(a, b, mode) and (method == "fft" or (method == "auto" and _is_transform_sooner(a, b, mode))):
        return _by_transform(a, TABLE["flip"](b).conj() if name == "correlate" else b, mode)
    return TABLE[f"cinn.scipy.signal.{name}"](a, b, mode)


def _can_transform(a: Any, b: Any, mode: str) -> bool:
    fits = all(map(operator.ge, a.shape, b.shape)) or all(map(operator.le, a.shape, b.shape))
    return bool(a.ndim == b.ndim > 0 and a.size and b.size) and (mode in ("full", "same") or (mode == "valid" and fits))


def _is_transform_sooner(a: Any, b: Any, mode: str) -> bool:
    pairs = [(typical(m), typical(n)) for m, n in zip(a.shape, b.shape)]
    whole = math.prod(m + n - 1 for m, n in pairs)
    results = {"full": whole, "same": typical(a.size), "valid": math.prod(abs(m - n) + 1 for m, n in pairs)}[mode]
    terms = results * (min(typical(a.size), typical(b.size)) if mode == "valid" else typical(b.size))
    return terms > 10**6 + _TERMS_PER_BUTTERFLY * whole * math.log2(whole)


def _by_transform(a: Any, b: Any, mode: str) -> Any:
    from scipy.fft import next_fast_len

    is_real, axes, sizes = _is_real(a, b), range(a.ndim), [m + n - 1 for m, n in zip(a.shape, b.shape)]
    shape = [size if is_symbolic(size) else next_fast_len(size, is_real) for size in sizes]
    forth, back = (TABLE[f"fft.{way}{'r' * is_real}fftn"] for way in ("", "i"))
    whole = back(forth(a, shape, axes) * forth(b, shape, axes), shape, axes)
    kept = (
        sizes if mode == "full" else a.shape if mode == "same" else [abs(m - n) + 1 for m, n in zip(a.shape, b.shape)]
    )
    return whole[tuple(slice((size - n) // 2, (size - n) // 2 + n) for size, n in zip(sizes, kept))].copy()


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
    return _convolution("convolve", in1, in2, mode, "fft")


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
    """Three bands are eliminated in a kernel. More go to SciPy, or where they cannot, make a small dense system."""
    (lower, upper), bands, b = static(l_and_u), TABLE["asarray"](ab), TABLE["asarray"](b)
    if bands.ndim != 2 or b.ndim not in (1, 2) or bands.shape != (lower + upper + 1, b.shape[0]) or not b.size:
        return NotImplemented
    is_tridiagonal = (lower, upper) == (1, 1) and b.shape[0] > 1 and bands.dtype == b.dtype == dtypes.float64
    is_needed = must_be_traced([bands, b]) or active_frame().trace.is_strict
    if not is_tridiagonal and not (is_needed and b.shape[0] <= _MOST_DENSE):
        return NotImplemented
    if check_finite:
        require((TABLE["isfinite"](bands).all() & TABLE["isfinite"](b).all()).read(), "The arrays must be finite.")
    if is_tridiagonal:
        columns = (TABLE["roll"](bands[2], 1), bands[1], TABLE["roll"](bands[0], -1), b.reshape(len(b), -1))
        x, is_singular = eliminated(*(part.read() for part in columns))
        require(~is_singular, "The matrix is singular.", LinAlgError)
        return wrap(x).reshape(b.shape)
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
