"""How linear algebra fails, what it costs, and the derivatives that JAX lacks or that the table cannot reach."""

import numpy as np
import pytest
import scipy.linalg

import cinn
import cinn.numpy as cnp
from cinn.errors import UnsupportedError
from cinn.testing import check_grads

RNG = np.random.default_rng(0)


def library_calls(f, *args):
    return [step.op for step in cinn.jit(f).lower(*args).instructions if hasattr(step, "op")]


@pytest.mark.parametrize("size", [2, 40])
def test_numpy_raises_where_jax_gives_no_finite_result_for_that_matrix(target, size):
    stack = np.stack([np.eye(size), np.ones((size, size)), 4 * np.eye(size)])
    for name, message in (("inv", "Singular matrix"), ("cholesky", "not positive definite")):
        strict = cinn.jit(getattr(np.linalg, name))
        with pytest.raises(np.linalg.LinAlgError, match=message):
            strict(stack)
        np.testing.assert_allclose(strict(stack[[0, 2, 0]]), getattr(np.linalg, name)(stack[[0, 2, 0]]))
        lenient = cinn.jit(getattr(cnp.linalg, name))(stack)
        assert np.isfinite(lenient).all((1, 2)).tolist() == [True, False, True]


def test_numpy_reads_one_triangle_and_jax_symmetrises():
    a = np.array([[4.0, 9.0], [-7.0, 20.0]])
    for name in ("cholesky", "eigvalsh"):
        theirs = getattr(np.linalg, name)
        np.testing.assert_allclose(cinn.jit(theirs)(a), theirs(a))
        np.testing.assert_allclose(cinn.jit(getattr(cnp.linalg, name))(a), theirs((a + a.T) / 2))
        check_grads(theirs, (a,), order=1)


def test_scipys_own_functions_are_traced_and_raise_as_they_do():
    def f(a, b):
        return scipy.linalg.cho_solve(scipy.linalg.cho_factor(a), b), scipy.linalg.solve_triangular(a, b)

    a, b = np.array([[4.0, 1.0], [-7.0, 3.0]]), np.ones(2)
    np.testing.assert_allclose(cinn.jit(f)(a, b), f(a, b))
    with pytest.raises(ValueError, match="infs or NaNs"):
        cinn.jit(f)(a, b * np.nan)


def test_the_determinant_of_a_singular_matrix_has_a_gradient():
    a = np.diag([2.0, 3.0, 0.0, 5.0])
    np.testing.assert_allclose(cinn.grad(np.linalg.det)(a), np.diag([0, 0, 30, 0]), atol=1e-13)


def test_eigenvectors_and_wide_qr_factors_have_derivatives():
    check_grads(lambda a: cnp.linalg.eig(a)[1], (RNG.normal(size=(3, 3)),), order=1)
    check_grads(lambda a: tuple(np.linalg.qr(a)), (RNG.normal(size=(2, 4)),), order=1)


def test_results_whose_shape_or_dtype_depends_on_data_are_refused():
    a, b = np.ones((4, 2)), np.arange(4.0)
    np.testing.assert_allclose(
        cinn.jit(lambda a, b: np.linalg.lstsq(a, b)[0], strict=True)(a, b), np.linalg.lstsq(a, b)[0]
    )
    with pytest.raises(UnsupportedError, match="full rank"):
        cinn.jit(np.linalg.lstsq, strict=True)(a, b)
    with pytest.raises(UnsupportedError, match="real or complex"):
        cinn.jit(np.linalg.eigvals, strict=True)(np.eye(2))


def test_a_large_solve_and_its_gradient_factorise_once():
    gradient = cinn.grad(lambda a, b: (np.linalg.solve(a, b) ** 2).sum(), (0, 1))
    assert library_calls(gradient, np.eye(64), np.ones(64)).count("lu") == 1


def test_einsum_takes_the_cheap_order():
    big, thin = np.ones((256, 256)), np.ones((256, 8))
    lowered = cinn.jit(lambda *arrays: np.einsum("ij,jk,kl->il", *arrays)).lower(big, big, thin)
    assert [step.outputs[0].shape for step in lowered.instructions] == [(256, 8), (256, 8)]


def test_einsum_gives_a_view_where_it_sums_nothing():
    def f(a):
        diagonal = np.einsum("ii->i", a)
        np.einsum("ij->ji", a)[0] += 1
        diagonal *= 2
        return diagonal

    got, want = np.arange(9.0).reshape(3, 3), np.arange(9.0).reshape(3, 3)
    np.testing.assert_array_equal(cinn.jit(f)(got), f(want))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("kind", ["general", "exact", "deficient", "complex"])
def test_a_tall_fit_and_its_gradient_are_those_of_the_pseudo_inverse(kind):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(40, 4)), rng.normal(size=(40, 2))
    a = {"deficient": a[:, [0, 1, 2, 2]], "complex": a + 1j * a[::-1]}.get(kind, a)
    b = a @ b[:4] if kind == "exact" else b
    got = cinn.jit(lambda a, b: np.linalg.lstsq(a, b)[::3], strict=True)(a, b)
    for ours, theirs in zip(got, np.linalg.lstsq(a, b)[::3], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)
    ours = cinn.grad(lambda a, b: (abs(np.linalg.lstsq(a, b)[0]) ** 2).sum(), (0, 1))(a, b)
    theirs = cinn.grad(lambda a, b: (abs(np.linalg.pinv(a, 1e-12) @ b) ** 2).sum(), (0, 1))(a, b)
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-12)
