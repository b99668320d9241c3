"""Runs each `*_cases.py` in another process, since the driver's double must be in place before CuPy is imported."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench import cuda_host
from tests.lowering.cuda.harness import has_gpu

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def child(*arguments, **variables):
    path = os.pathsep.join(filter(None, [str(HERE), str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": path} | variables, "timeout": 400}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]
    return result.stdout


@pytest.mark.parametrize("driver", ["double", "cuda"] if has_gpu() else ["double"])
@pytest.mark.parametrize("cases", sorted(path.name for path in HERE.glob("*_cases.py")))
def test_the_host_code(driver, cases):
    output = child("-m", "pytest", "-q", "--tb=short", *["-p", "driver_double"] * (driver == "double"), HERE / cases)
    assert " passed" in output and (driver == "cuda" or "skipped" not in output)


def test_the_counts_of_driver_calls_meet_their_bars():
    output = child("-m", "bench.cuda_host", "--counts")
    assert all(row.name in output for row in cuda_host.ROWS)


def test_a_count_over_its_bar_is_a_miss():
    figures = {row.name: dict(row.bars) for row in cuda_host.ROWS}
    assert not cuda_host.misses(figures)
    figures["A Python scalar"]["all"] += 1
    assert cuda_host.misses(figures) == ["A Python scalar: 2 calls of the kind 'all', and the bar is 1"]


def test_the_demo_trains_through_the_host_code():
    output = child("-m", "tests.lowering.cuda.driver_double", "examples/digits.py", "--epochs", "4")
    assert "cinn on the GPU" in output and float(re.search(r"test accuracy\s+([\d.]+)%", output)[1]) > 95


def test_gpt2_decodes_through_the_host_code():
    output = child("-m", "pytest", "-q", "-p", "driver_double", "tests/examples/test_gpt2.py", CINN_TEST_TARGETS="cuda")
    assert "1 passed" in output
