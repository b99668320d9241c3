"""`np.pad`, in all its modes."""

from __future__ import annotations

from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.elementwise import cast
from cinn.tracer.core.axes import as_axis, as_shape
from cinn.tracer.core.operands import as_operand, as_value, static
from cinn.tracer.core.promotion import convert
from cinn.tracer.dispatch.entries import TABLE, Raw, function
from cinn.tracer.numpy.basics.ranges import linspace
from cinn.tracer.numpy.basics.shapes import flip, squeeze

_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
# Each mode's one option, and its default.
_OPTIONS: dict[str, dict[str, Any]] = {
    **{mode: {} for mode in ("empty", "edge", "wrap")},
    **{mode: {"reflect_type": "even"} for mode in ("reflect", "symmetric")},
    **{mode: {"stat_length": None} for mode in _STATISTICS},
    **{"constant": {"constant_values": 0}, "linear_ramp": {"end_values": 0}},
}


def _pairs(given: Any, rank: int, what: str) -> list[Any]:
    """A (before, after) pair for each axis, from what NumPy allows: a number, a pair, or pairs."""

    def nested(x: Any) -> Any:
        return [nested(item) for item in x] if isinstance(x, list | tuple) or getattr(x, "shape", None) else [x]

    def is_number(x: Any) -> bool:
        return not isinstance(x[0], list)

    rows = nested(given)
    rows = [[rows]] if is_number(rows) else [rows] if is_number(rows[0]) else rows
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) or not all(map(is_number, row)) for row in rows):
        raise ShapeError(f"The {what} of `pad` do not fit an array with {rank} axes.")
    return [(row[0][0], row[-1][0]) for row in (rows * rank if len(rows) == 1 else rows)]


def _edge(x: Value, axis: int, after: bool, count: int = 1) -> Value:
    return layout.slice_axis(x, axis, x.shape[axis] - count if after else 0, count)


def _repeated(x: Value, axis: int, width: int, after: bool, mode: str, odd: bool) -> list[Value]:
    """The pieces that continue `x` beyond one end of `axis`, in order."""
    size = x.shape[axis]
    pieces, length = [], size - (mode == "reflect")
    for done in range(0, width, length):
        if mode != "wrap":
            x = 2 * _edge(x, axis, after) - flip(x, axis) if odd else flip(x, axis)
        count = min(length, width - done)
        pieces.append(layout.slice_axis(x, axis, size - length if after else length - count, count))
    return pieces if after else pieces[::-1]


def _border(x: Value, axis: int, width: int, after: bool, mode: str, option: Any) -> list[Value]:
    shape, size = layout.with_size(x.shape, axis, width), x.shape[axis]
    if mode == "linear_ramp":
        edge = squeeze(_edge(x, axis, after), axis)
        ramp = linspace(as_operand(option), edge, width, endpoint=False, dtype=x.dtype, axis=axis)
        return [flip(ramp, axis) if after else ramp]
    if mode in _STATISTICS:
        count = size if option is None else min(size, as_shape(static(option, "`stat_length`"))[0])
        found = TABLE[_STATISTICS[mode]].implementation(_edge(x, axis, after, count), axis, keepdims=True)
        rounded = e.rint(found) if x.dtype in dtypes.INTEGER and found.dtype in dtypes.FLOAT else found
        return [layout.broadcast_to(cast(rounded, x.dtype), shape)]
    if mode == "edge" or size == 1:
        return [layout.broadcast_to(_edge(x, axis, after), shape)]
    return _repeated(x, axis, width, after, mode, option == "odd")


def _constant(x: Value, widths: list[Any], fills: list[Any]) -> Value:
    if len({id(fill) for pair in fills for fill in pair}) == 1:
        return layout.pad(x, widths, as_value(fills[0][0], x.dtype))
    for axis, ((before, after), pair) in enumerate(zip(widths, fills)):
        for width, fill in zip(((before, 0), (0, after)), pair):
            x = layout.pad(x, layout.with_size(((0, 0),) * x.ndim, axis, width), convert(as_operand(fill), x.dtype))
    return x


@function("pad", new=True)
def pad(array: Value, pad_width: Any, mode: str = "constant", **kwargs: Raw) -> Value:
    if callable(mode):
        raise UnsupportedError("A function as the mode of `pad` is not supported.")
    if mode not in _OPTIONS:
        raise ShapeError(f"`pad` has no mode {mode!r}.")
    if unknown := set(kwargs) - set(_OPTIONS[mode]):
        raise ShapeError(f"The mode {mode!r} of `pad` takes no argument `{unknown.pop()}`.")
    if isinstance(pad_width, dict):
        chosen = {as_axis(axis, array.ndim): width for axis, width in pad_width.items()}
        pad_width = [_pairs(chosen.get(axis, 0), 1, "widths")[0] for axis in range(array.ndim)]
    widths = [as_shape(pair) for pair in _pairs(pad_width, array.ndim, "widths")]
    options = _pairs(next(iter((_OPTIONS[mode] | kwargs).values()), 0), array.ndim, "values")
    if mode in ("constant", "empty"):
        return _constant(array, widths, options)
    for axis, (pair, option) in enumerate(zip(widths, options)):
        if any(pair):
            if array.shape[axis] == 0:
                raise ShapeError(f"The empty axis {axis} cannot be extended in the mode {mode!r}.")
            before, after = (_border(array, axis, pair[n], n == 1, mode, option[n]) if pair[n] else [] for n in (0, 1))
            array = layout.concatenate([*before, array, *after], axis)
    return array
