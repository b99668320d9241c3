"""Runs the CUDA host code on a driver that does nothing, and prints its driver calls and its time for each program.

It needs Linux and g++, but no GPU. It exits with 1 if a count misses its bar. The times are lower bounds, since a real
driver adds its own.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
import timeit
from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cinn
from bench.idle_driver import IdleDriver
from bench.programs.control_programs import lstm_grad
from bench.programs.loop_programs import classifier_step, heat_steps
from bench.programs.workloads import Case, adam

ROOT = Path(__file__).resolve().parents[1]
WARM_UP, COUNTED = 24, 24  # calls
_KINDS = {
    "graph launches": ("cuGraphLaunch",),
    "other launches": ("cuLaunchKernel", "cublasGemm"),
    "captures": ("cuStreamBeginCapture",),
    "updates": ("cuGraphExecKernelNode", "cuGraphExecChild", "cuGraphInstantiate"),
    "copies": ("memcpy", "cuMemcpy"),
    "events": ("eventRecord", "cuEventRecord"),
    "waits": ("streamSynchronize", "cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize"),
}

Step = Callable[[], object]
Figures = dict[str, dict[str, float]]  # by row, and then by kind


class Row(NamedTuple):
    """`make` gives one step of the program. `bars` has the most calls of each kind that a step may make."""

    name: str
    make: Callable[[], Step]
    bars: dict[str, float]


def _put(tree: Any) -> Any:
    return cinn.device_put(tree, "cuda")


def _training(one_hot: bool = False, check_bounds: bool = True, batches: int = 1) -> Callable[[], Step]:
    def make() -> Step:
        function, (weights, x, labels) = classifier_step(cinn, 1, one_hot)
        step, state, losses = cinn.jit(function, check_bounds=check_bounds), [_put(weights)], []
        data = itertools.cycle([_put((x, labels)) for _ in range(batches)])

        def run() -> None:
            state[0], loss = step(state[0], *next(data))
            if batches > 1:
                losses.append(loss)

        return run

    return make


def _scaling(by_python: bool) -> Callable[[], Step]:
    def make() -> Step:
        scale, x = cinn.jit(lambda x, rate: x * rate), _put(np.ones(4096, np.float32))
        rates = itertools.count(0.5) if by_python else itertools.repeat(_put(np.ones(1, np.float32)).reshape(()))
        return lambda: scale(x, next(rates))

    return make


def _captured_array() -> Step:
    table = np.ones((1024, 1024), np.float32)
    add, x = cinn.jit(lambda x: x + table), _put(table)
    return lambda: add(x)


def _stencil() -> Step:
    function, args = heat_steps(cinn, 1)
    advance, state = cinn.jit(function), _put(args)
    return lambda: state.append(advance(state.pop()))


def _repeating(workload: Callable[[Any, int], Case]) -> Callable[[], Step]:
    def make() -> Step:
        function, args = workload(cinn, 1)
        compiled, on_device = cinn.jit(function), _put(args)
        return lambda: compiled(*on_device)

    return make


_ONE_GRAPH: dict[str, float] = {"graph launches": 1, "other launches": 0, "captures": 0, "updates": 0}
ROWS = [
    Row("w = step(w), integer labels", _training(), _ONE_GRAPH | {"copies": 1, "waits": 1}),
    Row("  with check_bounds=False", _training(check_bounds=False), _ONE_GRAPH | {"all": 1}),
    Row("  with one-hot labels", _training(one_hot=True), _ONE_GRAPH | {"all": 1}),
    Row("  100 batches, losses kept", _training(batches=100), {"graph launches": 1, "captures": 0, "all": 16}),
    Row("A scalar on the device", _scaling(by_python=False), {"all": 1}),
    Row("A Python scalar", _scaling(by_python=True), {"all": 1}),
    Row("A captured 4 MB NumPy array", _captured_array, {"all": 1}),
    Row("A 1,000-step stencil loop", _stencil, {"all": 50}),
    Row("A 100-step LSTM gradient", _repeating(lstm_grad), {"all": 50}),
    Row("Adam on 48 tensors", _repeating(adam), {"all": 1}),
]


def measure(timed: bool) -> Figures:
    """For each row, the calls of each kind in one step, and if `timed` its best time in µs."""
    driver, figures, steps = IdleDriver(), {}, {}
    driver.install()
    for row in ROWS:
        step = steps[row.name] = row.make()
        for _ in range(WARM_UP):
            step()
        driver.take_counts()
        for _ in range(COUNTED):
            step()
        figures[row.name] = _by_kind(driver.take_counts())
    for _, (name, step) in itertools.product(range(5 * timed), steps.items()):  # By turns, so a slow spell hits all.
        calls = max(int(0.02 / timeit.timeit(step, number=1)), 1)
        time = 1e6 * min(timeit.repeat(step, number=calls, repeat=3)) / calls
        figures[name]["µs"] = min(time, figures[name].get("µs", time))
    return figures


def _by_kind(counts: Counter[str]) -> dict[str, float]:
    kinds = {kind: sum(n for name, n in counts.items() if name.startswith(names)) for kind, names in _KINDS.items()}
    return {kind: count / COUNTED for kind, count in (kinds | {"all": sum(kinds.values())}).items()}


def misses(figures: Figures) -> list[str]:
    return [
        f"{row.name.strip()}: {figures[row.name][kind]:g} calls of the kind '{kind}', and the bar is {most:g}"
        for row in ROWS
        for kind, most in row.bars.items()
        if figures[row.name][kind] > most
    ]


def _measured_in(checkout: Path) -> Figures:
    """The figures of a checkout's cinn, with this one's programs."""
    script = (
        f"import json, sys, cinn; sys.path[0] = {str(ROOT)!r}\n"
        "from bench import cuda_host; print(json.dumps(cuda_host.measure(timed=True)))"
    )
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=checkout, env=environment)
    figures: Figures = json.loads(output)
    return figures


def _side_by_side(checkout: Path) -> list[Figures]:
    """The best of three runs of each, taken by turns."""
    runs = zip(*[(_measured_in(ROOT), _measured_in(checkout)) for _ in range(3)])
    return [{name: min((run[name] for run in own), key=itemgetter("µs")) for name in own[0]} for own in runs]


def _table(figures: Figures, other: Figures | None) -> str:
    rows = [["Program", *next(iter(figures.values())), *["other: all", "µs", "ratio"] * bool(other)]]
    for name, row in figures.items():
        beside = [other[name]["all"], other[name]["µs"], row["µs"] / other[name]["µs"]] if other else []
        rows.append([name, *(f"{round(figure, 2 if figure < 20 else 0):g}" for figure in (*row.values(), *beside))])
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.cuda_host", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--beside", type=Path, metavar="CHECKOUT", help="also measure the cinn in that folder")
    choice.add_argument("--counts", action="store_true", help="leave out the times")
    options = parser.parse_args(arguments)
    if options.beside and not (options.beside / "cinn" / "__init__.py").exists():
        parser.error(f"{options.beside} is not a checkout of cinn")
    figures, other = _side_by_side(options.beside) if options.beside else (measure(not options.counts), None)
    print(_table(figures, other))
    if not options.counts:
        ratio = figures["A Python scalar"]["µs"] / figures["A scalar on the device"]["µs"]
        print(f"\nA Python scalar takes {ratio:.2f}× the time of one on the device.")
    print(*(missed := misses(figures)), sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
