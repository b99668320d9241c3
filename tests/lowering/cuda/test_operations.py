"""Every elementwise primitive, cast and literal, on special values, against the NumPy evaluator."""

import inspect
import itertools

import mpmath
import numpy as np
import pytest

import cinn
from cinn.lowering.cuda import backend
from cinn.lowering.cuda.codegen.operations import TRANSCENDENTAL, literal
from cinn.lowering.cuda.compile import nvrtc
from cinn.prim.base import dtypes
from cinn.prim.ops import elementwise
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import ELEMENTWISE, bitcast, cast, select
from cinn.prim.ops.indexing import scatter
from tests.lowering.cuda.harness import assert_same, check, expected, program_of, source_of

DTYPES = sorted(dtypes.ALL - dtypes.COMPLEX, key=str)


def specials(dtype):
    if dtype == dtypes.bool_:
        return np.array([False, True])
    if dtype in dtypes.INTEGER:
        least, most = dtypes.limits(dtype)
        width = 8 * dtype.itemsize
        small = np.array([0, 1, 2, 3, 7, -1, -2, -7, width - 1, width, width + 1]).astype(dtype)
        return np.concatenate([small, np.array([least, least + 1, most - 1, most], dtype)])
    info = dtypes.finfo(dtype)
    values = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 20.25, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    return np.concatenate([np.array(values, dtype), -np.array(values, dtype)])


def arity(primitive):
    function = primitive.function
    if isinstance(function, np.ufunc):
        return function.nin
    return 3 if primitive is select else len(inspect.signature(function).parameters)


def primitives(dtype):
    return [p for name, p in ELEMENTWISE.items() if dtype in p.accepts and name not in ("cast", "bitcast", "complex")]


def every_operation(x, y, z):
    operands = {select: (elementwise.lt(x, z), x, y)}
    return [p(*operands.get(p, (x, y, z)[: arity(p)])) for p in primitives(x.dtype)]


def every_cast(x):
    alike = [dtype for dtype in dtypes.REAL if dtype.itemsize == x.dtype.itemsize and x.dtype in dtypes.REAL]
    return [cast(x, dtype) for dtype in DTYPES] + [bitcast(x, dtype) for dtype in sorted(alike, key=str)]


def exact_lgamma(x):
    if not np.isfinite(x) or (x <= 0 and x == int(x)):
        return x if np.isnan(x) else np.inf
    with mpmath.workdps(40):
        return float(mpmath.loggamma(x).real)


def pairs(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(specials(dtype), specials(dtype)))
    return x, y, np.roll(x, 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_operations_match_numpy(cuda_target, dtype):
    arrays = pairs(dtype)
    results = backend.target(cuda_target).compile(program_of(every_operation, *arrays))(*arrays)
    for primitive, got, wanted in zip(primitives(dtype), results, expected(every_operation, *arrays), strict=True):
        if primitive.name == "lgamma":  # SciPy's is off by several ulp, and overflows on subnormals.
            with np.errstate(over="ignore"):
                wanted = np.array([exact_lgamma(float(x)) for x in arrays[0]]).astype(dtype)
        if primitive.name in TRANSCENDENTAL - {"sqrt"} and dtype in dtypes.FLOAT:
            info = dtypes.finfo(dtype)
            bounds = 4 * float(info.eps), 4 * float(info.smallest_subnormal)
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), *bounds, err_msg=primitive.name)
        else:
            assert_same(got, wanted, what=primitive.name)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts_match_numpy_on_x86(cuda_target, dtype):
    x = specials(dtype)
    if dtype in dtypes.FLOAT:
        x = x[np.abs(x) < 100]  # Out of range, NumPy's answer depends on the machine.
        x = x[x > -1]
    check(cuda_target, every_cast, x)


def test_floats_out_of_range_cast_as_on_x86(cuda_target):
    x = np.array([np.nan, np.inf, -np.inf, -1.5, 300, 3e9, 2.0**63 + 2048])
    wanted = {
        dtypes.uint8: [0, 0, 0, 255, 44, 0, 0],
        dtypes.int32: [-(2**31)] * 3 + [-1, 300] + [-(2**31)] * 2,
        dtypes.uint32: [0, 0, 0, 2**32 - 1, 300, 3 * 10**9, 0],
        dtypes.int64: [-(2**63)] * 3 + [-1, 300, 3 * 10**9, -(2**63)],
        dtypes.uint64: [2**63, 0, 2**63, 2**64 - 1, 300, 3 * 10**9, 2**63 + 2048],
    }
    results = backend.target(cuda_target).compile(program_of(lambda x: [cast(x, d) for d in wanted], x))(x)
    assert [result.tolist() for result in results] == list(wanted.values())


def test_casts_at_the_edges_of_each_range_agree_with_the_cpu(cuda_target):
    edges = [2.0**e + d for e in (0, 7, 8, 15, 16, 31, 32, 63, 64) for d in (-1, -0.5, 0, 2.0 ** (e - 3))]
    floats = np.array([*edges, *np.negative(edges), np.nan, np.inf, -np.inf])
    # Just off a tie of bfloat16, which rounding twice would turn into one.
    near_ties = np.array([sign * (2**e + 2 ** (e - 8) + d) for sign in (1, -1) for e in (24, 30, 62) for d in (1, -1)])
    with np.errstate(all="ignore"):
        arrays = [(floats if dtype in dtypes.FLOAT else near_ties).astype(dtype) for dtype in DTYPES]

    def casts(*arrays):
        return [x.astype(to) for x in arrays for to in DTYPES if (to in dtypes.FLOAT) != (x.dtype in dtypes.FLOAT)]

    for got, wanted in zip(*(cinn.jit(casts, target=target)(*arrays) for target in (cuda_target, "cpu")), strict=True):
        assert_same(got, wanted)


def test_a_float32_scatter_add_keeps_subnormals_and_signed_zeros(cuda_target):
    sizes = [
        0,
        2.0**-149,
        2.0**-127,
        2.0**-126,
        1.5 * 2.0**-126,
        2.0**-103,
        2.0**-100,
        2.0**-100 + 2.0**-123,
        1,
        np.inf,
    ]
    values = np.array([*sizes, *np.negative(np.array(sizes)), np.nan], np.float32)
    old, new = (grid.ravel() for grid in np.meshgrid(values, values))
    check(cuda_target, lambda old, new, ids: scatter(old, new, [ids], [0], "add"), old, new, np.arange(old.size))


@pytest.mark.parametrize("half", sorted(dtypes.HALF, key=str), ids=str)
def test_every_half_value_and_tie_converts_exactly(cuda_target, half):
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        ties = (halves[:-1].astype(np.float32) / 2 + halves[1:].astype(np.float32) / 2).astype(np.float32)
    check(cuda_target, lambda x, y: [cast(x, dtypes.float32), cast(y, half)], halves, ties)


def test_float64_rounds_to_half_precision_once(cuda_target):
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-8 + 2.0**-40, 1 + 3 * 2.0**-8 - 2.0**-40, 1e300, -1e-300])
    program = program_of(lambda x: [cast(x, dtypes.float16), cast(x, dtypes.bfloat16)], x)
    float16, bfloat16 = backend.target(cuda_target).compile(program)(x)
    assert_same(float16, np.array([1 + 2.0**-10, 1 + 2.0**-8, 1 + 3 * 2.0**-8, np.inf, -0.0], np.float16))
    assert_same(bfloat16, np.array([1, 1 + 2.0**-7, 1 + 2.0**-7, np.inf, -0.0], dtypes.bfloat16))


def every_literal(choose, *arrays):
    return [select(choose, full_like(x, value), x) for x in arrays for value in specials(x.dtype)]


def test_literals_are_exact(cuda_target):
    check(cuda_target, every_literal, np.array([True]), *(np.zeros(1, dtype) for dtype in DTYPES))


def test_an_inexact_literal_has_its_decimal_value_beside_it():
    assert literal(np.float32(0.1), dtypes.float32) == "0x1.99999ap-4f /* 0.1 */"
    assert literal(np.float32(0.5), dtypes.float32) == "0.5f"


def test_any_nonzero_byte_is_true(cuda_target):
    x = np.array([0, 1, 2, 128, 255] * 7, np.uint8).view(bool)
    program = program_of(lambda x: [cast(x, dtypes.int8), ~x], x)
    ones, negated = backend.target(cuda_target).compile(program)(x)
    assert ones.tolist() == (1 - negated.view(np.uint8)).tolist() == [0, 1, 1, 1, 1] * 7


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_nvrtc_compiles_every_operation_cast_and_literal(arch):
    def everything(choose, *arrays):
        operations = (every_operation(x, x + x, x * x) for x in arrays if x.dtype not in {dtypes.bool_, *dtypes.HALF})
        return [*itertools.chain(*operations, *map(every_cast, arrays)), *every_literal(choose, *arrays)]

    program = program_of(everything, np.array([True]), *(np.zeros(1, dtype) for dtype in DTYPES))
    cubin = nvrtc.compile_cubin(source_of(program), arch)
    assert cubin.image.startswith(b"\x7fELF")
    assert "warning" not in cubin.log
