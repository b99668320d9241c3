"""Compiles a program's kernels, sharing them with other programs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cinn.lowering.cpu.codegen import KernelCode, generate

from cinn.lowering import source_override
from cinn.lowering.cpu import native
from cinn.lowering.cpu.host import HOST
from cinn.lowering.kernel import Kernel

MAX_KERNELS = 1024
_MODULE_CHARACTERS = 4000  # Less IR than this compiles in the time that it takes to set up another module.


class Compiled(NamedTuple):
    """A kernel's code, and the library that holds its function."""

    code: KernelCode
    library: native.Library
    edited: bool = False


# A name holds only 32 bits of hash, so the key has the text too.
_cache: OrderedDict[tuple[str, str, object], Compiled] = OrderedDict()


def source(codes: Iterable[KernelCode]) -> str:
    """One module of all the kernels."""
    unique = {code.name: code for code in codes}.values()
    return native.module_text(_preamble(unique), [code.definition for code in unique])


def compile_kernels(kernels: Sequence[Kernel], threads: int) -> tuple[dict[Kernel, Compiled], int]:
    """Each kernel's function, the user's edited one if there is one, and how many were not in the cache."""
    keys = {kernel: (kernel.name, kernel.text, HOST.key) for kernel in kernels}
    with native.LOCK:
        found = {key: _cache[key] for key in keys.values() if key in _cache}
        missing = {key: generate(kernel) for kernel, key in keys.items() if key not in found}
        codes = [*(compiled.code for compiled in found.values()), *missing.values()]
        if codes:
            source_override.save(";", {code.name: code.definition for code in codes}, _preamble(codes).values())
        if missing:
            assert len({code.name for code in missing.values()}) == len(missing), "two kernels have the same name"
            libraries = _build(list(missing.values()), threads)
            found |= {key: Compiled(code, libraries[code.name]) for key, code in missing.items()}
        for key, compiled in found.items():
            _cache[key] = compiled
            _cache.move_to_end(key)
        while len(_cache) > MAX_KERNELS:
            _cache.popitem(last=False)

    result = {kernel: found[key] for kernel, key in keys.items()}
    if file := source_override.edited(";", [code.name for code in codes]):
        with file.compiling():
            binary = native.object_code(file.text)
            if file.names:
                library = native.Library(binary, file.names)
                result |= {k: Compiled(c.code, library, True) for k, c in result.items() if c.code.name in file.names}
    return result, len(missing)


def _build(codes: Sequence[KernelCode], threads: int) -> dict[str, native.Library]:
    """Compiles the kernels as a few modules of about equal size, side by side."""
    count = max(1, min(threads, len(codes), sum(len(code.definition) for code in codes) // _MODULE_CHARACTERS))
    modules: list[list[KernelCode]] = [[] for _ in range(count)]
    sizes = [0] * count
    for code in sorted(codes, key=lambda code: -len(code.definition)):
        lightest = sizes.index(min(sizes))
        modules[lightest].append(code)
        sizes[lightest] += len(code.definition)
    libraries = {}
    for module, binary in zip(modules, native.object_codes(list(map(source, modules)))):
        names = [code.name for code in module]
        libraries.update(dict.fromkeys(names, native.Library(binary, names)))
    return libraries


def _preamble(codes: Iterable[KernelCode]) -> dict[str, str]:
    return {name: text for code in codes for name, text in code.preamble.items()}
