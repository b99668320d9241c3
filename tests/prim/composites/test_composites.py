"""The composites at their kinks and extremes, which the table's random values never reach."""

import numpy as np
import pytest
import scipy.special

import cinn
from cinn import nn


def slopes(function, *arrays):
    return cinn.grad(lambda *xs: function(*xs).sum(), tuple(range(len(arrays))))(*arrays)


def test_slopes_at_kinks_are_those_of_jax(target):
    @cinn.jit
    def program(x, low, high):
        kinked = [slopes(f, x)[0] for f in (abs, nn.relu, lambda v: np.maximum(v, 0), lambda v: np.max(v * v))]
        return kinked, slopes(np.clip, x, low, high), slopes(np.clip, x, high, low)

    results = program(np.arange(-2.0, 3), np.float64(-1), np.float64(1))
    kinked, clipped, crossed = cinn.tree.map(lambda y: y.tolist(), results)
    assert kinked == [[-1, -1, 1, 1, 1], [0, 0, 0, 1, 1], [0, 0, 0.5, 1, 1], [-2, 0, 0, 0, 2]]
    assert clipped == ([0, 0.5, 1, 0.5, 0], 1.5, 1.5)
    assert crossed == ([0] * 5, 0, 5)


def test_the_derivatives_of_a_polynomial_are_finite_at_zero():
    f, found = (lambda v: 7 * v**0 + 5 * v**1 + 3 * v**2 + 2 * v**3), []
    for _ in range(4):
        f = cinn.grad(f)
        found.append(f(0.0))
    assert found == [5, 6, 12, 0]


def test_the_double_gradient_of_stack_takes_absent_cotangents_as_zeros(target):
    def energy(a, b, c):
        stacked = np.stack([a, b, c])
        return (stacked[0] * stacked[1] ** 2).sum()

    def penalty(a, b, c):
        return cinn.grad(energy, (0, 1, 2))(a, b, c)[1].sum()  # It is the sum of 2ab.

    a, b = np.array([1.0, 2.0]), np.array([3.0, 5.0])
    np.testing.assert_array_equal(cinn.jit(cinn.grad(penalty, (0, 1, 2)))(a, b, a), [2 * b, 2 * a, 0 * a])


def test_activations_and_their_slopes_saturate(target):
    x = np.array([-1e10, -95, 95, 1e10], np.float32)
    functions = nn.sigmoid, nn.softplus, nn.gelu, lambda v: nn.gelu(v, approximate=False)
    values, gradients = cinn.jit(lambda x: ([f(x) for f in functions], [slopes(f, x)[0] for f in functions]))(x)
    np.testing.assert_allclose(values[0], scipy.special.expit(x.astype(float)), rtol=1e-3)  # One is subnormal.
    np.testing.assert_allclose(values[1:], [np.maximum(x, 0)] * 3, atol=1e-30)
    np.testing.assert_allclose(gradients, [[0] * 4, *[[0, 0, 1, 1]] * 3], atol=1e-30)


def test_softmax_leaves_out_masked_elements(target):
    x, mask = np.array([[1000.0, -np.inf, 1000.0], [1, 2, 3]]), np.array([[1, 1, 1], [0, 0, 0]], bool)
    weights, logs = cinn.jit(lambda x, mask: (nn.softmax(x, where=mask), nn.log_softmax(x, where=mask)))(x, mask)
    assert weights.tolist() == [[0.5, 0, 0.5], [0, 0, 0]]
    np.testing.assert_allclose(np.exp(logs), weights)


def test_a_large_mean_does_not_spoil_the_variance(target):
    x = np.float32(3000) + np.sin(np.arange(500, dtype=np.float32))
    variance, normalised = cinn.jit(lambda x: (x.var(), nn.layer_norm(x)))(x)
    np.testing.assert_allclose([variance, normalised.std()], [x.astype(float).var(), 1], rtol=1e-3)


@pytest.mark.parametrize("function", [nn.softmax, nn.log_softmax, nn.layer_norm, nn.rms_norm])
def test_a_row_normalisation_and_its_gradient_are_one_kernel_each(function, target):
    x = np.ones((256, 512), np.float32)
    gradient = cinn.grad(lambda x, dy: (function(x) * dy).sum())
    assert len(cinn.jit(function).lower(x).instructions) == len(cinn.jit(gradient).lower(x, x).instructions) == 1


@pytest.mark.parametrize("options", [{"num_groups": 4}, {"num_groups": 2, "scale": np.ones(2)}])
def test_group_norm_checks_its_channels(options):
    with pytest.raises(ValueError, match="channel"):
        nn.group_norm(np.ones((2, 6, 3)), **options)
