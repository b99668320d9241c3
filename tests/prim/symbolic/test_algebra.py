import itertools
import random

import pytest

from cinn.prim.symbolic.algebra import Symbol, bounds, flatten, stride, substitute, unflatten
from cinn.prim.symbolic.sizes import Sizes

i, j, k = Symbol("i", 6), Symbol("j", 4), Symbol("k", 5)
POINTS = [dict(zip((i, j, k), point)) for point in itertools.product(range(6), range(4), range(5))]


def random_expression(rng, depth):
    """An index, and the same arithmetic on plain integers."""
    if not depth:
        leaf = rng.choice([i, j, k, i, j, k, rng.randint(-9, 9)])
        return leaf, lambda point: point.get(leaf, leaf)
    (a, f), (b, g) = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    n, d = rng.choice([-4, -1, 2, 3, 4, 5, 8, 20]), rng.choice([1, 2, 3, 4, 5, 8, 10, 20])
    return rng.choice([
        lambda: (a * n + b, lambda p: f(p) * n + g(p)),
        lambda: (a - b, lambda p: f(p) - g(p)),
        lambda: (a // d, lambda p: f(p) // d),
        lambda: (a % d, lambda p: f(p) % d),
        lambda: (a // d * d + a % d + b, lambda p: f(p) + g(p)),
    ][: 6 if depth < 3 else 5])()  # fmt: skip


@pytest.mark.parametrize("seed", range(4))
def test_simplified_indices_and_their_bounds_agree_with_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(120):
        index, plain = random_expression(rng, rng.randint(1, 4))
        low, high = bounds(index)
        for point in rng.sample(POINTS, 25):
            assert low <= substitute(index, point) == plain(point) <= high, index


def test_a_reshape_and_its_inverse_leave_no_division():
    position = flatten((i, j, k), (6, 4, 5))
    assert unflatten(position, (6, 4, 5)) == (i, j, k)
    assert unflatten(position, (24, 1, 5)) == (4 * i + j, 0, k)
    assert flatten(unflatten(position, (8, 15)), (8, 15)) == position


def test_a_stride_is_known_only_where_the_index_is_affine():
    index = 7 * i + (j + k) % 3
    assert [stride(index, i), stride(index, j), stride(5, i)] == [7, None, 0]


def test_a_symbolic_size_serves_as_an_extent_and_a_stride():
    sizes = Sizes()
    batch = sizes.add("batch", 5)
    row, column = Symbol("row", 7), Symbol("column", batch)
    position = row * batch + column
    assert (position // batch, position % batch, stride(position, row)) == (row, column, batch)
    assert not sizes.pinned
