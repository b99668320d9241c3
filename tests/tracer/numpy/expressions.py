"""Compares NumPy with a trace of the same expression, whose graph the evaluator runs, so that a case costs little."""

import functools
import re
import warnings

import numpy as np
import scipy.integrate
import scipy.stats

import cinn
from cinn.prim.core.evaluator import evaluate
from cinn.tracer.driver import Request, trace_call

_rng = np.random.default_rng(0)
nan, inf = np.nan, np.inf

# An expression's function takes, as traced arguments, those of these that it names.
ARGUMENTS = {
    "v": _rng.normal(size=7),
    "w": _rng.uniform(0.5, 2, 7),
    "u3": _rng.normal(size=3),
    "long": _rng.normal(size=90),
    "rising": np.cumsum(_rng.uniform(0.2, 1, 7)) - 2,
    "M": _rng.normal(size=(4, 7)),
    "S": _rng.normal(size=(4, 4)),
    "T": _rng.normal(size=(2, 3, 4)),
    "f32": _rng.normal(size=(4, 7)).astype(np.float32),
    "f16": _rng.normal(size=7).astype(np.float16),
    "z": _rng.normal(size=7) + 1j * _rng.normal(size=7),
    "i": np.array([3, 0, 1, 3, 2, 0, 3]),
    "I": _rng.integers(-9, 9, (4, 7)).astype(np.int8),
    "U": _rng.integers(0, 256, (4, 8)).astype(np.uint8),
    "b": np.array([True, False, False, True, True, False, True]),
    "odd": np.array([nan, inf, -inf, 0.0, -0.0, 1.5, -2.5, 5e-324, -1e-310, 1.7e308, 4.0, nan]),
    "gaps": np.array([[1, nan, 3, -2, 8], [nan] * 5, [4, 4, 0, 1, 7], [nan, 2, nan, nan, nan]]),
    "none": np.zeros((0, 3)),
    "one": np.array(0.7),
    "s": 0.3,
    "n": 2,
}


def prepared(text, xp=cinn.numpy):
    """The function of the statements `text`, the last of which is its result, and fresh arguments for it."""
    names = [name for name in ARGUMENTS if re.search(rf"(?<![\w.'\"]){name}\b(?!=[^=])", text)]
    *statements, result = text.split("; ")
    space = {"np": np, "xp": xp, "scipy": scipy, "nan": nan, "inf": inf, "__name__": __name__}
    exec(f"def case({', '.join(names)}): {'; '.join([*statements, f'return {result}'])}", space)
    return space["case"], [ARGUMENTS[name].copy() if name not in "sn" else ARGUMENTS[name] for name in names]


def _run(graph, *arrays):
    return tuple(np.array(y)[()] for y in evaluate(graph, *arrays))


def run_traced(function, args):
    """The result, and the arguments afterwards."""
    call = trace_call(Request(function, tuple(args), is_strict=True))
    return call.runner(functools.partial(_run, call.graph))(tuple(args), {}), args


def traced(text):
    return run_traced(*prepared(text))


def in_numpy(text):
    function, args = prepared(text)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return function(*args), args


def in_jax(text):
    import jax

    function, args = prepared(text, jax.numpy)
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(function)(*args)), args


def assert_same(got, want, ulps=16):
    (got, got_tree), (want, want_tree) = cinn.tree.flatten(got), cinn.tree.flatten(want)
    assert got_tree.num_nodes == want_tree.num_nodes
    for g, w in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        assert (g.dtype, g.shape) == (w.dtype, w.shape)
        if w.dtype.kind in "fc":
            tolerance = ulps * float(np.finfo(w.dtype).eps)
            scale = min(float(np.abs(w[np.isfinite(w)]).max(initial=0)), 1e3)
            np.testing.assert_allclose(g, w, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(g, w)


def cases(text):
    return [line.strip() for line in text.splitlines() if line.strip()]
