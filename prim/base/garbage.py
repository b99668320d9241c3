"""Keeps Python's collector out of the way of the compiler."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 100_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes many objects that stay, and Python's searches for garbage among them grow faster than it does."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if gc.get_count()[0] > _MANY_OBJECTS:  # Python would go through them once for each young generation.
                gc.collect(1)
            gc.enable()
