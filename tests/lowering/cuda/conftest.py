import pytest

from tests.lowering.cuda.harness import has_gpu


@pytest.fixture(params=["cuda-sim", "cuda"] if has_gpu() else ["cuda-sim"])
def cuda_target(request):
    return request.param
