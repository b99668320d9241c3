import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cinn
from cinn.errors import ConcretizationError, UnsupportedError
from tests.tracer.agreement import agrees, assert_same, grid, tells_the_same


def through_nested_views(x):
    inner = x[1:, ::-1].T
    inner[0] += 1
    inner[1:][:, 0] = inner[:-1, 1]
    return inner * 1, x.sum()


def through_reshapes(x):
    x.reshape(-1)[5] = 7
    x.ravel()[::2] *= 2
    x.T.reshape(-1)[0] = 9  # NumPy copies for each of these three.
    x[:, :2].reshape(-1)[0] = 9
    x.ravel()[::2].ravel()[0] = 9
    x[:, ::2].reshape(-1)[1] = 3  # These strides can be merged.
    x.flatten()[0] = 9


def with_overlap(x):
    x[1:] = x[:-1]
    x[:, ::-1] += x
    x[0], x[1] = x[1], x[0]


def into_new_arrays(x):
    z = np.zeros(4)
    alias = z
    z += x[0]
    out = np.empty((2, 4), np.float32)
    out[0], out[1] = alias, 3
    ints = np.ones(4, int)
    ints[:] = 10 * x[1]
    return out, ints, np.array([x[0, 0], 2])


def with_out_and_where(x):
    y = np.ones_like(x)
    assert np.exp(x, out=y, where=x > 0) is y
    np.add(x[0], 1, x[1])
    np.sum(y, axis=0, out=x[2])
    np.clip(y, 1.5, 2, y)
    np.copyto(y[0], 5, where=x[0] < 0)
    return y


def with_elements_as_copies(x):
    corner, row = x[0, 0], x[0]
    total = same = x.sum()
    total += 1
    x[0, 0] = 5
    corner *= 2
    return corner, row * 1, total, same


def with_copies_and_non_copies(x):
    np.asarray(x)[0] = 1
    np.array(x)[1] = 2
    x.astype(x.dtype)[1] = 2
    x.astype(x.dtype, copy=False)[2] = 3
    np.ascontiguousarray(x)[0, 0] = 4
    np.ascontiguousarray(x.T)[0, 1] = 5
    (+x)[0] = 6


def through_rows_and_pieces(x):
    for n, row in enumerate(x):
        row += n
    left, right = np.split(x, 2, axis=1)
    left[...] = right * 2
    np.flip(x)[0].fill(8)


def through_masks(x):
    y = np.zeros_like(x)
    positive = x > 0
    y[positive] = np.log(x[positive]) * 2 + x[x > 0]
    x[x < -0.5] = 0
    x[positive] *= 2
    x[x[:, 0] > 0] += np.arange(4)
    y[:, x[0] > 0] = -1
    picked = x[positive]
    return y, picked.sum(), picked.mean(), np.min(picked), picked.max(), picked.std(), picked.size, len(picked)


PROGRAMS = [
    through_nested_views,
    through_reshapes,
    with_overlap,
    into_new_arrays,
    with_out_and_where,
    with_elements_as_copies,
    with_copies_and_non_copies,
    through_rows_and_pieces,
    through_masks,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_writes_act_as_in_numpy(program):
    agrees(program, grid(3, 4))


def test_writes_reach_the_arguments_on_each_target(target):
    compiled = cinn.jit(through_nested_views)
    x, expected = cinn.device_put(grid(3, 4)), grid(3, 4)
    compiled(x), through_nested_views(expected)
    assert_same(cinn.device_put(x, "cpu"), expected)


STEPS = st.lists(
    st.sampled_from(["T", "[::2]", "[1:]", "[..., ::-1]", "[None]", "flat", "ravel", "halves"]), max_size=4
)


@settings(max_examples=60)
@given(STEPS, st.sampled_from("CF"))
def test_any_chain_of_views_shares_memory_exactly_when_numpy_does(steps, order):
    moves = {
        "T": lambda v: v.T,
        "[::2]": lambda v: v[::2],
        "[1:]": lambda v: v[1:],
        "[..., ::-1]": lambda v: v[..., ::-1],
        "[None]": lambda v: v[None],
        "flat": lambda v: v.reshape(-1),
        "ravel": lambda v: v.ravel(),
        "halves": lambda v: v.reshape(2, -1) if v.size and v.size % 2 == 0 else v,
    }

    def program(x):
        view = x
        for step in steps:
            view = moves[step](view)
        view += 1
        return view * 1

    agrees(program, np.array(grid(4, 2, 3), order=order))


def test_a_write_through_a_reshape_depends_on_the_arguments_layout():
    def program(x):
        x.reshape(-1)[1] = 9

    compiled = agrees(program, grid(2, 3))
    agrees(program, np.asfortranarray(grid(2, 3)), compiled=compiled)


def test_a_write_is_refused_where_numpy_might_have_made_a_view():
    def program(x):
        y = np.cos(x.T)
        y.T.reshape(-1)[0] = 1
        return y

    with pytest.raises(UnsupportedError, match="reshape of the other"):
        cinn.jit(program, strict=True)(grid(2, 3))


def add_then_read(a, b):
    a += 1
    return b * 1


def test_one_array_passed_twice_is_one_array():
    compiled, x = cinn.jit(add_then_read), np.zeros(3)
    assert compiled(np.zeros(3), np.zeros(3)).tolist() == [0, 0, 0]
    assert compiled(x, x).tolist() == [1, 1, 1]
    assert compiled(np.zeros(3), np.zeros(3)).tolist() == [0, 0, 0]


def test_overlapping_arguments_of_two_dtypes_are_refused_only_if_they_share_an_element():
    compiled, x = cinn.jit(add_then_read, strict=True), np.zeros(6)
    compiled(x[::2], x[1::2].view(np.int64))
    with pytest.raises(UnsupportedError, match="`a`, which overlaps the argument `b`"):
        compiled(x[:3], x[2:5].view(np.int64))
    assert x.tolist() == [1, 0, 1, 0, 1, 0]


def test_a_read_only_argument_is_not_written_to():
    compiled, frozen = cinn.jit(add_then_read), np.zeros(3)
    compiled(np.zeros(3), np.zeros(3))
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        compiled(frozen, np.zeros(3))


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda x: np.broadcast_to(x, (2, 3)).__setitem__(0, 1), ValueError),
        (lambda x: x.astype(int).__iadd__(x), TypeError),
        (lambda x: x.__iadd__(np.ones((2, 3))), ValueError),
        (lambda x: operator.setitem(x.sum(), (), 1), TypeError),
        (lambda x: x.__setitem__(3, 1), IndexError),
        (lambda x: x.__setitem__(0, 1j), TypeError),
    ],
)
def test_a_bad_write_raises_what_numpy_raises(write, error):
    with pytest.raises(error):
        cinn.jit(write)(grid(3))


def test_grad_keeps_writes_to_its_arguments_to_itself():
    def loss(x, scratch):
        scratch += x
        x *= scratch
        return x.sum()

    x, scratch = grid(3), np.ones(3)
    assert_same(cinn.grad(loss)(x, scratch), 1 + 2 * grid(3))
    assert_same(cinn.jit(cinn.grad(loss))(x, scratch), 1 + 2 * grid(3))
    assert_same((x, scratch), (grid(3), np.ones(3)))


def test_grad_passes_on_a_write_to_a_captured_array():
    log = np.zeros(3)

    def loss(x):
        log[:] = x * x
        return log.sum()

    assert_same(cinn.grad(loss)(grid(3)), 2 * grid(3))
    assert_same(log, grid(3) ** 2)


def test_vmap_refuses_a_write_to_a_captured_array():
    total = np.zeros(3)
    with pytest.raises(UnsupportedError, match="`vmap` writes to an array from outside"):
        cinn.vmap(lambda row: total.__iadd__(row))(grid(2, 3))
    assert not total.any()


def test_no_nan_from_outside_a_mask_reaches_the_gradient():
    gradient = cinn.jit(cinn.grad(lambda x: np.sqrt(x[x > 0]).sum()))(np.array([-1.0, 0.0, 4.0]))
    assert gradient.tolist() == [0, 0, 0.25]


def test_the_extreme_of_an_empty_selection_raises():
    with pytest.raises(ValueError, match="empty selection"):
        cinn.jit(lambda x: x[x > 5].max())(grid(3))


@pytest.mark.parametrize("use", [lambda x: x[x > 0], lambda x: x[x > 0][1:].sum(), lambda x: x[x > 0] + x[x < 0]])
def test_a_selection_whose_length_is_needed_is_refused(use):
    with pytest.raises(ConcretizationError, match="boolean selection"):
        cinn.jit(use, strict=True)(grid(4))


def test_overlapping_arguments_share_their_memory_wherever_they_lie():
    def program(a, b, c):
        a += b
        c[0] = a.sum()
        return b * 1

    def story(jit):
        f, x = jit(program), np.arange(8.0)
        for shift in (0, 2, 0):
            yield f(x[shift + 1 : shift + 4], x[shift : shift + 3], x[::-3]), x
        yield f(grid(3), grid(3), grid(3))

    tells_the_same(story)


def test_a_view_that_is_stored_stays_a_view():
    def begin(state, x):
        state["all"] = np.outer(x, x)
        state["q"], state["p"] = state["all"]
        state["turned"] = state["all"].T[::-1]

    def step(state):
        state["q"] += state["p"]
        state["turned"] *= 2
        return state["all"].sum()

    def story(jit):
        state = {}
        jit(begin)(state, grid(2))
        yield jit(step)(state), state

    tells_the_same(story)


def test_a_write_to_an_array_that_overlaps_itself_is_refused():
    compiled = cinn.jit(lambda x: x.__setitem__(0, 5), strict=True)
    compiled(np.zeros(3))
    with pytest.raises(UnsupportedError, match="elements overlap"):
        compiled(np.lib.stride_tricks.as_strided(np.zeros(3), (3,), (0,)))


def test_the_bytes_of_a_byte_swapped_argument_are_not_viewed():
    compiled = cinn.jit(lambda x: x.view(np.uint8), strict=True)
    assert_same(compiled(grid(2)), grid(2).view(np.uint8))
    with pytest.raises(UnsupportedError, match="not in this machine's order"):
        compiled(grid(2).astype(np.dtype(float).newbyteorder()))


@pytest.mark.parametrize("shape", [(0,), (0, 2), (3, 0)])
def test_an_empty_axis_of_a_mask_fits_any(shape):
    def program(x, mask):
        x[mask] = 7
        np.add.at(x, mask, 1)
        return x[mask], x[mask].sum()

    agrees(program, grid(3, 2), np.zeros(shape, bool))
    with pytest.raises(IndexError, match="does not fit"):
        cinn.jit(program)(grid(3, 2), np.zeros((0, 5), bool))


def test_a_mask_of_rank_0_selects_all_or_nothing():
    def program(x):
        chosen, first = x.sum() > 0, np.array(x[0])
        x[chosen] *= 2
        first[first < 0] = first[first < 0] ** 2
        return first, x[chosen].sum(), len(x[chosen])

    agrees(program, -grid(3), compiled=agrees(program, grid(3)))


def test_the_columns_of_a_selection_can_be_permuted_and_its_length_read():
    def program(f, wall):
        f[wall, :] = f[wall, :][:, [2, 0, 1]]
        return f[wall].shape

    agrees(program, grid(2, 2, 3), grid(2, 2) > 0.5)


def deposits(x, table):
    cells = (3 * x).astype(int)
    inside = abs(cells) < 2
    counts = np.zeros((2, 2))
    counts[cells[inside], cells[inside] % 2] = x[inside]
    counts[cells[inside]] += 1
    return counts


def narrows(x, table):
    places = np.where(x > 0)[0]
    table[places[x[places] < 0.85]] = 0
    return x[x > 0][x[x > 0] < 0.9].sum(), table[x > 0].ravel().max(initial=0), table[x > 0].reshape(-1).sum()


def scatters(x, table):
    rows = table[x > 0]
    rows = rows - rows.sum(0, keepdims=True)
    table.T[:, x > 0] /= x[x > 0]
    return rows.T @ rows, np.dot(rows.T, x[x > 0]), rows.sum(keepdims=True)


@pytest.mark.parametrize("program", [deposits, narrows, scatters])
def test_selections_serve_as_indices_masks_and_matrices(program):
    agrees(program, -abs(grid(7)), grid(7, 2), compiled=agrees(program, grid(7), grid(7, 2)))


def test_only_a_selected_index_can_be_out_of_bounds():
    compiled = cinn.jit(lambda x, places: x.__setitem__(places[places < 9], 1))
    compiled(np.zeros(2), np.array([-2, 9]))
    with pytest.raises(IndexError):
        compiled(np.zeros(2), np.array([2, 9]))


def test_the_covariance_of_an_empty_selection_is_nan():
    assert np.isnan(cinn.jit(lambda x: np.cov(x[x > 9]))(grid(3)))
