"""Times every row of the table of operations against NumPy and SciPy.

`python -m bench.table_sweep WORD ...` prints the rows whose names have one of the words.
"""

from __future__ import annotations

import functools
import importlib
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import cinn
from bench.machine import Machine
from bench.report import Report
from bench.timing import PAUSE

_SIZES = (2**11, 2**14, 2**17, 2**20)  # elements of a row's largest argument
_LONG_ENOUGH = 1e-3  # seconds in NumPy, at which a row grows no further
_MOST_ELEMENTS = 2**21  # of a result
_TOO_SHORT = 2e-5  # NumPy makes a view in this time, or has arguments of a fixed size.
_LEAST = 0.8


class Row(NamedTuple):
    name: str
    elements: int
    theirs: float
    ours: float

    @property
    def speed(self) -> float:
        return self.theirs / self.ours


def _best(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < 9 and sum(times) < 0.02):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _at_a_realistic_size(op: Any, reference: Callable[..., Any]) -> tuple[list[np.ndarray], float] | None:
    """The arguments, and NumPy's time on them."""
    specs = op.args.split() if isinstance(op.args, str) else [getattr(x, "shape", x) for x in op.args]
    rank = max((sum(map(str.isalpha, spec)) for spec in specs), default=0)
    found = None
    for elements in _SIZES if rank else ():
        sizes = {chr(ord("a") + n): round(elements ** (1 / rank)) + n for n in range(26)}
        try:
            arrays = op.inputs(op.widest, sizes, np.random.default_rng(0))
            results = cinn.tree.leaves(reference(*map(np.copy, arrays)))
        except (ValueError, IndexError):  # The row means nothing at this size.
            break
        found = arrays, _best(functools.partial(reference, *arrays))
        growth = sum(map(np.size, results)) / max(map(np.size, arrays))
        if found[1] > _LONG_ENOUGH or 8 * elements * max(growth, 1) ** 1.5 > _MOST_ELEMENTS:
            break
    return found if found and found[1] > _TOO_SHORT else None


def rows(words: Sequence[str] = ()) -> Iterator[Row]:
    table = importlib.import_module("tests.operations.table")
    for section in table.section_names():
        for op in table.rows_of(section):
            if words and not any(word in f"{section}: {op.name}" for word in words):
                continue
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                if case := _at_a_realistic_size(op, op.numpy or functools.partial(op.call, np)):
                    compiled = cinn.jit(functools.partial(op.call, cinn.numpy))
                    compiled(*case[0])
                    time.sleep(PAUSE)
                    ours = _best(functools.partial(compiled, *case[0]))
                    yield Row(f"{section}: {op.name}", max(map(np.size, case[0])), case[1], ours)


def table_sweep(machine: Machine, report: Report) -> None:
    found = sorted(rows(), key=lambda row: row.speed)
    for row in (row for row in found if row.speed < _LEAST):
        cells = {"Row": f"`{row.name}`", "Elements": f"{row.elements:,}", "cinn": f"{1e3 * row.ours:.2f}"}
        report.row("The operations that are slower than in NumPy, ms", cells | {"Speed-up": f"{row.speed:.2f}×"})
    mean, slow = statistics.geometric_mean(row.speed for row in found), sum(row.speed < _LEAST for row in found)
    measured = f"{mean:.2f}×; {slow} of {len(found)} under {_LEAST}×, worst {found[0].speed:.2f}×"
    report.bar("The table of operations, against NumPy and SciPy", f"none under {_LEAST}×", measured, not slow)


if __name__ == "__main__":
    for each in rows(sys.argv[1:]):
        size = f"2^{math.log2(each.elements):.0f}"
        print(f"{each.speed:7.2f}× {1e3 * each.ours:9.3f} ms {size:>5}  {each.name}", flush=True)
