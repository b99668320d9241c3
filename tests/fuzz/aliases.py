"""Random programs that write through one path into their argument and read through another, under each transform."""

import copy
import dataclasses
import random

import numpy as np

import cinn
from tests.fuzz.generator import Program

TRANSFORMS = ["jit", "checkpoint", "grad", "jit of grad", "jvp", "vmap", "cond", "fori_loop", "tied gradient"]
VIEWS = ["{}", "{}", "{}[1:-1]", "{}[::-1]", "{}[:, ::2]", "{}.T", "{}[2]", "{}.reshape(-1)[3:9]", "{}[:2]", "{}[2:]"]


class Node:
    def total(self):
        return self.a0.sum()


@dataclasses.dataclass(repr=False)
class Aliased(Program):
    """The function takes `x` and `o`. Each attribute `a<n>` of `o` is one of the `views` of two arrays."""

    views: list = None
    transform: str = "jit"

    def arrays(self, step=0):
        numbers = np.arange(12.0).reshape(4, 3)
        return self.views_of(np.sin(numbers) + step, np.cos(numbers) + step)

    def views_of(self, u, w):
        return [eval(view, {"u": u, "w": w}) for view in self.views]

    def arguments(self):
        return [self.inputs["x"], holder(self.arrays()) if self.transform in TRANSFORMS[:5] else self.arrays()]

    def __repr__(self):
        return f"{self.source}under {self.transform}, with {self.views}"


def holder(arrays):
    """An object with several paths to each array: through attributes, a parent link, containers and a method."""
    o = Node()
    vars(o).update({f"a{n}": x for n, x in enumerate(arrays)})
    o.child, o.items, o.measure = Node(), list(arrays), o.total
    o.child.parent, o.child.table, o.again, o.count = o, dict(enumerate(arrays)), o.items, 1.0
    return o


def generate(random: random.Random):
    views = [random.choice(VIEWS).format(random.choice("uuw")) for _ in range(random.randint(2, 4))]
    transform = random.choice(TRANSFORMS)
    takes_tuple = transform in ("vmap", "cond", "fori_loop", "tied gradient")

    def path():
        n = random.randrange(len(views))
        forms = [f"o.a{n}", f"o.child.parent.a{n}", f"o.items[{n}]", f"o.again[{n}]", f"o.child.table[{n}]"]
        return f"o[{n}]" if takes_tuple else random.choice(forms)

    def number():
        more = [] if takes_tuple else ["o.measure()", "o.child.parent.count", "len(o.again)"]
        return random.choice(["x[0]", "x[1] * x[2]", f"np.sin({path()}).sum()", f"{path()}.mean() * x[2]", *more])

    def statement():
        forms = [
            f"{path()}[{random.choice(['...', '0', '-1', '::2'])}] {random.choice(['', '+', '*'])}= {number()}"
        ] * 4
        forms += [f"total = total + {number()}"]
        changes = [f"o.count = np.cos({number()})", f"o.items.append({number()})", "o.child.parent.count += 1"]
        return random.choice(forms if takes_tuple else forms + changes)

    lines = ["total = x[0] * 0", *(statement() for _ in range(random.randint(1, 5)))]
    lines += [f"total = total + np.cos({path()}).sum() + {number()}" for _ in range(2)]
    return Aliased({"x": np.array([0.3, -0.7, 0.9]), "o": None}, lines, ["total"], True, views, transform)


def _state(o):
    return [*(getattr(o, name) for name in vars(o) if name[0] == "a" and name[1].isdigit()), o.count, *o.again]


def _same(got, want, what):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, 1e-6, 1e-7, err_msg=what)


def _slope(function, x, way):
    return (function(x + 1e-6 * way) - function(x - 1e-6 * way)) / 2e-6


def check_aliases(programs, targets):
    for program in programs:
        for target in targets:
            takes_object = program.transform in TRANSFORMS[:5]
            (_check_object if takes_object else _check_tuple)(program, lambda f, t=target: cinn.jit(f, target=t))


def _check_object(program, jit):
    listed, x, way = program.function(), program.inputs["x"], np.array([1.0, 0.5, -2.0])
    ours, theirs, transform = holder(program.arrays()), holder(program.arrays()), program.transform

    def f(x, o):
        return listed(x, o)[0]

    if transform in ("jit", "checkpoint"):
        compiled = jit(cinn.checkpoint(f) if transform == "checkpoint" else f)
        for _ in range(2):
            _same([compiled(x, ours), *_state(ours)], [f(x, theirs), *_state(theirs)], transform)
        return
    before = copy.deepcopy(_state(ours))
    if transform == "jvp":
        value, slope = jit(lambda x, o: cinn.jvp(lambda x: f(x, o), (x,), (way,)))(x, ours)
    else:
        value, gradient = (jit if transform == "jit of grad" else lambda g: g)(cinn.value_and_grad(f))(x, ours)
        slope = gradient @ way
    _same([value, slope], [f(x, theirs), _slope(lambda x: f(x, holder(program.arrays())), x, way)], transform)
    _same(
        _state(ours), _state(theirs) if transform == "jvp" else before, "what is captured changes; an argument does not"
    )


def _check_tuple(program, jit):
    """The arrays are leaves of the transform's own arguments. They stay joined, and its writes stay inside it."""
    listed, x, lax = program.function(), program.inputs["x"], cinn.lax
    arrays, transform = program.arrays(), program.transform

    def f(x, o):
        return listed(x, o)[0]

    if transform == "vmap":
        rows = np.stack([x, 2 * x])
        got, want = jit(cinn.vmap(f, (0, None)))(rows, arrays), [f(row, program.arrays()) for row in rows]
    elif transform == "cond":
        got = jit(lambda x, o: lax.cond(x[0] > 0, f, lambda x, o: x[0], x, o))(x, arrays)
        want = f(x, program.arrays())
    elif transform == "fori_loop":
        got = jit(lambda x, o: lax.fori_loop(0, 2, lambda _, s: (s[0] + f(x, s[1]), s[1]), (x[0], o))[0])(x, arrays)
        theirs = program.arrays()
        want = x[0] + f(x, theirs) + f(x, theirs)
    else:  # The slopes of the leaves add up to that of the memory which they share.
        way = np.arange(12.0).reshape(4, 3) / 10
        value, slopes = jit(cinn.value_and_grad(f, 1))(x, arrays)
        got = [value, sum(np.sum(g * part) for g, part in zip(slopes, program.views_of(way, way)))]
        want = [f(x, program.arrays()), _slope(lambda step: f(x, program.arrays(step)), 0, way)]
    _same([got], [want], transform)
    _same(arrays, program.arrays(), "the arguments")
