"""Slices whose limits are a loop's variable or data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cinn
from cinn import lax

READS = [
    "a[i, :i].sum()",
    "a[i, :i] @ a[:i, i]",
    "x[k[i] : k[i + 1]].sum()",
    "(x[k[k[i] :]] * 2).max()",
    "x[i - 2 : i + 1].sum()",
    "x[i::-2].mean()",
    "x[-i - 2 :].std()",
    "np.linalg.norm(a[i:, :i])",
    "x[i:].argmin() + len(x[i:])",
    "(a[:i, i:] @ x[i:]).sum()",
    "np.where(x[:i] > 0, x[:i], 0.5).prod()",
    "a[i:][0, 1]",
    "np.outer(x[:i], x[i:]).T[-1, :].sum()",
]
WRITES = [
    "a[i, :i] = x[:i]",
    "a[i:, i] /= 2 + x[i]",
    "a[i + 1 :, i:] -= np.outer(a[i + 1 :, i], a[i, i:]) / 9",
    "a[0, 1 : i + 1] = a[0, :i]",
    "a[1, :i] += a[1, :i][::-1]",
    "a[k[:i], 0] = x[:i]",
    "view = a[i:]; view[:, 0] = i",
]


def looped(statement, loop):
    scope = {"np": np}
    exec(f"def step(i, a, x, k):\n    {statement}\n    return a", scope)
    return lambda a, x, k: loop(0, len(x) - 1, lambda i, a: scope["step"](i, a, x, k), a * 1)


def in_python(start, stop, step, state):
    for i in range(start, stop):
        state = step(i, state)
    return state


@pytest.mark.parametrize("statement", [*(f"a[-1, i] = {read}" for read in READS), *WRITES])
def test_values_and_gradients_are_those_of_numpy(statement):
    rng = np.random.default_rng(0)
    (a, way), x, k = rng.normal(size=(2, 7, 7)), rng.normal(size=7), np.array([0, 2, 2, 5, 1, 6, 3])
    python, ours = looped(statement, in_python), looped(statement, lax.fori_loop)
    assert_allclose(cinn.jit(ours, strict=True)(a, x, k), python(a, x, k), 1e-12, 1e-14)
    ahead, behind = (np.sin(python(a + h * way, x + h * way[0], k)).sum() for h in (1e-6, -1e-6))
    slopes = cinn.grad(lambda a, x: np.sin(ours(a, x, k)).sum(), (0, 1))(a, x)
    assert_allclose((slopes[0] * way).sum() + slopes[1] @ way[0], (ahead - behind) / 2e-6, 1e-5)


def test_a_slice_is_read_for_its_true_length_alone(target):
    def row_sums(values, starts):
        return lax.map(lambda i: values[starts[i] : starts[i + 1]].sum(), np.arange(len(starts) - 1))

    values, starts = np.arange(300_000.0), np.arange(0, 30_001, 3)  # Padded and masked, it would take minutes.
    assert_allclose(cinn.jit(row_sums)(values, starts), values[:30_000].reshape(-1, 3).sum(1))
    assert cinn.explain(row_sums, values, starts).peak_bytes < values.nbytes / 4


@pytest.mark.parametrize(
    ("statement", "error"),
    [("a[0, :i] = x[: i + 2]", ValueError), ("a[0, 0] = x[:i].max()", ValueError), ("a[0, 0] = x[:i][3]", IndexError)],
)
def test_what_numpy_refuses_is_refused(statement, error):
    for loop, wrap in ((in_python, lambda f: f), (lax.fori_loop, cinn.jit)):
        with pytest.raises(error):
            wrap(looped(statement, loop))(np.ones((7, 7)), np.ones(7), np.arange(7))
