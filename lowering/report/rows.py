"""A report's rows: one for each thing that a target runs. Each target builds its own from these parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple, Protocol, TypeVar

from cinn.lowering.ir import printing
from cinn.lowering.ir.program import Buffer, Instruction, Launch, Loop, Program
from cinn.lowering.ir.traffic import Traffic, traffic
from cinn.lowering.memory.workspace import Placed
from cinn.prim.base.errors import Location

T = TypeVar("T")

_FEWEST_CALLS, _MOST_CALLS = 5, 200
_ENOUGH_SECONDS, _LONGEST_SECONDS = 0.2, 2.0

# Set for a program with collectives, which every rank must call equally often, whatever its own clock says.
in_step: ContextVar[bool] = ContextVar("in_step", default=False)


@dataclass(eq=False)
class Row:
    """`traffic` is that of one run, and `step` the target's own object, under which it records a time.

    The `members` of a row run as one, and have no figures of their own. A loop or a branch has `bodies` instead.
    """

    kind: str
    name: str
    locations: tuple[Location, ...]
    traffic: Traffic
    step: Hashable = None
    members: list[Row] = field(default_factory=list)
    bodies: list[BodyRows] = field(default_factory=list)
    steps_per_run: int | None = 1  # of a loop; None if only running it tells
    cached_bytes: int = 0  # what its members pass to each other without going through memory

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for buffer, written in self.traffic if not written]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for buffer, written in self.traffic if written]


class BodyRows(NamedTuple):
    program: Program
    rows: list[Row]


class Sample(NamedTuple):
    """One call: the seconds spent in each step, those nested in it included, and how often it ran."""

    seconds: Mapping[Any, float]
    runs: Mapping[Any, int]


class Timing(NamedTuple):
    """The best of several calls. `call_seconds` is for an ordinary call, in which no step is timed."""

    steps: Sample
    call_seconds: float
    copy_bytes_per_second: float
    note: str


class Survey(Protocol):
    """A program as one target runs it."""

    rows: list[Row]
    workspace_bytes: int

    def measure(self, arrays: Sequence[Any]) -> Timing | None:
        """Runs the program many times, and changes none of `arrays`. None if the target has no meaningful times."""


def instruction_row(instruction: Instruction, step: Hashable = None) -> Row:
    if isinstance(instruction, Launch):
        kind, name = "kernel", instruction.kernel.name
    else:
        kind, _, name = printing.title(instruction).partition(" ")
    return Row(kind, name, instruction.locations, traffic(instruction), step)


def nested_row(placed: Placed, rows_of: Callable[[Sequence[Any]], list[Row]]) -> Row:
    nested = placed.nested
    sizes = {(buffer, False): buffer.nbytes for buffer in nested.reads}
    sizes |= {(buffer, True): buffer.nbytes for buffer in nested.writes}
    bodies = [BodyRows(body.program, rows_of(body.steps)) for body in placed.bodies]
    if not isinstance(nested, Loop):
        return Row("branch", f"of {len(bodies)} cases", nested.locations, sizes, placed, bodies=bodies)
    name = printing.title(nested).partition("loop")[2].strip()
    kind, steps = ("while loop", None) if nested.conditional else ("loop", nested.length)
    return Row(kind, name, nested.locations, sizes, placed, bodies=bodies, steps_per_run=steps)


def joint_row(kind: str, members: Sequence[Row], moved: Traffic, step: Hashable, cached_bytes: int = 0) -> Row:
    name = f"of {len(members)} steps"
    return Row(kind, name, (), moved, step, [replace(row, step=None) for row in members], cached_bytes=cached_bytes)


def at_any_depth(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        yield row
        yield from row.members
        for body in row.bodies:
            yield from at_any_depth(body.rows)


def repeatedly(call: Callable[[], T]) -> list[T]:
    """The results of as many calls as will include an undisturbed one, without keeping the user waiting."""
    if in_step.get():
        return [call() for _ in range(2 * _FEWEST_CALLS)]
    start, results = perf_counter(), [call()]
    while len(results) < _MOST_CALLS:
        if perf_counter() - start > (_ENOUGH_SECONDS if len(results) >= _FEWEST_CALLS else _LONGEST_SECONDS):
            break
        results.append(call())
    return results


def best(samples: Sequence[Sample]) -> Sample:
    """Whatever else the machine does can only add to a time, and on a busy one it would swamp a median."""
    steps = samples[0].seconds
    return Sample({step: min(s.seconds[step] for s in samples) for step in steps}, Counter(samples[0].runs))
