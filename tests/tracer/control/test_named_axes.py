"""Collectives over the axis of a `vmap`."""

import jax
import numpy as np
import pytest

import cinn
from cinn import lax
from cinn.errors import UnsupportedError
from tests.tracer.control.programs import assert_close

X = np.sin(np.arange(12.0)).reshape(4, 3)


def test_collectives_and_their_derivatives_match_jax(target):
    def run(fw):
        lax = fw.lax

        def element(x):
            sums = lax.psum(x, ("i", "j")), lax.psum(x > 0, "i"), lax.psum(1, "j")
            return sums, lax.pmin(x, "j"), lax.axis_index("i"), lax.all_gather(x, "i")

        def normalised(x):
            return lax.scan(lambda c, _: (c * x - lax.pmean(c**2, "i"), None), x, None, 2)[0].sum()

        def row(x):
            moved = lax.ppermute(x, "i", [(0, 1), (1, 2), (2, 3), (3, 0)]), lax.all_gather(x, "i", tiled=True)
            slopes = fw.grad(normalised)(x), fw.grad(lambda y: (lax.all_gather(y, "i", axis=1).T * x).sum())(x)
            ended = lax.while_loop(lambda c: lax.pmax(c, "i") < 3, lambda c: c + 1, x[0])
            return fw.vmap(element, axis_name="j")(x), moved, slopes, ended

        outside = fw.grad(lambda x: fw.vmap(normalised, axis_name="i")(x)[1])
        return fw.jit(lambda x: (fw.vmap(row, axis_name="i")(x), outside(x)))(X)

    assert_close(run(cinn), run(jax))


def test_a_lane_that_is_sent_nothing_gets_zeros():
    assert cinn.vmap(lambda x: lax.ppermute(x, "i", [(0, 2)]), axis_name="i")(np.arange(1, 4)).tolist() == [0, 0, 1]


def test_a_collective_needs_its_axis_and_all_its_lanes():
    with pytest.raises(NameError, match="'j'"):
        cinn.vmap(lambda x: lax.psum(x, "j"), axis_name="i")(X)
    with pytest.raises(UnsupportedError, match="together"):
        cinn.vmap(lambda x: lax.cond(x > 0, lambda: lax.psum(x, "i"), lambda: x), axis_name="i")(X[:, 0])
