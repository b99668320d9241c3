"""Arrays that share memory in some runs only, as `x` and `x0` do after `x = x0` and a loop that may rebind `x`.

Each has a value of its own, so a read costs nothing. A write to one is repeated on the others where a flag says so.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cinn.prim.control.cond import cond
from cinn.prim.core.ir import Value
from cinn.prim.ops.elementwise import select
from cinn.prim.ops.layout import broadcast_to
from cinn.tracer.core import patches
from cinn.tracer.core.views import ViewMap

if TYPE_CHECKING:
    from cinn.tracer.core.tracer import Storage, Tracer


class Home(NamedTuple):
    """If `flag` holds, an array is the view of `storage` through `maps`."""

    storage: Storage
    maps: Sequence[ViewMap]
    flag: Tracer
    holder: Tracer  # of the storage, since only what a tracer holds outlasts a stage

    def read(self) -> Value:
        value = self.storage.value
        for index_map in self.maps:
            value = index_map.read(value)
        return value


class Links:
    """Those of one storage. Any two storages that may be the same are twins, so no write passes through a third."""

    def __init__(self) -> None:
        self._twins: list[tuple[weakref.ref[Storage], Tracer]] = []
        self._kept: list[Storage] = []
        self.homes: list[Home] = []
        self._mirrors: list[weakref.ref[Storage]] = []  # those whose home it is
        self.is_dormant = False  # A loop that does not touch it will bring it up to date at its end.
        self._is_writing = False

    @staticmethod
    def of(storage: Storage) -> Links:
        storage.links = storage.links or Links()
        return storage.links

    @property
    def twins(self) -> Iterator[tuple[Storage, Tracer]]:
        return ((x, flag) for reference, flag in self._twins if (x := reference()) and x.frame.open)

    @property
    def mirrors(self) -> Iterator[Storage]:
        return (x for reference in self._mirrors if (x := reference()) and x.frame.open)

    @property
    def parts(self) -> list[Storage | Tracer]:
        """All that a write to their storage reads or changes."""
        homes = [(home.storage, home.flag) for home in self.homes]
        return [*(part for pair in (*self.twins, *homes) for part in pair), *self.mirrors]

    def spread(self, storage: Storage, old: Value) -> None:
        """After a write to their `storage`, which held `old`."""
        if self.is_dormant:
            return
        new, changed = storage.value, [storage]
        for twin, flag in list(self.twins):
            if not Links.of(twin).is_dormant:
                _write_if(flag, twin, patches.written, twin.value, [], old, new, None, twin.is_callers)
                changed.append(twin)
        self._is_writing = True
        try:
            for home in self.homes:
                base, before = home.storage, home.storage.value
                _write_if(home.flag, base, patches.written, before, home.maps, old, new, None, base.is_callers)
                Links.of(base).spread(base, before)
        finally:
            self._is_writing = False
        for each in changed:
            _refresh_mirrors(each)


def _write_if(flag: Tracer, storage: Storage, write: Any, *arguments: Any) -> None:
    storage.assign(cond(flag.storage.value, lambda: [write(*arguments)], lambda: [storage.value])[0])


def _refresh_mirrors(storage: Storage) -> None:
    for mirror in list(Links.of(storage).mirrors):
        links = Links.of(mirror)
        for home in () if links._is_writing else links.homes:
            if home.storage is storage:
                mirror.assign(where(home.flag.storage.value, home.read(), mirror.value))


def where(flag: Value, if_true: Value, if_false: Value) -> Value:
    return select(broadcast_to(flag, if_true.shape), if_true, if_false)


def make_twins(a: Storage, b: Storage, flag: Tracer) -> None:
    for first, second in ((a, b), (b, a)):
        Links.of(first)._twins.append((weakref.ref(second), flag))
        if first.frame.trace.script.in_stages:  # A replay must find the same twins, whatever the collector has done.
            Links.of(first)._kept.append(second)


def make_mirror(mirror: Storage, home: Home) -> None:
    Links.of(mirror).homes.append(home)
    Links.of(home.storage)._mirrors.append(weakref.ref(mirror))
