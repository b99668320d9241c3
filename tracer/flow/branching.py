"""Compiles a choice between two blocks."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.control.bodies import spread
from cinn.prim.control.cond import cond
from cinn.prim.core.graph import Graph, ancestors
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.literals import FULL, uniform_value
from cinn.tracer.capture.functions import EMPTY
from cinn.tracer.capture.journal import Holder
from cinn.tracer.core.bailing import Statement
from cinn.tracer.flow import ties
from cinn.tracer.flow.attempts import attempted, make_room
from cinn.tracer.flow.either import UNSET
from cinn.tracer.flow.merging import Built, Merge
from cinn.tracer.flow.regions import ABSENT, Impossible, Mismatch, Region, Run

_FEW_NODES = 12  # So little arithmetic is done on both ways, with no branch.
_CHEAP = {"add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne", "and", "or", "xor", "not", "select", "cast"}
_CHEAP |= {"minimum", "maximum", "shl", "shr"}


def branch(
    statement: Statement,
    flag: Value,
    ways: Sequence[Callable[[], Any]],
    roots: Sequence[Any],
    ignored: Sequence[Callable[[], Container[Holder]]] = (tuple, tuple),
) -> Any:
    """What the first of the `ways` gives and does if `flag` holds, and otherwise the second. Raises Unstageable."""
    return attempted(statement, [*roots], partial(_branch, flag, ways, ignored))


def _branch(flag: Value, ways: Sequence[Callable[[], Any]], ignored: Any, region: Region) -> Any:
    runs = list(map(region.run, ways, ignored))
    if all(run.is_dead for run in runs) and not region.parent:
        region.refuse("Both of its ways raise an error.")
    make_room(region, runs[0].appended | runs[1].appended, True)
    places, merge = list(runs[0].after | runs[1].after), Merge(region)
    merge.add([run.result for run in runs], "its result")
    for place in places:
        merge.add([run.state(place) for run in runs], place.about)
        check_is_there(place, [run.state(place) for run in runs])
    storages = list(runs[0].arrays | runs[1].arrays)
    outputs, own_ties = [], []
    for side, run in enumerate(runs):
        with run.resumed():
            outputs.append([*(storage.value for storage in storages), *merge.values(side)])
            own_ties.append(ties.ties_of(merge, side))
    every = own_ties[0] | own_ties[1]
    for side, values in enumerate(outputs):
        values += ties.flattened(own_ties[side], every)
    for leaf, number in enumerate(range(len(storages), len(storages) + len(merge.types))):
        for side in (side for side in (0, 1) if merge.is_absent(leaf, side)):
            other = outputs[1 - side][number]
            if not other.shape and _is_from_before(other, region):  # Then there is nothing to choose.
                outputs[side][number] = other
    results = _chosen(flag, runs, outputs, region)
    if all(run.is_dead for run in runs):
        raise Impossible
    for storage, value in zip(storages, results):
        storage.assign(value)
    built = Built(merge, results[len(storages) :])
    ties.link(built, every, results[len(storages) + len(merge.types) :])
    fill(places, built.things[1:])
    watch_containers(built, region)
    return built.things[0]


def check_is_there(place: Holder, things: Sequence[Any]) -> None:
    """Only a variable can be unset in some runs."""
    if place.key is not None and len({x is EMPTY for x in things if x is not ABSENT}) > 1:
        raise Mismatch(f"Depending on the run, {place.about} is there or not.")


def fill(places: Sequence[Holder], things: Sequence[Any]) -> None:
    for place, thing in zip(places, things):
        if thing is not ABSENT or place.key is None:
            place.set(EMPTY if thing is UNSET or thing is ABSENT else thing)


def watch_containers(built: Built, region: Region) -> None:
    if has_changed := built.parted():
        regret = region.regret("It chooses between containers, and one of them is then changed.")
        verdicts = region.trace.flow.verdicts
        verdicts.append(verdict := lambda: has_changed() and regret())
        region.undo.append(partial(verdicts.remove, verdict))


def _is_from_before(value: Value, region: Region) -> bool:
    return value.serial < region.start or value in region.trace.inputs or bool(value.made_by(FULL))


def _chosen(flag: Value, runs: Sequence[Run], outputs: Sequence[list[Value]], region: Region) -> list[Value]:
    """Numbers that cost little on both ways are selected, so that conditions stay in plain sight of the compiler."""

    def is_cheap(pair: Sequence[Value]) -> bool:
        nodes = [] if pair[0].shape else ancestors(pair, region.start)[0]
        are_cheap = all(node.primitive is FULL or node.primitive.name in _CHEAP for node in nodes)
        return not pair[0].shape and len(nodes) <= _FEW_NODES and are_cheap

    pairs = list(zip(*outputs))
    cheap = [a is b or is_cheap((a, b)) for a, b in pairs]
    graphs = [
        run.frame.scope.close([], [y for y, skip in zip(each, cheap) if not skip]) for run, each in zip(runs, outputs)
    ]
    results = (
        cond(flag, *(partial(_replay, *pair) for pair in graphs))
        if any(g.nodes or g.outputs for g, _ in graphs)
        else []
    )
    return spread((_selected(flag, *pair) for pair, skip in zip(pairs, cheap) if skip), cheap, results)


def _replay(graph: Graph, captured: Sequence[Value]) -> list[Value]:
    return graph(*captured)


def _selected(flag: Value, a: Value, b: Value) -> Value:
    first, second = uniform_value(a), uniform_value(b)
    if a is b or (first is not None and second is not None and first.tobytes() == second.tobytes()):
        return a
    if a.dtype != dtypes.bool_:
        return e.select(flag, a, b)
    if first is not None and second is not None:
        return flag if first else negated(flag)
    if first is not None:
        return flag | b if first else negated(flag) & b
    return e.select(flag, a, b) if second is None else negated(flag) | a if second else flag & a


def negated(flag: Value) -> Value:
    return flag.node.inputs[0] if flag.node and flag.node.primitive.name == "not" else ~flag
