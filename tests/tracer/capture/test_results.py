"""What a call gives back is an alias exactly where NumPy's is, and a trace keeps nothing of the caller's alive."""

import gc
import tracemalloc
import types
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cinn

RESULTS = [
    *("x", "x[1:, ::-2]", "x.T[1]", "x.reshape(2, -1)", "x.ravel()", "x[k]", "x[k, 1:3]", "x[k, k, ...]", "x[...]"),
    *(
        "x[x.argmax() // 4]",
        "np.diagonal(x)",
        "np.einsum('ii->i', x)",
        "np.broadcast_to(x[0], (2, 4))",
        "x.T.ravel()[1:]",
    ),
    *(
        "np.split(x, 2)[1]",
        "np.asarray(x)",
        "np.ascontiguousarray(x)",
        "np.lib.stride_tricks.sliding_window_view(x, 2, 1)",
        "x[:0]",
    ),
    *("x.copy()", "x + 0", "x[[1]]", "x.astype(float)", "x.flatten()", "x[1, 1]", "(x * 1)[1:]", "x.T.ravel()"),
]


def assert_same_memory(got, want):
    assert type(got) is type(want)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("text", RESULTS)
def test_a_result_shares_memory_with_its_argument_when_numpys_does(text):
    function = eval(f"lambda x, k: {text}")
    compiled = cinn.jit(function)
    for order, k in zip("CFC", (1, -2, 3)):
        x = np.arange(16.0).reshape(4, 4).copy(order)
        got, want = compiled(x, k), function(x, k)
        assert_same_memory(got, want)
        assert (got is x, np.shares_memory(got, x)) == (want is x, np.shares_memory(want, x)), order
        if np.shares_memory(got, x):
            assert got.ctypes.data == want.ctypes.data and got.flags.writeable == want.flags.writeable


def test_views_of_other_dtypes_and_strides_are_views_too():
    x = np.arange(8.0)
    bits, pairs = cinn.jit(lambda x: (x.view(np.uint32), as_strided(x, (7, 2), (8, 8))))(x)
    x[:] = 0
    assert not bits.any() and not pairs.any() and (bits.shape, pairs.shape) == ((16,), (7, 2))


def test_a_view_follows_a_dynamic_axis():
    tail = cinn.jit(lambda x: x[len(x) // 2 :].T, dynamic_axes={0: {0: "n"}})
    for rows in (5, 8, 3):
        x = np.arange(2.0 * rows).reshape(rows, 2)
        assert_same_memory(tail(x), x[rows // 2 :].T)
        assert np.shares_memory(tail(x), x)
    assert tail.cache_info().misses == 1


def test_a_container_or_a_captured_array_is_given_back_as_itself():
    table, state = np.ones(3), {"u": np.ones(2)}
    same, row = cinn.jit(lambda state: (state, table[1:]))(state)
    assert same is state and row.base is table


def test_a_new_array_stays_joined_to_its_view_if_the_caller_gets_both(target):
    def step(model, x):
        model.u = x * 2
        y = x + 1
        return model.u[1:], y, y[::2]

    model = types.SimpleNamespace()
    inner, y, even = cinn.jit(step)(model, np.zeros(4))
    inner[:], even[:] = 5, 7
    assert model.u.tolist() == [0, 5, 5, 5] and y.tolist() == [7, 1, 7, 1]


def test_a_write_through_an_objects_array_method_reaches_its_array():
    class Field:
        def __init__(self):
            self.data = np.ones(3)

        def __array__(self, dtype=None, copy=None):
            return self.data

    def clear(field):
        np.array(field)[1] = 0
        np.asarray(field)[0] = 0

    cinn.jit(clear)(field := Field())
    assert field.data.tolist() == [0, 1, 1]


def test_assigning_to_shape_reshapes_the_array_and_none_of_its_views(target):
    def f(x):
        out = np.ndarray((2, 3), dtype=x.dtype)
        row, same = out[1], out
        out[0], out[1] = x, 2 * x
        out.shape = 6
        row += 1
        x.shape = (3, 1)
        x[0] = 9
        return same, row.copy(), x[1:]

    ours, theirs = np.arange(3.0), np.arange(3.0)
    for got, want in zip([*cinn.jit(f)(ours), ours], [*f(theirs), theirs]):
        assert_same_memory(got, want)
    with pytest.raises(AttributeError):
        cinn.jit(lambda x: setattr(x.T, "shape", 6))(np.ones((2, 3)))


@pytest.mark.filterwarnings("ignore:.*has been traced")
@pytest.mark.parametrize("wrapped", [lambda f: f, cinn.jit, cinn.grad, np.vectorize])
def test_a_dead_function_frees_its_arrays(wrapped):
    apply, batches = cinn.jit(lambda f, x: f(x)), []
    for number in range(10):
        batch = np.full(100, float(number))
        batches.append(weakref.ref(batch))
        function = wrapped((lambda b: lambda x: (b * x).sum())(batch))
        assert apply(function, np.float64(1)) == apply(function, np.float64(1)) == 100 * number
    assert apply.cache_info().misses == 10
    del batch, function
    gc.collect()
    assert not any(batch() is not None for batch in batches)


@pytest.mark.parametrize("test", ["W[0] > 0", "float(W[:2].sum()) > 0", "W.max() > 0.5", "int(W[0] > 0)"])
def test_a_test_on_a_large_captured_array_keeps_no_copy_and_guards_only_its_outcome(test):
    names = {"W": np.ones(1 << 20)}
    compiled, x = cinn.jit(eval(f"lambda x: x + 1 if {test} else x - 1", names)), np.zeros(2)
    compiled(x), compiled.clear_cache()
    tracemalloc.start()
    for value in (1.0, 2.0, -1.0, 3.0, -2.0):
        names["W"][:] = value
        assert compiled(x)[0] == np.sign(value)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert compiled.cache_info().misses == 2 and kept < names["W"].nbytes / 2
