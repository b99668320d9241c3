"""Compares arrays bit by bit. Unlike `!=`, that tells 0 from -0, and finds a NaN equal to itself."""

from __future__ import annotations

from typing import Any


def bits_differ(a: Any, b: Any) -> Any:
    """For each element of two of NumPy's, or two of CuPy's, arrays of one shape and dtype."""
    if a.dtype.kind == "c":
        return bits_differ(a.real, b.real) | bits_differ(a.imag, b.imag)
    return a.view(f"u{a.itemsize}") != b.view(f"u{a.itemsize}")
