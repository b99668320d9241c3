"""`jit(f, dynamic_axes=...)`, against NumPy and against the same function compiled for fixed sizes."""

import math
import threading
import warnings

import numpy as np
import pytest

import cinn
import cinn.numpy as cnp
from cinn import lax, nn
from cinn.prim.base.errors import ShapeError
from cinn.tracer.eager import evaluate_call

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::RuntimeWarning")

BATCH = {"x": {0: "batch"}}
W = np.linspace(-1, 1, 48).reshape(6, 8)


def rows(n, width=6):
    return np.random.default_rng(n).standard_normal((n, width))


def assert_same(got, want):
    for a, b in zip(cinn.tree.leaves(got), cinn.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11, strict=True)


def running_sum(x):
    return lax.scan(lambda total, row: (np.tanh(total + row), total * 2), np.zeros(6), x)


def recurrence(x):
    return lax.scan(lambda state, w: (np.tanh(state * w), state.sum(axis=1)), x, W.T[:3])


def loss(x):
    logits = nn.log_softmax(nn.gelu(x @ W))
    return -logits[np.arange(len(x)), np.argmax(x, axis=1)].sum()


def written(x):
    y = x.copy()
    y[1:, :2] += y[:-1, 2:4]
    y[::2] = 0
    return y


PROGRAMS = {
    "elementwise": lambda x: np.tanh(x) * W[:, 0] + 1,
    "reductions": lambda x: (x.sum(0), x.mean(0), x.var(), x.max(1), (x > 0).any(0), x.argmin(1), np.cumsum(x, 0)),
    "layer norm gradient": cinn.grad(lambda x: (nn.layer_norm(x) ** 3).sum()),
    "statistics of the batch": cinn.grad(lambda x: ((x - x.mean(0)) ** 2 * x).sum()),
    "reshapes": lambda x: (x.reshape(-1), x.reshape(x.shape[0], -1, 2), x.reshape(-1, 3), x.T.reshape(2, -1)),
    "slices": lambda x: (x[1:] - x[:-1], x[::2], x[::-1], x[:3], x[-2:], x[2:-1:3], x[3:0:-1], x[: len(x) // 2]),
    "gradient of slices": cinn.grad(lambda x: (x[1:] * x[:-1]).sum() + (x[:3] ** 2).sum() + (x[::-2] ** 3).sum()),
    "joining": lambda x: (np.concatenate([x, W.T, x * 2]), np.stack([x, -x], 1), np.pad(x, 1), np.hstack([x, x])),
    "parts that add up": lambda x: np.concatenate([x[2:], x[:2]]) * x,
    "products": lambda x: (x @ W, x.T @ x, np.einsum("ij,kj->ik", x, x)),
    "attention": cinn.grad(lambda x: (nn.softmax(x @ x.T) @ x).sum()),
    "cross entropy": cinn.value_and_grad(loss),
    "vmap over it": cinn.vmap(cinn.grad(lambda row: np.tanh(row @ W).sum())),
    "vmap beside it": cinn.vmap(lambda column: column * column.sum(), in_axes=1),
    "scan over it": running_sum,
    "gradient of a scan": cinn.grad(lambda x: running_sum(x)[1].sum()),
    "scan beside it": cinn.grad(lambda x: recurrence(x)[1].sum()),
    "counted loop": cinn.grad(lambda x: lax.fori_loop(0, len(x), lambda n, total: total / 2 + n, x).sum()),
    "convolution": lambda x: lax.conv_general_dilated(x.reshape(-1, 1, 6), W[:2, None, :3], (1,), "SAME"),
    "random numbers": lambda x: cinn.random.bernoulli(cinn.random.key(0), 0.5, x.shape) * x,
    "branch": lambda x: lax.cond(x.sum() > 0, lambda: np.sin(x), lambda: x @ W @ W.T),
    "writes": written,
    "creation": lambda x: (np.zeros(x.shape) + np.arange(len(x))[:, None], np.ones_like(x), np.full(len(x), len(x))),
    "sorting": lambda x: np.sort(x, axis=0),
}


def check(function, sizes, target="cpu", traces=1):
    compiled = cinn.jit(function, dynamic_axes={0: {0: "batch"}}, target=target)
    for n in sizes:
        assert_same(compiled(rows(n)), evaluate_call(function, (rows(n),), {}))
    assert compiled.cache_info().misses == traces
    return compiled


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_trace_serves_every_size(name):
    function = PROGRAMS[name]
    compiled = cinn.jit(function, dynamic_axes={0: {0: "batch"}})
    for n in (17, 0, 1, 2, 5, 64, 1000 if name not in ("attention", "products") else 130):
        if n == 0 and name == "reshapes":  # NumPy cannot work out a -1 beside a 0; with a symbol there is no doubt.
            assert compiled(rows(0))[1].shape == (0, 3, 2)
        else:
            assert_same(compiled(rows(n)), evaluate_call(function, (rows(n),), {}))
    assert compiled.cache_info().misses == 1


@pytest.mark.parametrize("first", [0, 1, 6])
def test_the_first_size_is_not_special(first):
    names = ("reductions", "slices", "products", "cross entropy", "gradient of a scan", "joining")
    check(lambda x: [PROGRAMS[name](x) for name in names], (first, 9))


@pytest.mark.parametrize("name", ["statistics of the batch", "slices", "cross entropy", "gradient of a scan"])
def test_every_target_serves_every_size(name, target):
    check(PROGRAMS[name], (17, 0, 1, 70), target)


def test_new_sizes_within_a_range_compile_no_kernel(target, tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_CACHE_DIR", str(tmp_path))
    compiled = check(lambda x: np.exp(x * 0.731) - np.exp(x * 0.731).mean(1, keepdims=True) / len(x), [200], target)
    first = compiled.cache_info().kernels_compiled
    for n in range(201, 230):
        compiled(rows(n))
    assert first > 0 and compiled.cache_info() == (29, 1, first)


def test_a_layer_norm_gradient_has_few_kernels_for_many_sizes():
    def f(x, gain):
        return (nn.layer_norm(x) * gain).sum() + (x * 0.313).sum()

    gradient, gain = cinn.grad(f, (0, 1)), np.linspace(1, 2, 512)
    compiled = cinn.jit(gradient, dynamic_axes=BATCH)
    for n in range(1, 201):
        got = compiled(rows(n, 512), gain)
    assert_same(got, evaluate_call(gradient, (rows(200, 512), gain), {}))
    assert compiled.cache_info().misses == 1 and compiled.cache_info().kernels_compiled <= 10


def test_bits_do_not_depend_on_earlier_calls():
    def results(sizes):
        compiled = cinn.jit(lambda x: (x.sum(0), x.sum()), dynamic_axes=BATCH)
        return [compiled(rows(n, 300).astype("f4")) for n in sizes][-1]

    for a, b in zip(results([130, 500]), results([511, 3, 500])):
        assert a.tobytes() == b.tobytes()


def test_several_symbols_on_any_axes_and_in_pytrees():
    def f(batch, w):
        scores = np.einsum("btd,bsd->bts", batch["q"], batch["k"] @ w)
        return scores.sum(0), scores.reshape(len(scores), -1)

    compiled = cinn.jit(f, dynamic_axes={"batch": {0: "b", -2: "t"}})
    for b, t in [(3, 5), (1, 1), (4, 4), (2, 0), (9, 40), (5, 3)]:
        batch = {"q": rows(b * t, 8).reshape(b, t, 8), "k": rows(b * t).reshape(b, t, 6)}
        assert_same(compiled(batch=batch, w=W), f(batch, W))
    assert compiled.cache_info().misses == 1


def test_a_size_works_as_a_python_number():
    def f(x):
        n = x.shape[0]
        assert isinstance(n, int) and type(n) is int
        scaled = (
            x.astype("f4") * n / (n + 1) ** 0.5 + math.sqrt(n) + float(n) - n % 3 + (n & 3) + (n >> 1) + ~n + max(n, 4)
        )
        return scaled, np.sqrt(n), np.float32(2) * n, x.sum() ** 2 / n, n, 2 * n + 1, n / 4, x.shape, x.size, len(x)

    compiled = cinn.jit(f, dynamic_axes=BATCH)
    for n in (5, 1, 30):
        got, want = compiled(rows(n)), f(rows(n))
        np.testing.assert_allclose(got[0], want[0], rtol=1e-5, atol=1e-5, strict=True)
        assert_same(got[1:4], want[1:4])
        assert got[4:] == want[4:] and list(map(type, got[1:])) == list(map(type, want[1:]))
    assert compiled.cache_info().misses == 1


@pytest.mark.parametrize(
    ("question", "traces"),
    [
        (lambda n: n >= 0, 1),
        (lambda n: n > 4, 2),
        (lambda n: n % 2 == 0, 2),
        (lambda n: bool(n), 2),
        (lambda n: n == 1, 2),
        (lambda n: n in (0, 1), 3),
    ],
)
def test_a_comparison_is_proved_or_guarded(question, traces):
    check(lambda x: x + 1 if question(x.shape[0]) else x * 2, (7, 1, 0, 8, 2, 3, 9), traces=traces)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[n] for n in range(len(x))),
        lambda x: sum(row for row in x),
        lambda x: x * {3: 10, 4: 20}.get(x.shape[0], 1),
        lambda x: x * len(f"{x.shape[0] * 3}"),
        lambda x: x + np.array([[n] for n in range(len(x))]),
    ],
)
def test_a_function_that_needs_the_value_is_traced_for_each_and_warns(function):
    with pytest.warns(cinn.errors.FixedSizeWarning, match="`batch`") as caught:
        check(function, (5, 3, 4, 3), traces=3)
    assert caught[0].filename == __file__


def test_the_derivative_of_a_product_over_the_axis_is_right_at_every_size():
    check(cinn.grad(lambda x: x.prod(0).sum()), (5, 0, 1, 7), traces=3)


def test_a_reshape_that_fits_only_some_sizes_is_guarded():
    compiled = check(lambda x: x.reshape(-1, 4, 6).sum(1), (8, 12, 40, 0, 4))
    with pytest.raises(ShapeError, match="reshape"):
        compiled(rows(7))


def test_a_shift_is_traced_apart_only_where_it_changes_the_size():
    check(lambda x: np.concatenate([np.zeros((1, 6)), x[:-1]]) + x, (5, 1, 2, 40))


@pytest.mark.parametrize("n", [1, 4])
def test_a_symbol_never_broadcasts(n):
    compiled = cinn.jit(lambda x, y: x + y, dynamic_axes=BATCH)
    with pytest.raises(ShapeError, match=r"\(batch, 6\) and \(4, 6\)"):
        compiled(rows(n), rows(4))
    with pytest.raises(ShapeError, match=r"\(a, 6\) and \(b, 6\)"):
        cinn.jit(lambda x, y: x + y, dynamic_axes={"x": {0: "a"}, "y": {0: "b"}})(rows(n), rows(4))
    assert_same(compiled(rows(n), rows(1)), rows(n) + rows(1))


def test_arguments_that_disagree_raise_with_both_names_and_sizes():
    compiled = cinn.jit(lambda x, y: x + y, dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}})
    for _ in range(2):
        for other in (1, 5):
            with pytest.raises(ShapeError, match=f"`batch` is 3 in .*`x`, but {other} in .*`y`"):
                compiled(rows(3), rows(other))
        assert_same(compiled(rows(3), rows(3)), 2 * rows(3))


def test_what_numpy_refuses_at_some_size_is_refused_there():
    largest, third = check(lambda x: x.max(0), (3, 1)), check(lambda x: x[2] + x[-3], (3, 50))
    with pytest.raises(ShapeError, match="size 0"):
        largest(rows(0))
    with pytest.raises(IndexError):
        third(rows(2))
    take = cinn.jit(lambda x, at: x[at], dynamic_axes=BATCH)
    assert_same(take(rows(9), np.array([8, -9])), rows(9)[[8, 0]])
    for n, index in ((8, 8), (0, 0)):
        with pytest.raises(IndexError):
            take(rows(n), np.array([index, 0]))


@pytest.mark.parametrize(
    "function", [lambda x: (x > 0).min(), lambda x: np.isfinite(x.argmax(0)), lambda x: (x.max(0), x)[1]]
)
def test_the_extreme_of_an_empty_axis_raises_even_where_it_is_not_computed(function):
    compiled = cinn.jit(function, dynamic_axes=BATCH)
    for n in (3, 9):
        assert_same(compiled(rows(n)), function(rows(n)))
        with pytest.raises(ValueError, match="size 0"):
            compiled(rows(0))
    assert compiled.cache_info().misses == 1


def test_an_index_is_checked_against_the_present_size_and_only_where_it_is_used(target):
    take = cinn.jit(lambda x, at: np.take_along_axis(x[5:], at, 1), dynamic_axes={"x": {0: "n", 1: "m"}})
    at = np.array([[0, 9]])
    assert_same(take(rows(9, 10), at), rows(9, 10)[5:, [0, 9]])
    assert take(rows(4, 8), at).shape == (0, 2)
    for width in (8, 9):
        with pytest.raises(IndexError, match=f"Index 9 is out of bounds for axis 1 with size {width}"):
            take(rows(9, width), at)


def test_other_axes_dtypes_and_layouts_are_still_checked():
    compiled = cinn.jit(lambda x: x.reshape(-1) * 2, dynamic_axes=BATCH)
    for x in (rows(4), rows(5, 7), rows(9).astype("f4"), rows(6, 12).T, rows(20)[::2], rows(3)[:, 0]):
        assert_same(compiled(x), x.reshape(-1) * 2)
    assert compiled.cache_info().misses == 4


def test_arguments_are_written_back_and_donated():
    def step(x, y):
        x[1:] += y[:-1]
        return y * 2

    compiled = cinn.jit(step, dynamic_axes={"x": {0: "n"}, "y": {0: "n"}}, donate_argnames="y")
    for n in (5, 1000, 1100, 0):
        x, expected = rows(n), rows(n)
        assert_same(compiled(x, rows(n)), step(expected, rows(n)))
        assert_same(x, expected)
    assert compiled.cache_info().misses == 1


def test_threads_may_bring_new_sizes_at_once():
    compiled, wrong = cinn.jit(lambda x: x.sum(0) * len(x), dynamic_axes=BATCH), []

    def work(first):
        wrong.extend(n for n in range(first, 60, 3) if not np.allclose(compiled(rows(n)), rows(n).sum(0) * n))

    threads = [threading.Thread(target=work, args=(first % 3,)) for first in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and compiled.cache_info().misses == 1


def test_lower_and_the_compiler_give_programs_for_all_sizes():
    function = cinn.jit(lambda x: x.sum(0) if len(x) > 2 else x, dynamic_axes=BATCH)
    assert_same(function.lower(rows(40)).compile()(rows(7)), rows(7).sum(0))
    executable = cinn.Compiler().compile(cinn.make_graph(function)(rows(40)))
    assert_same(executable(rows(9))[0], rows(9).sum(0))
    with pytest.raises(ShapeError, match="2 < batch"):
        executable(rows(2))


def test_reports_say_how_each_size_is_served():
    function = cinn.jit(lambda x: cnp.tanh(x).sum(0), dynamic_axes=BATCH)
    assert "batch = 40: kernels take it as an argument" in str(cinn.explain(function, rows(40)))
    assert "batch = 1: the one trace is lowered" in function.lower(rows(1)).as_text()
    assert "size0" in function.lower(rows(40), target="cuda").source
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert "traced anew" in str(cinn.explain(cinn.jit(lambda x: sum(x), dynamic_axes=BATCH), rows(4)))


def test_a_size_that_escapes_its_trace_is_refused():
    size = cinn.make_graph(cinn.jit(lambda x: x, dynamic_axes=BATCH))(rows(3)).inputs[0].shape[0]
    with pytest.raises(cinn.errors.UnsupportedError, match="escaped"):
        range(size)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (["x"], "must map"),
        ({"x": [0]}, "must map"),
        ({"x": {"0": "n"}}, "then axes"),
        ({"x": {0: "two words"}}, "cannot name"),
        ({"x": {0: 3}}, "cannot name"),
        ({"z": {0: "n"}}, "not a parameter"),
        ({"x": {0: "n"}, 0: {1: "m"}}, "twice"),
        ({"x": {2: "n"}}, "axis 2 of the argument `x`"),
        ({"x": {0: "n", -2: "m"}}, "twice"),
        ({"scale": {0: "n"}}, "holds no array"),
    ],
)
def test_bad_dynamic_axes_are_refused(axes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cinn.jit(lambda x, scale: x * scale, dynamic_axes=axes)(rows(3), 2.0)
