"""Measures every speed target beside the peers that are installed. A whole run rewrites docs/performance.md."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import traceback

# glibc then keeps freed memory, so that no contender is timed on page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}


def main() -> int:
    from bench import cuda_code, overheads, ranks, sizes, speed
    from bench.machine import Machine, installed
    from bench.report import PAGE, Report

    common = [speed.against_compilers, overheads.tiny_call, overheads.compile_scaling, overheads.peak_memory]
    only_cpu = [speed.further, speed.loops, speed.plain_numpy, *[cuda_code.cuda_code] * installed("cuda")]
    only_cpu += [sizes.symbolic_sizes, *[ranks.two_ranks] * installed("mpi4py")]
    plans = {"cpu": [*common, *only_cpu], "cuda": [overheads.launches, *common[::-1]]}
    names = {part.__name__: part for plan in plans.values() for part in plan}
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these, of: {', '.join(names)}")
    parser.add_argument("--target", choices=list(plans), default="cpu")
    parser.add_argument("--no-torch", action="store_true", help="leave out torch.compile, which compiles slowly")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {unknown.pop()!r}")

    machine = Machine(options.target, not options.no_torch)
    report, failed = Report(options.target, machine.describe()), []
    print(report.machine, flush=True)
    try:
        for part in [names[name] for name in options.parts] or plans[options.target]:
            print(f"-- {part.__name__}", flush=True)
            try:
                part(machine, report)
            except Exception:
                traceback.print_exc()
                failed.append(part.__name__)
    finally:
        print(f"\n{report.summary()}\n")
    if not options.parts and not failed:
        report.write()
        print(f"Wrote {PAGE}")
    missed = sum(bar[-1] != "met" for bar in report.bars)
    print(f"{len(report.bars) - missed} bars met, {missed} missed" + "".join(f", {name} failed" for name in failed))
    return int(bool(failed or missed))


if __name__ == "__main__":
    if "MALLOC_MMAP_MAX_" not in os.environ:
        os.execve(sys.executable, [sys.executable, "-m", "bench", *sys.argv[1:]], os.environ | KEEP_FREED_MEMORY)
    with tempfile.TemporaryDirectory() as os.environ["CINN_CACHE_DIR"]:  # First calls start from an empty cache.
        sys.exit(main())
