"""Checks the arrays that a compiled program is called on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cinn.lowering.ir.program import Buffer
from cinn.prim.base.errors import DTypeError, ShapeError


def check(inputs: Sequence[Buffer], arrays: Sequence[Any]) -> None:
    if len(arrays) != len(inputs):
        raise DTypeError(f"The program takes {len(inputs)} arrays, but got {len(arrays)}.")
    for number, (buffer, array) in enumerate(zip(inputs, arrays)):
        if array.shape != buffer.shape:
            raise ShapeError(f"Argument {number} must have the shape {buffer.shape}, not {array.shape}.")
        if array.dtype != buffer.dtype and array.dtype != buffer.dtype.newbyteorder():
            raise DTypeError(f"Argument {number} must have the dtype {buffer.dtype}, not {array.dtype}.")


def match(inputs: Sequence[Buffer], arrays: Sequence[Any]) -> bool:
    """Whether the arrays have just the inputs' shapes and dtypes."""
    return len(arrays) == len(inputs) and all(
        array.shape == buffer.shape and array.dtype == buffer.dtype for buffer, array in zip(inputs, arrays)
    )
