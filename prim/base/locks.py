"""A lock that survives `fork`."""

from __future__ import annotations

import os
import threading
import weakref


class Lock:
    """Re-entrant. A forked child gets it free if another thread held it, since that thread does not exist there.

    So what it guards must be usable at every moment, as a cache is whose entries are added when they are complete.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_all: weakref.WeakSet[Lock] = weakref.WeakSet()


def _free_orphaned() -> None:
    for lock in _all:
        if lock._lock.acquire(blocking=False):
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_orphaned)
