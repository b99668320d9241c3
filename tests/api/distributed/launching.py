"""Starts real ranks on this machine."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
# Ranks talk through shared memory, or else loopback.
LOCAL = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def find_mpiexec():
    return shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))


def launch(ranks, *arguments, seconds=240, **variables):
    """Runs Python on each rank, or with `ranks=None` without mpiexec. Gives the exit code and all the output."""
    mpiexec = find_mpiexec()
    assert mpiexec or ranks is None, "these tests need `pip install mpi4py mpich`"
    command = [*([] if ranks is None else [mpiexec, "-n", str(ranks)]), sys.executable, *map(str, arguments)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | LOCAL | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # mpiexec passes it on to the ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            raise
    return process.returncode, output
