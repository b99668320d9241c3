"""The Python code around a compiled graph: it finds the inputs, checks the guards and builds the result."""

from __future__ import annotations

import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

MISS: Any = object()  # What a script returns when the call is not one that it was traced for.


class Script:
    """Straight-line code, written as tracing goes. Objects enter it by `pin`, so no text of the user's is ever run.

    A script `in_stages` is split into several functions, which keep their variables in the dict `s`.
    """

    def __init__(self, in_stages: bool = False) -> None:
        self.in_stages = in_stages
        self.variables = 0  # how many it has
        self.namespace: dict[str, Any] = {"MISS": MISS}
        self._prologue: list[tuple[str, str | None]] = []  # (statement, the fault if it is a guard)
        self.late_guards: list[tuple[str, str]] = []  # (condition, fault)
        self._pins: dict[Any, str] = {}
        self._borrowed: list[tuple[Any, str]] = []
        self._watching: list[tuple[weakref.ref[Any], str]] = []
        self._names: dict[str, str] = {}
        self._required: set[str] = set()
        self._lengths: dict[str, tuple[str, str]] = {}  # the guard that an unpacking implies

    def pin(self, thing: Any) -> str:
        """A name for this very object."""
        kind = type(thing)  # Whether equal values are one object may differ from one trace to the next.
        key = (kind, thing) if kind in (int, str) else (kind, struct.pack("d", thing)) if kind is float else id(thing)
        name = self._pins.get(key)
        if name is None:
            name = self._pins[key] = f"c{len(self.namespace)}"
            self.namespace[name] = thing
        return name

    def variable(self) -> str:
        self.variables += 1
        return f"s[{self.variables}]" if self.in_stages else f"v{self.variables}"

    def let(self, expression: str, anew: bool = False) -> str:
        """A name for what `expression` gives at the start of the first stage that asks, or with `anew` of this one."""
        name = None if anew and self.in_stages else self._names.get(expression)
        if name is None:
            name = self._names[expression] = self.variable()
            self._prologue.append((f"{name} = {expression}", None))
        return name

    def replace(self, variable: str, expression: str) -> None:
        """Gives a variable another value, after the lines so far."""
        self._prologue.append((f"{variable} = {expression}", None))

    def unpack(self, expression: str, count: int, about: str) -> list[str]:
        """Names for the items of a sequence, whose length is thereby guarded."""
        names = [self.variable() for _ in range(count)]
        self._prologue.append((statement := f"[{', '.join(names)}] = {expression}", None))
        self._lengths[statement] = f"len({expression}) == {count}", about
        return names

    def require(self, condition: str, about: str) -> None:
        """Guards the trace. `about` names the thing that has changed if `condition` is false."""
        left, _, right = condition.partition(" is ")
        if left != right and condition not in self._required:
            self._required.add(condition)
            self._prologue.append((condition, about))

    def require_same(self, source: str, thing: Any, about: str, weakly: bool) -> None:
        """Guards that `source` is `thing`. With `weakly`, the script does not keep that alive."""
        if weakly:
            self.borrow(thing, about)
        self.require(f"{source} is {self.pin(thing)}", about)

    def borrow(self, thing: Any, about: str) -> None:
        """Makes `pin` hold `thing` weakly."""
        if id(thing) not in self._pins and type(thing).__weakrefoffset__:
            self._pins[id(thing)] = self.let(f"{self.pin(weakref.ref(thing))}()")
            self._borrowed.append((thing, about))

    def split(self) -> Script:
        """Ends a stage: its lines move to the script that this gives."""
        stage = Script(self.in_stages)
        stage.namespace, stage._lengths, stage._watching = self.namespace, self._lengths, self._watching
        stage._prologue, stage.late_guards, self._prologue, self.late_guards = self._prologue, self.late_guards, [], []
        return stage

    def let_go(self, expire: Callable[[Any], None]) -> None:
        """Stops keeping alive what is guarded weakly. `expire` is called when one of those things dies."""
        self._watching += [(weakref.ref(thing, expire), about) for thing, about in self._borrowed]
        for thing, _ in self._borrowed:
            del self._pins[id(thing)]
        self._borrowed.clear()

    @property
    def expired(self) -> str | None:
        """The subject of a guard whose object has died."""
        return next((about for reference, about in self._watching if reference() is None), None)

    def require_late(self, condition: str, about: str) -> None:
        """A guard that the fast way into compiled code implies, and that is tested only if that way is refused."""
        self.late_guards.append((condition, about))

    def function(self, body: Sequence[str], guarded: bool = True) -> Callable[..., Any]:
        """The prologue and then `body`. A prologue that raises is a miss: tracing again reports the user's line."""
        lines = [
            line if about is None else f"if not ({line}): return MISS"
            for line, about in self._prologue
            if guarded or about is None
        ]
        if guarded and lines:
            lines = ["try:", *(f" {line}" for line in lines), "except Exception: return MISS"]
        return self._define([*lines, *body])

    def explainer(self) -> Callable[..., str | None]:
        """A function that names what made a call miss, or gives None if every guard holds."""
        lines = [
            f" {line}" if about is None else f" if not ({line}): return {self.pin(about)}"
            for entry in (*self._prologue, *self.late_guards)
            for line, about in filter(None, (self._lengths.get(entry[0]), entry))
        ]
        return self._define(["try:", " pass", *lines, "except Exception: return 'the structure of an input'"])

    def guards_before(self, about: str) -> int:
        """The number of guards before the first one `about` this, or of all of them."""
        entries = (e for entry in self._prologue for e in (self._lengths.get(entry[0]), entry) if e and e[1])
        subjects = [subject for _, subject in entries]
        return subjects.index(about) if about in subjects else len(subjects)

    def evaluate(self, expression: str, variables: dict[int, Any]) -> Any:
        """For a script in stages, while its call runs."""
        return eval(_compiled(expression, "eval"), self.namespace, {"s": variables})

    def _define(self, lines: Sequence[str]) -> Callable[..., Any]:
        defined: dict[str, Any] = {}
        head = f"def run(args, kwargs{', s' * self.in_stages}):"
        exec(_compiled("\n ".join([head, *lines]), "exec"), self.namespace, defined)
        run: Callable[..., Any] = defined["run"]
        return run


@functools.lru_cache(64)
def _compiled(text: str, mode: str) -> CodeType:
    code: CodeType = compile(text, "<cinn call>", mode)
    return code
