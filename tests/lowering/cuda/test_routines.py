"""The routines that call CuPy, against those of the host: on a GPU, and on NumPy made to differ as CuPy does."""

import contextlib
import sys
import types

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import cinn
import cinn.numpy as cnp
from cinn.lowering.cpu.fourier import plan as fourier
from cinn.lowering.library import registry, special
from cinn.lowering.passes import routine_loops
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.routines.cumulative import CUMULATIVE
from cinn.prim.routines.factorizations import ROW_ORDER
from tests.lowering.cuda.conftest import ON_DEVICE
from tests.lowering.cuda.harness import normal


class Array(np.ndarray):
    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)


def argsort(x, kind=None):
    """A vector of floats goes through a radix sort. In rows, all that has a NaN is equal, and greatest."""
    if x.dtype.kind == "f" and x.ndim == 1:
        bits = (x + 0).astype(np.float64).view(np.int64)
        return np.argsort(np.where(bits < 0, bits ^ 2**63 - 1, bits), kind="stable")
    return np.argsort(np.where(np.isnan(x), np.nan, x) if x.dtype.kind == "c" and x.ndim > 1 else x, kind="stable")


def rfftn(x, **options):
    assert not x.flags.c_contiguous or x.data.ptr % (2 * x.itemsize) == 0, "CUFFT_INVALID_VALUE"
    return np.fft.rfftn(x, **options)


def on_finite_matrices(routine):
    def call(a, *options):
        assert np.isfinite(np.tril(a)).all(), "CUSOLVER_STATUS_EXECUTION_FAILED"
        return routine(a, *options)

    return call


def solve_triangular(a, b, **options):
    return np.reshape([scipy.linalg.solve_triangular(a[i], b[i], **options) for i in np.ndindex(a.shape[:-2])], b.shape)


def like(module, **changes):
    return types.SimpleNamespace(**vars(module) | changes)


EIGEN = {name: on_finite_matrices(getattr(np.linalg, name)) for name in ("eig", "eigvals", "eigh", "eigvalsh")}
CUPY = like(
    np,
    argsort=argsort,
    sort=lambda x: np.take_along_axis(x, argsort(x), -1),
    fft=like(np.fft, rfftn=rfftn),
    linalg=like(np.linalg, **EIGEN),
)
LINALG = like(scipy.linalg, solve_triangular=solve_triangular)
CUPYX = types.SimpleNamespace(errstate=lambda linalg: contextlib.nullcontext(), scipy=scipy)
MODULES = {"cupy": CUPY, "cupyx": CUPYX, "cupyx.scipy.linalg": LINALG, "cupyx.scipy.special": scipy.special}


@pytest.fixture(params=["numpy", "cuda"] if ON_DEVICE else ["numpy"])
def agree(request):
    """Compares a function's results with the CPU's. `ops` must be among its library calls."""

    def standing_in(routine):
        return lambda inputs, outputs, **params: routine([x.view(Array) for x in inputs], outputs, **params)

    def agree(ops, f, *arrays):
        graph, find, asked = cinn.make_graph(f)(*arrays), registry.find, set()
        wanted = cinn.Compiler().compile(graph, "cpu")(*arrays)

        def finding(op, _, dtype):
            asked.add(op)
            return find(op, "cuda", dtype) if request.param == "cuda" else standing_in(find(op, "cuda", dtype))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(registry, "find", finding)
            patch.setattr(routine_loops, "_REPLACED", {CUMULATIVE, ROW_ORDER})  # Small arrays would need no library.
            patch.setattr(fourier, "steps", lambda call: None)
            for name in MODULES if request.param == "numpy" else ():
                patch.setitem(sys.modules, name, MODULES[name])
            results = cinn.Compiler().compile(graph, "cuda" if request.param == "cuda" else "cpu")(*arrays)
        assert set(ops.split()) <= asked
        for number, (got, want) in enumerate(zip(results, wanted, strict=True)):
            for part in (np.real, np.imag):
                np.testing.assert_allclose(part(got), part(want), 1e-6, 1e-11, err_msg=f"result {number}", strict=True)

    return agree


SPECIALS = np.array([1, np.nan, -0.0, -np.nan, 0, -np.inf, 1, np.nan, np.inf, -2, -np.nan, 0])


@pytest.mark.parametrize("shape", [(12,), (2, 6)])
def test_sorts_put_every_nan_last_and_keep_ties_in_order(agree, shape):
    def f(x, z):
        by_keys = np.lexsort((x[..., ::-1], x))
        return np.sort(x), np.argsort(x), by_keys, cinn.lax.top_k(x, 5), np.sort(z), np.argsort(z)

    z = np.stack([SPECIALS, np.roll(SPECIALS, 2)], -1).view(complex).reshape(shape)
    agree("sort argsort top_k", f, SPECIALS.reshape(shape), z)


def test_fourier_transforms_of_views_at_any_offset(agree):
    def f(x, z):
        real = np.fft.rfft(x[0]), np.fft.rfft(x[1]), np.fft.rfft2(x[1:]), np.fft.rfft2(x.T)
        return real, np.fft.irfft2(z), np.fft.irfft(z, 9), np.fft.ifft2(z), np.fft.fft(z[::-1], axis=0), z

    agree("fft", f, normal(5, 5, dtype=float), normal(4, 10, dtype=float).view(complex))


def test_a_failure_gives_nans_for_its_own_matrix_only(agree):
    def f(a, singular):
        spectra = cnp.linalg.eigvalsh(a), abs(cnp.linalg.eigh(a)[1]), abs(cnp.linalg.eigvals(a)).sum(-1)
        factors = cnp.linalg.svd(a, compute_uv=False), cnp.linalg.cholesky(singular - 1)
        return spectra, factors, np.linalg.det(singular), np.linalg.slogdet(singular)

    a = normal(3, 4, 4, dtype=float)
    a = a @ a.swapaxes(1, 2) + 9 * np.eye(4)
    singular = a * np.array([1, 0, 1])[:, None, None]
    a[1] = np.nan
    agree("eigh eig svd cholesky", f, a, singular)


def test_factors_and_triangular_systems(agree):
    def f(a, b):
        solved = cinn.scipy.linalg.solve_triangular(a, b), cinn.scipy.linalg.solve_triangular(a[0], b[0], lower=True)
        cofactors = cinn.grad(cnp.linalg.det)(a[0] * (np.arange(4) > 0))
        return solved, [abs(factor) for factor in np.linalg.qr(b)], cofactors

    agree("solve_triangular qr cofactors", f, normal(2, 4, 4, dtype=float), normal(2, 4, 3, dtype=float))


def test_special_functions(agree):
    def f(x):
        return scipy.special.j0(9 * x), scipy.special.zeta(x + 1, x), scipy.special.sici(x), scipy.special.expn(2, x)

    agree("special", f, np.abs(normal(9)))


@pytest.mark.parametrize(("function", "dtype"), [("erf", complex), ("hyp1f1", float)])
def test_a_special_function_that_cupy_lacks_is_named(function, dtype):
    cupy = pytest.importorskip("cupy")
    with pytest.raises(UnsupportedError, match=f"CuPy has no `scipy.special.{function}`"):
        special.special(cupy, np.zeros(1, dtype), function=function, dtypes=(dtype,))
