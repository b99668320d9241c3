"""NumPy's functions that call the user's: each traces it once and maps it, where NumPy would loop."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ConcretizationError, ShapeError
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import cast, ne
from cinn.tracer.core.axes import as_axis
from cinn.tracer.core.callouts import CallOut
from cinn.tracer.core.following import followed, follower
from cinn.tracer.core.frames import ChangesOutside, current_frame, is_known
from cinn.tracer.core.interfaces import is_opaque
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import as_dtype
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.dispatch.fallback import call_out
from cinn.tracer.dispatch.methods import weakened
from cinn.tracer.numpy.basics.joining import stack, unstack
from cinn.tracer.numpy.basics.ranges import indices
from cinn.tracer.numpy.basics.reductions import any_
from cinn.tracer.numpy.basics.shapes import expand_dims, moveaxis
from cinn.tracer.transforms import transforms


def _users(given: Any) -> Callable[..., Any]:
    return followed(given)


def _mapped(users: Any, call: Callable[..., list[Value]], batches: Sequence[Value]) -> list[Value]:
    """`call(is_first, *rows)` on each row of `batches`. It calls the function among the `users`' things.

    It runs for each row in turn if it changes something outside it, or branches on values that are known.
    """
    journal = follower().journal(users)
    journal.close()
    if not journal.has_iterators:  # A step of theirs could not be undone.
        try:
            results = transforms.vmap(lambda *rows: wrap(call(True, *rows)), wrap(list(batches)), {}, 0, 0, None)
            return list(map(as_value, results))
        except ChangesOutside:
            pass
        except ConcretizationError:
            if not all(map(is_known, batches)):
                raise
    outcomes = zip(*(call(not n, *wrap(rows)) for n, rows in enumerate(zip(*map(unstack, batches)))))
    return [stack([cast(y, column[0].dtype) for y in column]) for column in outcomes]


def _flattened(x: Value, loop: Shape, core: int) -> Value:
    sizes = x.shape[x.ndim - core :]
    return layout.reshape(layout.broadcast_to(x, (*loop, *sizes)), (math.prod(loop), *sizes))


@function("apply_along_axis", new=True)
def apply_along_axis(func1d: Raw, axis: int, arr: Value, *args: Raw, **kwargs: Raw) -> Value:
    axis, call = as_axis(axis, arr.ndim), _users(func1d)
    rows = layout.move_axis(arr, axis, -1)
    loop = rows.shape[:-1]
    if 0 in loop:
        raise ShapeError(f"`apply_along_axis` has no slices to apply the function to in {arr.type}.")

    def on_row(_: bool, row: Any) -> list[Value]:
        row.readonly = True  # In NumPy a write would reach `arr`.
        return [as_value(call(row, *args, **kwargs))]

    (result,) = _mapped((call, args, kwargs), on_row, [_flattened(rows, loop, 1)])
    added = range(result.ndim - 1)
    result = layout.reshape(result, (*loop, *result.shape[1:]))
    return moveaxis(result, [len(loop) + n for n in added], [axis + n for n in added])


@function("apply_over_axes")
def apply_over_axes(func: Raw, a: Value, axes: Any) -> Value:
    for axis in [as_axis(n, a.ndim) for n in np.atleast_1d(axes)]:
        result = as_value(_users(func)(wrap(a, False), axis))
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise ShapeError("The function given to `apply_over_axes` must keep its axis or drop it.")
        a = result if result.ndim == a.ndim else expand_dims(result, axis)
    return a


@function("fromfunction", new=True)
def fromfunction(function: Raw, shape: Any, *, dtype: DType = dtypes.float64, **kwargs: Raw) -> Any:
    return _users(function)(*wrap(unstack(indices(shape, dtype)), False), **kwargs)


@function("fromiter", new=True)
def fromiter(iter: Raw, dtype: DType, count: int = -1) -> Value:
    items = list(iter) if count < 0 else [item for _, item in zip(range(count), iter)]
    if len(items) < count:
        raise ShapeError(f"The iterator gave {len(items)} items, not {count}.")
    result = as_value(items, dtype)
    if result.ndim != 1:
        raise ShapeError("The items for `fromiter` must be numbers.")
    return result


@function("piecewise", new=True)
def piecewise(x: Value, condlist: Raw, funclist: Raw, *args: Raw, **kw: Raw) -> Value:
    """Each function sees a selection, as from `x[mask]`, so it can be elementwise or reduce what it is given."""
    conditions = ne(as_value(condlist), 0)
    masks = list(unstack(conditions)) if conditions.ndim > min(x.ndim, 1) else [conditions]
    if len(funclist) == len(masks) + 1:
        masks.append(~any_(stack(masks), 0))
    if len(funclist) != len(masks):
        raise ShapeError(f"{len(masks)} conditions need as many functions or one more, not {len(funclist)}.")
    data = x if x.ndim else layout.reshape(x, (1,))
    result = wrap(full_like(data, 0))
    for mask, piece in zip(masks, funclist):
        chosen = wrap(mask if x.ndim else layout.reshape(mask, (1,)))
        result[chosen] = _users(piece)(wrap(data)[chosen], *args, **kw) if callable(piece) else piece
    return layout.reshape(result.read(), x.shape)


def _parsed(signature: str) -> list[list[list[str]]]:
    """The names of the core axes of each input, and then of each output."""
    side = r"\((\w+(,\w+)*)?\)"
    if not re.fullmatch(f"{side}(,{side})*->{side}(,{side})*", text := re.sub(r"\s", "", signature)):
        raise ShapeError(f"{signature!r} is not the signature of a generalised ufunc.")
    return [[re.findall(r"\w+", group) for group in re.findall(r"\(.*?\)", half)] for half in text.split("->")]


def _check_cores(values: Sequence[Value], cores: list[list[str]], sizes: dict[str, int], exact: bool) -> None:
    if len(values) != len(cores):
        raise ShapeError(f"The signature has {len(cores)} arrays where the vectorised function has {len(values)}.")
    for x, names in zip(values, cores):
        fits = x.ndim == len(names) or (x.ndim > len(names) and not exact)
        if not fits or any(sizes.setdefault(name, size) != size for name, size in zip(names[::-1], x.shape[::-1])):
            raise ShapeError(f"{x.type} does not fit the core axes ({', '.join(names)}) of a vectorised function.")


class Vectorized:
    """What `np.vectorize` gives in a trace."""

    def __init__(self, pyfunc: Any, otypes: Any, excluded: Any, signature: str | None, cache: bool) -> None:
        functools.update_wrapper(self, pyfunc, updated=())
        self.pyfunc, self.otypes, self.excluded, self.signature = pyfunc, otypes, set(excluded or ()), signature
        self.cache = cache

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        frame = current_frame.get()
        if frame is not None and not any(map(is_opaque, args)):
            try:
                return self._traced(*args, **kwargs)
            except ConcretizationError:  # The function branches on its element.
                if frame is not frame.trace.root or frame.trace.is_strict:
                    raise
        options = self.pyfunc, self.otypes, None, self.excluded, self.cache, self.signature
        return call_out(CallOut("`vectorize`", _vectorized, (options, *args), kwargs, package="numpy"))

    @located
    def _traced(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        keys, call = [key for key in given if key not in self.excluded], _users(self.pyfunc)
        if not keys:
            return call(*args, **kwargs)
        values = [as_value(given[key]) for key in keys]
        scalar: list[str] = []
        cores, result_cores = _parsed(self.signature) if self.signature else [[scalar] * len(keys), []]
        sizes: dict[str, int] = {}
        _check_cores(values, cores, sizes, exact=False)
        loop = layout.broadcast_shapes(*(x.shape[: x.ndim - len(core)] for x, core in zip(values, cores)))

        wanted = list(self.otypes or ())

        def on_item(is_first: bool, *items: Any) -> list[Value]:
            # Without a signature NumPy passes Python's numbers, but takes the dtypes from a first call on its own.
            probe = outputs(items) if is_first and not self.otypes and not self.signature else None
            results = probe if probe and self.cache else outputs(items if self.signature else map(weakened, items))
            if is_first and not self.otypes:
                wanted[:] = [y.dtype for y in probe or results]
            _check_cores(results, result_cores or [scalar] * len(wanted), sizes, exact=True)
            return [cast(y, as_dtype(dtype)) for y, dtype in zip(results, wanted)]

        def outputs(items: Any) -> list[Value]:
            every = given | dict(zip(keys, items))
            result = call(*(every[n] for n in range(len(args))), **{name: every[name] for name in kwargs})
            return list(map(as_value, result if isinstance(result, tuple) else [result]))

        results = _mapped((call, given), on_item, [_flattened(x, loop, len(core)) for x, core in zip(values, cores)])
        arrays = wrap([layout.reshape(y, (*loop, *y.shape[1:])) for y in results], False)
        return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _vectorized(options: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    return np.vectorize(*options)(*args, **kwargs)


@function("vectorize")
def vectorize(
    pyfunc: Raw = None,
    otypes: Any = None,
    doc: str | None = None,
    excluded: Any = None,
    cache: bool = False,
    signature: str | None = None,
) -> Any:
    make = functools.partial(Vectorized, otypes=otypes, excluded=excluded, signature=signature, cache=cache)
    return make if pyfunc is None else make(pyfunc)
