"""The functions of the table, one file for each section. Every file here is loaded, so a new one needs no listing."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
