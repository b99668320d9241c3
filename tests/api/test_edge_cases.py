"""The kinds of wrong answer that array compilers are known for. Values follow NumPy, and derivatives JAX."""

from math import erfc, inf, nan, sqrt

import numpy as np
import pytest
import scipy.stats

import cinn
from cinn.testing import check_grads
from tests.fuzz.checks import assert_same_bits

ODD = np.array([0.0, -0.0, 1.25, -2.5, 7, 2049, 65520, inf, -inf, nan], "f4")
TENTHS = np.array([1, 6, -1, 5.5, 0.5, 2.5, -3.5, 0.49999999999999994])
WIDE = np.array([-(2**63), -7, 0, 5, 2**53, 2**53 + 1, 2**63 - 1])
WORDS = np.array([-(2**31), -9, -1, 0, 7, 2**24 + 1, 2**31 - 1], "i4")
BYTES = np.array([0, 16, 129, 255], "u1")
FLAGS = np.array([[True, True], [False, True], [False, False]])
BOX = np.random.default_rng(0).permutation(60).reshape(3, 4, 5) * 1.0
NOISE = np.random.default_rng(1).standard_normal((4, 70)).astype("f4")
HOLES = np.where(np.arange(70) % 33 == np.array([[0], [5], [32], [99]]), nan, np.round(NOISE) + 9).astype("f4")
TOP = float(np.finfo("f4").max)


def repeated(step, count):
    def function(x):
        for _ in range(count):
            x = step(x)
        return [x]

    return function


def copies_by_an_array_of_rank_0(x, i):
    picked = [x[i], x[:, np.array(1)], np.flip(x[0, 0, 0, ...])]
    view = x[i[()]]
    x += 1
    return [*picked, view + 0]


def updates_results_of_rank_0(x):
    s = x.sum()
    made = [np.where(s > 0, s, 1), np.tensordot(x, x, 3), np.roll(np.array(s), 1), np.unstack(x[0, 0])[1]]
    made += [s.reshape(()), s.squeeze(), np.transpose(s), np.flip(np.array(s))]
    for alias in made:
        alias += 1  # It changes an array, and leaves a scalar alone.
    return made


def updates_one_element(x):
    x[1, 2, 3] *= 3
    return []


# Each function, with its arguments, gives a list of results that must have NumPy's bits.
EXACT = {
    "nonfinite literals": (lambda x: [np.where(x > 1, x, -inf), np.where(x < 1, nan, x), x.astype("f2") - inf], ODD),
    "every digit of a literal": (lambda x, d: [np.clip(x, -TOP, TOP), x * (1 / 3), d * (1 + 2**-52)], ODD, TENTHS),
    "subnormals": (lambda x: [x * 1e-45, x * 2.0**-130, x * 1e-40 > 0], ODD),
    "both zeros": (lambda x: [np.where(x > 1, x, 0.0), np.where(x > 1, x, -0.0), 1 / (x * -0.0), -x, x + 0], ODD),
    "a sum is never -0": (lambda x: [x[:, None].sum(1), x[:, None].mean(1), x.sum(()), np.stack([x, x]).sum(0)], ODD),
    "long integer literals": (lambda n: [np.where(n > 0, n, -(2**63)), n + (2**53 + 1), n == 2**53 + 1], WIDE),
    "NaN through extremes": (lambda x: [np.maximum(x, 9), np.minimum(9, x), np.clip(x, 8, 9), x.max(1)], HOLES),
    "first NaN or tie": (lambda x: [x.argmax(1), x.argmin(1), x.argmax(0)], HOLES),
    "sign of an infinite complex number": (lambda z: [np.sign(z)], np.array([complex(2, -inf), complex(inf, nan), 0])),
    "NaN sorts last": (lambda x: [np.sort(x[1:]), np.sort(-x[1:])], ODD),
    "bounds of clip": (lambda x: [np.clip(x, 2, -1), np.clip(x, None, 1), np.clip(x, x[:, None], 3)], TENTHS),
    "wrapping": (lambda u, n: [(u + u).astype("i2"), (u - 200) // 2, n + 1 > n, abs(n) < 0], BYTES, WORDS),
    "integer division": (lambda n: [n // n[:, None], n % n[:, None], n // 4, n % 8, n % -3], WORDS),
    "division that traps in C": (lambda n, d: [n // d, n % d], WIDE, np.array([[0], [-1]])),
    "shifts and powers": (lambda n, k: [n << k, n >> k, n**39, n**0], WORDS, np.array([[0], [31], [32], [99]], "i4")),
    "float division": (lambda x: [x // 0.1, x % 0.1, x // -2, x % -2, np.round(x)], TENTHS),
    "bool arithmetic": (lambda p: [p + p[::-1], (p + p).astype("i4"), p * ~p, (p + p).sum()], FLAGS),
    "promotion": (lambda n, x: [x * 2.5, n + 1, n.sum(), n + x[:7], n / n, n.mean()], WORDS, ODD),
    "half sums": (lambda h: [h.sum(), (h * 64).mean()], np.ones(4096, "f2")),
    "narrowing casts": (lambda x, d: [x.astype("f2").astype("f4"), d.astype("i4").astype("f8")], ODD, TENTHS),
    "no algebra on floats": (lambda x: [x * 0, x - x, x / x, x == x, (x + 12582912.0) - 12582912.0], ODD),
    "no contraction": (lambda x, y: [x * x[::-1] - y * y[::-1], x * 0.3 - (y * 0.3).max(0)], NOISE, NOISE),
    "empty": (lambda e: [e + 1, e.sum(0), e.prod(), e.max(1), np.concatenate([e, np.ones((1, 3))])], np.ones((0, 3))),
    "rank 0": (lambda s: [s * 2, s.sum(), np.stack([s, s]), s.reshape(1, 1).sum(0) + s], np.array(3.0)),
    "tails": (lambda x: [f(x[:n]) for n in (1, 7, 33, 257) for f in (np.max, np.sum)], -np.arange(300, 0, -1.0)),
    "a narrow tail of one element": (
        lambda p: [~p, ((~p).T + 1.0).astype("bfloat16"), p.all()],
        np.arange(66).reshape(33, 2) % 3 == 0,
    ),
    "negative indices": (lambda x, i: [x[i], x[i, :, i], x[-1, -99:-1], x[::-2, -2]], BOX, np.array([-1, 0, -3])),
    "index chains": (lambda x: [x.transpose(2, 0, 1).reshape(6, 10)[1::2, ::-3].T.reshape(2, 6).sum(1)], BOX),
    "padding": (lambda x: [np.pad(1 / x, (2, 3)), np.pad(np.rint(x) + 1, (1, 40)).sum()], TENTHS),
    "diamonds": (repeated(lambda n: np.maximum(n, 1 - n) - abs(n - 3), 60), np.arange(-9, 9)),
    "stencils": (repeated(lambda x: (x[:-2] + x[1:-1] + x[2:]) * 0.25, 20), NOISE[0]),
    "deep chains": (repeated(lambda n: (n + 3) ^ 5, 750), WIDE),
    "many inputs": (lambda *xs: [sum(xs)], *(np.full(3, k, "f4") for k in range(550))),
    "an array of rank 0 as an index": (copies_by_an_array_of_rank_0, BOX, np.array(2)),
    "arrays of rank 0 and scalars": (updates_results_of_rank_0, BOX),
    "one element in place": (updates_one_element, BOX),
}


@pytest.mark.parametrize("name", EXACT)
def test_results_have_numpys_bits(name, target):
    function, *arguments = EXACT[name]
    ours, theirs = [x.copy() for x in arguments], [x.copy() for x in arguments]
    with np.errstate(all="ignore"):
        wanted = [*function(*theirs), *theirs]
    for n, (got, want) in enumerate(zip([*cinn.jit(function)(*ours), *ours], wanted, strict=True)):
        assert_same_bits(got, want, f"result {n}")


def test_long_sums_and_variances_keep_their_digits(target):
    x, y = np.full(2**20 + 3, 0.1, "f4"), NOISE + np.float32(3000)
    total, variance = cinn.jit(lambda x, y: (x.sum(), y.var(1)))(x, y)
    np.testing.assert_allclose(total, x.size * float(x[0]), rtol=1e-5)
    np.testing.assert_allclose(variance, y.astype("f8").var(1), atol=2e-3)


def test_functions_hold_at_extreme_arguments(target):
    x, nn = np.array([-3e38, -1e10, -200, -1e-30, 1e-10, 200, 1.7e7], "f4"), cinn.nn
    wide, d = x.astype("f8"), np.array([-1e100, -30, -3, 0, 0.5, 6.5, 1e100])
    functions = [np.sin, np.tanh, nn.sigmoid, nn.softplus, nn.gelu]
    *results, exact = cinn.jit(lambda x, d: [*(f(x) for f in functions), nn.gelu(d, approximate=False)])(x, d)
    step = (1 + np.tanh(wide / 2)) / 2
    for got, want in zip(results, [np.sin(wide), np.tanh(wide), step, np.logaddexp(wide, 0), wide * step]):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-37)
    np.testing.assert_allclose(exact, [v * erfc(-v / sqrt(2)) / 2 for v in d], rtol=1e-14, atol=1e-14)


def test_softmax_gives_masked_entries_nothing(target):
    x = np.array([[-inf, 1000, 1000], [-1000, -inf, -inf], [-inf, -inf, -inf]], "f4")
    np.testing.assert_array_equal(cinn.jit(cinn.nn.softmax)(x), [[0, 0.5, 0.5], [1, 0, 0], [nan] * 3])


def test_one_function_takes_any_layout(target):
    def function(x):
        return x * 2 + 1, x.sum(0), x.reshape(-1) - 1

    x, compiled = BOX[0], cinn.jit(function)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape)
    swapped = x.astype(x.dtype.newbyteorder())
    for y in (x, x[::-1, ::-1], np.asfortranarray(x), np.broadcast_to(x[0], x.shape), unaligned, swapped):
        for got, want in zip(compiled(y), function(y)):
            assert_same_bits(got, want, str(y.flags))


def test_results_share_no_memory_with_arguments_each_other_or_later_results(target):
    compiled, x = cinn.jit(lambda x: [x * 1, x.astype(x.dtype), x + 2, x + 2]), np.ones(70_000, "f4")
    arrays = [x, *compiled(x), *compiled(x)]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


@pytest.mark.parametrize("static", [None, 1])
def test_equal_numbers_of_other_types_or_signs_are_other_arguments(static):
    compiled = cinn.jit(lambda p, k: p * k, static_argnums=static)
    for k in (1, 1.0, True, 1 + 0j, np.float32(1), 0.0, -0.0):
        assert_same_bits(compiled(FLAGS, k), FLAGS * k, repr(k))


def test_a_dict_binds_by_name_and_dtypes_of_one_width_differ():
    compiled = cinn.jit(lambda d: d["a"] - 2 * d["b"])
    for x in (WORDS, WORDS.astype("f4")):
        for d in ({"a": x, "b": x[::-1]}, {"b": x, "a": x[::-1]}):
            assert_same_bits(compiled(d), d["a"] - 2 * d["b"], str(list(d)))


POINTS = np.array([-1.0, 0, 1, 1, 4])
SLOPES = {
    "clip shares at its bounds": (lambda x: np.clip(x, 0, 1), [0, 0.5, 0.5, 0.5, 0]),
    "ties in max share": (lambda x: x[:4].max(), [0, 0, 0.5, 0.5, 0]),
    "a tie with itself": (lambda x: np.maximum(x, x), [1] * 5),
    "abs": (np.abs, [-1, 1, 1, 1, 1]),
    "relu": (cinn.nn.relu, [0, 0, 1, 1, 1]),
    "a product with a zero": (np.prod, [0, -4, 0, 0, 0]),
    "repeated indices add up": (lambda x: x[np.arange(3000) % 3 * 2], [1000, 0, 1000, 0, 1000]),
    "a polynomial at zero": (cinn.vmap(cinn.grad(cinn.grad(lambda v: v**0 + v**1 + v**2 + v**3))), [6] * 5),
    "an array of exponents": (lambda x: x[:, None] ** np.arange(3), 1 + 2 * POINTS),
    "an array of exponents, twice": (cinn.grad(lambda x: (x[:, None] ** np.arange(3)).sum()), [2] * 5),
    "unused parts of a stack": (
        lambda x: cinn.grad(lambda a, b: (np.stack([a, b, np.ones(5)]) ** 3).sum(), (0, 1))(x, -x)[1],
        6 * POINTS,
    ),
    "inner and outer variables": (cinn.vmap(lambda x: x * cinn.grad(lambda y: x * y * y)(x)), 6 * POINTS**2),
    "a branch not taken": (
        cinn.vmap(lambda x: cinn.lax.cond(x > 0, np.sqrt, lambda v: -3 * v, x)),
        [-3, -3, 0.5, 0.5, 0.25],
    ),
}


@pytest.mark.parametrize("name", SLOPES)
def test_slopes_at_kinks_ties_and_zeros(name, target):
    function, slopes = SLOPES[name]
    np.testing.assert_array_equal(cinn.jit(cinn.grad(lambda x: function(x).sum()))(POINTS), slopes)


def test_unique_of_an_empty_array_is_all_padding(target):
    def padded(x, **options):
        return cinn.numpy.unique(x, return_counts=True, size=3, **options)

    values, counts = cinn.jit(lambda x: padded(x, fill_value=-1))(np.zeros(0))
    assert (values.tolist(), counts.tolist()) == ([-1, -1, -1], [0, 0, 0])
    with pytest.raises(ValueError, match="fill_value"):
        cinn.jit(padded)(np.zeros(0))


@pytest.mark.parametrize(("name", "method", "parameters"), [("uniform", "pdf", ()), ("poisson", "logpmf", (2.0,))])
def test_a_density_is_nan_at_nan(name, method, parameters):
    x = np.array([1.0, np.nan, -1.0])
    got, want = (getattr(getattr(stats, name), method)(x, *parameters) for stats in (cinn.scipy.stats, scipy.stats))
    np.testing.assert_allclose(got, want)


@pytest.mark.parametrize("lower", [False, True])
def test_the_gradient_of_a_cholesky_factor_matches_finite_differences(lower):
    check_grads(lambda a: cinn.scipy.linalg.cholesky(a, lower=lower), (np.array([[4.0, 1], [1, 3]]),), order=2)


def test_a_density_of_a_selection_needs_no_length(target):
    def likelihood(y, mean):
        seen = y[~np.isnan(y)]
        return scipy.stats.norm.logpdf(seen, mean[0], 2.0).sum() + cinn.scipy.stats.laplace.pdf(seen, mean[0]).sum()

    y, mean = np.array([1, np.nan, 2, 4]), np.array([1.5])
    np.testing.assert_allclose(cinn.jit(likelihood)(y, mean), likelihood(y, mean))
    check_grads(lambda mean: likelihood(y, mean), (mean,), order=1)


def test_interleaved_loads_whose_distance_depends_on_a_symbolic_size(target):
    def f(x):
        return np.roll(x.reshape(-1, 2), 1, -1), x.ravel()[: 2 * len(x) : 2] + x.ravel()[len(x) : 3 * len(x) : 2]

    compiled = cinn.jit(f, dynamic_axes={"x": {0: "n", 2: "n", 3: "n"}})
    for n in (2, 3, 23):
        x = np.arange(2 * n**3).reshape(n, 2, n, n) * (1 + 2j)
        np.testing.assert_equal(compiled(x), f(x))


@pytest.mark.parametrize(
    "write", [lambda v: np.putmask(v, v > 7, [1, 2]), lambda v: np.random.default_rng(0).shuffle(v)]
)
def test_a_library_writes_through_a_reshape_that_may_be_a_view(write):
    def f(x):
        write(x.view("i8").reshape(-1))

    ours, theirs = (np.arange(36, dtype="u8").reshape(6, 6) for _ in range(2))
    with pytest.warns(UserWarning, match="may or may not reach"):
        cinn.jit(f)(ours)
    f(theirs)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*may or may not reach", "ignore::cinn.errors.FixedSizeWarning")
def test_a_write_after_an_effect_goes_through_a_reshape_of_a_symbolic_size(capsys):
    def f(x):
        flat = x[1:].reshape(-1)
        print("once")
        flat[0] = 7

    compiled = cinn.jit(f, dynamic_axes={"x": {0: "n"}})
    for n in (3, 4, 5):
        compiled(x := np.zeros((n, 3)))
        assert x[1, 0] == x.sum() == 7 and capsys.readouterr().out == "once\n"
