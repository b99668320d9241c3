"""Replay as CUDA graphs: training loops, changing addresses, and loops inside a program."""

import gc

import cupy
import numpy as np
import pytest

import cinn
from cinn.lowering.cuda.runtime import command_list, device, replay, staging
from cinn.prim.ops.reductions import matmul
from tests.lowering.cuda.harness import assert_same, normal
from tests.lowering.cuda.on_device import (
    DOUBLE,
    assert_computes,
    branches,
    captured,
    compiled,
    square,
    upload,
)
from tests.lowering.cuda.on_device import calls as calls


def test_repeated_calls_replay_a_graph_and_leave_earlier_results_alone(calls):
    run, inputs = compiled(branches, *square(0)), [square(seed) for seed in range(6)]
    arrays = [upload(*pair) for pair in inputs]
    results = [run(*arrays[0])]
    calls.clear()
    results += [run(*pair) for pair in arrays[1:]]
    assert (calls["cuGraphLaunch"], calls["cuLaunchKernel"]) == (5, 0)
    for outputs, pair in zip(results, inputs):
        assert_computes(outputs, branches, *pair)


def test_a_call_at_the_same_addresses_is_one_call_to_the_driver(calls):
    run, arrays = compiled(branches, *square(0)), upload(*square(0))
    for _ in range(4):
        run(*arrays)
    calls.clear()
    results = run(*arrays)
    assert calls == {"cuGraphLaunch": 1}
    assert_computes(results, branches, *square(0))


def test_a_dropped_program_frees_its_graph(calls):
    run = compiled(branches, *square(0))
    run(*square(0)), run(*square(0))
    del run
    gc.collect()
    assert calls["cuGraphExecDestroy"] == 1


def on_cpu(function, *args):
    return cinn.jit(function, target="cpu")(*args)


def assert_close(got, wanted, tolerance=1e-4):
    for ours, theirs in zip(cinn.tree.leaves(cinn.device_get(got)), cinn.tree.leaves(wanted), strict=True):
        assert_same(ours, theirs, tolerance)


def training_step(weights, x, labels, rate):
    def loss(weights):
        hidden = x
        for w, b in weights:
            hidden = np.tanh(hidden @ w + b)
        scores = cinn.nn.log_softmax(hidden)
        return -(scores * labels).sum(1).mean() if labels.ndim == 2 else -scores[np.arange(len(x)), labels].mean()

    value, gradient = cinn.value_and_grad(loss)(weights)
    return cinn.tree.map(lambda w, g: w - rate * g, weights, gradient), value


def layers():
    return [(normal(24, 24, seed=n) / 5, normal(24, seed=n)) for n in range(4)]


def batch(seed, one_hot=False):
    labels = np.random.default_rng(seed).integers(24, size=32)
    return normal(32, 24, seed=seed), np.eye(24, dtype=np.float32)[labels] if one_hot else labels


@pytest.mark.parametrize(("one_hot", "checks", "waits"), [(False, True, 1), (False, False, 0), (True, True, 0)])
def test_a_training_step_is_one_graph_launch(calls, one_hot, checks, waits):
    step, data = cinn.jit(training_step, check_bounds=checks), batch(0, one_hot)
    wanted, (weights, on_device) = layers(), cinn.device_put((layers(), data), "cuda")
    for number in range(12):
        if number == 8:
            calls.clear()
        weights, wanted = step(weights, *on_device, 0.5)[0], on_cpu(training_step, wanted, *data, 0.5)[0]
    assert calls.pop("waits", 0) == calls.pop("downloads", 0) == (4 * waits if DOUBLE else 0)
    assert calls == {"cuGraphLaunch": 4}
    assert_close(weights, wanted)


def test_a_replayed_step_still_raises_for_a_label_out_of_range(calls):
    step, (weights, (x, labels)) = cinn.jit(training_step), cinn.device_put((layers(), batch(0)), "cuda")
    for _ in range(4):
        step(weights, x, labels, 0.5)
    labels.set(np.full(32, 24))
    with pytest.raises(IndexError, match="24"):
        step(weights, x, labels, 0.5)
    labels.set(batch(0)[1])
    assert_close(step(weights, x, labels, 0.5), on_cpu(training_step, layers(), *batch(0), 0.5))
    assert calls["cuGraphLaunch"] == 5


def test_new_batches_rates_and_kept_losses_need_no_capture(calls):
    step, data = cinn.jit(training_step), [batch(seed) for seed in range(20)]
    wanted, (weights, on_device), losses, wanted_losses = layers(), cinn.device_put((layers(), data), "cuda"), [], []
    for number in range(20):
        if number == 12:
            calls.clear()
        weights, loss = step(weights, *on_device[number], 1 / (1 + number))
        wanted, wanted_loss = on_cpu(training_step, wanted, *data[number], 1 / (1 + number))
        losses.append(loss), wanted_losses.append(wanted_loss)
    assert (calls["cuGraphLaunch"], calls["cuStreamBeginCapture"], calls["cuLaunchKernel"]) == (8, 0, 0)
    assert_close((weights, losses), (wanted, wanted_losses))


def test_staging_copies_results_out_and_ends_when_addresses_settle(calls):
    def f(x, y):
        return [matmul(x * 2, y)]

    run, arrays = compiled(f, *square(0)), [upload(*square(seed)) for seed in range(12)]
    for seed, outputs in enumerate([run(*pair) for pair in arrays]):
        assert_computes(outputs, f, *square(seed))
    assert calls["cuMemcpyDtoDAsync"] >= 12 and calls["cuStreamBeginCapture"] <= 6
    for _ in range(32):
        run(*arrays[0])
    calls.clear()
    assert_computes(run(*arrays[0]), f, *square(0))
    assert (calls["cuMemcpyDtoDAsync"], calls["cuGraphLaunch"]) == (0, 1)


@pytest.fixture
def one_graph(monkeypatch):
    """Every new address then has to be put into the graph that there is."""
    monkeypatch.setattr(replay, "MOST_GRAPHS", 1)
    monkeypatch.setattr(staging, "MOST_BYTES", 0)


@pytest.mark.parametrize(
    ("refused", "graphs", "launches"),
    [(None, 1, 3), ("cuGraphExecChildGraphNodeSetParams", 3, 3), ("cuGraphAddChildGraphNode", 0, 0)],
)
def test_a_graph_is_updated_or_else_rebuilt_or_else_done_without(
    one_graph, monkeypatch, calls, refused, graphs, launches
):
    if refused:
        monkeypatch.setattr(device.driver(), refused, lambda *_: (device.driver().CUresult.CUDA_ERROR_INVALID_VALUE,))
    run, arrays = compiled(branches, *square(0)), [upload(*square(seed)) for seed in range(4)]
    for seed, outputs in enumerate([run(*pair) for pair in arrays]):
        assert_computes(outputs, branches, *square(seed))
    assert (calls["cuGraphInstantiate"], calls["cuGraphLaunch"]) == (graphs, launches)


def test_a_product_whose_cluster_shape_changes_is_not_updated_in_place(one_graph, calls):
    """The double's cuBLAS chooses the shape by alignment, and its driver objects to such an update."""

    def f(x, y):
        return [matmul(x, y) + 1]

    whole, (_, y) = normal(600), square(0)
    run, (memory, on_device) = compiled(f, *square(0)), upload(whole, y)
    for start in (0, 0, 4, 0):
        x = slice(start, start + 576)
        assert_computes(run(memory[x].reshape(24, 24), on_device), f, whole[x].reshape(24, 24), y)
    assert calls["cuGraphInstantiate"] == 3 or not DOUBLE


def test_the_work_around_a_routine_is_replayed_on_both_sides(calls):
    def f(x, y):
        z = np.tanh(x @ y) @ y
        z = cinn.pure_callback(np.negative, z, z)
        return np.tanh(z @ y) @ y

    run, arrays = cinn.jit(f), upload(*square(0))
    run(*arrays)
    calls.clear()
    assert_close(run(*arrays), on_cpu(f, *square(0)), 1e-3)
    assert (calls["cuGraphLaunch"], calls["cuLaunchKernel"]) == (2, 0)


def stencil(steps):
    def f(u, rate):
        return cinn.lax.fori_loop(0, steps, lambda _, u: u + rate * (np.roll(u, 1) + np.roll(u, -1) - 2 * u), u)

    return f, (normal(300), 0.25)


def recurrence(steps):
    """Its gradient has a forward and a reversed loop, with products, scanned rows and stacked results."""

    def loss(w, xs):
        return (cinn.lax.scan(lambda h, x: (np.tanh(h @ w + x),) * 2, xs[0], xs)[1] ** 2).sum()

    return cinn.grad(loss, (0, 1)), (normal(24, 24) / 9, normal(steps, 20, 24))


def nest(steps):
    def f(u, rows):
        def outer(u, row):
            u = cinn.lax.fori_loop(0, 3, lambda _, u: (u + np.roll(u, 1)) / 2, u + row)
            return u, u[:5]

        return cinn.lax.scan(outer, u, rows)

    return f, (normal(100), normal(steps, 100))


@pytest.mark.parametrize("steps", [12, 13])
@pytest.mark.parametrize("program", [stencil, recurrence, nest])
def test_a_loop_is_written_out_in_the_graph(calls, program, steps):
    function, args = program(steps)
    run, on_device = cinn.jit(function), [upload(x)[0] if np.ndim(x) else x for x in args]
    for _ in range(5):
        calls.clear()
        assert_close(run(*on_device), on_cpu(function, *args))
        gc.collect()  # A block that came free later would move the results, and the graph would be mended.
    assert (calls["cuGraphLaunch"], calls["cuLaunchKernel"], calls["cuStreamBeginCapture"]) == (1, 0, 0)


@pytest.mark.parametrize("steps", [96, 101])
@pytest.mark.parametrize("program", [stencil, recurrence, nest])
def test_a_long_loop_runs_in_laps(calls, monkeypatch, program, steps):
    monkeypatch.setattr(command_list, "MOST_UNROLLED", 50)
    monkeypatch.setattr(command_list, "_LAP_NODES", 48)
    function, args = program(steps)
    run, on_device = cinn.jit(lambda *args: function(*args)), [upload(x)[0] if np.ndim(x) else x for x in args]
    for _ in range(3):
        calls.clear()
        assert_close(run(*on_device), on_cpu(function, *args))
    assert 2 <= calls["cuGraphLaunch"] <= steps / 4 and calls["cuLaunchKernel"] < steps


def test_a_while_loop_replays_its_body(calls):
    def f(x, y):
        return cinn.lax.while_loop(lambda s: s[0] < 9, lambda s: (s[0] + 1, np.tanh(s[1] @ y / 9) @ y / 9), (0, x))

    assert_close(cinn.jit(f)(*upload(*square(0))), on_cpu(f, *square(0)))
    assert (calls["cuGraphLaunch"], calls["cuGraphInstantiate"]) == (9, 2)


def test_a_long_loop_in_the_callers_capture_launches_no_graph(monkeypatch, calls):
    monkeypatch.setattr(command_list, "MOST_UNROLLED", 4)
    function, (u, rate) = stencil(10)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        run, (on_device,) = cinn.jit(function), upload(u)
        run(on_device, 0.5)
        result, graph = captured(lambda: run(on_device, rate))
        run(on_device, 0.125)  # The graph keeps the number that it was captured with.
        device.checked(device.driver().cuGraphLaunch(graph, stream.ptr))
        assert_close(result, on_cpu(function, u, rate))
