"""A nest of loops and branches is one kernel, whose independent steps run side by side."""

import os
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cinn
from cinn import lax
from cinn.lowering.ir.program import Launch, Loop
from cinn.lowering.ir.statements import Declare, Fail, For, LoopKernel, inside
from cinn.lowering.pipeline import lower
from cinn.lowering.targets import find_target

N = 50_000


def kernel_of(function, *args, target="cpu"):
    program = lower(cinn.make_graph(function)(*args), find_target(target).budget)
    assert not any(isinstance(step, Loop) for step in program.instructions)
    (kernel,) = (x.kernel for x in program.instructions if isinstance(x, Launch) and isinstance(x.kernel, LoopKernel))
    return kernel


def in_python(step, start, stop, state):
    for i in range(start, stop):
        state = step(i, state)
    return state


def put(y, i, value):
    y[i] = value
    return y


def test_a_nest_with_a_branch_and_writes_is_one_kernel(target):
    def clipped(x):
        def row(i, y):
            def cell(j, y):
                return lax.cond(x[i, j] > 0, lambda y: put(y, (i, j), x[i, j] + y[i - 1, j]), lambda y: y, y)

            return lax.fori_loop(0, i, cell, y)

        return lax.fori_loop(1, len(x), row, x * 0)

    x = np.random.default_rng(0).normal(size=(30, 30))
    wanted = x * 0
    for i in range(1, 30):
        wanted[i, :i] = np.where(x[i, :i] > 0, x[i, :i] + wanted[i - 1, :i], 0)
    assert_array_equal(cinn.jit(clipped)(x), wanted)
    assert not any(isinstance(it, Declare) for it in kernel_of(clipped, x, target=target).statements)


def test_small_temporaries_are_never_stored(target):
    def orbit(state):
        return lax.fori_loop(0, 1000, lambda i, x: x + 0.01 * np.concatenate([x[3:], -x[:3] / (x[:3] @ x[:3])]), state)

    (loop,) = (it for it in kernel_of(orbit, np.ones(6), target=target).statements if isinstance(it, For))
    assert {type(it).__name__ for it in loop.body} == {"Let"}


STEPS = {
    "its steps are independent": lambda x, k: lambda i, y: put(y, i, y[i] / 3 + x[i - 1] / x[i]),
    "a step may read an element that an earlier one wrote": lambda x, k: lambda i, y: put(y, i, y[i - 1] / 3 + x[i]),
    "a step may write to an element that an earlier one read": lambda x, k: lambda i, y: put(y, i - 1, y[i] / 3),
    "two steps may write to one element": lambda x, k: lambda i, y: put(y, k[i], x[i] / 3),
}


@pytest.mark.parametrize("why", STEPS)
def test_explain_says_how_a_loop_runs_and_the_bits_are_those_of_the_serial_order(why, target):
    def f(x, k):
        return lax.fori_loop(1, N, STEPS[why](x, k), x * 2)

    rng = np.random.default_rng(0)
    x, k = rng.normal(size=N), rng.integers(0, 9, N)
    assert_array_equal(cinn.jit(f)(x, k), in_python(STEPS[why](x, k), 1, N, x * 2))
    report = cinn.explain(f, x, k)
    (note,) = report.loops
    assert note.why == why and note.location.file == __file__ and why in str(report)
    assert note.how.startswith("parallel" if "independent" in why else "serial")
    assert ("vectorised" in note.how) == ("independent" in why and target == "cpu")


@pytest.mark.parametrize(
    ("step", "dtype", "is_parallel"),
    [(np.add, int, True), (np.maximum, float, True), (np.add, float, False), (np.subtract, float, False)],
)
def test_only_an_exact_reduction_is_regrouped(step, dtype, is_parallel, target):
    def total(x):
        return lax.fori_loop(0, N, lambda i, s: step(s, x[i] * x[i]), x[0])

    x = (np.random.default_rng(0).normal(size=N) * 1000).astype(dtype)
    assert cinn.jit(total)(x) == step.accumulate(np.append(x[0], x * x))[-1]
    assert cinn.explain(total, x).loops[0].how.startswith("parallel") == is_parallel


def test_an_exit_that_is_local_to_a_step_leaves_the_steps_independent(target):
    def lengths(starts):
        def collatz(n):
            step = lambda s: (np.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1)  # noqa: E731
            return lax.while_loop(lambda s: s[0] > 1, step, (n, 0))[1]

        return lax.map(collatz, starts)

    starts = np.arange(1, 3001)
    assert cinn.jit(lengths)(starts)[[0, 26, 2918]].tolist() == [0, 111, 216]
    outer, inner = cinn.explain(lengths, starts).loops
    assert outer.how.startswith("parallel") and (inner.how, inner.why) == ("serial", "it may end early")


def test_checks_that_the_limits_prove_are_left_out():
    def triangle(a):
        def row(i, total):
            return lax.fori_loop(0, i, lambda j, s: s + a[i, j] * a[i - j, i - 1 - j], total)

        return lax.fori_loop(0, len(a), row, 0.0)

    assert kernel_of(triangle, np.ones((40, 40))).status is None


def test_other_checks_are_made_before_the_loop_and_name_the_first_bad_index(target):
    def window(x, first):
        return lax.fori_loop(0, 100, lambda i, total: total + x[int(first) + i], 0.0)

    x = np.arange(200.0)
    (loop,) = (it for it in kernel_of(window, x, np.int32(0)).statements if isinstance(it, For) and it.is_users)
    assert not any(isinstance(it, Fail) for it in inside(loop.body))
    assert cinn.jit(window)(x, np.int32(-50)) == x[150:].sum() + x[:50].sum()
    with pytest.raises(IndexError, match="Index 200 is out of bounds"):
        cinn.jit(window)(x, np.int32(150))


def test_parallel_steps_raise_for_the_earliest_bad_index(target):
    k = np.zeros(N, int)
    k[[N // 3, N // 2, N - 1]] = 11, 12, 13
    with pytest.raises(IndexError, match="Index 11 "):
        cinn.jit(lambda x, k: lax.map(lambda i: np.exp(x[i]), k))(np.ones(5), k)


def spin(x):
    return lax.while_loop(lambda x: x < 2, np.sin, x)


ENDLESS = {
    "one serial kernel": lambda x: spin(x[0]),
    "parallel steps": lambda x: lax.map(spin, x),
    "kernels in each step": lambda x: lax.while_loop(lambda x: x[0] < 2, np.sin, np.tile(x, 1000)),
    "counted loops": lambda x: lax.fori_loop(0, 10**9, lambda i, x: lax.fori_loop(0, 99, lambda j, x: np.sin(x), x), x),
    "a kernel with no loop of the user's": lambda x: np.sin(np.arange(1e6)[:, None] * np.tile(x, 2000)).sum(1),
}


@pytest.mark.parametrize(("name", "target"), [*((name, "cpu") for name in ENDLESS), ("one serial kernel", "cuda-sim")])
def test_ctrl_c_ends_a_long_call(name, target):
    run = cinn.jit(ENDLESS[name]).lower(np.ones(500), target=target).compile()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            run(np.ones(500))
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)
