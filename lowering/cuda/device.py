"""The CUDA driver and its devices. Arrays, memory and the current stream are CuPy's; all else goes to the driver."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

from cinn.prim.errors import CinnError, TargetError

_EXTRAS = "Install cinn with the extra that fits your driver: cinn[cuda12] or cinn[cuda13]."
_WITHOUT_GPU = "Use the target 'cpu', or 'cuda-sim' to run the CUDA kernels in a simulator."


class DriverError(CinnError, RuntimeError):
    """A call to the CUDA driver or to cuBLAS failed."""


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a call to the driver gave after its status, if any."""
    if result[0]:
        error = MemoryError if result[0].name == "CUDA_ERROR_OUT_OF_MEMORY" else DriverError
        raise error(f"The CUDA driver failed with {result[0].name}.")
    return result[1] if len(result) > 1 else None


@functools.cache
def driver() -> Any:
    """The driver's bindings, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise TargetError("The target 'cuda' needs the package cuda-bindings.", advice=_EXTRAS) from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        problem = "The target 'cuda' needs a GPU and NVIDIA's driver, but the driver (libcuda) cannot be loaded."
        raise TargetError(problem, advice=_WITHOUT_GPU) from None
    if status:
        raise TargetError(f"The target 'cuda' needs a GPU, but the driver reports {status.name}.", advice=_WITHOUT_GPU)
    return driver


@functools.cache
def cupy() -> Any:
    driver()
    try:
        import cupy
    except ImportError as error:
        raise TargetError(f"The target 'cuda' needs CuPy: {str(error).strip()}", advice=_EXTRAS) from None
    return cupy


class Owned:
    """Something of the driver's, which is destroyed once nothing refers to this."""

    def __init__(self, handle: Any, destroy: Any) -> None:
        self.handle = handle
        weakref.finalize(self, destroy, handle).atexit = False


class Device:
    def __init__(self, number: int) -> None:
        cuda = driver()
        handle, attribute = checked(cuda.cuDeviceGet(number)), cuda.CUdevice_attribute
        major = checked(cuda.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle))
        minor = checked(cuda.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle))
        self.number, self.arch = number, f"sm_{major}{minor}"
        self.name = checked(cuda.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        self._context = checked(cuda.cuDevicePrimaryCtxRetain(handle))
        self._modules: weakref.WeakValueDictionary[bytes, Owned] = weakref.WeakValueDictionary()
        self.per_thread = threading.local()

    def enter(self) -> None:
        """Gives this thread a context. CuPy may have served it from its pool alone, without ever making one."""
        cuda = driver()
        if not int(checked(cuda.cuCtxGetCurrent())):
            checked(cuda.cuCtxSetCurrent(self._context))

    def function(self, cubin: bytes, name: str) -> tuple[Any, Owned]:
        """A kernel's handle, and the module that must outlive it."""
        cuda = driver()
        if (module := self._modules.get(cubin)) is None:
            module = self._modules[cubin] = Owned(checked(cuda.cuModuleLoadData(cubin)), cuda.cuModuleUnload)
        return checked(cuda.cuModuleGetFunction(module.handle, name.encode())), module

    def side_streams(self, count: int) -> list[Any]:
        """Streams of this thread's own, which wait for nothing unless told to."""
        cuda, streams = driver(), vars(self.per_thread).setdefault("streams", [])
        while len(streams) < count:
            stream = checked(cuda.cuStreamCreate(int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            streams.append(Owned(stream, cuda.cuStreamDestroy))
        return [stream.handle for stream in streams[:count]]

    def event(self, timed: bool = False) -> Owned:
        cuda = driver()
        flags = cuda.CUevent_flags.CU_EVENT_DEFAULT if timed else cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return Owned(checked(cuda.cuEventCreate(int(flags))), cuda.cuEventDestroy)


_devices: dict[int, Device] = {}


def current() -> Device:
    """CuPy's current device. Raises a TargetError that says what is missing if there is none."""
    number = cupy().cuda.device.get_device_id()
    return _devices.get(number) or _devices.setdefault(number, Device(number))
