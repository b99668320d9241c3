"""How many kernels a program takes and how many bytes they move. None of this runs a kernel."""

import numpy as np
import optree
import pytest

import cinn
from bench.programs import more_workloads, workloads
from bench.programs.workloads import row_softmax, standardize
from cinn.lowering.ir.nodes import Accumulate, Reduction

both_targets = pytest.mark.parametrize("device", ["cpu", "cuda"])


def lowered(function, *shapes, device="cpu"):
    return cinn.jit(function).lower(*(np.zeros(shape, np.float32) for shape in shapes), target=device)


def traffic(workload, device):
    """The bytes moved, over those of the inputs and outputs."""
    function, args = workload(cinn, 1)
    graph = cinn.make_graph(function)(*args)
    least = sum(x.size * x.dtype.itemsize for x in optree.tree_leaves((graph.inputs, graph.outputs)))
    return cinn.jit(function).lower(*args, target=device).bytes_moved / least


@both_targets
def test_a_dense_layer_is_a_product_and_one_kernel(device):
    program = lowered(lambda x, w, b: cinn.nn.relu(x @ w + b), (1000, 784), (784, 100), (100,), device=device)
    assert len(program.instructions) == 2


@both_targets
@pytest.mark.parametrize(
    "function",
    [
        cinn.nn.softmax,
        cinn.nn.log_softmax,
        cinn.nn.layer_norm,
        cinn.nn.rms_norm,
        lambda x: row_softmax(np, x),
        lambda x: standardize(np, x.reshape(64, 32, -1), -1).reshape(x.shape),
        lambda x: (x - x.mean(1, keepdims=True), x.mean(1), x.std(1)),
        lambda x: (np.sin(x), np.cos(x), x.max(1)),
        lambda x: np.pad(np.exp(x.T[::2]), 1).reshape(-1),
        lambda x: np.concatenate([x[:, 512:] * 2, -x[:, :512]], axis=1) + x,
        cinn.grad(lambda x: (cinn.nn.softmax(x) ** 2).sum()),
    ],
)
def test_one_kernel_is_enough(function, device):
    assert len(lowered(function, (1024, 1024), device=device).instructions) == 1


@pytest.mark.parametrize(
    "workload",
    [
        workloads.clip_chain, workloads.gelu_grad, workloads.softmax, workloads.layer_norm_grad, workloads.adam,
        workloads.cross_entropy_grad, workloads.group_norm_silu, workloads.stack_double_grad,
        more_workloads.batch_norm_grad, more_workloads.rotary, more_workloads.swiglu_grad, more_workloads.huber_loss,
        more_workloads.kernel_density, more_workloads.transpose_add,
    ],
)  # fmt: skip
def test_inputs_and_outputs_cross_memory_once(workload):
    assert 0.99 <= traffic(workload, "cpu") <= 1.02


@both_targets
def test_row_and_column_reductions_share_a_pass(device):
    first = lowered(lambda x: (x.sum(0), x.max(1), (x * x).sum()), (16384, 512), device=device).kernels[0]
    assert sum(isinstance(store, Accumulate) for store in first.stores) == 2
    assert sum(isinstance(scalar, Reduction) for scalar in first.scalars) == 2


@both_targets
def test_a_full_reduction_is_split_and_its_epilogue_joins_the_second_kernel(device):
    partial, final = lowered(lambda x: np.sqrt((x * x).mean()), (1 << 22,), device=device).kernels
    assert partial.row_count > 1
    assert "sqrt" in final.name


@both_targets
def test_a_matrix_that_only_meets_a_vector_is_not_stored(device):
    program = lowered(lambda a, v: np.exp(-((a[:, None] - a) ** 2)) @ v, (4096,), (4096,), device=device)
    assert program.bytes_moved <= 4 * 4096 * 4


@both_targets
def test_slices_and_transposes_reach_the_product_as_strides(device):
    program = lowered(lambda a, b: a[10:, 8:72].T @ b[::2], (210, 100), (400, 50), device=device)
    assert not program.kernels


@both_targets
def test_costly_work_is_not_repeated_for_each_reader(device):
    program = lowered(lambda x, y: np.tanh(np.sin(y) ** 1.5) * x, (8192, 4096), (4096,), device=device)
    assert len(program.instructions) == 2
    assert "is stored: computing it again" in program.as_text()


@both_targets
def test_a_chain_of_diamonds_grows_linearly(device):
    def diamonds(x):
        for _ in [None] * 60:
            x = np.maximum(x, 1 - x) - np.abs(x - 3)
        return x

    (kernel,) = lowered(diamonds, (100,), device=device).kernels
    assert len(kernel.scalars) <= 5 * 60 + 3


@both_targets
def test_recomputing_a_stencil_is_bounded(device):
    def smooth(x):
        for _ in range(40):
            x = (x[:-2] + x[1:-1] + x[2:]) * 0.25
        return x

    program = lowered(smooth, (1 << 20,), device=device)
    assert len(program.instructions) < 40
    assert sum(len(step.kernel.scalars) for step in program.instructions) < 40 * 40


@both_targets
def test_a_thousand_inputs_are_spread_over_kernels_that_fit(device):
    program = lowered(lambda *xs: sum(xs[1:], xs[0]), *[(64,)] * 1000, device=device)
    assert max(len(kernel.params) for kernel in program.kernels) <= 260
    assert len(program.kernels) <= 3


@both_targets
def test_a_python_loop_compiles_one_steps_kernels(device):
    def conduct(steps):
        def f(u):
            for step in range(steps):
                u[1:-1] += 0.1 * (u[2:] + u[:-2] - 2 * u[1:-1])
                u[0] = np.sin(step + 0.5)

        return f

    few, many = (len(lowered(conduct(steps), (512, 256), device=device).kernels) for steps in (20, 200))
    assert many <= few + 1 <= 8


@both_targets
def test_assigning_to_a_slice_stores_only_the_slice(device):
    def f(x):
        y = np.exp(x)
        for row in range(20):
            y[row] = y[row + 100] * 2
        return y

    assert lowered(f, (1024, 1024), device=device).bytes_moved == 4 * 1024 * (2 * 1024 + 2 * 20)
