"""Fills the table of functions. Importing this loads every file of every section, so a new file needs no listing."""

import importlib
import pkgutil

for _section in ("numpy", "lax", "scipy", "nn", "random"):
    _package = importlib.import_module(f"cinn.tracer.{_section}")
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)
