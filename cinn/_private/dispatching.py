"""Finds the trace that serves a call, or makes one. A function that cannot be captured is called as it is."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from itertools import starmap
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from cinn._private.compiling import GraphCompiler
from cinn._private.options import Options
from cinn._private.plain import run_plainly, warn_of_python
from cinn._private.programs import CacheInfo, choose_target, executable_of, jit_is_disabled
from cinn._private.retracing import RetraceWatch
from cinn.prim.base.errors import CinnError, UnsupportedError
from cinn.prim.base.garbage import collector_paused
from cinn.prim.base.locks import Lock
from cinn.tracer.capture.strategy import Retry, Strategy
from cinn.tracer.core.dynamic import Axes
from cinn.tracer.core.experience import Experience
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.operands import is_cupy_array, static
from cinn.tracer.core.ported import as_jax_passes, is_ported
from cinn.tracer.core.script import MISS
from cinn.tracer.driver import trace_call
from cinn.tracer.eager import run_eagerly
from cinn.tracer.running import Uncaptured, as_trouble, may_be_ours, run_in_stages
from cinn.tracer.staging.calls import Run, TracedCall
from cinn.tracer.staging.cutting import Progress
from cinn.tracer.staging.tree import CallStage, runner

_MOST_SIGNATURES = 256  # of the top-level arguments
_MOST_TRACES = 64  # for one such signature
_tracing = current_frame.get
_FEW_BRANCHES, _MOST_BRANCHES = 16, 128  # of the traces that begin in mid-call
_ANY_SIZES = "any sizes"  # the signature of a trace that has made sizes symbolic by itself


class _Entry(NamedTuple):
    run: Run
    traced: TracedCall
    lowered: Any  # The compiler shares it for as long as some function holds it. Stages hold their own.


def _miss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


class Dispatcher:
    """The traces of `function`. `plain` makes a call that none can serve."""

    def __init__(self, function: Callable[..., Any], options: Options, plain: Callable[..., Any]) -> None:
        self._function, self._options, self._plain = function, options, plain
        self._lock = Lock()
        self.clear_cache()

    def clear_cache(self) -> None:
        self._last: Run = _miss
        self._entries: OrderedDict[Any, list[_Entry]] = OrderedDict()
        self._history = Experience()
        self._host = GraphCompiler(self._options.target)
        self._watch = RetraceWatch(self._function)
        self._hits = self._misses = self._resumed = 0
        self._trouble: CinnError | None = None  # why it runs as plain Python

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._hits, self._misses, self._host.kernels_compiled)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _tracing() is not None:
            return self._inline(args, kwargs)
        run = self._last
        result = run(args, kwargs)
        if result is MISS:
            return self._dispatch(args, kwargs, [run])
        self._hits += 1
        return result

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = _tracing()
        assert frame is not None
        keys = self._options.static(len(args))
        ported = is_ported(self._function)

        def passed(key: int | str, x: Any) -> Any:
            return static(x, "A static argument") if key in keys else as_jax_passes(x) if ported else x

        args, kwargs = tuple(starmap(passed, enumerate(args))), {name: passed(name, x) for name, x in kwargs.items()}
        with frame.trace.with_options(self._options.check_bounds, self._options.is_strict):
            return followed(self._function)(*args, **kwargs)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: list[Run]) -> Any:
        if jit_is_disabled():
            return self._plain(*args, **kwargs)
        signature = self._signature(args, kwargs)
        while True:
            for entry in self._candidates(signature):
                if entry.run not in tried:
                    tried.append(entry.run)
                    if (result := entry.run(args, kwargs)) is not MISS:
                        self._last = self._last if self._trouble and entry.lowered is None else entry.run
                        self._hits += 1
                        return result
            if self._trouble:
                return self._plain(*args, **kwargs)
            with self._lock:  # Threads that need the same trace wait for one of them to make it.
                if all(entry.run in tried for entry in self._candidates(signature)):
                    with collector_paused():
                        made = self._compile(signature, args, kwargs)
                    break
        if isinstance(made, Uncaptured):
            return self._run_plainly(args, kwargs, made)
        if isinstance(made, Strategy):
            return self._run_in_stages(made, Progress(args, kwargs))
        key, entry, executable = made
        return self._run_first(key, entry, executable, args, kwargs)

    def _candidates(self, signature: Any) -> list[_Entry]:
        return [*self._entries.get(signature, ()), *self._entries.get(_ANY_SIZES, ())]

    @property
    def _may_run_plainly(self) -> bool:
        return not self._options.is_strict and not self._history.needs_tracers

    def _run_first(
        self, key: Any, entry: _Entry, executable: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            result = entry.run(args, kwargs)
            if result is MISS:  # Code that is not followed has changed something that the trace read.
                result = entry.traced.runner(executable, guarded=False)(args, kwargs)
        finally:
            entry.traced.script.let_go(functools.partial(_expire, ref(self), key, ref(entry.traced)))
        if result is MISS:
            raise UnsupportedError(
                "An array changed its shape or dtype while the function was traced.", user_location()
            )
        return result

    def _run_in_stages(self, strategy: Strategy, progress: Progress) -> Any:
        """Traces the call, or the rest of it. No lock is held, since what it calls may come back here or wait."""
        args, kwargs, tree = progress.args, progress.kwargs, progress.done and progress.done.path[0]
        signature = self._signature(args, kwargs)
        self._misses += 1
        try:
            outcome = run_in_stages(self._options.request(args, kwargs, self._history), strategy, self._host, progress)
        except Uncaptured as uncaptured:
            failure = uncaptured
        else:
            if outcome.root is not None:
                tree, resume = outcome.root, functools.partial(_resume, ref(self))
                self._add(signature, _Entry(runner(tree, resume), tree.traced, None), args, kwargs)
            if tree is not None:
                outcome.script.let_go(functools.partial(_expire, ref(self), None, ref(tree.traced)))
            if outcome.trouble:
                self._give_up(outcome.trouble)
            elif outcome.root is None:
                self._count_resumed(progress)
            return outcome.result
        finally:
            if progress.is_outdated:
                self._drop_traces()
        if not self._may_run_plainly:
            raise failure.error
        return self._run_plainly(args, kwargs, failure)

    def _resume(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        done: CallStage | None,
        variables: Any,
        error: CinnError | None,
    ) -> Any:
        self._hits -= 1
        if error is not None and self._history.learn_from(error):
            self._drop_traces()
        if error is not None and not self._may_run_plainly:
            raise error
        if error is not None and (done is None or not done.is_committed):
            return run_plainly(self._plain, args, kwargs, error)
        assert done is not None
        self._history.traces += 1
        return self._run_in_stages(done.strategy, Progress(args, kwargs, done, variables, is_ending=error is not None))

    def _retry(self, target: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: CinnError) -> Any:
        """For a trace in one piece, whose compiled code has raised an error and has changed nothing."""
        if self._history.learn_from(error):
            self._drop_traces()
            return self(*args, **kwargs)
        if self._history.has_staged and self._may_run_plainly:
            return run_plainly(self._plain, args, kwargs, error)

        def prepare(traced: TracedCall) -> Any:
            return executable_of(traced.graph, target)

        # With every value known, errors are raised while the function is traced, where its handlers see them.
        return run_eagerly(self._function, args, kwargs, prepare, error.problem)

    def _drop_traces(self) -> None:
        self._last, self._entries = _miss, OrderedDict()

    def _count_resumed(self, progress: Progress) -> None:
        """`jit` must not cost a trace for each call."""
        self._resumed += 1
        is_costly = self._resumed >= _MOST_BRANCHES or self._resumed >= max(_FEW_BRANCHES, self._hits // 4)
        if is_costly and self._may_run_plainly:
            path = progress.done.path if progress.done else []
            name, location = max(path, key=lambda stage: len(stage.children)).place if path else ("A call", None)
            problem = f"What follows {name} keeps differing from call to call, so that each call would be traced anew."
            self._give_up(UnsupportedError(problem, location, "Apply cinn.jit to the parts before and after it."))

    def _run_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any], uncaptured: Uncaptured) -> Any:
        result = run_plainly(self._plain, args, kwargs, uncaptured.error)
        if uncaptured.trouble:
            self._give_up(uncaptured.trouble)
        else:
            self._count_resumed(Progress(args, kwargs))
        return result

    def _give_up(self, trouble: CinnError) -> None:
        """From now on, a call that no trace in one piece serves is made by Python."""
        if self._trouble or not self._may_run_plainly:
            return
        self._trouble = UnsupportedError(trouble.problem, trouble.location, trouble.advice)  # It holds no frames.
        whole = {key: [x for x in entries if x.lowered is not None] for key, entries in list(self._entries.items())}
        self._entries = OrderedDict((key, entries) for key, entries in whole.items() if entries)
        plain = self._plain
        self._last = _miss if self._entries else lambda args, kwargs: plain(*args, **kwargs)
        self._warn(self._trouble)

    def _warn(self, trouble: CinnError) -> None:
        warn_of_python(self._function, trouble)

    def _forget(self, signature: Any, traced: TracedCall) -> None:
        """Drops a trace that can serve no more calls. The collector may call this in the middle of another method."""
        self._last = _miss
        for key in list(self._entries) if signature is None else [signature]:
            if entries := self._entries.get(key):
                self._entries[key] = [entry for entry in entries if entry.traced is not traced]
        self._watch.forget(traced)

    def _signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        static, dynamic = self._options.static(len(args)), self._options.dynamic(len(args))
        given: tuple[tuple[int | str, Any], ...] = (*enumerate(args), *kwargs.items())
        return *kwargs, *(_outline(x, key in static, dynamic.get(key)) for key, x in given)

    def _compile(self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A new entry with its key and its executable, or else the strategy for stages, or why there is neither."""
        self._history.traces += 1
        try:
            traced = trace_call(self._options.request(args, kwargs, self._history))
        except Retry as needed:
            return needed.strategy
        except Exception as error:
            if not may_be_ours(error) or not self._may_run_plainly:
                raise
            return Uncaptured(error, as_trouble(error))
        self._host.begin(traced)
        executable, lowered = self._host.prepare(traced, is_reused=True)
        target = choose_target(self._options.target, traced.on_device)
        retry = None if self._options.donated else functools.partial(_retry, ref(self), target)
        entry = _Entry(traced.runner(executable, executable.try_call, retry=retry), traced, lowered)
        self._misses += 1
        return self._add(signature, entry, args, kwargs), entry, executable

    def _add(self, signature: Any, entry: _Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = _ANY_SIZES if entry.traced.has_chosen_sizes else signature
        self._entries[key] = [entry, *self._entries.pop(key, ())][:_MOST_TRACES]
        if len(self._entries) > _MOST_SIGNATURES:
            self._entries.popitem(last=False)
        self._last = entry.run
        self._note(entry.traced, args, kwargs)
        return key

    def _note(self, traced: TracedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._watch.note(traced, args, kwargs, self._options.static(len(args)))


def _expire(function: ref[Dispatcher], signature: Any, trace: ref[TracedCall], _: Any) -> None:
    if (jitted := function()) is not None and (traced := trace()) is not None:
        jitted._forget(signature, traced)


def _resume(function: ref[Dispatcher], *call: Any) -> Any:
    return function()._resume(*call)  # type: ignore[union-attr]


def _retry(function: ref[Dispatcher], *call: Any) -> Any:
    return function()._retry(*call)  # type: ignore[union-attr]


def _outline(x: Any, is_static: bool, dynamic: Axes | None) -> Any:
    """Narrows the search for a trace; its guards decide."""
    kind = type(x)
    if is_static and kind in (int, float, str):
        return x
    if kind is not np.ndarray and not is_cupy_array(x):
        return kind
    if not dynamic:
        return kind, x.shape, x.dtype
    return (
        kind,
        tuple(None if n in dynamic or n - x.ndim in dynamic else size for n, size in enumerate(x.shape)),
        x.dtype,
    )
