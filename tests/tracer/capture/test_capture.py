import array
import collections
import copy
import dataclasses
import functools
import math
import random
import sys
import threading
import types

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy import zeros as imported_zeros

import cinn
from cinn.errors import CinnError, ConcretizationError, UnsupportedError
from cinn.tracer.capture.ownership import is_users
from tests.tracer.agreement import agrees, assert_same, grid
from tests.tracer.capture import helpers_elsewhere

GAIN = 2.0
TABLE = np.array([1.0, 2.0, 3.0])
SETTINGS = {"shift": 1.0, "sizes": [1, 2]}
THIS = sys.modules[__name__]


def boxed(x):
    """Works on a tracer only if `np` is followed here."""
    box = np.zeros(2)
    box[0] = GAIN * x.sum()
    return box


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


decorated = logged(boxed)
bound_early = functools.partial(lambda k, x: boxed(k * x), 3)
VECTORISED = np.vectorize(lambda v: GAIN * v)
ROUTES = {"box": [boxed]}


class Base:
    offset = 1.0

    def __init__(self, weights):
        self.weights = weights

    def apply(self, x):
        return boxed(x * self.weights) + self.offset

    @property
    def total(self):
        return boxed(self.weights)

    @staticmethod
    def helper(x):
        return boxed(x)

    @classmethod
    def doubled(cls, x):
        return cls(2 * x)

    def __array__(self, dtype=None, copy=None):
        return self.weights

    def __call__(self, x):
        return self.apply(x)

    def __add__(self, other):
        return self.__class__(self.weights + other.weights)


class Child(Base):
    def apply(self, x):
        return super().apply(x) * 2


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    data: np.ndarray
    label: str = "a"

    def box(self):
        return boxed(self.data)


class Pair(collections.namedtuple("Pair", "a b")):
    def scaled(self):
        return GAIN * self.a


MODEL = Child(np.arange(3.0))


def importing(x):
    import numpy
    from numpy import empty

    from tests.tracer.capture.helpers_elsewhere import scaled_pair

    out = empty(2)
    out[:] = numpy.array([x[0], 1]) + scaled_pair(x)
    return out


def with_a_local_class(x):
    class Local:
        size = len(TABLE)

    return boxed(x) * Local.size


def filled(x, make=imported_zeros):
    out = make(3)
    out += x
    return out


@pytest.mark.parametrize(
    "function",
    [
        lambda x: boxed(x),
        lambda x: decorated(x),
        lambda x: bound_early(x),
        lambda x: ROUTES["box"][0](x),
        lambda x: helpers_elsewhere.scaled_pair(x),
        lambda x: MODEL(x) + MODEL.total,
        lambda x: Child(x).apply(x) + Base.helper(x),
        lambda x: (Child.doubled(x) + MODEL).total,
        lambda x: dataclasses.replace(Frozen(x), data=x + 1).box(),
        lambda x: copy.copy(MODEL).apply(x),
        lambda x: [boxed(x * k) for k in range(2)],
        lambda x: np.sin(Base(x)),
        importing,
        with_a_local_class,
        filled,
        decorated,
        bound_early,
        MODEL.apply,
        MODEL,
    ],
)
def test_numpy_is_followed_by_every_route(function):
    agrees(function, grid(3))


def test_functions_and_objects_are_followed_as_arguments():
    compiled = cinn.jit(lambda f, model, frozen, x: f(x) + model.apply(x) + frozen.box())
    assert_same(compiled(boxed, MODEL, Frozen(grid(3)), grid(3)), 2 * boxed(grid(3)) + MODEL.apply(grid(3)))


def test_methods_are_followed_under_grad():
    gradient = cinn.grad(lambda frozen: frozen.box().sum())(Frozen(grid(3)))
    assert type(gradient) is Frozen and gradient.label == "a" and gradient.data.tolist() == [GAIN] * 3


def test_math_and_builtins_take_traced_scalars():
    def program(x):
        a, b = x[0], x[1]
        assert isinstance(x, np.ndarray) and isinstance(a, float) and type(x) is np.ndarray and not np.isscalar(x)
        return (
            math.exp(a) + math.hypot(a, b),
            math.log(b, 3),
            math.floor(3 * a),
            float(b),
            max(a, b, 0.2),
            np.float32(a),
        )

    agrees(program, grid(2))


@pytest.mark.parametrize(
    ("function", "owner", "name", "value", "traces"),
    [
        (lambda x: boxed(x), THIS, "GAIN", 5.0, 2),
        (lambda x: Pair(x, x).scaled(), THIS, "GAIN", 5.0, 2),
        (lambda x: x * VECTORISED([1, 2, 3]), THIS, "GAIN", 5.0, 2),
        (lambda x: boxed(x), THIS, "boxed", lambda x: x, 2),
        (lambda x: x * TABLE, THIS, "TABLE", np.ones(3), 1),
        (lambda x: x * TABLE, THIS, "TABLE", np.ones((2, 3)), 2),
        (lambda x: x[: int(TABLE[0])], THIS, "TABLE", np.full(3, 2.0), 2),
        (lambda x: boxed(x), boxed, "__code__", (lambda x: -x).__code__, 2),
        (lambda x: abs(x), THIS, "abs", lambda x: x + 9, 2),
        (lambda x: helpers_elsewhere.scaled_pair(x), helpers_elsewhere, "SCALE", 7.0, 2),
        (lambda x: MODEL(x), MODEL, "weights", np.ones(3), 1),
        (lambda x: MODEL(x), Base, "offset", 4.0, 2),
        (lambda x: MODEL(x), Child, "apply", lambda self, x: -x, 2),
        (lambda x: x + Base.offset, Base, "offset", 4.0, 2),
        (lambda x: x + getattr(MODEL, "extra", 0), MODEL, "extra", 4.0, 2),
    ],
)
def test_the_next_call_sees_a_rebound_name(function, owner, name, value, traces, monkeypatch):
    compiled = agrees(function, grid(3))
    monkeypatch.setattr(owner, name, value, raising=False)
    agrees(function, grid(3), compiled=compiled)
    assert compiled.cache_info().misses == traces


def test_the_next_call_sees_a_change_in_place():
    table, options, sparse = np.ones(3), copy.deepcopy(SETTINGS), scipy.sparse.eye_array(3, format="csr")
    names, chain, packed, shift = {"a"}, collections.ChainMap({"k": 1}), array.array("d", [1]), 0.0

    def extra():
        return chain["k"] + sum(packed)

    def program(x):
        return x * table + options["shift"] + sum(options["sizes"]) + sparse.sum() + len(names) + shift + extra()

    compiled = agrees(program, grid(3))
    changes = [table.fill, lambda n: options.update(shift=n), options["sizes"].append, sparse.data.fill, names.add]
    changes += [lambda n: chain.update(k=n), lambda n: packed.__setitem__(0, n)]
    for change in changes:
        change(5)
        agrees(program, grid(3), compiled=compiled)
    shift = 3.0
    agrees(program, grid(3), compiled=compiled)
    assert compiled.cache_info().misses == 5  # A change in a library's object needs no trace.


def test_a_captured_table_can_be_indexed_by_a_traced_value():
    agrees(lambda n: TABLE[n], np.array([2, 0]))


@functools.lru_cache
def cached_ramp(size):
    return np.arange(size) * 1.0


def test_a_cached_helper_keeps_no_tracer():
    agrees(lambda x, n: x + cached_ramp(n), grid(3), 3)
    assert type(cached_ramp(3)) is np.ndarray


@dataclasses.dataclass
class Body:
    position: np.ndarray
    time: float = 0.0
    steps: int = 0

    def advance(self, dt):
        self.position += dt
        self.previous = self.position * 2
        self.time += dt
        self.steps += 1


def test_attributes_are_written_back_with_no_new_trace():
    ours, theirs, step = Body(grid(3)), Body(grid(3)), cinn.jit(Body.advance)
    position = ours.position
    for dt in (0.5, 0.25, 0.125):
        step(ours, dt), theirs.advance(dt)
        assert_same(ours, theirs)
    assert ours.position is position and step.cache_info().misses == 1


def test_changes_to_containers_are_written_back():
    def program(state, history):
        state["u"], state["v"] = state["v"], state["u"] + 1
        del state["old"]
        history.append(state["u"].sum())

    agrees(program, {"u": grid(2), "v": grid(3), "old": None}, [1.0])


def test_a_list_passed_twice_is_one_list():
    def program(a, b):
        a[0] = a[0] + 1
        return b[0]

    compiled, items = cinn.jit(program), [np.zeros(1)]
    assert compiled([np.zeros(1)], [np.zeros(1)]) == 0 and compiled(items, items) == 1


def test_a_nonlocal_assignment_happens_on_each_call():
    total = np.zeros(2)

    @cinn.jit
    def accumulate(x):
        nonlocal total
        total = total + x

    accumulate(np.ones(2)), accumulate(np.ones(2))
    assert total.tolist() == [2, 2] and accumulate.cache_info().misses == 1


def test_an_object_made_in_the_trace_comes_out_real():
    agrees(lambda x: (Pair(x, 2), types.SimpleNamespace(y=-x), Body(x * 2), Child(x + 1)), grid(3))


def test_a_wrapper_is_not_taken_for_the_function_whose_name_it_has():
    slope, twice = cinn.grad(np.sin), functools.wraps(np.sin)(lambda x: 2 * np.sin(x))
    assert cinn.jit(lambda x: (slope(x), twice(x + 1)))(np.float64(0)) == (1, 2 * np.sin(1))


def assigns_global(x):
    global GAIN
    GAIN = x.sum()


def test_an_assignment_to_a_global_is_refused_at_its_line():
    with pytest.raises(UnsupportedError, match=r"global `GAIN`(.|\n)*GAIN = x.sum\(\)"):
        cinn.jit(assigns_global, strict=True)(grid(3))
    assert GAIN == 2.0


def test_vmap_refuses_an_assignment_to_an_outer_attribute():
    def program(body, xs):
        return cinn.vmap(lambda x: setattr(body, "steps", body.steps + 1) or x)(xs)

    with pytest.raises(UnsupportedError, match="attribute `steps`"):
        cinn.jit(program)(Body(grid(2)), grid(2))


RNG = np.random.default_rng(0)
COUNTER = iter(range(9))


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (lambda x: x + np.random.rand(3), grid(3), "random.rand"),
        (lambda x: x + RNG.normal(), grid(3), "Generator.normal"),
        (lambda x: x + np.random.default_rng().normal(), grid(3), "default_rng"),
        (lambda x: x + random.random(), grid(3), "random"),
        (lambda x: x + next(COUNTER), grid(3), "next item of the global `COUNTER`"),
        (lambda x: x + 1, np.ma.array(grid(3)), "operator of the argument `x`"),
        (lambda x: x * x, grid(2, 2).view(np.matrix), "operator of the argument `x`"),
        (lambda x: x[0], np.array([None]), "item of the argument `x`"),
        (lambda x: np.sort(x), np.array(["a"]), "`sort` cannot be compiled"),
        (lambda x: x.astype(object), grid(3), "object arrays"),
        (lambda x: np.unique(x), grid(3), "depends on traced data"),
        (lambda x: np.array2string(x), grid(3), "`array2string` cannot be compiled"),
        (lambda x: scipy.sparse.csr_array(x), grid(2, 2), "csr_array"),
    ],
)
def test_a_strict_refusal_names_its_cause_and_line(function, argument, cause):
    with pytest.raises(CinnError, match=cause) as caught:
        cinn.jit(function, strict=True)(argument)
    assert "test_capture.py" in str(caught.value)


def test_a_function_of_jax_says_that_it_cannot_take_a_tracer():
    import jax.numpy as jnp

    with pytest.raises(UnsupportedError, match=r"sin`(.|\n)*cinn.jax.jit"):
        cinn.jit(lambda x: jnp.sin(x), strict=True)(grid(3))


def test_plain_grad_may_draw_random_numbers():
    rng = np.random.default_rng(1)
    assert_same(cinn.grad(lambda x: (x * rng.random(3)).sum())(grid(3)), np.random.default_rng(1).random(3))


def test_cupy_is_followed_as_numpy_is():
    cp = pytest.importorskip("cupy")
    exp, total = cp.exp, cp.sum

    def program(x):
        out = cp.zeros(3, cp.float64)
        out[1:] = exp(x[1:])
        return total(out)

    assert_same(cinn.jit(program)(grid(3)), np.exp(grid(3)[1:]).sum())


def test_a_loop_on_data_that_cannot_be_compiled_is_refused_and_changes_nothing():
    def solver(x):
        x += 1
        while abs(x).max() > 1:
            x = np.append(x, x / 2)[1::3]

    x = grid(3)
    with pytest.raises(ConcretizationError, match=r"`while` cannot be compiled.* `x` holds float64(.|\n)*while abs"):
        cinn.jit(solver, strict=True)(x)
    assert_same(x, grid(3))


def test_numpy_computes_what_the_table_lacks_when_values_are_known():
    agrees(lambda x: x * np.unique(np.array([3, 1, 3, 2])) + np.blackman(3), grid(3))


def test_a_library_may_call_back_into_the_traced_function():
    def program(x, level):
        return x * scipy.optimize.brentq(lambda t: np.exp(t) * TABLE[0] - level, 0, 2)

    agrees(program, grid(3), 3.0, compiled=agrees(program, grid(3), 2.0))


def test_numpy_is_unchanged_for_other_threads_and_afterwards():
    seen, zeros = [], np.zeros

    def program(x):
        thread = threading.Thread(target=lambda: seen.append(type(np.zeros(2)).__name__))
        thread.start(), thread.join()
        return x

    with pytest.warns(UserWarning, match="changes a container"):
        cinn.jit(program)(grid(2))
    assert seen == ["ndarray"] and np.zeros is zeros


def test_an_escaped_tracer_is_an_error():
    box = cinn.jit(lambda x: KeyError(x))(grid(2))

    def leaked():
        return box.args[0] + 1

    with pytest.raises(CinnError, match="escaped"):
        leaked()
    with pytest.raises(CinnError, match="escaped"):
        cinn.jit(lambda y: leaked() + y)(grid(2))


def test_a_library_outside_site_packages_is_not_taken_for_the_users_code():
    assert not is_users("cupy._creation.basic", "/opt/wheels/cupy/_creation/basic.py")
    assert is_users("solver", "/opt/wheels/solver.py")
