"""Finds the user's line in the traceback that JAX keeps with an equation."""

from __future__ import annotations

import functools
import os
import sysconfig
from typing import Any

from cinn.prim.base.errors import Location
from cinn.tracer.core.locations import is_passed_over

_INSTALLED = tuple({os.path.join(sysconfig.get_path(name), "") for name in ("purelib", "platlib", "stdlib")})
_OURS, _INSTALLED_CODE, _USERS = range(3)


@functools.lru_cache(4096)
def _standing(file: str) -> int:
    if is_passed_over(file) or file == "<string>":  # Dataclasses make their methods from text.
        return _OURS
    return _INSTALLED_CODE if file.startswith(_INSTALLED) or "site-packages" in file else _USERS


def location_of(eqn: Any, outer: Location | None) -> Location | None:
    """The innermost line that is in no installed package, or else `outer`, or else a library's line.

    JAX shares the jaxpr of a jitted function between its calls, so the frames beyond its start are of no use.
    """
    traceback, fallback = eqn.source_info.traceback, None
    for code, offset in zip(*traceback.raw_frames()) if traceback else ():
        standing = _standing(code.co_filename)
        if standing == _USERS:
            return Location(code.co_filename, traceback.code_addr2line(code, offset))
        if standing == _OURS and code.co_name.startswith("trace_to_jaxpr") and outer:
            break
        if standing == _INSTALLED_CODE and not fallback:
            fallback = Location(code.co_filename, traceback.code_addr2line(code, offset))
    return outer or fallback
