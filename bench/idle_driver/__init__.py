"""A CUDA driver that only counts its calls, for timing the host code where there is no GPU. It needs Linux and g++.

`install` must run before CuPy or the driver's bindings are imported. No kernel runs, and what is read back is zero.
"""

from __future__ import annotations

import ctypes
import enum
import subprocess
import tempfile
import types
from collections import Counter
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_long, c_void_p, py_object
from pathlib import Path

_MOST_FUNCTIONS = 2048


class Answer(enum.IntEnum):
    """What a function returns, or stores through one of its first three arguments."""

    ZERO, ONE, NONE, HANDLE = range(4)
    HANDLE_FIRST, HANDLE_SECOND, ZERO_SECOND, ZERO_THIRD = range(4, 8)
    DEVICE_MEMORY, HOST_MEMORY, COPY = range(8, 11)


_MAKERS = (
    "cuDevicePrimaryCtxRetain cuCtxGetCurrent cuModuleLoadData cuModuleGetFunction cuStreamCreate cuEventCreate "
    "cuGraphCreate cuGraphAddKernelNode cuGraphAddChildGraphNode cuGraphInstantiateWithFlags cublasCreate_v2"
)
_ANSWERS = dict.fromkeys(_MAKERS.split(), Answer.HANDLE_FIRST) | {
    "cuStreamEndCapture": Answer.HANDLE_SECOND,
    "cuStreamIsCapturing": Answer.ZERO_SECOND,
    "cuGraphGetNodes": Answer.ZERO_THIRD,
}
_RUNTIME = {
    **dict.fromkeys(["getDevice", "pointerGetMemoryType", "streamIsCapturing"], Answer.ZERO),
    **dict.fromkeys(["setDevice", "free", "streamSynchronize", "eventRecord", "eventDestroy"], Answer.NONE),
    **dict.fromkeys(["streamCreateWithPriority", "eventCreateWithFlags"], Answer.HANDLE),
    "getDeviceCount": Answer.ONE,
    "malloc": Answer.DEVICE_MEMORY,
    "hostAlloc": Answer.HOST_MEMORY,
    "memcpyAsync": Answer.COPY,
}
_CUBLAS = "Create_v2 SetMathMode SetStream_v2 SetWorkspace_v2 GemmStridedBatchedEx"


class IdleDriver:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("driver.cpp")
            flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
            subprocess.run(["g++", *flags, source, "-o", path], check=True)
            self._library = library = ctypes.CDLL(str(path))
        self._counts = (c_long * _MOST_FUNCTIONS).in_dll(library, "idle_counts")
        self._answers = (c_int * _MOST_FUNCTIONS).in_dll(library, "idle_answers")
        self._functions = (c_void_p * _MOST_FUNCTIONS).in_dll(library, "idle_functions")
        self._numbers: dict[str, int] = {}
        self._callbacks: list[object] = []

    def take_counts(self) -> Counter[str]:
        """The calls since the last time, by the function's name."""
        counts = Counter({name: self._counts[number] for name, number in self._numbers.items()})
        ctypes.memset(self._counts, 0, ctypes.sizeof(self._counts))
        return +counts

    def install(self) -> None:
        @CFUNCTYPE(c_int, c_void_p, c_int, c_int)
        def attribute(value: int, which: int, device: int) -> int:
            c_int.from_address(value).value = {75: 9, 76: 0}[which]  # compute capability 9.0
            return 0

        @CFUNCTYPE(c_int, c_void_p)
        def version(value: int) -> int:
            c_int.from_address(value).value = 13_000
            return 0

        @CFUNCTYPE(c_int, c_void_p)
        def name(text: int) -> int:
            ctypes.memmove(text, b"Idle\0", 5)
            return 0

        @CFUNCTYPE(c_int, c_void_p)
        def memory(nbytes: int) -> int:
            c_long.from_address(nbytes).value = 80 << 30
            return 0

        described = {b"cuDeviceGetAttribute": attribute, b"cuDriverGetVersion": version}
        described |= {b"cuDeviceGetName": name, b"cuDeviceTotalMem": memory}

        @CFUNCTYPE(c_void_p, c_char_p)
        def resolve(symbol: bytes) -> int | None:
            return _address(described[symbol]) if symbol in described else self._function(symbol.decode())

        self._callbacks += [resolve]
        for symbol, value in (("resolve", _address(resolve)), ("none", id(None)), ("incref", _incref())):
            c_void_p.in_dll(self._library, f"idle_{symbol}").value = value
        self._replace_runtime()

        from cinn.lowering.cuda.runtime import cublas

        names = [f"cublas{name}" for name in _CUBLAS.split()]
        cublas.load = lambda: types.SimpleNamespace(**{name: CFUNCTYPE(c_int)(self._function(name)) for name in names})

    def _replace_runtime(self) -> None:
        from cupy_backends.cuda.api import runtime

        done = PYFUNCTYPE(py_object, c_void_p, c_int)(lambda *_: 0)  # This one returns a Python int.
        self._callbacks += [done]
        replace = PYFUNCTYPE(c_int, py_object, c_void_p)(("PyCapsule_SetPointer", ctypes.pythonapi))
        replace(runtime.__pyx_capi__["eventQuery"], _address(done))
        for name, answer in _RUNTIME.items():
            replace(runtime.__pyx_capi__[name], self._function(name, answer))

    def _function(self, name: str, answer: Answer = Answer.ZERO) -> int:
        number = self._numbers.setdefault(name, len(self._numbers))
        self._answers[number] = _ANSWERS.get(name, answer)
        return int(self._functions[number])


def _address(function: object) -> int | None:
    return ctypes.cast(function, c_void_p).value  # type: ignore[arg-type]


def _incref() -> int | None:
    return _address(ctypes.pythonapi.Py_IncRef)
