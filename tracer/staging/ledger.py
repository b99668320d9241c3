"""Keeps track of which of a trace's values the script holds, from one stage to the next.

After a whole cut, everything alive is an input again: a caller's array is read anew, and any other has been saved.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cinn.prim.core.graph import is_local
from cinn.prim.core.ir import ArrayType, Node, Value
from cinn.tracer.capture.arrays import ArrayRead, array_input
from cinn.tracer.capture.reader import Reader
from cinn.tracer.core.frames import Input
from cinn.tracer.core.tracer import Storage, Tracer
from cinn.tracer.staging.ways import needed

Saving = tuple[list[int], str]  # the numbers of the tracers that hold one value, and the variable that it goes to


class Ledger:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.trace, self.script = reader, reader.trace, reader.script
        self.saved: dict[Value, str] = {}  # Nothing else has those arrays, and nothing writes to them.
        self.doomed: list[str] = []  # variables that the end of the present stage can delete
        self._lasting: list[
            tuple[weakref.ref[Any], str]
        ] = []  # variables, with the stand-ins that they last as long as

    def live(self) -> dict[int, Tracer]:
        """The tracers that the function can still reach, by their numbers."""
        registry = self.trace.tracers
        assert registry is not None
        found = {n: x for n, reference in registry.items() if (x := reference()) is not None and x.storage.frame.open}
        self.keep_only(found)
        return found

    def keep_only(self, numbers: Iterable[int]) -> None:
        registry = self.trace.tracers or {}
        self.trace.tracers = {number: registry[number] for number in numbers if number in registry}

    def tie(self, stand_in: Any, variable: str) -> None:
        self._lasting.append((weakref.ref(stand_in), variable))

    def add_saved(self, type_: ArrayType, variable: str, about: str) -> Value:
        self.hold(value := Value(type_), variable, about)
        return value

    def hold(self, value: Value, variable: str, about: str = "a value that an earlier stage computed") -> None:
        expression = variable if value.shape else f"{self.script.pin(_as_array)}({variable})"
        self.trace.inputs[value], self.trace.names[value] = Input(expression, None), about
        self.saved[value] = variable

    def free_to_give(self, value: Value) -> str | None:
        """The variable of a saved array that no other storage holds."""
        if value not in self.saved:
            return None

        def is_free() -> bool:
            return len({x.storage for x in self.live().values() if x.storage.value is value}) < 2

        return self.saved[value] if not value.shape or self.trace.outside.decide(is_free) else None

    def worth_saving(self, leaving: Sequence[Storage], among: Iterable[Node] | None = None) -> dict[Value, list[int]]:
        """The values of live tracers that a later stage could not compute, or those that the nodes `among` make."""
        groups: dict[Value, list[int]] = {}
        for number, x in self.live().items():
            if not x.storage.is_callers and x.storage not in leaving and x.storage.value not in self.saved:
                groups.setdefault(x.storage.value, []).append(number)
        if among is not None:
            made = {y for node in among if node.inputs for y in node.outputs} - self.trace.versions
            return {value: numbers for value, numbers in groups.items() if value in made}
        nodes, sources = needed(self.trace, groups)
        arrays = {read.value for read in self.reader.arrays}
        passing = {x for x in sources if x in arrays or x in self.saved or x not in self.trace.inputs}
        for node in nodes:
            if not passing.isdisjoint(node.inputs) or not is_local(node):
                passing.update(node.outputs)
        return {value: numbers for value, numbers in groups.items() if value in passing}

    def note_saved(self, savings: Sequence[Saving]) -> None:
        live = self.live()
        for numbers, variable in savings:
            for number in filter(live.__contains__, numbers):
                self.hold(live[number].storage.value, variable)

    def renew(self, savings: Sequence[Saving], exposed: Sequence[tuple[Tracer, str]], taken: set[Value]) -> None:
        """After a whole cut. The `exposed` arrays have memory from now on, in their variables."""
        trace, reader = self.trace, self.reader
        for tracer, source in exposed:
            self.expose(tracer, source, "an array that was handed to Python")
        variables = {number: variable for numbers, variable in savings for number in numbers}
        old, self.saved, fresh = self.saved, {}, {}
        for number, x in self.live().items():
            storage, x.storage.python_wins = x.storage, None
            variable = variables.get(number) or (None if storage.value in taken else old.get(storage.value))
            if variable and not storage.is_callers and storage.value not in self.saved:
                if variable not in fresh:
                    fresh[variable] = self.add_saved(
                        storage.value.type, variable, "a value that an earlier stage computed"
                    )
                    if storage.value in trace.known:
                        trace.known[fresh[variable]] = trace.known[storage.value]
                storage.value = fresh[variable]
        self.doomed += set(old.values()) - fresh.keys()
        for value in (*old, *(read.value for read in reader.arrays)):
            trace.inputs.pop(value, None)
        for read in reader.arrays:
            value = array_input(trace, read.array, read.value.type, read.source, read.about, read.is_knowable)
            read.value = read.tracer.storage.value = value
            read.tracer.storage.written = False
        trace.versions.clear()
        for answers in trace.obstacles:
            answers.clear()

    def expose(self, tracer: Tracer, variable: str, about: str) -> None:
        tracer.storage.is_callers = True
        self.reader.arrays.append(ArrayRead(None, variable, about, tracer, tracer.storage.value, is_from_call=True))

    def forget_the_dead(self, is_renewed: bool) -> None:
        self.doomed += [variable for reference, variable in self._lasting if reference() is None]
        self._lasting = [pair for pair in self._lasting if pair[0]() is not None]
        if not is_renewed:
            return
        reads: list[Any] = [read for read in self.reader.arrays if read.is_from_call]
        references = [weakref.ref(read.tracer) for read in reads]
        for read in reads:
            read.tracer = None
        for read, reference in zip(reads, references):
            read.tracer = reference()
            if read.tracer is None:
                self.doomed.append(read.source)
                del self.trace.inputs[read.value]
        self.reader.arrays[:] = [read for read in self.reader.arrays if read.tracer is not None]

    def find_arrays(self, evaluate: Callable[[str], Any]) -> None:
        """Gives the arrays of call-outs their memory in this call. One whose variable has gone is garbage."""
        for read in [read for read in self.reader.arrays if read.is_from_call]:
            read.array = evaluate(read.source)
            if read.array is None:
                self.reader.arrays.remove(read)


def _as_array(x: Any) -> Any:
    return x[...]
