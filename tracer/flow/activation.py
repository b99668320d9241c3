"""One call of a rewritten function. At each loop and branch it decides whether Python or compiled code runs that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from cinn.prim.base import limits
from cinn.prim.base.errors import Location
from cinn.tracer.capture.journal import Holder
from cinn.tracer.core.bailing import Statement
from cinn.tracer.core.frames import active_frame, can_look_at, current_frame
from cinn.tracer.core.locations import located, noted
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.flow import numbers
from cinn.tracer.flow.attempts import Declined, Unsettled, attempted, note_fallback
from cinn.tracer.flow.branching import branch
from cinn.tracer.flow.conditions import Truth, decide, fork, later, traced_truth, truth
from cinn.tracer.flow.counting import FEW_STEPS, Count
from cinn.tracer.flow.exits import Exits
from cinn.tracer.flow.regions import ABSENT, Region, Unstageable
from cinn.tracer.flow.rolling import PythonLoop, Rolling
from cinn.tracer.flow.walks import Walk, iterable, walk_of
from cinn.tracer.syntax.liveness import NORMAL, RETURN, break_code, continue_code
from cinn.tracer.syntax.rewriting import SiteTable
from cinn.tracer.syntax.statements import Site

_MOST_PEELED = 2  # steps that Python runs, for the types of a loop's variables to settle
_SAMPLED_STEPS = 16  # of an unrolled loop, from which its size is judged


class Activation:
    """Its public methods are what `syntax.statements` writes calls of, with the number of a site."""

    END, BREAK, CONTINUE = object(), object(), object()  # how a block has ended, unless by `return`

    def __init__(self, table: SiteTable, variables: FunctionType) -> None:
        self._table, self._globals = table, variables.__globals__
        self._cells = dict(zip(variables.__code__.co_freevars, variables.__closure__ or ()))
        self._exits = Exits(table.depth)
        self._was_staged = False

    def test(self, number: int, condition: Any) -> bool:
        """Whether Python is to run the first block of an `if`."""
        site, flag = self._table.sites[number], truth(condition)
        ways = [partial(self._run, site, block) for block in (0, 1)]
        outcome = flag if isinstance(flag, bool) else self._branch(site, flag, *ways)
        self._was_staged = outcome is None
        return bool(outcome)

    def is_false(self) -> bool:
        return not self._was_staged

    def goes_on(self, number: int) -> bool:
        """Whether Python is to run the rest of a block."""
        return self._unless_left(self._table.sites[number], self._exits.is_clear(), None)

    def end_loop(self, number: int) -> None:
        self._exits.clear(break_code(self._table.sites[number].depth))

    def returned(self) -> Any:
        return self._exits.value.get()

    def items(self, number: int, thing: Any) -> Iterator[Any]:
        """Those of the items of a `for` that Python is to run."""
        site, walk = self._table.sites[number], walk_of(thing)
        is_short = walk is not None and self._is_short(site, walk)
        wait: float | None = math.inf if walk is None or is_short else 0
        done, items, start = 0, None, _operations()
        while (is_clear := self._exits.after_step(site.depth)) is not False:
            if wait is not None and (done >= wait or (is_short and is_clear is not True)):
                wait, is_short = self._rolled(site, walk, done, is_clear), False
            if wait is None:
                return
            items = iter(iterable(thing)) if items is None else items
            if is_clear is not True and type(thing) not in (Walk, range, tuple, list, Tracer, str):
                self._exits.resolve()  # To take another item may have an effect.
                continue
            if (item := next(items, ABSENT)) is ABSENT:
                return
            done += 1
            if walk and done == _SAMPLED_STEPS and type(walk.count) is int:
                _check_length((_operations() - start) * walk.count // done, self._statement(site))
            if self._unless_left(site, is_clear, item):
                yield item

    def steps(self, number: int) -> Iterator[None]:
        """The same for a `while`."""
        site, done, wait = self._table.sites[number], 0, 0.0
        while (is_clear := self._exits.after_step(site.depth)) is not False:
            flag = self._tested(site, is_clear)
            if not isinstance(flag, bool) and isinstance(flag.weak, PythonScalar):
                flag = bool(flag)
            if flag is not False and (done >= wait or (wait < math.inf and flag is not True)):
                if (again := self._rolled(site, None, done, flag)) is None:
                    return
                wait = again
            if not flag:
                self._exits.resolve()
                return
            self._exits.clear()
            done += 1
            yield None

    # Blocks.

    def _block(self, site: Site, number: int) -> FunctionType:
        code = self._table.block(site, number, list(self._cells))
        return FunctionType(code, self._globals, None, None, tuple(self._cells[name] for name in code.co_freevars))

    def _run(self, site: Site, number: int, item: Any = None) -> None:
        self._exits.clear()
        if site.blocks[number] and (end := self._block(site, number)(self, item)) is not self.END:
            codes = {id(self.BREAK): break_code(site.depth), id(self.CONTINUE): continue_code(site.depth)}
            self._exits.take(codes.get(id(end), RETURN), end)

    def _statement(self, site: Site) -> Statement:
        what = "The code after a branch that may leave" if site.kind == "rest" else f"This `{site.kind}`"
        return Statement(what, Location(self._table.file, site.line), site.column)

    def _variables(self, names: Iterable[str]) -> list[Holder]:
        return [Holder(self._cells[x], None, f"the variable `{x}`") for x in sorted(names) if x in self._cells]

    def _roots(self, site: Site) -> list[Any]:
        return [*self._variables(site.names.mentioned), *self._exits.flags.values(), self._exits.value]

    def _unread(self, site: Site, has_left: bool = False) -> set[Holder]:
        """The variables that nothing will read after a block that has just ended."""
        pending = self._exits.pending()
        codes = [code for code, flag in pending.items() if flag is True] or [*pending, *[NORMAL] * (not has_left)]
        live = frozenset().union(*(site.live.get(code, site.names.assigned) for code in codes))
        return {*self._variables(site.names.assigned - live), *[self._exits.value] * (RETURN not in codes)}

    def _branch(
        self, site: Site, flag: Tracer, if_true: Callable[[], None], if_false: Callable[[], None] | None
    ) -> bool | None:
        """None once it is compiled, and otherwise the truth of `flag`. With no second way, an exit has been taken."""
        statement, unread = (
            self._statement(site),
            [partial(self._unread, site), partial(self._unread, site, not if_false)],
        )
        try:
            _check_unpinned(site, statement)
            branch(statement, flag.read(), (if_true, if_false or (lambda: None)), self._roots(site), unread)
        except Unstageable as error:
            failure = error
        else:
            return None
        return decide(statement, flag, failure)

    def _unless_left(self, site: Site, is_clear: Truth, item: Any) -> bool:
        """Whether Python is to run a block that a pending exit would pass over."""
        if isinstance(is_clear, bool):
            return is_clear
        return (
            self._branch(site, is_clear, partial(self._run, site, 0, item), None) is not None and self._exits.resolve()
        )

    def _tested(self, site: Site, is_clear: Truth) -> Truth:
        """The test of a `while`, which is not made after an exit."""
        test = partial(self._block(site, 1), self, None)
        flag: Truth = fork(is_clear, lambda: traced_truth(later(test)), lambda: False, self._roots(site))
        return flag

    # Loops.

    def _is_short(self, site: Site, walk: Walk) -> bool:
        """Whether to unroll a loop unseen. A count that is an argument is guarded, until it has had several values."""
        count, most = walk.count, 1 if site.has_loop else FEW_STEPS
        if type(count) is Tracer and isinstance(scalar := count.weak, PythonScalar):
            trace = active_frame().trace
            number = trace.outside.decide(lambda: scalar.number)
            return number == 0 or (number <= most and not trace.varies((self._statement(site), "steps"), str(number)))
        return type(count) is int and count <= most

    def _rolled(self, site: Site, walk: Walk | None, done: int, begins: Truth) -> float | None:
        """None once the rest of the loop is compiled. Otherwise, after how many steps of Python's to try again."""
        if current_frame.get() is None or (walk and type(walk.count) is int and walk.count <= done):
            return math.inf
        statement, count = self._statement(site), located(Count.of)(walk and walk.count, done)
        loop = self._loop(site, walk, done, begins, count)
        loop.may_peel = done < _MOST_PEELED and count.is_positive and begins is True

        def roll(region: Region) -> None:
            Rolling(loop, region).roll()

        try:
            _check_unpinned(site, statement)
            attempted(statement, [*self._roots(site), *loop.sources], roll, count.about)
        except Declined as declined:
            return done + max(declined.steps, 1)
        except Unstageable as error:
            if isinstance(error, Unsettled) and loop.may_peel:
                return done + 1
            needed = begins if walk is None else walk.count
            if type(needed) is Tracer and not can_look_at(needed.read()):
                raise noted(error) from None
            note_fallback(statement, error, "unrolled")
            return math.inf
        return None

    def _loop(self, site: Site, walk: Walk | None, done: int, begins: Truth, count: Count) -> PythonLoop:
        names, exits = site.names, self._exits

        def step(index: Tracer) -> Truth:
            moved = numbers.traced(index.read() + done, True, True) if done else index
            self._run(site, 0, walk and located(walk.item)(moved))
            is_clear = exits.after_step(site.depth)
            return is_clear if walk else self._tested(site, is_clear)

        flags, pending = [exits.flags[code] for code in (break_code(site.depth), RETURN)], exits.pending()
        leaving = (site.live[break_code(site.depth)] | site.live[RETURN]) & names.assigned
        between = names.assigned & (site.live[NORMAL] | leaving if pending else site.live[NORMAL])
        return PythonLoop(
            step,
            count,
            begins,
            between=self._variables(between),
            outgoing=[*self._variables(leaving - between), *flags, exits.value],
            dead=self._variables(names.assigned - between - leaving),
            flags=[*flags, *[exits.value] * (RETURN in pending)],
            rebound=set(self._variables(names.rebound)),
            updated=[holder.get() for holder in self._variables(names.updated - names.rebound)],
            ignored=partial(self._unread, site),
            sources=walk.sources if walk else (),
        )


def _operations() -> int:
    frame = current_frame.get()
    return frame.trace.operations if frame else 0


def _check_length(operations: int, statement: Statement) -> None:
    """A loop that is far too long to unroll is refused after its first few steps."""
    if operations > limits.MOST_OPERATIONS:
        error = limits.too_many_operations(statement.location)
        if note := active_frame().trace.flow.unstaged.get(statement):
            error.problem = f"{statement.what} is too long to unroll, and cannot be compiled. {note.why}"
        raise noted(error)


def _check_unpinned(site: Site, statement: Statement) -> None:
    if site.is_pinned:
        raise Unstageable.of(statement, "It leaves a `try` that has a `finally`.")
