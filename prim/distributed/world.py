"""The processes of a job, and the check that they agree on each collective before any data moves."""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import sys
import threading
import time
from collections import defaultdict
from typing import Any

import numpy as np

from cinn.prim.base.errors import DisagreementError, Location, TargetError
from cinn.prim.distributed import launcher

_EXITING = "the end of the program"
_INHERITED = "_CINN_RANK"  # A rank sets this, so that its child processes do not take themselves for ranks.
_SPIN_SECONDS = 0.002
_MOST_SHOWN = 6


class World:
    """All ranks. Without `mpi`, which is mpi4py's module, this process has nobody to talk to."""

    def __init__(self, rank: int = 0, size: int = 1, mpi: Any = None) -> None:
        self.rank, self.size, self.mpi = rank, size, mpi
        self.comm = mpi and mpi.COMM_WORLD.Dup()  # The user's own messages never meet ours.
        self.lock = threading.RLock()
        self._process = os.getpid()
        self._waiting: Any = None  # A request that outlives its wait was interrupted, and MPI still needs its memory.

    @property
    def is_alone(self) -> bool:
        return self.size == 1 and self.mpi is None

    def _can_talk(self) -> bool:
        return self.mpi is not None and os.getpid() == self._process and not self.mpi.Is_finalized()

    def agree(self, lines: tuple[str, ...], location: Location | None = None) -> None:
        """Waits for all ranks, and raises on each unless they all gave the same description of what they will do."""
        if not self._can_talk():
            raise TargetError("A collective cannot run in a child process of a rank, or after MPI.Finalize.", location)
        if self._waiting is not None:
            raise DisagreementError("An earlier collective was interrupted, so this rank is out of step.", location)
        if reports := self._differing(lines, location):
            advice = "Every rank must run the same collectives in the same order, on the same shapes and dtypes."
            raise DisagreementError(_comparison(reports), location, advice)

    def _differing(self, lines: tuple[str, ...], location: Location | None) -> list[Any] | None:
        mine, greatest = _digest(lines), np.empty(2, np.int64)
        self._waiting, start = self.comm.Iallreduce(mine, greatest, self.mpi.MAX), time.monotonic()
        # MPI's own wait would ignore Ctrl-C, and take a whole core from the ranks that are still at work.
        while not self._waiting.Test():
            if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                time.sleep(min(waited / 50, 0.005))
            else:
                os.sched_yield()
        self._waiting = None
        if greatest[0] == -greatest[1]:
            return None
        return self.comm.allgather((lines, str(location or "")))

    def leave(self) -> None:
        """Until every rank is at its end, answers each collective with the news that this one will not take part."""
        if self._can_talk() and self._waiting is not None:
            self.comm.Abort(1)
        while self._can_talk() and self._differing((_EXITING,), None):
            pass


@functools.lru_cache(1024)
def _digest(lines: tuple[str, ...]) -> np.ndarray:
    """A number and its negative, so that one maximum gives both the greatest and the least."""
    number = int.from_bytes(hashlib.sha256(repr(lines).encode()).digest()[:7])
    return np.array([number, -number], np.int64)


def _comparison(reports: list[tuple[tuple[str, ...], str]]) -> str:
    """Each description names a call, and then its arrays. Of those, only the ones that differ are shown."""
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, (lines, _) in enumerate(reports):
        groups[lines].append(rank)
    common = set.intersection(*(set(lines[1:]) for lines in groups))
    text = ["The ranks disagree on a collective:"]
    for (call, *arrays), ranks in groups.items():
        shown = [line for line in arrays if line not in common] or arrays
        listed = ", ".join(shown[:_MOST_SHOWN]) + ", ..." * (len(shown) > _MOST_SHOWN)
        who = f"ranks {', '.join(map(str, ranks))} are" if len(ranks) > 1 else f"rank {ranks[0]} is"
        where = reports[ranks[0]][1]
        text.append(f"  {who} at {call}" + f" of {listed}" * bool(listed) + f" ({where})" * bool(where))
    return "\n".join(text)


def _join() -> World:
    started = "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized()
    if not started and not launcher.is_launched():
        return World()
    process, rank, size = map(int, os.environ.get(_INHERITED, f"{os.getpid()} 0 1").split())
    if process != os.getpid():
        return World(rank, size)
    expected = launcher.ranks()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The second is for an mpi4py that finds no MPI library.
        if expected == 1:
            return World()
        problem = f"This process is one of several ranks, but mpi4py cannot be loaded: {error}"
        advice = "Install cinn[mpi] to use this machine's MPI library, or cinn[mpich] if it has none."
        raise TargetError(problem, advice=advice) from None
    if not MPI.Is_initialized():
        raise TargetError("mpi4py was told not to start MPI.", advice="Call MPI.Init before using cinn.distributed.")
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    if expected not in (None, size):
        problem = f"The launcher started {expected} ranks, but MPI sees {size}."
        raise TargetError(problem, advice=launcher.advice())
    if size == 1 and not launcher.is_launched():
        return World()
    os.environ[_INHERITED] = f"{os.getpid()} {rank} {size}"
    joined = World(rank, size, MPI)
    if size > 1:
        launcher.end_job_on_exception(lambda: MPI.Is_finalized() or MPI.COMM_WORLD.Abort(1))
        atexit.register(joined.leave)
    return joined


_joining = threading.Lock()
_joined = functools.cache(_join)


def world() -> World:
    """The first call starts MPI if a launcher started this process, and then waits for the other ranks."""
    with _joining:
        return _joined()
