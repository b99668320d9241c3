"""`python -m cinn`: what is installed, which targets work, and the disk cache."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from cinn.lowering.cache import disk_cache
from cinn.lowering.report.findings import size_text
from cinn.lowering.targets import TARGETS
from cinn.prim.base.errors import CinnError

_PACKAGES = (
    "numpy", "scipy", "llvmlite", "optree", "ml_dtypes", "cupy", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings",
    "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "jax", "mpi4py",
)  # fmt: skip


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m cinn", description="Shows versions, usable targets and the cache.")
    cache = parser.add_subparsers(dest="command").add_parser("cache", help="show or clear the disk cache")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    options = parser.parse_args(arguments)
    if options.command is None:
        for heading, pairs in (("Versions", _versions()), ("Targets", _targets()), ("Settings", _settings())):
            _print(heading, list(pairs))
    try:
        if options.command and options.action == "clear":
            print(f"Deleted {_amount(disk_cache.clear())} from {disk_cache.folder()}.")
        else:
            _print("Cache", list(_cache()))
    except OSError as error:
        print(f"The cache in {disk_cache.folder()} cannot be used: {error.strerror or error}", file=sys.stderr)
        return 1 if options.command else 0
    return 0


def _print(heading: str, pairs: Sequence[tuple[str, str]]) -> None:
    if pairs:
        width = max(len(name) for name, _ in pairs) + 2
        lines = [f"  {name:{width}}" + text.replace("\n", "\n" + " " * (width + 2)) for name, text in pairs]
        print(heading, *lines, sep="\n")


def _versions() -> Iterator[tuple[str, str]]:
    yield "cinn", _version("cinn") or "not installed; run from its source"
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield from ((name, version) for name in _PACKAGES if (version := _version(name)))


def _version(package: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def _targets() -> Iterator[tuple[str, str]]:
    """A target counts as usable only once it has run a kernel."""
    from cinn import jit

    for name in TARGETS:
        try:
            result = jit(lambda x: x * 2 + 1, target=name)(np.arange(4, dtype=np.float32)).tolist()
            yield name, f"usable: {_machine(name)}" if result == [1, 3, 5, 7] else f"not usable: it computed {result}"
        except Exception as error:  # Whatever a broken installation raises is the answer that the user came for.
            parts = (error.problem, error.advice) if isinstance(error, CinnError) else (repr(error),)
            yield name, "not usable: " + "\n".join(filter(None, parts))


def _machine(target: str) -> str:
    if target == "cpu":
        from cinn.lowering.cpu.llvm.host import HOST
        from cinn.lowering.library.threads import thread_count

        return f"{HOST.cpu}, {8 * HOST.vector_bytes}-bit vectors, threads: {thread_count()}"
    if target == "cuda":
        from cinn.lowering.cuda.runtime import device

        return f"{device.current().name}, {device.current().arch}"
    return "CUDA kernels, checked on the CPU"


def _settings() -> Iterator[tuple[str, str]]:
    return (pair for pair in sorted(os.environ.items()) if pair[0].startswith(("CINN_", "FLAGS_cinn_")))


def _cache() -> Iterator[tuple[str, str]]:
    entries, folder = disk_cache.entries(), disk_cache.folder()
    yield "folder", f"{folder}{' (read-only)' * (folder.exists() and not os.access(folder, os.W_OK))}"
    yield "holds", f"{_amount(entries)}, of at most {size_text(disk_cache.MAX_BYTES)}"
    if entries:
        yield "oldest", time.strftime("last used %Y-%m-%d", time.localtime(min(entry.last_used for entry in entries)))


def _amount(entries: Sequence[disk_cache.Entry]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size_text(sum(e.nbytes for e in entries))})"


if __name__ == "__main__":
    sys.exit(main())
