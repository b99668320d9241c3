"""How many threads the host's kernels and routines may use."""

from __future__ import annotations

import contextvars
import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from cinn.prim.base.errors import TargetError
from cinn.prim.distributed import launcher

MAX_THREADS = 1024


def thread_count() -> int:
    """How many threads a program may use, the caller's included."""
    text = os.environ.get("CINN_NUM_THREADS", "").strip()
    if not text:
        # Ranks share the launcher's cores, whether or not it has bound each to some of them.
        ranks = launcher.ranks_on_this_machine()
        return max(1, min(_cores(0), _cores(os.getppid() if ranks > 1 else 0) // ranks, MAX_THREADS))
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= MAX_THREADS):
        raise TargetError(f"CINN_NUM_THREADS is {text!r}.", advice=f"Set it to an integer from 1 to {MAX_THREADS}.")
    return int(text)


def by_rows(work: Callable[..., None], arrays: Sequence[Any], grain: int, rank: int = 1) -> None:
    """Calls `work`, which should free the GIL, on the same rows of each array, in a thread for every `grain` elements.

    A row of the first array has `rank` axes.
    """
    rows, wanted = arrays[0].shape[:-rank], arrays[0].size // grain
    parts = min(wanted, max(rows), thread_count()) if rows and wanted > 1 else 1
    if parts == 1:
        return work(*arrays)
    axis = rows.index(length := max(rows))
    cuts = [(*[slice(None)] * axis, slice(n * length // parts, (n + 1) * length // parts)) for n in range(parts)]
    with ThreadPoolExecutor(parts - 1) as pool:  # Threads that were kept would be missing after a fork.
        others = [pool.submit(contextvars.copy_context().run, work, *(x[cut] for x in arrays)) for cut in cuts[1:]]
        work(*(x[cuts[0]] for x in arrays))
        for other in others:
            other.result()


def _cores(process: int) -> int:
    allowed = os.cpu_count() or 1
    with suppress(AttributeError, OSError):
        allowed = len(os.sched_getaffinity(process))
    return min(allowed, cgroup_quota() or allowed)


@functools.cache
def cgroup_quota(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """How many cores' worth of time a container may use, rounded up, or None if there is no limit."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # versions 2 and 1
        with suppress(OSError, ValueError, ZeroDivisionError):
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None
