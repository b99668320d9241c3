"""Random programs whose NaNs are all discarded, and the check of their gradients against finite differences."""

import random
import warnings

import numpy as np

import cinn
from tests.fuzz import statements
from tests.fuzz.checks import for_cinn
from tests.fuzz.generator import MOST_ELEMENTS, REJECTIONS, Program, Writer
from tests.fuzz.reference import demand


class GapWriter(Writer):
    def __init__(self, random):
        super().__init__(random, smooth=True, sized=False)
        s = statements
        kinds = [(spoil, 6), (discard, 3), (s.arithmetic, 5), (s.unary, 4), (s.choice, 1), (s.view, 4), (s.gather, 2)]
        kinds += [(s.reduction, 2), (s.contraction, 2), (s.rearrangement, 3), (s.written_copy, 2), (s.mapped, 1)]
        kinds += [(s.branches, 1), (s.scan, 1), (remembered, 1)]
        self.menu = [kind for kind, weight in kinds for _ in range(weight)]

    def assign(self, expression, before=""):
        name = self.fresh("v")
        self.run(text := f"{before}{name} = {expression}")
        value = self.values[name]
        demand(isinstance(value, np.ndarray | np.generic) and value.size <= MOST_ELEMENTS and value.ndim < 7)
        demand(value.dtype == np.float64 and not (np.abs(value) > 1e3).any())
        self.lines.append(text)
        self.visible.append(name)


def spoil(w):
    """Makes some elements NaN, with a slope of NaN: single ones, or whole rows or columns."""
    a, x = w.array()
    shape = tuple(size if w.chance(0.7) else 1 for size in x.shape)
    bad = w.input(np.array(w.numbers.random(shape) < 0.25))
    forms = [f"{a} * np.where({bad}, nan, 1.5)", f"np.sqrt(np.where({bad}, -1, 1) * (1 + {a}**2))"]
    w.assign(w.pick([*forms, f"np.sin({a} + np.where({bad}, nan, 0))"]))


def without_gaps(w, a):
    """An expression that has the rest of a variable, by one of the ways to discard elements."""
    bad = np.isnan(w.values[a])
    forms = [f"np.where(np.isnan({a}), 0.5, {a})", f"np.nansum({a})", f"np.where({a} > -1e6, {a}, 0)"]
    if bad.ndim and not w.depth:
        mask, places = w.input(bad), lambda flags: ", ".join(w.input(each) for each in np.nonzero(flags))
        forms += [f"np.sum({a}, where=~{mask})", f"{a}[~{mask}].sum()", f"written({a}, {mask}, 1.0)"]
        forms += [f"np.add({a}, 1, out=np.zeros({a}.shape), where=~{mask})", f"{a}[{places(~bad)}]"]
        forms += [f"written({a}, np.s_[{places(bad)},], 2.0)"]
        clean = np.flatnonzero(~bad.reshape(len(bad), -1).any(1)) if bad.size else []
        forms += [f"{a}[{row} : {row + 1}]" for row in clean[:2]]
    return w.pick(forms)


def discard(w):
    w.assign(without_gaps(w, w.array()[0]))


def remembered(w):
    demand(w.depth < 2)
    a, x = w.array()
    name, text = w.function({w.fresh("c"): x}, str)
    w.assign(f"checkpoint({name})({a})", text)


def generate(random: random.Random):
    while True:
        w = GapWriter(random)
        try:
            with warnings.catch_warnings(action="ignore"):
                w.new_array()
                w.write_statements(random.randint(2, 6))
                demand(np.isnan(w.values[w.visible[-1]]).any())
                w.assign(without_gaps(w, w.visible[-1]))
            program = Program(w.inputs, w.lines, w.visible[-1:], smooth=True)
            demand(np.isfinite(program.expected()[0]).all())
            program.demand_stable()
            slopes = [_difference(program, step) for step in (1e-5, 1e-6)]
            demand(np.isclose(*slopes, rtol=1e-6, atol=1e-7) and slopes[0])
        except (*REJECTIONS, NameError, SyntaxError):
            continue
        return program


def _weighted(y):
    return np.sum(y * np.cos(np.arange(y.size)).reshape(y.shape))


def _directions(arguments):
    """For each argument that is differentiated, by its number."""
    return {n: np.sin(np.arange(x.size) + n).reshape(x.shape) for n, x in enumerate(arguments) if x.dtype == float}


def _difference(program, step):
    arguments, function = program.arguments(), program.function()
    ways = _directions(arguments)

    def loss(distance):
        return _weighted(function(*(x + distance * ways[n] if n in ways else x for n, x in enumerate(arguments)))[0])

    with warnings.catch_warnings(action="ignore"):
        return (loss(step) - loss(-step)) / (2 * step)


def check_gaps(programs, targets):
    for program in programs:
        arguments, function = program.arguments(), for_cinn(program)
        ways = _directions(arguments)
        gradient = cinn.grad(lambda *given, function=function: _weighted(function(*given)[0]), tuple(ways))
        for target in targets:
            slopes = cinn.jit(gradient, target=target)(*arguments)
            found, wanted = sum(np.sum(g * way) for g, way in zip(slopes, ways.values())), _difference(program, 1e-6)
            assert not np.isfinite(wanted) or np.isclose(found, wanted, 1e-5, 1e-6), (
                f"{found}, not {wanted}, on {target}"
            )
