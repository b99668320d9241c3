"""Makes a section of the table of functions into the attributes of a public module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from cinn.tracer.dispatch.entries import MissingError
from cinn.tracer.table import TABLE

_OPERATORS = {"getitem", "setitem"}  # Entries that stand for syntax.


def exports(
    module: str, prefix: str, others: Sequence[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for `module`, which then offers the entries whose names begin with `prefix`.

    Its public names, which are also its `__all__`, are those and the `others`.
    """

    def get(name: str) -> Any:
        if name == "__all__":
            return listed()
        entry = TABLE.get(f"cinn.{prefix}{name}") or TABLE.get(prefix + name)
        if entry is None or name in _OPERATORS:
            raise MissingError(f"`{module}.{name}` is not supported.")
        setattr(sys.modules[module], name, entry)
        return entry

    def listed() -> list[str]:
        names = {key.removeprefix("cinn.") for key in TABLE} - _OPERATORS
        offered = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        return sorted({name for name in offered if name.isidentifier() and name[0] != "_"}.union(others))

    return get, listed


def section(name: str, prefix: str) -> ModuleType:
    """A submodule with no file of its own, which offers nothing but such entries."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(zip(("__getattr__", "__dir__"), exports(name, prefix)))
    return module
