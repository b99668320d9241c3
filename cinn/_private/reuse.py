"""Lets `grad`, `vmap` and the Jacobians reuse their traces outside `jit`, through the same guards."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from cinn._private.compiling import staged
from cinn._private.dispatching import Dispatcher
from cinn._private.options import Options
from cinn.prim.base.errors import CinnError
from cinn.tracer.capture.strategy import Strategy
from cinn.tracer.core.experience import Experience
from cinn.tracer.core.frames import active_frame
from cinn.tracer.driver import Request
from cinn.tracer.staging.cutting import Progress

Function = Callable[..., Any]
_MOST_FUNCTIONS, _MOST_VARIANTS = 256, 16
# So that `grad(f)(x)` in a loop finds the traces of the round before. An entry goes when its function does.
_by_function: weakref.WeakKeyDictionary[Function, dict[Any, Reused]] = weakref.WeakKeyDictionary()


def reused_for(fun: Function, transform: Function, options: tuple[Any, ...]) -> Reused:
    """The caller must keep `fun` alive."""
    if not inspect.isfunction(fun) and not isinstance(fun, Dispatcher):
        return Reused(_Applied(lambda: fun, transform, options))
    variants, key = _by_function.setdefault(fun, {}), (transform, repr(options))
    if key not in variants:
        for table, most in ((variants, _MOST_VARIANTS), (_by_function, _MOST_FUNCTIONS)):
            with contextlib.suppress(RuntimeError, KeyError):  # Another thread is at it too.
                if len(table) > most:
                    del table[next(iter(table))]
    return variants.get(key) or variants.setdefault(key, Reused(_Applied(weakref.ref(fun), transform, options)))


class _Applied:
    """A transform of a function that it does not keep alive."""

    def __init__(self, fun: Callable[[], Any], transform: Function, options: tuple[Any, ...]) -> None:
        self._fun, self._transform, self._options = fun, transform, options

    @property
    def __wrapped__(self) -> Any:
        return self._fun()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fun = self._fun()
        if not active_frame().trace.eager:
            active_frame().trace.script.borrow(fun, "the function")
        return self._transform(fun, args, kwargs, *self._options)


class _TransformOptions(Options):
    def request(self, args: tuple[Any, ...], kwargs: dict[str, Any], history: Experience | None) -> Request:
        return dataclasses.replace(super().request(args, kwargs, history), is_transform=True)


class Reused(Dispatcher):
    """Its last resort is a trace for one call, which knows every value. That is no fault, so nothing warns of it."""

    def __init__(self, applied: _Applied) -> None:
        super().__init__(applied, _TransformOptions(applied, {}), lambda *a, **k: staged(applied, *a, **k))
        self._was_called = False

    @property
    def _may_run_plainly(self) -> bool:
        return True

    def _run_in_stages(self, strategy: Strategy, progress: Progress) -> Any:
        was_called, self._was_called = self._was_called, True  # For a single call, stages are not worth compiling.
        return (
            super()._run_in_stages(strategy, progress) if was_called else self._plain(*progress.args, **progress.kwargs)
        )

    def _note(self, *_: Any) -> None:
        pass

    def _warn(self, trouble: CinnError) -> None:
        pass
