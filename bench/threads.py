"""How the CPU target's speed grows with its threads, on this machine's cores."""

from __future__ import annotations

import functools
import os
from unittest import mock

import cinn
from bench.machine import Machine
from bench.programs import workloads
from bench.report import Report
from bench.timing import race


def pool_scaling(machine: Machine, report: Report) -> None:
    counts = sorted({*(2**n for n in range(machine.cores.bit_length())), machine.cores})
    for workload in (workloads.softmax, workloads.gravity, workloads.mlp_grad):
        function, args = workload(cinn, 1)
        calls = {}
        for count in counts:
            with mock.patch.dict(os.environ, CINN_NUM_THREADS=str(count)):  # It is read when a program is compiled.
                calls[str(count)] = functools.partial(cinn.jit(function, target="cpu").lower(*args).compile(), *args)
        times = race(calls, rounds=2)
        cells = {count: f"{times['1'] / time:.1f}×" for count, time in times.items()}
        report.row("The CPU target's speed, by threads", {"Program": f"`{workload.__name__}`", **cells})
