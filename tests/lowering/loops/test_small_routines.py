"""Cumulative operations, and small sorts and factorisations, are generated code."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import cinn
from cinn import lax
from cinn.lowering.ir.program import LibraryCall

ROUTINES = {
    "cumsum": lambda a: np.cumsum(a, 1),
    "cumprod": lambda a: np.cumprod(a, 0),
    "cummax": lambda a: np.maximum.accumulate(a[0]),
    "sort": np.sort,
    "argsort": lambda a: np.argsort(np.round(a), stable=True),
    "cholesky": np.linalg.cholesky,
    "lu": lambda a: scipy.linalg.lu_factor(a[::-1])[0],
    "solve_triangular": lambda a: scipy.linalg.solve_triangular(a, a[0]),
    "solve": lambda a: np.linalg.solve(a[::-1], a[:, :2]),
    "det": lambda a: np.linalg.det(a[::-1]),
}


def calls(function, *args):
    program = cinn.explain(function, *args).program
    found = [step.op for each in program.programs for step in each.instructions if isinstance(step, LibraryCall)]
    return [op for op in found if op != "report"]  # That one runs only to raise an error.


@pytest.mark.parametrize("name", ROUTINES)
def test_a_routine_in_a_loop_calls_no_library(name, target):
    xs = np.random.default_rng(0).normal(size=(3, 7, 7))
    xs = xs @ xs.transpose(0, 2, 1) + np.eye(7)

    def each(xs):
        return lax.map(ROUTINES[name], xs)

    assert_allclose(cinn.jit(each)(xs), [ROUTINES[name](x) for x in xs], 1e-10, 1e-12)
    assert calls(each, xs) == []


@pytest.mark.parametrize("length", [6, 200])
def test_ties_zeros_and_nan_are_ordered_as_by_the_library(length, target):
    x = np.resize([1.0, np.nan, -0.0, 0.0, -np.inf, 1.0], length)
    order, (greatest, places) = cinn.jit(lambda x: (np.argsort(x, stable=True), lax.top_k(x, 3)))(x)
    assert_array_equal(order, np.argsort(x, stable=True))
    assert places.tolist() == ([1, 0, 5] if length == 6 else [1, 7, 13])
    assert_array_equal(greatest, x[places])


def test_a_cumulative_sum_has_the_bits_of_numpy():
    x = np.random.default_rng(0).normal(size=(3, 5000)).astype(np.float32)
    assert_array_equal(cinn.jit(lambda x: np.cumsum(x, 1), target="cpu")(x), np.cumsum(x, 1))


@pytest.mark.parametrize("routine", [np.linalg.cholesky, np.linalg.inv])
def test_a_matrix_that_cannot_be_factored_raises(routine, target):
    with pytest.raises(np.linalg.LinAlgError):
        cinn.jit(routine)(np.ones((3, 3)))
