"""Each story changes something between calls, and must read the same whether or not its function is compiled."""

import array
import collections
import contextvars
import copy
import ctypes
import datetime
import enum
import os
import queue
import sys
import threading
import time
import types
import typing
import weakref

import numpy as np
import pytest

import cinn
from cinn.errors import UnsupportedError
from tests.tracer.agreement import agrees, assert_same, grid, tells_the_same

X = grid(2)
STORIES = []


def story(function):
    STORIES.append(function)
    return function


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def settings():
    class Settings:
        k = 1

        class Inner:
            k = 1

        def scale(self):
            return type(self).k

    return Settings


@story
def a_class_as_a_value(jit):
    cls = settings()
    routes = [lambda c, _: c.k, lambda c, _: vars(c)["k"], lambda c, _: c().scale(), lambda _, o: o.scale()]
    functions = [jit(route) for route in [*routes, lambda c, _: c.Inner.k]]
    for cls.k in (1, 2):
        cls.Inner.k = cls.k
        yield [f(cls, cls()) for f in functions]


@story
def a_method_that_is_hidden_later(jit):
    class Child(settings()):
        pass

    f, child = jit(lambda o: o.scale() + Child.k), Child()
    yield f(child)
    Child.scale = lambda _: 10
    yield f(child)
    child.scale = lambda: 20
    yield f(child)
    Child.k = 5
    yield f(child)


@story
def descriptors(jit):
    class Shifted:
        def __get__(self, instance, _=None):
            return instance.raw * gain

        def __set__(self, instance, value):
            instance.raw = value + 1

    class Holder:
        k = Shifted()
        reset = property(fdel=lambda self: setattr(self, "was_reset", True))

    def program(holder, x):
        holder.k = x
        del holder.reset
        return holder.k

    f, holder = jit(program), Holder()
    for gain in (1, 2):  # noqa: B007
        yield f(holder, X), vars(holder)


@story
def attributes_of_containers(jit):
    class Record(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Tagged(list):
        pass

    def program(record, tagged, table, window):
        tagged.count += 1
        window.append(1)
        return record.w * tagged.count * table["missing"] * len(window)

    f, record, tagged = jit(program), Record(w=X.copy()), Tagged()
    tagged.count = 0
    for default, room in ((1, 1), (1, 1), (2, 1), (2, 2)):
        record.w += 1
        yield f(record, tagged, collections.defaultdict(lambda n=default: n), collections.deque([0], room))


@story
def objects_of_libraries(jit):
    local, variable, number, box = threading.local(), contextvars.ContextVar("k"), ctypes.c_int(), Box()
    reference, items, table, boxed = weakref.ref(box), collections.UserList([0]), {}, np.array([None])
    values, boxed[0] = table.values(), np.zeros(1)
    reads = [lambda: local.k, variable.get, lambda: number.value, lambda: reference().k, lambda: items[0]]
    functions = [jit(lambda read=read: read()) for read in [*reads, lambda: sum(values), lambda: boxed[0][0]]]
    for k in (1, 2):
        local.k = number.value = box.k = items[0] = table["k"] = boxed[0][0] = k
        variable.set(k)
        yield [f() for f in functions]


@story
def a_queue(jit):
    numbers = queue.Queue()
    for n in range(3):
        numbers.put(n)
    f = jit(lambda: numbers.get())
    yield f(), f(), f()


@story
def methods_of_an_enum(jit):
    class Mode(enum.Enum):
        ONE = 1

        def scale(self):
            return gain

    f = jit(lambda mode: mode.scale())
    for gain in (1, 2):  # noqa: B007
        yield f(Mode.ONE)


@story
def what_the_method_of_a_named_tuple_reads(jit):
    module, box, default = types.ModuleType("settings"), Box(k=1), np.ones(1)
    module.k = 1

    class Pair(typing.NamedTuple):
        def read(self, weights=default):
            return module.k, box.k, weights[0]

    f = jit(lambda pair: pair.read())
    for change in (
        lambda: None,
        lambda: setattr(module, "k", 2),
        lambda: setattr(box, "k", 2),
        lambda: default.fill(2),
    ):
        change()
        yield f(Pair())


@story
def objects_and_functions_as_keys(jit):
    box = Box()
    table, members = {box: 2, np.sin: 3, grid: 4}, {box}
    f = jit(lambda: table[np.sin] + table[grid] + next(iter(table)).k + 10 * sum(b.k for b in members))
    for box.k in (1, 2):
        yield f()


@story
def attributes_of_a_function(jit):
    def helper(x):
        if not hasattr(helper, "first"):
            helper.first = x * 2
        return helper.first + x

    f = jit(lambda x: helper(x))
    yield f(X), f(3 * X)


@story
def globals_by_other_routes(jit):
    def late():
        try:
            return LATE
        except NameError:
            return 0

    functions = [late, lambda: globals().get("LATE", 0), lambda: getattr(sys.modules[__name__], "LATE", 0)]
    functions = list(map(jit, functions))
    for k in (1, 2):
        yield [f() for f in functions]
        globals()["LATE"] = k
    yield [f() for f in functions]
    del globals()["LATE"]


@story
def identities(jit):
    f, box = jit(lambda a, b: a is b), Box()
    yield f(X, X.copy()), f(X, X), f(X, X.copy()), f(box, Box()), f(box, box)
    momentum = {id(X): 5}
    g = jit(lambda x: momentum.get(id(x), 0))
    yield g(X), g(X.copy())


@story
def a_deep_copy(jit):
    def program(box):
        before = copy.deepcopy(box)
        box.inner.w += 1
        return before.inner.w

    yield jit(program)(Box(inner=Box(w=X.copy())))


@story
def a_list_that_is_appended_to_and_read(jit):
    def program(history, other):
        history.append(1)
        return len(other)

    f, g, history = jit(program), jit(lambda items: program(items, items)), []
    yield [f(history, []), f(history, []), f(history, history), g(history), g(history), g(history)], history


@pytest.mark.parametrize("story", STORIES)
def test_the_next_call_sees_the_change(story):
    tells_the_same(story)


def test_a_log_or_a_counter_stops_making_new_traces():
    def simulate(jit):
        box, steps = Box(energies=[]), 0

        def step(x):
            nonlocal steps
            steps += 1
            box.energies.append(steps * x.sum())

        f = jit(step)
        for n in range(5):
            f(n * X)
            yield box, steps

    assert tells_the_same(simulate) == 2


def test_an_assignment_to_a_class_is_refused_and_undone():
    cls = settings()
    with pytest.raises(UnsupportedError, match=r"`Settings\.k`"):
        cinn.jit(lambda c, x: setattr(c, "k", x), strict=True)(cls, X)
    assert cls.k == 1


class Point(typing.NamedTuple):
    x: float
    y: float

    @property
    def vector(self):
        return np.array([self.x, self.y])


class Vector:
    def __init__(self, x):
        self.data = np.zeros(2)
        self.data[0] = x

    def moved(self, x):
        return type(self)(x).data


def test_methods_of_named_tuples_and_of_type_of_self_are_followed():
    agrees(lambda p, x: (p._replace(x=x[0]), p.vector, Point(*x).vector, Vector(1).moved(x[1])), Point(*X), X)


def test_what_a_differentiated_method_stores_has_its_value():
    class Model:
        def loss(self, x):
            self.hidden, self.total = 2 * x, float(x.sum())
            return (self.hidden**2).sum()

    model = Model()
    assert_same(cinn.grad(model.loss)(X), 8 * X)
    assert_same(vars(model), {"hidden": 2 * X, "total": float(X.sum())})


def test_the_environment_and_files_are_checked_on_each_call(tmp_path, monkeypatch):
    path = tmp_path / "table.txt"

    def from_text():
        with open(path) as file:
            return float(file.read())

    functions = [lambda: float(os.environ["GAIN"]), lambda: float(os.getenv("GAIN")), from_text]
    functions = list(map(cinn.jit, [*functions, lambda: np.loadtxt(path).item()]))
    for text in "112":
        monkeypatch.setenv("GAIN", text)
        path.write_text(text)
        assert [f() for f in functions] == [float(text)] * 4
    assert [f.cache_info().misses for f in functions] == [1] * 4


def test_clocks_and_entropy_are_read_on_each_call():
    clock, calendar = cinn.jit(lambda: time.monotonic()), cinn.jit(lambda: datetime.datetime.now(datetime.UTC))
    clock(), calendar()
    before = time.monotonic(), datetime.datetime.now(datetime.UTC)
    assert clock() >= before[0] and calendar() >= before[1] and clock.cache_info().misses == 1
    entropy = cinn.jit(lambda: os.urandom(16))
    assert entropy() != entropy()


TOTAL = np.zeros(2)


def accumulate(x):
    global TOTAL
    TOTAL += x
    Tally.total += 2 * x


class Tally:
    total = np.zeros(2)


def test_adding_in_place_to_a_global_or_a_class_array_is_no_assignment():
    compiled = cinn.jit(accumulate)
    compiled(X), compiled(X)
    assert_same((TOTAL, Tally.total), (2 * X, 4 * X))


@pytest.mark.parametrize("view", [np.asarray, np.frombuffer])
def test_a_write_reaches_the_memory_of_another_kind_of_object(view):
    numbers, f = array.array("d", [1, 2]), cinn.jit(lambda view, numbers, x: view(numbers).__iadd__(x))
    for _ in range(3):
        f(view, numbers, np.array([1.0, 2.0]))
    assert list(numbers) == [4, 8]


def test_a_result_that_a_library_made_belongs_to_the_caller():
    compiled = cinn.jit(lambda: np.ma.array([1.0, 2.0]))
    compiled()[0] = 7
    assert compiled().tolist() == [1, 2]


def test_timing_and_printing_a_function_makes_no_new_traces():
    @cinn.jit
    def timed(x):
        start = time.perf_counter()
        print(f"{1e9 * (time.perf_counter() - start):.0f} ns")
        return x

    timed(X), timed(X)
    assert timed.cache_info().misses == 1


def test_the_users_classes_may_override_numpy_or_act_as_arrays():
    class Tagged(Box):
        def __array_ufunc__(self, ufunc, method, *args):
            return "ufunc"

        def __array_function__(self, function, kinds, args, kwargs):
            return "function"

    class Row(Box):
        def __len__(self):
            return 2

        def __getitem__(self, number):
            return self.items[number]

        def __float__(self):
            return self.number

    def program(x, k):
        row = Row(items=x, number=k)
        return np.sin(Tagged()), x * Tagged(), np.sum(Tagged()), np.array(row), float(row), np.sum(collections.deque(x))

    agrees(program, X, 2.0)


def test_a_special_method_that_a_class_gains_is_seen():
    class Box:
        pass

    f = cinn.jit(lambda x, box: x * 2 if box else x * 3)
    box = Box()
    assert f(np.ones(1), box) == 2
    Box.__bool__ = lambda _: False
    assert f(np.ones(1), box) == 3


def test_an_object_and_its_vars_are_not_taken_for_two_things():
    def f(box, attributes):
        box.x = box.x + 1
        return attributes["x"]

    box = types.SimpleNamespace(x=np.ones(1))
    jitted = cinn.jit(f, strict=True)
    assert jitted(box, {"x": np.ones(1)}) == 1
    with pytest.raises(UnsupportedError, match="dict of that object's attributes"):
        jitted(box, vars(box))
