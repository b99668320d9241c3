"""The library calls that become kernels on CUDA, against the host's routines."""

import numpy as np
import pytest

import cinn
from cinn.lowering.passes import routine_loops
from tests.lowering.cuda.harness import normal


def assert_as_on_cpu(target, f, *arrays, tolerance=0):
    results, wanted = cinn.jit(f, target=target)(*arrays), cinn.jit(f, target="cpu")(*arrays)
    for got, want in zip(cinn.tree.leaves(results), cinn.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("length", [2, 8, 9, 64, 601])
def test_scans_of_any_length_and_axis(cuda_target, monkeypatch, length):
    def f(x, n):
        extremes = cinn.lax.cummax(x, 1), np.minimum.accumulate(x[::-1]), cinn.lax.cummin(n, 1, reverse=True)
        return extremes, np.logical_xor.accumulate(x > 0, 1), n.cumsum(1), x.cumsum(1), (x + 1j).cumsum(1), n.cumprod(1)

    monkeypatch.setattr(routine_loops, "_LONGEST_ON_ONE_THREAD", 2)
    x = normal(3, length, 2, dtype=float)
    x[1, length // 2] = np.nan
    assert_as_on_cpu(cuda_target, f, x, (normal(3, length, 2) * 50).astype(int) | 1, tolerance=1e-12)


def test_a_running_maximum_reads_its_input_about_twice():
    report = cinn.explain(lambda x: cinn.lax.cummax(x, 0), np.zeros(10**7, np.float32), target="cuda")
    assert "library call" not in report.heading and report.bytes_moved < 2 * report.minimum_bytes


@pytest.mark.parametrize("k", [1, 3, 15])
def test_top_k_of_long_rows_keeps_ties_and_nans_in_order(cuda_target, monkeypatch, k):
    monkeypatch.setattr("cinn.lowering.passes.partial_sorts.FEWEST_FILTERED", (0, 0))
    x = normal(5, 1001).round()
    x[1, [3, 700]], x[2], x[3, -1], x[4, :-1] = np.nan, -np.inf, 9, -np.inf
    whole = np.where(x > 0, 0, -128).astype(np.int8)
    assert_as_on_cpu(cuda_target, lambda *arrays: [cinn.lax.top_k(each, k) for each in arrays], x, x[0], whole)


def test_top_k_sorts_only_a_small_part_of_a_long_row():
    x = np.zeros((512, 50257), np.float32)
    program = cinn.jit(lambda x: cinn.lax.top_k(x, 50)).lower(x, target="cuda")
    sorted_ = sum(np.prod(step.inputs[0].shape) for step in program.instructions if hasattr(step, "op"))
    assert 0 < sorted_ < x.size / 10 and program.bytes_moved < 1.3 * x.nbytes


def test_a_singular_matrix_gives_nans_or_numpys_error(cuda_target):
    a, b = normal(3, 4, 4, dtype=float) * np.array([1, 0, 1])[:, None, None], normal(3, 4, 2, dtype=float)
    assert_as_on_cpu(
        cuda_target, lambda a, b: (cinn.numpy.linalg.solve(a, b), cinn.numpy.linalg.inv(a)), a, b, tolerance=1e-11
    )
    with pytest.raises(np.linalg.LinAlgError):
        cinn.jit(lambda a, b: np.linalg.solve(a, b), target=cuda_target)(a, b)
