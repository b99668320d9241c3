"""Convolutions that skip the zeros between an image's elements, and JAX's gradients of them."""

import jax
import numpy as np
import pytest

import cinn.jax


def random_convolution(rng):
    rank, groups = rng.integers(1, 3), int(rng.choice([1, 1, 2]))
    space, window = "HW"[:rank], rng.integers(1, 5, rank).tolist()
    steps, strides = rng.permutation([rng.integers(1, 4, rank), rng.choice([1, 1, 1, 2], rank)]).tolist()
    dilations, edges = rng.choice([1, 1, 1, 2], rank).tolist(), rng.integers(-1, 5, (rank, 2)).tolist()
    order = rng.choice([f"N{space}C", f"NC{space}", f"C{space}N"])
    sizes = {"N": 2, "C": 2 * groups, "H": rng.integers(6, 9), "W": rng.integers(6, 9)}
    x, w = rng.normal(size=[sizes[axis] for axis in order]), rng.normal(size=[*window, 2, groups * rng.integers(1, 3)])
    numbers = str(order), f"{space}IO", str(order)
    return lambda x, w: jax.lax.conv_general_dilated(x, w, strides, edges, steps, dilations, numbers, groups), x, w


@pytest.mark.parametrize("seed", range(16))
def test_a_convolution_and_its_gradients_are_those_of_jax(seed):
    convolve, x, w = random_convolution(np.random.default_rng(seed))

    def function(x, w):
        y, back = jax.vjp(convolve, x, w)
        return y, *back(jax.numpy.cos(y))

    for got, want in zip(cinn.jax.jit(function)(x, w), jax.jit(function)(x, w), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_a_transposed_convolution_spreads_an_infinity_no_further_and_stores_no_zeros():
    def function(x, w):
        return jax.lax.conv_transpose(x, w, (8, 8), "VALID")

    x, w = np.ones((1, 6, 6, 8), "f4"), np.ones((9, 9, 8, 2), "f4")
    x[0, 2, 3, 0] = np.inf
    compiled = cinn.jax.jit(function)
    result = np.asarray(compiled(x, w))
    np.testing.assert_array_equal(result, jax.jit(function)(x, w))
    assert compiled.lower(x, w).bytes_moved < 12 * result.nbytes
