"""JAX's functions give through the importer what they give under `jax.jit`. `long_cases.py` runs more."""

import functools

import jax
import pytest

import cinn.jax
from cinn.tracer.jaxpr import importing
from cinn.tracer.jaxpr.table import RULES
from tests.fuzz.checks import PLAIN_XLA
from tests.tracer.jaxpr.agreement import assert_same
from tests.tracer.jaxpr.expressions import SECTIONS, arguments, evaluated


def check_lines(lines, target, x64):
    with jax.enable_x64(x64):
        function, args = (lambda *args: [evaluated(line, *args) for line in lines]), arguments()
        found = cinn.jax.jit(function, target=target)(*args)
        for line, got, want in zip(lines, found, jax.jit(function, compiler_options=PLAIN_XLA)(*args)):
            assert_same(got, want, about=line)


@pytest.mark.parametrize("section", SECTIONS)
def test_values_and_gradients_match_jax(section):
    check_lines(SECTIONS[section], "cpu", x64=False)


def test_a_sample_matches_with_64_bits(target):
    check_lines([lines[number] for lines in SECTIONS.values() for number in [2] * (len(lines) > 5)], target, x64=True)


@pytest.mark.parametrize("impl", ["threefry2x32", "philox4x32", "rbg"])
@pytest.mark.parametrize("is_partitionable", [True, False])
def test_each_generator_draws_the_same_bits(impl, is_partitionable):
    def draw(key):
        keys = jax.random.split(jax.random.fold_in(key, 5), 3)
        return keys[1], jax.random.bits(keys[2], (7,), "uint32"), jax.random.bits(keys[0], (2, 3), "uint8")

    with jax.threefry_partitionable(is_partitionable):
        key = jax.random.key(3, impl=impl)
        assert_same(cinn.jax.jit(draw)(key), draw(key))


def test_a_rule_that_gives_the_wrong_type_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, "sin", RULES["sin"]._replace(apply=lambda _, x: x < 0))
    with pytest.raises(NotImplementedError, match="`sin` is not supported for float"):
        importing.import_jaxpr(jax.make_jaxpr(functools.partial(jax.numpy.sin))(1.0))
