import collections
import dataclasses
import functools
import itertools
import types

import jax
import jax.flatten_util
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.stats

import cinn
from cinn.flatten_util import ravel_pytree

TREE = {"b": np.arange(3.0), "a": np.array([[0.5, -1.0], [2.0, 0.25]])}


def test_a_tree_is_ravelled_in_jaxs_order_and_differentiated_through(target):
    def newton(fw):
        def step(tree):
            flat, unravel = fw.flatten_util.ravel_pytree(tree)
            return flat, unravel(fw.grad(lambda v: (unravel(v)["a"] ** 3).sum() * unravel(v)["b"][1])(flat))

        return fw.tree.leaves(fw.jit(step)(TREE))

    for got, want in zip(newton(cinn), newton(jax), strict=True):
        np.testing.assert_allclose(got, want)


def test_unravelling_restores_dtypes_and_shares_no_memory():
    flat, unravel = ravel_pytree([np.float32(1.5), np.array([2, 3]), np.ones(2)])
    restored = unravel(flat)
    assert [x.dtype for x in restored] == [np.float32, np.int64, np.float64]
    assert not np.shares_memory(restored[2], flat)
    with pytest.raises(ValueError, match="5 elements"):
        unravel(flat[1:])


def test_only_options_that_already_hold_are_accepted():
    cinn.config.update("jax_enable_x64", True)
    for name, value in [("jax_enable_x64", False), ("jax_debug_nans", True)]:
        with pytest.raises(cinn.errors.UnsupportedError, match=name):
            cinn.config.update(name, value)


def test_paths_to_leaves_read_as_jaxs_do():
    def run(fw):
        util = fw.tree_util

        @functools.partial(util.register_dataclass, data_fields=["x"], meta_fields=[], drop_fields=["dropped"])
        @dataclasses.dataclass
        class Fields:
            x: object
            dropped: int = 5

        plain, keyed, fixed = (type(name, (types.SimpleNamespace,), {"__hash__": lambda _: 0}) for name in "abc")
        util.register_pytree_node(plain, lambda node: ([node.x], None), lambda _, xs: plain(x=xs[0]))
        util.register_pytree_with_keys(keyed, lambda n: ([(util.DictKey(3), n.x)], None), lambda _, xs: keyed(x=xs[0]))
        pair = collections.namedtuple("Pair", "first second")
        tree = {"b": [1, pair(2, None)], "a": Fields(plain(x=keyed(x=3)), 6), "c": util.register_static(fixed)()}
        texts = fw.tree.map_with_path(lambda path, x: f"{util.keystr(path)} {path} {x}", tree)
        simple = [util.keystr(path, simple=True, separator="/") for path, _ in fw.tree.leaves_with_path(tree)]
        return fw.tree.leaves(texts), simple, texts["a"].dropped, fw.tree.broadcast((1, 2), ([0, 0], {"a": 0}))

    assert run(cinn) == run(jax)


def test_register_dataclass_refuses_to_lose_a_field():
    point = dataclasses.make_dataclass("Point", ["x", "y"])
    with pytest.raises(ValueError, match="`y`"):
        cinn.tree_util.register_dataclass(point, ["x"], [])
    with pytest.raises(TypeError, match="both"):
        cinn.tree_util.register_dataclass(point, ["x"])


def test_arrays_can_be_made_like_the_result_of_eval_shape():
    def zeros(tree):
        return cinn.tree.map(cinn.numpy.zeros_like, cinn.eval_shape(lambda t: t["a"].astype("f4"), tree))

    for made in (zeros(TREE), cinn.jit(zeros)(TREE)):
        np.testing.assert_array_equal(made, np.zeros((2, 2), "f4"), strict=True)


def test_traced_and_real_arrays_are_instances_of_array():
    def kinds(x):
        return [isinstance(y, cinn.Array) for y in (x, x.sum(), 1.0, [x])]

    assert kinds(TREE["a"]) == cinn.jit(kinds)(TREE["a"]) == [True, True, False, False]


def test_disable_jit_runs_python_for_as_long_as_it_lasts():
    @cinn.jit
    @cinn.named_scope("a label")
    def is_real(x):
        return x.__class__ is np.ndarray

    with cinn.disable_jit():
        during = is_real(TREE["a"])
    assert (during, is_real(TREE["a"])) == (True, False)


def test_densities_match_scipy(target):
    continuous = {"beta": (2, 3.0), "chi2": (3,), "gamma": (2.5,), "pareto": (2,), "t": (3,)}
    continuous |= dict.fromkeys(["cauchy", "expon", "laplace", "logistic", "uniform"], ())
    discrete = {"bernoulli": (0.3,), "binom": (5, 0.3), "geom": (0.3,), "nbinom": (3, 0.3), "poisson": (2.5,)}

    def run(stats, x, k):
        return [
            *(getattr(stats, name).logpdf(x, *shapes, 0.2, scale=2) for name, shapes in continuous.items()),
            *(getattr(stats, name).pmf(k, *shapes, loc=1) for name, shapes in discrete.items()),
            stats.dirichlet.logpdf(np.stack([abs(x) / 9, abs(x) / 20]), np.array([1.0, 2.0, 3.5])),
        ]

    given = np.array([-1.0, 0.3, 1.0, 2.5, 4.0]), np.array([0, 1, 2, 5, 7])
    np.testing.assert_allclose(cinn.jit(run, static_argnums=0)(cinn.scipy.stats, *given), run(scipy.stats, *given))


@pytest.mark.parametrize("name", ["convolve", "correlate", "convolve2d", "correlate2d"])
def test_convolutions_match_scipy(name):
    large, small = np.sin(np.arange(30.0)).reshape(5, 6), np.cos(np.arange(12.0)).reshape(4, 3)
    for mode, pair in itertools.product(["full", "same", "valid"], [(large, small), (small, large)]):
        got, wanted = (getattr(signal, name)(*pair, mode) for signal in (cinn.scipy.signal, scipy.signal))
        np.testing.assert_allclose(got, wanted, atol=1e-14)


@pytest.mark.parametrize("mode", ["grid-constant", "nearest", "grid-wrap", "mirror", "reflect"])
def test_map_coordinates_matches_scipy(mode):
    image, places = np.sin(np.arange(12.0)).reshape(4, 3), [np.linspace(-7.3, 9.1, 9), np.linspace(-5.2, 8.3, 9)]
    for order in (0, 1):
        got = cinn.scipy.ndimage.map_coordinates(image, places, order, mode.removeprefix("grid-"), 2)
        np.testing.assert_allclose(got, scipy.ndimage.map_coordinates(image, places, None, order, mode, 2))


def test_a_registered_dataclass_derives_its_other_attributes_anew():
    @cinn.tree_util.register_dataclass
    @dataclasses.dataclass
    class Scale:
        logarithm: object

        def __post_init__(self):
            self.value, self.count = np.exp(self.logarithm), self.logarithm.shape[-1]

    def total(scale):
        twice = cinn.custom_vjp(lambda s: Scale(2 * s.logarithm))
        twice.defvjp(lambda s: (twice(s), None), lambda _, g: (Scale(2 * g.logarithm),))
        rows = cinn.vmap(lambda _: twice(scale))(np.ones(2))
        ended = cinn.lax.while_loop(lambda s: s.value[0] < 0, lambda s: s, scale, max_steps=1)
        return cinn.lax.scan(lambda c, row: (c + row.value.sum(), None), 0.0, rows)[0] + ended.value.sum()

    x = TREE["b"]
    for slope in (cinn.grad(total), cinn.jit(cinn.grad(total))):
        np.testing.assert_allclose(cinn.tree.leaves(slope(Scale(x))), [4 * np.exp(2 * x) + np.exp(x)])


def test_patches_toeplitz_matrices_and_preferred_types_match_jax():
    def run(fw, x):
        layouts = "NHWC", "HWIO", "NHWC"
        patches = fw.lax.conv_general_dilated_patches(x[None], (2, 2), (1, 2), "SAME", dimension_numbers=layouts)
        narrow = (100 * x[0]).astype("i1")
        products = (f(narrow, narrow.T, preferred_element_type="i4") for f in (fw.numpy.dot, fw.numpy.matmul))
        return patches, fw.scipy.linalg.toeplitz(x[0, 0] * 1j + 1), fw.scipy.linalg.toeplitz(x[0].T, x[1, 0]), *products

    x = np.sin(np.arange(24.0)).reshape(3, 4, 2)
    for got, wanted in zip(run(cinn, x), jax.jit(run, static_argnums=0)(jax, x), strict=True):
        np.testing.assert_allclose(got, wanted, strict=True)


@pytest.mark.parametrize("size", [1, 5])
def test_a_tridiagonal_system_is_solved_even_with_a_zero_on_its_diagonal(size):
    def dense(dl, d, du, b):
        return np.linalg.solve(np.diag(dl[1:], -1) + np.diag(d) + np.diag(du[:-1], 1), b)

    def both(solve):
        return cinn.value_and_grad(lambda args: (solve(*args) ** 2).sum())((dl, d, du, b))

    dl, d, du, *b = np.random.default_rng(0).normal(size=(5, size))
    d[: size // 2], b = 0, np.transpose(b)
    for got, wanted in zip(*(cinn.tree.leaves(both(f)) for f in (cinn.lax.linalg.tridiagonal_solve, dense))):
        np.testing.assert_allclose(got, wanted)
