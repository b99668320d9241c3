"""Random Python source with nested loops, branches, exits, mutation and aliases, against the interpreter."""

import copy
import dataclasses
import math
import random
import types
import warnings

import numpy as np

import cinn
from tests.fuzz.generator import Program

N = 7
# `x`, `y` and `m` are the caller's. `a`, `b` and `v` may come to be any vector, or a row or a column of `m`.
PROLOGUE = """\
a, b, v = x.copy(), y * 0.5, m[1]
s, t, c, k, flag, best, seen = 0, 0.5, 0, 2, False, None, []
pair, table = (x[0], 1.0), {"p": 0.25, "q": 1.0}
if gain > 9:
    late = 0
def scaled(z):
    return z * t if z > 0 else z - 0.25
def note(z):
    nonlocal c
    c += 1
    if z > state.top:
        state.top = z
        return True
    return False"""
EPILOGUE = "a, b, v, s, t, c, k, flag, best, seen, np.array(seen), pair, table"
LOSS = (
    "np.sum(np.sin(a + 2 * b + 3 * v + x)) + np.sum(np.cos(m)) + s + 2 * t + pair[0] * pair[1] + table['p'] + state.top"
)

VECTORS = ["x", "y", "a", "b", "v"]
NUMBERS = [
    *("{A}[{I}]", "{A}[{I}]", "m[{I}, {I}]", "s", "t", "0.75", "gain", "pair[0]", "table['p']", "{I} * 0.125"),
    *("np.sin({F})", "math.tanh({F})", "({F} + {F}) / 2", "np.sin({F} * {F})", "scaled({F})", "max({F}, {F})"),
    *(
        "({F} if {C} else {F})",
        "np.sum({A}[{I}:]) / 8",
        "np.dot({A}[:k % 7], {A}[:k % 7]) / 64",
        "(0.5, 1.5, -1.0)[k % 3]",
    ),
]
INDICES = ["0", "-1", "k % 7", "c % 7", "order[k % 7]", "-(k % 7)"]
CONDITIONS = [
    *(
        "{A}[{I}] > 0.1",
        "{F} < {A}[{I}]",
        "-0.6 < {A}[{I}] < 0.7",
        "flag",
        "k % 2",
        "{I} > 2",
        "order[{I}] in (1, 4, 5)",
    ),
    *("({C} and {C})", "({C} or {C})", "not {C}", "note({A}[{I}])", "len(seen) > 2", "gain > 1", "best is None"),
    "(k < 7 and {A}[k] > 0)",
]
STATEMENTS = [
    *("s += {F}", "s = {F}", "t = np.sin({F}) * 2", "s, t = t, np.sin(s)", "c += 1", "k = (k * 3 + {I}) % 11"),
    *("k = order[{I}]", "flag = {C}", "flag = not flag", "{A}[{I}] = np.sin({F})", "{A}[{I}] += np.sin({F})"),
    *("m[{I}, {I}] = np.sin({F})", "{A}[1:] = np.sin({A}[:-1])", "{A}[:{I}] *= 0.5", "{A} *= -0.75", "m[{I}] -= 0.125"),
    *(
        "a, b = b, a",
        "a = np.sin({A} + {F})",
        "b = {A}",
        "v = m[{I}]",
        "v = m[:, {I}]",
        "x, y = y, x",
        "a = {A}.copy()",
    ),
    *(
        "seen.append(np.float64({F}))",
        "pair = (np.sin({F}), pair[1] * 0.5)",
        "table['p'] = np.sin({F})",
        "state.count += 1",
    ),
    *(
        "best = {A}[{I}]",
        "if best is None or {A}[{I}] > best: best = {A}[{I}]",
        "if seen: s = seen.pop()",
        "late = {F}",
    ),
]
FAULTS = ["s = late", "s = x[k]", "assert {C} or {C}", "if {C} and {C}: raise ValueError('no')", "s = 1 / (c - 2)"]
HEADS = [
    *("for {V} in range(7):", "for {V} in range(1, 6):", "for {V} in range(6, -1, -2):", "for {V} in range(k % 7):"),
    *("for {V} in range({I}, 7):", "for {V} in range(n):", "for {V} in (0, 3, 5):", "for {V} in range(2):"),
    *("for {V} in order:", "for {V}, t in enumerate({A}):", "for {V}, t in zip(reversed(range(6)), {A}):"),
    *("{V} = 0\nwhile {V} < 6 and {C}:\n    {V} += 1", "{V} = 0\nwhile True:\n    {V} += 1\n    if {V} > 5: break"),
]


@dataclasses.dataclass(repr=False)
class Flow(Program):
    seed: int = 0

    @property
    def source(self):
        results = [LOSS] if self.smooth else [EPILOGUE]
        return Program.source.fget(dataclasses.replace(self, statements=[PROLOGUE, *self.statements], outputs=results))

    def expected(self):
        return None

    def arguments(self, call=0):
        rng = np.random.default_rng([self.seed, call])
        state, gain = types.SimpleNamespace(top=-0.5, count=3), float(rng.uniform(0.5, 1.5))
        return [
            *rng.uniform(-1, 1, (2, N)).copy(),
            rng.uniform(-1, 1, (N, N)),
            rng.permutation(N),
            5 + call,
            gain,
            state,
        ]

    def __repr__(self):
        return self.source


class _Writer:
    def __init__(self, rng, smooth):
        self.rng, self.smooth, self.indices = rng, smooth, []
        self.room = rng.randint(2, 9)  # statements, after which no more are nested

    def text(self, template, depth=0, **more):
        options = {"A": VECTORS, "I": [*INDICES, *self.indices * 4], "F": NUMBERS, "C": CONDITIONS}
        options |= {"F": NUMBERS[:10], "C": CONDITIONS[:7]} if depth > 1 else {}
        parts = template.format(**{key: f"\0{key}\0" for key in options}, **more).split("\0")
        parts[1::2] = [self.text(self.rng.choice(options[key]), depth + 1) for key in parts[1::2]]
        return "".join(parts)

    def block(self, depth):
        lines = (line for _ in range(self.rng.randint(1, 3)) for line in self.statement(depth + 1).split("\n"))
        return "".join(f"\n    {line}" for line in lines)

    def statement(self, depth=0):
        rng, roll = self.rng, self.rng.random() + (0.2 * depth if depth else -0.3)
        self.room -= 1
        roll = roll if self.room > 0 else 1
        if roll < 0.45 and len(self.indices) < 3:
            name = f"i{len(self.indices)}"
            head = self.text(rng.choice(HEADS), V=name)
            self.indices.append(name)
            body = self.block(depth)
            self.indices.pop()
            return head + body + (f"\nelse:{self.block(depth)}" if rng.random() < 0.15 else "")
        if roll < 0.65:
            head = f"if {self.text('{C}')}:{self.block(depth)}"
            return head + (f"\nelse:{self.block(depth)}" if rng.random() < 0.4 else "")
        if rng.random() < 0.2 and depth:
            exits = ["break", "continue"] * 2 * bool(self.indices) + [f"return [{LOSS if self.smooth else EPILOGUE}]"]
            return self.text("if {C}: ") + rng.choice(exits)
        return self.text(rng.choice(FAULTS if rng.random() < 0.05 and not self.smooth else STATEMENTS))


def generate(rng: random.Random, smooth=False):
    writer = _Writer(rng, smooth)
    statements = [writer.statement() for _ in range(rng.randint(1, 2))]
    return Flow(
        dict.fromkeys(("x", "y", "m", "order", "n", "gain", "state")), statements, [], smooth, rng.randrange(2**30)
    )


def generate_smooth(rng: random.Random):
    return generate(rng, smooth=True)


def _leaves(x):
    if isinstance(x, dict | types.SimpleNamespace):
        return _leaves(list((x if isinstance(x, dict) else vars(x)).items()))
    return [len(x), *(leaf for item in x for leaf in _leaves(item))] if isinstance(x, list | tuple) else [x]


def _assert_same(got, want):
    got, want = _leaves(got), _leaves(want)
    assert len(got) == len(want), (got, want)
    for a, b in zip(got, want):
        if b is None or isinstance(b, str):
            assert a == b if b else a is None, (a, b)
        else:
            assert np.shape(a) == np.shape(b) and (not np.ndim(b) or a.dtype == b.dtype), (a, b)
            np.testing.assert_allclose(a, b, 1e-9, 1e-11)


def _outcome(function, arguments):
    try:
        return function(*arguments), None
    except (ValueError, AssertionError, IndexError, UnboundLocalError, ZeroDivisionError) as error:
        return None, error


def check_flow(programs, targets):
    """With warnings as errors, so that a function that is left to Python fails too."""
    for program, target in ((program, target) for program in programs for target in targets):
        function = program.function(math=math, np=np)
        compiled = cinn.jit(function, target=target)
        for call in range(3):
            ours, theirs = program.arguments(call), program.arguments(call)
            ours, theirs = ([copy.deepcopy(x) for x in each] for each in (ours, theirs))
            with np.errstate(all="ignore"):
                want, error = _outcome(function, theirs)
            with warnings.catch_warnings(action="error"), np.errstate(all="ignore"):
                got, found = _outcome(compiled, ours)
            assert (found is None) == (error is None) and isinstance(found, type(error)), (found, error)
            if error is None:
                _assert_same([got, ours], [want, theirs])
                for result, expected in zip(got[:3], want[:3]):
                    shares = [np.shares_memory(expected, x) for x in theirs[:3]]
                    assert [np.shares_memory(result, x) for x in ours[:3]] == shares


def check_flow_derivatives(programs, targets):
    """Where two steps of a difference disagree, a branch lies between them, and the point says nothing."""
    for program, target in ((program, target) for program in programs for target in targets):
        function = program.function(math=math, np=np)

        def loss(w, order, n, gain, function=function):
            state = types.SimpleNamespace(top=-0.5, count=3)
            return function(w[0].copy(), w[1].copy(), w[2:].copy(), order, n, gain, state)[0]

        gradient = cinn.jit(cinn.grad(loss), target=target)
        for call in range(2):
            x, y, m, *rest, _ = program.arguments(call)
            w, way = np.vstack([x, y, m]), np.random.default_rng(call).normal(size=(N + 2, N))
            a, b = ((loss(w + h * way, *rest) - loss(w - h * way, *rest)) / (2 * h) for h in (1e-6, 1e-7))
            got = np.sum(gradient(w, *rest) * way)
            if abs(a - b) < 1e-5 * max(1, abs(a)):
                np.testing.assert_allclose(got, a, 1e-4, 1e-4)
