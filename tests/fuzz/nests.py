"""Random nests of loops and branches, with writes, exits, slices and colliding indices.

The reference is the same text, run by Python with NumPy's arrays.
"""

import contextlib
import dataclasses
import functools
import random
import textwrap
import types
from unittest import mock

import numpy as np

import cinn
from cinn.lowering.loops import control_forms
from cinn.prim.control import growing, tape
from tests.fuzz import checks
from tests.fuzz.generator import Program

# `a`, `b` and `x` are vectors of `n` floats, `m` is `n` by `w`, `k` has indices, `s` is a float and `t` an integer.
STATE = "a, b, m, k, s, t"
INDICES = ["{i}"] * 8 + ["{i} - 1", "({i} + 1) % n", "n - 1 - {i}", "k[{i}]", "{i} // 2", "0", "-1", "t % n", "{j}"]
INDICES += ["(2 * {i}) % n", "({i} + {j}) % n"]
COLUMNS = ["0", "-1", "{j} % w", "{i} % w", "{j} % w"]
READS = ["a[{I}]", "b[{I}]", "x[{I}]", "x[{I}]", "m[{I}, {C}]", "m[{I}][{C}]", "s", "0.75", "old[{I}]", "m.T[{C}, {I}]"]
READS += ["a[1:][({i} - 1) % (n - 1)]", "m[{I}].max()", "({i} * 0.125)"]
SUMS = ["a[:{i}].sum() / n", "np.dot(b[{i}:], x[{i}:]) / n", "(a[k[k[{i}] : k[{j}]]] ** 2).sum() / n", "m[{I}].mean()"]
SUMS += ["(m[:{i}].T @ b[:{i}])[0] / n", "a[{j} : {i} + 1 : 2].sum() / n"]
STORES = [
    *["a[{I}] = {V}", "b[{I}] = {V}"] * 4,
    "a[{I}] += {V}",
    "m[{I}, {C}] = {V}",
    "m[{I}][{C}] -= {V}",
    "m[{I}] = m[{I}] * 0.5 + {V}",
    "m[{I}] = m[{I}][::-1] * 0.5",
    "m[:, {C}] = b * 0.5",
    "s = s * 0.5 + {V}",
    "s = s + {V}",
    "s = np.maximum(s, {V})",
    "t = t + k[{I}]",
    "t = t + 1",
    "k[{I}] = (k[{I}] + {i}) % n",
    "a, b = b, a",
    "a[:{i}] = b[:{i}] * 0.5",
    "a[{i}:] -= x[{i}:] * 0.25",
    "a[1 : {i} + 1] = a[:{i}] * 0.5",
    "b[k[{j} : {i}]] = {V}",
    "m[{i}:, :{C}] += np.outer(m[{i}:, 0], m[0, :{C}]) * 0.01",
    "a[{j} : {j} + 2] = b[{j} : {j} + 2][::-1]",
    "b = b * 0.5 + a[{I}] * 0.25",
    "a[:2] = a[1::-1] + {V}",
]
TESTS = ["k[{I}] > n // 2", "{i} % 2 == 0", "{i} > {j}", "t % 3 == 1"]
_MOST_STEPS = 3000


@dataclasses.dataclass(repr=False)
class Nest(Program):
    n: int = 0
    w: int = 0
    has_kernels: bool = True  # Without them, the outermost loops launch kernels at every step.
    is_cramped: bool = False  # Tapes are tiny, so that checkpoints and growth come in.

    def expected(self):
        return None

    def __repr__(self):
        return f"# n = {self.n}, w = {self.w}, {self.has_kernels=}, {self.is_cramped=}\n{self.source}"


class _Writer:
    def __init__(self, rng, smooth, n):
        self.rng, self.smooth, self.n, self.count, self.depth = rng, smooth, n, 0, 0

    def text(self, options, counters):
        rng = self.rng
        text = rng.choice(options)
        makers = {"{I}": INDICES + ["{i} + 1"] * (rng.random() < 0.2), "{C}": COLUMNS}
        while hole := next((hole for hole in ("{V}", *makers) if hole in text), None):
            filling = self.value(counters) if hole == "{V}" else rng.choice(makers[hole])
            text = text.replace(hole, filling, 1 if hole != "{C}" or "outer" not in text else -1)
        return text.format(i=counters[-1], j=rng.choice(counters))

    def value(self, counters):
        """Sums may be regrouped, so only programs that are compared within a tolerance have them."""
        reads = [self.rng.choice(READS + SUMS * self.smooth) for _ in range(3)]
        forms = (
            ["np.sin({} * {})", "np.tanh({} + {}) * {}", "{}"]
            if self.smooth
            else ["{} * 0.5 + {} / 3", "{} - {}", "{}"]
        )
        return f"({self.rng.choice(forms).format(*reads)})".replace("m[{I}].max()", "m[{I}].min()", self.smooth)

    def function(self, parameters, lines, result=STATE):
        self.count += 1
        body = "\n".join([f"{STATE} = state", *lines, f"return {result}"])
        return f"f{self.count}", f"def f{self.count}({parameters}):\n{textwrap.indent(body, '    ')}"

    def block(self, counters, steps):
        return [self.statement(counters, steps) for _ in range(self.rng.choice([1, 1, 1, 2, 2, 3]))]

    def statement(self, counters, steps):
        rng, roll = self.rng, self.rng.random()
        can_loop = steps * self.n <= _MOST_STEPS and len(counters) < 3
        if not counters or (roll < 0.25 and can_loop and self.count < 5):
            return self.loop(counters, steps * self.n)
        if roll < 0.38 and self.count < 4 and self.depth < 2:
            self.depth += 1
            tests = TESTS + ["a[{I}] > s"] * (not self.smooth)
            (first, taken), (second, other) = (
                self.function("state", self.block(counters, steps) * n) for n in (1, rng.random() < 0.3)
            )
            self.depth -= 1
            return f"{taken}\n{other}\n{STATE} = lax.cond({self.text(tests, counters)}, {first}, {second}, ({STATE}))"
        return self.text(STORES, counters)

    def loop(self, counters, steps):
        rng, own = self.rng, f"i{len(counters)}"
        lines, kind = self.block([*counters, own], steps), rng.choice(["fori"] * 5 + ["while", "scan"])
        if kind == "fori":
            limits = ["0, n", "0, n", "1, n - 1", "0, k[0]", "k[1], k[2] + 1"]
            limits += [f"0, {counters[-1]}", f"{counters[-1]} + 1, n", f"0, k[{counters[-1]}]"] if counters else []
            name, text = self.function(f"{own}, state", lines)
            return f"{text}\n{STATE} = lax.fori_loop({rng.choice(limits)}, {name}, ({STATE}))"
        if kind == "scan":
            name, text = self.function(f"state, {own}", lines, f"({STATE}), {self.text(['{V} + s'], [*counters, own])}")
            call = f"lax.scan({name}, ({STATE}), np.arange(n), reverse={rng.random() < 0.5})"
            return f"{text}\n({STATE}), rows = {call}\nb = b * 0.5 + rows * 0.25"
        name, text = self.function("pair", lines, f"{own} + 1, ({STATE})")
        text = text.replace(f"{STATE} = state", f"{own}, ({STATE}) = pair", 1)
        test = f"lambda pair: (pair[0] < n) & (pair[1][3][pair[0] % n] != {rng.choice(['0', '1', 'n'])})"
        return (
            f"{text}\n_, ({STATE}) = lax.while_loop({test}, {name}, (0, ({STATE})){rng.choice(['', ', max_steps=n'])})"
        )


def _generate(rng, smooth):
    n, w = rng.choice([3, 4, 9, 20, 37, 70] + [300] * (not smooth)), rng.choice([1, 3, 8, 21])
    numbers, writer = np.random.default_rng(rng.randrange(2**30)), _Writer(rng, smooth, n)
    inputs = {name: numbers.normal(size=shape) for name, shape in {"a": n, "b": n, "m": (n, w), "x": n}.items()}
    inputs |= {"k": numbers.integers(0, n, n)}
    first = (
        "a, b, m, k, s, t, old = a * 1.5, b + 0.5, m - 0.25, k + 0, x[0] * 2, k[0] * 2, np.sin(a) if smooth else a - 1"
    )
    statements = [first, *(writer.statement([], 1) for _ in range(rng.choice([1, 1, 2])))]
    return Nest(inputs, statements, STATE.split(", "), smooth, n, w, rng.random() < 0.85, rng.random() < 0.4)


def generate(rng: random.Random):
    return _generate(rng, False)


def generate_smooth(rng: random.Random):
    return _generate(rng, True)


def _copied(state):
    return tuple(map(_copied, state)) if isinstance(state, tuple) else state.copy() if np.ndim(state) else state


def _fori_loop(lower, upper, body, state):
    state = _copied(state)
    for i in range(lower, upper):
        state = body(i, state)
    return state


def _while_loop(test, body, state, max_steps=None):
    state = _copied(state)
    while test(state):
        state = body(state)
    return state


def _scan(body, state, xs, reverse):
    state, rows = _copied(state), np.zeros(len(xs))
    for i in xs[::-1] if reverse else xs:
        state, rows[i] = body(state, i)
    return state, rows


PYTHON = types.SimpleNamespace(fori_loop=_fori_loop, while_loop=_while_loop, scan=_scan)
PYTHON.cond = lambda test, first, second, state: (first if test else second)(_copied(state))


def _functions(nest):
    return [nest.function(np=np, lax=lax, n=nest.n, w=nest.w, smooth=nest.smooth) for lax in (PYTHON, cinn.lax)]


@contextlib.contextmanager
def _settings(nest):
    real, depth = control_forms.merged_loop, [0]

    def only_inner(inputs, params, budget):
        depth[0] += 1
        return "the test says so" if depth[0] % 2 else real(inputs, params, budget)

    with contextlib.ExitStack() as stack:
        if not nest.has_kernels:
            stack.enter_context(mock.patch.object(control_forms, "merged_loop", only_inner))
        if nest.is_cramped:
            stack.enter_context(mock.patch.multiple(tape, BUDGET=300, _LONGEST_PIECE=3))
            stack.enter_context(mock.patch.object(growing, "_MOST_FIRST_ROWS", 2))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def _outcome(function, *arguments):
    try:
        return function(*arguments)
    except IndexError:
        return IndexError


def check_nests(nests, targets):
    """Every bit agrees with Python's serial order."""
    for nest in nests:
        python, ours = _functions(nest)
        with _settings(nest):
            wanted = _outcome(python, *nest.arguments())
            for target in dict.fromkeys([*targets, *["evaluator"] * (nest.n < 10)]):  # It takes long over the others.
                if target == "evaluator":
                    found = _outcome(checks.evaluated, ours, *nest.arguments())
                else:
                    found = _outcome(cinn.jit(ours, target=target, strict=True), *nest.arguments())
                assert (found is IndexError) == (wanted is IndexError), f"{found} on {target}, and not {wanted}"
                for name, got, want in zip(nest.outputs, found, wanted) if wanted is not IndexError else ():
                    np.testing.assert_array_equal(got, want, f"{name} on {target}")


def _loss(function):
    def loss(floats, k):
        a, b, m, _, s, _ = function(*floats, k)
        return sum((np.sin(x) * np.cos(np.arange(x.size).reshape(x.shape))).sum() for x in (a, b, m, s))

    return loss


def _pushed(function, way, floats, k):
    return cinn.jvp(lambda x: function(x, k), (floats,), (way,))[1]


def check_nest_derivatives(nests, targets):
    """The gradient agrees with Python's finite differences, and so does one of: second order, forward mode, `vmap`."""
    for nest in nests:
        (python, ours), (*floats, k) = map(_loss, _functions(nest)), nest.arguments()
        ks = np.stack([k, k[::-1], k // 2])
        way = [np.random.default_rng(n).normal(size=x.shape) for n, x in enumerate(floats)]

        def slope(function, step, floats=floats, way=way, k=k):
            ahead, behind = (function([x + h * v for x, v in zip(floats, way)], k) for h in (step, -step))
            return (ahead - behind) / (2 * step)

        def along(floats, k, ours=ours, way=way):
            return sum((g * v).sum() for g, v in zip(cinn.grad(ours)(floats, k), way))

        def agrees(got, function, what):
            coarse, fine = slope(function, 2e-6), slope(function, 1e-6)
            if abs(coarse - fine) < 1e-6 * (1 + abs(fine)):  # Otherwise it is chaotic, or near a kink.
                np.testing.assert_allclose(got, fine, 1e-4, 1e-4, err_msg=what)

        with _settings(nest):
            if _outcome(python, floats, k) is IndexError or not abs(slope(python, 1e-6)) < 1e5:
                continue
            for target in targets:
                jit, kind = (lambda f, target=target: cinn.jit(f, target=target, strict=True)), len(nest.source) % 4
                agrees((first := jit(along))(floats, k), python, f"the gradient on {target}")
                if kind == 0:
                    second = jit(cinn.grad(along))(floats, k)
                    agrees(sum((g * v).sum() for g, v in zip(second, way)), first, f"second order on {target}")
                elif kind == 1:
                    forward = jit(functools.partial(_pushed, along, way))
                    agrees(forward(floats, k), first, f"forward over reverse on {target}")
                elif all(_outcome(python, floats, each) is not IndexError for each in ks):
                    each = [first(floats, lane) for lane in ks]
                    if kind == 2:
                        np.testing.assert_allclose(jit(cinn.vmap(along, (None, 0)))(floats, ks), each, 1e-6, 1e-8)
                    else:
                        gradient = jit(cinn.grad(lambda x, ks, f=ours: cinn.vmap(f, (None, 0))(x, ks).sum()))(
                            floats, ks
                        )
                        np.testing.assert_allclose(
                            sum((g * v).sum() for g, v in zip(gradient, way)), sum(each), 1e-6, 1e-8
                        )
