"""The long run: `python -m tests.fuzz --help`. Program number n is the same on every run."""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import time
from collections import Counter

import numpy as np

from tests.fuzz import aliases, callouts, checks, flow, gaps, nests, sizes, writes
from tests.fuzz.generator import generate
from tests.fuzz.machines import another_machine

# For each kind of program that has a generator of its own: that, its check, and what it is.
FAMILIES = {
    "writes": (writes.generate, writes.check_writes, "that write to parts of their arguments"),
    "gaps": (gaps.generate, gaps.check_gaps, "gradients through discarded NaNs, against finite differences"),
    "aliases": (aliases.generate, aliases.check_aliases, "on objects with aliases, under each transform"),
    "callouts": (callouts.generate, callouts.check_callouts, "with effects, branches and lengths from the data"),
    "flow": (flow.generate, flow.check_flow, "with Python's own loops, branches and aliases, against the interpreter"),
    "flow-derivatives": (flow.generate_smooth, flow.check_flow_derivatives, "their gradients, against differences"),
    "jaxpr": (lambda rng: generate(rng, True), checks.check_imported, "with derivatives, under cinn.jax.jit"),
    "nests": (nests.generate, nests.check_nests, "nests of loops and branches, against Python's serial order"),
    "nest-derivatives": (nests.generate_smooth, nests.check_nest_derivatives, "their derivatives, also under vmap"),
}


def numbered(n, options):
    if options.family:
        return FAMILIES[options.family][0](random.Random(n))
    program = generate(random.Random(n), options.derivatives, options.sizes or options.large)
    return sizes.enlarged(program, np.random.default_rng(n)) if options.large else program


def outcomes(check, batch, targets):
    if (joint := checks.failure(check, list(batch.values()), targets)) is None:
        yield from ["passed"] * len(batch)
        return
    errors = {n: checks.failure(check, [program], targets) for n, program in batch.items()}
    if not any(errors.values()):
        print(f"--- programs {list(batch)} fail only together\n{joint!r}", flush=True)
        yield "failed"
    for n, error in errors.items():
        if error is None or checks.is_refusal(error):
            yield "refused" if error else "passed"
        else:
            program, error = checks.minimised(check, batch[n], targets)
            print(f"--- program {n}\n{program!r}\n{type(error).__name__}: {error}", flush=True)
            yield "failed"


def run(options):
    check = checks.check_derivatives if options.derivatives else checks.check_values
    check = sizes.check_sizes if options.sizes else check
    check = FAMILIES[options.family][1] if options.family else check
    numbers = range(options.first, options.first + options.count)
    counts = Counter(passed=0, refused=0, failed=0)
    began = time.monotonic()
    for start in range(0, len(numbers), options.batch):
        chosen = numbers[start : start + options.batch]
        batch = {n: numbered(n, options) for n in chosen}
        with another_machine(chosen[0]) if options.machines else contextlib.nullcontext():
            counts.update(outcomes(check, batch, options.targets))
        if (start + len(batch)) % 200 < options.batch or start + len(batch) == len(numbers):
            seconds = time.monotonic() - began
            print(*(f"{count} {outcome}," for outcome, count in counts.items()), f"in {seconds:.0f} s", flush=True)
    return counts["failed"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compares random programs with NumPy, or their derivatives with JAX.")
    parser.add_argument("targets", nargs="+", help='"cpu", "cuda-sim", "cuda" or, for values, "evaluator"')
    parser.add_argument("--derivatives", action="store_true")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--large", action="store_true", help="on arrays of up to some millions of elements")
    kinds.add_argument("--sizes", action="store_true", help="with dynamic axes, and each program at several sizes")
    for family, (_, _, description) in FAMILIES.items():
        kinds.add_argument(f"--{family}", action="store_const", const=family, dest="family", help=description)
    parser.add_argument("--machines", action="store_true", help="vary the CPU's vectors, cache size and threads")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=1, help="how many programs are compiled as one")
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1")
    with tempfile.TemporaryDirectory() as os.environ["CINN_CACHE_DIR"]:
        sys.exit(1 if run(parser.parse_args()) else 0)
