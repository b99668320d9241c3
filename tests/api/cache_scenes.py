"""A script for test_caches.py. Each scene runs in a child that was forked before anything was compiled."""

import json
import os
import resource
import signal
import sys
from functools import partial

import numpy as np

import cinn

X = np.arange(300 * 301, dtype=np.float32).reshape(300, 301) / 8192  # Long axes are sorted by a library.
Y = np.arange(311.0)


def first(x):
    return np.sort(np.sin(x), axis=0) * 3


def second(y):
    return np.sort(np.exp(-y)) - 4


def both(x):
    """Its three kernels are compiled together. `first` has two of them, and `mixed` one and another of its own."""
    return np.sort(first(x), axis=1) ** 2


def mixed(x):
    return np.sort(np.sin(x), axis=0) + 5


def compiled(target, function, *args):
    jitted = cinn.jit(function, target=target)
    if target == "cuda":
        return jitted.lower(*args).compile()._executable.kernels_compiled
    np.testing.assert_allclose(jitted(*args), function(*args), rtol=1e-5, atol=1e-5)
    return jitted.cache_info().kernels_compiled


def start(scene):
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        return child, reading
    os.write(writing, json.dumps(scene()).encode())
    os._exit(0)


def finish(child, reading):
    with open(reading) as pipe:
        text = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return json.loads(text) if status == 0 else f"exit {status}"


def run(scene):
    return finish(*start(scene))


def with_small_files(handler):
    """A write past the limit fails half done, and by default the signal that comes with it kills the process."""
    signal.signal(signal.SIGXFSZ, handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
    return compiled("cpu", both, X)


def reuse(target):
    calls = [(both, X), (both, X), (first, X), (mixed, X), (second, Y)]
    return [run(partial(compiled, target, *call)) for call in calls]


def crowd():
    children = [start(partial(compiled, "cpu", both, X)) for _ in range(8)]
    return [[finish(*child) for child in children], run(partial(compiled, "cpu", both, X))]


def interrupted(handler):
    outcome = run(partial(with_small_files, getattr(signal, handler)))
    left = sorted({os.path.splitext(name)[1] for name in os.listdir(os.environ["CINN_CACHE_DIR"])})
    return [outcome, left, *(run(partial(compiled, "cpu", both, X)) for _ in range(2))]


if __name__ == "__main__":
    home, outcomes = os.environ["CINN_CACHE_DIR"], {}
    for target in ("cpu", "cuda"):
        cinn.jit(both).lower(X, target=target)  # The children need not import anything.
    for request in sys.argv[1:]:
        name, *arguments = request.split()
        # The simulator takes seconds to build, so its scene shares a folder with the other tests.
        os.environ["CINN_CACHE_DIR"] = home if "cuda-sim" in arguments else os.path.join(os.getcwd(), request)
        outcomes[request] = globals()[name](*arguments)
    print(json.dumps(outcomes))
