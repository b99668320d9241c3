"""Makes a section of the table of functions into the attributes of a public module."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cinn.tracer import calls as calls  # It fills the table.
from cinn.tracer.table import TABLE, MissingError


def exports(module: str, prefix: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for `module`, which then offers the entries whose names begin with `prefix`."""

    def get(name: str) -> Any:
        entry = TABLE.get(f"cinn.{prefix}{name}") or TABLE.get(prefix + name)
        if entry is None:
            raise MissingError(f"`{module}.{name}` is not supported.")
        setattr(sys.modules[module], name, entry)
        return entry

    def listed() -> list[str]:
        names = {key.removeprefix("cinn.") for key in TABLE}
        offered = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        return sorted({name for name in offered if name.isidentifier()} | set(vars(sys.modules[module])))

    return get, listed


def section(name: str, prefix: str) -> ModuleType:
    """A submodule with no file of its own, which offers nothing but such entries."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(zip(("__getattr__", "__dir__"), exports(name, prefix)))
    return module
