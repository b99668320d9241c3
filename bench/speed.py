"""Races cinn against its peers on whole programs. Each result is checked before it is timed."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Sequence
from statistics import geometric_mean

import cinn
from bench.machine import Machine, Workload, installed
from bench.more_workloads import FURTHER, gpt2_decode
from bench.report import Report
from bench.timing import assert_agree, on_host, race, seconds
from bench.workloads import FUSION_BOUND, WITH_MATMUL

NEAR_COPY_SPEED = ("clip_chain", "gelu_grad", "softmax", "layer_norm_grad", "stack_double_grad", "adam")


def _milliseconds(times: dict[str, float], names: Sequence[str]) -> dict[str, str]:
    return {name: f"{1e3 * times[name]:.2f}" if name in times else "" for name in names}


def _group(
    title: str, workloads: Sequence[Workload], machine: Machine, report: Report, with_torch: bool = True
) -> list[dict[str, float]]:
    results = []
    for workload in workloads:
        name = workload.__name__
        calls, args = machine.contenders(workload, with_torch)
        first = {contender: seconds(call) for contender, call in calls.items()}
        result = calls["cinn"]()
        assert_agree(result, calls["jax.jit"](), name)
        floor = sum(x.nbytes for x in on_host((args, result))) / machine.copy_bandwidth
        times = race(calls)
        speedup = min(time for contender, time in times.items() if contender != "cinn") / times["cinn"]
        results.append({"speedup": speedup, "first": first["jax.jit"] / first["cinn"], name: floor / times["cinn"]})
        report.speedups.setdefault(title, {})[name] = speedup
        peers = ["cinn", "jax.jit", *(["torch.compile", machine.eager, "copy"] if with_torch else [])]
        cells = {"Program": f"`{name}`", **_milliseconds(times | {"copy": floor}, peers), "Speed-up": f"{speedup:.2f}×"}
        report.row(f"{title}, ms", cells | {"First call": f"{1e3 * first['cinn']:.0f} ({1e3 * first['jax.jit']:.0f})"})
    return results


def _judge(report: Report, what: str, ratios: Sequence[float], goal: float, least: float | None = None) -> None:
    mean, floor = geometric_mean(ratios), f", none under {least}×" if least else ""
    report.bar(
        what,
        f"≥ {goal}×{floor}",
        f"{mean:.2f}×, worst {min(ratios):.2f}×",
        mean >= goal and min(ratios) >= (least or 0),
    )


def against_compilers(machine: Machine, report: Report) -> None:
    fusion = _group("Fusion-bound", FUSION_BOUND, machine, report)
    products = _group("With matmul", WITH_MATMUL, machine, report)
    speedups = [result["speedup"] for result in fusion]
    if machine.gpu:
        _judge(report, "Fusion-bound, against the faster peer", speedups, 1.2)
        shares = [result[name] for result in fusion for name in NEAR_COPY_SPEED if name in result]
        report.bar("Six programs against a plain copy", "≥ 85%", f"worst {min(shares):.0%}", min(shares) >= 0.85)
    else:
        _judge(report, "Fusion-bound, against the faster peer", speedups, 2.0, 0.95)
        _judge(report, "With matmul, against the faster peer", [result["speedup"] for result in products], 1.2, 0.9)
    _judge(report, "First call, against jax.jit's", [result["first"] for result in fusion + products], 2.0)


def further(machine: Machine, report: Report) -> None:
    _group("Other schedules", FURTHER, machine, report)


def loops(machine: Machine, report: Report) -> None:
    from bench.control_programs import PROGRAMS

    speedups = [
        result["speedup"] for result in _group("Loops", [*PROGRAMS, gpt2_decode], machine, report, with_torch=False)
    ]
    report.bar("Loops, against jax.jit", "none under 1×", f"worst {min(speedups):.2f}×", min(speedups) >= 1)


def plain_numpy(machine: Machine, report: Report) -> None:
    from bench.numpy_programs import PROGRAMS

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
    _judge(report, "Plain NumPy programs, against NumPy", speedups, 4.0, 1.0)
