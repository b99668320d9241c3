"""In a module that imports cinn under JAX's names, code means what it does in JAX."""

import jax
import jax.numpy
import numpy as np
import pytest

import cinn

SOURCE = """
def block(params, x):
    skip = x
    x += jnp.concatenate(list(params.values()))
    params["a"] = x
    return x * skip

def loss(params, images):
    images /= 255
    return (jnp.concatenate(list(params.values())) * images).sum()

def jitted(params, x): return jax.jit(block)(params, x)
def inner_jit(params, x): return jax.jit(lambda p, x: jax.jit(block)(p, x) + p["a"] + x)(params, x)
def gradient(params, x): return jax.grad(loss)(params, x)["a"]
def jitted_gradient(params, x): return jax.jit(jax.grad(loss))(params, x)["a"]
def mapped(params, x): return jax.vmap(block, (None, 0))(params, jnp.stack([x, x]))
def scanned(params, x): return jax.lax.scan(lambda p, _: (p, loss(p, jnp.ones(2) * x)), params, None, 2)[1]
def remembered(params, x): return jax.jit(lambda p, x: jax.checkpoint(block)(p, x) + p["a"])(params, x)
"""


def run(name, library, array):
    module = {"jax": library, "jnp": library.numpy}
    exec(SOURCE, module)
    params, x = {"b": array([10.0]), "a": array([1.0])}, array([2.0, 3.0])
    results = [np.asarray(module[name](params, x)) for _ in range(2)]
    return [*results, x, params["a"]]


@pytest.mark.parametrize(
    "name", ["jitted", "inner_jit", "gradient", "jitted_gradient", "mapped", "scanned", "remembered"]
)
def test_results_and_arguments_are_as_in_jax(name):
    for got, want in zip(run(name, cinn, np.array), run(name, jax, jax.numpy.array)):
        np.testing.assert_allclose(got, want, 1e-12)


def test_a_helper_in_numpys_style_still_writes_when_ported_code_calls_it():
    def add_one(x):
        x += 1

    module = {"jnp": cinn.numpy, "add_one": add_one}
    exec("def f(x):\n    add_one(x)\n    return x", module)
    x = np.zeros(2)
    assert cinn.jit(module["f"])(x).tolist() == [1, 1] and not x.any()


def test_one_of_jaxs_arrays_gets_a_new_array_from_an_operator_in_any_module():
    def f(x):
        before = x
        x *= 2
        return x - before

    assert cinn.jit(f)(jax.numpy.ones(2)).tolist() == [1, 1]
