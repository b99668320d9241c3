"""Code that cannot be compiled runs as Python, at its place, once on every call."""

import array
import collections
import contextlib
import dataclasses
import datetime
import fractions
import functools
import gc
import io
import json
import logging
import os
import pickle
import queue
import random
import re
import threading
import time
import traceback
import types
import warnings
import weakref

import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.optimize
import scipy.signal
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial
import scipy.stats

import cinn
from tests.tracer.agreement import agrees, assert_same, grid, tells_the_same


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


LAPLACIAN = scipy.sparse.diags([-1.0, 2.5, -1.0], [-1, 0, 1], shape=(6, 6), format="csc")
SPLINE = scipy.interpolate.CubicSpline(np.arange(5.0), noise(1, 5))
FACTORS = scipy.sparse.linalg.splu(LAPLACIAN)
CALLS = [
    lambda x: scipy.sparse.linalg.spsolve(LAPLACIAN, x - x.mean()) * x,
    lambda x: FACTORS.solve(2 * x) + SPLINE(abs(x)),
    lambda x: LAPLACIAN @ x + x @ LAPLACIAN + (LAPLACIAN * x[0]).T.dot(x),
    lambda x: scipy.sparse.diags(x).tocsr() @ x,
    lambda x: scipy.signal.lfilter([0.5], [1, -0.5], x)[::-1] + scipy.signal.medfilt(x, 3),
    lambda x: scipy.linalg.lapack.dgesv(np.diag(3 + x), x)[2],
    lambda x: scipy.interpolate.interp1d(np.arange(6), x)(2.5) + 1,
    lambda x: scipy.stats.gamma.pdf(abs(x), 2) * scipy.stats.beta(2, 3).cdf(0.4) + scipy.stats.skew(x),
    lambda x: scipy.spatial.cKDTree(x.reshape(3, 2)).query(x[:2])[1],
    lambda x: scipy.optimize.brentq(lambda t: t**3 - x[0], -9, 9) * x,
    lambda x: scipy.integrate.solve_ivp(lambda t, y, k=2: -k * y * abs(x), (0, 1), x, t_eval=[1]).y[:, 0] + 1,
    lambda x: np.linalg.eigvals(np.diag(x)).real.sum(),
    lambda x: np.ma.masked_less(x, -5).mean() + x,
    lambda x: np.frombuffer(x.tobytes()) + pickle.loads(pickle.dumps(2 * x)),
    lambda x: json.loads(json.dumps({"a": x.tolist()}))["a"][2],
    lambda x: float(fractions.Fraction(3, 4)) * x,
    lambda x: len(x.astype(str)) + x,
    lambda x: np.vectorize(lambda v: v if v > 0 else 0.0)(x) + np.frompyfunc(abs, 1, 1)(x).astype(float),
    lambda x: np.polynomial.Polynomial.fit(np.arange(6), x, 2)(1.0),
    lambda x: f"{x[0]:+.2f} {x[1]!r:>30} {x.shape} {[x[2]]}" + "%d %5.1f" % (x[0], x[1]) + "{:.1e}".format(x[3]),  # noqa: UP031, UP032
    lambda x: (str(x), repr(x[0]), format(x[1], ".1f"), ", ".join(f"{v:.1f}" for v in x[:2]).upper()),
    lambda x: float(re.sub(r"\..*", "", f"{100 * x[0]:.3f}")) + x,
]


@pytest.mark.parametrize("function", CALLS)
def test_a_library_runs_on_the_values_of_each_call(function, target):
    compiled = cinn.jit(function)
    for seed in range(4):
        agrees(function, noise(seed, 6), compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_a_library_and_compiled_code_see_each_others_writes(target):
    def f(x, out):
        out[:2] = 7
        view = out[1:]
        local, before = x * 2, out.copy()
        np.random.default_rng(0).shuffle(view)
        np.random.default_rng(1).shuffle(local)
        out[-1] += local[0]
        view *= 2
        return before, local, view

    compiled = cinn.jit(f)
    for seed in range(3):
        agrees(f, noise(seed, 5), noise(9, 5), compiled=compiled)
    out = noise(9, 5)
    assert compiled(noise(1, 5), out)[2].base is out


def test_an_array_that_a_library_keeps_stays_joined():
    def story(jit):
        items = queue.SimpleQueue()

        def f(x):
            y = x + 1
            items.put(y)
            y *= 3
            z = items.get()
            z[0] = 5
            items.put(z)
            return y, y is z

        f = jit(f)
        for seed in range(3):
            y, same = f(noise(seed, 3))
            yield y, same, items.get() is y

    assert tells_the_same(story) == 1


def test_a_buffer_that_a_library_fills_again_is_read_at_its_place():
    def story(jit):
        memory = array.array("d", [1, 2])

        def f(x):
            view = np.asarray(memory)
            first = view * x
            memory[0] += 1
            return first, view * x

        f = jit(f)
        yield [f(grid(2)) for _ in range(3)]

    assert tells_the_same(story) == 1


def test_files_the_environment_clocks_and_modules_are_read_on_each_call(tmp_path, monkeypatch):
    path = tmp_path / "k.json"

    def f(x):
        k = json.loads(path.read_text())["k"] + int(os.environ["OFFSET"]) + logging.raiseExceptions
        np.save(tmp_path / "x.npy", x * k)
        open(tmp_path / "log", "a").write(f"{k}\n")  # noqa: SIM115
        return np.load(tmp_path / "x.npy") + len(open(tmp_path / "log").read())

    compiled = cinn.jit(f)
    for k in (1, 2, 3):
        path.write_text(json.dumps({"k": k}))
        monkeypatch.setenv("OFFSET", str(k))
        monkeypatch.setattr(logging, "raiseExceptions", k == 3)
        assert_same(compiled(grid(2)), grid(2) * (2 * k + (k == 3)) + 2 * k)
    clock = cinn.jit(lambda: (time.perf_counter(), time.sleep(0.01), time.perf_counter(), datetime.datetime.now()))
    first, second = clock(), clock()
    assert first[0] + 0.01 <= first[2] < second[0] <= second[2] - 0.01 and first[3] < second[3]
    assert clock.cache_info().misses == 1


def test_print_logging_and_warnings_show_real_values_and_the_users_line(caplog):
    log = logging.getLogger("solver")

    def noisy(x, step):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            print(f"step {step}", x.sum(), {"x": x[:1]}, sep="|")
        log.warning("peak %.1f", x.max())
        warnings.warn(f"low {x.min():.1f}", stacklevel=1)
        return output.getvalue()

    compiled, line = cinn.jit(noisy), noisy.__code__.co_firstlineno
    for step in range(4):
        with pytest.warns(UserWarning, match=f"low {step:.1f}") as caught:
            text = compiled(np.arange(2.0) + step, step)
        assert text == f"step {step}|{2.0 * step + 1}|{{'x': array([{step}.])}}\n"
        assert (caught[0].filename, caught[0].lineno) == (__file__, line + 4)
    assert [(x.message, x.lineno, x.funcName) for x in caplog.records] == [
        (f"peak {n}.0", line + 3, "noisy") for n in (1, 2, 3, 4)
    ]
    assert compiled.cache_info().misses == 1


def test_code_without_source_formats_its_numbers_too():
    space = {}
    exec("def f(x): return f'{x.sum():.1f}'", space)
    compiled = cinn.jit(space["f"])
    assert [compiled(np.full(2, k)) for k in (1.0, 2.0, 1.0)] == ["2.0", "4.0", "2.0"]


@dataclasses.dataclass
class Model:
    u: np.ndarray
    steps: int = 0
    history: list = dataclasses.field(default_factory=list)

    def cost(self, t):
        return (t - self.u[0] - self.steps) ** 2


def test_a_callback_sees_what_the_function_has_changed_so_far():
    def f(model):
        model.steps += 1
        model.u = model.u * 2
        best = scipy.optimize.minimize_scalar(model.cost).x
        model.u[1] = np.round(best, 5)
        model.steps -= 1
        return model.u

    compiled = cinn.jit(f)
    for seed in range(3):
        agrees(f, Model(noise(seed, 2)), compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_a_new_path_repeats_no_effect_and_no_change(target):
    def story(jit):
        items, calls = queue.SimpleQueue(), 0

        def f(model, x):
            nonlocal calls
            calls += 1
            model.steps += 1
            model.u += x
            model.history.append(model.u.sum())
            items.put(model.steps)
            scale = 2 if model.u[0] > 0 else 3
            items.put(calls * scale)
            model.u[1:] *= -1
            if model.u[1] > 0:
                model.steps += 10
            return model.u * scale + model.steps

        f, model = jit(f), Model(np.zeros(2))
        for seed in range(14):
            yield f(model, 3 * noise(seed, 2))
        yield model, calls, [items.get() for _ in range(items.qsize())]

    assert tells_the_same(story) <= 6


def test_a_log_that_is_first_reached_after_a_call_out_may_grow(capsys):
    def story(jit):
        model = Model(np.ones(2))

        def f(x):
            print("step")
            model.history.append(x.sum())

        f = jit(f)
        for seed in range(30):
            f(noise(seed, 2))
        yield model.history

    assert tells_the_same(story) == 2


def test_each_path_of_a_branch_is_traced_once(target):
    def f(x):
        steps = 0
        while abs(x).max() > 1:
            x /= 2
            steps += 1
        return (x, steps) if x[0] > 0 and not x[1] > 0 else [-1.0, 1.0][int(x[2] > 0)]

    compiled, inputs = cinn.jit(f), [3 * noise(seed, 3) for seed in range(6)]
    for x in inputs:
        agrees(f, x, compiled=compiled)
    traces = compiled.cache_info().misses
    for x in inputs:
        agrees(f, x, compiled=compiled)
    assert compiled.cache_info().misses == traces <= len(inputs)


def test_an_error_in_a_library_reaches_its_handler_and_names_the_line():
    def story(jit):
        items, lock = queue.SimpleQueue(), threading.Lock()

        def f(x):
            x += 1
            try:
                with lock:
                    k = items.get_nowait()
            except queue.Empty:
                k = -1.0
            finally:
                x *= 2
            return x * k

        f, x = jit(f), np.ones(2)
        for step in range(6):
            if step % 3:
                items.put(float(step))
            yield f(x), x, lock.locked()

    tells_the_same(story)
    compiled = cinn.jit(lambda x: scipy.linalg.sqrtm(x) + scipy.linalg.solve_sylvester(x, x, x[:1]))
    with pytest.raises(ValueError) as caught:
        compiled(np.eye(2))
    assert "solve_sylvester(x, x" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("first", [0, 9])
def test_after_an_error_the_arguments_are_as_python_leaves_them(first, capsys, target):
    def f(x, picks, counts):
        x[0] += 1
        counts["calls"] += 1
        print("before")
        x[1] += 1
        assert picks[0] != 2, f"picked {picks[0]}"
        x[2] += 1
        y = x[picks[0]]
        print("after")
        return y

    def story(jit):
        g, x, counts = jit(f), np.zeros(3), {"calls": 0}
        for pick in (first, 1, 9, 2, 1, 2, 9):
            try:
                yield g(x, np.array([pick]), counts)
            except (IndexError, AssertionError) as error:
                yield type(error).__name__, str(error).partition("\n")[0]
            yield x, counts, capsys.readouterr().out

    tells_the_same(story)


def test_an_attempt_that_is_dropped_does_not_leave_a_with_block(tmp_path):
    def f(x):
        with open(tmp_path / "log", "a") as file:
            file.write("a")
            with np.errstate(divide="raise"):
                y = 1 / x
            file.write("b")
        return y

    with pytest.warns(UserWarning, match="runs as plain Python"):
        assert_same(cinn.jit(f)(grid(2)), 1 / grid(2))
    assert (tmp_path / "log").read_text() == "ab"


def test_a_call_out_may_call_the_function_again():
    @cinn.jit
    def f(x, depth):
        return x if depth else scipy.optimize.brentq(lambda t: f(np.array(t) - x, 1), -9, 9)

    assert [round(f(np.array(k), 0), 9) for k in (1.0, 2.0)] == [1, 2]


def test_threads_share_the_stages():
    f, results = cinn.jit(lambda x: scipy.signal.medfilt(x, 1) * (2 if x[0] > 0 else 3)), {}

    def work(k):
        results[k] = [f(np.full(3, k))[0] for _ in range(50)]

    threads = [threading.Thread(target=work, args=(k,)) for k in (1.0, -1.0, 2.0, -2.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {k: [k * (2 if k > 0 else 3)] * 50 for k in (1.0, -1.0, 2.0, -2.0)}


def test_a_cached_method_remembers_its_first_value():
    def story(jit):
        class Tank:
            u = np.ones(3)

            @functools.cache  # noqa: B019
            def at_first(self):
                return self.u.sum()

            def step(self):
                mass = self.at_first()
                self.u += 1
                return self.u.sum() / mass

        step = jit(Tank().step)
        yield [step() for _ in range(3)]

    tells_the_same(story)


def test_arrays_die_when_they_would_in_python():
    watched, most = weakref.WeakValueDictionary(), []
    source = collections.UserString("")
    source.draw = lambda: (watched.setdefault(len(most), np.ones(9)), most.append(len(watched)))[0]

    def f(x):
        for _ in range(20):
            x = x * source.draw()
        return x

    compiled = cinn.jit(f)
    gc.disable()
    try:
        for _ in range(2):
            compiled(grid(9))
    finally:
        gc.enable()
    assert len(most) == 40 and max(most[20:]) <= 4 + len(watched)
    gc.collect()
    assert not watched


def test_a_closure_that_is_returned_holds_the_arrays_of_its_call():
    make = cinn.jit(lambda x: lambda k: (x + 1) * k)
    first, second = make(grid(2)), make(-grid(2))
    assert_same([first(2), second(3)], [(grid(2) + 1) * 2, (1 - grid(2)) * 3])


def test_a_list_that_a_library_changes_is_right():
    def story(jit):
        random.seed(0)

        def f(x, state):
            order = [0, 1, 2]
            state.order = order
            random.shuffle(order)
            order.append(0)
            return x[order]

        f, state = jit(f), types.SimpleNamespace()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(3):
                yield f(grid(3), state), state

    tells_the_same(story)


@pytest.mark.filterwarnings("error")
def test_a_call_out_keeps_the_error_state_around_it():
    def f(x):
        with np.errstate(divide="ignore"):
            return np.frompyfunc(np.log, 1, 1)(x)[0]

    compiled = cinn.jit(f)
    assert [compiled(np.zeros(1)) for _ in range(2)] == [-np.inf] * 2


@pytest.mark.parametrize("routine", [np.unique, np.flatnonzero, scipy.signal.medfilt])
def test_a_pure_routine_sees_a_write_to_the_argument_that_it_is_given(routine):
    def f(x, y):
        y[1:] = x[:-1] % 4
        return routine(y)

    agrees(f, np.arange(5.0), -np.ones(5))
