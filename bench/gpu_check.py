"""Runs the tests and the benchmark on a real GPU, in under 10 minutes, and ends with one table.

It needs no installed cinn, only the packages that the checks import. A failed check does not stop the others,
and the time that a check leaves goes to the next. The folder of results gets the whole output as it comes, the table,
and docs/performance.md with the figures that were measured.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 5  # for an interrupted check to print what it has so far
SHOWN_LINES = 60

_PACKAGES = """
import importlib.metadata, tomllib
from packaging.requirements import Requirement
with open("pyproject.toml", "rb") as file:
    needed = [*tomllib.load(file)["project"]["dependencies"], "cuda-bindings>=12.9", "pytest", "hypothesis", "jax"]
def is_met(need):
    found = next(iter(importlib.metadata.distributions(name=need.name)), None)
    return found is not None and need.specifier.contains(found.version, prereleases=True)
missing = [need for need in needed if not is_met(Requirement(need))]
raise SystemExit(f"Install {' '.join(missing)}" if missing else 0)
"""
_DESCRIBE = """
from cinn.lowering.cuda import cublas, device, nvrtc, survey
gpu = device.current()
gpu.enter()
speed = survey.copy_bytes_per_second(gpu) / 1e9
nvrtc.identity(gpu.arch), cublas.library()
print(f"{gpu.name}, {gpu.arch}, CuPy {device.cupy().__version__}, a copy moves {speed:.0f} GB/s")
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


def checks(results: Path) -> list[Check]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    pytest.append("--continue-on-collection-errors")  # A package that one file lacks must not stop all the others.
    workers = ["-n", str(min(os.cpu_count() or 1, 16)), "--dist", "worksteal"] * bool(importlib.util.find_spec("xdist"))
    ours, on_device = "tests/lowering/cuda", "not (cuda-sim or simulator or test_executor or test_gpu_check)"
    host_code = [*map(str, sorted(ROOT.glob(f"{ours}/*_cases.py"))), "tests/api/cupy_cases.py"]
    benchmark = ["-m", "bench", "--target", "cuda", "--no-torch", "--results", str(results)]
    ignored = [f"--ignore={ours}", "--ignore=tests/api/test_array_api.py"]  # The second has no case for a target.
    return [
        Check("packages", ["-c", _PACKAGES], 10),
        Check("device and bandwidth", ["-c", _DESCRIBE], 25),
        Check("streams, graphs, cuBLAS", [*pytest, *workers, *host_code], 50),
        Check("the demo", ["examples/digits.py", "--epochs", "15"], 30),
        Check("collectives on NCCL", [*pytest, "tests/api/distributed/test_nccl.py", "-k", "real_gpu"], 30),
        Check("benchmark", benchmark, 210),
        Check("schedules, operations, routines", [*pytest, *workers, ours, "-k", on_device], 50),
        Check("the suite on cuda", [*pytest, *workers, "tests", *ignored, "-k", "cuda and not cuda-sim"], 130),
    ]


def run(check: Check, log: IO[bytes], packages: Sequence[str] = ()) -> Outcome:
    """Adds the check's output to `log`, which is open for appending and reading. `packages` are folders of them."""
    print(heading := f"\n== {check.name} (at most {check.seconds:.0f} s)", flush=True)
    log.write(f"{heading}\n".encode())
    log.flush()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), *packages, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "CINN_TEST_TARGETS": "cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Else JAX takes most of the GPU's memory.
    }
    start, first_byte = time.monotonic(), log.tell()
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
    log.seek(first_byte)
    lines = [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    print(*lines[-SHOWN_LINES:], sep="\n", flush=True)
    return Outcome(check.name, result, time.monotonic() - start, _summary(lines))


def _summary(lines: Sequence[str]) -> str:
    """The last line, or for a traceback the one that names the error."""
    if any(line.startswith("Traceback") for line in lines[-SHOWN_LINES:]):
        lines = [line for line in lines if "Error: " in line and not line.startswith(" ")] or lines
    return lines[-1].strip("= ").removeprefix("cinn.prim.base.errors.")[:120] if lines else ""


def table(outcomes: Sequence[Outcome]) -> str:
    rows = [("Check", "Result", "Time", "Summary")]
    rows += [(outcome.name, outcome.result, f"{outcome.seconds:.0f} s", outcome.summary) for outcome in outcomes]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def main(planned: Sequence[Check], results: Path, wheels: Sequence[Path] = ()) -> int:
    outcomes, spare = [], 0.0
    results.mkdir(parents=True, exist_ok=True)
    (results / "checks.log").write_bytes(b"")
    with (results / "checks.log").open("a+b") as log, tempfile.TemporaryDirectory() as packages:
        for wheel in wheels:
            shutil.unpack_archive(wheel, packages, "zip")
        for check in planned:
            outcomes.append(run(check._replace(seconds=check.seconds + spare), log, [packages]))
            spare = max(spare + check.seconds - outcomes[-1].seconds, 0)
            (results / "summary.txt").write_text(table(outcomes) + "\n", encoding="utf-8")
    print(f"\nThe whole output and the figures are in {results}.\n\n{table(outcomes)}")
    return int(any(outcome.result != "passed" for outcome in outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="wheels to use before the installed packages")
    options = parser.parse_args()
    folder = options.results.resolve()
    sys.exit(main(checks(folder), folder, sorted(options.wheels.glob("*.whl")) if options.wheels else ()))
