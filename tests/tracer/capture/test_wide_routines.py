"""SciPy's filters, convolutions and banded solves, at the sizes where they take another algorithm."""

import numpy as np
import pytest
from scipy import linalg, ndimage, signal

import cinn
from cinn.testing import check_grads

rng = np.random.default_rng(0)
IMAGE, KERNEL = rng.normal(size=(37, 41)), rng.normal(size=(6, 9))


def matches(function, *args):
    for got, want in zip(*map(cinn.tree.leaves, (cinn.jit(function, strict=True)(*args), function(*args)))):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, 1e-10, 1e-10)


@pytest.mark.parametrize("mode", ["reflect", "constant", "wrap"])
def test_wide_filters(mode, target):
    def filters(x, w):
        weighted = [f(x, w, mode=mode) for f in (ndimage.correlate, ndimage.convolve)]
        plain = [f(x, (12, 25), mode=mode) for f in (ndimage.maximum_filter, ndimage.uniform_filter)]
        whole = ndimage.minimum_filter((x * 9).astype(np.int16), 11, mode=mode)
        return weighted, plain, whole, ndimage.gaussian_filter(x, 3, mode=mode)

    matches(filters, IMAGE, KERNEL)


def test_a_wide_filter_compiles_to_as_much_code_as_a_narrower_one():
    sizes = [len(cinn.jit(lambda x, w: ndimage.correlate(x, w)).lower(IMAGE, np.ones((n, n))).source) for n in (9, 33)]
    assert sizes[1] < 2 * sizes[0]


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("method", ["fft", "direct"])
def test_convolutions_by_either_method(mode, method):
    def both(a, b):
        pairs = (a, b), (b, a), (a[0] * 1j + 1, b[0] + 2j)
        return [f(*pair, mode, method) for f in (signal.convolve, signal.correlate) for pair in pairs]

    matches(both, IMAGE, KERNEL)


def test_a_long_convolution_stores_no_patches():
    x = np.ones(50_000)
    for method in ("auto", "direct"):
        report = cinn.explain(lambda x, method=method: signal.correlate(x, x[:9000], method=method), x)
        assert report.peak_bytes < 9000 * x.nbytes / 100


def test_gradients_of_wide_filters():
    def function(x, w):
        return (
            np.sin(signal.convolve2d(x, w)).sum() + np.sin(ndimage.correlate(x, w) + ndimage.maximum_filter(x, 9)).sum()
        )

    check_grads(function, (IMAGE[:12, :14], KERNEL), 1)


@pytest.mark.parametrize("columns", [(), (3,)])
def test_a_tridiagonal_system_is_solved_with_row_exchanges(columns, target):
    def solve(bands, b):
        return linalg.solve_banded((1, 1), bands, b)

    bands, b = rng.normal(size=(3, 2000)), rng.normal(size=(2000, *columns))
    bands[1, ::7] = 0
    got, want = cinn.jit(solve, strict=True)(bands, b), solve(bands, b)
    np.testing.assert_allclose(got, want, 1e-8, 1e-9 * np.abs(want).max())
    check_grads(solve, (bands[:, :9] + np.array([[0], [5], [0]]), b[:9]), 1)
    bands[:, 5] = 0
    with pytest.raises(np.linalg.LinAlgError):
        cinn.jit(solve)(bands, b)
