import collections
import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cinn
from cinn.errors import CinnError, TargetError
from tests.child_runs import child
from tests.tracer.agreement import agrees, assert_same, grid

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    name: str = "dense"

    @cinn.jit
    def apply(self, x):
        return x * self.w


@cinn.jit
def doubled(x):
    return 2 * x


def test_a_second_call_of_the_same_kind_is_a_hit(target):
    f = cinn.jit(lambda x, y: np.tanh(x) * y - 17.25)
    for x in (grid(3), grid(3) + 1, grid(6)[::2], grid(4), grid(3), grid(3).astype("f4")):
        agrees(f.__wrapped__, x, x, compiled=f)
    assert f.cache_info()[:2] == (3, 3) and f.cache_info().kernels_compiled == 3


def test_trees_go_in_and_come_out():
    def f(tree, *, extra):
        return {"z": Point(tree["p"].x + extra, None), "a": [tree["layer"].w * 2, tree["layer"].name, 3]}

    tree = {"p": Point(grid(2), grid(3)), "layer": Layer(grid(2))}
    assert_same(cinn.jit(f)(tree, extra=grid(2)), f(tree, extra=grid(2)))


def test_the_order_of_a_dict_is_kept():
    f = cinn.jit(lambda d: np.stack(list(d.values())))
    assert f({"a": np.zeros(()), "b": np.ones(())}).tolist() == [0, 1]
    assert f({"b": np.ones(()), "a": np.zeros(())}).tolist() == [1, 0]


def test_a_new_python_number_compiles_nothing():
    def f(x, rate, n):
        return x * (rate / 2) + 10**n / 10 ** (n - 1), n + 1

    compiled = cinn.jit(f)
    for rate, n in ((0.1, 2), (0.3, 30), (-0.0, 400)):
        agrees(f, grid(3).astype("f4"), rate, n, compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_a_number_is_guarded_only_as_far_as_the_trace_needs_it():
    def f(x, n, limit):
        for _ in range(n):
            x = x * limit if limit > 1 else x - limit
        return x

    compiled = cinn.jit(f)
    for n, limit, traces in ((2, 3.0, 1), (2, 4.0, 1), (2, 0.5, 2), (3, 0.5, 3), (2, 5.0, 3)):
        agrees(f, grid(2), n, limit, compiled=compiled)
        assert compiled.cache_info().misses == traces


def test_arithmetic_on_python_numbers_keeps_its_types_and_errors():
    f = cinn.jit(lambda x, n, flag: x * 2**n // (n + 5) if flag is True else x)
    agrees(f.__wrapped__, np.arange(3), 2, True, compiled=f)
    agrees(f.__wrapped__, np.arange(3), -2, True, compiled=f)
    g = cinn.jit(lambda x, n: x + 100 // n * 2)
    g(np.int8(1), 4)
    with pytest.raises(ZeroDivisionError):
        g(np.int8(1), 0)
    with pytest.raises(OverflowError):
        g(np.int8(1), 1)


def test_a_list_of_numbers_enters_as_one_input():
    f = agrees(lambda numbers: np.sum(np.array(numbers) ** 2), [1, *grid(500).tolist()])
    assert len(cinn.make_graph(f)([1.0, 2.0]).inputs) == 1


def test_an_integer_to_a_negative_power_raises():
    with pytest.raises(ValueError, match="negative integer powers"):
        cinn.jit(lambda x, n: x**n)(np.arange(3), -1)


def test_static_arguments_are_keyed_by_their_bits_however_they_are_passed():
    f = cinn.jit(lambda x, scale: 1 / (x * scale), static_argnames="scale")
    results = [f(np.float64(1), 0.0), f(np.float64(1), -0.0), f(np.float64(1), scale=2.0), f(np.float64(1), scale=4.0)]
    assert results == [np.inf, -np.inf, 0.5, 0.25] and f.cache_info().misses == 4


@pytest.mark.parametrize("options", [{"static_argnums": 2}, {"static_argnames": "y"}, {"donate_argnums": "x"}])
def test_a_parameter_that_does_not_exist_is_reported(options):
    with pytest.raises((ValueError, TypeError), match="_arg"):
        cinn.jit(lambda x: x, **options)


def test_instances_share_the_trace_of_a_method():
    assert [Layer(np.full(2, k)).apply(np.ones(2))[0] for k in (1.0, 2.0)] == [1, 2]
    assert Layer.apply.cache_info().misses == 1 and len(Layer(grid(2)).apply.lower(grid(2)).kernels) == 1


def test_an_inner_jit_is_fused_into_the_outer():
    outer = cinn.jit(lambda x: doubled(x + 1) + 1)
    assert outer(np.zeros(2)).tolist() == [3, 3] and len(outer.lower(np.zeros(2)).instructions) == 1


def test_a_scalar_is_not_taken_for_an_array_of_rank_0():
    def f(x):
        x += 1

    compiled, array = cinn.jit(f), np.array(1.0)
    compiled(np.float64(1)), compiled(array)
    assert array == 2


def test_a_dlpack_array_is_accepted():
    class Foreign:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    assert_same([doubled(Foreign(grid(3))), doubled(Foreign(-grid(3)))], [2 * grid(3), -2 * grid(3)])


def test_donated_arguments_are_offered_to_results_of_their_type():
    f = cinn.jit(lambda a, b: (a.sum(), a + 1, b * 2, b[1:]), donate_argnums=1)
    assert cinn.make_graph(f)(grid(2), grid(3)).aliases == {2: 1}


def test_the_environment_is_seen_by_the_next_call(monkeypatch):
    f = cinn.jit(lambda x: x.__class__.__name__)
    assert f(grid(1)) == "Tracer"
    monkeypatch.setenv("CINN_DISABLE_JIT", "1")
    assert f(grid(1)) == "ndarray"
    monkeypatch.delenv("CINN_DISABLE_JIT")
    monkeypatch.setenv("CINN_TARGET", "tpu")
    with pytest.raises(TargetError, match="tpu"):
        f(grid(1))
    assert cinn.jit(lambda x: x + 1, target="cpu")(np.zeros(1)) == 1


def test_a_lowered_function_runs_only_on_arguments_of_its_kind(target):
    compiled = doubled.lower(grid(3)).compile()
    assert_same(compiled(-grid(3)), -2 * grid(3))
    with pytest.raises(TypeError, match="the argument `x`"):
        compiled(grid(4))


def test_a_graph_shows_composites_until_it_is_decomposed():
    graph = cinn.make_graph(lambda x: np.clip(x, 0, 1))(grid(3))
    assert "clip(" in str(graph) and "test_jit.py" in str(graph)
    assert "clip(" not in str(cinn.decompose(graph)) and "minimum(" in str(cinn.decompose(graph))
    assert cinn.Compiler().compile(graph)(np.array([-1, 0.5, 2]))[0].tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x + x.T, ValueError),
        (lambda x: x @ x, ValueError),
        (lambda x: x.reshape(4, -1), ValueError),
        (lambda x: x.sum(axis=2), np.exceptions.AxisError),
        (lambda x: np.concatenate([x, x[0]]), ValueError),
        (lambda x: x[2], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x[0.5], IndexError),
        (lambda x: x & x, TypeError),
        (lambda x: np.exp(None), TypeError),
        (lambda x: bool(x), ValueError),
    ],
)
def test_a_mistake_is_reported_at_the_users_line(mistake, error):
    with pytest.raises(error) as caught:
        cinn.jit(mistake)(grid(2, 3))
    assert isinstance(caught.value, CinnError) and caught.value.location.line == mistake.__code__.co_firstlineno
    assert type(cinn.numpy.zeros(1)) is np.ndarray


def test_threads_that_need_one_trace_share_it():
    f = cinn.jit(lambda x: (x * 3).sum())
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: f(np.ones(1 + n % 3)), range(200)))
    assert results == [3 * (1 + n % 3) for n in range(200)] and f.cache_info().misses == 3


def test_old_traces_are_dropped(monkeypatch):
    monkeypatch.setattr("cinn._private.dispatching._MOST_TRACES", 2)
    f = cinn.jit(lambda name: name)
    assert [f(name) for name in "abcba"] == list("abcba") and f.cache_info().misses == 4


def test_a_trace_does_not_keep_its_arguments_alive():
    f, x = cinn.jit(lambda layer: layer.w + 1), grid(3)
    f(Layer(x))
    watched = weakref.ref(x)
    del x
    gc.collect()
    assert watched() is None and f.cache_info().misses == 1


def test_a_compiled_function_can_be_pickled():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(cinn.jit(np.negative)))(np.ones(1)) == -1


def test_outside_a_trace_the_library_simply_computes():
    assert_same(cinn.numpy.clip(grid(3), 0, 0.5), np.clip(grid(3), 0, 0.5))
    assert_same(cinn.nn.relu(np.array([-1, 2], "f4")), np.array([0, 2], "f4"))
    assert_same(cinn.block_until_ready(cinn.device_put({"a": 1.5}, "cpu")), {"a": np.array(1.5)})
    with pytest.raises(cinn.errors.UnsupportedError, match=r"cinn\.nn\.nothing"):
        cinn.nn.nothing  # noqa: B018


def test_a_compiled_call_may_leave_out_its_static_arguments():
    f = cinn.jit(lambda n, x, *, power, y: n * x**power + y, static_argnums=0, static_argnames="power", inline=True)
    x = np.arange(3.0)
    compiled = f.lower(2, x, power=3, y=x).compile()
    for result in (compiled(x, y=-x), compiled(2, x, power=3, y=-x)):
        np.testing.assert_array_equal(result, 2 * x**3 - x)
    with pytest.raises(TypeError, match="`power`"):
        compiled(x, power=2, y=x)
    assert f.eval_shape(2, cinn.ShapeDtypeStruct((3,), "f4"), power=3, y=1.0) == cinn.ShapeDtypeStruct((3,), "f4")


def test_pickles_from_the_first_release_open_in_a_new_process():
    script = """
import pickle, numpy as np
jitted, struct, custom, relu = pickle.load(open("tests/api/first_release.pickle", "rb"))
print(jitted(np.ones(1)), struct, custom(2.0), relu(-2.0), pickle.loads(pickle.dumps(relu)) is relu)
"""
    assert child("-c", script) == "[-1.] ShapeDtypeStruct(shape=(1,), dtype=float32) -2.0 0.0 True\n"
