"""Large arrays take paths of their own on the CPU: prefetches, stores past the cache, and transposed tiles."""

import numpy as np
import pytest

import cinn
from bench.programs import more_workloads, workloads
from bench.timing import assert_agree


@pytest.mark.parametrize("workload", [*workloads.FUSION_BOUND, *workloads.WITH_MATMUL, *more_workloads.FURTHER])
def test_the_benchmarks_match_jax(workload):
    import jax

    function, args = workload(cinn, 1)
    assert_agree(cinn.jit(function, target="cpu")(*args), jax.jit(workload(jax, 1)[0])(*args), workload.__name__)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "?"])
@pytest.mark.parametrize("shape", [(1031, 1100), (2048, 1024), (9, 250_001)])
def test_large_results_are_written_whole(shape, dtype):
    x = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)

    def function(x):
        return np.maximum(x, x[0]), x.T.copy(), np.maximum(x, x.min(1, keepdims=True))[:, 1:]

    for got, want in zip(cinn.jit(function, target="cpu")(x), function(x)):
        np.testing.assert_array_equal(got, want, strict=True)
