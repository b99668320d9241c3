"""Indexing with arrays against NumPy, and what happens to an index out of range."""

import sys

import numpy as np
import pytest

import cinn
import cinn.numpy as cnp
from cinn.errors import UnsupportedError


def random_key(rng, shape):
    """A key for `shape` with at least one array, of every kind of item that NumPy takes."""
    index_shape = [(3,), (2, 3), (), (5,)][rng.integers(4)]
    items = []
    for size in shape:
        kind = rng.integers(6)
        own = tuple(1 if rng.random() < 0.3 else n for n in index_shape)[rng.integers(2) :]
        window = slice(rng.choice([None, 1, -2]), rng.choice([None, -1]), rng.choice([None, 2, -1]))
        choices = [
            slice(None),
            window,
            int(rng.integers(-size, size)),
            *[np.asarray(rng.integers(-size, size, own))] * 3,
        ]
        items += [None] * (rng.random() < 0.15) + [choices[kind]]
    if not any(isinstance(item, np.ndarray) for item in items):
        return random_key(rng, shape)
    if rng.random() < 0.3:
        at = int(rng.integers(len(items)))
        whole = isinstance(items[at], slice)
        items[at : at + whole] = [Ellipsis]
    return tuple(items)


def read_and_write(x, key, values):
    written, added = x.copy(), x.copy()
    written[key] = values
    np.add.at(added, key, values)
    return x[key], written, added


def random_cases(count):
    rng = np.random.default_rng(count)
    cases = []
    for _ in range(count):
        shape = tuple(rng.integers(2, 5, rng.integers(1, 5)))
        x, key = rng.integers(0, 99, shape), random_key(rng, shape)
        cases.append((x, key, rng.integers(100, 999, x[key].shape)))
    return cases


def test_random_keys_read_write_and_add_as_in_numpy(target):
    cases = random_cases(24)
    results = cinn.jit(lambda cases: [read_and_write(*case) for case in cases])(cases)
    for case, got in zip(cases, results):
        for g, w in zip(got, read_and_write(*case)):
            np.testing.assert_array_equal(g, w, strict=True, err_msg=str(case[1]))


def test_at_works_on_real_arrays_and_leaves_them_alone():
    for x, key, values in random_cases(300):
        before, at = x.copy(), cnp.at(x)[key]
        for g, w in zip((at.get(), at.set(values), at.add(values)), read_and_write(x, key, values)):
            np.testing.assert_array_equal(g, w, strict=True, err_msg=str(key))
        np.testing.assert_array_equal(x, before)


def test_known_masks_lists_and_bools_index_as_in_numpy(target):
    rows = np.array([True, False, True])

    def f(x):
        keys = [(rows.tolist(), [0, -1]), (True, 1), (False,), ([],), np.ix_([2, 0, 2], [1, 1]), (range(3), 0)]
        return [read_and_write(x, key, x[key] * 10 + np.arange(x[key].size).reshape(x[key].shape)) for key in keys]

    x = np.arange(12).reshape(3, 4)
    for got, want in zip(cinn.tree.leaves(cinn.jit(f)(x)), cinn.tree.leaves(f(x)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_the_last_of_many_writes_to_one_element_wins(target):
    def f(x, i, values):
        x[i] = values

    i, values = np.random.default_rng(0).integers(-7, 7, 5000), np.arange(5000.0)
    got, want = np.zeros(9), np.zeros(9)
    cinn.jit(f)(got, i, values)
    f(want, i, values)
    np.testing.assert_array_equal(got, want)


def test_an_index_out_of_range_raises_at_its_line_and_writes_nothing_back(target):
    @cinn.jit
    def f(x, i, j):
        x += 1
        first = x[i]
        x[j] = 0
        return first

    x, fine = np.zeros(4), np.array([0, -4, 3])
    with pytest.raises(IndexError, match=r"Index -5 is out of bounds for axis 0 with size 4(.|\n)*first = x\[i\]"):
        f(x, np.array([0, -5, 1]), np.array([0, 1, 9]))
    with pytest.raises(IndexError, match=r"Index 4611686018427387904 (.|\n)*x\[j\] = 0"):
        f(x, fine, np.array([0, 2**62, 1]))
    assert not x.any()
    np.testing.assert_array_equal(f(x, fine, fine), [1, 1, 1])
    with pytest.raises(IndexError, match="Index 7"):
        cinn.jit(cinn.vmap(cinn.grad(lambda x, i: x[i])))(np.ones((2, 3)), np.array([1, 7]))


def test_known_and_empty_cases_raise_while_tracing():
    with pytest.raises(IndexError, match="Index 3 is out of bounds"):
        cinn.make_graph(lambda x: x[[0, 3]])(np.ones(3))
    with pytest.raises(IndexError, match="size 0"):
        cinn.make_graph(lambda x, i: x[i])(np.ones(0), np.zeros(1, int))
    with pytest.raises(IndexError, match="cannot be broadcast"):
        cinn.make_graph(lambda x, i: x[i, i[:2]])(np.ones((3, 3)), np.zeros(3, int))
    with pytest.raises(UnsupportedError, match="may repeat"):
        cinn.make_graph(lambda x, i: np.divide.at(x, i, 2))(np.ones(3), np.zeros(3, int))


def test_indices_that_are_certain_to_fit_are_not_checked():
    def f(x, i):
        return x[np.arange(3)], x[x.argmax()], x[x.argsort()], x[i % 5], x[np.clip(i, 0, 4)], x[i & 3]

    x, i = np.ones(5), np.arange(7)
    assert "check" not in str(cinn.make_graph(f)(x, i))
    for risky in (lambda x, i: x[i % 6], lambda x, i: x[x.argmax() + 1], lambda x, i: x[i % 5 - 6]):
        assert "check" in str(cinn.make_graph(risky)(x, i))


def test_many_checks_make_one_call_which_python_never_sees_unless_it_fails():
    f = cinn.jit(lambda x, i, j: x[i] + x[j] + x[i + j], target="cpu")
    arguments = np.ones(5), np.arange(3), np.arange(3)
    assert [step.op for step in f.lower(*arguments).instructions if hasattr(step, "op")] == ["report"]
    f(*arguments)
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_filename))
    try:
        f(*arguments)
    finally:
        sys.setprofile(None)
    assert entered and not [file for file in entered if "lowering" in file]


def test_without_checks_an_index_is_clamped(target):
    def f(x, i):
        return x[i], x.at[i].add(10)

    read, added = cinn.jit(f, check_bounds=False)(np.arange(3), np.array([-9, -1, 9]))
    assert (read.tolist(), added.tolist()) == ([0, 2, 2], [10, 1, 22])
