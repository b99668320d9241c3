"""The CUDA driver and its devices. Arrays, memory and the current stream are CuPy's; all else goes to the driver."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from cinn.prim.base.errors import CinnError, TargetError

_EXTRAS = "Install cinn with the extra that fits your driver: cinn[cuda12] or cinn[cuda13]."
_WITHOUT_GPU = "Use the target 'cpu', or 'cuda-sim' to run the CUDA kernels in a simulator."
_MOST_RETIRED = 64

_forked = False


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
    if _forked:
        problem = "CUDA does not work in a process that was forked from one that had used it."
        raise TargetError(problem, advice='Start processes with multiprocessing.get_context("spawn").')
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
    require_driver_for("CuPy", cupy.cuda.driver.get_build_version() // 1000)
    return cupy


def require_driver_for(package: str, major: int) -> None:
    """Raises unless the driver can run what was built for that major version of CUDA."""
    supported, minor = divmod(checked(driver().cuDriverGetVersion()) // 10, 100)
    if supported < major:
        problem = f"{package} is built for CUDA {major}, but the driver supports only CUDA {supported}.{minor}."
        advice = "Uninstall cupy-cuda13x and nvidia-cuda-nvrtc, and install cinn[cuda12]; or update the driver to 580."
        raise TargetError(problem, advice=advice if supported == 12 else "Update the driver to 525 or later.")


def _after_fork() -> None:
    global _forked
    _forked |= bool(driver.cache_info().currsize)
    driver.cache_clear()
    cupy.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_capturing(stream: Any) -> bool:
    """The default stream cannot be captured, and to ask about it is an error while another stream is."""
    return bool(int(stream) and checked(driver().cuStreamIsCapturing(stream)))


def upload(array: np.ndarray) -> Any:
    """A dense copy on the current device. It goes flat, since for rank 0 CuPy would compile and launch a kernel."""
    return cupy().asarray(array.ravel()).reshape(array.shape)


def copy_bytes(target: int, source: int, nbytes: int, stream: Any) -> None:
    checked(driver().cuMemcpyDtoDAsync(target, source, nbytes, stream))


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
        self.memory_bytes = checked(cuda.cuDeviceTotalMem(handle))
        self._context = checked(cuda.cuDevicePrimaryCtxRetain(handle))
        self._modules: weakref.WeakValueDictionary[bytes, Owned] = weakref.WeakValueDictionary()
        self._retired: deque[Callable[[], object]] = deque()
        self.per_thread = threading.local()
        self.capture_lock = threading.RLock()  # Waiting for the whole device would break a capture of ours.

    def enter(self) -> None:
        """Gives this thread a context. CuPy may have served it from its pool alone, without ever making one."""
        cuda = driver()
        if not int(checked(cuda.cuCtxGetCurrent())):
            checked(cuda.cuCtxSetCurrent(self._context))

    def function(self, cubin: bytes, name: str) -> tuple[Any, Owned]:
        """A kernel's handle, and the module that must outlive it."""
        cuda = driver()
        if (module := self._modules.get(cubin)) is None:
            handle = checked(cuda.cuModuleLoadData(cubin))
            module = self._modules[cubin] = Owned(handle, lambda _: self.retire(lambda: cuda.cuModuleUnload(handle)))
        return checked(cuda.cuModuleGetFunction(module.handle, name.encode())), module

    def retire(self, release: Callable[[], object]) -> None:
        """Puts off freeing what queued work may still use. A finaliser may run on any thread, and in mid-capture."""
        self._retired.append(release)

    def release_retired(self) -> None:
        """Once enough has piled up to be worth a wait for the device."""
        with self.capture_lock:
            if (count := len(self._retired)) >= _MOST_RETIRED:
                checked(driver().cuCtxSynchronize())
                for _ in range(count):
                    self._retired.popleft()()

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
