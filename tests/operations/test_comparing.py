import numpy as np

from tests.operations.comparing import problem, reference
from tests.operations.table import Op


def test_a_small_element_is_held_to_its_own_precision():
    x = np.array([-20, 0, 5], np.float32)
    expected = reference(Op("exp", lambda xp, x: xp.exp(x)), [x])
    assert problem(np.exp(x), *expected, 8) is None
    assert problem(np.exp(x) * np.array([1.001, 1, 1], np.float32), *expected, 8)


def test_a_sum_that_cancels_is_held_to_the_precision_of_its_terms():
    x = np.array([[1, 1e-6, -1], [1, 1, 1]], np.float32)
    expected = reference(Op("sum", lambda xp, x: xp.sum(x, 1)), [x])
    assert problem(np.array([1e-6, 3], np.float32), *expected, 8) is None
    assert problem(np.array([1e-4, 3], np.float32), *expected, 8)
