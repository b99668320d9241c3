"""An element that is discarded adds nothing to a gradient, whatever its slope."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cinn
from cinn import lax
from cinn.prim.ops.constants import full_like
from cinn.prim.transforms import boxes, liveness
from cinn.testing import assert_matches_jax, check_grads

NUMBERS = np.random.default_rng(0)
POINTS, WEIGHTS = NUMBERS.standard_normal((4, 3)), NUMBERS.standard_normal((4, 3))
DATA = np.where(np.arange(4)[:, None] == 1, np.nan, NUMBERS.standard_normal((4, 4)))
ZEROS = np.array([1.0, 0, 2, 3])[:, None]


def distances(x):
    return np.sqrt(((x[:, None] - x) ** 2).sum(-1))


def pair_energy(x):
    r = distances(x)
    np.fill_diagonal(r, np.inf)
    return (1 / r).sum()


def pair_forces(x):
    r = distances(x)[..., None]
    return (np.where(r > 0, (x[:, None] - x) / r**3, 0).sum(1) * WEIGHTS).sum()


def pairs_in_a_loop(x):
    r = distances(x)
    return lax.fori_loop(0, 4, lambda i, total: total + np.where(np.arange(4) != i, 1 / r[i], 0).sum(), 0.0)


def overwritten_row(x):
    y = np.log(x**2 * ZEROS)
    y[1] = x[0]
    return (y**2).sum()


def singular_lanes(x):
    a = (np.eye(3) * 4 + x[:, None]) * ZEROS[..., None]
    return np.where(ZEROS > 0, cinn.numpy.linalg.solve(a, x[..., None])[..., 0], 0).sum()


def leading_pair(x):
    u, s, vt = np.linalg.svd(np.outer(x[:, 0], x[0]), full_matrices=False)
    return (s[0] * np.outer(u[:, 0], vt[0]) * WEIGHTS).sum()


def unused_last_carry(x):
    return lax.scan(
        lambda c, row: (c * row[0] / row[1], c**2), x[0, 0], np.stack([x[:, 0], np.arange(3.0, -1, -1)], 1)
    )[1].sum()


LOSSES = {
    "where=": lambda x: np.divide(x, ZEROS, out=np.zeros((4, 3)), where=ZEROS > 0).sum(),
    "nanmean of a product": lambda x: np.nanmean((DATA @ x - 1) ** 2),
    "nanmean of a product with a vector": lambda x: np.nanmean((DATA @ x[:, 0]) ** 2),
    "nanmean of columns": lambda x: np.nanmean(np.tanh(x.T @ DATA.T)),
    "nanvar": lambda x: np.nanvar(x * DATA[:, :3]),
    "nanmax": lambda x: np.nanmax(x * DATA[:, :3]),
    "mask": lambda x: ((x * DATA[:, :3])[ZEROS[:, 0] > 0] ** 2).sum(),
    "index": lambda x: np.sin(x / ZEROS)[[0, 2, 3]].sum(),
    "slices": lambda x: (y := np.sqrt(x**2 * ZEROS))[2:].sum() + y[0].sum(),
    "triangle": lambda x: (1 / distances(x)[np.triu_indices(4, 1)]).sum() + np.tril(distances(x), -1).sum(),
    "clip": lambda x: np.clip(np.log(x**2 * ZEROS), -100, None).sum(),
    "max": lambda x: distances(x).max(1).sum(),
    "cumsum": lambda x: np.cumsum(x / ZEROS, 1)[2:].sum(),
    "fft": lambda x: np.nansum(np.abs(np.fft.fft(x * DATA[:, :3])) ** 2),
    "branch": lambda x: (lambda y: lax.cond(x[0, 0] > 9, lambda: y.sum(), lambda: x.sum() ** 2))(x / ZEROS),
    "vmap": lambda x: np.nansum(cinn.vmap(lambda row: np.sin(row @ x))(DATA)),
    "map": lambda x: np.nansum(lax.map(lambda row: np.sin(row @ x), DATA)),
    "into a checkpoint": lambda x: np.nansum(cinn.checkpoint(lambda x: np.sin(DATA @ x))(x)),
    "out of a checkpoint": lambda x: cinn.checkpoint(np.nansum)(np.sin(DATA @ x)),
    **{f.__name__: f for f in (pair_energy, pair_forces, pairs_in_a_loop, overwritten_row, singular_lanes)},
    "unused last carry": unused_last_carry,
}


@pytest.mark.parametrize("name", LOSSES)
def test_derivatives_of_two_orders_agree_with_finite_differences(name):
    check_grads(LOSSES[name], (POINTS,), order=2)


@pytest.mark.parametrize("name", ["nanmean of a product", "index", "pairs_in_a_loop", "map"])
def test_each_target_gives_the_same_gradient(name, target):
    assert np.isfinite(cinn.jit(cinn.grad(LOSSES[name]))(POINTS)).all()
    check_grads(LOSSES[name], (POINTS,), order=1, modes=["rev"])


def test_singular_vectors_that_are_not_used_may_be_tied():
    check_grads(leading_pair, (POINTS,), order=1)


def test_masks_follow_a_dynamic_axis():
    def loss(w, x):
        return np.nansum(np.sin(x @ w)[1:]) + np.sqrt(x * w)[:1].sum()

    slope, w = cinn.jit(cinn.grad(loss), dynamic_axes={"x": {0: "n"}}), np.ones(2)
    for rows in (4, 7):
        x = np.where(np.arange(rows)[:, None] == 2, np.nan, np.ones((rows, 2)))
        np.testing.assert_allclose(slope(w, x), 0.5 + (rows - 2) * np.cos(2), 1e-12)
    assert slope.cache_info().misses == 1


@pytest.mark.parametrize("f", [lambda x: np.sqrt(x) ** 2, lambda x: 0 * np.log(x), lambda x: np.sqrt(x) * np.sqrt(x)])
def test_an_infinite_slope_times_a_zero_that_is_no_discard_stays_nan(f):
    assert np.isnan(cinn.grad(f)(np.float64(0)))


@pytest.mark.parametrize(
    "ending",
    [
        lambda h: cinn.nn.log_softmax(np.maximum(h, 0))[np.arange(32), np.arange(32) % 5].sum(),
        lambda h: sum(np.tanh(part).sum() for part in np.split(h, 4, 1)),
        lambda h: (h[:, ::2] * h[:, 1::2]).sum(),
        lambda h: np.abs(h).sum() + np.where(h > 0, h, 0.1 * h).sum(),
        lambda h: h.max(1).sum(),
    ],
)
def test_a_network_that_discards_no_row_masks_no_matrix(ending):
    def loss(a, b, x):
        return ending(np.tanh(x @ a) @ b)

    graph = cinn.make_graph(cinn.grad(loss, (0, 1)))(np.ones((7, 9)), np.ones((9, 8)), np.ones((32, 7)))
    chosen = {node.outputs[0].shape for node in graph.nodes if node.primitive.name == "select"}
    assert chosen.isdisjoint({(7, 9), (9, 8), (32, 7), (32, 9)})


def test_jaxs_nan_is_accepted_only_where_differences_confirm_our_value(monkeypatch):
    assert_matches_jax(pair_energy, POINTS)
    monkeypatch.setattr(liveness.Live, "masked", lambda live, x: full_like(x, 1))
    with pytest.raises(AssertionError, match="finite differences do not confirm"):
        assert_matches_jax(pair_energy, POINTS, order=1)


def test_find_nan_names_the_first_line_whose_nan_reaches_the_result():
    def f(x):
        unused = np.log(-1 - x)
        root = np.sqrt(x)
        return (root**2).sum() + np.nansum(unused)

    x = np.array([0.0, 1.0])
    assert cinn.debug.find_nan(f, x) is None
    assert "backward pass" in (found := cinn.debug.find_nan(cinn.jit(cinn.grad(f)), x)) and "root = np.sqrt(x)" in found
    assert "(root = np.sqrt(x)), by `sqrt` of -1.0" in cinn.debug.find_nan(f, x.astype("f4") - 1)
    assert cinn.debug.find_nan(f, x * np.nan) == "The NaN is in the argument `x`."


def test_find_nan_sees_into_loops_and_through_library_routines():
    def step(c, _):
        return np.sqrt(c) - 2, None

    def f(x):
        return np.fft.fft(np.sort(lax.scan(step, x, None, 3)[0]))

    assert "np.sqrt(c) - 2" in cinn.debug.find_nan(f, np.array([9.0, 16.0]))


SHAPE = (7, 6)


@st.composite
def windows(draw, steps=(1, 1, 2, 3, -1, -2)):
    keys = [slice(draw(st.integers(0, n - 1)), None, draw(st.sampled_from(steps))) for n in SHAPE]
    picks = [range(n)[key][: draw(st.integers(1, n))] for n, key in zip(SHAPE, keys)]
    shape = tuple(map(len, picks))
    return boxes.window(SHAPE, [p.start for p in picks], [p.step for p in picks], shape), shape, np.ix_(*picks)


def marked(found, shape=SHAPE):
    marks = np.zeros(shape, bool)
    for box in found:
        marks[np.ix_(*(range(n) if part is None else part for part, n in zip(box, shape)))] = True
    return marks


@given(st.lists(windows(), min_size=1, max_size=4), windows(), windows((1, -1)))
def test_boxes_are_the_sets_that_numpys_slices_are(parts, window, hole):
    own = [boxes.placed((None, None), place, SHAPE) for place, _, _ in parts]
    want = np.zeros(SHAPE, bool)
    for _, _, key in parts:
        want[key] = True
    assert (marked(boxes.united(own, SHAPE) or [(None, None)]) == want).all()
    place, shape, key = window
    assert (marked([boxes.within(box, place, shape) for box in own], shape) == want[key]).all()
    want[hole[2]] = False
    assert (marked([rest for box in own for rest in boxes.without(box, hole[0], SHAPE)]) == want).all()
