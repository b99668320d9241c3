import random

import numpy as np
import pytest
import scipy.stats
from numpy.random import default_rng, rand

import cinn
from cinn.errors import UnsupportedError
from tests.tracer.agreement import assert_same, grid, tells_the_same

DRAWS = [
    lambda x, rng: x + rng.normal(),
    lambda x, rng: rng.permutation(x),
    lambda x, rng: x + rand(3),
    lambda x, rng: x + random.gauss(0, 1),
    lambda x, rng: x + default_rng(5).random(),
    lambda x, rng: x + np.random.RandomState(0).rand(),
    lambda x, rng: x + scipy.stats.norm.rvs(),
    lambda x, rng: x + scipy.stats.expon.rvs(random_state=rng),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_compiled_function_draws_what_python_would(draw):
    def story(jit):
        rng, f = default_rng(0), jit(draw)
        np.random.seed(1)
        random.seed(2)
        yield [f(grid(3), rng) for _ in range(3)], rng.random(), np.random.random(), random.random()

    assert tells_the_same(story) == 1


@pytest.mark.parametrize("draw", DRAWS)
def test_a_strict_function_may_not_draw(draw):
    rng = default_rng(0)
    with pytest.raises(UnsupportedError, match=r"would run as Python.*\n.*test_draws.py"):
        cinn.jit(draw, strict=True)(grid(3), rng)
    assert rng.random() == default_rng(0).random()


def test_a_generator_that_is_not_used_may_be_passed_along():
    f = cinn.jit(lambda x, rng: (x + isinstance(rng, np.random.Generator), rng))
    for rng in (default_rng(0), default_rng(1)):
        result, same = f(grid(3), rng)
        assert_same(result, grid(3) + 1)
        assert same is rng


def test_plain_grad_draws_what_numpy_would_on_each_call():
    rng, twin = default_rng(0), default_rng(0)
    gradient = cinn.grad(lambda x, rng: (x * rng.normal(size=3) * default_rng(7).random()).sum())
    for _ in range(4):
        assert_same(gradient(grid(3), rng), twin.normal(size=3) * default_rng(7).random())


def test_a_draw_never_hides_a_derivative():
    with pytest.raises(UnsupportedError, match="normal"):
        cinn.grad(lambda scale: default_rng(0).normal(1, scale).sum())(np.ones(3))


def test_one_draw_does_not_serve_all_lanes():
    with pytest.raises(UnsupportedError, match="Random numbers"):
        cinn.grad(lambda x: cinn.vmap(lambda v: v * rand())(x).sum())(grid(3))
