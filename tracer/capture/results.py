"""Turns what a traced function returned, and what it changed, into graph outputs and lines of the script."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import operator
import types
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from cinn.prim.base.errors import UnsupportedError
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.passes.orders import order_of
from cinn.prim.symbolic.sizes import Size
from cinn.tracer.capture import objects
from cinn.tracer.capture.arrays import ArrayRead
from cinn.tracer.capture.functions import EMPTY, Globals, held_by
from cinn.tracer.capture.libraries import Frozen
from cinn.tracer.capture.overlaps import StridedMap
from cinn.tracer.capture.reader import Reader, contents
from cinn.tracer.capture.sequences import Integers, SizedRange
from cinn.tracer.core import pytrees
from cinn.tracer.core.frames import refuse
from cinn.tracer.core.interfaces import Buffered, Remade, is_opaque
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, size_scalar
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.core.tracer import Storage, Tracer
from cinn.tracer.core.views import RealStep
from cinn.tracer.dispatch.facts import facts_of
from cinn.tracer.dispatch.masks import Selection
from cinn.tracer.dispatch.mixing import Column
from cinn.tracer.numpy.numerics.polynomials import TracedPolynomial
from cinn.tracer.numpy.numerics.series import Series
from cinn.tracer.syntax import rewriting

Saved = Callable[[Value], str | None]


class Maker:
    """Writes the lines that make real things from what the trace holds. They find the graph's results in `out`.

    What is an array from outside, or a view of one, is given as that, unless the graph must have `every_result`. A view
    of a new array is a copy, unless it is stored somewhere or its storage is among the `joined`. `saved` gives the
    variable in which an earlier stage has left a value, if that array is free to be given away.
    """

    def __init__(
        self, reader: Reader, saved: Saved, every_result: bool = False, joined: Container[Storage] = ()
    ) -> None:
        self.reader, self.pin, self._every_result, self._joined = reader, reader.script.pin, every_result, joined
        self.outputs: list[Value] = []
        self.lines: list[str] = []
        self.written: list[ArrayRead] = []
        self.stored: dict[int, ArrayRead] = {}  # the same, by the numbers of the outputs that are their new contents
        self.changed: list[str] = []  # the names of containers and objects
        self.grown: set[str] = set()  # the descriptions of the lists that were appended to and not otherwise changed
        self.taken: set[Value] = set()  # those of the saved arrays that are given away
        self._saved, self._is_returning = saved, False
        self._built: dict[int, tuple[Any, str]] = {}
        self._plain = {id(read.tracer): read.source for read in reader.arrays}
        self._plain |= {id(view): source for read in reader.arrays for _, source, view in read.members or ()}
        self._copied: set[Storage] = set()
        self._given: set[Storage] = set()

    def store_arrays(self) -> None:
        self.written = [read for read in self.reader.arrays if read.is_changed]
        self.stored = dict(enumerate(self.written, len(self.outputs)))
        stores = [(self.new_output(read.tracer.storage.value), read.source) for read in self.written]
        # Compiled code has stored these already, but the evaluator has not.
        self.lines[:0] = [f"if {result} is not {source}: {source}[...] = {result}" for result, source in stores]

    def write_back(self) -> None:
        for read in self.reader.containers:
            now = contents(read.copy)
            if len(now) != len(read.items) or any(a is not b for a, b in zip(now, read.items)):
                self.changed.append(read.source)
                if type(read.real) is list and len(now) > len(read.items) and all(map(operator.is_, now, read.items)):
                    self.grown.add(read.about)
                if len(now) == 1 and issubclass(type(now[0]), Buffered) and now[0].original is read.copy:
                    self.grown |= {read.about} if now[0].is_only_appended_to else set()
                self.lines.append(f"{self.pin(objects.refill)}({read.source}, {self._items(read.copy)})")
        for log in self.reader.logs:
            self.changed.append(log.source)
            self.lines.append(f"{log.source}.extend({self._items(log.added)})")
        for proxy in self.reader.proxies:
            source = objects.state_of(proxy).source
            changes = objects.changes(proxy)
            self.changed += [source] if source and changes else []
            for name, item in changes.items():
                if item is objects.ABSENT:
                    self.lines.append(f"{self.pin(_forget)}({source}, {name!r})")
                else:
                    self.lines.append(f"object.__setattr__({source}, {name!r}, {self._expression(item)})")
        for tracer in (array.tracer for array in self.reader.arrays):
            if tracer.parent is not None:  # Its shape was assigned to.
                if self.reader.script.in_stages:
                    refuse("The function assigns to the shape of an array, and runs in part as Python.")
                self.lines.append(f"{self.reader.sources[id(tracer)]}.shape = {self._expression(tracer.shape)}")
        for cell, item in self.reader.functions.assigned_cells():
            self.lines.append(f"{self.pin(cell)}.cell_contents = {self._expression(item)}")

    def _output(self, value: Value) -> str:
        if value not in self.taken and (variable := self._saved(value)):
            self.taken |= {value} if value.shape else set()
            return variable
        return self.new_output(value)

    def _named(self, expression: str) -> str:
        self.lines.append(f"r{len(self.lines)} = {expression}")
        return f"r{len(self.lines) - 1}"

    def new_output(self, value: Value) -> str:
        self.outputs.append(value)
        return f"out[{len(self.outputs) - 1}]"

    def _expression(self, thing: Any) -> str:
        """Code that makes `thing`. An array or container from outside is that very one."""
        kind = type(thing)
        if kind is Tracer and isinstance(thing.weak, PythonScalar):
            thing.read()
            return thing.weak.name
        if is_opaque(thing):
            facts = facts_of(thing)
            if facts.owner is not None:
                return objects.attribute_of(self._expression(facts.owner), facts.attribute)
            return facts.source or self.pin(facts.value)
        if issubclass(kind, Buffered):
            return self._expression(thing.original)
        if kind is Size:
            return size_scalar(thing).name
        if kind is Value:
            return self._output(thing)
        copied = self._copies and (kind is Tracer or isinstance(thing, tuple | list | dict))
        if id(thing) in self.reader.sources and not copied:
            if kind is Tracer:
                self._depend_on_layout(thing)
            return self.reader.sources[id(thing)]
        if id(thing) in self._plain and not copied:
            return self._plain[id(thing)]
        if id(thing) not in self._built:
            self._built[id(thing)] = thing, ""
            expression = self._made(thing)
            named = kind is Tracer and not thing.scalar and not expression.startswith("out[")
            if issubclass(kind, objects.Proxy | list | dict | set | collections.deque) or named:
                expression = self._named(expression)
            self._built[id(thing)] = thing, expression
        if not self._built[id(thing)][1]:
            raise UnsupportedError(
                f"The traced function gives a {objects.class_of(thing).__name__} that contains itself."
            )
        return self._built[id(thing)][1]

    @property
    def _copies(self) -> bool:
        return self._every_result and self._is_returning

    def _depend_on_layout(self, x: Tracer) -> None:
        """Whether `x` is a view of an argument or a copy may have been decided by that argument's strides."""
        if x.storage.regrouped and (x.storage.origin or x.storage).is_callers:
            self.reader.trace.layout_matters = True

    def _view(self, x: Tracer) -> str:
        """The views between it and its base are not kept, and a chain of them may be long."""
        x.read()  # It may have escaped.
        steps: list[RealStep] = []
        while x.parent is not None and x.map is not None and not self._is_named(x):
            steps[:0], x = x.map.real_steps(), x.parent
        base = self._plain.get(id(x)) or self._expression(x)
        if x.parent is None and x.storage.is_callers and id(x) not in self._plain:  # It has been given another shape.
            base = next(read.source for read in self.reader.arrays if read.tracer.storage is x.storage)
        for function, *arguments in steps:
            listed = "".join(f", {self._expression(argument)}" for argument in arguments)
            base = self._named(f"{self.pin(function)}({base}{listed})")
        return base

    def _is_named(self, x: Tracer) -> bool:
        return id(x) in self._plain and type(x.map) is StridedMap

    def _items(self, container: Any) -> str:
        container = container.original if issubclass(type(container), Buffered) else container
        first = container[0] if type(container) is list and len(container) == 1 else None
        if issubclass(type(first), Buffered) and first.original is container:  # type: ignore[union-attr]
            head, make, parts = first.parts()  # type: ignore[union-attr]
            return f"({self._items(head)} + {self.pin(make)}(*{self._items(parts)}))"
        if isinstance(container, dict):
            pairs = (f"{self._expression(key)}: {self._expression(x)}" for key, x in container.items())
            return f"{{{', '.join(pairs)}}}"
        return f"[{', '.join(self._expression(item) for item in container)}]"

    def _made(self, thing: Any) -> str:
        kind = type(thing)
        if kind is Tracer and not thing.scalar:
            self._depend_on_layout(thing)
            storage = thing.storage
            is_view = storage.is_callers or storage in self._joined or not self._is_returning
            if thing.parent is not None and is_view and not self._copies:
                return self._view(thing)
            (self._given if thing.parent is None else self._copied).add(storage)
        if kind is Selection:
            return self._expression(located(thing.as_tracer)())  # As an operation, it leaves our values valid.
        if kind is SizedRange:
            return f"range(*{self._items(thing.bounds)})"
        if kind is Integers:
            return f"{self._expression(thing.as_tracer())}.tolist()"
        if kind is types.FunctionType and type(thing.__globals__) is Globals:
            return self._function(thing)
        if kind is types.MethodType:
            return f"{self.pin(kind)}({self._expression(thing.__func__)}, {self._expression(thing.__self__)})"
        if kind is types.BuiltinMethodType and isinstance(thing.__self__, list | dict | set | collections.deque):
            return objects.attribute_of(self._expression(thing.__self__), thing.__name__)
        if kind is Tracer and (order := self._order_of(thing)):
            self.reader.trace.layout_matters = True
            back = tuple(map(order.index, range(thing.ndim)))
            return f"{self.new_output(layout.transpose(thing.read(), order))}.transpose({back})"
        if kind in (Tracer, Column) or (kind is np.ndarray and thing.dtype.kind in "biufc"):
            output = self._output(as_value(thing))
            if kind is Tracer and thing.scalar:
                return f"{output}.item()" if thing.weak else output
            output += "[...]" * (not thing.ndim)  # The graph gives a scalar for an array of rank 0.
            return self._or_alias(thing, output) if kind is Tracer and not self._copies else output
        if kind in (Series, TracedPolynomial) or issubclass(kind, Remade):
            make, parts = thing.recipe()
            return f"{self.pin(make)}(*{self._items(parts)})"
        if kind in (list, dict):
            return self._items(thing)
        if kind is tuple and _is_constant(thing):
            return self.pin(thing)
        if kind is tuple:
            return f"({''.join(f'{self._expression(item)}, ' for item in thing)})"
        if isinstance(thing, tuple):
            return f"tuple.__new__({self.pin(objects.class_of(thing))}, {self._items(thing)})"
        if kind in (slice, functools.partial):
            return self._rebuilt(thing)
        if kind is Frozen:
            arguments = f"*{self._items(thing.given)}, **{self._items(thing.named)}"
            return f"{self.pin(thing.family.__wrapped__)}({arguments})"
        if kind is bytearray:
            return f"bytearray({self.pin(bytes(thing))})"
        if kind is str and "Traced<" in thing:
            problem = f"The traced function gives the text {thing!r}, made from a value that it does not have yet."
            raise UnsupportedError(problem, advice="Return the value, and format it outside.")
        if isinstance(thing, list | dict | set | collections.deque):
            empty = copy.copy(thing)
            empty.clear()
            return f"{self.pin(objects.refill)}({self.pin(copy.copy)}({self.pin(empty)}), {self._items(thing)})"
        if issubclass(kind, objects.Proxy):
            cls = self.pin(objects.class_of(thing))
            return f"{self.pin(objects.instance_of)}({cls}, {self._items(vars(thing))})"
        if kind in pytrees.CUSTOM_NODES:
            flatten, unflatten = pytrees.CUSTOM_NODES[kind]
            children, aux = flatten(thing)[:2]
            return f"{self.pin(unflatten)}({self.pin(aux)}, {self._items(list(children))})"
        if objects.can_proxy(kind):
            attributes = {name: getattr(thing, name) for name in objects.attribute_names(thing)}
            return f"{self.pin(objects.instance_of)}({self.pin(kind)}, {self._items(attributes)})"
        if hasattr(kind, "__next__"):
            raise UnsupportedError("The traced function returns an iterator.", advice="Return a list of its items.")
        if isinstance(thing, np.ndarray) and not self.reader.is_from_outside(thing):
            return f"{self.pin(thing.copy())}.copy()"
        return self.pin(thing)

    def _order_of(self, x: Tracer) -> tuple[int, ...] | None:
        is_free = x.permuted and self._is_returning and not (self._every_result or self.reader.script.in_stages)
        if not is_free or x.storage.links:
            return None
        return order_of(x.read(), {read.value: read.tracer.storage.strides for read in self.reader.arrays})

    def _or_alias(self, x: Tracer, own: str) -> str:
        """For an array that in some runs is another one that Python has, or a view of that."""
        links = x.storage.links if x.parent is None else None
        if links is None:
            return own
        made = {y.storage: name for y, name in self._built.values() if type(y) is Tracer and y.parent is None and name}
        made |= {read.tracer.storage: read.source for read in self.reader.arrays}
        others: list[Any] = [*((twin, (), flag) for twin, flag in links.twins), *(home[:3] for home in links.homes)]
        for storage, maps, flag in others:
            if other := made.get(storage):
                for function, *arguments in (step for index_map in maps for step in index_map.real_steps()):
                    other = f"{self.pin(function)}({other}, *{self._items(arguments)})"
                own = f"({other} if {self._expression(flag)} else {own})"
        return own

    def _function(self, function: Any) -> str:
        """One of the user's, with its real globals. Its cells are filled afterwards, since it may be in one of them."""
        copier = self.reader.functions
        if real := next((real for real, copy in copier.copies.items() if copy is function), None):
            return self.pin(real)
        outer = {id(copy): real for real, copy in copier.cells.values()}
        cells = function.__closure__ or ()
        new = [cell for cell in cells if id(cell) not in outer and id(cell) not in self._built]
        for cell in new:
            self._built[id(cell)] = cell, self._named(f"{self.pin(types.CellType)}()")
        closure = "".join(f"{self.pin(outer[id(x)]) if id(x) in outer else self._built[id(x)][1]}, " for x in cells)
        parts = self.pin(rewriting.original(function.__code__)), self.pin(function.__globals__.real)
        name = self._named(f"{self.pin(types.FunctionType)}({', '.join(parts)}, None, None, ({closure}))")
        self._built[id(function)] = function, name
        for slot in ("__defaults__", "__kwdefaults__", "__dict__"):
            if held := getattr(function, slot):
                self.lines.append(f"{name}.{slot} = {self._expression(held)}")
        for cell in new:
            if (held := held_by(cell)) is not EMPTY:
                self.lines.append(f"{self._built[id(cell)][1]}.cell_contents = {self._expression(held)}")
        return name

    def _rebuilt(self, thing: Any) -> str:
        if type(thing) is slice:
            return f"slice(*{self._items([thing.start, thing.stop, thing.step])})"
        arguments = f"*{self._items([thing.func, *thing.args])}, **{self._items(thing.keywords)}"
        return f"{self.pin(functools.partial)}({arguments})"


class Epilogue(Maker):
    """The lines that end a call: they write back, and return `result`."""

    def __init__(
        self, reader: Reader, result: Any, saved: Saved, every_result: bool, joined: Container[Storage] = ()
    ) -> None:
        super().__init__(reader, saved, every_result, joined)
        self._is_returning = True
        returned = self._expression(result)
        self._is_returning, self.result_count = False, len(self.outputs)
        self.store_arrays()
        self.write_back()
        self.lines.append(f"return {returned}")

    @staticmethod
    def of(reader: Reader, result: Any, every_result: bool, saved: Saved = lambda _: None) -> Epilogue:
        """One in which a view stays joined to its base if the caller gets both."""
        first = Epilogue(reader, result, saved, every_result)
        both = first._copied & first._given
        return Epilogue(reader, result, saved, False, both) if both and not every_result else first


def _forget(instance: Any, name: str) -> None:
    with contextlib.suppress(AttributeError):  # An earlier stage has deleted it.
        object.__delattr__(instance, name)


def _is_constant(thing: Any) -> bool:
    """Whether it is a shape or a key with nothing traced in it."""
    if type(thing) is slice:
        return _is_constant((thing.start, thing.stop, thing.step))
    return (
        all(map(_is_constant, thing)) if type(thing) is tuple else type(thing) is int or thing is None or thing is ...
    )
