from dataclasses import replace

import numpy as np
import scipy.special

import cinn
from tests.operations.table import Op


def like_jax(name, numpy, label="", special=False, **options):
    def in_jax(x):
        import jax

        return getattr(jax.nn, name)(x, **options)

    def call(xp, x):
        return getattr(cinn.nn, name)(x, **options)

    dtypes = ("float32", "float64", "bfloat16")
    return Op(name + label, call, dtypes=dtypes, numpy=numpy, jax=in_jax, special=special)


def by_formula(name, call, formula, args):
    """The formula uses only methods and operators, so it serves NumPy and JAX alike."""
    return Op(name, lambda xp, *arrays: call(*arrays), args, numpy=formula, jax=formula, ulps=32)


def standardized(x, axis, epsilon=1e-5):
    return (x - x.mean(axis, keepdims=True)) / (x.var(axis, keepdims=True) + epsilon) ** 0.5


def grouped(x, scale, bias):
    return standardized(x.reshape(len(x), 2, -1), -1).reshape(x.shape) * scale[:, None] + bias[:, None]


def tanh_gelu(x):
    wide = x.astype(np.longdouble)  # The sum cancels where x is negative.
    return (0.5 * wide * (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3)))).astype(x.dtype)


ROWS = [
    like_jax("relu", lambda x: np.maximum(x, 0), special=True),
    like_jax("sigmoid", scipy.special.expit, special=True),
    like_jax("softplus", lambda x: np.logaddexp(x, 0), special=True),
    like_jax("gelu", tanh_gelu),
    like_jax("gelu", lambda x: x * scipy.special.ndtr(x), ", exact", approximate=False),
    like_jax("softmax", lambda x: scipy.special.softmax(x, -1)),
    like_jax("softmax", lambda x: scipy.special.softmax(x, 0), " over columns", axis=0),
    replace(like_jax("log_softmax", lambda x: scipy.special.log_softmax(x, -1)), normwise=True),
    by_formula("layer_norm", cinn.nn.layer_norm, lambda x, w, b: standardized(x, -1) * w + b, "a,6 6 6"),
    by_formula(
        "layer_norm's epsilon",
        lambda x, e: cinn.nn.layer_norm(x, axis=0, epsilon=e * e),
        lambda x, e: standardized(x, 0, e * e),
        "a,b ()",
    ),
    by_formula("rms_norm", cinn.nn.rms_norm, lambda x, w: x / ((x * x).mean(-1)[:, None] + 1e-5) ** 0.5 * w, "a,b b"),
    by_formula("group_norm", lambda x, w, b: cinn.nn.group_norm(x, 2, w, b), grouped, "a,6,b 6 6"),
]
