import itertools
import math
import operator

import pytest

from cinn.prim.symbolic import intervals

INTERVALS = list(itertools.combinations_with_replacement([-math.inf, -3, 0, 2, 5, math.inf], 2))
RULES = {
    "sum": (lambda x, y: 2 * x - 3 * y + 1, lambda a, b: intervals.weighted_sum([(a, 2), (b, -3)], 1)),
    "product": (operator.mul, intervals.multiplied),
    "quotient": (lambda x, _: x // 4, lambda a, _: intervals.floor_divided(a, 4)),
    "remainder": (lambda x, y: x % y if y else 0, lambda _, b: intervals.remainder(b)),
    "minimum": (min, intervals.minimum),
    "maximum": (max, intervals.maximum),
    "either": (lambda x, y: x if (x + y) % 2 else y, intervals.either),
    "and": (operator.and_, intervals.bitwise_and),
}


@pytest.mark.parametrize("name", RULES)
def test_an_interval_holds_every_result(name):
    operation, rule = RULES[name]
    for a, b in itertools.product(INTERVALS, repeat=2):
        for x, y in itertools.product(*([n for n in range(-9, 10) if low <= n <= high] for low, high in (a, b))):
            low, high = rule(a, b)
            assert low <= operation(x, y) <= high, (a, b, x, y)
