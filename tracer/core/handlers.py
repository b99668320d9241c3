"""`try` statements in traced code, which catch errors while it is traced and no longer when it runs compiled."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from cinn.prim.base.errors import CinnError, ConcretizationError, UnsupportedError
from cinn.prim.core.ir import Node
from cinn.prim.ops.checks import CHECK
from cinn.tracer.core.frames import active_frame, concrete, current_frame, is_known, runs_once
from cinn.tracer.core.locations import Observer, current_observer, is_passed_over

_OUR_NAMES = {error.__name__ for error in (CinnError, ConcretizationError, UnsupportedError)}


@functools.lru_cache(1024)
def _protected(code: CodeType) -> list[range]:
    """The offsets at which an exception goes to a handler."""
    return [range(entry.start, entry.end) for entry in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]


def is_handled() -> bool:
    """Whether the traced code might catch an error that is raised now."""
    observer = current_observer.get()
    return isinstance(observer, Handlers) and observer.is_waiting()


class Handlers(Observer):
    """Watches the code that is called from the Python frame `top`."""

    def __init__(self, top: FrameType) -> None:
        self._top = id(top)
        self._refusals: list[CinnError] = []
        self.may_catch = False  # whether the function might catch an error that its compiled code raises

    def refused(self, error: CinnError) -> None:
        if error not in self._refusals:
            self._refusals.append(error)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For an attempt that may be discarded, with the refusals in it. One that its code swallows ends it."""
        outer, self._refusals = self._refusals, []
        try:
            yield
            self.raise_swallowed()
        finally:
            self._refusals = outer

    def raise_swallowed(self) -> None:
        """A handler that is meant for NumPy's errors must not steer the trace by catching one that NumPy lacks."""
        refusals, self._refusals = self._refusals, []
        for error in refusals:
            catcher = error.__traceback__ and error.__traceback__.tb_frame.f_code
            if catcher and not is_passed_over(catcher.co_filename) and _OUR_NAMES.isdisjoint(catcher.co_names):
                error.add_note(f"`{catcher.co_name}` caught this error, which NumPy would not have raised.")
                raise error

    def recorded(self, effects: list[Node], start: int) -> None:
        """Makes the new checks at once if a handler is waiting and their values are known."""
        checks = [node for node in effects[start:] if node.primitive is CHECK]
        if any(node.params["complaint"].error is UnsupportedError for node in checks):
            active_frame().trace.flow.may_bail = True
        if not checks or not self.is_waiting():
            return
        for node in checks:
            if not runs_once(current_frame.get()) or not is_known(node.inputs[0], guard=False):
                self.may_catch = True
            elif (fault := concrete(node.inputs[0], "")).any():
                del effects[effects.index(node) :]
                CHECK.evaluate(fault, **node.params)

    def is_waiting(self) -> bool:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame) != self._top:
            code = frame.f_code
            if not is_passed_over(code.co_filename) and any(frame.f_lasti in span for span in _protected(code)):
                return True
            frame = frame.f_back
        return False
