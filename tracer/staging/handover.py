"""Writes the lines that make the real arguments of a call-out."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Callable
from typing import Any

from cinn.prim.core.ir import Value
from cinn.tracer.capture import builtins, libraries, objects, outsiders
from cinn.tracer.capture.functions import Globals, UserModule, held_by
from cinn.tracer.capture.reader import Reader
from cinn.tracer.capture.results import Maker, Saved
from cinn.tracer.core.callouts import CallOut
from cinn.tracer.core.frames import active_frame, refuse
from cinn.tracer.core.interfaces import is_opaque
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import Function

_STALE: Any = object()
_MUTABLE = (list, dict, set, collections.deque, objects.Proxy, types.CellType)
_BUILT_INS = {id(ours): theirs for theirs, ours in (builtins.FUNCTIONS | builtins.CLASSES).items()}


def original_of(thing: Any) -> Any:
    """The function, class or module that one of our stand-ins is for. Anything else is given as it is."""
    kind = type(thing)
    if kind in (libraries.LibraryModule, outsiders.OutsideModule):
        return thing.__wrapped__
    if kind is UserModule:
        return sys.modules.get(thing.__name__, thing)
    if kind is objects.UserClass:
        return objects.state_of(thing).cls
    if issubclass(kind, Function):
        return thing.theirs_for({}) or thing
    return vars(thing).get("theirs", thing) if kind is types.FunctionType else _BUILT_INS.get(id(thing), thing)


class Handover(Maker):
    """If it is `whole`, the call-out gets the arrays themselves, and otherwise copies. `on_host` wraps an output."""

    def __init__(self, reader: Reader, saved: Saved, is_whole: bool, on_host: Callable[[Value, str], str]) -> None:
        super().__init__(reader, saved)
        self.is_whole, self._on_host = is_whole, on_host
        self.has_arrays = self.has_objects = self.has_opaques = False  # the objects being the user's own
        self.arrays: list[tuple[Tracer, str]] = []  # those that had no memory before, with their expressions
        self._name = ""

    def arguments(self, call: CallOut) -> str:
        """The function, its positional arguments and its keywords."""
        self._name = call.name
        function = self._expression(call.function)
        self.has_opaques = False
        args, kwargs = (self._expression(x) for x in call.args), map(self._expression, call.kwargs.values())
        keywords = (f"{self.pin(name)}: {x}" for name, x in zip(call.kwargs, kwargs))
        return f"{function}, ({''.join(f'{x}, ' for x in args)}), {{{', '.join(keywords)}}}"

    def expression(self, thing: Any) -> str:
        return self._expression(thing)

    def items(self, container: Any) -> str:
        return self._items(container)

    @property
    def twins(self) -> list[tuple[Any, str]]:
        """The trace's own containers, objects and cells, each with the name of the real one that is made for it."""
        return [pair for pair in self._built.values() if issubclass(type(pair[0]), _MUTABLE) and not is_opaque(pair[0])]

    def flush(self) -> None:
        """Writes the changes to Python state now. What has changed once is written at each later time too."""
        self.write_back()
        reader = self.reader
        for read in reader.containers:
            if read.source in self.changed:
                read.items[:] = [_STALE]
        for log in reader.logs:
            log.added = []
        for proxy in reader.proxies:
            objects.state_of(proxy).fetched.update(dict.fromkeys(objects.changes(proxy), _STALE))
        for _, cell in reader.functions.cells.values():
            if held_by(cell) is not reader.functions.contents[id(cell)]:
                reader.functions.contents[id(cell)] = _STALE

    def shared_output(self, value: Value) -> str:
        """For what nothing will write to. A scalar that is an output already need not be one twice."""
        numbers = (n for n, y in enumerate(self.outputs) if y is value and not y.shape and n not in self.stored)
        return next((f"out[{number}]" for number in numbers), None) or self.new_output(value)

    def _output(self, value: Value) -> str:
        return self._on_host(value, super()._output(value))

    def _expression(self, thing: Any) -> str:
        kind = type(thing)
        if is_opaque(thing):
            self.has_opaques = True
        elif kind is Tracer and not thing.scalar:
            self.has_arrays = True
            if not self.is_whole:
                return self._copy(thing)
        elif issubclass(kind, objects.Proxy) or (kind is types.FunctionType and type(thing.__globals__) is Globals):
            self._note_object(thing)
        elif issubclass(kind, _MUTABLE):
            if not self.is_whole and id(thing) not in self._built:
                self._built[id(thing)] = thing, self._named(self._made(thing))
            if not self.is_whole:
                return self._built[id(thing)][1]
            self.has_objects = True
        elif (original := original_of(thing)) is not thing:
            return self.pin(original)
        return super()._expression(thing)

    def _note_object(self, thing: Any) -> None:
        self.has_objects = True
        reader = self.reader
        if self.is_whole:
            return
        is_outer = id(thing) in reader.sources or any(thing is copy for copy in reader.functions.copies.values())
        probe = Maker(reader, lambda _: None)
        probe.write_back()
        if not is_outer or probe.changed or probe.lines or any(read.is_changed for read in reader.arrays):
            refuse(
                f"{self._name} is given a function or an object that may hold values traced by `{active_frame().kind}`."
            )

    def _copy(self, x: Tracer) -> str:
        if id(x) not in self._built:
            value = x.read()
            name = self._named(self._on_host(value, self.new_output(value)) + "[...]" * (not x.ndim))
            self._built[id(x)] = x, name
            self.arrays.append((x, name))
        return self._built[id(x)][1]

    def _made(self, thing: Any) -> str:
        expression = super()._made(thing)
        if type(thing) is Tracer and not thing.scalar and thing.parent is None:
            expression = self._named(expression)
            self.arrays.append((thing, expression))
        return expression
