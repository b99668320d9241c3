"""Changes to Python state inside a transform are kept, undone or refused, and never dropped or done just once."""

import collections
import functools
import itertools
import types

import numpy as np
import pytest

import cinn
from cinn import lax
from cinn.errors import UnsupportedError
from tests.tracer.agreement import assert_same

X = np.array([1.0, 2.0, 3.0])
SEEN = []


class Box:
    def __init__(self):
        self.count, self.items = 0, []

    def bump(self):
        self.count += 1

    @functools.cached_property
    def weights(self):
        return np.arange(3.0)


def changers():
    """For each kind of state, a function that changes it, and one that reads it."""
    number, items, table, queue, box, space = 0, [], {"k": 0}, collections.deque(), Box(), types.SimpleNamespace(n=0)
    members, numbers, counter, nested = set(), iter([5, 6, 7, 8, 9]), itertools.count(), {"deep": ([],)}
    generator = (1 for _ in range(9))

    def count():
        nonlocal number
        number += 1

    return {
        "variable": (count, lambda: number),
        "list": (lambda: items.append(1), lambda: len(items)),
        "dict": (lambda: table.update(k=table["k"] + 1), lambda: table["k"]),
        "deque": (lambda: queue.append(1), lambda: len(queue)),
        "set": (lambda: members.add(len(members)), lambda: len(members)),
        "method": (box.bump, lambda: box.count),
        "list in an object": (lambda: box.items.append(1), lambda: len(box.items)),
        "namespace": (lambda: setattr(space, "n", space.n + 1), lambda: space.n),
        "nested": (functools.partial(lambda d: d["deep"][0].append(1), nested), lambda: len(nested["deep"][0])),
        "iterator": (lambda: next(numbers), lambda: next(numbers)),
        "counter": (lambda: next(counter), lambda: next(counter)),
        "generator": (lambda: next(generator), lambda: len(list(generator))),
        "global": (lambda: SEEN.append(1), lambda: len(SEEN)),
    }


REFUSING = {
    "fori_loop": lambda g, x: lax.fori_loop(0, 3, lambda i, x: g(x), x),
    "scan": lambda g, x: lax.scan(lambda c, row: (c, g(row)), 0.0, x)[1],
    "while_loop": lambda g, x: lax.while_loop(lambda x: g(x)[0] < 0, lambda x: x + 1, x),
    "cond": lambda g, x: lax.cond(x[0] < 0, g, lambda x: x, x),
    "vmap": lambda g, x: cinn.vmap(g)(x),
    "grad in a loop": lambda g, x: lax.map(cinn.grad(g), x),
}
KEEPING = {
    "checkpoint": (lambda g, x: cinn.checkpoint(g)(x), None),
    "grad": (lambda g, x: cinn.grad(lambda x: g(x).sum())(x), lambda g, x: g(np.ones(3))),
    "apply_along_axis": (lambda g, x: np.apply_along_axis(g, 1, x[:, None]), None),
    "vectorize": (lambda g, x: np.vectorize(g)(x), None),
}


def program(kind, transform):
    def f(x):
        change, read = changers()[kind]
        return transform(lambda x: (change(), x)[1], x) * read()

    return f


@pytest.mark.parametrize("kind", changers())
@pytest.mark.parametrize("name", REFUSING)
def test_a_function_that_may_run_many_times_or_never_cannot_change_state(name, kind):
    cause = "the next item" if kind in ("iterator", "counter", "generator") else r"changes .* from outside it"
    with pytest.raises(UnsupportedError, match=cause):
        cinn.jit(program(kind, REFUSING[name]))(X)


@pytest.mark.parametrize("kind", changers())
@pytest.mark.parametrize("name", KEEPING)
def test_other_transforms_change_state_as_often_as_python_does(name, kind):
    ours, theirs = KEEPING[name]
    SEEN.clear()
    want = program(kind, theirs or ours)(X)
    SEEN.clear()
    assert_same(cinn.jit(program(kind, ours))(X), want)


def test_a_body_may_change_its_own_state_and_may_put_back_what_it_changes():
    def f(x, box):
        def body(i, x):
            terms, box.count = [x], 5
            terms.append(x * box.count + box.weights)
            box.count = before
            return sum(terms)

        before = box.count
        return lax.fori_loop(0, 2, body, x) + box.weights

    assert_same(cinn.jit(f)(X, Box()), 36 * X + 8 * np.arange(3.0))


@pytest.mark.parametrize("outer", [lambda f: f, cinn.jit])
def test_arrays_that_a_checkpoint_stores_have_their_derivatives(outer, target):
    def step(state, history):
        history.append(state["u"][1:])
        state["u"] = state["u"] ** 2
        return state["u"]

    def loss(x):
        state, history = {"u": x}, []
        for _ in range(2):
            cinn.checkpoint(step)(state, history)[0] *= 2
        return state["u"].sum() + history[1].sum()

    assert_same(outer(cinn.grad(loss))(X), np.array([32.0, 36, 114]))


def test_a_differentiated_function_keeps_what_it_stores_in_a_captured_list(target):
    history = []
    slope = cinn.jit(cinn.grad(lambda x: (history.append(x * 2), (x**2).sum())[1]))
    slope(X), slope(X + 1)
    assert_same(history, [2 * X, 2 * X + 2])


def test_eval_shape_changes_nothing():
    def f(x):
        items = []
        cinn.eval_shape(lambda x: items.append(x), x)
        return x * len(items)

    assert not cinn.jit(f)(X).any()


def test_carries_that_overlap_in_some_steps_only_are_refused():
    def parted(i, pair):
        pair[0][0] += 1
        return pair[0], pair[1] * 2

    def tied(i, pair):
        pair[0][0] += 1
        return pair[0], pair[0]

    for body, start in ((parted, lambda x: (x, x)), (tied, lambda x: (x, x * 2))):
        with pytest.raises(UnsupportedError, match="in some steps only"):
            cinn.jit(lambda x, body=body, start=start: lax.fori_loop(0, 2, body, start(x)))(X)
    halves = cinn.jit(lambda x: lax.fori_loop(0, 2, parted, (x[:1], x[1:])))(X)
    assert_same(halves, (np.array([3.0]), np.array([8.0, 12])))
