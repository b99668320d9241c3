"""Lets pickles from the first release open. They name private modules that have since moved into this folder."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any


def _moved(module: str, name: str) -> Any:
    if name.startswith("_"):  # Tools that look through `sys.modules` must not make it load.
        raise AttributeError(name)
    return getattr(importlib.import_module(f"cinn._private.{module}"), name)


for _module in ("jit", "shapes", "derivatives"):
    _old = sys.modules[f"cinn._{_module}"] = ModuleType(f"cinn._{_module}")
    vars(_old)["__getattr__"] = functools.partial(_moved, _module)
