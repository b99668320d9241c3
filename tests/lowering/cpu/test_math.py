"""The elementary functions: their accuracy, their special values, and their independence of the vector's width."""

import functools
import math

import numpy as np
import pytest

from bench import accuracy
from bench.elementwise import compile_loop, loop_source
from cinn.lowering.cpu.codegen import arithmetic
from cinn.lowering.cpu.llvm import native
from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg
from cinn.lowering.cpu.llvm.host import Host, pretend
from cinn.prim.base.dtypes import float32, float64

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

HOSTS = accuracy.hosts()
NEWEST = next(iter(HOSTS))
AARCH64 = Host("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))

each_function = pytest.mark.parametrize("name", accuracy.REFERENCES)
each_dtype = pytest.mark.parametrize("dtype", [float32, float64], ids=str)
each_host = pytest.mark.parametrize("host", HOSTS)


def operands(name, dtype):
    return [dtype] * (2 if name in accuracy.BINARY else 1)


@functools.cache
def routine(name, dtype, host, lanes=None):
    with pretend(HOSTS[host]):
        return compile_loop(name, operands(name, dtype), dtype, lanes or HOSTS[host].vector_bytes // dtype.itemsize)


def arguments(name, dtype, count):
    """Each special value, or each pair of them, and then samples."""
    info = np.finfo(dtype)
    edges = [0, info.smallest_subnormal, info.tiny, 1e-20, 0.5, 1, 2, 2.5, 3, 8, 1000, 2**23 + 1, 2**52 + 1, 1e30]
    edges += [1 - info.epsneg, 1 + info.eps, np.pi, info.max, np.inf, np.nan]
    edges += [math.log(x) + step for x in (info.max, info.smallest_subnormal) for step in (-0.7, -0.01, 0.01, 0.69)]
    special = np.array([sign * x for x in map(float, edges) for sign in (1, -1)], dtype)
    grids = np.meshgrid(*[special] * len(operands(name, dtype)))
    return tuple(np.concatenate([grid.ravel(), x]) for grid, x in zip(grids, accuracy.samples(name, dtype, count, 1)))


@each_function
@each_dtype
def test_error_is_within_four_ulp_on_every_instruction_set(name, dtype):
    xs = arguments(name, dtype, 2000 if dtype == float64 and name in accuracy.MPMATH else 20000)
    exact = accuracy.reference(name, xs)
    for host in HOSTS:
        actual = routine(name, dtype, host)(*xs)
        errors = accuracy.ulp_errors(name, xs, actual, exact)
        at = errors.argmax()
        assert errors[at] <= 4, f"on {host}, {name}{tuple(x[at] for x in xs)} is {exact[at]}, not {actual[at]}"


@each_host
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_float32_beside_each_multiple_of_half_pi_is_reduced_accurately(name, host):
    x = (np.arange(1, 100_000) * (np.pi / 2)).astype(float32)  # These reach past where the C library takes over.
    errors = accuracy.ulp_errors(name, (x,), routine(name, float32, host)(x), accuracy.reference(name, (x,)))
    assert errors.max() <= 4


def test_the_measure_of_error_counts_places_and_wrong_special_values():
    exact = np.array([1.5, 1e-45, 0.0, 0.0, np.nan, 1, np.inf, 1e300, np.nan])
    actual = np.array([1.5 + 3 * 2**-23, 3e-45, -0.0, 1e-45, 1, np.nan, 3.4e38, np.inf, np.nan], float32)
    errors = accuracy.ulp_errors("exp", (actual,), actual, exact)
    np.testing.assert_allclose(errors, [3, 1.29, np.inf, np.inf, np.inf, np.inf, np.inf, 0, 0], atol=0.01)


@each_function
@each_dtype
def test_bits_depend_on_neither_the_width_nor_the_neighbours(name, dtype):
    xs = arguments(name, dtype, 4000)
    order = np.random.default_rng(0).permutation(len(xs[0]))
    expected = routine(name, dtype, NEWEST)(*xs)[order]
    for lanes in (1, 2, 4, 8, 16, 32) if name in ("exp", "log", "erf", "sin") else (1, 128 // dtype.itemsize):
        actual = routine(name, dtype, NEWEST, lanes)(*(x[order] for x in xs))
        np.testing.assert_array_equal(actual, expected)
        assert np.array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


@pytest.mark.parametrize("name", ["erf", "pow", "sin"])
@each_host
def test_older_instruction_sets_give_the_same_bits_at_each_width_too(name, host):
    xs = arguments(name, float32, 4000)
    for lanes in (1, 2, 32):
        np.testing.assert_array_equal(routine(name, float32, host, lanes)(*xs), routine(name, float32, host)(*xs))


@each_dtype
@each_host
def test_results_that_programs_count_on_are_exact(dtype, host):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    twos = np.ldexp(dtype.type(1), exponents)
    digits = np.arange(11 if dtype == float32 else 23)
    whole = np.arange(-255, 256)
    cases = {
        "exp": ([0, -1000, -np.inf], [1, 0, 0]),
        "exp2": (exponents, twos),
        "log2": (twos, exponents),
        "log10": ([float(10 ** int(n)) for n in digits], digits),
        "cbrt": (whole**3, whole),
        "cos": ([0, 1e-10, np.pi], [1, 1, -1]),
        "cosh": ([0], [1]),
        "tanh": ([-20, 1e-20, np.inf], [-1, 1e-20, 1]),
        "erf": ([-7, np.inf], [-1, 1]),
        "erfc": ([0, -7, np.inf], [1, 2, 0]),
    }
    for name, (x, expected) in cases.items():
        np.testing.assert_array_equal(routine(name, dtype, host)(np.array(x, dtype)), np.array(expected, dtype), name)
    powers = [(x, y, x**y) for x in range(-300, 301) for y in range(54) if abs(x**y) <= 2 ** (info.nmant + 1)]
    x, y, expected = np.array(powers, dtype).T
    np.testing.assert_array_equal(routine("pow", dtype, host)(x, y), expected)
    np.testing.assert_array_equal(routine("pow", dtype, host)(np.full_like(twos, 2), exponents.astype(dtype)), twos)


@each_dtype
@each_host
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_never_exceed_one(name, dtype, host):
    assert abs(routine(name, dtype, host)(np.linspace(-20, 20, 2**19, dtype=dtype))).max() <= 1


@each_function
def test_compiles_for_aarch64(name):
    with pretend(AARCH64):
        for dtype in (float32, float64):
            binary = native.object_code(loop_source(name, operands(name, dtype), dtype, 4))
            assert binary[18] == 183  # ELF's number for AArch64.


def test_a_long_routine_is_written_once_however_often_it_is_used():
    f = LlvmFunction("<4 x double> @thrice(<4 x double> %x)")
    value = Reg("<4 x double>", "%x")
    for _ in range(3):
        value = arithmetic.apply(f, "erfc", [value], [float64], float64)
    f.do(f"ret {value}")
    source = native.module_text(f.preamble, [f.text()])
    assert source.count("define ") == 2
    assert f.text().count(" = ") == 3
    assert native.build(source, ["thrice"])["thrice"]
