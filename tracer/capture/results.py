"""Turns what a traced function returned, and what it changed, into graph outputs and lines of the script."""

from __future__ import annotations

import collections
import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cinn.prim.base.dlpack import is_writable
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.core.ir import Value
from cinn.prim.symbolic.sizes import Size, is_symbolic
from cinn.tracer.capture import objects
from cinn.tracer.capture.draws import Generator
from cinn.tracer.capture.libraries import Frozen
from cinn.tracer.capture.logs import Log
from cinn.tracer.capture.overlaps import overlaps_itself
from cinn.tracer.capture.reader import ArrayRead, Reader, contents
from cinn.tracer.core import pytrees
from cinn.tracer.core.operands import as_value, host_array, is_cupy_array, size_scalar
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.core.views import IndexMap, real_view
from cinn.tracer.dispatch.masks import Selection
from cinn.tracer.dispatch.sparse import is_sparse
from cinn.tracer.numpy.numerics.polynomials import TracedPolynomial
from cinn.tracer.numpy.numerics.series import Series


class Epilogue:
    """The lines that follow the compiled call, whose results they find in `out`."""

    def __init__(self, reader: Reader, result: Any) -> None:
        self.reader, self.pin = reader, reader.script.pin
        self.outputs: list[Value] = []
        self._built: dict[int, tuple[Any, str]] = {}
        self.lines: list[str] = []
        returned = self._expression(result, fresh=True)
        self.result_count = len(self.outputs)
        self.written = [read for read in reader.arrays if read.tracer.storage.written]
        self.changed: list[str] = []  # the names of containers and objects
        self.grown: set[str] = set()  # the descriptions of the lists that were appended to and not otherwise changed
        self.written.sort(key=lambda read: read.members is not None)
        for read in self.written:
            for array, source, tracer in read.members or [(read.array, read.source, read.tracer)]:
                if not tracer.readonly:
                    result = self._output(tracer.read())
                    fetched = reader.on_device and not is_cupy_array(array)
                    store = f"{source}[...] = {f'{self.pin(host_array)}({result})' if fetched else result}"
                    self.lines.append(f"if {result} is not {source}: {store}")  # CuPy would copy it there and back.
        self._write_back()
        self.lines.append(f"return {returned}")

    def _write_back(self) -> None:
        for read in self.reader.containers:
            now = contents(read.copy)
            if len(now) != len(read.items) or any(a is not b for a, b in zip(now, read.items)):
                self.changed.append(read.source)
                if type(read.real) is list and len(now) > len(read.items) and all(map(operator.is_, now, read.items)):
                    self.grown.add(read.about)
                self.lines.append(f"{self.pin(_refill)}({read.source}, {self._items(read.copy, False)})")
        for log in self.reader.logs:
            self.changed.append(log.source)
            self.lines.append(f"{log.source}.extend({self._items(log.added, False)})")
        for proxy in self.reader.proxies:
            source = objects.state_of(proxy).source
            changes = objects.changes(proxy)
            self.changed += [source] if source and changes else []
            for name, item in changes.items():
                if item is objects.ABSENT:
                    self.lines.append(f"object.__delattr__({source}, {name!r})")
                else:
                    self.lines.append(f"object.__setattr__({source}, {name!r}, {self._expression(item, False)})")
        for cell, item in self.reader.functions.assigned_cells():
            self.lines.append(f"{self.pin(cell)}.cell_contents = {self._expression(item, False)}")

    def _output(self, value: Value) -> str:
        self.outputs.append(value)
        return f"out[{len(self.outputs) - 1}]"

    def _expression(self, thing: Any, fresh: bool) -> str:
        """Code that makes `thing`. Unless it must be `fresh`, an array or container from outside is that very one."""
        kind = type(thing)
        if kind is Tracer and isinstance(thing.weak, PythonScalar):
            thing.read()
            return thing.weak.name
        if kind is Generator:
            return thing.source
        if kind is Log and fresh:
            len(thing)
        if kind is Size:
            return size_scalar(thing).name
        copied = kind is Tracer or isinstance(thing, tuple | list | dict)
        if id(thing) in self.reader.sources and not (fresh and copied):
            return self.reader.sources[id(thing)]
        if id(thing) not in self._built:
            self._built[id(thing)] = thing, ""
            expression = self._made(thing, fresh)
            named = kind in (list, dict) or (kind is Tracer and not thing.scalar and not expression.startswith("out["))
            if issubclass(kind, objects.Proxy) or (named and not fresh):
                self.lines.append(f"r{len(self.lines)} = {expression}")
                expression = f"r{len(self.lines) - 1}"
            self._built[id(thing)] = thing, expression
        if not self._built[id(thing)][1]:
            raise UnsupportedError(
                f"The traced function gives a {objects.class_of(thing).__name__} that contains itself."
            )
        return self._built[id(thing)][1]

    def _items(self, container: Any, fresh: bool) -> str:
        if isinstance(container, dict):
            pairs = (f"{self._expression(key, fresh)}: {self._expression(x, fresh)}" for key, x in container.items())
            return f"{{{', '.join(pairs)}}}"
        return f"[{', '.join(self._expression(item, fresh) for item in container)}]"

    def _made(self, thing: Any, fresh: bool) -> str:
        kind = type(thing)
        if kind is Tracer and not fresh and _is_plain_view(thing):  # A later write to it must reach its base.
            return f"{self.pin(functools.partial(real_view, thing.map))}({self._expression(thing.parent, False)})"
        if kind in (Tracer, Selection) or (kind is np.ndarray and thing.dtype.kind in "biufc"):
            output = self._output(as_value(thing))
            if kind is Tracer and thing.scalar:
                return f"{output}.item()" if thing.weak else output
            return output if thing.ndim else f"{output}[...]"  # The graph gives a scalar for an array of rank 0.
        if kind in (Series, TracedPolynomial):
            make, parts = thing.recipe()
            return f"{self.pin(make)}(*{self._items(parts, fresh)})"
        if kind in (list, dict):
            return self._items(thing, fresh)
        if kind is tuple:
            return f"({''.join(f'{self._expression(item, fresh)}, ' for item in thing)})"
        if isinstance(thing, tuple):
            return f"tuple.__new__({self.pin(objects.class_of(thing))}, {self._items(thing, fresh)})"
        if kind in (slice, functools.partial):
            return self._rebuilt(thing, fresh)
        if kind is Frozen:
            arguments = f"*{self._items(thing.given, fresh)}, **{self._items(thing.named, fresh)}"
            return f"{self.pin(thing.family.__wrapped__)}({arguments})"
        if kind is bytearray:
            return f"bytearray({self.pin(bytes(thing))})"
        if kind is str and "Traced<" in thing:
            problem = f"The traced function gives the text {thing!r}, made from a value that it does not have yet."
            raise UnsupportedError(problem, advice="Return the value, and format it outside.")
        if isinstance(thing, list | dict | set | collections.deque):
            empty = copy.copy(thing)
            empty.clear()
            return f"{self.pin(_refill)}({self.pin(copy.copy)}({self.pin(empty)}), {self._items(thing, fresh)})"
        if issubclass(kind, objects.Proxy):
            cls = self.pin(objects.class_of(thing))
            return f"{self.pin(objects.instance_of)}({cls}, {self._items(vars(thing), fresh)})"
        if kind in pytrees.CUSTOM_NODES:
            flatten, unflatten = pytrees.CUSTOM_NODES[kind]
            children, aux = flatten(thing)[:2]
            return f"{self.pin(unflatten)}({self.pin(aux)}, {self._items(list(children), fresh)})"
        if objects.can_proxy(kind):
            attributes = {name: getattr(thing, name) for name in objects.attribute_names(thing)}
            return f"{self.pin(objects.instance_of)}({self.pin(kind)}, {self._items(attributes, fresh)})"
        if hasattr(kind, "__next__"):
            raise UnsupportedError("The traced function returns an iterator.", advice="Return a list of its items.")
        if (isinstance(thing, np.ndarray) or is_sparse(thing)) and not self.reader.is_from_outside(thing):
            return f"{self.pin(thing.copy())}.copy()"
        return self.pin(thing)

    def _rebuilt(self, thing: Any, fresh: bool) -> str:
        if type(thing) is slice:
            return f"slice(*{self._items([thing.start, thing.stop, thing.step], fresh)})"
        arguments = f"*{self._items([thing.func, *thing.args], fresh)}, **{self._items(thing.keywords, fresh)}"
        return f"{self.pin(functools.partial)}({arguments})"


def _is_plain_view(x: Tracer) -> bool:
    """Whether it is made by slices, transposes and reshapes of fixed sizes."""
    index_map = x.map
    if type(index_map) is not IndexMap or not index_map.writable or not x.shape:
        return False
    return not is_symbolic(
        *index_map.source.shape, *(size for node in index_map.nodes for size in node.outputs[0].shape)
    )


def _refill(container: Any, items: Any) -> Any:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)
    return container


def _extent(array: Any) -> tuple[int, int]:
    if not is_cupy_array(array):
        return np.lib.array_utils.byte_bounds(array)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    start = array.data.ptr
    return start + sum(min(n, 0) for n in reaches), start + sum(max(n, 0) for n in reaches) + array.itemsize


def _overlap(a: Any, b: Any) -> bool:
    if is_cupy_array(a) or is_cupy_array(b):
        return bool(a.size and b.size)
    try:
        effort: Any = 10_000  # Some versions of NumPy's stubs allow only -1 and 0.
        return np.shares_memory(a, b, max_work=effort)
    except np.exceptions.TooHardError:
        return True


def _owns_memory(array: Any) -> bool:
    """A CuPy array that came through DLPack has no base either."""
    if type(array) is not np.ndarray and is_cupy_array(array) and type(array.data.mem).__name__ != "PooledMemory":
        return False
    return array.base is None


def overlapping(arrays: Sequence[Any], written: int) -> tuple[int, int] | None:
    """The positions of two arrays that share memory, one of which is among the first `written`."""
    if len(set(map(id, arrays))) == len(arrays) and all(map(_owns_memory, arrays)):
        return None
    reaching: list[tuple[int, int]] = []  # the end and the position of each array that reaches the present address
    for (start, end), number in sorted((_extent(x), number) for number, x in enumerate(arrays)):
        reaching = [pair for pair in reaching if pair[0] > start]
        for _, other in reaching:
            if min(number, other) < written and _overlap(arrays[number], arrays[other]):
                return min(number, other), max(number, other)
        reaching.append((end, number))
    return None


def can_write(arrays: Sequence[Any], written: int) -> bool:
    for x in arrays[:written]:
        if not is_writable(x) or (not x.flags.c_contiguous and overlaps_itself(x)):
            return False
    return not overlapping(arrays, written)


def written_first(reads: Sequence[ArrayRead]) -> list[ArrayRead]:
    """The arrays that have memory that a write could reach, with those that are written to in front."""
    return sorted((read for read in reads if not read.tracer.scalar), key=lambda read: not read.tracer.storage.written)
