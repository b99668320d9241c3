"""The public functions on CuPy's arrays. test_cupy.py runs these in a process of their own."""

import queue

import cupy
import ml_dtypes
import numpy as np
import pytest
import scipy.signal

import cinn
from tests.tracer.agreement import assert_same, grid

TABLE = grid(3)


def fetched(tree):
    assert all(isinstance(leaf, cupy.ndarray) for leaf in cinn.tree.leaves(tree))
    return cinn.device_put(cinn.block_until_ready(tree), "cpu")


def test_results_are_where_the_arguments_were():
    f = cinn.jit(lambda x, rate: (x * rate + TABLE, x.sum()))
    on_device = cinn.device_put(grid(3), "cuda")
    for rate in (2.0, 3.0):
        assert_same(fetched(f(on_device, rate)), (grid(3) * rate + TABLE, grid(3).sum()))
        assert type(f(grid(3), rate)[0]) is np.ndarray
    assert f.cache_info().misses == 2 and "__global__" in f.lower(on_device, 1.0).source


def test_a_cupy_program_is_written_back():
    def step(u):
        assert isinstance(u, cupy.ndarray)
        flux = cupy.zeros(len(u))
        flux[1:] = u[1:] - u[:-1]
        u += flux

    u = cupy.asarray(np.array([1.0, 2.0, 4.0]))
    cinn.jit(step)(u)
    assert u.get().tolist() == [1, 3, 6]


def test_a_write_to_memory_that_two_imported_arrays_share_is_refused():
    def step(u, v):
        u += 1
        return v * 2

    u = cupy.asarray(np.arange(4.0))
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(u.data.ptr, u.nbytes, u, 0), 0)  # as DLPack's arrays have
    with pytest.raises(cinn.errors.UnsupportedError, match="overlaps"):
        cinn.jit(step, strict=True)(cupy.ndarray(4, float, memory), cupy.ndarray(4, float, memory))


def test_a_donated_bfloat16_array_holds_the_result():
    x = cupy.asarray(np.ones(2**14, ml_dtypes.bfloat16))
    result = cinn.jit(lambda x: x + x, donate_argnums=0)(x)
    assert result.data.ptr == x.data.ptr and (fetched(result) == 2).all()


def test_plain_grad_and_the_library_work_on_the_device():
    x = cupy.asarray(np.array([-1.0, 2.0]))
    assert fetched(cinn.grad(lambda x: (x**2).sum() if x.max() > 0 else x.sum())(x)).tolist() == [-2, 4]
    assert fetched(cinn.nn.relu(x)).tolist() == [0, 2]


def test_one_trace_serves_every_size_on_the_device():
    def f(x, w):
        y = np.tanh(x @ w)
        return y - y.mean(axis=0), y[1:] * len(x)

    compiled, w = cinn.jit(f, dynamic_axes={"x": {0: "batch"}}), np.linspace(-1, 1, 600).reshape(30, 20)
    for n in (40, 41, 1, 40, 300, 41, 40):  # A size that comes again is replayed as a graph.
        x = np.random.default_rng(n).standard_normal((n, 30))
        for got, want in zip(fetched(compiled(*cinn.device_put((x, w), "cuda"))), f(x, w), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9, strict=True)
    assert compiled.cache_info().misses == 1


def test_a_call_out_gets_each_array_where_python_would_have_it():
    seen = queue.SimpleQueue()

    def f(on_device, on_host):
        seen.put((on_device * 2, on_host * 2))
        smooth = scipy.signal.medfilt(on_host + 1, 3)
        return on_device + smooth if on_device.sum() > 0 else on_device - smooth

    compiled, host = cinn.jit(f), np.array([1.0, 5.0, 2.0])
    for sign in (1, -1, 1):
        result = compiled(cupy.asarray(sign * host), host)
        first, second = seen.get()
        assert (type(result), type(first), type(second)) == (cupy.ndarray, cupy.ndarray, np.ndarray)
        np.testing.assert_array_equal([first.get(), second], [2 * sign * host, 2 * host])
        np.testing.assert_array_equal(result.get(), sign * (host + scipy.signal.medfilt(host + 1, 3)))
    assert seen.empty() and compiled.cache_info().misses == 1
