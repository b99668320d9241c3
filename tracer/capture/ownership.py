"""Tells the user's code, which is followed, from libraries, which are called as they are."""

from __future__ import annotations

import enum
import functools
import os
import site
import sys
import sysconfig
from types import FunctionType

from cinn.tracer.core.locations import is_ours

_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in {
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    }
)
_LIBRARIES = {
    "numpy",
    "scipy",
    "cupy",
    "cupyx",
    "cupy_backends",
    "jax",
    "torch",
    "optree",
}
_NEVER_FOLLOWED = {*_LIBRARIES, "cinn", *sys.stdlib_module_names}

# Installed packages that have had a function of theirs compiled: from then on their helpers are followed too.
_claimed: set[str] = set()


class Role(enum.IntEnum):
    """How the numbers and arrays in something from outside enter the trace."""

    CONSTANT = 0  # Numbers are guarded. Arrays are inputs, whose content is guarded if the trace needs it.
    STATE = 1  # Numbers are inputs too.
    ARGUMENT = 2  # The trace may not need the content of arrays.


def claim(module: str | None) -> None:
    package = (module or "").partition(".")[0]
    if package not in _NEVER_FOLLOWED and package not in _claimed:
        _claimed.add(package)


@functools.lru_cache(4096)
def _in_library(file: str) -> bool:
    return file.startswith((*_LIBRARY_FOLDERS, "<frozen ")) or is_ours(file)


def is_users(module: str | None, file: str | None = None) -> bool:
    """Whether code of this module is the user's. Without `file`, the module's own is used."""
    name = module or ""
    if name.partition(".")[0] in _LIBRARIES:  # They may be installed anywhere.
        return False
    if file is None:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file is None:  # A built-in module, a notebook, or a module that was never put into `sys.modules`.
            return name.partition(".")[0] not in _NEVER_FOLLOWED and not name.startswith("_cython")
    return not _in_library(file) or name.partition(".")[0] in _claimed


def is_users_function(function: FunctionType) -> bool:
    module, file = function.__globals__.get("__name__"), function.__code__.co_filename
    return is_users(module, None if file == "<string>" else file)  # A dataclass's methods have no file.
