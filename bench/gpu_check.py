"""Runs the tests and the benchmark on a real GPU, in under 8 minutes, and ends with one table.

It needs no installed cinn, only the packages that the checks import. A failed check does not stop the others.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 5  # for an interrupted check to print what it has so far
SHOWN_LINES = 60

_DESCRIBE = """
from cinn.lowering.cuda import cublas, device, nvrtc
gpu = device.current()
nvrtc.identity(gpu.arch), cublas.library()
print(f"{gpu.name}, {gpu.arch}, CuPy {device.cupy().__version__}")
"""


class Check(NamedTuple):
    """`arguments` are Python's."""

    name: str
    arguments: Sequence[str]
    seconds: float


class Outcome(NamedTuple):
    name: str
    result: str
    seconds: float
    summary: str


def checks() -> list[Check]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if importlib.util.find_spec("xdist") else []
    ours = "tests/lowering/cuda"
    return [
        Check("device and libraries", ["-c", _DESCRIBE], 15),
        Check("streams, graphs, cuBLAS", [*pytest, f"{ours}/executor_cases.py"], 45),
        Check("collectives on NCCL", [*pytest, "tests/cinn/distributed/test_nccl.py", "-k", "real_gpus"], 35),
        Check(
            "schedules, operations", [*pytest, *workers, ours, "-k", "not (cuda-sim or simulator or test_executor)"], 60
        ),
        Check(
            "the suite on cuda", [*pytest, *workers, "tests", f"--ignore={ours}", "-k", "cuda and not cuda-sim"], 120
        ),
        Check("benchmark", ["-m", "bench", "--target", "cuda", "--no-torch"], 170),
    ]


def run(check: Check) -> Outcome:
    print(f"\n== {check.name} (at most {check.seconds} s)", flush=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "CINN_TEST_TARGETS": "cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Else JAX takes most of the device's memory.
    }
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *check.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            result = "FAILED" if process.wait(check.seconds) else "passed"
        except subprocess.TimeoutExpired:
            result = "TIMED OUT"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:  # The check leads a process group of its own, which holds its workers too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        lines = [line for line in log.read().splitlines() if line.strip()]
    print(*lines[-SHOWN_LINES:], sep="\n", flush=True)
    return Outcome(check.name, result, time.monotonic() - start, _summary(lines))


def _summary(lines: Sequence[str]) -> str:
    """The last line, or for a traceback the one that names the error."""
    if any(line.startswith("Traceback") for line in lines[-SHOWN_LINES:]):
        lines = [line for line in lines if "Error: " in line and not line.startswith(" ")] or lines
    return lines[-1].strip("= ").removeprefix("cinn.prim.errors.")[:120] if lines else ""


def table(outcomes: Sequence[Outcome]) -> str:
    rows = [("Check", "Result", "Time", "Summary")]
    rows += [(outcome.name, outcome.result, f"{outcome.seconds:.0f} s", outcome.summary) for outcome in outcomes]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def main(planned: Sequence[Check]) -> int:
    outcomes = [run(check) for check in planned]
    print("\n" + table(outcomes))
    return int(any(outcome.result != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(checks()))
