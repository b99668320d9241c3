"""Compiles a program's kernels, sharing them with other programs, and through the disk with other processes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from cinn.lowering.cache import disk_cache, source_override
from cinn.lowering.cpu.codegen.codegen import KernelCode, generate
from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.ir.kernel import Kernel

_MODULE_CHARACTERS = 4000  # Less IR than this compiles in the time that it takes to set up another module.


@dataclass(eq=False)
class CompiledKernel:
    """A kernel's code, and the library that holds its function."""

    code: KernelCode
    library: native.Library
    edited: bool = False


# The kernels of living programs. A name holds only 32 bits of hash, so the key has the text too.
_loaded: WeakValueDictionary[Any, CompiledKernel] = WeakValueDictionary()


def source(codes: Iterable[KernelCode]) -> str:
    """One module of all the kernels."""
    unique = {code.name: code for code in codes}.values()
    return native.module_text(_preamble(unique), [code.definition for code in unique])


def compile_kernels(kernels: Sequence[Kernel], threads: int) -> tuple[dict[Kernel, CompiledKernel], int]:
    """Each kernel's function, the user's edited one if there is one, and how many were in no cache."""
    keys = {kernel: (kernel.name, _meaning(kernel), HOST.key) for kernel in kernels}
    fresh = 0
    with native.LOCK:
        found = {key: compiled for key in keys.values() if (compiled := _loaded.get(key))}
        missing = {key: generate(kernel) for kernel, key in keys.items() if key not in found}
        codes = [*(compiled.code for compiled in found.values()), *missing.values()]
        if codes:
            source_override.save(";", {code.name: code.definition for code in codes}, _preamble(codes).values())
        if missing:
            assert len({code.name for code in missing.values()}) == len(missing), "two kernels have the same name"
            libraries, fresh = _libraries(list(missing.values()), threads)
            found |= {key: CompiledKernel(code, libraries[code.name]) for key, code in missing.items()}
            _loaded.update(found)

    result = {kernel: found[key] for kernel, key in keys.items()}
    if file := source_override.edited(";", [code.name for code in codes]):
        with file.compiling():
            binary = native.object_code(file.text)
            if file.names:
                library = native.Library(binary, file.names)
                result |= {
                    k: CompiledKernel(c.code, library, True) for k, c in result.items() if c.code.name in file.names
                }
    return result, fresh


def _meaning(kernel: Kernel) -> str:
    return generate(kernel).definition if kernel.code else kernel.text


def _libraries(codes: Sequence[KernelCode], threads: int) -> tuple[dict[str, native.Library], int]:
    """Each kernel's library by its name, and how many kernels were not on disk."""
    compiler = native.identity()
    keys = {code.name: compiler + source([code]) for code in codes}
    stored = disk_cache.load_all(keys.values())
    modules: dict[bytes, list[str]] = {}
    for name, key in keys.items():
        if key in stored:
            modules.setdefault(stored[key], []).append(name)
    if new := [code for code in codes if keys[code.name] not in stored]:
        groups = _groups(new, threads)
        for group, binary in zip(groups, native.object_codes(list(map(source, groups)))):
            modules[binary] = [code.name for code in group]
            disk_cache.store([keys[code.name] for code in group], binary)
    libraries = {}
    for binary, names in modules.items():
        libraries.update(dict.fromkeys(names, native.Library(binary, names)))
    return libraries, len(new)


def _groups(codes: Sequence[KernelCode], threads: int) -> list[list[KernelCode]]:
    """The kernels as a few modules of about equal size, to be compiled side by side."""
    count = max(1, min(threads, len(codes), sum(len(code.definition) for code in codes) // _MODULE_CHARACTERS))
    modules: list[list[KernelCode]] = [[] for _ in range(count)]
    sizes = [0] * count
    for code in sorted(codes, key=lambda code: -len(code.definition)):
        lightest = sizes.index(min(sizes))
        modules[lightest].append(code)
        sizes[lightest] += len(code.definition)
    return modules


def _preamble(codes: Iterable[KernelCode]) -> dict[str, str]:
    return {name: text for code in codes for name, text in code.preamble.items()}
