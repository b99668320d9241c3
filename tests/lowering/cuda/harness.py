"""Lowers functions on Values for CUDA, and compares what they compute with the NumPy evaluator."""

import re
import subprocess
import tempfile

import numpy as np

from cinn.lowering.cuda import backend
from cinn.lowering.cuda.codegen import codegen
from cinn.lowering.cuda.compile import nvrtc
from cinn.lowering.cuda.runtime import device
from cinn.lowering.pipeline import lower
from cinn.prim.base import dtypes
from cinn.prim.base.errors import TargetError
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import build
from cinn.prim.core.ir import ArrayType
from cinn.prim.ops.reductions import reduce


def has_gpu():
    try:
        return bool(device.current())
    except TargetError:
        return False


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def graph_of(function, *arrays):
    def listed(*inputs):
        outputs = function(*inputs)
        return list(outputs) if isinstance(outputs, list | tuple) else [outputs]

    return build(listed, [ArrayType(array.shape, array.dtype) for array in arrays])


def program_of(function, *arrays, budget=backend.BUDGET):
    return lower(graph_of(function, *arrays), budget)


def expected(function, *arrays):
    with np.errstate(all="ignore"):
        return evaluate(graph_of(function, *arrays), *arrays)


def assert_same(got, wanted, tolerance=0, what=""):
    """Without a tolerance, even the signs of zeros must agree. With one, it is relative to the largest element."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), what
    if got.dtype not in dtypes.FLOAT:
        return np.testing.assert_array_equal(got, wanted, what)
    with np.errstate(invalid="ignore"):
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    np.testing.assert_allclose(
        got, wanted, 0, tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0), True, what
    )
    if not tolerance:
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]), what)


def check(target, function, *arrays, tolerance=0, budget=backend.BUDGET):
    """Gives the program."""
    program = program_of(function, *arrays, budget=budget)
    results, reference = backend.target(target).compile(program)(*arrays), expected(function, *arrays)
    if tolerance:  # NumPy adds up a column one element at a time, which in float32 is less accurate than the kernels.
        precise = expected(function, *(x.astype(float) if x.dtype == np.float32 else x for x in arrays))
        reference = [x.astype(y.dtype) for x, y in zip(precise, reference)]
    for number, (got, wanted) in enumerate(zip(results, reference, strict=True)):
        assert_same(got, wanted, tolerance, f"output {number}")
    return program


def schedules(program):
    return [codegen.geometry(kernel).schedule for kernel in program.kernels]


def source_of(program):
    return backend.target("cuda").source(program)


def report(program, arch="sm_90"):
    return nvrtc.compile_cubin(source_of(program), arch, report=True)


def sass(cubin):
    """The names of the machine instructions."""
    from cuda.pathfinder import find_nvidia_binary_utility

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin.image)
        file.flush()
        program = find_nvidia_binary_utility("nvdisasm") or "nvdisasm"  # A toolkit's may be only on the path.
        listing = subprocess.check_output([program, "-c", file.name], text=True)
    return re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]+)", listing)


def total(x, *axes):
    return reduce("add", x, axes, keepdims=True)
