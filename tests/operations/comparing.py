"""Compares a row's results with NumPy's, element by element."""

import ml_dtypes
import numpy as np

import cinn

PROBES = 6


def precision(dtype):
    return 0.0 if dtype.kind in "biu" else float(ml_dtypes.finfo(dtype).eps)


def as_arrays(tree):
    return [np.asarray(x) for x in cinn.tree.leaves(tree)]


def nudged(x, rng):
    """Each float moved by about one unit in its last place."""
    if not precision(x.dtype):
        return x
    with np.errstate(all="ignore"):
        return np.asarray(x * (1 + precision(x.dtype) * rng.choice([-1.0, 1.0], x.shape))).astype(x.dtype)


def reference(op, arrays):
    """NumPy's results, each with the scale of every element: what its rounding error should be in proportion to.

    That is the element's own size, and how far it moves when the inputs are rounded otherwise, as a sum that cancels
    does. It is never more than the largest element.
    """
    results, rng = as_arrays(in_numpy(op, arrays)), np.random.default_rng(0)
    probes = [as_arrays(in_numpy(op, [nudged(x, rng) for x in arrays])) for _ in range(PROBES)]
    scales = []
    for number, result in enumerate(results):
        unit, exact = precision(result.dtype), result.astype(complex)
        largest = abs(exact[np.isfinite(exact)]).max(initial=0)
        if op.normwise or not unit:
            scales.append(np.full(result.shape, largest))
            continue
        with np.errstate(all="ignore"):
            moves = [abs(x[number].astype(complex) - exact) for x in probes if x[number].shape == result.shape]
            scale = abs(exact) + np.max(moves, 0, initial=0) / unit + float(ml_dtypes.finfo(result.dtype).tiny)
        scales.append(np.fmin(scale, largest))
    return results, scales


def problem(got, want, scales, ulps):
    got = as_arrays(got)
    if len(got) != len(want):
        return f"{len(got)} arrays, not {len(want)}"
    for g, w, scale in zip(got, want, scales, strict=True):
        if (g.shape, g.dtype) != (w.shape, w.dtype):
            return f"{g.dtype}{g.shape}, not {w.dtype}{w.shape}"
        if unit := precision(w.dtype):
            wrong = ~np.isclose(g.astype(complex), w.astype(complex), 0, ulps * unit * scale, equal_nan=True)
        else:
            wrong = g != w
        if wrong.any():
            return f"{g[wrong][:3]}, not {w[wrong][:3]}"
    return None


def in_numpy(op, arrays):
    """NumPy has no rules for bfloat16, so it works in float32 and the result is rounded."""
    brain = any(x.dtype == ml_dtypes.bfloat16 for x in arrays)
    copies = [x.astype(np.float32 if x.dtype == ml_dtypes.bfloat16 else x.dtype) for x in arrays]
    with np.errstate(all="ignore"):
        result = op.numpy(*copies) if op.numpy else op.call(np, *copies)
    if not brain:
        return result
    return cinn.tree.map(lambda y: y.astype(ml_dtypes.bfloat16) if y.dtype == np.float32 else y, result)
