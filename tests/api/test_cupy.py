"""Runs cupy_cases.py in another process, since the driver's double must be in place before CuPy is imported."""

from pathlib import Path

from tests.child_runs import assert_cases_pass
from tests.lowering.cuda.harness import has_gpu


def test_cupy_arrays_go_in_and_come_out():
    assert_cases_pass(Path(__file__).with_name("cupy_cases.py"), on_double=not has_gpu())
