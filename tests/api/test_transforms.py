import dataclasses
import math

import numpy as np
import pytest

import cinn
from cinn.errors import ConcretizationError
from cinn.prim.composites import neural
from cinn.testing import assert_matches_jax, check_grads
from tests.tracer.agreement import assert_same, grid


@dataclasses.dataclass
class Weights:
    w: np.ndarray
    b: float


def test_gradients_have_the_structure_of_the_arguments(target):
    def loss(weights, x, *, power):
        return ((weights["layer"].w * x + weights["layer"].b) ** power).sum(), {"size": x.size, "note": "hi"}

    (value, aux), (gradient, _) = cinn.value_and_grad(loss, (0, 1), has_aux=True)(
        {"layer": Weights(np.ones(2), 1.0)}, np.array([1.0, 2.0]), power=2
    )
    assert value == 13 and aux == {"size": 2, "note": "hi"}
    assert_same(gradient, {"layer": Weights(np.array([4.0, 12.0]), np.float64(10))})


def test_derivatives_nest_to_any_order():
    f = np.sin
    for _ in range(6):
        f = cinn.grad(f)
    assert f(0.5) == -math.sin(0.5)


def test_an_exponent_that_is_an_argument_is_exact_at_zero():
    assert cinn.grad(cinn.grad(lambda x, n: x**n))(0.0, 1) == 0


def test_a_python_float_stays_weak_under_grad():
    def f(scale):
        y = np.ones(2, np.float32) * scale
        assert y.dtype == np.float32
        return y.sum()

    assert cinn.grad(f)(3.0) == 2


def test_plain_grad_allows_any_control_flow():
    def f(x):
        while x.max() < 10:
            x = x * x
        return x[x > 2].sum() + float(x[0]) + math.sqrt(x[0])

    assert_same(cinn.grad(f)(np.array([1.0, 2.0])), np.array([6.0, 32.0]))


def test_plain_grad_compiles_nothing_for_a_new_number(monkeypatch):
    f = cinn.grad(lambda x, rate: (x * x * rate).sum())
    f(grid(3), 0.1)
    monkeypatch.setattr("cinn.lowering.compiler.lower", lambda *_: pytest.fail("it compiled again"))
    assert_same(f(grid(3), 0.5), grid(3))


def test_a_derivative_is_never_lost_silently():
    with pytest.raises(ConcretizationError, match="lose its derivative"):
        cinn.grad(lambda x: x.__float__() * x)(1.0)
    with pytest.raises(cinn.errors.UnsupportedError, match=r"pass through `math\.fsum`"):
        cinn.grad(lambda x: math.fsum([x, x]))(1.0)


def test_stop_gradient_makes_a_constant():
    assert cinn.grad(lambda x: x * cinn.lax.stop_gradient({"x": x})["x"].__float__())(3.0) == 3


def test_a_pullback_keeps_what_it_needs_and_can_be_compiled():
    x = np.array([1.0, 2.0])
    y, pull, aux = cinn.vjp(lambda x: ({"cube": x**3}, x.sum()), x, has_aux=True)
    x[:] = 0
    assert y["cube"].tolist() == [1, 8] and aux == 3
    assert pull({"cube": np.ones(2)})[0].tolist() == [3, 12]
    assert cinn.jit(lambda pull, c: pull({"cube": c}))(pull, np.array([2.0, 0.0]))[0].tolist() == [6, 0]


def test_jvp_gives_zeros_for_what_does_not_vary():
    value, tangent, aux = cinn.jvp(lambda x, n: ((x * n, np.ones(1)), n), (2.0, 3), (1.0, 0), has_aux=True)
    assert value[0] == 6 and tangent[0] == 3 and tangent[1] == 0 and aux == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cinn.grad(lambda x: x)(grid(2)), "scalar result"),
        (lambda: cinn.grad(lambda n: n * 1.0)(3), "floating-point inputs"),
        (lambda: cinn.grad(lambda x: x > 0)(1.0), "floating-point result"),
        (lambda: cinn.grad(lambda x: x, argnums=1)(1.0), "argnums=1"),
        (lambda: cinn.grad(lambda x: x, has_aux=True)(1.0), "pair"),
        (lambda: cinn.jvp(np.sin, (grid(2),), (grid(3),)), "does not fit"),
        (lambda: cinn.vjp(np.sin, grid(2))[1]([grid(2), grid(2)]), "does not fit"),
        (lambda: cinn.vmap(np.add)(grid(2), grid(3)), "sizes 2 and 3"),
        (lambda: cinn.vmap(np.add, (0,))(grid(2), grid(2)), "in_axes"),
        (lambda: cinn.vmap(np.sin, 1)(grid(2)), "in_axes"),
        (lambda: cinn.vmap(np.sin, out_axes=None)(grid(2)), "out_axes"),
        (lambda: cinn.vmap(lambda x: [x, -x][: int(x)])(grid(2)), "given to `vmap`"),
    ],
)
def test_misuse_is_explained_at_the_users_line(call, message):
    with pytest.raises(cinn.errors.CinnError, match=message) as caught:
        call()
    assert "test_transforms.py" in str(caught.value)


def test_vmap_takes_trees_of_axes_and_nests(target):
    def f(tree, scale):
        return {"sum": tree["a"] + tree["b"] * scale, "same": tree["b"]}

    mapped = cinn.vmap(f, ({"a": 1, "b": None}, None), {"sum": -1, "same": None})
    assert_same(mapped({"a": grid(2, 3), "b": grid(2)}, 2.0), {"sum": grid(2, 3) + 2 * grid(2, 1), "same": grid(2)})
    table = cinn.vmap(cinn.vmap(cinn.grad(lambda x, y: x * x * y), (None, 0)), (0, None))(grid(2), grid(3))
    assert_same(table, 2 * np.outer(grid(2), grid(3)))


def test_a_registered_class_is_a_tree():
    @cinn.tree_util.register_pytree_node_class
    class Scaled:
        def __init__(self, data, factor):
            self.data, self.factor = data, factor

        def tree_flatten(self):
            return [self.data], self.factor

        @classmethod
        def tree_unflatten(cls, factor, children):
            return cls(*children, factor)

    gradient = cinn.jit(cinn.grad(lambda s: (s.data * s.factor).sum()))(Scaled(grid(2), 3))
    assert type(gradient) is Scaled and gradient.factor == 3 and gradient.data.tolist() == [3, 3]
    assert cinn.tree.map(lambda a, b: a + b, [Scaled(1, 3), None], [Scaled(2, 3), None])[0].data == 3


def penalised(x, w):
    def energy(x):
        y = np.zeros((2, 2))
        y[0] = cinn.nn.softmax(x @ w)
        return (np.clip(y, 0.1, 0.9) ** 2).sum() + cinn.nn.sigmoid(x).sum()

    return cinn.grad(energy)(x) ** 2, x.argmax()


def test_the_checkers_accept_a_right_derivative():
    check_grads(penalised, (grid(3), grid(3, 2)))
    check_grads(lambda x, s: np.tanh(x * s), (grid(3).astype("f4"), 0.5))
    assert_matches_jax(penalised, grid(3), grid(3, 2))


@pytest.fixture
def wrong_second_derivative(monkeypatch):
    from cinn.prim.ops.elementwise import stop_gradient

    monkeypatch.setattr(neural.sigmoid, "rule", lambda t, y, x: t[0] * (y * (1 - stop_gradient(y))))
    neural.sigmoid._instance.cache_clear()
    yield
    neural.sigmoid._instance.cache_clear()


@pytest.mark.usefixtures("wrong_second_derivative")
def test_the_checkers_find_a_wrong_derivative():
    def f(x):
        return cinn.nn.sigmoid(np.sin(x))

    check_grads(f, (grid(3),), order=1)
    for mode in ("fwd", "rev"):
        with pytest.raises(AssertionError, match=f"{mode} of {mode}"):
            check_grads(f, (grid(3),), modes=[mode])
    with pytest.raises(AssertionError, match=r"order 2(.|\n)*first operation that differs is `sigmoid`"):
        assert_matches_jax(f, grid(3))
    with pytest.raises(AssertionError, match="value differs"):
        assert_matches_jax(cinn.grad(lambda x: cinn.grad(lambda x: f(x).sum())(x).sum()), grid(3), order=0)
