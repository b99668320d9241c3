import os

import pytest

from tests.lowering.cuda.harness import has_gpu

# Asking for "cuda" where there is no GPU must fail, and not pass by running nothing.
ON_DEVICE = "cuda" in os.environ.get("CINN_TEST_TARGETS", "").replace(",", " ").split() or has_gpu()


@pytest.fixture(params=["cuda-sim", "cuda"] if ON_DEVICE else ["cuda-sim"])
def cuda_target(request):
    return request.param
