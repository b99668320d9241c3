"""Library calls through the host code: stacks of linear systems, and products in strips."""

import ctypes
import functools
import sys
import types

import cupy
import cupy_backends.cuda.libs
import numpy as np
import pytest
import scipy.linalg

import cinn
from cinn.lowering.cuda.schedule import strips
from cinn.prim.routines.linalg import SOLVE_TRIANGULAR
from tests.lowering.cuda.harness import assert_same, normal
from tests.lowering.cuda.on_device import (
    DOUBLE,
    upload,
)
from tests.lowering.cuda.on_device import calls as calls


def memory(address, dtype, *shape):
    """An array on the double's device, stored by columns."""
    nbytes = np.dtype(dtype).itemsize * int(np.prod(shape))
    assert DOUBLE.on_device(address, nbytes)
    return np.ndarray(shape, dtype, (ctypes.c_char * nbytes).from_address(address), order="F")


def later(work, *arguments):
    DOUBLE.submit(cupy.cuda.get_current_stream().ptr, functools.partial(work, *arguments))


def factoring(dtype):
    """cuBLAS's and cuSOLVER's routines, as their manuals define them, with the arguments of CuPy's bindings."""
    lapack = scipy.linalg.get_lapack_funcs("getrf", dtype=dtype)

    def factor(rows, columns, a, pivots, status):
        a = memory(a, dtype, rows, columns)
        a[...], order, memory(status, np.int32, 1)[0] = lapack(a)
        memory(pivots, np.int32, len(order))[...] = order + 1

    def factor_all(size, listed, pivots, statuses, count):
        for n, a in enumerate(memory(listed, np.int64, count).tolist()):
            factor(size, size, a, pivots + 4 * size * n, statuses + 4 * n)

    def batched(handle, size, listed, lead, pivots, statuses, count):
        assert (handle, lead) == ("cublas", size)
        later(factor_all, size, listed, pivots, statuses, count)

    def single(handle, rows, columns, a, lead, workspace, pivots, status):
        assert (handle, lead) == ("cusolver", rows) and DOUBLE.on_device(workspace, 1000 * np.dtype(dtype).itemsize)
        later(factor, rows, columns, a, pivots, status)

    routines = {"getrfBatched": batched, "getrf": single, "getrf_bufferSize": lambda handle, m, n, a, lead: 1000}
    return types.SimpleNamespace(**{lapack.typecode + name: routine for name, routine in routines.items()})


def solve_triangular(a, b, lower, unit_diagonal, check_finite):
    """CuPy's takes a whole stack, and waits only to check that it is finite."""

    def work(*places):
        (a, b, x), solve = map(on_host, places), SOLVE_TRIANGULAR.evaluate
        with np.errstate(all="ignore"):
            x[...] = solve(a, b, lower, unit_diagonal)

    def on_host(place):
        address, shape, strides = place
        return np.lib.stride_tricks.as_strided(memory(address, b.dtype, 1), shape, strides)

    assert not check_finite
    x = cupy.empty(b.shape, b.dtype)
    later(work, *((each.data.ptr, each.shape, each.strides) for each in (a, b, x)))
    return x


@pytest.fixture(params=["float32", "complex128"])
def dtype(request, monkeypatch):
    """One for which the double has the routines."""
    if DOUBLE:
        for name in ("cublas", "cusolver"):
            monkeypatch.setitem(vars(cupy_backends.cuda.libs), name, factoring(request.param))
            monkeypatch.setattr(cupy.cuda.device, f"get_{name}_handle", lambda name=name: name)
        monkeypatch.setitem(sys.modules, "cupyx.scipy.linalg", types.SimpleNamespace(solve_triangular=solve_triangular))
    return np.dtype(request.param)


@pytest.mark.parametrize(("size", "largest_batched"), [(5, 256), (40, 256), (40, 0)])
def test_a_stack_of_systems_is_solved_without_a_wait(calls, monkeypatch, dtype, size, largest_batched):
    monkeypatch.setattr("cinn.lowering.library.factoring._LARGEST_BATCHED", largest_batched)
    a = (normal(2, 3, size, size) + 20 * np.eye(size)[::-1]) * (1 + 1j if dtype.kind == "c" else 1)
    a, b = a.astype(dtype), normal(2, 3, size, 4).astype(dtype)
    a[1, 1] = 0
    on_device = upload(a, b)
    result = cinn.jit(cinn.numpy.linalg.solve)(*on_device)
    assert not calls["waits"] and not calls["downloads"]
    solved = np.isfinite(result.get()).all((2, 3))
    assert solved.tolist() == [[True, True, True], [True, False, True]]
    np.testing.assert_allclose(result.get()[solved], np.linalg.solve(a[solved], b[solved]), atol=1e-5, strict=True)
    assert_same(on_device[0].get(), a)


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_factors_of_a_matrix_that_is_not_square(dtype, shape):
    a = normal(*shape).astype(dtype)
    for got, wanted in zip(cinn.jit(cinn.scipy.linalg.lu)(*upload(a)), scipy.linalg.lu(a), strict=True):
        np.testing.assert_allclose(got.get(), wanted, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 4, 64, 16), (256, 16)])
def test_strips_run_on_streams_and_as_a_graph(calls, monkeypatch, shape):
    monkeypatch.setattr(strips, "WINDOW_BYTES", 128 << 10)
    f = cinn.grad(lambda q, k, v: ((cinn.nn.softmax(q @ k.swapaxes(-1, -2) / 4) @ v) ** 2).sum(), (0, 1, 2))
    arrays = [normal(*shape, seed=seed) for seed in range(3)]
    run, on_device = cinn.jit(f), upload(*arrays)
    for _ in range(3):
        for got, wanted in zip(run(*on_device), cinn.jit(f, target="cpu")(*arrays), strict=True):
            assert_same(got.get(), wanted, 1e-5)
    assert calls["cuGraphLaunch"] == 2 and calls["cuLaunchKernel"] > 8
