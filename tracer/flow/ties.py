"""Finds which other arrays a merged array may be, or be a view of, and links it to them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cinn.prim.core.ir import Value
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.literals import uniform_value
from cinn.tracer.core import links
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.tracer import Storage, Tracer
from cinn.tracer.core.views import IndexMap
from cinn.tracer.flow.merging import Built, Merge
from cinn.tracer.flow.regions import ABSENT, Mismatch


class Key(NamedTuple):
    array: int
    target: Storage | int  # from before the statement, or another of the merged arrays
    view: str = ""  # the form of the maps, if it is a view of that


class Tie(NamedTuple):
    values: list[Value]  # its flag, and the run-time indices of its maps
    maps: Sequence[Any]


Ties = Mapping[Key, Tie]


def _candidates(x: Tracer) -> Iterator[tuple[Storage, list[Any], Value]]:
    """Each storage in which `x` may lie, with the way there and the flag."""
    maps, own = x.path()[1], x.storage.links
    yield x.storage, maps, as_value(True)
    if own:
        yield from ((twin, maps, flag.storage.value) for twin, flag in own.twins)
        yield from ((home.storage, [*home.maps, *maps], home.flag.storage.value) for home in own.homes)


def _text(index_map: Any) -> str:
    is_fixed = type(index_map) is IndexMap
    return repr([(node.primitive, node.params) for node in index_map.nodes] if is_fixed else index_map)


def ties_of(merge: Merge, side: int) -> dict[Key, Tie]:
    """Those of one side, whose run must be resumed."""
    arrays = {number: things[side] for number, things in enumerate(merge.arrays) if things[side] is not ABSENT}
    owners: dict[Storage, list[int]] = {}
    for number, x in arrays.items():
        if x.parent is None:
            owners.setdefault(x.storage, []).append(number)
    found: dict[Key, Tie] = {}
    lost: dict[Storage, int] = {}
    for number, x in arrays.items():
        for storage, maps, flag in _candidates(x):
            targets: list[Any] = [other for other in owners.get(storage, ()) if other < number or maps]
            targets += [storage] if merge.region.is_outer(storage) else []
            if maps and not targets and storage is x.storage and lost.setdefault(storage, number) != number:
                raise Mismatch("It gives two views of an array that it has made.")
            indices = [index for index_map in maps for index in getattr(index_map, "indices", ())]
            for key in (Key(number, target, " ".join(map(_text, maps))) for target in targets if target != number):
                tie = Tie([flag, *indices], maps)
                found[key] = _either(found[key], tie) if key in found else tie
    return found


def _either(a: Tie, b: Tie) -> Tie:
    indices = (links.where(a.values[0], x, y) for x, y in zip(a.values[1:], b.values[1:]))
    return Tie([a.values[0] | b.values[0], *indices], a.maps)


def flattened(ties: Ties, every: Ties) -> list[Value]:
    """The values of one side for `every` tie, with a flag that is false for those that it lacks."""
    lacking = {key: [full_like(x, 0) for x in tie.values] for key, tie in every.items() if key not in ties}
    return [value for key in every for value in (lacking.get(key) or ties[key].values)]


def link(built: Built, every: Ties, values: Sequence[Value]) -> dict[Key, Value]:
    """Links the arrays that were built. `values` are for `every` tie, and this gives the flags among them."""
    rest, flags = iter(values), {}
    for key, tie in every.items():
        flag, *indices = (next(rest) for _ in tie.values)
        target = key.target if isinstance(key.target, Storage) else built.arrays.get(key.target)
        if uniform_value(flag) == 0 or target is None or key.array not in built.arrays:
            continue
        flags[key], given = flag, iter(indices)
        own, other = built.arrays[key.array].storage, target.storage if isinstance(target, Tracer) else target
        if key.view:
            maps = [x.with_indices(given) if hasattr(x, "indices") else x for x in tie.maps]
            links.make_mirror(own, links.Home(other, maps, Tracer(flag, scalar=True), _holder(other)))
        else:
            links.make_twins(own, other, Tracer(flag, scalar=True))
    return flags


def _holder(storage: Storage) -> Tracer:
    holder = Tracer(storage.value)
    holder.storage = storage
    return holder
