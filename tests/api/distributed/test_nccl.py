import ast
import importlib.util
import re
from pathlib import Path

import pytest

from tests.api.distributed.launching import find_mpiexec, launch
from tests.lowering.cuda.harness import has_gpu

DOUBLE = Path(__file__).with_name("nccl_double.py")

ON_GPUS = """
import cupy
from tests.api.distributed import rank_cases
cupy.cuda.Device(rank_cases.RANK).use()
rank_cases.main(["device"])
"""


def test_collectives_run_on_their_own_stream_of_the_drivers_double():
    code, output = launch(2, DOUBLE, "device", CINN_TARGET="cuda")
    assert code == 0 and output.count("passed") == 2, output


def test_the_double_has_the_signatures_of_the_installed_cupy():
    """The module cannot be imported without NCCL, but Cython has written each signature into it."""
    libraries = Path(importlib.util.find_spec("cupy_backends").origin).parent / "cuda" / "libs"
    binary = next(libraries.glob("nccl.*.so")).read_bytes()
    (double,) = [node for node in ast.parse(DOUBLE.read_text()).body if isinstance(node, ast.ClassDef)]
    for method in double.body:
        head = "(" if method.name == "__init__" else f".{method.name}(self, "
        (theirs,) = set(re.findall(re.escape(f"NcclCommunicator{head}").encode() + rb"(\w+ [^)]*)\)", binary))
        required = [parameter.split()[-1] for parameter in theirs.decode().split(",") if "=" not in parameter]
        assert [parameter.arg for parameter in method.args.args[1:]] == required


def test_one_rank_starts_the_double_of_nccl_without_mpiexec():
    script = "from tests.api.distributed import nccl_double, one_rank; nccl_double.install(); one_rank.main()"
    code, output = launch(None, "-c", script, CINN_TARGET="cuda")
    assert code == 0 and "rank 0 of 1 passed" in output, output


@pytest.mark.skipif(not has_gpu(), reason="there is no GPU")
def test_collectives_run_on_real_gpus():
    import cupy

    ranks = min(cupy.cuda.runtime.getDeviceCount(), 3) if find_mpiexec() else 1
    arguments = (None, "-m", "tests.api.distributed.one_rank") if ranks == 1 else (ranks, "-c", ON_GPUS)
    code, output = launch(*arguments, CINN_TARGET="cuda")
    assert code == 0 and output.count("passed") == ranks, output
