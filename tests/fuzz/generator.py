"""Writes random NumPy programs as source text. Each statement is run as it is written, and dropped if NumPy objects."""

import dataclasses
import linecache
import math
import textwrap
import warnings
from collections import Counter

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from tests.fuzz import reference, statements
from tests.fuzz.reference import Ambiguous

SIZES = [1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 9, 16, 17, 33]
LONG_SIZES = [64, 70, 129, 257, 1025, 4099]
SYMBOLS = {23: "n", 29: "m"}  # In a sized program, an input's axis of one of these sizes is dynamic.
MOST_ELEMENTS = 40_000
REJECTIONS = (Ambiguous, ArithmeticError, AttributeError, IndexError, TypeError, ValueError)


def written(x, key, update):
    """A copy of `x` with `update` at `key`, in any library."""
    x = x.copy()
    x[key] = update
    return x


def rounded(x):
    return np.rint(x * 16) / 16


def assigned(statement):
    return statement.splitlines()[-1].split(" = ")[0]


def reference_names(smooth):
    return {
        "np": np if smooth else reference.StrictNumPy(),
        "lax": reference.PythonLax,
        "vmap": reference.python_vmap,
        "rounded": reference.safely_rounded,
        "written": written,
        "checkpoint": lambda function: function,
        "inf": math.inf,
        "nan": math.nan,
    }


@dataclasses.dataclass(repr=False)
class Program:
    inputs: dict
    statements: list
    outputs: list
    smooth: bool

    @property
    def source(self):
        body = "\n".join([*self.statements, f"return [{', '.join(self.outputs)}]"])
        return f"def program({', '.join(self.inputs)}):\n{textwrap.indent(body, '    ')}\n"

    def function(self, **names):
        """The program, with these globals in place of the reference's."""
        source = self.source
        file = f"random_program_{abs(hash(source))}.py"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        namespace = {"__name__": "random_program", **reference_names(self.smooth), **names}
        exec(compile(source, file, "exec"), namespace)
        return namespace["program"]

    def arguments(self):
        return [x.copy(order="K") if isinstance(x, np.ndarray) else x for x in self.inputs.values()]

    @property
    def dynamic_axes(self):
        shapes = {name: np.shape(x) for name, x in self.inputs.items()}
        return {name: {n: SYMBOLS[k] for n, k in enumerate(shape) if k in SYMBOLS} for name, shape in shapes.items()}

    def resized(self, sizes, numbers):
        """The same text, on inputs whose dynamic axes have these sizes."""
        inputs = dict(self.inputs)
        for name, axes in self.dynamic_axes.items():
            for axis, symbol in axes.items():
                x = inputs[name]
                x = np.take(x, numbers.integers(x.shape[axis], size=sizes[symbol]), axis)
                if self.smooth and x.dtype == np.float64:  # Repeated elements would make ties.
                    x = numbers.uniform(-2, 2, x.shape)
                inputs[name] = x if self.inputs[name].flags.c_contiguous else np.asfortranarray(x)
        return dataclasses.replace(self, inputs=inputs)

    def expected(self):
        """The results by NumPy, and then the arguments as it leaves them."""
        arguments = self.arguments()
        with warnings.catch_warnings(action="ignore"):
            return [*self.function()(*arguments), *arguments]

    def variables(self):
        """The value of each, held to the conditions that it was written under."""
        names = [name for text in self.statements if (name := assigned(text)).isidentifier()]
        values = dataclasses.replace(self, outputs=names).expected()
        for value in values[: len(names)]:
            reference.demand_moderate(value, self.smooth)
        return values

    def demand_stable(self):
        """A chaotic program, such as a loop over the sine of a long sum, makes anything of a rounding error."""
        if self.smooth:
            nudged = {name: x * (1 + 1e-12) if reference.is_float(x) else x for name, x in self.inputs.items()}
            for a, b in zip(self.expected(), dataclasses.replace(self, inputs=nudged).expected()):
                reference.demand(np.allclose(a, b, rtol=0, atol=1e-6))

    def __repr__(self):
        with np.printoptions(threshold=24, edgeitems=2):
            used = [name for name in self.inputs if self.source.count(name) > 1]
            shown = [f"{name}: {np.shape(self.inputs[name])} {self.inputs[name]!r}" for name in used]
        return self.source + "\n".join(" ".join(line.split()) for line in shown)


class Writer:
    """The state of a program that is being written. A smooth one has float64 data and can be differentiated.

    A sized one has axes of the sizes in `SYMBOLS`, and is meant to run at other sizes too.
    """

    def __init__(self, random, smooth, sized):
        self.random, self.smooth, self.sized = random, smooth, sized
        self.pick, self.between = random.choice, random.randint
        self.numbers = np.random.default_rng(random.getrandbits(32))
        self.values = reference_names(smooth)
        self.inputs, self.visible, self.lines, self.uses = {}, [], [], Counter()
        self.depth = self.count = 0
        self.usual_dtype = "f8" if smooth else self.pick(statements.DTYPES + ["f4", "f8"] * 6)
        self.special_share = 0 if smooth else self.pick([0, 0, 0.1, 0.5])
        kinds = statements.menu(smooth, sized)
        self.menu = [kind for kind, weight in kinds if self.chance(0.8) for _ in range(weight)]

    def chance(self, share):
        return self.random.random() > 1 - share

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def shape(self):
        shape = [self.pick(SIZES[:11] if self.smooth else SIZES) for _ in range(self.pick([0, 1, 1, 2, 2, 2, 3, 3, 4]))]
        if shape and self.chance(0.2):
            shape[self.between(0, len(shape) - 1)] = self.pick([0, 17] if self.smooth else [0, *LONG_SIZES])
        if self.sized:
            shape = [self.pick([23, 23, 29]) if self.chance(0.3) else size for size in shape or [23]]
            if not self.inputs:
                shape[self.pick([0, 0, -1])] = 23
        return tuple(shape) if math.prod(shape) <= MOST_ELEMENTS else tuple(shape[:1])

    def dtype(self):
        return self.usual_dtype if self.smooth or self.chance(0.7) else self.pick(statements.DTYPES)

    def data(self, shape, dtype):
        dtype = np.dtype(dtype)
        if self.smooth:
            return self.numbers.uniform(-2, 2, shape).astype(dtype)
        x = np.array(self.numbers.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 5, shape))
        if dtype.kind == "c":
            return np.array(x + 1j * self.numbers.integers(-3, 4, shape), dtype)
        x = np.array(x / 2 if dtype.kind in "fV" and self.chance(0.5) else x).astype(dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            special = [limits.min, limits.max, limits.max - 1, limits.max // 2 + 1, limits.bits, limits.bits - 1]
        elif dtype.kind in "fV":
            limits = ml_dtypes.finfo(dtype)
            special = [np.inf, -np.inf, np.nan, -0.0, 0.1, limits.max, -limits.tiny, limits.smallest_subnormal]
            special = special[: self.pick([3, 4, 8])]
        else:
            return x
        chosen = self.numbers.random(shape) < self.special_share
        return np.where(chosen, self.numbers.choice(np.array(special, dtype), shape), x)

    def input(self, value, any_order=True):
        # A size of no other kind comes from a formula of the symbols, which no input's axis can be.
        reference.demand(not self.sized or {0, 19, *SYMBOLS, *SIZES, *LONG_SIZES}.issuperset(np.shape(value)))
        name = self.fresh("x")
        if isinstance(value, np.ndarray) and value.ndim > 1 and self.chance(0.2) and any_order:
            value = np.asfortranarray(value)
        self.inputs[name] = value
        self.values[name] = value.copy(order="K") if isinstance(value, np.ndarray) else value
        return name

    def new_array(self, shape=None, dtype=None):
        name = self.input(self.data(self.shape() if shape is None else shape, dtype or self.dtype()))
        self.visible.insert(0, name)
        return name

    def array(self, rank=0):
        """A variable of at least this rank, and its value. Recent ones are likelier, which makes chains."""
        names = [name for name in self.visible if self.values[name].ndim >= rank]
        name = self.pick(names[-self.pick([1, 1, 2, 4, 99]) :])
        return name, self.values[name]

    def fitting(self, shape, dtype=None, literal=True):
        """An operand that broadcasts to `shape`."""
        if literal and self.chance(0.25):
            number = self.pick(statements.SMOOTH_LITERALS if self.smooth else statements.LITERALS)
            return self.input(number) if not self.smooth and self.chance(0.3) else f"({number!r})"
        names = [name for name in self.visible if broadcasts_to(self.values[name].shape, shape)]
        if names and self.chance(0.7):
            return self.pick(names[-self.pick([2, 4, 99]) :])
        shape = [1 if self.chance(0.2) else size for size in shape[self.pick([0, 0, 0, 1]) :]]
        return self.new_array(tuple(shape), dtype)

    def indices(self, size, shape, unique=False, any_order=True):
        """An integer array of positions along an axis, given as an argument or as a constant."""
        if unique:
            found = self.numbers.permutation(size)[: math.prod(shape)].reshape(shape)
        else:
            found = np.array(self.numbers.integers(-size, size, shape))
        if found.ndim and 0 < found.size < 7 and self.chance(0.3):
            return f"np.array({found.tolist()})"
        return self.input(found.astype(self.pick(["i8", "i8", "i4", "i2"]) if size < 2**15 else "i8"), any_order)

    def run(self, text):
        exec(text, self.values)

    def assign(self, expression, before=""):
        name = self.fresh("v")
        text = f"{before}{name} = {expression}"
        self.run(text)
        value = self.values[name]
        reference.demand(isinstance(value, np.ndarray | np.generic) and value.size <= MOST_ELEMENTS and value.ndim < 7)
        reference.demand_moderate(value, self.smooth)
        self.lines.append(text)
        self.visible.append(name)

    def perform(self, text):
        self.run(text)
        self.lines.append(text)

    def write_statements(self, count):
        goal = len(self.lines) + count
        for _ in range(6 * count):
            if len(self.lines) < goal:
                state = self.lines, list(self.visible), dict(self.inputs), self.depth
                try:
                    self.pick(self.menu or [statements.arithmetic])(self)
                except REJECTIONS:
                    self.lines, self.visible, self.inputs, self.depth = state

    def function(self, parameters, finish, unpack=False):
        """A nested function of these parameters, given by name with sample values. Gives its name and its text."""
        outer = self.lines, list(self.visible)
        self.lines, self.depth = [], self.depth + 1
        self.values.update({name: np.array(value) for name, value in parameters.items()})
        self.visible += [name for name in parameters if not self.smooth or reference.is_float(self.values[name])]
        self.write_statements(self.between(1, 3))
        name, listed = self.fresh("f"), ", ".join(parameters)
        lines = [*[f"{listed} = state"] * unpack, *self.lines, f"return {finish(self.visible[-1])}"]
        self.lines, self.visible = outer
        self.depth -= 1
        return name, f"def {name}({'state' if unpack else listed}):\n{textwrap.indent(chr(10).join(lines), '    ')}\n"


def broadcasts_to(shape, goal):
    return len(shape) <= len(goal) and all(size in (1, other) for size, other in zip(shape[::-1], goal[::-1]))


def generate(random, smooth=False, sized=False):
    while True:
        writer = Writer(random, smooth, sized)
        with warnings.catch_warnings(action="ignore"):
            writer.new_array()
            writer.write_statements(random.randint(2, 9))
        words = Counter("".join(c if c.isalnum() else " " for c in "\n".join(writer.lines)).split())
        made = [name for name in writer.visible if name not in writer.inputs]
        outputs = [name for name in made if words[name] == 1 or writer.chance(0.15)] or writer.visible[-1:]
        program = Program(writer.inputs, writer.lines, outputs, smooth)
        try:
            program.expected()
            program.demand_stable()
        except (*REJECTIONS, NameError):  # A statement that failed halfway has changed an array.
            continue
        return program


def programs(smooth=False, sized=False):
    """The Hypothesis strategy. `checks.minimised` shrinks a failure, a statement at a time."""
    return st.randoms(use_true_random=True).map(lambda random: generate(random, smooth, sized))
