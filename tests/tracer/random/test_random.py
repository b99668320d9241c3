"""The random streams, against JAX's."""

import functools

import jax
import numpy as np
import pytest

import cinn

LOGITS = np.sin(np.arange(12.0)).reshape(3, 4)


def draws(fw, seed):
    r = fw.random
    key = r.fold_in(r.split(r.PRNGKey(seed), 3)[2], 7)
    return {
        "keys": (key, r.split(key, (2, 3)), fw.vmap(r.split)(r.split(key))),
        "bits": [r.bits(key, (3, 5), dtype) for dtype in ("uint8", "uint32", "uint64")],
        "uniform": [r.uniform(key, (9,), dtype, -1, 3) for dtype in ("float32", "float64")],
        "halves": [r.uniform(key, (9,), dtype) for dtype in (fw.numpy.float16, fw.numpy.bfloat16)],
        "normal": [r.normal(key, (40,), dtype) for dtype in ("float32", "float64", "complex128")],
        "bernoulli": (r.bernoulli(key, 0.3, (40,)), r.bernoulli(key, np.float32(0.6), (9,), "high")),
        "randint": [r.randint(key, (9,), -3, top, t) for top, t in ((9, int), (2**31, "int32"), (200, "int8"))],
        "categorical": (r.categorical(key, LOGITS), r.categorical(key, LOGITS, 0, (2, 4))),
        "permutation": (r.permutation(key, 9), r.permutation(key, LOGITS, 1)),
        "choice": [r.choice(key, 4, (3,), again, p) for again in (True, False) for p in (None, LOGITS[0] ** 2 + 0.1)],
    }


def rarer_draws(fw, seed):
    r, key = fw.random, fw.random.key(seed)
    plain = (r.exponential, r.gumbel, r.laplace, r.logistic, r.cauchy, r.rademacher)
    shaped = (r.lognormal, r.pareto, r.rayleigh, r.geometric)
    return {
        "plain": [sampler(key, (5,)) for sampler in plain],
        "with a parameter": [sampler(key, 0.4, (5,)) for sampler in shaped],
        "truncated": r.truncated_normal(key, -1, np.array([0.5, 2])),
        "multivariate": r.multivariate_normal(key, np.ones(3), LOGITS @ LOGITS.T + np.eye(3), (2,)),
        "no replacement": r.categorical(key, LOGITS, shape=(2, 3), replace=False),
        "long permutation": r.permutation(key, 2000),
        "initializers": [
            getattr(fw.nn.initializers, name)()(key, (2, 3, 4))
            for name in ("glorot_uniform", "he_normal", "normal", "orthogonal")
        ],
        "poisson": [r.poisson(key, np.array(rates), (5, 3)) for rates in ([0, 0.3, 9.9], [10, 20, 55])],
        "beta": r.beta(key, 0.5, np.array([1.0, 3.0])),
    }


def assert_same(got, want):
    for name in want:
        for g, w in zip(jax.tree.leaves(got[name]), map(np.asarray, jax.tree.leaves(want[name])), strict=True):
            assert (g.dtype, g.shape) == (w.dtype, w.shape), name
            if w.dtype.kind in "fc" and w.itemsize > 2:
                np.testing.assert_allclose(g, w, 200 * np.finfo(w.dtype).eps, err_msg=name)
            else:
                np.testing.assert_array_equal(g, w, err_msg=name)


@functools.cache
def in_jax(function):
    quickly = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    return jax.jit(functools.partial(function, jax), compiler_options=quickly)


def test_compiled_draws_are_those_of_jax(target):
    compiled = cinn.jit(functools.partial(draws, cinn))
    for seed in (2**40 + 5, -1):
        assert_same(compiled(seed), in_jax(draws)(seed))


def test_draws_outside_a_trace_are_those_of_jax():
    assert_same(draws(cinn, -1), in_jax(draws)(-1))
    assert_same(rarer_draws(cinn, 3), in_jax(rarer_draws)(3))


def test_gamma_draws_and_their_gradients_are_those_of_jax(target):
    def f(fw, a):
        return fw.jvp(lambda a: fw.random.gamma(fw.random.key(0), a), (a,), (a,))

    a = np.array([0.05, 0.7, 1.0, 2.5, 300.0])
    np.testing.assert_allclose(cinn.jit(functools.partial(f, cinn))(a), f(jax, a), 1e-9)


def test_dropout_is_one_kernel(target):
    def dropout(key, x):
        return np.where(cinn.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    assert len(cinn.jit(dropout).lower(cinn.random.key(0), np.ones((512, 1024), np.float32)).instructions) == 1


def test_a_batch_of_keys_or_a_seed_is_not_a_key():
    for wrong in (0, cinn.random.split(cinn.random.key(0))):
        with pytest.raises(TypeError, match=r"must be uint32\[2\]"):
            cinn.random.normal(wrong, (2,))
