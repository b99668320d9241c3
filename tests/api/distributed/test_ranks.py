import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import cinn
from cinn import distributed as dist
from cinn.errors import CinnError
from tests.api.distributed.launching import ROOT, launch

CASES = Path(__file__).with_name("rank_cases.py")
WITHOUT_MPI4PY = "import sys; sys.modules['mpi4py'] = None\n"
INTERRUPTED = """
import signal, time
from cinn import distributed as d
if d.rank(): time.sleep(600)
d.split(())
signal.signal(signal.SIGALRM, signal.default_int_handler), signal.alarm(1)
try: d.barrier()
except KeyboardInterrupt: d.barrier()
"""


@pytest.mark.parametrize("ranks, target, groups", [(3, "cpu", ["several", "host"]), (2, "cuda-sim", ["simulator"])])
def test_ranks_compute_what_one_process_does(ranks, target, groups):
    code, output = launch(ranks, CASES, *groups, CINN_TARGET=target)
    assert code == 0 and output.count(f"of {ranks} passed") == ranks, output


def test_the_same_script_runs_without_mpiexec_and_without_mpi4py():
    script = WITHOUT_MPI4PY + "from tests.api.distributed import rank_cases; rank_cases.main(['alone'])"
    code, output = launch(None, "-c", script, CINN_TARGET="cpu")
    assert code == 0 and "rank 0 of 1 passed 3 cases" in output, output


def test_several_ranks_without_mpi4py_do_not_each_run_alone():
    code, output = launch(2, "-c", WITHOUT_MPI4PY + "import cinn.distributed")
    assert code != 0 and "cinn[mpi]" in output, output


@pytest.mark.parametrize(
    "tasks, script, text", [("1", "", "size 1"), ("4", "", "srun --mpi=pmix"), ("4", WITHOUT_MPI4PY, "cinn[mpi]")]
)
def test_tasks_that_srun_tells_mpi_nothing_of_do_not_each_run_alone(tasks, script, text):
    code, output = launch(
        None, "-c", script + "import cinn; print('size', cinn.distributed.size())", SLURM_STEP_NUM_TASKS=tasks
    )
    assert (code == 0) == (tasks == "1") and text in output, output


def test_the_extra_for_clusters_brings_no_mpi_library():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [Requirement(need).name for need in extras["mpi"]] == ["mpi4py"]


@pytest.mark.parametrize(
    "script, text",
    [
        ("from cinn import distributed as d\nif d.rank(): raise KeyError('lost')\nd.barrier()", "KeyError: 'lost'"),
        ("import os, cinn\nif os.environ['PMI_RANK'] == '1': 1 / 0\ncinn.distributed.barrier()", "ZeroDivisionError"),
        ("from cinn import distributed as d\nif d.rank(): exit()\nd.barrier()", "rank 1 is at the end of the program"),
        (INTERRUPTED, "An earlier collective was interrupted"),
    ],
    ids=["exception", "exception before MPI starts", "early exit", "interrupted wait"],
)
def test_a_rank_that_ends_early_ends_the_job(script, text):
    code, output = launch(2, "-c", script, seconds=90)
    assert code != 0 and text in output, output


def test_the_data_parallel_example_matches_one_process():
    code, output = launch(2, "examples/data_parallel.py", "--epochs", 10, CINN_TARGET="cpu")
    assert code == 0 and "2 ranks" in output, output


def test_one_rank_gets_copies_and_sends_nothing():
    x = np.arange(3.0)
    assert not np.shares_memory(dist.broadcast(x), x)
    assert len(cinn.jit(lambda x: dist.all_reduce(x + 1) * 2).lower(x).instructions) == 1


@pytest.mark.parametrize(
    "call, text",
    [
        (lambda x: dist.all_reduce(x, "add"), "`op` must be one of"),
        (lambda x: dist.all_reduce(x * 1j, "max"), "no order"),
        (lambda x: dist.broadcast(x, 1), "from 0 to 0, not 1"),
        (lambda x: dist.all_gather(x, axis=2), "out of bounds"),
        (lambda x: dist.split(x.sum()), "out of bounds"),
        (lambda x: dist.embedding(x, x), "must be integers"),
        (lambda x: dist.cross_entropy(x, np.arange(3)), "a label for each row"),
    ],
)
def test_a_mistake_gets_a_clear_error(call, text):
    with pytest.raises(CinnError, match=text):
        call(np.ones((2, 3)))
