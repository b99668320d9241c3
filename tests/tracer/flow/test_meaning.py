"""Python's loops and branches compile, with `strict=True`, and mean what they do in Python.

PYTEST_DONT_REWRITE, since a function's source must be that of its code.
"""

import copy
import dataclasses
import itertools
import math
import types

import numpy as np
import pytest

import cinn
from tests.tracer.agreement import grid

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def leaves(x):
    if isinstance(x, dict) or hasattr(x, "__dict__"):
        return leaves(list((x if isinstance(x, dict) else vars(x)).items()))
    return [len(x), *(leaf for item in x for leaf in leaves(item))] if isinstance(x, tuple | list) else [x]


def assert_alike(got, want):
    """A number may be Python's or NumPy's."""
    for a, b in zip(leaves(got), leaves(want), strict=True):
        if b is None or isinstance(b, str):
            assert type(a) is type(b) and a == b
        else:
            assert np.shape(a) == np.shape(b) and (not isinstance(b, np.ndarray) or a.dtype == b.dtype)
            np.testing.assert_allclose(a, b, rtol=1e-12, atol=1e-14)


def vectors():
    return [grid(20), -np.abs(grid(20)), 3 * grid(20)[::-1].copy()]


@program
def exits_and_else(x):
    marks = np.zeros(len(x), np.int32)
    for i in range(len(x)):
        if x[i] < -0.9:
            continue
        for j in range(i):
            if x[j] > x[i] + 1:
                marks[i] = j
                break
        else:
            marks[i] = -1
            if x[i] > 2:
                break
    else:
        marks[0] += 100
    return marks, i


@program
def returns_from_a_nest(x):
    for i, a in enumerate(x):
        j = i
        while (j := j + 1) < len(x):
            if a * x[j] < -4:
                return i, j
            x[j] *= 1.01
    return None


@program
def short_circuits(x):
    runs, calls = np.zeros(len(x), int), [0]

    def read(i):
        calls[0] += 1
        return x[i]

    for i in reversed(range(len(x))):
        j = i
        while j < len(x) and not -0.2 < read(j) < 0.2:
            j += 1
        runs[i] = (j - i) or -1
    return runs, calls


@program
def types_that_depend_on_the_run(x):
    narrow, small = x.astype(np.float32), (x * 40).astype(np.int8)
    out, total, scale, best = np.zeros(len(x)), 0, 0.1, None
    for i in range(len(x)):
        if x[i] > 0.5:
            scale, total = narrow[i], total + narrow[i]
        level = small[i] if x[i] > 0 else 100
        out[i] = scale + (level + 100 if x[i] <= 0 else 0)
        if x[i] > 0.9 and (best is None or x[i] > best):
            best = x[i]
    return out, total, best


@program
def a_sum_that_starts_as_a_number(x):
    rows, total, out = x.reshape(10, 2), 0, np.zeros((10, 2))
    for row in rows:
        total = total + row
    for i in range(10):
        part = 0
        for j in range(i):
            part += rows[j]
        out[i] = part
    return total, out


@program
def swapped_buffers(x):
    old, new = x, np.zeros_like(x)
    while np.ptp(old) > 1:
        new[:] = 0.5 * old + 0.25 * (np.roll(old, 1) + np.roll(old, -1))
        old, new = new, old
    old[0] = 9
    return new.copy(), old is x


@program
def a_name_that_may_stay_the_argument(x):
    y = x
    while y.max() > 0.95:
        y = y / 2
    y[1] = 5
    x[2] = 6
    return y + 0


@program
def a_view_across_steps(x):
    a = x.reshape(10, 2)
    best = a[0]
    for i in range(1, len(a)):
        if a[i].sum() > best.sum():
            best = a[i]
        a[i - 1] *= 0.5
        best[0] += 0.125
    return best.copy()


@program
def lists_that_grow_and_shrink(x):
    stack, pairs, rows = [0], [], []
    for i in range(1, len(x)):
        while stack and x[stack[-1]] < x[i]:
            pairs.append((stack.pop(), x[i]))
        stack.append(i)
        if x[i] > 0:
            rows.append(x[:2] * i)
    return stack, pairs, np.array(rows), len(pairs), sum(stack)


@program
def lists_as_tables(x):
    counts, moves = [0] * 3, ((1, 0), (0, 1), (-1, -1))
    place = np.zeros(2, int)
    for value in x:
        kind = 0 if value > 0.5 else 1 if value > -0.5 else 2
        counts[kind] += 1
        dx, dy = moves[kind]
        place += (dx, dy)
    return counts, place


@dataclasses.dataclass
class Walker:
    place: float = 0.0
    turns: int = 0

    def step(self, push):
        if push * self.place < 0:
            self.turns += 1
            return
        self.place += push


@program
def objects_and_closures(x):
    walker, gain, state = Walker(), 1.0, {"last": 0.0}
    late = lambda v: v * gain  # noqa: E731
    for value, weight in zip(x, x[::-1]):
        if weight < 0:
            gain *= 1.5
        walker.step(late(value) - state["last"])
        state = {"last": value}
    return walker, late(1.0), state


@program
def comprehensions(x):
    sums = [sum(x[j] * j for j in range(i) if x[j] > 0) for i in range(len(x))]
    return np.array(sums, float), any(v > 2 for v in x), all(v < 0 for v in x), max(x), sum(x)


@program
def other_ways_to_count(x):
    a, total = x.reshape(4, 5), 0.0
    for i, j in np.ndindex(a.shape):
        total = 0.5 * total + a[i, j]
    for i, j in itertools.product(range(4), range(1, 5)):
        a[i, j] += math.sin(a[i, j - 1])
    for k in range(17, int(x[0] * 3), -3):
        total += 2**-k * x[k]
    return total


class Base:
    def scaled(self, v):
        return 2 * v


class Derived(Base):
    def __init__(self):
        self.__count = 0

    def scaled(self, v):
        for _ in range(9):
            if v > 0.1:
                self.__count += 1
                v = super().scaled(v) - 1
        return v + self.__count


@program
def methods_with_private_names(x):
    return Derived().scaled(x[0])


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda f: f.__name__)
def test_a_program_compiles_whole_and_agrees_with_python(function, target):
    compiled = cinn.jit(function, strict=True)
    for x in vectors():
        ours, theirs = x.copy(), x.copy()
        assert_alike((compiled(ours), ours), (function(theirs), theirs))
    assert compiled.cache_info().misses == 1


def test_a_result_is_the_argument_exactly_if_no_step_has_replaced_it():
    @cinn.jit(strict=True)
    def shrunk(x):
        while x.max() > 1:
            x = x / 2
        return x

    small, large = grid(3), 5 * grid(3)
    assert shrunk(small) is small and not np.shares_memory(shrunk(large), large)


def test_attributes_and_lists_of_an_argument_follow_each_step():
    def newton(a, log):
        x = a[0]
        while abs(x * x - a[0]) > 1e-9:
            log.steps += 1
            log.errors.append(x * x - a[0])
            x = 0.5 * (x + a[0] / x)
        return x

    compiled, ours = cinn.jit(newton, strict=True), types.SimpleNamespace(steps=0, errors=[])
    theirs, errors = copy.deepcopy(ours), ours.errors
    for a in (2.0, 1.0, 900.0, 5.0, 7.0):
        assert_alike((compiled(np.array([a]), ours), ours), (newton(np.array([a]), theirs), theirs))
    assert ours.errors is errors and compiled.cache_info().misses <= 2


def test_a_list_may_outgrow_its_first_buffer():
    def countdown(n):
        found, k = [], n[0]
        while k > 0:
            found.append(k)
            k -= 1
        return np.array(found)

    compiled = cinn.jit(countdown, strict=True)
    for n in (0, 3, 50_000):
        assert_alike(compiled(np.array([n])), countdown(np.array([n])))


class Overdrawn(Exception):
    def __init__(self, account):
        super().__init__("overdrawn")
        self.account = account


def test_raise_and_assert_give_the_users_own_errors_at_their_lines():
    def spend(stock, orders):
        assert orders.min() >= 0, "no refunds"
        for i in range(len(orders)):
            stock[i] -= orders[i]
            if stock[i] < 0:
                raise Overdrawn("main")

    compiled, stock = cinn.jit(spend, strict=True), np.full(9, 5)
    with pytest.raises(Overdrawn) as caught:
        compiled(stock, np.arange(9))
    assert type(caught.value) is Overdrawn and caught.value.account == "main" and (stock == 5).all()
    assert "raise Overdrawn" in str(caught.traceback[-1].statement)
    with pytest.raises(AssertionError, match="no refunds"):
        compiled(stock, -np.ones(9, int))
    compiled(stock, np.ones(9, int))
    assert (stock == 4).all()


def test_an_error_with_values_in_its_text_is_pythons():
    @cinn.jit
    def checked(x):
        for i in range(len(x)):
            if x[i] < 0:
                raise ValueError(f"item {i} is {x[i]:.1f}")
        return x.sum()

    assert checked(np.ones(9)) == 9
    with pytest.raises(ValueError, match=r"^item 3 is -0\.8$"):
        checked(grid(9))


def test_a_variable_that_no_step_has_set_raises():
    @cinn.jit(strict=True)
    def last_positive(x):
        for value in x:
            if value > 0:
                found = value
        return found

    assert last_positive(grid(9)) == grid(9)[-1]
    with pytest.raises(UnboundLocalError, match="found"):
        last_positive(-np.ones(9))


def test_a_mean_of_nothing_divides_by_zero_as_in_python():
    @cinn.jit(strict=True)
    def mean_of_positives(x):
        total, count = 0.0, 0
        for value in x:
            if value > 0:
                total, count = total + value, count + 1
        return total / count

    assert mean_of_positives(np.arange(9.0)) == 4.5
    with pytest.raises(ZeroDivisionError):
        mean_of_positives(-np.ones(9))


def test_an_integer_that_outgrows_64_bits_is_still_pythons():
    def series(x):
        factorial, total = 1, 0
        for k in range(1, 40):
            factorial *= k
            total = total + x**k / factorial
        return total

    np.testing.assert_allclose(cinn.jit(series)(grid(3)), np.expm1(grid(3)))
    np.testing.assert_allclose(cinn.jvp(series, (grid(3),), (np.ones(3),))[1], np.exp(grid(3)))


def test_printing_in_a_loop_happens_in_each_step_that_reaches_it(capsys):
    def report(x):
        for i in range(len(x)):
            if x[i] > 0.98:
                print(f"{i}: {x[i]:.2f}", i % 2, sep="|")

    report(grid(40))
    want, compiled = capsys.readouterr().out, cinn.jit(report)
    compiled(grid(40))
    assert want and capsys.readouterr().out == want and not cinn.explain(report, grid(40)).in_python


DRAWS = {
    "random": lambda rng, x: rng.random(),
    "uniform": lambda rng, x: rng.uniform(x, 2.0),
    "normal": lambda rng, x: rng.normal(x, 0.5) + rng.standard_normal(3).sum(),
    "exponential": lambda rng, x: rng.exponential(2.0),
    "integers": lambda rng, x: rng.integers(3_000_000_000) + rng.integers(-2, 2, endpoint=True) + rng.integers(1),
    "choice": lambda rng, x: rng.choice(7) + rng.choice([-1, 1]),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_numpys_and_leave_its_state(name, target):
    def walk(x, rng):
        out = np.zeros(len(x))
        for i in range(len(x)):
            if x[i] > -0.9:
                out[i] = DRAWS[name](rng, x[i])
        return out

    compiled, x = cinn.jit(walk, strict=True), grid(20_001 if target == "cpu" else 301)
    for seed in (1, 2):
        ours, theirs = np.random.default_rng(seed), np.random.default_rng(seed)
        np.testing.assert_allclose(compiled(x, ours), walk(x, theirs), rtol=1e-12, atol=1e-14)
        assert ours.bit_generator.state == theirs.bit_generator.state


def test_draws_in_a_loop_and_draws_by_python_share_one_stream():
    def sample(x, seed):
        rng = np.random.default_rng(seed)
        x = x + rng.gamma(2.0)
        for i in range(len(x)):
            x[i] += rng.random()
        return x + rng.permutation(len(x))

    compiled = cinn.jit(sample)
    for seed in (1, 2, 2):
        np.testing.assert_allclose(compiled(grid(300), seed), sample(grid(300), seed))
    assert compiled.cache_info().misses == 1
