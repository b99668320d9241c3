"""A call stores the elements that its function writes, at a cost in proportion to them."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cinn
from tests.fuzz.writes import stored_elements
from tests.tracer.agreement import assert_same

ROWS = np.array([3, 5, 3])


def walls(u, k):
    u[0], u[-1] = u[1], 0
    u[k] = 0.5 * (u[k - 1] + u[k + 1])


def swap_rows(u, k):
    old = u[0].copy()
    u[0] = u[k]
    u[k] = old


def through_views(u, k):
    u[1:-1].T[2][:5] = 1
    u[k][2:9] += 2
    u.reshape(-1)[3:20:4] *= 3


def by_arrays(u, k):
    u[ROWS, k] += 1
    np.add.at(u, (ROWS, ROWS + k), 2.0)


def by_masks(u, k):
    row = u[2]
    row[row > 0] = 0
    np.negative(u[4], out=u[4], where=u[5] > 0)


def old_value_returned(u, k):
    before = np.sin(u[k])
    u[k] = 7
    return before + u[3]


def in_transforms(u, k):
    def loss(x):
        u[1, :3] = x
        return cinn.checkpoint(lambda: u.__setitem__((k, 0), x[0]))() or (x**2).sum()

    return cinn.grad(loss)(np.ones(3))


def diagonal(u, k):
    np.fill_diagonal(u[:20, :20], k)


PATCHES = [walls, swap_rows, through_views, by_arrays, by_masks, old_value_returned, in_transforms, diagonal]


def matrix(rows):
    return np.random.default_rng(0).standard_normal((rows, 64))


def by_numpy(function, u):
    if function is in_transforms:
        u[1, :3] = u[7, 0] = 1
        return np.full(3, 2.0)
    return function(u, 7)


@pytest.mark.parametrize("function", PATCHES)
def test_the_bytes_moved_do_not_grow_with_the_rest_of_the_array(function, target):
    small, large = (cinn.explain(function, matrix(rows), 7) for rows in (200, 4000))
    assert small.bytes_moved == large.bytes_moved and not large.copies


@pytest.mark.parametrize("function", PATCHES)
def test_only_the_written_elements_are_stored(function):
    u = matrix(200)
    by_numpy(function, changed := u.copy())
    stored = stored_elements(function, (u, 7))[0]
    assert (stored == (changed != u)).all()


@pytest.mark.parametrize("function", PATCHES)
@pytest.mark.parametrize(
    "layout", [np.array, np.asfortranarray, lambda u: u.astype(">f8"), lambda u: u[::-1].copy()[::-1]]
)
def test_any_layout_gets_numpys_values(function, layout, target):
    ours, theirs = layout(matrix(200)), layout(matrix(200))
    assert_same(cinn.jit(function)(ours, 7), by_numpy(function, theirs))
    np.testing.assert_allclose(ours, theirs, 1e-15)


@pytest.mark.parametrize("order", "CF")
def test_threads_that_count_in_their_own_rows_lose_nothing(order, target):
    def count(out, i):
        out[i] += 1

    compiled, out = cinn.jit(count), np.zeros((4, 20_000), order=order)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: [compiled(out, i) for _ in range(25)], range(4)))
    assert (out == 25).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_fill_one_file_lose_nothing(tmp_path):
    def put(out, i):
        out[i] = i + 1

    compiled, out = cinn.jit(put, target="cpu"), np.memmap(tmp_path / "rows", float, "w+", shape=(100, 2000))
    compiled(out, 0)
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=lambda k=k: [compiled(out, i) for i in range(k, 100, 2)]) for k in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert (out == np.arange(1, 101)[:, None]).all()


def test_an_error_that_depends_on_a_write_leaves_the_arguments_alone(target):
    def push(count, stack, total):
        total += 1
        count[0] += 1
        stack[count[0]] = 5

    count, stack, total, compiled = np.array([0, 9]), np.zeros(2), np.zeros(5000), cinn.jit(push)
    compiled(count, stack, total)
    with pytest.raises(IndexError):
        compiled(count, stack, total)
    assert count.tolist() == [1, 9] and stack.tolist() == [0, 5] and (total == 1).all()


def test_a_callback_that_raises_leaves_the_arguments_alone(target):
    def f(u, x):
        u[0] = 1
        return cinn.pure_callback(lambda x: x / (1 // 0), x, x)

    u = np.zeros(3)
    with pytest.raises(ZeroDivisionError):
        cinn.jit(f)(u, np.ones(2))
    assert not u.any()


def test_repeated_steps_store_the_interior_once():
    def relax(u):
        for _ in range(4):
            u[1:-1] = 0.5 * (u[2:] + u[:-2])

    assert stored_elements(relax, (np.arange(50.0) ** 2,))[0].tolist() == [False, *[True] * 48, False]


def test_a_donated_array_is_updated_in_place(target):
    step = cinn.jit(lambda cache, i, row: cache.at[i].set(row), donate_argnums=0)
    cache, row = matrix(4000), np.ones(64)
    assert step(cache, 7, row) is cache and (cache[7] == 1).all()
    assert step.lower(cache, 7, row).bytes_moved < 4 * row.nbytes


def test_a_loop_swaps_two_rows_of_its_carry_with_no_copy_of_the_rest(target):
    def shuffle(u):
        return cinn.lax.fori_loop(0, 9, lambda i, u: u.at[i].set(u[i + 9]).at[i + 9].set(u[i]), u)

    u = matrix(400)
    np.testing.assert_array_equal(cinn.jit(shuffle)(u), u[[*range(9, 18), *range(9), *range(18, 400)]])
    assert [copy.sentence for copy in cinn.explain(shuffle, u).copies] == ["The argument `u` is copied to a result"]


def test_explain_counts_each_kind_of_copy():
    def needs_both(u):
        old = u.copy()
        u[0] = 0
        return old @ u.T

    def in_a_loop(u):
        return cinn.lax.fori_loop(0, 3, lambda i, s: (s[0].at[i].set(1), s[0] @ s[0].at[i].set(1)), (u, u))

    square = matrix(64)
    assert (
        "Copies" in repr(cinn.explain(needs_both, square))
        and cinn.explain(needs_both, square).copies[0].nbytes == 32768
    )
    assert "not contiguous" in cinn.explain(lambda u: u + 1, matrix(16).T).copies[0].sentence
    assert any("in each step of a loop" in copy.sentence for copy in cinn.explain(in_a_loop, square).copies)
    assert not any(cinn.explain(lambda u: u + 1, large).copies for large in (square, square.T))
