"""How the first call's time and memory grow with a program's length: `python -m bench.limits`."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from typing import Any

import numpy as np

import cinn


def chain(x: Any, steps: int) -> Any:
    for _ in itertools.repeat(None, steps):  # This is unrolled.
        x = np.sin(x) * 1.5
    return x


def stencil(x: Any, steps: int) -> Any:
    x = x.copy()
    for _ in itertools.repeat(None, steps):  # This is unrolled.
        x[1:-1] += 0.1 * (x[2:] - x[:-2])
    return x


def gradient(x: Any, steps: int) -> Any:
    def normalised(x: Any) -> Any:
        for _ in itertools.repeat(None, steps):  # This is unrolled.
            x = x / (x * x).sum()
        return x.sum()

    return cinn.grad(normalised)(x)


def first_call(function: Any, steps: int) -> str:
    x = np.linspace(0.5, 1.5, 64)
    cinn.jit(lambda x: x + 1, target="cpu")(x)
    began, held, outcome = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, "compiled"
    try:
        cinn.jit(function, target="cpu", static_argnums=1)(x, steps)
    except cinn.errors.UnsupportedError:
        outcome = "refused"
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held) / 1024
    return (
        f"{function.__name__:9}{steps:>14,} steps: {outcome} in {time.process_time() - began:.1f} s, {megabytes:.0f} MB"
    )


if __name__ == "__main__":
    cases = [(function, steps) for function in (chain, stencil, gradient) for steps in (300, 3000)]
    for case in [(chain, 10**9), *cases]:
        with tempfile.TemporaryDirectory() as os.environ["CINN_CACHE_DIR"], multiprocessing.Pool(1) as fresh:
            print(fresh.apply(first_call, case), flush=True)
