"""Symbolic sizes: what many batch sizes cost in all, and what a kernel loses by taking its size as an argument."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import cinn
from bench.machine import Machine
from bench.report import Report
from bench.timing import assert_agree, seconds

ROWS, WIDTH, COUNT = 4096, 1024, 200
_DYNAMIC = {"x": {0: "batch"}, "dy": {0: "batch"}}


def _gradient(xp: Any, grad: Callable[..., Any]) -> Any:
    def loss(x: Any, gamma: Any, beta: Any, dy: Any) -> Any:
        centred = x - xp.mean(x, axis=-1, keepdims=True)
        normal = centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)
        return xp.sum(dy * (normal * gamma + beta))

    return grad(loss, argnums=(0, 1, 2))


def symbolic_sizes(machine: Machine, report: Report) -> None:
    jax, rng = machine.jax, np.random.default_rng(0)
    (x, dy), (gamma, beta) = rng.standard_normal((2, ROWS, WIDTH), "f4"), rng.standard_normal((2, WIDTH), "f4")
    ours = cinn.jit(_gradient(np, cinn.grad), dynamic_axes=_DYNAMIC, target=machine.target)
    theirs = jax.jit(_gradient(jax.numpy, jax.grad))
    our_total = their_total = 0.0
    for n in range(1, COUNT + 1):
        args = [x[:n], gamma, beta, dy[:n]]
        our_args, their_args = machine.put(args), jax.block_until_ready(jax.device_put(args, machine.jax_device))
        start = time.perf_counter()
        machine.waited(ours, our_args)()
        middle = time.perf_counter()
        expected = jax.block_until_ready(theirs(*their_args))
        our_total, their_total = our_total + middle - start, their_total + time.perf_counter() - middle
        assert_agree(ours(*our_args), expected, f"a batch of {n}")
    _, traces, kernels = ours.cache_info()
    name = f"{COUNT} batch sizes of a layer norm gradient"
    report.bar(f"{name}: traces", "1", f"{traces}, and {kernels} kernels", traces == 1)
    measured = f"1/{their_total / our_total:.0f} ({our_total:.2f} s against {their_total:.1f} s)"
    report.bar(f"{name}: total time", "≤ 1/20 of jax.jit's", measured, 20 * our_total <= their_total)

    args = machine.put([x, gamma, beta, dy])
    fixed = cinn.jit(_gradient(np, cinn.grad), target=machine.target)
    assert_agree(ours(*args), fixed(*args), "the largest batch")
    calls = {"symbolic": machine.waited(ours, args), "fixed": machine.waited(fixed, args)}
    # The two share their threads, so they can alternate call by call, and a slow spell hits both.
    samples = [[seconds(call) for call in calls.values()] for _ in range(300)]
    times = dict(zip(calls, map(min, zip(*samples))))
    ratio = times["symbolic"] / times["fixed"]
    measured = f"{ratio:.2f}× ({1e3 * times['symbolic']:.2f} ms against {1e3 * times['fixed']:.2f})"
    report.bar(f"A symbolic size at {ROWS}×{WIDTH}", "≤ 1.15× the fixed size's time", measured, ratio <= 1.15)
