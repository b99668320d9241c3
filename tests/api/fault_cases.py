"""Faults that need a process of their own: `python fault_cases.py NAME`. test_faults.py runs them."""

import multiprocessing
import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cinn

SIDE = 1024 if os.environ["CINN_TARGET"] == "cpu" else 256
LARGE = np.ones((SIDE, SIDE))  # enough for the pool of threads to be used


def row_sums(x):
    return (x * 2).sum(1)


@cinn.jit
def decorated(x):
    return (x * 2).sum(1)


def still_works():
    assert (decorated(LARGE) == 2 * SIDE).all()
    assert cinn.jit(lambda x: x.sum() + 1)(LARGE) == SIDE**2 + 1


def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return
    raise AssertionError(f"{function} did not raise {kind}")


def fork():
    """The fork comes while another thread is calling and compiling, and so may hold any lock."""
    decorated(LARGE)
    stop = threading.Event()

    def busy():
        size = 1
        while not stop.is_set():
            size += 1
            decorated(LARGE)
            decorated(LARGE[:2, :size])

    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(busy)
        try:
            for _ in range(4):
                stop.wait(0.05)
                child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
                child.start()
                child.join(60)
                assert child.exitcode == 0, child.exitcode
        finally:
            stop.set()
        work.result()
    still_works()


def in_child():
    still_works()
    assert (decorated(LARGE[:3]) == 2 * SIDE).all()


def pickling():
    functions = [decorated, cinn.jit(row_sums)]
    for function in functions:
        function(LARGE)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for function in functions:
            assert (pool.apply(function, (LARGE[:2],)) == 2 * SIDE).all()


def interrupted(seconds, function, *arguments):
    def press():
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()

    # Python drops an exception that is raised in a finaliser, and a user would then press the keys again.
    sys.unraisablehook = lambda dropped: press() if dropped.exc_type is KeyboardInterrupt else None
    raises(KeyboardInterrupt, lambda: (press(), function(*arguments)))  # The signal may come before `press` returns.


def interrupts():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    still_works()

    def spin(x):
        return cinn.lax.while_loop(lambda x: x.sum() > 0, lambda x: np.abs(np.cos(x)) + 1, x)

    for x in (np.ones(2), LARGE):
        endless = cinn.jit(spin)
        endless(-x)
        interrupted(0.1, endless, x)
        assert (endless(-x) == -1).all()

    def compile_forever(x):
        for size in range(1, len(x)):
            decorated(x[:5, :size])
        raise AssertionError

    for seconds in (0.01, 0.03, 0.05, 0.07, 0.11):
        interrupted(seconds, compile_forever, LARGE)
        still_works()


def failed_allocation():
    still_works()
    resource.setrlimit(resource.RLIMIT_AS, (2**36, resource.getrlimit(resource.RLIMIT_AS)[1]))
    x = np.ones(2**18)
    raises(MemoryError, cinn.jit(lambda x: x[:, None] * x), x)
    raises(MemoryError, cinn.jit(lambda x: np.sort(x[:, None] * x).sum()), x)
    beyond_addresses = cinn.jit(lambda x: x[:, None, None, None] * x[:, None, None] * x[:, None] * x)
    raises((MemoryError, ValueError, cinn.errors.UnsupportedError), beyond_addresses, x)
    still_works()


def first_calls_in_threads():
    """Nothing has been imported or compiled yet."""
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda k: cinn.jit(cinn.grad(lambda x: (x * x * k).sum()))(LARGE), range(8))
        assert all((result == 2 * k).all() for k, result in enumerate(results))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
