"""The importer as a second oracle, for `make fuzz`: every expression on each target, and the table of operations."""

import functools

import jax
import numpy as np
import pytest

import cinn.jax
from tests.fuzz.checks import PLAIN_XLA
from tests.operations.table import rows_of, section_names
from tests.operations.test_table import derivatives, examples
from tests.tracer.jaxpr.agreement import assert_same
from tests.tracer.jaxpr.expressions import SECTIONS
from tests.tracer.jaxpr.test_primitives import check_lines


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("section", SECTIONS)
def test_every_expression_matches_jax(section, target, x64):
    check_lines(SECTIONS[section], target, x64)


@pytest.mark.parametrize("section", section_names())
def test_the_table_of_operations_matches_jax(section, target):
    """For the rows that have a twin in JAX, which are those with derivatives."""
    (sizes, seed), *_ = examples()
    rows = [op for op in rows_of(section) if op.order and np.dtype(op.widest).kind in "fc"]
    inputs = [op.inputs(op.widest, sizes, np.random.default_rng(seed)) for op in rows]
    twins = [op.jax or functools.partial(op.call, jax.numpy) for op in rows]

    def everything(inputs):
        return [(f(*arrays), derivatives(jax, f, 1)(*arrays)) for f, arrays in zip(twins, inputs)]

    expected = jax.jit(everything, compiler_options=PLAIN_XLA)(inputs)
    for op, got, want in zip(rows, cinn.jax.jit(everything)(inputs), expected):
        assert_same(got, want, looser=max(op.ulps / 8, 1), about=op.name)
