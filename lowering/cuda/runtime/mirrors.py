"""Keeps a NumPy array that comes with call after call on the device, and uploads it again only when it has changed.

NumPy cannot tell of a write, so each call compares the array with a copy on the host. A mirror lasts only while its
array lives and was some program's input at that program's latest call.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from cinn.prim.base.bits import bits_differ

_memcmp = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)

_mirrors: weakref.WeakValueDictionary[Hashable, Mirror] = weakref.WeakValueDictionary()


class Mirror:
    """An array that has come only once gets no copies, since most such arrays never come again."""

    def __init__(self, owner: np.ndarray) -> None:
        self._copies: list[tuple[np.ndarray, Any]] = []  # on the host and on the device
        self.owner = weakref.ref(owner, lambda _, copies=self._copies: copies.clear())  # type: ignore[misc]
        self._has_come = False

    def on_device(self, array: np.ndarray, upload: Callable[[np.ndarray], Any]) -> Any:
        if not self._has_come:
            self._has_come = True
            return upload(array)
        if not self._copies or not _has_bits_of(array, self._copies[0][0]):
            self._copies.clear()
            snapshot = np.array(array, order="K")
            self._copies.append((snapshot, upload(snapshot)))
        return self._copies[0][1]


def mirror(array: np.ndarray, user: Hashable) -> Mirror:
    """The array's mirror for one `user`: a device, a stream and a thread. Programs share it, and must hold on to it."""
    owner = array
    while isinstance(owner.base, np.ndarray):  # A view may be made anew for each call.
        owner = owner.base
    key = user, array.ctypes.data, array.shape, array.strides, array.dtype
    known = _mirrors.get(key)
    if known is None or known.owner() is not owner:
        known = _mirrors[key] = Mirror(owner)
    return known


def _has_bits_of(array: np.ndarray, snapshot: np.ndarray) -> bool:
    if array.flags.forc and array.strides == snapshot.strides:
        return not _memcmp(array.ctypes.data, snapshot.ctypes.data, array.nbytes)
    return not bits_differ(array, snapshot).any()
