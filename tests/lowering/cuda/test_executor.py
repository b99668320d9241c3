"""Runs each `*_cases.py` in another process, since the driver's double must be in place before CuPy is imported."""

import re
from pathlib import Path

import pytest

from bench import cuda_host
from tests.child_runs import assert_cases_pass, child
from tests.lowering.cuda.harness import has_gpu

HERE = Path(__file__).parent


@pytest.mark.parametrize("driver", ["double", "cuda"] if has_gpu() else ["double"])
@pytest.mark.parametrize("cases", sorted(path.name for path in HERE.glob("*_cases.py")))
def test_the_host_code(driver, cases):
    assert_cases_pass(HERE / cases, on_double=driver == "double")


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
    assert_cases_pass("tests/examples/test_gpt2.py", on_double=True, CINN_TEST_TARGETS="cuda")
