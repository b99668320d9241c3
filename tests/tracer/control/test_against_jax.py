import pytest

import cinn
from tests.tracer.control.programs import PROGRAMS, assert_close, first_order, in_jax, mixed_orders


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients_match(program, target):
    assert_close(first_order(cinn, program), in_jax(first_order, program))


@pytest.mark.parametrize("program", PROGRAMS)
def test_second_derivatives_match_under_vmap(program, monkeypatch):
    monkeypatch.setenv("CINN_TARGET", "cpu")
    assert_close(mixed_orders(cinn, program), in_jax(mixed_orders, program))
