"""Programs on Flax, Optax, Equinox and Diffrax run unchanged."""

import jax
import jax.numpy as jnp
import pytest

import cinn.jax
from tests.tracer.jaxpr.agreement import agrees, assert_same


@pytest.fixture(autouse=True)
def with_jaxs_default_types():
    with jax.enable_x64(False):
        yield


def normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


def trains_alike(loss, params, *batch):
    import optax

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, eps=1e-3))

    def step(state, *batch):
        value, gradient = jax.value_and_grad(loss)(state[0], *batch)
        updates, moments = optimizer.update(gradient, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    steps, histories = [cinn.jax.jit(step, donate_argnums=0), jax.jit(step)], []
    for compiled in steps:
        state, losses = jax.tree.map(jnp.copy, (params, optimizer.init(params))), []
        for _ in range(4):
            state, value = compiled(state, *batch)
            losses.append(value)
        histories.append((state[0], losses))
    assert_same(*histories, looser=10)
    assert losses[-1] < losses[0] and steps[0].cache_info()[:2] == (3, 1)


def test_a_linen_model_trains(target):
    import flax.linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.relu(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x))), (2, 2), (2, 2)).reshape(len(x), 9, 4)
            x += nn.MultiHeadAttention(2, use_bias=False)(nn.Dropout(0.2, deterministic=False)(x))
            return nn.RNN(nn.GRUCell(3))(x)

    x, key = normal(0, 2, 6, 6, 3), jax.random.key(1)
    params = jax.jit(Model().init)(key, x)
    trains_alike(lambda params, x, key: jnp.mean((Model().apply(params, x, rngs=key) - 0.5) ** 2), params, x, key)


def test_an_nnx_model_trains():
    import optax
    from flax import nnx

    def history(jit):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(4, 8, use_bias=False, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.gelu, nnx.Linear(8, 1, rngs=rngs))
        structure, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)))

        @jit
        def step(state, x):
            model, optimizer = nnx.merge(structure, state)
            value, gradient = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x[:, :1]) ** 2))(model)
            optimizer.update(model, gradient)
            return nnx.state((model, optimizer)), value

        for _ in range(3):
            state, value = step(state, normal(0, 16, 4))
        return state, value

    assert_same(history(cinn.jax.jit), history(jax.jit), looser=10)


def test_an_equinox_model_trains():
    import equinox as eqx

    params, static = eqx.partition(eqx.nn.MLP(4, 2, 8, 2, key=jax.random.key(0)), eqx.is_array)
    trains_alike(lambda params, x: jnp.mean(jax.vmap(eqx.combine(params, static))(x) ** 2), params, normal(1, 9, 4))


def test_an_equinox_check_raises_only_when_it_fails():
    import equinox as eqx

    checked = cinn.jax.jit(lambda x: eqx.error_if(x, x < 0, "it is negative") * 2)
    assert checked(jnp.float32(1)) == 2
    with pytest.raises(Exception, match="it is negative"):
        checked(jnp.float32(-1))


def test_a_diffrax_solve_and_its_gradient_match(target):
    import diffrax

    def final(rate, start):
        term = diffrax.ODETerm(lambda t, y, rate: jnp.stack([y[1], -jnp.sin(y[0]) - rate * y[1]]))
        options = {"stepsize_controller": diffrax.PIDController(1e-7, 1e-7), "max_steps": 256}
        saved = diffrax.SaveAt(ts=jnp.linspace(0, 3, 5))
        return jnp.sum(
            diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 3, 0.1, start, rate, saveat=saved, **options).ys ** 2
        )

    with jax.enable_x64(True):
        agrees(jax.value_and_grad(final, (0, 1)), jnp.float64(0.3), jnp.array([1.0, 0.0]), looser=100)
