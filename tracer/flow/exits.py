"""The `break`, `continue` and `return` statements that a compiled branch may have taken."""

from __future__ import annotations

import functools
import operator
from types import CellType
from typing import Any

from cinn.tracer.capture.journal import Holder
from cinn.tracer.flow.conditions import Truth, not_
from cinn.tracer.syntax.liveness import RETURN, continue_code


class Exits:
    """Such an exit is *pending*: what follows it runs only where its flag is false.

    The flags and the `value` of a `return` are in cells, and so leave a branch or a loop as variables do.
    """

    def __init__(self, depth: int) -> None:
        codes = range(RETURN, continue_code(depth) + 1)
        self.flags = {code: Holder(CellType(False), None, "an exit") for code in codes}
        self.value = Holder(CellType(), None, "the result")

    def take(self, code: int, value: Any) -> None:
        self.flags[code].set(True)
        if code == RETURN:
            self.value.set(value)

    def pending(self) -> dict[int, Any]:
        return {code: flag for code, holder in self.flags.items() if (flag := holder.get()) is not False}

    def clear(self, *codes: int) -> None:
        """With no codes, all of them."""
        for code in codes or self.flags:
            self.flags[code].set(False)

    def is_clear(self) -> Truth:
        flags = list(self.pending().values())
        if not flags or any(flag is True for flag in flags):
            return not flags
        return not_(functools.reduce(operator.or_, flags))

    def after_step(self, depth: int) -> Truth:
        """Whether a loop goes on."""
        self.clear(continue_code(depth))
        if (is_clear := self.is_clear()) is True:
            self.clear()
        return is_clear

    def resolve(self) -> bool:
        """Lets Python see which exit was taken, and says whether it was none."""
        for code, flag in self.pending().items():
            self.flags[code].set(bool(flag))
        return not self.pending()
