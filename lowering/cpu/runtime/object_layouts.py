"""Checks that Python's and NumPy's objects lie in memory as `entry.ll` takes for granted."""

from __future__ import annotations

import ctypes
import platform
from ctypes import c_double, c_int, c_int64, c_void_p

import numpy as np

from cinn.prim.base.errors import TargetError


class Object(ctypes.Structure):
    _fields_ = (("references", c_int64), ("type", c_void_p))


class ScalarObject(ctypes.Structure):
    _fields_ = (("head", Object), ("value", c_double))


class Array(ctypes.Structure):
    _fields_ = (
        ("head", Object),
        ("data", c_void_p),
        ("rank", c_int),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("base", c_void_p),
        ("dtype", c_void_p),
        ("flags", c_int),
    )


def check(array_type: int) -> None:
    """`array_type` is what NumPy's table of C functions has in the place of `ndarray`."""
    if platform.python_implementation() != "CPython" or not _as_assumed(array_type):
        versions = f"{platform.python_implementation()} {platform.python_version()} with NumPy {np.__version__}"
        problem = f"The cpu target cannot read the objects of {versions}, whose layout in memory it does not know."
        raise TargetError(problem, advice="Use an ordinary build of CPython, and NumPy 2.")


def _as_assumed(array_type: int) -> bool:
    base = np.zeros(24)
    view = base[3:].reshape(3, 7)
    seen = Array.from_address(id(view))
    plain = seen.head.type, seen.data, seen.rank, seen.base, seen.dtype, seen.flags & 0xFFFF
    expected = id(np.ndarray), view.ctypes.data, 2, id(base), id(view.dtype), view.flags.num & 0xFFFF
    # The pointers are followed only once the fields around them have proved to be in place.
    return (
        array_type == id(np.ndarray)
        and plain == expected
        and (*seen.shape[:2], *seen.strides[:2]) == (*view.shape, *view.strides)
        and all(ScalarObject.from_address(id(number)).value == number for number in (0.375, np.float64(0.625)))
    )
