"""Whatever is computed from Sizes holds for all values that meet the conditions."""

import itertools
import math
import operator
import random

import pytest

from cinn.prim.symbolic.algebra import common_factor
from cinn.prim.symbolic.formulas import evaluate
from cinn.prim.symbolic.sizes import Size, Sizes, at_least_zero, exactly_divided, least

OPERATIONS = [
    *[operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, least] * 2,
    max,
    lambda a, b: at_least_zero(a - b),
    lambda a, b: abs(a) + (a == b) + (a <= b) + bool(b),
    lambda a, b: math.ceil(a / b),
    lambda a, b: a.bit_length() + b**2,
    lambda a, b: exactly_divided(a, 4),
    lambda a, b: len(range(min(a, 3))),
]


def computed(seed, n, m):
    chooser, numbers = random.Random(seed), [n, m, 1, 2, 4, 6, -3]
    for _ in range(5):
        numbers.append(chooser.choice(OPERATIONS)(chooser.choice([n, numbers[-1]]), chooser.choice(numbers)))
    return numbers[7:]


def test_formulas_give_what_ints_give_wherever_the_conditions_hold():
    compared = 0
    for seed in range(600):
        sizes = Sizes()
        try:
            results = computed(seed, sizes.add("n", seed % 11), sizes.add("m", 5))
        except ZeroDivisionError:
            continue
        sizes.close()
        for n, m in itertools.product((0, 1, 2, 3, 8, 13), (0, 1, 5, 6)):
            if sizes.allow(values := {"n": n, "m": m}):
                try:
                    expected = computed(seed, n, m)
                except ZeroDivisionError:  # A symbol cancels, as in n // n.
                    continue
                assert [evaluate(x.formula, values) if type(x) is Size else x for x in results] == expected, seed
                compared += 1
    assert compared > 4000


def test_equal_polynomials_are_equal_with_no_condition():
    sizes = Sizes()
    n, m = sizes.add("n", 3), sizes.add("m", 3)
    assert (n + 1) * (m - 2) == m * n + m - 2 * n - 2
    assert (6 * n * m + 3 * m) // (2 * n + 1) == 3 * m and (8 * n + 3) % 4 == 3
    assert at_least_zero(at_least_zero(n - 1) - 1) == at_least_zero(n - 2)
    assert least(n, 2) + at_least_zero(n - 2) == n and n * m + 1 > 0
    assert common_factor(4 * n, 8 * n * m) == 4 * n and common_factor(6 * n, 4) == 2
    assert not sizes.conditions


@pytest.mark.parametrize("use", [int, float, range, lambda n: [0] * n, lambda n: n == 5, lambda n: 1 << n, math.isqrt])
def test_a_use_that_needs_the_value_pins_it(use):
    sizes = Sizes()
    use(sizes.add("n", 5))
    sizes.close()
    assert sizes.pinned == {"n"} and [n for n in range(9) if sizes.allow({"n": n})] == [5]


def test_sizes_are_simplified_and_bounded_as_indices_are():
    sizes = Sizes()
    n = sizes.add("n", 21)
    assert n // 2 // 4 == n // 8 and (n + 7) // 4 >= 1 and n * n + 2 > 1
    assert not sizes.conditions


def test_a_formula_may_outgrow_a_float():
    sizes = Sizes()
    n = sizes.add("n", 3)
    huge = (n * 10**400 + n) // 7 - 10**500
    assert huge < 0 and evaluate(huge.formula, {"n": 4}) == (4 * 10**400 + 4) // 7 - 10**500
