"""Lets plain Python finish a call that has already had effects, and so cannot start again.

The functions that are running are the trace's copies. Their variables get the real things in place of the stand-ins,
and any stand-in that is out of reach passes each use on to its real thing.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

from cinn.prim.symbolic.sizes import Size
from cinn.tracer.capture import objects
from cinn.tracer.capture.functions import EMPTY, Globals, held_by
from cinn.tracer.capture.libraries import Frozen
from cinn.tracer.capture.reader import Reader
from cinn.tracer.capture.tripwire import restore_profiler
from cinn.tracer.core.interfaces import Buffered, is_opaque
from cinn.tracer.dispatch.facts import real_of
from cinn.tracer.dispatch.opaque import settle
from cinn.tracer.numpy.numerics.series import Series
from cinn.tracer.staging.handover import original_of

_PLAIN = {type(None), bool, int, float, complex, str, bytes}
_CONTAINERS = (list, dict, set, collections.deque)


class Finish:
    def __init__(self, reader: Reader) -> None:
        self.reader, self._copier = reader, reader.functions
        self._made: dict[int, tuple[Any, Any]] = {id(copy): (copy, real) for real, copy in self._copier.copies.items()}
        if reader.watcher.tripwire:
            reader.watcher.tripwire.close()
        self._profile = sys.getprofile()
        self._cells = [pair for pair in self._copier.cells.values() if id(pair[1]) in self._copier.assigned]
        self._agreed = [
            held_by(real) for real, _ in self._cells
        ]  # what each of those cells and its copy last both held

    def begin(self, twins: Iterable[tuple[Any, Any]] | None, top: types.FrameType) -> None:
        """With `twins`, the real state is newer than the trace's, and those real things stand for the trace's own."""
        reader = self.reader
        self._made |= {id(read.copy): (read.copy, read.real) for read in reader.containers}
        self._made |= {id(proxy): (proxy, objects.state_of(proxy).real) for proxy in reader.proxies}  # type: ignore[attr-defined]
        self._made |= {id(log): (log, log.real) for log in reader.logs}
        self._made |= {id(items): (items, items.real) for items in reader.integers}
        pairs = [(read.copy, read.real) for read in reader.containers] + [
            (copy, real) for real, copy in self._copier.cells.values()
        ]
        if twins is None:
            self._push()
        for ours, real in twins or ():
            pairs.append((ours, real))
            self._made[id(ours)] = ours, ours if type(ours) is types.CellType else real
        for ours, real in pairs:  # A loop that is under way goes on through the copy.
            if type(ours) is types.CellType:
                if held_by(real) is not EMPTY:
                    ours.cell_contents = real.cell_contents
            elif isinstance(real, (*_CONTAINERS, bytearray)):
                objects.refill(ours, real)
        frame: types.FrameType | None = sys._getframe()
        while frame is not None and frame is not top:
            self._patch(frame)
            frame = frame.f_back
        for ours, real in list(self._made.values()):
            if issubclass(type(ours), objects.StandIn) and not is_opaque(ours):
                settle(ours, real)
        self._agreed = [held_by(real) for real, _ in self._cells]
        if self._cells or any(_assigns_globals(space) for space in self._copier.spaces.values()):
            sys.setprofile(self._relay)

    def end(self) -> None:
        if sys.getprofile() == self._relay:
            restore_profiler(self._profile)
        self._relay(None, "return", None)

    def _push(self) -> None:
        reader = self.reader
        for read in reader.containers:
            if not _is_same(read.items, _contents(read.copy)):
                objects.refill(read.real, self._items(read.copy))
        for log in reader.logs:
            log.real.extend(map(self.real, log.added))
        for proxy in reader.proxies:
            for name, item in objects.changes(proxy).items():
                if item is not objects.ABSENT:
                    object.__setattr__(self.real(proxy), name, self.real(item))
                else:
                    with contextlib.suppress(AttributeError):
                        object.__delattr__(self.real(proxy), name)
        for cell, item in self._copier.assigned_cells():
            cell.cell_contents = self.real(item)

    def _relay(self, frame: Any, event: str, _: Any) -> None:
        """Whenever control passes between functions, the running copies' variables and the real ones come to agree."""
        if event not in ("call", "return"):
            return
        for number, (real, copy) in enumerate(self._cells):
            source, target = (real, copy) if held_by(real) is not self._agreed[number] else (copy, real)
            if (item := held_by(source)) is not self._agreed[number] and item is not EMPTY:
                target.cell_contents = self._agreed[number] = item
        for space in self._copier.spaces.values():
            for name in space.assigned_names():
                space.real[name] = self.real(space.pop(name))

    def _patch(self, frame: types.FrameType) -> None:
        if type(frame.f_globals) is Globals:
            variables = frame.f_locals
            for name, item in list(variables.items()):
                variables[name] = self.real(item)
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def real(self, thing: Any) -> Any:
        """The real thing. One of the trace's own containers or functions becomes that itself."""
        kind = type(thing)
        if kind in _PLAIN:
            return thing
        if is_opaque(thing):
            real = real_of(thing)
            return self.real(real) if issubclass(kind, Buffered) else real
        if id(thing) in self._made:
            return self._made[id(thing)][1]
        if kind is Size:
            return thing.value
        if (outer := self.reader.real_of(thing)) is not thing or (outer := original_of(thing)) is not thing:
            return outer
        if issubclass(kind, objects.Proxy):
            instance = self._note(thing, objects.instance_of(objects.class_of(thing), {}))
            for name, item in objects.held(thing).items():
                object.__setattr__(instance, name, self.real(item))
            return instance
        if issubclass(kind, _CONTAINERS):
            self._note(thing, thing)
            items = self._items(thing)
            return thing if _is_same(_contents(items), _contents(thing)) else objects.refill(thing, items)
        if issubclass(kind, tuple):
            items = list(map(self.real, thing))
            return (
                thing if _is_same(items, thing) and kind is thing.__class__ else tuple.__new__(thing.__class__, items)
            )
        return self._note(thing, self._other(thing))

    def _other(self, thing: Any) -> Any:
        kind = type(thing)
        self._note(thing, thing)
        if kind is types.FunctionType and type(thing.__globals__) is Globals:
            for cell in thing.__closure__ or ():
                if (item := held_by(cell)) is not EMPTY:
                    cell.cell_contents = self.real(item)
            thing.__defaults__, thing.__kwdefaults__ = self.real(thing.__defaults__), self.real(thing.__kwdefaults__)
        elif kind is types.GeneratorType and thing.gi_frame is not None:
            self._patch(thing.gi_frame)
        elif kind is types.MethodType:
            return kind(self.real(thing.__func__), self.real(thing.__self__))
        elif kind is types.BuiltinMethodType and id(thing.__self__) in self._made:
            return getattr(self.real(thing.__self__), thing.__name__)
        elif kind is functools.partial:
            return kind(self.real(thing.func), *self.real(thing.args), **self.real(thing.keywords))
        elif kind is slice:
            return slice(*self.real((thing.start, thing.stop, thing.step)))
        elif kind is Frozen:
            return thing.family.__wrapped__(*self.real(thing.given), **self.real(thing.named))
        elif kind is Series:
            make, parts = thing.recipe()
            return make(*self.real(parts))
        elif kind is types.SimpleNamespace or objects.can_proxy(kind):
            self.real(getattr(thing, "__dict__", None))
        return thing

    def _note(self, thing: Any, real: Any) -> Any:
        self._made[id(thing)] = thing, real
        return real

    def _items(self, container: Any) -> Any:
        if isinstance(container, dict):
            return {self.real(key): self.real(item) for key, item in container.items()}
        return list(map(self.real, container))

    def result(self, thing: Any) -> Any:
        """The same for what the function returns or raises, which may have changed since it was last looked at."""
        self._made = {key: pair for key, pair in self._made.items() if pair[0] is not pair[1]}
        return self.real(thing)


def _contents(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _is_same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b))


def _assigns_globals(space: Globals) -> bool:
    return any(True for _ in space.stores())
