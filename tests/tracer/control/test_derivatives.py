"""Jacobians, custom derivatives, `eval_shape` and callbacks."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import cinn
from cinn import lax
from cinn.errors import UnsupportedError
from cinn.testing import assert_matches_jax, check_grads
from tests.tracer.control.programs import W, X, assert_close, scan_with_trees, switch_in_scan, while_on_data


@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian"])
def test_jacobians_of_trees_match_jax(name):
    def run(fw):
        def f(p, unused, s):
            y = fw.numpy.tanh(p["w"][:2] @ p["x"]) * s
            return {"y": y, "constant": fw.numpy.ones(2), "total": y.sum()}, s + 1

        return fw.jit(getattr(fw, name)(f, (0, 2), has_aux=True))({"w": W, "x": X}, 3, np.array(2.0))

    got, wanted = run(cinn), run(jax)
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    assert_close(got, wanted)


def test_jacobians_of_complex_functions_need_to_be_told_that_they_are_holomorphic():
    z = np.array([1 + 2j, 3j])
    for jacobian in (cinn.jacfwd, cinn.jacrev):
        assert_allclose(jacobian(lambda z: z * z, holomorphic=True)(z), np.diag(2 * z))
        with pytest.raises(TypeError, match="holomorphic=True"):
            jacobian(lambda z: z * z)(z)


def test_linearize_runs_the_function_once(capsys):
    def f(x, n):
        cinn.debug.print("ran")
        return lax.fori_loop(0, 3, lambda i, y: np.sin(y) * n, x)

    value, slope = cinn.linearize(f, X, 2)
    results = [slope(t, 0) for t in W[:2]]
    assert capsys.readouterr().out == "ran\n"
    for t, result in zip(W, results):
        assert_close((value, result), cinn.jvp(lambda x: f(x, 2), (X,), (t,)))


@pytest.mark.parametrize("program", [scan_with_trees, switch_in_scan, while_on_data])
def test_assert_matches_jax_follows_control_flow(program):
    assert_matches_jax(lambda x: program(cinn, x, W), X, order=1)


def test_third_derivatives_of_a_loop_with_a_branch():
    def f(x):
        return lax.fori_loop(0, 3, lambda i, y: lax.cond(i == 1, lambda: y * x, lambda: y * y), x)

    assert cinn.grad(cinn.grad(cinn.grad(f)))(1.0) == 6 * 5 * 4


def test_a_custom_jvp_may_close_over_traced_values():
    def f(x, a, only_in_rule):
        @cinn.custom_jvp
        def g(x):
            return x * a * a

        g.defjvps(lambda t, y, x: t * only_in_rule * x)
        return lax.fori_loop(0, 1, lambda i, x: g(x), x)

    xs, ones = np.array([2.0, 3.0]), np.ones(2)
    slopes = cinn.jit(cinn.vmap(cinn.grad(f, (0, 1, 2))))(xs, 5 * ones, 7 * ones)
    assert_close(slopes, (7 * xs, 10 * xs, 0 * xs))
    assert cinn.grad(cinn.grad(f), 2)(2.0, 5.0, 7.0) == 2


def test_a_custom_vjp_takes_traced_nondiff_arguments_keywords_and_defaults():
    @partial(cinn.custom_vjp, nondiff_argnums=(0,))
    def clipped_slope(limit, tree, gain=2.0):
        return tree["x"] * gain

    def backward(limit, shape, g):
        assert shape == () and type(shape) is tuple
        return {"x": np.clip(g, -limit, limit), "other": None}, None

    clipped_slope.defvjp(lambda limit, tree, gain: (clipped_slope(limit, tree, gain), tree["x"].shape), backward)

    def f(x, limit):
        return 10 * clipped_slope(limit, tree={"x": x, "other": (x, x)})

    got = cinn.vmap(cinn.value_and_grad(f, (0, 1)))(np.ones(2), np.array([3.0, 30.0]))
    assert_close(got, (np.full(2, 20.0), np.array([3.0, 10]), np.zeros(2)))
    assert clipped_slope(1, {"x": 4}) == 8
    with pytest.raises(UnsupportedError, match="Forward mode"):
        cinn.jvp(f, (1.0, 3.0), (1.0, 0.0))


def test_a_linear_custom_vjp_has_every_mode_to_second_order():
    @cinn.custom_vjp
    def f(x):
        return np.exp(x) * x

    f.defvjp(lambda x: (f(x), (f(x), x)), lambda saved, g: (g * (saved[0] + np.exp(saved[1])),))
    check_grads(f, (X,), order=2)


def test_a_rule_may_push_its_tangents_through_a_loop_of_its_own():
    @cinn.custom_jvp
    def power(x):
        return x**4

    @power.defjvp
    def _(primals, tangents):
        (x,), (t,) = primals, tangents
        return lax.fori_loop(0, 3, lambda i, pair: (pair[0] * x, pair[1] * x + pair[0] * t), (x, t))

    assert cinn.value_and_grad(cinn.grad(lambda x: power(x) * x))(2.0) == (80, 160)


def test_a_rule_is_needed_only_where_a_derivative_reaches_it():
    f = cinn.custom_jvp(lambda x: x * 2)
    assert cinn.grad(lambda x: x * f(3.0))(1.0) == 6
    with pytest.raises(TypeError, match="defjvp"):
        cinn.grad(f)(1.0)


def test_a_rule_that_is_set_anew_is_seen_by_the_next_call():
    f = cinn.custom_jvp(lambda x: x)
    slope = cinn.jit(cinn.grad(f))
    for gain in (2, 3):
        f.defjvps(lambda t, y, x, gain=gain: t * gain)
        assert slope(np.array(1.0)) == slope(np.array(1.0)) == gain
    assert slope.cache_info().misses == 2


def test_a_pullback_that_calls_a_custom_function_can_be_differentiated_later():
    double = cinn.custom_jvp(lambda x: 2 * x)
    double.defjvps(lambda t, y, x: 5 * t)
    f = cinn.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (double(g),))
    pullback = cinn.vjp(f, 1.0)[1]
    assert cinn.value_and_grad(lambda g: pullback(g)[0])(1.0) == (2, 5)


def test_under_plain_grad_a_function_with_a_rule_may_call_any_library():
    @cinn.custom_jvp
    def f(x):
        return scipy.special.airy(float(x))[0]

    f.defjvps(lambda t, y, x: t * scipy.special.airy(float(x))[1])
    assert_allclose(cinn.value_and_grad(f)(0.3), scipy.special.airy(0.3)[:2])


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x: x, None, "must return a pair"),
        (lambda x: ((x, x), None), None, "structure"),
        (lambda x: (x[:1], None), None, r"float64\[1\], where float64\[4\]"),
        (lambda x: (x, None), lambda _, g: g, "tuple of 1 cotangents"),
        (lambda x: (x, None), lambda _, g: (g.sum(),), r"float64\[\], where float64\[4\]"),
    ],
)
def test_a_rule_that_does_not_fit_is_explained(forward, backward, message):
    f = cinn.custom_vjp(lambda x: x)
    f.defvjp(forward, backward)
    with pytest.raises(cinn.errors.CinnError, match=message):
        cinn.grad(lambda x: f(x).sum())(X)


def test_a_checkpoint_sees_python_values_and_keeps_its_writes():
    @partial(cinn.checkpoint, static_argnums=1)
    def f(x, square, *, out):
        out[0] = x.sum()
        return x * x if square else x, len(x), "name"

    def loss(x):
        out = np.zeros(1)
        y, size, _ = f(x, True, out=out)
        return y[: size - 1].sum() + out[0]

    assert_allclose(cinn.jit(cinn.grad(loss))(X), [*(2 * X[:3] + 1), 1])


def test_eval_shape_computes_nothing(capsys):
    @dataclasses.dataclass
    class Result:
        y: object
        name: str

    def f(x, *, w, n):
        cinn.debug.print("ran")
        x += 1
        return Result((x @ w)[:n], "text")

    x, huge = np.zeros((3, 2), np.float32), cinn.ShapeDtypeStruct((2, 10**12), np.float16)
    wanted = Result(cinn.ShapeDtypeStruct((2, 10**12), np.float32), "text")
    assert cinn.eval_shape(f, x, w=huge, n=2) == wanted
    assert cinn.jit(lambda x: cinn.eval_shape(f, x, w=huge, n=2).y.size)(x) == 2 * 10**12
    assert not x.any() and not capsys.readouterr().out


def test_lower_takes_shapes_in_place_of_arrays():
    compiled = cinn.jit(lambda p: p["x"] * 2).lower({"x": cinn.ShapeDtypeStruct((4,), float)}).compile()
    assert_allclose(compiled({"x": X}), 2 * X)


def test_prints_keep_their_order_and_happen_once_under_grad(target, capsys):
    @cinn.checkpoint
    def step(x, i):
        cinn.debug.print("step {i}: {x:.0f}", i=i, x=x)
        lax.cond(i == 1, lambda: cinn.debug.print("{}", "odd"), lambda: None)
        return x * x, None

    def f(x):
        cinn.debug.print("start")
        lax.while_loop(lambda y: y < 3, lambda y: (cinn.debug.print("{}", y), y + 1)[1], x)
        y = lax.scan(step, x, np.arange(3))[0]
        cinn.debug.print("end {}", y)
        return y

    assert cinn.jit(cinn.grad(f))(np.array(2.0)) == 8 * 2**7
    wanted = ["start", "2.0", "step 0: 2", "step 1: 4", "odd", "step 2: 16", "end 256.0"]
    assert capsys.readouterr().out.splitlines() == wanted


def test_a_loop_prints_once_even_if_python_branches_on_its_result(capsys):
    def f(x):
        y = lax.fori_loop(0, 2, lambda i, y: (cinn.debug.print("{}", i), y * x)[1], 1.0)
        return y if y > 0 else -y

    assert cinn.grad(f)(3.0) == 6
    assert capsys.readouterr().out.split() == ["0", "1"]


def test_under_vmap_only_the_lanes_that_take_a_branch_print(capsys):
    cinn.vmap(lambda x: lax.cond(x > 0, lambda: cinn.debug.print("{}", x), lambda: None))(np.array([1, -2, 3]))
    assert capsys.readouterr().out.split() == ["1", "3"]


def test_a_callback_reaches_the_users_own_objects_with_arrays_of_its_own():
    class Log:
        def add(self, tree):
            self.total += tree["z"]

    seen, log = [], Log()
    log.total = 0

    @cinn.jit
    def f(x):
        def step(c, _):
            cinn.debug.callback(lambda c: seen.append(c), c)
            cinn.debug.callback(seen.append, "next")
            cinn.debug.callback(log.add, {"z": c[0] * 1j})
            return c + 1, None

        return lax.scan(step, x, None, 2)[0]

    f(np.zeros(1))
    assert [x if isinstance(x, str) else x.tolist() for x in seen] == [[0], "next", [1], "next"]
    assert log.total == 1j


def test_an_exception_in_a_callback_reaches_the_caller_and_the_next_call_works():
    def complain(x):
        if x < 0:
            raise KeyError("negative")

    f = cinn.jit(
        lambda x: lax.fori_loop(0, 3, lambda i, x: (cinn.debug.callback(complain, x), x - 1)[1], x), strict=True
    )
    with pytest.raises(KeyError, match="negative"):
        f(np.array(1))
    assert f(np.array(5)) == 2
    with pytest.raises(UnsupportedError, match="as an argument"):
        cinn.jit(lambda x: (lambda y: cinn.debug.callback(lambda: print(y)))(x + 1), strict=True)(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jax.numpy.sin(x),
        lambda x: jax.jit(abs)(x),
        lambda x: jax.lax.scan(lambda c, x: (c, x), 0, x),
        lambda x: jax.grad(lambda y: (y * x).sum())(1.0),
        lambda x: jax.nn.relu(x),
    ],
)
def test_a_real_jax_function_that_meets_a_tracer_says_so(call):
    with pytest.raises(cinn.errors.CinnError, match="JAX"):
        cinn.jit(call, strict=True)(X)
