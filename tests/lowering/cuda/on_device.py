"""What the `*_cases.py` files share. They run on a GPU, or on the driver's test double."""

import collections
import sys

import cupy
import pytest

from cinn.lowering.cuda import backend
from cinn.lowering.cuda.runtime import device
from cinn.prim.ops.elementwise import tanh
from cinn.prim.ops.layout import concatenate, reshape, transpose
from cinn.prim.ops.reductions import matmul
from tests.lowering.cuda.harness import assert_same, expected, normal, program_of, total

DOUBLE = sys.modules.get("driver_double")
needs_double = pytest.mark.skipif(not DOUBLE, reason="it looks inside the driver")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Counts the calls to the driver, and on the double also CuPy's uploads, downloads, copies and waits."""
    counts, driver = collections.Counter(), device.driver()

    def counted(name, function):
        return lambda *arguments: (counts.update([name]), function(*arguments))[1]

    for name in dir(driver):
        if name.startswith(
            (
                "cuLaunchKernel",
                "cuGraph",
                "cuStreamWait",
                "cuEventElapsed",
                "cuModule",
                "cuStreamBeginCapture",
                "cuMemcpy",
            )
        ):
            monkeypatch.setattr(driver, name, counted(name, getattr(driver, name)))
    if DOUBLE:
        monkeypatch.setattr(DOUBLE, "counts", counts)
    yield counts
    if DOUBLE:
        failures, DOUBLE.failures[:] = DOUBLE.failures[:], []
        assert not failures, "\n".join(failures)


def compiled(function, *arrays, arch=None):
    return backend.target("cuda", arch).compile(program_of(function, *arrays))


def upload(*arrays):
    return [cupy.asarray(array) for array in arrays]


def assert_computes(results, function, *arrays, tolerance=1e-5):
    for got, wanted in zip(results, expected(function, *arrays), strict=True):
        assert_same(got.get(), wanted, tolerance)


def branches(x, y):
    """Independent chains of kernels and products that meet again, and whose buffers share the workspace."""
    multiplied, reduced = x, reshape(concatenate([y, x * y], 0), (8, 144))
    for _ in range(3):
        multiplied = tanh(matmul(multiplied - total(multiplied, 0) / 24, transpose(y, (1, 0))) / 5)
        reduced = reshape(tanh(reduced - total(reduced, 0) / 8) * 2, (72, 16))
        reduced = reshape(reduced - total(reduced, 1) / 16, (8, 144))
    return [total(multiplied * multiplied, 0, 1) * reduced, total(x * x, 0), transpose(y * 2, (1, 0))]


def square(seed):
    return normal(24, 24, seed=seed), normal(24, 24, seed=seed + 1000)


def captured(call):
    """The results of a call, and the executable graph of what it queues on the current stream."""
    cuda, stream = device.driver(), cupy.cuda.get_current_stream().ptr
    device.checked(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        results = call()
    finally:
        graph = device.checked(cuda.cuStreamEndCapture(stream))
    return results, device.checked(cuda.cuGraphInstantiate(graph, 0))
