"""Traces a call that runs in stages, from its start or from the stage at which it has met a new case."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from cinn.prim.base.errors import CinnError, ConcretizationError, UnsupportedError
from cinn.tracer.capture.logs import LogIsRead
from cinn.tracer.capture.strategy import Abandoned, Retry, Strategy
from cinn.tracer.core.locations import failing_line
from cinn.tracer.core.script import Script
from cinn.tracer.driver import Attempt, Request, first_attempt
from cinn.tracer.staging.cutting import Backend, Progress, Spoiled
from cinn.tracer.staging.stages import Stages
from cinn.tracer.staging.tree import CallStage


class Outcome(NamedTuple):
    result: Any
    root: CallStage | None  # if the call has made a new tree
    script: Script
    trouble: CinnError | None  # why the function should run as plain Python from now on


class Uncaptured(Exception):
    """Nothing has happened yet, so plain Python can make the whole call. With `trouble`, so must later ones."""

    def __init__(self, error: BaseException, trouble: CinnError | None) -> None:
        self.error, self.trouble = error, trouble


def as_trouble(error: BaseException) -> CinnError | None:
    """The cause of a failed trace, as it is told to the user if the function turns out to run well as plain Python."""
    if isinstance(error, CinnError):
        return error
    if isinstance(error, Retry | LogIsRead):
        return None
    return UnsupportedError(f"Tracing raised {type(error).__name__}: {error}", failing_line(error))


def may_be_ours(error: BaseException) -> bool:
    """Whether a failure may come from a stand-in, and not be the function's own."""
    return isinstance(error, ConcretizationError | UnsupportedError | TypeError | AttributeError)


def run_in_stages(request: Request, strategy: Strategy, host: Backend, progress: Progress) -> Outcome:
    history = request.history
    assert history is not None
    attempt = first_attempt(request, dataclasses.replace(strategy, logs=history.logs) if progress.done else strategy)
    while True:
        start, stages = progress.done, Stages(attempt.reader, host, progress)
        try:
            result = attempt.run_in_stages(stages)
        except (Exception, Abandoned) as raised:
            error, is_passing = _cause(raised)
            if progress.is_ending and isinstance(error, Retry):
                raise UnsupportedError(
                    "The function would have to be traced again, after it has had effects."
                ) from None
            if progress.is_ending:
                if stages.finish is not None:
                    error.args = stages.finish.result(error.args)
                raise error from error.__cause__
            attempt = _next_attempt(attempt, progress, error, is_passing)
        else:
            break
    if progress.steps:
        progress.steps[0].traced.unstaged = attempt.unstaged()
    first = stages.first if stages.is_reusable else None
    if first is not None and start is not None:
        start.children = (*start.children, first)
    return Outcome(result, first if start is None else None, attempt.trace.script, progress.trouble)


def _cause(error: BaseException) -> tuple[BaseException, bool]:
    """The error that ended an attempt, and whether it is one of this call alone."""
    if isinstance(error, Spoiled):
        return error.error, isinstance(error.error, CinnError) or not may_be_ours(error.error)
    return error.args[0] if type(error) is Abandoned else error, False


def _next_attempt(failed: Attempt, progress: Progress, error: BaseException, is_passing: bool) -> Attempt:
    request, strategy = failed.request, failed.reader.strategy
    assert request.history is not None
    if is_passing and request.history.learn_from(error):
        progress.is_outdated = True
    following = None if is_passing and isinstance(error, CinnError) else failed.after(error)
    trouble = None if is_passing else as_trouble(error)
    if progress.steps is not None or progress.done is None or not progress.done.is_committed:
        if following is None:
            raise Uncaptured(error, trouble)
        progress.done, progress.variables = None, {}
        del (progress.steps or [])[:]
        return following
    if following is None:
        progress.trouble = trouble
    else:  # The next call's trace knows better.
        learned = following.reader.strategy
        request.history.logs &= learned.logs
        request.history.unstaged |= learned.unstaged
        progress.is_outdated |= learned.unstaged != strategy.unstaged
        request.history.fix(learned.fixed or (failed.trace.dynamic.chosen if failed.trace.dynamic else ()))
        if (learned.spans, learned.sentinels) != (strategy.spans, strategy.sentinels):
            progress.trouble = UnsupportedError("Arrays that overlap, or a test with `is`, follow a call of Python.")
    progress.is_ending = True
    return first_attempt(request, strategy)
