"""Functions with control flow, written once for cinn and JAX. Each takes a vector of 4 and a 4x4 matrix."""

import functools
from functools import partial

import jax
import numpy as np

import cinn

RNG = np.random.default_rng(0)
X, W, BATCH = RNG.normal(size=4), 0.5 * RNG.normal(size=(4, 4)), RNG.normal(size=(3, 4))


def assert_close(got, wanted, tolerance=1e-9):
    got, wanted = cinn.tree.leaves(got), jax.tree.leaves(wanted)
    assert len(got) == len(wanted)
    for number, (a, b) in enumerate(zip(got, wanted)):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"leaf {number}"
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False, err_msg=f"leaf {number}")


def scan_with_trees(fw, x, w):
    xp = fw.numpy

    def step(carry, rows):
        h = xp.tanh(xp.exp(w / 4) @ carry["h"] + rows[0] * rows[1])
        return {"h": h, "n": carry["n"] + 1, "fixed": carry["fixed"]}, (h.sum() * carry["n"], rows[1], None)

    last, (ys, same, _) = fw.lax.scan(step, {"h": xp.ones(4), "n": 0, "fixed": x}, (w, x), reverse=True)
    return last["h"] * last["fixed"] + ys * same


def scan_whose_carries_change_places(fw, x, w):
    def step(carry, _):
        a, b, c = carry
        return (b, c, fw.numpy.sin(a) * w[0]), a

    last, ys = fw.lax.scan(step, (fw.numpy.zeros(4), fw.numpy.ones(4), x), None, length=5)
    return last[0] + ys.sum(0)


def nested_loops(fw, x, w):
    def outer(h, row):
        return fw.lax.fori_loop(1, 4, lambda i, v: fw.numpy.cos(v * row) + h / i, h), h.max()

    h, tops = fw.lax.scan(outer, x, w[:3])
    return h + tops.sum()


def indexing_loop(fw, x, w):
    return fw.lax.fori_loop(1, 4, lambda i, v: v.at[i].set(fw.numpy.sin(v[i - 1]) * w[i, i] + v[i]), x)


def cond_on_data(fw, x, w):
    xp = fw.numpy
    return fw.lax.cond(x[0] > 0, lambda v: xp.tanh(w @ v) * xp.exp(v), lambda v: xp.sin(v) * w[1], x)


def switch_in_scan(fw, x, w):
    xp = fw.numpy
    branches = [lambda h, row: h * row, lambda h, row: xp.cos(h), lambda h, row: h]

    def step(h, row):
        return fw.lax.switch(xp.floor(3 * (h @ row)).astype(int), branches, h, row) + 0.1, h[0]

    h, ys = fw.lax.scan(step, x, w)
    return h + ys


def loop_in_cond(fw, x, w):
    def looping():
        return fw.lax.scan(lambda h, row: (fw.numpy.tanh(h + row), None), x, w)[0]

    return fw.lax.cond(x[0] > 0, looping, lambda: x * x)


def mapped(fw, x, w):
    return fw.lax.map(lambda row: fw.numpy.sin(row @ x), w, batch_size=3) + fw.lax.map(fw.numpy.cos, x)


def checkpoints(fw, x, w):
    layer = fw.checkpoint(lambda h, row: (fw.numpy.tanh(w @ h) * row, None))
    return fw.checkpoint(lambda v: fw.lax.scan(layer, fw.numpy.sin(v), w)[0] * v)(x)


def recursive_custom_jvp(fw, x, w):
    @partial(fw.custom_jvp, nondiff_argnums=(0,))
    def f(scale, pair):
        return {"y": fw.numpy.exp(scale * pair[0]) * pair[1]}

    @f.defjvp
    def _(scale, primals, tangents):
        y = f(scale, *primals)
        return y, {"y": 3 * y["y"] * tangents[0][0] + tangents[0][1]}  # Not the true derivative.

    if fw is not cinn:  # Inside a scan, JAX forgets the rule after the first derivative.
        return f(0.2, (f(0.2, (x, w[0]))["y"], w[1]))["y"]
    return fw.lax.scan(lambda h, row: (f(0.2, (h, row))["y"], None), x, w[:2])[0]


def custom_vjp_in_scan(fw, x, w):
    @fw.custom_vjp
    def f(h, row, count):
        return fw.numpy.sin(h) * row * count

    def backward(saved, g):
        h, row = saved
        return 2 * g * fw.numpy.cos(h) * row, g * h, None  # Not the true derivative.

    f.defvjp(lambda h, row, count: (fw.numpy.sin(h) * row * count, (h, row)), backward)
    return fw.lax.scan(lambda h, row: (f(h, row, 2), None), x, w[:3])[0]


def while_on_data(fw, x, w):
    def step(state):
        return state[0] + 0.7 + x[0] ** 2, fw.numpy.tanh(w @ state[1] + state[0])

    if fw is cinn:
        return fw.lax.while_loop(lambda state: state[0] < 3, step, (0.0, x), max_steps=6)[1]
    # JAX has no reverse mode for its `while_loop`.
    return fw.lax.fori_loop(0, 6, lambda _, state: fw.lax.cond(state[0] < 3, step, lambda s: s, state), (0.0, x))[1]


PROGRAMS = [
    scan_with_trees,
    scan_whose_carries_change_places,
    nested_loops,
    indexing_loop,
    cond_on_data,
    switch_in_scan,
    loop_in_cond,
    mapped,
    checkpoints,
    recursive_custom_jvp,
    custom_vjp_in_scan,
    while_on_data,
]


def first_order(fw, program):
    return fw.jit(fw.value_and_grad(lambda x, w: (program(fw, x, w) ** 2).sum(), (0, 1)))(X, W)


def mixed_orders(fw, program):
    """Second derivatives by both modes, with `vmap` inside and outside a gradient."""

    def loss(x, w):
        return (program(fw, x, w) ** 2).sum()

    def penalty(w, xs):
        return (fw.vmap(fw.grad(loss), (0, None))(xs, w) ** 2).sum()

    def slope(x, w):
        return fw.grad(lambda w: fw.vmap(loss, (0, None))(x, w).sum())(w)

    return fw.jit(lambda xs, w: (fw.grad(penalty, (0, 1))(w, xs), fw.jvp(slope, (xs, w), (xs[::-1], w.T))))(BATCH, W)


@functools.cache
def in_jax(check, program):
    return check(jax, program)
