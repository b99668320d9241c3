"""What loops cost: the work that is left in them, their memory, and their copies."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cinn
from cinn import lax
from cinn.lowering.ir.program import Loop
from cinn.lowering.ir.traffic import bytes_moved
from cinn.lowering.memory.workspace import peak_bytes
from cinn.lowering.pipeline import lower
from cinn.lowering.targets import find_target
from cinn.prim.control.bodies import negated, pick
from cinn.prim.control.loop import scan
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import build
from cinn.prim.core.ir import ArrayType
from cinn.prim.ops.elementwise import rem
from tests.lowering import programs


def program_of(function, *args, target="cpu"):
    """The program with loops that launch kernels at every step."""
    with mock.patch.multiple(
        "cinn.lowering.loops.control_forms", merged_loop=lambda *_: "the test says so", group_size=lambda *_: 1
    ):
        return lower(cinn.make_graph(function)(*args), find_target(target).budget)


def loops(program):
    return [step for step in program.instructions if isinstance(step, Loop)]


def operations(program):
    return {getattr(scalar, "op", None) for kernel in program.kernels for scalar in kernel.scalars}


def test_unused_carries_results_and_inputs_are_dropped():
    def f(x, xs, ys):
        def step(carry, rows):
            return (carry[0] + rows[0], np.sin(carry[1] * rows[1])), np.cos(carry[0])

        return lax.scan(step, (x, x), (xs, ys))[0][0]

    (loop,) = loops(program_of(f, np.ones(4), np.ones((3, 4)), np.ones((3, 4))))
    assert (len(loop.bodies[0].inputs), len(loop.bodies[0].outputs)) == (2, 1)


@pytest.mark.parametrize("fixed", [True, False])
def test_invariant_work_is_done_before_the_loop(fixed):
    def f(x, w, n):
        return lax.fori_loop(0, 5 if fixed else n, lambda i, x: x * np.exp(w), x)

    program = program_of(f, np.ones(4), np.ones(4), np.array(5))
    assert "exp" in operations(program) and "exp" not in operations(loops(program)[0].bodies[0])


@pytest.mark.parametrize(
    "loop",
    [
        lambda step, x: lax.fori_loop(0, 200, lambda i, x: step(x), x),
        lambda step, x: lax.while_loop(lambda x: x[0] < 0.9, step, x, max_steps=200),
    ],
    ids=["scan", "while"],
)
def test_an_invariant_residual_is_not_stored_for_each_step(loop):
    def loss(w, x):
        return loop(lambda x: np.tanh(np.exp(w).T @ x), x).sum()

    w = np.ones((64, 64))
    assert peak_bytes(program_of(cinn.grad(loss), w, np.ones(64))) < 30 * w.nbytes


def test_forward_mode_through_a_scan_keeps_no_residuals():
    def solve(x):
        return lax.fori_loop(0, 1000, lambda i, x: lax.fori_loop(0, 50, lambda j, y: np.sin(y) * x, x), x)

    x = np.linspace(0, 1, 64)
    assert peak_bytes(program_of(lambda x: cinn.jvp(solve, (x,), (x,)), x)) < 20 * x.nbytes


def plain(i, x):
    return x.at[i].set(x[i - 1] + x[i + 1])


def nested(i, x):
    return lax.fori_loop(0, 2, lambda j, x: plain(i + j, x), x)


def conditional(i, x):
    return lax.cond(x[i] % 2 == 0, lambda: lax.fori_loop(0, x[0], lambda j, x: plain(i, x), x), lambda: x)


def twice(i, x):
    changed = plain(i, x)
    return changed.at[i + 1].add(x[i] + changed[i])


@pytest.mark.parametrize("step", [plain, nested, conditional])
def test_a_small_update_of_a_large_carry_copies_nothing(step):
    x = np.ones(100_000, np.int64)
    (loop,) = loops(program_of(lambda x: lax.fori_loop(1, 9, step, x), x))
    assert bytes_moved(loop.bodies[0]) < 1000


@pytest.mark.parametrize("step", [plain, nested, conditional, twice])
def test_updates_in_place_give_what_a_python_loop_gives(step, target, monkeypatch):
    x = np.arange(1, 301)
    f = cinn.jit(lambda x: lax.scan(lambda x, i: (step(i, x), x[i]), x, np.arange(1, 8)))
    got = f(x)
    monkeypatch.setenv("CINN_DISABLE_JIT", "1")
    wanted = lax.scan(lambda x, i: (step(i, x), x[i]), x, np.arange(1, 8))
    assert_array_equal(np.concatenate(got), np.concatenate(wanted))
    assert_array_equal(x, np.arange(1, 301))


def test_large_bodies_run_on_several_threads_with_strips_and_products():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2048, 64)), rng.normal(size=(64, 64)) / 8

    def step(i, x):
        y = np.tanh(x @ w)
        return lax.cond(i % 2 == 0, lambda: y - y.mean(0), lambda: x)

    wanted = x
    for _ in range(2):
        wanted = np.tanh(wanted @ w) - np.tanh(wanted @ w).mean(0)
    assert_allclose(lax.fori_loop(0, 3, step, x), wanted, atol=1e-12)


def test_a_tiny_body_is_one_cpu_kernel():
    def collatz(n):
        return lax.while_loop(lambda s: s[0] != 1, lambda s: (np.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), n)

    def count(step):
        return lax.scan(lambda c, _: (c + step, c.astype(np.uint8)), step * 0, None, 10_000_001, reverse=True)

    assert cinn.jit(collatz, target="cpu")((np.array(27), 0))[1] == 111
    assert "@loop_" in cinn.jit(count).lower(np.array(3), target="cpu").source
    last, seen = cinn.jit(count, target="cpu")(np.array(3))
    assert last == 30_000_003
    assert_array_equal(seen[::-1], (3 * np.arange(10_000_001, dtype=np.int32)).astype(np.uint8))


def test_the_reports_cover_nested_programs(target):
    def f(x):
        return lax.fori_loop(0, 10, lambda i, x: lax.cond(x[0] > 0, np.sort, np.arctan, x), x)

    lowered = cinn.jit(f).lower(np.ones(1000))
    (name,) = (kernel.name for kernel in lowered.kernels if "atan" in kernel.name)
    assert name in lowered.source and f"launch {name}" in lowered.as_text() and name in lowered.to_dot()
    assert "loop of 10 steps" in lowered.as_text() and "branch" in lowered.as_text()
    assert lowered.bytes_moved >= 10 * 2 * 8000


def test_every_pointer_of_a_cuda_loop_stays_aligned():
    xs = np.ones((5, 3), np.float16)
    program = program_of(lambda xs: lax.scan(lambda c, x: (c + x, c.sum()), xs[1], xs[1:]), xs, target="cuda")
    assert all(at.start.offset % 16 == at.stride % 16 == 0 for at in loops(program)[0].bindings)


def chain(wrap):
    def block(x, w):
        for _ in range(6):
            x = np.tanh(x @ w)
        return x

    def loss(x, w):
        for _ in range(6):
            x = wrap(block)(x, w)
        return x.sum()

    return cinn.grad(loss, 1)


def test_checkpoint_lowers_peak_memory(target):
    x, w = np.ones((4096, 32)), np.eye(32)
    kept, recomputed = (
        peak_bytes(program_of(chain(wrap), x, w, target=target)) for wrap in (lambda f: f, cinn.checkpoint)
    )
    assert kept > 35 * x.nbytes and recomputed < 16 * x.nbytes


def test_checkpoint_in_a_scan_keeps_only_the_carries():
    def loss(x, w):
        return lax.scan(cinn.checkpoint(lambda x, _: (np.tanh(np.sin(x @ w) @ w) @ w, None)), x, None, 100)[0].sum()

    x = np.ones((256, 32))
    assert peak_bytes(program_of(cinn.grad(loss, 1), x, np.eye(32))) < 115 * x.nbytes


def test_checkpoint_costs_nothing_without_reverse_mode():
    def both(x):
        return cinn.jvp(cinn.checkpoint(lambda x: np.exp(np.sin(x))), (x + 1,), (x,))

    assert len(program_of(both, np.ones(100)).instructions) == 1


def test_the_gradient_of_small_updates_touches_only_their_elements():
    def loss(x, table):
        return lax.fori_loop(1, 9, lambda i, x: x.at[i].set(np.sin(x[i - 1]) * table[i] + x[i]), x).sum()

    x = np.ones(100_000)
    assert all(bytes_moved(loop.bodies[0]) < 1000 for loop in loops(program_of(cinn.grad(loss, (0, 1)), x, x)))


def test_a_tiny_while_loop_runs_on_the_gpu_in_one_kernel():
    f = cinn.jit(lambda x: lax.while_loop(lambda x: x.sum() < 100, lambda x: x[::-1] * 2, x), target="cuda-sim")
    assert "Serial loop" in f.lower(np.ones(3)).source
    assert f(np.arange(3.0)).tolist() == [0, 64, 128]


def test_equal_tiny_loops_side_by_side_share_one_kernel(target):
    f = cinn.jit(lambda *xs: [lax.fori_loop(0, 3, lambda i, x: x * x, x) for x in xs])
    assert f(np.array(2), np.array(3)) == [2**8, 3**8]


def random_scan(seed):
    """A scan whose body is a random program. Each input is a carry if some result has its type, and else scanned."""
    body, arrays = programs.random_program(seed)
    results = {y.type: number for number, y in enumerate(body.outputs)}
    carried = [x.type in results for x in body.inputs]
    arrays = [x if flag else np.stack([x, -x, x // 2]) for x, flag in zip(arrays, carried)]

    def step(state, rows):
        state, rows = iter(state), iter(rows)
        outputs = body(*(next(state if flag else rows) for flag in carried))
        return [*(rem(outputs[results[x.type]], 7) for x in body.inputs if x.type in results), *outputs]

    def loop(*inputs):
        return scan(step, pick(inputs, carried), pick(inputs, negated(carried)), 3, reverse=bool(seed % 2))

    return build(loop, [ArrayType(x.shape, x.dtype) for x in arrays]), arrays


def test_random_bodies_give_what_the_evaluator_gives(target, monkeypatch):
    monkeypatch.setattr(programs, "SIZES", [1, 2, 3, 4, 5])
    for seed in range(30 if target == "cpu" else 6):
        graph, arrays = random_scan(seed)
        for got, wanted in zip(cinn.Compiler().compile(graph, target)(*arrays), evaluate(graph, *arrays), strict=True):
            assert_array_equal(got, wanted, f"seed {seed}")


def test_nvrtc_compiles_the_kernels_of_loops_and_branches():
    pytest.importorskip("cuda.bindings.nvrtc")

    def f(x, xs):
        tiny = lax.while_loop(lambda c: c[0] < 9, lambda c: c.at[c.argmin()].add(xs[0, 0]), x[:3])
        return lax.scan(lambda c, row: (lax.cond(row[0] > 0, np.sort, np.sin, c), row * tiny), x, xs)

    lowered = cinn.jit(f).lower(np.ones(100, np.float16), np.ones((5, 3), np.float16), target="cuda", arch="sm_90")
    assert "Serial loop" in lowered.source and lowered.compile().binary.startswith(b"\x7fELF")
