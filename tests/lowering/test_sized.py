"""Programs with symbolic sizes give the evaluator's results at every size."""

import numpy as np
import pytest

from cinn.lowering.compiler import LoweredGraph
from cinn.lowering.cpu.llvm.host import HOST, pretend
from cinn.lowering.targets import find_target
from cinn.prim.base.errors import CinnError
from cinn.prim.core.evaluator import evaluate
from cinn.prim.transforms.specialise import specialise
from tests.lowering.sized_programs import sized_program

SIZES = (17, 0, 1, 2, 5, 19, 64, 1000)
MOST_ELEMENTS = 200_000


def check(seed, target, sizes):
    """Gives the number of sizes that were compared."""
    graph, arrays_for = sized_program(seed)
    executable, compared = LoweredGraph(graph, find_target(target)).compile(), 0
    for n in sizes:
        values = dict(zip(graph.sizes.values, (n, (7 * n + seed) % 23)))
        try:
            fixed = specialise(graph, values)
        except CinnError:  # The maximum of nothing, or an index into it.
            continue
        every = [*fixed.inputs, *(y for node in fixed.nodes for y in node.outputs)]
        if graph.sizes.allow(values) and max(x.size for x in every) <= MOST_ELEMENTS:
            arrays, compared = arrays_for(fixed), compared + 1
            for got, want in zip(executable(*arrays), evaluate(fixed, *arrays), strict=True):
                np.testing.assert_array_equal(got, want, f"seed {seed} at {values}", strict=True)
    # A size that is not passed as an argument is always right, and so would hide a fault in the way that they are.
    assert not [each.why for each in executable.templates if each.why and "cannot go on" in each.why]
    return compared


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs_on_the_cpu(first):
    assert sum(check(seed, "cpu", SIZES) for seed in range(first, first + 10)) > 50


@pytest.mark.skipif(not HOST.can_run("avx2"), reason="it runs AVX2 code")
def test_random_programs_without_masked_vectors():
    with pretend(HOST.limited_to("avx2")):
        assert sum(check(seed, "cpu", (17, 19, 24, 5, 130)) for seed in range(50, 60)) > 30


def test_an_offset_that_is_zero_only_at_some_sizes_is_still_an_argument():
    assert check(1025, "cpu", (37, 38, 39)) == 3


def test_random_programs_in_the_simulator():
    assert sum(check(seed, "cuda-sim", (17, 19, 0, 70)) for seed in range(40, 46)) > 15
