"""Other libraries' GPU arrays as CuPy's, with no copy, and with the two things that CuPy's own import leaves out.

It forgets whether the owner allows writes. It also hands the memory back as soon as the last view is dropped, though
kernels that read it may still be queued, on a stream that the owner knows nothing of.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import queue
import threading
import weakref
from typing import Any

_CUDA_DEVICES = (2, 13)  # device memory and managed memory
_VERSIONED = b"dltensor_versioned"
_FLAGS_OFFSET, _READ_ONLY = 24, 1  # in DLManagedTensorVersioned

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_on_gpu(x: Any) -> bool:
    return hasattr(type(x), "__dlpack_device__") and int(x.__dlpack_device__()[0]) in _CUDA_DEVICES


def borrow(x: Any) -> Any:
    """`x` as a CuPy array. Its memory is kept until the array is dropped and the current stream has got that far."""
    import cupy

    exporter = _Exporter(x)
    imported = cupy.from_dlpack(exporter)
    memory = _borrowed_memory()(imported.data.ptr, imported.nbytes, imported, imported.data.device_id)
    memory.is_writable = exporter.is_writable
    weakref.finalize(memory, _hand_back, imported, cupy.cuda.get_current_stream(imported.data.device_id)).atexit = False
    return cupy.ndarray(imported.shape, imported.dtype, cupy.cuda.MemoryPointer(memory, 0), imported.strides)


def is_writable(array: Any) -> bool:
    """Whether one of NumPy's or CuPy's arrays may be written to."""
    flags = array.flags
    return flags.writeable if hasattr(flags, "writeable") else getattr(array.data.mem, "is_writable", True)


class _Exporter:
    """Passes an array on, and notes what its capsule says. As in NumPy, one too old to say counts as read-only."""

    def __init__(self, array: Any) -> None:
        self._array, self.is_writable = array, False

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        if _is_capsule(capsule, _VERSIONED):
            flags = ctypes.c_uint64.from_address(_pointer(capsule, _VERSIONED) + _FLAGS_OFFSET).value
            self.is_writable = not flags & _READ_ONLY
        return capsule


@functools.cache
def _borrowed_memory() -> Any:
    import cupy

    return type("BorrowedMemory", (cupy.cuda.UnownedMemory,), {})


_captured: list[Any] = []  # A graph of the caller's may read these at any later time.


def _hand_back(imported: Any, stream: Any) -> None:
    import cupy

    with imported.device:
        if stream.ptr and stream.is_capturing():
            _captured.append(imported)
            return
        passed = cupy.cuda.Event(block=True, disable_timing=True)
        passed.record(stream)
    _returns().put((passed, imported))


@functools.cache
def _returns() -> queue.SimpleQueue[tuple[Any, Any]]:
    """A thread drops each array in this queue once its event has passed, so no caller waits and nothing lingers."""
    returns: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()

    def drop_when_passed(passed: Any, imported: Any) -> None:
        with imported.device, contextlib.suppress(RuntimeError):  # After a fault, the device runs nothing more.
            passed.synchronize()

    def work() -> None:
        from cuda.bindings import driver

        # In the default mode, this thread's waits would break a capture that another thread makes.
        driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        while True:
            drop_when_passed(*returns.get())

    threading.Thread(target=work, name="cinn-dlpack", daemon=True).start()
    return returns
