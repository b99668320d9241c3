import numpy as np
import pytest
import scipy.sparse
from scipy import linalg, ndimage, signal, stats
from scipy.spatial.distance import cdist, pdist, squareform

import cinn
from cinn.errors import UnsupportedError
from cinn.tracer.driver import Request, trace_call
from cinn.tracer.eager import evaluated
from tests.tracer.agreement import agrees, assert_same, grid


def matches(function, *args):
    """Traces as `jit` does, and leaves the arithmetic to the evaluator."""
    traced = trace_call(Request(function, args))
    results = traced.runner(lambda *arrays: evaluated(traced.graph, *arrays))(args, {})
    for got, want in zip(results, function(*args), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, atol=200 * np.finfo(np.result_type(want, 1.0)).eps)


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
def test_filters_match_in_every_mode(mode):
    def program(x, w, sigma):
        edge = {"mode": mode, "cval": 0.5}
        return (
            *(f(x, w, **edge) for f in (ndimage.convolve, ndimage.correlate)),
            *(f(x, w[:, 0], axis=0, **edge) for f in (ndimage.convolve1d, ndimage.correlate1d)),
            *(f(x, **edge) for f in (ndimage.sobel, ndimage.prewitt, ndimage.laplace, ndimage.uniform_filter)),
            *(f(x, (2, 3), **edge) for f in (ndimage.maximum_filter, ndimage.minimum_filter, ndimage.median_filter)),
            *(f(x, sigma, **edge) for f in (ndimage.gaussian_filter, ndimage.gaussian_filter1d)),
        )

    matches(program, grid(4, 5).astype("f4" if mode == "wrap" else "f8"), grid(2, 3), 0.4)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolutions_match(mode):
    def program(x, w):
        planar = signal.convolve2d, signal.correlate2d
        return (
            *(f(x, w, mode) for f in (signal.convolve, signal.correlate, signal.fftconvolve)),
            *(f(x, w, mode, boundary, 2) for f in planar for boundary in ("fill", "wrap", "symm")),
        )

    matches(program, grid(4, 5), grid(2, 3))


def test_distances_and_normal_densities_match():
    prior = stats.norm(1, scale=2)

    def program(x, y):
        cov = x.T @ x + np.eye(2)
        return (
            *(cdist(x, y, metric) for metric in ("euclidean", "sqeuclidean", "cityblock")),
            squareform(pdist(x)),
            stats.multivariate_normal.pdf(x, y[0], cov),
            stats.multivariate_normal(mean=y[1], cov=cov).logpdf(x[:1]),
            stats.norm(y[0], 2).cdf(x) + stats.norm(1, 2).std() + prior.pdf(x),
        )

    matches(program, grid(4, 2), grid(3, 2))


def test_a_banded_system_is_solved():
    def program(bands, b):
        return [linalg.solve_banded((2, 1), bands, side) for side in (b, b[:, 0])]

    matches(program, grid(4, 3) + np.array([[0], [3], [0], [0]]), grid(3, 2))


def test_a_frozen_distribution_comes_out_real():
    assert_same(cinn.jit(lambda x: stats.norm(2 * x, scale=3))(grid(2)).mean(), 2 * grid(2))


def test_an_option_that_is_not_reproduced_is_refused():
    with pytest.raises(UnsupportedError, match="gaussian_filter"):
        cinn.jit(lambda x: ndimage.gaussian_filter(x, 1.0, order=1), strict=True)(grid(4))


BANDED = scipy.sparse.diags_array([1.0, -2.0, 3.0], offsets=[-1, 0, 1], shape=(4, 4))
RAGGED = scipy.sparse.csr_matrix(np.outer([1, 0, 0, 0], [1, 2, 3, 4]))


def test_a_sparse_matrix_multiplies_a_traced_array():
    def program(x, y, k):
        return BANDED @ x, BANDED.T.dot(y), y.T @ BANDED, RAGGED * x, RAGGED @ y, x @ RAGGED, k * BANDED @ x

    agrees(program, grid(4), grid(4, 2), 0.5)
    assert cinn.grad(lambda x: (BANDED @ x).sum())(grid(4)).tolist() == [-1, 2, 2, 1]


def test_sparse_arguments_share_a_trace():
    compiled = cinn.jit(lambda matrix, x: matrix @ x)
    for scale in (1, 1, 2):
        assert_same(compiled(scale * RAGGED, grid(4)), scale * RAGGED @ grid(4))
    assert compiled.cache_info().misses == 1


@pytest.mark.parametrize("scale", [0.1, 30.0, 1e5, 1e9])
def test_the_exponential_of_a_matrix_of_any_norm(scale, target):
    rates = np.array([[-2.0, 2, 0], [1, -4, 3], [0, 5, -5]]) * np.array([1, scale])[:, None, None]
    want = linalg.expm(rates)
    np.testing.assert_allclose(cinn.jit(lambda q: linalg.expm(q))(rates), want, 1e-12 + 1e-14 * scale)


def test_log_softmax_beside_an_infinity():
    x = np.array([[1.0, np.inf, 2.0], [1.0, 2.0, 3.0], [np.nan, np.inf, 0.0]])
    with np.errstate(invalid="ignore"):
        expected = scipy.special.log_softmax(x, -1)
    np.testing.assert_allclose(cinn.jit(lambda x: scipy.special.log_softmax(x, -1))(x), expected, rtol=1e-14)
