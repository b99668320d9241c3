"""Runs cupy_cases.py in another process, since the driver's double must be in place before CuPy is imported."""

import os
import subprocess
import sys
from pathlib import Path

from tests.lowering.cuda.harness import has_gpu

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def test_cupy_arrays_go_in_and_come_out():
    plugins = [] if has_gpu() else ["-p", "driver_double"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugins, HERE / "cupy_cases.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests/lowering/cuda"), str(ROOT)])}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]
