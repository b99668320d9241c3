"""The last resort: a function that cannot be captured runs as plain Python, with one warning."""

import enum
import queue
import types
import typing
import warnings

import numpy as np
import pytest
import scipy.optimize

import cinn
from cinn.errors import UnsupportedError
from cinn.prim.base import limits
from cinn.tracer.staging import stages
from tests.tracer.agreement import assert_same, grid, tells_the_same

CALLS = 0


def warned(story):
    """The warnings of a story, which must be as it is without `jit`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tells_the_same(story)
    assert all(warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


def count():
    global CALLS
    CALLS += 1
    return CALLS


def long_loop(x):
    for i in iter(range(400)):
        x[i % 3] += 1


def many_branches(x):
    seen = set()
    for i in range(40):
        if x[i % 3] > 0:
            x[i % 3] -= 0.25
            seen.add(i)


def errors_on(x):
    with np.errstate(all="raise"):
        x += 1


def own_class(x):
    Settings.k += 1
    x += Settings.k


class Settings:
    k = 0


OBSTACLES = {
    "global": (lambda x: x.__iadd__(count()), "global `CALLS`"),
    "class": (own_class, "Settings.k"),
    "long loop": (long_loop, "more than 500 operations"),
    "branches": (many_branches, "more than 12 times"),
    "errstate": (errors_on, "errstate"),
    "C function": (lambda x: x.__iadd__(len(memoryview(x))), "TypeError"),
}


@pytest.mark.parametrize("has_effects", [False, True])
@pytest.mark.parametrize("case", OBSTACLES)
def test_python_takes_over_and_nothing_happens_twice(case, has_effects, monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 500)
    monkeypatch.setattr(stages, "MOST_STAGES", 12)
    obstacle, cause = OBSTACLES[case]

    def story(jit):
        globals()["CALLS"] = Settings.k = 0
        items, steps = queue.SimpleQueue(), 0

        def f(x, state):
            nonlocal steps
            steps += 1
            view, picked, made = x[1:], x[x > 0], types.SimpleNamespace(twice=2 * x)
            state.rows.append(view.sum())
            for row in state.rows[:2]:
                x[0] += row
                if has_effects:
                    items.put(x.sum())
                obstacle(x)
                steps += 1
                state.last = made
            view *= 2
            return view, picked, made.twice, steps

        f, x, state = jit(f), grid(3), types.SimpleNamespace(rows=[1.0])
        for _ in range(3):
            result = f(x, state)
            yield result, result[0].base is x, x, state, steps, CALLS, Settings.k
        yield [items.get() for _ in range(items.qsize())]

    (message,) = warned(story)
    assert "`f` runs as plain Python, because of test_plain.py:" in message and cause in message


def test_a_callback_that_counts_is_counted():
    def story(jit):
        trials = []

        def f(x):
            calls = 0

            def gap(t):
                nonlocal calls
                calls += 1
                trials.append(t)
                return t**3 - x[0]

            roots = [scipy.optimize.brentq(gap, -9, 9 + k) for k in range(2)]
            return roots, calls, len(trials)

        f = jit(f)
        yield [f(grid(2) + k) for k in range(3)], trials

    (message,) = warned(story)
    assert "brentq` changes" in message


def test_a_change_that_only_a_later_call_makes_is_seen():
    def story(jit):
        misses = 0

        def gap(t, goal):
            nonlocal misses
            if goal > 2:
                misses += 1
            return t - goal

        def f(x):
            before = misses
            return [scipy.optimize.brentq(gap, -9, 9, (x[0],)) + misses - before for _ in range(2)], misses

        f = jit(f)
        yield [f(np.array([k])) for k in (1.0, 2.0, 3.0, 1.0, 4.0)]

    assert len(warned(story)) == 1


def test_a_function_whose_paths_never_repeat_stops_being_traced():
    def f(x):
        return {float(x[0]): 1}, x * 2

    compiled = cinn.jit(f)
    with pytest.warns(UserWarning, match="keeps differing") as caught:
        for k in range(60):
            assert_same(compiled(np.full(2, k + 0.5)), f(np.full(2, k + 0.5)))
    assert len(caught) == 1 and compiled.cache_info().misses < 20


def test_the_traces_that_were_made_before_still_serve():
    def f(x, checked):
        with np.errstate(all="raise" if checked else "ignore"):
            return x.__class__.__name__

    compiled = cinn.jit(f)
    assert compiled(grid(2), False) == "Tracer"
    with pytest.warns(UserWarning, match="errstate"):
        assert compiled(grid(2), True) == "ndarray"
    assert [compiled(grid(2), checked) for checked in (False, True)] == ["Tracer", "ndarray"]


def test_an_error_of_the_functions_own_is_raised_with_no_warning():
    compiled = cinn.jit(lambda x, name: getattr(x, name))
    with pytest.raises(AttributeError, match="nothing"):
        compiled(grid(2), "nothing")
    assert compiled(grid(2), "ndim") == 1 and compiled.cache_info().misses == 1


def test_a_function_that_needs_tracers_is_refused_and_not_left_to_python():
    def f(x):
        y = x.at[0].set(1)
        with np.errstate(all="raise"):
            return y

    with pytest.raises(UnsupportedError, match="errstate"):
        cinn.jit(f)(grid(2))


def test_an_inner_function_may_be_strict():
    inner = cinn.jit(lambda x: np.unique(x), strict=True)
    with pytest.raises(TypeError, match="unique"):
        cinn.jit(lambda x: inner(x) + 1)(grid(3))


class Noise(enum.Enum):
    WHITE = 1

    def sample(self):
        return np.random.rand(2)


class Walker(typing.NamedTuple):
    scale: float

    def sample(self):
        return self.scale * np.random.rand(2)


@pytest.mark.parametrize(("source", "warnings_"), [(Noise.WHITE, 1), (Walker(2.0), 0)])
def test_a_method_that_is_not_followed_does_not_draw_only_once(source, warnings_):
    def story(jit):
        np.random.seed(0)
        f = jit(lambda x: x + source.sample())
        yield [f(grid(2)) for _ in range(3)], np.random.rand()

    assert len(warned(story)) == warnings_
