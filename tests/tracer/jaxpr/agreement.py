"""Compares `cinn.jax.jit` with `jax.jit`."""

import jax
import numpy as np

import cinn.jax

TOLERANCES = {2: 2e-2, 4: 2e-5, 8: 1e-10}  # by the bytes of a float, and relative to the largest element


def plain(x):
    return np.asarray(jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x)


def assert_same(got, want, looser=1, about=""):
    assert jax.tree.structure(got) == jax.tree.structure(want), about
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want)):
        where = f"{about}{jax.tree_util.keystr(path)}"
        assert isinstance(x, jax.Array) == isinstance(y, jax.Array) and jax.typeof(x) == jax.typeof(y), where
        if x.dtype == jax.dtypes.float0:
            continue
        if not jax.numpy.issubdtype(x.dtype, np.inexact):
            np.testing.assert_array_equal(plain(x), plain(y), where)
            continue
        tolerance = looser * TOLERANCES[jax.numpy.finfo(x.dtype).bits // 8]
        x, y = (np.asarray(z).astype(np.result_type(np.float64, 1j if z.dtype.kind == "c" else 1)) for z in (x, y))
        scale = np.abs(y[np.isfinite(y)]).max(initial=1e-3)
        np.testing.assert_allclose(x, y, tolerance, tolerance * scale, err_msg=where)


def agrees(function, *args, looser=1, **options):
    compiled = cinn.jax.jit(function, **options)
    assert_same(compiled(*args), jax.jit(function, **options)(*args), looser)
    return compiled
