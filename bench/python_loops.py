"""Python's own loops beside Numba, what their gradients cost, and how the first call grows with the steps."""

from __future__ import annotations

import copy
import gc
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import cinn
from bench.machine import Machine
from bench.programs.numba_programs import PROGRAMS, SMOOTH
from bench.report import Report
from bench.timing import assert_agree, seconds

Function = Callable[..., Any]


def _timed(function: Function, args: tuple[Any, ...]) -> tuple[float, Any]:
    """On copies, since several of the programs change their arguments."""
    args, start = copy.deepcopy(args), time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, (result, [x for x in args if isinstance(x, np.ndarray)])


def _race(functions: list[Function], args: tuple[Any, ...]) -> list[float]:
    rounds = [[statistics.median(_timed(f, args)[0] for _ in range(5)) for f in functions] for _ in range(3)]
    return list(map(min, zip(*rounds)))


def _loss(kernel: Function) -> Function:
    def loss(x: Any, *rest: Any) -> Any:
        result = kernel(x.copy(), *rest)
        return np.sum(np.sin(result[0] if isinstance(result, tuple) else result))

    return loss


def python_loops(machine: Machine, report: Report) -> None:
    numba, speeds, starts, gradients = importlib.import_module("numba"), [], [], []
    for jit in (cinn.jit, numba.njit):  # Neither is timed on loading its compiler.
        jit(lambda x: x + 1)(np.ones(3))
    for name, (kernel, make_args) in PROGRAMS.items():
        args, versions = make_args(), [cinn.jit(kernel), numba.njit(kernel)]
        gc.collect()  # With the peers' modules loaded, a full collection would outlast a first call.
        (our_first, got), (their_first, want) = (_timed(f, args) for f in versions)
        assert_agree(got, want, name)
        ours, theirs = _race(versions, args)
        speeds.append(theirs / ours)
        starts.append(their_first / our_first)
        cells = {"Program": f"`{name}`", "cinn": f"{1e3 * ours:.2f}", "Speed-up": f"{speeds[-1]:.2f}×"}
        cells |= {"First call": f"{starts[-1]:.1f}×", "With its gradient": ""}
        if kernel in SMOOTH:
            value, both = _race([cinn.jit(_loss(kernel)), cinn.jit(cinn.value_and_grad(_loss(kernel)))], args)
            gradients.append(value / both)
            cells["With its gradient"] = f"{both / value:.1f}× the time"
        report.row("Python's loops against Numba, ms", cells)
    report.judge("Python's loops, against Numba", speeds, 2.0, 0.8)
    report.judge("Their first call, against Numba's", starts, 1.0, 0.3)
    report.judge("Their value alone, as a share of the time with the gradient", gradients, 0.2, 0.05)


def _oscillator(steps: int, damping: float) -> Function:
    def f(state: Any) -> Any:
        x, v = state[0], state[1]
        for _ in range(steps):
            v -= 1e-3 * (x + damping * v)
            x += 1e-3 * v
        return x

    return f


def first_call_growth(machine: Machine, report: Report) -> None:
    """Each function has another constant, so that no cache serves it."""
    times: dict[int, list[float]] = {100: [], 100_000: []}
    for number, steps in enumerate([*times] * 7):
        compiled = cinn.jit(_oscillator(steps, 0.1 + number))
        times[steps].append(seconds(lambda compiled=compiled: compiled(np.ones(2))))  # type: ignore[misc]
    growth = statistics.median(times[100_000]) / statistics.median(times[100])
    report.bar("The first call, from 100 to 100,000 steps", "at most 1.5×", f"{growth:.2f}×", growth <= 1.5)
