"""The operations that have an exact answer, against NumPy."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from bench.elementwise import compile_loop, loop_source
from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.llvm.host import HOST, X86_LEVELS, Host, pretend
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import bool_, float16, float32, float64
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.ops.elementwise import ELEMENTWISE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = sorted(dtypes.INTEGER, key=str)
HELD = sorted(dtypes.ALL - dtypes.COMPLEX, key=str)
COMPARISONS = ["eq", "ne", "lt", "le"]
UNARY = {"neg", "abs", "not", "popcount", "floor", "ceil", "trunc", "rint", "sqrt"}
BOOL_OPS = ["and", "or", "xor", "not", *COMPARISONS]
NUMBER_OPS = ["add", "sub", "mul", "neg", "abs", "rem", "maximum", "minimum"]
INTEGER_OPS = [*BOOL_OPS, *NUMBER_OPS, "quot", "pow", "shl", "shr", "popcount"]
FLOAT_OPS = [*COMPARISONS, *NUMBER_OPS, "div", "copysign", "nextafter", "floor", "ceil", "trunc", "rint", "sqrt"]
HOSTS = {level: HOST.limited_to(level) for level in X86_LEVELS if HOST.can_run(level)} or {"native": Host(**vars(HOST))}
AARCH64 = Host("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))


def special(dtype):
    if dtype == bool_:
        return np.array([False, True])
    if dtype in dtypes.INTEGER:
        edges = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 65, 127, 2**15, 2**31, 2**53 + 1, 2**63]
        # Just past a tie of bfloat16, where rounding twice goes wrong.
        edges += [2**30 + 2**22 + 1, 2**62 + 2**54 + 1, 2**62 + 2**54]
        return np.array([(sign * n - less) % 2**64 for n in edges for sign in (1, -1) for less in (0, 1)], "u8").astype(
            dtype
        )
    edges = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 255.9, 65504, 65519.99, 65520, 2**31, 2**32, 2**63, 2**64, 3.4e38, 1.7e308]
    edges += [2**-24, 2**-25, 2**-25 + 2**-60, 1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 1e-40, 1e-45, 5e-324]
    return np.array([sign * x for x in [*edges, np.inf, np.nan] for sign in (1.0, -1.0)]).astype(dtype)


def random(dtype, seed, count=2000):
    """Any bits at all, and then numbers of everyday size."""
    rng = np.random.default_rng(seed)
    if dtype == bool_:
        return rng.random(2 * count) < 0.5
    everyday = rng.normal(0, 30, count)
    everyday = everyday.astype(dtype) if dtype in dtypes.FLOAT else everyday.astype(int).astype(dtype)
    return np.concatenate([np.frombuffer(rng.bytes(count * dtype.itemsize), dtype), everyday])


def samples(dtype, arity):
    grids = np.meshgrid(*[special(dtype)] * arity)
    return [np.concatenate([grid.ravel(), random(dtype, seed)]) for seed, grid in enumerate(grids)]


def assert_same(actual, expected, note, signed_zeros=True):
    assert actual.dtype == expected.dtype, note
    same = actual.view(f"u{actual.itemsize}") == expected.view(f"u{actual.itemsize}")
    if actual.dtype in dtypes.FLOAT:
        same |= np.isnan(actual) & np.isnan(expected)
        same |= (actual == expected) & (not signed_zeros)
    assert same.all(), f"{note}: {actual[~same][:5]} are not {expected[~same][:5]}, at {np.flatnonzero(~same)[:5]}"


def check(op, dtype, lanes):
    arrays = samples(dtype, 1 if op in UNARY else 2)
    expected = ELEMENTWISE[op].evaluate(*arrays)
    actual = compile_loop(op, [dtype] * len(arrays), expected.dtype, lanes)(*arrays)
    assert_same(actual, expected, f"{op} on {lanes} x {dtype}", signed_zeros=op not in ("maximum", "minimum"))


@pytest.mark.parametrize("dtype", [bool_, *INTEGERS, float32, float64], ids=str)
def test_exact_operations_match_numpy(dtype):
    for op in BOOL_OPS if dtype == bool_ else INTEGER_OPS if dtype in INTEGERS else FLOAT_OPS:
        check(op, dtype, 16)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_scalar_integers_never_trap(dtype):
    for op in ("quot", "rem", "pow", "shl", "shr"):
        check(op, dtype, 1)


@pytest.mark.parametrize("host", HOSTS)
def test_every_instruction_set_gives_the_exact_answer(host):
    with pretend(HOSTS[host]):
        for op, dtype in itertools.product(("rem", "maximum", "rint", "floor"), (float32, float64)):
            check(op, dtype, 4)
        for dtype in (dtypes.int32, dtypes.uint32):
            check("quot", dtype, 4)


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint16, dtypes.int32, dtypes.int64, dtypes.uint64], ids=str)
def test_literal_divisors_and_shift_counts_match_numpy(dtype):
    [x] = samples(dtype, 1)
    cases = [*itertools.product(("quot", "rem"), (0, -1, 7)), *itertools.product(("shl", "shr"), (3, -1, 64))]
    for op, number in cases:
        y = np.full(len(x), number).astype(dtype)
        assert_same(compile_loop(op, [dtype, y[0]], dtype, 8)(x), ELEMENTWISE[op].evaluate(x, y), f"{op} {number}")


def test_division_by_a_literal_needs_no_divide_instruction():
    assert "div" not in native.assembly(loop_source("quot", [dtypes.int32, np.int32(7)], dtypes.int32, 4))


@pytest.mark.parametrize("op", ["maximum", "minimum"])
@pytest.mark.parametrize("bound", [np.float32(1.5), np.float32(np.nan), np.float64(-np.inf)], ids=str)
def test_nan_passes_a_literal_bound_on_either_side(op, bound):
    [x] = samples(bound.dtype, 1)
    for operands in ([x.dtype, bound], [bound, x.dtype]):
        assert_same(compile_loop(op, operands, x.dtype, 8)(x), getattr(np, op)(x, bound), operands)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_remainder_is_exact_beside_multiples_of_the_divisor(dtype):
    rng = np.random.default_rng(0)
    y = rng.uniform(0.1, 10, 20000).astype(dtype)
    x = (y * np.floor(2 ** rng.uniform(0, 60, len(y)))).astype(dtype)
    assert_same(compile_loop("rem", [dtype, dtype], dtype, 8)(x, y), np.fmod(x, y), "rem")


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_fma_rounds_once_with_or_without_the_instruction(dtype):
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 64)).astype(dtype)
    z = -(x * y)
    errors = [Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in zip(x.tolist(), y.tolist(), z.tolist())]
    for host in HOSTS.values():
        with pretend(host):
            assert compile_loop("fma", [dtype] * 3, dtype, 4)(x, y, z).tolist() == errors


def check_cast(x, target, lanes):
    if x.dtype in dtypes.FLOAT and target in dtypes.INTEGER:
        wide = np.trunc(x.astype(float64))
        if not HOST.is_x86:
            x = x[(wide >= np.iinfo(target).min) & (wide < np.iinfo(target).max + 1.0)]
        elif target == dtypes.uint32:  # Beyond this range, NumPy's vector loop and its remainder loop disagree.
            x = x[(wide >= -(2**31)) & (wide < 2**32)]
    assert_same(compile_loop("cast", [x.dtype], target, lanes)(x), x.astype(target), f"{x.dtype} to {target}")


@pytest.mark.parametrize("source", HELD, ids=str)
def test_casts_match_numpy(source):
    for target in HELD:
        check_cast(samples(source, 1)[0], target, 8)


@pytest.mark.parametrize("half", sorted(dtypes.HALF, key=str), ids=str)
@pytest.mark.parametrize("lanes", [1, 16])
@pytest.mark.parametrize("host", HOSTS)
def test_every_half_and_every_tie_between_halves_converts_exactly(half, lanes, host):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    ties = (every[:-1].astype(float64) + every[1:].astype(float64)) / 2
    with pretend(HOSTS[host]):
        check_cast(every, float32, lanes)
        for x in (ties, ties.astype(float32)):
            check_cast(np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)]), half, lanes)


@pytest.mark.parametrize("dtype", HELD, ids=str)
def test_select_and_literals_keep_every_bit(dtype):
    x, condition = random(dtype, 0), random(bool_, 1)
    raw = f"u{dtype.itemsize}"
    sign = 1 << 8 * dtype.itemsize - 1
    patterns = [1] if dtype == bool_ else [1, sign]  # The least subnormal, and -0.0 or the least integer.
    if dtype in (float32, float64):
        patterns.append(int(np.array(-np.inf, dtype).view(raw)) + 5)  # A signalling NaN with a payload.
    for lanes, number in zip(itertools.cycle((4, 1)), np.array(patterns, raw).view(dtype)):
        actual = compile_loop("select", [bool_, dtype, number], dtype, lanes)(condition, x)
        assert np.array_equal(actual.view(raw), np.where(condition, x, number).view(raw))


@pytest.mark.parametrize(("a", "b"), [("f4", "i4"), ("u8", "f8"), ("f2", "i2"), ("i1", "u1")])
def test_bitcast_keeps_every_bit(a, b):
    x = random(np.dtype(a), 0)
    assert compile_loop("bitcast", [x.dtype], np.dtype(b), 2)(x).tobytes() == x.tobytes()


def test_exact_operations_compile_for_aarch64():
    cases = [(op, [dtypes.int32] * 2, dtypes.int32) for op in ("quot", "pow", "shr")]
    cases += [(op, [float32] * 2, float32) for op in ("rem", "maximum", "nextafter")]
    cases += [("cast", [float64], float16), ("cast", [float16], dtypes.uint64)]
    with pretend(AARCH64):
        for op, operands, result in cases:
            assert native.object_code(loop_source(op, operands, result, 4))[18] == 183  # ELF's number for AArch64.


@pytest.mark.parametrize(("op", "dtype"), [("exp", "i4"), ("exp", "f2"), ("not", "f4"), ("neg", "c8")])
def test_an_operation_on_the_wrong_dtype_is_refused(op, dtype):
    with pytest.raises(UnsupportedError, match="A CPU kernel cannot"):
        loop_source(op, [np.dtype(dtype)], np.dtype(dtype), 4)
