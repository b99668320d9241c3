"""The prover of inequalities between run-time integers."""

import itertools
import random

from cinn.prim.symbolic.algebra import substitute
from cinn.prim.symbolic.facts import Elements, IntegerReader, differ, follows, is_inside


def test_the_limits_of_a_triangular_nest_prove_its_indices():
    reader = IntegerReader()
    n = reader.unknown((0, 2**40))
    i, outer = reader.counter(n)
    j, inner = reader.counter(i)
    assert is_inside(i - 1 - j, n, outer + inner) and differ(i, j, inner) and differ(2 * i, 2 * j + 1, ())
    assert not is_inside(i + 1, n, outer + inner) and not differ(i, j + 1, inner)


def test_another_step_has_inner_counters_of_its_own():
    reader = IntegerReader()
    (i, _), (j, _) = reader.counter(100), reader.counter(8)
    apart, overlapping = Elements((8 * i + j,), ()), Elements((7 * i + j,), ())
    later, other = reader.in_another_step([apart, overlapping], i)
    assert apart.misses(later[0], other - i - 1) and not overlapping.misses(later[1], other - i - 1)


def test_no_false_claim_is_proved():
    rng, proved = random.Random(0), 0

    def combination(terms):
        return sum((x * rng.randint(-2, 2) for x in terms), rng.randint(-3, 5))

    for _ in range(400):
        reader = IntegerReader()
        a, b = reader.unknown((-2, 3)), reader.unknown((0, 4))
        sides, choose = (combination([a, b]), combination([a, b])), rng.choice([min, max])
        extreme = reader.extreme(f"{choose.__name__}imum", *sides)
        fact, weight, rest = combination([a, b]), rng.randint(-2, 2), combination([a, b])
        if follows(extreme * weight + rest, (fact,)):
            proved += 1
            for point in itertools.product(range(-2, 4), range(5)):
                x, y, given, shift = (substitute(each, dict(zip((a, b), point))) for each in (*sides, fact, rest))
                assert given < 0 or choose(x, y) * weight + shift >= 0
    assert proved > 50
