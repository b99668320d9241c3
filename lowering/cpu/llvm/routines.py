"""Loads the generated routines that all programs share, such as the parts of a matrix product."""

from __future__ import annotations

from collections.abc import Callable

from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.llvm.host import HOST

Routine = tuple[Callable[..., str], tuple[int, ...]]  # what writes a module with a `@routine`, and its arguments
_libraries: dict[object, dict[Routine, native.Library]] = {}


def addresses(*routines: Routine | None) -> list[int]:
    """Where the routines are loaded, with 0 for None. There are only so many, so each stays for good."""
    with native.LOCK:
        loaded = _libraries.setdefault(HOST.key, {})
        if missing := [routine for routine in dict.fromkeys(routines) if routine and routine not in loaded]:
            binaries = native.cached_object_codes([generate(*options) for generate, options in missing])
            loaded.update((routine, native.Library(binary, ["routine"])) for routine, binary in zip(missing, binaries))
        return [loaded[routine]["routine"] if routine else 0 for routine in routines]
