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


def compile_kernels(kernels: Sequence[Kernel]) -> tuple[dict[Kernel, Compiled], int]:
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
            library = native.build(source(missing.values()), [code.name for code in missing.values()])
            found |= {key: Compiled(code, library) for key, code in missing.items()}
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


def _preamble(codes: Iterable[KernelCode]) -> dict[str, str]:
    return {name: text for code in codes for name, text in code.preamble.items()}
