"""`assert_matches_jax` has a counterpart in JAX for each library routine."""

import numpy as np

import cinn
import cinn.numpy as cnp
from cinn.scipy import linalg, special
from cinn.testing import assert_matches_jax


def test_programs_with_library_routines_can_be_compared_with_jax():
    def f(x, i):
        positive = x @ x.T + 3 * cnp.eye(3)
        ordered = np.sort(x)[i], cinn.lax.top_k(x, 2)[0], x[x[0].argsort()].cumsum(0), np.fft.irfft(np.fft.rfft(x))
        solved = np.linalg.solve(positive, x), linalg.cho_solve(linalg.cho_factor(positive), x), linalg.lu(x)[2]
        factors = np.linalg.eigh(positive)[0], np.linalg.qr(x)[1], np.linalg.svdvals(x), np.linalg.det(x)
        drawn = x * cinn.random.normal(cinn.random.split(cinn.random.key(i[0]))[1], (3,))
        smooth = special.ndtr(x), special.i1e(x), special.gamma(positive), cinn.lax.conv(x[None], x[None], (1,), "SAME")
        return ordered, solved, factors, drawn, smooth

    assert_matches_jax(f, np.random.default_rng(0).uniform(0.1, 1, (3, 3)), np.array([2, 0]), order=1)
