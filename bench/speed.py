"""Races cinn against its peers on whole programs. Each result is checked before it is timed."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

import cinn
from bench.machine import Machine, Workload, installed
from bench.programs.loop_programs import classifier_step, heat_steps
from bench.programs.more_workloads import FURTHER, bfloat16_swiglu, embedding, gpt2_decode
from bench.programs.workloads import FUSION_BOUND, WITH_MATMUL
from bench.report import Report
from bench.timing import assert_agree, race, seconds

NEAR_COPY_SPEED = ("clip_chain", "gelu_grad", "softmax", "layer_norm_grad", "stack_double_grad", "adam")


def _milliseconds(times: dict[str, float], names: Sequence[str]) -> dict[str, str]:
    return {name: f"{1e3 * times[name]:.2f}" if name in times else "" for name in names}


def _group(
    title: str, workloads: Sequence[Workload], machine: Machine, report: Report, with_torch: bool = True
) -> list[dict[str, float]]:
    results = []
    for workload in workloads:
        with report.attempt(workload.__name__):
            results.append(_race(title, workload, machine, report, with_torch))
    return results


def _race(title: str, workload: Workload, machine: Machine, report: Report, with_torch: bool) -> dict[str, float]:
    name = workload.__name__
    calls, args = machine.contenders(workload, with_torch)
    first = {contender: seconds(call) for contender, call in calls.items()}
    result = calls["cinn"]()
    assert_agree(result, calls["jax.jit"](), name)
    floor = sum(x.nbytes for x in optree.tree_leaves((args, result))) / machine.copy_bandwidth
    times = race(calls)
    speedup = min(time for contender, time in times.items() if contender != "cinn") / times["cinn"]
    report.speedups.setdefault(title, {})[name] = speedup
    peers = ["cinn", "jax.jit", *(["torch.compile", machine.eager, "copy"] if with_torch else [])]
    cells = {"Program": f"`{name}`", **_milliseconds(times | {"copy": floor}, peers), "Speed-up": f"{speedup:.2f}×"}
    report.row(f"{title}, ms", cells | {"First call": f"{1e3 * first['cinn']:.0f} ({1e3 * first['jax.jit']:.0f})"})
    return {"speedup": speedup, "first": first["jax.jit"] / first["cinn"], name: floor / times["cinn"]}


def against_compilers(machine: Machine, report: Report) -> None:
    fusion = _group("Fusion-bound", FUSION_BOUND, machine, report)
    speedups = [result["speedup"] for result in fusion]
    if machine.gpu:
        report.judge("Fusion-bound, against the faster peer", speedups, 1.2)
        shares = [result[name] for result in fusion for name in NEAR_COPY_SPEED if name in result]
        met = len(shares) == len(NEAR_COPY_SPEED) and min(shares) >= 0.9
        report.bar("Six programs against a plain copy", "≥ 90%", f"worst {min(shares):.0%} of {len(shares)}", met)
    else:
        report.judge("Fusion-bound, against the faster peer", speedups, 3.0, 1.1)
    products = _group("With matmul", WITH_MATMUL, machine, report)
    if not machine.gpu:
        report.judge("With matmul, against the faster peer", [result["speedup"] for result in products], 1.5, 1.0)
    report.judge("First call, against jax.jit's", [result["first"] for result in fusion + products], 2.0)


def bandwidth(machine: Machine, report: Report) -> None:
    report.row("A plain copy", {"GB/s, read and written": f"{machine.copy_bandwidth / 1e9:.0f}"})


def training_loop(machine: Machine, report: Report) -> None:
    """`w = step(w, x, labels)` over several batches, with integer labels and one wait at the end."""
    jax, steps, speedups = machine.jax, 50, []
    for scale in sorted({1, machine.scale}):
        function, (weights, x, labels) = classifier_step(cinn, scale)
        data = weights, [(np.roll(x, n, 0), np.roll(labels, n)) for n in range(5)]

        def train(step: Callable[..., Any], weights: Any, batches: Sequence[Any]) -> Any:
            for number in range(steps):
                weights, loss = step(weights, *batches[number % len(batches)])
            return loss

        ours, theirs = machine.put(data), jax.device_put(data, machine.jax_device)
        in_jax = functools.partial(train, jax.jit(classifier_step(jax, 1)[0]), *theirs)
        calls = {
            name: machine.waited(train, (cinn.jit(function, target=machine.target, check_bounds=checks), *ours))
            for name, checks in (("cinn", True), ("cinn, check_bounds=False", False))
        }
        calls["jax.jit"] = lambda in_jax=in_jax: jax.block_until_ready(in_jax())
        assert_agree(calls["cinn"](), in_jax(), "the training loop")
        times = race(calls)
        speedups.append(times["jax.jit"] / times["cinn"])
        cells = {"Batch": str(len(x)), **{name: f"{1e6 * time / steps:.0f}" for name, time in times.items()}}
        report.row("A training loop, µs a step", cells | {"Speed-up": f"{speedups[-1]:.2f}×"})
    report.judge("A training loop, against jax.jit", speedups, 1.5)


def on_device(machine: Machine, report: Report) -> None:
    _group("Time stepping, bfloat16 and a gather", [heat_steps, bfloat16_swiglu, embedding], machine, report, False)


def further(machine: Machine, report: Report) -> None:
    _group("Other schedules", FURTHER, machine, report)


def loops(machine: Machine, report: Report) -> None:
    from bench.programs.control_programs import PROGRAMS

    speedups = [
        result["speedup"] for result in _group("Loops", [*PROGRAMS, gpt2_decode], machine, report, with_torch=False)
    ]
    report.bar("Loops, against jax.jit", "none under 1×", f"worst {min(speedups):.2f}×", min(speedups) >= 1)


def plain_numpy(machine: Machine, report: Report) -> None:
    from bench.programs.numpy_programs import PROGRAMS

    speedups = []
    for name, (function, make_args) in PROGRAMS.items():
        versions = {"cinn": cinn.jit(function, target=machine.target), "NumPy": function}
        if installed("numba"):
            numba = importlib.import_module("numba")
            try:
                versions["Numba"] = numba.njit(function)
                versions["Numba"](*make_args())
            except numba.core.errors.NumbaError:
                del versions["Numba"]
        ours, theirs = make_args(), make_args()
        assert_agree((versions["cinn"](*ours), ours), (function(*theirs), theirs), name)
        arguments = {contender: copy.deepcopy(theirs) for contender in versions}
        times = race({key: machine.waited(version, arguments[key]) for key, version in versions.items()})
        speedups.append(times["NumPy"] / times["cinn"])
        report.speedups.setdefault("Plain NumPy (against NumPy)", {})[name] = speedups[-1]
        cells = {"Program": f"`{name}`", **_milliseconds(times, ["cinn", "NumPy", "Numba"])}
        report.row("Plain NumPy, ms", cells | {"Speed-up": f"{speedups[-1]:.1f}×"})
    report.judge("Plain NumPy programs, against NumPy", speedups, 4.0, 1.0)
