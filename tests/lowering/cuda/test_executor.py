"""Runs executor_cases.py in another process, since the driver's double must be in place before CuPy is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lowering.cuda.harness import has_gpu

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


@pytest.mark.parametrize("driver", ["double", "cuda"] if has_gpu() else ["double"])
def test_the_host_code(driver):
    path = os.pathsep.join(filter(None, [str(HERE), str(ROOT), os.environ.get("PYTHONPATH")]))
    plugins = ["-p", "driver_double"] if driver == "double" else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugins, HERE / "executor_cases.py"]
    environment = os.environ | {"PYTHONPATH": path}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]
