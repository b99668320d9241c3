"""Work whose result is read in a few places only is cut down, and gives what the whole would."""

import numpy as np
import pytest

import cinn
from cinn.lowering.ir.program import LibraryCall


def samples(dtype, shape):
    """With many ties, and for floats also NaN, infinities and both zeros."""
    rng = np.random.default_rng(0)
    yield (rng.normal(size=shape) * 40).astype(dtype)
    yield rng.integers(0, 3, shape).astype(dtype)
    if np.dtype(dtype).kind == "f":
        odd = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
        yield np.where(rng.random(shape) < 0.002, odd, rng.normal(size=shape)).astype(dtype)


EXPRESSIONS = {
    "lower end": lambda x: (np.sort(x)[..., :7], np.argsort(x, kind="stable")[..., 2:40:3]),
    "upper end": lambda x: (np.sort(x)[..., :-6:-1], np.argsort(x, kind="stable")[..., -9:]),
    "ranks": lambda x: (np.sort(x)[..., 1000], np.sort(x)[..., -1], np.sort(x)[..., 700:704]),
    "partition": lambda x: (np.partition(x, 10)[..., 10], np.sort(np.partition(x, -20)[..., -20:])),
    "positions": lambda x: np.sort(np.take_along_axis(x, np.argpartition(x, 5)[..., :6], -1)),
    "quantiles": lambda x: (np.median(x, -1), np.nanpercentile(x, [0, 10, 100], -1, method="lower")),
    "selection": lambda x: (np.median(x[x > 1]), np.median(x[x < -1e9]), np.nanmedian(x[x != 0])),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize(("dtype", "shape"), [("f8", (5001,)), ("f4", (3, 2100)), ("i2", (2, 2100))])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_part_of_a_sort_is_numpys(name, dtype, shape):
    compiled = cinn.jit(EXPRESSIONS[name], target="cpu")
    for x in samples(dtype, shape):
        np.testing.assert_equal(compiled(x), EXPRESSIONS[name](x))
    steps = compiled.lower(x).instructions
    sorts = [step for step in steps if type(step) is LibraryCall and step.op in ("sort", "argsort")]
    assert all(step.inputs[0].shape[-1] < 100 for step in sorts)


def test_a_gpu_gives_the_same():
    def every(x):
        return [function(x) for function in EXPRESSIONS.values()][:-1]

    for x in samples("f4", (2, 1100)):
        np.testing.assert_equal(cinn.jit(every, target="cuda-sim")(x), every(x))


def test_a_whole_partition_has_each_element_on_its_side_and_a_gradient(target):
    x = np.random.default_rng(0).normal(size=(400, 3))
    values, order = cinn.jit(lambda x: (np.partition(x, [7, -30], 0), np.argpartition(x, 100, 0)))(x)
    for y, place in ((values, 7), (values, -30), (np.take_along_axis(x, order, 0), 100)):
        assert (np.sort(y, 0) == np.sort(x, 0)).all() and (y[:place] < y[place]).all() and (y[place:] >= y[place]).all()
    slope = cinn.vmap(cinn.grad(lambda x: np.partition(x, 7)[7] + 2 * np.partition(x, 7)[:7].sum()), 1, 1)(x)
    ranks = x.argsort(0).argsort(0)
    np.testing.assert_array_equal(slope, 2 * (ranks < 7) + (ranks == 7))


def test_ranks_that_depend_on_the_sort_itself_are_right():
    def function(x):
        ordered = np.sort(x)
        return ordered[(ordered[np.argmax(x) % 9] > 0) + np.arange(500, 502)]

    x = np.random.default_rng(0).normal(size=1000)
    np.testing.assert_array_equal(cinn.jit(function)(x), function(x))


def test_arithmetic_before_a_small_gather_is_not_done_for_the_rest(target):
    def function(x, y, at):
        return np.where(x > 0, np.exp(x), y * 2)[at]

    x, at = np.sin(np.arange(100_000.0)), np.array([5, -1, 70_000, 5])
    np.testing.assert_allclose(cinn.jit(function)(x, -x, at), function(x, -x, at), 1e-14)
    assert cinn.explain(function, x, x, at).peak_bytes < x.nbytes / 10


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
def test_a_costly_side_of_a_choice_is_right_however_often_it_is_taken(share):
    def function(x, chosen):
        inner = np.where(x > 1.9, np.log(x), np.exp(x) ** 1.5)
        rows = np.where(chosen[:, :1], np.tanh(x), 0)
        return np.where(chosen, inner + np.sin(x), np.sin(x) * np.cosh(x)), np.log(x[chosen]).sum(), rows.sum(0)

    rng = np.random.default_rng(0)
    x, chosen = 1 + rng.random((61, 203)), rng.random((61, 203)) < share
    for got, want in zip(cinn.jit(function, target="cpu")(x, chosen), function(x, chosen)):
        np.testing.assert_allclose(got, want, 1e-13)


@pytest.mark.parametrize("share", [0.02, 0.5, 1])
@pytest.mark.parametrize("shape", [(300, 5), (700, 333), (40, 9, 70)])
def test_reductions_over_masked_rows_ignore_the_others(share, shape, target):
    def f(x, mask):
        rows = x[mask]
        return rows.sum(0), rows.mean(0), rows.max(0), (rows > 2).any(0), np.where(mask, x.T, 1).T.sum(0)

    rng = np.random.default_rng(0)
    x, mask = rng.normal(size=shape), rng.random(shape[0]) < share
    x[~mask] = np.nan
    for got, want in zip(cinn.jit(f)(x, mask), f(x, mask)):
        np.testing.assert_allclose(got, want, atol=1e-11, strict=True)


def test_a_mask_that_is_repeated_along_kept_axes_is_counted_once():
    def count(mask):
        return np.broadcast_to(mask[:, None, :, None], (3, 50, 4, 2)).sum((0, 3))

    mask = np.arange(12).reshape(3, 4) % 5 > 1
    np.testing.assert_array_equal(cinn.jit(count)(mask), count(mask), strict=True)
    (summing,) = [x for x in cinn.decompose(cinn.make_graph(count)(mask)).nodes if x.primitive.name == "reduce"]
    assert summing.inputs[0].shape == (3, 4, 2)


@pytest.mark.parametrize("length", [127, 128, 257, 1000, 40_001])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_long_extremes_find_an_element_in_any_lane(length, dtype):
    compiled = cinn.jit(lambda x: (x.max(), x.min(), (x <= 0).all()), target="cpu")
    for place in {*range(0, min(length, 70)), *range(length - 70, length)}:
        for value in (1, np.nan):
            x = np.zeros(length, dtype)
            x[place] = value
            np.testing.assert_equal(compiled(x), (x.max(), x.min(), False))


def test_a_kernel_branches_around_a_costly_side_and_not_around_a_cheap_one():
    def branches(function):
        return cinn.jit(function).lower(np.ones(4096), target="cpu").source.count(" = phi <")

    assert branches(lambda x: np.where(x > 0, x * x, 0)) == 0 < branches(lambda x: np.where(x > 0, np.exp(x), 0))


TABLES = {
    "even": np.linspace(-3, 3, 64),
    "crowded": np.sort(np.r_[np.geomspace(1e-9, 3, 60), 0, 0, 1, 1]),
    "constant": np.zeros(64),
    "unbounded": np.r_[-np.inf, np.linspace(-3, 3, 61), np.inf, np.nan],
    "huge": np.linspace(-1, 1, 64) * 1.7e308,
}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_through_buckets_finds_numpys_places(side, target):
    compiled = cinn.jit(lambda table, x: np.searchsorted(table, x, side))
    for table in TABLES.values():
        near = [table, np.nextafter(table, np.inf), np.nextafter(table, -np.inf), [np.nan, np.inf, -np.inf, -0.0]]
        x = np.concatenate([*near, np.linspace(-4, 4, 5000)])
        np.testing.assert_array_equal(compiled(table, x), np.searchsorted(table, x, side))
    for table in (2**62 + 3 * np.arange(64), np.arange(64) * 2**56 - 2**61):
        x = np.resize(np.add.outer(table, [-1, 0, 1]), 5000)
        np.testing.assert_array_equal(compiled(table, x), np.searchsorted(table, x, side))


def test_two_products_with_one_large_matrix_read_it_once():
    a, x = np.sin(np.arange(1e6)).reshape(1000, 1000), np.cos(np.arange(1000.0))
    compiled = cinn.jit(lambda a, x: (a @ x, x @ a), target="cpu")
    np.testing.assert_allclose(compiled(a, x), (a @ x, x @ a), atol=1e-11)
    assert compiled.lower(a, x).bytes_moved < 1.2 * a.nbytes


@pytest.mark.parametrize(("dtype", "other"), [("i8", "i8"), ("u8", "u8"), ("i1", "i4"), ("u4", "i2")])
def test_integers_are_found_among_candidates_that_lie_close_or_far(dtype, other, target):
    rng, compiled = np.random.default_rng(0), cinn.jit(np.isin, target=target)
    least, most = np.iinfo(other).min, np.iinfo(other).max
    for starts in ([0], [least], [most - 99], [least, most - 99], [0, 990]):
        candidates = np.array([starts[n % len(starts)] + int(rng.integers(100)) for n in range(40)], other)
        near = rng.choice(candidates, 3000) + rng.integers(0, 3, 3000).astype(other) - np.array(1, other)
        x = np.concatenate([near.astype(dtype), rng.integers(0, 2**64, 1000, "u8").astype(dtype)])
        known = set(candidates.tolist())
        assert compiled(x, candidates).tolist() == [each in known for each in x.tolist()]


@pytest.mark.parametrize("threads", ["1", "3"])
def test_rows_that_threads_share_are_sorted_and_transformed_as_in_numpy(threads, monkeypatch):
    def function(x):
        ordered = np.sort(x, 1), np.argsort(x, kind="stable"), np.median(x, -1), np.sort(x.astype("i1"))
        return *ordered, np.sort(np.partition(x, 99)[..., :100]), np.fft.irfft(np.fft.rfft(x, axis=1), axis=1)

    monkeypatch.setenv("CINN_NUM_THREADS", threads)
    x = np.random.default_rng(0).normal(size=(2, 500, 400)).round(2)
    for got, want in zip(cinn.jit(function, target="cpu")(x), function(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-14)


@pytest.mark.parametrize("count", [0, 3, 900])
def test_the_first_few_true_positions_of_a_long_mask(count, target):
    mask = np.random.default_rng(0).permutation(1000) < count
    found = cinn.jit(lambda mask: cinn.numpy.flatnonzero(mask, size=5, fill_value=-1), target=target)(mask)
    assert found.tolist() == [*np.flatnonzero(mask), *[-1] * 5][:5]


def test_a_kernel_masks_a_product_once_however_often_its_factors_are_masked(target):
    def function(x, y):
        both, first = (x > 0) & (y > 0), x > 0
        shared = np.where(first, x, 7.0)  # One reader needs it where the condition fails.
        masked = np.where(both, np.where(first, y, np.nan) * np.where(y > 0, shared, 5.0), 0.0)
        return masked, np.where(~first, np.where(first, 9.0, y) - shared, 1.0)

    x, y = np.random.default_rng(0).normal(size=(2, 100))
    compiled = cinn.jit(function, target=target)
    np.testing.assert_equal(compiled(x, y), function(x, y))
    (kernel,) = compiled.lower(x, y).kernels
    assert sum(getattr(scalar, "op", "") == "select" for scalar in kernel.scalars) == 3


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u4"])
def test_a_long_argsort_keeps_ties_in_order(dtype):
    compiled = cinn.jit(lambda x: np.argsort(x, kind="stable"), target="cpu")
    for x in samples(dtype if dtype[0] == "f" else "i8", (3, 2100)):
        for rows in (x.astype(dtype), np.sort(x.astype(dtype))):
            np.testing.assert_array_equal(compiled(rows), np.argsort(rows, kind="stable"))


def test_windows_that_overlap_add_up_in_order(target):
    def function(total, starts, values):
        np.add.at(total, (starts[:, None] + np.arange(37)) % len(total), values)
        return total

    rng = np.random.default_rng(0)
    starts, values = rng.integers(0, 100, 50), rng.integers(0, 9, (50, 37)).astype("f4")
    got = cinn.jit(function, target=target, strict=True)(np.zeros(100, "f4"), starts, values)
    np.testing.assert_array_equal(got, function(np.zeros(100, "f4"), starts, values))


def test_threads_share_a_stack_of_small_matrices_of_which_one_fails(monkeypatch):
    monkeypatch.setenv("CINN_NUM_THREADS", "3")
    stack = np.random.default_rng(0).normal(size=(2, 200, 12, 12))
    want = np.linalg.svdvals(stack)
    stack[1, 150, 0, 0], want[1, 150] = np.inf, np.nan
    np.testing.assert_allclose(cinn.jit(cinn.numpy.linalg.svdvals, target="cpu")(stack), want, rtol=1e-12)
