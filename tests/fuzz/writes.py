"""Random programs that write to parts of their arguments, and the check that they store to nothing else."""

import dataclasses
import random
import warnings

import numpy as np

import cinn
from cinn.lowering.cpu.executable import CpuExecutable
from cinn.lowering.ir.program import Buffer, Launch, Pointer
from tests.fuzz import statements
from tests.fuzz.checks import check_values, for_cinn
from tests.fuzz.generator import REJECTIONS, Program, Writer
from tests.fuzz.reference import demand

SHAPES = [(7,), (40,), (5, 6), (6, 6), (3, 4, 5), (), (9000,), (70, 70), (130, 40), (20, 18, 16)]
UNTOUCHED = 1234.5


@dataclasses.dataclass(repr=False)
class Writing(Program):
    marks: dict = None  # For each argument that is written to, which elements NumPy stores to.


class Scribe(Writer):
    """Beside each array and view `a` there is `marks_a`, to which every write is made too, as a 1."""

    def __init__(self, random):
        super().__init__(random, smooth=False, sized=False)
        self.usual_dtype, self.special_share = "f8", 0
        self.menu = [view, view, write, write, write, write, read, read, repeated_write]
        self.targets = []
        for _ in range(self.between(1, 2)):
            name = self.new_array(self.pick(SHAPES), self.pick(["f8", "f8", "f8", "c16"]))
            self.values[f"marks_{name}"] = np.zeros_like(self.values[name])
            self.targets.append(name)

    def dtype(self):
        return "f8"

    def target(self):
        name = self.pick(self.targets)
        return name, self.values[name]

    def index(self, size):
        """A number that is known, an argument, or computed from an array that may have been written to."""
        demand(size)
        a, x = self.target()
        computed = [f"(np.abs({a}.real).max().astype(int) % {size} + {self.input(0)})"] * bool(x.size)
        return self.pick([str(self.between(-size, size - 1)), self.input(self.between(-size, size - 1)), *computed])

    def key(self, x):
        items = [self.index(n) if self.chance(0.3) else statements.a_slice(self, n) for n in x.shape]
        return ", ".join([*items, "..."])

    def update(self, shape):
        a, x = self.target()
        if x.shape == shape and self.chance(0.5):
            return self.pick([f"{a}.real", f"np.flip({a}).real * 2", f"{a}.real - {a}.real.sum()"])
        return f"np.real({self.fitting(shape)})" if self.chance(0.8) else "3"


def view(w):
    a, x = w.target()
    forms = [f"{{}}[{w.key(x)}]"] * 4 + ["{}.T", "{}.reshape(-1)", "{}.reshape(2, -1)", "{}[None]", "{}.real"]
    forms += ["np.einsum('ii->i', {})", "{}.imag", "{}.view('f8')", "{}.view('i8').view('f8')"]
    form = w.pick(forms)
    marks = eval(form.format(f"marks_{a}"), w.values)
    demand(marks.flags.writeable and np.shares_memory(marks, w.values[f"marks_{a}"]))
    w.assign(form.format(a))
    w.values[f"marks_{w.visible[-1]}"] = marks
    w.targets.append(w.visible[-1])


def read(w):
    a, x = w.target()
    forms = [f"{a}[{w.key(x)}].copy()"] * 3 + [
        f"{a}.copy()",
        f"{a}.sum()",
        f"{a} + {w.fitting(x.shape, literal=False)}",
    ]
    forms += [f"{a}.real @ np.ones(({a}.shape[-1], 9)) + 1", f"lax.fori_loop(0, 2, lambda i, c: c + {a}, {a})"]
    w.assign(f"np.real({w.pick(forms)}) + 0.0")


def write(w):
    a, x = w.target()
    kind = w.between(0, 9)
    if kind < 2:
        w.assign(statements.condition(w, x.shape).replace(" >", ".real >").replace(" <=", ".real <="))
        mask = w.visible.pop()
        demand(w.values[mask].shape == x.shape)
        forms = [f"{a}[{mask}] = 2", f"{a}[{mask}] += 1", f"np.copyto({a}, {w.update(x.shape)}, where={mask})"]
        forms += [f"np.add({a}, 1, out={a}, where={mask})", f"np.putmask({a}, {mask}, [1.0, 2.0])"]
        text, marking = w.pick(forms), f"marks_{a}[{mask}] = 1"
    elif kind == 2:
        key = w.pick([statements.a_slice(w, x.size), w.index(x.size)])
        forms = [("{}.flat[" + key + "] = 5", "{}.flat[" + key + "] = 1")]
        text, marking = w.pick([*forms, ("np.fill_diagonal({}, 4)", "np.fill_diagonal({}, 1)")])
        text, marking = text.format(a), marking.format(f"marks_{a}")
    else:
        key = statements.array_key(w, x, unique=False) if kind < 5 and x.ndim else w.key(x)
        update = w.update(eval(f"{a}[{key}]", w.values).shape)
        forms = [f"{a}[{key}] = {update}", f"{a}[{key}] += {update}"] + [f"np.add.at({a}, np.s_[{key}], 2.0)"] * (
            kind < 5
        )
        text, marking = w.pick(forms), f"marks_{a}[{key}] = 1"
    w.run(marking)  # It comes first, since the write may change what a computed index is.
    w.perform(text)


def repeated_write(w):
    a, x = w.target()
    demand(x.ndim)
    key, other = ", ".join(w.pick(["1:", ":-1", "1:-1"]) for _ in x.shape), w.pick(["", ".real * 0 + 1"])
    w.run(f"marks_{a}[{key}] = 1")
    w.perform(f"for _ in range({w.between(2, 4)}): {a}[{key}] = np.flip({a})[{key}]{other} + 1")


def generate(random: random.Random):
    while True:
        w = Scribe(random)
        with warnings.catch_warnings(action="ignore"):
            w.write_statements(random.randint(2, 10))
        marks = {name: w.values[f"marks_{name}"] != 0 for name in w.targets if name in w.inputs}
        outputs = [name for name in w.visible if name not in w.inputs and name not in w.targets and w.chance(0.7)]
        program = Writing(w.inputs, w.lines, outputs, False, marks)
        try:
            results = program.expected()
            demand(all(np.abs(x).max(initial=0) < 2**40 for x in results))
            demand(all(np.array_equal(results[len(outputs) + n], w.values[name]) for n, name in enumerate(w.inputs)))
        except (*REJECTIONS, NameError, SyntaxError):
            continue
        return program


def stored_elements(function, arguments):
    """For each array that the compiled program updates, which elements its kernels store to.

    Each kernel that writes to one runs twice, the first time with its stores sent to a shadow of the array.
    """
    lowered = cinn.jit(function, target="cpu").lower(*arguments)
    program, arrays = lowered.program, [np.array(x, order="C") for x in lowered._traced.inputs(arguments, {})]
    shadows = {buffer: Buffer("input", buffer.shape, buffer.dtype) for buffer in program.donated}
    steps = []
    for step in program.instructions:
        if not shadows.keys().isdisjoint(step.writes):
            assert isinstance(step, Launch)
            moved = (
                Pointer(shadows.get(at.buffer, at.buffer), at.offset) if param.written else at
                for param, at in zip(step.kernel.params, step.arguments)
            )
            steps.append(dataclasses.replace(step, arguments=tuple(moved), overwrites=True))
        steps.append(step)
    shadowed = dataclasses.replace(program, inputs=(*program.inputs, *shadows.values()), instructions=tuple(steps))
    marks = [np.full(buffer.shape, UNTOUCHED, buffer.dtype) for buffer in shadows]
    CpuExecutable(shadowed)(*arrays, *marks)
    return {program.inputs.index(buffer): found != UNTOUCHED for buffer, found in zip(shadows, marks)}


def check_writes(programs, targets):
    check_values(programs, targets)
    for program in programs if "cpu" in targets else ():
        names = [name for name, x in program.inputs.items() if isinstance(x, np.ndarray)]
        for number, stored in stored_elements(for_cinn(program), program.arguments()).items():
            extra = stored & ~program.marks[names[number]]
            assert not extra.any(), f"{names[number]} is stored to at {np.argwhere(extra)[:6].tolist()}"
