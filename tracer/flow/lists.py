"""Lists that grow, shrink or are indexed in a compiled loop. Their items move to arrays, and their length is traced."""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinMethodType, CellType
from typing import Any, NamedTuple, NoReturn

from cinn.prim.base import dtypes
from cinn.prim.base.errors import IndexingError
from cinn.prim.core.ir import ArrayType, Value, current_location
from cinn.prim.ops import layout
from cinn.prim.ops.checks import CHECK, require
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import cast, select
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.literals import unset
from cinn.prim.symbolic.sizes import is_symbolic
from cinn.tracer.capture import objects
from cinn.tracer.capture.functions import Globals, held_by
from cinn.tracer.capture.journal import Holder
from cinn.tracer.capture.logs import Log
from cinn.tracer.core.bailing import ListOverflow, WithDetails
from cinn.tracer.core.frames import active_frame, concrete, is_known
from cinn.tracer.core.interfaces import Buffered, Deferred, Interceptor, StandIn, as_indices, is_opaque
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.tracer import Storage, Tracer
from cinn.tracer.dispatch.entries import TABLE
from cinn.tracer.dispatch.slices import RunTimeSlice, leading_rows
from cinn.tracer.flow import numbers
from cinn.tracer.flow.regions import Mismatch, NeedsBuffer, Region

_MOST_BYTES = 1 << 26  # of the first buffers. A list that needs more is traced again.
_FEW_ITEMS = 64
_REFUSED = ["delitem", "add", "radd", "mul", "rmul", "imul", "eq", "ne", "lt", "le", "gt", "ge", "copy", "deepcopy"]
_REFUSED += ["repr", "getattr", "contains"]


class ItemType(NamedTuple):
    """The type of an item, or of one part of items that are tuples."""

    type: ArrayType
    is_weak: bool
    is_scalar: bool


def _form(items: Sequence[Any]) -> Any:
    """A ItemType, or a tuple of forms."""
    if all(type(x) is tuple and len(x) == len(items[0]) for x in items):
        return [_form(column) for column in zip(*items)]
    if all(map(numbers.is_scalar, items)):
        kinds, own = set(numbers.shared_kinds(items, [])), set(map(numbers.kind_of, items))
        if len(kinds) == 1 and (len(own) == 1 or next(iter(kinds)).dtype.itemsize >= 8):
            return ItemType(ArrayType((), next(iter(kinds)).dtype), next(iter(kinds)).is_weak, True)
    are_arrays = all(type(x) is Tracer and not x.scalar and not is_symbolic(*x.shape) for x in items)
    if are_arrays and len(types := {ArrayType(x.shape, x.dtype) for x in items}) == 1:
        return ItemType(types.pop(), False, False)
    raise Mismatch("It changes a list whose items are not all numbers, or arrays, of one type.")


def _flat(form: Any, item: Any = None) -> list[tuple[ItemType, Any]]:
    if isinstance(form, ItemType):
        return [(form, item)]
    return [pair for n, part in enumerate(form) for pair in _flat(part, item and item[n])]


def _item(form: Any, parts: Iterator[Any]) -> Any:
    return next(parts) if isinstance(form, ItemType) else tuple(_item(part, parts) for part in form)


def _real_items(form: Any, first: int, count: int, *buffers: Any) -> list[Any]:
    def items(column: ItemType, rows: Any) -> list[Any]:
        return list(rows.tolist() if column.is_weak else rows if column.is_scalar else (x.copy() for x in rows))

    columns = [items(column, rows[first:count]) for (column, _), rows in zip(_flat(form), buffers)]
    return columns[0] if isinstance(form, ItemType) else [_item(form, iter(parts)) for parts in zip(*columns)]


class GrownList(Buffered, Deferred, Interceptor, StandIn):
    """Takes the place of `original` wherever the function holds that."""

    stands_for_node = True

    def __init__(self, need: NeedsBuffer, region: Region) -> None:
        self.original, self.head, self.form = need.real, list(need.real), _form([*need.real, *need.items])
        self.is_only_appended_to, self.most = True, len(self.head)  # `most` bounds the length, if that is known
        self._regret = region.regret("It fills a list that is then used as no compiled one can be.")
        self._veto = region.regret("It keeps an array in a list, and that array is then written to.")
        self._count = Tracer(full((), len(self.head), dtypes.int64))
        parts = [self._values(item) for item in self.head]
        self._buffers = [
            Tracer(layout.concatenate([layout.reshape(x[n], (1, *column.type.shape)) for x in parts], 0))
            if parts
            else Tracer(unset(ArrayType((0, *column.type.shape), column.type.dtype)))
            for n, (column, _) in enumerate(_flat(self.form))
        ]
        self.reserve(len(self.head) + max(need.count, 1))
        active_frame().trace.flow.stand_ins.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    @property
    def is_open(self) -> bool:
        return self._count.storage.frame.open and bool(self.original) and self.original[0] is self

    @property
    def storages(self) -> list[Storage]:
        return [x.storage for x in (self._count, *self._buffers)]

    @property
    def rows(self) -> int:
        return int(self._buffers[0].shape[0])

    def reserve(self, rows: int) -> bool:
        """Makes room for so many items, within reason, and says whether the buffers have grown."""
        trace, width = active_frame().trace, sum(x.size * x.dtype.itemsize for x in self._columns())
        least = trace.outside.decide(lambda: trace.history.list_rows if trace.history else 0)
        rows = max(min(rows, _MOST_BYTES // max(width, 1)), least, 1)
        if rows <= self.rows:
            return False
        for number, old in enumerate(x.read() for x in self._buffers):
            new = unset(ArrayType((rows, *old.shape[1:]), old.dtype))
            self._buffers[number] = Tracer(layout.update_slice(new, old, (0,) * old.ndim, (1,) * old.ndim))
        return True

    def _columns(self) -> list[Value]:
        return [Value(column.type) for column, _ in _flat(self.form)]

    def _values(self, item: Any) -> list[Value]:
        item = item.as_tracer() if type(item) is RunTimeSlice else item
        sample = _item(self.form, (self._part(column, Value(column.type)) for column, _ in _flat(self.form)))
        try:
            fits = _form([sample, item]) == self.form
        except Mismatch:
            fits = False
        if not fits:
            self._refuse()
        for column, x in _flat(self.form, item):
            if not column.is_scalar:
                x.storage.veto = self._forbid
        return [as_value(x, column.type.dtype) for column, x in _flat(self.form, item)]

    def _forbid(self) -> None:
        if self.original and self.original[0] is self:
            self._veto()

    def _part(self, column: ItemType, value: Value) -> Tracer:
        if column.is_scalar:
            return numbers.traced(value, column.is_weak)
        x = Tracer(value)
        x.storage.veto = self._forbid
        return x

    def _put(self, index: Value, item: Any) -> None:
        for buffer, value in zip(self._buffers, self._values(item)):
            buffer.storage.store(scatter(buffer.read(), value, [index], [0]))

    def _get(self, index: Value) -> Any:
        pairs = zip(_flat(self.form), self._buffers)
        return _item(self.form, (self._part(column, gather(x.read(), [index], [0])) for (column, _), x in pairs))

    def _position(self, key: Any, problem: str = "A list index is out of range.") -> Value:
        index, count = as_value(as_indices(key)), self._count.read()
        if index.shape or index.dtype not in dtypes.BITS:
            self._refuse()
        index = cast(index, dtypes.int64)
        require((index >= -count) & (index < count), problem, IndexingError)
        return select(index < 0, index + count, index)

    @located
    def append(self, item: Any) -> None:
        if is_opaque(self):  # Python took over the call after this method was looked up.
            return self.append(item)
        region = active_frame().region
        if region:
            region.running.appended[self] += 1
        else:
            self.most += 1
            self.reserve(2 * self.most if self.most > self.rows else 0)
        count = self._count.read()
        overflow = WithDetails(
            ListOverflow, "A list is too long.", current_location.get(), details=(("rows", self.rows),)
        )
        CHECK.bind(cast(count >= self.rows, dtypes.uint64), complaint=overflow)
        self._put(count, item)
        self._count.storage.store(count + 1)

    def extend(self, items: Any) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: Any) -> GrownList:
        self.extend(items)
        return self

    @located
    def pop(self, index: Any = -1) -> Any:
        if type(index) is not int or index != -1:
            self._refuse()
        item, self.is_only_appended_to = self._get(self._position(-1, "An empty list has nothing to pop.")), False
        self._count.storage.store(self._count.read() - 1)
        return item

    def clear(self) -> None:
        self.is_only_appended_to = False
        self._count.storage.store(full((), 0, dtypes.int64))

    def length(self) -> Any:
        count = self._count.read()
        return int(concrete(count, "")) if is_known(count, guard=False) else numbers.traced(count, True, True)

    def __len__(self) -> int:
        return operator.index(self.length())

    @located
    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice:
            return [self[n] for n in range(len(self))[key]]
        return self._get(self._position(key))

    @located
    def __setitem__(self, key: Any, item: Any) -> None:
        if type(key) is slice:
            self._refuse()
        self.is_only_appended_to = False
        self._put(self._position(key), item)

    def __iter__(self) -> Iterator[Any]:
        number = 0
        while number < self.length():
            yield self[number]
            number += 1

    def _stacked(self, form: Any, buffers: Iterator[Tracer]) -> Any:
        if isinstance(form, ItemType):
            return next(buffers)
        return TABLE["stack"]([self._stacked(part, buffers) for part in form], axis=1)

    def as_array(self) -> Any:
        """`np.array` of it, which for no items is a vector of float64."""
        rows, count = self._stacked(self.form, iter(self._buffers)), self.length()
        if type(count) is int:
            return Tracer(rows[:count].read()) if count else TABLE["zeros"](0)
        return leading_rows(rows.read(), count, dtypes.float64)

    def as_tracer(self) -> Any:
        array = self.as_array()
        return array if type(array) is Tracer else array.as_tracer()

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args[0] is not self or function.name not in ("array", "asarray", "stack", "sum", "mean", "max", "min"):
            return NotImplemented
        if function.name not in ("array", "asarray", "stack"):
            return function(self.as_array(), *args[1:], **kwargs)
        if len(args) == 1 and not kwargs and (function.name != "stack" or type(self.length()) is int):
            return self.as_array()
        dtype = kwargs.get("dtype", args[-1])
        if function.name == "stack" or len(args) + len(kwargs) != 2 or dtype is self:
            return NotImplemented
        rows, count = self._stacked(self.form, iter(self._buffers)).astype(dtype), self.length()
        return NotImplemented if type(count) is int else leading_rows(rows.read(), count, rows.dtype)

    def parts(self) -> tuple[list[Any], Callable[..., list[Any]], Sequence[Any]]:
        head = self.head if self.is_only_appended_to else []
        arrays = [Tracer(x.read()) for x in self._buffers]
        return (
            head,
            functools.partial(_real_items, self.form),
            [len(head), numbers.traced(self._count.read(), True), *arrays],
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self._regret()
        raise AssertionError

    snapshot = _refuse

    def take_over(self, region: Region) -> None:
        _replace(self.original, self, region)
        self.original[:] = [self]

    def give_back(self, region: Region, items: list[Any] | None = None) -> None:
        self.original[:] = self.head if items is None else items
        _replace(self, self.original, region)

    def settle(self, region: Region) -> None:
        """After its loop, a few items whose number is known are better in a real list."""
        is_plain = self.is_only_appended_to and all(column.is_scalar for column, _ in _flat(self.form))
        if is_plain and type(count := self.length()) is int and count <= _FEW_ITEMS:
            self.give_back(region, [*self.head, *(self[n] for n in range(len(self.head), count))])


for _name in _REFUSED:
    setattr(GrownList, f"__{_name}__", GrownList._refuse)
GrownList.__hash__ = object.__hash__  # type: ignore[method-assign]


def _replace(old: Any, new: Any, region: Region) -> None:
    """In the variables of the user's running functions, and in all that those and the trace's inputs lead to."""
    frame: Any = sys._getframe()
    roots = [*region.roots, *(thing for thing, _ in region.reader.mutables)]
    while frame is not None:
        if type(frame.f_globals) is Globals:
            variables = frame.f_locals
            roots += variables.values()
            if names := [name for name, x in variables.items() if x is old]:
                variables.update(dict.fromkeys(names, new))
                if sys.version_info < (3, 13):
                    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        frame = frame.f_back
    for space in region.reader.functions.spaces.values():
        space.seen.update({name: new for name, x in space.seen.items() if x is old})
    for thing in region.journal.reachable(roots, True):
        kind = type(thing)
        if kind is Log and thing.added is old:
            thing.added = new
        elif kind is CellType and held_by(thing) is old:
            thing.cell_contents = new
        elif thing is not roots and thing is not new and issubclass(kind, list | dict | objects.Proxy):
            items = objects.held(thing) if issubclass(kind, objects.Proxy) else thing
            for key in [key for key, x in (items.items() if isinstance(items, dict) else enumerate(items)) if x is old]:
                Holder(thing, key).set(new)
        elif type(old) is list and _holds_for_good(thing, old):
            raise Mismatch("It changes a list that is held in a tuple, or through one of its methods.")


def _holds_for_good(thing: Any, items: list[Any]) -> bool:
    if issubclass(type(thing), tuple):
        return any(x is items for x in thing)
    return type(thing) is BuiltinMethodType and thing.__self__ is items


class Indexed:
    """A list or a tuple in a compiled loop or branch, where its index may be known only at run time."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def _is_open(self, key: Any) -> bool:
        return type(key) is Tracer and key.scalar and key.dtype in dtypes.BITS and not is_known(key.read())

    @located
    def __getitem__(self, key: Any) -> Any:
        items, key = self._items, as_indices(key)
        form = _form(items) if self._is_open(key) and are_numbers(items) else None
        if form is None:
            return items[key]
        index = key.astype(dtypes.int64)
        columns = zip(_flat(form), zip(*([x for _, x in _flat(form, item)] for item in items)))
        parts = (
            numbers.traced(Tracer(as_value(list(each), column.type.dtype))[index].read(), column.is_weak)
            for (column, _), each in columns
        )
        return _item(form, parts)

    def __setitem__(self, key: Any, item: Any) -> None:
        if type(self._items) is list and self._is_open(as_indices(key)) and are_numbers([item]):
            raise NeedsBuffer(self._items, [item], 0)
        self._items[key] = item


def are_numbers(items: Sequence[Any]) -> bool:
    return bool(items) and all(are_numbers(x) if type(x) is tuple else numbers.is_scalar(x) for x in items)
