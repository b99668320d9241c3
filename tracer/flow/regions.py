"""Runs the blocks of a loop or branch on tracers, notes all that each changes, and then puts it back."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import CinnError, ConcretizationError, Location, UnsupportedError
from cinn.prim.core.ir import Value, current_location, next_serial
from cinn.prim.ops.checks import CHECK
from cinn.prim.ops.constants import full
from cinn.tracer.capture.current import active_reader
from cinn.tracer.capture.journal import Holder
from cinn.tracer.capture.logs import LogIsRead
from cinn.tracer.capture.strategy import Abandoned, unstage
from cinn.tracer.core.bailing import OutOfBounds, RaiseReached, Statement, WithDetails
from cinn.tracer.core.callouts import CallOut
from cinn.tracer.core.frames import Frame, active_frame, current_frame
from cinn.tracer.core.handlers import Handlers
from cinn.tracer.core.locations import current_observer, failing_line
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.core.tracer import Storage, Tracer
from cinn.tracer.dispatch.arguments import Contents
from cinn.tracer.dispatch.late_text import has_text
from cinn.tracer.dispatch.masks import Selection
from cinn.tracer.flow import draws

ABSENT: Any = object()  # in place of a thing that nothing will read
_MARK = "_cinn_is_raised"
_MOST_RECURSION = 6


class Unstageable(ConcretizationError):
    """A loop or a branch cannot be compiled. `why` is the cause alone."""

    why = ""

    @classmethod
    def of(cls, statement: Statement, why: str) -> Unstageable:
        error = cls(f"{statement.what} cannot be compiled. {why}", statement.location)
        error.why = why
        return error


class Mismatch(Exception):
    """Two ways through the code leave things that no one type describes."""


class Impossible(Abandoned):
    """Every way through a block ends in an error, for which there is now a check."""


class NeedsBuffer(Abandoned):
    """A list has to become arrays. About `count` such `items` will be added to it."""

    def __init__(self, real: list[Any], items: Sequence[Any], count: int) -> None:
        self.real, self.items, self.count = real, items, count


@dataclasses.dataclass
class Run:
    """What one block did."""

    frame: Frame
    result: Any = ABSENT
    after: dict[Holder, Any] = dataclasses.field(default_factory=dict)
    arrays: dict[Storage, Value] = dataclasses.field(default_factory=dict)
    ignored: Container[Holder] = ()
    is_dead: bool = False
    appended: Counter[Any] = dataclasses.field(default_factory=Counter)  # at most, for each buffered list

    def state(self, place: Holder) -> Any:
        if self.is_dead or place in self.ignored:
            return ABSENT
        return self.after[place] if place in self.after else place.get()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Its tracers can be read again, as they were at its end."""
        before = {storage: storage.value for storage in self.arrays}
        try:
            with self.frame:
                for storage, value in self.arrays.items():
                    storage.value = value
                yield
        finally:
            for storage, value in before.items():
                storage.value = value


class Region:
    """One attempt to compile a statement, whose blocks can reach the `roots`. `with Region(...)` watches those."""

    def __init__(self, statement: Statement, roots: Sequence[Any], steps: int = 1) -> None:
        """A loop has about so many `steps`."""
        self.statement, self.steps, self._named = statement, steps, [x for x in roots if type(x) is Holder]
        self.roots = [x.thing if type(x) is Holder else x for x in roots]
        self.reader, self.trace, self.outer = active_reader(), active_frame().trace, active_frame()
        self.parent: Region | None = self.outer.region
        self.statements: list[Statement] = [*(self.parent.statements if self.parent else ()), statement]
        self.is_long: bool = steps > 32 or bool(self.parent and self.parent.is_long)
        self.hints: dict[Any, Any] = self.parent.hints if self.parent else {}
        self.calls_python = False
        self.assumed: list[PythonScalar] = []  # the conditions to guard, if this attempt is kept
        self.undo: list[Callable[[], None]] = []  # what to call if it is not
        self.running: Run | None = None
        self._frames: set[Frame] = set()
        self._reached: dict[int, Any] = {}

    def __enter__(self) -> Region:
        if self.statements.count(self.statement) > _MOST_RECURSION:
            self.refuse("Its function calls itself until the data says otherwise.")
        self.start = next_serial()
        self.journal = self.reader.journal()
        self.journal.note([*((x, "an object") for x in self.roots), *((x.thing, x.about) for x in self._named)])
        self._location = current_location.set(self.statement.location)
        reached = self.journal.reachable(self.roots, True)
        self._reached = {id(thing): thing for thing in reached}
        is_hidden = any(type(x) is Selection or (type(x) is np.ndarray and x.flags.writeable) for x in reached)
        if self.journal.has_iterators or is_hidden:
            self.__exit__(None)
            self.refuse("It can reach an iterator or an array whose changes could not be followed.")
        return self

    def __exit__(self, *_: object) -> None:
        current_location.reset(self._location)
        self.journal.close()

    def keep(self) -> None:
        self.trace.flow.staged.add(self.statement)
        if self.parent:
            self.parent.assumed += self.assumed
            self.parent.undo += self.undo
            self.parent.calls_python |= self.calls_python
        for scalar in () if self.parent else self.assumed:
            scalar.specialise()

    def discard(self) -> None:
        while self.undo:
            self.undo.pop()()
        self.assumed.clear()

    def refuse(self, why: str, location: Location | None = None) -> NoReturn:
        where = f" ({location})" if location and location != self.statement.location else ""
        raise Unstageable.of(self.statement, why + where)

    def regret(self, why: str) -> Callable[[], None]:
        """A function for when later code shows that this statement should have been left to Python."""
        strategy, statements = self.reader.strategy, self.statements

        def call() -> None:
            region = active_frame().region
            unstage(strategy, [*statements, *(region.statements if region else ())], why)

        return call

    def draw(self, call: CallOut) -> Any:
        flow, outermost = self.trace.flow, self
        while outermost.parent:
            outermost = outermost.parent
        if self.trace.script.in_stages and outermost.outer is not self.trace.root:  # No stage could store the state.
            return NotImplemented
        self.undo.append(functools.partial(setattr, flow, "has_draws", flow.has_draws))
        flow.has_draws = True
        return draws.natively(call, self.reader)

    def is_outer(self, thing: Any) -> bool:
        """Whether it was there before the statement, and so outlives the blocks."""
        if type(thing) is Storage:
            return thing.frame not in self._frames and thing.frame.open
        if type(thing) is Tracer:
            return self.is_outer(thing.storage) and (thing.parent is None or thing._value.serial < self.start)
        return id(thing) in self._reached or self.journal.has(thing) or id(thing) in self.reader.sources

    def run(self, block: Callable[[], Any], ignored: Callable[[], Container[Holder]] = tuple) -> Run:
        """`ignored` gives, at the end of the block, the places that nothing will read."""
        run = self.running = Run(Frame(self.statement.what, self.trace, True, self))
        self._frames.add(run.frame)
        location, observer = current_location.set(None), current_observer.get()
        assert isinstance(observer, Handlers)
        try:
            with observer.apart(), run.frame:
                try:
                    run.result, run.ignored = block(), ignored()
                    run.arrays = {storage: storage.value for storage in run.frame.overwritten}
                    self._note_changes(run)
                except Impossible:
                    run.is_dead = True
                except Exception as error:
                    if not vars(error).pop(_MARK, False) and type(error) is not OutOfBounds:
                        raise
                    run.is_dead = True
                    _check_instead(error, observer)
        except (Unstageable, LogIsRead):
            raise
        except Exception as error:
            why = error.problem if isinstance(error, CinnError) else f"Tracing raised {error!r}."
            self.refuse(why, getattr(error, "location", None) or failing_line(error))
        finally:
            current_location.reset(location)
            for storage, before in run.frame.overwritten.items():
                storage.value = before
            for change in self.journal.changes():
                change.undo()
        return run

    def _note_changes(self, run: Run) -> None:
        for change in self.journal.changes():
            thing, places = change.thing, self.journal.places(change.thing)
            if places is None:
                about, before = self.journal.earlier(thing)
                if type(thing) is not list:
                    self.refuse(f"It adds to {about}, or takes from it.")
                raise NeedsBuffer(thing, [*before, *thing], max(len(thing) - len(before), 0))
            run.after |= {place: place.get() for place in places if change.about}


def raised(error: Any) -> Any:
    """Marks what the user's `raise` is given, as no accident of tracing."""
    if isinstance(error, type) and issubclass(error, BaseException):
        error = error()
    if isinstance(error, Exception) and _is_in_region():
        vars(error)[_MARK] = True
    return error


def _is_in_region() -> bool:
    frame = current_frame.get()
    return bool(frame and frame.region)


def _check_instead(error: Exception, observer: Handlers) -> None:
    parts = [*error.args, *vars(error).values()]
    given, frame = Contents(parts), active_frame()
    is_fixed = not (given.tracers or given.opaques or given.has_code or given.has_sizes or has_text(parts))
    location = getattr(error, "location", None) or failing_line(error)
    example = error.with_traceback(None) if is_fixed else None
    complaint = WithDetails(
        RaiseReached, f"{type(error).__name__} is raised.", location, details=(("example", example),)
    )
    if isinstance(error, CinnError):
        complaint = WithDetails(type(error), error.problem, location)
    CHECK.bind(full((), 1, dtypes.uint64), complaint=complaint)
    frame.trace.flow.may_raise = True
    observer.may_catch |= not is_fixed or observer.is_waiting()
    frame.trace.flow.may_bail |= isinstance(error, UnsupportedError)
