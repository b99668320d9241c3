"""From LLVM IR text to object code, and from object code to addresses that can be called."""

from __future__ import annotations

import ctypes
import ctypes.util
import itertools
import os
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from cinn.lowering import disk_cache
from cinn.lowering.cpu.host import HOST
from cinn.prim.errors import CompileError

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

LOCK = threading.RLock()
_library_numbers = itertools.count()

# A child must not inherit a lock that another thread holds, ours or the one around each call into llvmlite.
for _held in (llvm.ffi.lib._lock._lock, LOCK):
    os.register_at_fork(before=_held.acquire, after_in_parent=_held.release, after_in_child=_held.release)


class Library:
    """Loaded code: `library[name]` is an address, valid for as long as this object lives."""

    def __init__(self, binary: bytes, names: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        """Loads object code. It may refer to `imports`, to the C library and to anything else in this process."""
        self.binary = binary
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name in names:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with LOCK:
            try:
                self._tracker = builder.link(_linker(), f"cinn{next(_library_numbers)}")
            except RuntimeError as error:
                raise CompileError(f"LLVM could not load the code:\n{error}") from None

    def __getitem__(self, name: str) -> int:
        address: int = self._tracker[name]
        return address


def build(source: str, names: Iterable[str]) -> Library:
    """Compiles and loads a module, and finds the functions `names` in it."""
    return Library(object_code(source), names)


def object_code(source: str) -> bytes:
    """Compiles a module for `HOST`, with no IR pass."""
    binary: bytes = _translate(source, "emit_object")
    return binary


def cached_object_code(source: str) -> bytes:
    """As `object_code`, through the disk cache."""
    key = f"{llvmlite.__version__} {llvm.llvm_version_info} {HOST.triple} {HOST.cpu} {HOST.llvm_features}\n{source}"
    return disk_cache.cached(key, lambda: object_code(source))


def assembly(source: str) -> str:
    """What `object_code` makes, as text."""
    text: str = _translate(source, "emit_assembly")
    return text


def module_text(preamble: Mapping[str, str], definitions: Iterable[str]) -> str:
    return "\n\n".join(part for part in ("\n".join(preamble.values()), *definitions) if part) + "\n"


def _translate(source: str, emit: str) -> Any:
    # A context keeps every constant and type that it has seen, so each module gets its own.
    with LOCK, llvm.create_context() as context:
        try:
            module = llvm.parse_assembly(source, context)
        except RuntimeError as error:
            raise CompileError(str(error).strip()) from None
        with module:
            try:
                module.verify()
            except RuntimeError as error:
                raise CompileError(f"The LLVM IR is not valid:\n{str(error).strip()}") from None
            machine, layout = _machine(HOST.triple, HOST.cpu, HOST.llvm_features)
            module.triple, module.data_layout = HOST.triple, layout
            return getattr(machine, emit)(module)


@cache
def _machine(triple: str, cpu: str, features: str) -> tuple[Any, str]:
    if triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # The small code model addresses constants relative to the code, which saves a register and an instruction each.
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, 2, "pic", "small")
    return machine, str(machine.target_data)


@cache
def _linker() -> Any:
    if not hasattr(ctypes.CDLL(None), "fmod"):
        ctypes.CDLL(ctypes.util.find_library("m"), ctypes.RTLD_GLOBAL)
    # JITLink keeps a module's sections together, as the small code model needs.
    linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    linker._owned = True  # Never disposed of: at exit the pool's threads are still running its code.
    return linker
