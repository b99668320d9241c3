"""Whole programs in plain NumPy, compiled: their results, their writes and their gradients."""

import copy
import math

import numpy as np
import pytest

import cinn
from bench.programs import numpy_programs
from cinn.testing import check_grads
from tests.tracer.numpy.expressions import assert_same

rng = np.random.default_rng(0)
HEIGHTS, TEMPERATURES = np.array([0.0, 1.0, 2.5, 4.0]), np.array([288.0, 280.0, 280.0, 265.0])


def profile(height, temperature):
    anomaly = temperature - np.interp(height, HEIGHTS, TEMPERATURES)
    lapse = -np.gradient(temperature, height)
    smooth = np.convolve(np.pad(lapse, 1, mode="reflect"), np.hanning(5)[1:-1], "valid")
    return anomaly, np.select([smooth < 0, smooth < 6], [smooth**2, smooth], 6.0), np.trapezoid(temperature, height)


def bouncing(position, velocity, dt):
    for _ in range(3):
        position += dt * velocity
        outside = position[:, 0] > 0.5
        velocity[outside, 0] *= -0.9
        position[np.where(position < -1)] = -1
    speed = np.linalg.norm(velocity, axis=1)
    return np.median(speed[position[:, 1] > 0]), np.average(position, 0, speed)


def calibration(x, y, group):
    residual = y - np.poly1d(np.polyfit(x, y, 2))(x)
    means = np.bincount(group, residual, 3) / np.bincount(group, minlength=3)
    return means, np.percentile(residual, [20, 80]), np.corrcoef(x, y)[0, 1]


def small(*shape):
    return rng.uniform(0.5, 1.5, shape)


PROGRAMS = {
    "profile": (profile, np.cumsum(small(9)) / 2, 285 - 4 * np.arange(9) + 3 * rng.normal(size=9)),
    "bouncing": (bouncing, rng.normal(size=(9, 2)), rng.normal(size=(9, 2)), 0.2),
    "calibration": (calibration, rng.normal(size=9), rng.normal(size=9), np.arange(9) % 3),
    "n_body": (numpy_programs.n_body, rng.normal(size=(5, 3)), rng.normal(size=(5, 3)), small(5), 0.01),
    "option_pricing": (numpy_programs.option_pricing, small(6), small(6), small(6), small(6), small(6) > 1, 0.03),
}
NOT_DIFFERENTIATED = {
    "heat": (numpy_programs.heat, small(6, 7), 0.8, 0.002, 0.1),
    "shallow_water": (numpy_programs.shallow_water, 100 + small(5, 6), small(5, 6), small(5, 6), 1e-4, 10.0, 1000.0),
    "training_step": (
        numpy_programs.training_step,
        small(3, 4) - 1,
        small(4) - 1,
        small(4, 2),
        small(2),
        small(5, 3),
        np.arange(5) % 2,
        0.1,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS | NOT_DIFFERENTIATED)
def test_a_program_matches_numpy(name, target):
    function, *args = (PROGRAMS | NOT_DIFFERENTIATED)[name]
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    assert_same((cinn.jit(function)(*ours), ours), (function(*theirs), theirs), ulps=256)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_programs_gradient_matches_finite_differences(name):
    function, *args = PROGRAMS[name]
    check_grads(cinn.jit(function), args, order=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.roll(x, 1) + np.tile(x[:8], 8) * np.linspace(0, 1, 64),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 9).mean(-1),
        lambda x: np.polyval(x[:4], np.convolve(x, x[:3], "valid")),
    ],
)
def test_the_long_tail_fuses_into_one_kernel(function):
    assert len(cinn.jit(function).lower(np.ones(64), target="cpu").instructions) == 1


def test_a_sliding_window_is_read_at_consecutive_addresses():
    lowered = cinn.jit(lambda x, k: np.convolve(x, k, "valid")).lower(np.ones(5000), np.ones(200), target="cpu")
    assert "%" not in lowered.as_text().partition("# kernels")[2]


def test_a_captured_series_is_read_again_on_each_call():
    curve, x = np.polynomial.Chebyshev([1.0, 2.0, 3.0], domain=[0, 4]), np.linspace(0, 4, 5)
    compiled = cinn.jit(lambda x: curve(x))
    assert_same(compiled(x), curve(x))
    curve.coef[1], curve.domain = 7, np.array([1.0, 2.0])
    assert_same(compiled(x), curve(x))


def test_a_vectorised_function_from_outside_is_traced():
    scaled = np.vectorize(lambda x, factor: math.exp(x) * factor, excluded={1})
    assert_same(cinn.jit(lambda x: scaled(x, 2))(np.arange(3.0)), scaled(np.arange(3.0), 2))


def test_a_polynomial_that_is_returned_is_numpys_own():
    x = np.arange(5.0)
    series, older = cinn.jit(lambda x: (np.polynomial.Polynomial.fit(x, x * x, 2), np.poly1d(x)))(x)
    assert (type(series), older) == (np.polynomial.Polynomial, np.poly1d(x))
    assert_same(series(x), x * x, ulps=256)


def test_plain_grad_goes_through_shapes_that_depend_on_the_data():
    def total(x):
        return (np.unique(x) * [1, 2, 3]).sum() + np.extract(x > 2, x).sum() + x[np.flatnonzero(x < 2)].sum()

    assert cinn.grad(total)(np.array([3.0, 1.0, 2.0])).tolist() == [4, 2, 2]


def test_the_nan_functions_give_no_nan_to_a_gradient():
    def total(x):
        return np.nanmedian(x) + np.nanpercentile(x, 25) + np.nanmax(x) + np.nanmean(x) + np.median(x[x > 0])

    gradient = cinn.jit(cinn.grad(total))(np.array([4.0, np.nan, 1.0, 2.0]))
    assert_same(gradient, np.array([1, 0, 0.5, 2.5]) + np.array([1, 0, 1, 1]) / 3)
