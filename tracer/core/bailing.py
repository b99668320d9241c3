"""The errors with which compiled loops and branches end a call, and what a trace knows about those statements."""

from __future__ import annotations

import dataclasses
import types
from collections import Counter
from typing import Any, NamedTuple

from cinn.prim.base.errors import CinnError, IndexingError, Location
from cinn.prim.ops.checks import Complaint


class Statement(NamedTuple):
    """A loop or a branch of the user's. `what` names it in a sentence."""

    what: str
    location: Location | None
    column: int = 0


class Fallback(NamedTuple):
    """For `explain`: a statement that Python runs while the function is traced, or between its stages."""

    location: Location | None
    how: str
    why: str


@dataclasses.dataclass
class Flow:
    """The loops and branches of one trace."""

    is_off: str | None = None  # why none is compiled
    staged: set[Statement] = dataclasses.field(default_factory=set)
    unstaged: dict[Statement, Fallback] = dataclasses.field(default_factory=dict)
    failures: Counter[Statement] = dataclasses.field(default_factory=Counter)
    showing: set[Statement] = dataclasses.field(default_factory=set)  # those with a `print` or the like inside
    may_bail: bool = False  # whether compiled code may meet a case that it has to leave to Python
    may_raise: bool = False  # whether it may reach one of the user's `raise` statements
    has_draws: bool = False  # whether it advances a NumPy Generator
    has_choices: bool = False  # whether any value's type depends on the run
    has_options: bool = False  # whether any such value may be None
    has_unseen_tests: bool = False  # whether code that could not be rewritten may test for None
    seeds_used: list[Any] = dataclasses.field(default_factory=list)  # see `Weak.seed`
    stand_ins: list[Any] = dataclasses.field(default_factory=list)  # weak references to what Python may need for real
    verdicts: list[Any] = dataclasses.field(default_factory=list)  # functions to call before the trace or a stage ends


class OutOfBounds(IndexingError):
    """For an index that is known. In a compiled branch it becomes a check."""


class ListOverflow(CinnError):
    """A list has outgrown the `rows` that its buffer was compiled with. The call is traced again with more."""

    rows = 0


class RaiseReached(CinnError):
    """Compiled code has reached one of the user's `raise` statements."""

    example: BaseException | None = None  # None if only Python can make the exception

    def exception(self) -> BaseException:
        """A new one, whose traceback ends at the user's line."""
        if self.example is None:
            return self
        made = type(self.example).__new__(type(self.example), *self.example.args)
        made.args, made.__dict__ = self.example.args, dict(vars(self.example))
        file, line = self.location or ("<unknown>", 1)
        code = _raise.replace(co_filename=file, co_firstlineno=line, co_name="<compiled>")
        try:
            types.FunctionType(code, {})(made)
        except BaseException as error:
            return error
        return made


_raise = compile("def f(error): raise error", "", "exec").co_consts[0]


@dataclasses.dataclass(frozen=True)
class WithDetails(Complaint):
    """Gives its error more attributes."""

    details: tuple[tuple[str, Any], ...] = ()

    def about(self, fault: int) -> CinnError:
        error = self.error(self.message, self.location)
        vars(error).update(self.details)
        return error
