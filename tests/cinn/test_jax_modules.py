import numpy as np
import pytest

import cinn
from cinn.flatten_util import ravel_pytree

TREE = {"b": np.arange(3.0), "a": np.array([[0.5, -1.0], [2.0, 0.25]])}


def test_a_tree_is_ravelled_in_jaxs_order_and_differentiated_through(target):
    import jax
    import jax.flatten_util

    def newton(fw):
        def step(tree):
            flat, unravel = fw.flatten_util.ravel_pytree(tree)
            return flat, unravel(fw.grad(lambda v: (unravel(v)["a"] ** 3).sum() * unravel(v)["b"][1])(flat))

        return fw.tree.leaves(fw.jit(step)(TREE))

    for got, want in zip(newton(cinn), newton(jax), strict=True):
        np.testing.assert_allclose(got, want)


def test_unravelling_restores_dtypes_and_shares_no_memory():
    flat, unravel = ravel_pytree([np.float32(1.5), np.array([2, 3]), np.ones(2)])
    restored = unravel(flat)
    assert [x.dtype for x in restored] == [np.float32, np.int64, np.float64]
    assert not np.shares_memory(restored[2], flat)
    with pytest.raises(ValueError, match="5 elements"):
        unravel(flat[1:])


def test_only_options_that_already_hold_are_accepted():
    cinn.config.update("jax_enable_x64", True)
    for name, value in [("jax_enable_x64", False), ("jax_debug_nans", True)]:
        with pytest.raises(cinn.errors.UnsupportedError, match=name):
            cinn.config.update(name, value)
