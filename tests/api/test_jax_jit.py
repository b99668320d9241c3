"""`cinn.jax.jit` takes the place of `jax.jit`."""

import functools
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.extend.core import Primitive

import cinn
import cinn.jax
from cinn.errors import UnsupportedError
from tests.child_runs import child
from tests.tracer.jaxpr.agreement import agrees, assert_same

X = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("x64", [False, True])
def test_types_follow_jax(x64, target):
    def function(tree, number, *, count):
        return {
            "sum": tree["x"] * number,
            "weak": number + 1,
            "same": [tree["x"], number],
            "n": count * 2,
            "none": None,
        }

    with jax.enable_x64(x64):
        compiled = cinn.jax.jit(function)
        for x in (X, X.astype(np.float64), jnp.asarray(X), X.T, X[0, 1], jnp.asarray(X, "bfloat16"), X > 0.5):
            assert_same(compiled({"x": x}, 2.0, count=3), jax.jit(function)({"x": x}, 2.0, count=3))


def test_a_call_is_traced_again_only_for_new_types_statics_or_settings():
    compiled = cinn.jax.jit(lambda x, n, mode="a": (x * n, len(mode)), static_argnums=1, static_argnames="mode")
    calls = [(X, 2, "a"), (X + 1, 2, "a"), (jnp.asarray(X), 2, "a"), (X, 2.0, "a"), (X, 2, "bc"), (X[0], 2, "a")]
    for (x, n, mode), traces in zip(calls, (1, 1, 1, 2, 3, 4)):
        y, length = compiled(x, n, mode=mode)
        assert (y == x * n).all() and length == len(mode) and compiled.cache_info().misses == traces
    with jax.enable_x64(False):
        assert compiled(X, 2, mode="a")[1].dtype == np.int32
    with pytest.raises(ValueError, match="hashable"):
        compiled(X, [2], mode="a")
    with pytest.raises(TypeError, match="abstract array"):
        compiled("text", 2)


def test_a_result_never_changes_with_a_numpy_argument():
    x = np.ones(5000, np.float32)
    same, view = cinn.jax.jit(lambda x: (x, x.reshape(50, 100)))(x)
    x[:] = 2
    assert same.max() == view.max() == 1


@pytest.mark.parametrize("size", [3, 100, 2000, 100_000])
def test_a_result_is_in_the_memory_that_the_kernel_wrote(size):
    results = cinn.jax.jit(lambda x: [x + n for n in range(8)])(jnp.ones(size))
    assert [y.unsafe_buffer_pointer() for y in results] == [y._npy_value.ctypes.data for y in results]
    assert not np.asarray(results[0]).flags.writeable


def test_a_donated_array_is_deleted_and_updated_in_place():
    update = cinn.jax.jit(lambda cache, n: cache.at[n].set(n), donate_argnums=0)
    first = jnp.zeros(100_000)
    second = update(first, 1)
    address = second._npy_value.ctypes.data
    third = update(second, 2)
    assert first.is_deleted() and second.is_deleted() and third.unsafe_buffer_pointer() == address
    assert third[:4].tolist() == [0, 1, 2, 0]
    with pytest.raises(RuntimeError, match="deleted"):
        update(second, 3)


def test_the_copy_of_a_donated_array_is_not_copied_again():
    add = cinn.jax.jit(lambda x: x + 1, donate_argnums=0)
    results = [add(jnp.zeros(5001)) for _ in range(16)]  # Some of NumPy's own blocks are aligned by chance.
    assert [y.unsafe_buffer_pointer() for y in results] == [y._npy_value.ctypes.data for y in results]


@pytest.mark.parametrize("keep", [np.asarray, jax.device_get, np.from_dlpack, lambda x: np.asarray(x)[1:], jnp.copy])
def test_donation_spares_memory_that_anything_else_can_see(keep):
    double = cinn.jax.jit(lambda x: x * 2, donate_argnums=0)
    start = np.ones(100_000)
    x = double(start)
    kept = keep(x)
    assert double(x).max() == 4 and kept.max() == 2 and start.max() == 1


def test_captured_arrays_stay_as_they_were_when_traced():
    table, theirs = np.arange(1000.0), jnp.arange(1000.0)
    compiled = cinn.jax.jit(lambda n: jnp.asarray(table)[n] + jax.lax.cond(n > 0, lambda: theirs[n], lambda: 0.0))
    assert compiled(3) == 6
    table[:] = 0
    assert compiled(4) == 8


def test_it_inlines_under_jaxs_transforms():
    inner = cinn.jax.jit(lambda x, n: jnp.sin(x).sum() * n, static_argnums=1)
    assert_same(jax.grad(inner)(X, 2), jnp.cos(X) * 2)
    assert_same(jax.vmap(inner, (0, None))(X, 2), jnp.sin(X).sum(1) * 2)
    agrees(lambda x: jax.hessian(inner)(x[0], 3), X)
    with jax.disable_jit():
        inner(X, 1)
    assert inner.cache_info().misses == 0


def test_effects_happen_once_a_call_and_in_order(capsys, target):
    seen = []

    def draw(x):
        seen.append("draw")
        return np.float32(len(seen))

    def function(x):
        jax.debug.callback(lambda y: seen.append(float(y)), x[0, 1] * 11, ordered=True)
        counts = jax.lax.map(lambda row: io_callback(draw, x[0, 0], row, ordered=True), x[:2])
        jax.debug.print("counts {} of {key}", counts, key=jax.random.key_data(jax.random.key(1)))
        return counts

    compiled = cinn.jax.jit(function)
    assert [compiled(X).tolist() for _ in range(2)] == [[2, 3], [5, 6]] and seen == [1, "draw", "draw"] * 2
    assert capsys.readouterr().out == "counts [2. 3.] of [0 1]\ncounts [5. 6.] of [0 1]\n"


def test_references_inside_the_function_work_and_others_are_refused():
    def total(x):
        ref = jax.new_ref(x[0])
        jax.lax.fori_loop(1, 3, lambda n, _: ref.__setitem__(..., ref[...] + x[n]), None)
        return ref[...]

    agrees(total, X)
    outer = jax.new_ref(jnp.zeros(3))
    for call in (lambda: cinn.jax.jit(lambda ref: ref[...])(outer), cinn.jax.jit(lambda: outer[...])):
        with pytest.raises(UnsupportedError):
            call()


def test_an_unknown_primitive_is_refused_by_name_and_line():
    secret = Primitive("secret")
    secret.def_abstract_eval(lambda x: x)
    secret.def_impl(lambda x: x)
    with pytest.raises(UnsupportedError, match=r"(?s)`secret` is not supported.*test_jax_jit.py:\d+ .*secret.bind"):
        cinn.jax.jit(lambda x: jax.jit(secret.bind)(x) + 1)(X)
    with pytest.raises(UnsupportedError, match=r"(?s)float8_e4m3fn.* is not supported.*astype"):
        cinn.jax.jit(lambda x: x.astype(jnp.float8_e4m3fn))(X)


def test_xla_compiles_nothing(monkeypatch):
    x, key = jnp.asarray(X), jax.random.key(0)
    monkeypatch.setattr("jax._src.compiler.compile_or_get_cached", None)
    y = cinn.jax.jit(lambda x, key: jnp.linalg.qr(x + jax.random.normal(key, x.shape))[1])(x, key)
    assert np.asarray(y).shape == (3, 4)
    with pytest.raises(TypeError):
        jax.jit(lambda x: x * 1.2345)(x)


def test_reports_show_the_users_lines():
    def function(x):
        y = jax.nn.softmax(jnp.where(x > 0, x, 0))
        return y @ x.T

    line, compiled = function.__code__.co_firstlineno, cinn.jax.jit(function)
    cinn.jax.jit(lambda x: jnp.where(x > 0, x, 0))(X)  # JAX keeps the jaxpr of `where`, with this line.
    for report in (cinn.explain(compiled, X), cinn.profile(compiled, X), compiled.lower(X).as_text()):
        assert f"test_jax_jit.py:{line + 1}" in str(report) and f"test_jax_jit.py:{line + 5}" not in str(report)


def test_a_lowered_function_takes_only_what_it_was_lowered_for():
    lowered = cinn.jax.jit(lambda x, n: x * n, static_argnums=1).lower(jax.ShapeDtypeStruct((3, 4), "float32"), 2)
    assert len(lowered.kernels) == 1
    assert_same(lowered.compile()(X), jnp.asarray(X * 2))
    with pytest.raises(TypeError, match=r"float32\[3,4\]"):
        lowered.compile()(X.T)
    assert "__global__" in cinn.jax.jit(jnp.exp).lower(X, target="cuda").source


def test_a_checkpoint_keeps_less_memory():
    def peak(wrap):
        layer = wrap(lambda x, w: jnp.sin(jnp.sin(jnp.sin(x @ w) @ w) @ w))
        loss = jax.grad(lambda w, x: functools.reduce(layer, [w] * 8, x).sum())
        return cinn.explain(cinn.jax.jit(loss), jnp.ones((64, 64)), jnp.ones((4096, 64)), target="cpu").peak_bytes

    assert peak(jax.checkpoint) < 0.7 * peak(lambda f: f)


@cinn.jax.jit
def doubled(x):
    return 2 * x


def test_it_decorates_methods_and_can_be_pickled():
    class Scaled:
        @cinn.jax.jit(static_argnums=0)
        def apply(self, x):
            return 3 * x

    assert Scaled().apply(1.0) == 3 and cinn.explain(Scaled().apply, X).bytes_moved == 2 * X.nbytes
    assert pickle.loads(pickle.dumps(cinn.jax.jit(operator.neg)))(1) == -1 and doubled.__name__ == "doubled"


def test_under_cinns_own_jit_it_runs_as_python():
    np.testing.assert_allclose(cinn.jit(lambda x: np.sin(doubled(x + 1)))(X), np.sin(2 * (X + 1)), 1e-6)


def test_the_error_for_jax_under_cinns_transforms_points_here():
    for call in (cinn.jit(lambda x: jnp.sin(x), strict=True), cinn.grad(lambda x: jnp.sin(x).sum())):
        with pytest.raises(cinn.errors.CinnError, match=r"cinn\.jax\.jit"):
            call(X)


def test_results_are_on_the_device_of_the_arguments():
    child(
        "-c",
        """
import jax, jax.numpy as jnp, pytest, cinn.jax
jax.config.update("jax_num_cpu_devices", 2)
first, second = jax.devices()
add, x = cinn.jax.jit(jnp.add), jnp.ones(4)
assert add(x, x).device == first and not add(x, x).committed
y = add(jax.device_put(x, second), x)
assert y.device == second and y.committed and y.sum() == 8
with jax.default_device(second):
    assert add(1, 2).device == second
with pytest.raises(NotImplementedError, match="2 devices"):
    add(y, jax.device_put(x, first))
""",
    )
