"""Reverse mode goes through any loop, and its traffic and its tape grow no faster than the loop's own work."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cinn
from cinn import lax
from cinn.prim.control import growing, tape


def nested(x):
    return lax.fori_loop(0, len(x), lambda i, s: lax.fori_loop(0, len(x), lambda j, s: s + x[i, j] * x[i, j], s), 0.0)


def triangular(x):
    def row(i, y):
        return y.at[i].set(np.tanh(lax.fori_loop(0, i, lambda j, s: s + x[i, j] * y[j], x[i, i])))

    return lax.fori_loop(0, len(x), row, x[0] * 0).sum()


def conditional(x):
    x = x.ravel()

    def step(n, y):
        return lax.cond(x[n] > 0, lambda: y.at[n].set(y[0] * x[n]), lambda: y)

    return lax.fori_loop(1, len(x), step, np.cos(x)).sum()


def overwriting(x):
    def row(i, y):
        return lax.fori_loop(1, len(x), lambda j, y: y.at[j].set(np.sin(y[j] * y[j - 1]) + x[i, j]), y)

    return lax.fori_loop(0, len(x), row, x[0]).sum()


def unrolled(x):
    y = x.ravel()[: x.size // 32] + 0
    for i in range(1, len(y)):
        y[i] = np.sin(y[i - 1]) * y[i]
    return y.sum()


def cholesky(x):
    def row(i, a):
        a = lax.fori_loop(0, i, lambda j, a: a.at[i, j].set((a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]), a)
        return a.at[i, i].set(np.sqrt(a[i, i] - a[i, :i] @ a[i, :i]))

    return lax.fori_loop(0, len(x), row, x + 3 * len(x) * np.eye(len(x))).sum()


LOSSES = [nested, triangular, conditional, overwriting, unrolled, cholesky]


def slope(function, x, way):
    return (function(x + 1e-6 * way) - function(x - 1e-6 * way)) / 2e-6


@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_agrees_with_finite_differences(loss, target):
    x, way = np.random.default_rng(0).normal(size=(2, 12, 12))
    assert_allclose((cinn.jit(cinn.grad(loss))(x) * way).sum(), slope(cinn.jit(loss), x, way), 1e-6)


@pytest.mark.parametrize("n", [40, 80])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_costs_a_constant_times_the_value(loss, n):
    x = np.ones((n, n))
    value, gradient = (cinn.explain(f, x, target="cpu") for f in (loss, cinn.grad(loss)))
    assert gradient.bytes_moved < 10 * (value.bytes_moved + x.nbytes)
    assert gradient.peak_bytes < 6 * x.nbytes


def root(a):
    return lax.while_loop(lambda x: abs(x * x - a) > 1e-14 * a, lambda x: (x + a / x) / 2, a + 1)


def test_a_while_loop_with_no_bound_has_derivatives_of_any_order_under_vmap(target):
    a = np.array([0.25, 4.0, 1e6])
    first = cinn.grad(root)
    assert_allclose(cinn.jit(cinn.vmap(first))(a), 0.5 * a**-0.5)
    assert_allclose(cinn.jit(cinn.vmap(cinn.grad(first)))(a), -0.25 * a**-1.5)
    assert_allclose(cinn.jit(cinn.grad(lambda a: cinn.vmap(root)(a).sum()))(a), 0.5 * a**-0.5)
    assert_allclose(cinn.jit(cinn.grad(cinn.grad(first)))(4.0), 0.375 * 4**-2.5)


def test_a_run_time_count_of_any_size_shares_one_trace(target):
    power = cinn.jit(cinn.grad(lambda x, n: lax.fori_loop(0, n, lambda i, y: y * x, x * 0 + 1)))
    for n in (0, 3, 5000):
        assert_allclose(power(np.array(1.001), np.array(n)), n * 1.001 ** (n - 1))
    assert power.cache_info().misses == 1


def test_a_tape_that_grows_repeats_no_effect(monkeypatch):
    monkeypatch.setattr(growing, "_MOST_FIRST_ROWS", 2)
    monkeypatch.setattr(tape, "_LONGEST_PIECE", 2)
    seen = []

    def step(x, seen, n):
        cinn.debug.callback(seen.append, n)
        x -= cinn.grad(lambda x: lax.fori_loop(0, n, lambda i, y: y * x, x * 0 + 1).sum())(x)

    x = np.ones(3)
    cinn.jit(lambda x, n: step(x, seen, n))(x, np.array(40))
    assert seen == [40] and x.tolist() == [-39] * 3


def diffused(x, steps):
    return lax.fori_loop(0, steps, lambda i, x: x + 0.1 * np.sin(np.roll(x, 1) * x), x).sum()


def test_a_long_loop_on_a_large_state_keeps_checkpoints():
    gradient = cinn.grad(lambda x: diffused(x, 10_000))
    assert cinn.explain(gradient, np.ones(2**17), target="cpu").peak_bytes < 10**9


def test_checkpoints_change_no_bit_of_the_gradient(monkeypatch):
    x = np.linspace(0, 1, 50)
    kept = cinn.jit(cinn.grad(lambda x: diffused(x, 103)))
    wanted, memory = kept(x), cinn.explain(kept, x).peak_bytes
    monkeypatch.setattr(tape, "BUDGET", 4000)
    in_pieces = cinn.jit(cinn.grad(lambda x: diffused(x, 103)))
    assert (in_pieces(x) == wanted).all() and cinn.explain(in_pieces, x).peak_bytes < memory / 3
