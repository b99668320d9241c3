"""Users' rules inside loops, branches and checkpoints, and the functions that are built on such rules."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cinn
import cinn.numpy as jnp
from cinn import lax
from cinn.errors import UnsupportedError
from cinn.scipy.sparse.linalg import cg
from cinn.testing import assert_matches_jax, check_grads

V = np.array([2.0, -3.0, 0.5])
A = np.array([[3.0, 1.0, 0.0], [-1.0, 2.0, 0.5], [0.0, 1.0, 4.0]])


@cinn.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -1, 1),))


@pytest.mark.parametrize(
    "loop",
    [
        lambda w: lax.scan(lambda c, v: (c + clipped(w) * v, None), 0.0, V)[0],
        lambda w: lax.scan(lambda c, pair: (c + clipped(pair[0]) * pair[1], None), 0.0, (jnp.full(3, w), V))[0],
        lambda w: lax.map(lambda v: cinn.checkpoint(clipped)(w) * v, V).sum(),
        lambda w: lax.while_loop(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + clipped(w) * V[c[0]]), (0, 0.0), max_steps=3
        )[1],
        lambda w: cinn.vmap(lambda v: lax.cond(v != 0, lambda: clipped(w * np.ones((1, 1)))[0, 0] * v, lambda: v))(
            V
        ).sum(),
    ],
)
def test_a_backward_function_runs_for_each_step_or_lane_even_on_a_value_that_they_share(loop):
    assert cinn.grad(loop)(1.5) == np.clip(V, -1, 1).sum()


def test_a_matrix_that_the_lanes_of_a_branch_share_has_a_backward_pass_for_each():
    def total(w):
        return cinn.vmap(lambda v: lax.cond(v > 0, lambda: clipped(w).sum() * v, lambda: v))(V).sum()

    assert_allclose(cinn.grad(total)(A), np.full((3, 3), 1.5))


def test_a_checkpoint_gives_the_result_of_the_forward_function_under_a_derivative():
    f = cinn.custom_vjp(lambda x: 2 * x)
    f.defvjp(lambda x: (3 * x, None), lambda _, g: (5 * g,))
    assert cinn.value_and_grad(lambda x: cinn.checkpoint(f)(x) ** 2)(1.0) == (9, 30)


def test_a_checkpointed_function_may_assign_to_the_containers_that_it_is_given():
    @cinn.checkpoint
    def doubled(state):
        state["x"] = 2 * state["x"]
        return state

    def both(x):
        state = {"x": x}
        return doubled(state)["x"] * state["x"]

    assert (both(3.0), cinn.grad(both)(3.0)) == (18, 12)


def test_a_policy_decides_only_whether_work_is_repeated():
    def slope(policy):
        return cinn.grad(cinn.checkpoint(policy=policy)(lambda x: np.sin(A @ x).sum()))

    policies = cinn.checkpoint_policies
    for policy, repeats in [(policies.everything_saveable, False), (policies.dots_saveable, True)]:
        assert_allclose(slope(policy)(V), np.cos(A @ V) @ A)
        assert ("checkpoint" in str(cinn.make_graph(slope(policy))(V))) == repeats


def test_a_cotangent_may_have_another_precision_than_its_argument():
    f = cinn.custom_vjp(lambda x, y: x * y)
    f.defvjp(lambda x, y: (x * y, (x, y)), lambda saved, g: (g * saved[1], (g * saved[0]).sum()))
    assert cinn.grad(lambda y: f(np.ones(2, np.float32), y).sum())(2.0) == 2


def test_custom_gradient_takes_the_backward_function_as_a_closure():
    pair = cinn.custom_gradient(lambda x, y: (x * y, lambda g: (g * x, 2 * g * y)))
    single = cinn.custom_gradient(lambda x: (np.sin(x), lambda g: g * x**2))
    assert (pair(2.0, 3.0), cinn.grad(pair, (0, 1))(2.0, 3.0), cinn.grad(cinn.grad(single))(2.0)) == (6, (2, 6), 4)


def test_closure_convert_lets_a_rule_cover_captured_values():
    apply = cinn.custom_vjp(lambda f, *args: f(*args), nondiff_argnums=(0,))
    apply.defvjp(lambda f, *args: (f(*args), args), lambda f, args, g: cinn.vjp(f, *args)[1](10 * g))

    def outer(a):
        converted, captured = cinn.closure_convert(lambda x: a * x, 2.0)
        return apply(converted, 2.0, *captured)

    assert (outer(3.0), cinn.grad(outer)(3.0)) == (6, 20)


def test_linear_transpose_needs_only_types_and_refuses_what_is_not_linear():
    like = cinn.ShapeDtypeStruct((3,), float)
    running = cinn.linear_transpose(lambda x: lax.scan(lambda c, row: (c + row, c + row), 0.0, A @ x)[1], like)
    assert_allclose(running(V)[0], V @ np.tri(3) @ A)
    with pytest.raises(UnsupportedError, match="not linear"):
        cinn.linear_transpose(lambda x: x * x, like)(V)


def test_custom_root_is_differentiated_implicitly_to_any_order(target):
    def newton(f, x):
        return lax.while_loop(lambda x: abs(f(x)) > 1e-13, lambda x: x - f(x) / cinn.grad(f)(x), x), 7

    def root(a):
        return lax.custom_root(lambda x: x**3 - a, 1.0, newton, lambda g, y: y / g(1.0), has_aux=True)[0]

    found = cinn.jit(cinn.vmap(lambda a: (root(a), cinn.grad(root)(a), cinn.grad(cinn.grad(root))(a))))(abs(V))
    assert_allclose(found, [abs(V) ** (1 / 3), abs(V) ** (-2 / 3) / 3, -2 / 9 * abs(V) ** (-5 / 3)])


def solved(a, b, **options):
    return lax.custom_linear_solve(lambda x: a @ x, b, lambda _, b: np.linalg.solve(lax.stop_gradient(a), b), **options)


def test_custom_linear_solve_has_both_modes_if_it_can_solve_the_transposed_system():
    def f(a, b):
        return solved(a, b, transpose_solve=lambda vecmat, b: np.linalg.solve(cinn.jacfwd(vecmat)(b), b))

    check_grads(f, (A, V))
    assert_allclose(cinn.vmap(f, (0, None))(np.stack([A, A.T]), V), [np.linalg.solve(a, V) for a in (A, A.T)])
    assert_allclose(cinn.jacfwd(solved, 1)(A, V), np.linalg.inv(A))
    with pytest.raises(UnsupportedError, match="transpose_solve"):
        cinn.jacrev(solved, 1)(A, V)


def test_conjugate_gradients_solve_a_system_of_trees_and_its_derivative(target):
    def f(a):
        return cg(lambda x: {"x": a @ (a.T @ x["x"])}, {"x": V}, tol=1e-13)[0]["x"].sum()

    x, y = np.linalg.solve(A @ A.T, V), np.linalg.solve(A @ A.T, np.ones(3))
    value, slope = cinn.jit(cinn.value_and_grad(f))(A)
    assert_allclose(value, x.sum())
    assert_allclose(slope, -(np.outer(x, y) + np.outer(y, x)) @ A)


def test_a_linear_solve_can_be_compared_with_jax():
    assert_matches_jax(lambda a: solved(a + a.T, V, symmetric=True), A, order=1)


def test_pure_callback_gives_results_inside_loops_and_under_vmap(target):
    def in_python(x, **options):
        return cinn.pure_callback(lambda x, by: {"y": np.sort(x) * by}, {"y": x}, x, by=2, **options)["y"]

    def run(a):
        whole = cinn.vmap(lambda x: cinn.pure_callback(np.sort, x, x, vmap_method="broadcast_all"))
        return lax.map(in_python, a), cinn.vmap(in_python)(a), 2 * whole(a)

    assert_allclose(cinn.jit(run)(A), [2 * np.sort(A)] * 3)
    assert_allclose(in_python(V), 2 * np.sort(V))
    with pytest.raises(ValueError, match="was promised"):
        cinn.jit(lambda x: cinn.pure_callback(np.sum, x, x))(V)
    with pytest.raises(UnsupportedError, match="custom_jvp"):
        cinn.jacfwd(in_python)(V)
