"""Random programs on every target, against the evaluator. `CINN_TEST_PROGRAMS=n` runs n of each kind."""

import dataclasses
import os

import numpy as np
import pytest

from cinn.lowering.compiler import Compiler
from cinn.lowering.cpu.llvm.host import HOST, X86_LEVELS, pretend
from cinn.lowering.fusion import access
from cinn.lowering.fusion.plan import Plan
from cinn.lowering.memory import donation
from cinn.lowering.pipeline import lower
from cinn.lowering.targets import find_target
from cinn.prim.core.evaluator import evaluate
from tests.lowering.programs import random_program

COUNT = int(os.environ.get("CINN_TEST_PROGRAMS", 0))

# Small budgets make small programs split, accumulate and overflow their kernels, as large ones do.
BUDGETS = {
    "own": {},
    "splitting": {"split_points": 32, "parts": 5, "parallel_rows": 4, "launch_cost": 0, "row_points": 256},
    "cramped": {"split_points": 32, "parts": 5, "launch_cost": 0, "max_params": 12, "max_scalars": 24},
}


def check(target_name, budget, seeds):
    target = find_target(target_name)
    for seed in seeds:
        graph, arrays = random_program(seed)
        originals = [array.copy() for array in arrays]
        results = target.compile(lower(graph, dataclasses.replace(target.budget, **BUDGETS[budget])))(*arrays)
        for got, want in zip((*results, *arrays), (*evaluate(graph, *originals), *originals), strict=True):
            np.testing.assert_array_equal(got, want, err_msg=f"seed {seed}", strict=True)


@pytest.mark.parametrize("budget", BUDGETS)
def test_fused_programs_match_the_evaluator(budget, target):
    first = 100_000 * list(BUDGETS).index(budget)
    check(target, budget, range(first, first + (COUNT or (100 if target == "cpu" else 15))))


@pytest.mark.parametrize("level", [level for level in X86_LEVELS if HOST.can_run(level)])
def test_every_vector_width_matches_the_evaluator(level):
    with pretend(HOST.limited_to(level)):
        check("cpu", "splitting", range(500_000, 500_000 + (COUNT or 50)))


def test_donating_every_input_changes_no_result(target, monkeypatch):
    monkeypatch.setattr(donation, "_WORTH_REUSING", 1)
    reused = 0
    for seed in range(700_000, 700_000 + (COUNT or (150 if target == "cpu" else 25))):
        graph, arrays = random_program(seed)
        wanted, free = [np.array(y) for y in evaluate(graph, *arrays)], dict(enumerate(graph.input_types))
        for number, output in enumerate(graph.outputs):
            donor = next((n for n, type_ in free.items() if type_ == output.type and type_.shape), None)
            if donor is not None:
                graph.aliases[number] = donor
                del free[donor]
        results = Compiler().compile(graph, target)(*arrays)
        reused += any(y is x for y in results for x in arrays)
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(got, want, err_msg=f"seed {seed}", strict=True)
    assert reused


def test_a_planted_bug_in_an_index_map_is_found(monkeypatch):
    monkeypatch.setattr(access, "in_window", lambda node, index: tuple(map(sum, zip(index, node.params["starts"]))))
    with pytest.raises(AssertionError, match="seed"):
        check("cpu", "own", range(300))


def test_a_planted_bug_in_updating_in_place_is_found(monkeypatch):
    def without_waiting_for_readers(plan, base):
        for updater in plan._updaters.pop(base, ()):
            if base in plan.buffers:
                updater.step.producers.append(plan._copy(base, updater.buffer))
            else:
                plan.buffers[base] = updater.buffer

    monkeypatch.setattr(Plan, "_settle_updates", without_waiting_for_readers)
    monkeypatch.setattr(Plan, "_before_update", lambda plan, node, uses: uses)
    with pytest.raises(AssertionError, match="seed"):
        check("cpu", "own", range(600))
