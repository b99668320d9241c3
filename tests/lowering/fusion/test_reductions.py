"""Sums must be as accurate as NumPy's pairwise sum, in every schedule."""

import numpy as np
import pytest

import cinn

CASES = {
    "full": ((2**21 + 3,), lambda x: x.sum()),
    "long rows": ((16, 120_001), lambda x: x.sum(1)),
    "rows kept on chip": ((64, 16_000), lambda x: (x / x.sum(1, keepdims=True)).sum(1)),
    "columns": ((50_000, 24), lambda x: x.sum(0)),
    "through a transpose": ((60_000, 32), lambda x: x.T.sum(1)),
    "several axes": ((300, 16, 400), lambda x: x.sum((0, 2))),
    "across short rows": ((100_000, 16), lambda x: (x * x.max(1, keepdims=True)).sum()),
}


@pytest.mark.parametrize("case", CASES)
def test_a_long_float32_sum_does_not_drift(case, target):
    shape, function = CASES[case]
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(cinn.jit(function)(x), function(x.astype(np.float64)), rtol=32 * 2.0**-23)


def test_a_sum_has_the_same_bits_on_any_number_of_threads(monkeypatch):
    x = np.random.default_rng(0).standard_normal((3000, 700), np.float32)
    graph = cinn.make_graph(lambda x: (x.sum(), x.sum(0), (x - x.mean(1, keepdims=True)).sum(0)))(x)
    results = set()
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("CINN_NUM_THREADS", threads)
        results.add(b"".join(y.tobytes() for y in cinn.Compiler().compile(graph, target="cpu")(x)))
    assert len(results) == 1
