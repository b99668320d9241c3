"""After each fault comes the right result or a clear exception, and then the next call works."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cinn
from cinn.errors import CinnError

X = np.arange(6.0)


def in_a_process(case, target):
    """Runs a function of fault_cases.py, where a crash or a hang cannot take the other tests with it."""
    script = os.path.join(os.path.dirname(__file__), "fault_cases.py")
    environment = os.environ | {"CINN_TARGET": target, "CINN_NUM_THREADS": "2"}
    run = subprocess.run([sys.executable, script, case], capture_output=True, text=True, timeout=300, env=environment)
    assert (run.returncode, run.stdout) == (0, "done\n"), run.stderr


@pytest.mark.parametrize("case", ["fork", "pickling", "interrupts", "failed_allocation", "first_calls_in_threads"])
@pytest.mark.parametrize("host_target", ["cpu", "cuda-sim"])  # For "cuda", see lowering/cuda/executor_cases.py.
def test_the_process_survives(case, host_target):
    in_a_process(case, host_target)


def test_eight_threads_compile_and_call_the_same_and_different_functions(target):
    shared = cinn.jit(lambda x, k: (x * k - x.mean(1, keepdims=True)).sum(0))
    barrier = threading.Barrier(8)

    def work(k):
        own = cinn.jit(cinn.grad(lambda x: (x ** (2 + k % 2)).sum()))
        x = np.full((64, 512 if target == "cpu" else 4), float(k))
        barrier.wait()
        for _ in range(20 if target == "cpu" else 2):
            np.testing.assert_array_equal(shared(x, k), (x * k - k).sum(0))
            np.testing.assert_array_equal(own(x), (2 + k % 2) * x ** (1 + k % 2))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert shared.cache_info().misses == 1


TRANSFORMS = {
    "jit": cinn.jit,
    "grad": lambda f: cinn.grad(lambda x: f(x).sum()),
    "vmap": cinn.vmap,
    "scan": lambda f: lambda x: cinn.lax.scan(lambda c, _: (f(c), None), x, None, length=2)[0],
    "cond": lambda f: cinn.jit(lambda x: cinn.lax.cond(x[0] < 1, f, f, x)),
    "checkpoint": lambda f: cinn.jit(cinn.checkpoint(f)),
}


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_exception_in_mid_trace_comes_through_and_leaves_no_state(name, error):
    def fails(x):
        x = x + 1
        raise error

    with pytest.raises(error):
        TRANSFORMS[name](fails)(X)
    assert type(cinn.numpy.zeros(2)) is np.ndarray
    np.testing.assert_array_equal(cinn.jit(lambda x: x * 2)(X), X * 2)


def test_an_exception_caught_inside_a_trace_leaves_that_trace_sound():
    def fails(x):
        raise ZeroDivisionError

    def function(x):
        y = x + 1
        for transform in TRANSFORMS.values():
            try:
                y = transform(fails)(y)
            except ZeroDivisionError:
                y = y * 2
        return y

    np.testing.assert_array_equal(cinn.jit(function)(X), (X + 1) * 2 ** len(TRANSFORMS))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_escaped_tracer_is_an_error_wherever_it_is_used(name):
    def leaks(x):
        raise LookupError(x * 2)

    with pytest.raises(LookupError) as caught:
        TRANSFORMS[name](leaks)(X)
    (leaked,) = caught.value.args
    for use in (np.sin, np.asarray, lambda t: t + 1, cinn.jit(lambda t: t + 1), lambda t: cinn.jit(lambda x: x + t)(X)):
        with pytest.raises(CinnError, match="escaped"):
            use(leaked)


def test_an_index_out_of_range_raises_and_changes_no_argument(target):
    @cinn.jit
    def bump(x, i):
        x[i] += 1

    x = X.copy()
    for wrong in (6, -7, 2**62, -(2**63)):
        with pytest.raises(IndexError):
            bump(x, np.array([0, wrong]))
    bump(x, np.array([0, -1]))
    np.testing.assert_array_equal(x, [1, 1, 2, 3, 4, 6])


def test_a_million_calls_leave_memory_flat():
    function = cinn.jit(lambda x, k: (x * k, x.sum()), target="cpu")

    def resident_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    measure = resident_bytes if sys.platform == "linux" else lambda: sys.getallocatedblocks() * 16
    function(X, 0.5)
    before = measure()
    for k in range(1_000_000):
        function(X, k + 0.5)
    assert measure() - before < 4_000_000  # Any leak is 16 bytes or more for each call.


def test_arrays_of_more_than_two_to_the_31_elements():
    x = np.zeros(2**31 + 64, np.int8)  # Pages that are only read take no memory.
    x[-3] = 5

    def function(x, i):
        rows = x.reshape(-1, 64)
        return x.argmax(), x[i], x[::-1][2], rows.max(0)[-3], np.flip(rows, 1)[-1, 2], x + 1

    *found, plus_one = cinn.jit(function, target="cpu")(x, np.array(x.size - 3))
    assert found == [x.size - 3, 5, 5, 5, 5]
    assert plus_one[[0, 2**31 - 1, 2**31, -3, -1]].tolist() == [1, 1, 1, 6, 1]
