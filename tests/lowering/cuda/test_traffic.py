"""What can be known of speed without a GPU: spills, the width of loads, bytes moved and coalescing."""

import numpy as np
import pytest

import cinn
from bench.programs import workloads as bench_workloads
from cinn.lowering.cuda import backend
from cinn.lowering.cuda.codegen import codegen
from cinn.lowering.cuda.simulator import simulator
from cinn.lowering.ir.traffic import bytes_moved
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import maximum, minimum, sqrt, tanh
from cinn.prim.ops.layout import concatenate, reshape, transpose
from cinn.prim.ops.reductions import reduce
from cinn.prim.transforms.autodiff import vjp
from tests.lowering.cuda.harness import assert_same, check, graph_of, normal, program_of, report, sass, total
from tests.lowering.cuda.test_schedules import softmax


def grad(function, count):
    """The gradient of the sum of `function`'s result, with respect to its first `count` arguments."""

    def gradient(*inputs):
        graph = graph_of(lambda *xs: reduce("add", y := function(*xs), range(y.ndim)), *inputs)
        (loss,), pull = vjp(graph, inputs, [number < count for number in range(len(inputs))])
        return pull([full_like(loss, 1)])[:count]

    return gradient


def clip(x, low, high):
    return minimum(maximum(x, low), high)


def clip_chain(rows):
    def f(x, gain, bias):
        y = clip(x * gain + bias, -1, 1)
        return y * y * (3 - 2 * y)

    return f, [(rows, 1024), (1024,), (rows, 1)]


def gelu_grad(rows):
    return grad(lambda x, dy: dy * 0.5 * x * (1 + tanh(0.7978846 * (x + 0.044715 * x * x * x))), 1), [(rows, 1024)] * 2


def row_softmax(rows):
    return softmax, [(rows, 1024)]


def layer_norm_grad(rows):
    def weighted(x, gamma, beta, dy):
        centered = x - total(x, 1) / 1024
        return dy * (centered / sqrt(total(centered * centered, 1) / 1024 + 1e-5) * gamma + beta)

    return grad(weighted, 3), [(rows, 1024), (1024,), (1024,), (rows, 1024)]


def stack_double_grad(rows):
    def energy(a, b):
        y = tanh(clip(concatenate([reshape(x, (rows // 4, 1, 1024)) for x in (a, b, a * b)], 1), -2, 2))
        return y * y

    def penalty(a, b):
        da, db = grad(energy, 2)(a, b)
        return da * da + db * db

    return grad(penalty, 2), [(rows // 4, 1024)] * 2


def adam(rows):
    def update(p, g, m, v):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v * v + 0.001 * g * g
        return p - 1e-3 * m / (sqrt(v) + 1e-8), m, v

    shapes = [(rows // 16, 256), (256,), (rows // 64, 256), (64,)] * 12
    return lambda *xs: [y for n in range(0, len(xs), 4) for y in update(*xs[n : n + 4])], [
        shape for shape in shapes for _ in range(4)
    ]


WORKLOADS = [clip_chain, gelu_grad, row_softmax, layer_norm_grad, stack_double_grad, adam]


def least_bytes(program):
    read = {buffer for step in program.instructions for buffer in step.reads}
    return sum(buffer.nbytes for buffer in (*read.intersection(program.inputs), *program.outputs))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_at_a_gpus_scale_nothing_spills_and_memory_is_read_once_by_128_bits(workload, arch):
    function, shapes = workload(4096 * 32)
    program = program_of(function, *(np.broadcast_to(np.float32(0), shape) for shape in shapes))
    assert bytes_moved(program) <= 1.1 * least_bytes(program)
    cubin = report(program, arch)
    assert cubin.spilled_bytes == 0
    accesses = [name for name in sass(cubin) if name.startswith(("LDG", "STG", "LD.", "ST."))]
    narrow = [name for name in accesses if ".128" not in name]
    assert len(accesses) > len(narrow)
    assert len(narrow) == (4 if workload is clip_chain else 0)  # Its bias has one number for each row.


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_simulator_confirms_the_bytes_moved_and_that_accesses_coalesce(workload):
    function, shapes = workload(128)
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    with simulator.counting() as counts:
        program = check("cuda-sim", function, *arrays, tolerance=1e-5)
    assert sum(c.distinct_bytes_read + c.distinct_bytes_written for c in counts) == bytes_moved(program)
    for launch in counts:
        assert launch.bytes_written == launch.distinct_bytes_written == 32 * launch.sectors_written
        assert 32 * launch.sectors_read <= launch.bytes_read


def test_softmax_reads_its_input_once():
    x = normal(64, 1024)
    with simulator.counting() as counts:
        check("cuda-sim", softmax, x, tolerance=1e-6)
    assert [launch.bytes_read for launch in counts] == [x.nbytes]


@pytest.mark.parametrize(
    "function", [lambda x: transpose(x, (1, 0)), lambda x: total(x, 0)], ids=["transpose", "columns"]
)
def test_no_sector_is_wasted_across_the_rows(function):
    x = normal(256, 512)
    with simulator.counting() as counts:
        backend.target("cuda-sim").compile(program_of(function, x))(x)
    assert 32 * counts[0].sectors_read == counts[0].bytes_read == x.nbytes
    assert 32 * counts[0].sectors_written == counts[0].bytes_written


def test_row_reductions_shuffle_and_nothing_is_contracted():
    x = normal(512, 1024)
    instructions = sass(report(program_of(lambda x: total(x * x + x, 1), x)))
    assert any(name.startswith("SHFL") for name in instructions)
    assert not any(name.startswith("FFMA") or ".FTZ" in name for name in instructions)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("columns", [10, 250, 3072, 8191, 16384])
def test_no_row_length_spills(columns, dtype):
    x = np.broadcast_to(dtype(0), (8192, columns))
    assert report(program_of(lambda x, y: grad(lambda x, y: softmax(x) * y, 1)(x, y), x, x)).spilled_bytes == 0


def shaped(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


@pytest.mark.parametrize("columns", [256, 768, 1000, 1536, 2048])
def test_the_blocks_of_a_persistent_grid_fit_in_whole_waves(columns):
    function, _ = bench_workloads.layer_norm_grad(cinn, 1)
    rows, vector = shaped(131072, columns), shaped(columns)
    program = cinn.jit(function).lower(rows, vector, vector, rows, target="cuda").program
    cubin, grid = report(program), codegen.geometry(program.kernels[0])
    resident = 65536 // (-(-cubin.registers // 8) * 8 * grid.threads) * 132
    assert cubin.spilled_bytes == 0 and (resident >= grid.blocks or grid.blocks % resident == 0)


def test_bfloat16_is_rounded_without_the_slow_conversion():
    function, _ = bench_workloads.gelu_grad(cinn, 1)
    x = shaped(4096, 1024, dtype=cinn.numpy.bfloat16)
    names = {name.split(".")[0] for name in sass(report(cinn.jit(function).lower(x, x, target="cuda").program))}
    assert "F2FP" in names and "F2F" not in names


def test_a_bound_that_is_a_constant_is_one_instruction():
    names = sass(report(program_of(lambda x: maximum(clip(x, -2, 2) * x, 0), shaped(256))))
    assert sum(name.startswith("FMNMX") for name in names) == 12
    assert not any(name.startswith(("FSETP", "FSEL")) for name in names)


def test_a_bound_keeps_numpys_nans_and_zeros(cuda_target):
    def bounded(x):
        return [f(*pair) for f in (maximum, minimum) for c in (0.0, -0.0, 1.5, np.nan) for pair in ((x, c), (c, x))]

    def with_arrays(x, *bounds):
        return [f(*pair) for f in (maximum, minimum) for c in bounds for pair in ((x, c), (c, x))]

    x = np.array([0.0, -0.0, np.nan, -np.inf, np.inf, 1.5, 1e-45, -2], np.float32)
    bounds = [np.full_like(x, c) for c in (0.0, -0.0, 1.5, np.nan)]
    run = backend.target(cuda_target).compile
    for got, wanted in zip(run(program_of(bounded, x))(x), run(program_of(with_arrays, x, *bounds))(x, *bounds)):
        assert_same(got, wanted)


def test_a_gradient_over_a_vocabulary_is_one_kernel():
    function, (x, t) = bench_workloads.cross_entropy_grad(cinn, 1)
    lowered = cinn.jit(function).lower(shaped(4096, 50257), shaped(4096, 50257), target="cuda")
    assert len(lowered.instructions) == 1 and report(lowered.program).spilled_bytes == 0
    x, t = np.tile(x[:2], (128, 1))[:, :20001], np.tile(t[:2], (128, 1))[:, :20001]
    assert len(cinn.jit(function).lower(x, t, target="cuda").instructions) == 1
    assert_same(cinn.jit(function, target="cuda-sim")(x, t), cinn.jit(function, target="cpu")(x, t), 1e-5)
