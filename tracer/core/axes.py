"""Checks and normalises the axes and shapes that users give."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from cinn.prim.base.errors import DTypeError, IndexingError, ShapeError
from cinn.prim.core.ir import Shape
from cinn.prim.symbolic.sizes import Dim, Size


class AxisError(ShapeError, IndexingError, np.exceptions.AxisError):
    """An axis is out of range."""


def as_integer(number: Any, what: str) -> Dim:
    try:
        return number if type(number) is Size and number.is_whole else operator.index(number)
    except TypeError:
        raise DTypeError(f"{what} must be an integer, not {type(number).__name__}.") from None


def as_axis(axis: Any, rank: int) -> int:
    number = int(as_integer(axis, "An axis"))
    if not -rank <= number < rank:
        raise AxisError(f"Axis {axis} is out of bounds for an array with {rank} axes.")
    return number % rank


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """One axis or several, in the order given; None means all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(axis, rank) for axis in _listed(axes))
    if len(set(found)) < len(found):
        raise ShapeError(f"An axis is repeated in {axes}.")
    return found


def as_shape(shape: Any, unknown: bool = False) -> Shape:
    """With `unknown`, negative sizes are let through."""
    sizes = tuple(as_integer(size, "A size") for size in _listed(shape))
    if not unknown and any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"The shape {sizes} has a negative size.")
    return sizes


def _listed(given: Any) -> Any:
    return given if isinstance(given, tuple | list | range) or getattr(given, "shape", None) else (given,)
