"""Each schedule gives NumPy's values, at sizes on both sides of its thresholds, with no fault in the simulator."""

import dataclasses
import re

import numpy as np
import pytest

from cinn.lowering.cuda import backend
from cinn.lowering.cuda.codegen import writer
from cinn.prim.base import dtypes
from cinn.prim.ops.constants import iota
from cinn.prim.ops.elementwise import cast, exp, maximum, sqrt
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.layout import concatenate, pad, reshape, slice_, transpose
from cinn.prim.ops.reductions import arg_reduce, reduce
from tests.lowering.cuda.harness import check, normal, program_of, report, schedules, source_of, total

SUMS = 2e-6
# Under this budget a few rows are fused as many would be, which keeps the simulations small.
EAGER = dataclasses.replace(backend.BUDGET, parallel_rows=1)


def softmax(x, axis=-1):
    axis %= x.ndim
    e = exp(x - reduce("maximum", x, [axis], keepdims=True))
    return e / total(e, axis)


def each(function):
    """Applies a function to every input, so that one compile covers many shapes."""
    return lambda *inputs: [y for x in inputs for y in np.ravel(np.array(function(x), object))]


def row_and_column(x):
    centered = x - total(x, 1) / x.shape[1]
    y = centered / sqrt(total(centered * centered, 1))
    return [y, total(y, 0), total(x, 0)]


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_elementwise_covers_ragged_ends(cuda_target, dtype):
    shapes = [(), (1,), (3,), (17,), (1024,), (1027,), (7, 3), (5, 250), (3, 5, 8)]
    check(cuda_target, each(lambda x: [x * x + x]), *(normal(*shape, dtype=dtype) for shape in shapes))


def test_a_large_elementwise_kernel_takes_several_steps(cuda_target):
    program = check(cuda_target, lambda x: x + 1, normal(2**20 + 2**18 + 3))
    assert "step < 4" in source_of(program)


@pytest.mark.parametrize("columns", [3, 64, 250])
def test_broadcasts_and_mixed_widths(cuda_target, columns):
    def f(x, row, column, scalar):
        y = cast(x, dtypes.float32) * row + cast(column, dtypes.float32) - scalar
        return [y, y < 0, cast(iota(x.shape, 1), dtypes.int16)]

    check(cuda_target, f, normal(9, columns, dtype=np.float16), normal(columns), normal(9, 1, dtype=float), normal())


def test_masked_loads_touch_nothing_outside_their_arrays(cuda_target):
    def f(x, y):
        flat_pad = reshape(pad(reshape(transpose(x, (1, 0)), (96,)), [(7, 1)], 2), (8, 13))
        joined = [concatenate([x, y, x], axis) for axis in (0, 1)]
        return [pad(x, [(1, 2), (4, 8)], 5) * 2, pad(y, [(0, 0), (1, 2)]) + 1, flat_pad + 1, *(z * z for z in joined)]

    check(cuda_target, f, normal(6, 16), normal(6, 16, seed=1))


def test_slices_at_any_offset_and_step(cuda_target):
    windows = [
        ((1, 1), (7, 16), (1, 1)),
        ((0, 4), (9, 16), (1, 1)),
        ((8, 23), (9, 24), (-1, -1)),
        ((0, 0), (5, 8), (2, 3)),
    ]
    check(cuda_target, lambda x: [slice_(x, *window) * 2 for window in windows], normal(9, 24))


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float64])
def test_transposes_go_through_tiles(cuda_target, dtype):
    def f(x, y, z):
        return [transpose(x, (1, 0)), transpose(y, (2, 1, 0)), transpose(z, (0, 2, 1))]

    arrays = [np.maximum(normal(*shape), 0).astype(dtype) for shape in [(64, 96), (45, 3, 70), (2, 33, 9)]]
    assert schedules(check(cuda_target, f, *arrays)) == ["transpose"] * 3


def test_a_transpose_fuses_with_both_layouts(cuda_target):
    def f(x, y):
        z = transpose(x, (1, 0)) * y
        return [z, transpose(z + 1, (1, 0))]

    check(cuda_target, f, normal(70, 40), normal(40, 70))


def test_more_transposed_inputs_than_shared_memory_holds(cuda_target):
    arrays = [normal(40, 33, dtype=float, seed=seed) for seed in range(8)]
    assert report(check(cuda_target, lambda y, *xs: sum((transpose(x, (1, 0)) for x in xs), y), arrays[0].T, *arrays))


@pytest.mark.parametrize(
    "shapes", [[(5, 9), (33, 64), (7, 100), (1, 250)], [(3, 1024), (2, 1031), (1, 4096), (2, 8190)]]
)
def test_softmax_is_one_row_reduction(cuda_target, shapes):
    program = check(cuda_target, each(softmax), *(normal(*shape) for shape in shapes), tolerance=SUMS)
    assert schedules(program) == ["row reduction"] * len(shapes)


def test_rows_too_long_for_registers_are_read_again(cuda_target):
    arrays = [normal(2, 8000, dtype=float, seed=seed) for seed in range(6)]
    program = check(cuda_target, lambda *xs: [x / total(sum(xs[1:], xs[0]), 1) for x in xs], *arrays, tolerance=1e-12)
    assert schedules(program) == ["row reduction"]
    assert "for (Index first" in source_of(program)


@pytest.mark.parametrize("shape", [(40, 64), (300, 250), (2000, 33), (50, 2, 12), (3000, 5)])
def test_column_reductions(cuda_target, shape):
    def f(x):
        return [total(x, 0), reduce("minimum", x * 2, [0]), softmax(x + 1, 0)]

    check(cuda_target, f, normal(*shape), tolerance=SUMS)


def test_reductions_over_a_middle_axis_and_over_several(cuda_target):
    def f(x):
        return [total(x, 1), total(x * 2, 0, 2), total(x * x, 0, 1, 2), softmax(x, 1), total(x + 1, 1, 2)]

    assert "column reduction" in schedules(check(cuda_target, f, normal(7, 45, 36), tolerance=SUMS))


@pytest.mark.parametrize("shape", [(200, 48), (67, 256), (41, 1001), (16, 6000)])
def test_row_and_column_reductions_share_a_pass(cuda_target, shape):
    program = check(cuda_target, row_and_column, normal(*shape), tolerance=SUMS, budget=EAGER)
    assert "row and column reduction" in schedules(program)


def test_column_sums_too_long_for_registers_stay_in_memory(cuda_target):
    def f(x):
        y = x - reduce("maximum", x, [1], keepdims=True)
        return [y, *(total(y * n, 0) for n in (2, 3, 5, 7, 9, 11))]

    program = check(cuda_target, f, normal(17, 8001, dtype=float), tolerance=1e-14, budget=EAGER)
    assert "row and column reduction" in schedules(program)
    assert re.search(r"= out\d+\[", source_of(program))


@pytest.mark.parametrize("shape", [(100_003,), (3, 30_001), (20_001, 12)])
def test_split_reductions_stop_at_the_end(cuda_target, shape):
    x, axis = (normal(*shape) * 100).astype(np.int32), int(np.argmax(shape))
    program = check(cuda_target, lambda x: [total(x, axis), arg_reduce("maximum", x, axis)], x)
    assert any(stage.limit is not None for kernel in program.kernels for stage in kernel.stages)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_are_as_accurate_as_pairwise_ones(cuda_target, axis):
    x = np.full((2**19, 1), 0.1, np.float32).repeat(2, 1)
    x = np.ascontiguousarray(x.T) if axis else x
    (result,) = backend.target(cuda_target).compile(program_of(lambda x: total(x, axis), x))(x)
    np.testing.assert_allclose(result, float(np.float32(0.1)) * 2**19, rtol=5e-7)


def test_a_total_across_many_rows_is_as_accurate_as_a_pairwise_one(cuda_target):
    def f(x):
        return total(reduce("add", x + reduce("maximum", x, [1], keepdims=True), [1]), 0)

    x = np.full((40_003, 32), 0.1)
    program = check(cuda_target, f, x, tolerance=2e-15, budget=dataclasses.replace(EAGER, parallel_rows=2, parts=2))
    assert "row and column reduction" in schedules(program)


def test_tuple_states_find_the_first_extreme_or_nan(cuda_target):
    x = np.round(normal(37, 300))
    x[5, [70, 200]] = x[[9, 30], 11] = np.nan

    def f(x, y):
        return [arg_reduce(op, z, axis) for op in ("maximum", "minimum") for z in (x, y) for axis in (0, 1)]

    check(cuda_target, f, x, x[:, :100].clip(-1, 1).astype(np.float16))


def test_reductions_of_small_and_half_dtypes(cuda_target):
    def f(flags, small, half):
        pairs = [("or", flags), ("and", flags), ("add", small), ("mul", small | 1), ("maximum", half), ("add", half)]
        return [reduce(op, x, [axis]) for op, x in pairs for axis in (0, 1)]

    x = normal(70, 96)
    check(cuda_target, f, x > 2.3, (x * 50).astype(np.int8), x.astype(dtypes.bfloat16), tolerance=2**-8)


def test_a_short_reduction_inside_a_long_one(cuda_target):
    def f(targets, sources):
        d = reshape(sources, (1, 200, 3)) - reshape(targets, (50, 1, 3))
        return total(d / (total(d * d, 2) + 0.1), 1)

    check(cuda_target, f, normal(50, 3), normal(200, 3), tolerance=SUMS)


def test_gathers_clamp_and_fuse(cuda_target):
    def f(table, ids):
        return [gather(table, [ids], [0]) * 2, total(gather(table, [ids], [1]), 1)]

    check(cuda_target, f, normal(20, 32), np.arange(-5, 45), tolerance=SUMS)


@pytest.mark.parametrize("dtype", sorted(dtypes.ALL - dtypes.COMPLEX, key=str), ids=str)
def test_colliding_scatters_combine(cuda_target, dtype):
    ops = ["or", "and", "xor"] if dtype == dtypes.bool_ else ["add", "mul", "maximum", "minimum"]
    ids = np.arange(300) % 41 - 2  # Some are out of range, and are dropped.
    updates = np.random.default_rng(0).integers(0, 3, 300).astype(dtype)  # Any order gives the same bits.

    def f(base, updates, ids):
        return [*(scatter(base, updates, [ids], [0], op) for op in ops), scatter(base, cast(ids, dtype), [ids], [0])]

    program = check(cuda_target, f, np.ones(37, dtype), updates, ids)
    assert report(program, "sm_80").spilled_bytes == 0


def test_64_bit_indices_give_the_same_values(cuda_target, monkeypatch):
    def f(x):
        return [softmax(x), total(x * 2, 0), transpose(x, (1, 0)), pad(reshape(x, (x.size,)), [(5, 2)]) + 1]

    monkeypatch.setattr(writer, "_INT_LIMIT", 0)
    assert "int Index" not in source_of(check(cuda_target, f, normal(45, 301), tolerance=SUMS))


def test_indices_are_64_bits_only_where_they_must_be():
    def index_type(*shape):
        x = np.broadcast_to(np.float32(0), shape)
        source = source_of(program_of(lambda x: maximum(x, 0) - total(x, 1), x))
        return {line.split()[1] for line in source.splitlines() if line.endswith(" Index;")}

    assert index_type(2**20, 1024) == {"int"}
    assert index_type(2**21, 1024) == {"i64"}
