"""The Python state that a trace has read: containers, attributes, closure variables and globals.

A call-out that changes any of it leaves the trace with a stale copy, so the script compares it before and after. A
later trace of the same call must find it as it first was, so the script also keeps that.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cinn.tracer.capture import objects
from cinn.tracer.capture.functions import EMPTY, held_by
from cinn.tracer.capture.reader import Reader
from cinn.tracer.core.script import Script

_GAP = object()


class Slot(NamedTuple):
    """Something that can change. Both expressions are the script's."""

    thing: str
    items: str  # what it holds, as items of a tuple
    put: Callable[[Any, Sequence[Any]], Any]  # makes it hold such items


class Snapshot(NamedTuple):
    slots: list[Slot]
    variable: str  # has what they held


def slots_of(reader: Reader) -> list[Slot]:
    pin = reader.script.pin
    slots = [slot(reader.script, read.source, read.real) for read in reader.containers]
    slots += [slot(reader.script, state.source, state.real) for state in map(objects.state_of, reader.proxies)]  # type: ignore[attr-defined, arg-type]
    cells = (
        real
        for real, copy in reader.functions.cells.values()
        if _is_data(held_by(real)) or id(copy) in reader.functions.assigned
    )
    slots += [slot(reader.script, pin(cell), cell) for cell in cells]
    for space in reader.functions.spaces.values():
        names = (name for name in space.seen if _is_data(space.real.get(name, EMPTY)))
        slots += [
            Slot(f"{pin(space.real)}, {name!r}", f"{pin(space.real)}.get({name!r})", _put_global) for name in names
        ]
    return slots


def _is_data(thing: Any) -> bool:
    return thing is not EMPTY and not isinstance(thing, types.FunctionType | types.ModuleType | type)


def slot(script: Script, source: str, like: Any) -> Slot:
    """For a cell, a container or an object of the user's, which is `like` the one given."""
    if type(like) is types.CellType:
        return Slot(source, f"{script.pin(held_by)}({source})", _put_cell)
    if isinstance(like, dict):
        return Slot(source, f"*{source}, *{source}.values()", _put_entries)
    if not objects.can_proxy(objects.class_of(like)):
        return Slot(source, f"*{source}", objects.refill)
    if any("__slots__" in vars(base) for base in objects.class_of(like).__mro__):
        return Slot(source, f"*{script.pin(_attributes)}({source})", _put_attributes)
    return Slot(source, f"*{source}.__dict__, *{source}.__dict__.values()", _put_attributes)


def held(script: Script, slots: Iterable[Slot]) -> str:
    """The expression of one flat tuple, which is quick to make and to compare."""
    return f"({''.join(f'{each.items}, {script.pin(_GAP)}, ' for each in slots)})"


def is_same(before: Sequence[Any], after: Sequence[Any]) -> bool:
    return len(before) == len(after) and all(map(operator.is_, before, after))


def exchange(script: Script, slots: list[Slot], wanted: Sequence[Any], variables: dict[Any, Any]) -> Sequence[Any]:
    """Makes the slots hold `wanted`, and gives what they held."""
    found: Sequence[Any] = script.evaluate(held(script, slots), variables)
    for each, old, new in zip(slots, _parts(found), _parts(wanted)):
        if not is_same(old, new):
            each.put(script.evaluate(each.thing, variables), new)
    return found


def _parts(items: Sequence[Any]) -> list[list[Any]]:
    parts: list[list[Any]] = [[]]
    for item in items:
        parts.append([]) if item is _GAP else parts[-1].append(item)
    return parts


def _as_dict(items: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(items, items[len(items) // 2 :]))


def _attributes(instance: Any) -> list[Any]:
    names = objects.attribute_names(instance)
    return [*names, *(getattr(instance, name) for name in names)]


def _put_attributes(instance: Any, items: Sequence[Any]) -> None:
    for name in objects.attribute_names(instance):
        object.__delattr__(instance, name)
    for name, item in _as_dict(items).items():
        object.__setattr__(instance, name, item)


def _put_entries(container: Any, items: Sequence[Any]) -> None:
    objects.refill(container, _as_dict(items))


def _put_cell(cell: types.CellType, items: Sequence[Any]) -> None:
    if items[0] is EMPTY:
        del cell.cell_contents
    else:
        cell.cell_contents = items[0]


def _put_global(place: tuple[dict[str, Any], str], items: Sequence[Any]) -> None:
    place[0][place[1]] = items[0]
