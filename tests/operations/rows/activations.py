from dataclasses import replace

import numpy as np

import cinn
from tests.operations.rows.indexing import as_in_jax
from tests.operations.table import FLOATS, Arg, Op

NAMES = "celu elu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu6 selu silu soft_sign sparse_plus"
LABELS = Arg("a", (0, 4), "int32")


def nn(name, args=("9",), **options):
    return as_in_jax(name, lambda fw, *xs: getattr(fw.nn, name)(*xs, **options), list(args), FLOATS, domain=(-7, 7))


def written_out(name, call, formula, args):
    """A row for a function that JAX lacks. `formula(xp, *arrays)` works in NumPy and in JAX."""

    def in_jax(*arrays):
        import jax.numpy as jnp

        return formula(jnp, *arrays)

    return Op(name, lambda xp, *xs: call(*xs), args, numpy=lambda *xs: formula(np, *xs), jax=in_jax)


def exact_log1mexp(x):
    """JAX's own is off by more than the tolerance."""
    return np.log1p(-np.exp(-x.astype(np.longdouble))).astype(x.dtype)


def log_probabilities(xp, x):
    return x - xp.log(xp.exp(x).sum(1, keepdims=True))


def smoothed_loss(xp, x, labels):
    losses = -0.9 * log_probabilities(xp, x)[np.arange(len(x)), labels] - 0.1 * log_probabilities(xp, x).mean(1)
    return xp.where(labels == 2, 0, losses)


ROWS = [
    *map(nn, [*NAMES.split(), "sparse_sigmoid", "squareplus"]),
    replace(nn("log1mexp", [Arg("9", (0.01, 3))]), numpy=exact_log1mexp),
    nn("glu", ["a,4"]),
    nn("logmeanexp", ["a,b"], axis=0),
    replace(nn("standardize", ["a,5"], algorithm="stable"), normwise=True),
    as_in_jax("one_hot", lambda fw, i: fw.nn.one_hot(i, 2, axis=0), ["a,b"], ("int32",)),
    as_in_jax(
        "dot_product_attention",
        lambda fw, *xs: fw.nn.dot_product_attention(*xs, is_causal=True),
        ["2,3,4,2", "2,3,2,2", "2,3,2,2"],
        ("float32",),
        order=1,
    ),
    written_out(
        "embedding",
        lambda i, w: cinn.nn.embedding(i, w, padding_idx=1),
        lambda xp, i, w: w[i] * (i != 1)[:, None],
        [LABELS, "4,b"],
    ),
    written_out(
        "cross_entropy of classes",
        lambda x, i: cinn.nn.cross_entropy(x, i, label_smoothing=0.1, ignore_index=2, reduction="none"),
        smoothed_loss,
        ["a,4", LABELS],
    ),
    written_out(
        "cross_entropy of probabilities",
        lambda x, p: cinn.nn.cross_entropy(x, p),
        lambda xp, x, p: -(log_probabilities(xp, x) * p).sum(1).mean(),
        ["a,b", Arg("a,b", (0, 1))],
    ),
    written_out(
        "cosine_similarity",
        lambda x, y: cinn.nn.cosine_similarity(x, y),
        lambda xp, x, y: x @ y / xp.linalg.norm(x, axis=1) / xp.linalg.norm(y),
        "a,b b",
    ),
]
