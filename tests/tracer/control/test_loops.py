"""What loops and branches mean, inside `jit` and outside."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cinn
from cinn import lax
from cinn.errors import ConcretizationError, UnsupportedError

f32 = np.float32


def test_loops_and_branches_work_outside_jit(target):
    total, sums = lax.scan(lambda c, x: (c + x, c), 0, np.arange(5, dtype=np.int8))
    assert (total, total.dtype, sums.tolist()) == (10, np.int8, [0, 0, 1, 3, 6])
    assert lax.while_loop(lambda x: x < 100, lambda x: x * 3, 1) == 243
    assert lax.fori_loop(2, 5, lambda i, x: x * i, 1) == 24
    assert lax.cond(0.5, lambda x: x + 1, lambda x: x - 1, 2) == 3
    assert_array_equal(lax.map(lambda row: row.sum(), np.eye(3)), np.ones(3))


def test_a_loop_is_traced_and_compiled_once_whatever_its_length():
    def lowered(length):
        return cinn.jit(lambda x: lax.scan(lambda c, _: (np.sin(c), c), x, None, length)).lower(np.ones(100))

    short, long = lowered(1000), lowered(10_000)
    assert len(short.instructions) == len(long.instructions)
    assert short.source.count("\n") == long.source.count("\n")


@pytest.mark.parametrize("length", [0, 1, 2, 3])
@pytest.mark.parametrize("reverse", [False, True])
def test_short_scans_over_rows_of_odd_sizes(length, reverse, target):
    xs = np.arange(length * 3, dtype=f32).reshape(length, 3)

    def step(carry, row):
        return (carry[0] * 2 + row, carry[1]), (row > carry[0], np.zeros(0), carry[0].astype(np.float16))

    carry, rows = (np.ones(3, f32), np.zeros(0)), {}
    got = cinn.jit(lambda carry, xs: lax.scan(step, carry, xs, reverse=reverse))(carry, xs)
    for number in range(length)[:: -1 if reverse else 1]:
        carry, rows[number] = step(carry, xs[number])
    assert_array_equal(got[0][0], carry[0])
    for stack, like, item in zip(got[1], step(carry, carry[0])[1], range(3)):
        wanted = np.array([rows[number][item] for number in range(length)], like.dtype)
        assert_array_equal(stack, wanted.reshape(length, like.size), strict=True)


def test_a_new_count_for_fori_loop_is_not_traced_again(target):
    f = cinn.jit(lambda x, n: lax.fori_loop(0, n, lambda i, x: x + i, x))
    assert [f(np.ones((), f32), n) for n in (3, 4, 0, -2)] == [4, 7, 1, 1]
    assert f(np.ones((), f32), 3).dtype == f32 and f.cache_info().misses == 1


def test_reverse_mode_goes_through_a_fori_loop_whose_count_is_a_python_argument():
    slope = cinn.jit(cinn.grad(lambda x, n: lax.fori_loop(0, n, lambda i, y: y * x, 1.0)))
    assert [slope(np.array(2.0), n) for n in (3, 4)] == [12, 32]


def test_a_python_number_takes_the_other_sides_dtype():
    x = np.ones(3, f32)
    assert lax.scan(lambda c, x: (c + x, None), 0, x)[0].dtype == f32
    assert lax.scan(lambda c, x: (2.5, c), f32(1), x)[1].tolist() == [1, 2.5, 2.5]
    assert lax.fori_loop(0, 3, lambda i, c: c + 0.5, 0) == 1.5
    assert lax.cond(True, lambda: 1, lambda: x[0]).dtype == f32
    assert lax.switch(1, [lambda: 1, lambda: 2.5, lambda: x[0]]) == f32(2.5)
    assert cinn.jit(lambda x: x * lax.cond(x[0] > 0, lambda: 1.0, lambda: 2))(x).dtype == f32
    with pytest.raises(OverflowError):
        lax.cond(True, lambda: 300, lambda: np.uint8(1))


def test_a_carry_that_widens_raises_at_the_line_that_widened_it():
    def step(carry, x):
        widened = carry["h"] * np.ones(3)
        return {"h": np.tanh(widened) + x}, None

    with pytest.raises(TypeError, match=r"(?s)\['h'\].*float32\[3\] before.*float64\[3\] after.*widened = "):
        lax.scan(step, {"h": np.ones(3, f32)}, np.ones(2, f32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lax.scan(lambda c, x: (c + x, c), 0.0, np.ones((2, 3))), ValueError, r"float64\[\] before.*\[3\]"),
        (lambda: lax.scan(lambda c, x: (x, c), 0.5, np.arange(2)), TypeError, "float64.*int64"),
        (lambda: lax.scan(lambda c, x: ([c], c), 0.0, np.ones(2)), TypeError, "structure"),
        (lambda: lax.scan(lambda c, x: c, 0.0, np.ones(2)), TypeError, "must return a pair"),
        (lambda: lax.scan(lambda c, x: (c, c), 0.0, (np.ones(2), np.ones(3))), ValueError, "lengths 2 and 3"),
        (lambda: lax.scan(lambda c, x: (c, c), 0.0), ValueError, "no `length`"),
        (lambda: lax.scan(lambda c, x: (c, c), 0.0, length=-1), ValueError, "cannot be -1"),
        (lambda: lax.scan(lambda c, x: (c, c), 0.0, 1.0), ValueError, "no axes"),
        (lambda: lax.scan(lambda c, x: (c, 0), "text", np.ones(2)), TypeError, "not str"),
        (lambda: lax.scan(lambda c, x: (c + len([c] * int(x)), c), 0.0, np.ones(2)), ConcretizationError, "`scan`"),
        (lambda: lax.while_loop(lambda x: x > 0, lambda x: x, np.ones(2)), TypeError, r"one bool, not bool\[2\]"),
        (lambda: lax.fori_loop(0, 2.0, lambda i, x: x, 0), TypeError, "must be integers"),
        (lambda: lax.cond(np.ones(2) > 0, int, int), ValueError, "must be a scalar"),
        (lambda: lax.cond(True, lambda: f32(1), lambda: np.float64(1)), TypeError, "float64.*false.*float32.*true"),
        (lambda: lax.cond(True, lambda: (1, 2), lambda: 1), TypeError, "structure"),
        (lambda: lax.switch(0.5, [int]), TypeError, "must be an integer"),
        (lambda: lax.switch(0, []), ValueError, "at least one"),
    ],
)
def test_a_mistake_is_explained_at_its_line(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert caught.value.location.file == __file__


def test_carries_are_private_copies_that_a_body_may_write_to(target):
    @dataclasses.dataclass
    class State:
        counts: np.ndarray

    def step(i, state):
        state.counts[i] += state.counts[i - 1]
        return state

    start = State(np.ones(5, np.int32))
    assert lax.fori_loop(1, 5, step, start).counts.tolist() == [1, 2, 3, 4, 5]
    assert start.counts.tolist() == [1] * 5


@pytest.mark.parametrize(
    "run", [lambda f: lax.fori_loop(0, 2, lambda i, c: f(), None), lambda f: lax.cond(True, f, lambda: None)]
)
def test_a_write_to_a_captured_array_is_refused(run):
    x = np.zeros(2)
    with pytest.raises(UnsupportedError, match="from outside it"):
        run(lambda: x.fill(1))
    assert not x.any()


def test_switch_clamps_its_index():
    f = cinn.jit(lambda index: lax.switch(index, [lambda: 10, lambda: 20, lambda: 30]))
    assert [f(np.array(index, np.int8)) for index in (-128, 1, 127)] == [10, 20, 30]
    assert f(np.array(2**63 + 1, np.uint64)) == 30


def halvings(x, **limit):
    return lax.while_loop(lambda state: state[0] > 1, lambda state: (state[0] / 2, state[1] + 1), (x, 0), **limit)


def test_each_lane_of_a_mapped_while_loop_stops_on_its_own(target):
    values, counts = cinn.vmap(halvings)(np.array([0.5, 3.0, 100.0]))
    assert (values.tolist(), counts.tolist()) == ([0.5, 0.75, 100 / 128], [0, 2, 7])


def test_a_while_loop_without_max_steps_has_both_modes():
    assert cinn.jvp(lambda x: halvings(x)[0] ** 2, (5.0,), (1.0,)) == (25 / 64, 10 / 64)
    assert cinn.jacfwd(cinn.jacfwd(lambda x: halvings(x)[0] ** 2))(5.0) == 2 / 64
    assert cinn.grad(lambda x: halvings(x)[0])(5.0) == 1 / 8


@pytest.mark.parametrize("transform", [lambda f: f, cinn.grad, lambda f: lambda x: cinn.vmap(f)(x * np.ones(2))[0]])
def test_a_while_loop_raises_only_if_it_needs_more_than_max_steps(transform, target):
    f = cinn.jit(transform(lambda x: halvings(x, max_steps=3)[0]))
    assert f(np.array(8.0)) in (1, 1 / 8)
    with pytest.raises(RuntimeError, match="max_steps=3"):
        f(np.array(8.5))


def test_a_while_loop_that_takes_no_step_leaves_no_nan_in_a_gradient():
    def f(x, a):
        return lax.while_loop(lambda x: x < 0, lambda x: x + np.sqrt(a), x, max_steps=4)

    assert cinn.jit(cinn.grad(f, (0, 1)))(np.array(1.0), np.array(-1.0)) == (1, 0)


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_a_branch_not_taken_leaves_no_nan_in_a_gradient_around_or_inside_vmap(shape):
    def f(x, w):
        return lax.cond(x > 0, lambda: np.sqrt(x * w).sum(), lambda: -3 * x)

    xs, w = np.array([-1.0, 0.0, 4.0]), np.ones(shape)
    inside = cinn.vmap(cinn.grad(f, (0, 1)), (0, None))(xs, w)
    around = cinn.grad(lambda xs, w: cinn.vmap(f, (0, None))(xs, w).sum(), (0, 1))(xs, w)
    assert inside[0].tolist() == around[0].tolist() == [-3, -3, 0.25]
    assert inside[1].sum() == around[1] == 1


def test_a_branch_not_taken_raises_nothing_and_does_not_hang(target):
    def f(i, table):
        def risky():
            return table[i] + lax.while_loop(lambda n: n != 3, lambda n: n + 1, i)

        return lax.cond(i < 3, risky, lambda: -i)

    table, run = np.arange(3) * 10, cinn.jit(cinn.vmap(f, (0, None)))
    assert cinn.jit(f)(np.array(7), table) == -7
    assert run(np.array([7, 1, 3]), table).tolist() == [-7, 13, -3]
    assert run(np.array([7, 8, 9]), table).tolist() == [-7, -8, -9]
    with pytest.raises(IndexError, match="-4"):
        run(np.array([7, -4, 0]), table)


def test_a_bad_index_ends_a_loop_that_would_otherwise_never_end(target):
    find = cinn.jit(lambda x: lax.while_loop(lambda i: x[i] == 0, lambda i: i + 1, 0))
    with pytest.raises(IndexError):
        find(np.zeros(3))
    assert find(np.array([0.0, 0.0, 1.0])) == 2


def test_complex_carries_and_rows(target):
    xs = np.exp(1j * np.arange(3.0))
    last, products = lax.scan(lambda c, x: (c * x, c), 1, xs)
    assert_allclose([*products, last], np.cumprod([1, *xs]))


def test_a_thin_product_in_a_loop_gets_its_gradient_from_one_large_product():
    def loss(w, xs):
        return lax.scan(lambda h, x: (np.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    rng = np.random.default_rng(0)
    w, xs = rng.normal(size=(24, 24)) / 5, rng.normal(size=(5, 2, 24))
    unrolled = cinn.grad(lambda w: np.tanh(np.tanh(xs[0] @ w + xs[0]) @ w + xs[1]).sum())(w)
    assert_allclose(cinn.grad(loss)(w, xs[:2]), unrolled, atol=1e-12)
    assert cinn.jit(cinn.grad(loss)).lower(w, xs).instructions[-1].op == "matmul"
