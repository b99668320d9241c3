import numpy as np
import pytest

import cinn

N = 1 << 13


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 97


def test_a_donated_argument_holds_the_result(target):
    x = numbers(N)
    y = cinn.jit(lambda x: x * 2 + 1, donate_argnums=0)(x)
    np.testing.assert_array_equal(y, numbers(N) * 2 + 1)
    assert np.shares_memory(x, y)


def test_an_argument_that_is_not_donated_is_left_alone(target):
    x, g = numbers(N), numbers(N)
    cinn.jit(lambda x, g: (x - g, g * 3), donate_argnums=0)(x, g)
    np.testing.assert_array_equal(g, numbers(N))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x[::-1] + 1, y),
        lambda x, y: (x.T * 2, y + x),
        lambda x, y: (y + 0.5, x + 0.25),
        lambda x, y: (x + 1, (x @ y) - x),
        lambda x, y: (x - x.sum(axis=1, keepdims=True), y - x.sum(axis=0)),
        lambda x, y: (np.concatenate([x[64:], x[:64]]), y * x[0]),
    ],
)
def test_donation_never_changes_a_value(function, target):
    x, y = numbers(128, 128) % 7, numbers(128, 128).T.copy() % 5
    want = function(x.copy(), y.copy())
    for got, wanted in zip(cinn.jit(function, donate_argnums=(0, 1))(x, y), want):
        np.testing.assert_array_equal(got, wanted)


def test_a_donor_is_not_overwritten_between_its_reduction_and_its_other_use(target):
    def function(x, y):
        return y - y.sum(1, keepdims=True), x - y.sum(1, keepdims=True)

    x, y = np.random.default_rng(0).integers(-9, 9, (2, 47, 47))
    np.testing.assert_array_equal(cinn.jit(function, donate_argnums=(0, 1))(x.copy(), y.copy()), function(x, y))


def test_a_donor_that_is_also_another_argument_is_not_overwritten(target):
    step = cinn.jit(lambda x, y: x + y[::-1], donate_argnums=0)
    step(numbers(N), numbers(N))
    x = numbers(N)
    np.testing.assert_array_equal(step(x, x[:]), numbers(N) + numbers(N)[::-1])
    np.testing.assert_array_equal(x, numbers(N))


def test_a_read_only_or_strided_donor_is_copied(target):
    step = cinn.jit(lambda x: x + 1, donate_argnums=0)
    for x in (np.frombuffer(numbers(N).tobytes(), np.float32), np.repeat(numbers(N), 2)[::2]):
        np.testing.assert_array_equal(step(x), numbers(N) + 1)
        np.testing.assert_array_equal(x, numbers(N))


def test_assigning_one_row_of_an_argument_moves_only_that_row(target):
    def write(cache, row):
        cache[5] = row

    cache, row, want = numbers(256, 64), np.ones(64, np.float32), numbers(256, 64)
    write(want, row)
    assert cinn.jit(write).lower(cache, row).bytes_moved == 2 * row.nbytes
    cinn.jit(write)(cache, row)
    np.testing.assert_array_equal(cache, want)
