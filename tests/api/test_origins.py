"""Derivatives of lengths where they are 0."""

import numpy as np
import pytest
import scipy.spatial.distance

import cinn
from cinn.testing import check_grads

SQUARES = [lambda r: r**2, lambda r: r * r, lambda r: np.square(r), lambda r: np.power(r, 2.0)]
LENGTHS = {
    "norm": (lambda x: np.linalg.norm(x), 2),
    "rows": (lambda x: np.linalg.norm(x.reshape(2, 2), axis=1), 2),
    "complex norm": (lambda x: np.linalg.norm(x * (1 + 1j)), 4),
    "spectrum": (lambda x: np.abs(np.fft.fft(x)), 8),
    "hypot": (lambda x: np.hypot(x[:2], x[2:]), 2),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_a_squared_length_is_smooth_at_the_origin(name, target):
    measure, curvature = LENGTHS[name]

    def derivatives(x):
        energies = [lambda x, square=square: square(measure(x)).sum() for square in SQUARES]
        return [(cinn.grad(energy)(x), cinn.hessian(energy)(x)) for energy in energies]

    for x in (np.zeros(4), np.array([1.0, -2, 0.5, 3])):
        for slope, hessian in cinn.jit(derivatives)(x):
            np.testing.assert_allclose(slope, curvature * x, atol=1e-12)
            np.testing.assert_allclose(hessian, curvature * np.eye(4), atol=1e-12)


def test_a_norm_has_no_second_derivative_at_the_origin():
    def energy(x):
        return (np.linalg.norm(x) / 2) ** 2

    assert cinn.grad(np.linalg.norm)(np.zeros(2)).tolist() == [0, 0]
    for order in (cinn.jacfwd, cinn.jacrev):
        assert np.isnan(order(cinn.grad(energy))(np.zeros(2))).all()


def test_the_distances_of_points_to_themselves_add_nothing():
    def overwritten(x):
        r = np.linalg.norm(x[:, None] - x, axis=-1)
        np.fill_diagonal(r, np.inf)
        return (1 / r).sum()

    points = np.random.default_rng(0).standard_normal((4, 3))
    check_grads(overwritten, (points,), order=1)
    check_grads(lambda x: np.exp(-scipy.spatial.distance.cdist(x, x)).sum(), (points,), order=1)
