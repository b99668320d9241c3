import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import cinn
from cinn.lowering.cpu import backend, executable
from cinn.lowering.cpu.llvm.host import HOST, pretend
from cinn.lowering.cpu.schedule.strips import Strips
from cinn.lowering.pipeline import lower


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """Makes arrays of 64 KB worth cutting into strips, on any machine."""
    monkeypatch.setenv("CINN_NUM_THREADS", "2")
    with pretend(replace(HOST, l2_bytes=256 << 10)):
        yield


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def compiled(function, *arrays):
    """The function with strips, having checked that it gives the same bits as without them."""
    program = lower(cinn.make_graph(function)(*arrays), backend.BUDGET)
    run = executable.CpuExecutable(program)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "in_strips", lambda steps, threads: steps)
        plain = executable.CpuExecutable(program)
    for scale in (1, 0.5):  # Scratch that is left from the first call must not leak into the second.
        scaled = [(scale * array).astype(array.dtype) for array in arrays]
        assert [x.tobytes() for x in run(*scaled)] == [x.tobytes() for x in plain(*scaled)]
    return run


def strips_of(run):
    return [work for work in run.work if isinstance(work, Strips)]


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def test_a_products_prologue_and_epilogue_leave_nothing_in_the_workspace():
    def layer(x, w, b):
        return np.maximum(np.tanh(x) @ w + b, 0)

    arrays = normal((4000, 70), (70, 50), (50,))
    run = compiled(layer, *arrays)
    assert run.work == strips_of(run) and len(run.work) == 1 and len(run.work[0].origins) == 2
    np.testing.assert_allclose(run(*arrays)[0], layer(*arrays), atol=1e-4)


@pytest.mark.parametrize("length", [256, 203])
def test_attention_stores_no_score_matrix(length):
    def attention(q, k, v):
        return softmax(q @ k.swapaxes(1, 2) / 4) @ v

    arrays = normal(*[(6, length, 16)] * 3)
    run = compiled(attention, *arrays)
    assert len(run.work) == 1 and run.arena_bytes < 6 * length * length * 4 / 2
    np.testing.assert_allclose(run(*arrays)[0], attention(*arrays), atol=1e-5)


def test_stencil_steps_recompute_a_halo():
    def diffuse(u):
        for _ in range(6):
            u = np.tanh(u[1:-1, 1:-1] + u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        return u

    (u,) = normal((3000, 150))
    run = compiled(diffuse, u)
    firsts, lasts = strips_of(run)[0].ranges[0]
    assert firsts[1] < lasts[0] and run.arena_bytes < u.nbytes / 2
    np.testing.assert_allclose(run(u)[0], diffuse(u), atol=2e-3)


def test_weight_gradients_are_summed_strip_by_strip():
    def loss(w1, b, w2, x):
        return np.sum(np.tanh(np.tanh(x @ w1 + b) @ w2) ** 2)

    arrays = normal((24, 16), (16,), (16, 16), (8192, 24))
    run = compiled(cinn.grad(loss, argnums=(0, 1, 2)), *arrays)
    assert max(len(strips.steps) for strips in strips_of(run)) >= 7


def test_a_value_that_is_also_a_result_is_written_once_in_full():
    def both(x, w):
        hidden = x @ w
        return hidden, softmax(hidden)

    arrays = normal((3001, 20), (20, 40))
    run = compiled(both, *arrays)
    assert strips_of(run) and not strips_of(run)[0].origins
    np.testing.assert_allclose(run(*arrays)[0], both(*arrays)[0], atol=1e-4)


FAR_READERS = {
    "reversed": lambda y: np.tanh(y[::-1]),
    "transposed": lambda y: np.tanh(y.T),
    "rolled": lambda y: np.concatenate([y[1500:], y[:1500]]) + y,
    "centred": lambda y: y - y.mean(0),
    "first row": lambda y: y * y[0],
    "gram": lambda y: y @ y[:40].T,
    "padded": lambda y: np.pad(y, ((3, 700), (1, 1))) * 2,
    "every other": lambda y: y[::2] - y[1::2],
    "half": lambda y: np.tanh(y[1000:2500]),
    "reshaped": lambda y: softmax(y.reshape(-1, 75)),
    "differences": lambda y: (y[1:] - y[:-1], y.sum(1)),
}


@pytest.mark.parametrize("reader", FAR_READERS.values(), ids=FAR_READERS)
def test_readers_of_other_rows_get_finished_values(reader):
    x, w = normal((3000, 20), (20, 40))
    results = compiled(lambda x, w: reader(x @ w), x, w)(x, w)
    expected = reader(x @ w)
    for result, wanted in zip(results, expected if isinstance(expected, tuple) else (expected,), strict=True):
        np.testing.assert_allclose(result, wanted, atol=2e-3)


@pytest.mark.parametrize("width", [32, 256])
def test_a_chain_of_fifty_layers_peaks_at_four_activations(width):
    def network(x, *weights):
        for w in weights:
            x = np.tanh(x @ w)
        return x

    arrays = normal((262144 // width, width), *[(width, width)] * 50)
    run = compiled(network, *arrays)
    tracemalloc.start()
    try:
        run(*arrays)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert arrays[0].nbytes < peak <= 4 * arrays[0].nbytes
