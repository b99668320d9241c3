"""Two single-threaded ranks against one, on a training step. Run as a module, this is what each rank does."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import cinn
from bench.machine import Machine
from bench.report import Report
from bench.timing import seconds

BATCH, WIDTH, LAYERS = 4096, 512, 4


def two_ranks(machine: Machine, report: Report) -> None:
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    if mpiexec is None:
        raise RuntimeError("there is no mpiexec; install cinn[mpi]")
    environment = os.environ | {"CINN_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "UCX_TLS": "self,sm"}
    best, norms = {1: float("inf"), 2: float("inf")}, {}
    for ranks in (1, 2, 1, 2):  # Interleaved, so that a slow spell hits both.
        command = [mpiexec, "-n", str(ranks), sys.executable, "-m", "bench.ranks"]
        output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment, timeout=120)
        time, norms[ranks] = json.loads(output.splitlines()[-1])
        best[ranks] = min(best[ranks], time)
    np.testing.assert_allclose(norms[2], norms[1], 1e-3, err_msg="the updates of one rank and of two")
    measured = f"{best[1] / best[2]:.2f}× ({1e3 * best[2]:.0f} ms against {1e3 * best[1]:.0f})"
    report.bar("A training step on two single-threaded ranks", "≥ 1.6× one rank", measured, best[1] >= 1.6 * best[2])


def _on_each_rank() -> None:
    from cinn import distributed as dist

    def loss(weights: list[Any], x: Any, y: Any) -> Any:
        for w in weights:
            x = np.tanh(x @ w)
        return np.mean(np.sum((x - y) ** 2, axis=1))

    @cinn.jit(target="cpu")
    def step(weights: list[Any], x: Any, y: Any) -> list[Any]:
        gradients = dist.all_reduce(cinn.grad(loss)(weights, x, y), "mean")
        return [w - 0.1 * gradient for w, gradient in zip(weights, gradients)]

    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5 for _ in range(LAYERS)]
    x, y = dist.split(list(rng.standard_normal((2, BATCH, WIDTH), np.float32)))
    norms = [float(np.linalg.norm(new - old)) for new, old in zip(step(weights, x, y), weights)]
    times = [seconds(lambda: step(weights, x, y)) for _ in range(7)]
    slowest = dist.all_reduce(np.median(times), "max")
    if dist.rank() == 0:
        print(json.dumps([float(slowest), norms]))


if __name__ == "__main__":
    _on_each_rank()
