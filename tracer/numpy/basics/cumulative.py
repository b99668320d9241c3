"""Running sums, products and extremes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.composites.arithmetic import log_add_exp, widen
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import ELEMENTWISE, cast
from cinn.prim.ops.reductions import identity
from cinn.prim.routines.cumulative import associative_scan, cumulative, flipped
from cinn.tracer.core import pytrees
from cinn.tracer.core.axes import as_axis
from cinn.tracer.core.following import followed
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.promotion import inexact
from cinn.tracer.dispatch.entries import Raw, function
from cinn.tracer.numpy.basics.indexing import flat_or_along
from cinn.tracer.numpy.basics.reductions import accumulator_dtype
from cinn.tracer.numpy.basics.updates import combiner

_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_ASSOCIATIVE = {"maximum", "minimum", "logaddexp", "logaddexp2", "fmax", "fmin", "hypot", "gcd", "lcm"}
_LONGEST_UNROLLED = 512


def accumulate(op: str, x: Value, axis: int, reverse: bool = False) -> Value:
    """Accumulates with the elementwise primitive `op`, in the dtype of `x`; half precision runs in float32."""
    op = _ON_BOOLS.get(op, op) if x.dtype == dtypes.bool_ else op
    return cast(cumulative(op, widen(x), axis, reverse), x.dtype)


def _running(op: str, short: str, long: str) -> Callable[..., Value]:
    @function(short, new=True)
    def running(a: Value, axis: int | None = None, dtype: DType | None = None, out: None = None) -> Value:
        return accumulate(op, *flat_or_along(cast(a, accumulator_dtype(a.dtype) if dtype is None else dtype), axis))

    @function(long, new=True)
    def standard(
        x: Value,
        *,
        axis: int | None = None,
        dtype: DType | None = None,
        out: None = None,
        include_initial: bool = False,
    ) -> Value:
        if axis is None and x.ndim > 1:
            raise ShapeError(f"`{long}` of {x.type} needs an `axis`.")
        result, axis = flat_or_along(running(x, axis, dtype), axis)
        first = full(layout.with_size(result.shape, axis, 1), identity(op, result.dtype), result.dtype)
        return layout.concatenate([first, result], axis) if include_initial else result

    return running


cumsum, cumprod = _running("add", "cumsum", "cumulative_sum"), _running("mul", "cumprod", "cumulative_prod")


@function("ufunc.accumulate", new=True)
def _ufunc_accumulate(ufunc: Raw, array: Value, axis: int = 0, dtype: DType | None = None, out: None = None) -> Value:
    name = ufunc.ufunc.__name__
    if ufunc.ufunc.nin != 2 or ufunc.ufunc.nout != 1:
        raise ShapeError(f"`{name}` is not a function of two arguments, so it cannot accumulate.")
    if not array.ndim:
        raise DTypeError("A scalar cannot be accumulated.")
    if dtype is None:
        dtype = accumulator_dtype(array.dtype) if name in ("add", "multiply") else ufunc.on_values(array, array).dtype
    if dtype == dtypes.bool_ != array.dtype and not name.startswith("logical"):
        raise DTypeError(f"`{name}` gives bools, so it cannot accumulate {array.dtype}.")
    x, axis = cast(array, dtype), as_axis(axis, array.ndim)
    if (op := combiner(name, dtype)) and dtype in ELEMENTWISE[op].accepts:
        return accumulate(op, x, axis)
    if name in _ASSOCIATIVE:
        return associative_scan(lambda a, b: [ufunc.on_values(*a, *b)], [x], axis)[0]
    length = x.shape[axis]
    if name == "subtract" and length:
        parts = [layout.slice_axis(x, axis, 0, 1), -layout.slice_axis(x, axis, min(1, length - 1), length - 1)]
        return accumulate("add", layout.concatenate(parts, axis), axis)
    if length > _LONGEST_UNROLLED:
        raise UnsupportedError(
            f"`{name}.accumulate` over {length} elements is not supported.", advice="Use cinn.lax.scan."
        )
    steps = [layout.slice_axis(x, axis, n, 1) for n in range(length)]
    for n in range(1, length):
        steps[n] = cast(ufunc.on_values(steps[n - 1], steps[n]), dtype)
    return layout.concatenate(steps, axis) if steps else x


def _lax_running(name: str, op: str) -> None:
    @function(f"lax.cum{name}", new=True)
    def running(operand: Value, axis: int = 0, reverse: bool = False) -> Value:
        return accumulate(op, operand, as_axis(axis, operand.ndim), reverse)


for _name, _op in {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}.items():
    _lax_running(_name, _op)


@function("lax.cumlogsumexp", new=True)
def cumlogsumexp(operand: Value, axis: int = 0, reverse: bool = False) -> Value:
    x, axis = inexact(operand), as_axis(axis, operand.ndim)
    (result,) = associative_scan(lambda a, b: [log_add_exp(*a, *b)], [flipped(x, axis) if reverse else x], axis)
    return flipped(result, axis) if reverse else result


@function("lax.associative_scan")
def _associative_scan(fn: Raw, elems: Raw, reverse: bool = False, axis: int = 0) -> Any:
    """Every prefix of the tree `elems` along `axis` under the associative `fn`, which is given many pairs at once."""
    leaves, tree = pytrees.flatten(elems)
    items = [as_value(leaf) for leaf in leaves]
    axis = as_axis(axis, min((x.ndim for x in items), default=0))
    if any(x.shape[axis] != items[0].shape[axis] for x in items):
        raise ShapeError(f"The arrays {', '.join(str(x.type) for x in items)} must agree along axis {axis}.")
    call = followed(fn)

    def combine(left: list[Value], right: list[Value]) -> list[Value]:
        given, given_tree = pytrees.flatten(call(*(pytrees.unflatten(tree, wrap(side)) for side in (left, right))))
        results = [as_value(leaf) for leaf in given]
        if given_tree != tree or [x.type for x in results] != [x.type for x in left]:
            raise DTypeError("The function given to `associative_scan` must give arrays like those that it takes.")
        return results

    def turned(values: list[Value]) -> list[Value]:
        return [flipped(x, axis) for x in values] if reverse else values

    return pytrees.unflatten(tree, wrap(turned(associative_scan(combine, turned(items), axis)), False))
