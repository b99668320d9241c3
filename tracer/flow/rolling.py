"""Compiles a loop. Its step is traced until it is known what that changes, and with which types."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from cinn.prim.control import ranges
from cinn.prim.control.stepping import INDEX
from cinn.prim.core.ir import Value
from cinn.prim.ops.literals import uniform_value
from cinn.prim.symbolic.sizes import by_formula
from cinn.tracer.capture.functions import EMPTY
from cinn.tracer.capture.journal import Holder
from cinn.tracer.core.links import Links, where
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.tracer import Storage, Tracer
from cinn.tracer.flow import numbers, ties
from cinn.tracer.flow.attempts import Declined, make_room
from cinn.tracer.flow.branching import check_is_there, fill, watch_containers
from cinn.tracer.flow.counting import Count, LoopBody
from cinn.tracer.flow.either import UNSET, Either
from cinn.tracer.flow.lists import GrownList
from cinn.tracer.flow.merging import Built, Merge, OptionsForm, Unchanged
from cinn.tracer.flow.regions import ABSENT, Mismatch, Region, Run

_MOST_PASSES = 10


@dataclasses.dataclass
class PythonLoop:
    """One of Python's, from the step at which it is to be compiled."""

    step: Callable[[Tracer], Any]  # runs on an index, and gives whether the loop goes on
    count: Count
    first: Any  # whether it begins at all
    between: Sequence[Holder]  # the variables that it assigns to, and that the next step or the code after it may read
    outgoing: Sequence[Holder]  # those that matter only if a step leaves by `break` or `return`
    dead: Sequence[Holder]  # its other variables
    flags: Sequence[Holder]  # the exits, among the `outgoing`
    rebound: Container[Holder]
    updated: Sequence[Any]  # the arrays and lists that its text seems to write to
    ignored: Callable[[], Container[Holder]]
    sources: Sequence[Any] = ()
    may_peel: bool = False


class _Pass(NamedTuple):
    run: Run
    inputs: list[Value]  # the index, and one for each storage, leaf and value of a tie
    built: Built
    sleeping: dict[Storage, Value]


class Rolling:
    """A storage that the loop writes to is carried as its value. A place that it changes is carried by its form."""

    def __init__(self, loop: PythonLoop, region: Region) -> None:
        self.loop, self.region = loop, region
        hinted_places, hinted_storages = region.hints.get(region.statement, ((), ()))
        guessed = [x for x in loop.between if x in loop.rebound or type(x.get()) is not Tracer or x.get().scalar]
        self.places = list(dict.fromkeys([*guessed, *(x for x in hinted_places if region.journal.has(x.thing))]))
        written = [s for x in loop.updated for s in _storages(x)] + list(hinted_storages)
        self.storages = list(dict.fromkeys(s for s in written if region.is_outer(s)))
        self.awake: set[Storage] = set()  # those that carried arrays may be, and that each write must reach at once

    def roll(self) -> None:
        loop, region = self.loop, self.region
        merge, has_seeds = Merge(region), True
        for place in self.places:
            merge.add([place.get()], place.about, is_forced=True)
        every = ties.ties_of(merge, 0)
        for _ in range(_MOST_PASSES):
            region.discard()
            done = self._traced(merge, every, has_seeds)
            is_stable = self._learn(done.run, done.sleeping)
            new = self._merged(done.run)
            first_ties = ties.ties_of(new, 0)
            with done.run.resumed():
                last_ties = ties.ties_of(new, 1)
            new_every = dict(sorted((first_ties | last_ties).items(), key=lambda pair: pair[0].array))
            inner = {key: tie for key, tie in new_every.items() if self._is_inner(key, new)}
            is_stable &= _same_forms(merge, new, len(self.places)) and every.keys() >= inner.keys()
            is_stable &= self._can_sleep(done, new, inner)
            if is_stable and not (has_seeds and self._trusted_seeds()):
                break
            has_seeds &= not is_stable
            merge, every = self._merged(done.run, only_inner=True), inner
        else:
            raise Mismatch("The types or the views that it carries keep changing.")
        region.hints[region.statement] = [x for x in self.places if x not in loop.between], self.storages
        self._finish(done, merge, every, new, new_every, (first_ties, last_ties))

    def _trusted_seeds(self) -> bool:
        """Whether the last pass took a carry for its first value, although its type has stayed the same."""
        used, self.region.trace.flow.seeds_used = self.region.trace.flow.seeds_used, []
        return bool(used)

    def _is_inner(self, key: ties.Key, new: Merge) -> bool:
        return key.array < self._inner_arrays and (isinstance(key.target, Storage) or key.target < self._inner_arrays)

    @contextmanager
    def _standing_in(self, values: dict[Storage, Value], sleeping: Sequence[Storage]) -> Iterator[None]:
        before = {storage: storage.value for storage in values}
        for storage, value in values.items():
            storage.value = value
        for storage in sleeping:
            Links.of(storage).is_dormant = True
        try:
            yield
        finally:
            for storage, value in before.items():
                storage.value = value
            for storage in sleeping:
                Links.of(storage).is_dormant = False

    def _traced(self, merge: Merge, every: ties.Ties, has_seeds: bool) -> _Pass:
        loop, trace, index = self.loop, self.region.trace, Value(INDEX)
        ranges.declare(index, ranges.of_index(loop.count.steps.length))
        for storage in self.storages:  # The arguments of a transform are joined at their first write.
            if hook := storage.before_write:
                storage.before_write = None
                hook()
        self.storages = list(dict.fromkeys(self.storages))
        targets = dict.fromkeys(key.target for key in every if isinstance(key.target, Storage) and not key.view)
        quiet = [s for s in targets if s not in self.awake and s not in self.storages and not Links.of(s).is_dormant]
        held = {storage: Value(storage.value.type) for storage in self.storages}
        sleeping = {storage: Value(storage.value.type) for storage in quiet}
        leaves = [Value(type_) for type_ in merge.types]
        flags = [Value(x.type) for tie in every.values() for x in tie.values]
        inputs, made = [index, *held.values(), *leaves, *flags], []
        trace.names |= dict.fromkeys([*inputs, *sleeping.values()], "a value that changes from step to step")
        trace.names[index] = "the loop's variable"

        def step() -> Any:
            made.append(built := Built(merge, leaves, has_seeds))
            ties.link(built, every, flags)
            for place, thing in zip(self.places, built.things):
                place.set(EMPTY if thing is UNSET and place.key is not None else thing)
            for place in (x for x in (*loop.outgoing, *loop.dead) if x not in loop.flags):
                place.set(EMPTY)
            has_changed = built.parted()
            goes_on = loop.step(numbers.traced(index, True, True))
            if has_changed and has_changed():
                raise Mismatch("It changes a container, and also puts another in its place.")
            return goes_on

        trace.flow.seeds_used = []
        with self._standing_in(held | sleeping, quiet):
            run = self.region.run(step, loop.ignored)
        if run.is_dead:
            self.region.refuse("Its first step raises an error.")
        return _Pass(run, inputs, made[0], sleeping)

    def _learn(self, run: Run, sleeping: dict[Storage, Value]) -> bool:
        """Notes what else the step has changed, and says whether there was nothing."""
        loop, own = self.loop, {*self.places, *self.loop.outgoing, *self.loop.dead}
        places = [place for place in run.after if place not in own]
        storages = [s for s in run.arrays if s not in self.storages]
        self.places += places
        self.storages += storages
        for storage in run.arrays:
            if storage.veto:
                storage.veto()
        for source in self.region.journal.reachable(loop.sources, False) if loop.sources else ():
            is_longer = type(source) is GrownList and source.storages[0] in run.arrays
            if is_longer or any(place.thing is source for place in self.places):
                self.region.refuse("It changes the list that it goes through.")
        return not places and not storages

    def _merged(self, run: Run, only_inner: bool = False) -> Merge:
        merge = Merge(self.region)
        for place in self.places:
            sides = [place.get(), run.state(place)]
            check_is_there(place, sides)
            merge.add(sides, place.about)
            if self.loop.may_peel and _is_mixed(merge.forms[-1]) and type(sides[1]) is not Either:
                raise Declined(1)
        self._inner_arrays = len(merge.arrays)
        for place in () if only_inner else self.loop.outgoing:
            merge.add([place.get() if place in self.loop.flags else ABSENT, run.state(place)], place.about)
        return merge

    def _can_sleep(self, done: _Pass, new: Merge, inner: ties.Ties) -> bool:
        """An array that only changes names, as swapped buffers do, need not get its writes until the loop ends."""
        run, kept = done.run, {things[1].storage for things in new.arrays if type(things[1]) is Tracer}
        woken: set[Storage] = set()
        used: set[Value] | None = None
        for key in (key for key in inner if key.target in done.sleeping):
            own = done.built.arrays.get(key.array)
            assert isinstance(key.target, Storage)
            if used is None:
                with run.resumed():
                    outputs = [*run.arrays.values(), *new.values(1), as_value(run.result)]
                used = set(run.frame.scope.close([], outputs)[1])
            is_read = done.sleeping[key.target] in used or any(Links.of(key.target).mirrors) or key.target in kept
            if key.target in run.arrays or (
                own is not None and own.storage.written and (is_read or own.storage not in kept)
            ):
                woken |= {key.target, *(twin for twin, _ in Links.of(key.target).twins)}
        self.awake |= woken
        return not woken

    def _finish(
        self, done: _Pass, merge: Merge, every: ties.Ties, new: Merge, new_every: ties.Ties, sides: Sequence[ties.Ties]
    ) -> None:
        loop, region, run = self.loop, self.region, done.run
        new_every = {**every, **new_every}
        first = [*(s.value for s in self.storages), *new.values(0), *ties.flattened(sides[0], new_every)]
        held = dict(zip(self.storages, done.inputs[1:]))
        with self._standing_in(held | done.sleeping, ()), run.resumed():
            last = [*(s.value for s in self.storages), *new.values(1), *ties.flattened(sides[1], new_every)]
            goes_on = as_value(run.result)
        known = 1 + len(self.storages) + len(merge.types)
        inputs = [
            *done.inputs[:known],
            *(Value(type_) for type_ in new.types[len(merge.types) :]),
            *done.inputs[known:],
        ]
        inputs += [Value(x.type) for x in last[len(inputs) - 1 :]]
        if exits := bool(uniform_value(goes_on) != 1) or loop.first is not True:
            inputs.insert(1, Value(goes_on.type))
            first, last = [as_value(loop.first), *first], [goes_on, *last]
        graph, captured = run.frame.scope.close(inputs, last)
        originals = {value: storage.value for storage, value in done.sleeping.items()}
        body = LoopBody(graph, first, [originals.get(x, x) for x in captured], loop.count, exits)
        if (steps := body.short_length(region, loop.first)) is not None:
            raise Declined(steps)
        appended = Counter({grown: count * region.steps for grown, count in run.appended.items()})
        make_room(region, appended, loop.count.is_bounded)
        results = body.results(region, loop.count.is_positive and loop.first is True)[exits:]
        for storage, value in zip(self.storages, results):
            if value is not storage.value:
                storage.assign(value)
        built = Built(new, results[len(self.storages) :])
        flags = ties.link(built, new_every, results[len(self.storages) + len(new.types) :])
        for key, flag in flags.items():
            if (
                isinstance(key.target, Storage)
                and key.target in done.sleeping
                and self._is_moved(done, key.target, every)
            ):
                key.target.assign(where(flag, built.arrays[key.array].read(), key.target.value))
        fill([*self.places, *loop.outgoing], built.things)
        fill(loop.dead, [ABSENT] * len(loop.dead))
        watch_containers(built, region)

    def _is_moved(self, done: _Pass, target: Storage, every: ties.Ties) -> bool:
        """Whether the loop has written to it under another name."""
        arrays = (done.built.arrays.get(key.array) for key in every if key.target is target)
        return any(x is not None and x.storage.written for x in arrays)


def _storages(x: Any) -> list[Storage]:
    if type(x) is GrownList:
        return x.storages
    return [x.storage] if type(x) is Tracer and not x.scalar and not x.readonly and not x.immutable else []


@by_formula
def _same_forms(old: Merge, new: Merge, count: int) -> bool:
    return old.forms == new.forms[:count]


def _is_mixed(form: Any) -> bool:
    return isinstance(form, OptionsForm) and sum(each != Unchanged(UNSET) for _, each in form.each) > 1
