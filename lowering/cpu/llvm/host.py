"""What the code generators and the thread pool need to know about this machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm

from cinn.prim.base.errors import TargetError

_SSE2 = frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"})
_AVX2 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
X86_LEVELS = {"sse2": ("x86-64", _SSE2), "avx2": ("x86-64-v3", _AVX2), "avx512": ("x86-64-v4", _AVX512)}


@dataclass
class Host:
    """A processor. `features` holds LLVM's names of the extensions that it has; cache sizes are per core."""

    triple: str
    cpu: str
    features: frozenset[str]
    absent: frozenset[str] = frozenset()  # what the cpu's name may imply, but this machine lacks
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.features >= _AVX512 else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    @property
    def fast_cache_bytes(self) -> int:
        """How much the last cache holds, if reading it is not much slower than reading the one before, as on AMD's."""
        return 32 << 20 if self.cpu.startswith("znver") else 0

    @property
    def key(self) -> tuple[str, str, frozenset[str]]:
        """Everything that object code depends on, for the keys of caches."""
        return self.triple, self.cpu, self.features

    @property
    def llvm_features(self) -> str:
        flags = [f"-{name}" for name in sorted(self.absent)] + [f"+{name}" for name in sorted(self.features)]
        return ",".join(flags)

    def can_run(self, level: str) -> bool:
        """Whether this is an x86-64 with all of one of `X86_LEVELS`."""
        return self.is_x86 and self.features >= X86_LEVELS[level][1]

    def limited_to(self, level: str) -> Host:
        if not self.can_run(level):
            raise TargetError(f"This processor ({self.cpu}) cannot run {level} code.")
        cpu, features = X86_LEVELS[level]
        return replace(self, cpu=cpu, features=features, absent=frozenset())


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    with suppress(OSError, ValueError):
        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if level in ("1", "2") and kind != "Instruction" and (kilobytes := int(size.removesuffix("K"))):
                sizes[f"l{level}_bytes"] = kilobytes << 10
    return sizes


def _detect() -> Host:
    flags = llvm.get_host_cpu_features()
    present = frozenset(name for name, enabled in flags.items() if enabled)
    return Host(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), present, frozenset(flags) - present, **_cache_sizes()
    )


HOST = _detect()


@contextmanager
def pretend(host: Host) -> Iterator[None]:
    """Makes `HOST` describe another machine, as in `with pretend(HOST.limited_to("avx2"))`. It is meant for tests."""
    real = dict(vars(HOST))
    vars(HOST).update(vars(host))
    try:
        yield
    finally:
        vars(HOST).update(real)
