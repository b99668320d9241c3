"""What `mpiexec` or `srun` says about this process through the environment, which is known without starting MPI."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any


def _count(*names: str) -> int | None:
    texts = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def ranks() -> int | None:
    """How many processes MPICH, Intel MPI, Open MPI or Slurm started, if one of them says so."""
    told = _count("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
    # Without a PMI plugin `srun` tells MPI nothing, and each task would believe that it is alone.
    tasks = _count("SLURM_STEP_NUM_TASKS") or 1
    return told if told is not None or tasks == 1 else tasks


def advice() -> str:
    """What to do when MPI does not see the ranks that were started."""
    if "SLURM_STEP_NUM_TASKS" not in os.environ:
        return "Use the mpiexec of the MPI library that mpi4py loads."
    return (
        "Give srun the plugin of the MPI library that mpi4py loads, as in `srun --mpi=pmix` or `--mpi=pmi2`. "
        "For tasks that are meant to be independent, unset SLURM_STEP_NUM_TASKS."
    )


def is_launched() -> bool:
    return ranks() is not None or "PMIX_RANK" in os.environ


def ranks_on_this_machine() -> int:
    return _count("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE") or 1


def _terminate() -> None:
    """MPICH overlooks a rank that exits before it has started MPI, but not one that dies of a signal."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def end_job_on_exception(end: Callable[[], Any] = _terminate) -> None:
    """Calls `end` after an uncaught exception has been printed, since the other ranks would wait for ever."""
    # The hook of a later call takes the place of this one.
    show, process = getattr(sys.excepthook, "shown_by", sys.excepthook), os.getpid()

    def hook(*exception: Any) -> None:
        try:
            show(*exception)
        finally:
            if os.getpid() == process:
                for stream in (sys.stdout, sys.stderr):
                    with contextlib.suppress(Exception):
                        stream.flush()
                time.sleep(0.1)  # The launcher drops output that it has not forwarded by the time of an abort.
                end()

    hook.shown_by = show  # type: ignore[attr-defined]
    sys.excepthook = hook
