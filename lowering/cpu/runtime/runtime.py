"""Loads the native runtime: the thread pool, the executor, the allocator and the entry from Python."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.cpu.runtime import object_layouts, records
from cinn.prim.base.errors import TargetError

# Long enough to bridge the Python between two calls, and short enough not to slow down another library's threads.
SPIN_NANOSECONDS = 400_000
MAX_SPARE_BYTES = 1 << 30

_FILES = ("pool.ll", "executor.ll", "allocator.ll", "entry.ll", "donors.ll", "control.ll", "signals.ll")
_EXPORTS = (
    "pool_reset", "method", "handler", "handler_name", "release_spare_blocks", "spare_bytes", "spare_limit",
    "huge_page_advice",
)  # fmt: skip
# Positions in NumPy's table of C functions, from its __multiarray_api.h. They are part of its ABI.
_NUMPY_API = {"PyArray_Type": 2, "PyArray_Return": 76, "PyArray_NewFromDescr": 94, "PyDataMem_SetHandler": 304}


class Runtime:
    """There is one, and it is never unloaded: arrays and threads refer to its code until the process ends."""

    def __init__(self) -> None:
        if sysconfig.get_config_var("Py_GIL_DISABLED") or sys.maxsize < 2**32 or os.name != "posix":
            raise TargetError("The cpu target needs a 64-bit CPython with the GIL, on Linux or macOS.")
        numpy_api = _numpy_api()
        object_layouts.check(numpy_api["PyArray_Type"])
        (binary,) = native.cached_object_codes([source()])
        library = self._library = native.Library(binary, _EXPORTS, numpy_api)
        _python_api("Py_IncRef", None, ctypes.py_object)(library)

        reset_pool = ctypes.PYFUNCTYPE(None, ctypes.c_int32, ctypes.c_int64)(library["pool_reset"])
        reset_pool(time.CLOCK_MONOTONIC, SPIN_NANOSECONDS)
        os.register_at_fork(after_in_child=partial(reset_pool, time.CLOCK_MONOTONIC, SPIN_NANOSECONDS))

        self.spare_bytes = ctypes.c_int64.from_address(library["spare_bytes"])
        self.spare_limit = ctypes.c_int64.from_address(library["spare_limit"])
        self.spare_limit.value = min(MAX_SPARE_BYTES, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8)
        self.release_spare_blocks = ctypes.PYFUNCTYPE(None)(library["release_spare_blocks"])
        ctypes.c_int32.from_address(library["huge_page_advice"]).value = getattr(mmap, "MADV_HUGEPAGE", 0)
        new_capsule = _python_api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
        self.handler = new_capsule(library["handler"], library["handler_name"], None)
        self._set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(numpy_api["PyDataMem_SetHandler"])
        self._bind = _python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)

    def builtin(self, table: np.ndarray, callback: Callable[..., None], keep: object) -> Callable[..., Any]:
        """The function that runs `table`. It holds on to `keep`, which must own all that the table points at."""
        function: Callable[..., Any] = self._bind(self._library["method"], (table, callback, keep), "cinn")
        return function

    def copy(self, array: np.ndarray) -> np.ndarray:
        """A copy in C order that owns its memory, which is aligned to 64 bytes as that of a result is."""
        previous = self._set_handler(self.handler)
        try:
            return array.copy()
        finally:
            self._set_handler(previous)


_runtime: Runtime | None = None


def runtime() -> Runtime:
    global _runtime
    with native.LOCK:
        if _runtime is None:
            _runtime = Runtime()
        return _runtime


def load_meanwhile() -> None:
    """Begins to load the runtime on another thread. With an empty cache, it takes as long as our imports."""

    def load() -> None:
        with suppress(Exception):  # It is raised when the first program asks for the runtime.
            runtime()

    with suppress(RuntimeError):  # The system may refuse a thread.
        threading.Thread(target=load).start()


def source() -> str:
    relax = LlvmFunction("internal void @relax() nounwind")
    if HOST.is_x86:
        relax.call("void", "llvm.x86.sse2.pause")
    elif HOST.triple.startswith(("aarch64", "arm64")):
        relax.call("void", "llvm.aarch64.isb", Reg("i32", "15"))  # Most cores treat `yield` as no instruction at all.
    relax.do("ret void")
    functions = [relax, *_float_mode()]
    files = [records.resolved(Path(__file__).with_name(name).read_text()) for name in _FILES]
    preamble = {name: text for function in functions for name, text in function.preamble.items()}
    return native.module_text(preamble, [records.declarations(), *files, *(function.text() for function in functions)])


def _float_mode() -> tuple[LlvmFunction, LlvmFunction]:
    """Functions that get and set how this thread rounds, and whether it flushes subnormal numbers to zero."""
    get = LlvmFunction("internal i64 @float_mode() nounwind")
    put = LlvmFunction("internal void @set_float_mode(i64 %mode) nounwind")
    mode = Reg("i64", "0")
    if HOST.is_x86:
        get.call("void", "llvm.x86.sse.stmxcsr", cell := get.let("ptr", "alloca i32"))
        mode = get.let("i64", f"zext {get.let('i32', f'load i32, {cell}')} to i64")
        put.do(f"store {put.let('i32', 'trunc i64 %mode to i32')}, {(cell := put.let('ptr', 'alloca i32'))}")
        put.call("void", "llvm.x86.sse.ldmxcsr", cell)
    elif HOST.triple.startswith(("aarch64", "arm64")):
        mode = get.call("i64", "llvm.aarch64.get.fpcr")
        put.call("void", "llvm.aarch64.set.fpcr", Reg("i64", "%mode"))
    get.do(f"ret {mode}")
    put.do("ret void")
    return get, put


def _numpy_api() -> dict[str, int]:
    get_pointer = _python_api(
        "PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    table = get_pointer(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
    return {name: table[position] for name, position in _NUMPY_API.items()}


def _python_api(name: str, returns: Any, *arguments: Any) -> Any:
    # Setting `argtypes` on ctypes.pythonapi's own functions would change them for every other library too.
    return ctypes.PYFUNCTYPE(returns, *arguments)((name, ctypes.pythonapi))
