"""Random programs agree with NumPy and JAX, and stop agreeing when a bug is planted. `make fuzz` runs many more."""

import copy
import gc
import inspect
import itertools
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cinn.lowering.ir import scalars
from cinn.lowering.loops import dependence
from cinn.prim.ops import elementwise
from cinn.prim.ops.masked import as_select
from cinn.prim.symbolic.sizes import Sizes, by_formula
from cinn.prim.transforms import liveness
from cinn.tracer.core import patches
from cinn.tracer.core.aliases import Aliases
from cinn.tracer.core.links import Links
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import subscripts
from cinn.tracer.staging import state
from cinn.tracer.staging.handover import Handover
from tests.fuzz import aliases, callouts, checks, flow, gaps, nests, sizes, writes
from tests.fuzz.generator import generate, programs
from tests.fuzz.machines import another_machine


def assert_passes(check, batch, targets):
    error = checks.failure(check, batch, targets)
    assume(not checks.is_refusal(error))
    for program in batch if error else ():
        if checks.failure(check, [program], targets):
            program, error = checks.minimised(check, program, targets)
            raise AssertionError(repr(program)) from error
    assert error is None, batch


@settings(max_examples=300)
@given(programs())
def test_the_evaluator_agrees_with_numpy(program):
    assert_passes(checks.check_values, [program], ["evaluator"])


def test_compiled_programs_agree_with_numpy(target):
    @settings(max_examples=100 if target == "cpu" else 10)
    @given(st.lists(programs(), min_size=1, max_size=1) if target == "cpu" else st.tuples(*[programs()] * 4))
    def check(batch):
        assert_passes(checks.check_values, list(batch), [target])

    check()


def test_first_and_second_derivatives_agree_with_jax(target):
    @settings(max_examples=8 if target == "cpu" else 2)
    @given(st.tuples(programs(smooth=True), programs(smooth=True)))
    def check(batch):
        assert_passes(checks.check_derivatives, list(batch), [target])

    check()


@pytest.mark.parametrize("smooth", [False, True])
def test_one_jitted_program_is_right_at_every_size(target, smooth):
    @settings(max_examples=(30 if target == "cpu" else 5) // (5 if smooth else 1))
    @given(programs(smooth, sized=True))
    def check(program):
        assert_passes(sizes.check_sizes, [program], [target])

    check()


@settings(max_examples=12)
@given(programs(sized=True), st.integers(0, 1000))
def test_large_arrays_agree_with_numpy_on_other_machines(program, seed):
    with another_machine(seed):
        assert_passes(checks.check_values, [sizes.enlarged(program, np.random.default_rng(seed))], ["cpu"])


@pytest.mark.parametrize(
    ("family", "check", "count"),
    [
        (writes, writes.check_writes, 60),
        (gaps, gaps.check_gaps, 40),
        (aliases, aliases.check_aliases, 40),
        (callouts, callouts.check_callouts, 40),
    ],
)
def test_each_family(family, check, count, target):
    for number in range(count if target == "cpu" else count // 8):
        program = family.generate(random.Random(number))
        error = checks.failure(check, [program], [target])
        assert error is None or checks.is_refusal(error), f"{program!r}\n{error}"


def test_nests_of_loops_agree_with_python(target):
    for number in range(30 if target == "cpu" else 8):
        with another_machine(number):
            assert_passes_alone(nests.check_nests, nests.generate(random.Random(number)), target)


def test_derivatives_of_nests_agree_with_finite_differences(target):
    for number in range(4 if target == "cpu" else 1):
        assert_passes_alone(nests.check_nest_derivatives, nests.generate_smooth(random.Random(number)), target)


def test_pythons_own_loops_and_branches_agree_with_the_interpreter(target):
    for number in range(60 if target == "cpu" else 6):
        assert_passes_alone(flow.check_flow, flow.generate(random.Random(number)), target)


def test_gradients_through_pythons_loops_agree_with_finite_differences():
    for number in range(12):
        assert_passes_alone(flow.check_flow_derivatives, flow.generate_smooth(random.Random(number)), "cpu")


def test_a_write_that_misses_an_alias_is_found(monkeypatch):
    monkeypatch.setattr(Links, "spread", lambda *_: None)
    assert_found_in(flow, flow.check_flow, r"\n +v = m\[(.|\n)*\bv(\[[^\n]*\])? [+*]?= [^m]")


def assert_passes_alone(check, program, target):
    error = checks.failure(check, [program], [target])
    assert error is None, f"{program!r}\n{error}"


@pytest.mark.parametrize("seed", [53, 375, 888])
def test_a_trace_that_fails_after_an_effect_still_finishes_its_call(seed):
    """They read a list that was only appended to, ask NumPy to raise, and catch an IndexError after a slice."""
    assert_passes(callouts.check_callouts, [callouts.generate(random.Random(seed))], ["cpu"])


def test_python_takes_over_between_the_lookup_of_append_and_its_call():
    assert_passes(callouts.check_callouts, [callouts.generate(random.Random(198))], ["cpu"])


def test_python_finishes_a_call_whenever_garbage_was_collected():
    usual = gc.get_threshold()
    try:
        for threshold in range(400, 800, 40):
            gc.collect(1)
            gc.set_threshold(threshold)
            assert_passes(callouts.check_callouts, [callouts.generate(random.Random(1048))], ["cpu"])
    finally:
        gc.set_threshold(*usual)


def assert_found_in(family, check, pattern=""):
    """Among the first programs that match the pattern, one gives a wrong value."""
    programs = (family.generate(random.Random(number)) for number in range(20_000))
    programs = itertools.islice((x for x in programs if re.search(pattern, x.source, re.DOTALL)), 200)
    assert any(isinstance(checks.failure(check, [program], ["cpu"]), AssertionError) for program in programs)


def test_a_store_to_an_element_that_is_not_written_is_found(monkeypatch):
    """A masked write stores the old values back too, which changes no value."""
    monkeypatch.setattr(patches, "MASKED_UPDATE", SimpleNamespace(bind=as_select))
    assert_found_in(writes, writes.check_writes)


def test_a_dependence_test_that_overlooks_reads_is_found(monkeypatch):
    clash = dependence._clash
    monkeypatch.setattr(
        dependence, "_clash", lambda *args: None if "read" in (why := clash(*args) or "") else why or None
    )
    assert_found_in(nests, nests.check_nests, r"\n +a\[i0\] = [^\n]*\ba\[i0 - 1\]")


def test_a_mask_that_is_lost_in_a_sum_is_found(monkeypatch):
    monkeypatch.setattr(liveness, "any_along", lambda live, axes: None)
    assert_found_in(gaps, gaps.check_gaps)


def test_aliases_that_come_apart_are_found(monkeypatch):
    monkeypatch.setattr(Aliases, "_join", lambda self, group: None)
    assert_found_in(aliases, aliases.check_aliases)


def test_a_replay_that_sees_the_changes_of_its_own_call_is_found(monkeypatch):
    monkeypatch.setattr(state, "exchange", lambda script, slots, wanted, variables: wanted)
    assert_found_in(callouts, callouts.check_callouts, r"state\.count \+= 1.*(rng\.|log).*if \w\[0\]")


def test_a_write_that_a_call_out_does_not_see_is_found(monkeypatch):
    real = Handover._expression
    monkeypatch.setattr(Handover, "_expression", lambda self, x: real(self, copy.copy(x) if type(x) is Tracer else x))
    assert_found_in(callouts, callouts.check_callouts)


def assert_found(word, check, target, smooth=False, sized=False):
    """Among the first programs that hold `word`, one gives a wrong value."""
    candidates = (generate(random.Random(n), smooth, sized) for n in range(1000, 1600))
    candidates = (program for program in candidates if word in program.source)
    assert any(isinstance(checks.failure(check, [program], [target]), AssertionError) for program in candidates)


def test_a_bug_in_fusion_is_found(monkeypatch):
    """The border between fused parts is taken to be always on one side."""
    within = scalars.Builder.within
    monkeypatch.setattr(scalars.Builder, "within", lambda b, at: within(b, at._replace(extent=at.extent + 1)))
    assert_found("np.pad", checks.check_values, "cpu")


def test_a_bug_in_indexing_is_found(monkeypatch):
    """A slice that runs backwards by more than one starts one element late."""
    window = subscripts.slice_window

    def late(item, size):
        start, length, step = window(item, size)
        return start - (step < -1 and start + (length - 1) * step > 0), length, step

    monkeypatch.setattr(subscripts, "slice_window", late)
    uncached = by_formula(inspect.unwrap(subscripts._index_map))  # No cache may keep the bug.
    monkeypatch.setattr(subscripts, "_index_map", uncached)
    assert_found(":-2,", checks.check_values, "evaluator")


def test_a_bug_in_the_guards_of_sizes_is_found(monkeypatch):
    """A comparison that came out false is forgotten."""
    require = Sizes.require
    monkeypatch.setattr(Sizes, "require", lambda sizes, condition: condition.outcome and require(sizes, condition))
    assert_found(" else ", sizes.check_sizes, "cpu", sized=True)


def test_a_bug_in_a_second_derivative_is_found(monkeypatch):
    """The slope of tanh is right, but is taken for a constant."""
    monkeypatch.setattr(elementwise.tanh, "partials", [lambda t, x, y: t * elementwise.stop_gradient(1 - y * y)])
    assert_found("np.tanh", checks.check_derivatives, "cpu", smooth=True)


@pytest.mark.parametrize("smooth", [False, True])
def test_a_program_depends_on_its_seed_alone(smooth):
    assert repr(generate(random.Random(7), smooth)) == repr(generate(random.Random(7), smooth))


def test_programs_on_jax_agree_with_jax_through_the_importer():
    checks.check_imported([generate(random.Random(n), True) for n in range(8)], ["cpu"])


@pytest.mark.parametrize("number", [1099, 2329, 3390, 7601])
def test_programs_that_leave_a_loop_with_a_list_or_fail_in_two_ways(number):
    flow.check_flow([flow.generate(random.Random(number))], ["cpu"])
