"""How contenders are timed, and how their results are compared."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree

Call = Callable[[], Any]

PAUSE = 0.15  # Seconds for the last contender's threads to stop spinning.


def seconds(call: Call, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def race(calls: Mapping[str, Call], rounds: int = 3, samples: int = 9, repeats: int = 1) -> dict[str, float]:
    """For each contender, the least of `rounds` medians. The rounds are interleaved, so a slow spell hits all."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE)
            first = seconds(call, repeats)
            more = [seconds(call, repeats) for _ in range(samples - 1 if first < 0.1 else 0)]
            best[name] = min(best[name], statistics.median([first, *more]))
    return best


def on_host(tree: Any) -> list[np.ndarray]:
    """The arrays of any framework in a pytree, as NumPy's."""
    moved = (x.get() if hasattr(x, "get") else x.cpu() if hasattr(x, "cpu") else x for x in optree.tree_leaves(tree))
    return [np.asarray(x) for x in moved]


def assert_agree(got: Any, want: Any, what: str) -> None:
    for ours, theirs in zip(on_host(got), on_host(want), strict=True):
        assert ours.dtype == theirs.dtype, f"{what}: {ours.dtype}, and not {theirs.dtype}"
        if ours.size > 2**24:  # At a GPU's scale, comparing all would take longer than the whole race.
            ours, theirs = (x.reshape(-1)[::17] for x in (ours, theirs))
        rtol = {"bfloat16": 3e-2, "float32": 1e-3}.get(ours.dtype.name, 1e-6 if ours.dtype.kind in "fc" else 0)
        if ours.dtype.name == "bfloat16":
            ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        np.testing.assert_allclose(ours, theirs, rtol, 0.1 * rtol * float(np.abs(theirs).max(initial=0)), err_msg=what)
