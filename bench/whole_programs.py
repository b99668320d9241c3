"""Everyday expressions against NumPy and SciPy, whole programs against jax.jit, and two first calls."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from statistics import geometric_mean
from typing import Any

import numpy as np

import cinn
from bench.machine import Machine
from bench.report import Report
from bench.timing import assert_agree, on_host, race, seconds

_FIRST_IN_PROCESS = """
import importlib, sys, time, numpy
x, start = numpy.ones((100, 100), "f4"), time.perf_counter()
jit, xp = importlib.import_module(sys.argv[1]).jit, importlib.import_module(sys.argv[1] + ".numpy")
imported = time.perf_counter()
numpy.asarray(jit(lambda x: xp.tanh(x * 2).sum(1))(x))
print(time.perf_counter() - imported, time.perf_counter() - start)
"""


def everyday(machine: Machine, report: Report) -> None:
    from bench.programs.routines import KINDS, program

    speeds: dict[str, float] = {}
    for kind, expressions in KINDS.items():
        for expression in expressions:
            function, args = program(expression)
            calls = {"NumPy": functools.partial(function, *args), "cinn": functools.partial(cinn.jit(function), *args)}
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                assert_agree(calls["cinn"](), calls["NumPy"](), expression)
                times = race(calls, rounds=2)
            speeds[expression] = times["NumPy"] / times["cinn"]
        mean, worst = geometric_mean(map(speeds.__getitem__, expressions)), min(expressions, key=speeds.__getitem__)
        cells = {"Kind": kind, "Expressions": str(len(expressions)), "Speed-up": f"{mean:.2f}×"}
        report.row("Everyday expressions", cells | {"Worst": f"{speeds[worst]:.2f}× for `{worst}`"})
    report.judge("Everyday expressions, against NumPy and SciPy", list(speeds.values()), 2.0, 0.8)


def jax_programs(machine: Machine, report: Report) -> None:
    import cinn.jax

    jax, speeds, starts = machine.jax, [], []

    def finished(function: Any, args: Any) -> Any:
        return jax.tree.leaves(jax.block_until_ready(function(*args)))

    with jax.enable_x64(False):
        from bench.programs.jax_programs import PROGRAMS

        for make in PROGRAMS:
            function, args = make()
            jits = {"cinn": cinn.jax.jit, "jax.jit": jax.jit}
            calls = {
                name: functools.partial(finished, jit(functools.partial(function)), args) for name, jit in jits.items()
            }
            first = {name: seconds(call) for name, call in calls.items()}
            # The results are compared as one vector, since a gradient that should be zero is all rounding error.
            got, want = (np.concatenate([x.ravel() for x in on_host(call())]) for call in calls.values())
            assert_agree(got, want, make.__name__)
            times = race(calls)
            speeds.append(times["jax.jit"] / times["cinn"])
            starts.append(first["jax.jit"] / first["cinn"])
            cells = {"Program": f"`{make.__name__}`", **{name: f"{1e3 * time:.2f}" for name, time in times.items()}}
            cells |= {
                "Speed-up": f"{speeds[-1]:.2f}×",
                "First call": f"{1e3 * first['cinn']:.0f} ({1e3 * first['jax.jit']:.0f})",
            }
            report.row("Programs on JAX and Flax, ms", cells)
    report.judge("Programs on JAX and Flax, against jax.jit", speeds, 2.0, 0.95)
    report.judge("Their first call, against jax.jit's", starts, 2.0, 0.7)


def first_in_process(machine: Machine, report: Report) -> None:
    """The least of three runs, each with an empty cache of kernels."""

    def run(library: str) -> list[float]:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"CINN_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
            output = subprocess.check_output([sys.executable, "-c", _FIRST_IN_PROCESS, library], env=environment)
        return list(map(float, output.split()))

    (ours, our_whole), (theirs, their_whole) = (min(run(library) for _ in range(3)) for library in ("cinn", "jax"))
    measured = f"{ours:.2f} s against {theirs:.2f}; with the imports {our_whole:.2f} against {their_whole:.2f}"
    report.bar("The first call in a process, against jax.jit's", "no slower", measured, ours <= theirs)


def many_leaves(machine: Machine, report: Report) -> None:
    def adam(leaves: Any, step: int) -> Any:
        results = []
        for weight, slope, mean, square in leaves:
            mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope * slope
            change = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
            results.append((weight - 1e-3 * change, mean, square))
        return results

    leaves = [[np.ones((8 + n % 10, 16)[: 1 + n % 2], np.float32) for _ in range(4)] for n in range(5000)]
    start = time.perf_counter()
    result = cinn.jit(adam)(leaves, 3)
    took = time.perf_counter() - start
    assert_agree(result[-10:], adam(leaves[-10:], 3), "Adam")
    report.bar("The first call of Adam on 5,000 leaves", "under 5 s", f"{took:.1f} s", took < 5)
