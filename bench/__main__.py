"""Measures every speed target beside the peers that are installed. A whole run rewrites docs/performance.md."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

# glibc then keeps freed memory, so that no contender is timed on page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}


def main() -> int:
    from bench import cuda_code, overheads, python_loops, ranks, sizes, speed, table_sweep, threads, whole_programs
    from bench.machine import Machine, installed
    from bench.report import PAGE, Report

    costs = [overheads.tiny_call, overheads.peak_memory, overheads.compile_scaling]
    only_cpu = [speed.further, speed.loops, speed.plain_numpy, *[cuda_code.cuda_code] * installed("cuda")]
    only_cpu += [*[python_loops.python_loops] * installed("numba"), python_loops.first_call_growth]
    only_cpu += [*[whole_programs.jax_programs] * installed("flax"), whole_programs.everyday, table_sweep.table_sweep]
    only_cpu += [whole_programs.first_in_process, whole_programs.many_leaves]
    only_cpu += [sizes.symbolic_sizes, *[ranks.two_ranks] * installed("mpi4py")]
    # Time on a GPU may run out, so the figures that matter most come first.
    on_gpu = [speed.bandwidth, speed.training_loop, speed.against_compilers, speed.on_device, overheads.launches]
    plans = {"cpu": [speed.against_compilers, *costs, *only_cpu], "cuda": [*on_gpu, threads.pool_scaling, *costs]}
    names = {part.__name__: part for plan in plans.values() for part in plan}
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these, of: {', '.join(names)}")
    parser.add_argument("--target", choices=list(plans), default="cpu")
    parser.add_argument("--no-torch", action="store_true", help="leave out torch.compile, which compiles slowly")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="write the page there, as the figures come")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {unknown.pop()!r}")

    machine = Machine(options.target, not options.no_torch)
    report = Report(options.target, machine.describe(), folder=options.results)
    print(report.machine, flush=True)
    try:
        for part in [names[name] for name in options.parts] or plans[options.target]:
            print(f"-- {part.__name__}", flush=True)
            with report.attempt(part.__name__):
                part(machine, report)
    finally:
        print(f"\n{report.summary()}\n")
    if options.results or not (options.parts or report.failures):
        report.write(folder := options.results or PAGE.parent, with_chart=True)
        print(f"Wrote {folder / PAGE.name}")
    missed = sum(bar[-1] != "met" for bar in report.bars)
    failed = "".join(f", {name} failed" for name in report.failures)
    print(f"{len(report.bars) - missed} bars met, {missed} missed{failed}")
    return int(bool(failed or missed))


if __name__ == "__main__":
    if "MALLOC_MMAP_MAX_" not in os.environ:
        os.execve(sys.executable, [sys.executable, "-m", "bench", *sys.argv[1:]], os.environ | KEEP_FREED_MEMORY)
    with tempfile.TemporaryDirectory() as os.environ["CINN_CACHE_DIR"]:  # First calls start from an empty cache.
        sys.exit(main())
