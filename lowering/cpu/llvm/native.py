"""From LLVM IR text to object code, and from object code to addresses that can be called."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from cinn.lowering.cache import disk_cache
from cinn.lowering.cpu.llvm.host import HOST
from cinn.prim.base.errors import CompileError

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# The small code model addresses constants relative to the code, which saves a register and an instruction.
_OPTIONS = (2, "pic", "small")

OPTIMISED = ".steps"  # The end of the name of a function that goes through LLVM's IR passes.

LOCK = threading.RLock()
_library_numbers = itertools.count()
_idle_machines: dict[object, list[tuple[Any, str]]] = {}

# A child must not inherit a lock that another thread holds, ours or the one around each call into llvmlite.
for _held in (ffi.lib._lock._lock, LOCK):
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
    """Compiles a module for `HOST`."""
    with _compiling():
        return _translate(source, as_object=True)


def object_codes(sources: Sequence[str]) -> list[bytes]:
    """Compiles several modules at once, each on a thread of its own."""
    binaries: list[bytes | None] = [None] * len(sources)

    def translate(number: int) -> None:
        with suppress(CompileError):  # It is raised when the caller tries that module again.
            binaries[number] = _translate(sources[number], as_object=True)

    with _compiling(), ExitStack() as running:
        for number in range(1, len(sources)):
            _start(partial(translate, number), running)
        translate(0)
    return [binary or object_code(source) for binary, source in zip(binaries, sources)]


def identity() -> str:
    """All that object code depends on besides its source."""
    return repr((llvmlite.__version__, llvm.llvm_version_info, HOST.triple, HOST.cpu, HOST.llvm_features, _OPTIONS))


def _start(job: Callable[[], None], running: ExitStack) -> None:
    with suppress(RuntimeError):  # The system may refuse a thread.
        helper = threading.Thread(target=job)
        helper.start()
        running.callback(helper.join)


def cached_object_codes(sources: Sequence[str]) -> list[bytes]:
    """As `object_codes`, through the disk cache."""
    compiler = identity()
    found = {source: binary for source in sources if (binary := disk_cache.load(compiler + source))}
    if missing := [source for source in sources if source not in found]:
        for source, binary in zip(missing, object_codes(missing)):
            disk_cache.store(compiler + source, binary)
            found[source] = binary
    return [found[source] for source in sources]


def assembly(source: str) -> str:
    """What `object_code` makes, as text."""
    with _compiling():
        return _translate(source, as_object=False).decode()


def module_text(preamble: Mapping[str, str], definitions: Iterable[str]) -> str:
    return "\n\n".join(part for part in ("\n".join(preamble.values()), *definitions) if part) + "\n"


@contextmanager
def _compiling() -> Iterator[None]:
    """Holds the lock. With AVX2, it also turns off LLVM's scheduler, for which there is only a global option.

    To spare registers, that would put one after another the chains that a kernel has laid side by side.
    """
    with LOCK:
        if HOST.vector_bytes != 32:
            yield
            return
        try:
            llvm.set_option("cinn", "-enable-misched=false")
            yield
        finally:
            llvm.set_option("cinn", "-enable-misched=true")


@contextmanager
def _context() -> Iterator[Any]:
    """A context keeps every constant and type that it has seen, so each module gets its own."""
    with llvm.create_context() as context:
        try:
            yield context
        except KeyboardInterrupt:  # A module may not have been closed, and closing it after its context would crash.
            context.detach()
            raise


def _translate(source: str, as_object: bool) -> bytes:
    with _context() as context:
        try:
            module = llvm.parse_assembly(source, context)
        except RuntimeError as error:
            raise CompileError(str(error).strip()) from None
        with module, _machine() as (machine, layout), ffi.OutputString() as complaint:
            try:
                module.verify()
            except RuntimeError as error:
                raise CompileError(f"The LLVM IR is not valid:\n{str(error).strip()}") from None
            module.triple, module.data_layout = HOST.triple, layout
            if f"{OPTIMISED}(" in source:
                _optimise(module, machine)
            # This is `machine.emit_object` without llvmlite's global lock. LLVM needs none between threads that
            # share no context and no machine.
            memory = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, as_object, complaint)
            if not memory:
                raise CompileError(f"LLVM could not generate code:\n{complaint}")
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(memory), ffi.lib.LLVMPY_GetBufferSize(memory))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(memory)


def _optimise(module: Any, machine: Any) -> None:
    """The passes that simplify a function. They vectorise nothing, and no instruction has a fast-math flag."""
    with llvm.create_pipeline_tuning_options(2) as options, llvm.create_pass_builder(machine, options) as builder:
        for function in module.functions:
            if function.name.endswith(OPTIMISED):
                with builder.getFunctionPassManager() as passes:
                    passes.run(function, builder)


@contextmanager
def _machine() -> Iterator[tuple[Any, str]]:
    """Lends a target machine for `HOST`, with its data layout."""
    idle = _idle_machines.setdefault(HOST.key, [])
    try:
        lent = idle.pop()
    except IndexError:
        if HOST.triple != llvm.get_process_triple():
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(HOST.triple)
        machine = target.create_target_machine(HOST.cpu, HOST.llvm_features, *_OPTIONS)
        lent = machine, str(machine.target_data)
    try:
        yield lent
    finally:
        idle.append(lent)


@cache
def _linker() -> Any:
    if not hasattr(ctypes.CDLL(None), "fmod"):
        from ctypes.util import find_library

        ctypes.CDLL(find_library("m"), ctypes.RTLD_GLOBAL)
    # JITLink keeps a module's sections together, as the small code model needs.
    linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    linker._owned = True  # Never disposed of: at exit the pool's threads are still running its code.
    return linker
