"""Compiles CUDA source with g++ and runs it on the CPU, with checks on memory and races. See simulator.cpp."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from cinn.lowering.cache import disk_cache
from cinn.prim.base.errors import CinnError, CompileError, TargetError

_HERE = Path(__file__).parent
_HEADER = _HERE / "simulator.h"
_COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fcf-protection=none", "-ffp-contract=off")
_KERNEL_FLAGS = (
    "-O0",  # The optimiser would split or drop accesses, and so hide misaligned ones.
    "-fsanitize=thread",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
    "-nostdlib",  # This keeps ThreadSanitizer's own runtime out.
    "-fno-exceptions",
    "-fno-gnu-unique",  # Else the shared arrays of a template would be common to all modules.
    "-fno-asynchronous-unwind-tables",
    "-Wl,-Bsymbolic",
    "-w",
)

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # The runtime's state is global, so a child must not get it in mid-launch.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class KernelFault(CinnError):
    """A simulated kernel did something that is undefined on a device."""


class GlobalArray(NamedTuple):
    """An array in global memory. Races are tracked for each `element_size` bytes."""

    start: int
    size: int
    element_size: int
    writable: bool


class Counts(NamedTuple):
    """One launch's traffic with global memory. A sector is 32 bytes, counted once for each request of a warp."""

    bytes_read: int
    bytes_written: int
    distinct_bytes_read: int
    distinct_bytes_written: int
    sectors_read: int
    sectors_written: int


_recorded: ContextVar[list[Counts] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def counting() -> Iterator[list[Counts]]:
    """Collects the counts of each launch within. Only then are sectors counted, since that is slow."""
    launches: list[Counts] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


def identity() -> str:
    """All that the result of `build` depends on besides its source."""
    return repr((_compiler(), _KERNEL_FLAGS, hashlib.sha256(_runtime()[1]).digest(), _HEADER.read_text()))


def build(source: str, names: Iterable[str], filename: str = "kernels.cu") -> bytes:
    """A shared library of the kernels `names` of a CUDA source."""
    with tempfile.TemporaryDirectory(prefix="cinn-") as folder:
        Path(folder, filename).write_text(source + "".join(f"\nSIMULATE({name})" for name in names), encoding="utf-8")
        Path(folder, "runtime.so").write_bytes(_runtime()[1])
        sources = ("-include", _HEADER, "-x", "c++", f"./{filename}", "-x", "none", "runtime.so")
        _compile(*_KERNEL_FLAGS, *sources, "-o", "built.so", folder=folder)
        return Path(folder, "built.so").read_bytes()


class Module:
    """The kernels `names` of a CUDA source. `compiled` is false if they were found on disk."""

    def __init__(self, source: str, names: Iterable[str], filename: str = "kernels.cu") -> None:
        key = repr((identity(), source, names := list(names)))
        image = disk_cache.load(key)
        self.compiled = image is None
        if image is None:
            disk_cache.store(key, image := build(source, names, filename))
        self._load(image)

    @classmethod
    def from_image(cls, image: bytes) -> Module:
        """Loads what `build` gave."""
        module = cls.__new__(cls)
        module.compiled = False
        module._load(image)
        return module

    def _load(self, image: bytes) -> None:
        runtime, _ = _runtime()
        with tempfile.TemporaryDirectory(prefix="cinn-") as folder:
            # The loader takes a path that it has seen for the same library, so the path must depend on the contents.
            library = Path(folder, hashlib.sha256(image).hexdigest()[:16] + ".so")
            library.write_bytes(image)
            with _lock:
                self._handle = runtime.sim_open(bytes(library), image)
                if not self._handle:
                    raise CompileError(f"The simulator cannot load the kernels: {runtime.sim_message().decode()}")
        weakref.finalize(self, runtime.sim_close, self._handle).atexit = False

    def launch(self, name: str, blocks: int, threads: int, arguments: int, memory: Sequence[GlobalArray]) -> None:
        """Runs a kernel. As for cuLaunchKernel, `arguments` is the address of a list of the arguments' addresses."""
        runtime, _ = _runtime()
        entry = runtime.sim_find(self._handle, f"sim_enter_{name}".encode())
        if not entry:
            raise CompileError(f"The source has no kernel named {name}.")
        spans = (ctypes.c_uint64 * (4 * len(memory)))(*(field for span in memory for field in span))
        counts = (ctypes.c_uint64 * len(Counts._fields))()
        recorded = _recorded.get()
        with _lock:
            if runtime.sim_launch(
                self._handle, entry, blocks, threads, arguments, spans, len(memory), counts, recorded is not None
            ):
                raise KernelFault(f"In the kernel {name}, {runtime.sim_message().decode()}")
        if recorded is not None:
            recorded.append(Counts(*counts))


def _compiler() -> tuple[str, str]:
    """The path of g++, and its version."""
    compiler = shutil.which("g++")
    if compiler is None or sys.platform != "linux":
        raise TargetError("The target 'cuda-sim' needs Linux and g++.", advice="Install g++ 11 or later.")
    return compiler, _version(compiler)


@functools.lru_cache(4)
def _version(compiler: str) -> str:
    return subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace").stdout


def _compile(*arguments: str | Path, folder: str) -> None:
    command = [_compiler()[0], *_COMMON_FLAGS, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise CompileError(result.stderr.strip()[:8000])


def _runtime() -> tuple[ctypes.CDLL, bytes]:
    with _lock:
        return _load_runtime()


@functools.cache
def _load_runtime() -> tuple[ctypes.CDLL, bytes]:
    source = _HERE / "simulator.cpp"
    key = repr((platform.machine(), platform.libc_ver(), _compiler(), _COMMON_FLAGS, source.read_text()))
    name = f"libcinnsim-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    image = disk_cache.load(key)
    with tempfile.TemporaryDirectory(prefix="cinn-") as folder:  # Kernels find the loaded copy by its soname.
        path = Path(folder, name)
        if image is None:
            _compile("-O2", "-U_FORTIFY_SOURCE", source, f"-Wl,-soname,{name}", "-o", path, "-ldl", folder=folder)
            disk_cache.store(key, image := path.read_bytes())
        else:
            path.write_bytes(image)
        runtime = ctypes.CDLL(str(path))
    pointer, count, text = ctypes.c_void_p, ctypes.c_uint, ctypes.c_char_p
    runtime.sim_open.argtypes, runtime.sim_open.restype = (text, text), pointer
    runtime.sim_find.argtypes, runtime.sim_find.restype = (pointer, text), pointer
    runtime.sim_close.argtypes = (pointer,)
    runtime.sim_message.restype = text
    runtime.sim_launch.argtypes = (pointer, pointer, count, count, pointer, pointer, count, pointer, ctypes.c_bool)
    return runtime, image
