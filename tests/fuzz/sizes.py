"""Runs random programs at other sizes than they were written for: with dynamic axes, and on large arrays."""

import warnings
import zlib

import numpy as np

import cinn
from cinn.prim.base.errors import CinnError, ShapeError
from tests.fuzz import checks
from tests.fuzz.generator import MOST_ELEMENTS, REJECTIONS, SYMBOLS
from tests.fuzz.reference import Ambiguous

FAR_SIZES = [0, 1, 1, 2, 3, 4, 5, 7, 32, 33, 47, 64, 127, 130, 515, 1024]


def variants(program):
    """The program at two distant sizes, and at four of one range, which can share their kernels."""
    numbers = np.random.default_rng(zlib.crc32(" ".join(program.inputs).encode()))
    choices = [numbers.choice(FAR_SIZES, 2) for _ in range(2)] + [numbers.integers(8, 32, 2) for _ in range(3)]
    for pair in numbers.permutation([*choices, list(SYMBOLS)]):
        sizes = dict(zip(SYMBOLS.values(), pair.tolist()))
        growth = np.prod(np.maximum(pair / list(SYMBOLS), 1))
        if growth**2 * max(map(np.size, program.expected())) < 30 * MOST_ELEMENTS:
            yield sizes, program.resized(sizes, numbers)


def enlarged(program, numbers):
    """The program at sizes where threads, strips and split reductions come in, or as near as NumPy allows."""
    sizes, goal = np.array(list(SYMBOLS)), 2 ** numbers.uniform(16, 20)
    original, rates = program, numbers.uniform(1.3, 2.2, 2)
    loops = program.source.count("scan(") + program.source.count("vmap(")  # The reference runs them in Python.
    while sizes.max() < (goal if not loops else 100 if loops == 1 else 0):
        sizes = np.ceil(sizes * rates).astype(int)
        step = numbers.choice([1, 1, 16, 64])
        larger = original.resized(dict(zip(SYMBOLS.values(), (sizes + -sizes % step).tolist())), numbers)
        try:
            arrays = larger.variables()
        except REJECTIONS:
            break
        program = larger
        if max(map(np.size, arrays)) > goal:
            break
    return program


def check_sizes(programs, targets):
    """Compares values with NumPy, and derivatives with those that the evaluator gives at fixed sizes."""
    with warnings.catch_warnings(action="ignore"):
        for program in programs:
            function = checks.for_cinn(program)
            if program.smooth:
                function = spread(checks.derivatives(cinn, np, function, program))
            axes = dict(enumerate(program.dynamic_axes.values()))
            for target in targets:
                jitted = cinn.jit(function, target=target, dynamic_axes=axes)
                for sizes, variant in variants(program):
                    check_call(jitted, function, variant, f"on {target} at {sizes}")


def spread(function):
    return lambda *arguments: function(arguments)


def check_call(jitted, function, program, label):
    # The reference runs branches that are not taken, and does not look into loops of no steps.
    has_bodies = "def " in "".join(program.statements)
    try:
        wanted = program.expected()
        program.variables()
        program.demand_stable()
    except Ambiguous:
        return
    except REJECTIONS as objection:
        try:
            jitted(*program.arguments())
        except (CinnError, *REJECTIONS):
            return
        assert has_bodies, f"a result {label}, where NumPy raises {objection!r}"
        return
    arguments = program.arguments()
    try:
        found = jitted(*arguments)
    except Exception as error:
        if has_bodies and is_refused_at_fixed_sizes(function, program):
            return
        if isinstance(error, ShapeError) or "cannot be broadcast together" in str(error):
            checks.evaluated(function, *program.arguments())
            raise checks.SymbolMeetsNumber(label) from error
        error.add_note(label)
        raise
    if program.smooth:
        checks.assert_close(found, checks.evaluated(function, *program.arguments()), label)
    else:
        checks.assert_same_results(program, [*found, *arguments], wanted, label)


def is_refused_at_fixed_sizes(function, program):
    try:
        cinn.make_graph(function)(*program.arguments())
    except (CinnError, *REJECTIONS):
        return True
    return False
