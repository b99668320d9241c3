"""Finds one form for what several ways through the code have left in the same places, and builds such things."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.literals import uniform_value, unset
from cinn.prim.symbolic.sizes import Size, by_formula
from cinn.tracer.capture import objects
from cinn.tracer.capture.functions import EMPTY, Globals
from cinn.tracer.core.interfaces import Buffered, Deferred, is_opaque
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.scalars import DEFAULT_DTYPES, identical
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.late_text import LateText
from cinn.tracer.dispatch.python_numbers import is_modest
from cinn.tracer.dispatch.slices import RunTimeSlice, leading_rows
from cinn.tracer.flow import numbers
from cinn.tracer.flow.either import UNSET, Either
from cinn.tracer.flow.regions import ABSENT, Mismatch, Region

FLAG = ArrayType((), dtypes.bool_)
_CONSTANTS = (type(None), str, bytes, range, np.dtype, enum.Enum, type, types.ModuleType, types.BuiltinFunctionType)


@dataclasses.dataclass(frozen=True, eq=False)
class Unchanged:
    """A thing from before the statement, or a constant."""

    thing: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unchanged) and _is_same(self.thing, other.thing)

    __hash__ = None  # type: ignore[assignment]


class NumberForm(NamedTuple):
    leaf: int
    kind: numbers.Kind
    is_modest: bool
    python_leaf: int | None  # if it is a Python number in some runs only


class ArrayForm(NamedTuple):
    number: int  # among the merged arrays
    leaf: int
    type: ArrayType
    traits: tuple[Any, ...]


class ContainerForm(NamedTuple):
    number: int  # among the merged containers
    cls: type
    keys: tuple[Any, ...] | None
    items: tuple[Any, ...]


class OptionsForm(NamedTuple):
    each: tuple[tuple[int, Any], ...]  # the leaf of a flag, and a form


def _is_same(a: Any, b: Any) -> bool:
    is_value = type(a) in (*DEFAULT_DTYPES, str, bytes, range) or issubclass(type(a), np.generic)
    return a is b or (is_value and identical(a, b)) or (type(a) is type(b) is Size and a.text == b.text)


class Merge:
    """Has a side for each way. The arrays and numbers that differ between the sides are its `leaves`."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.forms: list[Any] = []
        self.types: list[ArrayType] = []
        self._leaves: list[tuple[Callable[[Any], Value], Sequence[Any]]] = []
        self.arrays: list[Sequence[Any]] = []  # each has a tracer, or ABSENT, for each side
        self.containers: list[Sequence[Any]] = []
        self._known: dict[tuple[int, ...], Any] = {}
        self._is_forced = False

    def add(self, things: Sequence[Any], about: str, is_forced: bool = False) -> None:
        """With `is_forced`, arrays and numbers become leaves even if every side has the same."""
        self._is_forced = is_forced
        try:
            self.forms.append(self._form([UNSET if x is EMPTY else x for x in things]))
        except Mismatch as mismatch:
            raise Mismatch(f"Depending on the run, {about} {mismatch}.") from None

    def _leaf(self, type_: ArrayType, read: Callable[[Any], Value], things: Sequence[Any]) -> int:
        self.types.append(type_)
        self._leaves.append((read, things))
        return len(self.types) - 1

    def values(self, side: int) -> list[Value]:
        """The leaves of one side, whose run must be resumed."""
        pairs = zip(self.types, self._leaves)
        return [unset(type_) if things[side] is ABSENT else read(things[side]) for type_, (read, things) in pairs]

    def is_absent(self, leaf: int, side: int) -> bool:
        return self._leaves[leaf][1][side] is ABSENT

    def _form(self, things: Sequence[Any]) -> Any:
        given = [x for x in things if x is not ABSENT]
        if not given:
            return Unchanged(ABSENT)
        first = given[0]
        is_data = numbers.is_scalar(first) or type(first) in (Tracer, tuple, Either)
        if all(_is_same(first, x) for x in given) and not (self._is_forced and is_data) and self._lasts(first):
            return Unchanged(first)
        key = tuple(map(id, things))
        if key not in self._known:
            self._known[key] = None
            self._known[key] = self._new_form(things), things
        if self._known[key] is None:
            raise Mismatch("holds something that contains itself")
        return self._known[key][0]

    def _lasts(self, x: Any) -> bool:
        kind = type(x)
        if kind is Tracer:
            return self.region.is_outer(x)
        if kind in (tuple, slice):
            return all(map(self._lasts, x if kind is tuple else (x.start, x.stop, x.step)))
        if x is UNSET or x is ... or kind in DEFAULT_DTYPES or issubclass(kind, (*_CONSTANTS, np.generic, Size)):
            return True
        if (
            self.region.is_outer(x)
            or is_opaque(x)
            or any(x is copy for copy in self.region.reader.functions.copies.values())
        ):
            return True
        is_ours = kind.__module__.startswith("cinn.") and callable(x) and not issubclass(kind, objects.Proxy | Deferred)
        return is_ours or (kind is types.FunctionType and type(x.__globals__) is not Globals and not x.__closure__)

    def _new_form(self, things: Sequence[Any]) -> Any:
        sides = [[] if x is ABSENT else list(x.options) if type(x) is Either else [(True, x)] for x in things]
        scalars = [x for side in sides for _, x in side if numbers.is_scalar(x)]
        kinds = dict(zip(map(id, scalars), numbers.shared_kinds(scalars, self.region.trace.flow.seeds_used)))
        groups: dict[Any, dict[int, tuple[Any, Any]]] = {}
        for number, side in enumerate(sides):
            classes = [kinds.get(id(x)) or _class_of(x) for _, x in side]
            if len(set(classes)) < len(side):
                classes = [numbers.kind_of(x) if id(x) in kinds else _class_of(x) for _, x in side]
            for class_, option in zip(classes, side):
                groups.setdefault(class_, {})[number] = option
        if len(groups) == 1:
            return self._plain_form(next(iter(groups)), things)
        if "other" in groups and set(groups) - {"other", "None", "unset"}:
            raise Mismatch("holds things of different types")
        each = []
        for class_ in sorted(groups, key=repr):
            pairs = [groups[class_].get(n, (False if side else ABSENT, ABSENT)) for n, side in enumerate(sides)]
            flags, members = zip(*pairs)
            form = self._plain_form(class_, members) if isinstance(class_, numbers.Kind) else self._form(members)
            each.append((self._leaf(FLAG, as_value, flags), form))
        return OptionsForm(tuple(each))

    def _plain_form(self, class_: Any, things: Sequence[Any]) -> Any:
        given = [x for x in things if x is not ABSENT]
        if isinstance(class_, numbers.Kind):
            return self._number(class_, things, given)
        return self._array(things, given) if class_ == "array" else self._container(things, given)

    def _number(self, kind: numbers.Kind, things: Sequence[Any], given: list[Any]) -> NumberForm:
        leaf, python_leaf = self._leaf(ArrayType((), kind.dtype), partial(as_value, dtype=kind.dtype), things), None
        if not kind.is_weak and kind.dtype != dtypes.bool_ and any(numbers.python_flag(x) is not False for x in given):
            python_leaf = self._leaf(FLAG, lambda x: as_value(numbers.python_flag(x)), things)
        modest = kind == (dtypes.int64, True) and all(map(is_modest, given))
        return NumberForm(leaf, kind, modest, python_leaf)

    @by_formula
    def _array(self, things: Sequence[Any], given: list[Tracer]) -> ArrayForm:
        types_ = list(dict.fromkeys(ArrayType(x.shape, x.dtype) for x in given))
        if len(types_) > 1:
            raise Mismatch(f"holds {types_[0]} or {types_[1]}")
        self.arrays.append(things)
        permuted = given[0].ndim > 1 and not all(map(_is_dense, given))
        traits = permuted, any(x.readonly for x in given), any(x.immutable for x in given), bool(_veto(given))
        return ArrayForm(len(self.arrays) - 1, self._leaf(types_[0], Tracer.read, things), types_[0], traits)

    def _container(self, things: Sequence[Any], given: list[Any]) -> ContainerForm:
        parts = [None if x is ABSENT else _parts(x) for x in things]
        outlines = [(cls, keys, len(items)) for cls, keys, items in filter(None, parts)]
        if any(outline != outlines[0] for outline in outlines):
            raise Mismatch("holds containers of different types, keys or lengths")
        number, (cls, keys, count) = len(self.containers), outlines[0]
        self.containers.append(given)
        was_forced = self._is_forced
        self._is_forced |= cls is RunTimeSlice  # Its length has only now become a tracer, which so seems an outer one.
        items = [self._form([ABSENT if each is None else each[2][n] for each in parts]) for n in range(count)]
        self._is_forced = was_forced
        return ContainerForm(number, cls, keys, tuple(items))


def _is_dense(x: Tracer) -> bool:
    if x.parent is None and x.storage.strides is None:
        return not x.permuted
    layout = x.layout_flags()
    return layout is not None and layout.c_contiguous


def _veto(arrays: Sequence[Any]) -> Any:
    return next((x.storage.veto for x in arrays if x is not ABSENT and x.storage.veto), None)


def _class_of(x: Any) -> str:
    return "None" if x is None else "unset" if x is UNSET else "array" if type(x) is Tracer else "other"


def _parts(x: Any) -> tuple[type, tuple[Any, ...] | None, list[Any]]:
    kind = type(x)
    if issubclass(kind, objects.Proxy):
        return objects.class_of(x), tuple(vars(x)), list(vars(x).values())
    if kind is RunTimeSlice and x.if_empty is not None:
        return kind, (x.if_empty,), [x.source.content, x.shape[0]]
    if kind is dict:
        return kind, tuple(x), list(x.values())
    is_buffered = kind is list and len(x) == 1 and issubclass(type(x[0]), Buffered)
    if (kind is list and not is_buffered) or (issubclass(kind, tuple) and objects.is_plain_tuple(x, kind)):
        return kind, None, list(x)
    name = "text" if kind in (str, LateText) else "list" if issubclass(kind, Buffered) else f"`{kind.__name__}`"
    raise Mismatch(f"holds one {name} or another")


class Built:
    """The `things` of a merge's forms, with these `values` as their leaves."""

    def __init__(self, merge: Merge, values: Sequence[Value], has_seeds: bool = False) -> None:
        self._merge, self._values, self._has_seeds = merge, values, has_seeds
        self.arrays: dict[int, Tracer] = {}
        self.containers: dict[int, Any] = {}
        self.things = list(map(self._thing, merge.forms))

    def _thing(self, form: Any) -> Any:
        if isinstance(form, Unchanged):
            return form.thing
        if isinstance(form, NumberForm):
            return self._number(form)
        if isinstance(form, OptionsForm):
            possible = [(self._values[leaf], x) for leaf, x in form.each if uniform_value(self._values[leaf]) != 0]
            options = [(numbers.traced(flag, True), self._thing(x)) for flag, x in possible]
            return Either(options) if len(options) > 1 else options[0][1] if options else ABSENT
        made: dict[int, Any] = self.arrays if isinstance(form, ArrayForm) else self.containers
        if form.number not in made:
            made[form.number] = self._array(form) if isinstance(form, ArrayForm) else self._container(form)
        return made[form.number]

    def _number(self, form: NumberForm) -> Tracer:
        x = numbers.traced(self._values[form.leaf], form.kind.is_weak, form.is_modest)
        if form.python_leaf is not None and uniform_value(flag := self._values[form.python_leaf]) != 0:
            x.storage.python_wins = flag
        first = self._merge._leaves[form.leaf][1][0]
        if self._has_seeds and x.weak:
            x.weak.seed = numbers.constant_of(first)
        return x

    def _array(self, form: ArrayForm) -> Tracer:
        x, sides = Tracer(self._values[form.leaf]), self._merge.arrays[form.number]
        x.permuted, is_readonly, x.immutable, _ = form.traits
        x.storage.veto = _veto(sides)
        if is_readonly:
            x.storage.veto = self._merge.region.regret("It gives an array that may be read-only, and is written to.")
        x.storage.maybe_shared = tuple(
            twin for side in sides if side is not ABSENT for twin in side.storage.maybe_shared
        )
        return x

    def _container(self, form: ContainerForm) -> Any:
        items = list(map(self._thing, form.items))
        if form.cls is RunTimeSlice and form.keys:
            return leading_rows(items[0].read(), items[1], form.keys[0])
        if form.cls in (list, dict):
            return items if form.keys is None else dict(zip(form.keys, items))
        if form.keys is None:
            return tuple.__new__(form.cls, items)
        return objects.local_proxy(self._merge.region.reader, form.cls, dict(zip(form.keys, items)))

    def parted(self) -> Callable[[], bool] | None:
        """A new container may stand for one from before. This tells whether either has changed since."""
        region, watched = self._merge.region, []
        for number, made in self.containers.items():
            older = [x for x in self._merge.containers[number] if not isinstance(x, tuple) and region.is_outer(x)]
            watched += [(x, _parts(x)) for x in (*older, made) if older]

        def has_changed() -> bool:
            pairs = ((before, _parts(x) if _is_whole(x) else None) for x, before in watched)
            return any(b is None or a[:2] != b[:2] or list(map(id, a[2])) != list(map(id, b[2])) for a, b in pairs)

        return has_changed if watched else None


def _is_whole(x: Any) -> bool:
    return not is_opaque(x) and not (type(x) is list and len(x) == 1 and issubclass(type(x[0]), Buffered))
