"""Random programs with effects in libraries, branches on the data and lengths from it, each through a run of calls."""

import contextlib
import copy
import dataclasses
import io
import random
import warnings

import numpy as np
import scipy.signal

import cinn
from cinn.tracer.staging import stages
from tests.fuzz.generator import Program

# `a` and `b` are arrays of one length, `v` is a view of some array, `r` has any length, and `k` is a number.
# All hold small integers, so that nothing rounds.
ARRAYS = ["x", "y", "a", "b", "state.u"]
VALUES = [
    "{A} + {B}",
    "{A} * 2 % 7 - k",
    "{A}[::-1].copy()",
    "np.where({A} > 0, {B}, k)",
    "np.cumsum({A}) % 5 - 2",
    "{A} + rng.integers(-2, 3, {A}.shape)",
    "rng.permutation({A})",
    "scipy.signal.medfilt({A}, 1) + r.sum() % 3",
    "{A} - len(r)",
    "{A} + log.tell() % 3",
    "{A} * 0 + v.sum() % 5",
    "{A}",
]
SELECTIONS = [
    "{A}[{B} > 0]",
    "np.unique({A})",
    "np.sort({A}[{A} < k])",
    "np.repeat({A}, (abs({B}) % 3).astype(int))",
    "np.flatnonzero({A} > {B}) * 1.0",
    "np.concatenate([r, {A}[{A} > 1]])[:20]",
    "r[1:] - r[:-1]",
    "r[r > 0]",
    "{A}[: np.argmax({B})] + 0",
]
NUMBERS = ["{A}.sum() % 4", "float({A}[0])", "rng.integers(3)", "len(r) % 3", "{A}.max() - 1", "state.count % 3"]
TESTS = ["{A}[0] > 0", "{A}.sum() > k", "len(r) > 2", "k > 1", "rng.random() < 0.5", "({A} > 1).any()", "v[0] > 0"]
TESTS += ["state.count % 2", "len(state.seen) % 2"]
EFFECTS = [
    "{A}[0] += 1",
    "{A}[1:] = {B}[:-1] % 4",
    "{A}[{B} > 0] = k",
    "{A}[np.flatnonzero({B} < 0)[:2]] -= 1",
    "v *= -1",
    "v = {A}[1:]",
    "v = {A}[::-2]",
    "r += 1",
    "rng.shuffle({A})",
    "rng.shuffle(v)",
    "log.write(f'{{{A}.sum():.0f}} {{k:.0f}};')",
    "print({A} + 0.0, len(r), file=log)",
    "state.count += 1",
    "state.u = {A} + 1",
    "state.seen.append({A}.sum())",
    "count()",
    "total = total + w * ({A}.sum() + r.sum())",
    "total = total + (w * {A})[{B} > 0].sum()",
    "total = total * 2 if total > 3 else total + w",
]
ENDINGS = [
    "with np.errstate(invalid='raise'):\n    a = a + 0",
    "try:\n    k = {A}[int(abs({B}[0])) + 2]\nexcept IndexError:\n    state.count += 5",
    "assert {A}[1] != 2, f'{{k:.0f}}'",
    "k = {A}[int(abs({B}[0])) + 2]",
]
PROLOGUE = "a, b, r, k, total = x + 1, y * 2, x[:2] * 1, 1.0, w * 0\nv = a[1:]"


@dataclasses.dataclass(repr=False)
class Story(Program):
    transform: str = "jit"
    seed: int = 0
    most_stages: int = stages.MOST_STAGES

    @property
    def source(self):
        whole = dataclasses.replace(
            self, statements=[PROLOGUE, *self.statements], outputs=["total", "a", "b", "v", "r", "k"]
        )
        return Program.source.fget(whole)

    def expected(self):
        return None

    def __repr__(self):
        return f"# {self.transform}, at most {self.most_stages} stages\n{self.source}"


def _statement(rng, transform, depth=0):
    def text(options):
        return rng.choice(options).format(A=rng.choice(ARRAYS), B=rng.choice(ARRAYS))

    def block():
        return "".join(
            f"\n    {line}"
            for _ in range(rng.randint(1, 2))
            for line in _statement(rng, transform, depth + 1).split("\n")
        )

    roll = rng.random()
    if roll < 0.2 and depth < 2:
        head = f"if {text(TESTS)}:" if roll < 0.16 else "for _ in range(2):"
        return head + block() + (f"\nelse:{block()}" if roll < 0.06 else "")
    if roll < 0.24 and transform == "jit":
        return text(ENDINGS)
    if roll < 0.6:
        return text(EFFECTS)
    name, options = rng.choice([("a", VALUES), ("b", VALUES), ("r", SELECTIONS), ("k", NUMBERS)])
    return f"{name} = {text(options)}"


def generate(rng: random.Random):
    transform = rng.choice(["jit", "jit", "jit", "jit of grad", "grad"])
    statements = [_statement(rng, transform) for _ in range(rng.randint(2, 9))]
    most = rng.choice([stages.MOST_STAGES] * 5 + [3])
    return Story(dict.fromkeys(("w", "x", "y")), statements, [], False, transform, rng.randrange(2**30), most)


class State:
    def __init__(self):
        self.count, self.seen = 0, []


def _tell(story, jit):
    """What each call gives, and all that it leaves behind."""
    numbers, calls = np.random.default_rng(story.seed), 0

    def count():
        nonlocal calls
        calls += 1

    state, log, rng = State(), io.StringIO(), np.random.default_rng(story.seed)
    program, given = story.function(np=np, scipy=scipy, state=state, log=log, rng=rng, count=count), []
    if story.transform == "jit":
        function = (jit or (lambda f: f))(program)
    else:  # The total is linear in `w`, so its slope at 1 is its value there.

        def total(w):
            return program(w, *given)[0]

        function = total if not jit else jit(cinn.grad(total)) if story.transform == "jit of grad" else cinn.grad(total)
    for length in [5] * 7 + [6, 7, 4] if story.seed % 2 else [5, 5, 6, 7, 4]:
        state.u, *given[:] = (row.copy() for row in numbers.integers(-3, 4, (3, length)).astype(float))
        error = None
        try:
            result = function(1.0, *given) if story.transform == "jit" else float(function(1.0))
        except (IndexError, AssertionError) as raised:
            error, result = type(raised) if type(raised) is AssertionError else IndexError, None
        if error:  # The arguments may be untouched, and the draws and the log need not go further than in Python.
            yield error
            return
        shared = (
            [np.shares_memory(y, x) for y in result[1:4] for x in (*given, state.u)] if type(result) is list else []
        )
        yield copy.deepcopy((result, shared, given, vars(state), calls, log.getvalue(), rng.bit_generator.state))


@contextlib.contextmanager
def _with_most_stages(count):
    before, stages.MOST_STAGES = stages.MOST_STAGES, count
    try:
        yield
    finally:
        stages.MOST_STAGES = before


def check_callouts(programs, targets):
    for story in programs:
        want = list(_tell(story, None))
        for target in targets:
            with _with_most_stages(story.most_stages), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                got = list(_tell(story, lambda f, target=target: cinn.jit(f, target=target)))
            np.testing.assert_equal(got, want)
            causes = ("errstate", "times in one call", "overlap", "keeps differing", "has been traced")
            needless = [str(x.message) for x in caught if not any(cause in str(x.message) for cause in causes)]
            assert not needless, needless
