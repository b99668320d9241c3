"""Lengths that depend on the data, or that keep changing, share their traces."""

import numpy as np
import pytest

import cinn
from tests.tracer.agreement import agrees, assert_same, grid


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def bounce(x, k):
    points = x.reshape(-1, 2)
    outside = np.where(points[:, 0] < 0)
    points[outside, 0] *= -1


def fill(x, k):
    x[x > 0] = np.arange((x > 0).sum())


RAGGED = [
    lambda x, k: x[x > 0],
    lambda x, k: np.diff(np.sort(x[x > 0])).cumsum(),
    lambda x, k: x[x > 0][::-1] * np.sin(k[x > 0]),
    lambda x, k: np.concatenate([x[x > 0], x[x < -0.5], x[:2]]),
    lambda x, k: x[x > 0][:, None] - x[k > 2],
    lambda x, k: np.outer(x, x)[x > 0][:, k > 1].sum(0),
    lambda x, k: np.unique(k, return_counts=True, return_inverse=True),
    lambda x, k: np.argwhere(np.outer(x, x) > 0.5) + 1,
    lambda x, k: np.nonzero(x.reshape(2, -1) > 0),
    lambda x, k: np.repeat(x, k) * 2,
    lambda x, k: np.bincount(k) / 2,
    lambda x, k: np.intersect1d(k, k[x > 0]),
    lambda x, k: x[: np.argmax(x)].sum() + np.zeros(k[0]),
    lambda x, k: x[k[0] : k[0] + k[1]] * 2,
    lambda x, k: np.ones(len(x[x > 0])) + x[x > 0],
    lambda x, k: np.linspace(0, 1, np.count_nonzero(x > 0)),
    lambda x, k: x[x > 0].tolist(),
    lambda x, k: x[x > 9],
    lambda x, k: np.fft.rfft(np.pad(x[x > -1], 2, "reflect")) * 2,
    bounce,
    fill,
]


@pytest.mark.parametrize("function", RAGGED)
def test_lengths_from_the_data_share_a_few_traces(function):
    compiled = cinn.jit(function)
    for seed in range(16):
        agrees(function, noise(seed, 12), np.random.default_rng(seed).integers(0, 6, 12), compiled=compiled)
    assert compiled.cache_info().misses <= 5


def test_lengths_from_the_data_on_each_target(target):
    compiled = cinn.jit(RAGGED[1])
    for x in (noise(0, 12), noise(1, 12), -np.ones(12), np.ones(12), np.eye(12)[0]):
        agrees(RAGGED[1], x, None, compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_a_selection_that_happens_to_fit_a_fixed_length():
    def f(x, y):
        return x[x > 0] + y

    compiled = cinn.jit(f)
    for x in (np.ones(3), np.array([1.0, -1, -1]), 2 * np.ones(3)):
        agrees(f, x, grid(3), compiled=compiled)
    with pytest.raises(ValueError, match="broadcast"):
        compiled(np.array([1.0, 1, -1]), grid(3))


def attend(cache, x, n):
    cache[n] = x
    return np.tanh(cache[: n + 1] @ x) @ cache[: n + 1] + np.arange(n).sum()


def embed(tokens, table):
    x = table[tokens] + table[range(len(tokens))]
    return (np.tri(x.shape[0]) @ x)[-1] + tokens[-1] + table[tokens[-3:]].sum()


GROWING = [
    (attend, lambda n: (grid(40, 3), grid(3), n)),
    (embed, lambda n: ([k % 7 for k in range(n)], grid(40, 3))),
    (lambda x, y: (x @ x.T) @ y / len(y), lambda n: (grid(n, 3), grid(n))),
    (lambda p: p["x"][1:] - p["x"][:-1], lambda n: ({"x": grid(3 * n % 31 + 2)},)),
    (lambda x, y: np.stack([x, y[1:]]) @ y[:-1], lambda n: (grid(n), grid(n + 1))),
    (lambda x, start: x[start : start + 4].sum(), lambda n: (grid(30), n)),
    (lambda x: (print(end=""), x * 2, np.unique(x.round()))[1:], lambda n: (grid(n),)),
]


@pytest.mark.parametrize(("function", "arguments"), GROWING)
def test_a_size_that_keeps_changing_becomes_symbolic(function, arguments):
    compiled = cinn.jit(function)
    for n in range(3, 36):
        agrees(function, *arguments(n), compiled=compiled)
    assert compiled.cache_info().misses <= 3


def test_two_unrelated_sizes_each_keep_a_program_of_their_own():
    compiled = cinn.jit(lambda x: x * 2)
    for n in (128, 80, 128, 80):
        compiled(grid(n))
    assert [entry.traced.graph.sizes for entries in compiled._entries.values() for entry in entries] == [None, None]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda x, y: x + y[:, :2].T[0], lambda n: (grid(n % 2 * (n - 1) + 1), grid(n, 3))),
        (lambda x: sum(row * k for k, row in enumerate(x)), lambda n: (grid(n, 2),)),
        (lambda items, x: x * sum(items) + (items == [0, 1, 2, 3]), lambda n: (list(range(n)), grid(2))),
        (lambda items: items.append(len(items)), lambda n: (list(range(n)),)),
        (lambda x, n: x[:n], lambda n: (grid(9), 5 - n)),
    ],
)
def test_a_size_that_cannot_be_symbolic_is_still_right(function, arguments):
    compiled = cinn.jit(function)
    for n in range(2, 8):
        agrees(function, *arguments(n), compiled=compiled)


def test_a_gradient_goes_through_a_selection():
    gradient = cinn.jit(cinn.grad(lambda x: (np.sort(x[x > 0]).cumsum() ** 2).sum() + np.unique(x**2)[0]))
    for seed in range(8):
        x = noise(seed, 9)
        order = np.flatnonzero(x > 0)[np.argsort(x[x > 0])]
        want = 2 * x * (abs(x) == abs(x).min())
        want[order] += 2 * x[order].cumsum()[::-1].cumsum()[::-1]
        assert_same(gradient(x), want)
    assert gradient.cache_info().misses <= 2
