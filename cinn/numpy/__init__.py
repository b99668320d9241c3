"""NumPy's functions, for traced values and for real arrays alike."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

import numpy as _numpy

from cinn._private.exports import exports as _exports
from cinn.numpy._inspection import NamespaceInfo as __array_namespace_info__  # noqa: F401
from cinn.numpy._inspection import finfo, iinfo, isdtype, issubdtype  # noqa: F401
from cinn.prim.base import dtypes as _dtypes
from cinn.tracer.capture import callees as _callees
from cinn.tracer.capture import libraries as _libraries
from cinn.tracer.core.frames import current_frame as _current_frame
from cinn.tracer.dispatch.entries import MissingError as _MissingError
from cinn.tracer.numpy.basics.updates import At as at  # noqa: F401

# Those of NumPy's own names that are promised. `__getattr__` passes on the others too, whichever NumPy has.
_DTYPES = """
    bfloat16 bool bool_ complex64 complex128 complex_ float16 float32 float64 float_ int8 int16 int32 int64 int_ uint8
    uint16 uint32 uint64 uint complexfloating floating generic inexact integer number signedinteger unsignedinteger"""
_OTHERS = """
    ComplexWarning at broadcast_shapes c_ dtype e euler_gamma fft finfo iinfo inf isdtype issubdtype linalg mgrid nan
    ndarray newaxis ogrid pi promote_types r_"""
_from_table, __dir__ = _exports(__name__, "", [*_DTYPES.split(), *_OTHERS.split()])

__array_api_version__ = "2025.12"
float_, complex_, ComplexWarning = _numpy.float64, _numpy.complex128, _numpy.exceptions.ComplexWarning
r_, c_, mgrid, ogrid = (_libraries.stand_in(x) for x in (_numpy.r_, _numpy.c_, _numpy.mgrid, _numpy.ogrid))


def __getattr__(name: str) -> Any:
    """The table's entry, or else NumPy's own constant, dtype or function, which then needs known values."""
    try:
        return _from_table(name)
    except _MissingError:
        if name.startswith("_"):
            raise
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        found = _dtypes.bfloat16.type if name == "bfloat16" else getattr(_numpy, name, sys)
        if found is sys or (isinstance(found, ModuleType) and name == "random"):
            raise
    if isinstance(found, type):
        called = _current_frame.get() and _callees.is_callee(sys._getframe(1))
        return _libraries.class_stand_in(found) if called else found
    return _libraries.stand_in(found)
