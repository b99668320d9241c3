"""More functions of `x[mask]` for a traced mask. Each works at the full shape, with the rest made harmless.

A handler takes the user's arguments, and gives NotImplemented for those that need the selection's length.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.checks import require
from cinn.prim.ops.elementwise import cast, ne, select
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import inexact
from cinn.tracer.dispatch.entries import TABLE
from cinn.tracer.dispatch.masks import HANDLERS, Selection, out_of_range_elsewhere
from cinn.tracer.dispatch.methods import weakened
from cinn.tracer.numpy.basics.reductions import any_, max_, min_
from cinn.tracer.numpy.basics.updates import combine_at
from cinn.tracer.numpy.numerics.statistics import correlations


def _handles(*names: str) -> Callable[[Callable[..., Any]], None]:
    """The handler gets the function's name first."""
    return lambda handler: HANDLERS.update(dict.fromkeys(names, handler))


def _pending(x: Any, like: Selection | None = None) -> bool:
    """Whether `x` is a selection that has not been made real, and by the same mask as `like`."""
    like = x if like is None else like
    return type(x) is Selection and x.matches(like.mask, like.axis, x.full.shape)


def _padded(x: Selection, fill: float, full: Value | None = None) -> Any:
    """An array of the selection's rank, with `fill` for each element that is not selected."""
    shape, rank = x.full.shape, x.mask.ndim
    value = select(x.spread_mask(), x.full if full is None else full, fill)
    return wrap(layout.reshape(value, (*shape[: x.axis], x.mask.size, *shape[x.axis + rank :])))


def _is_reduced(x: Any, axis: Any) -> bool:
    """Whether a reduction over `axis` removes the axis of unknown length."""
    return _pending(x) and (axis is None or (type(axis) is int and axis in (x.axis, x.axis - x.ndim)))


def _require_some(x: Selection, name: str) -> None:
    require(any_(x.mask), f"The `{name}` of an empty selection is not defined.")


@_handles("nansum", "nanprod", "nanmean", "nanvar", "nanstd", "nanmax", "nanmin")
def _skipping_nan(name: str, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    if not _is_reduced(a, axis) or args or set(options) - {"ddof", "dtype"}:
        return NotImplemented
    if a.dtype not in dtypes.INEXACT:
        return TABLE[name.removeprefix("nan")](a, axis, **options)
    if name in ("nanmax", "nanmin"):
        _require_some(a, name)
    return TABLE[name](_padded(a, math.nan), axis, **options)


@_handles(*(prefix + name for prefix in ("", "nan") for name in ("median", "quantile", "percentile")))
def _order_statistic(name: str, a: Any, *args: Any, axis: Any = None, **options: Any) -> Any:
    count = int("median" not in name and "q" not in options)
    axis = args[count] if len(args) > count else axis
    allowed = {"q", "method"} if type(a) is Selection and a.dtype in dtypes.FLOAT else set()
    if not _is_reduced(a, axis) or len(args) > count + 1 or set(options) - allowed:
        return NotImplemented
    if "median" not in name and not name.startswith("nan"):
        _require_some(a, name)
    skipping = TABLE[f"nan{name.removeprefix('nan')}"]
    result = skipping(_padded(a, math.nan, inexact(a.full)), *args[:count], axis=axis, **options).read()
    if name.startswith("nan"):
        return wrap(result)
    return wrap(select(_padded(a, False, ne(a.full, a.full)).any(axis).read(), math.nan, result))


@_handles("count_nonzero")
def _count_nonzero(name: str, a: Any, axis: Any = None, **options: Any) -> Any:
    return (a != 0).sum(axis) if _pending(a) and not options else NotImplemented


@_handles("ptp")
def _ptp(name: str, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    return a.max(axis) - a.min(axis) if _pending(a) and not args and not options else NotImplemented


@_handles("average")
def _average(name: str, a: Any, axis: Any = None, weights: Any = None, *args: Any, **options: Any) -> Any:
    if not _is_reduced(a, axis) or args or options or not (weights is None or _pending(weights, a)):
        return NotImplemented
    return a.mean(axis) if weights is None else TABLE[name](_padded(a, 0), axis, _padded(weights, 0))


@_handles("linalg.norm")
def _norm(name: str, x: Any, ord: Any = None, axis: Any = None, *args: Any, **options: Any) -> Any:
    if not _pending(x) or args or set(options) - {"keepdims"}:
        return NotImplemented
    if (inner := x.trailing_axis(axis)) is not None:
        return Selection(TABLE[name](wrap(x.guarded()), ord, inner, **options).read(), x.mask, x.axis)
    plain = ord is None or (type(ord) is int and ord > 0 and (x.ndim == 1 or axis is not None))
    return TABLE[name](_padded(x, 0), ord, axis) if plain and not options and _is_reduced(x, axis) else NotImplemented


@_handles("dot", "matmul")
def _product(name: str, a: Any, b: Any, *args: Any, **options: Any) -> Any:
    if not _pending(a) or args or options:
        return NotImplemented
    if a.axis:
        across = a.axis == 1 and a.ndim == 2 and type(b) is Selection and b.matches(a.mask, 0, b.full.shape)
        return TABLE[name](_padded(a, 0), _padded(b, 0)) if across and b.ndim <= 2 else NotImplemented
    if _pending(b, a) and a.ndim == 1 and b.ndim <= 2:
        return TABLE[name](_padded(a, 0), _padded(b, 0))
    if type(b) is not Selection and a.ndim == 2 and as_value(b).ndim in (1, 2):
        return Selection(TABLE[name](wrap(a.guarded()), b).read(), a.mask, 0)
    return NotImplemented


@_handles("transpose", "ndarray.T", "ndarray.transpose")
def _transposed(name: str, a: Any, *args: Any, **options: Any) -> Any:
    if not _pending(a) or not a.opaque or a.ndim > 2 or args or options:
        return NotImplemented
    full = a.full if a.ndim == 1 else layout.move_axis(a.full, *((0, a.mask.ndim) if a.axis else (a.mask.ndim, 0)))
    return a.view(full, a.mask, a.ndim - 1 - a.axis)


@_handles("ravel", "ndarray.flatten", "reshape", "ndarray.reshape")
def _flattened(name: str, a: Any, *args: Any, **options: Any) -> Any:
    flat = not args if "reshape" not in name else len(args) == 1 and type(args[0]) is int and args[0] == -1
    if not _pending(a) or not a.opaque or not flat or options:
        return NotImplemented
    return (Selection if name == "ndarray.flatten" else a.view)(a.full, a.spread_mask(), 0)


@_handles("histogram")
def _histogram(name: str, a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if not _pending(a) or a.dtype in dtypes.COMPLEX or not (weights is None or _pending(weights, a)):
        return NotImplemented
    x, chosen = inexact(a.full), a.spread_mask()
    if range is None:
        low, high = min_(x, initial=math.inf, where=chosen), max_(x, initial=-math.inf, where=chosen)
        range = wrap((select(any_(chosen), low, 0), select(any_(chosen), high, 1)))
    return TABLE[name](_padded(a, math.nan, x), bins, range, density, None if weights is None else _padded(weights, 0))


@_handles("bincount")
def _bincount(name: str, x: Any, weights: Any = None, minlength: Any = 0, **options: Any) -> Any:
    if not _pending(x) or not (weights is None or _pending(weights, x)) or options or not minlength:
        return NotImplemented
    if weights is not None:
        return TABLE[name](_padded(x, 0), _padded(weights, 0), minlength)
    return wrap(cast(TABLE[name](_padded(x, 0), _padded(x, False, x.spread_mask()), minlength).read(), dtypes.int64))


@_handles("ufunc.at")
def _added_at(name: str, ufunc: Any, a: Any, indices: Any, b: Any = None) -> Any:
    keys = indices if isinstance(indices, tuple) else (indices,)
    if ufunc.name not in ("add", "subtract") or type(a) is Selection or not a.size or not _pending(keys[0]):
        return NotImplemented
    if not all(_pending(key, keys[0]) and key.ndim == 1 and key.dtype in dtypes.INTEGER for key in keys):
        return NotImplemented
    if type(b) is not Selection and not as_value(b).ndim and len(keys) == a.ndim:
        b = Selection(TABLE["full"](keys[0].full.shape, b, TABLE["result_type"](a, b)).read(), keys[0].mask, 0)
    if not _pending(b, keys[0]) or b.ndim != 1 + a.ndim - len(keys):
        return NotImplemented
    return combine_at(ufunc, a, out_of_range_elsewhere(a, keys), b.full, "fill")


@_handles("argmax", "argmin")
def _position(name: str, a: Any, *args: Any, **options: Any) -> Any:
    if not _pending(a) or a.ndim != 1 or a.dtype in dtypes.COMPLEX or args or options:
        return NotImplemented
    _require_some(a, name)
    best = a.max() if name == "argmax" else a.min()
    values, chosen = _padded(a, 0), wrap(a.mask).ravel()
    first = (chosen & ((values == best) | (values != values))).argmax()
    return (chosen & (TABLE["arange"](chosen.size) < first)).sum()


@_handles("polyfit")
def _polyfit(name: str, x: Any, y: Any, deg: Any, *args: Any, w: Any = None, **options: Any) -> Any:
    if not (_pending(x) and x.ndim == 1 and _pending(y, x) and (w is None or _pending(w, x))) or args or options:
        return NotImplemented
    _require_some(x, name)
    return TABLE[name](_padded(x, 0), _padded(y, 0), deg, w=wrap(x.mask).ravel() if w is None else _padded(w, 0))


@_handles("cov", "corrcoef")
def _covariance(name: str, x: Any, y: Any = None, *args: Any, **options: Any) -> Any:
    if not _pending(x) or not (y is None or (_pending(y, x) and y.ndim == x.ndim == 1)) or args:
        return NotImplemented
    by_rows = x.ndim == 1 or (x.ndim == 2 and x.axis == bool(options.get("rowvar", True)))
    if not by_rows or set(options) - ({"rowvar", "ddof", "bias"} if name == "cov" else {"rowvar"}):
        return NotImplemented
    some = wrap(any_(x.mask))  # Weights that sum to zero would raise, where an empty selection gives NaN.
    weights = wrap(x.mask).ravel() | ~some
    result = TABLE["cov"](_padded(x, 0), None if y is None else _padded(y, 0), fweights=weights, **options)
    result = TABLE["where"](some, result, math.nan)
    return result if name == "cov" else wrap(correlations(result.read()))


@_handles("allclose")
def _allclose(name: str, *args: Any, **options: Any) -> Any:
    return weakened(TABLE["isclose"](*args, **options).all())


def _packed(x: Selection) -> Any:
    """The selected elements in order, and then the last of them again and again."""
    flat = wrap(x.mask).ravel()
    last = flat.size - 1 - flat[::-1].argmax()
    return wrap(x.full).ravel()[TABLE["flatnonzero"](flat, size=flat.size, fill_value=last)]


@_handles("interp")
def _interp(name: str, x: Any, xp: Any, fp: Any, *args: Any, **options: Any) -> Any:
    if (
        _pending(xp)
        and xp.ndim == 1
        and _pending(fp, xp)
        and fp.ndim == 1
        and len(args) < 3
        and "period" not in options
    ):
        _require_some(xp, name)
        return TABLE[name](x, _packed(xp), _packed(fp), *args, **options)
    return _looked_up(name, x, xp, fp, *args, **options)


# The functions that are elementwise in one argument alone, and that argument's position.
_LOOKUPS = {"interp": 0, "digitize": 0, "isin": 0, "nan_to_num": 0, "polyval": 1, "searchsorted": 1}


def _looked_up(name: str, *args: Any, **options: Any) -> Any:
    place = _LOOKUPS[name]
    if len(args) <= place or not _pending(x := args[place]) or (name == "nan_to_num" and args[1:]) or "copy" in options:
        return NotImplemented
    result = TABLE[name](*args[:place], wrap(x.guarded()), *args[place + 1 :], **options)
    return Selection(result.read(), x.mask, x.axis) if result.shape == x.full.shape else NotImplemented


HANDLERS.update(dict.fromkeys(_LOOKUPS.keys() - {"interp"}, _looked_up))
